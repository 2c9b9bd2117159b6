//! The write path (LevelDB's `DBImpl::Write`). Under the write lock, a commit
//!
//! 1. appends the batch to the WAL,
//! 2. assigns its sequence numbers and inserts it into the memtable, and
//! 3. publishes its last sequence number, which makes it visible.
//!
//! Under `Durability::Power` it releases the lock before step 3, and waits for a shared sync.
//!
//! Syncs and flushes happen outside the write lock. If the memtable is full or the WAL has failed, the
//! writer releases the lock and calls `make_room_for_write` in [`rotation`](super::rotation).

use std::sync::Arc;

use parking_lot::{MappedMutexGuard, MutexGuard};

use super::preallocator::{FillRateMonitor, Preallocator};
use super::read_state::LoggedValues;
use super::write_lock::{WriteLock, WritePause};
use super::{Flusher, SharedReadState};
use crate::base::key::{Entry, HashSeed, KeyspaceId, SequenceNumber};
use crate::memtable::{MemtableWriter, WriteSize};
use crate::options::Durability;
use crate::util::allocation::reserve_items;
use crate::util::error::{Error, Result};
use crate::wal::batch::{EncodedBatch, Operation};
use crate::wal::{BlobBatch, GroupCommit, LogProgress, LogWriter};

pub(super) struct CommitPipeline {
    /// It holds `None` if the database is read-only or shut down.
    pub(super) write_lock: WriteLock<Option<Writer>>,
    durability: Durability,
    hash_seed: HashSeed,
    pub(super) read_state: Arc<SharedReadState>,
    pub(super) flusher: Arc<Flusher>,
    pub group_commit: Arc<GroupCommit<LogProgress>>,
    pub preallocator: Preallocator,
}

/// The state that the write lock protects.
pub(super) struct Writer {
    pub log: LogWriter,
    pub memtable: MemtableWriter,
    pub logged_values: LoggedValues,
    /// The last sequence number allocated. It may not be visible yet.
    pub last_sequence: SequenceNumber,
    /// Set when a crash could recover something other than a prefix of the writes, until every
    /// memtable has been flushed.
    pub is_wal_invalid: bool,
    /// The events that no commit has reported yet.
    pub events: CommitEvents,
    pub fill_rate: FillRateMonitor,
}

pub(super) type WriterGuard<'a> = MappedMutexGuard<'a, Writer>;

/// What the caller of a commit should start background work for.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub(super) struct CommitEvents {
    pub has_filled_memtable: bool,
    pub is_filling_fast: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct WriteRequest<'a> {
    pub batch: EncodedBatch<'a>,
    /// The keyspace of the writes that name none.
    pub default_keyspace: KeyspaceId,
    /// The keyspaces that the batch writes to.
    pub keyspaces: &'a [KeyspaceId],
}

impl Writer {
    pub fn new(
        log: LogWriter,
        memtable: MemtableWriter,
        last_sequence: SequenceNumber,
        fill_rate: FillRateMonitor,
    ) -> Self {
        let events = CommitEvents::default();
        Self {
            log,
            memtable,
            logged_values: LoggedValues::new(),
            last_sequence,
            is_wal_invalid: false,
            events,
            fill_rate,
        }
    }

    /// Appends `batch`, whose writes get the next sequence numbers, and records where its values are.
    fn append_blob_batch(&mut self, keyspace: KeyspaceId, batch: &BlobBatch<'_>) -> Result<()> {
        reserve_items(&mut self.logged_values, batch.pointers.len())?;
        let batch_offset = self.log.add_blob_batch(keyspace, batch)?;
        for &(index, mut pointer) in &batch.pointers {
            pointer.file_number = self.log.get_progress().number;
            pointer.offset += batch_offset;
            let sequence = SequenceNumber(self.last_sequence.0 + 1 + index as u64);
            self.logged_values.push((sequence, pointer));
        }
        Ok(())
    }

    #[inline]
    pub fn needs_wal_replacement(&self) -> bool {
        self.is_wal_invalid || self.log.get_progress().has_failed()
    }
}

impl CommitPipeline {
    /// It accepts writes once [`start_writing`](Self::start_writing) has been called.
    pub fn new(
        durability: Durability,
        read_state: Arc<SharedReadState>,
        flusher: Arc<Flusher>,
        group_commit: Arc<GroupCommit<LogProgress>>,
        preallocator: Preallocator,
    ) -> Self {
        let hash_seed = read_state.load().version.hash_seed;
        Self {
            write_lock: WriteLock::new(None),
            durability,
            hash_seed,
            read_state,
            flusher,
            group_commit,
            preallocator,
        }
    }

    /// Commits a single write to `keyspace`. The caller has checked its size limits. If there is a
    /// `blob_batch`, the WAL takes that instead.
    #[inline(always)]
    pub fn commit_operation(
        &self,
        keyspace: KeyspaceId,
        operation: Operation<'_>,
        blob_batch: Option<&BlobBatch<'_>>,
    ) -> Result<CommitEvents> {
        debug_assert!(operation.keyspace.is_none());
        let size = WriteSize { entry_count: 1, data_bytes: operation.get_max_encoded_bytes() };
        let key = self.hash_seed.hash_key(operation.key);
        let mut writer = self.acquire_writer(&[keyspace], size, None)?;
        // The slot's cache miss overlaps with the append to the WAL.
        writer.memtable.get_memtable().prefetch(keyspace, key);
        match blob_batch {
            None => writer.log.add_operation(keyspace, operation)?,
            Some(batch) => writer.append_blob_batch(keyspace, batch)?,
        }
        writer.last_sequence.0 += 1;
        let Operation { kind, value, .. } = operation;
        let entry = Entry { key: key.bytes, value, kind, sequence: writer.last_sequence };
        writer.memtable.insert_hashed_entry(keyspace, entry, key);
        self.record_append(&mut writer);
        self.publish_writes(writer)
    }

    /// Commits a batch if `precondition` holds, and otherwise returns `None`. It is evaluated under
    /// the write lock, so it must not read the disk. A caller that holds the pause passes it.
    pub fn commit_batch(
        &self,
        request: WriteRequest<'_>,
        blob_batch: Option<&BlobBatch<'_>>,
        pause: Option<&WritePause<'_>>,
        precondition: impl FnOnce(SequenceNumber) -> Result<bool>,
    ) -> Result<Option<CommitEvents>> {
        let mut writer =
            self.acquire_writer(request.keyspaces, WriteSize::of_batch(request.batch), pause)?;
        if !precondition(writer.last_sequence)? {
            return Ok(None);
        }
        let WriteRequest { batch, default_keyspace, .. } = request;
        if batch.get_count() > 0 {
            debug_assert!(writer.memtable.has_room_for(WriteSize::of_batch(batch)));
            match blob_batch {
                None => writer.log.add_batch(default_keyspace, batch)?,
                Some(batch) => writer.append_blob_batch(default_keyspace, batch)?,
            }
            // This cannot fail, so a batch is never applied in part.
            let previous_sequence = writer.last_sequence;
            writer.last_sequence =
                writer.memtable.insert_batch(default_keyspace, batch, previous_sequence);
            self.record_append(&mut writer);
        }
        self.publish_writes(writer).map(Some)
    }

    /// Returns once every write that has a sequence number is visible.
    pub fn wait_for_pending_writes(&self) -> Result<()> {
        if self.durability == Durability::Power {
            let last_sequence = self.lock_writer()?.last_sequence;
            self.sync_and_publish(last_sequence)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn lock_writer(&self) -> Result<WriterGuard<'_>> {
        MutexGuard::try_map(self.write_lock.lock(), Option::as_mut).map_err(|_| Error::closed())
    }

    /// Returns the write lock, once the WAL is usable and the memtable has room for `size`.
    #[inline]
    fn acquire_writer(
        &self,
        keyspaces: &[KeyspaceId],
        size: WriteSize,
        pause: Option<&WritePause<'_>>,
    ) -> Result<WriterGuard<'_>> {
        let mut writer = self.lock_writer()?;
        let is_paused = self.write_lock.is_paused();
        if is_paused || writer.needs_wal_replacement() || !writer.memtable.has_room_for(size) {
            drop(writer);
            writer = match pause {
                Some(pause) => self.make_room_for_write(pause, size)?,
                None => self.make_room_for_write(&self.pause_writes(), size)?,
            };
        }
        // Dropping a keyspace pauses writes, so each keyspace exists until the write lock is released.
        for &keyspace in keyspaces {
            if keyspace != KeyspaceId::DEFAULT {
                self.read_state.load().get_tree(keyspace)?;
            }
        }
        Ok(writer)
    }

    #[inline(always)]
    fn record_append(&self, writer: &mut Writer) {
        self.group_commit.record_append(writer.last_sequence);
        writer.events.is_filling_fast |=
            writer.fill_rate.observe_size(writer.memtable.get_memtable().get_size_bytes());
    }

    /// Makes every write so far visible, once it is as durable as promised.
    #[inline]
    fn publish_writes(&self, mut writer: WriterGuard<'_>) -> Result<CommitEvents> {
        let (last_sequence, events) = (writer.last_sequence, std::mem::take(&mut writer.events));
        match self.durability {
            Durability::Process => self.read_state.visible_sequence.publish_last(last_sequence),
            Durability::Power => {
                drop(writer);
                self.sync_and_publish(last_sequence)?;
            }
        }
        Ok(events)
    }

    fn sync_and_publish(&self, sequence: SequenceNumber) -> Result<()> {
        self.group_commit.sync_through(sequence)?;
        self.read_state.visible_sequence.publish(sequence);
        Ok(())
    }
}
