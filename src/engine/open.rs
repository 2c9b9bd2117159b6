//! Opening a database (LevelDB's `DB::Open`). A writable open
//!
//! 1. locks the directory and recovers it,
//! 2. removes the files that a crash left behind,
//! 3. writes a new manifest log, which also upgrades a format 1 database,
//! 4. starts a new WAL and flushes the recovered writes, and
//! 5. starts the background threads. The one for early syncs starts first, to serve that flush.
//!
//! It opens no table: each is loaded on first use.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::preallocator::Preallocator;
use super::recovery::{RecoveredState, recover_locked};
use super::{
    CommitPipeline, Engine, Flusher, SharedReadState, SnapshotRegistry, WriteController,
    create_no_database_error, list_database_files, recover_beside_writer,
};
use crate::base::key::KeyspaceId;
use crate::base::statistics::BackgroundStatistics;
use crate::compaction::{CompactionScheduler, OutputContext, RateLimiter, TargetSizes};
use crate::fs::{Directory, FileName, FileNumber};
use crate::options::Options;
use crate::table::TableContext;
use crate::util::error::Result;
use crate::util::unwind::catch_panic;
use crate::version::{SnapshotList, TableCache, Version, VersionSet};
use crate::wal::GroupCommit;

static NEXT_ENGINE_ID: AtomicU64 = AtomicU64::new(0);

impl Engine {
    pub fn open(path: &Path, options: Options) -> Result<Arc<Self>> {
        options.keyspace.validate()?;
        let directory = Directory::new(options.file_system.clone(), path)?;
        // This precedes the lock, whose file must not appear in a directory that is refused.
        if !list_database_files(&directory)?.contains(&FileName::Manifest) {
            if options.read_only || !options.create_if_missing {
                return Err(create_no_database_error(&directory));
            }
            directory.create_if_missing()?;
        }
        let table_cache =
            TableCache::new(TableContext::new(directory, options.read_mode, options.cache_size));
        if options.read_only {
            let recovered = recover_beside_writer(&table_cache)?;
            return Ok(Self::build(options, table_cache, recovered, None));
        }

        let directory = table_cache.get_directory();
        let lock = directory.lock()?;
        let listing = list_database_files(directory)?;
        let mut recovered = if listing.contains(&FileName::Manifest) {
            recover_locked(&table_cache, &listing)?
        } else {
            table_cache.set_hash_seed(options.generate_hash_seed());
            RecoveredState::new_empty(Version::new(table_cache.get_hash_seed()))?
        };
        // A crash can leave files with numbers that no manifest recorded.
        for name in &listing {
            if let Some(number) = name.get_shared_number() {
                directory.skip_file_numbers_below(FileNumber(number.0 + 1));
            }
        }
        recovered
            .version
            .update_settings(KeyspaceId::DEFAULT, |stored| options.keyspace.apply_to(stored));

        let (last_sequence, possibly_live_files) =
            (recovered.last_sequence, std::mem::take(&mut recovered.possibly_live_files));
        let engine = Self::build(options, table_cache, recovered, Some(lock));
        engine.versions.remove_unreferenced_files(&listing, &possibly_live_files)?;
        // A thread that was left running would keep the directory locked.
        catch_panic("open", path, || {
            engine.start_early_sync_thread()?;
            engine.commit_pipeline.start_writing(last_sequence)?;
            engine.start_other_threads()
        })
        .inspect_err(|_| drop(engine.shut_down()))?;
        Ok(engine)
    }

    /// Creates the components, and connects them.
    fn build(
        options: Options,
        table_cache: TableCache,
        recovered: RecoveredState,
        directory_lock: Option<Box<dyn Any + Send>>,
    ) -> Arc<Self> {
        let RecoveredState { version, manifest_number, memtable, last_sequence, .. } = recovered;
        let (active, context) =
            (memtable.get_memtable().clone(), table_cache.get_context().clone());
        let read_state =
            Arc::new(SharedReadState::new(active, version.clone(), last_sequence, context));
        let snapshot_list = Arc::new(SnapshotList::new(read_state.visible_sequence.clone()));
        let snapshots = SnapshotRegistry::new(snapshot_list.clone(), version.last_keyspace);
        let statistics = Arc::new(BackgroundStatistics::default());
        let group_commit = Arc::new(GroupCommit::new(last_sequence));

        let listener = {
            let read_state = read_state.clone();
            Box::new(move |version: &Version| read_state.install_version(version))
        };
        let versions = Arc::new(VersionSet::new(
            table_cache.clone(),
            version,
            manifest_number,
            directory_lock,
            listener,
        ));

        let output = OutputContext::new(table_cache.clone(), TargetSizes::new(&options));
        let rate_limiter = RateLimiter::new(options.compaction_bytes_per_second).map(Arc::new);
        let scheduler = Arc::new(CompactionScheduler::new(
            versions.clone(),
            snapshot_list.clone(),
            statistics.clone(),
            OutputContext { rate_limiter, is_cancelled: Arc::default(), ..output.clone() },
            options.get_max_background_jobs(),
        ));
        let flusher = Arc::new(Flusher {
            flush_lock: Default::default(),
            read_state: read_state.clone(),
            versions: versions.clone(),
            snapshots: snapshot_list,
            group_commit: group_commit.clone(),
            scheduler: scheduler.clone(),
            statistics: statistics.clone(),
            output,
        });
        let preallocator =
            Preallocator::new(table_cache.clone(), versions.clone(), options.write_buffer_size);
        let commit_pipeline = CommitPipeline::new(
            options.durability,
            read_state.clone(),
            flusher.clone(),
            group_commit,
            preallocator,
        );
        let write_controller = WriteController::new(
            &options,
            read_state.clone(),
            scheduler.clone(),
            statistics.clone(),
        );
        Arc::new(Self {
            id: NEXT_ENGINE_ID.fetch_add(1, Ordering::Relaxed),
            options,
            table_cache,
            statistics,
            retry_queue: Default::default(),
            read_state,
            snapshots,
            commit_pipeline,
            write_controller,
            flusher,
            versions,
            scheduler,
            compression_helper: Default::default(),
            threads: Default::default(),
            keyspace_lock: Default::default(),
            is_closed: Default::default(),
            shutdown_result: Default::default(),
        })
    }
}
