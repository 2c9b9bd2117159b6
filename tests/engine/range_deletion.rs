//! What range deletions cost. The model test covers what they mean.

use siftdb::{Compression, Db, ReadMode};

use crate::damage::{files, read};
use crate::support::{TestResult, key, leave_idle, simulated, stepped};

fn loaded(options: siftdb::Options) -> TestResult<(siftdb::fs::SimulatedDisk, Db)> {
    let (disk, db) = simulated(options.write_buffer_size(64 << 10).compression(Compression::None))?;
    (0..50_000).try_for_each(|i| db.put(key(i), [0; 100]))?;
    db.compact_all()?;
    Ok((disk, db))
}

#[test]
fn it_is_one_record_and_scans_jump_over_it() -> TestResult {
    let (disk, db) = loaded(stepped())?;
    let on_disk =
        || files(&disk)?.iter().map(|path| Ok(read(&disk, path)?.len())).sum::<TestResult<usize>>();
    let before = on_disk()?;
    db.delete_range(key(2)..key(49_998))?;
    assert!(on_disk()? - before < 50);
    for _in_memtable_then_in_run in 0..2 {
        let before = db.stats().reads;
        assert_eq!((db.iter().count(), db.iter().rev().count()), (4, 4));
        assert!((db.stats().reads - before).blocks_read <= 6);
        db.flush()?;
    }
    Ok(())
}

#[test]
fn covered_tables_are_dropped_unread_once_no_snapshot_needs_them() -> TestResult {
    let (disk, db) = loaded(stepped().read_mode(ReadMode::Positional))?;
    let (full, snapshot) = (db.stats().file_bytes(), db.snapshot());
    db.delete_range(key(100)..key(49_900))?;
    leave_idle(&db)?;
    assert!(db.stats().file_bytes() >= full && snapshot.iter().count() == 50_000);

    let (old_files, tables_read) = (
        files(&disk)?,
        std::sync::Arc::new(parking_lot::Mutex::new(std::collections::BTreeSet::new())),
    );
    let recorder = tables_read.clone();
    disk.observe(move |_, operation, path| {
        if operation == siftdb::fs::FileOperation::Read && old_files.iter().any(|old| old == path) {
            recorder.lock().insert(path.to_owned());
        }
        None
    });
    drop(snapshot);
    leave_idle(&db)?;
    assert_eq!(tables_read.lock().len(), 2, "only the two that it cuts");
    assert!(db.stats().file_bytes() < full / 100 && db.iter().count() == 200);
    Ok(())
}

#[test]
fn ten_thousand_of_them_nested_or_apart_leave_gets_right_and_then_go() -> TestResult {
    let (_disk, db) = loaded(stepped())?;
    for i in 0..5000 {
        db.delete_range(..key(i + 1))?;
        db.delete_range(key(10_000 + 4 * i)..key(10_002 + 4 * i))?;
    }
    let is_live = |i: u64| i >= 5000 && !((10_000..30_000).contains(&i) && i % 4 < 2);
    let found = db.get_many((0..50_000).map(key))?;
    assert!((0..).zip(found).all(|(i, value)| value.is_some() == is_live(i)));
    leave_idle(&db)?;
    assert_eq!(db.iter().count(), 35_000);
    assert!(db.layout()?.runs.iter().all(|run| run.range_deletions == 0));
    Ok(())
}
