//! Writing a blob file that is not a WAL: a signature, and then values. A zstd dictionary precedes
//! the first value that needs it, so a truncated file keeps all the values before its end.

use std::ops::Range;

use bytes::Bytes;

use super::{BlobCodec, BlobPointer};
use crate::fs::{FileNumber, NamedFile};
use crate::util::allocation::reserve_bytes;
use crate::util::coding::{Decoder, Encoder, Signature, append_checksum, strip_checksum};
use crate::util::error::{Decoded, Malformed, Result};
use crate::util::zstd::ZstdDictionary;

pub(crate) const BLOB_SIGNATURE: Signature = Signature { magic: *b"siftblob", version: 1 };
pub(crate) const BLOB_HEADER_BYTES: u64 = 12;
/// A dictionary's length before it, and a checksum after it.
const DICTIONARY_FRAMING_BYTES: usize = 8;
const MAX_ENCODED_DICTIONARY_BYTES: u32 = 1 << 20;
/// Shorter values are gathered into appends of about this size.
const BUFFER_BYTES: usize = 1 << 20;

pub(crate) struct BlobWriter {
    file: NamedFile,
    number: FileNumber,
    buffer: Vec<u8>,
    size: BlobFileSize,
    dictionary_offset: Option<u32>,
}

#[derive(Clone, Copy)]
pub(crate) struct BlobFileSize {
    pub file_bytes: u64,
    /// The signature and the dictionary. They are not garbage, since a copy would need them too.
    pub overhead_bytes: u64,
}

impl BlobWriter {
    pub fn new(file: NamedFile, number: FileNumber) -> Self {
        let mut buffer = Vec::new();
        buffer.put_signature(BLOB_SIGNATURE);
        let size =
            BlobFileSize { file_bytes: BLOB_HEADER_BYTES, overhead_bytes: BLOB_HEADER_BYTES };
        Self { file, number, buffer, size, dictionary_offset: None }
    }

    pub fn get_len(&self) -> u64 {
        self.size.file_bytes
    }

    /// Appends a dictionary, unless it is empty or the file has one. The file is under 4 GiB so far.
    pub fn add_dictionary(&mut self, encoded_dictionary: &[u8]) -> Result<()> {
        if encoded_dictionary.is_empty() || self.dictionary_offset.is_some() {
            return Ok(());
        }
        let (start, offset) = (self.buffer.len(), self.get_len());
        let stored_len = encoded_dictionary.len() + DICTIONARY_FRAMING_BYTES;
        reserve_bytes(&mut self.buffer, stored_len)?;
        self.buffer.put_u32(encoded_dictionary.len() as u32);
        self.buffer.extend_from_slice(encoded_dictionary);
        append_checksum(&mut self.buffer, start, self.number.checksum_seed(offset));
        self.size.file_bytes += stored_len as u64;
        self.size.overhead_bytes += stored_len as u64;
        self.dictionary_offset = Some(offset.try_into().expect("a full file takes no more values"));
        Ok(())
    }

    /// Appends `stored`, which `pointer` describes, and returns the pointer to the new copy.
    pub fn add_value(&mut self, stored: &[u8], mut pointer: BlobPointer) -> Result<BlobPointer> {
        let is_buffered = stored.len() < BUFFER_BYTES;
        if is_buffered {
            reserve_bytes(&mut self.buffer, stored.len())?;
            self.buffer.extend_from_slice(stored);
        }
        if !is_buffered || self.buffer.len() >= BUFFER_BYTES {
            self.file.append(&self.buffer)?;
            self.buffer.clear();
        }
        if !is_buffered {
            self.file.append(stored)?;
        }
        if pointer.codec == BlobCodec::ZstdWithDictionary {
            pointer.dictionary_offset =
                self.dictionary_offset.expect("the dictionary is added first");
        }
        (pointer.file_number, pointer.offset) = (self.number, self.get_len());
        self.size.file_bytes += stored.len() as u64;
        Ok(pointer)
    }

    /// Syncs the file.
    pub fn finish(mut self) -> Result<BlobFileSize> {
        self.file.append(&self.buffer)?;
        self.file.sync_and_close()?;
        Ok(self.size)
    }
}

/// Reads the dictionary that `pointer` names. The outer error is one of `read_range`.
pub(crate) fn read_dictionary(
    pointer: &BlobPointer,
    file_size: u64,
    read_range: impl Fn(Range<u64>) -> Result<Bytes>,
) -> Result<Decoded<ZstdDictionary>> {
    let start = u64::from(pointer.dictionary_offset);
    let len_bytes = read_range(start.min(file_size)..file_size.min(start + 4))?;
    let len = Decoder(&len_bytes).u32().unwrap_or(u32::MAX);
    let end = start + u64::from(len) + DICTIONARY_FRAMING_BYTES as u64;
    if len > MAX_ENCODED_DICTIONARY_BYTES || end > file_size {
        return Ok(Err(Malformed::Corrupt("the length of a zstd dictionary is out of range")));
    }
    let stored = read_range(start..end)?;
    let checked = strip_checksum(&stored, pointer.file_number.checksum_seed(start));
    Ok(checked.and_then(|checked| ZstdDictionary::decode(&checked[len_bytes.len()..])))
}
