//! A database's directory: file operations whose errors name the operation and the file.

use std::any::Any;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::{RwLock, RwLockReadGuard};

use super::os::OsDirectory;
use super::{FileName, FileNumber, FileSystem, ProcessId, ReadFile, ReadMode, WriteFile};
use crate::util::error::{Error, ErrorKind, Result};

/// On a native file system, the first operation that finds the directory opens it, and all later
/// operations use that descriptor. From then on `path` serves only for error messages.
pub(crate) struct Directory {
    file_system: Arc<dyn FileSystem>,
    os_directory: OnceLock<OsDirectory>,
    path: PathBuf,
    process_id: ProcessId,
    may_map_logs: bool,
    next_file: AtomicU64,
    /// Whether this instance has taken the lock, which makes it a writer's.
    was_locked: AtomicBool,
    is_closed: AtomicBool,
    /// After the lock is released, the file names may belong to another writer.
    is_released: RwLock<bool>,
}

impl Directory {
    pub fn new(file_system: Arc<dyn FileSystem>, path: &Path) -> Result<Self> {
        // Absolute, so that it is independent of the current directory. On Windows that adds a
        // drive to a path such as "/db", which a custom file system would not recognize.
        let path = if path.has_root() && !file_system.is_native() {
            path.into()
        } else {
            std::path::absolute(path).map_err(|cause| {
                Error::invalid_input(format!("{path:?} cannot hold a database: {cause}"))
            })?
        };
        Ok(Self {
            file_system,
            os_directory: OnceLock::new(),
            path,
            process_id: ProcessId::get_current(),
            may_map_logs: true,
            next_file: AtomicU64::new(1),
            was_locked: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            is_released: RwLock::new(false),
        })
    }

    /// Logs are mapped only under [`ReadMode::Mapped`].
    pub fn with_read_mode(self, read_mode: ReadMode) -> Self {
        Self { may_map_logs: read_mode == ReadMode::Mapped, ..self }
    }

    /// The file system for operations on the paths in this directory.
    pub(super) fn get_file_system(&self) -> io::Result<&dyn FileSystem> {
        Ok(match self.bind_os_directory()? {
            Some(os_directory) => os_directory,
            None => &*self.file_system,
        })
    }

    /// `None` on a custom file system.
    pub(super) fn get_os_directory(&self) -> Result<Option<&OsDirectory>> {
        self.bind_os_directory().map_err(|cause| self.convert_open_error(cause))
    }

    fn bind_os_directory(&self) -> io::Result<Option<&OsDirectory>> {
        if self.os_directory.get().is_none() && self.file_system.is_native() {
            // If another thread binds it first, this descriptor is closed.
            let _ = self.os_directory.set(OsDirectory::bind(&self.path)?);
        }
        Ok(self.os_directory.get())
    }

    pub(super) fn convert_open_error(&self, cause: io::Error) -> Error {
        Error::io("open", &self.path, cause)
    }

    /// Whether this is a writer's directory in a forked child. The writer's threads do not exist
    /// there, and its locks may be held forever, so callers check this before they take any lock.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.process_id.is_current() && self.was_locked.load(Ordering::Relaxed)
    }

    /// Fails if the directory [is inherited](Self::is_inherited). It makes no system call.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.is_inherited() {
            let message = "was opened for writing before a fork, so the handle belongs to the \
                           parent process; open the database again in the child";
            return Err(Error::for_path(ErrorKind::Closed, &self.path, message));
        }
        Ok(())
    }

    pub fn new_file_number(&self) -> FileNumber {
        FileNumber(self.next_file.fetch_add(1, Ordering::Relaxed))
    }

    /// Every number allocated so far is below this.
    pub fn next_file_number(&self) -> FileNumber {
        FileNumber(self.next_file.load(Ordering::Relaxed))
    }

    pub fn skip_file_numbers_below(&self, number: FileNumber) {
        self.next_file.fetch_max(number.0, Ordering::Relaxed);
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn get_path(&self, name: FileName) -> PathBuf {
        self.path.join(name.to_string())
    }

    pub fn create_if_missing(&self) -> Result<()> {
        let result = self.file_system.create_dir(&self.path);
        result.map_err(|cause| Error::io("create", &self.path, cause))
    }

    /// Makes this directory, and its present and future files, as private as `source`.
    pub fn restrict_permissions(&self, source: &Self) -> Result<()> {
        match (self.get_os_directory()?, source.get_os_directory()?) {
            (Some(target), Some(source)) => target
                .restrict_permissions(source)
                .map_err(|cause| Error::io("restrict the permissions of", &self.path, cause)),
            _ => Ok(()),
        }
    }

    /// The names in the directory, sorted; none if it does not exist.
    pub fn list(&self) -> Result<Vec<OsString>> {
        let mut names = match self.get_file_system().and_then(|fs| fs.list(&self.path)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            names => names.map_err(|cause| Error::io("list", &self.path, cause))?,
        };
        names.sort_unstable();
        Ok(names)
    }

    pub fn sync(&self) -> Result<()> {
        let result = self.get_file_system().and_then(|fs| fs.sync_dir(&self.path));
        result.map_err(|cause| Error::io("sync", &self.path, cause))
    }

    pub fn lock(&self) -> Result<Box<dyn Any + Send>> {
        let path = self.get_path(FileName::Lock);
        match self.get_file_system().and_then(|fs| fs.lock(&path)) {
            Ok(lock) => {
                self.was_locked.store(true, Ordering::Relaxed);
                Ok(lock)
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Err(Error::for_path(
                ErrorKind::Locked,
                &self.path,
                "is already open for writing; close it there, or open it read-only",
            )),
            Err(cause) => Err(Error::io("lock", &path, cause)),
        }
    }

    /// Records that the database is closing, and so no longer keeps files for its iterators.
    pub fn mark_closed(&self) {
        self.is_closed.store(true, Ordering::Release);
    }

    /// Waits for the creations and removals in progress, and rejects all later ones.
    pub fn release(&self) {
        *self.is_released.write() = true;
    }

    /// The guard delays [`release`](Self::release).
    fn begin_modification(&self) -> Result<RwLockReadGuard<'_, bool>> {
        self.check_process()?;
        let is_released = self.is_released.read();
        if *is_released { Err(Error::closed()) } else { Ok(is_released) }
    }

    pub fn create(&self, name: FileName) -> Result<NamedFile> {
        let _guard = self.begin_modification()?;
        let path = self.get_path(name);
        let file = self.get_file_system().and_then(|fs| match name {
            FileName::Log(_) if self.may_map_logs => fs.create_log(&path),
            FileName::Log(_) => fs.create_unmapped_log(&path),
            _ => fs.create(&path),
        });
        Ok(NamedFile { file: file.map_err(|cause| Error::io("create", &path, cause))?, path })
    }

    /// Opens a file that the database needs, so that its absence is corruption.
    pub fn open(&self, name: FileName, mode: ReadMode) -> Result<Box<dyn ReadFile>> {
        let path = self.get_path(name);
        let file = self.get_file_system().and_then(|fs| fs.open(&path, mode));
        file.map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound if self.is_closed.load(Ordering::Acquire) => {
                self.convert_read_error(name, cause)
            }
            io::ErrorKind::NotFound => self.make_missing_error(name),
            _ => Error::io("open", &path, cause),
        })
    }

    pub fn make_missing_error(&self, name: FileName) -> Error {
        let message = "is missing from the database; restore it from a backup";
        Error::for_path(ErrorKind::Corruption, &self.get_path(name), message)
    }

    pub fn read(&self, name: FileName) -> Result<Bytes> {
        let file = self.open(name, ReadMode::Positional)?;
        file.read(0..file.size()).map_err(|cause| self.convert_read_error(name, cause))
    }

    /// Converts an error of [`ReadFile::read`]. A positional reader reopens its file on demand,
    /// which fails with `NotFound` if the file was removed or replaced after the database closed.
    #[cold]
    pub fn convert_read_error(&self, name: FileName, cause: io::Error) -> Error {
        let path = self.get_path(name);
        if cause.kind() == io::ErrorKind::NotFound && self.is_closed.load(Ordering::Acquire) {
            let message = "was removed after the database was closed; \
                           keep the database open while its iterators and snapshots are in use";
            return Error::for_path(ErrorKind::Closed, &path, message);
        }
        Error::io("read", &path, cause)
    }

    pub fn rename(&self, from: FileName, to: FileName) -> Result<()> {
        self.check_process()?;
        let (from, to) = (self.get_path(from), self.get_path(to));
        let result = self.get_file_system().and_then(|fs| fs.rename(&from, &to));
        result.map_err(|cause| Error::io("replace", &to, cause))
    }

    /// Creates a hard link to a file in `other`, if the file system can.
    pub fn try_link_into(&self, name: FileName, other: &Self) -> bool {
        let (from, to) = (self.get_path(name), other.get_path(name));
        match (self.bind_os_directory(), other.bind_os_directory()) {
            (Ok(Some(source)), Ok(Some(target))) => source.link_into(&from, target, &to).is_ok(),
            (Ok(None), Ok(None)) => self.file_system.hard_link(&from, &to).is_ok(),
            _ => false,
        }
    }

    /// Gives the file `from` the second name `to`. Not every file system can.
    pub fn create_link(&self, from: FileName, to: FileName) -> Result<()> {
        let _guard = self.begin_modification()?;
        let (from, to) = (self.get_path(from), self.get_path(to));
        let result = self.get_file_system().and_then(|fs| fs.hard_link(&from, &to));
        result.map_err(|cause| Error::io("create", &to, cause))
    }

    /// Removes a file if it exists.
    pub fn remove(&self, name: FileName) -> Result<()> {
        let _guard = self.begin_modification()?;
        let path = self.get_path(name);
        match self.get_file_system().and_then(|fs| fs.remove(&path)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result.map_err(|cause| Error::io("remove", &path, cause)),
        }
    }
}

/// A file being written, with its path for error messages.
pub(crate) struct NamedFile {
    pub file: Box<dyn WriteFile>,
    pub path: PathBuf,
}

impl NamedFile {
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.append(bytes).map_err(|cause| Error::io("write", &self.path, cause))
    }

    pub fn sync_and_close(self) -> Result<()> {
        self.file.syncer().sync().map_err(|cause| Error::io("sync", &self.path, cause))
    }
}
