//! Reads a format 1 manifest, and converts it to a version edit. It writes nothing: the upgrade is
//! the first manifest that a writable open writes, which replaces `MANIFEST` atomically.
//!
//! Format 1 has no key bounds in the manifest, so every table is opened here. It also keeps range
//! tombstones by run. Each is divided among the run's tables, whose spans grow to include it.

use std::sync::Arc;

use super::table_cache::TableHandle;
use super::version_edit::{decode_counter, decode_keyspace_id, decode_keyspace_name};
use super::{
    FileMetadata, KeyspaceDescriptor, LiveLog, RunId, StoredManifest, TableCache, VersionEdit,
};
use crate::base::key::{HashSeed, KeyspaceId, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::base::range_tombstone::RangeTombstone;
use crate::fs::{FileName, FileNumber};
use crate::options::settings::Settings;
use crate::table::Table;
use crate::util::allocation::{HeadroomProbe, allocate_items, push_item, reserve_items};
use crate::util::bytewise::successor;
use crate::util::coding::Decoder;
use crate::util::error::{Decoded, Error, Result, propagate_fatal, require};

pub(super) struct Manifest {
    next_file_number: FileNumber,
    last_sequence: SequenceNumber,
    last_keyspace: KeyspaceId,
    logs: Vec<LiveLog>,
    /// Each keyspace with its runs, newest first.
    keyspaces: Vec<(KeyspaceDescriptor, Vec<Run>)>,
}

struct Run {
    level: u8,
    tables: Vec<TableEntry>,
    range_tombstones: Vec<RangeTombstone>,
}

struct TableEntry {
    number: FileNumber,
    file_size: u64,
    fingerprint: u32,
    base_sequence: SequenceNumber,
}

impl Manifest {
    pub fn decode(decoder: &mut Decoder<'_>) -> Decoded<Self> {
        let next_file_number = FileNumber(decode_counter(decoder)?);
        let last_sequence = SequenceNumber(decode_counter(decoder)?);
        let last_keyspace = decode_keyspace_id(decoder)?;
        let logs = decoder.list(LiveLog::decode)?;
        let keyspaces = decoder.list(|decoder| {
            let (id, name) = (decode_keyspace_id(decoder)?, decode_keyspace_name(decoder)?);
            let settings = Settings::decode_format_v1_fields(decoder)?;
            let (keyspace, runs) =
                (KeyspaceDescriptor { id, name, settings }, decoder.list(Run::decode)?);
            require(runs.is_sorted_by_key(|run| run.level), "the levels are out of order")?;
            Ok((keyspace, runs))
        })?;
        Ok(Self { next_file_number, last_sequence, last_keyspace, logs, keyspaces })
    }

    pub fn convert(self, table_cache: &TableCache) -> Result<StoredManifest> {
        let hash_seed = HashSeed(0);
        table_cache.set_hash_seed(hash_seed);
        let mut contents = VersionEdit {
            next_file_number: self.next_file_number,
            hash_seed: Some(hash_seed),
            last_sequence: Some(self.last_sequence),
            last_keyspace: Some(self.last_keyspace),
            logs: self.logs,
            ..VersionEdit::default()
        };
        let (mut table_error, mut probe) = (None, HeadroomProbe::default());
        for (keyspace, runs) in self.keyspaces {
            // A run without tables passes its tombstones to the next older run. With the last
            // sequence number they hide every entry there, as they did by their age.
            let mut passed_down = Vec::new();
            for (ordinal, mut run) in (0..runs.len() as u64).rev().zip(runs) {
                if run.tables.is_empty() {
                    reserve_items(&mut passed_down, run.range_tombstones.len())?;
                    let spans = run.range_tombstones.into_iter().map(|tombstone| tombstone.span);
                    passed_down.extend(
                        spans.map(|span| RangeTombstone { span, sequence: self.last_sequence }),
                    );
                } else {
                    reserve_items(&mut run.range_tombstones, passed_down.len())?;
                    reserve_items(&mut contents.new_files, run.tables.len())?;
                    run.range_tombstones.append(&mut passed_down);
                    let id = RunId { level: run.level, ordinal };
                    contents.add_files(
                        keyspace.id,
                        id,
                        run.convert(table_cache, &mut table_error, &mut probe)?,
                    );
                }
            }
            push_item(&mut contents.keyspaces, keyspace)?;
        }
        let possibly_live_files = Vec::new();
        Ok(StoredManifest {
            number: FileNumber(0),
            len: 0,
            contents,
            possibly_live_files,
            table_error,
        })
    }
}

impl Run {
    fn decode(decoder: &mut Decoder<'_>) -> Decoded<Self> {
        let level = decoder.u8()?;
        let tables = decoder.list(|decoder| {
            Ok(TableEntry {
                number: FileNumber(decode_counter(decoder)?),
                file_size: super::version_edit::decode_limited(decoder, 1 << 44)?,
                fingerprint: decoder.u32()?,
                base_sequence: SequenceNumber(decode_counter(decoder)?),
            })
        })?;
        Ok(Self { level, tables, range_tombstones: RangeTombstone::decode_list(decoder)? })
    }

    fn convert(
        self,
        table_cache: &TableCache,
        first_error: &mut Option<Error>,
        probe: &mut HeadroomProbe,
    ) -> Result<Vec<Arc<FileMetadata>>> {
        probe.add_bytes(self.tables.len() * size_of::<TableHandle>())?;
        let mut handles = allocate_items(self.tables.len())?;
        for entry in &self.tables {
            let handle =
                table_cache.get_handle(entry.number, entry.file_size, entry.fingerprint.into());
            handles.push(handle.map_err(|cause| {
                cause.at(&table_cache.get_directory().get_path(FileName::Manifest), 0)
            })?);
        }
        let mut tables: Vec<Option<&Table>> = allocate_items(handles.len())?;
        for handle in &handles {
            let table =
                handle.load_table(|table| require(table.properties.entries > 0, "it is empty"));
            tables.push(
                propagate_fatal(table)?
                    .map_err(|error| first_error.get_or_insert(error).clone())
                    .ok(),
            );
        }

        // Disjoint fragments in key order, so that each table finds its own by binary search.
        let mut fragments = Vec::new();
        RangeTombstone::append_fragments(&self.range_tombstones, &mut fragments)?;
        let mut files = allocate_items(tables.len())?;
        // The keys before this one belong to earlier tables.
        let mut start = Vec::new();
        for (index, &table) in tables.iter().enumerate() {
            let next_table = tables[index + 1..].iter().flatten().next();
            let end = match (table, next_table) {
                (_, None) => None,
                (Some(table), Some(_)) => Some(successor(&table.properties.largest)),
                (None, Some(next_table)) => Some(next_table.properties.smallest.clone()),
            };
            let bounds = KeySpan { start: start.clone(), end };
            let first =
                fragments.partition_point(|fragment| fragment.span.ends_before(&bounds.start));
            let overlapping = fragments[first..]
                .iter()
                .take_while(|fragment| !bounds.ends_before(&fragment.span.start));
            let mut inherited = Vec::new();
            RangeTombstone::append_truncated(overlapping, &bounds, &mut inherited)?;
            let mut file = FileMetadata::new(handles[index].clone(), table, inherited);
            match table {
                Some(table) => start = successor(&table.properties.largest),
                None => file.span = bounds,
            }
            probe.add_bytes(size_of::<FileMetadata>() + file.totals.metadata_bytes as usize)?;
            files.push(Arc::new(file.with_base_sequence(self.tables[index].base_sequence)));
        }
        Ok(files)
    }
}
