//! `siftdb delete`

use std::ffi::OsString;

use anyhow::{Result, ensure};

use crate::database::{IfMissing, WriteArgs};
use crate::entry::parse_bytes;

/// Remove a key, if it is there
#[derive(clap::Args)]
pub struct Delete {
    #[command(flatten)]
    database: WriteArgs,
    /// The key
    #[arg(allow_negative_numbers = true)]
    key: OsString,
    /// Remove every key that starts with KEY
    #[arg(long)]
    prefix: bool,
    /// Take the key in hexadecimal
    #[arg(long)]
    hex: bool,
}

impl Delete {
    pub fn run(self) -> Result<()> {
        let key = parse_bytes(&self.key, self.hex)?;
        // An unset shell variable must not empty the keyspace.
        ensure!(!(self.prefix && key.is_empty()), "an empty prefix would remove every key");
        self.database.run(IfMissing::Fail, |keyspace| {
            Ok(if self.prefix { keyspace.delete_prefix(key) } else { keyspace.delete(key) }?)
        })
    }
}
