//! Gets, seeks and full scans.

use siftdb::lab::{Benchmark, Outcome, Script, Shape};

use crate::args::{WRITE_BUFFER_BYTES, count_entries_in_memtable};
use crate::database::{Database, rotate_for_pass};
use crate::engines::open_engine;
use crate::lookups::{self, Lookup, LookupBenchmark, MemtableState};
use crate::suite::{Suite, create_shape};
use crate::system;

const COLD_GET_COUNT: usize = 3000;

type Row = (&'static str, Benchmark, Shape);

impl Suite<'_> {
    /// The missing-key row is first.
    fn list_read_rows(&self) -> [Row; 7] {
        let count = self.args.operations;
        let two_threads = create_shape(count, |shape| shape.threads = 2);
        let batched = create_shape(count, |shape| shape.batch_size = 100);
        let short_scans = create_shape(count / 4, |shape| shape.seek_nexts = 9);
        [
            (Lookup::MissingGet.get_row_name(), Benchmark::ReadMissing, Shape::new(count)),
            ("get, present key", Benchmark::ReadRandom, Shape::new(count)),
            ("get, present key, 2 threads", Benchmark::ReadRandom, two_threads),
            ("get_many of 100", Benchmark::ReadRandom, batched),
            ("seek and read 10", Benchmark::SeekRandom, short_scans),
            ("full scan", Benchmark::ReadSeq, Shape::new(1)),
            ("full scan, reverse", Benchmark::ReadReverse, Shape::new(1)),
        ]
    }

    /// Measures present keys with the memtables as the fill left them, and then missing keys in
    /// both memtable states.
    pub fn run_reads_phase(&mut self, databases: &[&Database]) -> Outcome {
        self.measure_reads("", &self.list_read_rows()[1..], databases)?;
        let overwrite_count = count_entries_in_memtable(&self.workload, WRITE_BUFFER_BYTES / 2);
        let shape = create_shape(overwrite_count, |shape| shape.batch_size = 100);
        let overwrites = self.model.script(Benchmark::Overwrite, shape);
        let missing_keys = lookups::generate_missing_keys(self.args, &self.workload, 1)?;
        let mut benchmark = LookupBenchmark::new(self.args, databases, &missing_keys, self.results);
        lookups::run_concurrently(databases, |engine| engine.flush_memtable())?;
        benchmark.wait_for_read_compactions()?;
        // The flush and those compactions wrote tables that are not yet in the block caches.
        lookups::run_concurrently(databases, |engine| engine.count_entries().map(drop))?;
        benchmark.measure_lookups(Lookup::MissingGet, MemtableState::Flushed)?;
        lookups::run_concurrently(databases, |engine| engine.run_script(&overwrites).map(drop))?;
        benchmark.measure_lookups(Lookup::MissingGet, MemtableState::HalfFull)
    }

    pub fn measure_all_reads(&mut self, row_prefix: &str, databases: &[&Database]) -> Outcome {
        self.measure_reads(row_prefix, &self.list_read_rows(), databases)
    }

    pub fn measure_reads(
        &mut self,
        row_prefix: &str,
        rows: &[Row],
        databases: &[&Database],
    ) -> Outcome {
        self.verify_and_warm_up(databases)?;
        for &(row, benchmark, shape) in rows {
            // Each pass has new keys, so that it does not find the last one's in the CPU's caches.
            for pass in 0..=self.args.passes {
                let script = self.model.script(benchmark, shape);
                for database in rotate_for_pass(databases, pass) {
                    if pass == 0 {
                        database.engine.run_script(&script)?;
                        database.engine.wait_for_background_work()?;
                    } else {
                        self.measure_script(&format!("{row_prefix}{row}"), &script, database)?;
                    }
                }
            }
        }
        Ok(())
    }

    pub fn run_unsettled_phase(&mut self) -> Outcome {
        let fill = self.model.script(Benchmark::FillRandom, Shape::new(self.entry_count));
        let reads = self
            .list_read_rows()
            .map(|(row, benchmark, shape)| (row, self.model.script(benchmark, shape)));
        for name in self.list_runs(1) {
            let database = self.create_database(name)?;
            database.engine.run_script(&fill)?;
            for (row, script) in &reads {
                self.measure_script(&format!("straight after a fill: {row}"), script, &database)?;
            }
        }
        Ok(())
    }

    /// Returns the reopened databases.
    pub fn run_cold_phase(&mut self, databases: Vec<Database>) -> Outcome<Vec<Database>> {
        let shape = Shape::new(COLD_GET_COUNT);
        self.measure_cold_passes("cold get", Benchmark::ReadRandom, shape, databases)
    }

    /// Returns the reopened databases.
    pub fn measure_cold_passes(
        &mut self,
        row: &str,
        benchmark: Benchmark,
        shape: Shape,
        mut databases: Vec<Database>,
    ) -> Outcome<Vec<Database>> {
        for _ in 0..self.args.passes {
            let script = self.model.script(benchmark, shape);
            let reopened = databases
                .into_iter()
                .map(|database| self.measure_cold_script(row, &script, database));
            databases = reopened.collect::<Outcome<_>>()?;
            let shift = databases.len().min(1);
            databases.rotate_left(shift);
        }
        Ok(databases)
    }

    /// Runs `script` on `database` with an empty page cache, and returns the reopened database.
    fn measure_cold_script(
        &mut self,
        row: &str,
        script: &Script,
        database: Database,
    ) -> Outcome<Database> {
        let Database { name, engine, path, temp_directory } = database;
        // The first reopening converts the WAL to a table, so that the eviction includes it.
        drop(engine);
        open_engine(name, &path, self.settings)?.wait_for_background_work()?;
        system::evict_from_page_cache(&path)?;
        let database = Database { temp_directory, ..Database::open(name, &path, self.settings)? };
        // Some engines load a table's filter and index only at its first lookup.
        let shape = Shape::new(COLD_GET_COUNT);
        database.engine.run_script(&self.model.script(Benchmark::ReadMissing, shape))?;
        self.measure_script(row, script, &database)?;
        database.engine.wait_for_background_work()?;
        Ok(database)
    }
}
