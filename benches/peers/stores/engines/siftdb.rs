//! siftdb with its default options, except for the settings that all engines share.

use std::path::Path;
use std::time::Instant;

use siftdb::lab::{Outcome, Start, Store};
use siftdb::{Db, Durability, Iter, Keyspace, Options, PrefixExtractor};

use super::{DynStore, Engine, EntrySource, Interface, IteratorMode, Settings, SnapshotGuard};
use crate::lookups::ScanDigest;
use crate::system::wait_until_idle;

pub fn open(directory: &Path, settings: Settings) -> Outcome<Db> {
    let mut options = Options::default()
        .prefix_extractor(
            settings.prefix_len.map_or(PrefixExtractor::None, PrefixExtractor::FixedLength),
        )
        .write_buffer_size(settings.write_buffer_bytes)
        .cache_size(settings.cache_bytes)
        .compression(settings.compression)
        .durability(if settings.syncs { Durability::Power } else { Durability::Process });
    if let Some(filter) = settings.siftdb_filter {
        options = options.filter(filter);
    }
    if let Some(bytes) = settings.siftdb_min_blob_size {
        options = options.min_blob_size(bytes);
    }
    Ok(Db::open_with(directory, options)?)
}

impl Engine for Keyspace {
    fn create_snapshot(&self) -> Box<dyn SnapshotGuard + '_> {
        Box::new(self.snapshot())
    }

    fn wait_for_background_work(&self) -> Outcome<Instant> {
        self.wait_for_compactions()?;
        let end = Instant::now();
        wait_until_idle().map(|_| end)
    }

    fn flush_memtable(&self) -> Outcome {
        self.flush()?;
        Ok(self.wait_for_compactions()?)
    }

    fn is_memtable_empty(&self) -> Outcome<Option<bool>> {
        Ok(Some(self.stats().memtable_bytes == 0))
    }

    fn get_filter_bytes(&self, _: &Path) -> Outcome<u64> {
        Ok(self.stats().filter_bytes())
    }

    fn count_block_reads(&self, run_lookups: &dyn Fn() -> Outcome) -> Outcome<Option<u64>> {
        let initial = self.stats().reads;
        run_lookups()?;
        Ok(Some((self.stats().reads - initial).blocks_read))
    }

    fn count_found(&self, keys: &[&[u8]]) -> Outcome<usize> {
        let mut found_count = 0;
        for key in keys {
            found_count += usize::from(self.get(key)?.is_some());
        }
        Ok(found_count)
    }

    fn count_found_in_batches(&self, keys: &[&[u8]], batch_len: usize) -> Outcome<usize> {
        keys.chunks(batch_len).map(|batch| Ok(self.get_many(batch)?.iter().flatten().count())).sum()
    }

    fn scan_prefixes(&self, prefixes: &[&[u8]], mode: IteratorMode) -> Outcome<ScanDigest> {
        let mut digest = ScanDigest::default();
        for prefix in prefixes {
            if mode == IteratorMode::New {
                for entry in self.prefix(prefix) {
                    let (key, value) = entry?;
                    digest.add_entry(&key, &value);
                }
                continue;
            }
            let mut cursor = self.prefix(prefix).into_cursor();
            cursor.seek_to_first()?;
            while let Some((key, value)) = cursor.current() {
                digest.add_entry(key, value);
                cursor.move_next()?;
            }
        }
        Ok(digest)
    }

    fn get_interface(&self, interface: Interface) -> Option<Box<dyn DynStore + '_>> {
        Some(Box::new(InterfaceStore(self, interface)))
    }

    fn delete_key_range(&self, start: &[u8], end: &[u8]) -> Outcome {
        Ok(self.delete_range(start..end)?)
    }

    fn load_sorted(&self, entries: EntrySource<'_>) -> Outcome {
        self.load_unsorted(entries)
    }

    fn load_unsorted(&self, entries: EntrySource<'_>) -> Outcome {
        let mut load = self.bulk_load()?;
        entries(&mut |key, value| Ok(load.put(key, value)?))?;
        Ok(load.finish().map(drop)?)
    }
}

/// Creates a new iterator, snapshot or transaction for each operation.
struct InterfaceStore<'a>(&'a Keyspace, Interface);

impl Store for InterfaceStore<'_> {
    fn put(&self, key: &[u8], value: &[u8]) -> Outcome {
        match self.1 {
            Interface::Transaction => Ok(self.0.transaction(|tx| tx.put(key, value))?),
            _ => Store::put(self.0, key, value),
        }
    }

    fn put_all(&self, entries: &[(&[u8], &[u8])]) -> Outcome {
        self.0.put_all(entries)
    }

    fn delete(&self, key: &[u8]) -> Outcome {
        Store::delete(self.0, key)
    }

    fn has(&self, key: &[u8], expected: Option<&[u8]>) -> Outcome<bool> {
        let value = match self.1 {
            Interface::Iterator => self.0.get(key),
            Interface::Snapshot => self.0.snapshot().get(key),
            Interface::Transaction => self.0.transaction(|tx| tx.get(key)),
        };
        Ok(value?.as_deref() == expected)
    }

    fn scan(&self, start: Start<'_>, mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Outcome {
        let from = if let Start::At(key) = start { key } else { &[] };
        let mut entries: Iter = match self.1 {
            Interface::Iterator => self.0.range(from..),
            Interface::Snapshot => self.0.snapshot().range(from..),
            Interface::Transaction => self.0.begin().range(from..),
        };
        while let Some(entry) =
            if start == Start::Last { entries.next_back() } else { entries.next() }
        {
            let (key, value) = entry?;
            if !visit(&key, &value) {
                break;
            }
        }
        Ok(())
    }
}
