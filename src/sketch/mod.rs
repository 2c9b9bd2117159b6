//! Membership filters and HyperLogLog: the code that the tables use, usable without a database.
//!
//! | To | Use |
//! |---|---|
//! | test membership in a fixed set, in the fewest bits | [`BinaryFuseFilter`] |
//! | insert items at any time, and take unions | [`BloomFilter`] |
//! | test membership fastest, or many items at once | [`CacheLineFilter`] |
//! | remove items too | [`CountingBloomFilter`] |
//! | bound the false-positive rate without knowing the item count | [`ScalableBloomFilter`] |
//! | match LevelDB bit for bit | [`LevelDbFilter`] |
//! | size a filter without building it | [`BloomShape`] |
//! | count distinct items | [`HyperLogLog`] |
//!
//! Items are byte strings. Each sketch has a checksummed serialization format that is the same on
//! every platform, and that every later release reads.
//!
//! # Seeds
//!
//! A sketch hashes items with XXH3-64 and seed 0. If the items were selected by that same hash,
//! as in a shard with `hash(key) % 256 == 0`, their hashes are not uniform, and false-positive
//! rates and estimates are wrong. Give the sketch a different seed with `with_seed`, or with
//! [`BinaryFuseFilter::from_items_with_seed`]; only [`LevelDbFilter`] has none. The seed is
//! serialized with the sketch, and only sketches with equal seeds can be merged.
//!
//! ```
//! use siftdb::sketch::HyperLogLog;
//!
//! let mut sketch = HyperLogLog::new(14)?.with_seed(7)?;
//! sketch.insert("apple");
//! assert_eq!(HyperLogLog::from_bytes(&sketch.to_bytes())?.get_seed(), 7);
//! assert!(sketch.merge(&HyperLogLog::new(14)?).is_err());
//! # Ok::<(), siftdb::Error>(())
//! ```

mod binary_fuse;
mod bloom;
mod bloom_probe;
mod cache_line;
mod counting;
mod hyperloglog;
mod leveldb;
mod line;
mod scalable;
mod seed;
mod serialization;
mod shape;
mod sizing;
mod storage;

pub use binary_fuse::BinaryFuseFilter;
pub(crate) use binary_fuse::MIN_SLOTS_PER_ITEM;
#[cfg(test)]
pub(crate) use binary_fuse::generate_unpeelable_hashes;
pub use bloom::BloomFilter;
pub use cache_line::CacheLineFilter;
pub use counting::CountingBloomFilter;
pub use hyperloglog::HyperLogLog;
pub use leveldb::LevelDbFilter;
pub(crate) use line::LineProbe;
pub use scalable::ScalableBloomFilter;
pub use shape::BloomShape;

pub use crate::base::trace::{FuseProbe, ProbedSlot};
pub use crate::util::hash::{hash, hash_with_seed};
