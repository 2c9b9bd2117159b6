//! fjall, tuned for point reads.

use std::path::Path;

use fjall::config::{
    BloomConstructionPolicy, CompressionPolicy, FilterPolicy, FilterPolicyEntry, HashRatioPolicy,
    PartitioningPolicy, PinningPolicy,
};
use fjall::{
    AbstractTree, CompressionType, Database, Guard, Keyspace, KeyspaceCreateOptions,
    KvSeparationOptions, PersistMode,
};
use siftdb::Compression;
use siftdb::lab::{Outcome, Start, Store};

use super::leveldb::FILTER_BITS_PER_KEY;
use super::{Engine, EntrySource, IteratorMode, PEER_MIN_BLOB_BYTES, Settings, SnapshotGuard};
use crate::lookups::ScanDigest;

pub struct Fjall {
    keyspace: Keyspace,
    db: Database,
    syncs: bool,
}

pub fn open(directory: &Path, settings: Settings, separates_values: bool) -> Outcome<Fjall> {
    let builder = Database::builder(directory).cache_size(settings.cache_bytes as u64);

    let bloom = BloomConstructionPolicy::BitsPerKey(FILTER_BITS_PER_KEY.into());
    let compression = match settings.compression {
        Compression::None => CompressionType::None,
        _ => CompressionType::Lz4,
    };
    // The journal compresses only large values.
    let db = builder
        .journal_compression(if separates_values { compression } else { CompressionType::None })
        .open()?;
    let separation = KvSeparationOptions::default()
        .compression(compression)
        .separation_threshold(PEER_MIN_BLOB_BYTES);
    let keyspace = db.keyspace("bench", || {
        KeyspaceCreateOptions::default()
            .with_kv_separation(separates_values.then_some(separation))
            .max_memtable_size(settings.write_buffer_bytes as u64)
            .filter_policy(FilterPolicy::all(FilterPolicyEntry::Bloom(bloom)))
            .filter_block_pinning_policy(PinningPolicy::all(true))
            .index_block_pinning_policy(PinningPolicy::all(true))
            .filter_block_partitioning_policy(PartitioningPolicy::all(false))
            .index_block_partitioning_policy(PartitioningPolicy::all(false))
            .data_block_hash_ratio_policy(HashRatioPolicy::all(1.33))
            .data_block_compression_policy(CompressionPolicy::all(compression))
            .index_block_compression_policy(CompressionPolicy::disabled())
    })?;
    Ok(Fjall { keyspace, db, syncs: settings.syncs })
}

impl Fjall {
    fn sync_if_configured(&self) -> Outcome {
        Ok(if self.syncs { self.db.persist(PersistMode::SyncData) } else { Ok(()) }?)
    }
}

fn visit_entries(
    entries: impl Iterator<Item = Guard>,
    mut visit: impl FnMut(&[u8], &[u8]) -> bool,
) -> Outcome {
    for entry in entries {
        let (key, value) = entry.into_inner()?;
        if !visit(&key, &value) {
            break;
        }
    }
    Ok(())
}

impl Store for Fjall {
    fn put(&self, key: &[u8], value: &[u8]) -> Outcome {
        self.keyspace.insert(key, value)?;
        self.sync_if_configured()
    }

    fn put_all(&self, entries: &[(&[u8], &[u8])]) -> Outcome {
        let mut batch = self.db.batch();
        entries.iter().for_each(|&(key, value)| batch.insert(&self.keyspace, key, value));
        batch.commit()?;
        self.sync_if_configured()
    }

    fn delete(&self, key: &[u8]) -> Outcome {
        self.keyspace.remove(key)?;
        self.sync_if_configured()
    }

    fn has(&self, key: &[u8], expected: Option<&[u8]>) -> Outcome<bool> {
        Ok(self.keyspace.get(key)?.as_deref() == expected)
    }

    fn scan(&self, start: Start<'_>, visit: impl FnMut(&[u8], &[u8]) -> bool) -> Outcome {
        match start {
            Start::First => visit_entries(self.keyspace.iter(), visit),
            Start::Last => visit_entries(self.keyspace.iter().rev(), visit),
            Start::At(key) => visit_entries(self.keyspace.range(key..), visit),
        }
    }
}

impl Engine for Fjall {
    fn create_snapshot(&self) -> Box<dyn SnapshotGuard + '_> {
        Box::new(self.db.snapshot())
    }

    fn flush_memtable(&self) -> Outcome {
        Ok(self.keyspace.rotate_memtable_and_wait()?)
    }

    fn is_memtable_empty(&self) -> Outcome<Option<bool>> {
        Ok(Some(self.keyspace.tree.active_memtable().is_empty()))
    }

    fn get_filter_bytes(&self, _: &Path) -> Outcome<u64> {
        Ok(self.keyspace.tree.filter_size())
    }

    fn scan_prefixes(&self, prefixes: &[&[u8]], _: IteratorMode) -> Outcome<ScanDigest> {
        let mut digest = ScanDigest::default();
        for prefix in prefixes {
            for entry in self.keyspace.prefix(prefix) {
                let (key, value) = entry.into_inner()?;
                digest.add_entry(&key, &value);
            }
        }
        Ok(digest)
    }

    fn delete_key_range(&self, start: &[u8], end: &[u8]) -> Outcome {
        let mut batch = self.db.batch();
        self.list_keys_in_range(start, end)?
            .iter()
            .for_each(|key| batch.remove(&self.keyspace, key));
        Ok(batch.commit()?)
    }

    fn load_sorted(&self, entries: EntrySource<'_>) -> Outcome {
        let mut ingestion = self.keyspace.start_ingestion()?;
        entries(&mut |key, value| Ok(ingestion.write(key, value)?))?;
        Ok(ingestion.finish()?)
    }
}
