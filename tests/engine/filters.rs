//! A get probes each table's filter before any read, and the counters say exactly what happened.

use std::any::Any;
use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use siftdb::fs::{Bytes, FileSystem, OsFileSystem, ReadFile, ReadMode, WriteFile};
use siftdb::inspect::{Field, Step};
use siftdb::{Compaction, Compression, Db, Filter, Options};

use crate::support::{TestResult, files, inline, key, open};

const RUNS: u64 = 5;
const KEYS: u64 = 40_000;

/// The real file system, unmapped, counting every read.
#[derive(Clone, Debug, Default)]
struct Counting {
    reads: Arc<AtomicU64>,
    bytes: Arc<AtomicU64>,
}

struct CountedFile(Box<dyn ReadFile>, Counting);

impl Counting {
    fn take(&self) -> (u64, u64) {
        (self.reads.swap(0, Relaxed), self.bytes.swap(0, Relaxed))
    }
}

impl ReadFile for CountedFile {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        self.1.reads.fetch_add(1, Relaxed);
        self.1.bytes.fetch_add(range.end - range.start, Relaxed);
        self.0.read(range)
    }
}

impl FileSystem for Counting {
    fn open(&self, path: &Path, mode: ReadMode) -> io::Result<Box<dyn ReadFile>> {
        Ok(Box::new(CountedFile(OsFileSystem.open(path, mode)?, self.clone())))
    }
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        OsFileSystem.create_dir(dir)
    }
    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        OsFileSystem.list(dir)
    }
    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        OsFileSystem.sync_dir(dir)
    }
    fn lock(&self, path: &Path) -> io::Result<Box<dyn Any + Send>> {
        OsFileSystem.lock(path)
    }
    fn create(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        OsFileSystem.create(path)
    }
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        OsFileSystem.rename(from, to)
    }
    fn remove(&self, path: &Path) -> io::Result<()> {
        OsFileSystem.remove(path)
    }
}

fn unmerged(filter: Filter) -> Options {
    inline().filter(filter).compaction(Compaction::Manual).cache_size(0)
}

/// Deals the even keys out over runs that all span the same range.
fn fill(db: &Db) -> TestResult {
    for run in 0..RUNS {
        db.put("a", "")?;
        db.put("z", "")?;
        (run..KEYS).step_by(RUNS as usize).try_for_each(|i| db.put(key(2 * i), key(i)))?;
        db.flush()?;
    }
    Ok(())
}

#[test]
fn a_rejected_key_causes_no_read_and_a_false_positive_one() -> TestResult {
    for filter in [Filter::bloom(10.0), Filter::leveldb(10), Filter::binary_fuse(8)] {
        let disk = Counting::default();
        let (_dir, db) = open(unmerged(filter).file_system(Arc::new(disk.clone())))?;
        fill(&db)?;
        disk.take();
        (0..KEYS).try_for_each(|i| db.get(key(2 * i + 1)).map(|found| assert_eq!(found, None)))?;

        let (counts, (reads, bytes)) = (db.stats().reads, disk.take());
        assert_eq!((counts.gets, counts.filters_probed), (KEYS, KEYS * RUNS));
        assert_eq!(counts.filter_rejections + counts.false_positives, KEYS * RUNS);
        assert_eq!(
            (reads, reads, bytes),
            (counts.false_positives, counts.blocks_read, counts.bytes_read)
        );
        assert!(reads > 0 && reads < KEYS * RUNS / 50, "{filter:?} let {reads} through");
    }
    Ok(())
}

#[test]
fn without_a_filter_every_run_is_read() -> TestResult {
    let disk = Counting::default();
    let (_dir, db) = open(unmerged(Filter::None).file_system(Arc::new(disk.clone())))?;
    fill(&db)?;
    disk.take();
    (0..1000).try_for_each(|i| db.get(key(2 * i + 1)).map(drop))?;
    let counts = db.stats().reads;
    assert_eq!((disk.take().0, counts.wasted_searches), (1000 * RUNS, 1000 * RUNS));
    assert_eq!((counts.filters_probed, counts.false_positives), (0, 0));
    Ok(())
}

#[test]
fn ten_bits_let_through_at_most_1_05_percent_and_lose_no_key() -> TestResult {
    let (_dir, db) = open(unmerged(Filter::bloom(10.0)))?;
    fill(&db)?;
    for i in 0..KEYS {
        assert_eq!(db.get(key(2 * i))?.as_deref(), Some(&key(i)[..]));
        db.get(key(2 * i + 1))?;
    }
    let counts = db.stats().reads;
    let rate =
        counts.false_positives as f64 / (counts.false_positives + counts.filter_rejections) as f64;
    assert!((0.0085..=0.0105).contains(&rate), "{rate}");
    Ok(())
}

#[test]
fn tables_keep_their_own_filter_when_the_setting_changes() -> TestResult {
    let (dir, mut db) = open(unmerged(Filter::None))?;
    let settings = [Filter::leveldb(16), Filter::bloom(8.0), Filter::None, Filter::bloom(32.0)];
    for (run, filter) in (0..).zip(settings) {
        (0..1024).try_for_each(|i| db.put(key(4 * i + run), ""))?;
        db.flush()?;
        db.close()?;
        db = Db::open_with(dir.path(), unmerged(filter))?;
    }
    let bytes: Vec<u64> = db.stats().runs.iter().map(|run| run.filter_bytes).collect();
    assert_eq!(bytes, [0, 1024, 2048, 0]);
    (0..4096).try_for_each(|i| db.contains_key(key(i)).map(|found| assert!(found)))?;
    db.compact_all()?;
    assert_eq!(db.stats().filter_bytes(), 4096 * 4);
    Ok(())
}

#[test]
fn a_decompressed_block_is_cached_once_hot_and_a_mapped_one_never() -> TestResult {
    for (compression, hits) in [(Compression::Lz4, 1), (Compression::None, 0)] {
        let (_dir, db) = open(inline().compression(compression))?;
        db.put("k", [0; 500])?;
        db.flush()?;
        (0..3).try_for_each(|_| db.get("k").map(drop))?;
        assert_eq!((db.stats().reads.blocks_read, db.stats().reads.cache_hits), (3, hits));
    }
    Ok(())
}

#[test]
fn counters_lose_nothing_across_threads() -> TestResult {
    let (_dir, db) = open(unmerged(Filter::None))?;
    fill(&db)?;
    for _wave in 0..2 {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..2000).for_each(|i| assert!(db.get(key(2 * i + 1)).is_ok())));
            }
        });
    }
    assert_eq!((db.stats().reads.gets, db.stats().reads.blocks_read), (16_000, 16_000 * RUNS));
    Ok(())
}

/// The wasted block reads of some missing keys on runs sized 1:10:100, and the filters' bits per key.
fn waste_on_graded_runs(filter: Filter) -> TestResult<(f64, f64)> {
    let (_dir, db) = open(unmerged(filter))?;
    for (run, stride) in [(0, 1), (1, 10), (2, 100)] {
        (0..100_000).step_by(stride).try_for_each(|i| db.put(key(8 * i + run), ""))?;
        db.flush()?;
    }
    (0..400_000).try_for_each(|i| db.get(key(i / 4 * 8 + 3 + i % 4)).map(drop))?;
    let stats = db.stats();
    Ok((stats.reads.wasted_searches as f64, stats.filter_bytes() as f64 * 8.0 / 111_000.0))
}

#[test]
fn monkey_wastes_at_most_0_58_of_the_reads_of_equal_bits_in_the_same_memory() -> TestResult {
    let (monkey, bits_per_key) = waste_on_graded_runs(Filter::monkey(10.0))?;
    let (equal, _) = waste_on_graded_runs(Filter::bloom(bits_per_key))?;
    println!(
        "{monkey} against {equal} wasted reads: {:.3} at {bits_per_key:.2} bits",
        monkey / equal
    );
    assert!((10.0..10.32).contains(&bits_per_key) && monkey / equal <= 0.58);
    Ok(())
}

#[test]
fn keys_of_1_to_33_high_bytes_are_found_under_every_filter() -> TestResult {
    for filter in crate::script::FILTERS {
        let (_dir, db) = open(unmerged(filter))?;
        let keys = (1..=33).flat_map(|len| (0x80..=0xff).map(move |byte| vec![byte; len]));
        keys.clone().try_for_each(|key| db.put(key, ""))?;
        db.flush()?;
        assert!(db.get_many(keys)?.iter().all(Option::is_some));
    }
    Ok(())
}

#[test]
fn tables_of_one_key_or_only_tombstones_read_right_under_any_later_filter() -> TestResult {
    for filter in crate::script::FILTERS {
        let (dir, db) = open(unmerged(filter))?;
        for write in [
            |db: &Db| db.put("gone", ""),
            |db: &Db| db.put("kept", ""),
            |db: &Db| db.delete("gone"),
        ] {
            write(&db).and_then(|()| db.flush())?;
        }
        db.close()?;
        for later in crate::script::FILTERS {
            let db = Db::open_with(dir.path(), unmerged(later))?;
            assert_eq!(
                (db.stats().runs.len(), db.contains_key("gone")?, db.contains_key("kept")?),
                (3, false, true)
            );
        }
    }
    Ok(())
}

#[test]
fn a_missing_key_never_reads_a_large_value() -> TestResult {
    let options =
        inline().min_blob_size(usize::MAX).filter(Filter::None).compression(Compression::None);
    let (_disk, db) = crate::support::simulated(options)?;
    (0..40).try_for_each(|number| db.put(key(1000 * number), vec![number as u8; 200_000]))?;
    db.flush()?;
    for number in (0..39_000).step_by(250) {
        let found = db.get(key(number))?.map(|value| value[0]);
        assert_eq!(found, number.is_multiple_of(1000).then_some((number / 1000) as u8));
    }
    assert_eq!((db.stats().reads.wasted_searches, db.stats().reads.blocks_read), (117, 39));
    Ok(())
}

#[test]
fn binary_fuse_passes_at_most_0_45_percent_in_9_7_bits_per_key() -> TestResult {
    // Rounding costs most at the sizes where the array gains a segment, as at 101,119 keys. The
    // segment length doubles at 124,099.
    for key_count in [100_000, 100_001, 101_119, 102_902, 124_099, 126_132, 129_714] {
        let (_dir, db) = open(unmerged(Filter::binary_fuse(8)))?;
        (0..key_count).try_for_each(|i| db.put(key(4 * i), ""))?;
        db.flush()?;
        assert_eq!(db.stats().runs.len(), 1);
        let mut missing_keys = (0..4 * (key_count - 1)).filter(|number| number % 4 != 0);
        missing_keys.try_for_each(|number| db.get(key(number)).map(drop))?;
        let stats = db.stats();
        let rate = stats.reads.false_positives as f64 / stats.reads.filters_probed as f64;
        let bits_per_key = stats.filter_bytes() as f64 * 8.0 / key_count as f64;
        println!("{key_count} keys: {:.3}% in {bits_per_key:.3} bits per key", rate * 100.0);
        assert!((0.003..=0.0045).contains(&rate) && bits_per_key <= 9.7);
    }
    Ok(())
}

#[test]
fn binary_fuse_is_stored_and_takes_only_8_or_16_bits() -> TestResult {
    let filter = Filter::binary_fuse(16);
    assert_eq!((filter.name(), filter.bits_per_key()), ("fuse", Some(18.0)));
    assert_eq!(filter.to_string(), "fuse, 16-bit fingerprints");
    let (dir, db) = open(unmerged(filter))?;
    db.close()?;
    for bits in [0, 10, 64] {
        let error = Db::open_with(dir.path(), unmerged(Filter::binary_fuse(bits))).unwrap_err();
        assert_eq!(error.kind(), siftdb::ErrorKind::InvalidInput);
        assert!(error.to_string().ends_with(&format!("8 or 16 bits, not {bits}")), "{error}");
    }
    assert_eq!(Db::open_with(dir.path(), inline())?.stats().filter, filter);
    Ok(())
}

#[test]
fn binary_fuse_serves_flushes_bulk_loads_compactions_and_tools() -> TestResult {
    for fingerprint_bits in [8, 16] {
        let options = unmerged(Filter::binary_fuse(fingerprint_bits));
        let check_tables = |db: &Db, run_count: usize| -> TestResult {
            let runs = db.layout()?.runs;
            assert_eq!(runs.len(), run_count);
            assert!(runs.iter().flat_map(|run| &run.tables).all(|table| table.filter == "fuse"));
            let values = db.get_many((0..4000).map(key))?;
            assert!(values.iter().map(Option::is_some).eq((0..4000).map(|i| i % 4 < 2)));
            Ok(())
        };
        let (dir, db) = open(options.clone())?;
        // A table with only a range tombstone has an empty filter.
        (0..1000).try_for_each(|i| db.put(key(4 * i + 2), ""))?;
        db.flush()?;
        db.delete_range(key(0)..key(4000)).and_then(|()| db.flush())?;
        (0..1000).try_for_each(|i| db.put(key(4 * i), ""))?;
        db.flush()?;
        let mut load = db.bulk_load()?;
        (0..1000).rev().try_for_each(|i| load.put(key(4 * i + 1), ""))?;
        load.finish()?;
        check_tables(&db, 4)?;
        db.compact_all()?;
        check_tables(&db, 1)?;
        db.close()?;
        assert!(siftdb::verify(dir.path(), &options)?.damage.is_empty());

        let table_path = files(dir.path(), ".sst")?.remove(0);
        let mut parts = Vec::new();
        siftdb::inspect::file(&table_path, |part| {
            parts.push(part);
            true
        })?;
        let find_part = |kind| parts.iter().find(|part| part.kind == kind).ok_or(kind);
        let fields = &find_part("filter block")?.fields;
        let expected_rate = Field::Rate(0.5f64.powi(fingerprint_bits as i32));
        assert!(fields.contains(&("policy", Field::Words("fuse".into()))), "{fields:?}");
        assert!(fields.contains(&("predicted_false_positives", expected_rate)), "{fields:?}");

        // Without the index, repair finds the end of the data blocks by decoding the filter.
        let (index_offset, _) = find_part("index block")?.place.ok_or("no offset")?;
        let mut bytes = std::fs::read(&table_path)?;
        bytes[index_offset as usize] ^= 1;
        std::fs::write(&table_path, bytes)?;
        let output_directory = tempfile::tempdir()?;
        let repaired_path = output_directory.path().join("repaired");
        assert!(siftdb::repair(dir.path(), &repaired_path, &options)?.losses.is_empty());
        check_tables(&Db::open_with(&repaired_path, inline())?, 1)?;
    }
    Ok(())
}

#[test]
fn explain_shows_the_slots_and_fingerprint_of_a_binary_fuse_filter() -> TestResult {
    let (_dir, db) = open(unmerged(Filter::binary_fuse(8)))?;
    (0..=2000).try_for_each(|i| db.put(key(2 * i), ""))?;
    db.flush()?;
    let mut match_count = 0;
    for number in 0..4000 {
        let trace = db.explain(key(number))?;
        let probe = trace.steps.iter().find_map(|step| match step {
            Step::FuseFilter { slots, fingerprint, may_contain } => {
                Some((*slots, *fingerprint, *may_contain))
            }
            _ => None,
        });
        let ([first, second, third], fingerprint, may_contain) = probe.ok_or("no filter step")?;
        assert_eq!(may_contain, first.value ^ second.value ^ third.value == fingerprint);
        assert_eq!(may_contain, trace.cost.blocks_read == 1);
        match_count += u64::from(may_contain);
    }
    assert_eq!(match_count, 2000 + db.stats().reads.false_positives);
    Ok(())
}
