//! The block cache: blocks that were decompressed or read by a system call, or hold a large value.
//! It holds values from blob files too.
//!
//! Fetching a cold block from a large cache takes several dependent cache misses, which cost more
//! than decompressing a small mapped LZ4 block again. So such a block is admitted only while it is hot,
//! that is, read again within a few thousand reads. A cache with room for every compressed table
//! lends that room to [pinned blocks](super::pinned_blocks) instead.

use std::sync::atomic::{AtomicU16, AtomicU64, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use quick_cache::{OptionsBuilder, Weighter};

use crate::fs::FileNumber;
use crate::util::hash::hash;

/// The memory that a cached block takes besides its contents.
const OVERHEAD_BYTES: u64 = 128;
const ADMISSION_FILTER_SLOTS: usize = 8192;
/// A block must fit in one shard, so the shard count follows the capacity and not the CPU count.
const MIN_SHARD_BYTES: usize = 8 << 20;
const MAX_SHARD_COUNT: usize = 64;
/// Measuring the free space locks every shard, so it is done once for up to this many bytes.
const MAX_KNOWN_FREE_BYTES: u64 = 256 << 10;

/// A block's file and offset.
pub(crate) type BlockKey = (FileNumber, u64);

pub(crate) struct BlockCache {
    pub blocks: Cache<BlockKey, Bytes, BlockWeighter>,
    /// Part of the hash of each block that was read recently.
    admission_filter: Box<[AtomicU16; ADMISSION_FILTER_SLOTS]>,
    capacity_bytes: usize,
    /// What was free at the last measurement, less what has been claimed since.
    known_free_bytes: AtomicU64,
    /// What pinned blocks may still reserve. A quarter of the capacity is never pinned.
    unreserved_bytes: AtomicUsize,
    /// Keeps a stale capacity from being set last.
    resize_lock: Mutex<()>,
    /// The size of all open tables that benefit from the cache.
    pub demand_bytes: AtomicU64,
}

#[derive(Clone)]
pub(crate) struct BlockWeighter;

impl Weighter<BlockKey, Bytes> for BlockWeighter {
    fn weight(&self, _: &BlockKey, block: &Bytes) -> u64 {
        block.len() as u64 + OVERHEAD_BYTES
    }
}

impl BlockCache {
    pub fn new(capacity_bytes: usize) -> Self {
        let shard_count = (capacity_bytes / MIN_SHARD_BYTES).clamp(1, MAX_SHARD_COUNT);
        let options = OptionsBuilder::new()
            .shards(1 << shard_count.ilog2())
            .estimated_items_capacity((capacity_bytes / 1024).min(1 << 20))
            .weight_capacity(capacity_bytes as u64)
            .build()
            .expect("both capacities are set");
        let (hasher, lifecycle) = Default::default();
        Self {
            blocks: Cache::with_options(options, BlockWeighter, hasher, lifecycle),
            admission_filter: Box::new([const { AtomicU16::new(0) }; ADMISSION_FILTER_SLOTS]),
            capacity_bytes,
            known_free_bytes: AtomicU64::new(0),
            unreserved_bytes: AtomicUsize::new(capacity_bytes - capacity_bytes / 4),
            resize_lock: Mutex::new(()),
            demand_bytes: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn meets_demand(&self) -> bool {
        self.demand_bytes.load(Relaxed) <= self.capacity_bytes as u64
    }

    /// Whether `total_bytes` of data would all stay cached.
    #[inline]
    pub fn can_hold_all(&self, total_bytes: u64) -> bool {
        total_bytes <= self.get_unpinned_capacity() as u64 / 4 * 3
    }

    #[inline]
    fn get_unpinned_capacity(&self) -> usize {
        self.capacity_bytes / 4 + self.unreserved_bytes.load(Relaxed)
    }

    /// The cache rejects a block that would nearly fill one of its shards.
    #[inline]
    pub fn can_hold(&self, block_bytes: u64) -> bool {
        block_bytes <= (self.get_unpinned_capacity() >> self.blocks.num_shards().ilog2()) as u64 / 2
    }

    /// Whether a block of `block_bytes` would evict no other. The caller then inserts it.
    pub fn claim_free_space(&self, block_bytes: u64) -> bool {
        let take_block = |free_bytes: u64| free_bytes.checked_sub(block_bytes);
        if self.known_free_bytes.try_update(Relaxed, Relaxed, take_block).is_ok() {
            return true;
        }
        let free_bytes = take_block(
            (self.get_unpinned_capacity() as u64 / 8 * 7).saturating_sub(self.blocks.weight()),
        );
        free_bytes
            .inspect(|&bytes| self.known_free_bytes.store(bytes.min(MAX_KNOWN_FREE_BYTES), Relaxed))
            .is_some()
    }

    /// Pinned blocks are never evicted, so they are admitted only while all tables fit.
    #[inline]
    pub fn can_reserve(&self, bytes: usize) -> bool {
        self.meets_demand() && self.unreserved_bytes.load(Relaxed) >= bytes
    }

    /// Takes `bytes` of capacity for pinned blocks, and returns whether they were available.
    pub fn reserve_capacity(&self, bytes: usize) -> bool {
        let result =
            self.unreserved_bytes.try_update(Relaxed, Relaxed, |free| free.checked_sub(bytes));
        self.update_capacity();
        result.is_ok()
    }

    pub fn release_capacity(&self, bytes: usize) {
        self.unreserved_bytes.fetch_add(bytes, Relaxed);
        self.update_capacity();
    }

    fn update_capacity(&self) {
        let _guard = self.resize_lock.lock();
        self.blocks.set_capacity(self.get_unpinned_capacity() as u64);
    }

    /// Records a read of the block, and returns whether there was another one recently.
    #[inline]
    pub fn record_access(&self, (number, offset): BlockKey) -> bool {
        let hash = hash([number.0, offset].map(u64::to_le_bytes).as_flattened());
        let slot = &self.admission_filter[(hash >> 32) as usize % ADMISSION_FILTER_SLOTS];
        let is_hot = slot.load(Relaxed) == hash as u16;
        if !is_hot {
            slot.store(hash as u16, Relaxed);
        }
        is_hot
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_cached_block_depends_only_on_the_capacity() {
        for (capacity_mib, shard_count) in [(2, 1), (64, 8), (100, 8), (1024, 64)] {
            let cache = BlockCache::new(capacity_mib << 20);
            assert_eq!(cache.blocks.num_shards(), shard_count);
            assert!(cache.can_hold(1 << 20));
        }
    }
}
