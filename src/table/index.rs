//! The index: which data block could hold a key.
//!
//! Each block has a separator that is at or after its last key, and before the next block's first
//! key unless those two are versions of one key. In memory, each group of separators stores its
//! common prefix once, so long keys that share prefixes cost little more than short ones.

use std::cmp::Ordering;
use std::ops::Range;

use crate::util::allocation::{reserve_bytes, reserve_decoded};
use crate::util::bytewise::{common_prefix_len, compare};
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, Result, require};
use crate::util::huge_page_pool::{HugePagePool, PooledArray};
use crate::util::memory::prefetch_all;
use crate::util::search_tree::{SearchTree, SortedKeys};

/// A block whose stored size is at least this has one key, which is its separator. So a false
/// positive never reads a large value.
pub(super) const LARGE_BLOCK_BYTES: u64 = 128 << 10;
const SEPARATORS_PER_PREFIX: usize = 32;
/// A block contains its last key, and compression shrinks a block by less than this factor.
const MAX_SEPARATOR_BYTES_PER_BLOCK_BYTE: u64 = 256;
/// The lengths of the shared prefix, the suffix and the block, as varints.
const MAX_ENTRY_FRAMING_BYTES: usize = 3 + 3 + 10;

#[derive(Default)]
pub(super) struct IndexBuilder {
    pub encoded: Vec<u8>,
    last_separator: Vec<u8>,
}

impl IndexBuilder {
    /// Starts the entry of a block that ends with `last_key`. `next_key` starts the next block.
    pub fn add_separator(&mut self, last_key: &[u8], next_key: Option<&[u8]>) -> Result<()> {
        let shortened = next_key.and_then(|next_key| {
            let len = common_prefix_len(last_key, next_key) + 1;
            (len < next_key.len()).then(|| &next_key[..len])
        });
        let separator = shortened.unwrap_or(last_key);
        let shared_len = common_prefix_len(&self.last_separator, separator);
        reserve_bytes(&mut self.encoded, separator.len() - shared_len + MAX_ENTRY_FRAMING_BYTES)?;
        self.encoded.put_varint(shared_len as u64);
        self.encoded.put_bytes(&separator[shared_len..]);
        separator.clone_into(&mut self.last_separator);
        Ok(())
    }

    /// Completes the entry that [`add_separator`](Self::add_separator) started.
    pub fn add_block_len(&mut self, stored_len: u64) {
        self.encoded.put_varint(stored_len);
    }
}

pub(super) struct Index {
    entries: IndexEntries,
    search_tree: SearchTree,
}

struct IndexEntries {
    /// The offset of each block, then the end of the last block.
    offsets: PooledArray<u64>,
    /// The common prefix of each group of separators.
    prefixes: KeyArray,
    suffixes: KeyArray,
}

/// Byte strings in one allocation.
struct KeyArray {
    bytes: Vec<u8>,
    /// The start of each string, then the end of the last.
    offsets: Vec<u32>,
}

impl KeyArray {
    fn new() -> Self {
        Self { bytes: Vec::new(), offsets: vec![0] }
    }

    #[inline]
    fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.offsets[index] as usize..self.offsets[index + 1] as usize]
    }

    /// Appends the first `shared_len` bytes of the last string, followed by `suffix`.
    fn push(&mut self, shared_len: usize, suffix: &[u8]) -> Decoded<()> {
        let last_start = self.offsets[self.offsets.len().saturating_sub(2)] as usize;
        require(shared_len <= self.bytes.len() - last_start, "an index prefix is too long")?;
        let end = self.bytes.len() as u64 + (shared_len + suffix.len()) as u64;
        require(u32::try_from(end).is_ok(), "the index is too large")?;
        reserve_decoded(&mut self.bytes, shared_len + suffix.len())?;
        reserve_decoded(&mut self.offsets, 1)?;
        self.bytes.extend_from_within(last_start..last_start + shared_len);
        self.bytes.extend_from_slice(suffix);
        self.offsets.push(end as u32);
        Ok(())
    }

    fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to_fit();
        self.offsets.shrink_to_fit();
    }

    fn get_memory_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.offsets)
    }
}

impl SortedKeys for IndexEntries {
    #[inline]
    fn compare_key(&self, index: usize, target: &[u8]) -> Ordering {
        let prefix = self.prefixes.get(index / SEPARATORS_PER_PREFIX);
        match target.strip_prefix(prefix) {
            Some(target_suffix) => compare(self.suffixes.get(index), target_suffix),
            None => prefix.cmp(target),
        }
    }

    #[inline]
    fn prefetch(&self, candidates: Range<usize>) {
        prefetch_all(&self.offsets[candidates.start..=candidates.end]);
    }
}

impl Index {
    /// `has_shared_prefixes` is false in table format 1, which stores each separator whole.
    pub fn decode(
        encoded: &[u8],
        has_shared_prefixes: bool,
        smallest_key: &[u8],
        file_size: u64,
    ) -> Decoded<Self> {
        let (mut separators, mut offsets) = (KeyArray::new(), vec![0]);
        let (mut decoder, mut end) = (Decoder(encoded), 0u64);
        while !decoder.0.is_empty() {
            let shared_len: usize =
                if has_shared_prefixes { decoder.read_varint_as()? } else { 0 };
            let (suffix, block_len) = (decoder.bytes()?, decoder.varint()?);
            end = end.saturating_add(block_len);
            require(end <= file_size, "the index points outside the file")?;
            let max_len = block_len * MAX_SEPARATOR_BYTES_PER_BLOCK_BYTE;
            require(shared_len as u64 <= max_len, "an index prefix is too long")?;
            separators.push(shared_len, suffix)?;
            if let Some(previous) = offsets.len().checked_sub(2) {
                let is_sorted =
                    compare(separators.get(previous), separators.get(previous + 1)).is_le();
                require(is_sorted, "the index is out of order")?;
            }
            reserve_decoded(&mut offsets, 1)?;
            offsets.push(end);
        }
        offsets.shrink_to_fit();

        let block_count = offsets.len() - 1;
        let (mut prefixes, mut suffixes) = (KeyArray::new(), KeyArray::new());
        for first in (0..block_count).step_by(SEPARATORS_PER_PREFIX) {
            let last = block_count.min(first + SEPARATORS_PER_PREFIX) - 1;
            let prefix_len = common_prefix_len(separators.get(first), separators.get(last));
            prefixes.push(0, &separators.get(first)[..prefix_len])?;
            for index in first..=last {
                suffixes.push(0, &separators.get(index)[prefix_len..])?;
            }
        }
        prefixes.shrink_to_fit();
        suffixes.shrink_to_fit();
        let search_tree =
            SearchTree::new(block_count, |index| separators.get(index), smallest_key)?;
        Ok(Self {
            entries: IndexEntries { offsets: offsets.into(), prefixes, suffixes },
            search_tree,
        })
    }

    /// Moves the arrays that every search reads.
    pub fn move_to_pool(&mut self, pool: &HugePagePool) {
        pool.relocate_array(&mut self.entries.offsets);
        self.search_tree.move_to_pool(pool);
    }

    #[inline]
    pub fn get_block_count(&self) -> usize {
        self.entries.offsets.len() - 1
    }

    /// The first block that could hold `key`, which lies between the table's first and last keys.
    #[inline]
    pub fn find_block(&self, key: &[u8]) -> usize {
        self.search_tree.find_lower_bound(&self.entries, key)
    }

    #[inline]
    pub fn find_leaf(&self, key: &[u8]) -> usize {
        self.search_tree.find_leaf(&self.entries, key)
    }

    #[inline]
    pub fn search_leaf(&self, leaf: usize, key: &[u8]) -> usize {
        self.search_tree.search_leaf(leaf, &self.entries, key)
    }

    /// The blocks whose separator equals `key`. All but the first hold only versions of `key`.
    pub fn find_separator_range(&self, key: &[u8]) -> Range<usize> {
        let [start, end] = [Ordering::Equal, Ordering::Greater].map(|ordering| {
            let (mut low, mut high) = (0, self.get_block_count());
            while low < high {
                let middle = low.midpoint(high);
                if self.compare_separator(middle, key) < ordering {
                    low = middle + 1;
                } else {
                    high = middle;
                }
            }
            low
        });
        start..end
    }

    pub fn find_block_at_offset(&self, offset: u64) -> Option<usize> {
        self.entries.offsets[..self.get_block_count()].binary_search(&offset).ok()
    }

    #[inline]
    pub fn compare_separator(&self, block_index: usize, key: &[u8]) -> Ordering {
        self.entries.compare_key(block_index, key)
    }

    pub fn get_separator(&self, block_index: usize) -> Vec<u8> {
        let prefix = self.entries.prefixes.get(block_index / SEPARATORS_PER_PREFIX);
        [prefix, self.entries.suffixes.get(block_index)].concat()
    }

    /// Whether the index alone shows that the block does not hold `key`.
    #[inline]
    pub fn excludes_key(&self, block_index: usize, key: &[u8]) -> bool {
        let range = self.get_block_range(block_index);
        range.end - range.start >= LARGE_BLOCK_BYTES
            && self.compare_separator(block_index, key).is_ne()
    }

    #[inline]
    pub fn get_offset(&self, block_index: usize) -> u64 {
        self.entries.offsets[block_index]
    }

    #[inline]
    pub fn get_block_range(&self, block_index: usize) -> Range<u64> {
        self.get_offset(block_index)..self.get_offset(block_index + 1)
    }

    pub fn get_memory_bytes(&self) -> usize {
        let IndexEntries { offsets, prefixes, suffixes } = &self.entries;
        let separator_bytes = prefixes.get_memory_bytes() + suffixes.get_memory_bytes();
        size_of_val(&**offsets) + separator_bytes + self.search_tree.get_memory_bytes()
    }
}
