//! A database with a fixed set of keys, and one dimension of other state.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use siftdb::fs::SimulatedDisk;
use siftdb::{
    Compression, Db, Keyspace, KeyspaceOptions, Options, ReadStats, Snapshot, Transaction,
};

use super::CALL_COUNT;
use super::counting_disk::Counting;
use crate::support::{TestResult, stepped};

/// Every fixture has the keys `000` to `099`, in a table. The operations use these ten.
pub const TARGET_RANGE: Range<&str> = "05".."06";
pub const TARGET_PREFIX: &str = "05";
pub const TARGET_KEY: &str = "055";
pub const TARGET_KEYS: [&str; 10] =
    ["050", "051", "052", "053", "054", "055", "056", "057", "058", "059"];

/// The size of the write buffer, and so of a table, in the dimensions that need many tables.
const SMALL_TABLE_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dimension {
    /// Each has five keys.
    Keyspaces,
    /// One run, with tables on both sides of the target range.
    Tables,
    TablesInOtherKeyspace,
    /// Each holds one value, whose key is adjacent to the target range.
    BlobFiles,
    /// Each has its own sequence number.
    Snapshots,
    /// A keyspace is created and dropped between each two.
    SnapshotsOfDistinctKeyspaceSets,
    /// Each is positioned, and has its own sequence number.
    Iterators,
    /// Of the target key. A snapshot retains each.
    OldVersions,
    /// On both sides of the target range.
    KeysNewerThanReader,
    /// On both sides of the target range.
    Tombstones,
    TombstonesInTargetRange,
    /// On both sides of the target range.
    DisjointRangeTombstones,
    /// Each covers the target range, whose keys are then written again. The old snapshot sees all.
    NestedRangeTombstones,
    /// Nested, and the old snapshot sees only the older half.
    RangeTombstonesNewerThanReader,
}

/// Where the writes that built the dimension are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Memtable,
    Flushed,
}

pub struct Fixture {
    pub db: Db,
    pub options: Options,
    /// Older than the dimension's writes, unless the dimension says otherwise.
    pub old_snapshot: Option<Snapshot>,
    /// One for each call. They did their reads before the dimension's writes.
    pub old_transactions: Vec<Transaction>,
    /// The dimension's snapshots or iterators.
    pub readers: Vec<Box<dyn Any>>,
    /// `stats` on a live keyspace would load its tables, and hide that cost from the operation.
    dropped_keyspace: Keyspace,
}

/// Sorts immediately before the target range.
fn format_key_before(index: u64) -> String {
    format!("049/{index:06}")
}

/// Sorts immediately after the target range.
fn format_key_after(index: u64) -> String {
    format!("06/{index:06}")
}

fn format_adjacent_key(index: u64) -> String {
    if index.is_multiple_of(2) { format_key_before(index) } else { format_key_after(index) }
}

impl Dimension {
    /// N. It is smaller where each unit is a file or a manifest edit, which take longer to build.
    pub fn get_base_size(self) -> u64 {
        match self {
            Self::Tables | Self::TablesInOtherKeyspace | Self::BlobFiles => 14,
            Self::Keyspaces | Self::SnapshotsOfDistinctKeyspaceSets => 16,
            // A scan steps through a few blocks of versions before it seeks, so N must exceed that.
            Self::OldVersions => 300,
            _ => 100,
        }
    }
}

impl Fixture {
    pub fn build(dimension: Dimension, storage: Storage, size: u64) -> TestResult<Self> {
        let write_buffer_size = match dimension {
            Dimension::Tables | Dimension::TablesInOtherKeyspace | Dimension::BlobFiles => {
                SMALL_TABLE_BYTES
            }
            // The memtable charges each range tombstone as many keys.
            Dimension::DisjointRangeTombstones
            | Dimension::NestedRangeTombstones
            | Dimension::RangeTombstonesNewerThanReader => 8 << 20,
            _ => 512 << 10,
        };
        let options = stepped()
            .write_buffer_size(write_buffer_size)
            .compression(Compression::None)
            .file_system(Arc::new(Counting::<SimulatedDisk>::default()));
        let mut fixture = Self::open(options)?;
        let db = fixture.db.clone();
        db.keyspace("existing")?;
        let mut load = db.bulk_load()?;
        (0..100).try_for_each(|number| load.put(format!("{number:03}"), "value"))?;
        load.finish()?;

        fixture.old_snapshot = Some(db.snapshot());
        for _ in 0..CALL_COUNT {
            let transaction = db.begin();
            assert!(transaction.contains_key("049")?);
            assert_eq!(transaction.range("045"..="049").count(), 5);
            transaction.put("099", "committed")?;
            fixture.old_transactions.push(transaction);
        }

        fixture.add_dimension(dimension, size)?;
        // A large edit makes the next one rewrite the manifest. That belongs to the setup.
        db.keyspace("last")?;
        match storage {
            Storage::Memtable => assert_eq!(fixture.dropped_keyspace.stats().flushes, 0),
            Storage::Flushed => db.flush()?,
        }
        Ok(fixture)
    }

    pub fn open(options: Options) -> TestResult<Self> {
        let db = Db::open_with("/db", options.clone())?;
        let dropped_keyspace = db.keyspace("dropped")?;
        db.drop_keyspace("dropped")?;
        let (old_snapshot, old_transactions, readers) = Default::default();
        Ok(Self { db, options, old_snapshot, old_transactions, readers, dropped_keyspace })
    }

    pub fn get_read_stats(&self) -> ReadStats {
        self.dropped_keyspace.stats().reads
    }

    pub fn get_old_snapshot(&self) -> &Snapshot {
        self.old_snapshot.as_ref().expect("only open and close release the snapshot")
    }

    fn add_dimension(&mut self, dimension: Dimension, size: u64) -> TestResult {
        let db = self.db.clone();
        match dimension {
            Dimension::Keyspaces => {
                for index in 0..size {
                    let keyspace = db.keyspace(&format!("keyspace{index:06}"))?;
                    TARGET_KEYS[..5].iter().try_for_each(|key| keyspace.put(key, "value"))?;
                }
            }
            Dimension::Tables => add_files(&db.default_keyspace(), size, usize::MAX)?,
            Dimension::BlobFiles => add_files(&db.default_keyspace(), size, SMALL_TABLE_BYTES)?,
            Dimension::TablesInOtherKeyspace => {
                add_files(&db.keyspace("other")?, size, usize::MAX)?
            }
            Dimension::Snapshots | Dimension::Iterators => {
                // Dropping the keyspace discards the writes that advanced the sequence number.
                let scratch = db.keyspace("scratch")?;
                for _ in 0..size {
                    scratch.put("key", "value")?;
                    if dimension == Dimension::Snapshots {
                        self.readers.push(Box::new(db.snapshot()));
                    } else {
                        let mut iterator = db.iter();
                        iterator.next().ok_or("the database is empty")??;
                        self.readers.push(Box::new(iterator));
                    }
                }
                db.drop_keyspace("scratch")?;
            }
            Dimension::SnapshotsOfDistinctKeyspaceSets => {
                for _ in 0..size {
                    db.keyspace("scratch")?;
                    self.readers.push(Box::new(db.snapshot()));
                    db.drop_keyspace("scratch")?;
                }
            }
            Dimension::OldVersions => {
                for _ in 0..size {
                    db.put(TARGET_KEY, "value")?;
                    self.readers.push(Box::new(db.snapshot()));
                }
            }
            Dimension::KeysNewerThanReader => {
                (0..size).try_for_each(|index| db.put(format_adjacent_key(index), "value"))?;
            }
            Dimension::Tombstones => {
                (0..size).try_for_each(|index| db.delete(format_adjacent_key(index)))?;
            }
            Dimension::TombstonesInTargetRange => {
                (0..size).try_for_each(|index| db.delete(format!("052/{index:06}")))?;
            }
            Dimension::DisjointRangeTombstones => {
                (0..size)
                    .try_for_each(|index| db.delete_prefix(format_adjacent_key(index) + "/"))?;
            }
            Dimension::NestedRangeTombstones => {
                self.add_nested_range_tombstones(0..size)?;
                self.old_snapshot = Some(db.snapshot());
            }
            Dimension::RangeTombstonesNewerThanReader => {
                self.add_nested_range_tombstones(0..size / 2)?;
                self.old_snapshot = Some(db.snapshot());
                self.add_nested_range_tombstones(size / 2..size)?;
            }
        }
        Ok(())
    }

    /// Each is narrower than the previous one, so none makes another redundant.
    fn add_nested_range_tombstones(&self, indexes: Range<u64>) -> TestResult {
        for index in indexes {
            self.db.delete_range(format_key_before(index)..format_key_after(999_999 - index))?;
        }
        Ok(TARGET_KEYS.iter().try_for_each(|key| self.db.put(key, "value"))?)
    }
}

/// Each value fills a table, or with a small `min_blob_size` a blob file.
fn add_files(keyspace: &Keyspace, file_count: u64, min_blob_size: usize) -> TestResult {
    keyspace.configure(KeyspaceOptions::default().min_blob_size(min_blob_size))?;
    let indexes = 0..file_count / 2;
    let mut load = keyspace.bulk_load()?;
    for key in indexes.clone().map(format_key_before) {
        load.put(key, [0; SMALL_TABLE_BYTES])?;
    }
    for key in indexes.map(format_key_after) {
        load.put(key, [0; SMALL_TABLE_BYTES])?;
    }
    load.finish()?;
    keyspace.compact_all()?;
    Ok(())
}
