//! Opening what a crash, or damage, has left on the real file system.

use std::fs;
use std::io::ErrorKind::StorageFull;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;

use siftdb::fs::{Fault, FileOperation};
use siftdb::{Batch, Compaction, Db, Durability, ErrorKind};

use crate::instrumentation::is_table;
use crate::support::{
    TestResult, contents, copy_of, files, inline, key, kind_of, open, simulated, stepped, with_disk,
};

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> TestResult {
    let mut bytes = fs::read(path)?;
    change(&mut bytes);
    Ok(fs::write(path, bytes)?)
}

#[test]
fn a_burst_of_unsynced_writes_survives_the_process() -> TestResult {
    let (dir, db) = open(inline())?;
    (0..50_000).try_for_each(|i| db.put(key(i), key(i)))?;
    assert_eq!(Db::open(copy_of(dir.path())?.path())?.iter().count(), 50_000);
    Ok(())
}

#[test]
fn a_last_record_cut_at_any_byte_loses_only_that_whole_batch() -> TestResult {
    let (dir, db) = open(inline())?;
    db.put("earlier", "")?;
    let log = &files(dir.path(), ".log")?[0];
    let start = fs::metadata(log)?.len() as usize;
    db.write(Batch::new().put("torn/1", "").put("torn/2", ""))?;
    for len in start..fs::metadata(log)?.len() as usize {
        let crashed = copy_of(dir.path())?;
        edit(&files(crashed.path(), ".log")?[0], |bytes| bytes.truncate(len))?;
        let db = Db::open_with(crashed.path(), inline())?;
        db.put("later", "")?;
        let crashed_again = copy_of(crashed.path())?;
        assert_eq!(
            crate::support::keys(Db::open(crashed_again.path())?.iter())?,
            ["earlier", "later"]
        );
    }
    Ok(())
}

#[test]
fn zeros_noise_or_a_huge_length_after_the_log_are_ignored() -> TestResult {
    let (dir, db) = open(inline())?;
    db.put("k", "v")?;
    let mut rng = fastrand::Rng::with_seed(6);
    for tail in [vec![0; 5000], vec![0xff; 5000], (0..5000).map(|_| rng.u8(..)).collect()] {
        let crashed = copy_of(dir.path())?;
        edit(&files(crashed.path(), ".log")?[0], |bytes| bytes.extend(tail))?;
        assert_eq!(Db::open(crashed.path())?.iter().count(), 1);
    }
    Ok(())
}

#[test]
fn a_flipped_bit_in_a_synced_log_is_an_error_and_changes_no_file() -> TestResult {
    let (dir, db) = open(inline().durability(Durability::Power))?;
    (0..20).try_for_each(|i| db.put(key(i), ""))?;
    let crashed = copy_of(dir.path())?;
    let log = &files(crashed.path(), ".log")?[0];
    edit(log, |bytes| bytes[300] ^= 1)?;
    let contents = || files(crashed.path(), "")?.iter().map(|path| Ok(fs::read(path)?)).collect();
    let before: TestResult<Vec<_>> = contents();

    let error = Db::open(crashed.path()).err().ok_or("damage went unnoticed")?;
    assert_eq!((error.kind(), error.path()), (ErrorKind::Corruption, Some(&**log)));
    assert!(error.offset().is_some_and(|offset| (260..=300).contains(&offset)), "{error}");
    assert_eq!(before?, contents()?);
    Ok(())
}

#[test]
fn a_lost_log_table_or_manifest_is_an_error_and_not_an_emptier_database() -> TestResult {
    let (dir, db) = open(inline())?;
    db.put("flushed", "")?;
    db.flush()?;
    db.put("logged", "")?;
    for ending in [".log", ".sst", "MANIFEST"] {
        let damaged = copy_of(dir.path())?;
        fs::remove_file(&files(damaged.path(), ending)?[0])?;
        assert_eq!(kind_of(Db::open(damaged.path())), Some(ErrorKind::Corruption), "{ending}");
    }
    Ok(())
}

#[test]
fn files_that_no_manifest_names_are_removed_and_other_files_kept() -> TestResult {
    let (dir, db) = open(inline())?;
    db.close()?;
    for name in ["000900.sst", "000901.log", "900.sst", "notes.txt"] {
        fs::write(dir.path().join(name), "stray")?;
    }
    Db::open(dir.path())?.close()?;
    let exists = |name: &str| dir.path().join(name).exists();
    assert!(
        !exists("000900.sst") && !exists("000901.log") && exists("900.sst") && exists("notes.txt")
    );
    Ok(())
}

#[test]
fn open_removes_an_orphaned_table_before_it_needs_space() -> TestResult {
    let (disk, db) = simulated(stepped().compaction(Compaction::Manual))?;
    crate::scheduler::add_level0_runs(&db.default_keyspace(), 2)?;
    let (sender, receiver) = mpsc::channel();
    let writer = db.clone();
    disk.observe(move |disk, operation, path| {
        if operation == FileOperation::Sync && is_table(path) {
            // The recovery then has a WAL to flush.
            writer.put("logged", "").unwrap();
            sender.send((disk.after_kill(), path.to_owned())).unwrap();
        }
        None
    });
    db.compact_all()?;
    disk.observe(|_, _, _| None);
    let (killed_disk, orphan_path) = receiver.try_recv()?;
    let is_full = AtomicBool::new(true);
    killed_disk.observe(move |_, operation, path| {
        is_full.fetch_and(operation != FileOperation::Remove || path != orphan_path, SeqCst);
        let needs_space = matches!(operation, FileOperation::Create | FileOperation::Append);
        (needs_space && is_full.load(SeqCst)).then_some(Fault::Before(StorageFull))
    });
    assert_eq!(
        contents(&Db::open_with("/db", with_disk(&killed_disk, stepped()))?)?,
        contents(&db)?
    );
    Ok(())
}

#[test]
fn clean_close_leaves_at_most_one_page_of_wal() -> TestResult {
    for (key_count, expected_table_count) in [(10, 0), (40, 1), (5000, 1)] {
        let (disk, db) = simulated(stepped())?;
        (0..key_count).try_for_each(|index| db.put(key(index), [0; 100]))?;
        db.close()?;
        let (mut wal_bytes, paths) = (0, crate::damage::files(&disk)?);
        for path in paths.iter().filter(|path| path.extension() == Some("log".as_ref())) {
            wal_bytes += crate::damage::read(&disk, path)?.len();
        }
        assert!(wal_bytes <= 4096 && (wal_bytes == 0) == (expected_table_count == 1));
        assert_eq!(paths.iter().filter(|path| is_table(path)).count(), expected_table_count);
        let db = Db::open_with("/db", with_disk(&disk, stepped()))?;
        assert_eq!(db.stats().flushes, 1 - expected_table_count as u64);
        assert_eq!(db.iter().count() as u64, key_count);
    }
    Ok(())
}
