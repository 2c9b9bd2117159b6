//! The operating system's file system (LevelDB's `util/env_posix.cc` and `util/env_windows.cc`).

mod descriptor_pool;
mod directory;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod log_writer;
mod mapped_reader;
mod mapping_budget;
#[cfg(target_os = "linux")]
mod memory_limit;
mod permissions;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod platform;
mod positional_reader;
#[cfg(unix)]
mod readahead;
#[cfg(windows)]
mod windows_ffi;
mod writer;

use std::any::Any;
use std::ffi::OsString;
use std::io;
use std::path::Path;

pub(super) use directory::OsDirectory;

use super::{Bytes, FileSystem, ReadFile, ReadMode, WriteFile};
use crate::util::memory::prefer_huge_pages;

/// The operating system's files.
///
/// On Unix it creates directories with mode 755 and files with mode 644, less the umask.
///
/// [`ReadMode::Mapped`] maps files within a budget for the whole process: half of Linux's
/// `vm.max_map_count`, a quarter of `RLIMIT_AS`, and 512 MiB on 32-bit targets. Beyond the budget,
/// or if `mmap` fails, a file is read as under [`ReadMode::Positional`].
#[derive(Clone, Copy, Debug, Default)]
pub struct OsFileSystem;

impl FileSystem for OsFileSystem {
    fn is_native(&self) -> bool {
        true
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        let dir = std::path::absolute(dir)?;
        let missing_count = dir.ancestors().take_while(|ancestor| !ancestor.exists()).count();
        platform::create_dir_all(&dir)?;
        dir.ancestors().skip(1).take(missing_count).try_for_each(|parent| self.sync_dir(parent))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        OsDirectory::unbound().list(dir)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        OsDirectory::unbound().sync_dir(dir)
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Any + Send>> {
        OsDirectory::unbound().lock(path)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        OsDirectory::unbound().create(path)
    }

    fn create_log(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        OsDirectory::unbound().create_log(path)
    }

    fn create_unmapped_log(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        OsDirectory::unbound().create_unmapped_log(path)
    }

    fn open(&self, path: &Path, mode: ReadMode) -> io::Result<Box<dyn ReadFile>> {
        OsDirectory::unbound().open(path, mode)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        OsDirectory::unbound().rename(from, to)
    }

    fn hard_link(&self, from: &Path, to: &Path) -> io::Result<()> {
        OsDirectory::unbound().hard_link(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        OsDirectory::unbound().remove(path)
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        std::fs::remove_dir(dir)
    }
}

#[derive(Clone, Copy)]
enum OpenMode {
    Read,
    /// For writing; the file must not exist.
    CreateNew,
    /// For writing; an existing file keeps its contents.
    OpenOrCreate,
}

/// A zeroed buffer, or an error if `len` bytes are not available.
fn allocate_buffer(len: usize) -> io::Result<Vec<u8>> {
    // The allocator need not write to pages that are new, which saves a pass over a large buffer.
    let mut buffer = bytemuck::try_zeroed_vec(len).map_err(|()| io::ErrorKind::OutOfMemory)?;
    prefer_huge_pages(&mut buffer);
    Ok(buffer)
}

/// A copy of `bytes`, or an error if the memory is not available.
fn copy_bytes(bytes: &[u8]) -> io::Result<Bytes> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(bytes.len())?;
    buffer.extend_from_slice(bytes);
    Ok(buffer.into())
}
