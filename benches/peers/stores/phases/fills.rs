//! Puts into empty databases.

use std::time::Instant;

use siftdb::lab::{Benchmark, Outcome, Shape};

use crate::database::{Database, rotate_for_pass};
use crate::engines::{REFERENCE, Settings};
use crate::suite::{Suite, create_shape};
use crate::system::{get_disk_usage_bytes, read_process_counter};

const SYNCED_PUT_COUNT: usize = 4000;

impl Suite<'_> {
    pub fn fill_reference(&mut self) -> Outcome<Database> {
        let reference = self.create_database(REFERENCE)?;
        let shape = create_shape(self.entry_count, |shape| shape.batch_size = 1000);
        reference.engine.run_script(&self.model.script(Benchmark::FillSeq, shape))?;
        Ok(reference)
    }

    /// Returns the databases of the last pass.
    pub fn measure_random_fills(&mut self) -> Outcome<Vec<Database>> {
        for pass in 1..self.args.fills {
            self.measure_random_fill(pass)?;
        }
        self.measure_random_fill(0)
    }

    fn measure_random_fill(&mut self, pass: usize) -> Outcome<Vec<Database>> {
        let script = self.model.script(Benchmark::FillRandom, Shape::new(self.entry_count));
        let (mut databases, entry_count) = (Vec::new(), self.entry_count as f64);
        for &name in rotate_for_pass(&self.lsm_names.clone(), pass) {
            let database = self.create_database(name)?;
            let initial_written_bytes = read_process_counter("io", "write_bytes")?;
            let initial_heap_kib = read_process_counter("status", "RssAnon")?;
            let start = Instant::now();
            self.measure_script("put, random order", &script, &database)?;
            let end = database.engine.wait_for_background_work()?;
            self.record_interval("put, counting its compaction", name, start, end);
            let written_bytes = read_process_counter("io", "write_bytes")? - initial_written_bytes;
            self.results.add_sample(
                "bytes written for each put",
                name,
                written_bytes / entry_count,
            );
            let disk_bytes = get_disk_usage_bytes(&database.path)? as f64;
            self.results.add_sample("bytes on disk for each entry", name, disk_bytes / entry_count);
            let heap_kib = read_process_counter("status", "RssAnon")? - initial_heap_kib;
            eprintln!("{name} holds {:.0} MiB", heap_kib / 1024.0);
            databases.push(database);
        }
        Ok(databases)
    }

    pub fn run_fills_phase(&mut self) -> Outcome {
        let single = Shape::new(self.entry_count);
        let batched = create_shape(self.entry_count, |shape| shape.batch_size = 1000);
        self.measure_fills("put, sequential", Benchmark::FillSeq, single, self.args.fills)?;
        self.measure_fills("put, batches of 1,000", Benchmark::FillRandom, batched, self.args.fills)
    }

    pub fn run_synced_phase(&mut self) -> Outcome {
        for (row, thread_count) in [("synced put", 1), ("synced put, 8 threads", 8)] {
            let shape = create_shape(SYNCED_PUT_COUNT, |shape| shape.threads = thread_count);
            self.measure_fills(row, Benchmark::FillSync, shape, self.args.passes)?;
        }
        Ok(())
    }

    fn measure_fills(
        &mut self,
        row: &str,
        benchmark: Benchmark,
        shape: Shape,
        pass_count: usize,
    ) -> Outcome {
        let fill = self.model.script(benchmark, shape);
        let verify = self.model.script(Benchmark::Verify, shape);
        let settings = Settings { syncs: benchmark == Benchmark::FillSync, ..self.settings };
        for name in self.list_runs(pass_count) {
            let database = Database::create_temporary(name, self.args, settings)?;
            self.measure_script(row, &fill, &database)?;
            database.engine.run_script(&verify)?;
        }
        Ok(())
    }
}
