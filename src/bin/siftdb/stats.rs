//! `siftdb stats`

use std::io::Write;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};
use siftdb::RunStats;

use crate::database::ReadArgs;
use crate::output::{Stdout, Text, count, percent, print_json, print_with, size, table};

/// The fields of [`siftdb::Stats`] that describe one open handle. A writer keeps them in its own
/// memory, and this command's zeros would pass for a healthy writer's, so they are printed as `null`.
const HANDLE_FIELDS: [&str; 8] = [
    "reads",
    "flushes",
    "bytes_flushed",
    "compactions",
    "bytes_compacted",
    "stall_time",
    "background_error",
    "corrupt_ranges",
];

/// Show each keyspace's settings and sorted runs, and their totals
#[derive(clap::Args)]
pub struct Stats {
    #[command(flatten)]
    database: ReadArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Sums over some keyspaces.
#[derive(Default, Serialize)]
struct Totals {
    tables: u64,
    file_bytes: u64,
    blob_bytes: u64,
    filter_bytes: u64,
    prefix_filter_bytes: u64,
    overwritten_bytes: u64,
    estimated_keys: u64,
}

impl Totals {
    fn sum_stats<'a>(all_stats: impl IntoIterator<Item = &'a siftdb::Stats>) -> Self {
        let mut totals = Self::default();
        for stats in all_stats {
            totals.tables += stats.runs.iter().map(|run| run.tables).sum::<u64>();
            totals.file_bytes += stats.file_bytes();
            totals.blob_bytes += stats.blob_bytes();
            totals.filter_bytes += stats.filter_bytes();
            totals.prefix_filter_bytes += stats.prefix_filter_bytes();
            totals.overwritten_bytes += stats.overwritten_bytes;
            totals.estimated_keys += stats.estimated_keys;
        }
        totals
    }
}

impl Stats {
    pub fn run(self) -> Result<()> {
        let (db, selected_keyspace) = self.database.open()?;
        let names = db.keyspace_names();
        let mut keyspaces = vec![(selected_keyspace.name(), selected_keyspace.stats())];
        if self.database.keyspace.is_none() {
            for name in &names {
                keyspaces.push((name, db.keyspace(name)?.stats()));
            }
        }
        let selected_stats = &keyspaces[0].1;
        let totals = Totals::sum_stats(keyspaces.iter().map(|(_, stats)| stats));
        if self.json {
            let mut report = Map::from_iter([("keyspaces".into(), json!(names))]);
            report.extend(serialize_stats(selected_stats)?);
            report.extend(HANDLE_FIELDS.map(|field| (field.into(), Value::Null)));
            let entries = keyspaces.iter().map(|(name, stats)| serialize_keyspace(name, stats));
            report.insert("keyspace_stats".into(), entries.collect::<Result<_>>()?);
            report.insert("totals".into(), json!(totals));
            return print_json(&report);
        }
        print_with(|out| {
            if keyspaces.len() == 1 {
                print_settings(out, selected_stats)?;
            } else {
                writeln!(out, "all keyspaces")?;
            }
            writeln!(out, "memtable     {}", size(selected_stats.memtable_bytes))?;
            print_totals(out, &totals)?;
            if selected_stats.blob_garbage_bytes > 0 {
                writeln!(out, "blob garbage {}", size(selected_stats.blob_garbage_bytes))?;
            }
            if !names.is_empty() {
                let names: Vec<_> =
                    names.iter().map(|name| Text(name.as_bytes()).to_string()).collect();
                writeln!(out, "keyspaces    {}", names.join(", "))?;
            }
            if keyspaces.len() == 1 {
                return print_runs(out, &selected_stats.runs);
            }
            for (name, stats) in &keyspaces {
                match *name {
                    "" => writeln!(out, "\ndefault keyspace")?,
                    name => writeln!(out, "\nkeyspace \"{}\"", Text(name.as_bytes()))?,
                }
                print_settings(out, stats)?;
                print_totals(out, &Totals::sum_stats([stats]))?;
                print_runs(out, &stats.runs)?;
            }
            Ok(())
        })
    }
}

fn serialize_stats(stats: &siftdb::Stats) -> Result<Map<String, Value>> {
    Ok(serde_json::from_value(serde_json::to_value(stats)?)?)
}

/// The fields that differ between keyspaces. All of them share the memtable and the blob files.
fn serialize_keyspace(name: &str, stats: &siftdb::Stats) -> Result<Value> {
    let mut fields = Map::from_iter([
        ("name".into(), json!(name)),
        ("file_bytes".into(), json!(stats.file_bytes())),
    ]);
    fields.extend(serialize_stats(stats)?);
    fields.retain(|field, _| {
        !["memtable_bytes", "blob_garbage_bytes"].contains(&field.as_str())
            && !HANDLE_FIELDS.contains(&field.as_str())
    });
    Ok(fields.into())
}

fn print_settings(out: &mut Stdout, stats: &siftdb::Stats) -> Result<()> {
    writeln!(out, "filter       {}", stats.filter)?;
    writeln!(out, "prefixes     {}", stats.prefix_extractor)?;
    writeln!(out, "compression  {}", stats.compression)?;
    match stats.min_blob_size {
        usize::MAX => writeln!(out, "blob files   never")?,
        bytes => writeln!(out, "blob files   for values from {}", size(bytes as u64))?,
    }
    Ok(writeln!(out, "compaction   {}", stats.compaction)?)
}

fn print_totals(out: &mut Stdout, totals: &Totals) -> Result<()> {
    writeln!(out, "tables       {}", size(totals.file_bytes))?;
    if totals.blob_bytes > 0 {
        writeln!(out, "blob values  {}", size(totals.blob_bytes))?;
    }
    writeln!(out, "overwritten  about {}", size(totals.overwritten_bytes))?;
    let key_count = count(totals.estimated_keys);
    Ok(writeln!(
        out,
        "keys         about {key_count}, counting deleted ones not yet compacted away"
    )?)
}

fn print_runs(out: &mut Stdout, runs: &[RunStats]) -> Result<()> {
    if runs.is_empty() {
        return Ok(());
    }
    let header = [
        "level",
        "tables",
        "keys",
        "tombstones",
        "files",
        "filters",
        "prefix\nfilters",
        "indexes",
        "predicted false\npositives",
    ];
    Ok(writeln!(out, "\n{}", table(header, 0, runs.iter().map(format_run)))?)
}

fn format_run(run: &RunStats) -> [String; 9] {
    [
        run.level.to_string(),
        count(run.tables),
        count(run.keys),
        count(run.tombstones),
        size(run.file_bytes),
        size(run.filter_bytes),
        size(run.prefix_filter_bytes),
        size(run.index_bytes),
        percent(run.predicted_false_positive_rate),
    ]
}
