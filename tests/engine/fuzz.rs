//! Nonsense under valid checksums, which reaches the decoders.

use std::path::Path;

use fastrand::Rng;
use siftdb::fs::SimulatedDisk;
use siftdb::{Compaction, Compression, Db, Durability, ErrorKind};

use crate::allocator::peak_heap;
use crate::damage::{create_sample, files, options, read, with_file};
use crate::support::{TestResult, contents, inline, key, simulated, until_total};

/// A byte range of a file that has a checksum, and where that is stored.
struct Checked {
    bytes: std::ops::Range<usize>,
    seed: u32,
    stored_at: usize,
}

fn crc(seed: u32, bytes: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

/// Every checksum of a sound file, inner ones first, as `docs/formats.md` describes them.
fn checksums(path: &Path, file: &[u8]) -> Vec<Checked> {
    let stem = path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
    let manifest_number = stem.strip_prefix("MANIFEST-");
    let number: u32 = manifest_number.unwrap_or(stem).parse().unwrap_or(0);
    let seed = |offset: usize| number.wrapping_mul(0x9e37_79b1).wrapping_add(offset as u32);
    let sealed =
        |start: usize, end: usize| Checked { bytes: start..end - 4, seed: 0, stored_at: end - 4 };
    let (mut all, mut at) = (Vec::new(), 0);
    // A manifest log has the record format of a WAL.
    match path.extension().and_then(|ending| ending.to_str()).or(manifest_number.and(Some("log"))) {
        Some("log") => {
            while let Some(len) =
                file[at..].first_chunk().map(|len| u32::from_le_bytes(*len) as usize)
            {
                all.push(Checked {
                    bytes: at + 16..at + 16 + len,
                    seed: seed(at),
                    stored_at: at + 4,
                });
                all.push(Checked { bytes: at..at + 12, seed: seed(at), stored_at: at + 12 });
                at += 16 + len;
            }
        }
        Some("sst") => {
            while let Some(end) = (at + 1..file.len() - 35)
                .find(|&end| crc(seed(at), &file[at..end]) == file[end..end + 4])
            {
                // A prefix filter block has a short header before its sketch.
                let sketch_start =
                    (at..end.min(at + 8)).find(|&start| file[start..end].starts_with(b"sift"));
                all.extend(sketch_start.map(|start| sealed(start, end - 1)));
                all.push(Checked { bytes: at..end, seed: seed(at), stored_at: end });
                at = end + 4;
            }
            assert_eq!(at, file.len() - 32);
            all.push(sealed(at, file.len()));
        }
        _ => all.push(sealed(0, file.len())),
    }
    all
}

fn mend(checksums: &[Checked], file: &mut [u8]) {
    for Checked { bytes, seed, stored_at } in checksums {
        let sum = crc(*seed, &file[bytes.clone()]);
        file[*stored_at..][..4].copy_from_slice(&sum);
    }
}

/// Uses a database in every way. Errors are fine here; a panic, a hang or a huge allocation is not.
fn exercise(disk: &SimulatedDisk) -> siftdb::Result<()> {
    let _ = siftdb::verify("/db", &options(disk));
    let _ = siftdb::repair("/db", "/new", &options(disk));
    let db = Db::open_with("/db", options(disk).compaction(Compaction::Leveled))?;
    for name in db.keyspace_names().iter().map(String::as_str).chain([""]) {
        let keyspace = crate::script::keyspace(&db, name)?;
        let _ = (
            keyspace.iter().count(),
            keyspace.iter().rev().count(),
            keyspace.range(key(4)..key(33)).count(),
            [3, 15, 31, 55].map(|number| keyspace.prefix(&key(number)[..10]).rev().count()),
            keyspace.explain_prefix(key(15), Default::default()),
        );
        let _ = (
            keyspace.get_many((0..41).map(key)),
            keyspace.stats(),
            keyspace.approximate_size(key(4)..),
        );
        let _ = (keyspace.wait_for_compactions(), keyspace.compact_all());
    }
    contents(&db).map(drop)
}

const MAX_HEAP_BYTES: usize = 4 << 20;

fn fuzz(cases: u64) -> TestResult {
    let (disk, db) = create_sample(Durability::Process, usize::MAX)?;
    db.close()?;
    fuzz_files(&disk, cases, MAX_HEAP_BYTES)?;
    fuzz_files(&crate::blobs::create_small_sample()?, cases / 4, MAX_HEAP_BYTES)?;
    fuzz_files(
        &crate::compression::of_excerpts(350, Compression::Lz4)?.0,
        cases / 10,
        MAX_HEAP_BYTES,
    )?;
    // A valid zstd frame of 1 KiB can hold 32 MiB.
    fuzz_files(&crate::zstd::create_small_sample()?, cases / 20, 16 * MAX_HEAP_BYTES)
}

fn fuzz_files(disk: &SimulatedDisk, cases: u64, max_heap_bytes: usize) -> TestResult {
    let mut targets = Vec::new();
    for path in files(disk)? {
        let bytes = read(disk, &path)?;
        targets.push((checksums(&path, &bytes), path, bytes));
    }
    let accepted = std::sync::atomic::AtomicU64::new(0);
    until_total(cases, |seed| {
        let mut rng = Rng::with_seed(seed);
        let (checksums, path, bytes) = &targets[rng.usize(..targets.len())];
        let (mut bytes, target) =
            (bytes.clone(), checksums[rng.usize(..checksums.len())].bytes.clone());
        for _ in 0..rng.usize(1..4) {
            let end = if rng.bool() { target.end } else { target.end.min(target.start + 40) };
            let at = rng.usize(target.start..end);
            match rng.u8(..4) {
                0 => bytes[at..target.end.min(at + rng.usize(1..10))].fill(0xff),
                1 => bytes[at] = bytes[at].wrapping_add_signed(rng.i8(-2..3)),
                _ => bytes[at] = [0, rng.u8(..)][rng.usize(..2)],
            }
        }
        mend(checksums, &mut bytes);
        let damaged = with_file(disk, path, &bytes)?;
        let (outcome, heap) = peak_heap(|| exercise(&damaged));
        assert!(heap < max_heap_bytes, "{heap} bytes of heap");
        accepted.fetch_add(outcome.is_ok().into(), std::sync::atomic::Ordering::Relaxed);
        Ok(1)
    });
    assert!(
        (cases / 10..cases * 9 / 10).contains(&accepted.into_inner()),
        "some must get past the decoders"
    );
    Ok(())
}

#[test]
fn invalid_bytes_under_valid_checksums_cause_no_panic_hang_or_huge_allocation() -> TestResult {
    fuzz(4000)
}

#[test]
#[ignore = "the long version"]
fn a_million_mutations_cause_no_panic() -> TestResult {
    fuzz(1_000_000)
}

#[test]
fn a_scan_over_a_range_deletion_ends_though_stored_keys_are_out_of_order() -> TestResult {
    let (disk, db) = simulated(inline().compression(Compression::None))?;
    (b'a'..=b'z').try_for_each(|letter| db.put([letter], "value"))?;
    db.flush()?;
    db.delete_range("m".."o")?;
    db.close()?;
    let path = Path::new("/db/000003.sst");
    let sound = read(&disk, path)?;
    for letter in *b"cx" {
        let entry = [&[letter], &b"value"[..]].concat();
        let mut bytes = sound.clone();
        bytes[sound.windows(entry.len()).position(|at| at == entry).ok_or("no such entry")?] = b'm';
        mend(&checksums(path, &sound), &mut bytes);
        let damaged = with_file(&disk, path, &bytes)?;
        assert_eq!(siftdb::verify("/db", &options(&damaged))?.damage.len(), 1);
        let db = Db::open_with("/db", options(&damaged))?;
        assert!(db.iter().nth(26).is_none() && db.iter().rev().nth(26).is_none());
    }
    Ok(())
}

#[test]
fn verify_reports_a_prefix_filter_that_rejects_a_stored_prefix() -> TestResult {
    let extractor = siftdb::PrefixExtractor::FixedLength(2);
    let (disk, db) = simulated(inline().filter(siftdb::Filter::None).prefix_extractor(extractor))?;
    db.put("ab1", "")?;
    db.flush()?;
    db.close()?;
    let path = files(&disk)?.into_iter().find(|path| path.extension() == Some("sst".as_ref()));
    let path = path.ok_or("no table")?;
    let original = read(&disk, &path)?;
    let magic_offset = original.windows(8).position(|window| window == b"siftline");
    let mut bytes = original.clone();
    // The one cache line follows the signature, the probe count and the line count.
    bytes[magic_offset.ok_or("no prefix filter")? + 14..][..64].fill(0);
    mend(&checksums(&path, &original), &mut bytes);
    let damage = siftdb::verify("/db", &options(&with_file(&disk, &path, &bytes)?))?.damage;
    assert!(damage.len() == 1 && damage[0].to_string().contains("prefix filter"), "{damage:?}");
    Ok(())
}

#[test]
fn a_newer_format_is_refused_by_name() -> TestResult {
    let (disk, db) = create_sample(Durability::Process, usize::MAX)?;
    db.close()?;
    for path in files(&disk)? {
        let mut bytes = read(&disk, &path)?;
        let checksums = checksums(&path, &bytes);
        let magic = bytes
            .windows(5)
            .rposition(|w| [b"siftt", b"siftm", b"siftw", b"sifte"].iter().any(|m| m[..] == *w));
        bytes[magic.ok_or("no signature")? + 8] = 9;
        for Checked { bytes: range, seed, stored_at } in checksums {
            let sum = crc(seed, &bytes[range]);
            bytes[stored_at..][..4].copy_from_slice(&sum);
        }
        // A table is opened by the first read of it.
        let error = Db::open_with("/db", options(&with_file(&disk, &path, &bytes)?))
            .and_then(|db| contents(&db))
            .err()
            .ok_or("it opened")?;
        assert_eq!((error.kind(), error.path()), (ErrorKind::UnsupportedVersion, Some(&*path)));
        assert!(error.to_string().contains("format version 9"));
    }
    Ok(())
}
