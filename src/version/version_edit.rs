//! The difference between two versions, as the manifest stores it (LevelDB's `db/version_edit.cc`).

use std::collections::BTreeMap;
use std::sync::Arc;

use super::table_cache::TableHandle;
use super::{BlobFile, FileMetadata, KeyspaceDescriptor, RunId, TableCache};
use crate::base::key::{HashSeed, KeyspaceId, SequenceNumber};
use crate::fs::{FileName, FileNumber};
use crate::options::settings::Compression;
use crate::options::settings::Settings;
use crate::util::allocation::{HeadroomProbe, check_headroom_decoded, push_decoded, reserve_bytes};
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, Malformed, Result, require};

/// File and sequence numbers stay far below this, which leaves them room to grow without overflow.
const MAX_COUNTER: u64 = 1 << 55;
/// An upper bound on the encoded size of one field, without its keyspace name or file metadata.
const MAX_FIELD_BYTES: usize = 64;

const TAG_NEXT_FILE_NUMBER: u8 = 1;
const TAG_HASH_SEED: u8 = 2;
const TAG_LAST_SEQUENCE: u8 = 3;
const TAG_LAST_KEYSPACE: u8 = 4;
const TAG_LOG_NUMBER: u8 = 5;
const TAG_LOG: u8 = 6;
const TAG_KEYSPACE: u8 = 7;
const TAG_DROPPED_KEYSPACE: u8 = 8;
const TAG_DELETED_FILE: u8 = 9;
const TAG_NEW_FILE: u8 = 10;
const TAG_UNUSED_LOG: u8 = 11;

/// An edit is applied atomically, in the order of these fields. It names files and runs by id, so
/// the edits of concurrent jobs can be applied in any order.
#[derive(Clone, Default)]
pub(crate) struct VersionEdit {
    /// The manifest's writer sets it.
    pub next_file_number: FileNumber,
    pub hash_seed: Option<HashSeed>,
    pub last_sequence: Option<SequenceNumber>,
    pub last_keyspace: Option<KeyspaceId>,
    /// Makes the WALs with lower numbers obsolete.
    pub log_number: Option<FileNumber>,
    /// WALs to add or update.
    pub logs: Vec<LiveLog>,
    /// Removes a WAL whose first record could not be written.
    pub unused_log: Option<FileNumber>,
    /// Keyspaces to create or reconfigure.
    pub keyspaces: Vec<KeyspaceDescriptor>,
    pub dropped_keyspaces: Vec<KeyspaceId>,
    /// Changes to the files of a keyspace that has been dropped are ignored.
    pub deleted_files: Vec<FileChange<FileNumber>>,
    /// A file that is both deleted and added has been moved or trimmed.
    pub new_files: Vec<FileChange<Arc<FileMetadata>>>,
}

#[derive(Clone)]
pub(crate) struct FileChange<File> {
    pub keyspace: KeyspaceId,
    pub run: RunId,
    pub file: File,
}

#[derive(Clone, Copy)]
pub(crate) struct LiveLog {
    pub number: FileNumber,
    /// Set by a clean close. A WAL that is shorter than this is corrupt.
    pub closed_len: Option<u64>,
}

impl LiveLog {
    pub(super) fn decode(decoder: &mut Decoder<'_>) -> Decoded<Self> {
        let number = FileNumber(decode_counter(decoder)?);
        Ok(Self { number, closed_len: decoder.varint()?.checked_sub(1) })
    }
}

impl VersionEdit {
    /// Whether one of the edit's keyspaces or new tables needs the Cargo feature `zstd`.
    pub(super) fn uses_zstd(&self) -> bool {
        self.keyspaces.iter().any(|keyspace| keyspace.settings.compression == Compression::Zstd)
            || self.new_files.iter().any(|change| change.file.uses_zstd)
    }

    pub fn add_files(
        &mut self,
        keyspace: KeyspaceId,
        run: RunId,
        files: impl IntoIterator<Item = Arc<FileMetadata>>,
    ) {
        self.new_files.extend(files.into_iter().map(|file| FileChange { keyspace, run, file }));
    }

    /// The total size of the tables and blob files that this edit would be the first to name, of
    /// those that `is_counted` accepts.
    pub fn compute_created_bytes(&self, is_counted: impl Fn(FileName) -> bool) -> u64 {
        let tables = self.new_files.iter().map(|change| &change.file);
        let blob_files = tables
            .clone()
            .flat_map(|table| &table.blob_references)
            .map(|reference| &**reference.file);
        let files = tables
            .map(|table| &**table.handle)
            .chain(blob_files)
            .filter(|file| file.is_temporary() && is_counted(file.name));
        files.map(|file| (file.name, file.file_size)).collect::<BTreeMap<_, _>>().values().sum()
    }

    pub fn delete_file(&mut self, keyspace: KeyspaceId, run: RunId, number: FileNumber) {
        self.deleted_files.push(FileChange { keyspace, run, file: number });
    }

    pub(super) fn encode(&self, next_file_number: FileNumber) -> Result<Vec<u8>> {
        let mut out = vec![TAG_NEXT_FILE_NUMBER];
        out.put_varint(next_file_number.0);
        let counters = [
            (TAG_HASH_SEED, self.hash_seed.map(|seed| seed.0)),
            (TAG_LAST_SEQUENCE, self.last_sequence.map(|sequence| sequence.0)),
            (TAG_LAST_KEYSPACE, self.last_keyspace.map(|keyspace| keyspace.0.into())),
            (TAG_LOG_NUMBER, self.log_number.map(|number| number.0)),
            (TAG_UNUSED_LOG, self.unused_log.map(|number| number.0)),
        ];
        for (tag, value) in counters {
            if let Some(value) = value {
                out.push(tag);
                out.put_varint(value);
            }
        }
        for log in &self.logs {
            reserve_bytes(&mut out, MAX_FIELD_BYTES)?;
            out.push(TAG_LOG);
            out.put_varint(log.number.0);
            out.put_varint(log.closed_len.map_or(0, |len| len + 1));
        }
        for keyspace in &self.keyspaces {
            reserve_bytes(&mut out, MAX_FIELD_BYTES + keyspace.name.len())?;
            out.push(TAG_KEYSPACE);
            out.put_varint(keyspace.id.0.into());
            out.put_bytes(keyspace.name.as_bytes());
            keyspace.settings.encode(&mut out);
        }
        for keyspace in &self.dropped_keyspaces {
            reserve_bytes(&mut out, MAX_FIELD_BYTES)?;
            out.push(TAG_DROPPED_KEYSPACE);
            out.put_varint(keyspace.0.into());
        }
        for change in &self.deleted_files {
            reserve_bytes(&mut out, MAX_FIELD_BYTES)?;
            change.encode_location(TAG_DELETED_FILE, &mut out);
            out.put_varint(change.file.0);
        }
        for change in &self.new_files {
            reserve_bytes(&mut out, MAX_FIELD_BYTES)?;
            change.encode_location(TAG_NEW_FILE, &mut out);
            change.file.encode(&mut out)?;
        }
        Ok(out)
    }

    pub(super) fn decode(
        encoded: &[u8],
        table_cache: &TableCache,
        probe: &mut HeadroomProbe,
    ) -> Decoded<Self> {
        let (mut edit, decoder) = (Self::default(), &mut Decoder(encoded));
        while !decoder.0.is_empty() {
            match decoder.u8()? {
                TAG_NEXT_FILE_NUMBER => {
                    edit.next_file_number = FileNumber(decode_counter(decoder)?)
                }
                TAG_HASH_SEED => edit.hash_seed = Some(HashSeed(decoder.varint()?)),
                TAG_LAST_SEQUENCE => {
                    edit.last_sequence = Some(SequenceNumber(decode_counter(decoder)?))
                }
                TAG_LAST_KEYSPACE => edit.last_keyspace = Some(decode_keyspace_id(decoder)?),
                TAG_LOG_NUMBER => edit.log_number = Some(FileNumber(decode_counter(decoder)?)),
                TAG_UNUSED_LOG => edit.unused_log = Some(FileNumber(decode_counter(decoder)?)),
                TAG_LOG => push_decoded(&mut edit.logs, LiveLog::decode(decoder)?)?,
                TAG_KEYSPACE => {
                    let keyspace = decode_keyspace(decoder)?;
                    probe.add_decoded_bytes(keyspace.estimate_encoded_bytes() as usize)?;
                    push_decoded(&mut edit.keyspaces, keyspace)?;
                }
                TAG_DROPPED_KEYSPACE => {
                    push_decoded(&mut edit.dropped_keyspaces, decode_keyspace_id(decoder)?)?
                }
                TAG_DELETED_FILE => {
                    let (keyspace, run) = decode_location(decoder)?;
                    let file = FileNumber(decode_counter(decoder)?);
                    push_decoded(&mut edit.deleted_files, FileChange { keyspace, run, file })?;
                }
                TAG_NEW_FILE => {
                    let (keyspace, run) = decode_location(decoder)?;
                    let file = Arc::new(FileMetadata::decode(decoder, table_cache)?);
                    probe.add_decoded_bytes(
                        size_of::<(FileMetadata, TableHandle)>()
                            + file.blob_references.len() * size_of::<BlobFile>()
                            + file.totals.metadata_bytes as usize,
                    )?;
                    push_decoded(&mut edit.new_files, FileChange { keyspace, run, file })?;
                }
                _ => return Err(Malformed::Corrupt("a version edit has an unknown tag")),
            }
        }
        Ok(edit)
    }
}

impl<File> FileChange<File> {
    fn encode_location(&self, tag: u8, out: &mut Vec<u8>) {
        out.push(tag);
        out.put_varint(self.keyspace.0.into());
        out.push(self.run.level);
        out.put_varint(self.run.ordinal);
    }
}

fn decode_location(decoder: &mut Decoder<'_>) -> Decoded<(KeyspaceId, RunId)> {
    let keyspace = decode_keyspace_id(decoder)?;
    Ok((keyspace, RunId { level: decoder.u8()?, ordinal: decode_counter(decoder)? }))
}

fn decode_keyspace(decoder: &mut Decoder<'_>) -> Decoded<KeyspaceDescriptor> {
    let (id, name) = (decode_keyspace_id(decoder)?, decode_keyspace_name(decoder)?);
    Ok(KeyspaceDescriptor { id, name, settings: Settings::decode(decoder)? })
}

pub(super) fn decode_keyspace_name(decoder: &mut Decoder<'_>) -> Decoded<Arc<str>> {
    let name = decoder.text()?;
    check_headroom_decoded(name.len())?;
    Ok(name.into())
}

pub(super) fn decode_keyspace_id(decoder: &mut Decoder<'_>) -> Decoded<KeyspaceId> {
    Ok(KeyspaceId(decode_limited(decoder, KeyspaceId::MAX.0.into())? as u32))
}

pub(super) fn decode_counter(decoder: &mut Decoder<'_>) -> Decoded<u64> {
    decode_limited(decoder, MAX_COUNTER)
}

pub(super) fn decode_limited(decoder: &mut Decoder<'_>, max_value: u64) -> Decoded<u64> {
    let value = decoder.varint()?;
    require(value <= max_value, "a number is out of range")?;
    Ok(value)
}
