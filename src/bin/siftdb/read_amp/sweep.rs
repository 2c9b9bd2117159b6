//! Expands the options' lists into the parameters of each measurement, and rejects a sweep that is
//! invalid or too large before any tree is built.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use siftdb::lab::{
    Experiment, FullTree, LookupConfig, LookupMode, TreeConfig, TreeShape, Workload,
};
use siftdb::{Compaction, Filter, PrefixExtractor};

use super::arguments::{FilterPolicy, MergePolicy, Mode, ReadAmp, Toggle};
use crate::output::{count, size};

const SWEPT_BITS: [f64; 7] = [2.0, 4.0, 6.0, 8.0, 10.0, 12.0, 16.0];
const GENERATED_KEY_BYTES: u64 = 16;
/// Without `--levels`, each size ratio gets the level count whose flush count is nearest to this.
const TARGET_FLUSH_COUNT: f64 = 100.0;

const MAX_POINT_COUNT: usize = 2000;
const MAX_TOTAL_DATA_BYTES: u64 = 1_000_000_000_000;
const MAX_TOTAL_FLUSH_COUNT: u64 = 200_000;
const MAX_TOTAL_LOOKUP_COUNT: u64 = 10_000_000_000;

/// What determines a workload.
#[derive(Clone, Copy, PartialEq)]
pub struct DataParameters {
    pub key_count: usize,
    pub value_size: usize,
    pub seed: u64,
    /// How many generated keys share a prefix, if they are grouped.
    pub group_size: Option<usize>,
}

/// What determines one measurement. With `--db`, only `data.seed`, `lookups` and `cache_bytes` apply.
#[derive(Clone, Copy, PartialEq)]
pub struct Parameters {
    pub data: DataParameters,
    pub tree: TreeConfig,
    pub merge_policy: MergePolicy,
    pub size_ratio: Option<u8>,
    /// `None` if it follows from the size ratio.
    pub requested_levels: Option<u8>,
    /// Before LevelDB's filter rounds them. `None` without a filter, and for a fuse filter, whose
    /// size is not the requested one, so that charts show it beside every size.
    pub requested_bits: Option<f64>,
    pub lookups: LookupConfig,
    pub cache_bytes: Option<usize>,
}

impl Parameters {
    pub fn has_prefix_filter(&self) -> bool {
        self.tree.prefix_extractor != PrefixExtractor::None
    }

    /// A block cache is first warmed with as many lookups as are then measured.
    pub fn count_generated_lookups(&self) -> usize {
        if self.cache_bytes.is_some() { 2 * self.lookups.count } else { self.lookups.count }
    }

    pub fn get_full_tree(&self) -> Option<FullTree> {
        if let TreeShape::Full(tree) = self.tree.shape { Some(tree) } else { None }
    }

    /// The shape that the merge policy, size ratio and level count describe.
    fn choose_shape(&self, key_bytes: u64) -> Result<TreeShape> {
        let create_tree = match (self.merge_policy, self.size_ratio) {
            (MergePolicy::Tiered, None) => return Ok(TreeShape::Engine(Experiment::TIERED)),
            (MergePolicy::Leveled, None) => return Ok(TreeShape::Engine(Compaction::Leveled)),
            (MergePolicy::Tiered, Some(_)) => FullTree::new_tiered,
            (MergePolicy::Leveled, Some(_)) => FullTree::new_leveled,
        };
        let size_ratio = self.size_ratio.unwrap_or_default();
        let create_shape = |level_count: u8| -> Result<TreeShape> {
            let mut config = self.tree;
            config.shape = TreeShape::Full(create_tree(size_ratio, level_count)?);
            config.validate(self.data.key_count, self.compute_data_bytes(key_bytes))?;
            Ok(config.shape)
        };
        if let Some(level_count) = self.requested_levels {
            return create_shape(level_count);
        }
        // A small workload may have too few keys for that many levels.
        let level_count = TARGET_FLUSH_COUNT.log(size_ratio.into()).round() as u8;
        let shape = (1..=level_count).rev().find_map(|level_count| create_shape(level_count).ok());
        shape.map_or_else(|| create_shape(1), Ok)
    }

    fn compute_data_bytes(&self, key_bytes: u64) -> u64 {
        key_bytes + self.data.key_count as u64 * self.data.value_size as u64
    }
}

/// The cartesian product of the lists so far. The list that is added last varies fastest.
struct Product(Vec<Parameters>);

impl Product {
    /// Applies each of `values` to each point, and drops duplicates. An empty list changes nothing.
    fn expand<T: Copy>(&mut self, values: &[T], apply: impl Fn(&mut Parameters, T)) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        for parent in std::mem::take(&mut self.0) {
            let first_child = self.0.len();
            for &value in values {
                let mut child = parent;
                apply(&mut child, value);
                if !self.0[first_child..].contains(&child) {
                    self.0.push(child);
                }
                ensure!(
                    self.0.len() <= MAX_POINT_COUNT,
                    "the lists make more than {} combinations; shorten them or split the sweep",
                    count(MAX_POINT_COUNT as u64)
                );
            }
        }
        Ok(())
    }
}

/// `given` unless it is empty.
fn select_list<'a, T>(given: &'a [T], default: &'a [T]) -> &'a [T] {
    if given.is_empty() { default } else { given }
}

fn create_filter(policy: FilterPolicy, bits: f64) -> Filter {
    match policy {
        FilterPolicy::None => Filter::None,
        FilterPolicy::Leveldb => Filter::leveldb(bits.round() as u32),
        FilterPolicy::Bloom | FilterPolicy::Optimal => Filter::bloom(bits),
        FilterPolicy::Monkey => Filter::monkey(bits),
        FilterPolicy::Fuse => Filter::binary_fuse(if bits <= 12.0 { 8 } else { 16 }),
    }
}

/// The distinct keys of `items`, in order of first occurrence, each with its items.
pub fn group_by_key<T, K: PartialEq>(
    items: impl IntoIterator<Item = T>,
    get_key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for item in items {
        let key = get_key(&item);
        match groups.iter_mut().find(|(existing, _)| *existing == key) {
            Some((_, members)) => members.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups
}

impl ReadAmp {
    /// `file_keys` holds the keys of `--keys-from`, with empty values.
    pub(super) fn plan_sweep(&self, file_keys: Option<&Workload>) -> Result<Vec<Parameters>> {
        let mut product = Product(vec![Parameters {
            data: DataParameters {
                key_count: file_keys.map_or(0, |workload| workload.keys().len()),
                value_size: 0,
                seed: 0,
                group_size: None,
            },
            tree: TreeConfig::new(Filter::None, TreeShape::Engine(Experiment::TIERED)),
            merge_policy: MergePolicy::Tiered,
            size_ratio: None,
            requested_levels: None,
            requested_bits: None,
            lookups: LookupConfig::new(LookupMode::Get, if self.cold { 5_000 } else { 200_000 }),
            cache_bytes: None,
        }]);
        if file_keys.is_none() {
            product.expand(&self.keys, |point, key_count| point.data.key_count = key_count)?;
        }
        product.expand(&self.value_size, |point, bytes| point.data.value_size = bytes)?;
        product.expand(&self.seed, |point, seed| point.data.seed = seed)?;
        if self.db.is_none() {
            self.expand_trees(&mut product)?;
        }
        self.expand_lookups(&mut product)?;

        let get_key_bytes = |point: &Parameters| match file_keys {
            Some(workload) => workload.size_bytes(),
            None => point.data.key_count as u64 * GENERATED_KEY_BYTES,
        };
        let mut points = product.0;
        for point in &mut points {
            point.tree.shape = point.choose_shape(get_key_bytes(point))?;
        }
        check_totals(&points, get_key_bytes)?;
        Ok(points)
    }

    fn expand_trees(&self, product: &mut Product) -> Result<()> {
        let policies = if self.sweep { MergePolicy::value_variants() } else { &[] };
        product.expand(select_list(&self.compaction, policies), |point, policy| {
            point.merge_policy = policy;
        })?;
        let ratios: &[u8] = if self.levels.is_empty() { &[] } else { &[4] };
        product.expand(select_list(&self.size_ratio, ratios), |point, ratio| {
            point.size_ratio = Some(ratio);
        })?;
        product.expand(&self.levels, |point, levels| point.requested_levels = Some(levels))?;
        product.expand(&self.block_size, |point, bytes| point.tree.block_bytes = bytes)?;

        let has_charts = self.html.is_some() || self.svg.is_some();
        let has_gets = self.mode.contains(&Mode::Get);
        let sweeps_bits = self.sweep || (has_charts && has_gets && !self.has_other_chart_axis());
        let bits = select_list(&self.bits_per_key, if sweeps_bits { &SWEPT_BITS } else { &[10.0] });
        let policies =
            if has_gets { FilterPolicy::value_variants() } else { &[FilterPolicy::Bloom] };
        let mut filters = Vec::new();
        for &policy in select_list(&self.filter, policies) {
            let is_optimal = policy == FilterPolicy::Optimal;
            if is_optimal && !self.has_full_trees() {
                continue;
            }
            let has_bits = !matches!(policy, FilterPolicy::None | FilterPolicy::Fuse);
            for (filter, bits) in group_by_key(bits, |&&bits| create_filter(policy, bits)) {
                filters.push((filter, is_optimal, has_bits.then_some(*bits[0])));
            }
        }
        product.expand(&filters, |point, filter| {
            (point.tree.filter, point.tree.has_optimal_allocation, point.requested_bits) = filter;
        })?;

        let states = if self.has_scan_mode() { Toggle::value_variants() } else { &[] };
        product.expand(select_list(&self.prefix_filter, states), |point, state| {
            if state == Toggle::On {
                point.tree.prefix_extractor =
                    PrefixExtractor::FixedLength(point.lookups.prefix_length);
            }
        })
    }

    /// A list that does not apply to a point's mode leaves the point as it is.
    fn expand_lookups(&self, product: &mut Product) -> Result<()> {
        product.expand(&self.mode, |point, mode| {
            point.lookups.mode = match mode {
                Mode::Get => LookupMode::Get,
                Mode::EmptyPrefix => LookupMode::EmptyPrefix,
                Mode::ShortRange => LookupMode::ShortRange,
            };
        })?;
        product.expand(&self.prefix_length, |point, length| {
            if point.has_prefix_filter() {
                point.tree.prefix_extractor = PrefixExtractor::FixedLength(length);
            }
            if point.has_prefix_filter() || point.lookups.mode != LookupMode::Get {
                point.lookups.prefix_length = length;
            }
        })?;
        let groups_keys = self.has_scan_mode() && self.keys_from.is_none() && self.db.is_none();
        let default_length = [product.0[0].lookups.range_length];
        product.expand(select_list(&self.range_length, &default_length), |point, length| {
            point.data.group_size = groups_keys.then_some(length);
            if point.lookups.mode == LookupMode::ShortRange {
                point.lookups.range_length = length;
            }
        })?;
        let shares: &[f64] = if self.sweep { &[1.0, 0.5, 0.0] } else { &[1.0, 0.0] };
        product.expand(select_list(&self.missing, shares), |point, share| {
            if point.lookups.mode == LookupMode::Get && self.lookups_from.is_none() {
                point.lookups.missing_share = share;
            }
        })?;
        product.expand(&self.lookups, |point, count| point.lookups.count = count)?;
        product.expand(&self.skew, |point, skew| point.lookups.skew = skew)?;
        product.expand(&self.cache_size, |point, bytes| point.cache_bytes = Some(bytes))
    }

    fn has_other_chart_axis(&self) -> bool {
        let list_lengths = [
            self.keys.len(),
            self.value_size.len(),
            self.size_ratio.len(),
            self.levels.len(),
            self.block_size.len(),
            self.prefix_length.len(),
            self.range_length.len(),
            self.skew.len(),
            self.cache_size.len(),
        ];
        list_lengths.iter().any(|&length| length > 1)
    }
}

fn check_totals(points: &[Parameters], get_key_bytes: impl Fn(&Parameters) -> u64) -> Result<()> {
    let (mut data_bytes, mut flush_count) = (0u64, 0);
    for (_, tree_points) in group_by_key(points, |point| (point.data, point.tree)) {
        let point = tree_points[0];
        data_bytes = data_bytes.saturating_add(point.compute_data_bytes(get_key_bytes(point)));
        flush_count += point.get_full_tree().map_or(0, FullTree::get_flush_count) as u64;
    }
    let lookup_count = points.iter().map(|point| point.lookups.count as u64).sum();
    ensure!(
        data_bytes <= MAX_TOTAL_DATA_BYTES,
        "the trees would hold {} in total, and the limit is {}; reduce --keys or --value-size, or shorten the lists",
        size(data_bytes),
        size(MAX_TOTAL_DATA_BYTES)
    );
    for (total, limit, unit, options) in [
        (flush_count, MAX_TOTAL_FLUSH_COUNT, "flushes", "--levels or --size-ratio"),
        (lookup_count, MAX_TOTAL_LOOKUP_COUNT, "lookups", "--lookups"),
    ] {
        ensure!(
            total <= limit,
            "the sweep would take {} {unit}, and the limit is {}; reduce {options}, or shorten the lists",
            count(total),
            count(limit)
        );
    }
    Ok(())
}
