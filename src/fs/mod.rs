//! The file system interface (LevelDB's `Env`).
//!
//! The engine does all its I/O through [`FileSystem`], so an implementation of your own, given to
//! [`Options::file_system`](crate::Options::file_system), can count, delay or fail any operation.

mod directory;
mod early_sync;
mod file_name;
mod os;
mod process;
mod simulated;
mod staging;

use std::any::Any;
use std::ffi::OsString;
use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use bytes::Bytes;
pub(crate) use directory::{Directory, NamedFile};
pub(crate) use early_sync::{EarlySync, EarlySyncQueue};
pub(crate) use file_name::{FileName, FileNumber};
pub use os::OsFileSystem;
pub(crate) use process::ProcessId;
pub use simulated::{Fault, FileOperation, SimulatedDisk};
pub use staging::build_aside;
#[cfg(feature = "leveldb")]
pub(crate) use staging::{build_staged_copy, resolve};

/// How table files are read, and whether logs may be mapped.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum ReadMode {
    /// Maps tables, within the budget that [`OsFileSystem`] describes, and reads them in place. It
    /// is the fastest mode. As in LevelDB and LMDB, a device failure or an external truncation
    /// raises a signal.
    #[default]
    Mapped,
    /// Maps no file and makes a system call for each read, so a device failure is an error.
    Positional,
    /// Positional reads that bypass the operating system's page cache (Linux and macOS).
    Direct,
}

/// Files and directories. Nothing is durable until it is synced: a file's bytes by
/// [`SyncFile::sync`], and its name by [`sync_dir`](FileSystem::sync_dir).
pub trait FileSystem: Debug + Send + Sync {
    /// Whether this is equivalent to [`OsFileSystem`]. If so, the engine bypasses the other methods
    /// and addresses a database's files through its directory's descriptor. That is how a handle
    /// follows a renamed directory, detects a removed one, and restricts a copy's permissions.
    fn is_native(&self) -> bool {
        false
    }

    /// Durably creates a directory and any missing parents.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;

    /// The names in a directory.
    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>>;

    /// Makes earlier creations, renames and removals in a directory durable.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;

    /// Locks a file, creating it if necessary, until the result is dropped. Fails with
    /// [`io::ErrorKind::WouldBlock`] if the lock is held, in this process or another.
    fn lock(&self, path: &Path) -> io::Result<Box<dyn Any + Send>>;

    /// Creates a file that does not exist yet.
    fn create(&self, path: &Path) -> io::Result<Box<dyn WriteFile>>;

    /// Creates a file for many small appends. It may have zeros after its last byte.
    fn create_log(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        self.create(path)
    }

    /// Like [`create_log`](FileSystem::create_log), but the file must not be memory-mapped. The
    /// engine calls this instead under every mode except [`ReadMode::Mapped`].
    fn create_unmapped_log(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        self.create(path)
    }

    /// Opens a file for reading. The engine maps only immutable files, and accepts a reader
    /// without a [`mapping`](ReadFile::mapping) under any `mode`.
    fn open(&self, path: &Path, mode: ReadMode) -> io::Result<Box<dyn ReadFile>>;

    /// Atomically replaces `to` with `from`.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Creates a hard link. If this fails the engine copies the file instead.
    fn hard_link(&self, _from: &Path, _to: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Removes an empty directory. The engine ignores a failure.
    fn remove_dir(&self, _dir: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A file being written. After an append has failed, the engine never appends to it again. After a
/// sync has failed, it stops as soon as the appending thread sees the error.
pub trait WriteFile: Send {
    /// Adds bytes to the end. Once this returns they survive a process crash.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()>;

    /// A handle that syncs the file, from any thread, concurrently with appends.
    fn syncer(&self) -> Arc<dyn SyncFile>;
}

/// Makes a file's bytes durable.
pub trait SyncFile: Send + Sync {
    /// Returns once every append that has returned would survive a power cut.
    fn sync(&self) -> io::Result<()>;
}

/// A file being read.
pub trait ReadFile: Send + Sync {
    /// The file's length when it was opened.
    fn size(&self) -> u64;

    /// Exactly the bytes in `range`, which is within [`size`](ReadFile::size).
    fn read(&self, range: Range<u64>) -> io::Result<Bytes>;

    /// The whole file, if it can be read in place.
    fn mapping(&self) -> Option<Bytes> {
        None
    }

    /// A hint that `range` of the mapping will be read soon. It may block for a long range.
    fn will_need(&self, _range: Range<u64>) {}

    /// A hint that most of the mapping will be read in random order, together with other files.
    /// `total_bytes` is the size of all of them. It may block while the file is read. Returns
    /// whether the file had to be read from the device.
    fn preload(&self, _total_bytes: u64) -> bool {
        false
    }
}
