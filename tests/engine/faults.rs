//! Failing file operations: each one of a script in turn, and the cases that have bitten others.

use std::io::ErrorKind::{Other, QuotaExceeded, StorageFull};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::thread;

use fastrand::Rng;
use parking_lot::Mutex;
use siftdb::fs::{Fault, FileOperation, SimulatedDisk};
use siftdb::{Db, Durability, ErrorKind, Options};

use crate::crashes::{CrashImage, Progress, changes_the_disk, scenario};
use crate::script::Step;
use crate::support::{
    Contents, TestResult, contents, key, kind_of, scattered, simulated, stepped, until_total,
    with_disk,
};

const STEPS: usize = 36;

/// A failed step may or may not have happened, so there is a history for each choice.
fn histories(steps: &[Step], failed: &[usize]) -> Vec<Vec<Contents>> {
    let history = |choice: u32| {
        let mut states = vec![Contents::new()];
        for (index, step) in steps.iter().enumerate() {
            states.push(states[index].clone());
            if failed
                .iter()
                .position(|&other| other == index)
                .is_none_or(|bit| choice >> bit & 1 == 1)
            {
                step.apply(&mut states[index + 1]);
            }
        }
        states
    };
    (0..1 << failed.len()).map(history).collect()
}

#[derive(Default)]
struct Injector {
    operations: usize,
    progress: Progress,
    crash_images: Vec<CrashImage>,
    rng: Rng,
}

/// Runs a script while `count` file operations from the `first` on fail, and cuts the power at
/// points afterwards. Returns false if the script has fewer operations than that.
fn fail_at(seed: u64, first: usize, count: usize, fault: Fault) -> TestResult<bool> {
    let (options, durability, steps) = scenario(seed, STEPS);
    let disk = SimulatedDisk::new();
    let shared =
        Arc::new(Mutex::new(Injector { rng: Rng::with_seed(first as u64), ..Injector::default() }));
    let injector = shared.clone();
    disk.observe(move |disk, operation, _| {
        let Injector { operations, progress, crash_images, rng } = &mut *injector.lock();
        *operations += 1;
        // Most densely just after the fault.
        if *operations > first
            && changes_the_disk(operation)
            && rng.usize(..*operations - first + 8) < 1
        {
            crash_images.push(CrashImage::capture(disk, *progress, Some(rng.u64(..))));
        }
        (first..first + count).contains(&*operations).then_some(fault)
    });

    let open = || {
        let mut attempts =
            (0..=count).map(|_| Db::open_with("/db", with_disk(&disk, options.clone())));
        attempts
            .find(|outcome| kind_of(outcome.clone()) != Some(ErrorKind::Io))
            .expect("the fault passes")
    };
    let (mut db, mut failed) = (open()?, Vec::new());
    for (index, step) in steps.iter().enumerate() {
        if index == STEPS / 2 {
            if db.close().is_ok() {
                shared.lock().progress.durable = index;
            }
            db = open()?;
            if db.checkpoint("/checkpoint").is_ok() {
                let copy = with_disk(&disk.after_power_cut(seed), options.clone().read_only(true));
                let (copy, own) = (contents(&Db::open_with("/checkpoint", copy)?)?, contents(&db));
                assert!(own.is_err() || own? == copy);
            }
        }
        shared.lock().progress.started = index + 1;
        let outcome = step.run(&db);
        let progress = &mut shared.lock().progress;
        progress.acknowledged = index + 1;
        match outcome {
            Err(error) if error.kind() != ErrorKind::Io => return Err(error.into()),
            Err(_) => failed.push(index),
            Ok(()) if step.makes_durable() => progress.durable = index + 1,
            Ok(()) if durability == Durability::Power && matches!(step, Step::Write(_)) => {
                progress.durable = index + 1
            }
            Ok(()) => {}
        }
    }
    disk.observe(|_, _, _| None);
    let Injector { operations, mut crash_images, .. } = std::mem::take(&mut *shared.lock());

    // Without a reopen it takes writes again, and has lost nothing.
    db.delete("not a script's key")?;
    db.sync().or_else(|_reported_once| db.sync())?;
    failed.retain(|&index| {
        !matches!(steps[index], Step::Sync | Step::Flush | Step::Background | Step::Settle)
    });
    let (histories, live) = (histories(&steps, &failed), contents(&db)?);
    assert!(histories.iter().any(|history| history[STEPS] == live), "{fault:?} at {first}");
    crash_images.push(CrashImage::capture(
        &disk,
        Progress { durable: STEPS, acknowledged: STEPS, started: STEPS },
        Some(seed),
    ));
    // Before the first step there may be no database yet; the crash tests cover its creation.
    for crash_image in
        crash_images.into_iter().filter(|crash_image| crash_image.progress.started > 0)
    {
        let recovered = contents(&Db::open_with(
            "/db",
            with_disk(&crash_image.disk, options.clone().read_only(true)),
        )?)?;
        let is_allowed = histories
            .iter()
            .any(|history| history[crash_image.allowed_steps()].contains(&recovered));
        assert!(
            is_allowed,
            "{fault:?} at {first}, then a power cut within {:?}",
            crash_image.progress
        );
    }
    Ok(first <= operations)
}

/// Each three seeds take one script through the three ways to fail. Returns the number of runs.
fn fail_everywhere(seed: u64) -> TestResult<u64> {
    // ENOSPC, EIO and a shortage such as EMFILE all reach the engine as an `io::Error`.
    let fault = [Fault::Before(QuotaExceeded), Fault::Midway(StorageFull), Fault::After(Other)]
        [seed as usize % 3];
    let mut first = 1;
    while fail_at(seed / 3, first, [1, 1, 2, 3][(first + seed as usize / 3) % 4], fault)? {
        first += 1;
    }
    Ok(first as u64)
}

#[test]
fn a_failure_of_any_file_operation_loses_nothing_acknowledged() {
    until_total(4000, fail_everywhere);
}

#[test]
#[ignore = "the long version"]
fn sixty_thousand_failures_lose_nothing_acknowledged() {
    println!("{} runs with an injected failure lost nothing", until_total(60_000, fail_everywhere));
}

/// Fails `failing` on files that end in `ending`, for as long as the returned switch is on.
fn break_disk(
    disk: &SimulatedDisk,
    failing: FileOperation,
    ending: &'static str,
    fault: Fault,
) -> Arc<AtomicBool> {
    let is_broken = Arc::new(AtomicBool::new(true));
    let switch = is_broken.clone();
    disk.observe(move |_, operation, path| {
        (operation == failing
            && path.to_string_lossy().ends_with(ending)
            && is_broken.load(Relaxed))
        .then_some(fault)
    });
    switch
}

fn keys_after_power_cut(disk: &SimulatedDisk, seed: u64) -> TestResult<Vec<String>> {
    crate::support::keys(
        Db::open_with("/db", with_disk(&disk.after_power_cut(seed), stepped()))?.iter(),
    )
}

#[test]
fn a_synced_put_after_a_short_log_write_survives() -> TestResult {
    let (disk, db) = simulated(stepped().durability(Durability::Power))?;
    db.put("before", "")?;
    let is_broken = break_disk(&disk, FileOperation::Append, ".log", Fault::Midway(StorageFull));
    assert_eq!(kind_of(db.put("torn", "")), Some(ErrorKind::Io));
    is_broken.store(false, Relaxed);
    db.put("later", "")?;
    (0..20).try_for_each(|seed| {
        keys_after_power_cut(&disk, seed).map(|keys| assert_eq!(keys, ["before", "later"]))
    })
}

#[test]
fn a_manifest_whose_sync_fails_reopens_whole_with_its_bytes_kept_or_dropped() -> TestResult {
    for (operation, ending) in [
        (FileOperation::Sync, "MANIFEST-000001"),
        (FileOperation::Append, "MANIFEST-000001"),
        (FileOperation::Sync, ".tmp"),
        (FileOperation::Rename, "MANIFEST"),
        (FileOperation::SyncDir, "db"),
    ] {
        for fault in [Fault::Midway(Other), Fault::After(Other)] {
            let (disk, db) = simulated(stepped())?;
            for name in ["a", "b"] {
                db.put(name, "")?;
                db.flush()?;
            }
            break_disk(&disk, operation, ending, fault);
            // An edit needs only the manifest log, and a close replaces `MANIFEST`.
            let (compaction, close) = (db.compact_all(), db.close());
            assert!(compaction.is_err() || close.is_err());
            (0..20).try_for_each(|seed| {
                keys_after_power_cut(&disk, seed).map(|keys| assert_eq!(keys, ["a", "b"]))
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_failed_background_sync_fails_the_next_sync_and_recovers_automatically() -> TestResult {
    let (disk, db) = simulated(stepped())?;
    db.put("k", "v")?;
    let is_broken = break_disk(&disk, FileOperation::Sync, ".log", Fault::Midway(Other));
    db.step()?;
    is_broken.store(false, Relaxed);
    assert_eq!(keys_after_power_cut(&disk, 0)?, ["k"]);
    assert_eq!(kind_of(db.sync()), Some(ErrorKind::Io));
    Ok(db.close()?)
}

#[test]
fn stalled_writers_get_an_error_when_compaction_fails() -> TestResult {
    let (disk, db) = simulated(Options::default().write_buffer_size(4 << 10))?;
    // Flushes go on working; compactions cannot read their input.
    db.close()?;
    let db = Db::open_with(
        "/db",
        with_disk(
            &disk,
            Options::default().write_buffer_size(4 << 10).read_mode(siftdb::ReadMode::Positional),
        ),
    )?;
    let (reads, is_broken) =
        (Mutex::new(std::collections::HashMap::new()), Arc::new(AtomicBool::new(true)));
    let switch = is_broken.clone();
    disk.observe(move |_, operation, path| {
        const READS_TO_OPEN_A_TABLE: u32 = 6;
        let mut reads = reads.lock();
        let count = reads.entry(path.to_owned()).or_insert(0);
        *count += u32::from(operation == FileOperation::Read);
        (operation == FileOperation::Read
            && *count > READS_TO_OPEN_A_TABLE
            && is_broken.load(Relaxed))
        .then_some(Fault::Before(Other))
    });
    let outcome = scattered(100_000).into_iter().try_for_each(|i| db.put(key(i), ""));
    assert_eq!((kind_of(outcome), db.stats().runs.len() >= 32), (Some(ErrorKind::Io), true));
    switch.store(false, Relaxed);
    db.put("k", "v")?;
    assert!(db.stats().runs.len() < 32 && !db.stats().stall_time.is_zero());
    Ok(())
}

/// Holds the first log sync until the test has waited on the returned barrier twice.
fn hold_first_sync(disk: &SimulatedDisk) -> (Arc<Barrier>, Arc<AtomicUsize>) {
    let (gate, syncs) = (Arc::new(Barrier::new(2)), Arc::new(AtomicUsize::new(0)));
    let shared = (gate.clone(), syncs.clone());
    disk.observe(move |_, operation, _| {
        if operation == FileOperation::Sync && syncs.fetch_add(1, Relaxed) == 0 {
            gate.wait();
            gate.wait();
        }
        None
    });
    shared
}

#[test]
fn a_sync_in_progress_blocks_neither_readers_nor_writers() -> TestResult {
    let (disk, db) = simulated(stepped())?;
    let (gate, _) = hold_first_sync(&disk);
    thread::scope(|scope| {
        scope.spawn(|| db.sync().unwrap());
        gate.wait();
        let found = db.put("k", "v").and_then(|()| db.contains_key("k"));
        gate.wait();
        assert!(found?);
        Ok(())
    })
}

#[test]
fn synced_writes_share_a_sync_and_are_unseen_until_it_ends() -> TestResult {
    let (disk, db) = simulated(stepped().durability(Durability::Power))?;
    let (gate, syncs) = hold_first_sync(&disk);
    let seen_meanwhile = thread::scope(|scope| {
        for i in 0..8 {
            let db = &db;
            scope.spawn(move || db.put(key(i), "").unwrap());
        }
        gate.wait();
        while db.estimate_stored_keys() < 8 {
            thread::yield_now();
        }
        let seen = db.iter().count();
        gate.wait();
        seen
    });
    assert_eq!((seen_meanwhile, db.iter().count()), (0, 8));
    assert!(syncs.load(Relaxed) <= 3);
    Ok(())
}
