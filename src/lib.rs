//! An embeddable LSM-tree key-value store.
//!
//! Writes go to a log and a memtable, which flushes to immutable sorted tables. Each table embeds a
//! Bloom filter that [`Db::get`] consults before any disk read, so a missing key costs almost
//! nothing. Start at [`Db`].
//!
//! ```
//! # let dir = tempfile::tempdir()?;
//! let db = siftdb::Db::open(dir.path())?;
//! db.put("fruit/apple", "red")?;
//! db.put("fruit/lime", "green")?;
//! assert_eq!(db.get("fruit/lime")?.as_deref(), Some(&b"green"[..]));
//! for entry in db.prefix("fruit/") {
//!     let (key, value) = entry?;
//!     println!("{key:?} is {value:?}");
//! }
//! db.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// One group for each layer. A module uses only the groups above its own; `tests/layers.rs` checks it.

mod util;

mod base;

pub mod fs;
mod iterator;
pub mod sketch;

mod options;

mod blob;

mod wal;

mod memtable;

mod table;

mod version;

mod compaction;

mod engine;

mod db;

mod tools;

pub use base::key::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
pub use base::key_range::{KeyRange, prefix_end};
pub use base::statistics::ReadStats;
pub use base::value::Value;
pub use db::{
    Batch, BulkLoad, CorruptRange, Cursor, Db, Iter, Keys, Keyspace, KeyspaceBatch, RunStats,
    Snapshot, Stats, Transaction,
};
pub use fs::ReadMode;
pub use options::prefix_extractor::PrefixExtractor;
pub use options::settings::{Compaction, Compression, Filter};
pub use options::{Background, Durability, KeyspaceOptions, Options};
#[cfg(feature = "lab")]
pub use tools::lab;
#[cfg(feature = "leveldb")]
pub use tools::leveldb;
pub use tools::{Loss, Repair, Verification, inspect, repair, verify};
pub use util::error::{Error, ErrorKind, Result};
pub use wal::batch::MAX_BATCH_BYTES;

/// Compiles the README's program.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// Runs the guide's programs.
#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../docs/sketches.md")]
struct Sketches;
