//! `siftdb import`

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use siftdb::leveldb::LevelDb;

use crate::database::Tuning;
use crate::output::{Text, count, print_summary, progress_bar};

/// Copy a LevelDB database into a new siftdb one: all of it, or none
#[derive(clap::Args)]
pub struct Import {
    /// LevelDB's directory, which is only read
    leveldb_dir: PathBuf,
    /// A new or empty directory
    new_dir: PathBuf,
    #[command(flatten)]
    tuning: Tuning,
    /// Import under a comparator other than the bytewise one and idb_cmp1. If it treats different
    /// byte strings as one key, deleted and overwritten entries reappear
    #[arg(long)]
    allow_unknown_comparator: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Import {
    pub fn run(self) -> Result<()> {
        let source = LevelDb::open(&self.leveldb_dir)?
            .allow_unknown_comparator(self.allow_unknown_comparator);
        let bar = progress_bar(Some(1))?;
        let cautions = source.cautions()?;
        let keys =
            source.import_with_progress(&self.new_dir, self.tuning.options(), |done, total| {
                bar.set_length(total as u64);
                bar.set_position(done as u64);
            })?;
        drop(bar);
        let comparator = source.foreign_comparator().map(|name| Text(name).to_string());
        let mut summary = format!("keys imported: {}", count(keys));
        if let Some(name) = &comparator {
            summary += &format!(
                "\nthe source's comparator is \"{name}\"; here its keys are in bytewise order"
            );
        }
        cautions.iter().for_each(|caution| summary += &format!("\n{}", Text(caution.as_bytes())));
        print_summary(
            self.json,
            json!({ "keys": keys, "cautions": cautions, "foreign_comparator": comparator }),
            summary,
        )
    }
}
