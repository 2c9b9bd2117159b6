//! Damage at every offset of every file, and repairing it.

use std::path::{Path, PathBuf};

use siftdb::fs::{FileSystem, ReadMode, SimulatedDisk};
use siftdb::{
    Batch, Compaction, Compression, Db, Durability, ErrorKind, Filter, KeyspaceOptions, Loss,
    Options, PrefixExtractor, Repair,
};

use crate::instrumentation::is_table;
use crate::support::{Contents, TestResult, contents, inline, key, simulated, with_disk};

pub fn options(disk: &SimulatedDisk) -> Options {
    with_disk(disk, inline().write_buffer_size(16 << 10))
}

pub fn read(disk: &SimulatedDisk, path: &Path) -> TestResult<Vec<u8>> {
    let file = disk.open(path, ReadMode::Positional)?;
    Ok(file.read(0..file.size())?.into())
}

/// A copy of `disk` in which `path` holds `bytes`.
pub fn with_file(disk: &SimulatedDisk, path: &Path, bytes: &[u8]) -> TestResult<SimulatedDisk> {
    let copy = disk.after_kill();
    let _ = copy.remove(path);
    copy.create(path)?.append(bytes)?;
    Ok(copy)
}

pub fn files(disk: &SimulatedDisk) -> TestResult<Vec<PathBuf>> {
    let names = disk.list(Path::new("/db"))?.into_iter().filter(|name| name != "LOCK");
    Ok(names.map(|name| Path::new("/db").join(name)).collect())
}

/// With the first, no value of the sample is in a blob file. With the second, most are.
const MIN_BLOB_SIZES: [usize; 2] = [usize::MAX, 6];

/// A small database with something of everything in its tables, its manifest and its log.
pub fn create_sample(
    durability: Durability,
    min_blob_size: usize,
) -> TestResult<(SimulatedDisk, Db)> {
    let options =
        inline().compaction(Compaction::Manual).durability(durability).min_blob_size(min_blob_size);
    let (disk, db) = simulated(options.prefix_extractor(PrefixExtractor::FixedLength(10)))?;
    let plain =
        KeyspaceOptions::default().compression(Compression::None).filter(Filter::leveldb(10));
    let other = db.keyspace_with("other", plain.min_blob_size(min_blob_size))?;
    (0..40).try_for_each(|i| db.put(key(i), key(i).repeat(6)))?;
    (0..9).try_for_each(|i| other.put(key(i), [i as u8; 130]))?;
    db.flush()?;
    let snapshot = db.snapshot();
    db.put(key(3), "first")?;
    let later = db.snapshot();
    db.write(Batch::new().put(key(3), "second").delete(key(20)).delete_range(key(30)..key(35)))?;
    let mut load = db.bulk_load()?;
    load.put(key(31), "loaded")?;
    load.finish()?;
    drop((snapshot, later));
    db.delete_range(key(5)..key(8))?;
    other.put(key(0), "logged")?;
    db.put("last", "")?;
    Ok((disk, db))
}

/// Everything that a database holds, by scan and again by get and prefix scan.
fn read_all(disk: &SimulatedDisk, expected: &Contents) -> siftdb::Result<Contents> {
    let db = Db::open_with("/db", options(disk).read_only(true))?;
    for ((name, key), value) in expected.iter().filter(|((_, key), _)| key != b"last") {
        let keyspace = crate::script::keyspace(&db, name)?;
        assert_eq!(keyspace.get(key)?.as_deref(), Some(&value[..]));
        let first_entry = keyspace.prefix(key).next().transpose()?;
        assert_eq!(first_entry.map(|(_, value)| value).as_deref(), Some(&value[..]));
    }
    contents(&db)
}

/// Calls `check` with a copy of `disk` for each flip and each truncation, and the damaged file.
fn each_damage(
    disk: &SimulatedDisk,
    mut check: impl FnMut(SimulatedDisk, &Path) -> TestResult,
) -> TestResult {
    for path in files(disk)? {
        let bytes = read(disk, &path)?;
        for at in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1 << (at % 8);
            for damaged in [&flipped[..], &bytes[..at]] {
                check(with_file(disk, &path, damaged)?, &path)
                    .map_err(|error| format!("{path:?} at {at}: {error}"))?;
            }
        }
    }
    Ok(())
}

#[track_caller]
pub fn assert_names(error: &siftdb::Error, path: &Path) {
    assert_eq!((error.kind(), error.path()), (ErrorKind::Corruption, Some(path)), "{error}");
    assert!(
        error
            .offset()
            .is_some_and(|offset| error.to_string().contains(&format!("offset {offset}")))
    );
}

#[test]
fn after_a_clean_close_all_damage_is_found_and_none_gives_a_wrong_answer() -> TestResult {
    MIN_BLOB_SIZES.into_iter().try_for_each(check_damage_after_close)
}

fn check_damage_after_close(min_blob_size: usize) -> TestResult {
    let (disk, db) = create_sample(Durability::Process, min_blob_size)?;
    let expected = contents(&db)?;
    db.close()?;
    each_damage(&disk, |damaged, path| {
        let result = read_all(&damaged, &expected);
        match &result {
            Ok(found) => assert_eq!(*found, expected),
            Err(error) => assert_names(error, path),
        }
        let report = siftdb::verify("/db", &options(&damaged))?;
        // The bytes of a blob file that are in no value have no checksum.
        if path.extension() == Some("blob".as_ref()) && result.is_ok() && report.damage.is_empty() {
            return Ok(());
        }
        assert_eq!(report.damage.len(), 1, "verify missed damage to {path:?}");
        assert_names(&report.damage[0], path);
        Ok(())
    })
}

#[test]
fn after_a_crash_a_flip_can_cost_only_the_record_past_the_last_sync_point() -> TestResult {
    MIN_BLOB_SIZES.into_iter().try_for_each(check_flips_after_crash)
}

fn check_flips_after_crash(min_blob_size: usize) -> TestResult {
    let (disk, db) = create_sample(Durability::Power, min_blob_size)?;
    let expected = contents(&db)?;
    let log = files(&disk)?
        .into_iter()
        .find(|path| path.extension() == Some("log".as_ref()))
        .ok_or("no log")?;
    let (bytes, mut dropped) = (read(&disk, &log)?, 0);
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x10;
        match read_all(&with_file(&disk, &log, &flipped)?, &expected) {
            Ok(found) => {
                assert!(found.iter().eq(expected.iter().filter(|((_, key), _)| key != b"last")));
                dropped += 1;
            }
            Err(error) => assert_names(&error, &log),
        }
    }
    assert_eq!(dropped, 24, "the last record's length");
    Ok(())
}

pub fn repaired(disk: &SimulatedDisk) -> TestResult<(Repair, Contents)> {
    let report = siftdb::repair("/db", "/new", &options(disk))?;
    Ok((report, contents(&Db::open_with("/new", options(disk).read_only(true))?)?))
}

#[test]
fn whatever_a_repair_gets_wrong_is_within_the_ranges_that_it_reports() -> TestResult {
    MIN_BLOB_SIZES.into_iter().try_for_each(check_repairs)
}

fn check_repairs(min_blob_size: usize) -> TestResult {
    let (disk, db) = create_sample(Durability::Process, min_blob_size)?;
    let expected = contents(&db)?;
    db.close()?;
    let (mut cases, mut intact) = (0, 0);
    each_damage(&disk, |damaged, _| {
        let (report, found) = repaired(&damaged)?;
        for place @ (name, key) in expected
            .keys()
            .chain(found.keys())
            .filter(|&place| expected.get(place) != found.get(place))
        {
            let explains = |loss: &Loss| {
                let is_within =
                    key[..] >= *loss.start && loss.end.as_ref().is_none_or(|end| key[..] < **end);
                let is_its_keyspace =
                    loss.keyspace.as_ref().is_none_or(|keyspace| keyspace == name);
                is_within && is_its_keyspace && (loss.may_be_stale || !found.contains_key(place))
            };
            assert!(report.losses.iter().any(explains), "{place:?} is not in {report:?}");
        }
        cases += expected.len();
        intact += expected.iter().filter(|&(place, value)| found.get(place) == Some(value)).count();
        Ok(())
    })?;
    // One block holds all of a table's blob pointers, so its corruption costs more keys.
    let min_intact_fraction = if min_blob_size == usize::MAX { 0.85 } else { 0.75 };
    assert!(intact as f64 > min_intact_fraction * cases as f64, "{intact} of {cases}");
    Ok(())
}

#[test]
fn an_obsolete_table_brings_no_key_back_in_a_repair_unless_the_report_says_that_it_may()
-> TestResult {
    let (disk, db) = simulated(inline())?;
    db.keyspace("named")?.put("kept", "")?;
    db.put("deleted", "")?;
    db.flush()?;
    let obsolete = files(&disk)?
        .into_iter()
        .find(|path| path.extension() == Some("sst".as_ref()))
        .ok_or("no table")?;
    let bytes = read(&disk, &obsolete)?;
    db.delete("deleted")?;
    db.compact_all()?;
    let expected = contents(&db)?;
    db.close()?;

    let littered = with_file(&disk, &obsolete, &bytes)?;
    let untouched = format!("{littered:?}");
    let (report, found) = repaired(&littered)?;
    assert!(report.losses.is_empty() && found == expected);
    assert!(
        format!("{littered:?}").starts_with(untouched.trim_end_matches('}')),
        "the original is left alone"
    );

    let without_manifest = with_file(&disk, &obsolete, &bytes)?;
    without_manifest.remove(Path::new("/db/MANIFEST"))?;
    let (report, found) = repaired(&without_manifest)?;
    assert!(found.contains_key(&("named".into(), "kept".into())));
    assert!(matches!(
        &report.losses[..],
        [Loss { keyspace: None, may_be_stale: true, end: None, .. }]
    ));
    Ok(())
}

#[test]
fn a_table_of_the_same_number_and_size_from_another_database_is_refused() -> TestResult {
    let [ours, theirs] = ["ours", "else"].map(|value| -> TestResult<_> {
        let (disk, db) = simulated(inline())?;
        db.put("key", value)?;
        db.flush()?;
        Ok(db.close().map(|()| disk)?)
    });
    let (ours, table) = (ours?, Path::new("/db/000003.sst"));
    let stranger = read(&theirs?, table)?;
    assert_eq!(stranger.len(), read(&ours, table)?.len());
    let mixed = with_file(&ours, table, &stranger)?;
    assert_names(&Db::open_with("/db", options(&mixed))?.get("key").unwrap_err(), table);
    assert_names(&siftdb::verify("/db", &options(&mixed))?.damage[0], table);
    let (report, found) = repaired(&mixed)?;
    assert!(found.is_empty() && report.losses.len() == 1);
    Ok(())
}

#[test]
fn corrupt_block_in_a_compaction_is_reported_and_stops_no_writes() -> TestResult {
    let (disk, db) = simulated(inline().compression(Compression::None))?;
    (0..2000).try_for_each(|index| db.put(key(index), [0; 100]))?;
    db.close()?;
    let path = files(&disk)?.into_iter().find(|path| is_table(path)).ok_or("no table")?;
    let mut bytes = read(&disk, &path)?;
    bytes[100_000] ^= 1;
    let db = Db::open_with("/db", options(&with_file(&disk, &path, &bytes)?))?;
    let other = db.keyspace("other")?;
    for index in crate::support::scattered(8000) {
        db.put(key(index / 4 * 2), [1; 100])?;
        other.put(key(index), [1; 100])?;
    }
    let stats = db.stats();
    assert!(stats.flushes > 64 && stats.background_error.is_some());
    assert!(other.stats().corrupt_ranges.is_empty() && other.iter().count() == 8000);
    let [range] = &stats.corrupt_ranges[..] else { panic!("{:?}", stats.corrupt_ranges) };
    assert!(path.ends_with(&range.file));
    let mut error_count = 0;
    for key in (1..2000).step_by(2).map(key) {
        let is_in_range = *range.start <= *key && range.end.as_ref().is_none_or(|end| *key < **end);
        let error_kind = db.get(&key).err().map(|error| error.kind());
        assert_eq!(error_kind, is_in_range.then_some(ErrorKind::Corruption));
        error_count += u32::from(is_in_range);
    }
    println!("{error_count} of 1,000 keys are unreadable, in {} runs", stats.runs.len());
    assert!((1..50).contains(&error_count));

    db.delete_range(..)?;
    db.wait_for_compactions()?;
    assert!(db.stats().corrupt_ranges.is_empty());
    Ok(())
}
