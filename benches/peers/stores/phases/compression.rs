//! What a compression setting saves in space, and costs in gets.

use siftdb::lab::{Benchmark, Outcome, Shape};

use crate::database::Database;
use crate::suite::Suite;
use crate::system::get_disk_usage_bytes;

impl Suite<'_> {
    pub fn run_compression_phase(&mut self) -> Outcome {
        let databases = self.measure_random_fills()?;
        // Without the flush, the space would depend on how much each engine has left in its WAL.
        for Database { name, engine, path, .. } in &databases {
            engine.flush_memtable()?;
            engine.wait_for_background_work()?;
            let sample = get_disk_usage_bytes(path)? as f64 / self.entry_count as f64;
            self.results.add_sample("bytes on disk for each entry, after a flush", name, sample);
        }
        let rows = [("get, present key", Benchmark::ReadRandom, Shape::new(self.args.operations))];
        self.measure_reads("", &rows, &databases.iter().collect::<Vec<_>>())?;
        self.measure_uncompared_gets(&databases)
    }
}
