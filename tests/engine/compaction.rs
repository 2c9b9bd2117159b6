//! The tree's shape, what compaction drops, and what it costs.

use siftdb::{Compaction, Compression, Db, Options};

use crate::support::{TestResult, files, inline, key, open, scattered};

fn small() -> Options {
    inline().write_buffer_size(16 << 10).compression(Compression::None)
}

fn fill(db: &Db, numbers: impl IntoIterator<Item = u64>) -> TestResult {
    Ok(numbers.into_iter().try_for_each(|i| db.put(key(i), [1; 100]))?)
}

fn levels(db: &Db) -> Vec<u8> {
    db.stats().runs.iter().map(|run| run.level).collect()
}

fn entries(db: &Db) -> u64 {
    db.stats().runs.iter().map(|run| run.entries).sum()
}

#[test]
fn leveling_keeps_one_run_in_each_deeper_level() -> TestResult {
    let (dir, db) = open(small())?;
    fill(&db, scattered(40_000))?;
    db.wait_for_compactions()?;
    let deeper: Vec<u8> = levels(&db).into_iter().filter(|&level| level > 0).collect();
    assert_eq!(deeper, [1, 2, 3]);
    let tables: u64 = db.stats().runs.iter().map(|run| run.tables).sum();
    assert_eq!(files(dir.path(), ".sst")?.len() as u64, tables, "obsolete tables are removed");
    assert_eq!(files(dir.path(), ".log")?.len(), 1, "obsolete logs are removed");
    Ok(())
}

#[test]
fn tiering_counts_flushes_in_base_runs_per_level() -> TestResult {
    let (_dir, db) = open(small().compaction(Compaction::Tiered { runs_per_level: 3 }))?;
    for flush in 0..9 + 2 * 3 + 1 {
        fill(&db, (0..20).map(|i| 100 * i + flush))?;
        db.flush()?;
    }
    assert_eq!(levels(&db), [0, 1, 1, 2]);
    Ok(())
}

#[test]
fn manual_compaction_merges_nothing_automatically_and_never_stalls() -> TestResult {
    let (_dir, db) = open(small().compaction(Compaction::Manual))?;
    fill(&db, scattered(5000))?;
    db.wait_for_compactions()?;
    assert!(levels(&db).len() > 40 && db.stats().compactions == 0);
    db.compact_all()?;
    assert_eq!((levels(&db), entries(&db)), (vec![1], 5000));
    Ok(())
}

#[test]
fn keys_written_in_order_are_moved_and_not_rewritten() -> TestResult {
    let (_dir, db) = open(small())?;
    fill(&db, 0..20_000)?;
    db.wait_for_compactions()?;
    assert!(levels(&db).contains(&2));
    assert_eq!(db.stats().bytes_compacted, 0);
    Ok(())
}

#[test]
fn tiny_flushes_leave_few_tables_and_do_not_rewrite_the_large_ones() -> TestResult {
    let (dir, db) = open(inline().compression(Compression::None))?;
    fill(&db, (0..40_000).map(|i| 2 * i))?;
    db.compact_all()?;
    let before = db.stats();
    for i in scattered(300) {
        fill(&db, [266 * i + 1])?;
        db.flush()?;
        db.wait_for_compactions()?;
    }
    assert!(files(dir.path(), ".sst")?.len() < 10);
    assert!(db.stats().bytes_compacted - before.bytes_compacted < before.file_bytes() / 4);
    Ok(())
}

#[test]
fn old_versions_stay_for_a_snapshot_and_are_dropped_after_it() -> TestResult {
    let (_dir, db) = open(small())?;
    fill(&db, 0..1000)?;
    let snapshot = db.snapshot();
    (0..1000).try_for_each(|i| db.delete(key(i)))?;
    db.compact_all()?;
    assert_eq!((entries(&db), snapshot.iter().count(), db.iter().count()), (2000, 1000, 0));
    drop(snapshot);
    db.wait_for_compactions()?;
    assert_eq!(entries(&db), 0);
    Ok(())
}

#[test]
fn a_key_whose_versions_outgrow_a_table_is_right_in_every_snapshot() -> TestResult {
    let (_dir, db) = open(small())?;
    let mut snapshots = Vec::new();
    for version in 0..2000 {
        db.put(key(500), key(version).repeat(5))?;
        fill(&db, [version % 500, 501 + version % 500])?;
        snapshots.push(db.snapshot());
        if version % 300 == 0 {
            db.compact_range(key(version / 2)..key(version / 2 + 50))?;
        }
    }
    db.compact_range(key(500)..=key(500))?;
    for (version, snapshot) in (0..).zip(snapshots) {
        let expected = Some(key(version).repeat(5));
        let only = || snapshot.range(key(500)..=key(500));
        assert_eq!(snapshot.get(key(500))?.map(Vec::from), expected);
        assert_eq!(only().next().transpose()?.map(|(_, value)| value.into()), expected);
        assert_eq!(only().next_back().transpose()?.map(|(_, value)| value.into()), expected);
    }
    Ok(())
}

#[test]
fn overwrites_do_not_grow_a_tiered_tree() -> TestResult {
    let (_dir, db) = open(small().compaction(Compaction::Tiered { runs_per_level: 8 }))?;
    for _ in 0..40 {
        fill(&db, scattered(500))?;
        assert!(entries(&db) < 5 * 500);
    }
    Ok(())
}

#[test]
fn no_deleted_key_returns_while_the_tree_shrinks_and_regrows() -> TestResult {
    let (_dir, db) = open(small())?;
    for round in 0..4 {
        let own = |count| scattered(count).into_iter().map(move |i| 4 * i + round);
        fill(&db, own(6000))?;
        for (done, i) in own(6000).enumerate() {
            db.delete(key(i))?;
            if done % 1000 == 0 {
                db.flush()?;
                db.wait_for_compactions()?;
            }
        }
        assert_eq!(db.iter().count(), 0, "in round {round}");
    }
    Ok(())
}

#[test]
fn a_table_is_removed_only_after_its_last_reader() -> TestResult {
    let (dir, db) = open(small())?;
    fill(&db, 0..10)?;
    db.flush()?;
    let entries = db.iter();
    db.compact_all()?;
    assert_eq!(files(dir.path(), ".sst")?.len(), 2);
    assert_eq!(entries.count(), 10);
    db.wait_for_compactions()?;
    assert_eq!(files(dir.path(), ".sst")?.len(), 1);
    Ok(())
}
