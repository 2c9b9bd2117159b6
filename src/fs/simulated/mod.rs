//! An in-memory file system with simulated power loss and fault injection.

mod file;
mod state;

use std::any::Any;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use parking_lot::Mutex;

use self::file::{Lock, Reader, SharedBytes, Writer};
use self::state::{DirectoryChange, DiskState, Inode};
use super::{FileSystem, ReadFile, ReadMode, WriteFile};

/// A call to a [`SimulatedDisk`] or one of its files, named after its method.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the traits document each")]
pub enum FileOperation {
    CreateDir,
    List,
    SyncDir,
    Lock,
    Create,
    Open,
    Rename,
    HardLink,
    Remove,
    Append,
    Sync,
    Read,
}

/// How an operation fails.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// It does nothing.
    Before(io::ErrorKind),
    /// An append writes half its bytes. A sync drops the unsynced bytes permanently, though reads
    /// still see them and later syncs succeed. Anything else does nothing.
    Midway(io::ErrorKind),
    /// It takes full effect, and reports an error anyway.
    After(io::ErrorKind),
}

type Observer = dyn Fn(&SimulatedDisk, FileOperation, &Path) -> Option<Fault> + Send + Sync;

/// A file system in memory that tracks what has been synced. Clones share it.
///
/// ```
/// use std::sync::Arc;
/// use siftdb::fs::SimulatedDisk;
/// use siftdb::{Db, Options};
///
/// let open = |disk: &SimulatedDisk| {
///     Db::open_with("/db", Options::default().file_system(Arc::new(disk.clone())))
/// };
/// let disk = SimulatedDisk::new();
/// let db = open(&disk)?;
/// db.put("k", "v")?;
/// db.sync()?;
/// assert!(open(&disk.after_power_cut(1))?.contains_key("k")?);
/// # Ok::<(), siftdb::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct SimulatedDisk {
    state: Arc<Mutex<DiskState>>,
    observer: Arc<Mutex<Option<Arc<Observer>>>>,
}

impl SimulatedDisk {
    /// An empty disk.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `observer` before each operation from now on, replacing any earlier one. It can
    /// count, wait, take a crashed copy, or return a fault to make the operation fail.
    pub fn observe(
        &self,
        observer: impl Fn(&Self, FileOperation, &Path) -> Option<Fault> + Send + Sync + 'static,
    ) {
        *self.observer.lock() = Some(Arc::new(observer));
    }

    /// A copy as a power cut now might leave it: `seed` decides which unsynced bytes and directory
    /// changes are dropped or corrupted. This disk is not affected.
    pub fn after_power_cut(&self, seed: u64) -> Self {
        Self::from_state(self.state.lock().after_power_cut(&mut fastrand::Rng::with_seed(seed)))
    }

    /// A copy as a process crash now would leave it. Unsynced data stays unsynced.
    pub fn after_kill(&self) -> Self {
        Self::from_state(self.state.lock().after_kill())
    }

    fn from_state(state: DiskState) -> Self {
        Self { state: Arc::new(Mutex::new(state)), observer: Arc::default() }
    }

    fn run_operation<T>(
        &self,
        operation: FileOperation,
        path: &Path,
        effect: impl FnOnce(&mut DiskState) -> io::Result<T>,
    ) -> io::Result<T> {
        self.run_divisible_operation(operation, path, effect, || {})
    }

    fn run_divisible_operation<T>(
        &self,
        operation: FileOperation,
        path: &Path,
        effect: impl FnOnce(&mut DiskState) -> io::Result<T>,
        partial_effect: impl FnOnce(),
    ) -> io::Result<T> {
        let observer = self.observer.lock().clone();
        let fault = observer.and_then(|observer| observer(self, operation, path));
        // Every effect is under this lock, so a crashed copy is a consistent snapshot.
        let mut state = self.state.lock();
        match fault {
            None => effect(&mut state),
            Some(Fault::Before(kind)) => Err(kind.into()),
            Some(Fault::Midway(kind)) => {
                partial_effect();
                Err(kind.into())
            }
            Some(Fault::After(kind)) => {
                let result = effect(&mut state);
                drop(state);
                result.and(Err(kind.into()))
            }
        }
    }
}

impl fmt::Debug for SimulatedDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state.lock();
        f.debug_map()
            .entries(state.files.iter().map(|(path, file)| (path, file.lock().bytes.len())))
            .finish()
    }
}

impl FileSystem for SimulatedDisk {
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.run_operation(FileOperation::CreateDir, dir, |state| {
            state.dirs.extend(dir.ancestors().map(PathBuf::from));
            Ok(())
        })
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        self.run_operation(FileOperation::List, dir, |state| {
            let children =
                state.files.keys().chain(&state.dirs).filter(|path| path.parent() == Some(dir));
            let names = children.filter_map(|path| Some(path.file_name()?.into())).collect();
            state.dirs.contains(dir).then_some(names).ok_or(io::ErrorKind::NotFound.into())
        })
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.run_operation(FileOperation::SyncDir, dir, |state| {
            state.sync_dir(dir);
            Ok(())
        })
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Any + Send>> {
        self.run_operation(FileOperation::Lock, path, |state| {
            state.get_inode(path).map(drop).or_else(|_| state.add_file(path, Inode::default()))?;
            if !state.locks.insert(path.into()) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            Ok(Box::new(Lock(self.clone(), path.into())) as Box<_>)
        })
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn WriteFile>> {
        let inode = Inode::default();
        self.run_operation(FileOperation::Create, path, |state| {
            state.add_file(path, inode.clone())
        })?;
        Ok(Box::new(Writer { disk: self.clone(), path: path.into(), inode }))
    }

    fn open(&self, path: &Path, mode: ReadMode) -> io::Result<Box<dyn ReadFile>> {
        let inode = self.run_operation(FileOperation::Open, path, |state| state.get_inode(path))?;
        let bytes = Bytes::from_owner(SharedBytes(inode.lock().bytes.clone()));
        Ok(Box::new(Reader { disk: self.clone(), path: path.into(), bytes, mode }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.run_operation(FileOperation::Rename, to, |state| {
            let added = Some((to.into(), state.get_inode(from)?));
            state.record_change(DirectoryChange { removed: Some(from.into()), added });
            Ok(())
        })
    }

    fn hard_link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.run_operation(FileOperation::HardLink, to, |state| {
            state.add_file(to, state.get_inode(from)?)
        })
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.run_operation(FileOperation::Remove, path, |state| {
            state.get_inode(path)?;
            state.record_change(DirectoryChange { removed: Some(path.into()), added: None });
            Ok(())
        })
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        self.run_operation(FileOperation::Remove, dir, |state| {
            if state.files.keys().chain(&state.dirs).any(|path| path.parent() == Some(dir)) {
                return Err(io::ErrorKind::DirectoryNotEmpty.into());
            }
            if state.dirs.remove(dir) { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
        })
    }
}
