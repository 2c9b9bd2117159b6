//! `siftdb demo`

use std::path::PathBuf;

use anyhow::Result;

use crate::output::{Text, print_summary};

/// Build a small three-level tree, and name three keys to `explain` on it
#[derive(clap::Args)]
pub struct Demo {
    /// A new or empty directory
    dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Demo {
    pub fn run(self) -> Result<()> {
        let demo = siftdb::lab::demo(&self.dir)?;
        let mut dir = Text(self.dir.as_os_str().as_encoded_bytes()).to_string();
        if !dir.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
            dir = format!("'{}'", dir.replace('\'', r"'\''"));
        }
        let summary = [
            format!("siftdb inspect {dir}            # the tree"),
            format!("siftdb explain {dir} {}   # present", demo.present),
            format!(
                "siftdb explain {dir} {}   # missing, and rejected by every filter",
                demo.rejected
            ),
            format!(
                "siftdb explain {dir} {}   # missing, and a false positive",
                demo.false_positive
            ),
        ];
        print_summary(self.json, serde_json::to_value(&demo)?, summary.join("\n"))
    }
}
