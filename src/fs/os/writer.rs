//! Sequential writing with one system call for each append.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[cfg(target_os = "linux")]
use super::linux::{self, FileSystemType};
use super::{OsDirectory, platform};
use crate::fs::{ProcessId, SyncFile, WriteFile};

/// An append of this size starts its writeback at once, which shortens the final sync.
#[cfg(target_os = "linux")]
const MIN_WRITEBACK_BYTES: usize = 1 << 20;

/// A file that is open for writing, shared between its writer and the threads that sync it.
pub(super) struct OutputFile {
    pub file: File,
    pub process_id: ProcessId,
    /// Set for a log, whose sync must fail if the log has been removed. Other files need no such
    /// check: they take effect through a later operation on their directory.
    log_location: Option<(OsDirectory, PathBuf)>,
}

impl OutputFile {
    pub fn new(file: File) -> Self {
        Self { file, process_id: ProcessId::get_current(), log_location: None }
    }

    pub fn for_log(file: File, directory: OsDirectory, path: &Path) -> Self {
        Self { log_location: Some((directory, path.into())), ..Self::new(file) }
    }

    /// Selects the fastest log writer that is safe on this file's file system.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn into_log_writer(self, may_map: bool) -> Box<dyn WriteFile> {
        #[cfg(target_os = "linux")]
        if let Some(file_system_type) = FileSystemType::detect(&self.file) {
            let may_map = may_map && file_system_type.always_overwrites_in_place();
            return Box::new(super::log_writer::LogFileWriter::new(self, may_map));
        }
        Box::new(FileWriter::new(self))
    }
}

impl SyncFile for OutputFile {
    fn sync(&self) -> io::Result<()> {
        self.file.sync()?;
        match &self.log_location {
            Some((directory, path)) => directory.check_log_exists(path),
            None => Ok(()),
        }
    }
}

impl SyncFile for File {
    fn sync(&self) -> io::Result<()> {
        platform::sync_file(self)
    }
}

pub(super) struct FileWriter(Arc<OutputFile>);

impl FileWriter {
    pub fn new(output: OutputFile) -> Self {
        Self(Arc::new(output))
    }
}

impl WriteFile for FileWriter {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.process_id.check_current()?;
        (&self.0.file).write_all(bytes)?;
        #[cfg(target_os = "linux")]
        if bytes.len() >= MIN_WRITEBACK_BYTES {
            linux::start_writeback(&self.0.file);
        }
        Ok(())
    }

    fn syncer(&self) -> Arc<dyn SyncFile> {
        self.0.clone()
    }
}
