//! LevelDB's directories and files as `inspect` shows them.

use std::path::Path;

use super::directory::make_foreign_engine_error;
use super::manifest::{Change, LiveTable, decode_edit};
use super::records::{FileKind, decode_batch, for_each_record};
use super::table::FOOTER_BYTES;
use super::{LevelDb, Table};
use crate::base::key::{Entry, EntryKind};
use crate::base::layout::{Field, Part, RunLayout, TableLayout, TreeLayout};
use crate::base::value::Value;
use crate::util::allocation::{HeadroomProbe, allocate_items, push_item, reserve_bytes};
use crate::util::error::Result;

impl LevelDb {
    /// The levels and their tables. Each table of level 0 is a run of its own.
    pub fn layout(&self) -> Result<TreeLayout> {
        let mut probe = HeadroomProbe::default();
        let mut runs = Vec::new();
        for run in self.list_runs()? {
            let mut tables = allocate_items(run.len())?;
            for live in &run {
                probe.add_bytes(
                    size_of::<TableLayout>() + live.smallest.key.len() + live.largest.key.len(),
                )?;
                tables.push(self.describe_live_table(live)?);
            }
            push_item(&mut runs, RunLayout { level: run[0].level, tables, range_deletions: 0 })?;
        }
        Ok(TreeLayout { keyspace: String::new(), runs })
    }

    fn describe_live_table(&self, live: &LiveTable) -> Result<TableLayout> {
        let table = self.open_table(live)?;
        let filters = table.read_filters()?;
        Ok(TableLayout {
            file: table.get_file_name(),
            file_bytes: live.size,
            smallest: Value::try_copy(&live.smallest.key)?,
            largest: Value::try_copy(&live.largest.key)?,
            keys: None,
            filter: if filters.is_some() { "leveldb" } else { "none" },
            filter_bytes: filters
                .as_ref()
                .map_or(0, |filters| filters.range.end - filters.range.start),
            predicted_false_positive_rate: filters
                .map_or(1.0, |filters| filters.predict_false_positive_rate()),
        })
    }
}

/// [`inspect::file`](crate::inspect::file), for one of LevelDB's tables, logs or manifests.
pub fn inspect_file(path: impl AsRef<Path>, mut show: impl FnMut(Part) -> bool) -> Result<()> {
    let path = path.as_ref();
    let extension = path.extension().unwrap_or_default();
    if extension == "ldb" || extension == "sst" {
        return describe_table(&Table::open(path, None)?, show);
    }
    let mut is_stopped = false;
    let show_record = |range: std::ops::Range<u64>, record: &[u8]| {
        let corruption = |cause: crate::util::error::Malformed| cause.at(path, range.start);
        let part = if extension == "log" {
            let entries = decode_batch(record).map_err(corruption)?;
            Part::new("batch").try_with_children(entries.into_iter().map(describe_write))?
        } else {
            let changes = decode_edit(record).map_err(corruption)?.into_iter();
            Part::new("edit")
                .try_with_children(changes.map(|change| describe_change(change, path)))?
        };
        is_stopped = !show(part.at(range));
        Ok(!is_stopped)
    };
    let kind = if extension == "log" { FileKind::Log } else { FileKind::Manifest };
    let summary = for_each_record(path, kind, show_record)?;
    let torn_tail = summary.torn_tail_offset.map(|start| start..summary.file_size);
    let mut torn_ranges = summary.skipped_ranges.into_iter().chain(torn_tail);
    if !is_stopped {
        torn_ranges.all(|range| show(Part::new("cut-off record").at(range)));
    }
    Ok(())
}

fn describe_write(entry: Entry<'_>) -> Result<Part> {
    let write = match entry.kind {
        EntryKind::Put => Part::new("put")
            .try_with_bytes("key", entry.key)?
            .try_with_bytes("value", entry.value)?,
        _ => Part::new("delete").try_with_bytes("key", entry.key)?,
    };
    Ok(write.with_number("sequence", entry.sequence.0))
}

fn describe_change(change: Change, path: &Path) -> Result<Part> {
    let set = Part::new("set");
    Ok(match change {
        Change::Comparator(name) => set.try_with_bytes("comparator", &name)?,
        Change::LogNumber(number) => set.with_number("log", number),
        Change::PreviousLogNumber(number) => set.with_number("previous_log", number),
        Change::NextFileNumber(number) => set.with_number("next_file", number),
        Change::LastSequence(number) => set.with_number("last_sequence", number),
        Change::CompactionPointer(level, after) => Part::new("compact next")
            .with_number("level", level.into())
            .try_with_bytes("after", &after.key)?,
        Change::RemoveTable(level, number) => Part::new("remove table")
            .with_number("level", level.into())
            .with_number("number", number),
        Change::AddTable(table) => Part::new("add table")
            .with_number("level", table.level.into())
            .with_number("number", table.number)
            .with_number("bytes", table.size)
            .try_with_bytes("smallest", &table.smallest.key)?
            .try_with_bytes("largest", &table.largest.key)?,
        Change::Foreign => return Err(make_foreign_engine_error(path, "RocksDB or Pebble")),
    })
}

fn describe_table(table: &Table, mut show: impl FnMut(Part) -> bool) -> Result<()> {
    for (_, range) in &table.blocks {
        let (mut entry_count, mut first_key, mut last_key) = (0, Value::default(), Vec::new());
        let compression = table.for_each_entry(range, |entry| {
            if entry_count == 0 {
                first_key = Value::try_copy(entry.key)?;
            }
            entry_count += 1;
            last_key.clear();
            reserve_bytes(&mut last_key, entry.key.len())?;
            last_key.extend_from_slice(entry.key);
            Ok(())
        })?;
        let block = Part::new("data block")
            .at(range.clone())
            .with_number("entries", entry_count)
            .with_text("compression", compression)
            .with("first", Field::Bytes(first_key))
            .try_with_bytes("last", &last_key)?;
        if !show(block) {
            return Ok(());
        }
    }
    let filters = table.read_filters()?;
    let meta_blocks = table.meta_blocks.iter().map(|(name, range)| {
        let Some(filters) = filters.as_ref().filter(|filters| filters.range == *range) else {
            return Part::new("meta block").at(range.clone()).try_with_bytes("name", name);
        };
        let filter_parts = (0u64..).zip(&filters.by_offset).filter_map(|(index, filter)| {
            let part = Part::new("filter").with_number("for_blocks_from", index << filters.shift);
            filter.as_ref().map(|filter| {
                part.with_number("bits", filter.bits())
                    .with_number("probes", filter.hashes().into())
            })
        });
        let block = Part::new("filter block").at(range.clone()).bytes("name", name);
        block
            .with("predicted_false_positives", Field::Rate(filters.predict_false_positive_rate()))
            .try_with_children(filter_parts.map(Ok))
    });
    let last_parts = [
        Part::new("metaindex block").at(table.metaindex_range.clone()),
        Part::new("index block")
            .at(table.index_range.clone())
            .with_number("separators", table.blocks.len() as u64),
        Part::new("footer").at(table.size - FOOTER_BYTES..table.size),
    ];
    Part::visit_all(meta_blocks.chain(last_parts.map(Ok)), show)
}
