//! Stored databases keep opening, whole. The fixture of a released format is never written again.

use std::fs;
use std::path::Path;

use siftdb::{Compaction, Compression, Db, Filter, KeyspaceOptions, Options};
use tempfile::TempDir;

use crate::script::{Edit, Step, keyspace};
use crate::support::{Contents, TestResult, contents, copy_of, files, key, scratch_dir, stepped};

pub const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

pub const KEYSPACES: [(&str, Filter, Compression, Compaction); 4] = [
    ("", Filter::monkey(10.0), Compression::Lz4, Compaction::Leveled),
    ("bloom", Filter::bloom(7.5), Compression::None, Compaction::Tiered { runs_per_level: 3 }),
    ("leveldb", Filter::leveldb(10), Compression::Lz4, Compaction::Manual),
    ("ñone", Filter::None, Compression::None, Compaction::Leveled),
];

/// Puts, deletes and a range deletion in each keyspace, as one batch.
fn build_round(round: u64) -> Step {
    let edits = (0..60).map(|i| match key(i * (round + 2)) {
        key if i % 7 == round => Edit::Delete(key),
        key if i == 30 => Edit::DeletePrefix(key[..10].into()),
        key => Edit::Put(key, format!("round {round} ").repeat(i as usize % 9).into()),
    });
    Step::Batch(
        KEYSPACES
            .iter()
            .flat_map(|&(name, ..)| edits.clone().map(move |edit| (name, edit)))
            .collect(),
    )
}

/// What is written before a snapshot, and under it. The last of it is only in the logs.
pub fn build_history() -> [Vec<Step>; 2] {
    let put = |name, key: &[u8], len| Step::Write((name, Edit::Put(key.into(), vec![7; len])));
    let from = |key: &[u8]| (std::ops::Bound::Included(key.into()), std::ops::Bound::Unbounded);
    // Enough keys for a dense key sketch.
    let load = (0..12_000u16).map(|i| (i.to_be_bytes().into(), Vec::new())).collect();
    // Enough text for a dictionary.
    let text = (0..400)
        .map(|i| ("", Edit::Put(format!("text/{i}").into(), crate::compression::excerpt(i))));
    let before = vec![
        Step::Batch(text.collect()),
        Step::Flush,
        build_round(0),
        put("bloom", b"a block of its own", 130 << 10),
        put("", b"", 1),
        put("", b"z", 1),
        Step::Flush,
        Step::Settle,
        build_round(1),
        Step::Flush,
        build_round(2),
    ];
    let under = vec![
        build_round(3),
        Step::Write(("", Edit::DeleteRange(from(b"y")))),
        Step::Flush,
        Step::BulkLoad("leveldb", load),
        put("dropped", b"gone", 1),
        Step::DropKeyspace("dropped"),
        build_round(4),
        // This overfills the memtable, so that two logs are in use.
        put("ñone", b"logged", 200 << 10),
        Step::Sync,
        Step::Transaction(vec![("", Edit::Put(b"last".into(), b"write".into()))]),
    ];
    [before, under]
}

/// The database as a kill leaves it, and after a close.
fn write_history() -> TestResult<[(&'static str, TempDir); 2]> {
    let dir = scratch_dir();
    let db = Db::open_with(dir.path(), stepped().write_buffer_size(200 << 10))?;
    for (name, filter, compression, compaction) in KEYSPACES {
        let options = KeyspaceOptions::default().filter(filter).compression(compression);
        keyspace(&db, name)?.configure(options.compaction(compaction))?;
    }
    let [before, under] = build_history();
    before.iter().try_for_each(|step| step.run(&db))?;
    let _snapshot = db.snapshot();
    under.iter().try_for_each(|step| step.run(&db))?;
    let killed = copy_of(dir.path())?;
    db.close()?;
    Ok([("killed", killed), ("closed", dir)])
}

/// The contents of every fixture.
pub fn compute_expected_contents() -> Contents {
    let mut expected = Contents::new();
    build_history().iter().flatten().for_each(|step| step.apply(&mut expected));
    expected
}

fn assert_reads_whole(stored: &Path) -> TestResult {
    let (dir, expected) = (copy_of(stored)?, compute_expected_contents());
    assert!(siftdb::verify(dir.path(), &Options::default())?.damage.is_empty());
    for options in [stepped().read_only(true), stepped().create_if_missing(false)] {
        let db = Db::open_with(dir.path(), options)?;
        assert!(contents(&db)? == expected);
        for ((name, key), value) in &expected {
            assert_eq!(keyspace(&db, name)?.get(key)?.as_deref(), Some(&value[..]));
        }
        for (name, filter, compression, compaction) in KEYSPACES {
            let stats = keyspace(&db, name)?.stats();
            assert_eq!(
                (stats.filter, stats.compression, stats.compaction),
                (filter, compression, compaction)
            );
        }
        assert!(db.keyspace("leveldb")?.estimate_stored_keys().abs_diff(12_150) < 300);
    }
    let db = Db::open(dir.path())?;
    KEYSPACES.iter().try_for_each(|(name, ..)| keyspace(&db, name)?.compact_all())?;
    assert!(contents(&db)? == expected);
    Ok(())
}

#[test]
fn databases_of_format_1_read_whole() -> TestResult {
    ["killed", "closed"]
        .iter()
        .try_for_each(|name| assert_reads_whole(&Path::new(FIXTURE).join(name)))
}

/// `SAVE_FIXTURE=NEW_DIR` keeps them, for a new format version.
#[test]
fn the_same_history_written_today_reads_whole() -> TestResult {
    for (name, dir) in write_history()? {
        assert_reads_whole(dir.path())?;
        if let Some(target) =
            std::env::var_os("SAVE_FIXTURE").map(|root| Path::new(&root).join(name))
        {
            fs::create_dir_all(&target)?;
            for path in files(dir.path(), "")? {
                fs::copy(&path, target.join(path.strip_prefix(&dir)?))?;
            }
        }
    }
    Ok(())
}
