//! Text in small values, which only a table's dictionary lets LZ4 shrink.

use std::path::PathBuf;

use siftdb::fs::{ReadMode, SimulatedDisk};
use siftdb::{Compression, Db};

use crate::damage::{files, options, read, repaired, with_file};
use crate::support::{TestResult, contents, inline, key, simulated};

/// 100 bytes from a text of 3,000 that has no repeats, so that a block alone has few.
pub fn excerpt(index: u64) -> Vec<u8> {
    let mut letters = fastrand::Rng::with_seed(1);
    let text = std::iter::repeat_with(move || letters.u8(b'a'..=b'z'));
    text.skip(fastrand::Rng::with_seed(index).u64(..2900) as usize).take(100).collect()
}

/// A closed database of one table, and that table.
pub fn of_excerpts(count: u64, compression: Compression) -> TestResult<(SimulatedDisk, PathBuf)> {
    let (disk, db) = simulated(inline().write_buffer_size(4 << 20).compression(compression))?;
    (0..count).try_for_each(|i| db.put(key(i), excerpt(i)))?;
    db.flush()?;
    db.close()?;
    let table = files(&disk)?.into_iter().find(|path| path.extension() == Some("sst".as_ref()));
    Ok((disk, table.ok_or("no table")?))
}

#[test]
fn text_shrinks_and_reads_back_in_every_mode() -> TestResult {
    let (plain, packed) =
        (of_excerpts(3000, Compression::None)?, of_excerpts(3000, Compression::Lz4)?);
    let sizes = [read(&plain.0, &plain.1)?.len(), read(&packed.0, &packed.1)?.len()];
    assert!(sizes[1] < sizes[0] * 2 / 3, "{sizes:?}");
    for mode in [ReadMode::Mapped, ReadMode::Positional] {
        for cache_bytes in [0, 64 << 10, 64 << 20] {
            let db = Db::open_with(
                "/db",
                options(&packed.0).read_only(true).read_mode(mode).cache_size(cache_bytes),
            )?;
            for i in 0..3000 {
                assert_eq!(db.get(key(i))?.as_deref(), Some(&excerpt(i)[..]));
            }
            let values: Vec<_> =
                db.iter().rev().map(|entry| Ok(entry?.1)).collect::<TestResult<_>>()?;
            assert!(values.into_iter().eq((0..3000).rev().map(excerpt)));
        }
    }
    Ok(())
}

#[test]
fn one_flip_never_costs_a_repair_the_blocks_that_share_a_dictionary() -> TestResult {
    let (disk, table) = of_excerpts(500, Compression::Lz4)?;
    let (expected, bytes) = (repaired(&disk.after_kill())?.1, read(&disk, &table)?);
    assert!(expected == contents(&Db::open_with("/db", options(&disk).read_only(true))?)?);
    // The first blocks, and all the sections.
    for at in (0..3000).step_by(500).chain((bytes.len() - 5000..bytes.len()).rev().step_by(23)) {
        let mut flipped = bytes.clone();
        flipped[at] ^= 4;
        let damaged = with_file(&disk, &table, &flipped)?;
        assert_eq!(siftdb::verify("/db", &options(&damaged))?.damage.len(), 1);
        let found = repaired(&damaged)?.1;
        assert!(found.len() >= 490, "{} keys are left after a flip at {at}", found.len());
        assert!(found.iter().all(|(place, value)| expected.get(place) == Some(value)));
    }
    Ok(())
}

#[test]
fn only_gets_of_present_keys_pin_decompressed_blocks() -> TestResult {
    let (disk, _) = of_excerpts(3000, Compression::Lz4)?;
    for are_keys_present in [false, true] {
        let db = Db::open_with("/db", options(&disk).read_only(true).cache_size(64 << 20))?;
        // The table has about 400 blocks, in one group.
        for round in (0..).take_while(|_| db.stats().reads.blocks_read < 2000) {
            let suffix = if are_keys_present { String::new() } else { format!("-{round}") };
            for index in 0..1000 {
                let value = db.get([&key(index), suffix.as_bytes()].concat())?;
                assert_eq!(value.is_some(), are_keys_present);
            }
        }
        // No get has read this key's block, so it is a cache hit only if its group is pinned.
        let last_block_cost = db.explain(key(2999))?.cost;
        assert_eq!(last_block_cost.cache_hits, u64::from(are_keys_present));
    }
    Ok(())
}
