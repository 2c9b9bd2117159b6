//! The engine's write operations. Each waits out any stall, commits through the
//! [`CommitPipeline`](super::CommitPipeline), and starts the background work that the commit calls for.

use std::sync::Arc;

use super::commit_pipeline::CommitEvents;
use super::{Engine, ReadSet, SnapshotGuard, WriteRequest};
use crate::base::key::KeyspaceId;
use crate::memtable::WriteSize;

use crate::util::error::{Error, ErrorKind, Result};
use crate::wal::BlobBatch;
use crate::wal::batch::{BatchBuffer, Operation};

/// After this many flushes have overtaken a transaction's validation, it pauses other writers.
const MAX_UNPAUSED_VALIDATIONS: usize = 2;

impl Engine {
    #[inline]
    pub fn write_operation(&self, keyspace: KeyspaceId, operation: Operation<'_>) -> Result<()> {
        self.check_writable()?;
        operation.check_limits()?;
        let size = WriteSize::of_entry(operation.key, operation.value);
        self.write_controller.throttle_write(&[keyspace], size)?;
        let events = if self.read_state.may_be_blob(operation.value.len()) {
            self.commit_large_operation(keyspace, operation)?
        } else {
            self.commit_pipeline.commit_operation(keyspace, operation, None)?
        };
        self.handle_events(events);
        Ok(())
    }

    #[inline(never)]
    fn commit_large_operation(
        &self,
        keyspace: KeyspaceId,
        operation: Operation<'_>,
    ) -> Result<CommitEvents> {
        let blob_batch = self.encode_blob_operations(std::iter::once(operation), keyspace)?;
        self.commit_pipeline.commit_operation(keyspace, operation, blob_batch.as_ref())
    }

    /// Compresses the large values of `request`, if it has any, before the write lock is taken.
    fn encode_blob_batch<'a>(&self, request: WriteRequest<'a>) -> Result<Option<BlobBatch<'a>>> {
        if !self.read_state.may_be_blob(request.batch.get_max_value_len()) {
            return Ok(None);
        }
        self.encode_blob_operations(request.batch.iter(), request.default_keyspace)
    }

    fn encode_blob_operations<'a>(
        &self,
        operations: impl Iterator<Item = Operation<'a>> + Clone,
        default_keyspace: KeyspaceId,
    ) -> Result<Option<BlobBatch<'a>>> {
        let get_settings = |keyspace: Option<KeyspaceId>| {
            // A state held during the compression would keep a flushed memtable from being reused.
            let state = self.read_state.load();
            // If the keyspace has been dropped, the commit reports that.
            let tree = state.version.get_tree(keyspace.unwrap_or(default_keyspace));
            tree.map(|tree| tree.keyspace.settings).unwrap_or_default()
        };
        BlobBatch::encode(operations, get_settings, &self.compression_helper)
    }

    pub fn write_batch(&self, request: WriteRequest<'_>) -> Result<()> {
        self.check_writable()?;
        self.write_controller
            .throttle_write(request.keyspaces, WriteSize::of_batch(request.batch))?;
        let blob_batch = self.encode_blob_batch(request)?;
        let events =
            self.commit_pipeline.commit_batch(request, blob_batch.as_ref(), None, |_| Ok(true))?;
        self.handle_events(events.unwrap_or_default());
        Ok(())
    }

    /// Commits `request`, unless a write after `snapshot` has changed something in `reads`.
    ///
    /// Writes that are already in tables are checked first, with no lock. Under the write lock only
    /// the memtables are checked. If a flush has meanwhile moved unchecked writes to tables, it
    /// starts again from where it was.
    pub fn commit_transaction(
        &self,
        request: WriteRequest<'_>,
        reads: &ReadSet,
        snapshot: &SnapshotGuard,
    ) -> Result<()> {
        self.check_writable()?;
        self.write_controller
            .throttle_write(request.keyspaces, WriteSize::of_batch(request.batch))?;
        let blob_batch = self.encode_blob_batch(request)?;
        let (mut checked_sequence, mut has_conflict) = (snapshot.sequence, false);
        for attempt in 0.. {
            let pause =
                (attempt >= MAX_UNPAUSED_VALIDATIONS).then(|| self.commit_pipeline.pause_writes());
            let (state, visible_sequence) = self.read_state.load_consistent();
            if state.version.last_sequence > checked_sequence {
                if reads.has_conflict(&state, checked_sequence)? {
                    break;
                }
                checked_sequence = visible_sequence.max(state.version.last_sequence);
            }
            drop(state);

            let events = self.commit_pipeline.commit_batch(
                request,
                blob_batch.as_ref(),
                pause.as_ref(),
                |last_sequence| {
                    let state = self.read_state.load();
                    reads.check_keyspaces(&state)?;
                    if state.version.last_sequence > checked_sequence {
                        return Ok(false);
                    }
                    has_conflict = last_sequence > checked_sequence
                        && reads.has_conflict(&state, checked_sequence)?;
                    Ok(!has_conflict)
                },
            )?;
            drop(pause);
            if let Some(events) = events {
                self.handle_events(events);
                return Ok(());
            }
            if has_conflict {
                break;
            }
        }
        // A retry must see the write that caused the conflict.
        self.commit_pipeline.wait_for_pending_writes()?;
        Err(create_conflict_error())
    }

    /// A transaction on one key, which is retried if only the key's version has changed.
    pub fn compare_and_swap(
        self: &Arc<Self>,
        keyspace: KeyspaceId,
        key: &[u8],
        expected: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<()> {
        self.check_writable()?;
        let mut buffer = BatchBuffer::default();
        buffer.push(new.map_or(Operation::delete(key), |value| Operation::put(key, value)))?;
        let request = WriteRequest {
            batch: buffer.as_batch(),
            default_keyspace: keyspace,
            keyspaces: &[keyspace],
        };
        let reads = ReadSet::default();
        reads.add_key(keyspace, key)?;
        loop {
            let snapshot = SnapshotGuard::new(self);
            let is_equal = snapshot
                .get_target(keyspace)
                .get(key, |value| Ok(Some(value.bytes) == expected))?;
            if !is_equal.unwrap_or(expected.is_none()) {
                return Err(create_conflict_error());
            }
            match self.commit_transaction(request, &reads, &snapshot) {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                result => return result,
            }
        }
    }

    /// Makes every write so far durable, and reports the failure of an earlier background sync.
    pub fn sync(&self) -> Result<()> {
        self.check_open()?;
        self.commit_pipeline.group_commit.sync_all()
    }

    #[inline]
    fn handle_events(&self, events: CommitEvents) {
        if events != CommitEvents::default() {
            self.schedule_after_commit(events);
        }
    }
}

fn create_conflict_error() -> Error {
    Error::new(
        ErrorKind::Conflict,
        "another write changed what was read first; nothing was written",
    )
}
