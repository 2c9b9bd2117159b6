//! Lists whose length the input decides: a failed allocation is an error, and a retry succeeds.

use std::io;

use siftdb::{Compaction, Compression, Db, Filter, Options};

use crate::allocator::{MIN_FAILING_BYTES, run_with_heap_limit};
use crate::support::{
    TestResult, contents, copy_of, files, key, kind_of, open, scattered, scratch_dir, stepped,
};

fn create_options() -> Options {
    stepped().compaction(Compaction::Manual).filter(Filter::None)
}

/// Retries `operation` under a rising heap limit, so that each large allocation that raises the
/// heap's peak fails in turn. The first attempt must fail.
#[track_caller]
fn retry_with_more_memory<T>(mut operation: impl FnMut() -> siftdb::Result<T>) -> T {
    for limit_bytes in (0..64 << 20).step_by(MIN_FAILING_BYTES) {
        match run_with_heap_limit(limit_bytes, &mut operation) {
            Ok(output) => {
                assert!(limit_bytes > 0, "the operation made no large allocation");
                return output;
            }
            Err(error) => {
                let kind = error.io_error().map(io::Error::kind);
                assert_eq!(kind, Some(io::ErrorKind::OutOfMemory), "{error}");
            }
        }
    }
    panic!("the operation fails with 64 MiB of heap");
}

fn count_entries(db: &Db) -> siftdb::Result<u64> {
    db.iter().try_fold(0, |count, entry| entry.map(|_| count + 1))
}

#[test]
fn sorting_a_memtable_without_memory_is_an_error() -> TestResult {
    const KEY_COUNT: u64 = 20_000;
    let (_directory, db) = open(create_options())?;
    // The second scan sorts the first scan's keys again, together with the new ones.
    for key_count in [KEY_COUNT, 2 * KEY_COUNT] {
        let first_index = key_count - KEY_COUNT;
        scattered(KEY_COUNT).into_iter().try_for_each(|i| db.put(key(first_index + i), ""))?;
        assert_eq!(retry_with_more_memory(|| count_entries(&db)), key_count);
    }
    retry_with_more_memory(|| db.flush());
    assert_eq!(count_entries(&db)?, 2 * KEY_COUNT);
    Ok(())
}

#[test]
fn replaying_a_wal_without_memory_is_an_error() -> TestResult {
    const KEY_COUNT: u64 = 20_000;
    let (directory, db) = open(create_options())?;
    (0..KEY_COUNT).try_for_each(|index| db.put(key(index), ""))?;
    let killed_copy = copy_of(directory.path())?;
    let recovered = retry_with_more_memory(|| Db::open_with(killed_copy.path(), create_options()));
    assert_eq!(count_entries(&recovered)?, KEY_COUNT);
    Ok(())
}

#[test]
fn building_or_decoding_an_index_without_memory_is_an_error() -> TestResult {
    // Two keys do not fit in a block. The keys of a pair differ only in their last byte, so the
    // separator between them is a whole key.
    let create_key = |index: u64| [key(index / 2), vec![0; 2000], vec![index as u8 % 2]].concat();
    let (directory, db) = open(create_options())?;
    (0..400).try_for_each(|index| db.put(create_key(index), [0; 1100]))?;
    retry_with_more_memory(|| db.flush());
    db.close()?;
    let db = Db::open_with(directory.path(), create_options())?;
    assert!(retry_with_more_memory(|| db.contains_key(create_key(7))));
    assert_eq!(count_entries(&db)?, 400);
    Ok(())
}

#[test]
fn range_tombstones_without_memory_are_an_error() -> TestResult {
    const TOMBSTONE_COUNT: u64 = 3000;
    let (directory, db) = open(create_options())?;
    (0..4 * TOMBSTONE_COUNT).try_for_each(|index| db.put(key(index), ""))?;
    db.flush()?;
    // The second read merges the new tombstones with the first read's.
    for remainder in [0, 2] {
        for index in (0..TOMBSTONE_COUNT).map(|index| 4 * index + remainder) {
            db.delete_range(key(index)..key(index + 1))?;
        }
        assert!(!retry_with_more_memory(|| db.contains_key(key(remainder))));
    }
    retry_with_more_memory(|| db.flush());
    db.close()?;

    let db = Db::open_with(directory.path(), create_options())?;
    assert!(!retry_with_more_memory(|| db.contains_key(key(2))));
    assert_eq!(count_entries(&db)?, 2 * TOMBSTONE_COUNT);
    retry_with_more_memory(|| db.compact_all());
    assert_eq!(count_entries(&db)?, 2 * TOMBSTONE_COUNT);
    Ok(())
}

#[test]
fn get_many_without_memory_is_an_error() -> TestResult {
    const KEY_COUNT: usize = 20_000;
    let (_directory, db) = open(create_options())?;
    db.put("key", "value")?;
    let snapshot = db.snapshot();
    // The filter hides the iterator's length, so that its keys are collected by growing a vector.
    let create_keys = || std::iter::repeat_n("key", KEY_COUNT).filter(|_| true);
    for values in [
        retry_with_more_memory(|| db.get_many(create_keys())),
        retry_with_more_memory(|| snapshot.get_many(create_keys())),
        retry_with_more_memory(|| db.begin().get_many(create_keys())),
    ] {
        assert_eq!(values, vec![db.get("key")?; KEY_COUNT]);
    }
    assert!(db.get_many(std::iter::repeat("key")).is_err());
    Ok(())
}

#[test]
fn repair_without_memory_does_not_restore_deleted_keys() -> TestResult {
    const TOMBSTONE_COUNT: u64 = 3000;
    let (directory, db) = open(create_options())?;
    (0..TOMBSTONE_COUNT).step_by(100).try_for_each(|index| db.put(key(2 * index), ""))?;
    db.put("retained", "")?;
    db.flush()?;
    (0..TOMBSTONE_COUNT)
        .try_for_each(|index| db.delete_range(key(2 * index)..key(2 * index + 1)))?;
    db.flush()?;
    let expected = contents(&db)?;
    db.close()?;
    // Without a manifest, corruption in a table is skipped without a loss of its own.
    for path in files(directory.path(), "")? {
        if path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"MANIFEST")) {
            std::fs::remove_file(path)?;
        }
    }
    let output = scratch_dir();
    retry_with_more_memory(|| siftdb::repair(directory.path(), output.path(), &create_options()));
    assert_eq!(contents(&Db::open(output.path())?)?, expected);
    Ok(())
}

#[test]
fn inspecting_a_large_value_without_memory_is_an_error() -> TestResult {
    let (directory, db) =
        open(create_options().min_blob_size(usize::MAX).compression(Compression::None))?;
    let value = vec![7; 1 << 20];
    db.put("key", &value)?;
    let killed_copy = copy_of(directory.path())?;
    db.flush()?;
    let expected = ("value", siftdb::inspect::Field::Bytes(value[..].into()));

    let (table, mut parts) = (&files(directory.path(), ".sst")?[0], Vec::new());
    let mut add_part = |part| {
        parts.push(part);
        true
    };
    retry_with_more_memory(|| siftdb::inspect::list_entries(table, &mut add_part));
    let log = &files(killed_copy.path(), ".log")?[0];
    retry_with_more_memory(|| siftdb::inspect::file(log, &mut add_part));
    assert!(parts[0].fields.contains(&expected));
    assert!(parts.iter().flat_map(|part| &part.parts).any(|put| put.fields.contains(&expected)));
    Ok(())
}

#[test]
fn seek_without_memory_for_the_search_tree_succeeds() -> TestResult {
    let (_directory, db) = open(create_options())?;
    (0..20_000).try_for_each(|index| db.put(key(2 * index), ""))?;
    // A full scan sorts the memtable, and leaves the search tree to the first seek.
    count_entries(&db)?;
    for (target, expected) in [(100, 100), (101, 102)] {
        let entry = run_with_heap_limit(0, || db.range(key(target)..).next()).transpose()?;
        assert_eq!(entry.map(|(key, _)| key.to_vec()), Some(key(expected)));
    }
    Ok(())
}

#[test]
fn encoding_a_manifest_without_memory_is_an_error() -> TestResult {
    let (_directory, db) = open(create_options())?;
    // The manifest stores the first and last key of each table.
    for index in 0..20 {
        db.put([index; 10_000], "")?;
        db.flush()?;
    }
    let output = scratch_dir();
    retry_with_more_memory(|| db.checkpoint(output.path()));
    assert_eq!(count_entries(&Db::open_with(output.path(), create_options())?)?, 20);
    Ok(())
}

#[test]
fn bulk_load_without_memory_is_an_error() -> TestResult {
    const KEY_COUNT: u64 = 20_000;
    let (_directory, db) = open(create_options())?;
    retry_with_more_memory(|| {
        let mut load = db.bulk_load()?;
        (0..KEY_COUNT).try_for_each(|index| load.put(key(index), ""))?;
        load.finish()
    });
    assert_eq!(count_entries(&db)?, KEY_COUNT);
    Ok(())
}

#[test]
fn growing_a_read_set_without_memory_is_an_error() -> TestResult {
    const READ_COUNT: u64 = 10_000;
    let (_directory, db) = open(create_options())?;
    let read_key = |transaction: &siftdb::Transaction, index| transaction.get(key(index)).map(drop);
    let read_prefix = |transaction: &siftdb::Transaction, index| {
        transaction.prefix(key(2 * index)).next().transpose().map(drop)
    };
    for read in [read_key, read_prefix] {
        let transaction = db.begin();
        retry_with_more_memory(|| (0..READ_COUNT).try_for_each(|index| read(&transaction, index)));
        transaction.put("output", "")?;
        db.delete(key(READ_COUNT - 2))?;
        assert_eq!(
            transaction.commit().map_err(|error| error.kind()),
            Err(siftdb::ErrorKind::Conflict)
        );
    }
    Ok(())
}

#[test]
fn listing_many_tables_without_memory_is_an_error() -> TestResult {
    let create_options =
        || create_options().write_buffer_size(1 << 10).compression(Compression::None);
    let (directory, db) = open(create_options())?;
    let mut load = db.bulk_load()?;
    (0..1100).try_for_each(|index| load.put(key(index), [0; 5000]))?;
    load.finish()?;
    let table_count = retry_with_more_memory(|| db.layout()).runs[0].tables.len();
    assert!(table_count > 1024, "{table_count} tables");
    db.close()?;

    let db = retry_with_more_memory(|| Db::open_with(directory.path(), create_options()));
    assert_eq!(count_entries(&db)?, 1100);
    let output = scratch_dir();
    retry_with_more_memory(|| db.checkpoint(output.path()));
    let report = retry_with_more_memory(|| siftdb::verify(output.path(), &create_options()));
    assert_eq!((report.tables, report.damage.len()), (table_count as u64, 0));
    for name in ["MANIFEST", "MANIFEST-000002"] {
        let mut part_count = 0;
        retry_with_more_memory(|| {
            part_count = 0;
            siftdb::inspect::file(output.path().join(name), |part| {
                part_count += count_parts(&part);
                true
            })
        });
        assert!(part_count > table_count);
    }
    Ok(())
}

fn count_parts(part: &siftdb::inspect::Part) -> usize {
    1 + part.parts.iter().map(count_parts).sum::<usize>()
}

#[test]
fn inspecting_range_tombstones_without_memory_is_an_error() -> TestResult {
    // A power of two, so that decoding leaves no unused capacity and needs less than describing.
    const TOMBSTONE_COUNT: u64 = 8192;
    let (directory, db) = open(create_options())?;
    (0..TOMBSTONE_COUNT).try_for_each(|index| db.put(key(2 * index), ""))?;
    db.flush()?;
    (0..TOMBSTONE_COUNT)
        .try_for_each(|index| db.delete_range(key(2 * index)..key(2 * index + 1)))?;
    db.flush()?;
    let table = directory.path().join(&db.layout()?.runs[0].tables[0].file);
    let mut child_count = 0;
    retry_with_more_memory(|| {
        siftdb::inspect::file(&table, |part| {
            child_count += part.parts.len() as u64;
            true
        })
    });
    assert_eq!(child_count, TOMBSTONE_COUNT);
    Ok(())
}

#[test]
fn an_oversized_range_bound_is_not_copied_whole() -> TestResult {
    let (_directory, db) = open(create_options())?;
    let bound = vec![b'k'; 16 << 20];
    let longest_key = &bound[..siftdb::MAX_KEY_BYTES];
    for key in [longest_key, b"a", b"z"] {
        db.put(key, "")?;
    }
    run_with_heap_limit(4 << 20, || {
        assert_eq!(db.range(..&bound).count(), 2);
        assert_eq!(db.range(&bound..).count(), 1);
        assert_eq!(db.prefix(&bound).count(), 0);
        assert_eq!(kind_of(db.delete_range(..&bound)), Some(siftdb::ErrorKind::InvalidInput));
        assert_eq!(kind_of(db.delete_prefix(&bound)), Some(siftdb::ErrorKind::InvalidInput));
    });
    Ok(())
}

#[cfg(feature = "leveldb")]
mod leveldb {
    use std::fs;
    use std::path::Path;

    use siftdb::inspect::{Field, Part};
    use siftdb::leveldb::{LevelDb, inspect_file};

    use super::{TestResult, create_options, retry_with_more_memory, scratch_dir};

    fn compute_checksum(bytes: &[u8]) -> [u8; 4] {
        crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
    }

    /// Always four bytes, so that sizes do not depend on `value`.
    fn encode_varint(value: usize) -> Vec<u8> {
        let [low, middle, high, top] = [0, 7, 14, 21].map(|shift| (value >> shift) as u8);
        vec![low | 0x80, middle | 0x80, high | 0x80, top]
    }

    /// With its length, and the trailer of a put with sequence number 0.
    fn encode_key(key: &[u8]) -> Vec<u8> {
        [&encode_varint(key.len() + 8), key, &1u64.to_le_bytes()].concat()
    }

    /// A log or manifest.
    fn encode_records(records: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
        const BLOCK_BYTES: usize = 32 << 10;
        let mut file = Vec::new();
        for record in records {
            let mut remaining = &record[..];
            while !remaining.is_empty() {
                let Some(max_len) = (BLOCK_BYTES - file.len() % BLOCK_BYTES).checked_sub(7) else {
                    file.push(0);
                    continue;
                };
                let is_first = remaining.len() == record.len();
                let payload = remaining.split_off(..remaining.len().min(max_len)).unwrap();
                let kind =
                    [[3, 4], [2, 1]][usize::from(is_first)][usize::from(remaining.is_empty())];
                let checked_bytes = [&[kind], payload].concat();
                file.extend(compute_checksum(&checked_bytes));
                file.extend((payload.len() as u16).to_le_bytes());
                file.extend(checked_bytes);
            }
        }
        file
    }

    /// A block with one put.
    fn encode_block(key: &[u8], value: &[u8]) -> Vec<u8> {
        let key = encode_key(key);
        [&[0], &key[..4], &encode_varint(value.len()), &key[4..], value, &[0; 4]].concat()
    }

    /// A table with one data block.
    fn encode_table(stored_block: &[u8], compression: u8) -> Vec<u8> {
        let mut file = Vec::new();
        let mut append_block = |block: &[u8], compression: u8| {
            let start = file.len();
            file.extend([block, &[compression]].concat());
            file.extend(compute_checksum(&file[start..]));
            [encode_varint(start), encode_varint(block.len())].concat()
        };
        let data_handle = append_block(stored_block, compression);
        let metaindex_handle = append_block(&[0; 4], 0);
        let index_handle = append_block(&encode_block(b"z", &data_handle), 0);
        let magic = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
        [&file[..], &metaindex_handle, &index_handle, &[0; 24], &magic].concat()
    }

    /// A version edit that sets the log number, and adds a table to level 1.
    fn encode_edit(number: usize, file_size: usize, smallest: &[u8], largest: &[u8]) -> Vec<u8> {
        let (number, file_size) = (encode_varint(number), encode_varint(file_size));
        [vec![2, 0, 7, 1], number, file_size, encode_key(smallest), encode_key(largest)].concat()
    }

    fn write_manifest(directory: &Path, edits: impl IntoIterator<Item = Vec<u8>>) -> TestResult {
        fs::write(directory.join("CURRENT"), "MANIFEST-000001\n")?;
        Ok(fs::write(directory.join("MANIFEST-000001"), encode_records(edits))?)
    }

    #[track_caller]
    fn inspect_first_part(path: &Path) -> Part {
        let mut first_part = None;
        retry_with_more_memory(|| {
            inspect_file(path, |part| {
                first_part = Some(part);
                false
            })
        });
        first_part.expect("the file has a part")
    }

    #[test]
    fn decoding_a_batch_without_memory_is_an_error() -> TestResult {
        const DELETE_COUNT: usize = 10_000;
        // The sequence number, the count, and deletions of the empty key.
        let count = (DELETE_COUNT as u32).to_le_bytes();
        let batch = [&1u64.to_le_bytes()[..], &count, &[0; 2 * DELETE_COUNT]].concat();
        let directory = scratch_dir();
        let path = directory.path().join("000003.log");
        fs::write(&path, encode_records([batch]))?;
        assert_eq!(inspect_first_part(&path).parts.len(), DELETE_COUNT);
        Ok(())
    }

    #[test]
    fn growing_a_zstd_window_without_memory_is_an_error() -> TestResult {
        // A frame with a window of 128 MiB, which is more than the test ever makes available.
        let mut frame = vec![0x28, 0xb5, 0x2f, 0xfd, 0, 17 << 3];
        for chunk in encode_block(b"key", &vec![7; 6 << 20]).chunks(128 << 10) {
            let is_run = chunk.iter().all(|&byte| byte == chunk[0]);
            frame.extend(&(chunk.len() << 3 | usize::from(is_run) << 1).to_le_bytes()[..3]);
            frame.extend(if is_run { &chunk[..1] } else { chunk });
        }
        // An empty last block.
        frame.extend([1, 0, 0]);
        let directory = scratch_dir();
        let path = directory.path().join("000003.ldb");
        fs::write(&path, encode_table(&frame, 2))?;
        let expected = ("last", Field::Bytes(b"key"[..].into()));
        assert!(inspect_first_part(&path).fields.contains(&expected));
        Ok(())
    }

    #[test]
    fn reading_a_manifest_of_many_tables_without_memory_is_an_error() -> TestResult {
        let directory = scratch_dir();
        let edits = (0..10_000).map(|number| encode_edit(number, 0, b"a", b"a"));
        write_manifest(directory.path(), edits)?;
        let source = retry_with_more_memory(|| LevelDb::open(directory.path()));
        // The tables are sorted before the first one is found to be missing.
        retry_with_more_memory(|| match source.layout() {
            Err(error) if error.kind() == siftdb::ErrorKind::Corruption => Ok(()),
            result => result.map(|_| panic!("the tables are missing")),
        });
        Ok(())
    }

    #[test]
    fn importing_a_large_value_through_a_scratch_copy_without_memory_is_an_error() -> TestResult {
        let (directory, output, value) = (scratch_dir(), scratch_dir(), vec![7; 1 << 20]);
        // The second table's key is out of order, which makes the import start again.
        let mut edits = Vec::new();
        for (number, key, value) in [(1, b"c", &[][..]), (2, b"a", &[]), (3, b"b", &value)] {
            let block = snap::raw::Encoder::new().compress_vec(&encode_block(key, value))?;
            let table = encode_table(&block, 1);
            edits.push(encode_edit(number, table.len(), b"a", b"c"));
            fs::write(directory.path().join(format!("{number:06}.ldb")), table)?;
        }
        write_manifest(directory.path(), edits)?;
        let (source, target) = (LevelDb::open(directory.path())?, output.path().join("new"));
        assert_eq!(retry_with_more_memory(|| source.import(&target, create_options())), 3);
        assert!(siftdb::Db::open(&target)?.get("b")?.is_some_and(|stored| stored == value));
        Ok(())
    }

    #[test]
    fn describing_a_long_key_without_memory_is_an_error() -> TestResult {
        let (directory, key) = (scratch_dir(), vec![b'k'; 1 << 20]);
        let table = encode_table(&encode_block(&key, &key), 0);
        fs::write(directory.path().join("000003.ldb"), &table)?;
        write_manifest(directory.path(), [encode_edit(3, table.len(), &key, &key)])?;

        let field = Field::Bytes(key[..].into());
        let block = inspect_first_part(&directory.path().join("000003.ldb"));
        assert!(block.fields.contains(&("last", field.clone())));
        let edit = inspect_first_part(&directory.path().join("MANIFEST-000001"));
        assert!(edit.parts[1].fields.contains(&("largest", field)));
        let source = LevelDb::open(directory.path())?;
        assert!(retry_with_more_memory(|| source.layout()).runs[0].tables[0].largest == key);
        assert!(
            retry_with_more_memory(|| source.explain(&key)).value.is_some_and(|value| value == key)
        );
        Ok(())
    }
}
