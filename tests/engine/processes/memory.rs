//! Resident memory, and allocations that fail.

use std::fs;

use siftdb::{Batch, Db, Options};

use super::run_in_child;
use crate::instrumentation::wait_until;
use crate::support::{TestResult, key, scratch_dir, stepped};

/// Makes glibc return each large allocation to the kernel, so that the process's size is exact.
const EXACT_ALLOCATOR_SETUP: &str = "export MALLOC_ARENA_MAX=1 MALLOC_MMAP_THRESHOLD_=131072";

fn read_memory_bytes(field: &str) -> TestResult<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)).ok_or("no such field")?;
    Ok(line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>()? << 10)
}

/// Runs `operation` with `free_bytes` of address space left. Returns whether it succeeded.
fn run_with_free_address_space(
    free_bytes: u64,
    operation: impl FnOnce() -> siftdb::Result<()>,
) -> TestResult<bool> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let original = getrlimit(Resource::As);
    let current = Some(read_memory_bytes("VmSize")? + free_bytes);
    setrlimit(Resource::As, Rlimit { current, ..original })?;
    let result = operation();
    setrlimit(Resource::As, original)?;
    if let Err(error) = &result {
        let kind = error.io_error().map(std::io::Error::kind);
        assert_eq!(kind, Some(std::io::ErrorKind::OutOfMemory), "{error}");
    }
    Ok(result.is_ok())
}

#[test]
fn large_value_beyond_the_address_space_limit_is_an_error() -> TestResult {
    const VALUE_BYTES: u64 = 8 << 20;
    type Operation = fn(&Db, &[u8]) -> siftdb::Result<()>;
    let skip: Operation = |_, _| Ok(());
    let put: Operation = |db, value| db.put("k", value);
    let put_and_flush: Operation = |db, value| db.put("k", value).and_then(|()| db.flush());
    let get: Operation = |db, _| db.get("k").map(drop);
    let cases: [(&str, Operation, Operation); 9] = [
        ("put", skip, put),
        ("batch", skip, |db, value| db.write(Batch::new().put("k", value))),
        ("transaction", skip, |db, value| db.transaction(|tx| tx.put("k", value))),
        ("bulk load", skip, |db, value| {
            let mut load = db.bulk_load()?;
            load.put("k", value).and_then(|()| load.finish().map(drop))
        }),
        ("flush", put, |db, _| db.flush()),
        ("memtable get", put, get),
        ("table get", put_and_flush, get),
        ("scan", put_and_flush, |db, _| db.iter().try_for_each(|entry| entry.map(drop))),
        ("compaction", put_and_flush, |db, _| db.compact_all()),
    ];
    run_in_child(EXACT_ALLOCATOR_SETUP, || {
        let value = vec![7; VALUE_BYTES as usize];
        let all_cases =
            [usize::MAX, 4096].into_iter().flat_map(|size| cases.map(|case| (size, case)));
        for (min_blob_size, (name, prepare, operation)) in all_cases {
            // A value that stays in its blob file needs no copy.
            let needs_copy =
                min_blob_size == usize::MAX || !["flush", "compaction"].contains(&name);
            // Each step lets one more copy of the value succeed.
            for copy_count in 0.. {
                let options = stepped().write_buffer_size(1 << 20).min_blob_size(min_blob_size);
                let (_directory, db) = crate::support::open(options)?;
                prepare(&db, &value)?;
                let free_bytes = copy_count * VALUE_BYTES + VALUE_BYTES / 2;
                let is_ok = run_with_free_address_space(free_bytes, || operation(&db, &value))?;
                db.put("small", "")?;
                if is_ok {
                    eprintln!("{name} succeeds with room for {copy_count} copies");
                    assert_eq!(copy_count > 0, needs_copy, "{name}");
                    assert!(db.get("k")?.is_some_and(|found| *found == *value));
                    break;
                }
                assert!(copy_count < 6, "{name}");
            }
        }
        Ok(())
    })
}

#[test]
fn flush_of_a_large_value_that_runs_out_of_memory_loses_nothing() -> TestResult {
    const VALUE_BYTES: u64 = 8 << 20;
    run_in_child(EXACT_ALLOCATOR_SETUP, || {
        let mut value = vec![0; VALUE_BYTES as usize];
        fastrand::Rng::with_seed(1).fill(&mut value);
        let has_value =
            |db: &Db| db.get("k").map(|found| found.is_some_and(|found| found == value));
        for half_copy_count in 1.. {
            let options = stepped().write_buffer_size(1 << 20).min_blob_size(usize::MAX);
            let (directory, db) = crate::support::open(options)?;
            db.put("k", &value)?;
            let free_bytes = half_copy_count * VALUE_BYTES / 2;
            if run_with_free_address_space(free_bytes, || db.flush())? {
                assert!(half_copy_count > 1);
                break;
            }
            assert!(half_copy_count < 8 && has_value(&db)?);
            let killed_copy = crate::support::copy_of(directory.path())?;
            assert!(has_value(&Db::open_with(killed_copy.path(), stepped())?)?);
            db.flush()?;
            assert!(db.stats().memtable_bytes == 0 && has_value(&db)?);
        }
        Ok(())
    })
}

#[test]
fn memory_of_an_oversized_batch_is_released_when_idle() -> TestResult {
    run_in_child(EXACT_ALLOCATOR_SETUP, || {
        const BUFFER_BYTES: u64 = 1 << 20;
        let options = Options::default().write_buffer_size(BUFFER_BYTES as usize);
        let (_directory, db) = crate::support::open(options)?;
        let initial_bytes = read_memory_bytes("RssAnon")?;
        let mut batch = Batch::new();
        (0..3200).for_each(|index| _ = batch.put(key(index), [7; 10_000]));
        db.write(&batch)?;
        drop(batch);
        let get_growth = || read_memory_bytes("RssAnon").unwrap().saturating_sub(initial_bytes);
        wait_until(|| db.stats().memtable_bytes == 0 && get_growth() < 3 * BUFFER_BYTES);
        eprintln!("{} bytes remain of a 32 MB batch", get_growth());
        Ok(())
    })
}

#[test]
fn small_database_takes_less_than_1_mib_of_memory() -> TestResult {
    run_in_child("true", || {
        const DATABASE_COUNT: u64 = 20;
        let (directory, initial_bytes) = (scratch_dir(), read_memory_bytes("VmRSS")?);
        let mut databases = Vec::new();
        for index in 0..DATABASE_COUNT {
            let db = Db::open(directory.path().join(index.to_string()))?;
            (0..10).try_for_each(|index| db.put(key(index), [0; 100]))?;
            assert_eq!(db.iter().count(), 10);
            databases.push(db);
        }
        let resident_bytes = (read_memory_bytes("VmRSS")? - initial_bytes) / DATABASE_COUNT;
        eprintln!("{resident_bytes} resident bytes per database");
        assert!(resident_bytes < 1 << 20);
        Ok(())
    })
}
