//! Panics in a custom file system, and calls from thread-local destructors.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use siftdb::fs::{FileOperation, SimulatedDisk};
use siftdb::{Compaction, Db, Durability, Error, KeyspaceOptions, Options};

use crate::instrumentation::{Latch, is_table, run_with_timeout, wait_until};
use crate::support::{TestResult, key, open, pairs, simulated, stepped, with_disk};

/// Skips the panic hook, whose backtraces take seconds.
fn raise_panic() -> ! {
    std::panic::resume_unwind(Box::new("injected panic"))
}

fn inject_panics(disk: &SimulatedDisk, should_panic: fn(FileOperation, &Path) -> bool) {
    disk.observe(move |_, operation, path| {
        if should_panic(operation, path) {
            raise_panic();
        }
        None
    });
}

fn is_table_creation(operation: FileOperation, path: &Path) -> bool {
    operation == FileOperation::Create && is_table(path)
}

fn wait_for_background_panic(db: &Db) {
    wait_until(|| db.stats().background_error.is_some_and(|text| text.contains("injected panic")));
}

/// Writes distinct keys on four threads until each gets an error. Returns the number written.
fn write_until_panic_error(db: &Db) -> u64 {
    let write = |thread_index: u64| {
        let put = |index: u64| Some((index, db.put(key(4 * index + thread_index), "").err()?));
        let (written_count, error): (u64, Error) = (0..10_000).find_map(put).expect("an error");
        assert!(error.to_string().contains("injected panic"), "{error}");
        written_count
    };
    thread::scope(|scope| {
        let writers = [0, 1, 2, 3].map(|index| scope.spawn(move || write(index)));
        writers.into_iter().map(|writer| writer.join().unwrap()).sum()
    })
}

#[test]
fn panic_in_a_group_commit_is_an_error_for_every_waiter() -> TestResult {
    run_with_timeout(|| {
        let (disk, db) = simulated(stepped().durability(Durability::Power))?;
        let latch = Arc::new(Latch::default());
        let shared_latch = latch.clone();
        disk.observe(move |_, operation, _| {
            if operation == FileOperation::Sync {
                shared_latch.wait_for_release();
                raise_panic();
            }
            None
        });
        thread::scope(|scope| {
            for index in 0..4 {
                let db = &db;
                scope.spawn(move || assert!(db.put(key(index), "").is_err()));
            }
            wait_until(|| db.estimate_stored_keys() == 4);
            latch.release_all();
        });
        assert!(db.sync().is_err() && db.close().is_err());
        disk.observe(|_, _, _| None);
        Ok(Db::open_with("/db", with_disk(&disk, stepped()))?.put("k", "v")?)
    })
}

#[test]
fn panic_in_a_background_sync_sets_the_background_error() -> TestResult {
    run_with_timeout(|| {
        let (disk, db) = simulated(Options::default())?;
        inject_panics(&disk, |operation, _| operation == FileOperation::Sync);
        db.put("k", "v")?;
        wait_for_background_panic(&db);
        assert!(db.sync().is_err());
        drop(db);
        disk.observe(|_, _, _| None);
        assert!(Db::open_with("/db", with_disk(&disk, stepped()))?.contains_key("k")?);
        Ok(())
    })
}

#[test]
fn panic_in_a_flush_is_an_error_for_every_stalled_writer() -> TestResult {
    run_with_timeout(|| {
        let (disk, db) = simulated(Options::default().write_buffer_size(4 << 10))?;
        inject_panics(&disk, is_table_creation);
        let written_count = write_until_panic_error(&db);
        wait_for_background_panic(&db);
        assert!(db.flush().is_err() && db.wait_for_compactions().is_err());
        db.close()?;
        disk.observe(|_, _, _| None);
        let db = Db::open_with("/db", with_disk(&disk, stepped()))?;
        assert_eq!(pairs(db.iter())?.len() as u64, written_count);
        Ok(())
    })
}

#[test]
fn panic_in_a_compaction_is_an_error_for_every_stalled_writer() -> TestResult {
    run_with_timeout(|| {
        let (disk, db) = simulated(Options::default().compaction(Compaction::Manual))?;
        crate::scheduler::add_level0_runs(&db.default_keyspace(), 32)?;
        let expected = pairs(db.iter())?;
        inject_panics(&disk, is_table_creation);
        db.configure(KeyspaceOptions::default().compaction(Compaction::Leveled))?;
        wait_for_background_panic(&db);
        assert_eq!(write_until_panic_error(&db), 0);
        assert!(db.wait_for_compactions().is_err() && db.compact_all().is_err());
        disk.observe(|_, _, _| None);
        db.wait_for_compactions()?;
        assert_eq!((db.stats().runs.len(), pairs(db.iter())?), (1, expected));
        Ok(db.close()?)
    })
}

#[test]
fn thread_local_destructor_can_get_scan_and_put() -> TestResult {
    struct AccessOnDrop(Db, u64);

    impl Drop for AccessOnDrop {
        fn drop(&mut self) {
            let value = self.0.get(key(7)).unwrap().unwrap();
            assert_eq!(pairs(self.0.prefix("key")).unwrap().len(), 1000);
            self.0.put(format!("result{}", self.1), value).unwrap();
            self.0.flush().unwrap();
        }
    }

    thread_local!(static ACCESS: RefCell<Option<AccessOnDrop>> = const { RefCell::new(None) });

    let (_directory, db) = open(Options::default())?;
    (0..1000).try_for_each(|index| db.put(key(index), key(index).repeat(10)))?;
    db.flush()?;
    // The order of first use decides whether the engine's thread-locals are destroyed first.
    for registration_step in 0..3 {
        let db = db.clone();
        let thread = thread::spawn(move || {
            for step in 0..3 {
                if step == registration_step {
                    ACCESS.set(Some(AccessOnDrop(db.clone(), step)));
                } else if registration_step < 2 {
                    db.put("other", "").unwrap();
                    assert!(db.get(key(1)).unwrap().is_some() && db.iter().count() > 1000);
                }
            }
        });
        thread.join().unwrap();
    }
    let results = pairs(db.prefix("result"))?;
    assert!(results.len() == 3 && results.iter().all(|(_, value)| *value == key(7).repeat(10)));
    Ok(())
}
