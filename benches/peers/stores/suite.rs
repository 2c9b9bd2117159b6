//! The state and the helpers that the phases in `phases/` share. Engines alternate within each row,
//! so that machine noise affects all alike, and each finishes its background work before the next
//! one starts.

use std::time::Instant;

use siftdb::lab::{Benchmark, Model, Outcome, Script, Shape, Timing, Workload};

use crate::args::{Args, Phase};
use crate::database::{Database, filter_lsm_engines, rotate_for_pass};
use crate::engines::{REFERENCE, Settings};
use crate::results::Results;
use crate::system;

pub struct Suite<'a> {
    pub args: &'a Args,
    /// The selected engines, except the reference.
    pub lsm_names: Vec<&'static str>,
    has_reference: bool,
    pub settings: Settings,
    pub workload: Workload,
    pub entry_count: usize,
    pub model: Model,
    pub results: &'a mut Results,
}

pub fn create_shape(operation_count: usize, configure: impl FnOnce(&mut Shape)) -> Shape {
    let mut shape = Shape::new(operation_count);
    configure(&mut shape);
    shape
}

impl<'a> Suite<'a> {
    pub fn new(args: &'a Args, names: &[&'static str], results: &'a mut Results) -> Outcome<Self> {
        let workload = args.create_workload(args.entries)?;
        Ok(Self {
            args,
            lsm_names: filter_lsm_engines(names),
            has_reference: names.contains(&REFERENCE),
            settings: args.create_settings(&workload),
            entry_count: workload.keys().len(),
            model: Model::new(&workload),
            workload,
            results,
        })
    }

    pub fn run_phases(mut self) -> Outcome {
        use Phase::*;
        let args = self.args;
        if [Reads, Cold, Mixed, Rewrites, Deleted, Snapshot].iter().any(|&p| args.has_phase(p)) {
            self.run_phases_on_shared_databases()?;
        }
        for (phase, run_phase) in [
            (Fills, Self::run_fills_phase as fn(&mut Self) -> Outcome),
            (Unsettled, Self::run_unsettled_phase),
            (Synced, Self::run_synced_phase),
            (Crash, Self::run_crash_phase),
            (Interfaces, Self::run_interfaces_phase),
            (Command, Self::run_command_phase),
            (LargeValues, Self::run_large_values_phase),
            (Compression, Self::run_compression_phase),
        ] {
            if args.has_phase(phase) {
                run_phase(&mut self)?;
            }
        }
        Ok(())
    }

    /// Runs the phases that continue from one fill in random order.
    fn run_phases_on_shared_databases(&mut self) -> Outcome {
        let args = self.args;
        let needs_reference = self.has_reference && args.has_phase(Phase::Reads);
        let reference = needs_reference.then(|| self.fill_reference()).transpose()?;
        let mut databases = self.measure_random_fills()?;
        if args.has_phase(Phase::Reads) {
            self.run_reads_phase(&databases.iter().chain(&reference).collect::<Vec<_>>())?;
        }
        drop(reference);
        if args.has_phase(Phase::Cold) {
            databases = self.run_cold_phase(databases)?;
        }
        let databases: Vec<_> = databases.iter().collect();
        if args.has_phase(Phase::Mixed) {
            self.run_mixed_phase(&databases)?;
        }
        if args.has_phase(Phase::Rewrites) || args.has_phase(Phase::Deleted) {
            self.run_rewrites_phase(&databases)?;
        }
        if args.has_phase(Phase::Deleted) {
            self.measure_all_reads("half deleted: ", &databases)?;
        }
        if args.has_phase(Phase::Snapshot) {
            let _snapshots: Vec<_> =
                databases.iter().map(|database| database.engine.create_snapshot()).collect();
            self.measure_overwrites("under a snapshot: ", 0, &databases)?;
            self.measure_all_reads("under a snapshot: ", &databases)?;
        }
        self.verify_and_warm_up(&databases)
    }

    /// The LSM engines' names, once for each of `pass_count` passes, in rotating order.
    pub fn list_runs(&self, pass_count: usize) -> Vec<&'static str> {
        (0..pass_count).flat_map(|pass| rotate_for_pass(&self.lsm_names, pass)).copied().collect()
    }

    pub fn create_database(&self, name: &'static str) -> Outcome<Database> {
        Database::create_temporary(name, self.args, self.settings)
    }

    pub fn measure_script(
        &mut self,
        row: &str,
        script: &Script,
        database: &Database,
    ) -> Outcome<Timing> {
        let timing = database.engine.run_script(script)?;
        self.results.add_sample(row, database.name, timing.ns_per_operation());
        Ok(timing)
    }

    /// Records the time for each entry of a job that processed all of them.
    pub fn record_interval(&mut self, row: &str, name: &'static str, start: Instant, end: Instant) {
        self.results.add_sample(
            row,
            name,
            (end - start).as_nanos() as f64 / self.entry_count as f64,
        );
    }

    /// Measures a script that writes, on each database in the order for `pass`.
    pub fn measure_writes(
        &mut self,
        row: &str,
        script: &Script,
        pass: usize,
        databases: &[&Database],
    ) -> Outcome<Vec<(&'static str, Timing)>> {
        let mut timings = Vec::new();
        for database in rotate_for_pass(databases, pass) {
            timings.push((database.name, self.measure_script(row, script, database)?));
            database.engine.wait_for_background_work()?;
            system::sync_file_system(&database.path)?;
        }
        Ok(timings)
    }

    /// Checks every byte, which also fills the caches. Gets trigger compactions in LevelDB, so it
    /// runs some and waits for those.
    pub fn verify_and_warm_up(&mut self, databases: &[&Database]) -> Outcome {
        let shape = Shape::new(self.args.operations);
        let scripts = [Benchmark::ReadMissing, Benchmark::ReadRandom, Benchmark::Verify]
            .map(|benchmark| self.model.script(benchmark, shape));
        for database in databases {
            for script in &scripts {
                database.engine.run_script(script)?;
                database.engine.wait_for_background_work()?;
            }
        }
        Ok(())
    }
}
