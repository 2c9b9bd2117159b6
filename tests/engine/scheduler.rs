//! Parallel compactions, the size of their jobs, their rate limit, and write stalls.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use siftdb::fs::{FileOperation, SimulatedDisk};
use siftdb::{Compaction, Compression, Db, Keyspace, KeyspaceOptions, Options, ReadMode};

use crate::directory::{get_small_table_options, load_tables};
use crate::instrumentation::{
    Latch, count_operations, is_manifest, is_table, open_metered, run_with_timeout, wait_until,
};
use crate::support::{TestResult, inline, key, pairs, scattered, simulated, stepped, with_disk};

/// Adds `run_count` small runs that overlap each other.
pub fn add_level0_runs(keyspace: &Keyspace, run_count: u64) -> TestResult {
    for run_index in 0..run_count {
        keyspace.put(key(run_index), "")?;
        keyspace.put(key(1000 - run_index), "")?;
        keyspace.flush()?;
    }
    Ok(())
}

fn set_compaction(keyspace: &Keyspace, compaction: Compaction) -> TestResult {
    Ok(keyspace.configure(KeyspaceOptions::default().compaction(compaction))?)
}

/// Whether this is a compaction worker, or a thread from [`spawn_compacting_thread`].
fn is_compacting_thread() -> bool {
    thread::current().name().is_some_and(|name| name.ends_with("-compact"))
}

fn spawn_compacting_thread(
    work: impl FnOnce() -> siftdb::Result<()> + Send + 'static,
) -> TestResult<JoinHandle<siftdb::Result<()>>> {
    Ok(thread::Builder::new().name("test-compact".into()).spawn(work)?)
}

/// Blocks each compaction job when it creates a table.
fn block_compactions(disk: &SimulatedDisk) -> Arc<Latch> {
    let latch = Arc::new(Latch::default());
    let shared_latch = latch.clone();
    disk.observe(move |_, operation, path| {
        if operation == FileOperation::Create && is_table(path) && is_compacting_thread() {
            shared_latch.wait_for_release();
        }
        None
    });
    latch
}

fn count_tables(keyspace: &Keyspace) -> u64 {
    keyspace.stats().runs.iter().map(|run| run.tables).sum()
}

#[test]
fn max_background_jobs_compact_different_keyspaces_at_once() -> TestResult {
    for job_count in 1..=3 {
        let options = Options::default().compaction(Compaction::Manual).write_buffer_size(1 << 20);
        let (disk, db) = simulated(options.max_background_jobs(job_count))?;
        let latch = block_compactions(&disk);
        for name in ["a", "b", "c", "d"] {
            add_level0_runs(&db.keyspace(name)?, 12)?;
            set_compaction(&db.keyspace(name)?, Compaction::Leveled)?;
        }
        wait_until(|| latch.get_arrival_count() >= job_count as u64);
        add_level0_runs(&db.default_keyspace(), 12)?;
        assert_eq!(latch.get_arrival_count(), job_count as u64);
        latch.release_all();
        db.wait_for_compactions()?;
        assert_eq!(db.stats().compactions, 4);
    }
    Ok(())
}

#[test]
fn two_jobs_compact_different_key_ranges_of_one_keyspace_at_once() -> TestResult {
    let (disk, db) = simulated(get_small_table_options(ReadMode::Mapped))?;
    load_tables(&db, 500)?;
    db.compact_all()?;
    let expected = pairs(db.iter())?;
    drop(db);
    // Under this write buffer, level 1 is overfull and its tables are too small to be moved.
    let options = Options::default().write_buffer_size(60 << 10).max_background_jobs(2);
    let db = Db::open_with("/db", with_disk(&disk, options))?;
    assert_eq!(db.stats().runs.iter().map(|run| run.level).collect::<Vec<_>>(), [1]);
    let latch = block_compactions(&disk);
    set_compaction(&db.default_keyspace(), Compaction::Leveled)?;
    wait_until(|| latch.get_arrival_count() >= 2);
    latch.release_all();
    db.wait_for_compactions()?;
    assert!(pairs(db.iter())? == expected && db.stats().background_error.is_none());
    Ok(())
}

const TABLE_BYTES: u64 = 16 << 10;
/// Eight whole tables, one more from each of four runs, and the tables' metadata.
const MAX_JOB_BYTES: u64 = 14 * TABLE_BYTES;

fn get_job_size_options() -> Options {
    let options = stepped().write_buffer_size(TABLE_BYTES as usize);
    options.compaction(Compaction::Manual).compression(Compression::None)
}

fn load_four_interleaved_runs(db: &Db) -> TestResult {
    for run_index in 0..4 {
        let mut load = db.bulk_load()?;
        (0..4000).try_for_each(|index| load.put(key(4 * index + run_index), [0; 200]))?;
        load.finish()?;
    }
    assert!(db.stats().file_bytes() > 10 * MAX_JOB_BYTES);
    Ok(())
}

#[test]
fn compaction_job_writes_a_bounded_number_of_bytes() -> TestResult {
    let (_disk, db) = simulated(get_job_size_options())?;
    load_four_interleaved_runs(&db)?;
    set_compaction(&db.default_keyspace(), Compaction::Tiered { runs_per_level: 4 })?;
    let (mut total_bytes, mut max_job_bytes) = (0, 0);
    while db.step()? {
        max_job_bytes = max_job_bytes.max(db.stats().bytes_compacted - total_bytes);
        total_bytes = db.stats().bytes_compacted;
    }
    println!("the largest job wrote {max_job_bytes} of {total_bytes} bytes");
    assert!(max_job_bytes <= MAX_JOB_BYTES && total_bytes > 10 * MAX_JOB_BYTES);
    assert_eq!((db.stats().runs.len(), pairs(db.iter())?.len()), (1, 16_000));
    Ok(())
}

#[test]
fn compact_all_needs_disk_space_for_one_job() -> TestResult {
    let (usage, db) = open_metered(get_job_size_options())?;
    load_four_interleaved_runs(&db)?;
    let initial_bytes = db.stats().file_bytes();
    db.compact_all()?;
    let extra_bytes = usage.lock().unwrap().peak_table_bytes - initial_bytes;
    println!("compact_all of {initial_bytes} bytes needed {extra_bytes} more");
    // The trimmed tables of the previous job still occupy their whole files.
    assert!(extra_bytes <= MAX_JOB_BYTES + 4 * TABLE_BYTES && db.stats().runs.len() == 1);
    Ok(())
}

#[test]
fn compact_all_does_not_block_writes_to_another_keyspace() -> TestResult {
    run_with_timeout(|| {
        let (disk, db) = simulated(inline().write_buffer_size(4 << 10))?;
        let compacted = db.keyspace("compacted")?;
        add_level0_runs(&compacted, 2)?;
        let latch = block_compactions(&disk);
        let compaction = spawn_compacting_thread(move || compacted.compact_all())?;
        wait_until(|| latch.get_arrival_count() >= 1);
        scattered(3000).into_iter().try_for_each(|index| db.put(key(index), [0; 50]))?;
        let stats = db.stats();
        assert!(stats.flushes > 32 && stats.compactions > 0 && !compaction.is_finished());
        latch.release_all();
        Ok(compaction.join().unwrap()?)
    })
}

#[test]
fn write_stall_affects_only_the_keyspace_with_the_backlog() -> TestResult {
    run_with_timeout(|| {
        for options in [stepped(), Options::default()] {
            let (disk, db) = simulated(options.compaction(Compaction::Manual))?;
            let stalled = db.keyspace("stalled")?;
            add_level0_runs(&stalled, 32)?;
            let latch = block_compactions(&disk);
            set_compaction(&stalled, Compaction::Leveled)?;
            let writer = spawn_compacting_thread(move || stalled.put("k", "v"))?;
            wait_until(|| latch.get_arrival_count() >= 1);
            (0..1000).try_for_each(|index| db.put(key(index), [0; 100]))?;
            db.flush()?;
            assert!(db.stats().stall_time.is_zero() && !writer.is_finished());
            latch.release_all();
            writer.join().unwrap()?;
        }
        Ok(())
    })
}

#[test]
fn flush_backlog_delays_only_the_writes_that_nearly_fill_the_memtable() -> TestResult {
    run_with_timeout(|| {
        let (disk, db) = simulated(Options::default().write_buffer_size(1 << 20))?;
        let latch = Arc::new(Latch::default());
        let shared_latch = latch.clone();
        disk.observe(move |_, operation, path| {
            if operation == FileOperation::Create && is_table(path) {
                shared_latch.wait_for_release();
            }
            None
        });
        // About 900 entries fill a memtable, so the third one starts at 1,800.
        (0..2400).try_for_each(|index| db.put(key(index), [0; 1040]))?;
        assert!(db.stats().stall_time.is_zero());
        (2400..2670).try_for_each(|index| db.put(key(index), [0; 1040]))?;
        assert!(!db.stats().stall_time.is_zero());
        latch.release_all();
        Ok(())
    })
}

#[test]
fn rate_limit_delays_compactions_but_not_flushes_or_close() -> TestResult {
    run_with_timeout(|| {
        let options = Options::default().compaction(Compaction::Manual);
        let options =
            options.write_buffer_size(TABLE_BYTES as usize).compression(Compression::None);
        let (disk, limited) = simulated(options.clone().compaction_bytes_per_second(1))?;
        load_four_interleaved_runs(&limited)?;
        let creation_count = count_operations(&disk, |operation, path| {
            operation == FileOperation::Create && is_table(path) && is_compacting_thread()
        });
        set_compaction(&limited.default_keyspace(), Compaction::Tiered { runs_per_level: 4 })?;
        wait_until(|| creation_count.load(SeqCst) > 0);

        // A database with no limit does the same work meanwhile.
        let (_disk, unlimited) = simulated(options)?;
        load_four_interleaved_runs(&unlimited)?;
        unlimited.compact_all()?;
        add_level0_runs(&limited.default_keyspace(), 1)?;
        assert_eq!((limited.stats().bytes_compacted, creation_count.load(SeqCst)), (0, 1));
        limited.close()?;
        assert_eq!(pairs(Db::open_with("/db", with_disk(&disk, stepped()))?.iter())?.len(), 16_000);
        Ok(())
    })
}

#[test]
fn concurrent_version_edits_share_a_manifest_sync() -> TestResult {
    const EDIT_COUNT: u64 = 8;
    let (disk, db) = simulated(stepped())?;
    let keyspaces = (0..EDIT_COUNT).map(|index| db.keyspace(&index.to_string()));
    let keyspaces = keyspaces.collect::<Result<Vec<_>, _>>()?;
    keyspaces.iter().try_for_each(|keyspace| keyspace.put("k", "v"))?;
    db.flush()?;
    let (table_sync_count, manifest_sync_count) = (AtomicU64::new(0), Arc::new(AtomicU64::new(0)));
    let shared_count = manifest_sync_count.clone();
    disk.observe(move |_, operation, path| {
        if operation == FileOperation::Sync && is_table(path) {
            table_sync_count.fetch_add(1, SeqCst);
            wait_until(|| table_sync_count.load(SeqCst) >= EDIT_COUNT);
        } else if operation == FileOperation::Sync && is_manifest(path) {
            shared_count.fetch_add(1, SeqCst);
            thread::sleep(Duration::from_millis(50));
        }
        None
    });
    thread::scope(|scope| {
        for keyspace in &keyspaces {
            scope.spawn(|| keyspace.compact_all().unwrap());
        }
    });
    disk.observe(|_, _, _| None);
    println!("{EDIT_COUNT} edits took {manifest_sync_count:?} syncs");
    assert!(manifest_sync_count.load(SeqCst) <= EDIT_COUNT / 2);
    let recovered = Db::open_with("/db", with_disk(&disk.after_power_cut(0), stepped()))?;
    for keyspace in &keyspaces {
        assert_eq!(recovered.keyspace(keyspace.name())?.stats().runs[0].level, 1);
    }
    Ok(())
}

#[test]
fn small_tables_of_many_keyspaces_are_merged() -> TestResult {
    let (_disk, db) = simulated(inline())?;
    let keyspaces = (0..30).map(|index| db.keyspace(&index.to_string()));
    let keyspaces = keyspaces.collect::<Result<Vec<_>, _>>()?;
    for flush_index in 0..23 {
        keyspaces.iter().try_for_each(|keyspace| keyspace.put(key(flush_index), ""))?;
        db.flush()?;
    }
    let busy_count = keyspaces.iter().map(count_tables).max();
    db.wait_for_compactions()?;
    let idle_count = keyspaces.iter().map(count_tables).max();
    println!("tables per keyspace: {busy_count:?} under load, {idle_count:?} when idle");
    assert!(busy_count <= Some(12) && idle_count <= Some(2));
    assert!(keyspaces.iter().all(|keyspace| keyspace.iter().count() == 23));
    Ok(())
}
