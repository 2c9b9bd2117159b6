//! Iterating over a table, block by block (LevelDB's `table/two_level_iterator.cc`).
//!
//! Entries are decoded in batches by one tight loop, so a step of the merging iterator does little
//! more than increment an index.

use std::cell::RefCell;
use std::mem::take;
use std::ops::Range;

use super::block::Block;
use super::block_reader::{CurrentBlock, Readahead, has_large_value};
use super::scan_observer::ScanObserver;
use super::{Table, TableView};
use crate::base::key::{Entry, EntryKind, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::base::statistics::ReadStats;
use crate::base::trace::Observer;
use crate::iterator::{Direction, EntrySummary, ScanBounds, VersionFilter};
use crate::util::bytewise::{abbreviate_key_wide, compare};
use crate::util::error::{Decoded, Error, Malformed, Result, require};

/// After a seek, a scan reads this many blocks through the cache, and streams the rest.
const BLOCKS_BEFORE_STREAMING: usize = 4;
/// Enough for a typical block, and little wasted work for a short scan.
const MAX_BATCH_ENTRIES: usize = 12;
const KEY_BUFFER_BYTES: usize = 128 * MAX_BATCH_ENTRIES;
const MAX_SPARE_BUFFERS: usize = 8;
const OUT_OF_ORDER: &str = "entries are out of order";

thread_local! {
    /// The empty batches and key buffers of dropped iterators. Reusing them speeds up short scans.
    static SPARE_BUFFERS: RefCell<Vec<(Vec<DecodedEntry>, Vec<u8>)>> = const { RefCell::new(Vec::new()) };
}

/// A position in a table. Each call takes the table, so one iterator serves all tables of a run.
pub(crate) struct TableIterator {
    version_filter: VersionFilter,
    bounds: ScanBounds,
    direction: Direction,
    /// Decoded entries that passed the version filter, in iteration order.
    batch: Vec<DecodedEntry>,
    batch_index: usize,
    /// The batch's keys, each with the block's prefix.
    keys: Vec<u8>,
    contents: CurrentBlock,
    block: Block,
    block_index: usize,
    /// The next entry of the block to decode.
    entry_index: usize,
    /// The first entry at or after the last seek's target, in the block where that seek began.
    seek_entry_index: usize,
    blocks_since_seek: usize,
    /// Whether the next batch ends at the first key past the bounds. Only the first after a seek
    /// does, which saves a narrow scan most of its decoding and costs a long one nothing.
    checks_bounds: bool,
    readahead: Readahead,
    /// For compactions: a lower bound on all later keys.
    last_checked_key: Vec<u8>,
    pub skipped_count: u64,
    pub observer: ScanObserver,
}

struct DecodedEntry {
    abbreviated_key: u128,
    key: Range<usize>,
    value: Range<usize>,
    kind: EntryKind,
    sequence: SequenceNumber,
}

impl TableIterator {
    #[inline]
    pub fn new(version_filter: VersionFilter, bounds: ScanBounds) -> Self {
        let spare = SPARE_BUFFERS.try_with(|spares| spares.borrow_mut().pop()).ok().flatten();
        let (batch, keys) = spare.unwrap_or_else(|| {
            (Vec::with_capacity(MAX_BATCH_ENTRIES), Vec::with_capacity(KEY_BUFFER_BYTES))
        });
        Self {
            version_filter,
            bounds,
            direction: Direction::Forward,
            batch,
            batch_index: 0,
            keys,
            contents: CurrentBlock::default(),
            block: Block::default(),
            block_index: 0,
            entry_index: 0,
            seek_entry_index: 0,
            blocks_since_seek: 0,
            checks_bounds: false,
            readahead: Readahead::default(),
            last_checked_key: Vec::new(),
            skipped_count: 0,
            observer: ScanObserver::default(),
        }
    }

    /// As [`InternalIterator::seek`](crate::iterator::InternalIterator::seek). `known_block` is the
    /// result of [`Table::search_index_leaf`] for `target`, if the caller has it.
    pub fn seek(
        &mut self,
        view: TableView<'_>,
        target: Option<&[u8]>,
        known_block: Option<usize>,
        direction: Direction,
    ) -> Result<()> {
        let table = view.table;
        self.direction = direction;
        self.blocks_since_seek = 0;
        self.checks_bounds = self.bounds.is_some();
        self.readahead = Readahead::default();
        self.clear_batch();

        let target =
            if direction == Direction::Forward { target.max(view.live_start) } else { target };
        if self.version_filter == VersionFilter::AllVersions {
            let first_key = target.unwrap_or_default().max(&table.properties.smallest);
            first_key.clone_into(&mut self.last_checked_key);
        }

        let block_count = table.get_block_count();
        let target_block =
            target.map(|target| known_block.unwrap_or_else(|| table.seek_block(target)));
        if let Some((target, block_index)) = target.zip(target_block)
            && block_index < block_count
        {
            self.load_block(table, block_index)?;
            let lower_bound = self.block.find_lower_bound(&self.contents, target);
            let lower_bound = lower_bound.map_err(|cause| self.create_error(table, cause))?;
            self.entry_index = direction.get_seek_index(lower_bound);
            self.seek_entry_index = lower_bound;
        } else {
            self.count_false_positive(table, None)?;
            let block_index = match target_block {
                Some(past_end) => direction.get_seek_index(past_end),
                None => direction.get_first_index(block_count),
            };
            if block_index >= block_count {
                return Ok(());
            }
            self.load_block(table, block_index)?;
        }
        self.refill_batch(view)?;
        if self.observer.needs_false_positive_check {
            // Every key within the bounds has the prefix.
            let first = self.get_entry().zip(self.get_bounds());
            self.observer.needs_false_positive_check =
                first.is_none_or(|(entry, bounds)| direction.is_past_bounds(entry.key, bounds));
            self.count_false_positive(table, Some(self.seek_entry_index))?;
        }

        // A merging iterator that skips by seeking relies on this to make progress.
        if let Some((entry, target)) = self.get_entry().zip(target) {
            require(
                compare(entry.key, target).is_ge() == (direction == Direction::Forward),
                OUT_OF_ORDER,
            )
            .map_err(|cause| self.create_error(table, cause))?;
        }
        Ok(())
    }

    /// Moves to the next entry of the batch. If it returns false, call
    /// [`refill_batch`](Self::refill_batch).
    #[inline(always)]
    pub fn advance_in_batch(&mut self) -> bool {
        self.batch_index += 1;
        self.batch_index < self.batch.len()
    }

    /// As [`InternalIterator::advance_if`](crate::iterator::InternalIterator::advance_if).
    #[inline(always)]
    pub fn advance_if(&mut self, predicate: impl FnOnce(EntrySummary) -> bool) -> bool {
        self.get_summary_at(self.batch_index + 1).is_some_and(predicate) && self.advance_in_batch()
    }

    /// Moves to the table's next entry that passes the version filter, if there is one.
    pub fn refill_batch(&mut self, view: TableView<'_>) -> Result<()> {
        let table = view.table;
        self.clear_batch();
        loop {
            let earlier_skipped_count = self.skipped_count;
            let result = if take(&mut self.checks_bounds) {
                self.decode_batch::<true>(view.base_sequence)
            } else {
                self.decode_batch::<false>(view.base_sequence)
            };
            result.map_err(|cause| self.create_error(table, cause))?;
            if self.version_filter == VersionFilter::AllVersions {
                self.check_batch(view).map_err(|cause| self.create_error(table, cause))?;
            }
            if let Some(live_start) = view.live_start {
                self.batch.retain(|entry| &self.keys[entry.key.clone()] >= live_start);
            }
            let mut next_block = self.direction.get_next_index(self.block_index);
            if !self.batch.is_empty() || !self.should_read_block(view, next_block) {
                return Ok(());
            }
            if self.skipped_count > earlier_skipped_count {
                next_block = self.skip_version_blocks(view, next_block)?;
                if next_block >= table.get_block_count() {
                    return Ok(());
                }
            }
            self.count_false_positive(table, Some(self.seek_entry_index))?;
            self.load_block(table, next_block)?;
        }
    }

    #[inline]
    pub fn get_bounds(&self) -> Option<&KeySpan> {
        self.bounds.as_deref()
    }

    pub fn get_direction(&self) -> Direction {
        self.direction
    }

    pub fn clear_batch(&mut self) {
        self.batch.clear();
        self.keys.clear();
        self.batch_index = 0;
    }

    #[inline(always)]
    pub fn get_summary(&self) -> Option<EntrySummary> {
        self.get_summary_at(self.batch_index)
    }

    #[inline(always)]
    fn get_summary_at(&self, batch_index: usize) -> Option<EntrySummary> {
        let &DecodedEntry { abbreviated_key, kind, .. } = self.batch.get(batch_index)?;
        Some(EntrySummary { abbreviated_key, kind })
    }

    #[inline(always)]
    pub fn get_entry(&self) -> Option<Entry<'_>> {
        let DecodedEntry { key, value, kind, sequence, .. } = self.batch.get(self.batch_index)?;
        let (key, value) = (&self.keys[key.clone()], self.contents.get_slice(value.clone()));
        Some(Entry { key, value, kind: *kind, sequence: *sequence })
    }

    /// Whether the block after the current one exists and may hold a live key within the bounds.
    #[inline]
    fn should_read_block(&self, view: TableView<'_>, next_block: usize) -> bool {
        let index = &view.table.index;
        if next_block >= index.get_block_count() {
            return false;
        }
        let bounds = self.bounds.as_deref();
        match self.direction {
            Direction::Forward => {
                let end = bounds.and_then(|bounds| bounds.end.as_deref());
                end.is_none_or(|end| index.compare_separator(self.block_index, end).is_lt())
            }
            Direction::Backward => {
                let start = bounds.map(|bounds| &bounds.start[..]).max(view.live_start);
                start.is_none_or(|start| index.compare_separator(next_block, start).is_ge())
            }
        }
    }

    /// If `next_block` holds only versions of one key, returns the block of the visible version if
    /// that is still ahead, and otherwise the block that holds the next key.
    #[cold]
    fn skip_version_blocks(&self, view: TableView<'_>, next_block: usize) -> Result<usize> {
        let index = &view.table.index;
        let (VersionFilter::VisibleAt(read_sequence), 1..) = (self.version_filter, next_block)
        else {
            return Ok(next_block);
        };
        let key = index.get_separator(next_block);
        if index.compare_separator(next_block - 1, &key).is_ne() {
            return Ok(next_block);
        }
        let (blocks, mut cost) = (index.find_separator_range(&key), ReadStats::default());
        let visible_block =
            view.find_version_block(&key, blocks.start, read_sequence, &mut cost)?;
        self.observer.add_cost(view.table, &cost);
        Ok(match self.direction {
            Direction::Forward if visible_block >= next_block => visible_block,
            Direction::Forward => blocks.end,
            Direction::Backward if visible_block <= next_block => visible_block,
            Direction::Backward => blocks.start,
        })
    }

    #[inline(never)]
    fn decode_batch<const CHECKS_BOUNDS: bool>(
        &mut self,
        base_sequence: SequenceNumber,
    ) -> Decoded<()> {
        let Self { block, direction, version_filter, ref mut batch, ref mut keys, .. } = *self;
        let (contents, mut index) = (&*self.contents, self.entry_index);
        let bounds = self.bounds.as_deref().filter(|_| CHECKS_BOUNDS);
        while index < block.get_entry_count() && batch.len() < MAX_BATCH_ENTRIES {
            let entry = block.decode_entry(contents, index)?.with_base_sequence(base_sequence);
            index = direction.get_next_index(index);
            if let VersionFilter::VisibleAt(read_sequence) = version_filter
                && !entry.is_visible_at(read_sequence)
            {
                self.skipped_count += 1;
                continue;
            }
            let key_start = keys.len();
            append_range(keys, contents, block.get_prefix_range());
            append_range(keys, contents, entry.get_suffix_range());
            let (key, value) = (key_start..keys.len(), entry.get_value_range());
            let (kind, sequence) = (entry.kind, entry.sequence);
            batch.push(DecodedEntry { abbreviated_key: 0, key, value, kind, sequence });
            if bounds.is_some_and(|bounds| direction.is_past_bounds(&keys[key_start..], bounds)) {
                break;
            }
        }
        self.entry_index = index;
        // In the loop above, this load would span two recent stores and stall until both completed.
        for entry in &mut self.batch {
            entry.abbreviated_key = abbreviate_key_wide(&self.keys[entry.key.clone()]);
        }
        Ok(())
    }

    /// Keeps a compaction from copying unsorted entries into new tables.
    fn check_batch(&mut self, view: TableView<'_>) -> Decoded<()> {
        let (table, max_sequence) =
            (view.table, view.table.properties.max_sequence.max(view.base_sequence));
        let Some(last) = self.batch.last() else { return Ok(()) };
        let mut previous_key = &self.last_checked_key[..];
        for entry in &self.batch {
            let key = &self.keys[entry.key.clone()];
            require(
                compare(previous_key, key).is_le() && entry.sequence <= max_sequence,
                OUT_OF_ORDER,
            )?;
            previous_key = key;
        }
        require(previous_key <= &table.properties.largest[..], OUT_OF_ORDER)?;
        self.keys[last.key.clone()].clone_into(&mut self.last_checked_key);
        Ok(())
    }

    fn load_block(&mut self, table: &Table, block_index: usize) -> Result<()> {
        let (reader, range) = (&table.blocks, table.index.get_block_range(block_index));
        let is_scan = self.version_filter != VersionFilter::AllVersions;
        let is_streaming = if !is_scan {
            true
        } else if has_large_value(&range) {
            // Copying it into a cache that cannot retain it would cost more than the read.
            table.pinned_blocks.demand_bytes == 0 || !reader.fits_cache(&range)
        } else {
            self.blocks_since_seek >= BLOCKS_BEFORE_STREAMING
        };
        let mut cost = ReadStats::default();
        if is_scan && let Some((buffer, contents)) = table.get_pinned_block(block_index) {
            cost.record_block_read(range.start, range.end - range.start, true);
            self.contents.set_slice(buffer, contents);
        } else if is_streaming {
            let (readahead, contents) = (&mut self.readahead, &mut self.contents);
            reader.stream_block(range, readahead, self.direction, contents, &mut cost)?;
        } else {
            let contents = reader.read_block(range, &table.properties, &mut cost)?;
            reader.set_current_block(contents, &mut self.contents);
        }

        let mut prefetched_block = self.direction.get_next_index(block_index);
        if is_streaming {
            prefetched_block = self.direction.get_next_index(prefetched_block);
        }
        if self.blocks_since_seek > 0 && prefetched_block < table.get_block_count() {
            table.prefetch_block(prefetched_block);
        }
        if is_scan {
            table.record_read_for_pinning(block_index);
            self.observer.record_block(table, block_index, &cost);
        }
        self.blocks_since_seek += 1;
        self.block_index = block_index;
        self.block =
            Block::decode(&self.contents).map_err(|cause| self.create_error(table, cause))?;
        self.entry_index = self.direction.get_first_index(self.block.get_entry_count());
        Ok(())
    }

    /// Counts a false positive if the table lacks the prefix that its filter passed. A seek has
    /// reached `lower_bound` in the current block, or else the end of the table.
    #[inline]
    fn count_false_positive(&mut self, table: &Table, lower_bound: Option<usize>) -> Result<()> {
        if take(&mut self.observer.needs_false_positive_check)
            && let (Some(filter), Some(bounds)) = (&table.prefix_filter, &self.bounds)
            && let Some(prefix) = filter.extractor.extract_prefix(&bounds.start)
        {
            let block = (self.block_index, self.block, &*self.contents);
            let has_prefix = match lower_bound {
                Some(entry_index) => table.has_prefix_at_seek_position(prefix, block, entry_index),
                None => Ok(table.properties.largest.starts_with(prefix)),
            };
            if !has_prefix.map_err(|cause| self.create_error(table, cause))? {
                self.observer.record_false_positive(table);
            }
        }
        Ok(())
    }

    #[cold]
    fn create_error(&self, table: &Table, cause: Malformed) -> Error {
        table.blocks.create_error(cause, table.index.get_offset(self.block_index))
    }
}

impl Drop for TableIterator {
    fn drop(&mut self) {
        self.clear_batch();
        // This fails only while the thread is running its thread-local destructors.
        let _ = SPARE_BUFFERS.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if self.keys.capacity() <= KEY_BUFFER_BYTES && spares.len() < MAX_SPARE_BUFFERS {
                spares.push((take(&mut self.batch), take(&mut self.keys)));
            }
        });
    }
}

/// Appends `source[range]`. Copying a fixed 16 bytes and truncating avoids a call to `memcpy`.
#[inline(always)]
fn append_range(out: &mut Vec<u8>, source: &[u8], range: Range<usize>) {
    // `Range::len` would compile to several checks.
    let range_len = range.end - range.start;
    match source[range.start..].first_chunk::<16>() {
        Some(chunk) if range_len <= chunk.len() => {
            let len = out.len() + range_len;
            out.extend_from_slice(chunk);
            out.truncate(len);
        }
        _ => out.extend_from_slice(&source[range]),
    }
}
