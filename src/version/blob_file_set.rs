//! The blob files of a version, and how much of each its tables point to.
//!
//! The manifest has no records of blob files as such. Each table's metadata lists its references,
//! so a file is live exactly while a table has one, whatever removed the others: a compaction, a
//! range deletion or a dropped keyspace.

use std::sync::Arc;

use rpds::RedBlackTreeMapSync;

use super::version_edit::{decode_counter, decode_limited};
use super::{BlobFile, TableCache};
use crate::blob::{BlobFileSize, BlobPointer};
use crate::fs::FileNumber;
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, Malformed, Result, require};

/// Keeps sums over many files from overflowing.
const MAX_FILE_BYTES: u64 = 1 << 40;

/// The stored bytes of one blob file that a table, or all tables, point to.
#[derive(Clone)]
pub(crate) struct BlobReference {
    pub file: Arc<BlobFile>,
    pub live_bytes: u64,
}

impl BlobReference {
    /// Four varints.
    pub(super) const MAX_ENCODED_BYTES: usize = 40;

    /// For the sum over all tables: the bytes that nothing points to, a WAL's framing included.
    pub fn get_garbage_bytes(&self) -> u64 {
        self.file.file_size.saturating_sub(self.live_bytes + self.file.overhead_bytes)
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        for number in
            [self.file.number.0, self.file.file_size, self.file.overhead_bytes, self.live_bytes]
        {
            out.put_varint(number);
        }
    }

    pub(super) fn decode(decoder: &mut Decoder<'_>, table_cache: &TableCache) -> Decoded<Self> {
        let number = FileNumber(decode_counter(decoder)?);
        let file_bytes = decode_limited(decoder, MAX_FILE_BYTES)?;
        let size =
            BlobFileSize { file_bytes, overhead_bytes: decode_limited(decoder, file_bytes)? };
        let live_bytes = decode_limited(decoder, file_bytes)?;
        require(live_bytes > 0, "a reference to a blob file is empty")?;
        Ok(Self { file: BlobFile::get_handle(table_cache, number, size)?, live_bytes })
    }
}

/// A persistent map, so a clone takes constant time.
#[derive(Clone, Default)]
pub(crate) struct BlobFileSet {
    files: RedBlackTreeMapSync<FileNumber, BlobReference>,
    garbage_bytes: u64,
}

impl BlobFileSet {
    /// In order of file number.
    pub fn iter(&self) -> impl Iterator<Item = &BlobReference> {
        self.files.values()
    }

    pub fn get(&self, number: FileNumber) -> Option<&BlobReference> {
        self.files.get(&number)
    }

    pub fn get_garbage_bytes(&self) -> u64 {
        self.garbage_bytes
    }

    /// Decodes the value of a `BlobPointer` entry, and finds its file.
    pub fn resolve_pointer(&self, encoded: &[u8]) -> Result<(BlobPointer, &Arc<BlobFile>)> {
        let resolved = BlobPointer::decode(encoded).and_then(|pointer| {
            let cause = Malformed::Corrupt("it names a blob file that the manifest does not");
            Ok((pointer, &self.get(pointer.file_number).ok_or(cause)?.file))
        });
        resolved.map_err(|cause| cause.within("a blob pointer"))
    }

    pub fn add_reference(&mut self, reference: &BlobReference) {
        let live_bytes = self.get(reference.file.number).map_or(0, |total| total.live_bytes);
        self.set_live_bytes(&reference.file, live_bytes + reference.live_bytes);
    }

    /// `reference` was added earlier.
    pub(super) fn remove_reference(&mut self, reference: &BlobReference) {
        let live_bytes = self.get(reference.file.number).map_or(0, |total| total.live_bytes);
        self.set_live_bytes(&reference.file, live_bytes.saturating_sub(reference.live_bytes));
    }

    fn set_live_bytes(&mut self, file: &Arc<BlobFile>, live_bytes: u64) {
        self.garbage_bytes -= self.get(file.number).map_or(0, BlobReference::get_garbage_bytes);
        if live_bytes == 0 {
            self.files.remove_mut(&file.number);
        } else {
            let total = BlobReference { file: file.clone(), live_bytes };
            self.garbage_bytes += total.get_garbage_bytes();
            self.files.insert_mut(file.number, total);
        }
    }
}
