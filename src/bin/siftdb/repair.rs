//! `siftdb repair`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;
use siftdb::{Loss, Options, ReadMode};

use crate::Negative;
use crate::output::{Text, count, print_summary};
use crate::verify::damage_as_json;

/// Salvage a damaged database into a new directory, leaving it alone; exit 1 if anything was lost
#[derive(clap::Args)]
pub struct Repair {
    /// The damaged database's directory
    dir: PathBuf,
    /// A new or empty directory for what is salvaged
    new_dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Repair {
    pub fn run(self) -> Result<()> {
        crate::database::reject_leveldb(&self.dir)?;
        // A failing device must give errors to step around, not a signal.
        let options = Options::default().read_mode(ReadMode::Positional);
        let report = siftdb::repair(&self.dir, &self.new_dir, &options)?;
        let mut lines: Vec<_> = report.losses.iter().map(describe).collect();
        lines.extend(report.bypassed.iter().map(|damage| {
            format!("worked around, without loss: {}", Text(damage.to_string().as_bytes()))
        }));
        let is_total = |loss: &Loss| loss.start.is_empty() && loss.end.is_none();
        let result = match &report.losses[..] {
            [] => "nothing was lost",
            losses if losses.iter().any(is_total) => "check the new database before relying on it",
            _ => "all other keys are as they were",
        };
        lines.push(format!("writes salvaged: {}; {result}", count(report.salvaged_writes)));
        let losses: Vec<_> = report.losses.iter().map(as_json).collect();
        let bypassed: Vec<_> = report.bypassed.iter().map(damage_as_json).collect();
        let json = json!({ "salvaged_writes": report.salvaged_writes, "losses": losses, "bypassed": bypassed });
        let printed = print_summary(self.json, json, lines.join("\n"));
        ensure!(
            report.losses.is_empty(),
            Negative("the new database opens, but some data was lost".into())
        );
        printed
    }
}

fn describe(loss: &Loss) -> String {
    let from = match loss.start.strip_suffix(&[0]) {
        Some(key) => format!(" after \"{}\"", Text(key)),
        None if loss.start.is_empty() => String::new(),
        None => format!(" from \"{}\"", Text(&loss.start)),
    };
    let to = loss.end.as_ref().map_or(String::new(), |end| match end.strip_suffix(&[0]) {
        Some(key) => format!(" up to and including \"{}\"", Text(key)),
        None => format!(" before \"{}\"", Text(end)),
    });
    let keyspace = match loss.keyspace.as_deref() {
        None => "any keyspace".into(),
        Some("") => "the default keyspace".into(),
        Some(name) => format!("keyspace \"{}\"", Text(name.as_bytes())),
    };
    let effect = if loss.may_be_stale { "lost, stale, or back after deletion" } else { "lost" };
    let keys = if from.is_empty() && to.is_empty() { "any key" } else { "keys" };
    format!(
        "{keys}{from}{to} in {keyspace} may be {effect}\n  {}",
        Text(loss.cause.to_string().as_bytes())
    )
}

fn as_json(loss: &Loss) -> serde_json::Value {
    json!({
        "keyspace": loss.keyspace,
        "start_hex": hex::encode(&loss.start),
        "end_hex": loss.end.as_ref().map(hex::encode),
        "may_be_stale": loss.may_be_stale,
        "cause": damage_as_json(&loss.cause),
    })
}
