//! Counters of I/O, and control over when threads proceed.

use std::any::Any;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use siftdb::fs::{FileOperation, FileSystem, ReadFile, SimulatedDisk, SyncFile, WriteFile};
use siftdb::{Db, Options, ReadMode, ReadStats};

use crate::support::TestResult;

/// Only a test that hangs reaches it.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Runs `test` on another thread, so that a deadlock fails the test instead of blocking the suite.
pub fn run_with_timeout(test: impl FnOnce() -> TestResult + Send + 'static) -> TestResult {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(test().map_err(|error| error.to_string())));
    Ok(receiver.recv_timeout(2 * TIMEOUT)??)
}

#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "the condition is still false after {TIMEOUT:?}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Blocks threads until it is released.
#[derive(Default)]
pub struct Latch {
    is_released: AtomicBool,
    arrival_count: AtomicU64,
}

impl Latch {
    pub fn wait_for_release(&self) {
        self.arrival_count.fetch_add(1, SeqCst);
        wait_until(|| self.is_released.load(SeqCst));
    }

    pub fn get_arrival_count(&self) -> u64 {
        self.arrival_count.load(SeqCst)
    }

    pub fn release_all(&self) {
        self.is_released.store(true, SeqCst);
    }
}

pub fn is_table(path: &Path) -> bool {
    path.extension() == Some("sst".as_ref())
}

pub fn is_manifest(path: &Path) -> bool {
    path.to_string_lossy().contains("MANIFEST")
}

/// Counts the operations that `is_counted` accepts, from now on.
pub fn count_operations(
    disk: &SimulatedDisk,
    is_counted: fn(FileOperation, &Path) -> bool,
) -> Arc<AtomicU64> {
    let count = Arc::new(AtomicU64::new(0));
    let shared_count = count.clone();
    disk.observe(move |_, operation, path| {
        shared_count.fetch_add(is_counted(operation, path).into(), SeqCst);
        None
    });
    count
}

pub fn measure_reads(db: &Db, read: impl FnOnce()) -> ReadStats {
    let before = db.stats().reads;
    read();
    db.stats().reads - before
}

#[derive(Debug, Default)]
pub struct DiskUsage {
    pub written_bytes: u64,
    pub written_manifest_bytes: u64,
    pub table_bytes: u64,
    pub peak_table_bytes: u64,
    table_sizes: HashMap<PathBuf, u64>,
}

/// Opens a database on a simulated disk that counts bytes.
pub fn open_metered(options: Options) -> TestResult<(Arc<Mutex<DiskUsage>>, Db)> {
    let disk = MeteredDisk::default();
    let usage = disk.usage.clone();
    Ok((usage, Db::open_with("/db", options.file_system(Arc::new(disk)))?))
}

#[derive(Debug, Default)]
struct MeteredDisk {
    inner: SimulatedDisk,
    usage: Arc<Mutex<DiskUsage>>,
}

struct MeteredFile {
    inner: Box<dyn WriteFile>,
    path: PathBuf,
    usage: Arc<Mutex<DiskUsage>>,
}

impl FileSystem for MeteredDisk {
    fn create_dir(&self, directory: &Path) -> io::Result<()> {
        self.inner.create_dir(directory)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        self.inner.list(directory)
    }

    fn sync_dir(&self, directory: &Path) -> io::Result<()> {
        self.inner.sync_dir(directory)
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Any + Send>> {
        self.inner.lock(path)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        let inner = self.inner.create(path)?;
        Ok(Box::new(MeteredFile { inner, path: path.into(), usage: self.usage.clone() }))
    }

    fn open(&self, path: &Path, mode: ReadMode) -> io::Result<Box<dyn ReadFile>> {
        self.inner.open(path, mode)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.inner.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut usage = self.usage.lock().unwrap();
        usage.table_bytes -= usage.table_sizes.remove(path).unwrap_or(0);
        self.inner.remove(path)
    }
}

impl WriteFile for MeteredFile {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (mut usage, byte_count) = (self.usage.lock().unwrap(), bytes.len() as u64);
        usage.written_bytes += byte_count;
        if is_manifest(&self.path) {
            usage.written_manifest_bytes += byte_count;
        } else if is_table(&self.path) {
            *usage.table_sizes.entry(self.path.clone()).or_default() += byte_count;
            usage.table_bytes += byte_count;
            usage.peak_table_bytes = usage.peak_table_bytes.max(usage.table_bytes);
        }
        self.inner.append(bytes)
    }

    fn syncer(&self) -> Arc<dyn SyncFile> {
        self.inner.syncer()
    }
}
