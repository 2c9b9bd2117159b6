//! Inspecting single files, with the engine's own decoders. For a whole database, see
//! [`Db::layout`](crate::Db::layout) and [`Db::explain`](crate::Db::explain).

use std::path::Path;
use std::sync::Arc;

use crate::base::key::{EntryKind, KeyspaceId};
use crate::base::key_range::KeySpan;
pub use crate::base::layout::{Field, Part, RunLayout, TableLayout, TreeLayout};
pub use crate::base::scan_trace::{ExplainOptions, ScanExplanation, ScanStep, SourceSelection};
pub use crate::base::trace::{Explanation, Finding, ProbedBit, ProbedSlot, Step};
use crate::blob::{BLOB_HEADER_BYTES, BLOB_SIGNATURE};
use crate::fs::{Directory, FileName, OsFileSystem, ReadMode};
use crate::options::prefix_extractor::PrefixExtractor;
use crate::table::{EntryListing, SalvageReader, Table, TableContext};
use crate::util::error::{Error, ErrorKind, Result};
use crate::version::{
    FileChange, FileMetadata, KeyspaceDescriptor, LiveLog, StoredManifest, TableCache, VersionEdit,
    read_manifest_edits,
};
use crate::wal::batch::Operation;
use crate::wal::{LogReader, WalRecord, list_wal_records};

/// Passes `show` each block of a table, each record of a WAL, or each version edit of a manifest
/// log, until it returns false. For `MANIFEST` it shows the state that results from the edits.
/// Every checksum is verified. The file must still have its own name.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # siftdb::Db::open(dir.path())?.put("k", "v")?;
/// let mut kinds = Vec::new();
/// siftdb::inspect::file(dir.path().join("000001.log"), |part| {
///     kinds.push(part.kind);
///     true
/// })?;
/// assert_eq!(kinds, ["start", "batch"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn file(path: impl AsRef<Path>, mut show: impl FnMut(Part) -> bool) -> Result<()> {
    let path = path.as_ref();
    let context = open_parent_directory(path)?;
    let table_cache = TableCache::new(context.clone());
    match path.file_name().and_then(FileName::parse) {
        Some(FileName::Table(number)) => {
            Table::open(&context, number, context.open_file(FileName::Table(number))?)?
                .describe_blocks(&mut show)?;
        }
        Some(name @ FileName::Log(_)) => {
            let log = LogReader::open(&context.directory, name, None)?;
            for (range, record) in list_wal_records(&log)? {
                if !show(describe_record(record)?.at(range)) {
                    break;
                }
            }
        }
        Some(name @ FileName::Blob(_)) => {
            show(describe_blob_file(&context, name)?);
        }
        Some(FileName::Manifest) => {
            Part::visit_all(
                describe_manifest(&StoredManifest::read(&table_cache)?.contents),
                show,
            )?;
        }
        Some(FileName::ManifestLog(number)) => {
            let edits = read_manifest_edits(&table_cache, number)?.into_iter();
            Part::visit_all(edits.map(|(range, edit)| Ok(describe_edit(&edit)?.at(range))), show)?;
        }
        Some(FileName::Lock | FileName::NextManifest) | None => {
            let message = "is not a table, a log, a blob file or a manifest, whose names are like 000012.sst, 000012.log, 000012.blob and MANIFEST";
            return Err(create_file_name_error(path, message));
        }
    }
    Ok(())
}

/// Passes `visit` each range tombstone of the table at `path`, and then each entry in key order,
/// with a key's newest version first, until it returns false. It decodes one block at a time.
///
/// | [`Part::kind`] | Fields |
/// |---|---|
/// | `put` | `key`, `sequence`, `superseded_at` if the table has a newer version, `value` |
/// | `blob pointer` | `key`, `sequence`, `superseded_at` likewise, `file`, `offset`, `stored_bytes`, `value_bytes` |
/// | `delete` | `key`, `sequence`, `superseded_at` likewise |
/// | `delete range` | `from`, `before` unless the range has no end, `sequence` |
/// | `unreadable` | `file`, `offset`, `error` |
///
/// A `sequence` of 0 means that the table stores none, because every reader of the table sees the
/// entry. A corrupt block is passed as `unreadable` and the listing continues; the first such
/// [`Corruption`](ErrorKind::Corruption) error is returned at the end. The file must still have its
/// own name.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let options = siftdb::Options::default().background(siftdb::Background::Stepped);
/// # let db = siftdb::Db::open_with(dir.path(), options)?;
/// db.put("k", "v")?;
/// let _snapshot = db.snapshot();
/// db.delete("k")?;
/// db.flush()?;
/// let mut kinds = Vec::new();
/// siftdb::inspect::list_entries(dir.path().join(&db.layout()?.runs[0].tables[0].file), |part| {
///     kinds.push(part.kind);
///     true
/// })?;
/// assert_eq!(kinds, ["delete", "put"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn list_entries(path: impl AsRef<Path>, mut visit: impl FnMut(Part) -> bool) -> Result<()> {
    let path = path.as_ref();
    let Some(FileName::Table(number)) = path.file_name().and_then(FileName::parse) else {
        return Err(create_file_name_error(path, "is not a table, whose name is like 000012.sst"));
    };
    let mut listing = EntryListing::new(&mut visit);
    SalvageReader::open(&open_parent_directory(path)?, number)?.list_entries(&mut listing)?;
    listing.finish()
}

/// `message` is for a file that is not a renamed table.
fn create_file_name_error(path: &Path, mut message: &str) -> Error {
    if path.extension().is_some_and(|extension| extension == "sst") {
        message = "has been renamed, and a table's checksums depend on its file number; rename it to its original NNNNNN.sst name";
    }
    Error::for_path(ErrorKind::InvalidInput, path, message)
}

fn open_parent_directory(path: &Path) -> Result<Arc<TableContext>> {
    let parent = path.parent().filter(|parent| parent != &Path::new("")).unwrap_or(Path::new("."));
    Ok(TableContext::new(Directory::new(Arc::new(OsFileSystem), parent)?, ReadMode::Mapped, 0))
}

/// A blob file has no structure to show: the tables hold its values' positions and checksums.
fn describe_blob_file(context: &TableContext, name: FileName) -> Result<Part> {
    let file = context.open_file(name)?;
    let header = file
        .read(0..file.size().min(BLOB_HEADER_BYTES))
        .map_err(|cause| context.directory.convert_read_error(name, cause))?;
    let origin = if header.starts_with(&BLOB_SIGNATURE.magic) { "job" } else { "log" };
    Ok(Part::new("blob file").with_text("written_by", origin).at(0..file.size()))
}

fn describe_record(record: WalRecord<'_>) -> Result<Part> {
    Ok(match record {
        WalRecord::Start { previous_log_len } => {
            Part::new("start").with_number("previous_log_bytes", previous_log_len)
        }
        WalRecord::Batch { keyspace, batch, synced_len } => {
            Part::new("batch").with_number("synced_up_to", synced_len).try_with_children(
                batch.as_batch().iter().map(|operation| describe_write(operation, keyspace)),
            )?
        }
        WalRecord::Unreadable => Part::new("unreadable"),
        WalRecord::Zeros => Part::new("reserved space"),
    })
}

fn describe_write(operation: Operation<'_>, default_keyspace: KeyspaceId) -> Result<Part> {
    let Operation { keyspace, kind, key, value } = operation;
    let write = match kind {
        EntryKind::Put | EntryKind::BlobPointer => {
            Part::new("put").bytes("key", key).try_with_bytes("value", value)?
        }
        EntryKind::Delete => Part::new("delete").bytes("key", key),
        EntryKind::DeleteRange => Part::from_deleted_span(&KeySpan::from_encoded(key, value)),
    };
    Ok(match keyspace.unwrap_or(default_keyspace) {
        KeyspaceId::DEFAULT => write,
        other => write.with_number("keyspace", other.0.into()),
    })
}

/// `contents` lists its files by keyspace, and then by run.
fn describe_manifest(contents: &VersionEdit) -> impl Iterator<Item = Result<Part>> {
    let mut runs =
        contents.new_files.chunk_by(|a, b| (a.keyspace, a.run) == (b.keyspace, b.run)).peekable();
    let keyspaces = contents.keyspaces.iter().map(move |keyspace| {
        let own_runs =
            std::iter::from_fn(|| runs.next_if(|files| files[0].keyspace == keyspace.id));
        describe_keyspace(keyspace).try_with_children(own_runs.map(describe_run))
    });
    let summary = Part::new("manifest")
        .with_number("last_sequence", contents.last_sequence.unwrap_or_default().0);
    [summary].into_iter().chain(contents.logs.iter().map(describe_log)).map(Ok).chain(keyspaces)
}

fn describe_run(files: &[FileChange<Arc<FileMetadata>>]) -> Result<Part> {
    let tables = files.iter().map(|change| describe_table("table", &change.file));
    // The tombstones in the tables themselves are shown with those.
    let metadata = files.iter().filter_map(|change| change.file.range_tombstones.as_ref());
    let tombstones = metadata.flat_map(|metadata| metadata.inherited.iter());
    let tombstones = tombstones.map(|tombstone| Part::from_deleted_span(&tombstone.span));
    Part::new("run")
        .with_number("level", files[0].run.level.into())
        .try_with_children(tables.chain(tombstones).map(Ok))
}

fn describe_edit(edit: &VersionEdit) -> Result<Part> {
    let mut part = Part::new("version edit").with_number("next_file", edit.next_file_number.0);
    if let Some(last_sequence) = edit.last_sequence {
        part = part.with_number("last_sequence", last_sequence.0);
    }
    if let Some(log_number) = edit.log_number {
        part = part.with_number("log_number", log_number.0);
    }
    if let Some(number) = edit.unused_log {
        part = part.with_text("unused_log", FileName::Log(number));
    }
    let logs = edit.logs.iter().map(describe_log);
    let keyspaces = edit.keyspaces.iter().map(describe_keyspace);
    let dropped_keyspaces = edit
        .dropped_keyspaces
        .iter()
        .map(|keyspace| Part::new("dropped keyspace").with_number("id", keyspace.0.into()));
    let deleted_files = edit.deleted_files.iter().map(|change| {
        add_location(
            Part::new("deleted table").with_text("file", FileName::Table(change.file)),
            change,
        )
    });
    let new_files = edit
        .new_files
        .iter()
        .map(|change| add_location(describe_table("new table", &change.file), change));
    part.try_with_children(
        logs.chain(keyspaces)
            .chain(dropped_keyspaces)
            .chain(deleted_files)
            .chain(new_files)
            .map(Ok),
    )
}

fn add_location<File>(part: Part, change: &FileChange<File>) -> Part {
    let FileChange { keyspace, run, .. } = change;
    part.with_number("keyspace", keyspace.0.into())
        .with_number("level", run.level.into())
        .with_number("run", run.ordinal)
}

fn describe_table(kind: &'static str, file: &FileMetadata) -> Part {
    let part = Part::new(kind)
        .with_text("file", file.get_name())
        .with_number("bytes", file.totals.file_bytes);
    let part = match file.totals.blob_bytes {
        0 => part,
        bytes => part
            .with_number("blob_files", file.blob_references.len() as u64)
            .with_number("blob_bytes", bytes),
    };
    if file.is_trimmed { part.bytes("live_from", &file.span.start) } else { part }
}

fn describe_log(log: &LiveLog) -> Part {
    let part = Part::new("log").with_text("file", FileName::Log(log.number));
    log.closed_len.into_iter().fold(part, |part, len| part.with_number("closed_at_bytes", len))
}

fn describe_keyspace(KeyspaceDescriptor { id, name, settings }: &KeyspaceDescriptor) -> Part {
    let part = Part::new("keyspace")
        .with_number("id", id.0.into())
        .bytes("name", name.as_bytes())
        .with_text("filter", settings.filter)
        .with_text("compression", settings.compression)
        .with_text("compaction", settings.compaction);
    match settings.prefix_extractor {
        PrefixExtractor::None => part,
        extractor => part.with_text("prefix_extractor", extractor),
    }
}
