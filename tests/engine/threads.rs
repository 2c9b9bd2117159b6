//! Writers, readers, iterators and compaction at once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use siftdb::{Batch, Db, Durability, Options, Value};

use crate::support::{TestResult, files, key, open, scratch_dir};

const WRITERS: u64 = 3;
const KEYS_PER_WRITER: u64 = 40;

fn number(value: &[u8]) -> u64 {
    u64::from_le_bytes(value.try_into().expect("eight bytes"))
}

/// Sets all of one writer's keys to 1, then 2, and so on, a batch at a time.
fn write_rounds(db: &Db, writer: u64, rounds: u64) -> siftdb::Result<()> {
    for round in 1..=rounds {
        let mut batch = Batch::new();
        for i in 0..KEYS_PER_WRITER {
            batch.put(key(i * WRITERS + writer), round.to_le_bytes());
        }
        db.write(&batch)?;
        assert_eq!(db.get(key(writer))?.as_deref().map(number), Some(round), "its own write");
    }
    Ok(())
}

/// Checks that one view holds whole batches, none older than `seen`.
fn check_view(entries: Vec<(Value, Value)>, seen: &mut [u64]) {
    assert_eq!(entries.len() as u64, WRITERS * KEYS_PER_WRITER);
    for (writer, seen) in seen.iter_mut().enumerate() {
        let mut rounds =
            entries.iter().skip(writer).step_by(WRITERS as usize).map(|e| number(&e.1));
        let round = rounds.next().expect("a first key");
        assert!(rounds.all(|other| other == round), "part of a batch");
        assert!(round >= *seen, "time went backwards");
        *seen = round;
    }
}

fn read_while(db: &Db, is_writing: impl Fn() -> bool) -> siftdb::Result<()> {
    let mut seen = [0; WRITERS as usize];
    while is_writing() {
        check_view(db.iter().collect::<Result<_, _>>()?, &mut seen);
        let snapshot = db.snapshot();
        let get = |i| Ok((Value::default(), snapshot.get(key(i))?.expect("never deleted")));
        check_view(
            (0..WRITERS * KEYS_PER_WRITER).map(get).collect::<siftdb::Result<_>>()?,
            &mut seen,
        );
        let latest = db.get(key(0))?.as_deref().map(number);
        assert!(latest >= Some(seen[0]), "time went backwards");
    }
    Ok(())
}

fn stress(durability: Durability) -> TestResult {
    let (_dir, db) = open(Options::default().write_buffer_size(16 << 10).durability(durability))?;
    (0..WRITERS * KEYS_PER_WRITER).try_for_each(|i| db.put(key(i), 0u64.to_le_bytes()))?;
    thread::scope(|scope| {
        let db = &db;
        let writers: std::sync::Arc<[_]> =
            (0..WRITERS).map(|w| scope.spawn(move || write_rounds(db, w, 1500).unwrap())).collect();
        let is_writing = move || writers.iter().any(|writer| !writer.is_finished());
        for is_writing in [is_writing.clone(), is_writing.clone()] {
            scope.spawn(move || read_while(db, is_writing).unwrap());
        }
        while is_writing() {
            db.sync()?;
            db.compact_range(key(10)..key(20))?;
            thread::sleep(std::time::Duration::from_millis(20));
        }
        TestResult::Ok(())
    })?;
    assert!(db.iter().all(|entry| entry.is_ok_and(|(_, value)| number(&value) == 1500)));
    assert!(db.stats().flushes > 100 && db.stats().background_error.is_none());
    Ok(())
}

#[test]
fn readers_see_whole_batches_and_never_the_past() -> TestResult {
    stress(Durability::Process)
}

#[test]
fn readers_see_whole_batches_and_never_the_past_under_group_commit() -> TestResult {
    stress(Durability::Power)
}

#[test]
fn closing_under_writers_keeps_every_acknowledged_write() -> TestResult {
    for round in 0..20 {
        let (dir, db) = open(Options::default().write_buffer_size(4 << 10))?;
        let acknowledged = AtomicUsize::new(0);
        thread::scope(|scope| {
            for writer in 0..WRITERS {
                let (db, acknowledged) = (&db, &acknowledged);
                scope.spawn(move || {
                    for _ in (0..).take_while(|i| db.put(key(i * WRITERS + writer), "").is_ok()) {
                        acknowledged.fetch_add(1, Ordering::Relaxed);
                    }
                });
            }
            while acknowledged.load(Ordering::Relaxed) < 100 * round {
                thread::yield_now();
            }
            db.close()
        })?;
        assert_eq!(Db::open(dir.path())?.iter().count(), acknowledged.into_inner());
    }
    Ok(())
}

#[test]
fn a_thousand_short_lived_opens_leave_a_small_directory() -> TestResult {
    let dir = scratch_dir();
    for round in 0..1000 {
        Db::open(dir.path())?.put(key(round * 7919 % 1000), "")?;
    }
    assert!(files(dir.path(), "")?.len() < 20);
    assert_eq!(Db::open(dir.path())?.iter().count(), 1000);
    Ok(())
}

#[test]
fn a_scan_keeps_its_memtable_while_later_ones_reuse_memory() -> TestResult {
    let dir = scratch_dir();
    let db = Db::open_with(dir.path(), Options::default().write_buffer_size(64 << 10))?;
    let mut scans = Vec::new();
    for round in 0..60u8 {
        (0..200).try_for_each(|i| db.put(key(i), [round; 100]))?;
        scans.extend((round % 7 == 0).then(|| (round, db.iter())));
    }
    for (round, scan) in scans.into_iter().chain([(59, db.iter())]) {
        let values: Vec<_> = scan.map(|entry| Ok(entry?.1)).collect::<TestResult<_>>()?;
        assert!(values == [[round; 100]; 200]);
    }
    Ok(())
}
