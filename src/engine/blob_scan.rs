//! The values of a scan that are in blob files.
//!
//! Those are stored in the order of their writes, so the kernel's readahead cannot predict a scan.
//! Instead a second iterator runs ahead over the keys, and starts the reads of the next values.
//! A scan that has read a large part of the values also has their files read whole, in file order.

use std::collections::BTreeSet;

use super::iterator_sources::ChildIterator;
use crate::base::key::EntryKind;
use crate::base::statistics::ReadStats;
use crate::fs::FileNumber;
use crate::iterator::{Direction, InternalIterator, MergingIterator, ScanBounds};
use crate::util::bytewise::successor;
use crate::util::error::Result;
use crate::version::{BlobAccess, BlobFileSet, BlobValue, ReadPurpose, Version};

/// A window of readahead starts after this many values since the last seek.
const MIN_VALUES_BEFORE_READAHEAD: usize = 2;
/// A window has twice as many values as the scan has read, up to this limit.
const MAX_WINDOW_VALUES: usize = 128;
/// It has half as many bytes, within this range. More would compete with the reads that are needed.
const MIN_WINDOW_BYTES: u64 = 256 << 10;
const MAX_WINDOW_BYTES: u64 = 8 << 20;
/// It also ends after this many entries for each value, so that sparse values cost a bounded search.
const MAX_ENTRIES_PER_VALUE: usize = 16;
/// Files are preloaded once the scan has read this fraction of their size. Values of 4 KiB take two
/// to four times as long to read one by one, but a scan that ends just then has not needed the rest.
const FILE_BYTES_PER_SCANNED_BYTE: u64 = 32;
/// So that a short scan of a small database preloads nothing.
const MIN_SCANNED_BYTES_TO_PRELOAD: u64 = 256 << 10;

#[derive(Default)]
pub(super) struct BlobScan {
    /// The value of the entry that the iterator is on, if that is a pointer.
    pub value: Option<BlobValue>,
    /// Only uncached values from mapped files count, since no other file takes readahead.
    count_since_seek: usize,
    bytes_since_seek: u64,
    preloaded_files: BTreeSet<FileNumber>,
    /// Whether one of those was read from the device since the last seek.
    is_cold: bool,
    /// The upcoming values, the current one included, whose reads have been started.
    prefetched_count: usize,
    /// The values to read before the next window, after one that found too few or after a cache hit.
    backoff_count: usize,
    pub lookahead: Option<MergingIterator<ChildIterator>>,
}

impl BlobScan {
    pub fn record_seek(&mut self) {
        (self.count_since_seek, self.bytes_since_seek, self.prefetched_count) = (0, 0, 0);
        self.is_cold = false;
    }

    pub fn needs_readahead(&self) -> bool {
        self.count_since_seek >= MIN_VALUES_BEFORE_READAHEAD
            && self.prefetched_count == 0
            && self.backoff_count == 0
    }

    /// Starts the reads of the values from `key` on.
    pub fn issue_readahead(
        &mut self,
        files: &BlobFileSet,
        key: &[u8],
        bounds: &ScanBounds,
        direction: Direction,
    ) -> Result<()> {
        let Some(lookahead) = &mut self.lookahead else { return Ok(()) };
        let (max_count, mut window_bytes) = ((2 * self.count_since_seek).min(MAX_WINDOW_VALUES), 0);
        let max_bytes = (self.bytes_since_seek / 2).clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES);
        self.backoff_count = max_count;
        match direction {
            Direction::Forward => lookahead.seek(Some(key), direction)?,
            Direction::Backward => lookahead.seek(Some(&successor(key)), direction)?,
        }
        for _ in 0..max_count * MAX_ENTRIES_PER_VALUE {
            let Some((entry, summary)) = lookahead.get_entry().zip(lookahead.get_summary()) else {
                break;
            };
            if bounds.as_ref().is_some_and(|bounds| direction.is_past_bounds(entry.key, bounds)) {
                break;
            }
            if summary.kind == EntryKind::BlobPointer {
                let (pointer, file) = files.resolve_pointer(entry.value)?;
                file.issue_readahead(&pointer);
                self.prefetched_count += 1;
                window_bytes += u64::from(pointer.stored_len);
            }
            if self.prefetched_count == max_count || window_bytes >= max_bytes {
                self.backoff_count = 0;
                break;
            }
            lookahead.advance()?;
        }
        Ok(())
    }

    pub fn read_value(
        &mut self,
        version: &Version,
        encoded_pointer: &[u8],
        cost: &mut ReadStats,
    ) -> Result<()> {
        let (pointer, file) = version.blob_files.resolve_pointer(encoded_pointer)?;
        let total_file_bytes = version.totals.blob_bytes + version.blob_files.get_garbage_bytes();
        if self.bytes_since_seek
            >= MIN_SCANNED_BYTES_TO_PRELOAD.max(total_file_bytes / FILE_BYTES_PER_SCANNED_BYTE)
            && self.preloaded_files.insert(file.number)
        {
            self.is_cold |= file.preload_file(total_file_bytes);
        }
        let purpose = if self.is_cold { ReadPurpose::ColdScan } else { ReadPurpose::Scan };
        let access = BlobAccess::new(version, purpose, self.prefetched_count > 0);
        self.prefetched_count = self.prefetched_count.saturating_sub(1);
        self.backoff_count = self.backoff_count.saturating_sub(1);
        // Two large values should not be in memory at once.
        self.value = None;
        if self.value.insert(file.read_value(&pointer, access, cost)?).is_cache_hit {
            self.backoff_count = self.backoff_count.max(1);
        } else if file.is_mapped() {
            self.count_since_seek += 1;
            self.bytes_since_seek += u64::from(pointer.stored_len);
        }
        Ok(())
    }
}
