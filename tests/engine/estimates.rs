//! Counting keys from the tables' sketches.

use siftdb::{Compaction, Compression};

use crate::support::{TestResult, inline, key, open};

#[test]
fn a_million_keys_written_five_times_across_many_tables_count_once() -> TestResult {
    let options = inline().compaction(Compaction::Manual).compression(Compression::None);
    let (_dir, db) = open(options.write_buffer_size(8 << 20))?;
    (0..5_000_000u32).try_for_each(|i| db.put((i % 1_000_000).to_be_bytes(), ""))?;
    let (estimate, stats) = (db.estimate_stored_keys(), db.stats());
    println!("{estimate} keys in {} runs", stats.runs.len());
    assert!(stats.runs.len() > 30 && estimate.abs_diff(1_000_000) <= 25_000);
    assert_eq!((stats.estimated_keys, stats.reads.blocks_read), (estimate, 0));
    let wasted = stats.overwritten_bytes as f64 / stats.file_bytes() as f64;
    assert!((0.78..0.82).contains(&wasted), "{wasted}");
    Ok(())
}

#[test]
fn a_deleted_key_counts_until_compaction_drops_it() -> TestResult {
    let (_dir, db) = open(inline())?;
    assert_eq!(db.estimate_stored_keys(), 0);
    (0..10).try_for_each(|i| db.put(key(i), ""))?;
    db.flush()?;
    (0..4).try_for_each(|i| db.delete(key(i)))?;
    db.put(key(10), "")?;
    assert_eq!(db.estimate_stored_keys(), 11);
    db.compact_all()?;
    assert_eq!((db.estimate_stored_keys(), db.stats().overwritten_bytes), (7, 0));
    assert!(db.stats().file_bytes() < 400, "a small table's sketch is sparse");
    Ok(())
}
