//! Writing immutable memtables to level 0 (LevelDB's `CompactMemTable`).
//!
//! Any thread may flush: the background thread usually does, but so does a writer that has to wait
//! for a flush, which then receives its error.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::SharedReadState;
use super::read_state::ImmutableMemtable;
use crate::base::statistics::BackgroundStatistics;
use crate::compaction::{BlobInput, CompactionScheduler, OutputContext, write_level0_run};
use crate::fs::{FileName, FileNumber};
use crate::util::allocation::collect_items;
use crate::util::error::Result;
use crate::util::unwind::catch_panic;
use crate::version::{
    BlobFile, BlobReference, SnapshotList, TemporaryFile, VersionEdit, VersionSet,
};
use crate::wal::{GroupCommit, LogProgress};

pub(super) struct Flusher {
    /// Memtables are flushed one at a time, oldest first.
    pub flush_lock: Mutex<()>,
    pub read_state: Arc<SharedReadState>,
    pub versions: Arc<VersionSet>,
    pub snapshots: Arc<SnapshotList>,
    pub group_commit: Arc<GroupCommit<LogProgress>>,
    pub scheduler: Arc<CompactionScheduler>,
    pub statistics: Arc<BackgroundStatistics>,
    pub output: OutputContext,
}

impl Flusher {
    pub fn get_oldest_immutable(&self) -> Option<ImmutableMemtable> {
        self.read_state.load().immutables.last().cloned()
    }

    /// Flushes the memtables that are immutable now.
    pub fn flush_immutable_memtables(&self) -> Result<()> {
        let newest = self.read_state.load().immutables.first().map(|immutable| immutable.next_log);
        // With none, this still acquires `flush_lock`, so a concurrent flush has updated the statistics.
        self.flush_before_log(newest.unwrap_or_default())
    }

    /// Flushes until at most `max_count` memtables are immutable. The time counts as a write stall.
    pub fn limit_immutable_count(&self, max_count: usize) -> Result<()> {
        let excess =
            self.read_state.load().immutables.get(max_count).map(|immutable| immutable.next_log);
        excess.map_or(Ok(()), |next_log| {
            self.statistics.record_stall(|| self.flush_before_log(next_log))
        })
    }

    /// Flushes the immutable memtables whose own WALs have numbers below `next_log`.
    pub fn flush_before_log(&self, next_log: FileNumber) -> Result<()> {
        while self.flush_oldest_before_log(next_log)? {
            self.versions.remove_obsolete_files();
        }
        Ok(())
    }

    /// Flushes the oldest immutable memtable if its WAL's number is below `next_log`, and returns
    /// whether it did. That WAL becomes obsolete, but is not removed.
    pub fn flush_oldest_before_log(&self, next_log: FileNumber) -> Result<bool> {
        let guard = self.flush_lock.lock();
        // A memtable's `next_log` is the number of the WAL that follows its own.
        let Some(immutable) =
            self.get_oldest_immutable().filter(|oldest| oldest.next_log <= next_log)
        else {
            return Ok(false);
        };
        let path = self.output.table_cache.get_directory().path();
        catch_panic("flush", path, || self.flush_memtable(&immutable))?;
        // A stalled writer should not also wait for the next flush.
        MutexGuard::unlock_fair(guard);
        Ok(true)
    }

    /// Gives the memtable's WAL a second name as a blob file, so that the flush need not write its
    /// large values again. The result is empty if they fill less than half of the WAL, or if the WAL
    /// cannot be synced or linked. The flush then writes them from the memtable.
    fn link_wal_as_blob_file(&self, immutable: &ImmutableMemtable) -> Result<BlobInput> {
        let (values, mut input) = (&immutable.logged_values, BlobInput::default());
        let log_number = values.first().map(|(_, pointer)| pointer.file_number);
        let Some(log) = log_number.and_then(|number| {
            self.group_commit.get_logs().into_iter().find(|log| log.number == number)
        }) else {
            return Ok(input);
        };
        let live_bytes: u64 = values.iter().map(|(_, pointer)| u64::from(pointer.stored_len)).sum();
        if 2 * live_bytes < log.get_written_len()
            || log.has_failed()
            || !self.group_commit.try_sync_through(immutable.last_sequence)
            || !log.is_synced()
        {
            return Ok(input);
        }
        let table_cache = &self.output.table_cache;
        let link = TemporaryFile::new(table_cache.get_context(), FileName::Blob);
        if table_cache.get_directory().create_link(FileName::Log(log.number), link.name).is_err() {
            return Ok(input);
        }
        let file = BlobFile::open_file(table_cache, link.number, Some(link))?;
        input.logged_values = collect_items(values.iter().copied())?;
        input.logged_values.iter_mut().for_each(|(_, pointer)| pointer.file_number = file.number);
        input.files.add_reference(&BlobReference { file, live_bytes });
        Ok(input)
    }

    /// Writes one run for each keyspace in the memtable, and installs them with one edit.
    fn flush_memtable(&self, immutable: &ImmutableMemtable) -> Result<()> {
        let start = Instant::now();
        self.versions.ensure_manifest_current()?;
        let blob_input = self.link_wal_as_blob_file(immutable)?;
        let ImmutableMemtable { memtable, next_log, last_sequence, .. } = immutable;
        let version = self.versions.get_current();
        assert!(version.last_sequence <= *last_sequence && version.log_number < *next_log);
        // The memtable has no older entry, so all older snapshots count as one.
        let snapshots = self.snapshots.get_stripes(version.last_sequence);

        let mut edit = VersionEdit {
            last_sequence: Some(*last_sequence),
            log_number: Some(*next_log),
            ..VersionEdit::default()
        };
        let mut keyspaces = Vec::new();
        for (keyspace, input) in memtable.split_for_flush(None)? {
            // The writes to a dropped keyspace are discarded.
            if let Some(tree) = version.get_tree(keyspace) {
                let files = write_level0_run(input, &blob_input, tree, &snapshots, &self.output)?;
                edit.add_files(keyspace, tree.create_run_id(0), files);
                keyspaces.push(keyspace);
            }
        }
        drop(version);
        let tables = edit.new_files.len();
        let bytes = edit
            .compute_created_bytes(|name| blob_input.files.iter().all(|wal| wal.file.name != name));
        drop(blob_input);
        self.versions.log_and_apply(edit)?;

        self.group_commit.record_flush(*last_sequence, |log| log.number < *next_log);
        // Writes whose sync failed are now durable, and later writes must not overtake them.
        self.read_state.visible_sequence.publish(*last_sequence);
        if !keyspaces.is_empty() {
            let mut totals = self.statistics.0.lock();
            totals.flushes += 1;
            totals.bytes_flushed += bytes;
            drop(totals);
            self.scheduler.notify_changed(keyspaces);
            tracing::info!(tables, bytes, elapsed = ?start.elapsed(), "flush finished");
        }
        Ok(())
    }
}
