//! The rows that decide between designs for large values: what a fill and overwrites write, what
//! they leave on disk, and what reads cost when values are apart from their keys.

use std::time::Instant;

use siftdb::lab::{Benchmark, Outcome, Shape};

use crate::database::{Database, rotate_for_pass};
use crate::suite::{Suite, create_shape};
use crate::system::{get_disk_usage_bytes, read_process_counter};

const OVERWRITE_ROUND_COUNT: usize = 3;
const COLD_SEEK_COUNT: usize = 200;

impl Suite<'_> {
    pub fn run_large_values_phase(&mut self) -> Outcome {
        let mut databases = self.measure_random_fills()?;
        let count = self.args.operations;
        let create_seeks = |count| create_shape(count, |shape| shape.seek_nexts = 9);
        let rows = [
            ("get, missing key", Benchmark::ReadMissing, Shape::new(100_000)),
            ("get, present key", Benchmark::ReadRandom, Shape::new(count)),
            ("seek and read 10", Benchmark::SeekRandom, create_seeks(count / 10)),
            ("full scan", Benchmark::ReadSeq, Shape::new(1)),
        ];
        self.measure_reads("", &rows, &databases.iter().collect::<Vec<_>>())?;
        self.measure_uncompared_gets(&databases)?;
        for pass in 0..self.args.passes {
            let script = self.model.script(Benchmark::YcsbA, Shape::new(count));
            self.measure_writes("YCSB A", &script, pass, &databases.iter().collect::<Vec<_>>())?;
        }
        for (row, benchmark, shape) in [
            ("cold seek and read 10", Benchmark::SeekRandom, create_seeks(COLD_SEEK_COUNT)),
            ("cold full scan", Benchmark::ReadSeq, Shape::new(1)),
        ] {
            databases = self.measure_cold_passes(row, benchmark, shape, databases)?;
        }
        self.measure_overwrite_rounds(&databases)?;
        self.measure_space_after_deletes(&databases)?;
        self.verify_and_warm_up(&databases.iter().collect::<Vec<_>>())
    }

    /// Comparing a cached large value takes longer than getting it, so this row only counts them.
    pub fn measure_uncompared_gets(&mut self, databases: &[Database]) -> Outcome {
        let count = self.args.operations;
        let keys = self.workload.present(count * self.args.passes);
        for (pass, keys) in keys.iter().collect::<Vec<_>>().chunks(count).enumerate() {
            for Database { name, engine, .. } in rotate_for_pass(databases, pass) {
                let start = Instant::now();
                let found_count = engine.count_found(keys)?;
                let sample = start.elapsed().as_nanos() as f64 / count as f64;
                if found_count != count {
                    return Err(format!("{name} found {found_count} of {count} keys").into());
                }
                self.results.add_sample("get, present key, value not compared", name, sample);
            }
        }
        Ok(())
    }

    /// Deletes three quarters of the keys, and leaves each engine idle.
    fn measure_space_after_deletes(&mut self, databases: &[Database]) -> Outcome {
        let script =
            self.model.script(Benchmark::DeleteRandom, Shape::new(self.entry_count / 4 * 3));
        for Database { name, engine, path, .. } in databases {
            engine.run_script(&script)?;
            engine.wait_for_background_work()?;
            let sample = get_disk_usage_bytes(path)? as f64 / self.model.live_bytes() as f64;
            self.results.add_sample(
                "bytes on disk for each live byte, after deletes",
                name,
                sample,
            );
        }
        Ok(())
    }

    /// Each round has as many puts as there are keys, drawn with replacement.
    fn measure_overwrite_rounds(&mut self, databases: &[Database]) -> Outcome {
        let put_count = OVERWRITE_ROUND_COUNT * self.entry_count;
        let script = self.model.script(Benchmark::Overwrite, Shape::new(put_count));
        for Database { name, engine, path, .. } in databases {
            let initial_written_bytes = read_process_counter("io", "write_bytes")?;
            let start = Instant::now();
            engine.run_script(&script)?;
            let elapsed = engine.wait_for_background_work()? - start;
            let written_bytes = read_process_counter("io", "write_bytes")? - initial_written_bytes;
            let disk_bytes = get_disk_usage_bytes(path)? as f64;
            for (row, sample) in [
                (
                    "overwrite, counting its compaction",
                    elapsed.as_nanos() as f64 / put_count as f64,
                ),
                ("bytes written for each overwrite", written_bytes / put_count as f64),
                (
                    "bytes on disk for each entry, after overwrites",
                    disk_bytes / self.entry_count as f64,
                ),
            ] {
                self.results.add_sample(row, name, sample);
            }
            crate::system::sync_file_system(path)?;
        }
        Ok(())
    }
}
