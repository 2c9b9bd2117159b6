//! Memory, files and work stay bounded by the options and the live data.

use siftdb::fs::{FileSystem, OsFileSystem, ReadMode};
use siftdb::{Batch, Compression, Db, ErrorKind, MAX_BATCH_BYTES, MAX_VALUE_BYTES};

use crate::allocator::peak_heap;
use crate::damage::{files, read};
use crate::support::{
    TestResult, inline, key, kind_of, leave_idle, open, scattered, scratch_dir, simulated, stepped,
};

#[test]
fn the_heap_keeps_to_its_formula_while_the_data_grows_a_hundredfold() -> TestResult {
    const BUFFER: usize = 100 << 10;
    const CACHE: usize = 256 << 10;
    for count in [5_000, 500_000] {
        let (outcome, heap) = peak_heap(|| {
            let (_dir, db) = open(inline().write_buffer_size(BUFFER).cache_size(CACHE))?;
            let nth = |i: u64| key(i * 7919 % count);
            (0..count).try_for_each(|i| db.put(nth(i), [0; 50]))?;
            (0..count).step_by(10).try_for_each(|i| db.get(nth(i)).map(drop))?;
            db.wait_for_compactions()?;
            assert_eq!(db.iter().count() as u64, count);
            TestResult::Ok(db.stats().runs.iter().map(|run| run.tables as usize).sum::<usize>())
        });
        // The formula in docs/reference.md, with one job at a time.
        let allowed = 3 * BUFFER + CACHE + 8 * count as usize + 1024 * outcome? + 4 * BUFFER;
        assert!(heap <= allowed, "{heap} bytes for {count} keys, against {allowed}");
    }
    Ok(())
}

fn churn_a_queue(live: u64, total: u64, buffer: usize) -> TestResult {
    let dir = tempfile::tempdir()?;
    let db = Db::open_with(
        dir.path(),
        stepped().write_buffer_size(buffer).compression(Compression::None),
    )?;
    for i in 0..total {
        db.put(key(i), [1; 2000])?;
        db.delete(key(i.wrapping_sub(live)))?;
    }
    (total - live..total).try_for_each(|i| db.delete(key(i)))?;
    let on_disk = || {
        crate::support::files(dir.path(), "")?
            .iter()
            .map(|path| Ok(path.metadata()?.len()))
            .sum::<TestResult<u64>>()
    };
    assert!(on_disk()? > 2000 * live);
    leave_idle(&db)?;
    // The manifest log may hold 8 KiB of edits beyond the live state.
    assert!(on_disk()? < 10 << 10, "{} bytes are left", on_disk()?);
    Ok(())
}

#[test]
fn the_space_of_an_emptied_queue_is_reclaimed_automatically() -> TestResult {
    churn_a_queue(1000, 20_000, 1 << 20)
}

#[test]
#[ignore = "the long version"]
fn the_space_of_a_40_mb_queue_comes_back_after_2_gb_of_churn() -> TestResult {
    churn_a_queue(20_000, 1_000_000, 64 << 20)
}

fn blocks_read_by(db: &Db, read: impl FnOnce()) -> u64 {
    let before = db.stats().reads;
    read();
    (db.stats().reads - before).blocks_read
}

#[test]
fn the_cost_of_tombstones_falls_by_itself_and_a_bounded_scan_stops_at_its_bound() -> TestResult {
    let (_disk, db) = simulated(stepped().write_buffer_size(1 << 20))?;
    (0..100_010).try_for_each(|i| db.put(key(i), ""))?;
    db.compact_all()?;
    (0..100_000).try_for_each(|i| db.delete(key(i)))?;
    let first_key = || assert!(db.iter().next().is_some());
    assert!(blocks_read_by(&db, first_key) > 500);
    assert!(blocks_read_by(&db, || assert_eq!(db.range(..key(10)).count(), 0)) < 10);
    leave_idle(&db)?;
    assert!(blocks_read_by(&db, first_key) < 10);
    Ok(())
}

#[test]
fn the_manifest_follows_the_live_files_through_twenty_thousand_flushes() -> TestResult {
    let (disk, db) = simulated(inline().write_buffer_size(4 << 10))?;
    for i in 0..20_000 {
        db.put(key(i % 50), "")?;
        db.flush()?;
    }
    let mut manifest_bytes = 0;
    for path in files(&disk)?.iter().filter(|path| path.to_string_lossy().contains("MANIFEST")) {
        manifest_bytes += read(&disk, path)?.len();
    }
    assert!(manifest_bytes < 12 << 10 && files(&disk)?.len() < 16);
    Ok(())
}

#[test]
fn an_idle_keyspace_does_not_pin_the_log() -> TestResult {
    let (disk, db) = simulated(stepped().write_buffer_size(16 << 10))?;
    db.keyspace("idle")?.put("only", "write")?;
    (0..20_000).try_for_each(|i| db.put(key(i), [0; 50]))?;
    assert!(
        files(&disk)?.iter().filter(|path| path.extension() == Some("log".as_ref())).count() <= 4
    );
    assert!(db.keyspace("idle")?.contains_key("only")?);
    Ok(())
}

#[test]
fn many_reads_and_a_trickle_of_writes_cause_little_compaction() -> TestResult {
    let (_disk, db) =
        simulated(stepped().write_buffer_size(32 << 10).compression(Compression::None))?;
    scattered(20_000).into_iter().try_for_each(|i| db.put(key(i), [0; 100]))?;
    leave_idle(&db)?;
    let before = db.stats().bytes_compacted;
    for i in scattered(1000) {
        db.put(key(20 * i), [1; 100])?;
        db.get_many((0..100).map(|j| key(i * j)))?;
        db.step()?;
    }
    assert!(db.stats().bytes_compacted - before <= 20 * 1000 * 111);
    Ok(())
}

#[test]
#[ignore = "the long version: it takes some 8 GB of memory"]
fn the_largest_value_and_batch_round_trip_and_one_byte_more_is_refused() -> TestResult {
    let dir = tempfile::tempdir()?;
    let (db, value) = (Db::open(dir.path())?, vec![7; MAX_VALUE_BYTES]);
    // A kind, two lengths and a key of one byte.
    let rest = MAX_BATCH_BYTES - MAX_VALUE_BYTES - 2 * 8;
    let mut batch = Batch::new();
    batch.put("a", &value).put("b", &value[..rest + 1]);
    assert_eq!(kind_of(db.write(&batch)), Some(ErrorKind::InvalidInput));
    batch.clear();
    assert_eq!(batch.put("a", &value).put("b", &value[..rest]).size_bytes(), MAX_BATCH_BYTES);
    db.write(&batch)?;
    drop((batch, db));
    let db = Db::open(dir.path())?;
    assert!(db.get("a")?.is_some_and(|found| *found == *value));
    assert!(db.get("b")?.is_some_and(|found| *found == value[..rest]));
    Ok(())
}

/// Run on each platform, this shows that its own rules for syncing, locking and renaming are met.
#[test]
fn the_real_file_system_keeps_the_traits_contract() -> TestResult {
    let root = scratch_dir();
    let (fs, dir) = (OsFileSystem, root.path().join("new/nested"));
    fs.create_dir(&dir)?;
    let lock = fs.lock(&dir.join("lock"))?;
    assert_eq!(
        fs.lock(&dir.join("lock")).err().map(|error| error.kind()),
        Some(std::io::ErrorKind::WouldBlock)
    );
    drop(lock);
    for contents in [b"old", b"new"] {
        let mut file = fs.create(&dir.join("next"))?;
        file.append(contents)?;
        file.syncer().sync()?;
        drop(file);
        assert!(fs.create(&dir.join("next")).is_err());
        fs.rename(&dir.join("next"), &dir.join("current"))?;
        fs.sync_dir(&dir)?;
    }
    for mode in [ReadMode::Mapped, ReadMode::Positional] {
        assert_eq!(fs.open(&dir.join("current"), mode)?.read(1..3)?, b"ew"[..]);
    }
    Ok(())
}

#[test]
fn a_table_that_keeps_being_read_stays_decompressed_only_if_the_cache_could_hold_it() -> TestResult
{
    for (cache_bytes, hit_shares) in
        [(16 << 20, 0.95..1.0), (5 << 20, 0.4..0.7), (3 << 20, 0.0..0.01), (0, 0.0..0.001)]
    {
        let (_disk, db) = crate::support::simulated(inline().cache_size(cache_bytes))?;
        let value =
            |number: u64| key(number).repeat(if number.is_multiple_of(1000) { 200 } else { 10 });
        (0..40_000).try_for_each(|number| db.put(key(number), value(number)))?;
        db.flush()?;
        let mut before = db.stats().reads;
        for _pass in 0..3 {
            before = db.stats().reads;
            assert!(
                crate::support::pairs(db.iter())?
                    .into_iter()
                    .eq((0..40_000).map(|n| (key(n), value(n))))
            );
        }
        let last = db.stats().reads - before;
        assert!(
            hit_shares.contains(&(last.cache_hits as f64 / last.blocks_read as f64)),
            "{last:?}"
        );
        for number in (0..40_000).step_by(125) {
            assert_eq!(db.get(key(number))?.as_deref(), Some(&value(number)[..]));
        }
    }
    Ok(())
}

#[test]
fn a_large_value_is_checked_and_copied_once_and_outlives_its_table() -> TestResult {
    for (compression, cache_bytes, scan_hits) in [
        (Compression::None, 1 << 30, 40),
        (Compression::Lz4, 1 << 30, 40),
        (Compression::None, 2 << 20, 0),
    ] {
        let (_dir, db) = open(
            inline().min_blob_size(usize::MAX).compression(compression).cache_size(cache_bytes),
        )?;
        let value = |number: u64| -> Vec<u8> {
            let mut rng = fastrand::Rng::with_seed(number);
            (0..60_000).map(|at| if at < 30_000 { rng.u8(..) } else { 0 }).collect()
        };
        (0..40).try_for_each(|number| db.put(key(number), value(number)))?;
        db.flush()?;
        let [first, second] = [db.get(key(7))?.ok_or("lost")?, db.get(key(7))?.ok_or("lost")?];
        assert_eq!(first.as_ptr(), second.as_ptr());

        let mut before = db.stats().reads;
        for _pass in 0..2 {
            before = db.stats().reads;
            assert!(
                crate::support::pairs(db.iter())?
                    .into_iter()
                    .eq((0..40).map(|n| (key(n), value(n))))
            );
        }
        assert_eq!((db.stats().reads - before).cache_hits, scan_hits);
        db.delete_range(..)?;
        db.compact_all()?;
        db.close()?;
        assert!(first == value(7) && [first, second].map(Vec::from) == [value(7), value(7)]);
    }
    Ok(())
}
