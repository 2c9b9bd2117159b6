//! How a database is opened.

pub(crate) mod prefix_extractor;
pub(crate) mod settings;
pub(crate) mod tree_parameters;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use crate::base::key::HashSeed;
use crate::fs::{FileSystem, OsFileSystem, ReadMode};
use crate::options::prefix_extractor::PrefixExtractor;
use crate::options::settings::{Compaction, Compression, Filter, Settings};
use crate::options::tree_parameters::TreeParameters;
use crate::util::error::{Error, Result};
use crate::util::zstd;

/// What a write that has returned will survive.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Durability {
    /// The death of the process. The log is also synced about once a second, and on close.
    #[default]
    Process,
    /// A power cut. Each write waits for a sync, which concurrent writes share, and no reader sees
    /// it before then.
    Power,
}

/// Who flushes, compacts and syncs the log.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Background {
    /// Threads of the database's own: one flushes, two sync, one helps to compress large values, and
    /// [`max_background_jobs`](Options::max_background_jobs) compact.
    #[default]
    Threads,
    /// No threads: the write that fills a memtable flushes and compacts, so equal calls build equal
    /// trees. The log is synced only on request, on close, and by [`Durability::Power`].
    Inline,
    /// No threads, and nothing happens before [`Db::step`](crate::Db::step) is called, unless a
    /// write could not go on otherwise. For tests that must replay exactly.
    Stepped,
}

/// Options for [`Db::open_with`](crate::Db::open_with).
///
/// The filter, prefix extractor, compression, compaction and blob size are stored in the database:
/// an open that does not set them keeps them. They are those of the default keyspace, which a new keyspace
/// starts from.
///
/// ```
/// use siftdb::{Db, Durability, Filter, Options};
///
/// # let dir = tempfile::tempdir()?;
/// let options = Options::default().filter(Filter::bloom(14.0)).durability(Durability::Power);
/// let db = Db::open_with(dir.path(), options)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) write_buffer_size: usize,
    pub(crate) cache_size: usize,
    pub(crate) keyspace: KeyspaceOptions,
    pub(crate) durability: Durability,
    pub(crate) create_if_missing: bool,
    pub(crate) read_only: bool,
    pub(crate) read_mode: ReadMode,
    pub(crate) background: Background,
    pub(crate) max_background_jobs: Option<usize>,
    pub(crate) compaction_bytes_per_second: u64,
    pub(crate) hash_seed: Option<u64>,
    pub(crate) tree_parameters: TreeParameters,
    pub(crate) file_system: Arc<dyn FileSystem>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            write_buffer_size: 64 << 20,
            cache_size: 64 << 20,
            keyspace: KeyspaceOptions::default(),
            durability: Durability::Process,
            create_if_missing: true,
            read_only: false,
            read_mode: ReadMode::Mapped,
            background: Background::Threads,
            max_background_jobs: None,
            compaction_bytes_per_second: 0,
            hash_seed: None,
            tree_parameters: TreeParameters::default(),
            file_system: Arc::new(OsFileSystem),
        }
    }
}

impl Options {
    /// The size of a memtable, indexes included; table and level sizes follow from it. Up to three
    /// memtables exist while writes outrun flushing. Default 64 MiB; clamped to 1 KiB to 1 GiB.
    pub fn write_buffer_size(self, bytes: usize) -> Self {
        Self { write_buffer_size: bytes.clamp(1 << 10, 1 << 30), ..self }
    }

    /// The most memory for blocks that had to be decompressed or read by a system call, and for
    /// large values. Other mapped blocks need none. While all compressed tables fit in
    /// three quarters of it, they are kept whole once read, and are as fast as uncompressed ones.
    /// Default 64 MiB; 0 turns the cache off.
    pub fn cache_size(self, bytes: usize) -> Self {
        Self { cache_size: bytes, ..self }
    }

    /// The filter for new tables. A new database starts with `Filter::monkey(10.0)`.
    pub fn filter(self, filter: Filter) -> Self {
        Self { keyspace: self.keyspace.filter(filter), ..self }
    }

    /// The prefixes that new tables and memtables keep filters of. A new database starts with
    /// [`PrefixExtractor::None`].
    pub fn prefix_extractor(self, extractor: PrefixExtractor) -> Self {
        Self { keyspace: self.keyspace.prefix_extractor(extractor), ..self }
    }

    /// The compression for new tables and large values. A new database starts with [`Compression::Lz4`].
    pub fn compression(self, compression: Compression) -> Self {
        Self { keyspace: self.keyspace.compression(compression), ..self }
    }

    /// How tables are merged. A new database starts with [`Compaction::Leveled`].
    pub fn compaction(self, compaction: Compaction) -> Self {
        Self { keyspace: self.keyspace.compaction(compaction), ..self }
    }

    /// Values of at least this size are stored in blob files, apart from their keys, so compaction
    /// does not rewrite them. `usize::MAX` keeps all values in the tables, and 0 counts as 1. A new
    /// database starts with 4096.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// let db = siftdb::Db::open_with(dir.path(), siftdb::Options::default().min_blob_size(1000))?;
    /// db.put("page", "text ".repeat(200))?;
    /// db.flush()?;
    /// assert!(db.stats().blob_bytes() > 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn min_blob_size(self, bytes: usize) -> Self {
        Self { keyspace: self.keyspace.min_blob_size(bytes), ..self }
    }

    /// What a write survives once it has returned. Default [`Durability::Process`].
    pub fn durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// Whether a missing or empty directory becomes a new database. Default true.
    pub fn create_if_missing(self, create: bool) -> Self {
        Self { create_if_missing: create, ..self }
    }

    /// Opens without writing or locking anything, even while another process writes, and sees the
    /// database as it was at that moment. Default false.
    ///
    /// It maps or opens every table, which keeps the table readable after the writer removes it.
    /// Beyond the process's budget of mappings and descriptors, reading a removed table returns an
    /// [`Io`](crate::ErrorKind::Io) error; open the database again to continue.
    ///
    /// ```
    /// # use siftdb::{Db, Options};
    /// # let dir = tempfile::tempdir()?;
    /// let writer = Db::open(dir.path())?;
    /// writer.put("k", "v")?;
    /// let reader = Db::open_with(dir.path(), Options::default().read_only(true))?;
    /// writer.delete("k")?;
    /// assert!(reader.contains_key("k")?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// How tables are read. Default [`ReadMode::Mapped`].
    pub fn read_mode(self, read_mode: ReadMode) -> Self {
        Self { read_mode, ..self }
    }

    /// Who does the background work. Default [`Background::Threads`].
    pub fn background(self, background: Background) -> Self {
        Self { background, ..self }
    }

    /// Where all I/O goes. Default [`OsFileSystem`].
    pub fn file_system(self, file_system: Arc<dyn FileSystem>) -> Self {
        Self { file_system, ..self }
    }

    /// How many compactions run at once; clamped to 1 to 64. The default is half the CPUs, from 1
    /// to 4. Without [`Background::Threads`] it is 1, and a greater number interleaves that many
    /// compactions in an order that the [hash seed](Self::hash_seed) determines.
    pub fn max_background_jobs(self, job_count: usize) -> Self {
        Self { max_background_jobs: Some(job_count.clamp(1, 64)), ..self }
    }

    /// Limits the rate at which all compactions together write tables. Flushes are not limited.
    /// Writes stall if the limit is too low for compaction to keep up. Default 0, for no limit.
    pub fn compaction_bytes_per_second(self, bytes: u64) -> Self {
        Self { compaction_bytes_per_second: bytes, ..self }
    }

    /// The seed of the key hash in a new database. An existing database keeps its own. The default
    /// is random under [`Background::Threads`], and otherwise a constant, so that runs repeat.
    pub fn hash_seed(self, seed: u64) -> Self {
        Self { hash_seed: Some(seed), ..self }
    }

    pub(crate) fn get_max_background_jobs(&self) -> usize {
        self.max_background_jobs.unwrap_or_else(|| match self.background {
            Background::Threads => {
                let cpu_count = std::thread::available_parallelism().map_or(1, usize::from);
                (cpu_count / 2).clamp(1, 4)
            }
            Background::Inline | Background::Stepped => 1,
        })
    }

    pub(crate) fn generate_hash_seed(&self) -> HashSeed {
        HashSeed(self.hash_seed.unwrap_or_else(|| match self.background {
            // The standard library seeds this hasher from the operating system.
            Background::Threads => RandomState::new().hash_one(()),
            Background::Inline | Background::Stepped => u64::from_le_bytes(*b"siftseed"),
        }))
    }
}

/// Changes to a keyspace's stored settings. Whatever is not set stays as it is.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct KeyspaceOptions {
    filter: Option<Filter>,
    prefix_extractor: Option<PrefixExtractor>,
    compression: Option<Compression>,
    compaction: Option<Compaction>,
    min_blob_size: Option<usize>,
}

impl KeyspaceOptions {
    /// The filter for new tables.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter: Some(filter), ..self }
    }

    /// The prefixes that new tables and memtables keep filters of.
    pub fn prefix_extractor(self, extractor: PrefixExtractor) -> Self {
        Self { prefix_extractor: Some(extractor), ..self }
    }

    /// The compression for new tables and large values.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// How tables are merged.
    pub fn compaction(self, compaction: Compaction) -> Self {
        Self { compaction: Some(compaction), ..self }
    }

    /// As [`Options::min_blob_size`].
    pub fn min_blob_size(self, bytes: usize) -> Self {
        Self { min_blob_size: Some(bytes.max(1)), ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.compression == Some(Compression::Zstd) && !zstd::IS_AVAILABLE {
            let message = "Compression::Zstd needs a build of siftdb with the Cargo feature `zstd`";
            return Err(Error::invalid_input(message));
        }
        self.apply_to(Settings::default()).validate()
    }

    /// `stored`, with whatever these options set.
    pub(crate) fn apply_to(&self, stored: Settings) -> Settings {
        Settings {
            filter: self.filter.unwrap_or(stored.filter),
            prefix_extractor: self.prefix_extractor.unwrap_or(stored.prefix_extractor),
            compression: self.compression.unwrap_or(stored.compression),
            compaction: self.compaction.unwrap_or(stored.compaction),
            min_blob_size: self.min_blob_size.unwrap_or(stored.min_blob_size),
        }
    }
}
