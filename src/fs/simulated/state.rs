//! The contents of a simulated disk, and the part of them that survives a power cut.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;

/// Far smaller than a real one, so that small tests cover many torn and reordered writes.
const SECTOR_BYTES: usize = 64;

pub(super) type Inode = Arc<Mutex<FileContents>>;

#[derive(Clone, Default)]
pub(super) struct FileContents {
    /// What reads see. SharedBytes with readers and with crashed copies until the next append.
    pub bytes: Arc<Vec<u8>>,
    synced_len: usize,
    /// Bytes that a failed sync dropped: reads still see them, but they never reach the disk.
    dropped: Vec<Range<usize>>,
}

impl FileContents {
    pub fn sync(&mut self) {
        self.synced_len = self.bytes.len();
    }

    /// What Linux does after a failed write-back: the pages are marked clean anyway.
    pub fn drop_unsynced(&mut self) {
        self.dropped.push(self.synced_len..self.bytes.len());
        self.sync();
    }

    /// Synced bytes survive. The rest is truncated at a random length, and random sectors of it
    /// are replaced by zeros or random bytes.
    fn after_power_cut(&self, rng: &mut Rng) -> Self {
        let mut bytes = self.bytes.clone();
        if self.synced_len < bytes.len() || !self.dropped.is_empty() {
            let bytes = Arc::make_mut(&mut bytes);
            self.dropped.iter().for_each(|range| bytes[range.clone()].fill(0));
            let len = [self.synced_len, bytes.len(), rng.usize(self.synced_len..=bytes.len())];
            bytes.truncate(len[rng.usize(..len.len())]);
            let loss_probability = [0.0, 0.02, 0.5][rng.usize(..3)];
            for start in (self.synced_len..bytes.len()).step_by(SECTOR_BYTES) {
                let end = bytes.len().min(start + SECTOR_BYTES);
                match (rng.f64() < loss_probability, rng.bool()) {
                    (true, true) => bytes[start..end].fill(0),
                    (true, false) => rng.fill(&mut bytes[start..end]),
                    (false, _) => {}
                }
            }
        }
        Self { synced_len: bytes.len(), bytes, dropped: Vec::new() }
    }
}

/// One atomic change to a directory.
#[derive(Clone)]
pub(super) struct DirectoryChange {
    pub removed: Option<PathBuf>,
    pub added: Option<(PathBuf, Inode)>,
}

impl DirectoryChange {
    fn affects_directory(&self, dir: &Path) -> bool {
        let mut paths = self.removed.iter().chain(self.added.as_ref().map(|(path, _)| path));
        paths.any(|path| path.parent() == Some(dir))
    }

    fn apply(&self, files: &mut BTreeMap<PathBuf, Inode>) {
        if let Some(path) = &self.removed {
            files.remove(path);
        }
        files.extend(self.added.clone());
    }
}

#[derive(Default)]
pub(super) struct DiskState {
    pub dirs: BTreeSet<PathBuf>,
    pub locks: BTreeSet<PathBuf>,
    /// The names as programs see them.
    pub files: BTreeMap<PathBuf, Inode>,
    /// The names as of each directory's last sync, and the changes since.
    durable: BTreeMap<PathBuf, Inode>,
    pending: Vec<DirectoryChange>,
}

impl DiskState {
    pub fn get_inode(&self, path: &Path) -> io::Result<Inode> {
        self.files.get(path).cloned().ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn add_file(&mut self, path: &Path, inode: Inode) -> io::Result<()> {
        if !path.parent().is_some_and(|dir| self.dirs.contains(dir)) {
            return Err(io::ErrorKind::NotFound.into());
        }
        if self.files.contains_key(path) {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        self.record_change(DirectoryChange { removed: None, added: Some((path.into(), inode)) });
        Ok(())
    }

    pub fn record_change(&mut self, change: DirectoryChange) {
        change.apply(&mut self.files);
        self.pending.push(change);
    }

    pub fn sync_dir(&mut self, dir: &Path) {
        for change in self.pending.extract_if(.., |change| change.affects_directory(dir)) {
            change.apply(&mut self.durable);
        }
    }

    /// Any subset of the unsynced directory changes survives.
    pub fn after_power_cut(&self, rng: &mut Rng) -> Self {
        let (mut files, survival_probability) =
            (self.durable.clone(), [0.0, 0.5, 0.5, 1.0][rng.usize(..4)]);
        self.pending
            .iter()
            .filter(|_| rng.f64() < survival_probability)
            .for_each(|change| change.apply(&mut files));
        for inode in files.values_mut() {
            let contents = inode.lock().after_power_cut(rng);
            *inode = Arc::new(Mutex::new(contents));
        }
        Self { dirs: self.dirs.clone(), durable: files.clone(), files, ..Self::default() }
    }

    /// All data survives, synced or not, and all locks are released.
    pub fn after_kill(&self) -> Self {
        let mut copies: BTreeMap<*const Mutex<FileContents>, Inode> = BTreeMap::new();
        let mut copy = |(path, inode): (&PathBuf, &Inode)| {
            let copied = copies
                .entry(Arc::as_ptr(inode))
                .or_insert_with(|| Arc::new(Mutex::new(inode.lock().clone())));
            (path.clone(), copied.clone())
        };
        let copy_change = |change: &DirectoryChange| DirectoryChange {
            removed: change.removed.clone(),
            added: change.added.as_ref().map(|(path, inode)| copy((path, inode))),
        };
        Self {
            pending: self.pending.iter().map(copy_change).collect(),
            files: self.files.iter().map(&mut copy).collect(),
            durable: self.durable.iter().map(&mut copy).collect(),
            dirs: self.dirs.clone(),
            locks: BTreeSet::new(),
        }
    }
}
