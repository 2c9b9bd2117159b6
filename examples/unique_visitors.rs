//! Unique visitors, counted on two shards and merged. Someone who visits both counts once.

use std::ops::Range;

use siftdb::sketch::HyperLogLog;

/// What a shard sends home.
fn count_on_shard(visitors: Range<u32>) -> Vec<u8> {
    let mut sketch = HyperLogLog::default();
    for visitor in visitors {
        sketch.insert(format!("visitor-{visitor}"));
    }
    sketch.to_bytes()
}

fn main() -> siftdb::Result<()> {
    let mut everyone = HyperLogLog::default();
    for report in [count_on_shard(0..600_000), count_on_shard(400_000..1_000_000)] {
        let shard = HyperLogLog::from_bytes(&report)?;
        println!(
            "a shard saw about {:.0} of its 600000, in {} bytes",
            shard.estimate(),
            report.len()
        );
        everyone.merge(&shard)?;
    }
    println!("together they saw about {:.0} of 1000000", everyone.estimate());
    Ok(())
}
