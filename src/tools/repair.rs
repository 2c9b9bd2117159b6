//! Rebuilding a damaged database in a new directory (LevelDB's `db/repair.cc` works in place).
//!
//! Whatever can still be read is written to a new database, oldest first, so that newer versions
//! and deletions override older ones just as they did.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::open_table_cache;
use crate::base::key::{Entry, EntryKind, KeyspaceId, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::base::range_tombstone::{RangeTombstone, RangeTombstoneSet};
use crate::base::value::Value;
use crate::blob::BlobPointer;
use crate::engine::{Engine, WriteRequest, require_no_database};
use crate::fs::{Directory, FileName, FileNumber};
use crate::iterator::RangeTombstoneAggregator;
use crate::options::{Durability, KeyspaceOptions, Options};
use crate::table::SalvageReader;
use crate::util::allocation::{collect_items, push_item};
use crate::util::error::{Error, Result, propagate_fatal};
use crate::version::{
    BlobFile, BlobValue, FileChange, FileMetadata, KeyspaceDescriptor, LiveLog, StoredManifest,
    TableCache, VersionEdit,
};
use crate::wal::batch::{BatchBuffer, Operation};
use crate::wal::{LogReader, replay_wals, salvage_batches};

const BATCH_BYTES: usize = 1 << 20;

/// What [`repair`] did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Repair {
    /// The writes that were carried over, overwritten ones and deletions included.
    pub salvaged_writes: u64,
    /// Outside these, the new database is exactly as the old one was.
    pub losses: Vec<Loss>,
    /// Damage to tables whose entries could all be read nonetheless.
    pub bypassed: Vec<Error>,
}

/// Keys that the repaired database may have wrong.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loss {
    /// The keyspace's name, which is empty for the default one; `None` if it could be any.
    pub keyspace: Option<String>,
    /// The first key concerned.
    pub start: Value,
    /// The first key after those concerned, if there is one.
    pub end: Option<Value>,
    /// If false, keys here may only be missing. If true, they may also have an older value, or be
    /// back after their deletion.
    pub may_be_stale: bool,
    /// The damage.
    pub cause: Error,
}

/// Saves what can be read of the database in `path` as a new database in `new_path`, which must be
/// absent or empty, and reports which keys may be affected. The original is only read, and must not
/// be open for writing. The new one is opened with `options`.
///
/// Running out of memory, or a file in a newer format, is an error and never a [`Loss`].
pub fn repair(
    path: impl AsRef<Path>,
    new_path: impl AsRef<Path>,
    options: &Options,
) -> Result<Repair> {
    let source = open_table_cache(path.as_ref(), options)?;
    let manifest = propagate_fatal(StoredManifest::read(&source))?;
    let destination = Directory::new(options.file_system.clone(), new_path.as_ref())?;
    require_no_database(&destination)?;
    let options =
        options.clone().read_only(false).create_if_missing(true).durability(Durability::Process);
    destination.build_copy(source.get_directory(), |staging| {
        let mut repairer = Repairer {
            source: source.clone(),
            target: Engine::open(staging, options)?,
            keyspaces: BTreeMap::new(),
            blob_files: BTreeMap::new(),
            batch: BatchBuffer::default(),
            report: Repair::default(),
        };
        let result = match manifest {
            Ok(manifest) => repairer.copy_live_files(&manifest.contents),
            Err(cause) => repairer.copy_without_manifest(cause),
        };
        result.and_then(|()| repairer.target.flush()).and(repairer.target.close())?;
        Ok(repairer.report)
    })
}

struct Repairer {
    source: TableCache,
    target: Arc<Engine>,
    /// Maps each keyspace id in the source to its name and its id in the target.
    keyspaces: BTreeMap<KeyspaceId, (String, KeyspaceId)>,
    /// Those that have been opened, each with the result.
    blob_files: BTreeMap<FileNumber, Result<Arc<BlobFile>>>,
    /// Writes that name their keyspaces in the target.
    batch: BatchBuffer,
    report: Repair,
}

impl Repairer {
    /// Copies exactly the files that the manifest names, so obsolete ones revive nothing.
    fn copy_live_files(&mut self, manifest: &VersionEdit) -> Result<()> {
        for KeyspaceDescriptor { id, name, settings } in &manifest.keyspaces {
            let options = KeyspaceOptions::default()
                .filter(settings.filter)
                .prefix_extractor(settings.prefix_extractor);
            let options = options
                .compression(settings.compression)
                .compaction(settings.compaction)
                .min_blob_size(settings.min_blob_size);
            let target_id = self.add_keyspace(*id, name)?;
            self.target.configure_keyspace(target_id, options)?;
        }
        for tree in manifest.new_files.chunk_by(|a, b| a.keyspace == b.keyspace) {
            for (older_run_count, run) in tree.chunk_by(|a, b| a.run == b.run).rev().enumerate() {
                self.copy_run(run, older_run_count > 0)?;
            }
        }
        self.copy_logs(&manifest.logs, false)
    }

    /// Uses the newest manifest log that is intact, if there is one. Nothing proves that it is current.
    fn copy_without_manifest(&mut self, cause: Error) -> Result<()> {
        self.report_loss(None, KeySpan::default(), true, cause)?;
        let names = self.source.get_directory().list()?;
        let mut files = collect_items(names.iter().filter_map(|name| FileName::parse(name)))?;
        files.sort_unstable();
        for &name in files.iter().rev() {
            if let FileName::ManifestLog(number) = name
                && let Ok(manifest) =
                    propagate_fatal(StoredManifest::read_log(&self.source, number, 0))?
            {
                return self.copy_live_files(&manifest.contents);
            }
        }
        self.copy_all_files(&files)
    }

    /// Without a manifest, which files are live and which are newer can only be inferred.
    fn copy_all_files(&mut self, files: &[FileName]) -> Result<()> {
        let context = self.source.get_context().clone();
        let (mut tables, mut logs) = (Vec::new(), Vec::new());
        for &name in files {
            match name {
                FileName::Log(number) => {
                    push_item(&mut logs, LiveLog { number, closed_len: None })?
                }
                FileName::Table(number) => {
                    let properties = propagate_fatal(SalvageReader::open(&context, number))?
                        .ok()
                        .and_then(|table| table.properties);
                    push_item(&mut tables, (properties.unwrap_or_default().repair_hints, number))?;
                }
                _ => {}
            }
        }
        tables.sort_unstable_by_key(|(hints, number)| {
            (hints.oldest_ancestor, Reverse(hints.level), *number)
        });

        for (hints, number) in tables {
            self.add_keyspace(hints.keyspace, &hints.keyspace_name)?;
            // Every key is already reported as possibly stale, so corruption adds no loss.
            let Ok(mut table) = propagate_fatal(SalvageReader::open(&context, number))? else {
                continue;
            };
            let tombstones =
                table.range_tombstones.as_mut().map(std::mem::take).unwrap_or_default();
            let tombstones = self.copy_range_tombstones(hints.keyspace, tombstones)?;
            self.copy_entries(
                hints.keyspace,
                table,
                &KeySpan::default(),
                SequenceNumber::ZERO,
                &tombstones,
            )?;
        }
        self.copy_logs(&logs, true)
    }

    fn add_keyspace(&mut self, source_id: KeyspaceId, name: &str) -> Result<KeyspaceId> {
        let target_id = match name {
            "" => KeyspaceId::DEFAULT,
            name => self.target.open_keyspace(name, KeyspaceOptions::default())?,
        };
        self.keyspaces.insert(source_id, (name.into(), target_id));
        Ok(target_id)
    }

    /// Copies a run's range tombstones, which hide the older runs, and then its entries.
    fn copy_run(
        &mut self,
        run: &[FileChange<Arc<FileMetadata>>],
        has_older_runs: bool,
    ) -> Result<()> {
        let keyspace = run[0].keyspace;
        let mut tombstones = Vec::new();
        for FileChange { file, .. } in run {
            let stored = match &file.range_tombstones {
                None => continue,
                Some(metadata) if !metadata.inherited.is_empty() => {
                    let inherited = metadata.inherited.iter();
                    RangeTombstone::append_truncated(inherited, &file.span, &mut tombstones)?;
                    continue;
                }
                Some(_) => self.open_table(file).and_then(|table| table.range_tombstones),
            };
            match stored {
                Ok(stored) => {
                    RangeTombstone::append_truncated(&stored, &file.span, &mut tombstones)?
                }
                Err(cause) => self.report_loss(Some(keyspace), file.span.clone(), true, cause)?,
            }
        }
        let tombstones = self.copy_range_tombstones(keyspace, tombstones)?;

        for FileChange { file, .. } in run {
            let lost_spans = match self.open_table(file) {
                Ok(table) => {
                    self.copy_entries(keyspace, table, &file.span, file.base_sequence, &tombstones)?
                }
                Err(cause) => vec![(file.span.clone(), cause)],
            };
            for (span, cause) in lost_spans {
                self.report_loss(
                    Some(keyspace),
                    span.intersect(&file.span),
                    has_older_runs,
                    cause,
                )?;
            }
        }
        Ok(())
    }

    fn open_table(&self, file: &FileMetadata) -> Result<SalvageReader> {
        let table = SalvageReader::open(self.source.get_context(), file.get_number())?;
        let fingerprint = table.properties.as_ref().map(|properties| properties.fingerprint);
        file.handle.check_identity(fingerprint.is_none_or(|own| own == file.handle.fingerprint))?;
        Ok(table)
    }

    fn copy_range_tombstones(
        &mut self,
        keyspace: KeyspaceId,
        tombstones: Vec<RangeTombstone>,
    ) -> Result<RangeTombstoneSet> {
        for operation in
            tombstones.iter().filter_map(|tombstone| Operation::delete_range(&tombstone.span))
        {
            self.add_write(keyspace, operation)?;
        }
        Ok(RangeTombstoneSet::new(tombstones))
    }

    /// Copies the entries in `live_span` that `tombstones` do not hide. Returns the unreadable spans.
    fn copy_entries(
        &mut self,
        keyspace: KeyspaceId,
        mut table: SalvageReader,
        live_span: &KeySpan,
        base_sequence: SequenceNumber,
        tombstones: &RangeTombstoneSet,
    ) -> Result<Vec<(KeySpan, Error)>> {
        let lost_spans = table.salvage_entries(|Entry { key, value, kind, sequence }| {
            let entry = (key, 0, sequence.max(base_sequence));
            if !live_span.contains(key)
                || RangeTombstoneAggregator::is_hidden_by(
                    (tombstones, 0),
                    entry,
                    SequenceNumber::ALL_WRITES,
                )?
            {
                return Ok(());
            }
            if kind != EntryKind::BlobPointer {
                return self.add_write(keyspace, Operation { keyspace: None, kind, key, value });
            }
            match self.read_blob_value(value) {
                Ok(value) => {
                    self.add_write(keyspace, Operation::put(key, value.as_value_ref().bytes))
                }
                Err(cause) => {
                    self.report_loss(Some(keyspace), KeySpan::new(key..=key), false, cause)?;
                    // An older value must not take the place of the lost one. This salvages nothing.
                    let salvaged_count = self.report.salvaged_writes;
                    self.add_write(keyspace, Operation::delete(key))?;
                    self.report.salvaged_writes = salvaged_count;
                    Ok(())
                }
            }
        })?;
        if lost_spans.is_empty() {
            self.report.bypassed.extend(table.find_open_error()?);
        }
        Ok(lost_spans)
    }

    /// The file may have any size, since a truncated one still has the values before its end.
    fn read_blob_value(&mut self, encoded_pointer: &[u8]) -> Result<BlobValue> {
        let pointer =
            BlobPointer::decode(encoded_pointer).map_err(|cause| cause.within("a blob pointer"))?;
        let open_file = || BlobFile::open_file(&self.source, pointer.file_number, None);
        let file = self.blob_files.entry(pointer.file_number).or_insert_with(open_file);
        file.as_ref().map_err(Error::clone)?.read_uncached_value(&pointer)
    }

    /// With `keeps_unknown_keyspaces`, a write to an unknown keyspace is not taken for a write to a
    /// dropped one.
    fn copy_logs(&mut self, live_logs: &[LiveLog], keeps_unknown_keyspaces: bool) -> Result<()> {
        let mut logs = Vec::new();
        for &LiveLog { number, closed_len } in live_logs {
            match LogReader::open(self.source.get_directory(), FileName::Log(number), closed_len) {
                Ok(log) => push_item(&mut logs, log)?,
                Err(cause) => self.report_loss(None, KeySpan::default(), true, cause)?,
            }
        }
        let batches = match replay_wals(&logs) {
            Ok(batches) if logs.len() == live_logs.len() => batches,
            // There is a gap either way, so the records after it are worth keeping too.
            result => {
                if let Err(cause) = result {
                    self.report_loss(None, KeySpan::default(), true, cause)?;
                }
                let mut batches = Vec::new();
                logs.iter()
                    .flat_map(salvage_batches)
                    .try_for_each(|batch| push_item(&mut batches, batch?))?;
                batches
            }
        };
        for (default_keyspace, batch) in batches {
            for operation in batch.as_batch().iter() {
                let keyspace = operation.keyspace.unwrap_or(default_keyspace);
                if keeps_unknown_keyspaces && !self.keyspaces.contains_key(&keyspace) {
                    let name = format!("keyspace-{}", keyspace.0);
                    self.add_keyspace(
                        keyspace,
                        if keyspace == KeyspaceId::DEFAULT { "" } else { &name },
                    )?;
                }
                self.add_write(keyspace, operation)?;
            }
        }
        self.write_batch(KeyspaceId::DEFAULT)
    }

    /// Ignores a write to a keyspace that has been dropped.
    fn add_write(&mut self, source_keyspace: KeyspaceId, operation: Operation<'_>) -> Result<()> {
        let Some(&(_, keyspace)) = self.keyspaces.get(&source_keyspace) else { return Ok(()) };
        self.batch.push(Operation { keyspace: Some(keyspace), ..operation })?;
        self.report.salvaged_writes += 1;
        if self.batch.as_batch().as_bytes().len() >= BATCH_BYTES {
            self.write_batch(keyspace)
        } else {
            Ok(())
        }
    }

    /// The write stalls for `keyspace`.
    fn write_batch(&mut self, keyspace: KeyspaceId) -> Result<()> {
        let batch = self.batch.as_batch();
        self.target.write_batch(WriteRequest {
            batch,
            default_keyspace: keyspace,
            keyspaces: &[keyspace],
        })?;
        self.batch.clear();
        Ok(())
    }

    fn report_loss(
        &mut self,
        keyspace: Option<KeyspaceId>,
        span: KeySpan,
        may_be_stale: bool,
        cause: Error,
    ) -> Result<()> {
        if cause.is_fatal() {
            return Err(cause);
        }
        if !span.is_empty() {
            let keyspace = keyspace.and_then(|id| Some(self.keyspaces.get(&id)?.0.clone()));
            let (start, end) = (span.start[..].into(), span.end.as_deref().map(Value::from));
            let loss = Loss { keyspace, start, end, may_be_stale, cause };
            // A lost table's entries and its range tombstones can have the same span.
            let is_repeated = self.report.losses.last().is_some_and(|last| {
                (&last.keyspace, &last.start, &last.end) == (&loss.keyspace, &loss.start, &loss.end)
                    && last.may_be_stale == loss.may_be_stale
                    && last.cause.to_string() == loss.cause.to_string()
            });
            if !is_repeated {
                push_item(&mut self.report.losses, loss)?;
            }
        }
        Ok(())
    }
}
