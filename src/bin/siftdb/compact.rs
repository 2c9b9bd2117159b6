//! `siftdb compact`

use anyhow::{Result, bail};
use serde_json::json;

use crate::database::{IfMissing, WriteArgs};
use crate::output::{print_summary, size};

/// Rewrite a keyspace as one sorted run, dropping overwritten and deleted data
#[derive(clap::Args)]
pub struct Compact {
    #[command(flatten)]
    database: WriteArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Compact {
    pub fn run(self) -> Result<()> {
        let (before, after) = self.database.run(IfMissing::Fail, |keyspace| {
            let count_bytes = |stats: siftdb::Stats| stats.file_bytes() + stats.blob_bytes();
            let before = count_bytes(keyspace.stats());
            keyspace.compact_all()?;
            // A compaction continues past a corrupt value in a blob file.
            if let Some(error) = keyspace.stats().background_error {
                bail!(error);
            }
            Ok((before, count_bytes(keyspace.stats())))
        })?;
        let summary =
            format!("compacted {} of tables and blob values into {}", size(before), size(after));
        print_summary(self.json, json!({ "bytes_before": before, "bytes_after": after }), summary)
    }
}
