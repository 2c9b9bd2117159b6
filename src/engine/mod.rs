//! The running database (LevelDB's `db/db_impl.cc`).
//!
//! LevelDB protects everything with one mutex. Here each component owns its state and its lock, and
//! [`Engine`] only connects them:
//!
//! | Component | Owns |
//! |---|---|
//! | [`CommitPipeline`] | The write lock, the active WAL and memtable |
//! | [`SharedReadState`] | The memtables and the version that readers see |
//! | [`Flusher`] | The flush lock |
//! | [`VersionSet`] | The manifest and the obsolete files |
//! | [`CompactionScheduler`] | The compactions in progress |
//!
//! Locks are acquired in this order: `keyspace_lock`, the write pause, the spare WAL or the flush
//! lock, the scheduler, the version set. The write lock is acquired after the write pause, and is
//! never held while a thread sleeps, syncs, compacts or reads the disk.

mod background;
mod blob_scan;
mod checkpoint;
mod close;
mod commit_pipeline;
mod db_iterator;
mod explain_scan;
mod flush;
mod ingest;
mod iterator_sources;
mod keyspaces;
mod lookup;
mod multi_get;
mod open;
mod preallocator;
mod prediction;
mod prefix_probe;
mod read_set;
mod read_state;
mod recovery;
mod retry_queue;
mod rotation;
mod snapshots;
mod write;
mod write_lock;
mod write_stall;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use background::BackgroundThreads;
use commit_pipeline::CommitPipeline;
pub(crate) use commit_pipeline::WriteRequest;
pub(crate) use db_iterator::DbIterator;
use flush::Flusher;
pub(crate) use ingest::BulkLoader;
pub(crate) use iterator_sources::TransactionOverlay;
pub(crate) use lookup::ReadTarget;
use parking_lot::Mutex;
pub(crate) use read_set::ReadSet;
pub(crate) use read_state::ReadState;
use read_state::SharedReadState;
pub(crate) use recovery::{
    create_no_database_error, list_database_files, recover_beside_writer, require_no_database,
};
pub(crate) use retry_queue::{RetryQueue, Ticket};
pub(crate) use snapshots::SnapshotGuard;
use snapshots::SnapshotRegistry;
use write_stall::WriteController;

use crate::base::statistics::BackgroundStatistics;
use crate::blob::CompressionHelper;
use crate::compaction::CompactionScheduler;
use crate::fs::Directory;
use crate::options::Options;
use crate::util::error::{Error, ErrorKind, Result};
use crate::version::{TableCache, VersionSet};

pub(crate) struct Engine {
    /// Unique in the process.
    pub id: u64,
    pub options: Options,
    pub table_cache: TableCache,
    pub statistics: Arc<BackgroundStatistics>,
    pub retry_queue: RetryQueue,

    read_state: Arc<SharedReadState>,
    snapshots: SnapshotRegistry,
    commit_pipeline: CommitPipeline,
    write_controller: WriteController,
    flusher: Arc<Flusher>,
    versions: Arc<VersionSet>,
    scheduler: Arc<CompactionScheduler>,
    compression_helper: CompressionHelper,
    threads: BackgroundThreads,

    /// Serializes the creation, configuration and removal of keyspaces.
    keyspace_lock: Mutex<()>,
    /// Set by an explicit close, after which reads fail too.
    is_closed: AtomicBool,
    shutdown_result: OnceLock<Result<()>>,
}

impl Engine {
    #[inline]
    pub fn get_directory(&self) -> &Directory {
        self.table_cache.get_directory()
    }

    pub fn get_read_state(&self) -> Arc<ReadState> {
        arc_swap::Guard::into_inner(self.read_state.load())
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.get_directory().check_process()?;
        if self.is_closed.load(Ordering::Relaxed) { Err(Error::closed()) } else { Ok(()) }
    }

    #[inline]
    pub fn check_writable(&self) -> Result<()> {
        self.check_open()?;
        if self.options.read_only {
            let path = self.get_directory().path();
            return Err(Error::for_path(ErrorKind::ReadOnly, path, "was opened read-only"));
        }
        Ok(())
    }
}
