//! Inserting into a memtable, within its memory budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::{Mutex, RwLock};

use super::Memtable;
use super::records::{Record, RecordId, SkipLink};
use crate::base::key::{Entry, EntryKind, HashSeed, HashedKey, KeyspaceId, SequenceNumber};
use crate::util::allocation::collect_items;
use crate::util::error::Result;
use crate::util::memory::{Arena, ArenaWriter, AtomicSlots, PAGE_BYTES};
use crate::wal::DecodedBatch;
use crate::wal::batch::{EncodedBatch, Operation};

/// The hash index has one four-byte slot for this many bytes of the budget.
const BUDGET_BYTES_PER_SLOT: usize = 64;
/// The memory that sorting needs for one entry. It is charged to the budget at insertion.
const SORT_BYTES_PER_ENTRY: usize = 16;
/// A range tombstone is charged as this many keys, because it is expensive to index.
const KEYS_PER_RANGE_TOMBSTONE: usize = 32;
/// How many entries ahead of its insertions a batch prefetches hash slots.
const PREFETCH_DISTANCE: usize = 8;
/// A memtable switches to huge pages at this many entries. Each key dirties a page of the hash
/// index, so by then small pages take about 1 MiB, where huge pages take at least 4 MiB.
const HUGE_PAGE_THRESHOLD_ENTRIES: usize = 192;

/// An upper bound on the size of some writes.
#[derive(Clone, Copy, Default)]
pub(crate) struct WriteSize {
    pub entry_count: usize,
    /// At least the total size of their keys and values.
    pub data_bytes: usize,
}

impl WriteSize {
    #[inline]
    pub fn of_batch(batch: EncodedBatch<'_>) -> Self {
        Self { entry_count: batch.get_count(), data_bytes: batch.as_bytes().len() }
    }

    #[inline]
    pub fn of_entry(key: &[u8], value: &[u8]) -> Self {
        Self { entry_count: 1, data_bytes: key.len() + value.len() }
    }

    /// The most that the writes can take of a memtable's budget.
    #[inline]
    pub fn get_budget_bytes(self) -> usize {
        self.data_bytes + self.entry_count * (Record::MAX_OVERHEAD_BYTES + SORT_BYTES_PER_ENTRY)
    }
}

/// The only handle that can insert into a memtable.
pub(crate) struct MemtableWriter {
    memtable: Arc<Memtable>,
    arena: ArenaWriter,
    free_bytes: usize,
    free_key_count: usize,
    /// Zero once the memtable uses huge pages.
    entries_until_huge_pages: usize,
    pub tombstone_count: u64,
}

impl MemtableWriter {
    /// A memtable that uses at most `budget_bytes`, indexes included, or as much as `first_write`
    /// needs if that is more.
    pub fn new(budget_bytes: usize, first_write: WriteSize, hash_seed: HashSeed) -> Result<Self> {
        Self::allocate(budget_bytes, first_write, hash_seed, None)
    }

    /// A memtable whose pages are already resident, so that no insertion waits for a page fault. It
    /// reuses the arena of `flushed` unless a reader still holds that.
    pub fn preallocate(
        budget_bytes: usize,
        hash_seed: HashSeed,
        flushed: Option<Arc<Memtable>>,
    ) -> Result<Self> {
        let old_arena = flushed.and_then(Arc::into_inner).map(|memtable| memtable.arena);
        let mut writer = Self::allocate(budget_bytes, WriteSize::default(), hash_seed, old_arena)?;
        writer.enable_huge_pages();
        writer.arena.touch_pages();
        for slot in writer.memtable.slots.as_slice().iter().step_by(PAGE_BYTES / size_of::<u32>()) {
            slot.store(0, Ordering::Relaxed);
        }
        Ok(writer)
    }

    /// A memtable with only the writes to `keyspace` in `oldest_first`.
    pub fn copy_keyspace(
        oldest_first: &[&Memtable],
        keyspace: KeyspaceId,
        hash_seed: HashSeed,
    ) -> Result<Self> {
        let records = oldest_first.iter().flat_map(|memtable| memtable.get_records().iter_all(0));
        let records = records.filter(|(_, record)| record.keyspace == keyspace);
        let entries = collect_items(records.map(|(_, record)| record.entry))?;
        let data_bytes = entries.iter().map(|entry| entry.key.len() + entry.value.len()).sum();
        let mut writer =
            Self::new(0, WriteSize { entry_count: entries.len(), data_bytes }, hash_seed)?;
        entries.into_iter().for_each(|entry| writer.insert_entry(keyspace, entry));
        Ok(writer)
    }

    fn allocate(
        budget_bytes: usize,
        first_write: WriteSize,
        hash_seed: HashSeed,
        old_arena: Option<Arc<Arena>>,
    ) -> Result<Self> {
        let slot_count = budget_bytes / BUDGET_BYTES_PER_SLOT;
        let free_bytes =
            (budget_bytes - slot_count * size_of::<u32>()).max(first_write.get_budget_bytes());
        // Linear probing slows sharply above a load factor of three quarters.
        let free_key_count = (slot_count * 3 / 4).max(first_write.entry_count);
        let arena = match old_arena.and_then(|arena| ArenaWriter::reuse_arena(arena, free_bytes)) {
            Some(arena) => arena,
            None => ArenaWriter::new(free_bytes)?,
        };
        let memtable = Arc::new(Memtable {
            arena: arena.arena().clone(),
            slots: AtomicSlots::new(slot_count.max(free_key_count + free_key_count / 3 + 1))?,
            id_mask: RecordId::compute_mask(free_bytes)?,
            hash_seed,
            newest_range_tombstone: AtomicU32::new(0),
            sorted_index: Mutex::default(),
            prefix_filters: Default::default(),
            key_sketches: Mutex::default(),
            range_tombstone_index: RwLock::default(),
        });
        Ok(Self {
            memtable,
            arena,
            free_bytes,
            free_key_count,
            entries_until_huge_pages: HUGE_PAGE_THRESHOLD_ENTRIES,
            tombstone_count: 0,
        })
    }

    pub fn get_memtable(&self) -> &Arc<Memtable> {
        &self.memtable
    }

    #[inline]
    pub fn has_room_for(&self, size: WriteSize) -> bool {
        size.entry_count <= self.free_key_count && size.get_budget_bytes() <= self.free_bytes
    }

    /// Inserts `batches` as [`insert_batch`](Self::insert_batch) does, prefetching across them.
    pub fn insert_batches(
        &mut self,
        batches: &[(KeyspaceId, DecodedBatch<'_>)],
        mut last_sequence: SequenceNumber,
    ) -> SequenceNumber {
        for (index, (keyspace, batch)) in batches.iter().enumerate() {
            if let Some((later_keyspace, later_batch)) = batches.get(index + PREFETCH_DISTANCE)
                && let Some(operation) = later_batch.as_batch().iter().next()
            {
                self.prefetch_slot(*later_keyspace, operation);
            }
            last_sequence = self.insert_batch(*keyspace, batch.as_batch(), last_sequence);
        }
        last_sequence
    }

    #[inline]
    fn prefetch_slot(&self, default_keyspace: KeyspaceId, operation: Operation<'_>) {
        let key = self.memtable.hash_seed.hash_key(operation.key);
        self.memtable.prefetch(operation.keyspace.unwrap_or(default_keyspace), key);
    }

    /// Inserts `batch`, for which there must be room, with the sequence numbers after `last_sequence`.
    /// Writes that name no keyspace go to `default_keyspace`. Returns the last number used.
    #[inline]
    pub fn insert_batch(
        &mut self,
        default_keyspace: KeyspaceId,
        batch: EncodedBatch<'_>,
        mut last_sequence: SequenceNumber,
    ) -> SequenceNumber {
        let mut upcoming = (batch.get_count() > 1).then(|| batch.iter().skip(PREFETCH_DISTANCE));
        for Operation { keyspace, kind, key, value } in batch.iter() {
            if let Some(later) = upcoming.as_mut().and_then(Iterator::next) {
                self.prefetch_slot(default_keyspace, later);
            }
            last_sequence.0 += 1;
            let entry = Entry { key, value, kind, sequence: last_sequence };
            self.insert_entry(keyspace.unwrap_or(default_keyspace), entry);
        }
        last_sequence
    }

    #[inline]
    fn insert_entry(&mut self, keyspace: KeyspaceId, entry: Entry<'_>) {
        self.insert_hashed_entry(keyspace, entry, self.memtable.hash_seed.hash_key(entry.key));
    }

    /// Inserts `entry`, for which there must be room. `key` is its key, hashed with the memtable's seed.
    #[inline(always)]
    pub fn insert_hashed_entry(
        &mut self,
        keyspace: KeyspaceId,
        entry: Entry<'_>,
        key: HashedKey<'_>,
    ) {
        debug_assert_eq!(key.hash, self.memtable.hash_seed.hash_key(entry.key).hash);
        self.count_entry(entry.value.len());
        let memtable = &*self.memtable;
        let (slot, previous, hash_bits, charged_key_count) = match entry.kind {
            EntryKind::DeleteRange => {
                let previous = memtable.get_newest_range_tombstone();
                (&memtable.newest_range_tombstone, previous, 0, KEYS_PER_RANGE_TOMBSTONE)
            }
            EntryKind::Put | EntryKind::Delete | EntryKind::BlobPointer => {
                let (slot, previous) = memtable.find_slot(keyspace, key);
                let hash_bits = key.hash as u32 & !memtable.id_mask;
                (slot, previous, hash_bits, usize::from(previous.is_none()))
            }
        };
        let records = memtable.get_records();
        let id = RecordId::from_offset(records.get_size_bytes());
        let skip_link = previous.map(|previous| records.create_skip_link(previous));
        let record = Record { entry, keyspace, previous };
        self.free_bytes -= append_record(&mut self.arena, record, skip_link);
        slot.store(hash_bits | id.get(), Ordering::Release);
        self.free_key_count = self.free_key_count.saturating_sub(charged_key_count);
        self.tombstone_count += u64::from(entry.kind == EntryKind::Delete);
    }

    /// Appends a put without updating the hash index, which saves a cache miss. Only a flush sees
    /// it, and only if it is the last put of its key.
    #[inline]
    pub fn insert_unindexed(&mut self, keyspace: KeyspaceId, key: &[u8], value: &[u8]) {
        self.count_entry(value.len());
        let entry = Entry { key, value, kind: EntryKind::Put, sequence: SequenceNumber::ZERO };
        let record = Record { entry, keyspace, previous: None };
        self.free_bytes -= append_record(&mut self.arena, record, None);
    }

    /// A value counts as one entry for each page that it fills.
    #[inline]
    fn count_entry(&mut self, value_bytes: usize) {
        if self.entries_until_huge_pages > 0 {
            let weight = 1 + value_bytes / PAGE_BYTES;
            self.entries_until_huge_pages = self.entries_until_huge_pages.saturating_sub(weight);
            if self.entries_until_huge_pages == 0 {
                self.enable_huge_pages();
            }
        }
    }

    #[cold]
    pub fn enable_huge_pages(&mut self) {
        self.entries_until_huge_pages = 0;
        self.arena.enable_huge_pages();
        self.memtable.slots.enable_huge_pages();
    }
}

/// Returns the record's share of the budget.
#[inline]
fn append_record(arena: &mut ArenaWriter, record: Record<'_>, link: Option<SkipLink>) -> usize {
    arena.append(record.get_size_bytes(), |space| record.encode(link, space));
    record.get_size_bytes() + SORT_BYTES_PER_ENTRY
}
