//! A table's prefix filter block: a Bloom filter over the distinct prefixes of its keys, tombstones
//! included, and the extractor that defined them.

use super::Table;
use super::block::Block;
use super::filter::FilterBuilder;
use crate::base::key::HashSeed;
use crate::base::layout::{Field, Part};
use crate::options::prefix_extractor::PrefixExtractor;
use crate::options::settings::Filter;
use crate::sketch::CacheLineFilter;
use crate::util::allocation::reserve_bytes;
use crate::util::bytewise::common_prefix_len;
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, Result, require};

/// About 0.4% false positives, whatever the point filter is. One costs a seek and a block read,
/// which is several times the cost of a whole scan that every filter rejects.
const BITS_PER_PREFIX: f64 = 12.0;

pub(crate) struct PrefixFilter {
    /// Never `None`. The keyspace's setting may have changed since the table was written.
    pub extractor: PrefixExtractor,
    /// The number of distinct prefix hashes.
    prefix_count: u64,
    /// Holds each prefix's hash under the table's seed.
    pub bloom: CacheLineFilter,
}

impl PrefixFilter {
    pub(super) fn decode(block: &[u8]) -> Decoded<Self> {
        let mut decoder = Decoder(block);
        let extractor = PrefixExtractor::decode(&mut decoder)?;
        require(extractor != PrefixExtractor::None, "the prefix filter has no extractor")?;
        let prefix_count = decoder.varint()?;
        Ok(Self { extractor, prefix_count, bloom: CacheLineFilter::decode(decoder.0)? })
    }

    /// The block as `inspect` shows it.
    pub(super) fn describe_block(&self) -> Part {
        let rate = self.bloom.predicted_rate(self.prefix_count);
        Part::new("prefix filter block")
            .with_text("extractor", self.extractor)
            .with_number("prefixes", self.prefix_count)
            .with_number("bits", self.bloom.bits())
            .with_number("probes", self.bloom.hashes().into())
            .with("predicted_false_positives", Field::Rate(rate))
    }

    /// Whether a scan within the prefix of `key` would skip the table.
    pub(super) fn rejects_key(&self, key: &[u8], hash_seed: HashSeed) -> bool {
        let prefix = self.extractor.extract_prefix(key);
        prefix.is_some_and(|prefix| !self.bloom.contains_hash(hash_seed.hash_key(prefix).hash))
    }
}

pub(super) struct PrefixFilterBuilder {
    extractor: PrefixExtractor,
    filter: FilterBuilder,
    prefix_count: u64,
    last_hash: Option<u64>,
}

impl PrefixFilterBuilder {
    /// `None` if `extractor` defines no prefixes.
    pub fn new(extractor: PrefixExtractor) -> Option<Self> {
        let filter = FilterBuilder::new(Filter::bloom(BITS_PER_PREFIX));
        let builder = Self { extractor, filter, prefix_count: 0, last_hash: None };
        (extractor != PrefixExtractor::None).then_some(builder)
    }

    /// Keys are added in order, so those with one prefix are adjacent.
    pub fn add_key(&mut self, key: &[u8], hash_seed: HashSeed) -> Result<()> {
        let Some(prefix) = self.extractor.extract_prefix(key) else { return Ok(()) };
        let prefix = hash_seed.hash_key(prefix);
        if self.last_hash.replace(prefix.hash) != Some(prefix.hash) {
            self.filter.add(prefix)?;
            self.prefix_count += 1;
        }
        Ok(())
    }

    /// The prefix filter block.
    pub fn finish(self) -> Result<Vec<u8>> {
        let mut header = Vec::new();
        self.extractor.encode(&mut header);
        header.put_varint(self.prefix_count);
        let mut block = self.filter.finish()?;
        reserve_bytes(&mut block, header.len())?;
        block.splice(..0, header);
        Ok(block)
    }
}

impl Table {
    /// Whether the table has a key with `prefix`, from the block and the index after a seek to a
    /// target within the prefix or at its end. The seek ended at `entry_index` of the given block.
    ///
    /// Such a key would be adjacent to the target. If it is in another block, the separator
    /// between the two blocks has the prefix too, and every separator is a prefix of a stored key.
    pub(super) fn has_prefix_at_seek_position(
        &self,
        prefix: &[u8],
        (block_index, block, contents): (usize, Block, &[u8]),
        entry_index: usize,
    ) -> Decoded<bool> {
        let block_prefix = block.get_prefix(contents);
        let shared_len = common_prefix_len(block_prefix, prefix);
        if shared_len == prefix.len() {
            return Ok(true);
        }
        for index in [entry_index, entry_index.wrapping_sub(1)] {
            if shared_len == block_prefix.len() && index < block.get_entry_count() {
                let suffix = block.decode_suffix(contents, index)?;
                if suffix.starts_with(&prefix[shared_len..]) {
                    return Ok(true);
                }
            }
        }
        let separator_index = match entry_index {
            0 => block_index.checked_sub(1),
            _ => (entry_index == block.get_entry_count()).then_some(block_index),
        };
        Ok(separator_index.is_some_and(|index| self.index.get_separator(index).starts_with(prefix)))
    }
}
