//! Atomic batches (LevelDB's `WriteBatch`).

use std::collections::BTreeSet;
use std::fmt;

use smallvec::SmallVec;

use super::Keyspace;
use crate::base::key::KeyspaceId;
use crate::base::key_range::{KeyRange, KeySpan};
use crate::engine::{Engine, WriteRequest};
use crate::util::error::{Error, Result};
use crate::wal::batch::{BatchBuffer, Operation};

/// Writes that [`Db::write`](crate::Db::write) applies all together or not at all, in order.
///
/// A key, value or batch that is too large makes that `write` fail, with nothing applied.
///
/// ```
/// # let db = siftdb::Db::in_memory()?;
/// let mut batch = siftdb::Batch::new();
/// batch.put("to", "10").delete("from");
/// db.write(&batch)?;
/// assert!(db.contains_key("to")?);
/// # Ok::<(), siftdb::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Batch {
    buffer: BatchBuffer,
    /// The keyspaces that it names, each with its engine's id.
    keyspaces: BTreeSet<(u64, KeyspaceId)>,
    /// Whether some write names no keyspace.
    uses_default_keyspace: bool,
    first_error: Option<Error>,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `key` to `value`.
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> &mut Self {
        self.push(Some(Operation::put(key.as_ref(), value.as_ref())))
    }

    /// Removes `key`.
    pub fn delete(&mut self, key: impl AsRef<[u8]>) -> &mut Self {
        self.push(Some(Operation::delete(key.as_ref())))
    }

    /// Removes every key in `range`.
    pub fn delete_range(&mut self, range: impl KeyRange) -> &mut Self {
        self.push(Operation::delete_range(&KeySpan::new(range)))
    }

    /// Removes every key that starts with `prefix`.
    pub fn delete_prefix(&mut self, prefix: impl AsRef<[u8]>) -> &mut Self {
        self.push(Operation::delete_range(&KeySpan::from_prefix(prefix.as_ref())))
    }

    /// Adds writes to `keyspace`, which must be of the open database that the batch is written to.
    pub fn keyspace(&mut self, keyspace: &Keyspace) -> KeyspaceBatch<'_> {
        self.keyspaces.insert((keyspace.get_engine().id, keyspace.id));
        KeyspaceBatch { batch: self, keyspace: keyspace.id }
    }

    /// The number of writes.
    pub fn len(&self) -> usize {
        self.buffer.as_batch().get_count()
    }

    /// Whether there are no writes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of the keys and values, plus a few bytes for each write.
    pub fn size_bytes(&self) -> usize {
        self.buffer.as_batch().as_bytes().len()
    }

    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.buffer.clear();
        self.keyspaces.clear();
        self.uses_default_keyspace = false;
        self.first_error = None;
    }

    #[inline]
    fn push(&mut self, operation: Option<Operation<'_>>) -> &mut Self {
        if let Some(operation) = operation {
            self.uses_default_keyspace |= operation.keyspace.is_none();
            if let Err(error) = self.buffer.push(operation) {
                self.first_error.get_or_insert(error);
            }
        }
        self
    }

    /// Writes that name no keyspace go to `default_keyspace`.
    pub(super) fn commit(&self, engine: &Engine, default_keyspace: KeyspaceId) -> Result<()> {
        if let Some(error) = &self.first_error {
            return Err(error.clone());
        }
        let mut keyspaces = SmallVec::<KeyspaceId, 4>::new();
        if self.uses_default_keyspace || self.keyspaces.is_empty() {
            keyspaces.push(default_keyspace);
        }
        for &(engine_id, keyspace) in &self.keyspaces {
            keyspaces.push(if engine_id == engine.id { keyspace } else { KeyspaceId::INVALID });
        }
        engine.write_batch(WriteRequest {
            batch: self.buffer.as_batch(),
            default_keyspace,
            keyspaces: &keyspaces,
        })
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Batch");
        fields.field("len", &self.len()).field("size_bytes", &self.size_bytes()).finish()
    }
}

/// Adds one keyspace's writes to a [`Batch`].
#[derive(Debug)]
pub struct KeyspaceBatch<'a> {
    batch: &'a mut Batch,
    keyspace: KeyspaceId,
}

impl KeyspaceBatch<'_> {
    /// Sets `key` to `value`.
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> &mut Self {
        self.push(Some(Operation::put(key.as_ref(), value.as_ref())))
    }

    /// Removes `key`.
    pub fn delete(&mut self, key: impl AsRef<[u8]>) -> &mut Self {
        self.push(Some(Operation::delete(key.as_ref())))
    }

    /// Removes every key in `range`.
    pub fn delete_range(&mut self, range: impl KeyRange) -> &mut Self {
        self.push(Operation::delete_range(&KeySpan::new(range)))
    }

    /// Removes every key that starts with `prefix`.
    pub fn delete_prefix(&mut self, prefix: impl AsRef<[u8]>) -> &mut Self {
        self.push(Operation::delete_range(&KeySpan::from_prefix(prefix.as_ref())))
    }

    #[inline]
    fn push(&mut self, operation: Option<Operation<'_>>) -> &mut Self {
        self.batch.push(operation.map(|op| Operation { keyspace: Some(self.keyspace), ..op }));
        self
    }
}
