//! Snapshots.

use std::fmt;
use std::sync::Arc;

use super::{Cursor, Iter, Keyspace};
use crate::base::key::KeyspaceId;
use crate::base::key_range::KeyRange;
use crate::base::scan_range::ScanRange;
use crate::base::value::Value;
use crate::engine::{Engine, ReadTarget, SnapshotGuard};
use crate::util::allocation::collect_items;
use crate::util::error::Result;

/// The database as of one sequence number, with every read method of [`Db`](crate::Db).
///
/// Until its last clone is dropped, compaction keeps the versions that it can see, and it can still
/// read a keyspace that has been dropped since.
///
/// ```
/// # let db = siftdb::Db::in_memory()?;
/// db.put("k", "old")?;
/// let snapshot = db.snapshot();
/// db.delete("k")?;
/// assert_eq!(snapshot.get("k")?.as_deref(), Some(&b"old"[..]));
/// # Ok::<(), siftdb::Error>(())
/// ```
#[derive(Clone)]
pub struct Snapshot {
    guard: Arc<SnapshotGuard>,
    keyspace: KeyspaceId,
}

impl Snapshot {
    /// The same snapshot, reading `keyspace`. A keyspace that was created since is empty.
    pub fn keyspace(&self, keyspace: &Keyspace) -> Self {
        Self { guard: self.guard.clone(), keyspace: keyspace.get_id_in(&self.guard.engine) }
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

    pub(super) fn new(engine: &Arc<Engine>, keyspace: KeyspaceId) -> Self {
        Self { guard: Arc::new(SnapshotGuard::new(engine)), keyspace }
    }

    #[inline]
    fn get_target(&self) -> ReadTarget<'_> {
        self.guard.get_target(self.keyspace)
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("sequence", &self.guard.sequence.0).finish()
    }
}
