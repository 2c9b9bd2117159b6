//! The tables that a compaction takes as input (LevelDB's `SetupOtherInputs`).

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::TargetSizes;
use crate::base::key_range::KeySpan;
use crate::version::{FileMetadata, RunId, TableTotals, Tree};

/// Tables of consecutive runs, to be merged into the oldest of those runs or a new run after it.
pub(crate) struct InputSelection<'a> {
    pub(super) tree: &'a Tree,
    /// Indexes into the tree's runs.
    runs: Range<usize>,
    /// For each of those runs, indexes into its files.
    files: Vec<Range<usize>>,
    pub(super) output_run: RunId,
    /// Whether tables that overlap nothing are rewritten too, to drop their obsolete entries.
    pub(super) rewrites_all: bool,
}

impl<'a> InputSelection<'a> {
    /// Selects the tables of `runs` that overlap `span`.
    ///
    /// Entries move down past older runs, so each run must contribute every table that overlaps
    /// what the newer runs contributed. Otherwise an old version would end up above a newer one.
    pub(super) fn new(
        tree: &'a Tree,
        runs: Range<usize>,
        mut span: KeySpan,
        output_run: RunId,
    ) -> Self {
        assert!(tree.runs[runs.end - 1].id <= output_run);
        assert!(tree.runs.get(runs.end).is_none_or(|older| output_run < older.id));
        let mut files = Vec::new();
        for run in &tree.runs[runs.clone()] {
            let range = run.find_overlapping_range(&span);
            let selected = &run.files[range.clone()];
            for file in selected.first().into_iter().chain(selected.last()) {
                span.extend_to_cover(&file.span);
            }
            files.push(range);
        }
        Self { tree, runs, files, output_run, rewrites_all: false }
    }

    /// Merges `span` of the runs from `first_run` on into the oldest run, which leaves level 0.
    /// `None` if the tree or `span` is empty.
    pub fn to_last_run(tree: &'a Tree, first_run: usize, span: KeySpan) -> Option<Self> {
        let last_run = tree.runs.last().filter(|_| !span.is_empty())?.id;
        let output_run = if last_run.level == 0 { tree.create_run_id(1) } else { last_run };
        Some(Self::new(tree, first_run..tree.runs.len(), span, output_run))
    }

    /// In the last run, this drops every tombstone and old version that no snapshot needs.
    pub fn with_all_rewritten(self) -> Self {
        Self { rewrites_all: true, ..self }
    }

    /// Also selects a small table that is adjacent to the inputs in the oldest run, so that
    /// appending in small steps does not leave many small tables.
    pub(super) fn with_small_neighbors(mut self, sizes: TargetSizes) -> Self {
        let files = &self.tree.runs[self.runs.end - 1].files;
        let is_small =
            |index: usize| files.get(index).is_some_and(|file| sizes.is_small_table(file));
        let range = &mut self.files[self.runs.len() - 1];
        range.start -= usize::from(is_small(range.start.wrapping_sub(1)));
        range.end += usize::from(is_small(range.end));
        self
    }

    /// Each selected run, newest first, with its selected tables.
    pub(super) fn iter_runs(&self) -> impl Iterator<Item = (RunId, &'a [Arc<FileMetadata>])> {
        let runs = self.tree.runs[self.runs.clone()].iter();
        runs.zip(&self.files).map(|(run, range)| (run.id, &run.files[range.clone()]))
    }

    pub(super) fn compute_totals(&self) -> TableTotals {
        self.iter_runs().flat_map(|(_, files)| files).map(|file| file.totals).sum()
    }

    /// `None` if no table is selected.
    pub(super) fn get_reservation(&self) -> Option<Reservation> {
        let outer_files =
            self.iter_runs().flat_map(|(_, files)| files.first().into_iter().chain(files.last()));
        let span = KeySpan::compute_hull(outer_files.map(|file| &file.span))?;
        Some(Reservation { runs: self.tree.runs[self.runs.start].id..=self.output_run, span })
    }
}

/// The part of a tree that one compaction reads and writes: a span of keys in an interval of runs.
/// Compactions whose reservations do not overlap can run at once, and finish in any order.
#[derive(Clone)]
pub(super) struct Reservation {
    pub runs: RangeInclusive<RunId>,
    pub span: KeySpan,
}

impl Reservation {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.runs.start() <= other.runs.end()
            && other.runs.start() <= self.runs.end()
            && self.span.overlaps(&other.span)
    }
}
