//! Reading real LevelDB directories, behind the feature `leveldb`: those of the C++ library, Chrome
//! and Electron, Bitcoin Core, goleveldb and Minecraft Bedrock. Nothing here writes to one, and the
//! engine uses none of it.
//!
//! ```no_run
//! let source = siftdb::leveldb::LevelDb::open("chainstate")?;
//! let keys = source.import("chainstate.siftdb", siftdb::Options::default())?;
//! # Ok::<(), siftdb::Error>(())
//! ```

mod block;
mod describe;
mod directory;
mod entry_listing;
mod explain;
mod import;
mod manifest;
mod merge;
mod records;
mod table;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use describe::inspect_file;
pub use directory::recognises;
pub use entry_listing::list_entries;
use manifest::{LiveTable, Manifest};
use records::{FileKind, for_each_record, for_each_write};
use table::Table;

use crate::util::allocation::{HeadroomProbe, MAP_ENTRY_BYTES, collect_items, push_item};
use crate::util::error::{Error, ErrorKind, Result, propagate_fatal};

/// The comparator under which keys sort as they do in siftdb.
const BYTEWISE: &[u8] = b"leveldb.BytewiseComparator";
/// The comparator of Chrome's IndexedDB. It has another order, but one encoding for each key.
const INDEXED_DB: &[u8] = b"idb_cmp1";

/// A LevelDB directory that no process is writing to.
#[derive(Debug)]
pub struct LevelDb {
    dir: PathBuf,
    manifest: Manifest,
    /// Oldest first.
    logs: Vec<PathBuf>,
    allows_unknown_comparator: bool,
}

impl LevelDb {
    /// Reads the directory's manifest. Corruption, a running writer, and the directories of RocksDB and
    /// Pebble are errors that say so.
    ///
    /// A writer in this process is detected through `/dev/fd`. On a Unix system where that does not
    /// list the open files, close the database first: probing its `LOCK` file would release the lock.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref().to_owned();
        let names = directory::list_leveldb_files(&dir)?;
        directory::require_no_writer(&dir)?;
        let manifest = Manifest::read(&directory::find_current_manifest(&dir)?)?;
        let is_live =
            |number: u64| number >= manifest.log_number || number == manifest.previous_log_number;
        let (mut logs, mut unlisted) = (BTreeMap::new(), BTreeMap::new());
        let mut probe = HeadroomProbe::default();
        for name in &names {
            let (files, number) = match name.split_once('.') {
                Some((number, "log")) => (&mut logs, number),
                Some((number, "ldb" | "sst")) => (&mut unlisted, number),
                _ => continue,
            };
            if let Ok(number) = number.parse::<u64>() {
                let path = dir.join(name);
                probe.add_bytes(MAP_ENTRY_BYTES + path.capacity())?;
                files.insert(number, path);
            }
        }
        logs.retain(|&number, _| is_live(number));
        manifest.tables.keys().for_each(|(_, number)| drop(unlisted.remove(number)));
        let is_log_missing = !logs.contains_key(&manifest.log_number);
        let database = Self {
            logs: collect_items(logs.into_values())?,
            dir,
            manifest,
            allows_unknown_comparator: false,
        };
        if is_log_missing {
            database.require_no_lost_flush(unlisted.values())?;
        }
        Ok(database)
    }

    /// A manifest that was truncated in copying is well-formed, but lacks the last flushes. Their
    /// tables are then unlisted, with sequence numbers above the manifest's and below the logs'.
    fn require_no_lost_flush<'a>(&self, unlisted: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
        let mut min_logged_sequence = u64::MAX;
        for log in &self.logs {
            for_each_write(log, |entry| {
                min_logged_sequence = min_logged_sequence.min(entry.sequence.0);
                Ok(())
            })?;
        }
        for path in unlisted {
            let Ok(table) = propagate_fatal(Table::open(path, None))? else { continue };
            let mut is_lost = false;
            for (_, range) in &table.blocks {
                let result = table.for_each_entry(range, |entry| {
                    is_lost |= self.manifest.last_sequence < entry.sequence.0
                        && entry.sequence.0 < min_logged_sequence;
                    Ok(())
                });
                // Corruption in a table that is not live is irrelevant.
                let _ = propagate_fatal(result)?;
            }
            if is_lost {
                let message = format!(
                    "has lost its end: {} holds newer writes than it knows of",
                    table.get_file_name()
                );
                return Err(Error::for_path(ErrorKind::Corruption, &self.manifest.path, &message));
            }
        }
        Ok(())
    }

    /// The name of the database's comparator, unless it is the bytewise one.
    pub fn foreign_comparator(&self) -> Option<&[u8]> {
        self.manifest.comparator.as_deref().filter(|&name| name != BYTEWISE)
    }

    /// Whether [`import`](Self::import) accepts a comparator other than the bytewise one and Chrome's
    /// `idb_cmp1`. By default it fails with [`ErrorKind::InvalidInput`].
    ///
    /// An import identifies keys by their bytes. Allow a comparator only if it never treats different
    /// byte strings as equal, for example by ignoring letter case or trailing spaces. Otherwise
    /// entries that were deleted or overwritten under another spelling reappear.
    ///
    /// ```no_run
    /// let source = siftdb::leveldb::LevelDb::open("reversed")?.allow_unknown_comparator(true);
    /// source.import("reversed.siftdb", siftdb::Options::default())?;
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    #[must_use]
    pub fn allow_unknown_comparator(mut self, is_allowed: bool) -> Self {
        self.allows_unknown_comparator = is_allowed;
        self
    }

    /// Describes the conditions that LevelDB accepts but that an incomplete copy could also cause: a
    /// torn record, or no log at all. It reads the logs.
    pub fn cautions(&self) -> Result<Vec<String>> {
        let mut summaries = vec![(&self.manifest.path, self.manifest.summary.clone())];
        for log in &self.logs {
            push_item(
                &mut summaries,
                (log, for_each_record(log, FileKind::Log, |_, _| Ok(true))?),
            )?;
        }
        let mut cautions = Vec::new();
        let mut probe = HeadroomProbe::default();
        let mut add_caution = |caution: String| {
            probe.add_bytes(caution.capacity())?;
            push_item(&mut cautions, caution)
        };
        for (path, summary) in summaries {
            let path = path.display();
            for range in summary.skipped_ranges {
                add_caution(format!(
                    "{path} was appended to after a torn record at offset {}; as in LevelDB, {} bytes from there are left out",
                    range.start,
                    range.end - range.start
                ))?;
            }
            if let Some(offset) = summary.torn_tail_offset {
                add_caution(format!(
                    "{path} ends in a record that a crash or a bad copy cut off; its {} bytes are left out",
                    summary.file_size - offset
                ))?;
            }
        }
        if self.logs.is_empty() {
            add_caution(
                "there is no .log file; if a copy left that out, the newest writes are missing"
                    .into(),
            )?;
        }
        Ok(cautions)
    }

    fn find_table_path(&self, live: &LiveTable) -> Result<PathBuf> {
        let paths = ["ldb", "sst"]
            .map(|extension| self.dir.join(format!("{:06}.{extension}", live.number)));
        let create_error = || {
            Error::for_path(ErrorKind::Corruption, &paths[0], "is in the manifest, and is missing")
        };
        paths.iter().find(|path| path.exists()).cloned().ok_or_else(create_error)
    }

    fn open_table(&self, live: &LiveTable) -> Result<Table> {
        Table::open(&self.find_table_path(live)?, Some(live.size))
    }

    /// In lookup order: each table of level 0 alone, newest first, then each level.
    fn list_runs(&self) -> Result<Vec<Vec<&LiveTable>>> {
        let mut tables = collect_items(self.manifest.tables.values())?;
        tables.sort_unstable_by_key(|table| match table.level {
            0 => (0, None, u64::MAX - table.number),
            level => (level, Some(table.smallest.get_sort_key()), table.number),
        });
        let mut runs = Vec::new();
        for run in tables.chunk_by(|a, b| a.level == b.level && a.level > 0) {
            push_item(&mut runs, collect_items(run.iter().copied())?)?;
        }
        Ok(runs)
    }
}
