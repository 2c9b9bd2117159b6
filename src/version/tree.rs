//! One keyspace's LSM tree.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;

use super::{FileMetadata, Run, RunId, TableTotals};
use crate::base::key::KeyspaceId;
use crate::options::settings::{Compaction, Settings};
use crate::sketch::HyperLogLog;

/// Writes to a keyspace are delayed while its level 0 has more runs than this.
pub(crate) const LEVEL0_SLOWDOWN_TRIGGER: usize = 16;
/// Writes to a keyspace stop while its level 0 has this many runs.
pub(crate) const LEVEL0_STOP_TRIGGER: usize = 32;

#[derive(Clone, Default)]
pub(crate) struct KeyspaceDescriptor {
    pub id: KeyspaceId,
    /// Empty for the default keyspace.
    pub name: Arc<str>,
    pub settings: Settings,
}

impl KeyspaceDescriptor {
    pub(super) fn estimate_encoded_bytes(&self) -> u64 {
        16 + self.name.len() as u64
    }
}

#[derive(Default)]
pub(crate) struct Tree {
    pub keyspace: KeyspaceDescriptor,
    /// Newest first, which is the order of their ids.
    pub runs: Vec<Arc<Run>>,
    /// How often gets have searched a table without finding their key. Each change to the runs
    /// creates a new tree, and so restarts the count.
    wasted_search_count: CachePadded<AtomicU64>,
}

impl Tree {
    pub fn new(keyspace: KeyspaceDescriptor, runs: Vec<Arc<Run>>) -> Self {
        Self { keyspace, runs, wasted_search_count: CachePadded::default() }
    }

    /// Adds `count` to the wasted searches, and returns their previous number.
    pub fn add_wasted_searches(&self, count: u64) -> u64 {
        self.wasted_search_count.fetch_add(count, Ordering::Relaxed)
    }

    pub fn get_wasted_search_count(&self) -> u64 {
        self.wasted_search_count.load(Ordering::Relaxed)
    }

    pub fn iter_files(&self) -> impl Iterator<Item = &Arc<FileMetadata>> {
        self.runs.iter().flat_map(|run| &run.files)
    }

    pub fn compute_totals(&self) -> TableTotals {
        self.runs.iter().map(|run| run.totals).sum()
    }

    pub fn count_level0_runs(&self) -> usize {
        self.runs.partition_point(|run| run.id.level == 0)
    }

    /// The number of runs in level 0 that background compaction will merge.
    pub fn get_level0_backlog(&self) -> usize {
        match self.keyspace.settings.compaction {
            Compaction::Manual => 0,
            Compaction::Leveled | Compaction::Tiered { .. } => self.count_level0_runs(),
        }
    }

    /// The id of a new run that is newer than all the others in `level`.
    pub fn create_run_id(&self, level: u8) -> RunId {
        let newest = self.runs.iter().find(|run| run.id.level == level);
        RunId { level, ordinal: newest.map_or(0, |run| run.id.ordinal + 1) }
    }

    /// The runs that are older than the run `id`, which need not exist.
    pub fn get_older_runs(&self, id: RunId) -> &[Arc<Run>] {
        &self.runs[self.runs.partition_point(|run| run.id <= id)..]
    }

    /// Adds the keys of all tables to `sketch`. Returns the number of keys in tables that could not
    /// be loaded.
    pub fn add_keys_to(&self, sketch: &mut HyperLogLog) -> u64 {
        self.runs.iter().map(|run| run.add_keys_to(sketch)).sum()
    }

    /// The approximate number of keys that have a version in some table.
    pub fn estimate_distinct_keys(&self) -> f64 {
        let min_count = self.runs.iter().map(|run| run.totals.keys).max().unwrap_or(0) as f64;
        let max_count = self.compute_totals().keys as f64;
        // The keys of one run are distinct, so its count is exact.
        if self.runs.len() <= 1 {
            return max_count;
        }
        let mut sketch = HyperLogLog::default();
        let unloaded_count = self.add_keys_to(&mut sketch);
        (sketch.estimate() + unloaded_count as f64).clamp(min_count, max_count)
    }

    /// The approximate size of the versions that newer versions in the tables hide.
    pub fn estimate_overwritten_bytes(&self) -> u64 {
        let TableTotals { entries, file_bytes, .. } = self.compute_totals();
        let overwritten_count = entries as f64 - self.estimate_distinct_keys();
        (file_bytes as f64 * overwritten_count / entries.max(1) as f64) as u64
    }
}
