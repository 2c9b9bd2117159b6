//! Prepares the next WAL and memtable in the background, so that a rotation waits for neither a
//! manifest sync nor fresh pages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::key::HashSeed;
use crate::fs::{FileName, FileNumber, NamedFile};
use crate::memtable::{Memtable, MemtableWriter, WriteSize};
use crate::util::error::Result;
use crate::version::{LiveLog, TableCache, VersionEdit, VersionSet};
use crate::wal::LogWriter;

/// A memtable is filling fast if its current rate would fill it within this time.
const FAST_FILL_TIME: Duration = Duration::from_secs(2);
/// The rate is measured over each `write_buffer_size / SAMPLES_PER_MEMTABLE` bytes, while the memtable
/// is from one to three quarters full. A spare that is started later would not be ready in time.
const SAMPLES_PER_MEMTABLE: u32 = 16;

pub(super) struct Preallocator {
    table_cache: TableCache,
    versions: Arc<VersionSet>,
    write_buffer_size: usize,
    /// An empty WAL that the manifest already names. The lock is held while a WAL is created, so
    /// that WALs are used in the order of their numbers.
    spare_log: Mutex<Option<(FileNumber, NamedFile)>>,
    spare_memtables: Mutex<Vec<MemtableWriter>>,
}

impl Preallocator {
    pub fn new(
        table_cache: TableCache,
        versions: Arc<VersionSet>,
        write_buffer_size: usize,
    ) -> Self {
        let (spare_log, spare_memtables) = Default::default();
        Self { table_cache, versions, write_buffer_size, spare_log, spare_memtables }
    }

    /// Starts the spare WAL, or else a new one.
    pub fn start_log(&self, previous_log_len: u64) -> Result<LogWriter> {
        let mut spare = self.spare_log.lock();
        let (number, file) = match spare.take() {
            Some(spare) => spare,
            None => {
                self.versions.remove_obsolete_files();
                self.create_log()?
            }
        };
        LogWriter::start_wal(file, number, previous_log_len).inspect_err(|_| {
            // Otherwise each retry on a full disk would add a WAL. If this fails too, the next
            // flush makes the WAL obsolete.
            let _ = self
                .versions
                .log_and_apply(VersionEdit { unused_log: Some(number), ..VersionEdit::default() });
        })
    }

    /// A rotation may be waiting for this, so it removes obsolete files only after a failure.
    pub fn prepare_log(&self) -> Result<()> {
        let mut spare = self.spare_log.lock();
        if spare.is_none() {
            *spare =
                Some(self.create_log().inspect_err(|_| self.versions.remove_obsolete_files())?);
        }
        Ok(())
    }

    /// A spare memtable if it has room for `first_write`, or else a new one.
    pub fn take_memtable(&self, first_write: WriteSize) -> Result<MemtableWriter> {
        let spare = self.spare_memtables.lock().pop();
        if let Some(spare) = spare.filter(|spare| spare.has_room_for(first_write)) {
            return Ok(spare);
        }
        let mut memtable =
            MemtableWriter::new(self.write_buffer_size, first_write, self.get_hash_seed())?;
        // A write has filled the last memtable, so this one will need huge pages too. Switching to
        // them later would copy the small pages, which stalls one write for about 10 ms.
        if first_write.entry_count > 0 {
            memtable.enable_huge_pages();
        }
        Ok(memtable)
    }

    /// Adds a spare that reuses the memory of `flushed`, or without that, ensures that there is one.
    /// `get_max_spare_count` keeps the spares within the memory bound.
    pub fn prepare_memtable(
        &self,
        flushed: Option<Arc<Memtable>>,
        get_max_spare_count: impl Fn() -> usize,
    ) {
        // A second spare keeps a writer that outruns flushing from faulting in new pages.
        let spare_count = self.spare_memtables.lock().len();
        if spare_count >= get_max_spare_count() || (spare_count > 0 && flushed.is_none()) {
            return;
        }
        // If memory is short, the rotation reports it.
        let spare =
            MemtableWriter::preallocate(self.write_buffer_size, self.get_hash_seed(), flushed);
        let mut spares = self.spare_memtables.lock();
        if spares.len() < get_max_spare_count() {
            spares.extend(spare.ok());
        }
    }

    pub fn release_memtables(&self) {
        let spares = std::mem::take(&mut *self.spare_memtables.lock());
        drop(spares);
    }

    pub fn release_all(&self) {
        self.release_memtables();
        *self.spare_log.lock() = None;
    }

    pub fn create_fill_rate_monitor(&self) -> FillRateMonitor {
        let sample_bytes = self.write_buffer_size / SAMPLES_PER_MEMTABLE as usize;
        FillRateMonitor {
            next_size_bytes: self.write_buffer_size / 4 - sample_bytes,
            sample_bytes,
            max_size_bytes: self.write_buffer_size / 4 * 3,
            last_reading: None,
        }
    }

    fn get_hash_seed(&self) -> HashSeed {
        self.table_cache.get_hash_seed()
    }

    /// The manifest names a WAL before it is used, so that a lost WAL is always detected.
    fn create_log(&self) -> Result<(FileNumber, NamedFile)> {
        self.versions.replace_failed_manifest()?;
        let directory = self.table_cache.get_directory();
        let number = directory.new_file_number();
        let file = directory.create(FileName::Log(number))?;
        let logs = vec![LiveLog { number, closed_len: None }];
        self.versions.log_and_apply(VersionEdit { logs, ..VersionEdit::default() })?;
        Ok((number, file))
    }
}

/// Detects early that a memtable is filling fast, with a few readings of the clock.
pub(super) struct FillRateMonitor {
    /// The memtable size at which to read the clock next.
    next_size_bytes: usize,
    sample_bytes: usize,
    max_size_bytes: usize,
    last_reading: Option<Instant>,
}

impl FillRateMonitor {
    /// Returns true at the end of each sample in which the memtable was filling fast.
    #[inline]
    pub fn observe_size(&mut self, size_bytes: usize) -> bool {
        size_bytes >= self.next_size_bytes && self.read_clock(size_bytes)
    }

    #[cold]
    fn read_clock(&mut self, size_bytes: usize) -> bool {
        let next_size_bytes = size_bytes + self.sample_bytes;
        self.next_size_bytes =
            if next_size_bytes <= self.max_size_bytes { next_size_bytes } else { usize::MAX };
        let sample_start = self.last_reading.replace(Instant::now());
        sample_start.is_some_and(|start| start.elapsed() < FAST_FILL_TIME / SAMPLES_PER_MEMTABLE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn burst_is_detected_after_a_slow_sample() {
        let mut monitor = FillRateMonitor {
            next_size_bytes: 300,
            sample_bytes: 100,
            max_size_bytes: 500,
            last_reading: None,
        };
        assert!(!monitor.observe_size(300));
        monitor.last_reading = Instant::now().checked_sub(FAST_FILL_TIME);
        assert!(!monitor.observe_size(400));
        monitor.last_reading = Some(Instant::now() + Duration::from_secs(3600));
        assert!(!monitor.observe_size(499));
        assert!(monitor.observe_size(500));
        assert!(!monitor.observe_size(600));
    }
}
