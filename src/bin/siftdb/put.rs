//! `siftdb put`

use std::ffi::OsString;

use anyhow::Result;

use crate::database::{IfMissing, WriteArgs};
use crate::entry::parse_bytes;

/// Set a key, creating the database and the keyspace if need be
#[derive(clap::Args)]
pub struct Put {
    #[command(flatten)]
    database: WriteArgs,
    /// The key
    #[arg(allow_negative_numbers = true)]
    key: OsString,
    /// Its value
    #[arg(allow_negative_numbers = true)]
    value: OsString,
    /// Take the key and the value in hexadecimal
    #[arg(long)]
    hex: bool,
}

impl Put {
    pub fn run(self) -> Result<()> {
        let (key, value) = (parse_bytes(&self.key, self.hex)?, parse_bytes(&self.value, self.hex)?);
        self.database.run(IfMissing::Create, |keyspace| Ok(keyspace.put(key, value)?))
    }
}
