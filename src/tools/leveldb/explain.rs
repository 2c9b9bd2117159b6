//! A get as LevelDB's `DBImpl::Get` does it, on LevelDB's own files.

use super::records::for_each_write;
use super::table::get_file_name;
use super::{LevelDb, Table};
use crate::base::key::{Entry, EntryKind};
use crate::base::trace::{Explanation, Observer, Step};
use crate::base::value::Value;
use crate::util::allocation::{HeadroomProbe, reserve_items};
use crate::util::error::{Error, ErrorKind, Result};

/// The kind and value of the entry that a search found.
type FoundEntry = Option<(EntryKind, Value)>;

impl LevelDb {
    /// Traces a get of `key`, probing the filters that LevelDB wrote with siftdb's own
    /// [`LevelDbFilter`](crate::sketch::LevelDbFilter). The logs replace the memtable.
    ///
    /// It is refused under a foreign comparator, whose order only its application knows.
    pub fn explain(&self, key: impl AsRef<[u8]>) -> Result<Explanation> {
        if let Some(name) = self.foreign_comparator() {
            let message = format!(
                "orders its keys by \"{}\", which siftdb cannot follow; import it instead",
                name[..name.len().min(200)].escape_ascii()
            );
            return Err(Error::for_path(ErrorKind::InvalidInput, &self.dir, &message));
        }
        let (key, mut trace, mut found) = (key.as_ref(), Explanation::default(), FoundEntry::None);
        trace.cost.gets = 1;
        for log in &self.logs {
            for_each_write(log, |entry| {
                found = match_entry(entry, key)?.or(found.take());
                Ok(())
            })?;
        }
        trace.record_steps(|| {
            [Step::Memtable { found: found.as_ref().map(|version| version.0).into() }]
        });
        let mut probe = HeadroomProbe::default();
        for live in self.list_runs()?.into_iter().flatten() {
            if found.is_some() {
                break;
            }
            let (smallest, largest) = (&live.smallest.key[..], &live.largest.key[..]);
            let is_in_range = (smallest..=largest).contains(&key);
            let (file, smallest, largest) = (
                get_file_name(&self.find_table_path(live)?),
                Value::try_copy(smallest)?,
                Value::try_copy(largest)?,
            );
            // One step for the table, and at most three for its search.
            reserve_items(&mut trace.steps, 4)?;
            probe.add_bytes(file.len() + smallest.len() + largest.len())?;
            trace.record_steps(|| {
                [Step::Table { file, level: live.level, smallest, largest, is_in_range }]
            });
            if is_in_range {
                found = search_table(&self.open_table(live)?, key, &mut trace)?;
            }
        }
        trace.value = found.filter(|(kind, _)| *kind == EntryKind::Put).map(|(_, value)| value);
        Ok(trace)
    }
}

fn match_entry(entry: Entry<'_>, key: &[u8]) -> Result<FoundEntry> {
    (entry.key == key).then(|| Ok((entry.kind, Value::try_copy(entry.value)?))).transpose()
}

/// The index comes first, because the block's offset selects the filter to probe.
fn search_table(table: &Table, key: &[u8], trace: &mut Explanation) -> Result<FoundEntry> {
    let index = table.blocks.partition_point(|(separator, _)| *separator.key < *key);
    let Some((_, range)) = table.blocks.get(index) else { return Ok(None) };
    let filters = table.read_filters()?;
    let filter = filters.as_ref().and_then(|filters| filters.get_block_filter(range.start, key));
    let may_contain = filter.map(|filter| filter.contains(key));
    if !trace.record_filter_probe(may_contain, || {
        Some(Step::Filter { bits: filter?.probed_bits(key), may_contain: may_contain? })
    }) {
        return Ok(None);
    }
    trace.record_block_read(range.start, range.end - range.start, false);
    let mut found = None;
    table.for_each_entry(range, |entry| {
        if found.is_none() {
            found = match_entry(entry, key)?;
        }
        Ok(())
    })?;
    trace.record_table_search(
        may_contain.is_some(),
        found.is_some(),
        found.as_ref().map(|version| version.0),
    );
    Ok(found)
}
