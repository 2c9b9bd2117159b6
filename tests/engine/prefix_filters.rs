//! Prefix filters save reads through every interface, and never change a result.

use std::collections::HashMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeBounds;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use siftdb::{
    Compaction, Db, ErrorKind, Filter, Iter, KeyspaceOptions, Options, PrefixExtractor, ReadStats,
};

use crate::allocator::count_allocations;
use crate::support::{TestResult, inline, keys, kind_of, scattered, simulated, with_disk};

const SLASH: PrefixExtractor = PrefixExtractor::Delimiter { byte: b'/', count: 1 };

/// Every flush adds a run.
pub fn create_options(extractor: PrefixExtractor) -> Options {
    inline().compaction(Compaction::Manual).prefix_extractor(extractor)
}

/// Six bytes, which end with a slash.
pub fn format_prefix(number: u64) -> String {
    format!("{number:05}/")
}

/// Writes `run_count` runs, each with one key for every even prefix below 4,000.
pub fn write_runs(db: &Db, run_count: u64) -> TestResult {
    for run_index in 0..run_count {
        for half in 0..2000 {
            db.put(format!("{}{run_index}", format_prefix(2 * half)), "value")?;
        }
        db.flush()?;
    }
    Ok(())
}

pub fn measure_cost<T>(db: &Db, read: impl FnOnce() -> T) -> (T, ReadStats) {
    let before = db.stats().reads;
    (read(), db.stats().reads - before)
}

/// The 1,999 prefixes between those of [`write_runs`].
fn list_empty_prefixes() -> impl Iterator<Item = String> {
    (1..3998).step_by(2).map(format_prefix)
}

fn count_cursor_entries(iterator: Iter, target: &str) -> usize {
    let (mut cursor, mut entry_count) = (iterator.into_cursor(), 0);
    cursor.seek(target).expect("no error");
    while cursor.current().is_some() {
        entry_count += 1;
        cursor.move_next().expect("no error");
    }
    entry_count
}

#[test]
fn every_interface_skips_tables_under_any_point_filter() -> TestResult {
    let settings = [
        (Filter::None, PrefixExtractor::FixedLength(6)),
        (Filter::binary_fuse(8), SLASH),
        (Filter::leveldb(10), SLASH),
    ];
    for (filter, extractor) in settings {
        let (_disk, db) = simulated(create_options(extractor).filter(filter))?;
        write_runs(&db, 3)?;
        let (keyspace, snapshot, transaction) = (db.default_keyspace(), db.snapshot(), db.begin());
        let scans: [&dyn Fn(&str) -> usize; 8] = [
            &|prefix| db.prefix(prefix).count(),
            &|prefix| keyspace.prefix(prefix).rev().count(),
            &|prefix| snapshot.prefix(prefix).count(),
            &|prefix| transaction.prefix(prefix).rev().count(),
            &|prefix| db.range(format!("{prefix}0")..=format!("{prefix}2")).count(),
            &|prefix| snapshot.range(format!("{prefix}0")..format!("{prefix}3")).rev().count(),
            &|prefix| count_cursor_entries(db.prefix(prefix), ""),
            &|prefix| count_cursor_entries(transaction.prefix(prefix), prefix),
        ];
        for scan in scans {
            let (entry_count, cost) =
                measure_cost(&db, || list_empty_prefixes().map(|p| scan(&p)).sum::<usize>());
            assert_eq!((entry_count, cost.prefix_filters_probed), (0, 3 * 1999));
            let pass_count = cost.prefix_filters_probed - cost.prefix_filter_rejections;
            assert!(pass_count > 0 && cost.prefix_false_positives == pass_count, "{cost:?}");
            assert!(cost.blocks_read <= cost.prefix_filters_probed / 50, "{cost:?}");

            let present_prefixes = (2..3998).step_by(2).map(format_prefix);
            let (are_complete, cost) =
                measure_cost(&db, || present_prefixes.into_iter().all(|p| scan(&p) == 3));
            assert!(are_complete && cost.prefix_filters_probed == 3 * 1998);
            assert_eq!((cost.prefix_filter_rejections, cost.prefix_false_positives), (0, 0));
        }
    }
    Ok(())
}

#[test]
fn an_empty_range_within_a_present_prefix_is_not_a_false_positive() -> TestResult {
    let (_disk, db) = simulated(create_options(SLASH))?;
    write_runs(&db, 1)?;
    let ((), cost) = measure_cost(&db, || {
        for prefix in (2..3998).step_by(2).map(format_prefix) {
            for (start, end) in [("!", "#"), ("x", "y")] {
                let range = format!("{prefix}{start}")..format!("{prefix}{end}");
                assert_eq!(db.range(range.clone()).count() + db.range(range).rev().count(), 0);
            }
        }
    });
    assert_eq!((cost.prefix_filters_probed, cost.prefix_false_positives), (4 * 1998, 0));
    Ok(())
}

#[test]
fn a_filter_is_probed_only_if_all_keys_in_the_bounds_have_one_prefix() -> TestResult {
    let stored_keys = ["", "a", "m", "m/", "m/1", "m/1/x", "m0", "mm", "n", "z", "zz/"];
    type Case = (Bound<&'static str>, Bound<&'static str>, bool, bool);
    // The bounds, and whether they are within one prefix under each of the two extractors.
    let cases: [Case; 11] = [
        (Included("m/"), Excluded("m0"), true, true),
        (Included("m/"), Included("m0"), false, false),
        (Included("m/"), Excluded("m0\0"), false, false),
        (Excluded("m/"), Included("m/1"), true, true),
        (Included("m/1"), Excluded("m/2"), true, true),
        (Included("m.z"), Excluded("m0"), false, false),
        (Included("m"), Excluded("n"), false, false),
        (Included("m"), Included("m"), false, false),
        (Included("mm"), Excluded("mn"), true, false),
        (Included("m/"), Unbounded, false, false),
        (Unbounded, Excluded("m0"), false, false),
    ];
    for extractor in [PrefixExtractor::FixedLength(2), SLASH] {
        let (_disk, db) = simulated(create_options(extractor))?;
        stored_keys.iter().try_for_each(|key| db.put(key, ""))?;
        for is_flushed in [false, true] {
            for (start, end, is_fixed_prefix, is_delimited_prefix) in cases {
                let is_probed =
                    if extractor == SLASH { is_delimited_prefix } else { is_fixed_prefix };
                let (actual, cost) = measure_cost(&db, || keys(db.range((start, end))));
                let mut expected = stored_keys.to_vec();
                expected.retain(|key| RangeBounds::<str>::contains(&(start, end), *key));
                assert_eq!(actual?, expected);
                let expected_count = u64::from(is_probed && is_flushed);
                assert_eq!(cost.prefix_filters_probed, expected_count, "{start:?} {end:?}");
            }
            db.flush()?;
        }
    }
    Ok(())
}

#[test]
fn a_prefix_of_many_blocks_is_complete_from_any_first_seek() -> TestResult {
    let (_disk, db) = simulated(create_options(SLASH))?;
    let format_key =
        |prefix_number, index: usize| format!("{}{index:03}", format_prefix(prefix_number));
    for first_index in [0, 1] {
        for (prefix_number, index) in (0..3)
            .flat_map(|number| (first_index..200).step_by(2).map(move |index| (number, index)))
        {
            db.put(format_key(prefix_number, index), [0; 100])?;
        }
        db.flush()?;
    }
    // Each iterator's creation predicts the block of its lower bound, which its first seek may not use.
    let (prefix, last_key) = (format_prefix(1), format_key(1, 199));
    for index in 0..200 {
        let key = format_key(1, index);
        assert_eq!(count_cursor_entries(db.prefix(&prefix), &key), 200 - index);
        assert_eq!(db.range(&key..=&last_key).count(), 200 - index);
        assert_eq!(db.range(&key..=&last_key).rev().count(), 200 - index);
        assert_eq!(db.range((Excluded(&key), Included(&last_key))).count(), 199 - index);
    }
    Ok(())
}

#[test]
fn prefixes_that_end_in_0xff_are_filtered() -> TestResult {
    let (_disk, db) = simulated(create_options(PrefixExtractor::FixedLength(2)))?;
    let stored_keys: [&[u8]; 6] = [b"\0", b"a\xff\xff", b"b", b"c", b"\xff", b"\xff\xff\x01"];
    stored_keys.iter().try_for_each(|key| db.put(key, ""))?;
    db.flush()?;
    let count_entries_and_probes = |start: &[u8], end: Bound<&[u8]>| {
        let (entry_count, cost) = measure_cost(&db, || db.range((Included(start), end)).count());
        assert_eq!(db.range((Included(start), end)).rev().count(), entry_count);
        (entry_count, cost.prefix_filters_probed)
    };
    assert_eq!(count_entries_and_probes(b"a\xff", Excluded(b"b")), (1, 1));
    assert_eq!(count_entries_and_probes(b"b\xff", Excluded(b"c")), (0, 1));
    assert_eq!(count_entries_and_probes(b"b\xff", Included(b"c")), (1, 0));
    // The key "c" is too short to have a prefix, and precedes this end.
    assert_eq!(count_entries_and_probes(b"b\xff", Excluded(b"c\0")), (1, 0));
    assert_eq!(count_entries_and_probes(b"\xff\xfe", Unbounded), (1, 0));
    assert_eq!(count_entries_and_probes(b"\xff\xff", Unbounded).0, 1);
    Ok(())
}

#[test]
fn tombstones_of_filtered_sources_still_apply() -> TestResult {
    let (_disk, db) = simulated(create_options(SLASH))?;
    ["b/1", "c/1", "d/1"].iter().try_for_each(|key| db.put(key, ""))?;
    db.flush()?;
    let snapshot = db.snapshot();
    ["a/1", "z/1"].iter().try_for_each(|key| db.put(key, ""))?;
    db.delete("b/1")?;
    db.delete_prefix("c/")?;
    for expected_rejections in [0, 1] {
        assert_eq!(db.prefix("b/").count(), 0);
        let (entry_count, cost) = measure_cost(&db, || db.prefix("c/").count());
        assert_eq!((entry_count, cost.prefix_filter_rejections), (0, expected_rejections));
        for prefix in ["b/", "c/", "d/"] {
            assert_eq!(snapshot.prefix(prefix).count(), 1);
        }
        db.flush()?;
    }
    Ok(())
}

#[test]
fn each_table_is_probed_under_its_own_extractor() -> TestResult {
    let (disk, mut db) = simulated(create_options(PrefixExtractor::None))?;
    for extractor in [PrefixExtractor::FixedLength(5), PrefixExtractor::FixedLength(7), SLASH] {
        write_runs(&db, 1)?;
        db.close()?;
        db = Db::open_with("/db", with_disk(&disk, create_options(extractor)))?;
    }
    write_runs(&db, 1)?;
    db.configure(KeyspaceOptions::default().prefix_extractor(PrefixExtractor::None))?;
    for (prefix, expected) in
        [("0010", (5, 0)), ("00100", (1, 1)), ("00100/", (1, 2)), ("00100/0", (1, 3))]
    {
        let (entry_count, cost) = measure_cost(&db, || db.prefix(prefix).count());
        assert_eq!((entry_count, cost.prefix_filters_probed), expected, "{prefix}");
    }
    db.compact_all()?;
    assert_eq!(db.stats().prefix_filter_bytes(), 0);
    Ok(())
}

#[test]
fn compactions_bulk_loads_and_repairs_write_prefix_filters() -> TestResult {
    let (disk, db) = simulated(create_options(PrefixExtractor::None))?;
    write_runs(&db, 1)?;
    db.configure(KeyspaceOptions::default().prefix_extractor(SLASH))?;
    db.compact_all()?;
    let mut load = db.keyspace("loaded")?.bulk_load()?;
    scattered(2000).into_iter().try_for_each(|half| load.put(format_prefix(2 * half), ""))?;
    load.finish()?;
    db.close()?;
    siftdb::repair("/db", "/repaired", &with_disk(&disk, inline()))?;
    for path in ["/db", "/repaired"] {
        let db = Db::open_with(path, with_disk(&disk, inline().read_only(true)))?;
        for keyspace in [db.default_keyspace(), db.keyspace("loaded")?] {
            // 2,000 prefixes at 12 bits each, in whole cache lines.
            assert_eq!(keyspace.stats().prefix_filter_bytes(), 3008);
            assert_eq!(keyspace.stats().prefix_extractor, SLASH);
            let (entry_count, cost) = measure_cost(&db, || keyspace.prefix("00101/").count());
            assert_eq!((entry_count, cost.prefix_filter_rejections), (0, 1));
        }
    }
    Ok(())
}

#[test]
fn an_iterator_loads_its_filters_only_when_it_is_advanced() -> TestResult {
    let (disk, db) = simulated(create_options(SLASH))?;
    write_runs(&db, 2)?;
    db.close()?;
    let db = Db::open_with("/db", with_disk(&disk, inline()))?;
    let operation_count = std::sync::Arc::new(AtomicU64::new(0));
    let counter = operation_count.clone();
    disk.observe(move |_, _, _| {
        counter.fetch_add(1, Ordering::Relaxed);
        None
    });
    let mut iterator = db.prefix("00101/");
    assert_eq!(operation_count.load(Ordering::Relaxed), 0);
    assert!(iterator.next().is_none());
    let cost = db.stats().reads;
    assert_eq!((cost.prefix_filters_probed, cost.prefix_filter_rejections), (2, 2));
    assert_eq!(cost.blocks_read, 0);
    Ok(())
}

#[test]
fn scans_are_complete_while_a_compaction_trims_tables() -> TestResult {
    let options = create_options(SLASH).background(siftdb::Background::Stepped);
    let (disk, db) = simulated(options.write_buffer_size(4 << 10))?;
    // Runs of many tables with different boundaries, so that each job ends inside some.
    for run_index in 0..5 {
        let (mut load, value) = (db.bulk_load()?, vec![1; 20 + 17 * run_index as usize]);
        for number in (run_index..6000).step_by(5) {
            load.put(format!("{}{:02}", format_prefix(2 * (number / 30)), number % 30), &value)?;
        }
        load.finish()?;
    }
    db.configure(KeyspaceOptions::default().compaction(Compaction::Leveled))?;
    let (mut first_keys, mut has_trimmed_table) = (HashMap::new(), false);
    for _ in 0..30 {
        for table in db.layout()?.runs.into_iter().flat_map(|run| run.tables) {
            let earlier_first_key = first_keys.insert(table.file, table.smallest.clone());
            has_trimmed_table |= earlier_first_key.is_some_and(|key| key != table.smallest);
        }
        for number in (0..400).step_by(3) {
            let (prefix, expected_count) = (format_prefix(number), 30 * (1 - number as usize % 2));
            assert_eq!(db.prefix(&prefix).count(), expected_count);
            assert_eq!(db.prefix(&prefix).rev().count(), expected_count);
        }
        db.step()?;
    }
    assert!(has_trimmed_table);
    assert!(db.stats().reads.prefix_filter_rejections > 0);
    assert!(siftdb::verify("/db", &with_disk(&disk, inline()))?.damage.is_empty());
    Ok(())
}

#[test]
fn a_rejected_prefix_allocates_nothing_and_leaves_the_memtable_unsorted() -> TestResult {
    let (disk, db) = simulated(create_options(PrefixExtractor::FixedLength(3)))?;
    db.configure(KeyspaceOptions::default().prefix_extractor(SLASH))?;
    write_runs(&db, 2)?;
    (0..5000).try_for_each(|half| db.put(format_prefix(2 * half), ""))?;
    let recovered = Db::open_with("/db", with_disk(&disk.after_kill(), inline().read_only(true)))?;
    for db in [db, recovered] {
        db.get("00100/1")?;
        db.get("00100/0")?;
        let (entry_count, first_scan) = count_allocations(|| db.prefix("00101/").count());
        // The recovered memtable's filter takes under 2 bytes a key, where a sort takes 16.
        assert!(entry_count == 0 && first_scan.bytes < 2 * 5000, "{}", first_scan.bytes);
        let (entry_count, later_scans) = count_allocations(|| {
            db.prefix("00101/").count() + db.range("00101/a".."00101/b").rev().count()
        });
        assert_eq!((entry_count, later_scans.count), (0, 0));
        assert_eq!(db.prefix("00100/").count(), 3);
    }
    Ok(())
}

#[test]
fn a_memtable_serves_more_extractors_than_it_has_filters() -> TestResult {
    let (_disk, db) = simulated(inline())?;
    let other = db.keyspace("other")?;
    for len in 1..=12 {
        let extractor = PrefixExtractor::FixedLength(len);
        db.configure(KeyspaceOptions::default().prefix_extractor(extractor))?;
        let key = [len as u8; 12];
        other.put(key, "")?;
        assert_eq!(db.prefix(&key[..len]).count(), 0);
        db.put(key, "")?;
        assert!((1..=len).all(|byte| db.prefix(vec![byte as u8; len]).count() == 1));
    }
    Ok(())
}

#[test]
fn concurrent_readers_find_every_acknowledged_prefix() -> TestResult {
    let options = Options::default().prefix_extractor(SLASH).write_buffer_size(64 << 10);
    let (_disk, db) = simulated(options)?;
    let (written_count, is_finished) = (AtomicU64::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !is_finished.load(Ordering::Acquire) {
                    if let Some(newest) = written_count.load(Ordering::Acquire).checked_sub(1) {
                        assert_eq!(db.prefix(format_prefix(newest)).count(), 1);
                        assert_eq!(db.prefix(format_prefix(newest / 2)).count(), 1);
                    }
                }
            });
        }
        let result = (0..20_000).try_for_each(|number| {
            db.put(format_prefix(number), "")?;
            written_count.store(number + 1, Ordering::Release);
            let extractor = [SLASH, PrefixExtractor::FixedLength(5)][number as usize / 300 % 2];
            db.configure(KeyspaceOptions::default().prefix_extractor(extractor))
        });
        is_finished.store(true, Ordering::Release);
        Ok(result?)
    })
}

#[test]
fn a_transaction_sees_its_own_writes_and_conflicts_in_a_rejected_prefix() -> TestResult {
    let (_disk, db) = simulated(create_options(SLASH))?;
    write_runs(&db, 1)?;
    let transaction = db.begin();
    transaction.put("00101/own", "")?;
    let (entry_counts, cost) =
        measure_cost(&db, || ["00101/", "00103/"].map(|p| transaction.prefix(p).count()));
    assert_eq!((entry_counts, cost.prefix_filter_rejections), ([1, 0], 2));
    db.put("00103/other", "")?;
    assert_eq!(kind_of(transaction.commit()), Some(ErrorKind::Conflict));
    Ok(())
}
