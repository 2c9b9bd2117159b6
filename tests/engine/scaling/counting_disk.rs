//! A simulated disk that counts calls and bytes.

use std::any::Any;
use std::cell::Cell;
use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use siftdb::fs::{Bytes, FileSystem, ReadFile, ReadMode, SimulatedDisk, SyncFile, WriteFile};

use crate::allocator::count_allocations;

#[derive(Clone, Copy, Default)]
pub struct FileIo {
    pub operation_count: u64,
    /// Read and written.
    pub bytes: u64,
}

thread_local! {
    static FILE_IO: Cell<FileIo> = Cell::default();
}

/// Runs `work`, and returns its I/O on this thread.
pub fn count_file_io<T>(work: impl FnOnce() -> T) -> (T, FileIo) {
    FILE_IO.take();
    (work(), FILE_IO.take())
}

fn record_operation<T>(bytes: u64, operation: impl FnOnce() -> T) -> T {
    FILE_IO.with(|total| {
        total.update(|io| FileIo {
            operation_count: io.operation_count + 1,
            bytes: io.bytes + bytes,
        })
    });
    // A simulated file is a growing vector, whose allocations are not the engine's.
    count_allocations(operation).0
}

/// Wraps the disk and each of its files.
#[derive(Debug, Default)]
pub struct Counting<T>(T);

impl FileSystem for Counting<SimulatedDisk> {
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        record_operation(0, || self.0.create_dir(dir))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        let names = record_operation(0, || self.0.list(dir))?;
        // A listing costs one operation for each name.
        names.iter().for_each(|name| record_operation(name.len() as u64, || ()));
        Ok(names)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        record_operation(0, || self.0.sync_dir(dir))
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Any + Send>> {
        record_operation(0, || self.0.lock(path))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        Ok(Box::new(Counting(record_operation(0, || self.0.create(path))?)))
    }

    fn open(&self, path: &Path, mode: ReadMode) -> io::Result<Box<dyn ReadFile>> {
        Ok(Box::new(Counting(record_operation(0, || self.0.open(path, mode))?)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        record_operation(0, || self.0.rename(from, to))
    }

    fn hard_link(&self, from: &Path, to: &Path) -> io::Result<()> {
        record_operation(0, || self.0.hard_link(from, to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        record_operation(0, || self.0.remove(path))
    }
}

impl WriteFile for Counting<Box<dyn WriteFile>> {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        record_operation(bytes.len() as u64, || self.0.append(bytes))
    }

    fn syncer(&self) -> Arc<dyn SyncFile> {
        Arc::new(Counting(self.0.syncer()))
    }
}

impl SyncFile for Counting<Arc<dyn SyncFile>> {
    fn sync(&self) -> io::Result<()> {
        record_operation(0, || self.0.sync())
    }
}

/// It has no mapping, so every read is counted, including a compaction's.
impl ReadFile for Counting<Box<dyn ReadFile>> {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        record_operation(range.end - range.start, || self.0.read(range))
    }
}
