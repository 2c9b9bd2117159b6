//! The command line, and the workload and engine settings that follow from it.

use std::path::PathBuf;

use siftdb::lab::{Outcome, Workload};
use siftdb::{Compression, Filter};

use crate::engines::{ENGINE_NAMES, OPTIONAL_NAMES, SIFTDB, Settings};
use crate::keys::KeyShape;

pub const WRITE_BUFFER_BYTES: usize = 64 << 20;
const SMALL_VALUE_BYTES: usize = 100;
const MIN_CACHE_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Phase {
    /// A fill in random order, and reads once its compactions have finished
    Reads,
    /// Gets with an empty page cache
    Cold,
    /// YCSB, and gets concurrent with a writer
    Mixed,
    /// Overwriting half the keys, then deleting half
    Rewrites,
    /// Reads after those deletes
    Deleted,
    /// Overwrites and reads while a snapshot is open
    Snapshot,
    /// Sequential and batched fills
    Fills,
    /// Reads immediately after a fill
    Unsettled,
    /// Puts that sync the WAL
    Synced,
    /// Opening after SIGKILL
    Crash,
    /// Keyspaces, the owning iterator, snapshots, transactions, range deletes and bulk loads
    Interfaces,
    /// The command's load, scan, verify and import
    Command,
    /// For a large --value-size: a fill, reads, cold scans, overwrites and deletes
    LargeValues,
    /// A fill and a flush, then the space on disk and gets
    Compression,
    /// Missing keys, after a flush and with a half-full memtable
    Missing,
    /// Prefix scans of a secondary index, after a flush and with a half-full memtable
    Prefix,
}

#[derive(clap::Parser)]
pub struct Args {
    /// The number of keys to write
    #[arg(long, default_value_t = 5_000_000)]
    pub entries: usize,
    /// The number of secondary-index entries in the prefix phase
    #[arg(long, default_value_t = 4_000_000)]
    pub index_entries: usize,
    #[arg(long, default_value = "hex")]
    pub keys: KeyShape,
    #[arg(long, default_value_t = 100)]
    pub value_size: usize,
    /// This percentage of the values has 100 bytes instead of --value-size
    #[arg(long, default_value_t = 0)]
    small_percent: u32,
    /// Take the values from this file instead of generating them
    #[arg(long)]
    pub text: Option<PathBuf>,
    /// Compress with LZ4, or for LevelDB with Snappy
    #[arg(long)]
    pub compress: bool,
    /// Compress with zstd and dictionaries instead, which only siftdb and RocksDB can
    #[arg(long, conflicts_with = "compress")]
    zstd: bool,
    /// siftdb's filter: monkey:BITS, bloom:BITS or fuse:BITS [default: the library's]
    #[arg(long, value_parser = parse_filter)]
    pub filter: Option<Filter>,
    /// siftdb's min_blob_size [default: the library's]
    #[arg(long)]
    min_blob_size: Option<usize>,
    /// For rocksdb-ribbon: match the false positive rate of a Bloom filter with this many bits for
    /// each key. The default takes the 10 bits for each key that the other peers' filters have
    #[arg(long, default_value_t = 14.5)]
    ribbon_bloom_bits: f64,
    /// [default: three times the data]
    #[arg(long)]
    pub cache_bytes: Option<usize>,
    /// The phases to run. They run in the order of this list
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "reads,cold,mixed,rewrites,fills,synced,crash"
    )]
    pub phases: Vec<Phase>,
    /// The number of operations in each pass of a read or mixed row
    #[arg(long, default_value_t = 300_000)]
    pub operations: usize,
    /// The number of timed passes of each read row, after a warm-up pass
    #[arg(long, default_value_t = 3)]
    pub passes: usize,
    /// The number of timed passes of each fill row and of the delete row
    #[arg(long, default_value_t = 1)]
    pub fills: usize,
    /// How long each engine serves gets of missing keys, which may trigger compactions, before
    /// those are timed
    #[arg(long, default_value_t = 10)]
    pub warm_up_seconds: u64,
    /// Finish with each engine before starting the next, so that they do not share memory
    #[arg(long)]
    pub apart: bool,
    /// Only fill the databases of the missing and prefix phases, and keep them in this directory
    #[arg(long, conflicts_with = "load_from")]
    pub save_to: Option<PathBuf>,
    /// Measure the databases of an earlier --save-to with the same workload, starting from an
    /// empty page cache. This writes to them, so use them only once
    #[arg(long)]
    pub load_from: Option<PathBuf>,
    /// The executable for the command phase
    #[arg(long)]
    pub siftdb: Option<PathBuf>,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Run only the engines whose names start with one of these. rocksdb-ribbon, rocksdb-hash,
    /// rocksdb-16K, rocksdb-blob and fjall-blob run only if named in full
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Omit the engines with exactly these names
    #[arg(long, value_delimiter = ',', value_parser = ENGINE_NAMES)]
    skip: Vec<String>,
    /// The parent directory of the databases [default: the system's temporary directory]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// For the crash phase's child process: the engine and the directory to fill before SIGKILL
    #[arg(long, hide = true, num_args = 2)]
    pub crash: Vec<String>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn parse_filter(text: &str) -> Outcome<Filter> {
    match text.split_once(':') {
        Some(("monkey", bits)) => Ok(Filter::monkey(bits.parse()?)),
        Some(("bloom", bits)) => Ok(Filter::bloom(bits.parse()?)),
        Some(("fuse", bits)) => Ok(Filter::binary_fuse(bits.parse()?)),
        _ => Err("expected monkey:BITS, bloom:BITS or fuse:BITS".into()),
    }
}

impl Args {
    pub fn has_phase(&self, phase: Phase) -> bool {
        self.phases.contains(&phase)
    }

    pub fn select_engines(&self) -> Outcome<Vec<&'static str>> {
        let is_included = |name: &&str| match OPTIONAL_NAMES.contains(name) {
            true => self.only.iter().any(|only| only == name),
            false => self.only.is_empty() || self.only.iter().any(|only| name.starts_with(only)),
        };
        let mut names: Vec<_> = ENGINE_NAMES.into_iter().filter(is_included).collect();
        names.retain(|name| !self.skip.iter().any(|skip| skip == name));
        if names.is_empty() {
            return Err(format!("--only and --skip select none of {ENGINE_NAMES:?}").into());
        }
        let supports_zstd = |name: &str| name == SIFTDB || name.starts_with("rocksdb");
        match names.iter().find(|name| self.zstd && !supports_zstd(name)) {
            Some(name) => Err(format!("{name} does not support --zstd; use --only").into()),
            None => Ok(names),
        }
    }

    pub fn create_workload(&self, entry_count: usize) -> Outcome<Workload> {
        let workload = self
            .keys
            .create_workload(entry_count, self.value_size, self.seed)?
            .with_small_values(self.small_percent, SMALL_VALUE_BYTES.min(self.value_size))?;
        match &self.text {
            Some(path) => Ok(workload.with_values_from(&std::fs::read(path)?)?),
            None => Ok(workload),
        }
    }

    pub fn create_settings(&self, workload: &Workload) -> Settings {
        let default_cache_bytes = (3 * workload.size_bytes() as usize).max(MIN_CACHE_BYTES);
        Settings {
            write_buffer_bytes: WRITE_BUFFER_BYTES,
            cache_bytes: self.cache_bytes.unwrap_or(default_cache_bytes),
            compression: match (self.zstd, self.compress) {
                (true, _) => Compression::Zstd,
                (false, true) => Compression::Lz4,
                (false, false) => Compression::None,
            },
            syncs: false,
            verifies: self.value_size >= 4096,
            siftdb_filter: self.filter,
            siftdb_min_blob_size: self.min_blob_size,
            ribbon_bloom_bits: self.ribbon_bloom_bits,
            prefix_len: None,
        }
    }
}

/// The number of `workload`'s entries that take about `size_bytes` in any engine's memtable.
pub fn count_entries_in_memtable(workload: &Workload, size_bytes: usize) -> usize {
    const ENTRY_OVERHEAD_BYTES: usize = 50;
    size_bytes / (workload.size_bytes() as usize / workload.keys().len() + ENTRY_OVERHEAD_BYTES)
}
