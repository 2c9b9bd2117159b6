//! The picker's rules that free space in blob files. It takes two steps:
//!
//! 1. A merge of the tables drops the pointers that newer entries hide. A blob file that loses all
//!    its pointers is deleted unread.
//! 2. Garbage collection copies the remaining values of the files that have lost enough, in key
//!    order, by rewriting the tables that point to them.

use std::collections::BTreeMap;

use super::picker::Picker;
use super::{CompactionPlan, InputSelection, WriteLoad};
use crate::base::key_range::KeySpan;
use crate::base::statistics::ReadStats;
use crate::fs::FileNumber;
use crate::util::error::Result;
use crate::version::{BlobReference, FileMetadata, TableTotals, Version};

/// The hidden share of a tree's values is estimated from up to this many of their bytes.
const MAX_SAMPLE_COUNT: u64 = 128;
/// The runs are merged once this share is hidden: under write load, and when idle.
const MIN_HIDDEN_FRACTION_BUSY: f64 = 0.25;
const MIN_HIDDEN_FRACTION_IDLE: f64 = 0.03;
/// Freeing one byte of blob files is worth rewriting this many bytes of tables.
const TABLE_BYTES_PER_FREED_BYTE: u64 = 8;

/// A file with this share of garbage is cheap enough to collect whenever the database is idle.
const IDLE_GARBAGE_FRACTION: f64 = 0.75;
/// A manual compaction collects every file with this share.
pub(super) const MANUAL_GARBAGE_FRACTION: f64 = 0.0625;

impl WriteLoad {
    /// The garbage that all blob files may keep, for each live byte. Waiting lets more of a file's
    /// values become garbage, so that fewer are copied.
    fn get_max_garbage_ratio(self) -> f64 {
        match self {
            Self::Busy => 2.0,
            Self::Idle => 0.45,
        }
    }

    /// If all files together exceed that ratio, some file has at least this share of garbage.
    pub(super) fn get_min_garbage_fraction(self) -> f64 {
        self.get_max_garbage_ratio() / (1.0 + self.get_max_garbage_ratio())
    }
}

/// The garbage in all blob files beyond what `load` allows.
pub(super) fn compute_excess_garbage_bytes(version: &Version, load: WriteLoad) -> u64 {
    let max_bytes = version.totals.blob_bytes as f64 * load.get_max_garbage_ratio();
    version.blob_files.get_garbage_bytes().saturating_sub(max_bytes as u64)
}

/// Whether garbage collection can read a file, and `min_fraction` of it is garbage. `usage` is the
/// sum of all tables' references to the file.
pub(super) fn is_collectable(usage: &BlobReference, min_fraction: f64) -> bool {
    usage.file.corruption.get().is_none() && compute_garbage_fraction(usage) >= min_fraction
}

impl Picker<'_> {
    /// Step 1: plans a merge of all runs, if that should free more than it rewrites.
    pub(super) fn pick_for_hidden_blobs(&self) -> Option<CompactionPlan> {
        let totals = self.tree.compute_totals();
        let may_hide_values = self.tree.runs.len() > 1 || totals.entries > totals.keys;
        if !may_hide_values || totals.blob_bytes < totals.raw_bytes.max(1) {
            return None;
        }
        let min_fraction = match self.load {
            WriteLoad::Busy => MIN_HIDDEN_FRACTION_BUSY,
            WriteLoad::Idle => MIN_HIDDEN_FRACTION_IDLE,
        };
        // The plan comes first, because the estimate reads tables.
        let selection = InputSelection::to_last_run(self.tree, 0, KeySpan::default())?;
        let plan = self.create_plan(&selection.with_all_rewritten())?;
        let fraction = self.estimate_hidden_fraction(totals);
        let freed_bytes = fraction * totals.blob_bytes as f64;
        (fraction >= min_fraction && freed_bytes >= totals.raw_bytes as f64).then_some(plan)
    }

    /// Samples the bytes of the tree's values at equal distances. Counts of keys would not do, as a
    /// few values may have most of the bytes.
    fn estimate_hidden_fraction(&self, totals: TableTotals) -> f64 {
        let sample_count = totals.entries.clamp(1, MAX_SAMPLE_COUNT);
        let distance = totals.blob_bytes.div_ceil(sample_count);
        let (mut position, mut hidden_count) = (distance / 2, 0);
        for (run_index, run) in self.tree.runs.iter().enumerate() {
            for file in &run.files {
                while position < file.totals.blob_bytes {
                    // A read or a job that needs an unreadable table reports the error.
                    hidden_count +=
                        u64::from(self.is_value_hidden(run_index, file, position).unwrap_or(false));
                    position += distance;
                }
                position -= file.totals.blob_bytes;
            }
        }
        hidden_count as f64 / sample_count as f64
    }

    /// Whether a newer entry hides the value at `position` among those of `file`.
    fn is_value_hidden(
        &self,
        run_index: usize,
        file: &FileMetadata,
        position: u64,
    ) -> Result<bool> {
        let entry = file.load_table()?.table.find_blob_entry(position)?;
        let Some((key, superseded_at)) = entry.filter(|(key, _)| file.span.contains(key)) else {
            return Ok(false);
        };
        let hashed_key = self.version.hash_seed.hash_key(&key);
        for newer_file in
            self.tree.runs[..run_index].iter().filter_map(|run| run.find_entry_file(&key))
        {
            let (table, cost) = (newer_file.load_table()?, &mut ReadStats::default());
            if table.get(hashed_key, None, self.smallest_snapshot, cost, |_, _| Ok(()))?.is_some() {
                return Ok(true);
            }
        }
        Ok(superseded_at <= self.smallest_snapshot)
    }

    /// Step 2.
    pub(super) fn pick_for_blob_garbage(&self) -> Option<CompactionPlan> {
        let usages = self.select_collected_files();
        // Together, the files may need far more tables rewritten than each does alone.
        let single_files = usages.chunks(1).filter(|_| usages.len() > 1);
        std::iter::once(&usages[..])
            .chain(single_files)
            .find_map(|usages| self.plan_collection(usages))
    }

    /// Plans to copy the values that one run has in the files of `usages`, if that is worth its cost.
    fn plan_collection(&self, usages: &[&BlobReference]) -> Option<CompactionPlan> {
        if usages.is_empty() {
            return None;
        }
        let collected: BTreeMap<FileNumber, _> =
            usages.iter().map(|usage| (usage.file.number, usage)).collect();
        for (run_index, run) in self.tree.runs.iter().enumerate() {
            let (mut spans, mut freed_bytes) = (Vec::new(), 0.0);
            for file in &run.files {
                for reference in &file.blob_references {
                    if let Some(usage) = collected.get(&reference.file.number) {
                        let share = reference.live_bytes as f64 / usage.live_bytes as f64;
                        freed_bytes += share * usage.get_garbage_bytes() as f64;
                        spans.push(&file.span);
                    }
                }
            }
            let Some(span) = KeySpan::compute_hull(spans) else { continue };
            let selection = InputSelection::new(self.tree, run_index..run_index + 1, span, run.id);
            if selection.compute_totals().raw_bytes
                <= (freed_bytes as u64).saturating_mul(TABLE_BYTES_PER_FREED_BYTE)
                && let Some(mut plan) = self.create_plan(&selection.with_all_rewritten())
            {
                plan.collected_files = collected.into_keys().collect();
                return Some(plan);
            }
        }
        None
    }

    /// The tree's blob files with the most garbage, as many as bring the database within its limit.
    /// They hold at most about one job's bytes, or more if the tables that point to them are large.
    fn select_collected_files(&self) -> Vec<&BlobReference> {
        let blob_files = &self.version.blob_files;
        let mut excess_bytes = compute_excess_garbage_bytes(self.version, self.load);
        let needs_collection = |usage: &BlobReference, excess_bytes: u64| match self.load {
            load if excess_bytes > 0 => is_collectable(usage, load.get_min_garbage_fraction()),
            WriteLoad::Idle => is_collectable(usage, IDLE_GARBAGE_FRACTION),
            WriteLoad::Busy => false,
        };
        let tree_totals = self.tree.compute_totals();
        if tree_totals.blob_bytes == 0
            || !blob_files.iter().any(|usage| needs_collection(usage, excess_bytes))
        {
            return Vec::new();
        }
        let numbers = FileMetadata::list_blob_files(self.tree.iter_files());
        let mut candidates: Vec<_> =
            numbers.into_iter().filter_map(|number| blob_files.get(number)).collect();
        candidates
            .sort_by(|a, b| compute_garbage_fraction(b).total_cmp(&compute_garbage_fraction(a)));

        let max_bytes = self.sizes.get_job_bytes().max(tree_totals.raw_bytes);
        let (mut collected, mut live_bytes) = (Vec::new(), 0);
        for usage in candidates {
            if live_bytes < max_bytes && needs_collection(usage, excess_bytes) {
                live_bytes += usage.live_bytes;
                excess_bytes = excess_bytes.saturating_sub(usage.get_garbage_bytes());
                collected.push(usage);
            }
        }
        collected
    }
}

fn compute_garbage_fraction(usage: &BlobReference) -> f64 {
    usage.get_garbage_bytes() as f64 / (usage.get_garbage_bytes() + usage.live_bytes) as f64
}
