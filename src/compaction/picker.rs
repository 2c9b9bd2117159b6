//! Choosing the next compaction of one tree (LevelDB's `PickCompaction`).
//!
//! Rewrites cost writers, and runs cost readers. So under write load the picker does only what keeps
//! the tree's shape bounded, and when writes stop it merges down, further if reads would gain.
//! Every rule rewrites at most a fixed multiple of the bytes that it moves or frees. That keeps
//! compaction proportional to what was written, however long the database is read or left idle.

use std::ops::Range;
use std::sync::Arc;

use super::selection::Reservation;
use super::{CompactionPlan, InputSelection, TargetSizes};
use crate::base::key::SequenceNumber;
use crate::base::key_range::KeySpan;
use crate::options::settings::Compaction;
use crate::version::{
    FileMetadata, LEVEL0_SLOWDOWN_TRIGGER, LEVEL0_STOP_TRIGGER, Run, RunId, Tree, Version,
};

/// This many runs of level 0 are merged with each other if merging into level 1 costs too much.
const MIN_INTRA_LEVEL0_RUNS: usize = 4;
/// While a level cannot move down, its unreserved runs are merged once there are this many.
const MIN_BLOCKED_RUNS: usize = 8;
/// A run is worth merging into one that is up to this many times its size.
const SIMILAR_SIZE_RATIO: u64 = 4;
/// Dropping one tombstone or old version is worth rewriting this many entries.
const ENTRIES_PER_GARBAGE_ENTRY: u64 = 16;
/// A table is a candidate once one in this many of its entries is a tombstone or an old version.
const CANDIDATE_ENTRIES_PER_GARBAGE_ENTRY: u64 = 4;
/// Freeing one byte under a range tombstone is worth rewriting this many.
const BYTES_PER_FREED_BYTE: u64 = 8;
/// Dropping the range tombstone itself, which slows reads, counts as freeing this many bytes.
const BYTES_PER_RANGE_TOMBSTONE: u64 = 4096;

/// One wasted block read costs about as much as compacting this many bytes, as in LevelDB.
const BYTES_PER_WASTED_SEARCH: u64 = 16 << 10;
/// However much reads would gain, a merge rewrites at most this many bytes for each that it moves.
/// That lets one flush, which is smaller than its write buffer, join a full level 1.
const MAX_BYTES_PER_MOVED_BYTE: u64 = 32;

#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum WriteLoad {
    /// A memtable has filled, or was filling fast, in the last second or two.
    Busy,
    Idle,
}

pub(super) struct Picker<'a> {
    /// The version that `tree` is from.
    pub version: &'a Version,
    pub tree: &'a Tree,
    pub sizes: TargetSizes,
    pub load: WriteLoad,
    pub smallest_snapshot: SequenceNumber,
    /// Those of the tree's compactions in progress.
    pub reservations: &'a [Reservation],
}

impl<'a> Picker<'a> {
    /// The most urgent compaction that can start now, if any.
    pub fn pick_compaction(&self) -> Option<CompactionPlan> {
        if let Some(flush_keys) = self.sizes.parameters.whole_level_flush_keys {
            return self.pick_whole_levels(flush_keys);
        }
        let for_shape = match self.tree.keyspace.settings.compaction {
            Compaction::Manual => return None,
            Compaction::Leveled => self.pick_leveled(),
            Compaction::Tiered { runs_per_level } => self.pick_tiered(runs_per_level.into()),
        };
        for_shape
            .or_else(|| self.pick_for_overwrites())
            .or_else(|| self.pick_for_range_tombstones())
            .or_else(|| self.pick_for_garbage())
            .or_else(|| self.pick_for_hidden_blobs())
            .or_else(|| self.pick_for_blob_garbage())
            .or_else(|| self.pick_for_wasted_searches())
    }

    /// A compaction that reduces the number of runs in level 0, if one can start now.
    pub fn pick_for_level0(&self) -> Option<CompactionPlan> {
        let runs = 0..self.tree.count_level0_runs();
        match self.tree.keyspace.settings.compaction {
            Compaction::Leveled => self.pick_level0(),
            Compaction::Tiered { .. } if !runs.is_empty() => self.plan_tier_merge(runs),
            Compaction::Tiered { .. } | Compaction::Manual => None,
        }
    }

    /// `None` if `selection` overlaps a compaction in progress, or would read a corrupt table.
    pub(super) fn create_plan(&self, selection: &InputSelection<'_>) -> Option<CompactionPlan> {
        let reservation = selection.get_reservation()?;
        if self.reservations.iter().any(|other| other.overlaps(&reservation)) {
            return None;
        }
        let plan = CompactionPlan::new(selection, self.sizes, self.smallest_snapshot)?;
        let reads_corrupt_table = plan.iter_rewritten_files().any(|file| is_corrupt(file));
        (!reads_corrupt_table).then_some(plan)
    }

    /// The indexes of the runs of each level that has any.
    fn iter_levels(&self) -> impl Iterator<Item = Range<usize>> {
        self.tree.runs.chunk_by(|a, b| a.id.level == b.id.level).scan(0, |end, runs| {
            *end += runs.len();
            Some(*end - runs.len()..*end)
        })
    }

    /// Plans a merge of whole `runs` into the oldest of them.
    fn plan_run_merge(&self, runs: Range<usize>) -> Option<CompactionPlan> {
        let output_run = self.tree.runs[runs.end - 1].id;
        self.create_plan(&InputSelection::new(self.tree, runs, KeySpan::default(), output_run))
    }

    /// The id of a new run in the level after that of `run`. In the last level, it is `run` itself.
    fn create_next_level_id(&self, run: RunId) -> RunId {
        run.level.checked_add(1).map_or(run, |level| self.tree.create_run_id(level))
    }

    fn pick_tiered(&self, runs_per_level: usize) -> Option<CompactionPlan> {
        self.iter_levels()
            .filter(|runs| runs.len() >= runs_per_level)
            .find_map(|runs| self.plan_tier_merge(runs))
    }

    /// Plans a merge of `runs`, which end their level, into a new run of the next level.
    fn plan_tier_merge(&self, runs: Range<usize>) -> Option<CompactionPlan> {
        let output_run = self.create_next_level_id(self.tree.runs[runs.end - 1].id);
        let selection =
            InputSelection::new(self.tree, runs.clone(), KeySpan::default(), output_run);
        self.create_plan(&selection).or_else(|| self.pick_while_blocked(runs))
    }

    /// The textbook policy, for `siftdb::lab`. A flush and all the full levels after it are merged in
    /// one step into the next level: into its run under leveling, and into a new run under tiering.
    fn pick_whole_levels(&self, flush_keys: f64) -> Option<CompactionPlan> {
        let is_leveled = self.tree.keyspace.settings.compaction == Compaction::Leveled;
        let size_ratio = self.sizes.parameters.level_size_ratio as f64;
        let (mut key_count, mut overflow_end) = (0, None);
        for (index, run) in self.tree.runs.iter().enumerate() {
            key_count += run.totals.keys;
            let flush_count = (key_count as f64 / flush_keys).round();
            if flush_count >= size_ratio.powi(i32::from(run.id.level) + 1) {
                overflow_end = Some(index + 1);
            }
        }
        match (overflow_end, self.tree.count_level0_runs()) {
            (Some(end), _) if is_leveled => {
                self.create_plan(&self.select_push_down(0..end, KeySpan::default()))
            }
            (Some(end), _) => self.plan_tier_merge(0..end),
            (None, run_count @ 2..) if is_leveled => self.plan_run_merge(0..run_count),
            (None, _) => None,
        }
    }

    /// An overfull level comes before level 0, because merging into it would make it more expensive
    /// still. But level 0 comes first once it is about to delay writes.
    fn pick_leveled(&self) -> Option<CompactionPlan> {
        if self.tree.count_level0_runs() >= LEVEL0_SLOWDOWN_TRIGGER
            && let Some(plan) = self.pick_level0()
        {
            return Some(plan);
        }
        for runs in self.iter_levels() {
            let run = &self.tree.runs[runs.start];
            let plan = match (run.id.level, runs.len()) {
                (0, _) => None,
                (level, 1) if run.totals.raw_bytes <= self.sizes.get_level_bytes(level) => None,
                (_, 1) => self.pick_least_overlapping_table(runs.start),
                // Tiered compaction left several runs here before the setting was changed.
                _ => self.plan_run_merge(runs),
            };
            if plan.is_some() {
                return plan;
            }
        }
        self.pick_level0()
    }

    /// Plans to push down the table of run `run_index` that overlaps the least for its size.
    fn pick_least_overlapping_table(&self, run_index: usize) -> Option<CompactionPlan> {
        let mut candidates = Vec::new();
        for file in &self.tree.runs[run_index].files {
            let selection = self.select_push_down(run_index..run_index + 1, file.span.clone());
            let cost = selection.compute_totals().raw_bytes as f64 / file.totals.raw_bytes as f64;
            candidates.push((cost, selection));
        }
        candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
        candidates.iter().find_map(|(_, selection)| self.create_plan(selection))
    }

    /// Selects a merge of `span` of `runs`, which end their level, into the next level.
    fn select_push_down(&self, runs: Range<usize>, span: KeySpan) -> InputSelection<'a> {
        let new_run = self.create_next_level_id(self.tree.runs[runs.end - 1].id);
        match self.tree.runs.get(runs.end).filter(|next| next.id.level == new_run.level) {
            Some(next) => InputSelection::new(self.tree, runs.start..runs.end + 1, span, next.id)
                .with_small_neighbors(self.sizes),
            None => InputSelection::new(self.tree, runs, span, new_run),
        }
    }

    fn pick_level0(&self) -> Option<CompactionPlan> {
        let runs = &self.tree.runs[..self.tree.count_level0_runs()];
        let is_full = runs.len() >= self.sizes.parameters.level0_trigger;
        if self.load == WriteLoad::Busy && !is_full {
            return None;
        }
        let spans: Vec<_> = runs.iter().map(|run| run.get_span()).collect();
        let push_down = self.select_push_down(0..runs.len(), KeySpan::compute_hull(&spans)?);
        // Merge into level 1 only if that rewrites at most `max_ratio` times `level0_bytes` of it.
        let max_ratio = if is_full { SIMILAR_SIZE_RATIO } else { 1 };
        let level0_bytes: u64 = runs.iter().map(|run| run.totals.raw_bytes).sum();
        if push_down.compute_totals().raw_bytes <= level0_bytes * (1 + max_ratio) {
            return self.create_plan(&push_down).or_else(|| self.pick_while_blocked(0..runs.len()));
        }
        if runs.len() < MIN_INTRA_LEVEL0_RUNS {
            return None;
        }
        self.pick_similar_runs(0..runs.len(), is_full)
    }

    /// Keeps the number of `runs` bounded while a long compaction or a corrupt table keeps them from
    /// moving to the next level.
    fn pick_while_blocked(&self, runs: Range<usize>) -> Option<CompactionPlan> {
        let unreserved_count =
            self.tree.runs[runs.clone()].iter().filter(|run| !self.is_reserved(run)).count();
        let is_due = runs.len() >= LEVEL0_SLOWDOWN_TRIGGER
            && (unreserved_count >= MIN_BLOCKED_RUNS || runs.len() >= LEVEL0_STOP_TRIGGER);
        if is_due { self.pick_similar_runs(runs, true) } else { None }
    }

    fn is_reserved(&self, run: &Run) -> bool {
        self.reservations.iter().any(|other| other.runs.contains(&run.id))
    }

    /// Plans a merge of consecutive runs of similar size within `runs`, or if `is_urgent` any two.
    fn pick_similar_runs(&self, runs: Range<usize>, is_urgent: bool) -> Option<CompactionPlan> {
        let get_size = |run: &Arc<Run>| {
            let is_available =
                !self.is_reserved(run) && !run.files.iter().any(|file| is_corrupt(file));
            is_available.then_some(run.totals.raw_bytes)
        };
        let sizes: Vec<Option<u64>> = self.tree.runs[..runs.end].iter().map(get_size).collect();
        let similar = runs.clone().map(|first| find_similar_runs(&sizes, first));
        let pairs = (runs.start..runs.end - 1).filter(|_| is_urgent).map(|first| first..first + 2);
        similar
            .chain(pairs)
            .filter(|runs| runs.len() > 1)
            .find_map(|runs| self.plan_run_merge(runs))
    }

    /// Plans a merge of all runs once newer runs shadow most of their keys.
    fn pick_for_overwrites(&self) -> Option<CompactionPlan> {
        let max_copies = if self.load == WriteLoad::Busy { 3.9 } else { 1.9 };
        let stored_keys = self.tree.compute_totals().keys as f64;
        // The largest run's keys are distinct. That usually decides without loading any sketch.
        let largest_run_keys = self.tree.runs.iter().map(|run| run.totals.keys).max()? as f64;
        if stored_keys <= largest_run_keys * max_copies
            || stored_keys <= self.tree.estimate_distinct_keys() * max_copies
        {
            return None;
        }
        self.create_plan(&InputSelection::to_last_run(self.tree, 0, KeySpan::default())?)
    }

    /// Plans a merge of a run's tables with range tombstones into the last run: all of them, or else the one
    /// that frees the most.
    fn pick_for_range_tombstones(&self) -> Option<CompactionPlan> {
        for (run_index, run) in self.tree.runs.iter().enumerate() {
            let mut candidates = Vec::new();
            for file in run.get_files_with_range_tombstones() {
                let freed_bytes = self.estimate_freed_bytes(run_index, file);
                candidates.extend((freed_bytes > 0).then_some((freed_bytes, &file.span)));
            }
            let Some(&best) = candidates.iter().max_by_key(|(freed_bytes, _)| freed_bytes) else {
                continue;
            };
            for files in [&candidates[..], &[best]] {
                let span = KeySpan::compute_hull(files.iter().map(|(_, span)| *span))?;
                let freed_bytes =
                    files.iter().map(|(bytes, _)| *bytes).fold(0, u64::saturating_add);
                if let Some(plan) =
                    self.create_plan(&InputSelection::to_last_run(self.tree, run_index, span)?)
                    && let rewritten =
                        plan.iter_rewritten_files().map(|file| file.totals.file_bytes)
                    && rewritten.sum::<u64>() <= freed_bytes.saturating_mul(BYTES_PER_FREED_BYTE)
                {
                    return Some(plan);
                }
            }
        }
        None
    }

    /// The bytes that the range tombstones of `file` hide from every reader.
    fn estimate_freed_bytes(&self, run_index: usize, file: &FileMetadata) -> u64 {
        let Ok(Some(tombstones)) = file.load_range_tombstones() else { return 0 };
        let mut freed_bytes = 0u64;
        for tombstone in tombstones.iter().take_while(|t| t.sequence <= self.smallest_snapshot) {
            let span = tombstone.span.intersect(&file.span);
            if span.is_empty() {
                continue;
            }
            // A tombstone that still has its sequence number may hide entries of its own run too.
            let first_run = run_index + usize::from(tombstone.sequence == SequenceNumber::ZERO);
            let hidden = self.tree.runs[first_run..].iter().map(|run| run.estimate_size(&span));
            freed_bytes =
                freed_bytes.saturating_add(hidden.sum::<u64>() + BYTES_PER_RANGE_TOMBSTONE);
        }
        freed_bytes
    }

    /// When idle, plans a merge of a table with many tombstones or old versions into the last run.
    fn pick_for_garbage(&self) -> Option<CompactionPlan> {
        if self.load == WriteLoad::Busy {
            return None;
        }
        let count_droppable = |file: &FileMetadata| {
            if file.max_sequence <= self.smallest_snapshot {
                file.totals.count_garbage_entries()
            } else {
                0
            }
        };
        let runs = self.tree.runs.iter().enumerate();
        for (run_index, run) in runs.filter(|(_, run)| run.totals.count_garbage_entries() > 0) {
            for file in &run.files {
                if count_droppable(file) * CANDIDATE_ENTRIES_PER_GARBAGE_ENTRY
                    < file.totals.entries.max(1)
                {
                    continue;
                }
                let selection =
                    InputSelection::to_last_run(self.tree, run_index, file.span.clone())?;
                let inputs = selection.iter_runs().flat_map(|(_, files)| files);
                let droppable_count: u64 = inputs.map(|file| count_droppable(file)).sum();
                if selection.compute_totals().entries <= droppable_count * ENTRIES_PER_GARBAGE_ENTRY
                    && let Some(plan) = self.create_plan(&selection.with_all_rewritten())
                {
                    return Some(plan);
                }
            }
        }
        None
    }

    /// When idle, plans a merge of the newest runs once gets have lost as much time to them as the
    /// merge takes. LevelDB's seek compaction also charges for probes that read nothing.
    fn pick_for_wasted_searches(&self) -> Option<CompactionPlan> {
        if self.load == WriteLoad::Busy {
            return None;
        }
        let runs = &self.tree.runs;
        let searches_per_run = self.tree.get_wasted_search_count() / runs.len().max(1) as u64;
        let budget_bytes_per_run = searches_per_run.saturating_mul(BYTES_PER_WASTED_SEARCH);
        (1..runs.len()).rev().find_map(|last| {
            let moved_bytes: u64 = runs[..last].iter().map(|run| run.totals.raw_bytes).sum();
            let total_bytes = moved_bytes + runs[last].totals.raw_bytes;
            // The merge eliminates `last` runs.
            let is_due = total_bytes < budget_bytes_per_run.saturating_mul(last as u64)
                && total_bytes <= moved_bytes.saturating_mul(MAX_BYTES_PER_MOVED_BYTE);
            if is_due { self.plan_run_merge(0..last + 1) } else { None }
        })
    }
}

fn is_corrupt(file: &FileMetadata) -> bool {
    file.handle.corruption.get().is_some()
}

/// The runs from `first` on, while each is available and not much larger than the sum before it.
fn find_similar_runs(sizes: &[Option<u64>], first: usize) -> Range<usize> {
    let (mut end, mut total) = (first, 0);
    while let Some(&Some(size)) = sizes.get(end)
        && (end == first || size <= total * SIMILAR_SIZE_RATIO)
    {
        (end, total) = (end + 1, total + size);
    }
    first..end
}
