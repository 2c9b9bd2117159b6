//! Reads a directory back into a version and a memtable (LevelDB's `DBImpl::Recover`). Nothing here
//! writes, so a corrupt database is left as it was found.

use std::collections::HashSet;

use crate::base::key::SequenceNumber;
use crate::fs::{Directory, FileName, FileNumber};
use crate::memtable::{MemtableWriter, WriteSize};
use crate::util::allocation::{MAP_ENTRY_BYTES, check_headroom, push_item};
use crate::util::error::{Error, ErrorKind, Malformed, Result};
use crate::version::{StoredManifest, TableCache, Version};
use crate::wal::{LogReader, replay_wals};

/// How often a reader starts again because a writer changed the directory meanwhile.
const MAX_ATTEMPTS_BESIDE_WRITER: usize = 1000;

pub(crate) struct RecoveredState {
    pub version: Version,
    pub manifest_number: FileNumber,
    /// See [`StoredManifest::possibly_live_files`].
    pub possibly_live_files: Vec<FileName>,
    /// Every write that survives in the WALs, up to `last_sequence`.
    pub memtable: MemtableWriter,
    pub last_sequence: SequenceNumber,
}

/// The database's own files. Fails if there is no `MANIFEST` and yet the directory is not empty: it
/// then belongs to another program, or is a database that has lost its manifest.
pub(crate) fn list_database_files(directory: &Directory) -> Result<Vec<FileName>> {
    let (mut files, mut foreign_name) = (Vec::new(), None);
    for name in directory.list()? {
        let is_ignored = name.as_encoded_bytes().starts_with(b".") || name == "lost+found";
        match FileName::parse(&name) {
            Some(file) => push_item(&mut files, file)?,
            None if is_ignored => {}
            None => foreign_name = foreign_name.or(Some(name)),
        }
    }
    if files.contains(&FileName::Manifest) {
        return Ok(files);
    }
    if let Some(name) = foreign_name {
        let message = format!("is not a siftdb database, and not empty: it holds {name:?}");
        return Err(Error::for_path(ErrorKind::InvalidInput, directory.path(), &message));
    }
    // These are all that an interrupted creation can leave.
    let creation_files =
        [FileName::Lock, FileName::NextManifest, FileName::ManifestLog(FileNumber(1))];
    if files.iter().all(|file| creation_files.contains(file)) {
        Ok(files)
    } else {
        Err(directory.make_missing_error(FileName::Manifest))
    }
}

pub(crate) fn create_no_database_error(directory: &Directory) -> Error {
    Error::for_path(ErrorKind::NotFound, directory.path(), "holds no database")
}

/// Fails unless the directory is absent or empty.
pub(crate) fn require_no_database(directory: &Directory) -> Result<()> {
    if list_database_files(directory)?.iter().all(|&name| name == FileName::Lock) {
        return Ok(());
    }
    Err(Error::for_path(ErrorKind::InvalidInput, directory.path(), "already holds a database"))
}

/// Recovers a directory whose lock the caller holds. `listing` is its files.
pub(super) fn recover_locked(
    table_cache: &TableCache,
    listing: &[FileName],
) -> Result<RecoveredState> {
    let directory = table_cache.get_directory();
    let manifest = StoredManifest::read(table_cache)?;
    let version = manifest.build_version(directory)?;
    check_headroom(listing.len() * MAP_ENTRY_BYTES)?;
    let existing: HashSet<_> = listing.iter().collect();
    if let Some(missing) = version.iter_file_names().find(|name| !existing.contains(name)) {
        return Err(directory.make_missing_error(missing));
    }
    check_for_lost_edits(directory, &manifest, listing)?;
    let logs = open_logs(directory, &version)?;
    replay_logs(directory, manifest, version, &logs)
}

/// Recovers a directory that may have a writer, and pins its tables. The writer can remove a file
/// just before it is opened, or complete a record just after it is read. Both look like corruption,
/// so an error is returned only if it occurs twice at the same position.
pub(crate) fn recover_beside_writer(table_cache: &TableCache) -> Result<RecoveredState> {
    let directory = table_cache.get_directory();
    // It keeps the tables of the last attempt pinned, so that the next has only new ones to open.
    let mut pinned_version = None;
    let mut last_error: Option<Error> = None;
    for _ in 0..MAX_ATTEMPTS_BESIDE_WRITER {
        match try_recover_beside_writer(table_cache, &mut pinned_version) {
            Ok(Some(recovered)) => return Ok(recovered),
            Ok(None) => {}
            Err(error) if error.is_fatal() => return Err(error),
            Err(error) => {
                let position = (error.path(), error.offset());
                if last_error.is_some_and(|last| (last.path(), last.offset()) == position) {
                    return Err(error);
                }
                last_error = Some(error);
            }
        }
    }
    Err(Error::for_path(
        ErrorKind::Locked,
        directory.path(),
        "keeps changing faster than it can be read; try again",
    ))
}

/// `None` if the manifest changed in a way that the WALs may depend on.
fn try_recover_beside_writer(
    table_cache: &TableCache,
    pinned_version: &mut Option<Version>,
) -> Result<Option<RecoveredState>> {
    let directory = table_cache.get_directory();
    let listing = list_database_files(directory)?;
    let manifest = StoredManifest::read(table_cache)?;
    let version = pinned_version.insert(manifest.build_version(directory)?).clone();
    check_for_lost_edits(directory, &manifest, &listing)?;
    // The WALs come first, because a writer removes them sooner.
    let logs = open_logs(directory, &version)?;

    // WALs that are read after their manifest may hold writes that followed a later edit: the
    // creation or removal of a keyspace, or a bulk load, which always replaces the oldest WAL.
    let [before, after] =
        [&manifest.contents, &StoredManifest::read(table_cache)?.contents].map(|edit| {
            (
                edit.logs.first().map(|log| log.number),
                edit.last_sequence,
                edit.last_keyspace,
                edit.keyspaces.len(),
            )
        });
    for file in version.iter_stored_files() {
        file.pin_file()?;
    }
    if before == after {
        replay_logs(directory, manifest, version, &logs).map(Some)
    } else {
        Ok(None)
    }
}

/// A WAL gets its first record only after the manifest names it. So a nonempty WAL that is newer
/// than the manifest shows that the manifest has lost its end.
fn check_for_lost_edits(
    directory: &Directory,
    manifest: &StoredManifest,
    listing: &[FileName],
) -> Result<()> {
    for &name in listing {
        if matches!(name, FileName::Log(number) if number >= manifest.contents.next_file_number)
            && LogReader::open(directory, name, None)?.read_records().next().is_some()
        {
            let cause = Malformed::Corrupt("it ends before the edit that added the newest log");
            return Err(cause.at(&directory.get_path(manifest.get_file_name()), manifest.len));
        }
    }
    Ok(())
}

fn open_logs(directory: &Directory, version: &Version) -> Result<Vec<LogReader>> {
    let logs = version.logs.iter();
    logs.map(|log| LogReader::open(directory, FileName::Log(log.number), log.closed_len)).collect()
}

/// One memtable takes all the WALs, so that one flush makes them obsolete together. A WAL beyond a
/// gap must never outlive the WAL that shows the gap.
fn replay_logs(
    directory: &Directory,
    manifest: StoredManifest,
    version: Version,
    logs: &[LogReader],
) -> Result<RecoveredState> {
    let batches = replay_wals(logs)?;
    let mut size = WriteSize::default();
    for &(default_keyspace, ref batch) in &batches {
        let batch = batch.as_batch();
        // A keyspace takes writes only after the edit that creates it is durable.
        let mut keyspaces = batch.iter().map(|write| write.keyspace.unwrap_or(default_keyspace));
        if keyspaces.any(|keyspace| keyspace > version.last_keyspace) {
            let cause = Malformed::Corrupt("it ends before the edit that created a keyspace");
            return Err(cause.at(&directory.get_path(manifest.get_file_name()), manifest.len));
        }
        size.entry_count += batch.get_count();
        size.data_bytes += batch.as_bytes().len();
    }
    let mut memtable = MemtableWriter::new(0, size, version.hash_seed)?;
    let last_sequence = memtable.insert_batches(&batches, version.last_sequence);
    let StoredManifest { number: manifest_number, possibly_live_files, .. } = manifest;
    Ok(RecoveredState { version, manifest_number, possibly_live_files, memtable, last_sequence })
}

impl RecoveredState {
    /// The state of a database that is about to be created.
    pub(super) fn new_empty(version: Version) -> Result<Self> {
        Ok(Self {
            memtable: MemtableWriter::new(0, WriteSize::default(), version.hash_seed)?,
            last_sequence: version.last_sequence,
            version,
            manifest_number: FileNumber(0),
            possibly_live_files: Vec::new(),
        })
    }
}
