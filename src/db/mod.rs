//! The public API: thin handles over the engine.

mod batch;
mod bulk;
mod cursor;
mod iter;
mod keyspace;
#[cfg(test)]
mod monkey_tests;
mod snapshot;
mod stats;
mod transaction;
mod transaction_writes;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use batch::{Batch, KeyspaceBatch};
pub use bulk::BulkLoad;
pub use cursor::Cursor;
pub use iter::{Iter, Keys};
pub use keyspace::Keyspace;
pub use snapshot::Snapshot;
pub use stats::{CorruptRange, RunStats, Stats};
pub use transaction::Transaction;

use crate::base::key_range::KeyRange;
use crate::base::layout::TreeLayout;
use crate::base::scan_trace::{ExplainOptions, ScanExplanation};
use crate::base::trace::Explanation;
use crate::base::value::Value;
use crate::engine::Engine;
use crate::fs::SimulatedDisk;
use crate::options::{KeyspaceOptions, Options};
use crate::util::error::{Error, Result};

/// An open database: an ordered map from byte strings to byte strings, kept in a directory. Its
/// reads and writes go to the default keyspace; [`keyspace`](Db::keyspace) gives others.
///
/// Clones are cheap and share the database; any number of threads may use them at once. Dropping
/// the last handle closes it, but only [`close`](Db::close) can report an error.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// let db = siftdb::Db::open(dir.path())?;
/// db.put("fruit", "apple")?;
/// assert_eq!(db.get("fruit")?.as_deref(), Some(&b"apple"[..]));
/// db.close()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Db(Keyspace);

impl Db {
    /// Opens the database in the directory `path` with default options, creating it if absent.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, Options::default())
    }

    /// Opens the database in the directory `path`.
    ///
    /// Only one `Db` at a time may have it open for writing; another gets
    /// [`ErrorKind::Locked`](crate::ErrorKind::Locked). A directory that holds other files and no
    /// database is refused untouched.
    pub fn open_with(path: impl AsRef<Path>, options: Options) -> Result<Self> {
        Engine::open(path.as_ref(), options).map(Keyspace::new_default).map(Self)
    }

    /// A new, empty database that touches no disk and vanishes with its last handle. It is the
    /// whole engine on a [`SimulatedDisk`], for your tests.
    ///
    /// ```
    /// let db = siftdb::Db::in_memory()?;
    /// db.put("k", "v")?;
    /// assert!(db.contains_key("k")?);
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    pub fn in_memory() -> Result<Self> {
        let options = Options::default().write_buffer_size(4 << 20);
        Self::open_with("/memory", options.file_system(Arc::new(SimulatedDisk::new())))
    }

    /// The value of `key`, if it has one.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Value>> {
        self.0.get(key)
    }

    /// Whether `key` has a value. Like `get`, but without copying it.
    pub fn contains_key(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        self.0.contains_key(key)
    }

    /// The value of each key, in the order given, all from one consistent view.
    ///
    /// On large data it is much faster than a loop of `get`, because the keys' cache misses overlap.
    ///
    /// ```
    /// # let db = siftdb::Db::in_memory()?;
    /// db.put("a", "1")?;
    /// let values = db.get_many(["a", "b"])?;
    /// assert!(values[0].is_some() && values[1].is_none());
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    pub fn get_many(
        &self,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<Vec<Option<Value>>> {
        self.0.get_many(keys)
    }

    /// Every entry, in key order.
    pub fn iter(&self) -> Iter {
        self.0.iter()
    }

    /// The entries whose keys are in `range`, in key order.
    pub fn range(&self, range: impl KeyRange) -> Iter {
        self.0.range(range)
    }

    /// The entries whose keys start with `prefix`, in key order.
    ///
    /// With a [`PrefixExtractor`](crate::PrefixExtractor), a scan within one prefix skips the
    /// memtables and tables that lack it.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Iter {
        self.0.prefix(prefix)
    }

    /// An unpositioned cursor, which borrows each entry instead of copying it. For a cursor
    /// within a range or a prefix, see [`Iter::into_cursor`].
    pub fn cursor(&self) -> Cursor {
        self.0.cursor()
    }

    /// Sets `key` to `value`.
    ///
    /// A key may have up to 64 KiB and a value up to 1 GiB. Either may be empty.
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.0.put(key, value)
    }

    /// Removes `key`, if it exists.
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<()> {
        self.0.delete(key)
    }

    /// Removes every key in `range`, by writing one range tombstone.
    ///
    /// Compaction reclaims their space in the background.
    ///
    /// ```
    /// # let db = siftdb::Db::in_memory()?;
    /// # for key in ["a", "b", "c"] { db.put(key, "")?; }
    /// db.delete_range("a".."c")?;
    /// assert_eq!(db.iter().count(), 1);
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    pub fn delete_range(&self, range: impl KeyRange) -> Result<()> {
        self.0.delete_range(range)
    }

    /// Removes every key that starts with `prefix`, as [`delete_range`](Self::delete_range) does.
    pub fn delete_prefix(&self, prefix: impl AsRef<[u8]>) -> Result<()> {
        self.0.delete_prefix(prefix)
    }

    /// Applies a batch atomically. Its writes that name no keyspace go to this one.
    ///
    /// No reader and no crash sees part of it.
    pub fn write(&self, batch: &Batch) -> Result<()> {
        self.0.write(batch)
    }

    /// Sets `key` to `new` if its value is `expected`, where `None` is no value. Otherwise fails
    /// with [`ErrorKind::Conflict`](crate::ErrorKind::Conflict).
    ///
    /// ```
    /// # let db = siftdb::Db::in_memory()?;
    /// db.compare_and_swap("leader", None, Some("node 1"))?;
    /// let error = db.compare_and_swap("leader", None, Some("node 2")).unwrap_err();
    /// assert_eq!(error.kind(), siftdb::ErrorKind::Conflict);
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    pub fn compare_and_swap<V: AsRef<[u8]>>(
        &self,
        key: impl AsRef<[u8]>,
        expected: Option<V>,
        new: Option<V>,
    ) -> Result<()> {
        self.0.compare_and_swap(key, expected, new)
    }

    /// Starts a [`Transaction`], which the caller commits.
    pub fn begin(&self) -> Transaction {
        self.0.begin()
    }

    /// Runs `body` in a [`Transaction`] and commits it, unless `body` fails.
    ///
    /// On a conflict it runs `body` again, up to 100 times in all, and then returns the conflict. So
    /// `body` should have no effects outside the transaction. Calls that contend for the same keys
    /// commit in turn, so none starves.
    ///
    /// `body` may fail with an error type of your own. Where Rust cannot infer the type, end it with
    /// `siftdb::Result::Ok(..)`.
    pub fn transaction<T, E: From<Error>>(
        &self,
        body: impl FnMut(&Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        self.0.transaction(body)
    }

    /// Starts a [`BulkLoad`] into this keyspace.
    pub fn bulk_load(&self) -> Result<BulkLoad> {
        self.0.bulk_load()
    }

    /// A fixed view of the whole database as it is now, reading this keyspace. It costs no I/O.
    pub fn snapshot(&self) -> Snapshot {
        self.0.snapshot()
    }

    /// Makes every write so far, to any keyspace, survive a power cut.
    ///
    /// Readers and writers continue meanwhile.
    pub fn sync(&self) -> Result<()> {
        self.0.sync()
    }

    /// Writes the memtable to tables, and waits for that. It implies [`sync`](Self::sync).
    pub fn flush(&self) -> Result<()> {
        self.0.flush()
    }

    /// Waits for the flushes and compactions that an idle database would run in the background.
    pub fn wait_for_compactions(&self) -> Result<()> {
        self.0.wait_for_compactions()
    }

    /// Rewrites this keyspace as one sorted run under its current settings.
    ///
    /// It drops what was overwritten or deleted, unless a snapshot needs it. It proceeds in key order,
    /// freeing old tables as it goes, so it needs disk space for only a few tables of each run,
    /// and for a copy of the values that it moves out of blob files.
    pub fn compact_all(&self) -> Result<()> {
        self.0.compact_all()
    }

    /// Like [`compact_all`](Self::compact_all), for the tables that overlap `range`.
    pub fn compact_range(&self, range: impl KeyRange) -> Result<()> {
        self.0.compact_range(range)
    }

    /// Durably changes this keyspace's settings. Existing tables keep theirs until rewritten.
    pub fn configure(&self, options: KeyspaceOptions) -> Result<()> {
        self.0.configure(options)
    }

    /// About how many bytes of tables and blob files hold `range`, to the nearest block.
    ///
    /// It reads no data block, but may load the indexes of the tables at the ends of the range.
    /// Writes that are still in the memtable are not counted.
    pub fn approximate_size(&self, range: impl KeyRange) -> u64 {
        self.0.approximate_size(range)
    }

    /// About how many distinct keys are stored, with a standard error of 0.8%.
    ///
    /// It reads no data block, but loads the metadata of tables that are not yet open.
    ///
    /// A key counts once however often it was written. It counts while any version of it is in a
    /// memtable or a table, so a deleted key counts until compaction has dropped both its value and
    /// its tombstone. That includes the deletion of a key that never existed.
    ///
    /// ```
    /// # let db = siftdb::Db::in_memory()?;
    /// for _ in 0..100 {
    ///     db.put("counter", "1")?;
    /// }
    /// assert_eq!(db.estimate_stored_keys(), 1);
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    pub fn estimate_stored_keys(&self) -> u64 {
        self.0.estimate_stored_keys()
    }

    /// Performs a real get of `key`, and returns each of its steps and its cost.
    ///
    /// ```
    /// # let db = siftdb::Db::in_memory()?;
    /// db.put("k", "v")?;
    /// db.flush()?;
    /// let explanation = db.explain("k")?;
    /// assert_eq!((explanation.steps.len(), explanation.cost.blocks_read), (5, 1));
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    pub fn explain(&self, key: impl AsRef<[u8]>) -> Result<Explanation> {
        self.0.explain(key)
    }

    /// Performs a real scan of `range`, and returns its steps and its cost: which memtables and
    /// runs it skipped and why, its prefix filter probes, and the blocks that it read.
    ///
    /// It keeps no entries and a bounded number of steps, so any range takes little memory.
    ///
    /// ```
    /// # let db = siftdb::Db::in_memory()?;
    /// # for key in ["a", "b", "c"] { db.put(key, "")?; }
    /// db.flush()?;
    /// let options = siftdb::inspect::ExplainOptions::default().limit(2);
    /// let explanation = db.explain_range("a".., options)?;
    /// assert_eq!((explanation.entries_returned, explanation.cost.blocks_read), (2, 1));
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    pub fn explain_range(
        &self,
        range: impl KeyRange,
        options: ExplainOptions,
    ) -> Result<ScanExplanation> {
        self.0.explain_range(range, options)
    }

    /// Like [`explain_range`](Self::explain_range), for the keys that start with `prefix`.
    pub fn explain_prefix(
        &self,
        prefix: impl AsRef<[u8]>,
        options: ExplainOptions,
    ) -> Result<ScanExplanation> {
        self.0.explain_prefix(prefix, options)
    }

    /// This keyspace's runs and tables, with their key ranges and filters.
    pub fn layout(&self) -> Result<TreeLayout> {
        self.0.layout()
    }

    /// The whole database's counters since it was opened, and this keyspace's tree.
    ///
    /// ```
    /// # let db = siftdb::Db::in_memory()?;
    /// db.put("a", "1")?;
    /// db.put("z", "2")?;
    /// db.flush()?;
    /// assert_eq!(db.get("m")?, None);
    /// let reads = db.stats().reads;
    /// assert_eq!((reads.filter_rejections, reads.blocks_read), (1, 0));
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    /// The keyspace called `name`, which takes 1 to 255 bytes. If there is none, it is created with
    /// the default keyspace's settings, unless the database is read-only.
    pub fn keyspace(&self, name: &str) -> Result<Keyspace> {
        self.keyspace_with(name, KeyspaceOptions::default())
    }

    /// Like [`keyspace`](Db::keyspace), and applies `options` to it, new or not.
    pub fn keyspace_with(&self, name: &str, options: KeyspaceOptions) -> Result<Keyspace> {
        let keyspace =
            self.0.create_sibling(self.0.get_engine().open_keyspace(name, options)?, name);
        keyspace.configure(options)?;
        Ok(keyspace)
    }

    /// The keyspace that this `Db`'s own methods use, for code that takes any keyspace. Its name is empty.
    pub fn default_keyspace(&self) -> Keyspace {
        self.0.clone()
    }

    /// The names of all keyspaces but the default one, in order.
    pub fn keyspace_names(&self) -> Vec<String> {
        self.0
            .get_engine()
            .get_read_state()
            .version
            .iter_keyspace_names()
            .map(String::from)
            .collect()
    }

    /// Durably removes a keyspace and all its entries, and returns whether it existed. From then on
    /// its handles return [`ErrorKind::NotFound`](crate::ErrorKind::NotFound), even if the name is
    /// used again. Existing snapshots and iterators keep their view of it, and keep its files.
    pub fn drop_keyspace(&self, name: &str) -> Result<bool> {
        self.0.get_engine().drop_keyspace(name)
    }

    /// Makes a durable, consistent copy of the whole database in the new or empty directory `path`,
    /// while reads and writes go on. Tables are hard-linked where the file system allows, and
    /// not checked: [`verify`](crate::verify) does that.
    ///
    /// ```
    /// # use siftdb::Db;
    /// # let dir = tempfile::tempdir()?;
    /// # let (db, backup) = (Db::open(dir.path().join("db"))?, dir.path().join("backup"));
    /// db.put("k", "v")?;
    /// db.checkpoint(&backup)?;
    /// db.delete("k")?;
    /// assert!(Db::open(&backup)?.contains_key("k")?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        self.0.get_engine().checkpoint(path.as_ref())
    }

    /// Runs one flush, or else one compaction job, on this thread and returns true. If none is due,
    /// does the work that is due once a second, and returns false.
    /// It drives [`Background::Stepped`](crate::Background::Stepped).
    pub fn step(&self) -> Result<bool> {
        self.0.get_engine().step()
    }

    /// Makes every write durable, stops the background work and unlocks the directory. It flushes
    /// the memtable if the WAL is over 4 KiB. From then on every handle returns
    /// [`ErrorKind::Closed`](crate::ErrorKind::Closed); closing again returns the first result.
    pub fn close(&self) -> Result<()> {
        self.0.get_engine().close()
    }
}

impl fmt::Debug for Db {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Db").field(&self.0.get_engine().get_directory().path()).finish()
    }
}
