//! Reading the records of a WAL or a manifest (LevelDB's `db/log_reader.cc`).

use std::ops::Range;
use std::path::PathBuf;

use bytes::Bytes;

use super::RecordHeader;
use crate::fs::{Directory, FileName, FileNumber};
use crate::util::coding::checksum;
use crate::util::error::{Error, Malformed, Result};

/// The contents of a log file.
pub(crate) struct LogReader {
    number: FileNumber,
    path: PathBuf,
    bytes: Bytes,
    /// The length of the log, if a clean close recorded it. Later bytes are ignored.
    closed_len: Option<u64>,
}

/// A record whose checksums are valid.
pub(crate) struct LogRecord<'a> {
    /// Its position in the file, header included.
    pub range: Range<u64>,
    pub payload: &'a [u8],
    /// The length of the file that had been synced when the record was written.
    pub synced_len: u64,
}

impl LogReader {
    pub fn open(directory: &Directory, name: FileName, closed_len: Option<u64>) -> Result<Self> {
        let (FileName::Log(number) | FileName::ManifestLog(number)) = name else {
            unreachable!("{name} is not a log file");
        };
        Ok(Self {
            number,
            path: directory.get_path(name),
            bytes: directory.read(name)?,
            closed_len,
        })
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The records from the start of the file up to the first invalid one. Pass the end of the last
    /// to [`check_end`](Self::check_end).
    pub fn read_records(&self) -> impl Iterator<Item = LogRecord<'_>> {
        std::iter::successors(self.read_record(0), |last| self.read_record(last.range.end as usize))
    }

    /// Every valid record, including those after invalid ones.
    pub fn salvage_records(&self) -> impl Iterator<Item = LogRecord<'_>> {
        self.find_headers(0).filter_map(|(offset, _)| self.read_record(offset))
    }

    /// Fails if the log, whose valid records end at `len`, was once durable beyond that.
    pub fn check_end(&self, len: u64) -> Result<()> {
        if self.was_synced_past(len) { Err(self.create_lost_record_error(len)) } else { Ok(()) }
    }

    pub(super) fn was_synced_past(&self, len: u64) -> bool {
        if let Some(closed_len) = self.closed_len {
            return closed_len > len;
        }
        let mut later_headers = self.find_headers(len as usize);
        later_headers.any(|(offset, header)| header.get_synced_len(offset) as u64 > len)
    }

    pub fn create_lost_record_error(&self, offset: u64) -> Error {
        self.create_error(Malformed::Corrupt("a record that was synced is unreadable"), offset)
    }

    pub fn create_error(&self, cause: Malformed, offset: u64) -> Error {
        cause.at(&self.path, offset)
    }

    #[inline]
    fn read_record(&self, offset: usize) -> Option<LogRecord<'_>> {
        if self.closed_len.is_some_and(|len| offset as u64 >= len) {
            return None;
        }
        let header = RecordHeader::decode(&self.bytes, self.number, offset)?;
        let payload_start = offset + RecordHeader::BYTES;
        let payload = self.bytes[payload_start..].get(..header.payload_len as usize)?;
        if checksum(self.number.checksum_seed(offset as u64), payload) != header.payload_checksum {
            return None;
        }
        let range = offset as u64..(payload_start + payload.len()) as u64;
        Some(LogRecord { range, payload, synced_len: header.get_synced_len(offset) as u64 })
    }

    /// Every valid header from `start` on, with its offset.
    fn find_headers(&self, mut start: usize) -> impl Iterator<Item = (usize, RecordHeader)> {
        std::iter::from_fn(move || {
            let (offset, header) = (start..self.bytes.len()).find_map(|offset| {
                Some((offset, RecordHeader::decode(&self.bytes, self.number, offset)?))
            })?;
            // Skipping the payload keeps a user's value from being taken for a header.
            start = (offset + RecordHeader::BYTES).saturating_add(header.payload_len as usize);
            Some((offset, header))
        })
    }
}
