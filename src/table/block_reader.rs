//! Reads a table's blocks from its mapping, its file or the block cache.
//!
//! A mapped, uncompressed block is read in place: the page cache already holds it, and verifying it
//! again costs less than a cache lookup. Only a large value's block is worth a cached copy.

use std::ops::{Deref, Range};
use std::sync::Arc;

use bytes::Bytes;

use super::Properties;
use super::block_cache::BlockCache;
use super::buffer::BlockBuffer;
use super::compression::{DecodedBlock, Dictionary, decode_stored_block};
use crate::base::statistics::{ReadCounters, ReadStats};
use crate::base::trace::Observer;
use crate::base::value::SHARED_VALUE_BYTES;
use crate::fs::{Directory, FileName, FileNumber, ReadFile, ReadMode};
use crate::iterator::Direction;
use crate::util::allocation::copy_bytes;
use crate::util::error::{Decoded, Error, Malformed, Result};
use crate::util::huge_page_pool::HugePagePool;
use crate::util::memory::{MAX_HUGE_PAGE_BYTES, PAGE_BYTES, prefetch_all};

/// The CPU's own prefetcher covers the rest of a longer block.
const MAX_PREFETCH_BYTES: usize = 2048;

const MIN_READAHEAD_BYTES: u64 = 8 << 10;
/// A scan of a mapped file issues no readahead for a smaller window.
const MIN_ADVISED_BYTES: u64 = 32 << 10;
/// A window of this size is read in huge pages.
const MAX_MAPPED_READAHEAD_BYTES: u64 = MAX_HUGE_PAGE_BYTES as u64;
/// A scan holds this much on the heap for each run that is not mapped.
const MAX_COPIED_READAHEAD_BYTES: u64 = 256 << 10;

/// What the tables of one database share.
pub(crate) struct TableContext {
    pub directory: Directory,
    pub counters: ReadCounters,
    read_mode: ReadMode,
    pub block_cache: Option<BlockCache>,
    pub(super) huge_page_pool: HugePagePool,
}

impl TableContext {
    pub fn new(directory: Directory, read_mode: ReadMode, cache_bytes: usize) -> Arc<Self> {
        let block_cache = (cache_bytes > 0).then(|| BlockCache::new(cache_bytes));
        let directory = directory.with_read_mode(read_mode);
        let (counters, huge_page_pool) = Default::default();
        Arc::new(Self { directory, counters, read_mode, block_cache, huge_page_pool })
    }

    /// Opens a table or a blob file without reading it.
    pub fn open_file(&self, name: FileName) -> Result<Arc<dyn ReadFile>> {
        self.directory.open(name, self.read_mode).map(Arc::from)
    }
}

/// A verified block's contents. Borrowing them saves a get the update of a reference count.
pub(super) enum BlockContents<'a> {
    Borrowed(&'a [u8]),
    Shared(Bytes),
    Owned(BlockBuffer),
}

impl BlockContents<'_> {
    #[inline]
    pub fn as_shared(&self) -> Option<&Bytes> {
        if let Self::Shared(bytes) = self { Some(bytes) } else { None }
    }
}

impl Deref for BlockContents<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Shared(bytes) => bytes,
            Self::Owned(bytes) => bytes,
        }
    }
}

/// Whether the block stored at `range` holds a value that reads share instead of copying.
#[inline]
pub(super) fn has_large_value(range: &Range<u64>) -> bool {
    range.end - range.start >= SHARED_VALUE_BYTES as u64
}

/// The verified block that an iterator is in. Moving to another block of the same mapping or buffer
/// updates no reference count.
#[derive(Default)]
pub(super) struct CurrentBlock {
    buffer: Bytes,
    range: Range<usize>,
    /// If present, it is used instead of the other fields.
    owned: Option<BlockBuffer>,
}

impl CurrentBlock {
    /// `contents` is a part of `buffer`.
    #[inline]
    pub fn set_slice(&mut self, buffer: &Bytes, contents: &[u8]) {
        if !std::ptr::eq(&*self.buffer, &**buffer) {
            self.buffer = buffer.clone();
        }
        let start = contents.as_ptr().addr() - buffer.as_ptr().addr();
        self.range = start..start + contents.len();
        self.owned = None;
    }

    /// `self[range]`, with one bounds check instead of two.
    #[inline(always)]
    pub fn get_slice(&self, range: Range<usize>) -> &[u8] {
        match &self.owned {
            Some(owned) => &owned[range],
            None => &self.buffer[self.range.start + range.start..self.range.start + range.end],
        }
    }
}

impl Deref for CurrentBlock {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.owned.as_deref().unwrap_or_else(|| &self.buffer[self.range.clone()])
    }
}

/// The part of a file that a scan has read ahead.
#[derive(Default)]
pub(super) struct Readahead {
    window: Range<u64>,
    /// The window's contents, unless the file is mapped.
    bytes: Bytes,
}

pub(super) struct BlockReader {
    pub number: FileNumber,
    pub context: Arc<TableContext>,
    pub file: Arc<dyn ReadFile>,
    mapping: Option<Bytes>,
    /// Empty until the table's meta blocks have been read.
    pub dictionary: Dictionary,
}

impl BlockReader {
    pub fn new(context: &Arc<TableContext>, number: FileNumber, file: Arc<dyn ReadFile>) -> Self {
        let (mapping, dictionary) = (file.mapping(), Dictionary::default());
        Self { number, context: context.clone(), file, mapping, dictionary }
    }

    pub fn get_file_size(&self) -> u64 {
        self.file.size()
    }

    pub fn is_mapped(&self) -> bool {
        self.mapping.is_some()
    }

    #[cold]
    pub fn create_error(&self, cause: Malformed, offset: u64) -> Error {
        cause.at(&self.context.directory.get_path(FileName::Table(self.number)), offset)
    }

    /// An unverified copy of `range`.
    pub fn read_raw(&self, range: Range<u64>) -> Result<Bytes> {
        let (directory, name) = (&self.context.directory, FileName::Table(self.number));
        self.file.read(range).map_err(|cause| directory.convert_read_error(name, cause))
    }

    /// Reads and decodes a block, bypassing the cache and the counters.
    pub fn decode_block<T>(
        &self,
        range: Range<u64>,
        decode: impl FnOnce(&[u8]) -> Decoded<T>,
    ) -> Result<T> {
        let contents = self.read_copy(range.clone())?;
        decode(&contents).map_err(|cause| self.create_error(cause, range.start))
    }

    /// Reads a data block for a get or a seek.
    #[inline]
    pub fn read_block(
        &self,
        range: Range<u64>,
        properties: &Properties,
        observer: &mut impl Observer,
    ) -> Result<BlockContents<'_>> {
        let (cache_key, stored_len) = ((self.number, range.start), range.end - range.start);
        // This also holds for a table that only points to zstd values, which is small.
        let is_slow_to_decompress = properties.uses_zstd || stored_len > MAX_PREFETCH_BYTES as u64;
        let cache = self.context.block_cache.as_ref().filter(|cache| {
            self.mapping.is_none()
                || has_large_value(&range)
                || (properties.is_compressed()
                    && (is_slow_to_decompress || cache.record_access(cache_key)))
        });
        let cached = cache.and_then(|cache| cache.blocks.get(&cache_key));
        observer.record_block_read(range.start, stored_len, cached.is_some());
        if let Some(contents) = cached {
            return Ok(BlockContents::Shared(contents));
        }
        let contents = self.read_uncached(range.clone())?;
        let Some(cache) = cache else { return Ok(contents) };
        let shared = match contents {
            BlockContents::Shared(shared) => shared,
            BlockContents::Owned(owned) => owned.into_vec().into(),
            BlockContents::Borrowed(mapped)
                if has_large_value(&range) && cache.can_hold(stored_len) =>
            {
                copy_bytes(mapped)?.into()
            }
            BlockContents::Borrowed(_) => return Ok(contents),
        };
        cache.blocks.insert(cache_key, shared.clone());
        Ok(BlockContents::Shared(shared))
    }

    #[inline]
    pub fn read_uncached(&self, range: Range<u64>) -> Result<BlockContents<'_>> {
        let Some(mapping) = &self.mapping else {
            return self.read_copy(range).map(BlockContents::Shared);
        };
        self.advise_multiple_pages(range.clone());
        self.prefetch(range.clone());
        let stored = &mapping[range.start as usize..range.end as usize];
        Ok(match self.decode_stored(stored, range.start)? {
            DecodedBlock::InPlace(contents) => BlockContents::Borrowed(contents),
            DecodedBlock::Decompressed(owned) => BlockContents::Owned(owned),
        })
    }

    /// Whether the cache would retain the block at `range`, given the demand of all open tables.
    pub fn fits_cache(&self, range: &Range<u64>) -> bool {
        let cache = self.context.block_cache.as_ref();
        cache.is_some_and(|cache| cache.meets_demand() && cache.can_hold(range.end - range.start))
    }

    /// If `range` spans several pages, has the kernel read them together and not fault by fault.
    #[inline]
    pub fn advise_multiple_pages(&self, range: Range<u64>) {
        if range.end > (range.start + 1).next_multiple_of(PAGE_BYTES as u64) {
            self.file.will_need(range);
        }
    }

    /// Starts the disk read of a small block that will be accessed after some others.
    #[inline]
    pub fn issue_readahead(&self, range: Range<u64>) {
        if !has_large_value(&range) {
            self.file.will_need(range);
        }
    }

    /// Prefetches all of a mapped block's cache lines at once.
    #[inline]
    pub fn prefetch(&self, range: Range<u64>) {
        if let Some(mapping) = &self.mapping {
            let stored = &mapping[range.start as usize..range.end as usize];
            prefetch_all(&stored[..stored.len().min(MAX_PREFETCH_BYTES)]);
        }
    }

    /// Stores the result of [`read_block`](Self::read_block) in `current`.
    pub fn set_current_block(&self, contents: BlockContents<'_>, current: &mut CurrentBlock) {
        match (contents, &self.mapping) {
            (BlockContents::Owned(owned), _) => current.owned = Some(owned),
            (BlockContents::Shared(shared), _) => current.set_slice(&shared, &shared),
            (BlockContents::Borrowed(mapped), Some(mapping)) => current.set_slice(mapping, mapped),
            (BlockContents::Borrowed(_), None) => unreachable!("only mapped blocks are borrowed"),
        }
    }

    /// Reads a data block for a long scan: with readahead, and bypassing the cache.
    #[inline]
    pub fn stream_block(
        &self,
        range: Range<u64>,
        readahead: &mut Readahead,
        direction: Direction,
        current: &mut CurrentBlock,
        cost: &mut ReadStats,
    ) -> Result<()> {
        cost.record_block_read(range.start, range.end - range.start, false);
        if range.start < readahead.window.start || range.end > readahead.window.end {
            self.move_window(range.clone(), readahead, direction)?;
        }
        let (buffer, buffer_offset) = match &self.mapping {
            Some(mapping) => (mapping, 0),
            None => (&readahead.bytes, readahead.window.start),
        };
        let stored = (range.start - buffer_offset) as usize..(range.end - buffer_offset) as usize;
        match self.decode_stored(&buffer[stored], range.start)? {
            DecodedBlock::InPlace(contents) => current.set_slice(buffer, contents),
            DecodedBlock::Decompressed(owned) => current.owned = Some(owned),
        }
        Ok(())
    }

    /// Each window is twice the last, so a scan never reads much more than it has already used.
    fn move_window(
        &self,
        block: Range<u64>,
        readahead: &mut Readahead,
        direction: Direction,
    ) -> Result<()> {
        let last_len = readahead.window.end - readahead.window.start;
        let max_len =
            if self.is_mapped() { MAX_MAPPED_READAHEAD_BYTES } else { MAX_COPIED_READAHEAD_BYTES };
        let len = (2 * last_len).clamp(MIN_READAHEAD_BYTES, max_len);
        let get_next_range = |range: &Range<u64>| match direction {
            Direction::Forward => range.end..(range.end + len).min(self.get_file_size()),
            Direction::Backward => range.start.saturating_sub(len)..range.start,
        };
        let after_block = get_next_range(&block);
        let window = after_block.start.min(block.start)..after_block.end.max(block.end);
        if self.mapping.is_none() {
            readahead.bytes = self.read_raw(window.clone())?;
        } else if len >= MIN_ADVISED_BYTES {
            // The disk stays one window ahead of the scan.
            if last_len < max_len || block.end - block.start >= MIN_ADVISED_BYTES {
                self.file.will_need(window.clone());
            }
            let next = get_next_range(&window);
            let next = next.start.saturating_sub(MIN_ADVISED_BYTES)..next.end + MIN_ADVISED_BYTES;
            self.file.will_need(next);
        }
        readahead.window = window;
        Ok(())
    }

    #[inline]
    fn decode_stored<'a>(&self, stored: &'a [u8], offset: u64) -> Result<DecodedBlock<'a>> {
        decode_stored_block(stored, self.number.checksum_seed(offset), &self.dictionary)
            .map_err(|cause| self.create_error(cause, offset))
    }

    /// A verified copy of a block's contents.
    fn read_copy(&self, range: Range<u64>) -> Result<Bytes> {
        let stored = self.read_raw(range.clone())?;
        Ok(match self.decode_stored(&stored, range.start)? {
            DecodedBlock::InPlace(contents) => stored.slice_ref(contents),
            DecodedBlock::Decompressed(owned) => owned.into_vec().into(),
        })
    }
}
