//! Optimistic, serializable transactions.
//!
//! A transaction reads from a snapshot and buffers its writes. It commits only if nothing that it
//! read has been written since, so the result is as if it had run alone at the time of its commit.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::transaction_writes::TransactionWrites;
use super::{Cursor, Iter, Keyspace};
use crate::base::key::{HashSeed, KeyspaceId};
use crate::base::key_range::{KeyRange, KeySpan};
use crate::base::scan_range::ScanRange;
use crate::base::value::Value;
use crate::engine::{DbIterator, ReadSet, ReadTarget, SnapshotGuard, Ticket};
use crate::options::Durability;
use crate::util::allocation::collect_items;
use crate::util::error::{Error, ErrorKind, Result};
use crate::wal::batch::Operation;

const MAX_ATTEMPTS: u32 = 100;
/// Where a commit needs no sync, retrying is cheaper than queueing. So this many conflicts are
/// followed only by a short sleep.
const CONFLICTS_BEFORE_QUEUEING: u32 = 4;

/// Reads and writes that take effect together, as if nothing else ran meanwhile.
///
/// It sees the database as of its start, plus its own writes. [`commit`](Self::commit) fails with
/// [`ErrorKind::Conflict`] if any write since then, in a transaction or not, touched a key that it
/// read or the part of a range that it iterated over. Dropping it discards its writes.
///
/// ```
/// # let db = siftdb::Db::in_memory()?;
/// db.put("stock", [3])?;
/// let left = db.transaction(|tx| {
///     let left = tx.get("stock")?.map_or(0, |stock| stock[0]) - 1;
///     tx.put("stock", [left])?;
///     tx.put("order/1", "one widget")?;
///     siftdb::Result::Ok(left)
/// })?;
/// assert_eq!(left, 2);
/// # Ok::<(), siftdb::Error>(())
/// ```
#[must_use = "a transaction writes nothing until it is committed"]
pub struct Transaction {
    shared: Arc<Shared>,
    keyspace: KeyspaceId,
}

struct Shared {
    snapshot: SnapshotGuard,
    reads: Arc<ReadSet>,
    /// `None` once committed.
    writes: Mutex<Option<TransactionWrites>>,
    /// Keeps the database open. Last, so that it closes after the snapshot is released.
    _handle: Keyspace,
}

impl Transaction {
    /// The same transaction, reading and writing `keyspace`. Committing either commits both.
    pub fn keyspace(&self, keyspace: &Keyspace) -> Self {
        Self {
            shared: self.shared.clone(),
            keyspace: keyspace.get_id_in(&self.shared.snapshot.engine),
        }
    }

    /// The value of `key`, if it has one.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Value>> {
        match self.read_own_write(key.as_ref())? {
            Some(value) => Ok(value),
            None => self.get_target().get(key.as_ref(), |value| value.to_value()),
        }
    }

    /// Whether `key` has a value. Like `get`, but without copying it.
    pub fn contains_key(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        match self.read_own_write(key.as_ref())? {
            Some(value) => Ok(value.is_some()),
            None => self.get_target().contains_key(key.as_ref()),
        }
    }

    /// The value of each key, in the order given, all from one consistent view.
    pub fn get_many(
        &self,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<Vec<Option<Value>>> {
        let keys = collect_items(keys)?;
        let mut values = self.get_target().get_many(&keys, |value| value.to_value())?;
        for (key, value) in keys.iter().zip(&mut values) {
            if let Some(own_value) = self.read_own_write(key.as_ref())? {
                *value = own_value;
            }
        }
        Ok(values)
    }

    /// Every entry, in key order.
    pub fn iter(&self) -> Iter {
        self.range(..)
    }

    /// The entries whose keys are in `range`, in key order.
    pub fn range(&self, range: impl KeyRange) -> Iter {
        Iter::new(self.create_iterator(ScanRange::new(&range)))
    }

    /// The entries whose keys start with `prefix`, in key order.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Iter {
        Iter::new(self.create_iterator(ScanRange::Prefix(prefix.as_ref())))
    }

    /// An unpositioned cursor, which borrows each entry instead of copying it.
    pub fn cursor(&self) -> Cursor {
        Cursor::new(self.create_iterator(ScanRange::new(&..)))
    }

    /// Sets `key` to `value`.
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.add_write(Some(Operation::put(key.as_ref(), value.as_ref())))
    }

    /// Removes `key`.
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<()> {
        self.add_write(Some(Operation::delete(key.as_ref())))
    }

    /// Removes every key in `range`.
    pub fn delete_range(&self, range: impl KeyRange) -> Result<()> {
        self.add_write(Operation::delete_range(&KeySpan::new(range)))
    }

    /// Removes every key that starts with `prefix`.
    pub fn delete_prefix(&self, prefix: impl AsRef<[u8]>) -> Result<()> {
        self.add_write(Operation::delete_range(&KeySpan::from_prefix(prefix.as_ref())))
    }

    /// Applies the writes atomically, or fails and applies none. It fails with
    /// [`ErrorKind::NotFound`] if a keyspace that it read or wrote has been dropped. A transaction
    /// that wrote nothing always succeeds.
    pub fn commit(self) -> Result<()> {
        self.commit_writes(&self.take_writes()?)
    }

    pub(super) fn new(handle: &Keyspace) -> Self {
        let shared = Shared {
            snapshot: SnapshotGuard::new(handle.get_engine()),
            reads: Arc::default(),
            writes: Mutex::new(Some(TransactionWrites::default())),
            _handle: handle.clone(),
        };
        Self { shared: Arc::new(shared), keyspace: handle.id }
    }

    /// After a conflict, it takes a ticket in the [`RetryQueue`](crate::engine::RetryQueue).
    pub(super) fn run_with_retries<T, E: From<Error>>(
        handle: &Keyspace,
        mut body: impl FnMut(&Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let engine = handle.get_engine();
        engine.get_directory().check_process()?;
        let mut ticket: Option<Ticket<'_>> = None;
        let mut attempt_count = 0;
        loop {
            attempt_count += 1;
            let transaction = Self::new(handle);
            let reads = transaction.shared.reads.clone();
            // A first attempt usually commits, so it does not read the clock.
            let start = (attempt_count > 1).then(Instant::now);
            ticket.iter().for_each(Ticket::record_closure_start);
            let output = body(&transaction)?;
            let closure_time = start.map(|start| start.elapsed());
            ticket.iter().for_each(|ticket| ticket.record_closure_end(reads.clone(), closure_time));

            let writes = transaction.take_writes()?;
            engine.retry_queue.wait_for_older_tickets(ticket.as_ref(), writes.as_batch());
            match transaction.commit_writes(&writes) {
                Err(error)
                    if error.kind() == ErrorKind::Conflict && attempt_count < MAX_ATTEMPTS => {}
                result => return Ok(result.map(|()| output)?),
            }
            drop(transaction);
            if engine.options.durability == Durability::Process
                && attempt_count <= CONFLICTS_BEFORE_QUEUEING
            {
                std::thread::sleep(Duration::from_micros(1 << attempt_count));
            } else {
                let ticket = ticket
                    .get_or_insert_with(|| engine.retry_queue.take_ticket(reads, closure_time));
                // An attempt that started before its turn would only conflict again.
                engine.retry_queue.wait_for_older_tickets(Some(ticket), writes.as_batch());
            }
        }
    }

    fn get_target(&self) -> ReadTarget<'_> {
        self.shared.snapshot.get_target(self.keyspace)
    }

    fn lock_writes(&self) -> Result<MappedMutexGuard<'_, TransactionWrites>> {
        MutexGuard::try_map(self.shared.writes.lock(), Option::as_mut)
            .map_err(|_| create_committed_error())
    }

    fn take_writes(&self) -> Result<TransactionWrites> {
        self.shared.writes.lock().take().ok_or_else(create_committed_error)
    }

    fn add_write(&self, operation: Option<Operation<'_>>) -> Result<()> {
        self.lock_writes()?.push(self.keyspace, operation)
    }

    /// The value that the transaction's own writes give `key`. If they do not affect it, it returns
    /// `None` and adds the key to the read set.
    fn read_own_write(&self, key: &[u8]) -> Result<Option<Option<Value>>> {
        let own_value = self.lock_writes()?.get(self.keyspace, key, self.get_hash_seed())?;
        if own_value.is_none() {
            self.shared.reads.add_key(self.keyspace, key)?;
        }
        Ok(own_value)
    }

    fn create_iterator(&self, range: ScanRange<'_>) -> Option<Box<DbIterator>> {
        let reads = self.shared.reads.clone();
        let overlay = self
            .lock_writes()
            .and_then(|mut writes| writes.create_overlay(reads, self.get_hash_seed()));
        // Even an empty range must join the read set, and may hold the transaction's own writes.
        let mut iterator = self.get_target().create_unconditional_iterator(range, None);
        iterator.set_overlay(overlay);
        Some(iterator)
    }

    fn get_hash_seed(&self) -> HashSeed {
        self.shared.snapshot.engine.table_cache.get_hash_seed()
    }

    fn commit_writes(&self, writes: &TransactionWrites) -> Result<()> {
        let Shared { snapshot, reads, .. } = &*self.shared;
        match writes.create_request()? {
            Some(request) => snapshot.engine.commit_transaction(request, reads, snapshot),
            None => Ok(()),
        }
    }
}

fn create_committed_error() -> Error {
    Error::invalid_input("the transaction has already been committed")
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("sequence", &self.shared.snapshot.sequence.0).finish()
    }
}
