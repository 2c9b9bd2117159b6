//! RocksDB, tuned for point reads, or for prefix scans if `Settings::prefix_len` is set.

use std::path::Path;

use rocksdb::perf::{PerfContext, PerfMetric, PerfStatsLevel, set_perf_stats};
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, ColumnFamily, DB, DBCompressionType,
    DBRawIterator, DEFAULT_COLUMN_FAMILY_NAME, DataBlockIndexType, IngestExternalFileOptions,
    Options, ReadOptions, SliceTransform, SstFileWriter, WriteBatch, WriteOptions, properties,
};
use siftdb::Compression;
use siftdb::lab::{Outcome, Start, Store};

use super::leveldb::FILTER_BITS_PER_KEY;
use super::{Engine, EntrySource, IteratorMode, PEER_MIN_BLOB_BYTES, Settings, SnapshotGuard};
use crate::lookups::ScanDigest;

const ZSTD_DEFAULT_LEVEL: i32 = 3;
/// zstd recommends this size, and samples of 100 times as much.
const ZSTD_DICTIONARY_BYTES: i32 = 110 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Default,
    Mmap,
    Ribbon,
    /// As `Mmap`, with an index that finds a prefix's blocks by its hash.
    HashIndex,
    /// As `Default`, with blocks of 16 KiB, which compress better.
    LargeBlocks,
    /// BlobDB: as `Default`, with large values in blob files.
    Blob,
}

pub struct RocksDb {
    db: DB,
    options: Options,
    verifies: bool,
    read: ReadOptions,
    write: WriteOptions,
}

fn create_read_options(verifies: bool) -> ReadOptions {
    let mut read = ReadOptions::default();
    read.set_verify_checksums(verifies);
    read
}

pub fn open(directory: &Path, settings: Settings, variant: Variant) -> Outcome<RocksDb> {
    // `PerfContext` counts by default. The level is thread-local, and this thread runs the lookups.
    set_perf_stats(PerfStatsLevel::Disable);
    let is_mapped = matches!(variant, Variant::Mmap | Variant::HashIndex);
    let mut table = BlockBasedOptions::default();
    if variant == Variant::Ribbon {
        // Level -1 includes flushes, which would otherwise write larger Bloom filters.
        table.set_hybrid_ribbon_filter(settings.ribbon_bloom_bits, -1);
    } else {
        table.set_bloom_filter(FILTER_BITS_PER_KEY.into(), false);
    }
    if variant == Variant::LargeBlocks {
        table.set_block_size(16 << 10);
    }
    let cache = Cache::new_hyper_clock_cache(settings.cache_bytes, 0);
    table.set_block_cache(&cache);
    table.set_data_block_index_type(DataBlockIndexType::BinaryAndHash);
    table.set_data_block_hash_ratio(0.75);
    let mut options = Options::default();
    options.create_if_missing(true);
    if let Some(prefix_len) = settings.prefix_len {
        options.set_prefix_extractor(SliceTransform::create_fixed_prefix(prefix_len));
        // Filters of prefixes alone are smaller, and so more often in the CPU's caches.
        table.set_whole_key_filtering(false);
        if variant == Variant::HashIndex {
            table.set_index_type(BlockBasedIndexType::HashSearch);
        }
    }
    options.set_block_based_table_factory(&table);
    options.set_write_buffer_size(settings.write_buffer_bytes);
    options.set_max_write_buffer_number(3);
    let compression = match settings.compression {
        Compression::None => DBCompressionType::None,
        Compression::Zstd => DBCompressionType::Zstd,
        _ => DBCompressionType::Lz4,
    };
    options.set_compression_type(compression);
    if settings.compression == Compression::Zstd {
        // The window bits and the strategy are the defaults, and only zlib uses them.
        options.set_compression_options(-14, ZSTD_DEFAULT_LEVEL, 0, ZSTD_DICTIONARY_BYTES);
        options.set_zstd_max_train_bytes(100 * ZSTD_DICTIONARY_BYTES);
    }
    if variant == Variant::Blob {
        options.set_enable_blob_files(true);
        options.set_min_blob_size(PEER_MIN_BLOB_BYTES.into());
        options.set_blob_file_size(settings.write_buffer_bytes as u64);
        options.set_blob_compression_type(compression);
        options.set_blob_cache(&cache);
        options.set_enable_blob_gc(true);
        // Without it, an idle database never compacts for the sake of garbage.
        options.set_blob_gc_force_threshold(0.5);
        options.set_blob_compaction_readahead_size(2 << 20);
    }
    options.set_memtable_prefix_bloom_ratio(0.02);
    options.set_memtable_whole_key_filtering(settings.prefix_len.is_none());
    options.set_allow_mmap_reads(is_mapped);
    options.set_max_open_files(-1);
    // The batched get needs the column family's handle.
    let db = DB::open_cf_with_opts(
        &options,
        directory,
        [(DEFAULT_COLUMN_FAMILY_NAME, options.clone())],
    )?;
    // Mapped blocks bypass the cache and would be checksummed on every read, so the mapped variant
    // turns checksums off, as LevelDB does by default.
    let verifies = settings.verifies || !is_mapped;
    let mut write = WriteOptions::default();
    write.set_sync(settings.syncs);
    Ok(RocksDb { db, options, verifies, read: create_read_options(verifies), write })
}

impl RocksDb {
    fn get_column_family(&self) -> Outcome<&ColumnFamily> {
        Ok(self.db.cf_handle(DEFAULT_COLUMN_FAMILY_NAME).ok_or("no default column family")?)
    }

    fn create_prefix_iterator(&self) -> DBRawIterator<'_> {
        let mut options = create_read_options(self.verifies);
        options.set_prefix_same_as_start(true);
        self.db.raw_iterator_opt(options)
    }
}

fn scan_prefix(
    iterator: &mut DBRawIterator<'_>,
    prefix: &[u8],
    digest: &mut ScanDigest,
) -> Outcome {
    iterator.seek(prefix);
    while let Some((key, value)) = iterator.item() {
        digest.add_entry(key, value);
        iterator.next();
    }
    Ok(iterator.status()?)
}

impl Store for RocksDb {
    fn put(&self, key: &[u8], value: &[u8]) -> Outcome {
        Ok(self.db.put_opt(key, value, &self.write)?)
    }

    fn put_all(&self, entries: &[(&[u8], &[u8])]) -> Outcome {
        let mut batch = WriteBatch::default();
        entries.iter().for_each(|(key, value)| batch.put(key, value));
        Ok(self.db.write_opt(batch, &self.write)?)
    }

    fn delete(&self, key: &[u8]) -> Outcome {
        Ok(self.db.delete_opt(key, &self.write)?)
    }

    fn has(&self, key: &[u8], expected: Option<&[u8]>) -> Outcome<bool> {
        Ok(self.db.get_pinned_opt(key, &self.read)?.as_deref() == expected)
    }

    fn has_all(&self, expected: &[(&[u8], Option<&[u8]>)]) -> Outcome<bool> {
        let values = self.db.batched_multi_get_cf_opt(
            self.get_column_family()?,
            expected.iter().map(|(key, _)| key),
            false,
            &self.read,
        );
        values
            .into_iter()
            .zip(expected)
            .try_fold(true, |all, (value, expected)| Ok(all & (value?.as_deref() == expected.1)))
    }

    fn scan(&self, start: Start<'_>, mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Outcome {
        let mut options = create_read_options(self.verifies);
        options.set_total_order_seek(true);
        let mut cursor = self.db.raw_iterator_opt(options);
        match start {
            Start::First => cursor.seek_to_first(),
            Start::Last => cursor.seek_to_last(),
            Start::At(key) => cursor.seek(key),
        }
        while cursor.item().is_some_and(|(key, value)| visit(key, value)) {
            if start == Start::Last { cursor.prev() } else { cursor.next() }
        }
        Ok(cursor.status()?)
    }
}

impl Engine for RocksDb {
    fn create_snapshot(&self) -> Box<dyn SnapshotGuard + '_> {
        Box::new(self.db.snapshot())
    }

    fn flush_memtable(&self) -> Outcome {
        Ok(self.db.flush()?)
    }

    fn is_memtable_empty(&self) -> Outcome<Option<bool>> {
        let entry_count = self.db.property_int_value(properties::NUM_ENTRIES_ACTIVE_MEM_TABLE)?;
        Ok(entry_count.map(|count| count == 0))
    }

    fn get_filter_bytes(&self, _: &Path) -> Outcome<u64> {
        let text =
            self.db.property_value(properties::AGGREGATED_TABLE_PROPERTIES)?.unwrap_or_default();
        let size = text.split("; ").find_map(|field| field.strip_prefix("filter block size="));
        Ok(size.ok_or("RocksDB's table properties have no filter block size")?.parse()?)
    }

    /// Filters and indexes are outside the block cache, so both counters count only data blocks.
    fn count_block_reads(&self, run_lookups: &dyn Fn() -> Outcome) -> Outcome<Option<u64>> {
        let mut context = PerfContext::default();
        set_perf_stats(PerfStatsLevel::EnableCount);
        context.reset();
        let outcome = run_lookups();
        set_perf_stats(PerfStatsLevel::Disable);
        let metrics = [PerfMetric::BlockReadCount, PerfMetric::BlockCacheHitCount];
        outcome.map(|()| Some(metrics.into_iter().map(|metric| context.metric(metric)).sum()))
    }

    fn count_found_in_batches(&self, keys: &[&[u8]], batch_len: usize) -> Outcome<usize> {
        let (family, mut found_count) = (self.get_column_family()?, 0);
        for batch in keys.chunks(batch_len) {
            for value in self.db.batched_multi_get_cf_opt(family, batch, false, &self.read) {
                found_count += usize::from(value?.is_some());
            }
        }
        Ok(found_count)
    }

    fn scan_prefixes(&self, prefixes: &[&[u8]], mode: IteratorMode) -> Outcome<ScanDigest> {
        let mut digest = ScanDigest::default();
        if mode == IteratorMode::New {
            for prefix in prefixes {
                scan_prefix(&mut self.create_prefix_iterator(), prefix, &mut digest)?;
            }
        } else {
            let mut iterator = self.create_prefix_iterator();
            for prefix in prefixes {
                iterator.refresh()?;
                scan_prefix(&mut iterator, prefix, &mut digest)?;
            }
        }
        Ok(digest)
    }

    fn delete_key_range(&self, start: &[u8], end: &[u8]) -> Outcome {
        let mut batch = WriteBatch::default();
        batch.delete_range(start, end);
        Ok(self.db.write_opt(batch, &self.write)?)
    }

    fn load_sorted(&self, entries: EntrySource<'_>) -> Outcome {
        let (path, mut table) =
            (self.db.path().join("loaded"), SstFileWriter::create(&self.options));
        table.open(&path)?;
        entries(&mut |key, value| Ok(table.put(key, value)?))?;
        table.finish()?;
        let mut ingest_options = IngestExternalFileOptions::default();
        ingest_options.set_move_files(true);
        Ok(self.db.ingest_external_file_opts(&ingest_options, vec![path])?)
    }
}
