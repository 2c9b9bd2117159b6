//! Decides which memtables and runs a scan within one prefix can skip:
//!
//! 1. Find the bytes that every key within the bounds starts with. A filter applies only if its own
//!    extractor finds a whole prefix in them, so no extractor can change a scan's result.
//! 2. In each run, find the table whose span contains that prefix. Hash the prefix once, and
//!    prefetch its line of every filter, so that those cache misses overlap.
//! 3. Probe the filters.
//! 4. In the oldest run that may hold the prefix, prefetch the first block, which arrives while the
//!    iterator is built. While a thread's prefixes keep passing the oldest run's filter, this comes
//!    before step 3, so that the filter's cache miss overlaps with those of the index.
//!
//! That happens when the iterator is created, so that a scan which skips every source builds
//! nothing. Creation performs no I/O, so if a table has to be loaded, it waits for the first seek.

use std::cell::Cell;
use std::ops::Bound;
use std::sync::Arc;

use smallvec::SmallVec;

use super::ReadState;
use crate::base::key::{HashSeed, KeyspaceId};
use crate::base::scan_range::ScanRange;
use crate::base::scan_trace::{ScanTrace, SourceSelection};
use crate::base::statistics::ReadStats;
use crate::memtable::{Memtable, MemtablePrefixFilter};
use crate::options::prefix_extractor::PrefixExtractor;
use crate::sketch::{CacheLineFilter, LineProbe};
use crate::util::bytewise::abbreviate_key;
use crate::version::{FileMetadata, Run, Tree};

/// A scan of more memtables and runs than this allocates.
const INLINE_SOURCE_COUNT: usize = 16;
/// The number of runs whose filter lines are prefetched together.
const RUNS_PER_GROUP: usize = 8;

thread_local! {
    /// Whether the oldest run passed this thread's last prefix. It predicts the next result.
    static HAS_OLDEST_RUN_MATCHED: Cell<bool> = const { Cell::new(false) };
}

/// The result for each memtable and run of a read state, newest first.
#[derive(Clone, Default)]
pub(super) struct SourceSelections {
    by_age: SmallVec<SourceSelection, INLINE_SOURCE_COUNT>,
    /// Whether another iterator counts the false positives among these results.
    pub are_false_positives_counted: bool,
    /// Whether the probes must be repeated, because a table was not loaded.
    pub is_deferred: bool,
    start_block: Option<StartBlock>,
}

/// The block of one run in which a seek to the range's start begins.
#[derive(Clone, Copy)]
struct StartBlock {
    run_index: usize,
    block_index: usize,
}

/// A prefetched filter and the hash to probe it for, or else the result that needs no probe.
type PendingProbe<'a, Filter> = Result<(&'a Filter, u64), SourceSelection>;

impl SourceSelections {
    /// Probes the prefix filters of `keyspace`, if it has any. It loads tables only if an earlier
    /// call has been deferred.
    #[inline]
    pub fn probe_filters(
        &mut self,
        state: &ReadState,
        keyspace: KeyspaceId,
        range: ScanRange<'_>,
        trace: Option<&ScanTrace>,
    ) {
        if let Some(tree) = state.version.get_tree(keyspace)
            && (tree.keyspace.settings.prefix_extractor != PrefixExtractor::None
                || tree.runs.iter().any(|run| run.totals.prefix_filter_bits > 0))
        {
            self.probe_tree(state, tree, range, trace);
        }
    }

    fn probe_tree(
        &mut self,
        state: &ReadState,
        tree: &Tree,
        range: ScanRange<'_>,
        trace: Option<&ScanTrace>,
    ) {
        let (keyspace, extractor) = (tree.keyspace.id, tree.keyspace.settings.prefix_extractor);
        let mut prefix = ScanPrefix::new(range, state.version.hash_seed, self.is_deferred);
        let memtable_count = 1 + state.immutables.len();
        self.by_age.resize(memtable_count + tree.runs.len(), SourceSelection::NoPrefixFilter);
        let (memtable_selections, run_selections) = self.by_age.split_at_mut(memtable_count);
        let mut cost = ReadStats::default();

        let active_probe = prefix.prefetch_memtable(&state.active, keyspace, extractor);
        for (runs, selections) in
            tree.runs.chunks(RUNS_PER_GROUP).zip(run_selections.chunks_mut(RUNS_PER_GROUP))
        {
            let mut probes = [None; RUNS_PER_GROUP];
            for ((run, selection), probe) in runs.iter().zip(&mut *selections).zip(&mut probes) {
                *probe = prefix.prefetch_run(run).map_err(|result| *selection = result).ok();
            }
            if tree.runs.len() <= RUNS_PER_GROUP && HAS_OLDEST_RUN_MATCHED.get() {
                self.start_block = StartBlock::prefetch_block(&tree.runs, runs.len() - 1, range);
            }
            for (selection, probe) in selections.iter_mut().zip(&probes) {
                if let Some(probe) = *probe {
                    let may_contain = probe.finish_probe();
                    cost.prefix_filters_probed += 1;
                    cost.prefix_filter_rejections += u64::from(!may_contain);
                    *selection = SourceSelection::from_probe(may_contain);
                }
            }
        }
        memtable_selections[0] = probe_memtable(active_probe, keyspace);
        for (selection, immutable) in memtable_selections[1..].iter_mut().zip(&state.immutables) {
            let probe = prefix.prefetch_memtable(&immutable.memtable, keyspace, extractor);
            *selection = probe_memtable(probe, keyspace);
        }

        (self.is_deferred, self.are_false_positives_counted) = (prefix.has_unloaded_table, false);
        if self.is_deferred {
            return;
        }
        let oldest_match = run_selections
            .iter()
            .rposition(|&selection| selection == SourceSelection::PrefixMayBePresent);
        HAS_OLDEST_RUN_MATCHED.set(oldest_match.is_some_and(|index| index + 1 == tree.runs.len()));
        if let Some(run_index) = oldest_match
            && self.get_start_block(run_index).is_none()
        {
            self.start_block = StartBlock::prefetch_block(&tree.runs, run_index, range);
        }
        state.table_context.counters.add(&cost);
        if let Some(trace) = trace {
            trace.add_cost(cost);
        }
    }

    /// The index of the block of a run in which a seek to the range's start begins, if it is known.
    #[inline]
    pub fn get_start_block(&self, run_index: usize) -> Option<usize> {
        Some(self.start_block.filter(|block| block.run_index == run_index)?.block_index)
    }

    /// Whether the scan is known to return nothing.
    #[inline]
    pub fn skips_all_sources(&self) -> bool {
        !self.by_age.is_empty() && self.by_age.iter().all(|selection| selection.is_skipped())
    }

    /// The number of memtables and runs that the scan skips.
    pub fn count_skipped_sources(&self) -> usize {
        self.by_age.iter().filter(|selection| selection.is_skipped()).count()
    }

    /// `index` counts the read state's memtables and then its runs.
    #[inline]
    pub fn get_selection(&self, index: usize) -> SourceSelection {
        self.by_age.get(index).copied().unwrap_or(SourceSelection::NoPrefixFilter)
    }
}

impl StartBlock {
    /// Step 4. `None` unless a loaded table of the run spans the range's first key.
    #[inline(never)]
    fn prefetch_block(runs: &[Arc<Run>], run_index: usize, range: ScanRange<'_>) -> Option<Self> {
        let (ScanRange::Prefix(start) | ScanRange::Bounds(Bound::Included(start), _)) = range
        else {
            return None;
        };
        let (table, leaf) = runs[run_index].prefetch_index_leaf(start)?;
        let block_index = table.search_index_leaf(leaf, start);
        table.prefetch_block(block_index);
        Some(Self { run_index, block_index })
    }
}

#[inline(always)]
fn probe_memtable(
    probe: PendingProbe<'_, MemtablePrefixFilter>,
    keyspace: KeyspaceId,
) -> SourceSelection {
    match probe {
        Ok((filter, hash)) => SourceSelection::from_probe(filter.may_contain(keyspace, hash)),
        Err(selection) => selection,
    }
}

/// Steps 1 and 2 for one scan.
struct ScanPrefix<'a> {
    start: &'a [u8],
    common_prefix: &'a [u8],
    /// The first eight bytes of `common_prefix`, and a mask of those that exist.
    abbreviated_prefix: (u64, u64),
    hash_seed: HashSeed,
    /// The last extractor applied to `common_prefix`, and the hash of its result.
    last_extractor: PrefixExtractor,
    last_hash: Option<u64>,
    may_load_tables: bool,
    has_unloaded_table: bool,
}

impl<'a> ScanPrefix<'a> {
    #[inline]
    fn new(range: ScanRange<'a>, hash_seed: HashSeed, may_load_tables: bool) -> Self {
        let common_prefix = range.find_common_prefix();
        let mask = !u64::MAX.unbounded_shr(8 * common_prefix.len().min(8) as u32);
        Self {
            start: range.get_start(),
            common_prefix,
            abbreviated_prefix: (abbreviate_key(common_prefix), mask),
            hash_seed,
            last_extractor: PrefixExtractor::None,
            last_hash: None,
            may_load_tables,
            has_unloaded_table: false,
        }
    }

    #[inline(always)]
    fn get_hash(&mut self, extractor: PrefixExtractor) -> Result<u64, SourceSelection> {
        if extractor != self.last_extractor {
            self.last_hash = compute_prefix_hash(extractor, self.common_prefix, self.hash_seed);
            self.last_extractor = extractor;
        }
        self.last_hash.ok_or(SourceSelection::NoCommonPrefix)
    }

    #[inline(always)]
    fn prefetch_memtable<'m>(
        &mut self,
        memtable: &'m Memtable,
        keyspace: KeyspaceId,
        extractor: PrefixExtractor,
    ) -> PendingProbe<'m, MemtablePrefixFilter> {
        if memtable.get_size_bytes() == 0 {
            return Err(SourceSelection::Empty);
        }
        if extractor == PrefixExtractor::None {
            return Err(SourceSelection::NoPrefixFilter);
        }
        let hash = self.get_hash(extractor)?;
        let filter =
            memtable.get_prefix_filter(extractor).ok_or(SourceSelection::NoPrefixFilter)?;
        filter.prefetch(keyspace, hash);
        Ok((filter, hash))
    }

    #[inline(always)]
    fn prefetch_run<'r>(&mut self, run: &'r Run) -> Result<LineProbe<'r>, SourceSelection> {
        if run.totals.prefix_filter_bits == 0 {
            return Err(SourceSelection::NoPrefixFilter);
        }
        if self.common_prefix.is_empty() {
            return Err(SourceSelection::NoCommonPrefix);
        }
        let Some(file) = run.find_file(self.start) else {
            return Err(self.select_next_table(run));
        };
        let (filter, hash) = self.load_filter(file)?;
        // The scan could then continue into the next table.
        if self.is_prefix_of(file.span.get_encoded_end()) {
            return Err(SourceSelection::PrefixAtTableBoundary);
        }
        Ok(filter.start_probe(hash))
    }

    /// The table's filter, and the hash of the prefix under the table's extractor.
    #[inline(always)]
    fn load_filter<'f>(&mut self, file: &'f FileMetadata) -> PendingProbe<'f, CacheLineFilter> {
        let mut table = file.handle.get_loaded();
        if table.is_none() && self.may_load_tables {
            // If the table cannot be loaded, a seek in it reports the error.
            table = file.load_table().ok().map(|view| view.table);
        } else if table.is_none() {
            self.has_unloaded_table = true;
        }
        let filter = table.and_then(|table| table.prefix_filter.as_ref());
        let filter = filter.ok_or(SourceSelection::NoPrefixFilter)?;
        Ok((&filter.bloom, self.get_hash(filter.extractor)?))
    }

    /// The result for a run in which no table's span contains the lower bound.
    #[inline(never)]
    fn select_next_table(&mut self, run: &Run) -> SourceSelection {
        let next_file = run.files.get(run.seek_file(self.start));
        let Some(file) = next_file.filter(|file| self.is_prefix_of(&file.span.start)) else {
            return SourceSelection::OutOfRange;
        };
        self.load_filter(file).err().unwrap_or(SourceSelection::PrefixAtTableBoundary)
    }

    /// `starts_with`, mostly without a call to `memcmp`.
    #[inline(always)]
    fn is_prefix_of(&self, key: &[u8]) -> bool {
        let (abbreviated_prefix, mask) = self.abbreviated_prefix;
        abbreviate_key(key) & mask == abbreviated_prefix && key.starts_with(self.common_prefix)
    }
}

/// Out of line, because it runs once for a scan and has several callers.
#[inline(never)]
fn compute_prefix_hash(extractor: PrefixExtractor, key: &[u8], hash_seed: HashSeed) -> Option<u64> {
    extractor.extract_prefix(key).map(|prefix| hash_seed.hash_key(prefix).hash)
}
