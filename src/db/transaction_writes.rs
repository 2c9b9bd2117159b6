//! A transaction's uncommitted writes, and an index that lets it read them.

use std::sync::Arc;

use crate::base::key::{HashSeed, KeyspaceId, SequenceNumber};
use crate::base::value::Value;
use crate::engine::{ReadSet, TransactionOverlay, WriteRequest};
use crate::iterator::RangeTombstoneAggregator;
use crate::memtable::{Memtable, MemtableWriter, WriteSize};
use crate::util::error::{Error, Result};
use crate::wal::batch::{BatchBuffer, EncodedBatch, Operation};

const FIRST_MEMTABLE_BYTES: usize = 4 << 10;

#[derive(Default)]
pub(super) struct TransactionWrites {
    buffer: BatchBuffer,
    /// Sorted.
    keyspaces: Vec<KeyspaceId>,
    /// A rejected write also fails the commit, so that the others are never applied without it.
    first_error: Option<Error>,
    /// Built only when a read follows a write. Newest first, and each four times the next in size.
    memtables: Vec<Arc<Memtable>>,
    memtable_writer: Option<MemtableWriter>,
    /// How much of the buffer the memtables hold.
    indexed_count: usize,
    indexed_bytes: usize,
}

impl TransactionWrites {
    pub fn push(&mut self, keyspace: KeyspaceId, operation: Option<Operation<'_>>) -> Result<()> {
        if let Err(index) = self.keyspaces.binary_search(&keyspace) {
            self.keyspaces.insert(index, keyspace);
        }
        let Some(operation) = operation else { return Ok(()) };
        let keyspace = (keyspace != KeyspaceId::DEFAULT).then_some(keyspace);
        let result = self.buffer.push(Operation { keyspace, ..operation });
        result.inspect_err(|error| {
            self.first_error.get_or_insert_with(|| error.clone());
        })
    }

    pub fn as_batch(&self) -> EncodedBatch<'_> {
        self.buffer.as_batch()
    }

    /// `None` if there is nothing to commit.
    pub fn create_request(&self) -> Result<Option<WriteRequest<'_>>> {
        if let Some(error) = &self.first_error {
            return Err(error.clone());
        }
        let (batch, keyspaces) = (self.as_batch(), &self.keyspaces[..]);
        let request = WriteRequest { batch, default_keyspace: KeyspaceId::DEFAULT, keyspaces };
        Ok((batch.get_count() > 0).then_some(request))
    }

    /// The value that these writes give `key`, or `None` if they do not affect it.
    pub fn get(
        &mut self,
        keyspace: KeyspaceId,
        key: &[u8],
        hash_seed: HashSeed,
    ) -> Result<Option<Option<Value>>> {
        let read_sequence = self.index_new_writes(hash_seed)?;
        for memtable in &self.memtables {
            let entry = memtable.get(keyspace, hash_seed.hash_key(key), read_sequence, &mut 0);
            // Without an entry here, the question is whether older versions are hidden.
            let position =
                entry.map_or((key, 1, SequenceNumber::ZERO), |entry| (key, 0, entry.sequence));
            if let Some(tombstones) = memtable.get_range_tombstones(keyspace)?
                && RangeTombstoneAggregator::is_hidden_by(
                    (&*tombstones, 0),
                    position,
                    read_sequence,
                )?
            {
                return Ok(Some(None));
            }
            if let Some(entry) = entry {
                // A memtable holds every value inline.
                return entry
                    .kind
                    .has_value()
                    .then(|| Value::try_copy(entry.value))
                    .transpose()
                    .map(Some);
            }
        }
        Ok(None)
    }

    pub fn create_overlay(
        &mut self,
        reads: Arc<ReadSet>,
        hash_seed: HashSeed,
    ) -> Result<TransactionOverlay> {
        let last_sequence = self.index_new_writes(hash_seed)?;
        Ok(TransactionOverlay { memtables: self.memtables.clone(), last_sequence, reads })
    }

    /// Brings the memtables up to date, and returns the sequence number of the last write in them.
    fn index_new_writes(&mut self, hash_seed: HashSeed) -> Result<SequenceNumber> {
        let all_writes = self.buffer.as_batch();
        let new_writes = all_writes.skip_prefix(self.indexed_count, self.indexed_bytes);
        if new_writes.get_count() > 0 {
            let size = WriteSize::of_batch(new_writes);
            let writer = match &mut self.memtable_writer {
                Some(writer) if writer.has_room_for(size) => writer,
                full => {
                    let budget_bytes = FIRST_MEMTABLE_BYTES << (2 * self.memtables.len()).min(16);
                    let writer = full.insert(MemtableWriter::new(budget_bytes, size, hash_seed)?);
                    self.memtables.insert(0, writer.get_memtable().clone());
                    writer
                }
            };
            writer.insert_batch(
                KeyspaceId::DEFAULT,
                new_writes,
                SequenceNumber(self.indexed_count as u64),
            );
            (self.indexed_count, self.indexed_bytes) =
                (all_writes.get_count(), all_writes.as_bytes().len());
        }
        Ok(SequenceNumber(self.indexed_count as u64))
    }
}
