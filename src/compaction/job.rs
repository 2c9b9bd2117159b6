//! Running one job of a compaction (LevelDB's `DoCompactionWork`), or one keyspace's part of a flush
//! (`WriteLevel0Table`). Neither installs its result.

use std::sync::Arc;

use super::compaction_iterator::{CompactionIterator, DropRules, KeptEntry};
use super::filter_bits_allocator::FilterBitsAllocator;
use super::output_writer::OutputWriter;
use super::plan::{Action, Input, aggregate_range_tombstones, group_by_run};
use super::{BlobInput, CompactionPlan, OutputContext};
use crate::base::key::SequenceNumber;
use crate::base::key_range::KeySpan;
use crate::base::range_tombstone::{RangeTombstone, RangeTombstoneSet};
use crate::iterator::{
    InternalIterator, MergeChild, MergingIterator, RangeTombstoneAggregator, SourceAge,
    VersionFilter,
};
use crate::memtable::FlushInput;
use crate::util::error::Result;
use crate::version::{FileMetadata, RunIterator, SnapshotStripes, Tree, VersionEdit};

/// Writes `input` as tables for a new run that is newer than all of `tree`.
pub(crate) fn write_level0_run(
    input: FlushInput,
    blob_input: &BlobInput,
    tree: &Tree,
    snapshots: &SnapshotStripes,
    context: &OutputContext,
) -> Result<Vec<Arc<FileMetadata>>> {
    let mut options = context.create_writer_options(&tree.keyspace);
    let mut allocator = FilterBitsAllocator::default();
    tree.runs.iter().for_each(|run| allocator.add_run(run.totals, run.files.len(), false));
    options.filter = allocator
        .choose_filter(tree.keyspace.settings, context.sizes, 0, || input.key_count as f64);

    let mut aggregator = RangeTombstoneAggregator::default();
    if !input.range_tombstones.is_empty() {
        let mut tombstones = Vec::new();
        RangeTombstone::append_copies(&input.range_tombstones, &mut tombstones)?;
        let tombstones = RangeTombstoneSet::new(tombstones);
        aggregator.add_source(0, Arc::new(tombstones), snapshots.get_smallest_snapshot());
    }
    let source = SourceAge { age: 0, max_sequence: SequenceNumber::NEVER };
    let children = Vec::from_iter(input.entries.map(|iterator| MergeChild { iterator, source }));
    let entries = MergingIterator::new(children, aggregator, VersionFilter::AllVersions);

    let rules = DropRules { snapshots, older_runs: &tree.runs, hash_seed: options.hash_seed };
    let writer = OutputWriter::new(
        context,
        options,
        blob_input,
        rules.select_range_tombstones(input.range_tombstones)?,
    );
    write_entries(CompactionIterator::new(entries, rules)?, &[], None, writer)
}

impl CompactionPlan {
    /// Runs the next job, and returns its edit. `tree` is current,
    /// and `snapshots` was read after it. The edit must be applied before the next job runs.
    pub fn run_next_job(
        &mut self,
        tree: &Tree,
        snapshots: &SnapshotStripes,
        context: &OutputContext,
    ) -> Result<VersionEdit> {
        let (inputs, end) = self.peek_job(context.sizes.get_job_bytes());
        let outputs = self.rewrite_inputs(&inputs, end.as_deref(), tree, snapshots, context)?;

        let (keyspace, output_run) = (self.keyspace, self.get_output_run());
        let (mut edit, mut trimmed) = (VersionEdit::default(), Vec::new());
        edit.add_files(keyspace, output_run, outputs);
        for input @ Input { run, file, action } in &inputs {
            if *action == Action::Move && *run == output_run {
                continue;
            }
            edit.delete_file(keyspace, *run, file.get_number());
            match (action, end.as_deref()) {
                (Action::Move, _) => edit.add_files(keyspace, output_run, [file.clone()]),
                (Action::Rewrite, Some(end)) if file.span.contains(end) => {
                    let file = Arc::new(file.trim_before(end));
                    edit.add_files(keyspace, *run, [file.clone()]);
                    trimmed.push(Input { file, ..input.clone() });
                }
                (Action::Rewrite | Action::Drop, _) => {}
            }
        }
        self.advance_past(inputs.len(), trimmed);
        Ok(edit)
    }

    /// Merges the keys before `end` of the inputs that are to be rewritten.
    fn rewrite_inputs(
        &mut self,
        inputs: &[Input],
        end: Option<&[u8]>,
        tree: &Tree,
        snapshots: &SnapshotStripes,
        context: &OutputContext,
    ) -> Result<Vec<Arc<FileMetadata>>> {
        let runs = group_by_run(inputs.iter().filter(|input| input.action == Action::Rewrite));
        if runs.is_empty() {
            return Ok(Vec::new());
        }
        let mut options = context.create_writer_options(&tree.keyspace);
        options.filter = self.choose_filter(tree, context.sizes);
        options.repair_hints.level = self.get_output_run().level;
        let job_span = KeySpan { start: Vec::new(), end: end.map(Vec::from) };
        let mut range_tombstones = Vec::new();
        for file in runs.iter().flat_map(|run| &run.files) {
            let ancestor = file.load_table()?.table.properties.repair_hints.oldest_ancestor;
            options.repair_hints.oldest_ancestor =
                options.repair_hints.oldest_ancestor.min(ancestor);
            if let Some(tombstones) = file.load_range_tombstones()? {
                let bounds = file.span.intersect(&job_span);
                RangeTombstone::append_truncated(
                    tombstones.iter(),
                    &bounds,
                    &mut range_tombstones,
                )?;
            }
        }

        let filter = VersionFilter::AllVersions;
        let children = runs.iter().enumerate();
        let children =
            children.filter_map(|(age, run)| RunIterator::new_child(run, age, filter, &None));
        let aggregator = aggregate_range_tombstones(&runs, snapshots.get_smallest_snapshot());
        let entries = MergingIterator::new(children.collect(), aggregator, filter);

        let older_runs = tree.get_older_runs(self.get_output_run());
        let rules = DropRules { snapshots, older_runs, hash_seed: options.hash_seed };
        let blob_input = self.select_blob_input(&runs, context.sizes);
        let writer = OutputWriter::new(
            context,
            options,
            &blob_input,
            rules.select_range_tombstones(range_tombstones)?,
        );
        // An output table must not span a moved table, which joins the same run.
        let moved = inputs.iter().filter(|input| input.action == Action::Move);
        let split_keys: Vec<&[u8]> = moved.map(|input| &input.file.span.start[..]).collect();
        write_entries(CompactionIterator::new(entries, rules)?, &split_keys, end, writer)
    }
}

/// Writes the entries before `end`, starting a new table at each of the ascending `split_keys`.
fn write_entries(
    mut entries: CompactionIterator<'_, impl InternalIterator>,
    mut split_keys: &[&[u8]],
    end: Option<&[u8]>,
    mut writer: OutputWriter<'_>,
) -> Result<Vec<Arc<FileMetadata>>> {
    while let Some(KeptEntry { entry, input_sequence, superseded_at }) = entries.next_entry(end)? {
        while let [split_key, later_keys @ ..] = split_keys
            && *split_key <= entry.key
        {
            writer.split_before(split_key)?;
            split_keys = later_keys;
        }
        writer.add_entry(entry, superseded_at, input_sequence)?;
    }
    for split_key in split_keys {
        writer.split_before(split_key)?;
    }
    writer.finish()
}
