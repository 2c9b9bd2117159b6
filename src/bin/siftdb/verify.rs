//! `siftdb verify`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;
use siftdb::{Error, Options};

use crate::Negative;
use crate::output::{Text, count, print_summary, size};

/// Check every checksum, key and filter of a database; exit 1 on damage
#[derive(clap::Args)]
pub struct Verify {
    /// The database's directory
    dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn damage_as_json(damage: &Error) -> serde_json::Value {
    let file = damage.path().map(|path| path.to_string_lossy());
    json!({ "file": file, "offset": damage.offset(), "message": damage.to_string() })
}

impl Verify {
    pub fn run(self) -> Result<()> {
        crate::database::reject_leveldb(&self.dir)?;
        let report = siftdb::verify(&self.dir, &Options::default())?;
        let mut lines: Vec<_> =
            report.damage.iter().map(|d| Text(d.to_string().as_bytes()).to_string()).collect();
        let (tables, entries, bytes) = (report.tables, report.entries, report.bytes);
        lines.push(format!(
            "sound tables: {}; entries: {}; size: {}",
            count(tables),
            count(entries),
            size(bytes)
        ));
        if report.blob_bytes > 0 {
            lines.push(format!("sound values in blob files: {}", size(report.blob_bytes)));
        }
        let damage: Vec<_> = report.damage.iter().map(damage_as_json).collect();
        let json = json!({ "tables": tables, "entries": entries, "bytes": bytes, "blob_bytes": report.blob_bytes, "damage": damage });
        let printed = print_summary(self.json, json, lines.join("\n"));
        let advice =
            "the database is damaged; restore a backup, or salvage it with `siftdb repair`";
        ensure!(report.damage.is_empty(), Negative(advice.into()));
        printed
    }
}
