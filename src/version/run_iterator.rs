//! Iterating over a run, table by table (LevelDB's `LevelFileNumIterator` and two-level iterator).

use std::ops::Range;
use std::sync::Arc;

use super::Run;
use crate::base::key::Entry;
use crate::iterator::{
    Direction, EntrySummary, InternalIterator, MergeChild, PrefetchStage, ScanBounds, SourceAge,
    VersionFilter,
};
use crate::table::TableIterator;
use crate::util::error::Result;

pub(crate) struct RunIterator {
    run: Arc<Run>,
    /// The files that overlap the bounds. No other file is opened.
    file_range: Range<usize>,
    file_index: usize,
    version_filter: VersionFilter,
    pub table_iterator: TableIterator,
    seek_hint: SeekHint,
}

/// How far the prefetch stages have searched for the next seek's target.
#[derive(Clone, Copy, Default)]
enum SeekHint {
    #[default]
    None,
    /// The block for the start of the bounds, in case that is the next target.
    StartBlock(usize),
    Leaf {
        file_index: usize,
        leaf: usize,
    },
    Block {
        file_index: usize,
        block_index: usize,
    },
}

impl RunIterator {
    /// A child for a merging iterator in which the run has the given `age`. `None` if the run has
    /// nothing within `bounds`.
    #[inline]
    pub fn new_child(
        run: &Arc<Run>,
        age: usize,
        version_filter: VersionFilter,
        bounds: &ScanBounds,
    ) -> Option<MergeChild<Self>> {
        let file_range = match bounds {
            Some(bounds) => run.find_overlapping_range(bounds),
            None => 0..run.files.len(),
        };
        if file_range.is_empty() {
            return None;
        }
        let table_iterator = TableIterator::new(version_filter, bounds.clone());
        let iterator = Self {
            run: run.clone(),
            file_range,
            file_index: 0,
            version_filter,
            table_iterator,
            seek_hint: SeekHint::None,
        };
        Some(MergeChild { iterator, source: SourceAge { age, max_sequence: run.max_sequence } })
    }

    /// Saves a seek to the start of the bounds from searching the first file's index.
    #[inline]
    pub fn set_start_block(&mut self, block_index: Option<usize>) {
        self.seek_hint = block_index.map_or(SeekHint::None, SeekHint::StartBlock);
    }

    #[inline(never)]
    fn refill_batch(&mut self) -> Result<()> {
        self.table_iterator.refill_batch(self.run.files[self.file_index].load_table()?)?;
        if self.get_summary().is_some() {
            return Ok(());
        }
        let direction = self.table_iterator.get_direction();
        self.seek_files(direction.get_next_index(self.file_index), None, direction)
    }

    /// The index of the file in which a seek starts. It may be outside `file_range`.
    fn find_first_file(&self, target: Option<&[u8]>, direction: Direction) -> usize {
        let files = &self.run.files[self.file_range.clone()];
        let offset = match (target, direction) {
            (None, _) => direction.get_first_index(files.len()),
            (Some(target), Direction::Forward) => {
                files.partition_point(|file| file.span.ends_before(target))
            }
            (Some(target), Direction::Backward) => {
                files.partition_point(|file| &file.span.start[..] < target).wrapping_sub(1)
            }
        };
        self.file_range.start.wrapping_add(offset)
    }

    fn prefetch_index(&mut self, target: &[u8]) {
        if let SeekHint::StartBlock(block_index) = std::mem::take(&mut self.seek_hint)
            && self.table_iterator.get_bounds().is_some_and(|bounds| bounds.start == target)
        {
            self.seek_hint = SeekHint::Block { file_index: self.file_range.start, block_index };
            return;
        }
        let file_index = self.find_first_file(Some(target), Direction::Forward);
        if self.file_range.contains(&file_index)
            && let file = &self.run.files[file_index]
            && !file.span.starts_after(target)
            && file.is_within_entries(target)
            && let Some(table) = file.handle.get_loaded()
        {
            self.seek_hint = SeekHint::Leaf { file_index, leaf: table.find_index_leaf(target) };
        }
    }

    fn prefetch_block(&mut self, target: &[u8]) {
        let SeekHint::Leaf { file_index, leaf } = self.seek_hint else { return };
        let Some(table) = self.run.files[file_index].handle.get_loaded() else { return };
        let block_index = table.search_index_leaf(leaf, target);
        table.prefetch_block(block_index);
        // Most entries of a short scan come from the large runs, so it reaches their next block.
        // A scan of one prefix seldom does.
        if self.run.id.level > 0
            && block_index + 1 < table.get_block_count()
            && !self.table_iterator.observer.needs_false_positive_check
        {
            table.prefetch_block(block_index + 1);
        }
        self.seek_hint = SeekHint::Block { file_index, block_index };
    }

    /// Moves to the first entry from `target` in file `file_index`, or else in a following file.
    fn seek_files(
        &mut self,
        mut file_index: usize,
        mut target: Option<&[u8]>,
        direction: Direction,
    ) -> Result<()> {
        self.table_iterator.clear_batch();
        let seek_hint = std::mem::take(&mut self.seek_hint);
        while self.file_range.contains(&file_index) && self.get_summary().is_none() {
            let (file, target) = (&self.run.files[file_index], target.take());
            let is_too_new = matches!(self.version_filter, VersionFilter::VisibleAt(sequence) if sequence < file.min_sequence);
            if !is_too_new {
                self.file_index = file_index;
                let known_block = match seek_hint {
                    SeekHint::Block { file_index: hinted, block_index } if hinted == file_index => {
                        Some(block_index)
                    }
                    _ => None,
                };
                self.table_iterator.seek(file.load_table()?, target, known_block, direction)?;
            }
            file_index = direction.get_next_index(file_index);
        }
        Ok(())
    }
}

impl InternalIterator for RunIterator {
    fn seek(&mut self, target: Option<&[u8]>, direction: Direction) -> Result<()> {
        let file_index = match (self.seek_hint, target, direction) {
            (SeekHint::Block { file_index, .. }, Some(_), Direction::Forward) => file_index,
            _ => self.find_first_file(target, direction),
        };
        self.seek_files(file_index, target, direction)
    }

    fn prefetch(&mut self, target: &[u8], stage: PrefetchStage) {
        match stage {
            PrefetchStage::Index => self.prefetch_index(target),
            PrefetchStage::Block => self.prefetch_block(target),
        }
    }

    #[inline(always)]
    fn advance(&mut self) -> Result<()> {
        if self.table_iterator.advance_in_batch() { Ok(()) } else { self.refill_batch() }
    }

    #[inline(always)]
    fn advance_if(&mut self, predicate: impl FnOnce(EntrySummary) -> bool) -> bool {
        self.table_iterator.advance_if(predicate)
    }

    #[inline(always)]
    fn get_entry(&self) -> Option<Entry<'_>> {
        self.table_iterator.get_entry()
    }

    #[inline(always)]
    fn get_summary(&self) -> Option<EntrySummary> {
        self.table_iterator.get_summary()
    }

    fn get_skipped_count(&self) -> u64 {
        self.table_iterator.skipped_count
    }
}
