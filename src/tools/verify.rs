//! Checking every live byte of a database.

use std::path::Path;

use super::open_table_cache;
use crate::blob::BlobPointer;
use crate::engine::recover_beside_writer;
use crate::options::Options;
use crate::util::error::{Error, ErrorKind, Result, require};
use crate::version::{FileChange, FileMetadata, StoredManifest};

/// What [`verify`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    /// The number of tables that are intact.
    pub tables: u64,
    /// Their entries, old versions and tombstones included.
    pub entries: u64,
    /// Their size.
    pub bytes: u64,
    /// The stored size of the intact values that they point to in blob files.
    pub blob_bytes: u64,
    /// The first error in each corrupt file. The database is intact if there are none.
    pub damage: Vec<Error>,
}

/// Checks the manifest, the logs, and in every table each checksum, the key order, the index, and
/// that the filter admits each key. It reads every value in a blob file too. It works beside a writer.
/// Of `options`, only the file system and the read mode matter.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # siftdb::Db::open(dir.path())?.put("k", "v")?;
/// assert!(siftdb::verify(dir.path(), &siftdb::Options::default())?.damage.is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn verify(path: impl AsRef<Path>, options: &Options) -> Result<Verification> {
    let table_cache = open_table_cache(path.as_ref(), options)?;
    let mut report = Verification::default();
    let contents = match report.record_corruption(recover_beside_writer(&table_cache))? {
        Some(recovered) => Some(recovered.version.to_edit()?),
        // Recovery stops at the first error, but the manifest may still name the other tables.
        None => report
            .record_corruption(StoredManifest::read(&table_cache))?
            .map(|stored| stored.contents),
    };
    // Each table is unloaded once it has been verified.
    for FileChange { file, .. } in contents.unwrap_or_default().new_files {
        let result = file.load_table().and_then(|view| view.table.verify());
        if let Some(pointers) = report.record_corruption(result)? {
            report.verify_blob_values(&file, pointers)?;
            report.tables += 1;
            report.entries += file.totals.entries;
            report.bytes += file.totals.file_bytes;
        }
    }
    Ok(report)
}

impl Verification {
    /// Reads every value that the table `file` points to.
    fn verify_blob_values(
        &mut self,
        file: &FileMetadata,
        mut pointers: Vec<BlobPointer>,
    ) -> Result<()> {
        pointers.sort_unstable();
        let groups = pointers.chunk_by(|a, b| a.file_number == b.file_number);
        let sum_bytes =
            |group: &[BlobPointer]| group.iter().map(|pointer| u64::from(pointer.stored_len)).sum();
        let expected = file
            .blob_references
            .iter()
            .map(|reference| (reference.file.number, reference.live_bytes));
        let is_consistent =
            groups.clone().map(|group| (group[0].file_number, sum_bytes(group))).eq(expected);
        let result = require(is_consistent, "its blob pointers do not match the manifest");
        if self
            .record_corruption(result.map_err(|cause| cause.at(&file.handle.get_path(), 0)))?
            .is_none()
        {
            return Ok(());
        }
        for (group, reference) in groups.zip(&file.blob_references) {
            let result = group
                .iter()
                .try_for_each(|pointer| reference.file.read_uncached_value(pointer).map(drop));
            if self.record_corruption(result)?.is_some() {
                self.blob_bytes += reference.live_bytes;
            }
        }
        Ok(())
    }

    /// Records a corruption error, and returns any other error.
    fn record_corruption<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Corruption => {
                if self.damage.iter().all(|known| known.path() != error.path()) {
                    self.damage.push(error);
                }
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}
