//! Values in blob files: how often they are written, what reads them, and when their space is freed.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use siftdb::fs::{Fault, FileOperation, FileSystem, SimulatedDisk};
use siftdb::inspect::Step;
use siftdb::{Batch, Compression, Db, ErrorKind, Keyspace, KeyspaceOptions, Options, ReadMode};

use crate::compression::excerpt;
use crate::damage;
use crate::instrumentation::count_operations;
use crate::support::{
    TestResult, contents, inline, key, kind_of, leave_idle, scattered, simulated, stepped,
    with_disk,
};

const VALUE_BYTES: usize = 8 << 10;
const KEY_COUNT: u64 = 512;
const LIVE_BYTES: u64 = KEY_COUNT * VALUE_BYTES as u64;

/// Incompressible, and different for each key and round.
fn create_value(index: u64, round: u64) -> Vec<u8> {
    let mut value = vec![0; VALUE_BYTES];
    fastrand::Rng::with_seed(index << 8 | round).fill(&mut value);
    value
}

fn write_round(keyspace: &Keyspace, round: u64) -> TestResult {
    for index in scattered(KEY_COUNT) {
        keyspace.put(key(index), create_value(index, round))?;
    }
    Ok(keyspace.flush()?)
}

/// The values fill about nine blob files.
fn open_filled() -> TestResult<(SimulatedDisk, Db)> {
    let (disk, db) = simulated(stepped().write_buffer_size(512 << 10))?;
    write_round(&db.default_keyspace(), 0)?;
    leave_idle(&db)?;
    Ok((disk, db))
}

pub fn list_blob_files(disk: &SimulatedDisk) -> TestResult<Vec<PathBuf>> {
    let mut paths = damage::files(disk)?;
    paths.retain(|path| path.extension() == Some("blob".as_ref()));
    Ok(paths)
}

pub fn measure_directory_bytes(disk: &SimulatedDisk) -> TestResult<u64> {
    damage::files(disk)?.iter().map(|path| Ok(disk.open(path, ReadMode::Positional)?.size())).sum()
}

pub fn count_job_bytes(db: &Db) -> u64 {
    db.stats().bytes_flushed + db.stats().bytes_compacted
}

fn assert_values(
    keyspace: &Keyspace,
    indexes: impl Iterator<Item = u64>,
    round: u64,
) -> TestResult {
    let expected: Vec<_> = indexes.map(|index| (key(index), create_value(index, round))).collect();
    assert!(crate::support::pairs(keyspace.iter())? == expected);
    for (key, value) in &expected {
        assert!(keyspace.get(key)?.is_some_and(|found| found == *value));
    }
    Ok(())
}

#[test]
fn fill_and_whole_rounds_of_overwrites_write_each_value_only_to_the_wal() -> TestResult {
    let (disk, db) = open_filled()?;
    assert_eq!(db.stats().blob_bytes(), LIVE_BYTES);
    for round in 1..=3 {
        write_round(&db.default_keyspace(), round)?;
        leave_idle(&db)?;
    }
    assert!(count_job_bytes(&db) < 4 * LIVE_BYTES / 20, "{}", count_job_bytes(&db));
    assert!(measure_directory_bytes(&disk)? < LIVE_BYTES / 20 * 21);
    assert_values(&db.default_keyspace(), 0..KEY_COUNT, 3)
}

#[test]
fn random_overwrites_copy_few_values_and_leave_bounded_garbage() -> TestResult {
    let (disk, db) = open_filled()?;
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3 * KEY_COUNT {
        let index = rng.u64(..KEY_COUNT);
        db.put(key(index), create_value(index, 0))?;
    }
    db.flush()?;
    leave_idle(&db)?;
    assert!(count_job_bytes(&db) < 3 * LIVE_BYTES / 4, "{}", count_job_bytes(&db));
    assert!(measure_directory_bytes(&disk)? < LIVE_BYTES / 2 * 3);
    assert_values(&db.default_keyspace(), 0..KEY_COUNT, 0)
}

#[test]
fn dropping_a_keyspace_applies_the_garbage_limit_to_files_that_it_did_not_use() -> TestResult {
    let (disk, db) = simulated(stepped().write_buffer_size(512 << 10))?;
    write_round(&db.default_keyspace(), 0)?;
    write_round(&db.keyspace("dropped")?, 0)?;
    db.delete_range(key(KEY_COUNT / 2)..)?;
    leave_idle(&db)?;
    assert!(db.stats().blob_garbage_bytes >= LIVE_BYTES / 2);
    db.drop_keyspace("dropped")?;
    leave_idle(&db)?;
    assert!(measure_directory_bytes(&disk)? < LIVE_BYTES / 2 / 2 * 3);
    assert_values(&db.default_keyspace(), 0..KEY_COUNT / 2, 0)
}

#[test]
fn long_values_from_concurrent_writers_survive_recovery_and_a_flush() -> TestResult {
    let create_page = |index: u64| -> Vec<u8> {
        (0..1300 + index * 700).flat_map(|line| excerpt(index << 32 | line)).collect()
    };
    let (disk, db) = simulated(Options::default())?;
    std::thread::scope(|scope| {
        for first_index in 0..2 {
            let db = &db;
            scope.spawn(move || {
                for index in (first_index..6).step_by(2) {
                    db.put(key(index), create_page(index)).expect("the put succeeds");
                }
            });
        }
    });
    let recovered = Db::open_with("/db", with_disk(&disk.after_kill(), inline()))?;
    db.flush()?;
    assert!(db.stats().bytes_flushed < 10_000, "the WAL is the blob file");
    for index in 0..6 {
        let expected = create_page(index);
        for db in [&db, &recovered] {
            assert!(db.get(key(index))?.is_some_and(|value| value == expected));
        }
    }
    Ok(())
}

#[test]
fn scans_cache_mapped_values_only_if_all_of_them_fit() -> TestResult {
    let (disk, db) = open_filled()?;
    db.close()?;
    for (cache_bytes, is_hit_expected) in [(LIVE_BYTES / 2, false), (2 * LIVE_BYTES, true)] {
        let options = inline().read_only(true).cache_size(cache_bytes as usize);
        let db = Db::open_with("/db", with_disk(&disk, options))?;
        let get_first_value_address = || -> TestResult<_> {
            let mut cursor = db.cursor();
            cursor.seek_to_first()?;
            Ok(cursor.current().ok_or("no entry")?.1.as_ptr())
        };
        assert_eq!(get_first_value_address()?, get_first_value_address()?);
        // Only a cached value is shared. A mapped one is copied.
        let first_value = db.iter().next().ok_or("no entry")??.1;
        assert_eq!(first_value.as_ptr() == get_first_value_address()?, is_hit_expected);
    }
    Ok(())
}

#[test]
fn values_are_compressed_in_the_wal_and_recovered_from_it() -> TestResult {
    let (disk, db) = simulated(inline())?;
    let page = "<p>some text</p>".repeat(4000);
    db.put("a", &page)?;
    db.write(
        Batch::new().put("b", &page).put("c", "small").delete("a").put("d", create_value(0, 0)),
    )?;
    let expected = contents(&db)?;
    assert!(measure_directory_bytes(&disk)? < 2 * VALUE_BYTES as u64);
    let recovered = Db::open_with("/db", with_disk(&disk.after_kill(), inline()))?;
    db.flush()?;
    for db in [db, recovered] {
        assert_eq!(contents(&db)?, expected);
        assert!((VALUE_BYTES as u64..2 * VALUE_BYTES as u64).contains(&db.stats().blob_bytes()));
    }
    Ok(())
}

#[test]
fn flush_writes_the_values_if_the_wal_cannot_be_linked_or_synced() -> TestResult {
    for failing_operation in [FileOperation::HardLink, FileOperation::Sync] {
        let (disk, db) = simulated(stepped())?;
        (0..8).try_for_each(|index| db.put(key(index), create_value(index, 0)))?;
        disk.observe(move |_, operation, path| {
            let is_failing = operation == failing_operation
                && (operation != FileOperation::Sync || path.ends_with("000001.log"));
            // A failed sync drops the WAL's bytes.
            is_failing.then_some(Fault::Midway(io::ErrorKind::Other))
        });
        assert_eq!(db.flush().is_ok(), failing_operation == FileOperation::HardLink);
        assert!(db.stats().bytes_flushed > 8 * VALUE_BYTES as u64);
        let recovered = Db::open_with("/db", with_disk(&disk.after_power_cut(1), inline()))?;
        assert_values(&recovered.default_keyspace(), 0..8, 0)?;
    }
    Ok(())
}

#[test]
fn wal_of_mostly_small_values_is_not_kept() -> TestResult {
    let (disk, db) = simulated(inline())?;
    (0..1000).try_for_each(|index| db.put(key(index), [1; 100]))?;
    db.put("large", create_value(0, 0))?;
    db.flush()?;
    assert_eq!((list_blob_files(&disk)?.len(), db.stats().blob_garbage_bytes), (1, 0));
    Ok(())
}

#[test]
fn idle_database_frees_the_space_of_deleted_values() -> TestResult {
    let delete_keys =
        |db: &Db| (KEY_COUNT / 4..KEY_COUNT).try_for_each(|index| db.delete(key(index)));
    let delete_range = |db: &Db| db.delete_range(key(KEY_COUNT / 4)..);
    for delete_three_quarters in [delete_keys, delete_range] {
        let (disk, db) = open_filled()?;
        delete_three_quarters(&db)?;
        leave_idle(&db)?;
        assert_eq!(db.stats().blob_bytes(), LIVE_BYTES / 4);
        assert!(measure_directory_bytes(&disk)? < LIVE_BYTES / 4 / 2 * 3);
        assert_values(&db.default_keyspace(), 0..KEY_COUNT / 4, 0)?;
    }
    Ok(())
}

#[test]
fn few_deleted_values_among_many_small_entries_are_freed() -> TestResult {
    let (_disk, db) = simulated(stepped())?;
    (0..20_000).try_for_each(|index| db.put(key(index), "small"))?;
    let large_keys = || (0..20_000).step_by(200).map(key);
    large_keys().try_for_each(|key| db.put(key, create_value(0, 0)))?;
    db.compact_all()?;
    large_keys().try_for_each(|key| db.delete(key))?;
    db.flush()?;
    leave_idle(&db)?;
    assert_eq!((db.stats().blob_bytes(), db.stats().blob_garbage_bytes), (0, 0));
    Ok(())
}

#[test]
fn failed_wal_sync_is_reported_once() -> TestResult {
    let (disk, db) = simulated(inline())?;
    db.put(key(0), create_value(0, 0))?;
    disk.observe(|_, operation, _| {
        (operation == FileOperation::Sync).then_some(Fault::Midway(io::ErrorKind::Other))
    });
    assert_eq!(kind_of(db.sync()), Some(ErrorKind::Io));
    disk.observe(|_, _, _| None);
    db.put(key(1), create_value(1, 0))?;
    db.sync()?;
    assert_values(
        &Db::open_with("/db", with_disk(&disk.after_power_cut(1), inline()))?.default_keyspace(),
        0..2,
        0,
    )
}

#[test]
fn get_shares_a_verified_copy_that_outlives_its_blob_file() -> TestResult {
    let (_directory, db) = crate::support::open(inline())?;
    let value = [create_value(0, 0), create_value(1, 0), create_value(2, 0)].concat();
    db.put("key", &value)?;
    db.flush()?;
    let [first, second] = [db.get("key")?.ok_or("no value")?, db.get("key")?.ok_or("no value")?];
    assert_eq!(first.as_ptr(), second.as_ptr());
    db.delete("key")?;
    db.compact_all()?;
    db.close()?;
    assert!(first == value);
    Ok(())
}

#[test]
fn dropping_a_keyspace_frees_its_part_of_shared_blob_files() -> TestResult {
    let (disk, db) = simulated(stepped().write_buffer_size(512 << 10))?;
    let [kept, dropped] = [db.keyspace("kept")?, db.keyspace("dropped")?];
    for index in 0..KEY_COUNT {
        [&kept, &dropped]
            .iter()
            .try_for_each(|keyspace| keyspace.put(key(index), create_value(index, 0)))?;
    }
    db.flush()?;
    leave_idle(&db)?;
    db.drop_keyspace("dropped")?;
    assert!(db.stats().blob_garbage_bytes >= LIVE_BYTES);
    leave_idle(&db)?;
    assert!(measure_directory_bytes(&disk)? < LIVE_BYTES / 2 * 3);
    assert_values(&kept, 0..KEY_COUNT, 0)
}

#[test]
fn readers_keep_their_values_through_garbage_collection() -> TestResult {
    let (disk, db) = open_filled()?;
    let read_only = Db::open_with("/db", with_disk(&disk, inline().read_only(true)))?;
    let (snapshot, iterator) = (db.snapshot(), db.iter());
    write_round(&db.default_keyspace(), 1)?;
    leave_idle(&db)?;
    assert!(snapshot.get(key(7))?.is_some_and(|value| value == create_value(7, 0)));
    drop(snapshot);
    leave_idle(&db)?;
    assert_eq!(db.stats().blob_bytes(), LIVE_BYTES);
    for (index, entry) in (0..).zip(iterator) {
        assert!(entry?.1 == create_value(index, 0));
    }
    leave_idle(&db)?;
    assert!(measure_directory_bytes(&disk)? < LIVE_BYTES / 10 * 11);
    assert_values(&read_only.default_keyspace(), 0..KEY_COUNT, 0)
}

#[test]
fn contains_key_and_keys_read_no_value() -> TestResult {
    let (disk, db) = open_filled()?;
    let open_count = count_operations(&disk, |_, path| path.extension() == Some("blob".as_ref()));
    assert!(
        db.contains_key(key(1))?
            && db.snapshot().contains_key(key(2))?
            && db.begin().contains_key(key(3))?
    );
    let keys = db.iter().keys().rev().collect::<Result<Vec<_>, _>>()?;
    assert!(keys.iter().rev().eq((0..KEY_COUNT).map(key).collect::<Vec<_>>().iter()));
    assert_eq!((open_count.load(SeqCst), db.stats().reads.blobs_read), (0, 0));

    let explanation = db.explain(key(1))?;
    assert!(
        matches!(explanation.steps.last(), Some(&Step::Blob { size, .. }) if size == VALUE_BYTES as u64)
    );
    assert_eq!(
        (explanation.cost.blobs_read, explanation.cost.blob_bytes_read),
        (1, VALUE_BYTES as u64)
    );
    assert!(open_count.load(SeqCst) > 0);
    Ok(())
}

#[test]
fn approximate_size_includes_the_values() -> TestResult {
    let (_disk, db) = open_filled()?;
    let fraction = db.approximate_size(..key(KEY_COUNT / 2)) as f64 / LIVE_BYTES as f64;
    assert!((0.4..0.6).contains(&fraction), "{fraction}");
    Ok(())
}

#[test]
fn compaction_applies_a_changed_min_blob_size() -> TestResult {
    let (disk, db) = open_filled()?;
    for (min_blob_size, expected_bytes) in
        [(usize::MAX, 0), (VALUE_BYTES, LIVE_BYTES), (VALUE_BYTES + 1, 0)]
    {
        db.configure(KeyspaceOptions::default().min_blob_size(min_blob_size))?;
        db.compact_all()?;
        assert_eq!(db.stats().blob_bytes(), expected_bytes);
        assert_eq!(list_blob_files(&disk)?.is_empty(), expected_bytes == 0);
        assert_values(&db.default_keyspace(), 0..KEY_COUNT, 0)?;
    }
    Ok(())
}

#[test]
fn frequent_flushes_leave_few_blob_files() -> TestResult {
    let (disk, db) = simulated(stepped())?;
    for index in 0..100 {
        db.put(key(index), create_value(index, 0))?;
        db.flush()?;
        db.wait_for_compactions()?;
    }
    assert!(list_blob_files(&disk)?.len() <= 5);
    assert_values(&db.default_keyspace(), 0..100, 0)
}

/// Two blob files: a former WAL with a compressed value, and one that a bulk load wrote.
pub fn create_small_sample() -> TestResult<SimulatedDisk> {
    let (disk, db) = simulated(inline().min_blob_size(50).compression(Compression::Lz4))?;
    db.put(key(0), "old")?;
    db.flush()?;
    db.put(key(0), &create_value(0, 0)[..200])?;
    db.put(key(1), [b'x'; 300])?;
    let mut load = db.bulk_load()?;
    load.put(key(2), &create_value(2, 0)[..60])?;
    load.finish()?;
    db.put(key(3), [b'y'; 300])?;
    db.close()?;
    Ok(disk)
}

#[test]
fn corruption_in_a_blob_file_names_it_and_costs_a_repair_only_that_value() -> TestResult {
    let disk = create_small_sample()?;
    let read_contents = |disk: &SimulatedDisk| {
        contents(&Db::open_with("/db", damage::options(disk).read_only(true))?)
    };
    let (expected, mut detected_count) = (read_contents(&disk)?, 0);
    for path in list_blob_files(&disk)? {
        let bytes = damage::read(&disk, &path)?;
        for offset in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[offset] ^= 1 << (offset % 8);
            for corrupt_bytes in [&flipped[..], &bytes[..offset]] {
                let corrupt = damage::with_file(&disk, &path, corrupt_bytes)?;
                let errors = siftdb::verify("/db", &damage::options(&corrupt))?.damage;
                match read_contents(&corrupt) {
                    // The byte is in no value.
                    Ok(found) => assert!(found == expected && errors.is_empty()),
                    Err(error) => {
                        assert_eq!(errors.len(), 1);
                        damage::assert_names(&error, &path);
                        damage::assert_names(&errors[0], &path);
                        detected_count += 1;
                    }
                }
                let (report, repaired) = damage::repaired(&corrupt)?;
                let is_lost = |key: &[u8]| {
                    report.losses.iter().any(|loss| loss.start == key && !loss.may_be_stale)
                };
                assert!(repaired.iter().eq(expected.iter().filter(|((_, key), _)| !is_lost(key))));
            }
        }
    }
    assert!(detected_count > 2 * 260, "{detected_count}");
    Ok(())
}

#[test]
fn garbage_collection_continues_past_a_corrupt_value() -> TestResult {
    let (disk, db) = open_filled()?;
    let Some(Step::Blob { file, offset, .. }) = db.explain(key(0))?.steps.pop() else {
        return Err("the value is not in a blob file".into());
    };
    db.close()?;
    let path = Path::new("/db").join(file);
    let mut bytes = damage::read(&disk, &path)?;
    bytes[offset as usize] ^= 1;
    let disk = damage::with_file(&disk, &path, &bytes)?;

    let db = Db::open_with("/db", with_disk(&disk, stepped().write_buffer_size(512 << 10)))?;
    db.delete_range(key(KEY_COUNT / 16)..)?;
    leave_idle(&db)?;
    assert!(measure_directory_bytes(&disk)? < LIVE_BYTES / 4);
    assert!(db.stats().background_error.is_some_and(|error| error.contains(".blob")));
    assert_eq!(kind_of(db.get(key(0))), Some(ErrorKind::Corruption));
    db.delete(key(0))?;
    db.compact_all()?;
    assert!(!list_blob_files(&disk)?.contains(&path));
    assert_values(&db.default_keyspace(), 1..KEY_COUNT / 16, 0)
}

#[test]
fn missing_blob_file_fails_the_open() -> TestResult {
    let disk = create_small_sample()?;
    let path = list_blob_files(&disk)?.remove(0);
    disk.remove(&path)?;
    let error = Db::open_with("/db", with_disk(&disk, Options::default())).unwrap_err();
    assert_eq!((error.kind(), error.path()), (ErrorKind::Corruption, Some(&*path)));
    Ok(())
}
