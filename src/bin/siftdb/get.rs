//! `siftdb get`

use std::ffi::OsString;
use std::io::Write;

use anyhow::Result;

use crate::Negative;
use crate::database::ReadArgs;
use crate::entry::{EntryFormat, parse_bytes};
use crate::output::{Text, print_with};

/// Print a key's value, with control characters escaped; exit 1 if it has none
#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    database: ReadArgs,
    /// The key
    #[arg(allow_negative_numbers = true)]
    key: OsString,
    /// Print the value's exact bytes, without escapes or a final newline
    #[arg(long)]
    raw: bool,
    /// Print the entry as JSON
    #[arg(long, conflicts_with = "raw")]
    json: bool,
    /// Take the key in hexadecimal
    #[arg(long)]
    hex: bool,
}

impl Get {
    pub fn run(self) -> Result<()> {
        let key = parse_bytes(&self.key, self.hex)?;
        let value = self.database.open()?.1.get(&key)?;
        let value = value.ok_or_else(|| Negative(format!("no value for \"{}\"", Text(&key))))?;
        print_with(|out| match (self.json, self.raw) {
            (true, _) => EntryFormat::Jsonl.print(out, &key, &value, &mut Vec::new()),
            (_, true) => Ok(out.write_all(&value)?),
            _ => Ok(writeln!(out, "{}", Text(&value))?),
        })
    }
}
