//! Migrating a LevelDB database.
//!
//! A key's newest version is its entry with the highest sequence number, in any file. That holds
//! under any comparator that equates only identical byte strings, and after LevelDB's repair too.
//! Tables in bytewise order are merged straight into a bulk load. Otherwise a scratch siftdb keeps
//! the newest entries so far, which bounds the memory and sorts them.

use std::path::Path;

use super::records::for_each_write;
use super::{INDEXED_DB, LevelDb, directory};
use crate::base::key::{Entry, EntryKind, MAX_KEY_BYTES};
use crate::fs::{build_staged_copy, resolve};
use crate::util::allocation::reserve_bytes;
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Error, ErrorKind, Result};
use crate::{BulkLoad, Compression, Db, Options};

impl LevelDb {
    /// Copies the live entries into a new siftdb database in `new_dir`, which must be absent or
    /// empty, and returns their number. The directory appears only if all of it succeeds.
    ///
    /// A comparator other than the bytewise one and `idb_cmp1` needs
    /// [`allow_unknown_comparator`](Self::allow_unknown_comparator).
    ///
    /// Keys are in bytewise order afterwards, whatever the comparator was. It needs memory for
    /// the source's logs and a few of `options`' write buffers. Under another comparator, or with over 64
    /// sorted runs, it also needs disk space for a scratch copy beside `new_dir`.
    pub fn import(&self, new_dir: impl AsRef<Path>, options: Options) -> Result<u64> {
        self.import_with_progress(new_dir, options, |_, _| {})
    }

    /// [`import`](Self::import), calling `progress` with the numbers of read and of all tables.
    pub fn import_with_progress(
        &self,
        new_dir: impl AsRef<Path>,
        options: Options,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<u64> {
        self.require_known_comparator()?;
        let new_dir = new_dir.as_ref();
        let resolve_path = |path: &Path| Some(resolve(path).ok()?.0);
        if resolve_path(new_dir)
            .zip(resolve_path(&self.dir))
            .is_some_and(|(new, source)| new.starts_with(source))
        {
            return Err(Error::for_path(
                ErrorKind::InvalidInput,
                new_dir,
                "is inside the source, which is never written to",
            ));
        }
        build_staged_copy(&self.dir, new_dir, |staging| {
            let db = Db::open_with(staging, options.clone())?;
            let mut on_table =
                |table_count: usize| progress(table_count, self.manifest.tables.len());
            let mut load = db.bulk_load()?;
            if !self.merge_runs(&mut on_table, |entry| self.load_if_live(entry, &mut load))? {
                load = db.bulk_load()?;
                let scratch_options = Options::default()
                    .write_buffer_size(options.write_buffer_size)
                    .read_mode(options.read_mode)
                    .compression(Compression::None);
                let scratch = Db::open_with(staging.with_extension("scratch"), scratch_options)?;
                self.collect_newest_entries(&scratch, on_table)?;
                let mut cursor = scratch.cursor();
                cursor.seek_to_first()?;
                while let Some((key, tagged_value)) = cursor.current() {
                    if tagged_value[0] == EntryKind::Put as u8 {
                        load.put(key, &tagged_value[8..])?;
                    }
                    cursor.move_next()?;
                }
            }
            self.require_unchanged()?;
            let key_count = load.finish()?;
            db.close().map(|()| key_count)
        })
    }

    fn require_known_comparator(&self) -> Result<()> {
        match self.foreign_comparator() {
            Some(name) if name != INDEXED_DB && !self.allows_unknown_comparator => {
                let message = format!(
                    "cannot be imported under its unknown comparator \"{}\": if that treats different \
                     byte strings as one key, deleted and overwritten entries would reappear; if it \
                     never does, pass --allow-unknown-comparator or call `allow_unknown_comparator`",
                    name[..name.len().min(200)].escape_ascii()
                );
                Err(Error::for_path(ErrorKind::InvalidInput, &self.dir, &message))
            }
            _ => Ok(()),
        }
    }

    fn load_if_live(&self, entry: Entry<'_>, load: &mut BulkLoad) -> Result<()> {
        self.check_key(entry.key)?;
        if entry.kind == EntryKind::Put { load.put(entry.key, entry.value) } else { Ok(()) }
    }

    fn check_key(&self, key: &[u8]) -> Result<()> {
        if key.len() <= MAX_KEY_BYTES {
            return Ok(());
        }
        let (len, start) = (key.len(), key[..40].escape_ascii());
        let message = format!("has a key of {len} bytes, over the limit of 64 KiB: \"{start}\"...");
        Err(Error::for_path(ErrorKind::InvalidInput, &self.dir, &message))
    }

    /// Leaves in `newest` each key's newest version: its sequence number and kind, then its value.
    fn collect_newest_entries(&self, newest: &Db, mut on_table: impl FnMut(usize)) -> Result<()> {
        let mut tagged_value = Vec::new();
        let mut put_if_newest = |entry: Entry<'_>| {
            self.check_key(entry.key)?;
            let tag = entry.sequence.0 << 8 | entry.kind as u64;
            if newest
                .get(entry.key)?
                .and_then(|stored| Decoder(&stored).u64().ok())
                .is_some_and(|stored| stored > tag)
            {
                return Ok(());
            }
            tagged_value.clear();
            reserve_bytes(&mut tagged_value, size_of::<u64>() + entry.value.len())?;
            tagged_value.put_u64(tag);
            tagged_value.extend_from_slice(entry.value);
            newest.put(entry.key, &tagged_value)
        };
        // Newest first, so that most obsolete versions are never written.
        self.logs.iter().rev().try_for_each(|log| for_each_write(log, &mut put_if_newest))?;
        for (table_count, live) in self.list_runs()?.into_iter().flatten().enumerate() {
            on_table(table_count);
            let table = self.open_table(live)?;
            table.blocks.iter().try_for_each(|(_, range)| {
                table.for_each_entry(range, &mut put_if_newest).map(drop)
            })?;
        }
        Ok(())
    }

    /// A writer that started during the import could have flushed or compacted unread data.
    fn require_unchanged(&self) -> Result<()> {
        directory::require_no_writer(&self.dir)?;
        let path = directory::find_current_manifest(&self.dir)?;
        if path == self.manifest.path
            && directory::open_file(&path)?.size() == self.manifest.summary.file_size
        {
            return Ok(());
        }
        Err(Error::for_path(
            ErrorKind::Locked,
            &self.dir,
            "was changed by another program meanwhile; try again",
        ))
    }
}
