//! Has real LevelDB write a database of several levels, with overwrites and deletes, and checks that
//! it imports equal to LevelDB's own scan. `--keep` saves a small one as the tests' fixture.

mod leveldb;

use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use leveldb::{LevelDb, Settings};
use siftdb::lab::{Benchmark, Model, Outcome, Shape, Start, Store, Workload};
use siftdb::{Db, Options};

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 5_000_000)]
    entries: usize,
    #[arg(long, default_value_t = 4 << 20)]
    write_buffer_bytes: usize,
    /// Write the database as `db` in this new directory, and LevelDB's scan of it as `scan.hex`
    #[arg(long)]
    keep: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Outcome {
    let Args { entries, write_buffer_bytes, keep, .. } = Args::parse();
    let scratch = tempfile::tempdir()?;
    keep.iter().try_for_each(std::fs::create_dir)?;
    let (source, target) =
        (keep.as_deref().unwrap_or(scratch.path()).join("db"), scratch.path().join("new"));
    let settings = Settings {
        write_buffer_bytes,
        cache_bytes: 8 << 20,
        compression: siftdb::Compression::Lz4,
        syncs: false,
        verifies: true,
        siftdb_filter: None,
        siftdb_min_blob_size: None,
        ribbon_bloom_bits: 0.0,
        prefix_len: None,
    };

    let writer = LevelDb::open(&source, settings, 2 << 20)?;
    let mut model =
        Model::new(&Workload::generated(entries, if keep.is_some() { 48 } else { 100 }, 1)?);
    model.script(Benchmark::FillRandom, Shape::new(entries)).run(&writer)?;
    // The snapshot leaves some keys with several versions in one table.
    let snapshot = writer.snapshot();
    for benchmark in [Benchmark::Overwrite, Benchmark::DeleteRandom, Benchmark::Overwrite] {
        model.script(benchmark, Shape::new(entries / 5)).run(&writer)?;
    }
    drop(snapshot);
    let mut expected = String::new();
    writer.scan(Start::First, |key, value| {
        expected.extend([&hex::encode(key), "\t", &hex::encode(value), "\n"]);
        true
    })?;
    drop(writer);

    let (start, leveldb) = (Instant::now(), siftdb::leveldb::LevelDb::open(&source)?);
    let keys = leveldb.import(&target, Options::default())?;
    println!("imported {keys} keys in {:.1?}, from:", start.elapsed());
    for run in leveldb.layout()?.runs {
        println!("  level {}: {} tables", run.level, run.tables.len());
    }
    let (imported, mut lines) = (Db::open(&target)?, expected.lines());
    for entry in imported.iter() {
        let (key, value) = entry?;
        assert_eq!(Some(&*format!("{}\t{}", hex::encode(key), hex::encode(value))), lines.next());
    }
    assert_eq!(lines.next(), None);
    println!("equal to LevelDB's own scan");
    Ok(keep.map_or(Ok(()), |dir| std::fs::write(dir.join("scan.hex"), expected))?)
}
