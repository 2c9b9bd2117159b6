//! What a database reports about itself.

use std::sync::Arc;
use std::time::Duration;

use crate::base::key::KeyspaceId;
use crate::base::key_range::KeySpan;
use crate::base::layout::{RunLayout, TableLayout, TreeLayout};
use crate::base::statistics::{BackgroundTotals, ReadStats};
use crate::base::value::Value;
use crate::engine::Engine;
use crate::options::prefix_extractor::PrefixExtractor;
use crate::options::settings::{Compaction, Compression, Filter};
use crate::sketch::HyperLogLog;
use crate::util::allocation::{HeadroomProbe, allocate_items};
use crate::util::error::Result;
use crate::version::{FileMetadata, Run, Tree};

/// A reading from [`Db::stats`](crate::Db::stats). Counters start at zero with each open.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// What gets and scans have cost.
    pub reads: ReadStats,
    /// Memtables written to tables.
    pub flushes: u64,
    /// The size of the tables and blob files that flushes and bulk loads wrote. A WAL that became a
    /// blob file adds nothing.
    pub bytes_flushed: u64,
    /// Compactions finished.
    pub compactions: u64,
    /// The size of the tables and blob files that compactions wrote. A table that was only moved adds
    /// nothing.
    pub bytes_compacted: u64,
    /// How long writes were held back for flushes and compactions to catch up.
    pub stall_time: Duration,
    /// The most recent failure of a background flush or compaction, which is retried
    /// automatically unless it was corruption.
    pub background_error: Option<String>,
    /// The key ranges of this keyspace in which a compaction has found corruption. Reading them
    /// returns an error. It lists the first corrupt block of each table. Compaction avoids those
    /// tables, and writes continue unless the keyspace reaches 32 level-0 runs.
    pub corrupt_ranges: Vec<CorruptRange>,
    /// The size of the entries in the memtables.
    pub memtable_bytes: u64,
    /// As [`Db::estimate_stored_keys`](crate::Db::estimate_stored_keys).
    pub estimated_keys: u64,
    /// About how much of the table files holds versions that newer ones in the tables hide. It
    /// takes all entries to be of equal size, and is good to about 1% of the files.
    pub overwritten_bytes: u64,
    /// The bytes of the whole database's blob files that no table points to any more. Garbage
    /// collection reduces them to two fifths of the live values once the database is idle.
    pub blob_garbage_bytes: u64,
    /// The size from which new values are stored in blob files.
    pub min_blob_size: usize,
    /// The filter for new tables.
    pub filter: Filter,
    /// The prefix extractor for new tables and for the memtables.
    pub prefix_extractor: PrefixExtractor,
    /// The compression for new tables.
    pub compression: Compression,
    /// How tables are merged.
    pub compaction: Compaction,
    /// The sorted runs, newest first. A get probes at most one table of each.
    pub runs: Vec<RunStats>,
}

/// One sorted run: tables whose key ranges do not overlap.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct RunStats {
    /// 0 for a fresh flush, and higher for older data.
    pub level: u8,
    /// The number of tables.
    pub tables: u64,
    /// Distinct keys, deleted ones included.
    pub keys: u64,
    /// Versions of those keys: more than `keys` only if snapshots needed them.
    pub entries: u64,
    /// The entries that mark a deletion.
    pub tombstones: u64,
    /// The size of the table files.
    pub file_bytes: u64,
    /// The stored size of the values that the tables point to in blob files.
    pub blob_bytes: u64,
    /// The memory that the tables' filters take when they are loaded.
    pub filter_bytes: u64,
    /// The same for their prefix filters, which `filter_bytes` does not include.
    pub prefix_filter_bytes: u64,
    /// The memory that the tables' indexes take when they are loaded.
    pub index_bytes: u64,
    /// The share of absent keys that should get past the filters; 1 without any.
    pub predicted_false_positive_rate: f64,
}

/// Keys whose entries in one table are unreadable. Deleting the whole table's range frees it, and
/// [`repair`](crate::repair) saves the rest of the database.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct CorruptRange {
    /// The table's file name.
    pub file: String,
    /// The first key that may be affected.
    pub start: Value,
    /// The first key after those, if there is one.
    pub end: Option<Value>,
    /// The error, with the offset in the file.
    pub error: String,
}

impl Stats {
    pub(super) fn collect(engine: &Engine, keyspace: KeyspaceId) -> Self {
        let is_inherited = engine.get_directory().is_inherited();
        let totals = if is_inherited {
            BackgroundTotals::default()
        } else {
            engine.statistics.0.lock().clone()
        };
        let tree = get_tree(engine, keyspace).unwrap_or_default();
        let settings = tree.keyspace.settings;
        Self {
            reads: engine.table_cache.get_context().counters.get_total(),
            flushes: totals.flushes,
            bytes_flushed: totals.bytes_flushed,
            compactions: totals.compactions,
            bytes_compacted: totals.bytes_compacted,
            stall_time: totals.stall_time,
            background_error: totals.last_error.map(|error| error.to_string()),
            corrupt_ranges: tree
                .iter_files()
                .filter_map(|file| CorruptRange::find_in(file))
                .collect(),
            memtable_bytes: engine
                .get_read_state()
                .iter_memtables()
                .map(|m| m.get_size_bytes() as u64)
                .sum(),
            estimated_keys: estimate_key_count(engine, keyspace),
            overwritten_bytes: tree.estimate_overwritten_bytes(),
            blob_garbage_bytes: engine.get_read_state().version.blob_files.get_garbage_bytes(),
            min_blob_size: settings.min_blob_size,
            filter: settings.filter,
            prefix_extractor: settings.prefix_extractor,
            compression: settings.compression,
            compaction: settings.compaction,
            runs: tree.runs.iter().map(|run| RunStats::new(run)).collect(),
        }
    }

    /// The size of all table files.
    pub fn file_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.file_bytes).sum()
    }

    /// The stored size of this keyspace's values in blob files, which `file_bytes` does not include.
    pub fn blob_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.blob_bytes).sum()
    }

    /// The memory that all point filters take.
    pub fn filter_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.filter_bytes).sum()
    }

    /// The memory that the prefix filters of all tables take.
    pub fn prefix_filter_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.prefix_filter_bytes).sum()
    }
}

impl RunStats {
    fn new(run: &Run) -> Self {
        // A table is probed in proportion to the key space that it covers, and so to its keys.
        let weighted_rates =
            run.files.iter().map(|file| file.false_positive_rate * file.totals.keys as f64);
        Self {
            level: run.id.level,
            tables: run.files.len() as u64,
            keys: run.totals.keys,
            entries: run.totals.entries,
            tombstones: run.totals.tombstones,
            file_bytes: run.totals.file_bytes,
            blob_bytes: run.totals.blob_bytes,
            filter_bytes: run.totals.filter_bits / 8,
            prefix_filter_bytes: run.totals.prefix_filter_bits / 8,
            index_bytes: run.totals.index_bytes,
            predicted_false_positive_rate: weighted_rates.sum::<f64>()
                / run.totals.keys.max(1) as f64,
        }
    }
}

impl CorruptRange {
    fn find_in(file: &FileMetadata) -> Option<Self> {
        let error = file.handle.corruption.get()?;
        let table_and_offset = file.handle.get_loaded().zip(error.offset());
        let block_span = table_and_offset.and_then(|(table, offset)| table.get_block_span(offset));
        let KeySpan { start, end } = block_span.unwrap_or_else(|| file.span.clone());
        let (start, end) = (start[..].into(), end.as_deref().map(Value::from));
        Some(Self { file: file.get_name().to_string(), start, end, error: error.to_string() })
    }
}

/// `None` if the keyspace has been dropped, and in a forked child, which must not take the locks
/// that loading a table needs.
fn get_tree(engine: &Engine, keyspace: KeyspaceId) -> Option<Arc<Tree>> {
    engine.get_directory().check_process().ok()?;
    engine.get_read_state().version.get_tree(keyspace).cloned()
}

pub(super) fn estimate_size(engine: &Engine, keyspace: KeyspaceId, span: &KeySpan) -> u64 {
    let tree = get_tree(engine, keyspace).filter(|_| !span.is_empty()).unwrap_or_default();
    tree.runs.iter().map(|run| run.estimate_size(span)).sum()
}

pub(super) fn estimate_key_count(engine: &Engine, keyspace: KeyspaceId) -> u64 {
    // The state comes first. If a flush intervenes, its keys are then added twice and not lost.
    let state = engine.get_read_state();
    let Some(tree) = get_tree(engine, keyspace) else { return 0 };
    let mut sketch = HyperLogLog::default();
    let unloaded_count = tree.add_keys_to(&mut sketch);
    state.iter_memtables().for_each(|memtable| memtable.add_keys_to(keyspace, &mut sketch));
    (sketch.estimate().round() as u64).saturating_add(unloaded_count)
}

pub(super) fn describe_layout(engine: &Engine, keyspace: KeyspaceId) -> Result<TreeLayout> {
    engine.get_directory().check_process()?;
    let tree = engine.get_read_state().get_tree(keyspace)?.clone();
    let mut probe = HeadroomProbe::default();
    let mut runs = allocate_items(tree.runs.len())?;
    for run in &tree.runs {
        let mut tables = allocate_items(run.files.len())?;
        for file in &run.files {
            probe.add_bytes(size_of::<TableLayout>() + file.totals.metadata_bytes as usize)?;
            tables.push(describe_table(file)?);
        }
        runs.push(RunLayout {
            level: run.id.level,
            tables,
            range_deletions: run.totals.range_tombstones as usize,
        });
    }
    Ok(TreeLayout { keyspace: tree.keyspace.name.to_string(), runs })
}

fn describe_table(file: &FileMetadata) -> Result<TableLayout> {
    let (smallest, largest) = file.get_key_bounds();
    Ok(TableLayout {
        file: file.get_name().to_string(),
        file_bytes: file.totals.file_bytes,
        smallest,
        largest,
        keys: Some(file.totals.keys),
        filter: file.load_table()?.table.filter.get_policy_name(),
        filter_bytes: file.totals.filter_bits / 8,
        predicted_false_positive_rate: file.false_positive_rate,
    })
}
