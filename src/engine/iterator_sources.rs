//! The children of a scan's merging iterator (LevelDB's `NewInternalIterator`).

use std::sync::Arc;

use arc_swap::Guard;

use super::explain_scan::trace_run;
use super::prefix_probe::SourceSelections;
use super::{DbIterator, ReadSet, ReadState, ReadTarget};
use crate::base::key::{Entry, KeyspaceId, SequenceNumber};
use crate::base::scan_range::ScanRange;
use crate::base::scan_trace::{ScanStep, ScanTrace, SourceSelection};
use crate::iterator::{
    Direction, EntrySummary, InternalIterator, MergeChild, MergingIterator, PrefetchStage,
    RangeTombstoneAggregator, ScanBounds, SourceAge, VersionFilter,
};
use crate::memtable::{Memtable, MemtableIterator};
use crate::util::error::Result;
use crate::version::{Run, RunIterator};

impl ReadTarget<'_> {
    /// `None` if the prefix filters show that `range` has no keys. Nothing is then allocated, and
    /// no reference count is updated.
    #[inline]
    pub fn create_iterator(self, range: ScanRange<'_>) -> Option<Box<DbIterator>> {
        let mut selections = SourceSelections::default();
        let view = self.select_sources(range, &mut selections, None);
        (!selections.skips_all_sources())
            .then(|| DbIterator::new(view, self.keyspace, range.to_span(), selections, None))
    }

    /// For a transaction or `explain`, which need an iterator even over no keys.
    pub fn create_unconditional_iterator(
        self,
        range: ScanRange<'_>,
        trace: Option<Arc<ScanTrace>>,
    ) -> Box<DbIterator> {
        let mut selections = SourceSelections::default();
        let view = self.select_sources(range, &mut selections, trace.as_deref());
        DbIterator::new(view, self.keyspace, range.to_span(), selections, trace)
    }

    /// Loads the view to read, and probes its prefix filters.
    #[inline(always)]
    fn select_sources(
        self,
        range: ScanRange<'_>,
        selections: &mut SourceSelections,
        trace: Option<&ScanTrace>,
    ) -> Result<(Guard<Arc<ReadState>>, SequenceNumber)> {
        let (state, read_sequence) = self.load_consistent_state()?;
        selections.probe_filters(&state, self.keyspace, range, trace);
        Ok((state, read_sequence))
    }
}

/// A transaction's own writes, which are newer than everything else, and its read set.
#[derive(Clone)]
pub(crate) struct TransactionOverlay {
    /// Newest first. They have sequence numbers of their own, up to `last_sequence`.
    pub memtables: Vec<Arc<Memtable>>,
    pub last_sequence: SequenceNumber,
    pub reads: Arc<ReadSet>,
}

/// Collects the iterators and range tombstones of one keyspace, newest first.
pub(super) struct IteratorSources<'a> {
    keyspace: KeyspaceId,
    bounds: &'a ScanBounds,
    trace: Option<&'a Arc<ScanTrace>>,
    pub children: Vec<MergeChild<ChildIterator>>,
    pub range_tombstones: RangeTombstoneAggregator,
    next_age: usize,
}

impl<'a> IteratorSources<'a> {
    pub fn new(
        keyspace: KeyspaceId,
        bounds: &'a ScanBounds,
        trace: Option<&'a Arc<ScanTrace>>,
    ) -> Self {
        let (children, range_tombstones) = Default::default();
        Self { keyspace, bounds, trace, children, range_tombstones, next_age: 0 }
    }

    pub fn add_overlay(&mut self, overlay: &TransactionOverlay) -> Result<()> {
        for memtable in &overlay.memtables {
            self.add_memtable(memtable, overlay.last_sequence, SourceSelection::NoPrefixFilter)?;
        }
        Ok(())
    }

    pub fn add_read_state(
        &mut self,
        state: &ReadState,
        read_sequence: SequenceNumber,
        selections: &SourceSelections,
    ) -> Result<()> {
        let runs = &state.get_tree(self.keyspace)?.runs;
        let source_count = 1 + state.immutables.len() + runs.len();
        self.children.reserve_exact(1 + source_count - selections.count_skipped_sources());
        for (index, memtable) in state.iter_memtables().enumerate() {
            self.add_memtable(memtable, read_sequence, selections.get_selection(index))?;
        }
        for (run_index, run) in runs.iter().enumerate() {
            let selection = selections.get_selection(1 + state.immutables.len() + run_index);
            let start_block = selections.get_start_block(run_index);
            self.add_run(
                run,
                read_sequence,
                selection,
                start_block,
                !selections.are_false_positives_counted,
            );
        }
        Ok(())
    }

    fn add_memtable(
        &mut self,
        memtable: &Memtable,
        read_sequence: SequenceNumber,
        selection: SourceSelection,
    ) -> Result<()> {
        let age = self.next_age;
        self.next_age += 1;
        let is_empty = memtable.get_size_bytes() == 0;
        let selection = if is_empty { SourceSelection::Empty } else { selection };
        if let Some(trace) = self.trace {
            trace.record_step(|| ScanStep::Memtable { selection });
        }
        if !selection.is_skipped() {
            memtable.create_iterators(self.keyspace, read_sequence, self.bounds, |iterator| {
                let source = SourceAge { age, max_sequence: iterator.get_max_sequence() };
                self.children
                    .push(MergeChild { iterator: ChildIterator::Memtable(iterator), source });
            })?;
        }
        // Prefix filters hold no range tombstones, so those of a skipped source still apply.
        if let Some(tombstones) = memtable.get_range_tombstones(self.keyspace)? {
            self.range_tombstones.add_source(age, tombstones, read_sequence);
        }
        Ok(())
    }

    fn add_run(
        &mut self,
        run: &Arc<Run>,
        read_sequence: SequenceNumber,
        selection: SourceSelection,
        start_block: Option<usize>,
        counts_false_positive: bool,
    ) {
        let age = self.next_age;
        self.next_age += 1;
        if let Some(trace) = self.trace {
            trace_run(trace, run, self.bounds, selection);
        }
        let filter = VersionFilter::VisibleAt(read_sequence);
        if !selection.is_skipped() {
            let child = RunIterator::new_child(run, age, filter, self.bounds);
            let Some(MergeChild { mut iterator, source }) = child else { return };
            iterator.set_start_block(start_block);
            let observer = &mut iterator.table_iterator.observer;
            observer.trace = self.trace.cloned();
            observer.needs_false_positive_check =
                counts_false_positive && selection == SourceSelection::PrefixMayBePresent;
            self.children.push(MergeChild { iterator: ChildIterator::Run(iterator), source });
        }
        if selection != SourceSelection::OutOfRange
            && !run.get_files_with_range_tombstones().is_empty()
        {
            self.range_tombstones.add_source(age, run.clone(), read_sequence);
        }
    }

    pub fn into_merging_iterator(
        self,
        read_sequence: SequenceNumber,
    ) -> MergingIterator<ChildIterator> {
        MergingIterator::new(
            self.children,
            self.range_tombstones,
            VersionFilter::VisibleAt(read_sequence),
        )
    }
}

/// An enum and not a trait object, so that the merge loop inlines both variants.
#[allow(clippy::large_enum_variant, reason = "a box would cost each step a pointer dereference")]
pub(super) enum ChildIterator {
    Memtable(MemtableIterator),
    Run(RunIterator),
}

macro_rules! dispatch {
    ($child:expr, $iterator:ident => $call:expr) => {
        match $child {
            ChildIterator::Memtable($iterator) => $call,
            ChildIterator::Run($iterator) => $call,
        }
    };
}

impl InternalIterator for ChildIterator {
    fn seek(&mut self, target: Option<&[u8]>, direction: Direction) -> Result<()> {
        dispatch!(self, iterator => iterator.seek(target, direction))
    }

    fn prefetch(&mut self, target: &[u8], stage: PrefetchStage) {
        dispatch!(self, iterator => iterator.prefetch(target, stage))
    }

    #[inline(always)]
    fn advance(&mut self) -> Result<()> {
        dispatch!(self, iterator => iterator.advance())
    }

    #[inline(always)]
    fn advance_if(&mut self, predicate: impl FnOnce(EntrySummary) -> bool) -> bool {
        dispatch!(self, iterator => iterator.advance_if(predicate))
    }

    #[inline(always)]
    fn get_entry(&self) -> Option<Entry<'_>> {
        dispatch!(self, iterator => iterator.get_entry())
    }

    #[inline(always)]
    fn get_summary(&self) -> Option<EntrySummary> {
        dispatch!(self, iterator => iterator.get_summary())
    }

    fn get_skipped_count(&self) -> u64 {
        dispatch!(self, iterator => iterator.get_skipped_count())
    }
}
