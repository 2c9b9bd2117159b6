//! A database that real LevelDB wrote: see `tests/fixtures`.

use std::fs;
use std::path::Path;

use siftdb::leveldb::LevelDb;
use siftdb::{Db, ErrorKind, Options};

use crate::{Shell, contents_of};

type TestResult<T = ()> = Result<T, Box<dyn std::error::Error>>;

const EXPECTED_SCAN: &str = include_str!("../fixtures/leveldb/scan.hex");
const BLOCK_BYTES: usize = 32 << 10;

/// A shell with a copy of the fixture in `old`.
fn copy_fixture() -> TestResult<Shell> {
    let shell = Shell::new();
    fs::create_dir(shell.path("old"))?;
    for (name, bytes) in
        contents_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/leveldb/db"))
    {
        fs::write(shell.path("old").join(name), bytes)?;
    }
    Ok(shell)
}

/// Appends `record` to a log or manifest, in fragments that end at block boundaries.
fn append_record(file: &mut Vec<u8>, mut record: &[u8]) {
    let mut is_first = true;
    while !record.is_empty() {
        let free_bytes = BLOCK_BYTES - file.len() % BLOCK_BYTES;
        if free_bytes < 7 {
            file.resize(file.len() + free_bytes, 0);
            continue;
        }
        let payload = record.split_off(..record.len().min(free_bytes - 7)).unwrap();
        let kind = match (is_first, record.is_empty()) {
            (true, true) => 1,
            (true, false) => 2,
            (false, false) => 3,
            (false, true) => 4,
        };
        let checked_bytes = [&[kind], payload].concat();
        let checksum = crc32c::crc32c(&checked_bytes).rotate_right(15).wrapping_add(0xa282_ead8);
        file.extend(checksum.to_le_bytes());
        file.extend((payload.len() as u16).to_le_bytes());
        file.extend(checked_bytes);
        is_first = false;
    }
}

/// Appends a batch with one put of a one-byte key.
fn append_put(log: &mut Vec<u8>, key: u8, value: &[u8]) {
    let sequence_number = 1_000_000 + u64::from(key);
    let length = value.len();
    let length_varint = [length as u8 | 0x80, (length >> 7) as u8 | 0x80, (length >> 14) as u8];
    let batch =
        [&sequence_number.to_le_bytes()[..], &[1, 0, 0, 0, 1, 1, key], &length_varint, value];
    append_record(log, &batch.concat());
}

fn edit_manifest(shell: &Shell, edit: &[u8]) -> TestResult {
    let mut manifest = fs::read(shell.path("old/MANIFEST-000002"))?;
    append_record(&mut manifest, edit);
    shell.save("old/MANIFEST-000002", manifest);
    Ok(())
}

#[track_caller]
fn assert_rejected(shell: &Shell, cause: &str) {
    shell.fails("import old new", cause);
    assert_eq!(shell.0.path().read_dir().unwrap().count(), 1, "nothing is created");
}

#[test]
fn an_import_equals_leveldbs_own_scan_and_does_not_modify_the_source() -> TestResult {
    let shell = copy_fixture()?;
    let before = shell.contents("old");
    assert_eq!(
        shell.json("import old new --write-buffer-size 16KiB")["keys"],
        EXPECTED_SCAN.lines().count()
    );
    assert!(shell.ok("scan new --format hex") == EXPECTED_SCAN);
    shell.fails("import old new", "not empty");
    shell.fails("import old old/new", "inside the source");
    shell.fails("import old absent/../old/new", "could not create");
    shell.fails("put old k v", "siftdb import");
    assert!(shell.contents("old") == before);
    Ok(())
}

#[test]
fn our_policy_passes_every_key_of_leveldbs_filters_and_few_others() -> TestResult {
    let shell = copy_fixture()?;
    let (source, mut probes, mut false_positives) = (LevelDb::open(shell.path("old"))?, 0, 0);
    for (key, value) in EXPECTED_SCAN.lines().filter_map(|line| line.split_once('\t')) {
        let key = hex::decode(key)?;
        assert_eq!(source.explain(&key)?.value.map(hex::encode).as_deref(), Some(value));
        let missing = source.explain([&key[..], b"!"].concat())?;
        assert_eq!(missing.value, None);
        probes += missing.cost.filters_probed;
        false_positives += missing.cost.false_positives;
    }
    assert!(
        probes > 3000 && (1..probes / 40).contains(&false_positives),
        "{false_positives} of {probes}"
    );
    Ok(())
}

#[test]
fn a_flipped_bit_is_refused_by_file_or_changes_nothing() -> TestResult {
    let (shell, mut refusals) = (copy_fixture()?, 0);
    for (name, original) in shell.contents("old") {
        let path = shell.path("old").join(name);
        // The ends are where a wrong length could pass for a torn write.
        let offsets = (0..original.len()).filter(|at| at % 1999 == 0 || original.len() - at < 100);
        for offset in offsets {
            let mut damaged = original.clone();
            damaged[offset] ^= 1 << (offset % 8);
            fs::write(&path, damaged)?;
            let new = shell.path("new");
            match LevelDb::open(shell.path("old")).and_then(|source| {
                source.import(&new, Options::default().write_buffer_size(1 << 20))
            }) {
                Ok(_) => {
                    let line =
                        |(key, value)| format!("{}\t{}\n", hex::encode(key), hex::encode(value));
                    let scan = Db::open(&new)?
                        .iter()
                        .map(|entry| entry.map(line))
                        .collect::<Result<String, _>>()?;
                    assert!(scan == EXPECTED_SCAN, "{path:?} at {offset}");
                    fs::remove_dir_all(new)?;
                }
                Err(error) => {
                    assert!(
                        error.kind() == ErrorKind::Corruption
                            && error.path().is_some()
                            && !new.exists(),
                        "{error}"
                    );
                    refusals += 1;
                }
            }
        }
        fs::write(&path, original)?;
    }
    assert!(refusals > 300, "{refusals}");
    Ok(())
}

#[test]
fn what_cannot_be_imported_is_refused_with_its_cause() -> TestResult {
    for (lost, cause) in [("000007.ldb", "000007.ldb"), ("CURRENT", "CURRENT")] {
        let shell = copy_fixture()?;
        fs::remove_file(shell.path("old").join(lost))?;
        assert_rejected(&shell, cause);
    }
    for (added, cause) in
        [("OPTIONS-000007", "RocksDB"), ("marker.manifest.000001.MANIFEST-000001", "Pebble")]
    {
        let shell = copy_fixture()?;
        shell.save(&format!("old/{added}"), "");
        assert_rejected(&shell, cause);
    }
    let shell = copy_fixture()?;
    let lock = fs::File::create(shell.path("old/LOCK"))?;
    lock.lock()?;
    assert_rejected(&shell, "in use");
    // The C++ library takes the other kind of lock.
    #[cfg(unix)]
    {
        lock.unlock()?;
        rustix::fs::fcntl_lock(&lock, rustix::fs::FlockOperation::LockExclusive)?;
        assert_rejected(&shell, "in use");
    }
    Ok(())
}

#[test]
fn a_source_without_its_log_imports_as_leveldb_would_open_it_and_says_so() -> TestResult {
    let shell = copy_fixture()?;
    fs::remove_file(shell.path("old/000008.log"))?;
    assert!(shell.ok("import old new").contains("no .log file"));
    Ok(())
}

#[test]
fn a_torn_log_tail_is_reported_and_a_truncated_manifest_is_rejected() -> TestResult {
    let cut = |shell: &Shell, name: &str| {
        shell.save(
            &format!("old/{name}"),
            shell.contents("old")[std::ffi::OsStr::new(name)].split_last().unwrap().1,
        )
    };
    let (with_cut_log, with_cut_manifest) = (copy_fixture()?, copy_fixture()?);
    cut(&with_cut_log, "000008.log");
    assert!(with_cut_log.ok("import old new").contains("000008.log ends in a record"));
    cut(&with_cut_manifest, "MANIFEST-000002");
    assert_rejected(&with_cut_manifest, "has lost its end: 000009.ldb");
    Ok(())
}

#[test]
fn current_bak_is_followed_and_the_working_directory_can_be_the_destination() -> TestResult {
    let shell = copy_fixture()?;
    fs::rename(shell.path("old/CURRENT"), shell.path("old/CURRENT.bak"))?;
    shell.save("old/CURRENT", "");
    fs::create_dir(shell.path("new"))?;
    let mut import = shell.command("import ../old .");
    assert!(import.current_dir(shell.path("new")).output()?.status.success());
    assert!(shell.ok("scan new --format hex") == EXPECTED_SCAN);
    Ok(())
}

#[test]
fn an_unknown_comparator_is_imported_only_if_allowed_and_never_explained() -> TestResult {
    let shell = copy_fixture()?;
    edit_manifest(&shell, &[&[1, 8][..], b"reversed"].concat())?;
    assert_rejected(&shell, "unknown comparator \"reversed\"");
    assert_rejected(&shell, "--allow-unknown-comparator");
    let source = LevelDb::open(shell.path("old"))?;
    let error = source.import(shell.path("library"), Options::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let key_count =
        source.allow_unknown_comparator(true).import(shell.path("library"), Options::default())?;
    assert_eq!(key_count, EXPECTED_SCAN.lines().count() as u64);

    let summary = shell.ok("import old new --allow-unknown-comparator");
    assert!(summary.contains("\"reversed\"; here its keys are in bytewise order"));
    assert!(shell.ok("scan new --format hex") == EXPECTED_SCAN);
    shell.fails("explain old k", "reversed");
    Ok(())
}

#[test]
fn the_indexed_db_comparator_needs_no_flag() -> TestResult {
    let shell = copy_fixture()?;
    edit_manifest(&shell, &[&[1, 8][..], b"idb_cmp1"].concat())?;
    assert_eq!(shell.json("import old new")["foreign_comparator"], "idb_cmp1");
    Ok(())
}

#[test]
fn tables_that_turn_out_not_to_be_in_bytewise_order_are_sorted() -> TestResult {
    let shell = copy_fixture()?;
    // Every table is listed again in level 3, where they overlap.
    let layout = LevelDb::open(shell.path("old"))?.layout()?;
    for table in layout.runs.iter().flat_map(|run| &run.tables) {
        let (number, size) = (table.file[..6].parse()?, table.file_bytes);
        let varint = [size as u8 | 0x80, (size >> 7) as u8 | 0x80, (size >> 14) as u8];
        let key = [8, 1, 0, 0, 0, 0, 0, 0, 0];
        edit_manifest(&shell, &[&[7, 3, number][..], &varint, &key, &key].concat())?;
    }
    let mut passes = 0;
    let progress = |done, _| passes += u32::from(done == 0);
    LevelDb::open(shell.path("old"))?.import_with_progress(
        shell.path("new"),
        Options::default(),
        progress,
    )?;
    assert_eq!(passes, 2);
    assert!(shell.ok("scan new --format hex") == EXPECTED_SCAN);
    Ok(())
}

#[test]
fn a_destination_may_hold_hidden_files_but_no_running_build() -> TestResult {
    let shell = copy_fixture()?;
    fs::create_dir_all(shell.path("busy/.siftdb-new-running"))?;
    shell.fails("import old busy", "not empty");
    fs::create_dir(shell.path("new"))?;
    shell.save("new/.DS_Store", "");
    shell.ok("import old new");
    assert!(shell.ok("scan new --format hex") == EXPECTED_SCAN);
    Ok(())
}

#[test]
fn two_torn_records_in_one_block_are_skipped() -> TestResult {
    let (shell, mut log) = (copy_fixture()?, Vec::new());
    append_put(&mut log, b'a', &[b'x'; 9000]);
    log.truncate(100);
    append_put(&mut log, b'b', b"1");
    append_put(&mut log, b'c', &[b'x'; 9000]);
    log.truncate(200);
    append_put(&mut log, b'd', &[b'x'; 40_000]);
    append_put(&mut log, b'e', b"1");
    shell.save("old/000010.log", log);
    assert_eq!(shell.json("import old new")["keys"], EXPECTED_SCAN.lines().count() + 1);
    assert_eq!(shell.ok("get new e"), "1\n");
    Ok(())
}

/// The expected keys are those that LevelDB 1.23 recovers from such logs.
#[test]
fn a_log_appended_to_after_a_torn_record_imports_as_leveldb_reads_it() -> TestResult {
    let (a_length, b_length) = (27, 70_000);
    for (torn_length, appended_lengths, expected_keys) in [
        // Between fragments: only the torn record is lost.
        (BLOCK_BYTES, &[1, 40_000, 1][..], "acde"),
        (2 * BLOCK_BYTES, &[40_000, 1], "acd"),
        // Within a payload or a header: so is each record that starts in the same block.
        (BLOCK_BYTES + 100, &[1, 40_000, 1], "ae"),
        (2 * BLOCK_BYTES + 100, &[1, 80_000, 1], "ae"),
        (a_length + 3, &[1, 40_000, 1], "ae"),
        (a_length + 100, &[1, 1], "a"),
    ] {
        let (shell, mut log) = (copy_fixture()?, Vec::new());
        append_put(&mut log, b'a', b"11");
        assert_eq!(log.len(), a_length);
        append_put(&mut log, b'b', &vec![b'x'; b_length]);
        log.truncate(torn_length);
        for (key, &length) in (b'c'..).zip(appended_lengths) {
            append_put(&mut log, key, &vec![b'y'; length]);
        }
        shell.save("old/000010.log", log);
        let summary = shell.ok("import old new");
        assert!(
            summary.contains("000010.log was appended to after a torn record at offset 27"),
            "{summary}"
        );
        let db = Db::open(shell.path("new"))?;
        let keys: String =
            ('a'..='e').filter(|&key| db.contains_key([key as u8]).unwrap()).collect();
        assert_eq!(keys, expected_keys, "torn at {torn_length}");
    }
    Ok(())
}

#[test]
fn corruption_before_later_log_records_is_not_taken_for_a_torn_record() -> TestResult {
    let (shell, mut embedded_log, mut log) = (copy_fixture()?, Vec::new(), Vec::new());
    append_put(&mut embedded_log, b'z', b"1");
    append_put(&mut log, b'a', &[&embedded_log[..], b"end"].concat());
    let first_record_length = log.len();
    append_put(&mut log, b'b', &[b'x'; 40_000]);
    append_put(&mut log, b'c', b"1");
    for bit in 0..8 * first_record_length {
        let mut corrupt_log = log.clone();
        corrupt_log[bit / 8] ^= 1 << (bit % 8);
        shell.save("old/000010.log", corrupt_log);
        let error = LevelDb::open(shell.path("old"))?.cautions().expect_err(&format!("bit {bit}"));
        assert_eq!(error.kind(), ErrorKind::Corruption);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn a_writer_in_the_same_process_is_detected_and_keeps_its_lock() -> TestResult {
    let shell = copy_fixture()?;
    let lock = fs::File::create(shell.path("old/LOCK"))?;
    rustix::fs::fcntl_lock(&lock, rustix::fs::FlockOperation::LockExclusive)?;
    assert_eq!(LevelDb::open(shell.path("old")).unwrap_err().kind(), ErrorKind::Locked);
    assert_rejected(&shell, "in use");
    Ok(())
}
