//! Tools that work on a database from outside the engine.

pub mod inspect;
#[cfg(feature = "lab")]
pub mod lab;
#[cfg(feature = "leveldb")]
pub mod leveldb;
mod repair;
mod verify;

pub use repair::{Loss, Repair, repair};
pub use verify::{Verification, verify};

use std::path::Path;

use crate::engine::{create_no_database_error, list_database_files};
use crate::fs::{Directory, FileName};
use crate::options::Options;
use crate::table::TableContext;
use crate::util::error::{ErrorKind, Result};
use crate::version::TableCache;

/// Opens a directory that may be corrupt. Fails if it has no database files, or another program's.
fn open_table_cache(path: &Path, options: &Options) -> Result<TableCache> {
    let directory = Directory::new(options.file_system.clone(), path)?;
    match list_database_files(&directory) {
        Ok(files) if !files.contains(&FileName::Manifest) => {
            Err(create_no_database_error(&directory))
        }
        Err(error) if error.kind() != ErrorKind::Corruption => Err(error),
        _ => Ok(TableCache::new(TableContext::new(directory, options.read_mode, 0))),
    }
}
