//! Syncing a large file on another thread while it is still being written.
//!
//! A sync waits for the device to empty its write cache, which for a whole table takes about a third
//! as long as building the table. Early syncs overlap that wait with the building, and leave the
//! final sync only the end of the file.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::Thread;

use parking_lot::Mutex;

use super::{NamedFile, SyncFile};
use crate::util::error::{Error, Result};
use crate::util::unwind::catch_panic;

/// A file gets an early sync each time it has grown by this much.
const INTERVAL_BYTES: u64 = 4 << 20;

/// The files that are waiting for an early sync. It accepts none until it has a thread.
#[derive(Default)]
pub(crate) struct EarlySyncQueue {
    thread: OnceLock<Thread>,
    pending: Mutex<VecDeque<Weak<Shared>>>,
}

/// The early syncs of one file. Dropping it cancels a sync that has not started.
pub(crate) struct EarlySync {
    shared: Arc<Shared>,
    /// The file's length at the last request.
    requested_len: u64,
}

struct Shared {
    path: PathBuf,
    /// The file, or the first error of an early sync. It is locked during a sync.
    state: Mutex<Result<Arc<dyn SyncFile>>>,
}

impl EarlySyncQueue {
    /// `thread` calls [`sync_next_file`](Self::sync_next_file) whenever it is unparked.
    pub fn set_thread(&self, thread: Thread) {
        self.thread.get_or_init(|| thread);
    }

    /// Requests a sync of the bytes appended so far. It is only a hint, so it never blocks.
    fn request_sync(&self, file: &Arc<Shared>) {
        // Only the queue holds weak references.
        let is_queued = Arc::weak_count(file) > 0;
        if let Some(thread) = self.thread.get()
            && !is_queued
            && let Some(mut pending) = self.pending.try_lock()
        {
            pending.push_back(Arc::downgrade(file));
            drop(pending);
            thread.unpark();
        }
    }

    /// Serves the oldest request, and returns whether there was one.
    pub fn sync_next_file(&self) -> bool {
        let Some(file) = self.pending.lock().pop_front().map(|file| file.upgrade()) else {
            return false;
        };
        if let Some(Shared { path, state }) = file.as_deref()
            && let mut state = state.lock()
            && let Ok(syncer) = &*state
            && let Err(error) = catch_panic("sync", path, || {
                syncer.sync().map_err(|cause| Error::io("sync", path, cause))
            })
        {
            *state = Err(error);
        }
        true
    }
}

impl EarlySync {
    pub fn new(file: &NamedFile) -> Self {
        let state = Mutex::new(Ok(file.file.syncer()));
        Self { shared: Arc::new(Shared { path: file.path.clone(), state }), requested_len: 0 }
    }

    /// Requests a sync if one is due at `file_len`, and returns the error of one that has failed by
    /// now. It never blocks.
    pub fn record_len(&mut self, file_len: u64, queue: &EarlySyncQueue) -> Result<()> {
        if file_len >= self.requested_len + INTERVAL_BYTES {
            self.requested_len = file_len;
            queue.request_sync(&self.shared);
        }
        self.shared.state.try_lock().map_or(Ok(()), |state| state.clone().map(drop))
    }

    /// Called before the file's final sync. Waits for a running early sync, and returns the error of
    /// any that failed. The kernel reports a write error only once, so the final sync would succeed.
    pub fn finish(self) -> Result<()> {
        std::mem::replace(&mut *self.shared.state.lock(), Err(Error::closed())).map(drop)
    }
}
