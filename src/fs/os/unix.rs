//! The Unix implementation of the platform interface, on the `openat` family of system calls.

use std::ffi::{OsStr, OsString};
use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::Path;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::OpenMode;
use super::permissions::{DEFAULT_DIRECTORY_MODE, DEFAULT_FILE_MODE, get_new_file_mode};
use crate::util::allocation::{copy_bytes, push_item};

/// The base directory for relative paths.
#[derive(Debug)]
pub(super) struct DirectoryHandle {
    /// `None` stands for the current directory.
    descriptor: Option<OwnedFd>,
    /// The mode of new files, before the umask.
    pub file_mode: Mutex<Mode>,
}

impl DirectoryHandle {
    pub fn unbound() -> Self {
        Self { descriptor: None, file_mode: Mutex::new(DEFAULT_FILE_MODE) }
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let descriptor = Self::unbound().open_directory(path)?;
        let file_mode = get_new_file_mode(&rustix::fs::fstat(&descriptor)?);
        Ok(Self { descriptor: Some(descriptor), file_mode: Mutex::new(file_mode) })
    }

    fn open_directory(&self, path: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(retry_on_intr(|| rustix::fs::openat(self, path, flags, Mode::empty()))?)
    }

    pub fn open_file(&self, path: &Path, mode: OpenMode) -> io::Result<File> {
        let (flags, file_mode) = match mode {
            OpenMode::Read => (OFlags::RDONLY, Mode::empty()),
            // A writable mapping needs read access too.
            OpenMode::CreateNew => {
                (OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, *self.file_mode.lock())
            }
            OpenMode::OpenOrCreate => (OFlags::WRONLY | OFlags::CREATE, *self.file_mode.lock()),
        };
        let flags = flags | OFlags::CLOEXEC;
        Ok(retry_on_intr(|| rustix::fs::openat(self, path, flags, file_mode))?.into())
    }

    pub fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        for entry in Dir::new(self.open_directory(path)?)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                push_item(&mut names, copy_bytes(name.as_bytes()).map(OsString::from_vec)?)?;
            }
        }
        Ok(names)
    }

    pub fn sync(&self, path: &Path) -> io::Result<()> {
        let directory = File::from(self.open_directory(path)?);
        fall_back_on_fsync(directory.sync_all(), &directory)
    }

    pub fn is_missing(&self, path: &Path) -> bool {
        // Unlike `stat`, this reads no timestamp, which would make the next write update the inode.
        let access = rustix::fs::Access::EXISTS;
        rustix::fs::accessat(self, path, access, AtFlags::empty()) == Err(Errno::NOENT)
    }

    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        Ok(rustix::fs::renameat(self, from, self, to)?)
    }

    pub fn hard_link(&self, from: &Path, target: &Self, to: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(self, from, target, to, AtFlags::empty())?)
    }

    pub fn remove(&self, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(self, path, AtFlags::empty())?)
    }
}

impl AsFd for DirectoryHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_ref().map_or(CWD, AsFd::as_fd)
    }
}

pub(super) fn create_dir_all(path: &Path) -> io::Result<()> {
    #[allow(clippy::useless_conversion, reason = "`mode_t` has 16 bits on macOS")]
    DirBuilder::new().recursive(true).mode(DEFAULT_DIRECTORY_MODE.bits().into()).create(path)
}

pub(super) fn sync_file(file: &File) -> io::Result<()> {
    fall_back_on_fsync(file.sync_data(), file)
}

/// On macOS the standard library syncs with `F_FULLFSYNC`, which some file systems do not implement.
fn fall_back_on_fsync(result: io::Result<()>, file: &File) -> io::Result<()> {
    match result {
        Err(error) if cfg!(target_vendor = "apple") && is_unsupported_request(&error) => {
            Ok(retry_on_intr(|| rustix::fs::fsync(file))?)
        }
        result => result,
    }
}

/// Each driver picks its own code. An I/O error is excluded, since a retry could conceal lost pages.
fn is_unsupported_request(error: &io::Error) -> bool {
    let codes = [Errno::NOTSUP, Errno::OPNOTSUPP, Errno::NOTTY, Errno::INVAL];
    Errno::from_io_error(error).is_some_and(|code| codes.contains(&code))
}

pub(super) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(buffer, offset)
}

/// The device and inode numbers.
pub(super) fn get_file_id(_file: &File, metadata: &Metadata) -> io::Result<(u64, u64)> {
    Ok((metadata.dev(), metadata.ino()))
}

pub(super) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

pub(super) fn get_descriptor_limit() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

pub(super) fn get_address_space_limit() -> Option<u64> {
    cfg_select! {
        target_os = "openbsd" => None,
        _ => getrlimit(Resource::As).current,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fsync_fallback_excludes_io_errors() {
        let falls_back = |code: Errno| is_unsupported_request(&code.into());
        assert!([Errno::NOTSUP, Errno::NOTTY, Errno::INVAL].into_iter().all(falls_back));
        assert!(![Errno::IO, Errno::NOSPC].into_iter().any(falls_back));
    }
}
