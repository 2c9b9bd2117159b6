//! An open table, and the point lookup in it (LevelDB's `table/table.cc`).

use std::sync::Arc;

use super::blob_sizes::BlobSizes;
use super::block::Block;
use super::block_reader::{BlockContents, BlockReader, TableContext};
use super::filter::TableFilter;
use super::format::{MetaBlock, MetaIndex, Properties};
use super::index::Index;
use super::pinned_blocks::PinnedBlocks;
use super::prefix_filter::PrefixFilter;
use crate::base::key::{Entry, HashedKey, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::base::range_tombstone::RangeTombstoneSet;
use crate::base::trace::Observer;
use crate::base::value::StoredValue;
use crate::fs::{FileNumber, ReadFile};
use crate::sketch::HyperLogLog;
use crate::util::bytewise::compare;
use crate::util::error::{Decoded, Result, require};
use crate::util::memory::prefetch_all;

pub(crate) struct Table {
    pub filter: TableFilter,
    pub prefix_filter: Option<PrefixFilter>,
    pub properties: Properties,
    pub range_tombstones: RangeTombstoneSet,
    pub(super) index: Index,
    pub(super) blocks: BlockReader,
    pub(super) pinned_blocks: PinnedBlocks,
    /// An encoded HyperLogLog, which is small for a small table.
    key_sketch: Vec<u8>,
    pub(super) blob_sizes: BlobSizes,
}

/// A table together with what the manifest records about how to read it.
#[derive(Clone, Copy)]
pub(crate) struct TableView<'a> {
    pub table: &'a Table,
    /// The sequence number of the entries that store none. It is nonzero after a bulk load.
    pub base_sequence: SequenceNumber,
    /// If a compaction has consumed the start of the table, the first key that is still live.
    pub live_start: Option<&'a [u8]>,
}

impl Table {
    /// Loads and verifies everything but the data blocks.
    pub fn open(
        context: &Arc<TableContext>,
        number: FileNumber,
        file: Arc<dyn ReadFile>,
    ) -> Result<Self> {
        let mut blocks = BlockReader::new(context, number, file);
        let meta_index = MetaIndex::read(&blocks)?;
        let properties = meta_index.read_properties()?;
        let mut index = meta_index.read_index(&properties.smallest)?;
        require((index.get_block_count() == 0) == (properties.entries == 0), "the index is empty")
            .map_err(|cause| blocks.create_error(cause, meta_index.offset))?;
        let mut filter = meta_index.read_block(MetaBlock::Filter, TableFilter::decode)?;
        let mut prefix_filter = meta_index.read_prefix_filter()?;
        let key_sketch = meta_index.read_block(MetaBlock::KeySketch, |bytes| {
            decode_key_sketch(bytes).map(|_| bytes.to_vec())
        })?;
        let range_tombstones = RangeTombstoneSet::new(meta_index.read_range_tombstones()?);
        let blob_sizes = meta_index.read_blob_sizes()?;
        blocks.dictionary = meta_index.read_dictionary()?;
        let pinned_blocks = PinnedBlocks::new(&blocks, &properties, index.get_block_count());

        let pool = &context.huge_page_pool;
        index.move_to_pool(pool);
        if let TableFilter::CacheLine(filter) = &mut filter {
            filter.move_to_pool(pool);
        }
        if let Some(prefix_filter) = &mut prefix_filter {
            prefix_filter.bloom.move_to_pool(pool);
        }
        Ok(Self {
            filter,
            prefix_filter,
            properties,
            range_tombstones,
            index,
            blocks,
            pinned_blocks,
            key_sketch,
            blob_sizes,
        })
    }

    #[inline]
    pub fn get_block_count(&self) -> usize {
        self.index.get_block_count()
    }

    pub fn get_index_bytes(&self) -> usize {
        self.index.get_memory_bytes()
    }

    /// Finds and prefetches the index leaf for `key`, which lies between the first and last entries.
    #[inline]
    pub fn find_index_leaf(&self, key: &[u8]) -> usize {
        self.index.find_leaf(key)
    }

    /// The first block that could hold `key`.
    #[inline]
    pub fn search_index_leaf(&self, leaf: usize, key: &[u8]) -> usize {
        self.index.search_leaf(leaf, key)
    }

    /// Starts a disk read of a block, if it does not seem to be in the page cache.
    #[inline]
    pub fn issue_readahead(&self, block_index: usize) {
        if self.pinned_blocks.get_slot(block_index).is_none() {
            self.blocks.issue_readahead(self.index.get_block_range(block_index));
        }
    }

    /// Prefetches a block into the CPU's cache.
    #[inline]
    pub fn prefetch_block(&self, block_index: usize) {
        match self.pinned_blocks.get_slot(block_index) {
            Some((_, slot)) => prefetch_all(slot),
            None => self.blocks.prefetch(self.index.get_block_range(block_index)),
        }
    }

    /// The sketch of the table's keys. `open` has verified it, so this fails only for lack of memory.
    pub fn get_key_sketch(&self) -> Option<HyperLogLog> {
        decode_key_sketch(&self.key_sketch).ok()
    }

    /// The stored size of the data blocks.
    pub fn get_data_bytes(&self) -> u64 {
        self.index.get_offset(self.get_block_count())
    }

    /// The approximate number of bytes that hold `span`, in this file and in blob files.
    pub fn estimate_size(&self, span: &KeySpan) -> u64 {
        let end = span.end.as_ref().map_or(self.get_block_count(), |end| self.seek_block(end));
        let start = self.seek_block(&span.start);
        let block_bytes = self.index.get_offset(end).saturating_sub(self.index.get_offset(start));
        block_bytes.saturating_add(self.blob_sizes.sum_blocks(start..end))
    }

    /// A span that contains the keys of the data block at `offset`, if one starts there.
    pub fn get_block_span(&self, offset: u64) -> Option<KeySpan> {
        let block_index = self.index.find_block_at_offset(offset)?;
        let first_key = match block_index.checked_sub(1) {
            Some(previous) => self.index.get_separator(previous),
            None => self.properties.smallest.clone(),
        };
        Some(KeySpan::new(first_key..=self.index.get_separator(block_index)))
    }

    /// The first block that could hold `key` or a later key; the block count if there is none.
    pub(super) fn seek_block(&self, key: &[u8]) -> usize {
        if compare(key, &self.properties.smallest).is_le() {
            0
        } else if compare(key, &self.properties.largest).is_gt() {
            self.get_block_count()
        } else {
            self.index.find_block(key)
        }
    }

    #[inline]
    fn read_block(&self, index: usize, observer: &mut impl Observer) -> Result<BlockContents<'_>> {
        let range = self.index.get_block_range(index);
        if let Some((_, contents)) = self.get_pinned_block(index) {
            observer.record_block_read(range.start, range.end - range.start, true);
            return Ok(BlockContents::Borrowed(contents));
        }
        self.blocks.read_block(range, &self.properties, observer)
    }
}

impl TableView<'_> {
    /// Probes the filter, and then searches for the version of `key` that is visible at `read_sequence`.
    /// Passes that version and its resolved value to `read`. `known_block` is the result of
    /// [`Table::search_index_leaf`], if the caller has it.
    #[inline]
    pub fn get<T>(
        self,
        key: HashedKey<'_>,
        known_block: Option<usize>,
        read_sequence: SequenceNumber,
        observer: &mut impl Observer,
        read: impl FnOnce(Entry<'_>, Option<StoredValue<'_>>) -> Result<T>,
    ) -> Result<Option<T>> {
        let filter = &self.table.filter;
        let may_contain = filter.may_contain(key);
        if !observer.record_filter_probe(may_contain, || filter.describe_probe(key)) {
            return Ok(None);
        }
        self.search_blocks(
            key.bytes,
            known_block,
            read_sequence,
            may_contain.is_some(),
            observer,
            read,
        )
    }

    #[inline(never)]
    fn search_blocks<T>(
        self,
        key: &[u8],
        known_block: Option<usize>,
        read_sequence: SequenceNumber,
        has_filter: bool,
        observer: &mut impl Observer,
        read: impl FnOnce(Entry<'_>, Option<StoredValue<'_>>) -> Result<T>,
    ) -> Result<Option<T>> {
        let table = self.table;
        let mut block_index = known_block.unwrap_or_else(|| table.index.find_block(key));
        if let (None, Some((_, slot))) = (known_block, table.pinned_blocks.get_slot(block_index)) {
            prefetch_all(slot);
        }
        let mut has_key = false;
        'blocks: while block_index < table.get_block_count()
            && !table.index.excludes_key(block_index, key)
        {
            let contents = table.read_block(block_index, observer)?;
            let to_error =
                |cause| table.blocks.create_error(cause, table.index.get_offset(block_index));
            let block = Block::decode(&contents).map_err(to_error)?;
            let first_index = block.find_lower_bound(&contents, key).map_err(to_error)?;
            let suffix = key.strip_prefix(block.get_prefix(&contents));
            for entry_index in first_index..block.get_entry_count() {
                let stored = block.decode_entry(&contents, entry_index).map_err(to_error)?;
                if suffix != Some(&contents[stored.get_suffix_range()]) {
                    break 'blocks;
                }
                has_key = true;
                let stored = stored.with_base_sequence(self.base_sequence);
                if stored.is_visible_at(read_sequence) {
                    table.record_read_for_pinning(block_index);
                    observer.record_table_search(has_filter, true, Some(stored.kind));
                    let value = &contents[stored.get_value_range()];
                    let entry = Entry { key, value, kind: stored.kind, sequence: stored.sequence };
                    let value = StoredValue::resolve_entry(entry, contents.as_shared());
                    return read(entry, value).map(Some);
                }
                observer.get_stats_mut().entries_skipped += 1;
            }
            // Only a key whose versions reach the end of this block can continue in the next.
            if first_index == block.get_entry_count() {
                break;
            }
            block_index = self.find_version_block(key, block_index + 1, read_sequence, observer)?;
        }
        observer.record_table_search(has_filter, has_key, None);
        Ok(None)
    }

    /// Binary search among the blocks that the versions of `key` fill, from `first_block` on.
    /// Returns the first block that does not end with a version newer than `read_sequence`.
    #[cold]
    pub(super) fn find_version_block(
        self,
        key: &[u8],
        first_block: usize,
        read_sequence: SequenceNumber,
        observer: &mut impl Observer,
    ) -> Result<usize> {
        let table = self.table;
        let (mut low, mut high) = (first_block, table.index.find_separator_range(key).end);
        while low < high {
            let middle = low.midpoint(high);
            let contents = table.read_block(middle, observer)?;
            let last_entry = Block::decode(&contents)
                .and_then(|block| block.decode_entry(&contents, block.get_entry_count() - 1))
                .map_err(|cause| {
                    table.blocks.create_error(cause, table.index.get_offset(middle))
                })?;
            if last_entry.with_base_sequence(self.base_sequence).sequence > read_sequence {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }
}

fn decode_key_sketch(bytes: &[u8]) -> Decoded<HyperLogLog> {
    let sketch = HyperLogLog::decode(bytes)?;
    let is_precision_valid = sketch.precision() == HyperLogLog::DEFAULT_PRECISION;
    require(is_precision_valid, "the key sketch has the wrong precision")?;
    Ok(sketch)
}
