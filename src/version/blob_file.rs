//! A [blob file](crate::blob)'s handle, through which its values are read and verified.

use std::collections::BTreeSet;
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{StoredFile, TableCache, TemporaryFile, Version};
use crate::base::key::KeyspaceId;
use crate::base::trace::{Observer, Step};
use crate::base::value::{SHARED_VALUE_BYTES, ValueRef};
use crate::blob::{BlobCodec, BlobFileSize, BlobPointer, read_dictionary};
use crate::fs::{FileName, FileNumber, ReadFile};
use crate::util::allocation::copy_bytes;
use crate::util::error::{Decoded, Error, Malformed, Result};
use crate::util::memory::prefetch_all;
use crate::util::zstd::ZstdDictionary;

/// The CPU's own prefetcher covers the rest of a longer value.
const MAX_PREFETCH_BYTES: usize = 4096;

/// Each table that points into the file holds its handle, so the file outlives their readers.
pub(crate) struct BlobFile {
    pub number: FileNumber,
    /// See [`BlobFileSize`].
    pub overhead_bytes: u64,
    /// Set when garbage collection cannot read a value. The file is then left as it is.
    pub corruption: OnceLock<Error>,
    /// The keyspaces that have pointed into the file since it was opened.
    pub keyspaces: Mutex<BTreeSet<KeyspaceId>>,
    /// The open file, and its mapping if it has one.
    opened: OnceLock<(Arc<dyn ReadFile>, Option<Bytes>)>,
    /// Loaded for the first value that needs it.
    dictionary: OnceLock<ZstdDictionary>,
    cache: TableCache,
    /// Last, so that the file is unmapped before it is removed.
    file: StoredFile,
}

/// A verified value.
pub(crate) struct BlobValue {
    bytes: Bytes,
    /// A slice of the file's mapping must be copied for the user, or it would pin the file.
    is_mapped: bool,
    /// Whether it was found in the block cache.
    pub is_cache_hit: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct BlobAccess {
    pub purpose: ReadPurpose,
    /// Whether the caller has issued readahead for the value.
    pub is_prefetched: bool,
    /// The stored size of the live values in all of the database's blob files.
    pub total_live_bytes: u64,
}

impl BlobAccess {
    pub fn new(version: &Version, purpose: ReadPurpose, is_prefetched: bool) -> Self {
        Self { purpose, is_prefetched, total_live_bytes: version.totals.blob_bytes }
    }
}

/// It decides whether a value is added to the block cache.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum ReadPurpose {
    Get,
    /// It adds a value only if that evicts nothing.
    Scan,
    /// A long scan of data that was not in memory. It is unlikely to be repeated, so it adds nothing.
    ColdScan,
}

impl BlobValue {
    fn from_vec(value: Vec<u8>) -> Self {
        Self { bytes: value.into(), is_mapped: false, is_cache_hit: false }
    }

    #[inline]
    pub fn as_value_ref(&self) -> ValueRef<'_> {
        ValueRef { bytes: &self.bytes, block: (!self.is_mapped).then_some(&self.bytes) }
    }
}

impl BlobFile {
    /// The handle of a file that a manifest names. It performs no I/O.
    pub(super) fn get_handle(
        cache: &TableCache,
        number: FileNumber,
        size: BlobFileSize,
    ) -> Decoded<Arc<Self>> {
        let existing = cache.get_blob_registry().find_handle(number);
        existing
            .filter(|handle| handle.file_size == size.file_bytes)
            .map_or_else(|| Self::register_handle(cache, number, size, None), Ok)
    }

    /// Opens a file whose size is not known: a linked WAL, or for a repair, one that no manifest names.
    pub fn open_file(
        cache: &TableCache,
        number: FileNumber,
        temporary_file: Option<TemporaryFile>,
    ) -> Result<Arc<Self>> {
        let file_bytes = cache.get_context().open_file(FileName::Blob(number))?.size();
        let size = BlobFileSize { file_bytes, overhead_bytes: 0 };
        Self::register_handle(cache, number, size, temporary_file)
            .map_err(|cause| cause.within("a blob file"))
    }

    /// The handle of a file that has just been written and synced.
    pub fn from_new_file(
        cache: &TableCache,
        file: TemporaryFile,
        size: BlobFileSize,
    ) -> Result<Arc<Self>> {
        Self::register_handle(cache, file.number, size, Some(file))
            .map_err(|cause| cause.within("a blob file"))
    }

    fn register_handle(
        cache: &TableCache,
        number: FileNumber,
        BlobFileSize { file_bytes, overhead_bytes }: BlobFileSize,
        temporary_file: Option<TemporaryFile>,
    ) -> Decoded<Arc<Self>> {
        let file = StoredFile::new(
            cache.get_context(),
            FileName::Blob(number),
            file_bytes,
            temporary_file,
        );
        let (corruption, keyspaces, opened, dictionary) = Default::default();
        let handle = Self {
            number,
            overhead_bytes,
            corruption,
            keyspaces,
            opened,
            dictionary,
            cache: cache.clone(),
            file,
        };
        cache.get_blob_registry().insert_handle(number, handle)
    }

    /// Reads a value for a get or a scan.
    pub fn read_value(
        &self,
        pointer: &BlobPointer,
        access: BlobAccess,
        observer: &mut impl Observer,
    ) -> Result<BlobValue> {
        let (cache_key, value_len) = ((self.number, pointer.offset), u64::from(pointer.value_len));
        let is_in_place = pointer.codec == BlobCodec::None && self.load_file()?.1.is_some();
        let cache = self.context.block_cache.as_ref().filter(|cache| {
            // A copy of a mapped value saves only its checksum. That pays if all the values fit, or
            // if a get can share a long one.
            let is_copy_useful = cache.can_hold_all(access.total_live_bytes)
                || (access.purpose == ReadPurpose::Get && value_len >= SHARED_VALUE_BYTES as u64);
            (!is_in_place || is_copy_useful) && cache.can_hold(value_len)
        });
        let cached = cache.and_then(|cache| cache.blocks.get(&cache_key));

        let (offset, size, is_cached) =
            (pointer.offset, pointer.stored_len.into(), cached.is_some());
        observer.get_stats_mut().blobs_read += 1;
        observer.get_stats_mut().blob_bytes_read += size;
        observer
            .record_steps(|| [Step::Blob { file: self.name.to_string(), offset, size, is_cached }]);
        if let Some(bytes) = cached {
            return Ok(BlobValue { bytes, is_mapped: false, is_cache_hit: true });
        }

        if !access.is_prefetched {
            self.issue_readahead(pointer);
        }
        let mut value = self.decompress_value(pointer, self.read_stored_value(pointer)?)?;
        let admitting_cache = cache.filter(|cache| match access.purpose {
            ReadPurpose::Get => true,
            ReadPurpose::Scan => cache.claim_free_space(value_len),
            ReadPurpose::ColdScan => false,
        });
        if let Some(cache) = admitting_cache {
            if value.is_mapped {
                value = BlobValue::from_vec(copy_bytes(&value.bytes)?);
            }
            cache.blocks.insert(cache_key, value.bytes.clone());
        }
        Ok(value)
    }

    /// Reads a value, bypassing the cache and the counters.
    pub fn read_uncached_value(&self, pointer: &BlobPointer) -> Result<BlobValue> {
        self.issue_readahead(pointer);
        self.decompress_value(pointer, self.read_stored_value(pointer)?)
    }

    /// The bytes that `pointer` points to, verified but not decompressed.
    pub fn read_stored_value(&self, pointer: &BlobPointer) -> Result<BlobValue> {
        let to_error = |cause: Malformed| cause.at(&self.get_path(), pointer.offset);
        let range = self.get_range(pointer).map_err(to_error)?;
        let (_, mapping) = self.load_file()?;
        let bytes = match mapping {
            Some(mapping) => mapping.slice(range.start as usize..range.end as usize),
            None => self.read_range(range)?,
        };
        prefetch_all(&bytes[..bytes.len().min(MAX_PREFETCH_BYTES)]);
        pointer.verify_checksum(&bytes).map_err(to_error)?;
        Ok(BlobValue { bytes, is_mapped: mapping.is_some(), is_cache_hit: false })
    }

    /// False until the file has been read.
    pub fn is_mapped(&self) -> bool {
        self.opened.get().is_some_and(|(_, mapping)| mapping.is_some())
    }

    /// Starts the disk read of a value. The read itself reports any error.
    pub fn issue_readahead(&self, pointer: &BlobPointer) {
        if let (Ok(range), Ok((file, _))) = (self.get_range(pointer), self.load_file()) {
            file.will_need(range);
        }
    }

    /// See [`ReadFile::preload`].
    pub fn preload_file(&self, total_bytes: u64) -> bool {
        self.load_file().is_ok_and(|(file, _)| file.preload(total_bytes))
    }

    fn decompress_value(&self, pointer: &BlobPointer, stored: BlobValue) -> Result<BlobValue> {
        let dictionary = (pointer.codec == BlobCodec::ZstdWithDictionary)
            .then(|| self.load_dictionary(pointer))
            .transpose()?;
        let result =
            pointer.codec.decompress_value(&stored.bytes, pointer.value_len as usize, dictionary);
        let value = result.map_err(|cause| cause.at(&self.get_path(), pointer.offset))?;
        Ok(value.map_or(stored, BlobValue::from_vec))
    }

    fn load_dictionary(&self, pointer: &BlobPointer) -> Result<&ZstdDictionary> {
        if let Some(dictionary) = self.dictionary.get() {
            return Ok(dictionary);
        }
        let dictionary = read_dictionary(pointer, self.file_size, |range| self.read_range(range))?
            .map_err(|cause| cause.at(&self.get_path(), pointer.dictionary_offset.into()))?;
        Ok(self.dictionary.get_or_init(|| dictionary))
    }

    fn read_range(&self, range: Range<u64>) -> Result<Bytes> {
        let result = self.load_file()?.0.read(range);
        result.map_err(|cause| self.context.directory.convert_read_error(self.name, cause))
    }

    fn get_range(&self, pointer: &BlobPointer) -> Decoded<Range<u64>> {
        let end = pointer.offset.checked_add(pointer.stored_len.into());
        let end = end.filter(|&end| end <= self.file_size).ok_or(Malformed::TRUNCATED)?;
        Ok(pointer.offset..end)
    }

    fn load_file(&self) -> Result<&(Arc<dyn ReadFile>, Option<Bytes>)> {
        if let Some(opened) = self.opened.get() {
            return Ok(opened);
        }
        let file = self.pin_file()?;
        let mapping = file.mapping();
        Ok(self.opened.get_or_init(|| (file, mapping)))
    }
}

impl Deref for BlobFile {
    type Target = StoredFile;

    fn deref(&self) -> &StoredFile {
        &self.file
    }
}

impl Drop for BlobFile {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the registry's lock.
        if !self.cache.get_directory().is_inherited() {
            self.cache.get_blob_registry().remove_dropped_handle(self.number);
        }
    }
}
