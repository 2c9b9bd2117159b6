//! The upgrade from format 1, on the stored fixture: closed, and as a kill left it.

use std::collections::BTreeMap;
use std::io::ErrorKind::StorageFull;
use std::ops::Bound::{Excluded, Included};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use siftdb::fs::{Fault, FileOperation, FileSystem, SimulatedDisk};
use siftdb::inspect::{self, Part};
use siftdb::{Background, Db, ErrorKind, Loss, Options, ReadMode};

use crate::script::{Edit, Step, keyspace};
use crate::stored_data::{FIXTURE, KEYSPACES, build_history, compute_expected_contents};
use crate::support::{Contents, TestResult, contents, copy_of, files};

const POWER_CUTS_PER_OPERATION: u64 = 3;

/// The bytes of each file in a directory, by name.
type FileContents = BTreeMap<String, Vec<u8>>;

fn list_fixtures() -> [PathBuf; 2] {
    ["closed", "killed"].map(|name| Path::new(FIXTURE).join(name))
}

/// A disk with a durable copy of `fixture` in `/db`.
fn load_fixture(fixture: &Path) -> TestResult<SimulatedDisk> {
    let (disk, directory) = (SimulatedDisk::new(), Path::new("/db"));
    disk.create_dir(directory)?;
    for path in files(fixture, "")? {
        let mut file = disk.create(&directory.join(path.strip_prefix(fixture)?))?;
        file.append(&std::fs::read(path)?)?;
        file.syncer().sync()?;
    }
    disk.sync_dir(directory)?;
    Ok(disk)
}

fn read_files(disk: &SimulatedDisk) -> TestResult<FileContents> {
    let (mut file_contents, directory) = (FileContents::new(), Path::new("/db"));
    for name in disk.list(directory)? {
        let file = disk.open(&directory.join(&name), ReadMode::Positional)?;
        file_contents.insert(name.to_string_lossy().into(), file.read(0..file.size())?.into());
    }
    Ok(file_contents)
}

/// The hash seed is for new databases, so an upgrade must ignore it.
fn create_options(disk: &SimulatedDisk) -> Options {
    let options = Options::default().background(Background::Stepped).hash_seed(0x5eed);
    options.create_if_missing(false).file_system(Arc::new(disk.clone()))
}

/// The version in `MANIFEST`, after checking its magic number and its checksum as format 1 does.
fn read_manifest_version(disk: &SimulatedDisk) -> TestResult<u32> {
    let file = disk.open(Path::new("/db/MANIFEST"), ReadMode::Positional)?;
    let bytes = file.read(0..file.size())?;
    let (sealed, checksum) = bytes.split_last_chunk().ok_or("MANIFEST has no checksum")?;
    assert_eq!(crc32fast::hash(sealed), u32::from_le_bytes(*checksum));
    assert_eq!(&sealed[..8], b"siftmani");
    Ok(u32::from_le_bytes(sealed[8..12].try_into()?))
}

/// Checks a scan, and a get of each key, which also consults the filters.
fn assert_contents(db: &Db, expected: &Contents) -> TestResult {
    assert!(contents(db)? == *expected, "a scan differs from the fixture's history");
    for ((name, key), value) in expected {
        assert_eq!(keyspace(db, name)?.get(key)?.as_deref(), Some(&value[..]), "{name:?} {key:?}");
    }
    Ok(())
}

fn inspect_file(path: &Path) -> TestResult<Vec<Part>> {
    let mut parts = Vec::new();
    inspect::file(path, |part| {
        parts.push(part);
        true
    })?;
    Ok(parts)
}

/// The parts of `kind` at any depth.
fn find_parts<'a>(parts: &'a [Part], kind: &str) -> Vec<&'a Part> {
    let mut found = Vec::new();
    for part in parts {
        found.extend((part.kind == kind).then_some(part));
        found.extend(find_parts(&part.parts, kind));
    }
    found
}

#[test]
fn read_only_opens_and_tools_accept_format_1_and_change_no_file() -> TestResult {
    let expected = compute_expected_contents();
    for fixture in list_fixtures() {
        let disk = load_fixture(&fixture)?;
        let (original_files, options) = (read_files(&disk)?, create_options(&disk));

        let db = Db::open_with("/db", options.clone().read_only(true))?;
        assert_contents(&db, &expected)?;
        db.checkpoint("/checkpoint")?;
        db.close()?;

        let verification = siftdb::verify("/db", &options)?;
        assert!(verification.damage.is_empty(), "{verification:?}");
        assert_eq!(verification.tables, files(&fixture, ".sst")?.len() as u64);
        let repair = siftdb::repair("/db", "/repaired", &options)?;
        assert!(repair.losses.is_empty() && repair.bypassed.is_empty(), "{repair:?}");

        for path in ["/checkpoint", "/repaired"] {
            assert!(siftdb::verify(path, &options)?.damage.is_empty(), "{path}");
            assert_contents(&Db::open_with(path, options.clone())?, &expected)?;
        }
        assert!(read_files(&disk)? == original_files);
    }
    Ok(())
}

#[test]
fn a_missing_table_prevents_the_upgrade_and_repair_loses_only_the_keys_it_reports() -> TestResult {
    let (expected, [fixture, _]) = (compute_expected_contents(), list_fixtures());
    for table in files(&fixture, ".sst")? {
        let disk = load_fixture(&fixture)?;
        let path = Path::new("/db").join(table.strip_prefix(&fixture)?);
        disk.remove(&path)?;
        let (damaged_files, options) = (read_files(&disk)?, create_options(&disk));

        let error = Db::open_with("/db", options.clone()).err().ok_or("the open succeeded")?;
        assert_eq!((error.kind(), error.path()), (ErrorKind::Corruption, Some(&*path)));
        assert!(read_files(&disk)? == damaged_files);
        let verification = siftdb::verify("/db", &options)?;
        assert_eq!(verification.damage.len(), 1, "{verification:?}");

        let losses = siftdb::repair("/db", "/repaired", &options)?.losses;
        assert_eq!(losses.len(), 1, "{losses:?}");
        let Loss { keyspace: Some(lost_keyspace), start, end, .. } = &losses[0] else {
            panic!("the loss of {path:?} names no keyspace");
        };
        let [repaired, expected] =
            [contents(&Db::open_with("/repaired", options)?)?, expected.clone()].map(|mut all| {
                all.retain(|(name, key), _| {
                    let is_after_loss = end.as_deref().is_some_and(|end| key[..] >= *end);
                    name != lost_keyspace || key[..] < start[..] || is_after_loss
                });
                all
            });
        assert!(repaired == expected, "without {path:?}");
    }
    Ok(())
}

#[test]
fn inspect_describes_every_file_of_format_1() -> TestResult {
    for fixture in list_fixtures() {
        let tables = files(&fixture, ".sst")?;
        let manifest = inspect_file(&fixture.join("MANIFEST"))?;
        assert_eq!(find_parts(&manifest, "table").len(), tables.len());
        assert!(!find_parts(&manifest, "delete range").is_empty());
        for table in tables {
            assert!(!find_parts(&inspect_file(&table)?, "data block").is_empty(), "{table:?}");
        }
        for log in files(&fixture, ".log")? {
            assert!(!find_parts(&inspect_file(&log)?, "batch").is_empty(), "{log:?}");
        }
    }
    Ok(())
}

#[test]
fn the_upgrade_rewrites_no_table_and_leaves_a_small_manifest_of_version_2() -> TestResult {
    for fixture in list_fixtures() {
        let disk = load_fixture(&fixture)?;
        let original_files = read_files(&disk)?;
        assert_eq!(read_manifest_version(&disk)?, 1);

        let _db = Db::open_with("/db", create_options(&disk))?;
        let upgraded_files = read_files(&disk)?;
        for (name, bytes) in &original_files {
            if name.ends_with(".sst") {
                assert!(upgraded_files.get(name) == Some(bytes), "{name} changed");
            } else if name.ends_with(".log") {
                assert!(!upgraded_files.contains_key(name), "{name} was not removed");
            }
        }
        assert_eq!(read_manifest_version(&disk)?, 2);
        assert!(upgraded_files["MANIFEST"].len() <= 32);
        assert_eq!(upgraded_files.keys().filter(|name| name.starts_with("MANIFEST-")).count(), 1);
    }
    Ok(())
}

#[test]
fn an_upgraded_database_keeps_hash_seed_0_and_its_range_tombstones() -> TestResult {
    let expected = compute_expected_contents();
    for fixture in list_fixtures() {
        let directory = copy_of(&fixture)?;
        let manifest_path = directory.path().join("MANIFEST");
        let list_tombstones = || -> TestResult<Vec<_>> {
            let manifest = inspect_file(&manifest_path)?;
            let tombstones = find_parts(&manifest, "delete range").into_iter();
            Ok(tombstones.map(|part| part.fields.clone()).collect())
        };
        let original_tombstones = list_tombstones()?;
        assert!(!original_tombstones.is_empty());
        let options = Options::default().background(Background::Stepped).hash_seed(0x5eed);

        // With any other seed, the filters of the stored tables would reject their own keys.
        for _ in 0..2 {
            assert_contents(&Db::open_with(directory.path(), options.clone())?, &expected)?;
            assert_eq!(list_tombstones()?, original_tombstones);
        }
        let db = Db::open_with(directory.path(), options.clone())?;
        for (name, ..) in KEYSPACES {
            keyspace(&db, name)?.compact_all()?;
        }
        assert_contents(&db, &expected)?;
        db.close()?;
        assert_eq!(list_tombstones()?.len(), 0, "compaction applies the tombstones and drops them");
        assert_contents(&Db::open_with(directory.path(), options)?, &expected)?;
    }
    Ok(())
}

/// Format 1 allows a run without tables. The fixture has none, so this inserts one in its manifest.
#[test]
fn a_run_of_only_range_tombstones_hides_all_older_runs_and_no_later_write() -> TestResult {
    /// The offset of the default keyspace's run count in the closed fixture's `MANIFEST`.
    const RUN_COUNT_OFFSET: usize = 40;
    let [fixture, _] = list_fixtures();
    let directory = copy_of(&fixture)?;
    let mut manifest = std::fs::read(fixture.join("MANIFEST"))?;
    manifest.truncate(manifest.len() - size_of::<u32>());
    let older_runs = manifest.split_off(RUN_COUNT_OFFSET + 1);
    manifest[RUN_COUNT_OFFSET] += 1;
    // Level 0, no tables, and one tombstone from "key" to "text/2" with sequence number 0.
    manifest.extend(b"\x00\x00\x01\x03key\x06text/2\x00");
    manifest.extend(older_runs);
    manifest.extend(crc32fast::hash(&manifest).to_le_bytes());
    std::fs::write(directory.path().join("MANIFEST"), manifest)?;

    let mut expected = Contents::new();
    let deletion = Edit::DeleteRange((Included("key".into()), Excluded("text/2".into())));
    for step in build_history().iter().flatten() {
        step.apply(&mut expected);
        // The steps after the bulk load are only in the WALs, so they are newer than the run.
        if matches!(step, Step::BulkLoad(..)) {
            Step::Write(("", deletion.clone())).apply(&mut expected);
        }
    }
    let options = Options::default().background(Background::Stepped);
    assert_contents(&Db::open_with(directory.path(), options.clone().read_only(true))?, &expected)?;
    assert_contents(&Db::open_with(directory.path(), options.clone())?, &expected)?;
    let db = Db::open_with(directory.path(), options)?;
    assert_contents(&db, &expected)?;
    db.compact_all()?;
    assert_contents(&db, &expected)
}

fn is_read(operation: FileOperation) -> bool {
    matches!(operation, FileOperation::Open | FileOperation::Read | FileOperation::List)
}

/// Checks what an interrupted upgrade left on `disk`, and returns the version of its `MANIFEST`.
fn check_interrupted_upgrade(
    disk: &SimulatedDisk,
    original_files: &FileContents,
    expected: &Contents,
) -> TestResult<u32> {
    let version = read_manifest_version(disk)?;
    if version == 1 {
        // The release that wrote the database can still open it.
        let remaining_files = read_files(disk)?;
        for (name, bytes) in original_files {
            assert!(remaining_files.get(name) == Some(bytes), "{name} changed before MANIFEST did");
        }
    }
    let db = Db::open_with("/db", create_options(disk))?;
    assert!(contents(&db)? == *expected, "a scan differs from the fixture's history");
    assert_eq!(read_manifest_version(disk)?, 2);
    Ok(version)
}

#[test]
fn a_power_cut_or_a_kill_at_each_file_operation_of_the_upgrade_loses_nothing() -> TestResult {
    let expected = compute_expected_contents();
    for fixture in list_fixtures() {
        let disk = load_fixture(&fixture)?;
        let original_files = read_files(&disk)?;
        let crashed_disks = Arc::new(Mutex::new(Vec::new()));
        let recorded_disks = crashed_disks.clone();
        disk.observe(move |disk, operation, _| {
            // A crash before a read leaves the same state as one before the next change.
            if !is_read(operation) {
                let mut recorded_disks = recorded_disks.lock();
                for _ in 0..POWER_CUTS_PER_OPERATION {
                    let seed = recorded_disks.len() as u64;
                    recorded_disks.push(disk.after_power_cut(seed));
                }
                recorded_disks.push(disk.after_kill());
            }
            None
        });
        Db::open_with("/db", create_options(&disk))?.close()?;

        let mut counts_by_version = BTreeMap::new();
        for crashed_disk in std::mem::take(&mut *crashed_disks.lock()) {
            let version = check_interrupted_upgrade(&crashed_disk, &original_files, &expected)?;
            *counts_by_version.entry(version).or_insert(0) += 1;
        }
        println!("crashes by MANIFEST version: {counts_by_version:?}");
        assert!(counts_by_version.keys().eq(&[1, 2]));
    }
    Ok(())
}

/// The file operations of an upgrade of a copy of `disk`, in order.
fn list_upgrade_operations(disk: &SimulatedDisk) -> TestResult<Vec<FileOperation>> {
    let (disk, operations) = (disk.after_kill(), Arc::new(Mutex::new(Vec::new())));
    let recorded_operations = operations.clone();
    disk.observe(move |_, operation, _| {
        recorded_operations.lock().push(operation);
        None
    });
    let _db = Db::open_with("/db", create_options(&disk))?;
    Ok(operations.lock().clone())
}

/// The faults that have distinct effects on `operation`.
fn list_faults(operation: FileOperation) -> &'static [Fault] {
    const FAULTS: [Fault; 3] =
        [Fault::Before(StorageFull), Fault::After(StorageFull), Fault::Midway(StorageFull)];
    match operation {
        FileOperation::Append | FileOperation::Sync => &FAULTS,
        operation if is_read(operation) => &FAULTS[..1],
        _ => &FAULTS[..2],
    }
}

#[test]
fn a_failure_at_each_file_operation_of_the_upgrade_loses_nothing() -> TestResult {
    let expected = compute_expected_contents();
    for fixture in list_fixtures() {
        let original_disk = load_fixture(&fixture)?;
        let original_files = read_files(&original_disk)?;
        let operations = list_upgrade_operations(&original_disk)?;
        let mut failed_open_count = 0;
        for (failing_index, &operation) in operations.iter().enumerate() {
            for &fault in list_faults(operation) {
                let (disk, next_index) = (original_disk.after_kill(), AtomicUsize::new(0));
                disk.observe(move |_, _, _| {
                    (next_index.fetch_add(1, Ordering::Relaxed) == failing_index).then_some(fault)
                });
                match Db::open_with("/db", create_options(&disk)) {
                    Ok(db) => assert!(contents(&db)? == expected, "{fault:?} at {failing_index}"),
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::Io, "{error}");
                        failed_open_count += 1;
                    }
                }
                disk.observe(|_, _, _| None);
                if !is_read(operation) {
                    // A power cut reveals the bytes that a failed sync dropped.
                    let crashed_disk = disk.after_power_cut(failing_index as u64);
                    check_interrupted_upgrade(&crashed_disk, &original_files, &expected)?;
                }
                check_interrupted_upgrade(&disk, &original_files, &expected)?;
            }
        }
        println!("{} operations, {failed_open_count} failed opens", operations.len());
        assert!(failed_open_count > 100, "only {failed_open_count} opens failed");
    }
    Ok(())
}
