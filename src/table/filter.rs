//! A table's filter block (LevelDB's `table/filter_block.cc`): one filter over all its keys. The
//! block is the serialized filter, whose magic says which policy wrote it.

use crate::base::key::HashedKey;
use crate::base::trace::{FuseProbe, Step};
use crate::options::settings::Filter;
use crate::sketch::{BinaryFuseFilter, CacheLineFilter, LevelDbFilter, LineProbe};
use crate::util::allocation::push_item;
use crate::util::error::{Decoded, ErrorKind, Result};

/// An explicit tag is cheaper to test than one that is encoded in a vector's capacity.
#[repr(u8)]
pub(crate) enum TableFilter {
    None,
    CacheLine(CacheLineFilter),
    LevelDb(LevelDbFilter),
    BinaryFuse(BinaryFuseFilter),
}

impl TableFilter {
    /// Whether the table may hold `key`, or `None` if there is no filter.
    #[inline]
    pub fn may_contain(&self, key: HashedKey<'_>) -> Option<bool> {
        match self {
            Self::CacheLine(filter) => Some(filter.contains_hash(key.hash)),
            _ => self.probe_any_policy(key),
        }
    }

    /// Out of line, so that a lookup inlines only the default policy and tests for it once.
    #[inline(never)]
    fn probe_any_policy(&self, key: HashedKey<'_>) -> Option<bool> {
        match self {
            Self::None => None,
            Self::CacheLine(filter) => Some(filter.contains_hash(key.hash)),
            Self::LevelDb(filter) => Some(filter.contains(key.bytes)),
            Self::BinaryFuse(filter) => Some(filter.contains_hash(key.hash)),
        }
    }

    /// Prefetches what a probe for `key` reads. For the default policy it returns the probe.
    #[inline]
    pub fn start_probe(&self, key: HashedKey<'_>) -> Option<LineProbe<'_>> {
        if let Self::CacheLine(filter) = self {
            return Some(filter.start_probe(key.hash));
        }
        self.prefetch_other_policy(key.hash);
        None
    }

    #[inline(never)]
    fn prefetch_other_policy(&self, hash: u64) {
        if let Self::BinaryFuse(filter) = self {
            filter.prefetch(hash);
        }
    }

    /// What [`may_contain`](Self::may_contain) compares, or `None` if there is no filter.
    pub fn describe_probe(&self, key: HashedKey<'_>) -> Option<Step> {
        let may_contain = self.may_contain(key)?;
        Some(match self {
            Self::None => return None,
            Self::CacheLine(filter) => {
                Step::Filter { bits: filter.list_probed_bits(key.hash), may_contain }
            }
            Self::LevelDb(filter) => {
                Step::Filter { bits: filter.probed_bits(key.bytes), may_contain }
            }
            Self::BinaryFuse(filter) => {
                let FuseProbe { slots, fingerprint } = filter.probe_hash(key.hash);
                Step::FuseFilter { slots, fingerprint, may_contain }
            }
        })
    }

    pub fn get_policy_name(&self) -> &'static str {
        match self {
            Self::None => "none",
            Self::CacheLine(_) => "bloom",
            Self::LevelDb(_) => "leveldb",
            Self::BinaryFuse(_) => "fuse",
        }
    }

    pub fn get_probe_count(&self) -> u32 {
        match self {
            Self::None => 0,
            Self::CacheLine(filter) => filter.hashes(),
            Self::LevelDb(filter) => filter.hashes(),
            Self::BinaryFuse(filter) => filter.hashes(),
        }
    }

    pub fn get_bit_count(&self) -> u64 {
        match self {
            Self::None => 0,
            Self::CacheLine(filter) => filter.bits(),
            Self::LevelDb(filter) => filter.bits(),
            Self::BinaryFuse(filter) => filter.bits(),
        }
    }

    /// The expected false-positive rate, given that the filter holds `key_count` keys.
    pub fn predict_rate(&self, key_count: u64) -> f64 {
        match self {
            Self::None => 1.0,
            Self::CacheLine(filter) => filter.predicted_rate(key_count),
            Self::LevelDb(filter) => filter.predicted_rate(key_count),
            Self::BinaryFuse(filter) => filter.predicted_rate(),
        }
    }

    pub(super) fn decode(block: &[u8]) -> Decoded<Self> {
        if block.is_empty() {
            Ok(Self::None)
        } else if block.starts_with(&LevelDbFilter::SIGNATURE.magic) {
            LevelDbFilter::decode(block).map(Self::LevelDb)
        } else if block.starts_with(&BinaryFuseFilter::SIGNATURE.magic) {
            BinaryFuseFilter::decode(block).map(Self::BinaryFuse)
        } else {
            CacheLineFilter::decode(block).map(Self::CacheLine)
        }
    }
}

/// Buffers hashes until the table ends, when the filter can be sized.
pub(super) struct FilterBuilder {
    setting: Filter,
    hashes: Vec<u64>,
}

impl FilterBuilder {
    pub fn new(setting: Filter) -> Self {
        Self { setting, hashes: Vec::new() }
    }

    #[inline]
    pub fn add(&mut self, key: HashedKey<'_>) -> Result<()> {
        let hash = match self.setting {
            Filter::None => return Ok(()),
            Filter::Bloom(_) | Filter::Monkey(_) | Filter::BinaryFuse(_) => key.hash,
            Filter::LevelDb(_) => LevelDbFilter::hash(key.bytes).into(),
        };
        push_item(&mut self.hashes, hash)
    }

    /// The filter block.
    pub fn finish(mut self) -> Result<Vec<u8>> {
        match self.setting {
            Filter::None => Ok(Vec::new()),
            Filter::Bloom(bits_per_key) | Filter::Monkey(bits_per_key) => {
                self.build_cache_line_block(bits_per_key)
            }
            Filter::LevelDb(bits_per_key) => {
                let key_count = self.hashes.len() as u64;
                let mut filter = LevelDbFilter::with_bits_per_item(key_count, bits_per_key)?;
                self.hashes.iter().for_each(|&hash| filter.insert_hash(hash as u32));
                filter.try_to_bytes()
            }
            Filter::BinaryFuse(fingerprint_bits) => {
                match BinaryFuseFilter::build_filter(&mut self.hashes, fingerprint_bits, 0) {
                    Ok(filter) => filter.try_to_bytes(),
                    // Keys that were chosen to defeat the construction must not block flushes.
                    Err(error) if error.kind() == ErrorKind::InvalidInput => {
                        self.build_cache_line_block(f64::from(fingerprint_bits) * 1.5)
                    }
                    Err(error) => Err(error),
                }
            }
        }
    }

    fn build_cache_line_block(&self, bits_per_key: f64) -> Result<Vec<u8>> {
        let key_count = self.hashes.len() as u64;
        let mut filter = CacheLineFilter::with_bits_per_item(key_count, bits_per_key)?;
        self.hashes.iter().for_each(|&hash| filter.insert_hash(hash));
        filter.try_to_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sketch::generate_unpeelable_hashes;

    #[test]
    fn keys_without_a_binary_fuse_filter_get_a_bloom_filter() -> Result<()> {
        let hashes = generate_unpeelable_hashes();
        let mut keys = hashes.iter().map(|&hash| HashedKey { bytes: b"", hash });
        let mut builder = FilterBuilder::new(Filter::binary_fuse(8));
        keys.clone().try_for_each(|key| builder.add(key))?;
        let filter = TableFilter::decode(&builder.finish()?).expect("a valid block");
        assert_eq!(filter.get_policy_name(), "bloom");
        assert!(keys.all(|key| filter.may_contain(key) == Some(true)));
        Ok(())
    }
}
