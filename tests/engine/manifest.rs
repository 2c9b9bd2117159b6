//! The manifest's growth, and opens and repairs after it is corrupted or lost.

use std::io;
use std::path::PathBuf;

use siftdb::fs::{Fault, FileOperation, FileSystem, SimulatedDisk};
use siftdb::{Compaction, Db, ErrorKind};

use crate::damage::{files, read, with_file};
use crate::instrumentation::{is_manifest, open_metered};
use crate::support::{TestResult, contents, inline, key, simulated, stepped, with_disk};

#[test]
fn manifest_does_not_grow_with_range_tombstones() -> TestResult {
    let measure_manifest = |tombstone_count: u64| -> TestResult<u64> {
        let (usage, db) = open_metered(stepped())?;
        (0..tombstone_count).try_for_each(|index| db.put(key(index), ""))?;
        let snapshot = db.snapshot();
        (0..tombstone_count).try_for_each(|index| db.delete_prefix(key(index)))?;
        for index in 0..5 {
            db.put("k", key(index))?;
            db.flush()?;
        }
        assert_eq!((snapshot.iter().count() as u64, db.iter().count()), (tombstone_count, 1));
        Ok(usage.lock().unwrap().written_manifest_bytes)
    };
    let (small_bytes, large_bytes) = (measure_manifest(50)?, measure_manifest(5000)?);
    println!("manifest bytes written: {small_bytes} for 50 tombstones, {large_bytes} for 5,000");
    assert!(large_bytes <= small_bytes + 100);
    Ok(())
}

#[test]
fn creating_and_flushing_keyspaces_writes_a_linear_number_of_bytes() -> TestResult {
    let measure_bytes = |keyspace_count: u64| -> TestResult<[u64; 2]> {
        let (usage, db) = open_metered(stepped().write_buffer_size(16 << 10))?;
        let keyspaces = (0..keyspace_count).map(|index| db.keyspace(&format!("{index:08}")));
        let keyspaces = keyspaces.collect::<Result<Vec<_>, _>>()?;
        let creation_bytes = usage.lock().unwrap().written_bytes;
        for keyspace in keyspaces {
            keyspace.put("k", "v")?;
            keyspace.flush()?;
        }
        Ok([creation_bytes, usage.lock().unwrap().written_bytes - creation_bytes])
    };
    let (small, large) = (measure_bytes(100)?, measure_bytes(1000)?);
    println!("bytes to create and to flush: {small:?} for 100 keyspaces, {large:?} for 1,000");
    assert!(large[0] <= 20 * small[0] && large[1] <= 20 * small[1]);
    Ok(())
}

fn read_manifest_log(disk: &SimulatedDisk) -> TestResult<(PathBuf, Vec<u8>)> {
    let mut paths = files(disk)?;
    paths.retain(|path| path.to_string_lossy().contains("MANIFEST-"));
    assert_eq!(paths.len(), 1);
    Ok((paths[0].clone(), read(disk, &paths[0])?))
}

#[test]
fn truncated_or_flipped_last_edit_after_a_kill_is_an_error() -> TestResult {
    type Operation = fn(&Db) -> siftdb::Result<()>;
    let operations: [(&str, Operation); 6] = [
        ("flush", |db| db.put("new", "").and_then(|()| db.flush())),
        ("compaction", Db::compact_all),
        ("bulk load", |db| {
            let mut load = db.bulk_load()?;
            load.put("new", "").and_then(|()| load.finish().map(drop))
        }),
        ("drop", |db| db.drop_keyspace("old").map(drop)),
        ("drop without tables", |db| db.drop_keyspace("logged").map(drop)),
        ("creation", |db| db.keyspace("new")?.put("k", "v").and_then(|()| db.sync())),
    ];
    for (name, operation) in operations {
        let (disk, db) = simulated(stepped().write_buffer_size(16 << 10))?;
        db.put("k", "v")?;
        db.keyspace("old")?.put("k", "v")?;
        let logged = db.keyspace("logged")?;
        db.flush()?;
        logged.put("k", "v")?;
        let start_offset = read_manifest_log(&disk)?.1.len();
        operation(&db)?;
        let (expected, (path, bytes)) = (contents(&db)?, read_manifest_log(&disk)?);
        let mut error_counts = [0, 0];
        for offset in start_offset..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[offset] ^= 0x10;
            for (index, corrupted) in [&bytes[..offset], &flipped].into_iter().enumerate() {
                let options = with_disk(&with_file(&disk, &path, corrupted)?, stepped());
                match Db::open_with("/db", options.write_buffer_size(16 << 10)) {
                    // The empty edit that records the last sync holds no data.
                    Ok(db) => assert_eq!(contents(&db)?, expected, "{name} {index} {offset}"),
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::Corruption, "{name}: {error}");
                        error_counts[index] += 1;
                    }
                }
            }
        }
        println!("{name}: {error_counts:?} errors in {} bytes", bytes.len() - start_offset);
        assert!(error_counts[0] > 0 && error_counts[1] > 0);
    }
    Ok(())
}

#[test]
fn repair_keeps_range_tombstones_without_any_manifest() -> TestResult {
    for is_compacted in [false, true] {
        let (disk, db) = simulated(inline().compaction(Compaction::Manual))?;
        let other = db.keyspace("other")?;
        (0..100).try_for_each(|index| db.put(key(index), "old"))?;
        (0..100).try_for_each(|index| other.put(key(index), "old"))?;
        db.flush()?;
        let _snapshot = db.snapshot();
        db.delete_range(key(10)..key(60))?;
        other.delete_range(key(90)..)?;
        db.put(key(20), "new")?;
        if is_compacted {
            db.compact_all()?
        } else {
            db.flush()?
        }
        let expected = contents(&db)?;
        assert_eq!(expected.len(), 51 + 90);
        db.close()?;
        files(&disk)?.iter().filter(|path| is_manifest(path)).try_for_each(|p| disk.remove(p))?;
        siftdb::repair("/db", "/new", &with_disk(&disk, inline()))?;
        assert!(contents(&Db::open_with("/new", with_disk(&disk, inline()))?)? == expected);
    }
    Ok(())
}

#[test]
fn repair_without_the_manifest_pointer_does_not_revive_a_dropped_keyspace() -> TestResult {
    let (disk, db) = simulated(inline())?;
    db.put("k", "v")?;
    db.keyspace("dropped")?.put("k", "v")?;
    db.flush()?;
    let mut table_paths = files(&disk)?;
    table_paths.retain(|path| path.extension().is_some_and(|extension| extension == "sst"));
    let before_drop = disk.after_kill();
    db.drop_keyspace("dropped")?;
    let expected = contents(&db)?;
    db.close()?;

    // As if the process had died before it removed the dropped keyspace's table.
    let mut disk = disk.after_kill();
    for path in &table_paths {
        disk = with_file(&disk, path, &read(&before_drop, path)?)?;
    }
    disk.remove("/db/MANIFEST".as_ref())?;
    siftdb::repair("/db", "/new", &with_disk(&disk, inline()))?;
    assert_eq!(contents(&Db::open_with("/new", with_disk(&disk, inline()))?)?, expected);
    Ok(())
}

#[test]
fn retries_of_failing_appends_do_not_accumulate_files() -> TestResult {
    for failing_name in [".log", "MANIFEST-"] {
        let (disk, db) = simulated(stepped())?;
        db.put("k", "v")?;
        disk.observe(move |_, operation, path| {
            let is_affected = path.to_string_lossy().contains(failing_name);
            (is_affected && operation == FileOperation::Append)
                .then_some(Fault::Before(io::ErrorKind::StorageFull))
        });
        for index in 0..100 {
            assert!(db.put(key(index), "v").and_then(|()| db.flush()).is_err());
        }
        let file_count = files(&disk)?.len();
        assert!(file_count <= 12, "{file_count} files after failed appends to {failing_name}");

        disk.observe(|_, _, _| None);
        db.put("last", "v").and_then(|()| db.flush())?;
        let reopened = Db::open_with("/db", with_disk(&disk.after_power_cut(1), stepped()))?;
        assert!(reopened.get("k")?.is_some() && reopened.get("last")?.is_some());
    }
    Ok(())
}
