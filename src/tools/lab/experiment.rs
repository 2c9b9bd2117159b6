//! Builds trees with the same entries under different settings.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::cost_model::allocate_optimal_bits;
use super::generator::generate_gets;
use super::unsynced::UnsyncedFileSystem;
use super::{FullTree, KeyList, LookupConfig, LookupMode, Lookups, Workload};
use crate::options::tree_parameters::TreeParameters;
use crate::{
    Background, Compaction, Compression, Db, Error, Filter, KeyspaceOptions, Options,
    PrefixExtractor, ReadMode, Result, Stats,
};

/// Tiered by four, this many flushes leave six runs, sized 1:1:1:4:4:16.
const DEFAULT_FLUSH_COUNT: usize = 27;
/// With fewer keys than this a table's range would exclude too many lookups.
const MIN_KEYS_PER_FLUSH: usize = 64;
/// An upper bound on a memtable's overhead for each entry.
const MEMTABLE_BYTES_PER_ENTRY: u64 = 96;

/// How a tree's runs are merged.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum TreeShape {
    /// The engine's own compaction, over 27 flushes.
    Engine(Compaction),
    /// Whole-level merges, until every level is full.
    Full(FullTree),
}

/// The settings of one tree.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TreeConfig {
    /// The point filter.
    pub filter: Filter,
    /// Replaces the equal bits of [`Filter::bloom`] with the Monkey paper's optimum in the same
    /// memory. It needs a [`FullTree`], whose final run sizes are known before any table is written;
    /// [`Filter::monkey`] has to work without them. Default false.
    pub has_optimal_allocation: bool,
    /// The merge policy.
    pub shape: TreeShape,
    /// Which prefix filters the tables have. Default none.
    pub prefix_extractor: PrefixExtractor,
    /// The target size of a data block, from 64 bytes to 64 KiB. The default is the engine's.
    pub block_bytes: usize,
}

impl TreeConfig {
    /// Without prefix filters, and with the engine's block size.
    pub fn new(filter: Filter, shape: TreeShape) -> Self {
        let block_bytes = TreeParameters::default().block_bytes;
        let prefix_extractor = PrefixExtractor::None;
        Self { filter, has_optimal_allocation: false, shape, prefix_extractor, block_bytes }
    }

    /// Fails if this tree cannot be built from `key_count` entries of `data_bytes` in total.
    pub fn validate(&self, key_count: usize, data_bytes: u64) -> Result<()> {
        self.list_level_filters()?;
        self.create_options(Options::default(), key_count, data_bytes).map(drop)
    }

    /// Under the optimal allocation, the tree and each of its levels' filters.
    fn list_level_filters(&self) -> Result<Option<(FullTree, Vec<Filter>)>> {
        let (tree, average_bits) = match (self.has_optimal_allocation, self.shape, self.filter) {
            (false, ..) => return Ok(None),
            (true, TreeShape::Full(tree), Filter::Bloom(bits)) => (tree, bits),
            _ => {
                let message = "has_optimal_allocation needs TreeShape::Full and Filter::bloom";
                return Err(Error::invalid_input(message));
            }
        };
        let run_bits = allocate_optimal_bits(&tree.list_run_sizes(), average_bits);
        let runs_per_level = run_bits.len() / usize::from(tree.get_level_count());
        let create_filter = |bits: f64| match bits {
            ..0.5 => Filter::None,
            _ => Filter::bloom(bits.clamp(1.0, 64.0)),
        };
        Ok(Some((tree, run_bits.into_iter().step_by(runs_per_level).map(create_filter).collect())))
    }

    fn count_flushes(&self, key_count: usize) -> usize {
        match self.shape {
            TreeShape::Engine(_) => (key_count / MIN_KEYS_PER_FLUSH).clamp(1, DEFAULT_FLUSH_COUNT),
            TreeShape::Full(tree) => tree.get_flush_count(),
        }
    }

    fn create_options(&self, base: Options, key_count: usize, data_bytes: u64) -> Result<Options> {
        if !(64..=64 << 10).contains(&self.block_bytes) {
            let message =
                format!("block size must be 64 bytes to 64 KiB, not {}", self.block_bytes);
            return Err(Error::invalid_input(message));
        }
        let flush_count = self.count_flushes(key_count);
        let memtable_bytes = data_bytes.saturating_add(key_count as u64 * MEMTABLE_BYTES_PER_ENTRY);
        let flush_bytes =
            usize::try_from(memtable_bytes / flush_count as u64).unwrap_or(usize::MAX);
        // The headroom keeps the memtable from filling before the explicit flush.
        let buffer_bytes = flush_bytes.saturating_add(flush_bytes / 4);
        let mut options = base
            .filter(self.filter)
            .prefix_extractor(self.prefix_extractor)
            .compression(Compression::None)
            .write_buffer_size(buffer_bytes)
            .background(Background::Inline);
        options.tree_parameters.block_bytes = self.block_bytes;
        let tree = match self.shape {
            TreeShape::Engine(compaction) => return Ok(options.compaction(compaction)),
            TreeShape::Full(tree) => tree,
        };
        let (size_ratio, level_count) = (tree.get_size_ratio(), tree.get_level_count());
        let problem = if key_count < flush_count * MIN_KEYS_PER_FLUSH {
            format!("needs at least {} keys, not {key_count}", flush_count * MIN_KEYS_PER_FLUSH)
        } else if options.write_buffer_size < buffer_bytes {
            format!("needs a write buffer of {buffer_bytes} bytes, and the limit is 1 GiB")
        } else {
            options.tree_parameters.level_size_ratio = size_ratio.into();
            options.tree_parameters.whole_level_flush_keys =
                Some(key_count as f64 / flush_count as f64);
            return Ok(options.compaction(tree.get_compaction()));
        };
        Err(Error::invalid_input(format!(
            "a tree with size ratio {size_ratio} and level count {level_count} {problem}"
        )))
    }
}

/// A workload, and how its trees are read.
#[derive(Clone, Debug)]
pub struct Experiment {
    /// The keys and values.
    pub workload: Workload,
    /// Whether reads bypass the page cache, so that every block read goes to the device.
    pub is_cold: bool,
}

impl Experiment {
    /// The compaction that gives the default experiment its six runs.
    pub const TIERED: Compaction = Compaction::Tiered { runs_per_level: 4 };

    /// Options without a block cache, under which to measure a database.
    pub fn read_options(is_cold: bool) -> Options {
        let mode = if is_cold { ReadMode::Direct } else { ReadMode::Mapped };
        Self::create_cache_options(is_cold, 0).read_mode(mode)
    }

    /// Options under which to measure a block cache of `cache_bytes`. They map no table, because
    /// reads of mapped, uncompressed blocks bypass the cache.
    pub fn create_cache_options(is_cold: bool, cache_bytes: usize) -> Options {
        let mode = if is_cold { ReadMode::Direct } else { ReadMode::Positional };
        // Without background threads, the measured gets trigger no compaction.
        Options::default().background(Background::Inline).cache_size(cache_bytes).read_mode(mode)
    }

    /// [`build_tree`](Self::build_tree) with the engine's own compaction and block size.
    pub fn build(
        &self,
        dir: &Path,
        filter: Filter,
        compaction: Compaction,
        progress: impl FnMut(usize),
    ) -> Result<Db> {
        self.build_tree(dir, &TreeConfig::new(filter, TreeShape::Engine(compaction)), progress)
    }

    /// Builds the tree in the empty `directory`, and calls `report_progress` with each flush's key
    /// count. It flushes and compacts on this thread at fixed points, so the shape is repeatable.
    /// A [`FullTree`]'s files are not synced unless the experiment is cold.
    pub fn build_tree(
        &self,
        directory: &Path,
        config: &TreeConfig,
        mut report_progress: impl FnMut(usize),
    ) -> Result<Db> {
        let (keys, data_bytes) = (self.workload.keys(), self.workload.size_bytes());
        let mut options =
            config.create_options(Self::read_options(self.is_cold), keys.len(), data_bytes)?;
        // The experiment counts block reads, so its values stay in the blocks.
        options = options.min_blob_size(usize::MAX);
        // Direct reads of unsynced files would first wait for their writeback.
        if matches!(config.shape, TreeShape::Full(_)) && !self.is_cold {
            options = options.file_system(Arc::new(UnsyncedFileSystem));
        }
        let level_filters = config.list_level_filters()?;
        let db = Db::open_with(directory, options)?;
        let set_filter = |filter| db.configure(KeyspaceOptions::default().filter(filter));
        let flush_count = config.count_flushes(keys.len());
        for flush in 0..flush_count {
            let [start, end] = [flush, flush + 1].map(|flush| keys.len() * flush / flush_count);
            for key in (start..end).map(|index| keys.get(index)) {
                db.put(key, self.workload.value(key))?;
            }
            if let Some((tree, filters)) = &level_filters {
                set_filter(filters[tree.find_output_level(flush + 1)])?;
            }
            db.flush()?;
            db.wait_for_compactions()?;
            report_progress(end - start);
        }
        set_filter(config.filter)?;
        Ok(db)
    }

    /// About `count` uniform gets, of which `missing_share` are of absent keys.
    /// [`LookupGenerator`](super::LookupGenerator) also generates skewed gets, and scans.
    pub fn lookups(&self, count: usize, missing_share: f64) -> Lookups {
        let config = LookupConfig { missing_share, ..LookupConfig::new(LookupMode::Get, count) };
        generate_gets(&self.workload, &config)
    }

    /// Gets of exactly these keys.
    pub fn replay(&self, keys: KeyList) -> Lookups {
        let stored_keys: HashSet<_> = self.workload.keys().iter().collect();
        let mut lookups = Lookups::default();
        for key in keys.iter() {
            lookups.push_get(key, stored_keys.contains(key).then(|| self.workload.value(key)));
        }
        lookups
    }
}

/// Write and space amplification.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Amplification {
    /// Bytes of tables and blob files written for each byte of keys and values put, if any were. The
    /// WAL, which adds one more, is not counted.
    pub write: Option<f64>,
    /// Bytes of tables and blob files for each byte of live keys and values, if there are any.
    pub space: Option<f64>,
}

impl Amplification {
    /// Of a keyspace that was given `put_bytes` since it was opened, and holds `live_bytes`.
    pub fn new(stats: &Stats, put_bytes: u64, live_bytes: u64) -> Self {
        let divide = |bytes: u64, total: u64| (total > 0).then(|| bytes as f64 / total as f64);
        Self {
            write: divide(stats.bytes_flushed + stats.bytes_compacted, put_bytes),
            space: divide(
                stats.file_bytes() + stats.blob_bytes() + stats.blob_garbage_bytes,
                live_bytes,
            ),
        }
    }
}
