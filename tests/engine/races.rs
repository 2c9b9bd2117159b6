//! One thing happening in the middle of another: at a chosen file operation, or on real threads
//! over a failing disk.

use std::io::ErrorKind::Other;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use siftdb::fs::{Fault, FileOperation, SimulatedDisk};
use siftdb::{Batch, Db, Durability, ErrorKind, Options};

use crate::damage::files;
use crate::support::{TestResult, key, kind_of, leave_idle, simulated, stepped, with_disk};

/// Runs `interruption` just before the `nth` such operation on a file whose name has `part` in it.
fn interrupt(
    disk: &SimulatedDisk,
    (operation, part, nth): (FileOperation, &'static str, u64),
    interruption: impl Fn() -> Option<Fault> + Send + Sync + 'static,
) {
    let seen = AtomicU64::new(0);
    disk.observe(move |_, performed, path| {
        let matches = performed == operation && path.to_string_lossy().contains(part);
        (matches && seen.fetch_add(1, SeqCst) + 1 == nth).then(&interruption)?
    });
}

fn load(db: &Db, key: &str, value: impl AsRef<[u8]>) -> siftdb::Result<()> {
    let mut load = db.bulk_load()?;
    load.put(key, value)?;
    load.finish().map(drop)
}

#[test]
fn a_reader_that_opens_during_a_write_to_a_new_keyspace_sees_all_of_it() -> TestResult {
    let (disk, db) = simulated(stepped())?;
    interrupt(&disk, (FileOperation::Open, ".log", 1), move || {
        let mut batch = Batch::new();
        batch.put("count", "1").keyspace(&db.keyspace("users").unwrap()).put("ann", "");
        db.write(&batch).unwrap();
        None
    });
    let reader = Db::open_with("/db", with_disk(&disk, stepped().read_only(true)))?;
    assert!(reader.contains_key("count")? && reader.keyspace("users")?.contains_key("ann")?);
    Ok(())
}

#[test]
fn no_view_has_a_write_without_the_bulk_load_before_it() -> TestResult {
    let (_disk, db) = simulated(Options::default().write_buffer_size(16 << 10))?;
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    let values = db.get_many(["loaded", "put"]).unwrap();
                    assert!(values[0] >= values[1]);
                }
            });
        }
        let round =
            |number: [u8; 4]| load(&db, "loaded", number).and_then(|()| db.put("put", number));
        let outcome = (0..300).map(u32::to_be_bytes).try_for_each(round);
        is_done.store(true, SeqCst);
        Ok(outcome?)
    })
}

#[test]
fn a_load_left_in_doubt_never_slips_beneath_later_writes() -> TestResult {
    for nth in 1..8 {
        let (disk, db) = simulated(stepped().durability(Durability::Power))?;
        db.put("k", "old")?;
        interrupt(&disk, (FileOperation::Sync, "MANIFEST", nth), || Some(Fault::After(Other)));
        let _ = load(&db, "k", "loaded");
        disk.observe(|_, _, _| None);
        db.transaction(|tx| tx.put("copy", tx.get("k")?.unwrap_or_default()))?;
        let recovered = Db::open_with("/db", with_disk(&disk.after_kill(), stepped()))?;
        assert_eq!(recovered.get("k")?, recovered.get("copy")?, "failing sync {nth}");
    }
    Ok(())
}

#[test]
fn a_load_that_outlives_its_database_leaves_the_next_one_alone() -> TestResult {
    let (disk, db) = simulated(stepped().write_buffer_size(16 << 10))?;
    let mut load = db.bulk_load()?;
    (0..2000).try_for_each(|number| load.put(key(number), [1; 100]))?;
    db.close()?;
    disk.observe(|_, operation, path| panic!("{operation:?} of {path:?} without the lock"));
    assert_eq!(kind_of(load.finish()), Some(ErrorKind::Closed));
    Ok(())
}

#[test]
fn a_keyspace_dropped_during_its_compaction_leaves_no_table() -> TestResult {
    let (disk, db) = simulated(stepped().write_buffer_size(64 << 10))?;
    let doomed = db.keyspace("doomed")?;
    // Three tables that the compaction only moves, and two that it merges.
    for numbers in [0..200, 200..400, 400..600, 900..901, 900..901] {
        numbers.into_iter().try_for_each(|number| doomed.put(key(number), [7; 100]))?;
        doomed.flush()?;
    }
    let dropper = db.clone();
    interrupt(&disk, (FileOperation::Create, ".sst", 1), move || {
        assert!(dropper.drop_keyspace("doomed").unwrap());
        None
    });
    leave_idle(&db)?;
    assert!(db.keyspace_names().is_empty());
    assert!(!format!("{:?}", files(&disk)?).contains(".sst"));
    Ok(())
}

#[test]
fn closing_saves_the_writes_of_a_log_whose_sync_failed() -> TestResult {
    let (disk, db) = simulated(stepped())?;
    db.put("k", "v")?;
    interrupt(&disk, (FileOperation::Sync, ".log", 1), || Some(Fault::Midway(Other)));
    assert_eq!(kind_of(db.sync()), Some(ErrorKind::Io));
    db.close()?;
    assert!(
        Db::open_with("/db", with_disk(&disk.after_power_cut(1), stepped()))?.contains_key("k")?
    );
    Ok(())
}

const WRITERS: usize = 3;

/// Numbers its writes from 1 until the database closes, and notes the last known to be durable.
fn write_until_closed(db: &Db, writer: usize, durable: &AtomicU64) {
    let mut number = 1u64;
    loop {
        let mut batch = Batch::new();
        batch
            .put(format!("{writer}/{number:08}"), "")
            .put(format!("last{writer}"), number.to_be_bytes());
        match kind_of(db.write(&batch)) {
            Some(ErrorKind::Closed) => return,
            Some(_) => continue,
            None if number.is_multiple_of(7) && db.sync().is_ok() => durable.store(number, SeqCst),
            None => {}
        }
        number += 1;
    }
}

#[test]
fn threads_on_a_failing_disk_lose_nothing_durable_at_any_power_cut() -> TestResult {
    for seed in 0..30 {
        let options = Options::default().write_buffer_size(4 << 10);
        let (disk, db) =
            simulated(options.durability([Durability::Process, Durability::Power][seed % 2]))?;
        let (durable, cuts) =
            (Arc::<[AtomicU64; WRITERS]>::default(), Arc::new(Mutex::new(Vec::new())));
        let (seen, taken) = (durable.clone(), cuts.clone());
        let rng = Mutex::new(fastrand::Rng::with_seed(seed as u64));
        disk.observe(move |disk, _, _| {
            let roll = rng.lock().unwrap().u64(..);
            if roll.is_multiple_of(200) {
                let promised = seen.each_ref().map(|number| number.load(SeqCst));
                taken.lock().unwrap().push((promised, disk.after_power_cut(roll)));
            }
            let faults = [Fault::Before(Other), Fault::Midway(Other), Fault::After(Other)];
            faults.get((roll >> 32) as usize % 600).copied()
        });
        thread::scope(|scope| {
            for (writer, durable) in durable.iter().enumerate() {
                let db = &db;
                scope.spawn(move || write_until_closed(db, writer, durable));
            }
            // Any of these may fail.
            for round in 0..4 {
                let _ = (db.flush(), db.checkpoint(format!("/copy{round}")), load(&db, "z", ""));
                let _ = (
                    db.keyspace("x").map(|x| x.put("k", "")),
                    db.drop_keyspace("x"),
                    db.compact_all(),
                );
            }
            let _ = db.close();
        });
        disk.observe(|_, _, _| None);
        for (promised, disk) in cuts.lock().unwrap().iter() {
            let db = Db::open_with("/db", with_disk(disk, stepped()))?;
            for (writer, &promised) in promised.iter().enumerate() {
                let last = db.get(format!("last{writer}"))?;
                let last =
                    last.map_or(Ok(0), |last| last[..].try_into().map(u64::from_be_bytes))?;
                assert!(last >= promised, "seed {seed}: write {promised} was lost");
                assert_eq!(db.prefix(format!("{writer}/")).count() as u64, last, "seed {seed}");
            }
        }
    }
    Ok(())
}
