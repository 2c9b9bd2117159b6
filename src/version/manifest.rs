//! The manifest: a log of version edits, and the small file that names the current log.
//!
//! `MANIFEST-NNNNNN` corresponds to LevelDB's file of that name, and `MANIFEST` to its `CURRENT`. A
//! manifest log starts with an edit that describes a whole version. It has the WAL's record format,
//! so corruption before a sync point is an error and not a shorter history. An empty edit follows
//! each sync, so that the last real edit has a sync point after it too.

use std::ops::Range;

use super::{TableCache, Version, VersionBuilder, VersionEdit, format_v1};
use crate::base::key::HashSeed;
use crate::fs::{Directory, FileName, FileNumber};
use crate::util::allocation::{HeadroomProbe, push_decoded, reserve_decoded};
use crate::util::coding::{Decoder, Encoder, Signature, seal, unseal};
use crate::util::error::{Decoded, Error, Malformed, Result};
use crate::util::zstd;
use crate::wal::{LogReader, LogWriter, SyncableLog};

use super::version_edit::decode_counter;

/// In version 1, `MANIFEST` describes the whole database; see [`format_v1`].
const POINTER_SIGNATURE: Signature = Signature { magic: *b"siftmani", version: 2 };
const LOG_SIGNATURE: Signature = Signature { magic: *b"siftedit", version: 1 };

pub(crate) struct ManifestWriter {
    log: LogWriter,
}

impl ManifestWriter {
    /// Writes `version` to a new manifest log, which [`install_pointer`](Self::install_pointer) then
    /// makes the current one.
    pub fn create(directory: &Directory, number: FileNumber, version: &Version) -> Result<Self> {
        let name = FileName::ManifestLog(number);
        directory.remove(name)?;
        let mut log = LogWriter::new(directory.create(name)?, number);
        let mut signature = Vec::new();
        signature.put_signature(LOG_SIGNATURE);
        log.add_record(&signature)?;
        log.add_record(&version.to_edit()?.encode(directory.next_file_number())?)?;
        let writer = Self { log };
        writer.prepare_pointer(directory)?;
        Ok(writer)
    }

    pub(super) fn get_len(&self) -> u64 {
        self.log.get_progress().get_written_len()
    }

    /// Appends `edits`, and makes them durable with one sync.
    pub(super) fn append_edits<'a>(
        &mut self,
        directory: &Directory,
        edits: impl Iterator<Item = &'a VersionEdit> + Clone,
    ) -> Result<()> {
        // The files that an edit names must be durable before the edit is.
        if edits.clone().any(|edit| !edit.new_files.is_empty() || !edit.logs.is_empty()) {
            directory.sync()?;
        }
        for edit in edits {
            self.log.add_record(&edit.encode(directory.next_file_number())?)?;
        }
        self.log.get_progress().sync()
    }

    /// Appends an empty edit, whose header records the last sync.
    pub(super) fn append_sync_point(&mut self, directory: &Directory) -> Result<()> {
        self.log.add_record(&VersionEdit::default().encode(directory.next_file_number())?)
    }

    /// Syncs the log, and atomically replaces `MANIFEST` with the log's number and length.
    pub(super) fn write_pointer(&self, directory: &Directory) -> Result<()> {
        self.prepare_pointer(directory)?;
        Self::install_pointer(directory)
    }

    fn prepare_pointer(&self, directory: &Directory) -> Result<()> {
        let progress = self.log.get_progress();
        progress.sync()?;
        directory.remove(FileName::NextManifest)?;
        let mut file = directory.create(FileName::NextManifest)?;
        file.append(&seal(POINTER_SIGNATURE, |out| {
            out.put_varint(progress.number.0);
            out.put_varint(self.get_len());
        }))?;
        file.sync_and_close()?;
        // The log and the files that it names must be durable before the pointer is.
        directory.sync()
    }

    /// After an error, either the old or the prepared pointer may be current.
    pub fn install_pointer(directory: &Directory) -> Result<()> {
        directory.rename(FileName::NextManifest, FileName::Manifest)?;
        directory.sync()
    }
}

/// The state that a manifest describes.
pub(crate) struct StoredManifest {
    /// The number of the manifest log; 0 for format 1, which has none.
    pub number: FileNumber,
    /// The length of the log's valid records.
    pub len: u64,
    /// The edit that builds the state from an empty version.
    pub contents: VersionEdit,
    /// Files that only edits with no known sync have made obsolete. A power cut could revive them.
    pub possibly_live_files: Vec<FileName>,
    /// Format 1 keeps key bounds in the tables alone. If one is unreadable, this is the error, and
    /// its metadata in `contents` is a placeholder.
    pub table_error: Option<Error>,
}

enum ManifestFile {
    Format1(format_v1::Manifest),
    Pointer { number: FileNumber, synced_len: u64 },
}

impl StoredManifest {
    /// Reads the current manifest, and keeps the directory from reusing the file numbers in it.
    pub fn read(table_cache: &TableCache) -> Result<Self> {
        let directory = table_cache.get_directory();
        let bytes = directory.read(FileName::Manifest)?;
        let file = unseal(POINTER_SIGNATURE, &bytes, |decoder, version| {
            if version == 1 {
                return format_v1::Manifest::decode(decoder).map(ManifestFile::Format1);
            }
            let number = FileNumber(decode_counter(decoder)?);
            Ok(ManifestFile::Pointer { number, synced_len: decoder.varint()? })
        });
        let manifest =
            match file.map_err(|cause| cause.at(&directory.get_path(FileName::Manifest), 0))? {
                ManifestFile::Format1(manifest) => manifest.convert(table_cache)?,
                ManifestFile::Pointer { number, synced_len } => {
                    Self::read_log(table_cache, number, synced_len)?
                }
            };
        directory.skip_file_numbers_below(manifest.contents.next_file_number);
        Ok(manifest)
    }

    /// Replays a manifest log, of which at least `min_synced_len` bytes have been synced.
    pub fn read_log(
        table_cache: &TableCache,
        number: FileNumber,
        min_synced_len: u64,
    ) -> Result<Self> {
        let log =
            LogReader::open(table_cache.get_directory(), FileName::ManifestLog(number), None)?;
        let synced_len =
            log.read_records().map(|record| record.synced_len).fold(min_synced_len, u64::max);
        let mut builder = VersionBuilder::new(Version::new(HashSeed::default()));
        let (mut next_file_number, mut possibly_live_files) = (FileNumber(0), Vec::new());
        let (mut edit_count, mut len) = (0, 0);
        visit_edits(&log, table_cache, |range, edit| {
            builder.apply_edit(&edit)?;
            let obsolete_files = std::mem::take(&mut builder.obsolete_files);
            if range.end > synced_len {
                reserve_decoded(&mut possibly_live_files, obsolete_files.len())?;
                possibly_live_files.extend(obsolete_files.into_keys());
            }
            next_file_number = next_file_number.max(edit.next_file_number);
            (edit_count, len) = (edit_count + 1, range.end);
            Ok(())
        })?;
        if edit_count == 0 || len < synced_len {
            return Err(log.create_lost_record_error(len));
        }
        let (version, _) = builder.finish().map_err(|cause| log.create_error(cause, 0))?;
        table_cache.set_hash_seed(version.hash_seed);
        let contents = VersionEdit { next_file_number, ..version.to_edit()? };
        if !zstd::IS_AVAILABLE && contents.uses_zstd() {
            return Err(Malformed::NeedsZstd
                .within(&table_cache.get_directory().path().display().to_string()));
        }
        Ok(Self { number, len, contents, possibly_live_files, table_error: None })
    }

    pub fn get_file_name(&self) -> FileName {
        if self.number.0 == 0 { FileName::Manifest } else { FileName::ManifestLog(self.number) }
    }

    pub fn build_version(&self, directory: &Directory) -> Result<Version> {
        if let Some(error) = &self.table_error {
            return Err(error.clone());
        }
        let (version, _) =
            VersionBuilder::apply_edits(Version::new(HashSeed::default()), [&self.contents])
                .map_err(|cause| cause.at(&directory.get_path(self.get_file_name()), 0))?;
        let is_unallocated =
            |name: FileName| name.get_shared_number() >= Some(self.contents.next_file_number);
        if version.iter_file_names().any(is_unallocated) {
            let cause = Malformed::Corrupt("a file number is out of range");
            return Err(cause.at(&directory.get_path(self.get_file_name()), 0));
        }
        Ok(version)
    }
}

/// The edits of a manifest log, each with its position in the file.
pub(crate) fn read_manifest_edits(
    table_cache: &TableCache,
    number: FileNumber,
) -> Result<Vec<(Range<u64>, VersionEdit)>> {
    let log = LogReader::open(table_cache.get_directory(), FileName::ManifestLog(number), None)?;
    let mut edits = Vec::new();
    visit_edits(&log, table_cache, |range, edit| push_decoded(&mut edits, (range, edit)))?;
    Ok(edits)
}

fn visit_edits(
    log: &LogReader,
    table_cache: &TableCache,
    mut visit: impl FnMut(Range<u64>, VersionEdit) -> Decoded<()>,
) -> Result<()> {
    let (mut len, mut probe) = (0, HeadroomProbe::default());
    for record in log.read_records() {
        let result = if len == 0 {
            Decoder(record.payload).read_signature(LOG_SIGNATURE).map(drop)
        } else {
            VersionEdit::decode(record.payload, table_cache, &mut probe)
                .and_then(|edit| visit(record.range.clone(), edit))
        };
        result.map_err(|cause| log.create_error(cause, len))?;
        len = record.range.end;
    }
    log.check_end(len)
}
