//! Opens each table on first use (LevelDB's `db/table_cache.cc`).
//!
//! LevelDB keeps its open tables in an LRU cache, which every get locks. Here each live table has a
//! [`TableHandle`], and a loaded table stays in its handle, so a get takes no lock and never waits
//! for a filter to be read twice. The resources that run out are limited in `fs` instead: a table
//! is mapped within a budget for the process, and beyond that is read through pooled descriptors.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::handle_registry::HandleRegistry;
use super::{BlobFile, FileMetadata, StoredFile, TemporaryFile};
use crate::base::key::HashSeed;
use crate::fs::{Directory, FileName, FileNumber};
use crate::table::{Table, TableContext};
use crate::util::error::{Decoded, Error, Result, require};

/// After this, a thread loads the table itself. In a forked child, the lock's holder may not exist.
const LOAD_LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// Clones share the cache.
#[derive(Clone)]
pub(crate) struct TableCache(Arc<Shared>);

struct Shared {
    context: Arc<TableContext>,
    /// The database's seed, once the manifest has been read. Every table must have it.
    hash_seed: OnceLock<HashSeed>,
    tables: HandleRegistry<TableHandle>,
    blob_files: HandleRegistry<BlobFile>,
}

/// One table file. All the versions that contain the file share its handle.
pub(crate) struct TableHandle {
    table: OnceLock<Table>,
    pub number: FileNumber,
    pub fingerprint: u64,
    /// Set when a compaction finds the table corrupt. Background compactions then avoid it.
    pub corruption: OnceLock<Error>,
    /// Keeps threads that need the table at the same time from all loading it.
    load_lock: Mutex<()>,
    cache: TableCache,
    /// Last, so that the table is unmapped before its file is removed.
    file: StoredFile,
}

impl TableCache {
    pub fn new(context: Arc<TableContext>) -> Self {
        let (tables, blob_files) = (HandleRegistry::new(), HandleRegistry::new());
        Self(Arc::new(Shared { context, hash_seed: OnceLock::new(), tables, blob_files }))
    }

    #[inline]
    pub fn get_context(&self) -> &Arc<TableContext> {
        &self.0.context
    }

    #[inline]
    pub fn get_directory(&self) -> &Directory {
        &self.0.context.directory
    }

    pub fn set_hash_seed(&self, hash_seed: HashSeed) {
        self.0.hash_seed.get_or_init(|| hash_seed);
    }

    pub fn get_hash_seed(&self) -> HashSeed {
        self.0.hash_seed.get().copied().unwrap_or_default()
    }

    /// The handle of a table that a manifest names. It performs no I/O.
    pub(super) fn get_handle(
        &self,
        number: FileNumber,
        file_size: u64,
        fingerprint: u64,
    ) -> Decoded<Arc<TableHandle>> {
        self.0
            .tables
            .find_handle(number)
            .filter(|handle| (handle.file_size, handle.fingerprint) == (file_size, fingerprint))
            .map_or_else(|| self.insert_handle(number, file_size, fingerprint, None), Ok)
    }

    fn insert_handle(
        &self,
        number: FileNumber,
        file_size: u64,
        fingerprint: u64,
        temporary_file: Option<TemporaryFile>,
    ) -> Decoded<Arc<TableHandle>> {
        let handle = TableHandle {
            table: OnceLock::new(),
            number,
            fingerprint,
            corruption: OnceLock::new(),
            load_lock: Mutex::default(),
            cache: self.clone(),
            file: StoredFile::new(
                &self.0.context,
                FileName::Table(number),
                file_size,
                temporary_file,
            ),
        };
        self.0.tables.insert_handle(number, handle)
    }

    pub(super) fn get_blob_registry(&self) -> &HandleRegistry<BlobFile> {
        &self.0.blob_files
    }

    /// Loads a table that has just been written. That verifies it, and saves the first get the work.
    pub fn add_new_table(
        &self,
        file: TemporaryFile,
        file_size: u64,
        fingerprint: u64,
    ) -> Result<FileMetadata> {
        let handle = self
            .insert_handle(file.number, file_size, fingerprint, Some(file))
            .map_err(|cause| cause.within("a new table"))?;
        let table = handle.load_table(|_| Ok(()))?;
        Ok(FileMetadata::new(handle.clone(), Some(table), Vec::new()))
    }

    /// Pins every table and blob file that something still references, as far as that is possible.
    pub fn pin_all_files(&self) {
        // A reader that needs a file reports its error.
        self.0.tables.list_handles().for_each(|handle| drop(handle.pin_file()));
        self.0.blob_files.list_handles().for_each(|handle| drop(handle.pin_file()));
    }
}

impl TableHandle {
    #[inline]
    pub fn get_loaded(&self) -> Option<&Table> {
        self.table.get()
    }

    /// Loads the table's filter, index and range tombstones, and checks the table with `check`.
    #[cold]
    pub(super) fn load_table(&self, check: impl FnOnce(&Table) -> Decoded<()>) -> Result<&Table> {
        let _guard = self.load_lock.try_lock_for(LOAD_LOCK_TIMEOUT);
        if let Some(table) = self.table.get() {
            return Ok(table);
        }
        let table = Table::open(self.cache.get_context(), self.number, self.pin_file()?)?;
        let is_same_seed = table.properties.hash_seed == self.cache.get_hash_seed();
        self.check_identity(is_same_seed && table.properties.fingerprint == self.fingerprint)?;
        check(&table).map_err(|cause| cause.at(&self.get_path(), 0))?;
        Ok(self.table.get_or_init(|| table))
    }

    /// Returns the error for a file that is not this table, unless `is_same_table`.
    pub fn check_identity(&self, is_same_table: bool) -> Result<()> {
        let message = "it is not the table that the manifest names; it may be from another copy of the database";
        require(is_same_table, message).map_err(|cause| cause.at(&self.get_path(), 0))
    }
}

impl Deref for TableHandle {
    type Target = StoredFile;

    fn deref(&self) -> &StoredFile {
        &self.file
    }
}

impl Drop for TableHandle {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the registry's lock.
        if !self.cache.get_directory().is_inherited() {
            self.cache.0.tables.remove_dropped_handle(self.number);
        }
    }
}
