//! Switching to a new memtable and WAL (LevelDB's `MakeRoomForWrite`): when the memtable is full, on
//! request, and after a WAL error.
//!
//! These steps may wait for the disk, so they run under a [`WritePause`] and take the write lock
//! only to read or replace the writer's fields.

use super::CommitPipeline;
use super::commit_pipeline::{Writer, WriterGuard};
use super::read_state::{LoggedValues, MAX_IMMUTABLE_MEMTABLES};
use super::write_lock::WritePause;
use crate::base::key::SequenceNumber;
use crate::memtable::{MemtableWriter, WriteSize};
use crate::util::error::Result;
use crate::wal::LogWriter;

impl CommitPipeline {
    pub(super) fn pause_writes(&self) -> WritePause<'_> {
        self.write_lock.pause_writes()
    }

    /// Starts the first WAL. A recovered WAL is never appended to: its writes, up to `last_sequence`, go
    /// to tables before any new write is accepted, which also makes them durable.
    pub(super) fn start_writing(&self, last_sequence: SequenceNumber) -> Result<()> {
        let memtable = self.preallocator.take_memtable(WriteSize::default())?;
        let log = self.preallocator.start_log(0)?;
        self.install_memtable(&log, &memtable, last_sequence, LoggedValues::new());
        self.flusher.flush_immutable_memtables()?;
        let fill_rate = self.preallocator.create_fill_rate_monitor();
        *self.write_lock.lock() = Some(Writer::new(log, memtable, last_sequence, fill_rate));
        Ok(())
    }

    /// Returns the write lock, with a usable WAL and room in the memtable for `size`.
    #[cold]
    pub(super) fn make_room_for_write(
        &self,
        pause: &WritePause<'_>,
        size: WriteSize,
    ) -> Result<WriterGuard<'_>> {
        loop {
            let mut writer = self.lock_writer()?;
            if writer.needs_wal_replacement() {
                drop(writer);
                self.flush_and_replace_wal(pause)?;
            } else if writer.memtable.has_room_for(size) {
                return Ok(writer);
            } else {
                writer.events.has_filled_memtable = true;
                drop(writer);
                self.rotate_memtable(pause, size)?;
            }
        }
    }

    /// Ensures that every write so far is in an immutable memtable or a table.
    pub(super) fn freeze_memtable(&self) -> Result<()> {
        let pause = self.pause_writes();
        self.replace_wal_if_needed(&pause)?;
        if self.read_state.load().active.get_size_bytes() > 0 {
            self.rotate_memtable(&pause, WriteSize::default())?;
        }
        Ok(())
    }

    pub(super) fn replace_wal_if_needed(&self, pause: &WritePause<'_>) -> Result<()> {
        let needs_replacement = self.lock_writer()?.needs_wal_replacement();
        if needs_replacement { self.flush_and_replace_wal(pause) } else { Ok(()) }
    }

    /// Flushes all memtables and installs a new WAL. That recovers from a WAL error, after which the
    /// WALs no longer match the memtables. If it fails, the next write calls it again.
    #[cold]
    pub(super) fn flush_and_replace_wal(&self, pause: &WritePause<'_>) -> Result<()> {
        self.invalidate_wal();
        // While the fault lasts this fails first, so retries do not accumulate memtables.
        self.flusher.flush_immutable_memtables()?;
        self.rotate_memtable(pause, WriteSize::default())?;
        self.flusher.flush_immutable_memtables()?;
        self.lock_writer()?.is_wal_invalid = false;
        Ok(())
    }

    /// Makes the next write call [`flush_and_replace_wal`](Self::flush_and_replace_wal) first.
    pub(super) fn invalidate_wal(&self) {
        if let Ok(mut writer) = self.lock_writer() {
            writer.is_wal_invalid = true;
        }
    }

    fn rotate_memtable(&self, _pause: &WritePause<'_>, first_write: WriteSize) -> Result<()> {
        self.flusher.limit_immutable_count(MAX_IMMUTABLE_MEMTABLES - 1)?;
        let memtable = self.preallocator.take_memtable(first_write)?;
        // A WAL that failed to start may stay in the manifest, where recovery would read it as a gap.
        // `flush_and_replace_wal` removes it before the next WAL takes a write, so that WAL needs no check.
        let previous_log_len = match &*self.lock_writer()? {
            writer if writer.is_wal_invalid => 0,
            writer => writer.log.get_progress().get_written_len(),
        };
        let log =
            self.preallocator.start_log(previous_log_len).inspect_err(|_| self.invalidate_wal())?;

        let mut writer = self.lock_writer()?;
        let logged_values = std::mem::take(&mut writer.logged_values);
        self.install_memtable(&log, &memtable, writer.last_sequence, logged_values);
        // A sync that failed before the new WAL was registered could not mark it as failed.
        writer.is_wal_invalid |= writer.log.get_progress().has_failed();
        writer.fill_rate = self.preallocator.create_fill_rate_monitor();
        (writer.log, writer.memtable) = (log, memtable);
        Ok(())
    }

    fn install_memtable(
        &self,
        log: &LogWriter,
        memtable: &MemtableWriter,
        last_sequence: SequenceNumber,
        logged_values: LoggedValues,
    ) {
        let progress = log.get_progress();
        self.group_commit.add_log(progress.clone());
        self.read_state.rotate_memtable(
            memtable.get_memtable().clone(),
            progress.number,
            last_sequence,
            logged_values,
        );
    }
}
