//! `Compression::Zstd` with files that are large enough for dictionaries. The model, crash and fault
//! tests cover it with small ones.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use siftdb::fs::{Fault, ReadMode, SimulatedDisk};
use siftdb::{Compression, Db, KeyspaceOptions, Options};

use crate::blobs::{count_job_bytes, list_blob_files, measure_directory_bytes};
use crate::compression::excerpt;
use crate::damage;
use crate::support::{
    Contents, TestResult, contents, inline, key, leave_idle, scattered, simulated, stepped,
    with_disk,
};

/// Dictionaries then have 4 KiB, which holds all the text that `excerpt` draws from.
const WRITE_BUFFER_BYTES: usize = 1 << 20;
const KEY_COUNT: u64 = 4000;
const MIN_BLOB_BYTES: usize = 300;

/// Even indexes have values for tables, and odd ones for blob files.
fn create_value(index: u64) -> Vec<u8> {
    (0..1 + index % 2 * 3).flat_map(|part| excerpt(4 * index + part)).collect()
}

fn create_contents(indexes: impl Iterator<Item = u64>) -> Contents {
    indexes.map(|index| ((String::new(), key(index)), create_value(index))).collect()
}

fn create_options(compression: Compression) -> Options {
    stepped()
        .write_buffer_size(WRITE_BUFFER_BYTES)
        .min_blob_size(MIN_BLOB_BYTES)
        .compression(compression)
}

fn open_filled(compression: Compression) -> TestResult<(SimulatedDisk, Db)> {
    let (disk, db) = simulated(create_options(compression))?;
    scattered(KEY_COUNT)
        .into_iter()
        .try_for_each(|index| db.put(key(index), create_value(index)))?;
    db.flush()?;
    Ok((disk, db))
}

/// A closed database of one table and one blob file, each with a dictionary.
pub fn create_small_sample() -> TestResult<SimulatedDisk> {
    let (disk, db) = simulated(create_options(Compression::Zstd).write_buffer_size(64 << 10))?;
    let create_line =
        |index: u64| format!("<li><a href=\"/pages/{index}.html\">Page {}</a></li>", index * index);
    for index in 0..240 {
        let line_count = if index % 8 == 0 { 8 } else { 1 };
        db.put(key(index), (index..index + line_count).map(create_line).collect::<String>())?;
    }
    db.flush()?;
    db.close()?;
    Ok(disk)
}

#[test]
fn dictionaries_shrink_tables_and_blob_files_which_read_back_in_every_mode() -> TestResult {
    let [(_, lz4), (disk, zstd)] =
        [open_filled(Compression::Lz4)?, open_filled(Compression::Zstd)?];
    // Without a dictionary, these letters take 59% of their size at best.
    let blob_value_bytes = KEY_COUNT / 2 * create_value(1).len() as u64;
    assert!(zstd.stats().blob_bytes() < blob_value_bytes / 3, "{}", zstd.stats().blob_bytes());
    assert!(zstd.stats().file_bytes() < lz4.stats().file_bytes() / 10 * 9);
    assert_eq!(zstd.stats().blob_garbage_bytes, 0);
    zstd.close()?;

    let expected = create_contents(0..KEY_COUNT);
    for (read_mode, cache_bytes) in
        [(ReadMode::Mapped, 0), (ReadMode::Mapped, 64 << 20), (ReadMode::Positional, 64 << 10)]
    {
        let options = inline().read_only(true).read_mode(read_mode).cache_size(cache_bytes);
        let db = Db::open_with("/db", with_disk(&disk, options))?;
        assert_eq!((db.stats().compression, db.stats().blob_garbage_bytes), (Compression::Zstd, 0));
        for ((_, key), expected_value) in &expected {
            assert!(db.get(key)?.is_some_and(|value| value == *expected_value));
        }
        assert!(contents(&db)? == expected);
    }
    assert!(siftdb::verify("/db", &damage::options(&disk))?.damage.is_empty());
    assert!(damage::repaired(&disk)?.1 == expected);
    Ok(())
}

#[test]
fn garbage_collection_recompresses_values_and_then_stops() -> TestResult {
    let (disk, db) = open_filled(Compression::Zstd)?;
    let original_files = list_blob_files(&disk)?;
    db.delete_range(key(KEY_COUNT / 16)..)?;
    leave_idle(&db)?;
    assert!(list_blob_files(&disk)?.iter().all(|path| !original_files.contains(path)));
    assert_eq!(db.stats().blob_garbage_bytes, 0);
    let job_bytes = count_job_bytes(&db);
    leave_idle(&db)?;
    assert_eq!(count_job_bytes(&db), job_bytes);
    assert!(contents(&db)? == create_contents(0..KEY_COUNT / 16));
    Ok(())
}

#[test]
fn compact_all_applies_and_removes_zstd() -> TestResult {
    let (disk, db) = open_filled(Compression::Lz4)?;
    let mut sizes = Vec::new();
    for compression in [Compression::Lz4, Compression::Zstd, Compression::Lz4] {
        db.configure(KeyspaceOptions::default().compression(compression))?;
        db.compact_all()?;
        assert!(contents(&db)? == create_contents(0..KEY_COUNT));
        sizes.push(measure_directory_bytes(&disk)?);
    }
    assert!(2 * sizes[1] < sizes[0].min(sizes[2]), "{sizes:?}");
    Ok(())
}

#[test]
fn flush_rewrites_only_the_values_that_zstd_shrinks() -> TestResult {
    for is_hexadecimal in [false, true] {
        let (_disk, db) = simulated(stepped().compression(Compression::Zstd))?;
        let mut value = vec![0; 100_000];
        fastrand::Rng::with_seed(1).fill(&mut value);
        if is_hexadecimal {
            value = hex::encode(&value[..50_000]).into();
        }
        db.put("key", &value)?;
        db.flush()?;
        let stats = db.stats();
        assert_eq!(
            [stats.bytes_flushed > 50_000, stats.blob_bytes() < 60_000],
            [is_hexadecimal; 2]
        );
        db.compact_all()?;
        assert!(db.stats().bytes_compacted < 10_000);
        assert!(db.get("key")?.is_some_and(|found| found == value));
    }
    Ok(())
}

/// Only a dictionary's frame is preceded by its length, which is under 256 in the sample.
fn find_blob_dictionary(bytes: &[u8]) -> Option<usize> {
    let offset = bytes[12..].windows(7).position(|window| window == b"\0\0\0\x28\xb5\x2f\xfd");
    offset.map(|offset| offset + 11)
}

#[test]
fn truncated_file_costs_a_repair_at_most_its_last_value() -> TestResult {
    let disk = create_small_sample()?;
    let expected = contents(&Db::open_with("/db", damage::options(&disk).read_only(true))?)?;
    for (extension, lost_count) in [("sst", 0), ("blob", 1)] {
        let path = damage::files(&disk)?
            .into_iter()
            .find(|path| path.extension() == Some(extension.as_ref()))
            .ok_or("no such file")?;
        let bytes = damage::read(&disk, &path)?;
        let (_, repaired) =
            damage::repaired(&damage::with_file(&disk, &path, &bytes[..bytes.len() - 1])?)?;
        assert_eq!(repaired.len(), expected.len() - lost_count);
        assert!(repaired.iter().all(|(key, value)| expected.get(key) == Some(value)));
    }
    Ok(())
}

#[test]
fn checkpoint_of_a_bulk_load_has_its_dictionaries() -> TestResult {
    let (disk, db) = simulated(create_options(Compression::Zstd))?;
    let mut load = db.bulk_load()?;
    scattered(2 * KEY_COUNT)
        .into_iter()
        .try_for_each(|index| load.put(key(index), create_value(index)))?;
    load.finish()?;
    db.checkpoint("/copy")?;
    let copy = Db::open_with("/copy", with_disk(&disk, inline()))?;
    assert!(copy.stats().blob_bytes() < KEY_COUNT * create_value(1).len() as u64 / 3);
    assert!(contents(&copy)? == create_contents(0..2 * KEY_COUNT));
    Ok(())
}

#[test]
fn corrupt_dictionary_names_its_file_and_a_repair_reports_what_needed_it() -> TestResult {
    let disk = create_small_sample()?;
    let open = |disk: &SimulatedDisk| Db::open_with("/db", damage::options(disk).read_only(true));
    let expected = contents(&open(&disk)?)?;
    for path in damage::files(&disk)? {
        let bytes = damage::read(&disk, &path)?;
        let offsets = match path.extension().and_then(|extension| extension.to_str()) {
            // A table's dictionary is its last meta block.
            Some("sst") => bytes.len() - 130..bytes.len() - 100,
            Some("blob") => {
                let dictionary_start = find_blob_dictionary(&bytes).ok_or("no dictionary")?;
                dictionary_start..dictionary_start + 30
            }
            _ => continue,
        };
        for offset in offsets {
            let mut flipped = bytes.clone();
            flipped[offset] ^= 1;
            let corrupt = damage::with_file(&disk, &path, &flipped)?;
            damage::assert_names(&contents(&open(&corrupt)?).expect_err("it is detected"), &path);
            let (report, repaired) = damage::repaired(&corrupt)?;
            let is_lost = |key: &[u8]| {
                report.losses.iter().any(|loss| {
                    *loss.start <= *key && loss.end.as_deref().is_none_or(|end| key < end)
                })
            };
            assert!(repaired.iter().eq(expected.iter().filter(|((_, key), _)| !is_lost(key))));
            assert!((10..expected.len() - 5).contains(&repaired.len()), "{}", repaired.len());
        }
    }
    Ok(())
}

#[test]
fn power_cut_or_failure_at_each_file_operation_of_a_recompression_loses_nothing() -> TestResult {
    let sample = create_small_sample()?;
    let open = |disk: &SimulatedDisk| {
        Db::open_with("/db", with_disk(disk, stepped().write_buffer_size(64 << 10)))
    };
    let mut expected = contents(&open(&sample.after_kill())?)?;
    expected.retain(|(_, stored_key), _| *stored_key >= key(100));
    for failing_index in 0.. {
        let disk = sample.after_kill();
        let db = open(&disk)?;
        db.delete_range(..key(100))?;
        db.sync()?;
        let (operation_count, power_cut) = (AtomicU64::new(0), Arc::new(Mutex::new(None)));
        let shared_power_cut = power_cut.clone();
        disk.observe(move |disk, _, _| {
            (operation_count.fetch_add(1, SeqCst) == failing_index).then(|| {
                *shared_power_cut.lock().unwrap() = Some(disk.after_power_cut(failing_index));
                Fault::Midway(io::ErrorKind::Other)
            })
        });
        let _ = db.compact_all();
        disk.observe(|_, _, _| None);
        assert!(contents(&db)? == expected);
        let Some(power_cut) = power_cut.lock().unwrap().take() else {
            assert!(failing_index > 10 && db.stats().blob_garbage_bytes == 0);
            break;
        };
        assert!(contents(&open(&power_cut)?)? == expected);
    }
    Ok(())
}
