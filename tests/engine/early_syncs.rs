//! The syncs of a large table that run on another thread while the table is being written.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use siftdb::fs::{Fault, FileOperation, SimulatedDisk};
use siftdb::{Compression, Db, ErrorKind, Options};

use crate::instrumentation::{is_table, wait_until};
use crate::support::{TestResult, inline, key, kind_of, simulated, with_disk};

const VALUE_BYTES: usize = 10_000;
const ENTRY_COUNT: u64 = 900;

/// The memtable's table takes 9 MB, and is appended in chunks of 2 MiB.
fn open_with_large_memtable(options: Options) -> TestResult<(SimulatedDisk, Db)> {
    let (disk, db) = simulated(options.compression(Compression::None).min_blob_size(usize::MAX))?;
    (0..ENTRY_COUNT).try_for_each(|index| db.put(key(index), [index as u8; VALUE_BYTES]))?;
    db.sync()?;
    Ok((disk, db))
}

/// Calls `on_early_sync` for the first early sync. The first table's fourth append waits for that.
fn intercept_early_sync(
    disk: &SimulatedDisk,
    on_early_sync: impl Fn(&SimulatedDisk) -> Option<Fault> + Send + Sync + 'static,
) {
    let (append_count, sync_count) = (AtomicU64::new(0), AtomicU64::new(0));
    disk.observe(move |disk, operation, path| {
        let is_sync_thread = std::thread::current().name() == Some("siftdb-sync");
        match operation {
            FileOperation::Sync if is_table(path) && is_sync_thread => {
                let fault = (sync_count.load(SeqCst) == 0).then(|| on_early_sync(disk));
                sync_count.fetch_add(1, SeqCst);
                return fault.flatten();
            }
            FileOperation::Append if is_table(path) && append_count.fetch_add(1, SeqCst) == 3 => {
                wait_until(|| sync_count.load(SeqCst) > 0);
            }
            _ => {}
        }
        None
    });
}

fn assert_recovers_all_entries(disk: &SimulatedDisk) -> TestResult {
    let db = Db::open_with("/db", with_disk(disk, inline()))?;
    for index in 0..ENTRY_COUNT {
        assert_eq!(db.get(key(index))?.as_deref(), Some(&[index as u8; VALUE_BYTES][..]));
    }
    Ok(())
}

#[test]
fn failed_early_sync_fails_the_flush_although_later_syncs_succeed() -> TestResult {
    let (disk, db) = open_with_large_memtable(Options::default())?;
    // It drops the unsynced bytes, and later syncs succeed.
    intercept_early_sync(&disk, |_| Some(Fault::Midway(io::ErrorKind::Other)));
    // The flush thread may be the one that meets the error.
    if kind_of(db.flush()) != Some(ErrorKind::Io) {
        wait_until(|| db.stats().background_error.is_some());
    }
    db.flush()?;
    assert_recovers_all_entries(&disk.after_power_cut(1))
}

#[test]
fn panic_in_an_early_sync_is_an_error() -> TestResult {
    let (disk, db) = open_with_large_memtable(Options::default())?;
    intercept_early_sync(&disk, |_| panic!("injected"));
    if kind_of(db.flush()) != Some(ErrorKind::Io) {
        wait_until(|| db.stats().background_error.is_some());
    }
    Ok(db.close()?)
}

#[test]
fn power_cut_at_an_early_sync_during_recovery_loses_nothing() -> TestResult {
    let (disk, _db) = open_with_large_memtable(inline())?;
    let (disk, crashed) = (disk.after_kill(), Arc::new(parking_lot::Mutex::new(None)));
    let shared_crashed = crashed.clone();
    intercept_early_sync(&disk, move |disk| {
        *shared_crashed.lock() = Some(disk.after_power_cut(2));
        None
    });
    let _recovered = Db::open_with("/db", with_disk(&disk, Options::default()))?;
    assert_recovers_all_entries(&crashed.lock().take().ok_or("no early sync")?)?;
    assert_recovers_all_entries(&disk.after_power_cut(3))
}

#[test]
fn panic_after_the_sync_thread_has_started_does_not_keep_the_directory_locked() -> TestResult {
    let disk = SimulatedDisk::new();
    disk.observe(|_, operation, path| {
        assert!(operation != FileOperation::Create || path.extension() != Some("log".as_ref()));
        None
    });
    let open_database = || Db::open_with("/db", with_disk(&disk, Options::default()));
    assert_eq!(kind_of(open_database()), Some(ErrorKind::Io));
    disk.observe(|_, _, _| None);
    Ok(open_database()?.put("k", "v")?)
}
