//! The newest writes, in memory (LevelDB's `db/memtable.cc`).
//!
//! LevelDB keeps one skiplist, so every put and get pays a cache miss at each of its levels. Here
//! lookup and ordering are separate:
//!
//! - Entries are appended to an arena, each linked to the previous version of its key. A hash
//!   index points to the newest version of every key, so a put or a get costs about one miss.
//! - Keys are sorted only when a scan or a flush needs them; see [`sorted_index`].
//!
//! One thread writes, through [`MemtableWriter`], while any number read. A get takes no lock unless
//! the memtable has range tombstones. Nothing is moved or freed before the whole memtable is.

mod empty_range_cache;
mod iterator;
mod prefix_filter;
mod range_tombstones;
mod records;
mod sort;
mod sorted_index;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

pub(crate) use empty_range_cache::EmptyRangeCache;
pub(crate) use iterator::{FlushInput, MemtableIterator};
use parking_lot::{Mutex, RwLock};
pub(crate) use prefix_filter::MemtablePrefixFilter;
use prefix_filter::PrefixFilters;
use range_tombstones::RangeTombstoneIndex;
use records::{RecordId, Records};
use sorted_index::SortedIndex;
pub(crate) use writer::{MemtableWriter, WriteSize};

use crate::base::key::{Entry, HashSeed, HashedKey, KeyspaceId, SequenceNumber};
use crate::sketch::HyperLogLog;
use crate::util::hash::scale;
use crate::util::memory::{Arena, AtomicSlots, prefetch};

pub(crate) struct Memtable {
    arena: Arc<Arena>,
    /// A hash table with linear probing. An occupied slot holds a record id in the bits of
    /// `id_mask`, and bits of the key's hash in the others.
    slots: AtomicSlots,
    id_mask: u32,
    hash_seed: HashSeed,
    /// The head of a linked list of all range tombstones.
    newest_range_tombstone: AtomicU32,
    // Readers build these on demand, so that writers pay nothing for them.
    sorted_index: Mutex<SortedIndex>,
    prefix_filters: PrefixFilters,
    key_sketches: Mutex<KeySketches>,
    range_tombstone_index: RwLock<RangeTombstoneIndex>,
}

#[derive(Default)]
struct KeySketches {
    by_keyspace: BTreeMap<KeyspaceId, KeySketch>,
    /// The sketches cover the arena up to this offset.
    indexed_bytes: usize,
}

/// A HyperLogLog takes 16 KiB, so a keyspace with few writes keeps their hashes instead.
#[derive(Default)]
struct KeySketch {
    pending_hashes: Vec<u64>,
    sketch: Option<HyperLogLog>,
}

impl KeySketch {
    const MAX_PENDING_HASHES: usize = 2048;

    fn insert_hash(&mut self, hash: u64) {
        self.pending_hashes.push(hash);
        if self.pending_hashes.len() == Self::MAX_PENDING_HASHES {
            let sketch = self.sketch.get_or_insert_default();
            self.pending_hashes.drain(..).for_each(|hash| sketch.insert_hash(hash));
        }
    }

    fn add_to(&self, total: &mut HyperLogLog) {
        self.pending_hashes.iter().for_each(|&hash| total.insert_hash(hash));
        self.sketch.iter().for_each(|sketch| total.absorb(sketch));
    }
}

impl Memtable {
    /// The newest version of `key` at or before `read_sequence`. Adds the number of newer versions that
    /// it examined to `skipped_count`.
    #[inline]
    pub fn get(
        &self,
        keyspace: KeyspaceId,
        key: HashedKey<'_>,
        read_sequence: SequenceNumber,
        skipped_count: &mut u64,
    ) -> Option<Entry<'_>> {
        let newest = self.find_slot(keyspace, key).1?;
        let records = self.get_records();
        Some(records.get(records.find_visible_version(newest, read_sequence, skipped_count)?).entry)
    }

    /// False if the memtable has no version of `key`. It reads only the hash index.
    #[inline]
    pub fn may_contain(&self, keyspace: KeyspaceId, key: HashedKey<'_>) -> bool {
        self.probe_slots(keyspace, key, |_| true).1.is_some()
    }

    /// Prefetches the hash slot of `key`.
    #[inline]
    pub fn prefetch(&self, keyspace: KeyspaceId, key: HashedKey<'_>) {
        prefetch(&self.slots.as_slice()[self.get_initial_slot(keyspace, key)]);
    }

    #[inline]
    pub fn get_size_bytes(&self) -> usize {
        self.arena.bytes().len()
    }

    /// Adds the keys written to `keyspace` to `sketch`.
    pub fn add_keys_to(&self, keyspace: KeyspaceId, sketch: &mut HyperLogLog) {
        let mut sketches = self.key_sketches.lock();
        let records = self.get_records();
        for (_, record) in records.iter_points(sketches.indexed_bytes) {
            let hash = self.hash_seed.hash_key(record.entry.key).hash;
            sketches.by_keyspace.entry(record.keyspace).or_default().insert_hash(hash);
        }
        sketches.indexed_bytes = records.get_size_bytes();
        if let Some(keys) = sketches.by_keyspace.get(&keyspace) {
            keys.add_to(sketch);
        }
    }

    #[inline]
    fn get_records(&self) -> Records<'_> {
        Records(self.arena.bytes())
    }

    #[inline]
    fn get_initial_slot(&self, keyspace: KeyspaceId, key: HashedKey<'_>) -> usize {
        scale(mix_keyspace(key.hash, keyspace), self.slots.as_slice().len() as u64) as usize
    }

    /// The slot that holds `key` and its newest version, or else the empty slot for it. The table
    /// is never full.
    #[inline]
    fn find_slot(
        &self,
        keyspace: KeyspaceId,
        key: HashedKey<'_>,
    ) -> (&AtomicU32, Option<RecordId>) {
        self.probe_slots(keyspace, key, |id| {
            let record = self.get_records().get(id);
            record.keyspace == keyspace && record.entry.key == key.bytes
        })
    }

    /// As [`find_slot`](Self::find_slot). `is_match` decides for each record with equal hash bits.
    #[inline(always)]
    fn probe_slots(
        &self,
        keyspace: KeyspaceId,
        key: HashedKey<'_>,
        is_match: impl Fn(RecordId) -> bool,
    ) -> (&AtomicU32, Option<RecordId>) {
        let slots = self.slots.as_slice();
        let mut index = self.get_initial_slot(keyspace, key);
        loop {
            let slot = slots[index].load(Ordering::Acquire);
            let Some(id) = RecordId::new(slot & self.id_mask) else {
                return (&slots[index], None);
            };
            if (slot ^ key.hash as u32) & !self.id_mask == 0 && is_match(id) {
                return (&slots[index], Some(id));
            }
            index = if index + 1 == slots.len() { 0 } else { index + 1 };
        }
    }
}

/// Makes the hashes of one key differ between keyspaces.
#[inline]
fn mix_keyspace(hash: u64, keyspace: KeyspaceId) -> u64 {
    hash ^ u64::from(keyspace.0).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::key::EntryKind;
    use crate::options::{Background, Options};
    use crate::util::error::Result;
    use crate::util::hash::hash;

    const KEY_COUNT: usize = 2000;

    /// Puts `keys` into a memtable, and returns the mean number of slots that a put examined.
    fn measure_probe_length(keys: &[[u8; 8]], hash_seed: HashSeed) -> Result<f64> {
        let mut writer = MemtableWriter::new(256 << 10, WriteSize::default(), hash_seed)?;
        let (memtable, keyspace) = (writer.get_memtable().clone(), KeyspaceId::DEFAULT);
        let (slots, mut probe_count) = (memtable.slots.as_slice(), 0);
        for (sequence, key) in (1..).map(SequenceNumber).zip(keys) {
            let hashed_key = hash_seed.hash_key(key);
            let initial_index = memtable.get_initial_slot(keyspace, hashed_key);
            let (slot, _) = memtable.find_slot(keyspace, hashed_key);
            let index = slots.element_offset(slot).expect("the slot is in the table");
            probe_count += 1 + (index + slots.len() - initial_index) % slots.len();
            assert!(writer.has_room_for(WriteSize::of_entry(key, &[])));
            let entry = Entry { key, value: &[], kind: EntryKind::Put, sequence };
            writer.insert_hashed_entry(keyspace, entry, hashed_key);
        }
        Ok(probe_count as f64 / keys.len() as f64)
    }

    #[test]
    fn puts_of_keys_sharded_by_xxh3_have_normal_probe_lengths() -> Result<()> {
        let lowest_quarter = (0u64..).map(u64::to_be_bytes).filter(|key| hash(key) >> 62 == 0);
        let keys: Vec<_> = lowest_quarter.take(KEY_COUNT).collect();
        for background in [Background::Threads, Background::Inline] {
            let hash_seed = Options::default().background(background).generate_hash_seed();
            // Linear probing up to a load factor of one half examines 1.5 slots on average.
            let probe_length = measure_probe_length(&keys, hash_seed)?;
            assert!(probe_length < 2.0, "{probe_length} slots with seed {}", hash_seed.0);
        }
        let probe_length = measure_probe_length(&keys, HashSeed(0))?;
        assert!(probe_length > 100.0, "seed 0 is the hash that sharded the keys");
        Ok(())
    }
}
