//! `siftdb flush`

use anyhow::Result;
use serde_json::json;

use crate::database::{IfMissing, WriteArgs};
use crate::output::{print_summary, size};

/// Move everything from the log into tables, for all keyspaces
#[derive(clap::Args)]
pub struct Flush {
    #[command(flatten)]
    database: WriteArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Flush {
    pub fn run(self) -> Result<()> {
        let bytes = self.database.run(IfMissing::Fail, |keyspace| {
            keyspace.flush()?;
            Ok(keyspace.stats().bytes_flushed)
        })?;
        print_summary(
            self.json,
            json!({ "bytes_flushed": bytes }),
            format!("flushed {}", size(bytes)),
        )
    }
}
