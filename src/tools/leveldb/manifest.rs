//! LevelDB's manifest: a record file of edits to the set of live tables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::block::InternalKey;
use super::directory::make_foreign_engine_error;
use super::records::{FileKind, FileSummary, for_each_record};
use crate::util::allocation::{HeadroomProbe, copy_decoded, push_decoded};
use crate::util::coding::Decoder;
use crate::util::error::{Decoded, Malformed, Result};

/// RocksDB and Pebble number their own fields from here.
const FIRST_FOREIGN_TAG: u64 = 100;

pub(super) enum Change {
    Comparator(Vec<u8>),
    LogNumber(u64),
    PreviousLogNumber(u64),
    NextFileNumber(u64),
    LastSequence(u64),
    CompactionPointer(u8, InternalKey),
    RemoveTable(u8, u64),
    AddTable(LiveTable),
    Foreign,
}

#[derive(Debug)]
pub(super) struct LiveTable {
    pub level: u8,
    pub number: u64,
    pub size: u64,
    pub smallest: InternalKey,
    pub largest: InternalKey,
}

pub(super) fn decode_edit(record: &[u8]) -> Decoded<Vec<Change>> {
    let (mut fields, mut changes) = (Decoder(record), Vec::new());
    while !fields.0.is_empty() {
        let change = match fields.varint()? {
            1 => Change::Comparator(copy_decoded(fields.bytes()?)?),
            2 => Change::LogNumber(fields.varint()?),
            3 => Change::NextFileNumber(fields.varint()?),
            4 => Change::LastSequence(fields.varint()?),
            5 => Change::CompactionPointer(
                fields.read_varint_as()?,
                InternalKey::decode(fields.bytes()?)?,
            ),
            6 => Change::RemoveTable(fields.read_varint_as()?, fields.varint()?),
            7 => Change::AddTable(LiveTable {
                level: fields.read_varint_as()?,
                number: fields.varint()?,
                size: fields.varint()?,
                smallest: InternalKey::decode(fields.bytes()?)?,
                largest: InternalKey::decode(fields.bytes()?)?,
            }),
            9 => Change::PreviousLogNumber(fields.varint()?),
            FIRST_FOREIGN_TAG.. => return Ok(vec![Change::Foreign]),
            _ => return Err(Malformed::Corrupt("an edit has a field of an unknown kind")),
        };
        push_decoded(&mut changes, change)?;
    }
    Ok(changes)
}

/// The state that results from all edits.
#[derive(Debug, Default)]
pub(super) struct Manifest {
    pub path: PathBuf,
    pub summary: FileSummary,
    pub last_sequence: u64,
    pub comparator: Option<Vec<u8>>,
    pub log_number: u64,
    pub previous_log_number: u64,
    pub tables: BTreeMap<(u8, u64), LiveTable>,
}

impl Manifest {
    pub fn read(path: &Path) -> Result<Self> {
        let (mut manifest, mut log_number) = (Self { path: path.into(), ..Self::default() }, None);
        let mut probe = HeadroomProbe::default();
        manifest.summary = for_each_record(path, FileKind::Manifest, |range, record| {
            let changes = decode_edit(record).map_err(|cause| cause.at(path, range.start))?;
            // An edit's removals come before its additions, wherever they are written.
            for change in &changes {
                if let Change::RemoveTable(level, number) = *change {
                    manifest.tables.remove(&(level, number));
                }
            }
            for change in changes {
                match change {
                    Change::Comparator(name) => manifest.comparator = Some(name),
                    Change::LogNumber(number) => log_number = Some(number),
                    Change::PreviousLogNumber(number) => manifest.previous_log_number = number,
                    Change::AddTable(table) => {
                        // A node of the map may be half empty.
                        let key_bytes = table.smallest.key.len() + table.largest.key.len();
                        probe.add_bytes(2 * size_of::<((u8, u64), LiveTable)>() + key_bytes)?;
                        manifest.tables.insert((table.level, table.number), table);
                    }
                    Change::Foreign => {
                        return Err(make_foreign_engine_error(path, "RocksDB or Pebble"));
                    }
                    Change::LastSequence(number) => manifest.last_sequence = number,
                    Change::RemoveTable(..)
                    | Change::NextFileNumber(_)
                    | Change::CompactionPointer(..) => {}
                }
            }
            Ok(true)
        })?;
        manifest.log_number =
            log_number.ok_or_else(|| Malformed::TRUNCATED.at(path, manifest.summary.file_size))?;
        Ok(manifest)
    }
}
