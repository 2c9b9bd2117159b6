//! The engines under comparison, behind one interface.

mod fjall;
#[path = "../../leveldb.rs"]
mod leveldb;
mod lmdb;
mod rocksdb;
mod siftdb;

use std::mem::take;
use std::path::Path;
use std::time::Instant;

use ::siftdb::lab::{KeyList, Outcome, Script, Start, Store, Timing};
use leveldb::LevelDb;
pub use leveldb::Settings;
use rocksdb::Variant;

use crate::lookups::ScanDigest;
use crate::system::wait_until_idle;

pub const SIFTDB: &str = "siftdb";
/// A B-tree, shown in the read rows and excluded from the ratios.
pub const REFERENCE: &str = "lmdb";
/// Variants that suit only some rows, and so run only on request.
pub const OPTIONAL_NAMES: [&str; 5] =
    ["rocksdb-ribbon", "rocksdb-hash", "rocksdb-16K", "rocksdb-blob", "fjall-blob"];
pub const ENGINE_NAMES: [&str; 12] = [
    SIFTDB,
    "leveldb-2M",
    "leveldb-64M",
    "rocksdb",
    "rocksdb-mmap",
    "rocksdb-ribbon",
    "rocksdb-hash",
    "rocksdb-16K",
    "rocksdb-blob",
    "fjall",
    "fjall-blob",
    REFERENCE,
];

pub fn open_engine(name: &str, directory: &Path, settings: Settings) -> Outcome<Box<dyn Engine>> {
    Ok(match name {
        SIFTDB => Box::new(siftdb::open(directory, settings)?.default_keyspace()),
        "leveldb-2M" => Box::new(LevelDb::open(directory, settings, 2 << 20)?),
        "leveldb-64M" => Box::new(LevelDb::open(directory, settings, 64 << 20)?),
        "rocksdb" => Box::new(rocksdb::open(directory, settings, Variant::Default)?),
        "rocksdb-mmap" => Box::new(rocksdb::open(directory, settings, Variant::Mmap)?),
        "rocksdb-hash" => Box::new(rocksdb::open(directory, settings, Variant::HashIndex)?),
        "rocksdb-ribbon" => Box::new(rocksdb::open(directory, settings, Variant::Ribbon)?),
        "rocksdb-16K" => Box::new(rocksdb::open(directory, settings, Variant::LargeBlocks)?),
        "rocksdb-blob" => Box::new(rocksdb::open(directory, settings, Variant::Blob)?),
        "fjall" | "fjall-blob" => Box::new(fjall::open(directory, settings, name == "fjall-blob")?),
        _ => Box::new(lmdb::open(directory)?),
    })
}

/// As [`open_engine`], but siftdb works in a keyspace other than the default one.
pub fn open_keyspace(name: &str, directory: &Path, settings: Settings) -> Outcome<Box<dyn Engine>> {
    match name {
        SIFTDB => Ok(Box::new(siftdb::open(directory, settings)?.keyspace("bench")?)),
        _ => open_engine(name, directory, settings),
    }
}

/// For the peers that separate values from keys. It is fjall's default.
const PEER_MIN_BLOB_BYTES: u32 = 1024;
const UNSUPPORTED: &str = "this engine is only a reference for reads";
const BATCH_ENTRIES: usize = 1000;

/// Receives one key and its value.
pub type EntrySink<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Outcome;
/// Passes each of its entries to a sink.
pub type EntrySource<'a> = &'a dyn Fn(EntrySink<'_>) -> Outcome;

#[derive(Clone, Copy)]
pub enum Interface {
    Iterator,
    Snapshot,
    Transaction,
}

/// How a prefix scan gets an iterator that sees the current data.
#[derive(Clone, Copy, PartialEq)]
pub enum IteratorMode {
    /// By refreshing the last scan's, if the engine can. Every engine lends its entries, if it can.
    Fastest,
    /// By creating one. For siftdb it is the iterator that copies each entry.
    New,
}

/// The dyn-compatible form of [`Store`].
pub trait DynStore: Sync {
    fn run_script(&self, script: &Script) -> Outcome<Timing>;
    fn scan_from(&self, key: &[u8], visit: &mut dyn FnMut(&[u8], &[u8]) -> bool) -> Outcome;
    fn count_entries(&self) -> Outcome<usize>;
    fn has_value(&self, key: &[u8], expected: Option<&[u8]>) -> Outcome<bool>;
    fn put_batch(&self, entries: &[(&[u8], &[u8])]) -> Outcome;
    fn put_in_batches(&self, entries: EntrySource<'_>) -> Outcome;
}

impl<S: Store> DynStore for S {
    fn run_script(&self, script: &Script) -> Outcome<Timing> {
        script.run(self)
    }

    fn scan_from(&self, key: &[u8], visit: &mut dyn FnMut(&[u8], &[u8]) -> bool) -> Outcome {
        self.scan(Start::At(key), visit)
    }

    fn count_entries(&self) -> Outcome<usize> {
        let mut entry_count = 0;
        self.scan(Start::First, |_, _| {
            entry_count += 1;
            true
        })?;
        Ok(entry_count)
    }

    #[inline]
    fn has_value(&self, key: &[u8], expected: Option<&[u8]>) -> Outcome<bool> {
        self.has(key, expected)
    }

    fn put_batch(&self, entries: &[(&[u8], &[u8])]) -> Outcome {
        self.put_all(entries)
    }

    fn put_in_batches(&self, entries: EntrySource<'_>) -> Outcome {
        let (mut keys, mut values) = (KeyList::default(), KeyList::default());
        let write_batch = |keys: KeyList, values: KeyList| {
            self.put_all(&keys.iter().zip(values.iter()).collect::<Vec<_>>())
        };
        entries(&mut |key, value| {
            keys.push(key);
            values.push(value);
            if keys.len() < BATCH_ENTRIES {
                Ok(())
            } else {
                write_batch(take(&mut keys), take(&mut values))
            }
        })?;
        write_batch(keys, values)
    }
}

/// An engine's snapshot, which is only held and dropped.
pub trait SnapshotGuard {}
impl<T> SnapshotGuard for T {}

/// The methods that take a slice of keys contain the timed loops. They are compiled for each engine,
/// so that a loop has no dynamic dispatch.
pub trait Engine: DynStore {
    fn create_snapshot(&self) -> Box<dyn SnapshotGuard + '_>;

    /// Waits for flushes and compactions, and returns the time at which they ended.
    fn wait_for_background_work(&self) -> Outcome<Instant> {
        wait_until_idle()
    }

    /// Writes the memtable to a table, without forcing a compaction.
    fn flush_memtable(&self) -> Outcome;

    /// Returns `None` if the engine does not report it.
    fn is_memtable_empty(&self) -> Outcome<Option<bool>> {
        Ok(None)
    }

    /// The size of the filters of all tables in `directory`, which is the engine's own.
    fn get_filter_bytes(&self, _directory: &Path) -> Outcome<u64> {
        Err(UNSUPPORTED.into())
    }

    /// Calls `run_lookups`, and returns the number of data blocks that it read, from a cache or a
    /// file, if the engine counts them.
    fn count_block_reads(&self, run_lookups: &dyn Fn() -> Outcome) -> Outcome<Option<u64>> {
        run_lookups().map(|()| None)
    }

    /// Gets each of `keys`, and returns the number that have a value.
    fn count_found(&self, keys: &[&[u8]]) -> Outcome<usize> {
        keys.iter().map(|key| Ok(usize::from(!self.has_value(key, None)?))).sum()
    }

    /// As `count_found`, through a batched get if the engine has one.
    fn count_found_in_batches(&self, keys: &[&[u8]], _batch_len: usize) -> Outcome<usize> {
        self.count_found(keys)
    }

    /// Reads all entries of each of `prefixes`, as of the start of that prefix's scan.
    fn scan_prefixes(&self, _prefixes: &[&[u8]], _: IteratorMode) -> Outcome<ScanDigest> {
        Err(UNSUPPORTED.into())
    }

    fn get_interface(&self, _: Interface) -> Option<Box<dyn DynStore + '_>> {
        None
    }

    fn delete_key_range(&self, _start: &[u8], _end: &[u8]) -> Outcome {
        Err(UNSUPPORTED.into())
    }

    fn list_keys_in_range(&self, start: &[u8], end: &[u8]) -> Outcome<KeyList> {
        let mut keys = KeyList::default();
        self.scan_from(start, &mut |key, _| (key < end).then(|| keys.push(key)).is_some())?;
        Ok(keys)
    }

    /// Fills an empty database. No peer loads unsorted entries in bulk, so they are sorted in memory.
    fn load_unsorted(&self, entries: EntrySource<'_>) -> Outcome {
        let abbreviate_key =
            |key: &[u8]| u64::from_be_bytes(std::array::from_fn(|i| *key.get(i).unwrap_or(&0)));
        let mut parts = KeyList::default();
        entries(&mut |key, value| {
            parts.push(key);
            parts.push(value);
            Ok(())
        })?;
        let mut sorted: Vec<_> = parts
            .iter()
            .step_by(2)
            .zip(parts.iter().skip(1).step_by(2))
            .map(|(key, value)| (abbreviate_key(key), key, value))
            .collect();
        sorted.sort_unstable();
        self.load_sorted(&|sink| sorted.iter().try_for_each(|(_, key, value)| sink(key, value)))
    }

    fn load_sorted(&self, entries: EntrySource<'_>) -> Outcome {
        self.put_in_batches(entries)
    }
}

impl Engine for LevelDb {
    fn create_snapshot(&self) -> Box<dyn SnapshotGuard + '_> {
        Box::new(self.snapshot())
    }

    fn flush_memtable(&self) -> Outcome {
        self.flush();
        Ok(())
    }

    /// LevelDB has no property for it, so siftdb's importer reads the tables. It refuses a
    /// locked directory, so it gets hard links to all files but `LOCK`.
    fn get_filter_bytes(&self, directory: &Path) -> Outcome<u64> {
        let links = tempfile::tempdir_in(directory)?;
        for entry in std::fs::read_dir(directory)? {
            let entry = entry?;
            if entry.file_type()?.is_file() && entry.file_name() != "LOCK" {
                std::fs::hard_link(entry.path(), links.path().join(entry.file_name()))?;
            }
        }
        let runs = ::siftdb::leveldb::LevelDb::open(links.path())?.layout()?.runs;
        Ok(runs.iter().flat_map(|run| &run.tables).map(|table| table.filter_bytes).sum())
    }

    fn scan_prefixes(&self, prefixes: &[&[u8]], _: IteratorMode) -> Outcome<ScanDigest> {
        let mut digest = ScanDigest::default();
        for prefix in prefixes {
            self.scan(Start::At(prefix), |key, value| {
                key.starts_with(prefix).then(|| digest.add_entry(key, value)).is_some()
            })?;
        }
        Ok(digest)
    }

    fn delete_key_range(&self, start: &[u8], end: &[u8]) -> Outcome {
        self.delete_in_one_batch(self.list_keys_in_range(start, end)?.iter())
    }
}
