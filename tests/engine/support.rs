//! What the engine's tests share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use siftdb::fs::SimulatedDisk;
use siftdb::{Background, Db, ErrorKind, Iter, Options};
use tempfile::TempDir;

pub type TestResult<T = ()> = Result<T, Box<dyn std::error::Error>>;
pub type Pair = (Vec<u8>, Vec<u8>);

/// A scratch directory, in memory where there is such a place: the tests sync a great deal.
pub fn scratch_dir() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).expect("a scratch directory")
}

/// Options under which the tree depends only on the writes.
pub fn inline() -> Options {
    Options::default().background(Background::Inline)
}

/// Options under which nothing happens before `Db::step`.
pub fn stepped() -> Options {
    Options::default().background(Background::Stepped)
}

pub fn with_disk(disk: &SimulatedDisk, options: Options) -> Options {
    options.file_system(Arc::new(disk.clone()))
}

pub fn simulated(options: Options) -> TestResult<(SimulatedDisk, Db)> {
    let disk = SimulatedDisk::new();
    let db = Db::open_with("/db", with_disk(&disk, options))?;
    Ok((disk, db))
}

/// Steps through a few seconds in which no one touches the database.
pub fn leave_idle(db: &Db) -> TestResult {
    for _second in 0..4 {
        while db.step()? {}
    }
    Ok(())
}

pub fn kind_of<T>(outcome: siftdb::Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

/// Every entry of a database, by keyspace name and key.
pub type Contents = BTreeMap<(String, Vec<u8>), Vec<u8>>;

pub fn contents(db: &Db) -> siftdb::Result<Contents> {
    let mut all = Contents::new();
    let named = db.keyspace_names().into_iter().map(|name| db.keyspace(&name));
    for keyspace in named.chain([Ok(db.default_keyspace())]) {
        let keyspace = keyspace?;
        all.extend(
            pairs(keyspace.iter())?
                .into_iter()
                .map(|(key, value)| ((keyspace.name().into(), key), value)),
        );
    }
    Ok(all)
}

/// Runs `work` with the seeds 0, 1, 2 and so on, on every core, until its results add up to `target`.
pub fn until_total(target: u64, work: impl Fn(u64) -> TestResult<u64> + Sync) -> u64 {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    let (next_seed, total) = (AtomicU64::new(0), AtomicU64::new(0));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while total.load(Relaxed) < target {
                    let seed = next_seed.fetch_add(1, Relaxed);
                    let done = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                        work(seed).expect("no error")
                    }));
                    total.fetch_add(*done.as_ref().unwrap_or(&target), Relaxed);
                    assert!(done.is_ok(), "seed {seed} failed");
                }
            });
        }
    });
    total.into_inner()
}

pub fn open(options: Options) -> TestResult<(TempDir, Db)> {
    let dir = scratch_dir();
    let db = Db::open_with(dir.path(), options)?;
    Ok((dir, db))
}

pub fn key(number: u64) -> Vec<u8> {
    format!("key{number:08}").into_bytes()
}

/// `0..count` in a scattered order.
pub fn scattered(count: u64) -> Vec<u64> {
    let mut numbers: Vec<u64> = (0..count).collect();
    fastrand::Rng::with_seed(count).shuffle(&mut numbers);
    numbers
}

pub fn pairs(entries: Iter) -> siftdb::Result<Vec<Pair>> {
    entries.map(|entry| entry.map(|(key, value)| (key.into(), value.into()))).collect()
}

pub fn keys(entries: Iter) -> TestResult<Vec<String>> {
    pairs(entries)?.into_iter().map(|(key, _)| Ok(String::from_utf8(key)?)).collect()
}

/// The files in `dir` whose names end in `ending`, in order.
pub fn files(dir: &Path, ending: &str) -> TestResult<Vec<PathBuf>> {
    let mut paths: Vec<_> =
        dir.read_dir()?.map(|file| Ok(file?.path())).collect::<TestResult<_>>()?;
    paths.retain(|path| path.to_string_lossy().ends_with(ending));
    paths.sort();
    Ok(paths)
}

/// What a killed process would leave of the threadless database in `dir`.
pub fn copy_of(dir: &Path) -> TestResult<TempDir> {
    let copy = scratch_dir();
    for path in files(dir, "")? {
        std::fs::copy(&path, copy.path().join(path.strip_prefix(dir)?))?;
    }
    Ok(copy)
}
