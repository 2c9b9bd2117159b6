//! The open files and locks of a simulated disk.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::state::{DiskState, Inode};
use super::{FileOperation, SimulatedDisk};
use crate::fs::{ReadFile, ReadMode, SyncFile, WriteFile};

pub(super) struct Lock(pub SimulatedDisk, pub PathBuf);

impl Drop for Lock {
    fn drop(&mut self) {
        self.0.state.lock().locks.remove(&self.1);
    }
}

#[derive(Clone)]
pub(super) struct Writer {
    pub disk: SimulatedDisk,
    pub path: PathBuf,
    pub inode: Inode,
}

impl WriteFile for Writer {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let append =
            |bytes: &[u8]| Arc::make_mut(&mut self.inode.lock().bytes).extend_from_slice(bytes);
        let append_all = |_: &mut DiskState| {
            append(bytes);
            Ok(())
        };
        self.disk.run_divisible_operation(FileOperation::Append, &self.path, append_all, || {
            append(&bytes[..bytes.len() / 2])
        })
    }

    fn syncer(&self) -> Arc<dyn SyncFile> {
        Arc::new(self.clone())
    }
}

impl SyncFile for Writer {
    fn sync(&self) -> io::Result<()> {
        let sync = |_: &mut DiskState| {
            self.inode.lock().sync();
            Ok(())
        };
        self.disk.run_divisible_operation(FileOperation::Sync, &self.path, sync, || {
            self.inode.lock().drop_unsynced()
        })
    }
}

pub(super) struct SharedBytes(pub Arc<Vec<u8>>);

impl AsRef<[u8]> for SharedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub(super) struct Reader {
    pub disk: SimulatedDisk,
    pub path: PathBuf,
    pub bytes: Bytes,
    pub mode: ReadMode,
}

impl ReadFile for Reader {
    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        self.disk.run_operation(FileOperation::Read, &self.path, |_| {
            let bytes = self.bytes.get(range.start as usize..range.end as usize);
            bytes.map(Bytes::copy_from_slice).ok_or(io::ErrorKind::UnexpectedEof.into())
        })
    }

    fn mapping(&self) -> Option<Bytes> {
        (self.mode == ReadMode::Mapped).then(|| self.bytes.clone())
    }
}
