//! The cost of a read does not grow with tombstones, newer writes or the choice of keys.

use std::sync::atomic::Ordering::SeqCst;

use siftdb::fs::FileOperation;
use siftdb::{Compaction, Db, Filter, Options};

use crate::damage::{files, read};
use crate::instrumentation::{count_operations, is_table, measure_reads};
use crate::support::{TestResult, inline, key, simulated, stepped, with_disk};

#[test]
fn snapshot_scan_of_a_prefix_reads_none_of_the_later_writes() -> TestResult {
    let (_disk, db) = simulated(inline().write_buffer_size(256 << 10))?;
    (0..10).try_for_each(|index| db.put(format!("a{index}"), ""))?;
    let snapshot = db.snapshot();
    (0..30_000).try_for_each(|index| db.put(key(index), [0; 100]))?;
    for prepare in [Db::flush, Db::compact_all] {
        prepare(&db)?;
        let cost = measure_reads(&db, || assert_eq!(snapshot.prefix("a").flatten().count(), 10));
        println!("{cost:?}");
        assert!(cost.blocks_read <= 2 && cost.entries_skipped <= 10);
    }
    Ok(())
}

#[test]
fn snapshot_get_skips_few_of_the_newer_versions() -> TestResult {
    let (_disk, db) = simulated(stepped())?;
    db.put("k", "old")?;
    let snapshot = db.snapshot();
    (0..50_000).try_for_each(|index| db.put("k", key(index)))?;
    for prepare in [Db::sync, Db::flush] {
        prepare(&db)?;
        let cost = measure_reads(&db, || assert_eq!(*snapshot.get("k").unwrap().unwrap(), *b"old"));
        println!("{cost:?}");
        assert!(cost.blocks_read <= 1 && cost.entries_skipped <= 64);
    }
    Ok(())
}

#[test]
fn repeated_peeks_over_tombstones_read_few_blocks() -> TestResult {
    let (_disk, db) = simulated(stepped().compaction(Compaction::Manual))?;
    (0..40_000).try_for_each(|index| db.put(key(index), [0; 100]))?;
    db.compact_all()?;
    (10_000..12_500).try_for_each(|index| db.delete(key(index)))?;
    db.flush()?;
    let peek_forward =
        || assert_eq!(*db.range(key(10_000)..).next().unwrap().unwrap().0, key(12_500));
    let peek_back =
        || assert_eq!(*db.range(..key(12_500)).next_back().unwrap().unwrap().0, key(9999));
    let peek_bounded = || assert!(db.range(key(10_000)..key(12_500)).next().is_none());
    let first_count = measure_reads(&db, peek_forward).blocks_read;
    assert!(first_count > 50);
    for peek in [&peek_forward as &dyn Fn(), &peek_back, &peek_bounded] {
        peek();
        let block_count = measure_reads(&db, peek).blocks_read;
        println!("{first_count} blocks at first, then {block_count}");
        assert!(block_count <= 8);
    }
    Ok(())
}

#[test]
fn queue_pop_has_a_bounded_cost() -> TestResult {
    for is_reverse in [false, true] {
        let (_disk, db) = simulated(stepped())?;
        (0..10_000).try_for_each(|index| db.put(key(index), [0; 20]))?;
        db.flush()?;
        let pop = |_| -> TestResult {
            let entry = if is_reverse { db.iter().next_back() } else { db.iter().next() };
            Ok(db.delete(entry.ok_or("the queue is empty")??.0)?)
        };
        (0..9000).try_for_each(pop)?;
        let cost = measure_reads(&db, || (0..500).try_for_each(pop).unwrap());
        println!("500 pops: {cost:?}");
        assert!(cost.entries_skipped <= 500 * 128 && cost.blocks_read <= 500 * 4);
        assert_eq!(db.iter().count(), 500);
    }
    Ok(())
}

#[test]
fn keys_sharded_by_xxh3_have_normal_false_positives_and_estimates() -> TestResult {
    const KEY_COUNT: usize = 5000;
    let shard_predicates: [fn(u64) -> bool; 2] = [|hash| hash % 256 == 0, |hash| hash >> 62 == 0];
    let mut seed0_results = Vec::new();
    for is_in_shard in shard_predicates {
        let candidates = (0u64..).map(u64::to_be_bytes);
        let keys = candidates.filter(|key| is_in_shard(siftdb::sketch::hash(key)));
        let keys: Vec<_> = keys.take(2 * KEY_COUNT).collect();
        let is_normal = |options: Options| -> TestResult<bool> {
            let (_disk, db) = simulated(options.filter(Filter::bloom(10.0)))?;
            keys.iter().step_by(2).try_for_each(|key| db.put(key, ""))?;
            db.flush()?;
            db.get_many(keys.iter().skip(1).step_by(2))?;
            let rate = db.stats().reads.false_positives as f64 / KEY_COUNT as f64;
            let estimate = db.estimate_stored_keys();
            println!("false positive rate {rate}, {estimate} estimated keys");
            Ok(rate < 0.02 && estimate.abs_diff(KEY_COUNT as u64) < 250)
        };
        assert!(is_normal(Options::default())? && is_normal(inline())?);
        seed0_results.push(is_normal(inline().hash_seed(0))?);
    }
    assert!(seed0_results.contains(&false), "seed 0 is the hash that sharded the keys");
    Ok(())
}

#[test]
fn hash_seed_is_random_only_with_threads_and_is_kept_at_reopen() -> TestResult {
    // A table's filter and key sketch depend on the seed.
    let build_table = |creation_options: Options, reopen_options: Options| {
        let (disk, db) = simulated(creation_options)?;
        drop(db);
        let db = Db::open_with("/db", with_disk(&disk, reopen_options))?;
        let mut load = db.bulk_load()?;
        (0..100).try_for_each(|index| load.put(key(index), ""))?;
        load.finish()?;
        read(&disk, files(&disk)?.iter().find(|path| is_table(path)).ok_or("no table")?)
    };
    let build_with = |options| build_table(options, inline());
    let build_seeded = |seed| build_with(Options::default().hash_seed(seed));
    assert!(build_with(Options::default())? != build_with(Options::default())?);
    assert!(build_with(inline())? == build_with(inline())?);
    assert!(build_seeded(7)? == build_seeded(7)? && build_seeded(7)? != build_seeded(8)?);
    assert!(build_table(inline().hash_seed(7), inline().hash_seed(8))? == build_seeded(7)?);
    Ok(())
}

#[test]
fn index_size_does_not_depend_on_shared_key_prefixes() -> TestResult {
    let measure_index = |prefix_bytes: usize| -> TestResult<u64> {
        let (_disk, db) = simulated(inline())?;
        let mut load = db.bulk_load()?;
        for index in 0..4000 {
            load.put([vec![b'p'; prefix_bytes], key(index)].concat(), [0; 1000])?;
        }
        load.finish()?;
        let block_count = measure_reads(&db, || assert_eq!(db.iter().count(), 4000)).blocks_read;
        Ok(db.stats().runs[0].index_bytes / block_count)
    };
    let (short_key_bytes, long_key_bytes) = (measure_index(0)?, measure_index(197)?);
    println!("index bytes per block: {short_key_bytes}, and {long_key_bytes} with 208-byte keys");
    assert!(long_key_bytes <= 40 && long_key_bytes <= 2 * short_key_bytes);
    Ok(())
}

#[test]
fn open_reads_no_table_and_a_get_opens_one() -> TestResult {
    let options = crate::directory::get_small_table_options(siftdb::ReadMode::Positional);
    let (disk, db) = simulated(options)?;
    crate::directory::load_tables(&db, 50)?;
    db.compact_all()?;
    drop(db);
    let open_count = count_operations(&disk, |operation, path| {
        operation == FileOperation::Open && is_table(path)
    });
    let db = Db::open_with("/db", with_disk(&disk, inline().compaction(Compaction::Leveled)))?;
    assert_eq!(open_count.load(SeqCst), 0);
    assert!(db.contains_key(key(50))?);
    assert_eq!(open_count.load(SeqCst), 1);
    Ok(())
}
