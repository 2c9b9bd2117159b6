//! LevelDB's record files, which hold its logs and manifests, and the batches in its logs.
//!
//! LevelDB skips corrupt log records by default. Here corruption is an error, so that an import is
//! never silently partial. Only the traces of a crash are accepted, and they are reported:
//!
//! 1. A record is cut off by the end of the file.
//! 2. Under `reuse_logs`, LevelDB appended to a log after a record that lacks its last fragments.
//!    That record is skipped.
//! 3. It appended after a partial fragment, whose checksum therefore fails. LevelDB never reads the
//!    rest of that 32 KiB block, nor any record that starts there, so those are skipped too.

use std::ops::Range;
use std::path::Path;

use super::block::{compute_masked_checksum, mask_crc};
use super::directory::open_file;
use crate::base::key::{Entry, EntryKind, SequenceNumber};
use crate::util::allocation::{push_decoded, push_item};
use crate::util::coding::Decoder;
use crate::util::error::{Decoded, Error, Malformed, Result, require};

const BLOCK_BYTES: u64 = 32 << 10;
const HEADER_BYTES: usize = 7;
const FULL: u8 = 1;
const FIRST: u8 = 2;
const MIDDLE: u8 = 3;
const LAST: u8 = 4;

/// LevelDB continues after a torn record in a log, and fails on one in the middle of a manifest.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FileKind {
    Log,
    Manifest,
}

/// The parts of a record file that held no complete record.
#[derive(Clone, Debug, Default)]
pub(super) struct FileSummary {
    pub file_size: u64,
    /// The start of a last record that is cut off.
    pub torn_tail_offset: Option<u64>,
    /// Each starts at a torn record that the writer appended to.
    pub skipped_ranges: Vec<Range<u64>>,
}

/// A physical record. Its header is unverified.
struct Fragment<'a> {
    /// From the header to the end of the block or the file.
    bytes: &'a [u8],
    checksum: u32,
    kind: u8,
    /// The length that the header declares, including the header's own.
    length: usize,
}

impl<'a> Fragment<'a> {
    fn parse_header(bytes: &'a [u8]) -> Option<Self> {
        let &[checksum @ .., low, high, kind] = bytes.first_chunk::<HEADER_BYTES>()?;
        let length = HEADER_BYTES + usize::from(u16::from_le_bytes([low, high]));
        Some(Self { bytes, checksum: u32::from_le_bytes(checksum), kind, length })
    }

    fn is_valid(&self) -> bool {
        let checked_bytes = self.bytes.get(HEADER_BYTES - 1..self.length);
        checked_bytes.is_some_and(|bytes| compute_masked_checksum(bytes) == self.checksum)
    }

    /// `max_length` is the distance from the header to the next block.
    fn has_plausible_header(&self, max_length: usize) -> bool {
        (FULL..=LAST).contains(&self.kind) && self.length <= max_length
    }

    /// Whether the checksum matches at some length, so that only the length field is corrupt.
    fn has_corrupt_length(&self) -> bool {
        let mut crc = 0;
        self.bytes[HEADER_BYTES - 1..].iter().any(|&byte| {
            crc = crc32c::crc32c_append(crc, &[byte]);
            mask_crc(crc) == self.checksum
        })
    }

    /// The offsets within this invalid fragment at which a valid one starts a record.
    fn find_record_starts(&self) -> impl Iterator<Item = usize> {
        (1..self.length.min(self.bytes.len())).filter(|&offset| {
            Self::parse_header(&self.bytes[offset..])
                .is_some_and(|next| matches!(next.kind, FULL | FIRST) && next.is_valid())
        })
    }

    /// Whether this invalid fragment was written in part, and new records directly after that part.
    /// Corruption in place leaves the next record at the declared length instead.
    fn is_torn_and_appended_to(&self, max_length: usize) -> bool {
        // A value may embed log records, but those end within the fragment that holds them.
        let continues_past_end = |mut offset: usize| {
            while let Some(next) = Self::parse_header(&self.bytes[offset..]) {
                if !next.is_valid() {
                    // A second crash may have torn this one too.
                    return next.has_plausible_header(max_length - offset) || offset >= self.length;
                }
                offset += next.length;
            }
            offset >= self.length
                || self.length > self.bytes.len()
                || max_length - offset < HEADER_BYTES
        };
        let is_append_offset = |offset| {
            offset < HEADER_BYTES
                || (self.has_plausible_header(max_length) && continues_past_end(offset))
        };
        self.find_record_starts().any(is_append_offset) && !self.has_corrupt_length()
    }

    /// Whether this invalid fragment was cut off by the end of the file.
    fn is_torn_tail(&self, max_length: usize) -> bool {
        (self.bytes.len() + 1..=max_length).contains(&self.length)
            && self.find_record_starts().next().is_none()
            && !self.has_corrupt_length()
    }
}

/// Calls `visit` with each record's byte range and contents, for as long as it returns true.
pub(super) fn for_each_record(
    path: &Path,
    file_kind: FileKind,
    mut visit: impl FnMut(Range<u64>, &[u8]) -> Result<bool>,
) -> Result<FileSummary> {
    let file = open_file(path)?;
    let mut summary = FileSummary { file_size: file.size(), ..FileSummary::default() };
    let is_log = file_kind == FileKind::Log;
    // The record being assembled from its fragments.
    let (mut record, mut record_start) = (Vec::new(), None);
    // Zero padding must extend to the end of the file.
    let mut padding_start = None;
    // Set from a torn fragment until the next record starts.
    let mut skip_start = None;
    'blocks: for block_start in (0..file.size()).step_by(BLOCK_BYTES as usize) {
        let block = file.read(block_start..file.size().min(block_start + BLOCK_BYTES));
        let block = block.map_err(|cause| Error::io("read", path, cause))?;
        let mut remaining = &block[..];
        while let Some(fragment) = Fragment::parse_header(remaining) {
            let offset = block_start + (block.len() - remaining.len()) as u64;
            let corruption = |cause| Malformed::Corrupt(cause).at(path, offset);
            if remaining.iter().all(|&byte| byte == 0) {
                if !record.is_empty() {
                    return Err(corruption("zeros have replaced the rest of a record"));
                }
                padding_start.get_or_insert(offset);
                continue 'blocks;
            }
            if let Some(start) = padding_start {
                return Err(Malformed::Corrupt("zeros have replaced some records").at(path, start));
            }
            if !fragment.is_valid() {
                let max_length = (block_start + BLOCK_BYTES - offset) as usize;
                if fragment.is_torn_tail(max_length) {
                    record_start.get_or_insert(offset);
                    break 'blocks;
                }
                if is_log && fragment.is_torn_and_appended_to(max_length) {
                    skip_start.get_or_insert(record_start.take().unwrap_or(offset));
                    record.clear();
                    continue 'blocks;
                }
                if fragment.length > remaining.len() {
                    return Err(corruption("a record's length is wrong"));
                }
                return Err(Malformed::BAD_CHECKSUM.at(path, offset));
            }
            let payload = &remaining[HEADER_BYTES..fragment.length];
            remaining = &remaining[fragment.length..];
            match fragment.kind {
                // Early writers could leave an empty first fragment behind, which loses nothing.
                FULL | FIRST if is_log || record.is_empty() => {
                    let unfinished_start =
                        record_start.replace(offset).filter(|_| !record.is_empty());
                    let start = skip_start.take().or(unfinished_start);
                    if let Some(start) = start {
                        push_item(&mut summary.skipped_ranges, start..offset)?;
                    }
                    record.clear();
                }
                MIDDLE | LAST if skip_start.is_some() => continue,
                MIDDLE | LAST if record_start.is_some() => {}
                _ => return Err(corruption("a record's parts are out of order")),
            }
            record
                .try_reserve(payload.len())
                .map_err(|cause| Error::io("read", path, cause.into()))?;
            record.extend_from_slice(payload);
            if let Some(start) = record_start.take_if(|_| matches!(fragment.kind, FULL | LAST)) {
                if !visit(start..offset + fragment.length as u64, &record)? {
                    return Ok(summary);
                }
                record.clear();
            }
        }
        if block.len() < BLOCK_BYTES as usize && padding_start.is_none() && !remaining.is_empty() {
            record_start.get_or_insert(file.size() - remaining.len() as u64);
        }
    }
    match skip_start {
        Some(start) => push_item(&mut summary.skipped_ranges, start..file.size())?,
        None => summary.torn_tail_offset = record_start,
    }
    Ok(summary)
}

/// The writes of one log record.
pub(super) fn decode_batch(record: &[u8]) -> Decoded<Vec<Entry<'_>>> {
    let mut decoder = Decoder(record);
    let (first_sequence, count) = (decoder.u64()?, decoder.u32()?);
    require(first_sequence < 1 << 56, "a sequence number is out of range")?;
    let mut entries = Vec::new();
    for index in 0..count {
        let (kind, key) = (EntryKind::decode_point(decoder.u8()?)?, decoder.bytes()?);
        let value = if kind == EntryKind::Put { decoder.bytes()? } else { &[] };
        let sequence = SequenceNumber(first_sequence + u64::from(index));
        push_decoded(&mut entries, Entry { key, value, kind, sequence })?;
    }
    decoder.finish().map(|()| entries)
}

/// Calls `visit` with each write of a log.
pub(super) fn for_each_write(
    path: &Path,
    mut visit: impl FnMut(Entry<'_>) -> Result<()>,
) -> Result<()> {
    let visit_batch = |range: Range<u64>, record: &[u8]| {
        let entries = decode_batch(record).map_err(|cause| cause.at(path, range.start))?;
        entries.into_iter().try_for_each(&mut visit).map(|()| true)
    };
    for_each_record(path, FileKind::Log, visit_batch).map(drop)
}
