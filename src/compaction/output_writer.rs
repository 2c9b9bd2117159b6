//! Writes sorted entries and range tombstones as a run of tables (LevelDB's `CompactionState`).
//!
//! The tables' spans must be disjoint, so a range tombstone that crosses from one table into the
//! next is split there. All versions of a key go into one table, so that they only move together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::blob_output::BlobOutput;
use super::{BlobInput, RateLimiter, TargetSizes};
use crate::base::key::{Entry, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::base::range_tombstone::RangeTombstone;
use crate::fs::{EarlySync, EarlySyncQueue, FileName, FileNumber};
use crate::table::{RepairHints, TableBuilder, TableWriterOptions};
use crate::util::allocation::push_item;
use crate::util::error::{Error, Result};
use crate::version::{FileMetadata, KeyspaceDescriptor, TableCache, TemporaryFile};

/// Cancellation, the rate limit and early syncs are checked after this many bytes of entries.
const CHECK_INTERVAL_BYTES: u64 = 256 << 10;
/// A smaller job is not cancelled, so that a short-lived process still merges its small tables.
const MIN_CANCELLABLE_BYTES: u64 = 4 << 20;

/// Where and how a flush, a compaction or a bulk load writes its tables.
#[derive(Clone)]
pub(crate) struct OutputContext {
    pub table_cache: TableCache,
    pub sizes: TargetSizes,
    /// Once it is set, long jobs fail.
    pub is_cancelled: Arc<AtomicBool>,
    pub rate_limiter: Option<Arc<RateLimiter>>,
    pub early_syncs: Arc<EarlySyncQueue>,
}

impl OutputContext {
    /// A context with no rate limit and no early syncs, which is never cancelled.
    pub fn new(table_cache: TableCache, sizes: TargetSizes) -> Self {
        let (is_cancelled, early_syncs) = Default::default();
        Self { table_cache, sizes, is_cancelled, rate_limiter: None, early_syncs }
    }

    /// Fails if a job that has processed `job_bytes` should be cancelled.
    pub(super) fn check_cancelled(&self, job_bytes: u64) -> Result<()> {
        let is_cancelled =
            job_bytes >= MIN_CANCELLABLE_BYTES && self.is_cancelled.load(Ordering::Relaxed);
        if is_cancelled { Err(Error::closed()) } else { Ok(()) }
    }

    pub(super) fn charge_rate_limiter(&self, written_bytes: u64) -> Result<()> {
        match &self.rate_limiter {
            Some(limiter) => limiter.acquire_bytes(written_bytes, &self.is_cancelled),
            None => Ok(()),
        }
    }

    /// The options for new data in level 0 of `keyspace`.
    pub fn create_writer_options(&self, keyspace: &KeyspaceDescriptor) -> TableWriterOptions {
        TableWriterOptions {
            filter: keyspace.settings.filter,
            prefix_extractor: keyspace.settings.prefix_extractor,
            compression: keyspace.settings.compression,
            block_bytes: self.sizes.parameters.block_bytes,
            table_bytes: self.sizes.get_table_bytes(),
            min_blob_size: keyspace.settings.min_blob_size,
            hash_seed: self.table_cache.get_hash_seed(),
            repair_hints: RepairHints {
                keyspace: keyspace.id,
                keyspace_name: keyspace.name.to_string(),
                level: 0,
                oldest_ancestor: FileNumber(u64::MAX),
            },
        }
    }
}

/// Dropping it, or the metadata that it returns, removes the tables unless an edit has named them.
pub(super) struct OutputWriter<'a> {
    context: &'a OutputContext,
    options: TableWriterOptions,
    current: Option<OutputTable>,
    blobs: BlobOutput<'a>,
    /// The tombstones that start in the current table, or continue into it.
    current_tombstones: Vec<RangeTombstone>,
    current_tombstone_bytes: u64,
    /// The tombstones that start later, in descending order of start key.
    pending_tombstones: Vec<RangeTombstone>,
    finished: Vec<Arc<FileMetadata>>,
    entry_bytes: u64,
    next_check_bytes: u64,
}

/// The table being written. The fields that hold its file open precede the one that removes it.
struct OutputTable {
    builder: TableBuilder,
    early_sync: EarlySync,
    temporary_file: TemporaryFile,
    /// The size of its file at the last periodic check.
    checked_bytes: u64,
}

impl<'a> OutputWriter<'a> {
    pub fn new(
        context: &'a OutputContext,
        options: TableWriterOptions,
        blob_input: &'a BlobInput,
        mut range_tombstones: Vec<RangeTombstone>,
    ) -> Self {
        // Unlike a stable sort, this does not allocate.
        range_tombstones
            .sort_unstable_by(|a, b| (&b.span.start, b.sequence).cmp(&(&a.span.start, a.sequence)));
        Self {
            context,
            blobs: BlobOutput::new(context, blob_input, &options),
            options,
            current: None,
            current_tombstones: Vec::new(),
            current_tombstone_bytes: 0,
            pending_tombstones: range_tombstones,
            finished: Vec::new(),
            entry_bytes: 0,
            next_check_bytes: CHECK_INTERVAL_BYTES,
        }
    }

    /// As [`TableBuilder::add_entry`], starting a new table when the current one is full.
    /// `input_sequence` is the entry's sequence number before `CompactionIterator` may have set it to zero.
    #[inline]
    pub fn add_entry(
        &mut self,
        entry: Entry<'_>,
        superseded_at: SequenceNumber,
        input_sequence: SequenceNumber,
    ) -> Result<()> {
        if self.entry_bytes >= self.next_check_bytes {
            self.run_periodic_checks()?;
        }
        if superseded_at == SequenceNumber::NEVER {
            if !self.pending_tombstones.is_empty() {
                self.add_tombstones_while(|start| start <= entry.key)?;
            }
            if self.is_table_full() {
                self.finish_table(Some(entry.key))?;
            }
        }
        let table = match &mut self.current {
            Some(table) => table,
            None => {
                let table = self.start_table()?;
                self.current.insert(table)
            }
        };
        let entry = self.blobs.convert_entry(entry, input_sequence)?;
        self.entry_bytes += (entry.key.len() + entry.value.len()) as u64;
        table.builder.add_entry(entry, superseded_at)
    }

    /// Ends the current table before `key`, which is greater than all the keys added so far.
    pub fn split_before(&mut self, key: &[u8]) -> Result<()> {
        self.add_tombstones_while(|start| start < key)?;
        self.finish_table(Some(key))
    }

    /// The tables, synced and loaded, in key order.
    pub fn finish(mut self) -> Result<Vec<Arc<FileMetadata>>> {
        self.add_tombstones_while(|_| true)?;
        self.finish_table(None)?;
        Ok(self.finished)
    }

    #[inline]
    fn is_table_full(&self) -> bool {
        let entry_bytes = self.current.as_ref().map_or(0, |table| table.builder.get_raw_bytes());
        entry_bytes + self.current_tombstone_bytes >= self.context.sizes.get_table_bytes()
    }

    fn add_tombstones_while(&mut self, accepts_start: impl Fn(&[u8]) -> bool) -> Result<()> {
        while let Some(tombstone) = self.pending_tombstones.pop_if(|t| accepts_start(&t.span.start))
        {
            let span = &tombstone.span;
            if self.is_table_full() {
                self.finish_table(Some(&span.start))?;
            }
            self.current_tombstone_bytes +=
                (span.start.len() + span.get_encoded_end().len()) as u64;
            push_item(&mut self.current_tombstones, tombstone)?;
        }
        Ok(())
    }

    #[cold]
    fn start_table(&self) -> Result<OutputTable> {
        let temporary_file =
            TemporaryFile::new(self.context.table_cache.get_context(), FileName::Table);
        let file = temporary_file.create_file()?;
        let early_sync = EarlySync::new(&file);
        let builder = TableBuilder::new(file, temporary_file.number, self.options.clone())?;
        Ok(OutputTable { builder, early_sync, temporary_file, checked_bytes: 0 })
    }

    /// Completes the current table, if it has any contents before `end`.
    #[cold]
    fn finish_table(&mut self, end: Option<&[u8]>) -> Result<()> {
        let before_end = KeySpan { start: Vec::new(), end: end.map(Vec::from) };
        let mut tombstones = Vec::new();
        let started = std::mem::take(&mut self.current_tombstones);
        RangeTombstone::append_truncated(&started, &before_end, &mut tombstones)?;
        if let Some(end) = end {
            let from_end = KeySpan::new(end..);
            RangeTombstone::append_truncated(&started, &from_end, &mut self.current_tombstones)?;
        }
        drop(started);
        self.current_tombstone_bytes = 0;
        let OutputTable { temporary_file, early_sync, builder, checked_bytes } =
            match self.current.take() {
                Some(table) => table,
                None if tombstones.is_empty() => return Ok(()),
                None => self.start_table()?,
            };
        early_sync.finish()?;
        let (file_size, fingerprint) = builder.finish(&tombstones)?;
        let file =
            self.context.table_cache.add_new_table(temporary_file, file_size, fingerprint)?;
        let file = file.with_blob_references(self.blobs.finish_table()?);
        push_item(&mut self.finished, Arc::new(file))?;
        self.context.charge_rate_limiter(file_size - checked_bytes)
    }

    #[cold]
    fn run_periodic_checks(&mut self) -> Result<()> {
        self.next_check_bytes = self.entry_bytes + CHECK_INTERVAL_BYTES;
        self.context.check_cancelled(self.entry_bytes)?;
        let Some(table) = &mut self.current else { return Ok(()) };
        let file_bytes = table.builder.get_file_bytes();
        table.early_sync.record_len(file_bytes, &self.context.early_syncs)?;
        let previous_bytes = std::mem::replace(&mut table.checked_bytes, file_bytes);
        self.context.charge_rate_limiter(file_bytes - previous_bytes)
    }
}
