//! Keeps groups of a compressed table's blocks decompressed, while all such tables fit the cache.
//!
//! A pinned block is found by arithmetic alone, so scans and gets cost what they do without
//! compression. A group is decompressed once it has been read more often than it has blocks, which
//! at worst doubles the work. It is never evicted, and is freed with its table. A get that finds
//! nothing does not count, so gets of missing keys neither fill the cache nor wait for a group.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::block_reader::{BlockReader, has_large_value};
use super::{Properties, Table, TableContext};
use crate::util::memory::{Arena, ArenaWriter, MAX_HUGE_PAGE_BYTES};

/// A two-byte length, then the block. The length is zero if the block is too long or corrupt.
const SLOT_BYTES: usize = 17 * 64;
const GROUP_BYTES: usize = MAX_HUGE_PAGE_BYTES;
const BLOCKS_PER_GROUP: usize = GROUP_BYTES / SLOT_BYTES;

pub(super) struct PinnedBlocks {
    /// Empty if pinning would not speed up this table.
    groups: Box<[PinnedBlockGroup]>,
    /// This table's part of the cache's demand.
    pub demand_bytes: u64,
    context: Arc<TableContext>,
}

#[derive(Default)]
struct PinnedBlockGroup {
    read_count: AtomicUsize,
    slots: OnceLock<Slots>,
}

/// Empty if another group reserved the last free capacity first.
#[derive(Default)]
struct Slots {
    bytes: Bytes,
    reserved_bytes: usize,
}

struct SharedArena(Arc<Arena>);

impl AsRef<[u8]> for SharedArena {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl PinnedBlocks {
    pub fn new(reader: &BlockReader, properties: &Properties, block_count: usize) -> Self {
        let context = &reader.context;
        let average_block = 0..properties.raw_bytes / block_count.max(1) as u64;
        let benefits_from_cache =
            !reader.is_mapped() || properties.is_compressed() || has_large_value(&average_block);
        let (mut demand_bytes, mut group_count) = (0, 0);
        if let Some(cache) = context.block_cache.as_ref().filter(|_| benefits_from_cache) {
            demand_bytes = properties.raw_bytes;
            cache.demand_bytes.fetch_add(demand_bytes, Relaxed);
            if reader.is_mapped() && properties.raw_bytes / SLOT_BYTES as u64 <= block_count as u64
            {
                group_count = block_count.div_ceil(BLOCKS_PER_GROUP);
            }
        }
        let groups = (0..group_count).map(|_| PinnedBlockGroup::default()).collect();
        Self { groups, demand_bytes, context: context.clone() }
    }

    /// The buffer that contains the block's slot, and the slot. Neither is accessed.
    #[inline]
    pub fn get_slot(&self, block_index: usize) -> Option<(&Bytes, &[u8; SLOT_BYTES])> {
        let bytes = &self.groups.get(block_index / BLOCKS_PER_GROUP)?.slots.get()?.bytes;
        Some((bytes, bytes.as_chunks().0.get(block_index % BLOCKS_PER_GROUP)?))
    }
}

impl Drop for PinnedBlocks {
    fn drop(&mut self) {
        let Some(cache) = &self.context.block_cache else { return };
        cache.demand_bytes.fetch_sub(self.demand_bytes, Relaxed);
        let pinned = self.groups.iter().filter_map(|group| group.slots.get());
        let reserved_bytes = pinned.map(|slots| slots.reserved_bytes).sum();
        if reserved_bytes > 0 {
            cache.release_capacity(reserved_bytes);
        }
    }
}

impl Table {
    /// The buffer that contains a pinned block, and the block's verified contents.
    #[inline]
    pub(super) fn get_pinned_block(&self, block_index: usize) -> Option<(&Bytes, &[u8])> {
        let (buffer, [low, high, contents @ ..]) = self.pinned_blocks.get_slot(block_index)?;
        let len = usize::from(u16::from_le_bytes([*low, *high]));
        (len > 0).then(|| (buffer, &contents[..len]))
    }

    /// Counts a read of the block toward pinning its group.
    #[inline]
    pub(super) fn record_read_for_pinning(&self, block_index: usize) {
        let group_index = block_index / BLOCKS_PER_GROUP;
        if let Some(group) = self.pinned_blocks.groups.get(group_index)
            && group.slots.get().is_none()
        {
            self.count_group_read(group, group_index);
        }
    }

    fn count_group_read(&self, group: &PinnedBlockGroup, group_index: usize) {
        let Some(cache) = &self.pinned_blocks.context.block_cache else { return };
        let first_block = group_index * BLOCKS_PER_GROUP;
        let blocks = first_block..self.get_block_count().min(first_block + BLOCKS_PER_GROUP);
        let is_full_group = blocks.len() == BLOCKS_PER_GROUP;
        let reserved_bytes = if is_full_group { GROUP_BYTES } else { blocks.len() * SLOT_BYTES };
        // Only the reader that reaches the threshold decompresses, so no other reader waits.
        if cache.can_reserve(reserved_bytes)
            && group.read_count.fetch_add(1, Relaxed) == blocks.len()
        {
            let slots = match ArenaWriter::new(reserved_bytes) {
                Ok(arena) if cache.reserve_capacity(reserved_bytes) => {
                    Slots { bytes: self.decompress_group(blocks, arena), reserved_bytes }
                }
                _ => Slots::default(),
            };
            let _ = group.slots.set(slots);
        }
    }

    #[cold]
    fn decompress_group(&self, blocks: Range<usize>, mut arena: ArenaWriter) -> Bytes {
        arena.enable_huge_pages();
        let stored_range = self.index.get_offset(blocks.start)..self.index.get_offset(blocks.end);
        self.blocks.advise_multiple_pages(stored_range);
        for block_index in blocks {
            let range = self.index.get_block_range(block_index);
            arena.append(SLOT_BYTES, |slot| {
                // A corrupt block stays unpinned, so that reading it reports the error.
                if range.end - range.start < SLOT_BYTES as u64
                    && let Ok(contents) = self.blocks.read_uncached(range)
                    && let Some(space) = slot[2..].get_mut(..contents.len())
                {
                    space.copy_from_slice(&contents);
                    slot[..2].copy_from_slice(&(contents.len() as u16).to_le_bytes());
                }
            });
        }
        Bytes::from_owner(SharedArena(arena.arena().clone()))
    }
}
