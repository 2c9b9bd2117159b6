//! The read path of a scan (LevelDB's `db/db_iter.cc`): merge all memtables and runs, skip the
//! tombstones, and stop at the bounds.

use std::sync::Arc;

use arc_swap::Guard;

use super::blob_scan::BlobScan;
use super::iterator_sources::{ChildIterator, IteratorSources};
use super::prefix_probe::SourceSelections;
use super::read_set::ScannedSpan;
use super::{ReadState, TransactionOverlay};
use crate::base::key::{EntryKind, KeyspaceId, SequenceNumber};
use crate::base::key_range::{KeySpan, truncate_bound};
use crate::base::scan_range::ScanRange;
use crate::base::scan_trace::ScanTrace;
use crate::base::statistics::ReadStats;
use crate::base::value::{StoredValue, ValueRef};
use crate::iterator::{Direction, InternalIterator, MergingIterator, ScanBounds};
use crate::util::bytewise::{abbreviate_key_wide, successor};
use crate::util::error::Result;
use crate::version::BlobValue;

/// The empty range cache is consulted each time this many consecutive tombstones have been skipped.
const TOMBSTONES_PER_CACHE_LOOKUP: u64 = 8;
/// A sequence of this many consecutive tombstones is added to that cache.
const MIN_TOMBSTONES_TO_CACHE: u64 = 32;

/// The live entries of one span at one sequence number. It holds its read state, so it needs no
/// snapshot and can outlive the database.
pub(crate) struct DbIterator {
    /// An error here is returned by every seek.
    view: Result<(Arc<ReadState>, SequenceNumber)>,
    keyspace: KeyspaceId,
    bounds: ScanBounds,
    /// A key whose abbreviation lies strictly between these two is within the bounds.
    abbreviated_bounds: (u128, u128),
    /// The memtables and runs that prefix filters have ruled out.
    selections: SourceSelections,
    /// Built by the first seek.
    entries: Option<MergingIterator<ChildIterator>>,
    direction: Direction,
    is_valid: bool,
    skipped_count: u64,
    overlay: Option<TransactionOverlay>,
    /// In a transaction, the keys from the last seek to the current position.
    scanned_span: Option<ScannedSpan>,
    /// If false, values in blob files read as empty.
    pub reads_blobs: bool,
    /// Created for the first such value.
    blob_scan: Option<Box<BlobScan>>,
    /// Only for `explain`.
    trace: Option<Arc<ScanTrace>>,
}

impl DbIterator {
    pub(super) fn new(
        view: Result<(Guard<Arc<ReadState>>, SequenceNumber)>,
        keyspace: KeyspaceId,
        span: KeySpan,
        selections: SourceSelections,
        trace: Option<Arc<ScanTrace>>,
    ) -> Box<Self> {
        let upper = span.end.as_deref().map_or(u128::MAX, abbreviate_key_wide);
        Box::new(Self {
            view: view.map(|(state, read_sequence)| (Guard::into_inner(state), read_sequence)),
            keyspace,
            abbreviated_bounds: (abbreviate_key_wide(&span.start), upper),
            bounds: (!span.is_unbounded()).then(|| Arc::new(span)),
            selections,
            entries: None,
            direction: Direction::Forward,
            is_valid: false,
            skipped_count: 0,
            overlay: None,
            scanned_span: None,
            reads_blobs: true,
            blob_scan: None,
            trace,
        })
    }

    pub fn set_overlay(&mut self, overlay: Result<TransactionOverlay>) {
        match overlay {
            Ok(overlay) => self.overlay = Some(overlay),
            Err(error) => self.view = Err(error),
        }
    }

    /// A second iterator over the same entries, not yet positioned.
    pub fn clone_unpositioned(&mut self) -> Box<Self> {
        let selections = self.selections.clone();
        self.selections.are_false_positives_counted = true;
        Box::new(Self {
            view: self.view.clone(),
            bounds: self.bounds.clone(),
            selections,
            entries: None,
            is_valid: false,
            skipped_count: 0,
            overlay: self.overlay.clone(),
            scanned_span: None,
            blob_scan: None,
            trace: self.trace.clone(),
            ..*self
        })
    }

    /// Returns the error that a seek would return before it reads anything.
    pub fn check_view(&self) -> Result<()> {
        let (state, _) = self.view.as_ref().map_err(Clone::clone)?;
        state.get_tree(self.keyspace).map(drop)
    }

    /// Leaves the iterator on no entry.
    pub fn invalidate_position(&mut self) {
        self.is_valid = false;
    }

    /// Moves to the next entry in `direction`, or to the first if the iterator is on none.
    #[inline]
    pub fn start_or_step(&mut self, direction: Direction) -> Result<()> {
        if self.is_valid { self.step(direction) } else { self.seek_to_start(direction) }
    }

    /// Moves to the first entry within the bounds that is at or after `key`.
    pub fn seek_to_key(&mut self, key: &[u8]) -> Result<()> {
        let (key, bounds) = (truncate_bound(key), self.bounds.clone());
        let target = bounds.as_deref().map_or(key, |bounds| {
            bounds.end.as_deref().map_or(key, |end| key.min(end)).max(&bounds.start)
        });
        self.seek(Some(target), Direction::Forward)
    }

    /// Moves to the first entry within the bounds, in `direction`.
    pub fn seek_to_start(&mut self, direction: Direction) -> Result<()> {
        let bounds = self.bounds.clone();
        let target = bounds.as_deref().and_then(|bounds| match direction {
            Direction::Forward => Some(&bounds.start[..]).filter(|start| !start.is_empty()),
            Direction::Backward => bounds.end.as_deref(),
        });
        self.seek(target, direction)
    }

    /// As [`InternalIterator::seek`], for a target within the bounds.
    fn seek(&mut self, target: Option<&[u8]>, direction: Direction) -> Result<()> {
        self.is_valid = false;
        self.direction = direction;
        let entries = match &mut self.entries {
            Some(entries) => entries,
            None => {
                let entries = self.build_merging_iterator()?;
                self.entries.insert(entries)
            }
        };
        entries.seek(target, direction)?;
        self.find_live_entry()?;
        if let Some(overlay) = &self.overlay {
            let span =
                KeySpan { start: target.unwrap_or_default().into(), end: target.map(Vec::from) };
            let scanned_span = ScannedSpan::new(&overlay.reads, self.keyspace, span);
            self.scanned_span = Some(scanned_span.inspect_err(|_| self.is_valid = false)?);
            self.extend_scanned_span();
        }
        self.blob_scan.iter_mut().for_each(|scan| scan.record_seek());
        self.load_value()
    }

    /// Moves to the adjacent entry in `direction`. An invalid iterator stays invalid.
    #[inline(always)]
    pub fn step(&mut self, direction: Direction) -> Result<()> {
        if !self.is_valid {
            Ok(())
        } else if direction != self.direction {
            self.reverse_direction(direction)
        } else if self.try_fast_advance() {
            Ok(())
        } else {
            self.advance()
        }
    }

    #[inline]
    pub fn is_valid(&self) -> bool {
        self.is_valid
    }

    /// The current key and value.
    #[inline(always)]
    pub fn get_entry(&self) -> Option<(&[u8], ValueRef<'_>)> {
        let entry = self.entries.as_ref().filter(|_| self.is_valid)?.get_entry()?;
        let value = match StoredValue::resolve_entry(entry, None)? {
            StoredValue::Inline(value) => value,
            StoredValue::BlobPointer(_) => {
                let value = self.blob_scan.as_ref().and_then(|scan| scan.value.as_ref());
                value.map_or(ValueRef::EMPTY, BlobValue::as_value_ref)
            }
        };
        Some((entry.key, value))
    }

    /// Reads the current entry's value if it is in a blob file, since `get_entry` cannot fail.
    #[inline(always)]
    fn load_value(&mut self) -> Result<()> {
        let kind = self.entries.as_ref().and_then(|entries| Some(entries.get_summary()?.kind));
        if kind == Some(EntryKind::BlobPointer) && self.is_valid && self.reads_blobs {
            self.load_blob_value().inspect_err(|_| self.is_valid = false)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn load_blob_value(&mut self) -> Result<()> {
        let mut scan = self.blob_scan.take().unwrap_or_default();
        if scan.needs_readahead() && scan.lookahead.is_none() {
            let mut copy = self.clone_unpositioned();
            copy.trace = None;
            scan.lookahead = copy.build_merging_iterator().ok();
        }
        let scan = self.blob_scan.insert(scan);
        let entry = self.entries.as_ref().and_then(InternalIterator::get_entry);
        let (Some(entry), Ok((state, _))) = (entry, &self.view) else { return Ok(()) };
        state.table_context.directory.check_process()?;
        if scan.needs_readahead() {
            // It is only a hint. The scan itself meets any error when it gets there.
            let _ = scan.issue_readahead(
                &state.version.blob_files,
                entry.key,
                &self.bounds,
                self.direction,
            );
        }
        let mut cost = ReadStats::default();
        let result = scan.read_value(&state.version, entry.value, &mut cost);
        state.table_context.counters.add(&cost);
        self.trace.iter().for_each(|trace| trace.add_cost(cost));
        result
    }

    /// Most steps stay within one block of the largest run, and need no general merge step.
    #[inline(always)]
    fn try_fast_advance(&mut self) -> bool {
        let (lower, upper) = self.abbreviated_bounds;
        let Some(entries) = self.entries.as_mut().filter(|_| self.overlay.is_none()) else {
            return false;
        };
        entries.advance_if(|next| {
            next.kind == EntryKind::Put
                && lower < next.abbreviated_key
                && next.abbreviated_key < upper
        })
    }

    fn advance(&mut self) -> Result<()> {
        self.is_valid = false;
        if let Some(entries) = &mut self.entries {
            entries.advance()?;
        }
        self.find_live_entry()?;
        if self.overlay.is_some() {
            self.extend_scanned_span();
        }
        self.load_value()
    }

    #[cold]
    fn reverse_direction(&mut self, direction: Direction) -> Result<()> {
        let target = self.get_entry().map(|(key, _)| match direction {
            Direction::Forward => successor(key),
            Direction::Backward => key.to_vec(),
        });
        self.seek(target.as_deref(), direction)
    }

    /// Moves from the merging iterator's position to the first entry that has a value.
    #[inline(always)]
    fn find_live_entry(&mut self) -> Result<()> {
        let Some(entries) = &self.entries else { return Ok(()) };
        match peek_has_value(entries, &self.bounds, self.direction) {
            Some(false) => self.skip_tombstones()?,
            has_value => self.is_valid = has_value.is_some(),
        }
        Ok(())
    }

    /// Skips consecutive tombstones. The bounds are checked on each, so a short scan never reads
    /// those beyond them. A long sequence is skipped once, and then remembered as an empty range.
    #[inline(never)]
    fn skip_tombstones(&mut self) -> Result<()> {
        let (Some(entries), Ok((state, read_sequence))) = (&mut self.entries, &self.view) else {
            return Ok(());
        };
        // A transaction's own writes are not in the cache, so they are never skipped.
        let overlay_count = self.overlay.as_ref().map_or(0, |overlay| overlay.memtables.len());
        let (mut tombstone_count, mut first_key) = (0, None);
        self.is_valid = loop {
            tombstone_count += 1;
            let mut empty_span = None;
            if tombstone_count % TOMBSTONES_PER_CACHE_LOOKUP == 0
                && let Some(entry) = entries.get_entry()
            {
                first_key.get_or_insert_with(|| entry.key.to_vec());
                empty_span =
                    state.empty_ranges.find_range(self.keyspace, entry.key, *read_sequence);
            }
            match empty_span {
                Some(span) => entries.skip_span(&span, overlay_count)?,
                None => entries.advance()?,
            }
            match peek_has_value(entries, &self.bounds, self.direction) {
                Some(false) => {}
                has_value => break has_value.is_some(),
            }
        };
        self.skipped_count += tombstone_count;

        if let Some(first_key) = first_key
            && tombstone_count >= MIN_TOMBSTONES_TO_CACHE
            && overlay_count == 0
        {
            let bounds = self.bounds.as_deref().cloned().unwrap_or_default();
            let live_key = entries.get_entry().filter(|_| self.is_valid).map(|entry| entry.key);
            let span = match self.direction {
                Direction::Forward => {
                    KeySpan { start: first_key, end: live_key.map(Vec::from).or(bounds.end) }
                }
                Direction::Backward => KeySpan {
                    start: live_key.map_or(bounds.start, successor),
                    end: Some(successor(&first_key)),
                },
            };
            state.empty_ranges.insert_range(self.keyspace, span, *read_sequence);
        }
        Ok(())
    }

    fn build_merging_iterator(&mut self) -> Result<MergingIterator<ChildIterator>> {
        let (state, read_sequence) = self.view.as_ref().map_err(Clone::clone)?;
        state.table_context.directory.check_process()?;
        if self.selections.is_deferred
            && let Some(bounds) = &self.bounds
        {
            let range = ScanRange::from_span(bounds);
            self.selections.probe_filters(state, self.keyspace, range, self.trace.as_deref());
        }
        let mut sources = IteratorSources::new(self.keyspace, &self.bounds, self.trace.as_ref());
        if let Some(overlay) = &self.overlay {
            sources.add_overlay(overlay)?;
        }
        sources.add_read_state(state, *read_sequence, &self.selections)?;
        self.selections.are_false_positives_counted = true;
        Ok(sources.into_merging_iterator(*read_sequence))
    }

    /// Extends the transaction's read set to the current position, or to the bound.
    #[cold]
    fn extend_scanned_span(&self) {
        let Some(scanned_span) = &self.scanned_span else { return };
        let (key, bounds) = (self.get_entry().map(|(key, _)| key), self.bounds.as_deref());
        scanned_span.update(|span| match (self.direction, key) {
            (Direction::Forward, Some(key)) => span.end = Some(successor(key)),
            (Direction::Forward, None) => span.end = bounds.and_then(|bounds| bounds.end.clone()),
            (Direction::Backward, Some(key)) => key.clone_into(&mut span.start),
            (Direction::Backward, None) => {
                span.start = bounds.map(|b| b.start.clone()).unwrap_or_default()
            }
        });
    }
}

impl Drop for DbIterator {
    fn drop(&mut self) {
        let entries_skipped =
            self.skipped_count + self.entries.as_ref().map_or(0, |e| e.get_skipped_count());
        if let Ok((state, _)) = &self.view
            && entries_skipped > 0
        {
            let cost = ReadStats { entries_skipped, ..ReadStats::default() };
            state.table_context.counters.add(&cost);
            self.trace.iter().for_each(|trace| trace.add_cost(cost));
        }
    }
}

/// Whether the current entry has a value. `None` if there is no entry, or it is out of bounds.
#[inline(always)]
fn peek_has_value(
    entries: &MergingIterator<ChildIterator>,
    bounds: &ScanBounds,
    direction: Direction,
) -> Option<bool> {
    let kind = entries.get_summary()?.kind;
    match bounds {
        Some(bounds) if direction.is_past_bounds(entries.get_entry()?.key, bounds) => None,
        _ => Some(kind.has_value()),
    }
}
