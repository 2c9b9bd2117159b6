//! What tables and blob files share: an immutable file that is opened at first use, and that is
//! removed again if the job that wrote it fails.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::fs::{FileName, FileNumber, NamedFile, ReadFile};
use crate::table::TableContext;
use crate::util::error::{Result, require};

const COPY_CHUNK_BYTES: u64 = 2 << 20;

pub(crate) struct StoredFile {
    pub name: FileName,
    pub file_size: u64,
    pub(super) context: Arc<TableContext>,
    /// The open file, once it is pinned or loaded.
    file: Mutex<Option<Arc<dyn ReadFile>>>,
    /// Last, so that the file is closed before it is removed.
    temporary_file: Option<TemporaryFile>,
}

/// A new file that is removed on drop, unless a version edit has taken it over. So a failed job
/// leaves nothing behind.
pub(crate) struct TemporaryFile {
    context: Arc<TableContext>,
    pub number: FileNumber,
    pub name: FileName,
    is_persisted: AtomicBool,
}

impl TemporaryFile {
    /// Allocates a number for a file that the caller then creates. The guard comes first, because a
    /// creation that reports an error may have taken effect.
    pub fn new(context: &Arc<TableContext>, create_name: fn(FileNumber) -> FileName) -> Self {
        let (context, number) = (context.clone(), context.directory.new_file_number());
        Self { context, number, name: create_name(number), is_persisted: AtomicBool::new(false) }
    }

    pub fn create_file(&self) -> Result<NamedFile> {
        self.context.directory.create(self.name)
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        if !*self.is_persisted.get_mut() {
            // If this fails, the next open removes the file.
            let _ = self.context.directory.remove(self.name);
        }
    }
}

impl StoredFile {
    pub(super) fn new(
        context: &Arc<TableContext>,
        name: FileName,
        file_size: u64,
        temporary_file: Option<TemporaryFile>,
    ) -> Self {
        Self { name, file_size, context: context.clone(), file: Mutex::default(), temporary_file }
    }

    /// Opens the file without reading it, so that it stays readable after it is removed.
    pub fn pin_file(&self) -> Result<Arc<dyn ReadFile>> {
        if let Some(file) = &*self.file.lock() {
            return Ok(file.clone());
        }
        let file = self.context.open_file(self.name)?;
        let has_expected_size = file.size() == self.file_size;
        require(has_expected_size, "its length is not the one in the manifest")
            .map_err(|cause| cause.at(&self.get_path(), self.file_size.min(file.size())))?;
        Ok(self.file.lock().get_or_insert(file).clone())
    }

    pub fn get_path(&self) -> PathBuf {
        self.context.directory.get_path(self.name)
    }

    /// Whether the file is new, and no version edit has taken it over yet.
    pub fn is_temporary(&self) -> bool {
        self.temporary_file.as_ref().is_some_and(|file| !file.is_persisted.load(Ordering::Relaxed))
    }

    /// Keeps a new file from being removed with its handle. Returns whether it was still temporary.
    pub fn persist_file(&self) -> bool {
        self.temporary_file
            .as_ref()
            .is_some_and(|file| !file.is_persisted.swap(true, Ordering::Relaxed))
    }

    /// Writes and syncs a copy of the file.
    pub fn copy_file(&self, mut copy: NamedFile) -> Result<()> {
        let (file, directory) = (self.pin_file()?, &self.context.directory);
        for start in (0..self.file_size).step_by(COPY_CHUNK_BYTES as usize) {
            let chunk = file.read(start..self.file_size.min(start + COPY_CHUNK_BYTES));
            copy.append(&chunk.map_err(|cause| directory.convert_read_error(self.name, cause))?)?;
        }
        copy.sync_and_close()
    }
}
