//! Shutting a database down. It flushes the memtables, so that the next open replays at most
//! `MAX_UNFLUSHED_LOG_BYTES` of WAL.

use std::sync::atomic::Ordering;

use super::Engine;
use super::commit_pipeline::Writer;
use crate::memtable::{MemtableWriter, WriteSize};
use crate::util::error::Result;
use crate::util::unwind::catch_panic;
use crate::version::{LiveLog, VersionEdit};

/// A WAL of up to one page is kept as it is. Reading it costs less than opening a table.
const MAX_UNFLUSHED_LOG_BYTES: u64 = 4096;

impl Engine {
    /// Shuts down, and makes every later call through any handle fail.
    pub fn close(&self) -> Result<()> {
        let result = self.shut_down();
        self.is_closed.store(true, Ordering::Relaxed);
        result
    }

    /// Stops all writing and unlocks the directory. Snapshots and iterators can still read.
    pub fn shut_down(&self) -> Result<()> {
        self.get_directory().check_process()?;
        self.shutdown_result.get_or_init(|| self.run_shutdown()).clone()
    }

    fn run_shutdown(&self) -> Result<()> {
        self.get_directory().mark_closed();
        self.scheduler.stop();
        self.threads.join_all();
        self.scheduler.drain();
        let pipeline = &self.commit_pipeline;
        let _pause = pipeline.pause_writes();
        let Some(writer) = pipeline.write_lock.lock().take() else { return Ok(()) };
        pipeline.preallocator.release_all();
        let result =
            catch_panic("close", self.get_directory().path(), || self.persist_writes(writer));
        pipeline.group_commit.close();

        let _flush_guard = self.flusher.flush_lock.lock();
        // Once the directory is unlocked, another writer may remove any table.
        if !self.snapshots.list.is_empty() || self.read_state.has_outstanding_readers() {
            self.table_cache.pin_all_files();
        }
        self.versions.release_directory();
        result
    }

    /// Makes every write durable, and records the lengths of the logs. From then on a shorter log is
    /// corrupt, and not torn by a crash.
    fn persist_writes(&self, writer: Writer) -> Result<()> {
        let should_flush = writer.needs_wal_replacement()
            || writer.log.get_progress().get_written_len() > MAX_UNFLUSHED_LOG_BYTES
            || self.flusher.get_oldest_immutable().is_some();
        // If the flush fails, on a full disk for example, the WALs still hold the writes.
        if should_flush && let Err(error) = self.flush_last_memtable(writer) {
            self.statistics.record_error(error);
        }
        let group_commit = &self.commit_pipeline.group_commit;
        group_commit.sync_all()?;

        let started_logs = group_commit.get_logs();
        let mut logs = self.versions.get_current().logs.clone();
        for LiveLog { number, closed_len } in &mut logs {
            let progress = started_logs.iter().find(|log| log.number == *number);
            *closed_len = Some(progress.map_or(0, |log| log.get_written_len()));
        }
        if !logs.is_empty() {
            self.versions.log_and_apply(VersionEdit { logs, ..VersionEdit::default() })?;
        }
        self.versions.seal_manifest()
    }

    /// Flushes all memtables without starting another WAL.
    fn flush_last_memtable(&self, mut writer: Writer) -> Result<()> {
        let empty = MemtableWriter::new(0, WriteSize::default(), self.table_cache.get_hash_seed())?;
        let next_log = self.get_directory().next_file_number();
        self.read_state.rotate_memtable(
            empty.get_memtable().clone(),
            next_log,
            writer.last_sequence,
            std::mem::take(&mut writer.logged_values),
        );
        drop(writer);
        self.flusher.flush_immutable_memtables()
    }
}
