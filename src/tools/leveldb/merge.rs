//! Reading a whole LevelDB database in key order, in one pass over its runs.

use std::cmp::Reverse;
use std::ops::Range;

use super::LevelDb;
use super::manifest::LiveTable;
use super::records::for_each_write;
use super::table::Table;
use crate::base::key::{Entry, EntryKind, SequenceNumber};
use crate::util::allocation::{reserve_bytes, reserve_items};
use crate::util::error::Result;

/// Each run keeps a table open. Only a repair leaves more runs than this.
const MAX_RUNS: usize = 64;

/// Keys that share their bytes could make a small block huge once decoded.
const MAX_BLOCK_KEY_BYTES: usize = 16 << 20;

/// Some decoded entries: a block's, or all of the logs'.
#[derive(Default)]
struct EntryBuffer {
    bytes: Vec<u8>,
    entries: Vec<EntryLocation>,
    position: usize,
}

struct EntryLocation {
    key: Range<usize>,
    value_end: usize,
    kind: EntryKind,
    sequence: SequenceNumber,
}

impl EntryLocation {
    fn resolve_entry<'a>(&self, bytes: &'a [u8]) -> Entry<'a> {
        let (key, value) = (&bytes[self.key.clone()], &bytes[self.key.end..self.value_end]);
        Entry { key, value, kind: self.kind, sequence: self.sequence }
    }
}

impl EntryBuffer {
    fn push_entry(&mut self, Entry { key, value, kind, sequence }: Entry<'_>) -> Result<()> {
        reserve_bytes(&mut self.bytes, key.len() + value.len())?;
        reserve_items(&mut self.entries, 1)?;
        let range = self.bytes.len()..self.bytes.len() + key.len();
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(value);
        self.entries.push(EntryLocation {
            key: range,
            value_end: self.bytes.len(),
            kind,
            sequence,
        });
        Ok(())
    }

    fn get_current(&self) -> Option<Entry<'_>> {
        self.entries.get(self.position).map(|location| location.resolve_entry(&self.bytes))
    }
}

#[derive(Default)]
struct RunReader<'a> {
    unopened: std::vec::IntoIter<&'a LiveTable>,
    table: Option<Table>,
    next_block: usize,
    buffer: EntryBuffer,
}

impl RunReader<'_> {
    /// Reads blocks until the buffer has an entry or the run ends. Returns false if a block's keys
    /// exceed [`MAX_BLOCK_KEY_BYTES`]. It calls `on_table` before it opens a table.
    fn fill_buffer(&mut self, source: &LevelDb, on_table: &mut impl FnMut()) -> Result<bool> {
        while self.buffer.get_current().is_none() {
            if let Some(table) = &self.table
                && let Some((_, range)) = table.blocks.get(self.next_block)
            {
                self.buffer.bytes.clear();
                self.buffer.entries.clear();
                (self.buffer.position, self.next_block) = (0, self.next_block + 1);
                let mut key_bytes = 0;
                table.for_each_entry(range, |entry| {
                    key_bytes += entry.key.len() + size_of::<EntryLocation>();
                    if key_bytes > MAX_BLOCK_KEY_BYTES {
                        Ok(())
                    } else {
                        self.buffer.push_entry(entry)
                    }
                })?;
                if key_bytes > MAX_BLOCK_KEY_BYTES {
                    return Ok(false);
                }
            } else if let Some(live) = self.unopened.next() {
                on_table();
                (self.table, self.next_block) = (Some(source.open_table(live)?), 0);
            } else {
                break;
            }
        }
        Ok(true)
    }
}

/// By key, then newest first.
fn get_sort_key(entry: Entry<'_>) -> (&[u8], Reverse<SequenceNumber>) {
    (entry.key, Reverse(entry.sequence))
}

impl LevelDb {
    /// Calls `visit` with each key's newest entry, in bytewise order, and `progress` with the number
    /// of tables opened. Returns false as soon as the tables prove to be in another order, or exceed
    /// [`MAX_RUNS`] or [`MAX_BLOCK_KEY_BYTES`].
    pub(super) fn merge_runs(
        &self,
        mut progress: impl FnMut(usize),
        mut visit: impl FnMut(Entry<'_>) -> Result<()>,
    ) -> Result<bool> {
        let runs = self.list_runs()?;
        if runs.len() > MAX_RUNS {
            return Ok(false);
        }
        let mut opened = 0..;
        let mut on_table = || opened.next().into_iter().for_each(&mut progress);
        let mut log_entries = EntryBuffer::default();
        self.logs
            .iter()
            .try_for_each(|log| for_each_write(log, |entry| log_entries.push_entry(entry)))?;
        // A stable sort would allocate. The offset keeps equal entries in log order.
        log_entries.entries.sort_unstable_by_key(|location| {
            (get_sort_key(location.resolve_entry(&log_entries.bytes)), location.key.start)
        });
        let mut readers = vec![RunReader { buffer: log_entries, ..RunReader::default() }];
        for run in runs {
            let mut reader = RunReader { unopened: run.into_iter(), ..RunReader::default() };
            if !reader.fill_buffer(self, &mut on_table)? {
                return Ok(false);
            }
            readers.push(reader);
        }

        let (mut last_key, mut last_sequence) = (Vec::new(), None);
        loop {
            let current_entries = readers
                .iter()
                .enumerate()
                .filter_map(|(index, reader)| Some((index, reader.buffer.get_current()?)));
            let Some((index, entry)) =
                current_entries.min_by_key(|&(_, entry)| get_sort_key(entry))
            else {
                return Ok(true);
            };
            if last_sequence
                .is_some_and(|sequence| get_sort_key(entry) < (&last_key[..], Reverse(sequence)))
            {
                return Ok(false);
            }
            if last_sequence.replace(entry.sequence).is_none() || entry.key != last_key {
                last_key.clear();
                reserve_bytes(&mut last_key, entry.key.len())?;
                last_key.extend_from_slice(entry.key);
                visit(entry)?;
            }
            readers[index].buffer.position += 1;
            if !readers[index].fill_buffer(self, &mut on_table)? {
                return Ok(false);
            }
        }
    }
}
