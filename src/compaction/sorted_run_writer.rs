//! Writes ascending entries as one run, several tables at a time. Bulk loads use it.
//!
//! The caller only copies entries into a chunk. Each full chunk becomes a table on a thread of its
//! own, so that encoding, compressing, writing and syncing overlap.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::output_writer::OutputWriter;
use super::{BlobInput, OutputContext};
use crate::base::key::{Entry, EntryKind, SequenceNumber};
use crate::fs::ProcessId;
use crate::iterator::{
    Direction, InternalIterator, MergingIterator, RangeTombstoneAggregator, VersionFilter,
};
use crate::table::TableWriterOptions;
use crate::util::allocation::{push_item, reserve_bytes};
use crate::util::bytewise::compare;
use crate::util::error::Result;
use crate::util::unwind::catch_panic;
use crate::version::{FileMetadata, Run, RunIterator};

/// Together with the chunk being filled, these take about one write buffer.
const MAX_CHUNKS_IN_FLIGHT: usize = 3;
/// A smaller chunk is not worth a thread.
const MIN_THREADED_CHUNK_BYTES: usize = 1 << 20;

type Files = Vec<Arc<FileMetadata>>;

#[derive(Default)]
struct Chunk {
    bytes: Vec<u8>,
    /// The range of each key in `bytes`. Its value follows it, up to the next key.
    keys: Vec<Range<usize>>,
}

impl Chunk {
    fn write_tables(&self, context: &OutputContext, options: TableWriterOptions) -> Result<Files> {
        let blob_input = BlobInput::default();
        let mut writer = OutputWriter::new(context, options, &blob_input, Vec::new());
        let value_ends = self.keys.iter().skip(1).map(|next| next.start).chain([self.bytes.len()]);
        for (key, value_end) in self.keys.iter().zip(value_ends) {
            let (key, value) = (&self.bytes[key.clone()], &self.bytes[key.end..value_end]);
            let entry = Entry { key, value, kind: EntryKind::Put, sequence: SequenceNumber::ZERO };
            writer.add_entry(entry, SequenceNumber::NEVER, entry.sequence)?;
        }
        writer.finish()
    }
}

pub(crate) struct SortedRunWriter {
    context: OutputContext,
    options: TableWriterOptions,
    chunk_bytes: usize,
    uses_threads: bool,
    chunk: Chunk,
    /// Oldest first.
    in_flight: VecDeque<(JoinHandle<Result<Files>>, Arc<Chunk>)>,
    files: Files,
    process_id: ProcessId,
}

impl SortedRunWriter {
    pub fn new(
        context: &OutputContext,
        options: TableWriterOptions,
        may_use_threads: bool,
    ) -> Self {
        let table_bytes = context.sizes.get_table_bytes() as usize;
        let threaded_chunk_bytes = table_bytes / (MAX_CHUNKS_IN_FLIGHT + 1);
        let uses_threads = may_use_threads && threaded_chunk_bytes >= MIN_THREADED_CHUNK_BYTES;
        let chunk_bytes = if uses_threads { threaded_chunk_bytes } else { table_bytes };
        Self {
            context: context.clone(),
            options: TableWriterOptions { table_bytes: chunk_bytes as u64, ..options },
            chunk_bytes,
            uses_threads,
            chunk: Chunk::default(),
            in_flight: VecDeque::new(),
            files: Files::new(),
            process_id: ProcessId::get_current(),
        }
    }

    /// Adds the entry and returns true, if its key is greater than all earlier keys.
    #[inline]
    pub fn try_put(&mut self, key: &[u8], value: &[u8]) -> Result<bool> {
        let Chunk { bytes, keys } = &self.chunk;
        if keys.last().is_some_and(|last| compare(&bytes[last.clone()], key).is_ge()) {
            return Ok(false);
        }
        if bytes.len() + size_of_val(&**keys) >= self.chunk_bytes {
            self.submit_chunk()?;
        }
        let Chunk { bytes, keys } = &mut self.chunk;
        reserve_bytes(bytes, key.len() + value.len())?;
        push_item(keys, bytes.len()..bytes.len() + key.len())?;
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(value);
        Ok(true)
    }

    /// Adds the newest entry of each key in `runs`, which are newest first and hold only puts.
    pub fn put_merged_runs(&mut self, runs: &[Arc<Run>]) -> Result<()> {
        let filter = VersionFilter::AllVersions;
        let children = runs.iter().enumerate();
        let children =
            children.filter_map(|(age, run)| RunIterator::new_child(run, age, filter, &None));
        let mut entries =
            MergingIterator::new(children.collect(), RangeTombstoneAggregator::default(), filter);
        entries.seek(None, Direction::Forward)?;
        while let Some(entry) = entries.get_entry() {
            debug_assert_eq!(entry.kind, EntryKind::Put);
            // This rejects the older entries of a key.
            self.try_put(entry.key, entry.value)?;
            entries.advance()?;
        }
        Ok(())
    }

    /// The tables, synced and loaded, in key order.
    pub fn finish(mut self) -> Result<Files> {
        let last_files = self.chunk.write_tables(&self.context, self.options.clone())?;
        while self.join_oldest_chunk()?.is_some() {}
        self.files.extend(last_files);
        Ok(std::mem::take(&mut self.files))
    }

    #[cold]
    fn submit_chunk(&mut self) -> Result<()> {
        let is_saturated = self.in_flight.len() == MAX_CHUNKS_IN_FLIGHT;
        let empty_chunk = if is_saturated { self.join_oldest_chunk()? } else { None };
        let chunk = Arc::new(std::mem::replace(&mut self.chunk, empty_chunk.unwrap_or_default()));
        if self.uses_threads {
            let (shared, context, options) =
                (chunk.clone(), self.context.clone(), self.options.clone());
            let write_tables = move || {
                let path = context.table_cache.get_directory().path();
                catch_panic("load into", path, || shared.write_tables(&context, options))
            };
            if let Ok(thread) =
                thread::Builder::new().name("siftdb-load".into()).spawn(write_tables)
            {
                self.in_flight.push_back((thread, chunk));
                return Ok(());
            }
        }
        while self.join_oldest_chunk()?.is_some() {}
        self.files.extend(chunk.write_tables(&self.context, self.options.clone())?);
        Ok(())
    }

    /// Waits for the oldest chunk in flight, and returns it cleared for reuse.
    fn join_oldest_chunk(&mut self) -> Result<Option<Chunk>> {
        let Some((thread, chunk)) = self.in_flight.pop_front() else { return Ok(None) };
        self.files.extend(thread.join().expect("the thread catches panics")?);
        let mut chunk = Arc::into_inner(chunk).unwrap_or_default();
        chunk.bytes.clear();
        chunk.keys.clear();
        Ok(Some(chunk))
    }
}

impl Drop for SortedRunWriter {
    fn drop(&mut self) {
        let in_flight = std::mem::take(&mut self.in_flight);
        if self.process_id.is_current() {
            // Dropping a thread's result removes its tables.
            in_flight.into_iter().for_each(|(thread, _)| drop(thread.join()));
        } else {
            // The threads do not exist in a forked child.
            std::mem::forget(in_flight);
        }
    }
}
