//! Bulk loading: entries go straight into tables, bypassing the WAL and the memtable (RocksDB's
//! `IngestExternalFile`).
//!
//! While keys ascend, they stream into one run. From the first key that does not, an external merge
//! sort takes over: a private memtable spills to scratch runs, which are merged at the end. The
//! result enters the database with one version edit, as the newest write.

use std::sync::Arc;

use super::Engine;
use crate::base::key::{KeyspaceId, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::compaction::{
    BlobInput, CompactionPlan, InputSelection, OutputContext, SortedRunWriter, write_level0_run,
};
use crate::memtable::{MemtableWriter, WriteSize};
use crate::options::Background;
use crate::options::settings::{Compression, Filter};
use crate::util::allocation::check_headroom;
use crate::util::error::Result;
use crate::version::{
    FileMetadata, KeyspaceDescriptor, Run, SnapshotStripes, Tree, TreeBuilder, VersionEdit,
};
use crate::wal::batch::Operation;

/// This many scratch runs of one level are merged into one of the next.
const SCRATCH_MERGE_FAN_IN: usize = 32;

/// Dropping it removes all its files.
pub(crate) struct BulkLoader {
    engine: Arc<Engine>,
    output: OutputContext,
    /// `Some` until the first key that is out of order.
    ascending: Option<SortedRunWriter>,
    unsorted: Option<MemtableWriter>,
    /// The runs with the keyspace's settings. At first, only that of the ascending keys.
    loaded: Tree,
    /// Newer than `loaded`. They are read once, in order, so they have no filter, compression or blob files.
    scratch: Tree,
}

impl BulkLoader {
    pub fn new(engine: Arc<Engine>, keyspace: KeyspaceId) -> Result<Self> {
        engine.check_writable()?;
        let mut keyspace = engine.read_state.load().get_tree(keyspace)?.keyspace.clone();
        // The run's size is unknown while it is written, so it gets the average number of bits.
        if let Filter::Monkey(bits_per_key) = keyspace.settings.filter {
            keyspace.settings.filter = Filter::Bloom(bits_per_key);
        }
        let mut scratch = keyspace.clone();
        (scratch.settings.filter, scratch.settings.compression) = (Filter::None, Compression::None);
        scratch.settings.min_blob_size = usize::MAX;
        engine.versions.ensure_manifest_current()?;
        let is_cancelled = engine.scheduler.get_cancellation_flag().clone();
        let output = OutputContext { is_cancelled, ..engine.flusher.output.clone() };
        let [loaded, scratch] = [keyspace, scratch].map(|keyspace| Tree::new(keyspace, Vec::new()));
        let mut loader = Self { engine, output, ascending: None, unsorted: None, loaded, scratch };
        loader.ascending = Some(loader.create_run_writer(&loader.loaded.keyspace));
        Ok(loader)
    }

    /// After an error the loader must be dropped.
    #[inline]
    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        Operation::put(key, value).check_limits()?;
        self.engine.check_open()?;
        if let Some(writer) = &mut self.ascending
            && writer.try_put(key, value)?
        {
            return Ok(());
        }
        let size = WriteSize::of_entry(key, value);
        let memtable = match &mut self.unsorted {
            Some(memtable) if memtable.has_room_for(size) => memtable,
            _ => {
                let memtable = self.replace_memtable(size)?;
                self.unsorted.insert(memtable)
            }
        };
        memtable.insert_unindexed(self.loaded.keyspace.id, key, value);
        Ok(())
    }

    /// Returns the number of distinct keys loaded.
    pub fn finish(mut self) -> Result<u64> {
        self.engine.check_open()?;
        self.spill_entries()?;
        self.merge_all_runs()?;
        let keys = self.loaded.compute_totals().keys;
        if keys > 0 {
            self.engine.ingest_run(self.loaded.keyspace.id, &self.loaded.runs[0].files)?;
            tracing::info!(keys, "bulk load finished");
        }
        Ok(keys)
    }

    fn create_run_writer(&self, keyspace: &KeyspaceDescriptor) -> SortedRunWriter {
        let may_use_threads = self.engine.options.background == Background::Threads;
        SortedRunWriter::new(
            &self.output,
            self.output.create_writer_options(keyspace),
            may_use_threads,
        )
    }

    /// Spills the entries so far, and returns an empty memtable with room for `first_write`.
    #[cold]
    fn replace_memtable(&mut self, first_write: WriteSize) -> Result<MemtableWriter> {
        let full = self.unsorted.as_ref().map(|full| full.get_memtable().clone());
        self.spill_entries()?;
        let (budget_bytes, hash_seed) =
            (self.engine.options.write_buffer_size, self.output.table_cache.get_hash_seed());
        let reused = full
            .map(|full| MemtableWriter::preallocate(budget_bytes, hash_seed, Some(full)))
            .transpose()?;
        match reused.filter(|reused| reused.has_room_for(first_write)) {
            Some(reused) => Ok(reused),
            None => MemtableWriter::new(budget_bytes, first_write, hash_seed),
        }
    }

    /// Writes the entries that are in memory as a run.
    fn spill_entries(&mut self) -> Result<()> {
        if let Some(writer) = self.ascending.take() {
            push_newest_run(&mut self.loaded, 0, writer.finish()?);
        }
        let Some(memtable) = self.unsorted.take() else { return Ok(()) };
        for input in memtable.get_memtable().split_for_flush(None)?.into_values() {
            let files = write_level0_run(
                input,
                &BlobInput::default(),
                &self.scratch,
                &SnapshotStripes::SINGLE,
                &self.output,
            )?;
            push_newest_run(&mut self.scratch, 0, files);
        }
        while let Some(last) = self.scratch.runs.get(SCRATCH_MERGE_FAN_IN - 1).map(|run| run.id)
            && last.level == self.scratch.runs[0].id.level
        {
            let inputs: Vec<_> = self.scratch.runs.drain(..SCRATCH_MERGE_FAN_IN).collect();
            let files = self.merge_runs(&inputs, &self.scratch.keyspace)?;
            push_newest_run(&mut self.scratch, last.level + 1, files);
        }
        Ok(())
    }

    fn merge_runs(
        &self,
        newest_first: &[Arc<Run>],
        keyspace: &KeyspaceDescriptor,
    ) -> Result<Vec<Arc<FileMetadata>>> {
        let mut writer = self.create_run_writer(keyspace);
        writer.put_merged_runs(newest_first)?;
        writer.finish()
    }

    /// Leaves `loaded` with at most one run, which has every key.
    fn merge_all_runs(&mut self) -> Result<()> {
        let scratch_bytes = self.scratch.compute_totals().raw_bytes;
        let mut inputs = std::mem::take(&mut self.scratch.runs);
        if inputs.is_empty() {
            return Ok(());
        }
        // If most of the input was in order, a compaction keeps the tables that the rest misses.
        // It also keeps the values that are in blob files already.
        let loaded = self.loaded.compute_totals();
        if loaded.raw_bytes < scratch_bytes && loaded.blob_bytes == 0 {
            inputs.append(&mut self.loaded.runs);
        }
        let files = self.merge_runs(&inputs, &self.loaded.keyspace)?;
        drop(inputs);
        push_newest_run(&mut self.loaded, 0, files);
        if self.loaded.runs.len() == 1 {
            return Ok(());
        }

        let selection = InputSelection::to_last_run(&self.loaded, 0, KeySpan::default());
        let plan = selection.and_then(|inputs| {
            CompactionPlan::new(&inputs, self.output.sizes, SequenceNumber::ALL_WRITES)
        });
        let mut plan = plan.expect("there are two runs");
        while !plan.is_finished() {
            let edit = plan.run_next_job(&self.loaded, &SnapshotStripes::SINGLE, &self.output)?;
            self.loaded.runs = TreeBuilder::apply_file_changes(&self.loaded, &edit)
                .map_err(|cause| cause.within("the version edit of a bulk load"))?;
        }
        Ok(())
    }
}

/// `level` is no greater than that of any run in `tree`.
fn push_newest_run(tree: &mut Tree, level: u8, files: Vec<Arc<FileMetadata>>) {
    let id = tree.create_run_id(level);
    tree.runs.splice(..0, Run::new(id, files));
}

impl Engine {
    /// Adds `files` to `keyspace` as its newest run, and as one write.
    fn ingest_run(&self, keyspace: KeyspaceId, files: &[Arc<FileMetadata>]) -> Result<()> {
        // The run must be newer than every earlier write, so those go to tables first. Most of them
        // do so before writes are paused.
        self.flush()?;
        self.write_controller.throttle_write(&[keyspace], WriteSize::default())?;
        let pipeline = &self.commit_pipeline;
        let pause = pipeline.pause_writes();
        // Even an empty memtable is replaced. Otherwise a reader that has the current read state
        // could see the writes after the load, and miss the load.
        pipeline.flush_and_replace_wal(&pause)?;

        let sequence = SequenceNumber(pipeline.lock_writer()?.last_sequence.0 + 1);
        let run = self.read_state.load().get_tree(keyspace)?.create_run_id(0);
        let mut edit = VersionEdit { last_sequence: Some(sequence), ..VersionEdit::default() };
        let metadata_bytes: u64 = files.iter().map(|file| file.totals.metadata_bytes).sum();
        check_headroom(files.len() * size_of::<FileMetadata>() + metadata_bytes as usize)?;
        edit.add_files(
            keyspace,
            run,
            files.iter().map(|file| Arc::new(file.with_base_sequence(sequence))),
        );
        let bytes = edit.compute_created_bytes(|_| true);
        // After an error a crash could still add the run, beneath later writes that did not see it.
        self.versions.log_and_apply(edit).inspect_err(|_| pipeline.invalidate_wal())?;
        pipeline.lock_writer()?.last_sequence = sequence;
        pipeline.group_commit.record_append(sequence);
        self.read_state.visible_sequence.publish(sequence);
        drop(pause);
        self.versions.seal_manifest_best_effort();

        self.statistics.0.lock().bytes_flushed += bytes;
        self.scheduler.notify_changed([keyspace]);
        self.run_inline_compactions();
        Ok(())
    }
}
