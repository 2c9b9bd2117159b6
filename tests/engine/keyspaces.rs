//! Keyspaces: their lifetimes, their settings and their number.

use std::thread;

use siftdb::{Batch, Compression, Db, ErrorKind, Filter, KeyspaceOptions, Options};

use crate::instrumentation::is_table;
use crate::support::{TestResult, files, inline, key, kind_of, open, simulated, with_disk};

#[test]
fn each_keyspace_keeps_its_own_settings_and_a_new_one_starts_from_the_default() -> TestResult {
    let (dir, db) = open(inline().filter(Filter::bloom(12.0)))?;
    db.keyspace_with(
        "raw",
        KeyspaceOptions::default().filter(Filter::None).compression(Compression::None),
    )?;
    db.keyspace("plain")?;
    db.close()?;
    let db = Db::open(dir.path())?;
    assert_eq!(db.keyspace_names(), ["plain", "raw"]);
    let (plain, raw) = (db.keyspace("plain")?, db.keyspace("raw")?);
    [&plain, &raw].iter().try_for_each(|keyspace| keyspace.put("k", [0; 900]))?;
    db.flush()?;
    assert_eq!((plain.stats().filter, raw.stats().filter_bytes()), (Filter::bloom(12.0), 0));
    assert!(plain.stats().file_bytes() < 500 && raw.stats().file_bytes() > 900);
    for name in ["", &"n".repeat(256)] {
        assert_eq!(kind_of(db.keyspace(name)), Some(ErrorKind::InvalidInput));
    }
    Ok(())
}

#[test]
fn a_dropped_keyspace_frees_its_files_and_stays_dropped_when_its_name_is_reused() -> TestResult {
    let (dir, db) = open(inline())?;
    let old = db.keyspace("users")?;
    old.put("flushed", "")?;
    db.flush()?;
    old.put("logged", "")?;
    assert!(db.drop_keyspace("users")? && !db.drop_keyspace("users")?);
    assert_eq!(files(dir.path(), ".sst")?.len(), 0);
    db.keyspace("users")?;
    let mut batch = Batch::new();
    batch.put("partial", "").keyspace(&old).put("k", "");
    for outcome in [old.put("k", ""), old.get("logged").map(drop), db.write(&batch)] {
        assert_eq!(kind_of(outcome), Some(ErrorKind::NotFound));
    }
    db.close()?;
    assert!(crate::support::contents(&Db::open(dir.path())?)?.is_empty());
    Ok(())
}

#[test]
fn another_databases_keyspace_is_refused() -> TestResult {
    let (first, second) = (Db::in_memory()?, Db::in_memory()?);
    let (_same_id, foreign) = (first.keyspace("a")?, second.keyspace("b")?);
    let mut batch = Batch::new();
    batch.keyspace(&foreign).put("k", "");
    let in_transaction = first.transaction(|tx| tx.keyspace(&foreign).put("k", ""));
    for outcome in [
        first.write(&batch),
        first.snapshot().keyspace(&foreign).get("k").map(drop),
        in_transaction,
    ] {
        assert_eq!(kind_of(outcome), Some(ErrorKind::NotFound));
    }
    Ok(())
}

#[test]
fn a_thousand_keyspaces_share_one_write_buffer() -> TestResult {
    let options = inline().write_buffer_size(256 << 10);
    let (disk, db) = simulated(options.clone())?;
    let keyspaces =
        (0..1000).map(|i| db.keyspace(&format!("tenant {i}"))).collect::<Result<Vec<_>, _>>()?;
    for round in 0..5 {
        keyspaces.iter().try_for_each(|keyspace| keyspace.put(key(round), keyspace.name()))?;
        assert!(db.stats().memtable_bytes < 256 << 10);
    }
    db.close()?;
    let db = Db::open_with("/db", with_disk(&disk, options))?;
    for name in db.keyspace_names() {
        assert_eq!(
            db.keyspace(&name)?.get_many((0..5).map(key))?,
            vec![Some(name.as_bytes().into()); 5]
        );
    }
    assert_eq!(db.keyspace_names().len(), 1000);
    Ok(())
}

#[test]
fn nothing_returns_that_was_dropped_or_cleared_under_a_hard_writer() -> TestResult {
    let (_dir, db) = open(Options::default().write_buffer_size(4 << 10))?;
    for round in 0..30 {
        let keyspace = db.keyspace("busy")?;
        assert_eq!(keyspace.iter().count(), 0);
        thread::scope(|scope| {
            let writer = scope.spawn(|| (0..).find_map(|i| keyspace.put(key(i), "").err()));
            let checks = (0..5).try_for_each(|_| {
                let last = loop {
                    if let Some(entry) = keyspace.iter().next_back() {
                        break entry?.0;
                    }
                };
                keyspace.delete_range(..)?;
                if round % 2 == 0 {
                    db.flush()?;
                }
                assert_eq!(keyspace.range(..=last).count(), 0);
                TestResult::Ok(())
            });
            db.drop_keyspace("busy")?;
            assert_eq!(
                writer.join().expect("no panic").map(|error| error.kind()),
                Some(ErrorKind::NotFound)
            );
            checks
        })?;
    }
    Ok(())
}

#[test]
fn only_one_concurrent_drop_of_a_keyspace_returns_true() -> TestResult {
    let (disk, db) = simulated(inline())?;
    db.keyspace("dropped")?;
    // A slow sync makes the calls overlap.
    disk.observe(|_, operation, _| {
        if operation == siftdb::fs::FileOperation::Sync {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        None
    });
    let results = std::thread::scope(|scope| {
        let threads = [(); 8].map(|()| scope.spawn(|| db.drop_keyspace("dropped").unwrap()));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(results.iter().filter(|&&has_dropped| has_dropped).count(), 1);
    Ok(())
}

#[test]
fn snapshot_reads_a_dropped_keyspace_and_then_frees_its_tables() -> TestResult {
    let (disk, db) = simulated(inline())?;
    let old = db.keyspace("name")?;
    old.put("flushed", "")?;
    db.flush()?;
    old.put("logged", "")?;
    let snapshot = db.snapshot();
    old.put("later", "")?;
    db.drop_keyspace("name")?;
    db.flush()?;
    db.wait_for_compactions()?;
    assert_eq!(crate::support::keys(snapshot.keyspace(&old).iter())?, ["flushed", "logged"]);
    assert!(snapshot.keyspace(&old).contains_key("flushed")?);
    assert!(!snapshot.keyspace(&db.keyspace("name")?).contains_key("flushed")?);
    assert_eq!(kind_of(db.snapshot().keyspace(&old).get("flushed")), Some(ErrorKind::NotFound));
    drop(snapshot);
    db.wait_for_compactions()?;
    assert!(!crate::damage::files(&disk)?.iter().any(|path| is_table(path)));
    Ok(())
}
