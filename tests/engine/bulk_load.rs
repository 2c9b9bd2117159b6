//! Bulk loads: any order, any size, all or nothing.

use std::collections::BTreeMap;

use siftdb::{Compression, ErrorKind, MAX_KEY_BYTES};

use crate::allocator::peak_heap;
use crate::support::{TestResult, files, inline, key, kind_of, open, pairs};

#[test]
fn far_more_than_fits_in_memory_loads_in_any_order_and_the_last_value_wins() -> TestResult {
    let (dir, db) = open(inline().write_buffer_size(64 << 10).compression(Compression::None))?;
    let (loaded, heap) = peak_heap(|| {
        let mut load = db.bulk_load()?;
        (0..100_000).try_for_each(|i| load.put(key(i * 7919 % 50_000), key(i).repeat(20)))?;
        load.finish()
    });
    assert!(loaded? == 50_000 && heap < 4 << 20, "{heap} bytes of heap for 23 MB");
    let mut expected: Vec<_> =
        (50_000..100_000).map(|i| (key(i * 7919 % 50_000), key(i).repeat(20))).collect();
    expected.sort();
    assert!(pairs(db.iter())? == expected);
    assert_eq!(files(dir.path(), ".sst")?.len() as u64, db.stats().runs[0].tables);
    Ok(())
}

#[test]
fn it_is_newer_than_writes_made_meanwhile_and_unseen_by_earlier_readers() -> TestResult {
    let (_dir, db) = open(inline())?;
    let mut load = db.bulk_load()?;
    load.put("k", "loaded")?;
    db.put("k", "meanwhile")?;
    let (snapshot, entries) = (db.snapshot(), db.iter());
    load.finish()?;
    db.compact_all()?;
    assert_eq!(db.get("k")?.as_deref(), Some(&b"loaded"[..]));
    for earlier in [snapshot.iter(), entries] {
        assert_eq!(pairs(earlier)?, [("k".into(), "meanwhile".into())]);
    }
    Ok(())
}

#[test]
fn a_dropped_or_failed_load_leaves_nothing() -> TestResult {
    let (dir, db) = open(inline().write_buffer_size(4 << 10))?;
    for fails in [false, true] {
        let mut load = db.bulk_load()?;
        (0..1000).rev().try_for_each(|i| load.put(key(i), ""))?;
        assert!(!files(dir.path(), ".sst")?.is_empty());
        if fails {
            assert_eq!(
                kind_of(load.put([0; MAX_KEY_BYTES + 1], "")),
                Some(ErrorKind::InvalidInput)
            );
            assert_eq!(kind_of(load.finish()), Some(ErrorKind::InvalidInput));
        } else {
            drop(load);
        }
        assert_eq!((db.iter().count(), files(dir.path(), ".sst")?.len()), (0, 0));
    }
    Ok(())
}

#[test]
fn ascending_keys_written_by_several_threads_arrive_whole_or_not_at_all() -> TestResult {
    let (dir, db) = open(siftdb::Options::default().write_buffer_size(4 << 20))?;
    for finishes in [false, true] {
        let mut load = db.bulk_load()?;
        (0..60_000).chain([7]).try_for_each(|i| load.put(key(i), key(i).repeat(10)))?;
        assert_eq!(finishes.then(|| load.finish()).transpose()?, finishes.then_some(60_000));
        assert_eq!(files(dir.path(), ".sst")?.len() > 5, finishes);
    }
    assert!(pairs(db.iter())?.into_iter().eq((0..60_000).map(|i| (key(i), key(i).repeat(10)))));
    Ok(())
}

#[test]
fn however_much_came_in_order_the_last_value_wins_in_tables_of_the_keyspaces_own_kind() -> TestResult
{
    for in_order in [1, 400, 1900, 2000] {
        let (_dir, db) = open(inline().write_buffer_size(8 << 10))?;
        let indexes = (0..2000).map(|i| if i < in_order { i } else { i * 37 % 500 });
        let entries = indexes.zip(0..).map(|(index, round)| (key(index), key(round).repeat(3)));
        let (mut load, expected) = (db.bulk_load()?, BTreeMap::from_iter(entries.clone()));
        entries.into_iter().try_for_each(|(key, value)| load.put(key, value))?;
        assert_eq!(load.finish()?, expected.len() as u64);
        assert!(pairs(db.iter())?.into_iter().eq(expected));
        assert!(db.layout()?.runs[0].tables.iter().all(|table| table.filter == "bloom"));
    }
    Ok(())
}
