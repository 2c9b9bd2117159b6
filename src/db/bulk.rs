//! Loading many entries at once.

use std::fmt;

use super::Keyspace;
use crate::engine::BulkLoader;
use crate::util::error::Result;

/// Entries that go straight to tables, and appear all at once when [`finish`](Self::finish) is
/// called. If it is dropped or fails first, or the process dies, none of them ever appears.
///
/// They may come in any order, and need memory for only one write buffer. Ascending keys are much
/// the fastest; others need room on disk for a second copy.
///
/// ```
/// # let db = siftdb::Db::in_memory()?;
/// let mut load = db.bulk_load()?;
/// for number in 0..1000u32 {
///     load.put(number.to_be_bytes(), "value")?;
/// }
/// assert_eq!(db.iter().count(), 0);
/// assert_eq!(load.finish()?, 1000);
/// assert_eq!(db.iter().count(), 1000);
/// # Ok::<(), siftdb::Error>(())
/// ```
#[must_use = "nothing is loaded until `finish` is called"]
pub struct BulkLoad {
    loader: Result<BulkLoader>,
    /// After the loader, which removes its files while the directory is still locked.
    _handle: Keyspace,
}

impl BulkLoad {
    pub(super) fn new(handle: &Keyspace) -> Result<Self> {
        Ok(Self {
            loader: Ok(BulkLoader::new(handle.get_engine().clone(), handle.id)?),
            _handle: handle.clone(),
        })
    }

    /// Adds an entry, replacing any earlier one with that key. An error abandons the whole load.
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        let loader = self.loader.as_mut().map_err(|error| error.clone())?;
        loader
            .put(key.as_ref(), value.as_ref())
            .inspect_err(|error| self.loader = Err(error.clone()))
    }

    /// Makes the entries durable and visible, as one write that is newer than all before it.
    /// Returns the number of distinct keys.
    pub fn finish(self) -> Result<u64> {
        self.loader?.finish()
    }
}

impl fmt::Debug for BulkLoad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BulkLoad").finish_non_exhaustive()
    }
}
