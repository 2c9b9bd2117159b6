//! A handle and its directory: renames, removals, permissions of copies, and reopened descriptors.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use siftdb::fs::{Fault, FileSystem, ReadFile, SimulatedDisk, WriteFile};
use siftdb::{Compaction, Db, ErrorKind, Options, ReadMode};

use crate::support::{TestResult, contents, inline, key, kind_of, scratch_dir, stepped, with_disk};

/// Options under which [`load_tables`] makes one table for two keys, and every read uses its file.
pub fn get_small_table_options(read_mode: ReadMode) -> Options {
    let options = inline().compaction(Compaction::Manual).write_buffer_size(1 << 10);
    options.read_mode(read_mode).cache_size(0)
}

/// Returns the number of keys.
pub fn load_tables(db: &Db, table_count: u64) -> TestResult<u64> {
    let mut load = db.bulk_load()?;
    (0..2 * table_count).try_for_each(|index| load.put(key(index), [0; 1100]))?;
    let key_count = load.finish()?;
    assert!(db.stats().runs.iter().map(|run| run.tables).sum::<u64>() >= table_count);
    Ok(key_count)
}

#[test]
fn failed_repair_leaves_no_database() -> TestResult {
    let (source_disk, db) = crate::damage::create_sample(siftdb::Durability::Process, usize::MAX)?;
    let expected = contents(&db)?;
    db.close()?;
    let mut failure_count = 0;
    for fault_index in 0.. {
        let (disk, operation_count) = (source_disk.after_kill(), AtomicUsize::new(0));
        let fault_count = Arc::new(AtomicUsize::new(0));
        let observed_fault_count = fault_count.clone();
        disk.observe(move |_, _, path| {
            let is_due =
                path.starts_with("/new") && operation_count.fetch_add(1, Relaxed) == fault_index;
            observed_fault_count.fetch_add(is_due.into(), Relaxed);
            is_due.then_some(Fault::After(io::ErrorKind::StorageFull))
        });
        let repair = || siftdb::repair("/db", "/new", &with_disk(&disk, inline()));
        let open_copy = || Db::open_with("/new", with_disk(&disk, inline().read_only(true)));
        let result = repair();
        disk.observe(|_, _, _| None);
        if result.is_err() {
            failure_count += 1;
            assert_eq!(kind_of(open_copy()), Some(ErrorKind::NotFound), "fault {fault_index}");
            repair()?;
        }
        assert_eq!(contents(&open_copy()?)?, expected);
        if fault_count.load(Relaxed) == 0 {
            let names = disk.list(Path::new("/new"))?;
            assert!(names.iter().all(|name| !name.as_encoded_bytes().starts_with(b".")));
            break;
        }
    }
    assert!(failure_count > 20);
    Ok(())
}

/// Delegates to a simulated disk, and fails the test on any request that allows a mapping.
#[derive(Debug)]
struct UnmappedDisk(SimulatedDisk);

impl FileSystem for UnmappedDisk {
    fn open(&self, path: &Path, mode: ReadMode) -> io::Result<Box<dyn ReadFile>> {
        assert_ne!(mode, ReadMode::Mapped, "{path:?}");
        self.0.open(path, mode)
    }
    fn create_log(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        panic!("{path:?} may be mapped");
    }
    fn create(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        self.0.create(path)
    }
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.create_dir(dir)
    }
    fn list(&self, dir: &Path) -> io::Result<Vec<std::ffi::OsString>> {
        self.0.list(dir)
    }
    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.sync_dir(dir)
    }
    fn lock(&self, path: &Path) -> io::Result<Box<dyn std::any::Any + Send>> {
        self.0.lock(path)
    }
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.0.rename(from, to)
    }
    fn remove(&self, path: &Path) -> io::Result<()> {
        self.0.remove(path)
    }
}

#[test]
fn checkpoint_and_repair_map_nothing_under_positional_and_direct_modes() -> TestResult {
    for read_mode in [ReadMode::Positional, ReadMode::Direct] {
        let disk = Arc::new(UnmappedDisk(SimulatedDisk::new()));
        let options = stepped().read_mode(read_mode).file_system(disk);
        let db = Db::open_with("/db", options.clone())?;
        db.put("k", "v")?;
        db.checkpoint("/copy")?;
        siftdb::repair("/copy", "/new", &options)?;
        assert!(Db::open_with("/new", options)?.contains_key("k")?);
    }
    Ok(())
}

#[test]
fn iterator_that_outlives_its_database_finishes_or_returns_closed() -> TestResult {
    let directory = scratch_dir();
    let db = Db::open_with(directory.path(), get_small_table_options(ReadMode::Positional))?;
    let key_count = load_tables(&db, 300)?;
    let iterator = db.iter();
    db.compact_all()?;
    drop(db);
    match crate::support::pairs(iterator) {
        Ok(pairs) => assert_eq!(pairs.len() as u64, key_count),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Closed, "{error}"),
    }
    Ok(())
}

#[test]
fn readers_that_outlive_their_database_read_tables_that_were_never_loaded() -> TestResult {
    check_readers_that_outlive_their_database(ReadMode::Mapped)
}

pub fn check_readers_that_outlive_their_database(read_mode: ReadMode) -> TestResult {
    for is_snapshot in [false, true] {
        let directory = scratch_dir();
        let open = || Db::open_with(directory.path(), get_small_table_options(read_mode));
        let key_count = load_tables(&open()?, 5)?;
        let db = open()?;
        let (snapshot, iterator) =
            (is_snapshot.then(|| db.snapshot()), (!is_snapshot).then(|| db.iter()));
        drop(db);
        let next_writer = open()?;
        next_writer.delete_range(..)?;
        next_writer.compact_all()?;
        let count_tables =
            || crate::support::files(directory.path(), ".sst").map(|paths| paths.len());
        // Windows cannot remove a mapped file, so there the next open does.
        assert!(cfg!(windows) || count_tables()? == 0);
        let entries = iterator.or(snapshot.map(|snapshot| snapshot.iter())).unwrap();
        assert_eq!(crate::support::pairs(entries)?.len() as u64, key_count);
        drop(next_writer);
        open()?;
        assert_eq!(count_tables()?, 0);
    }
    Ok(())
}

#[test]
fn reopened_descriptor_never_reads_a_replacement_file() -> TestResult {
    let (directory, file_system) = (scratch_dir(), siftdb::fs::OsFileSystem);
    let (path, new_path) = (directory.path().join("file"), directory.path().join("new"));
    std::fs::write(&path, "old")?;
    // More readers than the pool has descriptors.
    let readers = (0..300).map(|_| file_system.open(&path, ReadMode::Positional));
    let readers = readers.collect::<io::Result<Vec<_>>>()?;
    std::fs::write(&new_path, "new")?;
    #[cfg(windows)]
    {
        // NTFS gives a replacement the old creation time. Wine derives it from the modification time.
        use std::os::windows::fs::FileTimesExt;
        let old = path.metadata()?;
        let times =
            std::fs::FileTimes::new().set_created(old.created()?).set_modified(old.modified()?);
        std::fs::File::options().write(true).open(&new_path)?.set_times(times)?;
    }
    // Not every Windows file system can replace an open file in one step.
    file_system.rename(&path, &directory.path().join("old"))?;
    file_system.rename(&new_path, &path)?;
    for reader in readers {
        match reader.read(0..3) {
            Ok(bytes) => assert_eq!(bytes, "old"),
            Err(error) => assert_eq!(error.kind(), io::ErrorKind::NotFound),
        }
    }
    Ok(())
}

#[cfg(unix)]
mod unix {
    use std::collections::BTreeMap;
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::path::PathBuf;

    use super::*;
    use crate::support::files;

    fn read_files(directory: &Path) -> TestResult<BTreeMap<PathBuf, Vec<u8>>> {
        files(directory, "")?.into_iter().map(|path| Ok((path.clone(), fs::read(path)?))).collect()
    }

    fn get_mode(path: &Path) -> TestResult<u32> {
        Ok(path.metadata()?.permissions().mode() & 0o777)
    }

    fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
        fs::set_permissions(path, Permissions::from_mode(mode))
    }

    /// The union of the modes of the files in `directory` that are not hard links to the source's.
    fn get_combined_file_mode(directory: &Path) -> TestResult<u32> {
        let mut combined_mode = 0;
        for path in files(directory, "")? {
            if std::os::unix::fs::MetadataExt::nlink(&path.metadata()?) == 1 {
                combined_mode |= get_mode(&path)?;
            }
        }
        Ok(combined_mode)
    }

    #[test]
    fn handle_follows_its_renamed_directory() -> TestResult {
        for read_mode in [ReadMode::Mapped, ReadMode::Positional] {
            let root = scratch_dir();
            let [old_path, new_path, copy_path] =
                ["old", "new", "copy"].map(|name| root.path().join(name));
            let db = Db::open_with(&old_path, get_small_table_options(read_mode))?;
            let key_count = load_tables(&db, 150)?;
            fs::rename(&old_path, &new_path)?;
            let other_db = Db::open(&old_path)?;
            other_db.put("other", "")?;
            other_db.flush()?;
            other_db.close()?;
            let other_files = read_files(&old_path)?;

            db.put("after the rename", "")?;
            db.sync()?;
            db.checkpoint(&copy_path)?;
            db.compact_all()?;
            let expected = contents(&db)?;
            db.close()?;
            assert!(read_files(&old_path)? == other_files);
            assert_eq!(expected.len() as u64, key_count + 1);
            assert!(contents(&Db::open(&new_path)?)? == expected);
            assert!(contents(&Db::open(&copy_path)?)? == expected);
        }
        Ok(())
    }

    #[test]
    fn sync_fails_after_the_directory_is_removed() -> TestResult {
        for read_mode in [ReadMode::Mapped, ReadMode::Positional] {
            let root = scratch_dir();
            let path = root.path().join("db");
            let db = Db::open_with(&path, stepped().read_mode(read_mode))?;
            fs::remove_dir_all(&path)?;
            fs::create_dir(&path)?;
            let error = db.put("k", "v").and_then(|()| db.sync()).expect_err("the write is lost");
            assert!(error.to_string().contains("was removed"), "{error}");
            assert!(db.put("k", "v").is_err() && db.sync().is_err() && db.close().is_err());
            assert!(files(&path, "")?.is_empty());
        }
        Ok(())
    }

    #[test]
    fn checkpoint_and_repair_are_as_private_as_their_source() -> TestResult {
        for (directory_mode, file_mode) in [(0o700, 0o644), (0o755, 0o600), (0o750, 0o640)] {
            let root = scratch_dir();
            let source = root.path().join("source");
            let db = Db::open_with(&source, stepped())?;
            db.put("flushed", "")?;
            db.flush()?;
            db.put("logged", "")?;
            files(&source, "")?.iter().try_for_each(|path| set_mode(path, file_mode))?;
            set_mode(&source, directory_mode)?;

            let copies = ["a", "b", "c", "d"].map(|name| root.path().join(name));
            for existing_directory in [&copies[1], &copies[3]] {
                fs::create_dir(existing_directory)?;
                set_mode(existing_directory, 0o755)?;
            }
            copies[..2].iter().try_for_each(|path| db.checkpoint(path))?;
            for path in &copies[2..] {
                siftdb::repair(&source, path, &stepped())?;
            }
            for path in &copies {
                assert_eq!(get_mode(path)? & !directory_mode, 0, "{path:?}");
                assert_eq!(get_combined_file_mode(path)? & !(file_mode & directory_mode), 0);
                assert_eq!(Db::open(path)?.iter().count(), 2);
            }
        }
        Ok(())
    }

    #[cfg(feature = "leveldb")]
    #[test]
    fn import_is_as_private_as_its_source() -> TestResult {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/leveldb/db");
        let (source, root) = (crate::support::copy_of(&fixture)?, scratch_dir());
        set_mode(source.path(), 0o700)?;
        let copy = root.path().join("copy");
        siftdb::leveldb::LevelDb::open(source.path())?.import(&copy, Options::default())?;
        assert_eq!((get_mode(&copy)?, get_combined_file_mode(&copy)?), (0o700, 0o600));
        Ok(())
    }
}
