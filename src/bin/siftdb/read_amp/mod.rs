//! `siftdb read-amp`: builds or opens trees, and measures lookups on them.
//!
//! [`sweep`] expands the [`arguments`] into points, and this module measures each into a
//! [`report`]. [`tables`], [`export`], [`charts`] and [`page`] present it.

mod advice;
mod arguments;
mod axis;
mod charts;
mod dimension;
mod export;
mod output_file;
mod page;
mod plot;
mod report;
mod sweep;
mod tables;

use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use siftdb::lab::{
    Amplification, Experiment, FilterAdvice, KeyList, LookupConfig, LookupGenerator, LookupMode,
    Lookups, Measurement, Workload,
};
use siftdb::{Keyspace, Options};

use crate::database::{ReadArgs, open_to_read_with, scratch_dir};
use crate::input::{read_keys, require_free_memory};
use crate::output::{note, progress_bar, quoted};
pub use arguments::ReadAmp;
use output_file::OutputFile;
use report::{Point, Report, Tree};
use sweep::{DataParameters, Parameters, group_by_key};

/// About what a generated key or lookup takes in memory.
const BYTES_PER_LOOKUP: usize = 64;
/// The advice depends only on how often each table is probed, which few gets reveal.
const ADVICE_GET_COUNT: usize = 2000;

/// The lookups of each configuration in a sweep, generated once and used on every tree.
struct LookupSets(Vec<(LookupConfig, Rc<Lookups>)>);

impl LookupSets {
    fn generate(
        points: &[&Parameters],
        generate_lookups: impl Fn(&LookupConfig) -> siftdb::Result<Rc<Lookups>>,
    ) -> Result<Self> {
        let groups = group_by_key(points, |point| point.lookups);
        let lookup_count: usize =
            groups.iter().map(|(_, points)| points[0].count_generated_lookups()).sum();
        require_free_memory(lookup_count.saturating_mul(BYTES_PER_LOOKUP))
            .context("--lookups is too large")?;
        let mut sets = Vec::new();
        for (config, points) in groups {
            let mut generated_config = config;
            generated_config.count = points[0].count_generated_lookups();
            let lookups = generate_lookups(&generated_config)?;
            ensure!(
                lookups.count() > 0,
                "found no missing key between the smallest and the largest key; use more keys, or --missing 0"
            );
            sets.push((config, lookups));
        }
        Ok(Self(sets))
    }

    fn get_lookups(&self, point: &Parameters) -> &Lookups {
        let set = self.0.iter().find(|(config, _)| *config == point.lookups);
        &set.expect("every point's lookups were generated").1
    }
}

impl ReadAmp {
    pub fn run(self) -> Result<()> {
        self.validate()?;
        let file_keys = self.keys_from.as_deref().map(|path| self.load_keys(path)).transpose()?;
        let sweep = self.plan_sweep(file_keys.as_ref())?;
        let replayed_keys =
            self.lookups_from.as_ref().map(|path| read_keys(path, self.hex)).transpose()?;
        ensure!(
            !replayed_keys.as_ref().is_some_and(KeyList::is_empty),
            "--lookups-from has no keys"
        );
        // An unwritable path must fail before the measurement.
        self.svg.as_deref().map(output_file::prepare_directory).transpose()?;
        let page_file = self.html.as_deref().map(OutputFile::create).transpose()?;

        let mut report = Report::new(self.cold);
        match &self.db {
            Some(directory) => {
                self.measure_database(directory, &sweep, replayed_keys.as_ref(), &mut report)?;
            }
            None => {
                self.measure_trees(
                    &sweep,
                    file_keys.as_ref(),
                    replayed_keys.as_ref(),
                    &mut report,
                )?;
            }
        }
        if let Some(first_key) = replayed_keys.iter().flat_map(KeyList::iter).next()
            && report.points[0].measurement.missing_share == 1.0
        {
            let first_key = quoted(first_key);
            note(format_args!(
                "none of the keys is present; each is a whole line, as the first is {first_key}"
            ));
        }
        self.write_charts(&report, page_file)?;
        match (self.json, self.csv) {
            (true, _) => export::print_json(&report),
            (_, true) => export::print_csv(&report),
            _ => tables::print_tables(&report),
        }
    }

    fn write_charts(&self, report: &Report, page_file: Option<OutputFile>) -> Result<()> {
        if self.svg.is_none() && page_file.is_none() {
            return Ok(());
        }
        let mut images = Vec::new();
        for chart in charts::list_charts(report) {
            let image = chart.render_svg()?;
            if let Some(directory) = &self.svg {
                let path = directory.join(&chart.file_name);
                OutputFile::create(&path)?.write_contents(&image)?;
                note(format_args!("wrote {}", path.display()));
            }
            images.push(image);
        }
        page_file.map_or(Ok(()), |file| file.write_contents(&page::render_page(report, &images)?))
    }

    /// The file's distinct keys, with empty values.
    fn load_keys(&self, path: &Path) -> Result<Workload> {
        Workload::from_keys(read_keys(path, self.hex)?.iter().collect(), 0, 0)
            .with_context(|| path.display().to_string())
    }

    fn measure_database(
        &self,
        directory: &Path,
        sweep: &[Parameters],
        replayed_keys: Option<&KeyList>,
        report: &mut Report,
    ) -> Result<()> {
        let (_db, keyspace) = self.open_keyspace(directory, Experiment::read_options(self.cold))?;
        let stats = keyspace.stats();
        note("reading the keys and measuring");
        if stats.memtable_bytes > 0 {
            note(
                "some writes are still in the WAL, where no filter is probed; `siftdb flush` moves them to tables",
            );
        }
        let mut tree = None;
        for (seed, points) in group_by_key(sweep, |point| point.data.seed) {
            let (lookup_sets, advice_gets, live_bytes) = match replayed_keys {
                // Replaying must not cost a scan of the whole database.
                Some(keys) => {
                    let gets = Rc::new(Lookups::replay(&keyspace, keys)?);
                    (LookupSets::generate(&points, |_| Ok(gets.clone()))?, gets, 0)
                }
                None => {
                    let sample_size =
                        points.iter().map(|point| point.count_generated_lookups()).max();
                    let sample_size = sample_size.unwrap_or(0).max(ADVICE_GET_COUNT);
                    let generator = LookupGenerator::sample_keyspace(&keyspace, sample_size, seed)?;
                    let generate =
                        |config: &LookupConfig| generator.generate_lookups(config).map(Rc::new);
                    let gets = generate(&LookupConfig::new(LookupMode::Get, ADVICE_GET_COUNT))?;
                    (LookupSets::generate(&points, generate)?, gets, generator.get_live_bytes())
                }
            };
            if tree.is_none() {
                let amplification = Amplification::new(&stats, 0, live_bytes);
                tree = Some(Rc::new(Tree::describe_keyspace(&keyspace, amplification, None)?));
                report.advice = FilterAdvice::compute(&keyspace, &advice_gets)?;
            }
            for (&point, tree) in points.iter().zip(tree.iter().cycle()) {
                let lookups = lookup_sets.get_lookups(point);
                let measurement = self.measure_point(point, lookups, &keyspace, directory)?;
                report.points.push(Point::new(*point, tree, measurement, replayed_keys.is_some()));
            }
        }
        Ok(())
    }

    fn measure_trees(
        &self,
        sweep: &[Parameters],
        file_keys: Option<&Workload>,
        replayed_keys: Option<&KeyList>,
        report: &mut Report,
    ) -> Result<()> {
        let tree_count = group_by_key(sweep, |point| (point.data, point.tree)).len();
        let mut tree_number = 0;
        for (data, points) in group_by_key(sweep, |point| point.data) {
            let experiment =
                Experiment { workload: create_workload(data, file_keys)?, is_cold: self.cold };
            let generator = LookupGenerator::new(&experiment.workload);
            let lookup_sets = LookupSets::generate(&points, |config| match replayed_keys {
                Some(keys) => Ok(Rc::new(experiment.replay(keys.clone()))),
                None => generator.generate_lookups(config).map(Rc::new),
            })?;
            for (config, points) in group_by_key(points, |point| point.tree) {
                tree_number += 1;
                let (shape, mut filter) =
                    (report::describe_shape(points[0]), config.filter.to_string());
                if config.has_optimal_allocation {
                    filter += ", allocated optimally";
                }
                if points[0].has_prefix_filter() {
                    filter += "; prefix filters";
                }
                let swept_parameters = report::describe_swept_parameters(points[0], sweep);
                note(format_args!(
                    "building and measuring {tree_number} of {tree_count}: {shape}; {filter}{swept_parameters}"
                ));
                let directory = scratch_dir(self.dir.as_deref())?;
                let bar = progress_bar(Some(data.key_count as u64))?;
                let db = experiment
                    .build_tree(directory.path(), &config, |key_count| bar.inc(key_count as u64))?;
                let (keyspace, data_bytes) = (db.default_keyspace(), generator.get_live_bytes());
                let amplification = Amplification::new(&db.stats(), data_bytes, data_bytes);
                let tree =
                    Rc::new(Tree::describe_keyspace(&keyspace, amplification, Some(points[0]))?);
                for point in points {
                    let lookups = lookup_sets.get_lookups(point);
                    let measurement =
                        self.measure_point(point, lookups, &keyspace, directory.path())?;
                    let is_replayed = replayed_keys.is_some();
                    report.points.push(Point::new(*point, &tree, measurement, is_replayed));
                }
            }
        }
        Ok(())
    }

    /// `keyspace` is open in `directory` without a block cache.
    fn measure_point(
        &self,
        point: &Parameters,
        lookups: &Lookups,
        keyspace: &Keyspace,
        directory: &Path,
    ) -> Result<Measurement> {
        let Some(cache_bytes) = point.cache_bytes else {
            return Ok(lookups.measure(keyspace, self.cold)?);
        };
        // A new handle, so that no earlier point has filled its cache.
        let options = Experiment::create_cache_options(self.cold, cache_bytes);
        let (_db, keyspace) = self.open_keyspace(directory, options)?;
        let result = match self.lookups_from {
            // A trace is replayed once, from an empty cache.
            Some(_) => lookups.measure(&keyspace, true),
            None => lookups.measure_after_warmup(&keyspace),
        };
        match self.db {
            Some(_) => result.context(
                "--cache-size reopens the database; if it is being written, measure a `siftdb checkpoint` of it",
            ),
            None => Ok(result?),
        }
    }

    fn open_keyspace(&self, directory: &Path, options: Options) -> Result<(siftdb::Db, Keyspace)> {
        let db = open_to_read_with(directory, options)?;
        let keyspace =
            ReadArgs { dir: directory.into(), keyspace: self.keyspace.clone() }.keyspace_of(&db)?;
        Ok((db, keyspace))
    }
}

fn create_workload(data: DataParameters, file_keys: Option<&Workload>) -> Result<Workload> {
    let DataParameters { key_count, value_size, seed, group_size } = data;
    require_free_memory(key_count.saturating_mul(BYTES_PER_LOOKUP)).context("too many keys")?;
    Ok(match (file_keys, group_size) {
        (Some(file), _) => Workload::from_keys(file.keys().iter().collect(), value_size, seed),
        (None, Some(size)) => Workload::generate_grouped(key_count, size, value_size, seed),
        (None, None) => Workload::generated(key_count, value_size, seed),
    }?)
}
