//! Keyspace handles. [`Db`](super::Db) is a handle to the default keyspace, and forwards here.

use std::fmt;
use std::sync::Arc;

use super::{Batch, BulkLoad, Cursor, Iter, Snapshot, Stats, Transaction, stats};
use crate::base::key::KeyspaceId;
use crate::base::key_range::{KeyRange, KeySpan};
use crate::base::layout::TreeLayout;
use crate::base::scan_range::ScanRange;
use crate::base::scan_trace::{ExplainOptions, ScanExplanation};
use crate::base::trace::Explanation;
use crate::base::value::Value;
use crate::engine::{Engine, ReadTarget};
use crate::options::KeyspaceOptions;
use crate::util::allocation::collect_items;
use crate::util::error::{Error, Result};
use crate::wal::batch::Operation;

/// Shuts the engine down when the last handle is dropped. Background threads and snapshots hold the
/// engine itself, so they do not keep the directory locked.
struct EngineOwner(Arc<Engine>);

impl Drop for EngineOwner {
    fn drop(&mut self) {
        if self.0.get_directory().is_inherited() {
            // The engine's destructors would wait for threads and locks of the parent process.
            std::mem::forget(self.0.clone());
        } else if let Err(error) = self.0.shut_down() {
            tracing::error!(%error, "closing failed");
        }
    }
}

/// A named map within a database, with its own settings. Like a [`Db`](crate::Db), it keeps the
/// database open. It has the same read and write methods, which are documented in full there.
///
/// Batches, snapshots and transactions can span keyspaces, and one write buffer serves them all.
///
/// ```
/// # let db = siftdb::Db::in_memory()?;
/// let (users, emails) = (db.keyspace("users")?, db.keyspace("emails")?);
/// let mut batch = siftdb::Batch::new();
/// batch.keyspace(&users).put("7", "admin@example.com");
/// batch.keyspace(&emails).put("admin@example.com", "7");
/// db.write(&batch)?;
/// assert!(db.snapshot().keyspace(&users).contains_key("7")? && !db.contains_key("7")?);
/// # Ok::<(), siftdb::Error>(())
/// ```
#[derive(Clone)]
pub struct Keyspace {
    owner: Arc<EngineOwner>,
    pub(super) id: KeyspaceId,
    /// `None` for the default keyspace.
    name: Option<Arc<str>>,
}

impl Keyspace {
    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    /// The value of `key`, if it has one.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Value>> {
        self.get_target().get(key.as_ref(), |value| value.to_value())
    }

    /// Whether `key` has a value. Like `get`, but without copying it.
    pub fn contains_key(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        self.get_target().contains_key(key.as_ref())
    }

    /// The value of each key, in the order given, all from one consistent view.
    pub fn get_many(
        &self,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<Vec<Option<Value>>> {
        self.get_target().get_many(&collect_items(keys)?, |value| value.to_value())
    }

    /// Every entry, in key order.
    pub fn iter(&self) -> Iter {
        self.range(..)
    }

    /// The entries whose keys are in `range`, in key order.
    pub fn range(&self, range: impl KeyRange) -> Iter {
        Iter::new(self.get_target().create_iterator(ScanRange::new(&range)))
    }

    /// The entries whose keys start with `prefix`, in key order.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Iter {
        Iter::new(self.get_target().create_iterator(ScanRange::Prefix(prefix.as_ref())))
    }

    /// An unpositioned cursor, which borrows each entry instead of copying it.
    pub fn cursor(&self) -> Cursor {
        Cursor::new(self.get_target().create_iterator(ScanRange::new(&..)))
    }

    /// Sets `key` to `value`.
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.get_engine().write_operation(self.id, Operation::put(key.as_ref(), value.as_ref()))
    }

    /// Removes `key`, if it exists.
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<()> {
        self.get_engine().write_operation(self.id, Operation::delete(key.as_ref()))
    }

    /// Removes every key in `range`, by writing one range tombstone.
    pub fn delete_range(&self, range: impl KeyRange) -> Result<()> {
        self.delete_span(&KeySpan::new(range))
    }

    /// Removes every key that starts with `prefix`, as [`delete_range`](Self::delete_range) does.
    pub fn delete_prefix(&self, prefix: impl AsRef<[u8]>) -> Result<()> {
        self.delete_span(&KeySpan::from_prefix(prefix.as_ref()))
    }

    /// Applies a batch atomically. Its writes that name no keyspace go to this one.
    pub fn write(&self, batch: &Batch) -> Result<()> {
        batch.commit(self.get_engine(), self.id)
    }

    /// Sets `key` to `new` if its value is `expected`, where `None` is no value. Otherwise fails
    /// with [`ErrorKind::Conflict`](crate::ErrorKind::Conflict).
    pub fn compare_and_swap<V: AsRef<[u8]>>(
        &self,
        key: impl AsRef<[u8]>,
        expected: Option<V>,
        new: Option<V>,
    ) -> Result<()> {
        let [expected, new] = [&expected, &new].map(|value| value.as_ref().map(V::as_ref));
        self.get_engine().compare_and_swap(self.id, key.as_ref(), expected, new)
    }

    /// Starts a [`Transaction`], which the caller commits.
    pub fn begin(&self) -> Transaction {
        Transaction::new(self)
    }

    /// Runs `body` in a [`Transaction`] and commits it, unless `body` fails.
    pub fn transaction<T, E: From<Error>>(
        &self,
        body: impl FnMut(&Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        Transaction::run_with_retries(self, body)
    }

    /// Starts a [`BulkLoad`] into this keyspace.
    pub fn bulk_load(&self) -> Result<BulkLoad> {
        BulkLoad::new(self)
    }

    /// A fixed view of the whole database as it is now, reading this keyspace. It costs no I/O.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.get_engine(), self.id)
    }

    /// Makes every write so far, to any keyspace, survive a power cut.
    pub fn sync(&self) -> Result<()> {
        self.get_engine().sync()
    }

    /// Writes the memtable to tables, and waits for that. It implies [`sync`](Self::sync).
    pub fn flush(&self) -> Result<()> {
        self.get_engine().flush()?;
        self.sync()
    }

    /// Waits for the flushes and compactions that an idle database would run in the background.
    pub fn wait_for_compactions(&self) -> Result<()> {
        self.get_engine().wait_for_compactions()
    }

    /// Rewrites this keyspace as one sorted run under its current settings.
    pub fn compact_all(&self) -> Result<()> {
        self.compact_range(..)
    }

    /// Like [`compact_all`](Self::compact_all), for the tables that overlap `range`.
    pub fn compact_range(&self, range: impl KeyRange) -> Result<()> {
        self.get_engine().compact_range(self.id, KeySpan::new(range))
    }

    /// Durably changes this keyspace's settings. Existing tables keep theirs until rewritten.
    pub fn configure(&self, options: KeyspaceOptions) -> Result<()> {
        self.get_engine().configure_keyspace(self.id, options)
    }

    /// About how many bytes of tables and blob files hold `range`, to the nearest block.
    pub fn approximate_size(&self, range: impl KeyRange) -> u64 {
        stats::estimate_size(self.get_engine(), self.id, &KeySpan::new(range))
    }

    /// About how many distinct keys are stored, with a standard error of 0.8%.
    pub fn estimate_stored_keys(&self) -> u64 {
        stats::estimate_key_count(self.get_engine(), self.id)
    }

    /// Performs a real get of `key`, and returns each of its steps and its cost.
    pub fn explain(&self, key: impl AsRef<[u8]>) -> Result<Explanation> {
        self.get_target().explain(key.as_ref())
    }

    /// Performs a real scan of `range`, and returns its steps and its cost.
    pub fn explain_range(
        &self,
        range: impl KeyRange,
        options: ExplainOptions,
    ) -> Result<ScanExplanation> {
        self.get_target().explain_scan(ScanRange::new(&range), options)
    }

    /// Like [`explain_range`](Self::explain_range), for the keys that start with `prefix`.
    pub fn explain_prefix(
        &self,
        prefix: impl AsRef<[u8]>,
        options: ExplainOptions,
    ) -> Result<ScanExplanation> {
        self.get_target().explain_scan(ScanRange::Prefix(prefix.as_ref()), options)
    }

    /// This keyspace's runs and tables, with their key ranges and filters.
    pub fn layout(&self) -> Result<TreeLayout> {
        stats::describe_layout(self.get_engine(), self.id)
    }

    /// The whole database's counters since it was opened, and this keyspace's tree.
    pub fn stats(&self) -> Stats {
        Stats::collect(self.get_engine(), self.id)
    }

    /// The first handle to `engine`, for its default keyspace.
    pub(super) fn new_default(engine: Arc<Engine>) -> Self {
        Self { owner: Arc::new(EngineOwner(engine)), id: KeyspaceId::DEFAULT, name: None }
    }

    pub(super) fn create_sibling(&self, id: KeyspaceId, name: &str) -> Self {
        Self { owner: self.owner.clone(), id, name: Some(name.into()) }
    }

    #[inline]
    pub(super) fn get_engine(&self) -> &Arc<Engine> {
        &self.owner.0
    }

    /// Its id in `engine`, which is invalid if it belongs to another database.
    pub(super) fn get_id_in(&self, engine: &Engine) -> KeyspaceId {
        if self.get_engine().id == engine.id { self.id } else { KeyspaceId::INVALID }
    }

    #[inline]
    fn get_target(&self) -> ReadTarget<'_> {
        ReadTarget { engine: self.get_engine(), keyspace: self.id, snapshot: None }
    }

    fn delete_span(&self, span: &KeySpan) -> Result<()> {
        match Operation::delete_range(span) {
            Some(operation) => self.get_engine().write_operation(self.id, operation),
            // An empty range still reports a closed database or a dropped keyspace.
            None => self.write(&Batch::new()),
        }
    }
}

impl fmt::Debug for Keyspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keyspace").field(&self.name()).finish()
    }
}
