//! The compactions that gets trigger by searching tables in vain.

use std::io;

use siftdb::fs::{Fault, FileOperation, SimulatedDisk};
use siftdb::{Compaction, Compression, Db, Filter, Options};

use crate::instrumentation::wait_until;
use crate::support::{TestResult, key, leave_idle, simulated, stepped};

const OLD_KEY_COUNT: u64 = 20_000;

/// An old run of 2 MiB, and a newer one that overwrites every `step`th key. Without filters, each
/// get of a missing key wastes a search in both.
fn open_with_two_runs(options: Options, step: usize) -> TestResult<(SimulatedDisk, Db)> {
    let (disk, db) = simulated(options.filter(Filter::None).compression(Compression::None))?;
    (0..OLD_KEY_COUNT).try_for_each(|index| db.put(key(2 * index), [1; 100]))?;
    db.compact_all()?;
    (0..OLD_KEY_COUNT).step_by(step).try_for_each(|index| db.put(key(2 * index), [2; 100]))?;
    db.flush()?;
    db.wait_for_compactions()?;
    assert_eq!(db.stats().runs.len(), 2);
    Ok((disk, db))
}

fn list_missing_keys(count: u64) -> Vec<Vec<u8>> {
    (0..count).map(|index| key(2 * index + 1)).collect()
}

fn get_missing_keys(db: &Db, count: u64) -> TestResult {
    for key in list_missing_keys(count) {
        assert_eq!(db.get(key)?, None);
    }
    Ok(())
}

#[test]
fn runs_are_merged_once_wasted_searches_have_cost_as_much_as_the_merge() -> TestResult {
    let (_, db) = open_with_two_runs(stepped(), 8)?;
    // The merge rewrites 2.4 MB, which is worth about 150 searches of the newer run.
    get_missing_keys(&db, 100)?;
    leave_idle(&db)?;
    assert_eq!(db.stats().runs.len(), 2);

    get_missing_keys(&db, 100)?;
    leave_idle(&db)?;
    assert_eq!(db.stats().runs.len(), 1);
    for index in 0..OLD_KEY_COUNT {
        let expected = [1 + u8::from(index % 8 == 0); 100];
        assert_eq!(db.get(key(2 * index))?.as_deref(), Some(&expected[..]));
    }
    Ok(())
}

#[test]
fn get_many_triggers_a_merge_on_a_background_thread() -> TestResult {
    let (_, db) = open_with_two_runs(Options::default(), 8)?;
    let keys = list_missing_keys(100);
    wait_until(|| {
        assert!(db.get_many(&keys).unwrap().iter().all(Option::is_none));
        db.stats().runs.len() == 1
    });
    Ok(())
}

#[test]
fn reads_merge_neither_a_tiny_run_nor_a_tiered_or_manual_tree() -> TestResult {
    for (compaction, step) in [
        (Compaction::Leveled, 40),
        (Compaction::Tiered { runs_per_level: 4 }, 8),
        (Compaction::Manual, 8),
    ] {
        let (_, db) = open_with_two_runs(stepped().compaction(compaction), step)?;
        get_missing_keys(&db, 5000)?;
        leave_idle(&db)?;
        assert_eq!(db.stats().runs.len(), 2, "{compaction}");
    }
    Ok(())
}

#[test]
fn merge_waits_until_writes_are_idle() -> TestResult {
    let (_, db) = open_with_two_runs(stepped().write_buffer_size(4 << 20), 8)?;
    let other = db.keyspace("other")?;
    get_missing_keys(&db, 1000)?;
    for _second in 0..3 {
        (0..5).try_for_each(|index| other.put(key(index), vec![0; 1 << 20]))?;
        while db.step()? {}
        assert_eq!(db.stats().runs.len(), 2);
    }
    leave_idle(&db)?;
    assert_eq!(db.stats().runs.len(), 1);
    Ok(())
}

#[test]
fn gets_do_not_shorten_the_delay_after_a_failed_merge() -> TestResult {
    let (disk, db) = open_with_two_runs(stepped(), 8)?;
    disk.observe(|_, operation, _| {
        (operation == FileOperation::Create).then_some(Fault::Before(io::ErrorKind::StorageFull))
    });
    let (mut failure_count, mut tick_count) = (0, 0);
    for _step in 0..40 {
        get_missing_keys(&db, 200)?;
        match db.step() {
            Ok(has_run_job) => tick_count += u32::from(!has_run_job),
            Err(_) => failure_count += 1,
        }
    }
    // The delays are 1, 2, 4, 8, 16 and 32 ticks.
    assert_eq!((failure_count, tick_count), (6, 34));
    Ok(())
}
