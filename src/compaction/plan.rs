//! What a compaction does with each input table, and how it is divided into jobs (LevelDB's
//! `Compaction`).
//!
//! LevelDB keeps a compaction small by choosing few inputs. That cannot bound a merge of whole runs,
//! so here a compaction of any size proceeds in key order, one job at a time. A job ends at a key,
//! and its edit trims the input tables that extend past that key. The tree is valid after every
//! job, so a compaction can be paused or abandoned there, and its inputs free their space as it goes.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::filter_bits_allocator::FilterBitsAllocator;
use super::selection::Reservation;
use super::{BlobInput, InputSelection, TargetSizes};
use crate::base::key::{KeyspaceId, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::fs::FileNumber;
use crate::iterator::{RangeTombstoneAggregator, SourceAge};
use crate::options::settings::Filter;
use crate::sketch::HyperLogLog;
use crate::version::{FileMetadata, Run, RunId, TableTotals, Tree};

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Action {
    /// Range tombstones that every reader sees hide the whole table, so it is deleted unread.
    Drop,
    /// The table overlaps nothing, so it joins the output run unread (LevelDB's trivial move).
    Move,
    Rewrite,
}

#[derive(Clone)]
pub(super) struct Input {
    pub run: RunId,
    pub file: Arc<FileMetadata>,
    pub action: Action,
}

pub(crate) struct CompactionPlan {
    pub(super) keyspace: KeyspaceId,
    /// Its span shrinks as jobs finish.
    pub(super) reservation: Reservation,
    /// The inputs that no job has consumed, by start key.
    inputs: VecDeque<Input>,
    /// Chosen by the first job that writes a table.
    filter: Option<Filter>,
    /// The blob files whose values the rewritten tables copy.
    pub(super) collected_files: BTreeSet<FileNumber>,
    /// See [`BlobInput::applies_blob_settings`].
    pub(super) applies_blob_settings: bool,
}

impl CompactionPlan {
    /// Every reader sees the writes up to `smallest_snapshot`. `None` if no table is selected.
    pub fn new(
        selection: &InputSelection<'_>,
        sizes: TargetSizes,
        smallest_snapshot: SequenceNumber,
    ) -> Option<Self> {
        let reservation = selection.get_reservation()?;
        let mut inputs = Vec::new();
        for (run, files) in selection.iter_runs() {
            inputs.extend(files.iter().map(|file| Input {
                run,
                file: file.clone(),
                action: Action::Rewrite,
            }));
        }
        mark_dropped_inputs(&mut inputs, smallest_snapshot);
        inputs.sort_by(|a, b| a.file.span.start.cmp(&b.file.span.start));
        if !selection.rewrites_all {
            mark_moved_inputs(&mut inputs, sizes);
        }
        let keyspace = selection.tree.keyspace.id;
        Some(Self {
            keyspace,
            reservation,
            inputs: inputs.into(),
            filter: None,
            collected_files: BTreeSet::new(),
            applies_blob_settings: false,
        })
    }

    pub fn is_finished(&self) -> bool {
        self.inputs.is_empty()
    }

    pub(super) fn get_remaining_bytes(&self) -> u64 {
        self.iter_rewritten_files().map(|file| file.totals.raw_bytes).sum()
    }

    pub(super) fn get_output_run(&self) -> RunId {
        *self.reservation.runs.end()
    }

    pub(super) fn iter_rewritten_files(&self) -> impl Iterator<Item = &Arc<FileMetadata>> {
        self.inputs.iter().filter(|input| input.action == Action::Rewrite).map(|input| &input.file)
    }

    /// The blob files that the inputs of the next job point into.
    pub(super) fn list_next_blob_files(&self, sizes: TargetSizes) -> BTreeSet<FileNumber> {
        let (inputs, _) = self.peek_job(sizes.get_job_bytes());
        FileMetadata::list_blob_files(inputs.iter().map(|input| &input.file))
    }

    /// The blob files of a job that rewrites `runs`. It also collects the small ones if there are
    /// several, so that frequent flushes do not leave many.
    pub(super) fn select_blob_input(&self, runs: &[Arc<Run>], sizes: TargetSizes) -> BlobInput {
        let mut input = BlobInput {
            collected_files: self.collected_files.clone(),
            applies_blob_settings: self.applies_blob_settings,
            ..BlobInput::default()
        };
        for reference in
            runs.iter().flat_map(|run| &run.files).flat_map(|file| &file.blob_references)
        {
            input.files.add_reference(reference);
        }
        let files = input.files.iter().map(|reference| &reference.file);
        let small_files: Vec<_> = files
            .filter(|file| sizes.is_small_file(file.file_size))
            .map(|file| file.number)
            .collect();
        if small_files.len() > 1 {
            input.collected_files.extend(small_files);
        }
        input
    }

    /// The inputs of the next job, and the key at which it ends. The job rewrites about
    /// `job_bytes` of whole tables, and at most one more table from each run.
    pub(super) fn peek_job(&self, job_bytes: u64) -> (Vec<Input>, Option<Vec<u8>>) {
        let (mut inputs, mut unfinished) = (Vec::new(), Vec::<&FileMetadata>::new());
        let (mut finished_bytes, mut last_moved) = (0, None::<&FileMetadata>);
        for input in &self.inputs {
            let start = &input.file.span.start;
            for file in unfinished.extract_if(.., |file| file.span.ends_before(start)) {
                finished_bytes += file.totals.raw_bytes;
            }
            if finished_bytes >= job_bytes
                && last_moved.is_none_or(|file| file.span.ends_before(start))
            {
                return (inputs, Some(start.clone()));
            }
            match input.action {
                Action::Rewrite => unfinished.push(&input.file),
                Action::Move => last_moved = Some(&input.file),
                Action::Drop => {}
            }
            inputs.push(input.clone());
        }
        (inputs, None)
    }

    /// Replaces the first `consumed_count` inputs with their `trimmed` remainders.
    pub(super) fn advance_past(&mut self, consumed_count: usize, trimmed: Vec<Input>) {
        self.inputs.drain(..consumed_count);
        trimmed.into_iter().for_each(|input| self.inputs.push_front(input));
        if let Some(first) = self.inputs.front() {
            self.reservation.span.start.clone_from(&first.file.span.start);
        }
        // Once level 0 is empty its ordinals are reused, and those new runs must not count as reserved.
        if let Some(newest_run) = self.inputs.iter().map(|input| input.run).min() {
            self.reservation.runs = newest_run..=self.get_output_run();
        }
    }

    /// The filter of the output tables, with their share of the tree's filter memory.
    pub(super) fn choose_filter(&mut self, tree: &Tree, sizes: TargetSizes) -> Filter {
        if let Some(filter) = self.filter {
            return filter;
        }
        let mut allocator = FilterBitsAllocator::default();
        for run in &tree.runs {
            let inputs = self.inputs.iter().filter(|input| input.run == run.id);
            let mut kept = run.totals;
            kept -= inputs.clone().map(|input| input.file.totals).sum::<TableTotals>();
            let kept_count = run.files.len() - inputs.count();
            allocator.add_run(kept, kept_count, run.id == self.get_output_run());
        }
        let moved = self.inputs.iter().filter(|input| input.action == Action::Move);
        allocator.add_run(moved.clone().map(|input| input.file.totals).sum(), moved.count(), true);
        let level = self.get_output_run().level;
        let filter = allocator.choose_filter(tree.keyspace.settings, sizes, level, || {
            let mut sketch = HyperLogLog::default();
            let unloaded_count = Run::add_file_keys_to(self.iter_rewritten_files(), &mut sketch);
            sketch.estimate() + unloaded_count as f64
        });
        *self.filter.insert(filter)
    }
}

/// Groups `inputs` into runs, newest first.
pub(super) fn group_by_run<'a>(inputs: impl Iterator<Item = &'a Input>) -> Vec<Arc<Run>> {
    let mut inputs: Vec<_> = inputs.collect();
    inputs.sort_by_key(|input| input.run);
    let create_run = |inputs: &[&Input]| {
        Run::new(inputs[0].run, inputs.iter().map(|input| input.file.clone()).collect())
    };
    inputs.chunk_by(|a, b| a.run == b.run).filter_map(create_run).collect()
}

/// The range tombstones of `runs` that every reader sees.
pub(super) fn aggregate_range_tombstones(
    runs: &[Arc<Run>],
    smallest_snapshot: SequenceNumber,
) -> RangeTombstoneAggregator {
    let mut aggregator = RangeTombstoneAggregator::default();
    for (age, run) in runs.iter().enumerate() {
        if !run.get_files_with_range_tombstones().is_empty() {
            aggregator.add_source(age, run.clone(), smallest_snapshot);
        }
    }
    aggregator
}

fn mark_dropped_inputs(inputs: &mut [Input], smallest_snapshot: SequenceNumber) {
    if !inputs.iter().any(|input| input.file.has_range_tombstones()) {
        return;
    }
    let runs = group_by_run(inputs.iter());
    let mut aggregator = aggregate_range_tombstones(&runs, smallest_snapshot);
    for input in inputs {
        let age = runs.partition_point(|run| run.id < input.run);
        let source = SourceAge { age, max_sequence: input.file.max_sequence };
        // If a table cannot be loaded, the job that rewrites it reports the error.
        if aggregator.hides_span(&input.file.span, source).unwrap_or(false) {
            input.action = Action::Drop;
        }
    }
}

/// Moves each table that overlaps no other input's entries or range tombstones. Tables that are
/// small, trimmed or have range tombstones are always rewritten. `inputs` are sorted by start key.
fn mark_moved_inputs(inputs: &mut [Input], sizes: TargetSizes) {
    // The spans that the inputs occupy, each with the index of its input.
    let mut occupied: Vec<(&KeySpan, usize)> = Vec::new();
    for (index, Input { file, action, .. }) in inputs.iter().enumerate() {
        if *action == Action::Drop {
            continue;
        }
        if let Ok(Some(tombstones)) = file.load_range_tombstones() {
            let spans = tombstones.iter().map(|tombstone| &tombstone.span);
            occupied.extend(spans.chain(file.get_entry_span()).map(|span| (span, index)));
        } else {
            occupied.push((&file.span, index));
        }
    }
    occupied.sort_by_key(|(span, _)| &span.start);

    let mut moved_indexes = Vec::new();
    // Of the spans visited so far, the one that ends last.
    let mut furthest: Option<&KeySpan> = None;
    for (position, &(span, index)) in occupied.iter().enumerate() {
        let next = occupied.get(position + 1).map(|(next, _)| *next);
        let is_isolated = furthest.into_iter().chain(next).all(|other| !other.overlaps(span));
        let file = &inputs[index].file;
        if is_isolated
            && !(file.has_range_tombstones() || file.is_trimmed || sizes.is_small_table(file))
        {
            moved_indexes.push(index);
        }
        if furthest
            .is_none_or(|furthest| span.end.as_ref().is_none_or(|end| furthest.ends_before(end)))
        {
            furthest = Some(span);
        }
    }
    moved_indexes.into_iter().for_each(|index| inputs[index].action = Action::Move);
}
