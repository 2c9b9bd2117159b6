//! The handles' contracts: opening, closing, limits and errors.

use std::fs;

use siftdb::{
    Batch, Compaction, Compression, Cursor, Db, Error, ErrorKind, Filter, Iter, MAX_KEY_BYTES,
    MAX_VALUE_BYTES, Options, Snapshot, Value,
};

use crate::support::{TestResult, files, inline, key, keys, kind_of, open, scratch_dir};

const _: () = {
    const fn is_shareable<T: Send + Sync + 'static>() {}
    is_shareable::<(Db, Snapshot, Iter, Cursor, Batch, Value, Error, Options)>();
    is_shareable::<(siftdb::Keyspace, siftdb::Transaction)>();
    const fn is_sendable<T: Send + 'static>() {}
    is_sendable::<siftdb::BulkLoad>();
};

#[test]
fn ranges_take_every_form_of_bound() -> TestResult {
    let (_dir, db) = open(Options::default())?;
    ["", "a", "b", "c"].iter().try_for_each(|key| db.put(key, ""))?;
    assert_eq!(keys(db.range(..))?, ["", "a", "b", "c"]);
    assert_eq!(keys(db.range("a".."c"))?, ["a", "b"]);
    assert_eq!(keys(db.range(b"a"..=b"c"))?, ["a", "b", "c"]);
    assert_eq!(keys(db.range(String::from("b")..))?, ["b", "c"]);
    assert_eq!(keys(db.range(..vec![b'a']))?, [""]);
    assert_eq!(keys(db.range(..="a"))?, ["", "a"]);
    assert_eq!(db.range("c".."a").count(), 0);
    Ok(())
}

#[test]
fn a_cursor_is_on_no_entry_when_new_or_exhausted() -> TestResult {
    let (_dir, db) = open(Options::default())?;
    db.put("only", "1")?;
    let mut cursor = db.cursor();
    cursor.move_next()?;
    assert_eq!(cursor.current(), None);
    cursor.seek_to_last()?;
    assert_eq!(cursor.current(), Some((&b"only"[..], &b"1"[..])));
    cursor.move_next()?;
    cursor.move_prev()?;
    assert_eq!(cursor.current(), None);
    Ok(())
}

#[test]
fn a_second_writer_is_locked_out_until_the_last_handle_goes() -> TestResult {
    let (dir, db) = open(Options::default())?;
    let clone = db.clone();
    drop(db);
    assert_eq!(kind_of(Db::open(dir.path())), Some(ErrorKind::Locked));
    drop(clone);
    Db::open(dir.path())?;
    Ok(())
}

#[test]
fn close_frees_the_directory_and_closes_every_handle() -> TestResult {
    let (dir, db) = open(Options::default())?;
    db.put("k", "v")?;
    let (other, snapshot) = (db.clone(), db.snapshot());
    db.close()?;
    for outcome in [
        other.get("k").map(drop),
        other.put("k", "w"),
        other.sync(),
        other.flush(),
        other.compact_all(),
        other.wait_for_compactions(),
        other.cursor().seek_to_first(),
        other.iter().next().ok_or("an error must not look like an empty scan")?.map(drop),
        snapshot.get("k").map(drop),
    ] {
        assert_eq!(kind_of(outcome), Some(ErrorKind::Closed));
    }
    assert!(Db::open(dir.path())?.contains_key("k")?);
    Ok(())
}

#[test]
fn iterators_and_snapshots_outlive_their_database() -> TestResult {
    let (dir, db) = open(Options::default())?;
    db.put("flushed", "")?;
    db.flush()?;
    db.put("logged", "")?;
    let (entries, snapshot) = (db.iter(), db.snapshot());
    drop(db);
    let db = Db::open(dir.path())?;
    db.delete("flushed")?;
    db.compact_all()?;
    assert_eq!(keys(entries)?, ["flushed", "logged"]);
    assert!(snapshot.contains_key("flushed")?);
    Ok(())
}

#[test]
fn a_missing_database_is_not_created_implicitly() {
    let dir = scratch_dir();
    let path = dir.path().join("absent");
    for options in [Options::default().create_if_missing(false), Options::default().read_only(true)]
    {
        assert_eq!(kind_of(Db::open_with(&path, options)), Some(ErrorKind::NotFound));
        assert!(!path.exists());
    }
}

#[test]
fn a_directory_of_other_files_is_refused_untouched() -> TestResult {
    for names in [&["notes.txt"][..], &["000003.log", "000005.sst", "CURRENT", "MANIFEST-000002"]] {
        let dir = scratch_dir();
        names.iter().try_for_each(|name| fs::write(dir.path().join(name), "theirs"))?;
        assert_eq!(kind_of(Db::open(dir.path())), Some(ErrorKind::InvalidInput));
        assert_eq!(files(dir.path(), "")?.len(), names.len());
    }
    Ok(())
}

#[test]
fn settings_are_kept_by_an_open_that_does_not_set_them() -> TestResult {
    let tiered = Compaction::Tiered { runs_per_level: 5 };
    let (dir, db) = open(inline().filter(Filter::leveldb(7)).compaction(tiered))?;
    drop(db);
    drop(Db::open_with(dir.path(), inline().compression(Compression::None))?);
    let stats = Db::open(dir.path())?.stats();
    assert_eq!(
        (stats.filter, stats.compression, stats.compaction),
        (Filter::leveldb(7), Compression::None, tiered)
    );
    Ok(())
}

#[test]
fn impossible_settings_are_refused_before_anything_is_created() {
    let dir = scratch_dir();
    let filters =
        [Filter::bloom(f64::NAN), Filter::bloom(0.5), Filter::bloom(65.0), Filter::leveldb(0)];
    let tiers =
        [0, 1, 13].map(|runs_per_level| inline().compaction(Compaction::Tiered { runs_per_level }));
    for options in filters.map(|filter| inline().filter(filter)).into_iter().chain(tiers) {
        assert_eq!(
            kind_of(Db::open_with(dir.path().join("db"), options)),
            Some(ErrorKind::InvalidInput)
        );
        assert!(!dir.path().join("db").exists());
    }
}

#[test]
fn an_oversized_write_is_refused_whole_before_anything_is_logged() -> TestResult {
    let (dir, db) = open(inline())?;
    let log_len = || TestResult::Ok(fs::metadata(&files(dir.path(), ".log")?[0])?.len());
    let before = log_len()?;
    // Untouched zeroes take no memory.
    let (long_key, long_value) = (vec![0; MAX_KEY_BYTES + 1], vec![0; MAX_VALUE_BYTES + 1]);
    let mut batch = Batch::new();
    batch.put("fine", "").delete(&long_key);
    for outcome in [db.put(&long_key, ""), db.put("k", &long_value), db.write(&batch)] {
        assert_eq!(kind_of(outcome), Some(ErrorKind::InvalidInput));
    }
    assert_eq!((log_len()?, db.iter().count()), (before, 0));
    assert_eq!(db.get(&long_key)?, None);
    batch.clear();
    Ok(db.write(batch.put("fine", ""))?)
}

#[test]
fn the_longest_keys_and_values_larger_than_the_buffer_round_trip() -> TestResult {
    let options = inline().write_buffer_size(64 << 10);
    let (dir, db) = open(options.clone())?;
    let entry =
        |i: u8| ([vec![7; MAX_KEY_BYTES - 1], vec![i]].concat(), vec![i; usize::from(i) << 18]);
    (0..8).map(entry).try_for_each(|(key, value)| db.put(key, value))?;
    drop(db);
    let db = Db::open_with(dir.path(), options)?;
    db.compact_all()?;
    for (key, value) in (0..8).map(entry) {
        assert!(db.get(key)?.is_some_and(|found| *found == *value));
    }
    Ok(())
}

#[test]
fn approximate_size_follows_the_range() -> TestResult {
    let (_dir, db) = open(inline().compression(Compression::None).write_buffer_size(256 << 10))?;
    (0..10_000).try_for_each(|i| db.put(key(i), [0; 200]))?;
    db.flush()?;
    let (all, fifth) = (db.approximate_size(..), db.approximate_size(key(3000)..key(5000)));
    assert!((2_000_000..2_200_000).contains(&all), "{all}");
    assert!(fifth.abs_diff(all / 5) < 5000, "{fifth} of {all}");
    assert_eq!(db.approximate_size("x"..), 0);
    Ok(())
}

#[test]
fn scans_between_writes_see_the_memtable_in_order() -> TestResult {
    let (_dir, db) = open(inline())?;
    let (mut model, mut rng) = (std::collections::BTreeMap::new(), fastrand::Rng::with_seed(5));
    for round in 0..6000u32 {
        // Trickles fill the skiplist, and bursts become sorted arrays.
        for _ in 0..if round % 1500 == 0 { 3000 } else { 1 } {
            let (key, value) = (key(rng.u64(..20_000)), round.to_le_bytes().to_vec());
            db.put(&key, &value)?;
            model.insert(key, value);
        }
        let start = key(rng.u64(..20_000));
        let found =
            db.range(start.clone()..).take(5).chain(db.range(..start.clone()).rev().take(5));
        let expected =
            model.range(start.clone()..).take(5).chain(model.range(..start).rev().take(5));
        let found = found.map(|entry| entry.map(|(key, value)| (key.to_vec(), value.to_vec())));
        let expected = expected.map(|(key, value)| (key.clone(), value.clone()));
        assert_eq!(found.collect::<Result<Vec<_>, _>>()?, expected.collect::<Vec<_>>());
    }
    Ok(())
}
