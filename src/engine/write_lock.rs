//! The write lock, and the write pause that excludes writers without holding it.
//!
//! The write lock is for short critical sections. A thread that must exclude writes while it waits
//! for the disk takes a [`WritePause`] instead, so that the lock stays available to threads that
//! only read the writer's fields. LevelDB gets this effect by staying at the front of its queue of
//! writers while it releases the mutex.

use std::sync::atomic::Ordering;

use crossbeam_utils::CachePadded;

use crate::util::sync::{AtomicBool, Mutex, MutexGuard};

pub(super) struct WriteLock<Writer> {
    writer: CachePadded<Mutex<Writer>>,
    /// Held by the one thread that is rotating or otherwise excluding writes.
    pause_lock: Mutex<()>,
    /// Set while `pause_lock` is held.
    is_paused: AtomicBool,
}

/// While it lives, only its holder can write. The others wait for it, holding no lock.
pub(super) struct WritePause<'a> {
    is_paused: &'a AtomicBool,
    _guard: MutexGuard<'a, ()>,
}

impl<Writer> WriteLock<Writer> {
    pub fn new(writer: Writer) -> Self {
        Self {
            writer: CachePadded::new(Mutex::new(writer)),
            pause_lock: Mutex::new(()),
            is_paused: AtomicBool::new(false),
        }
    }

    /// Succeeds during a pause too. Before it writes, the caller checks
    /// [`is_paused`](Self::is_paused) or holds the pause.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock()
    }

    /// The caller holds the lock. If this is false, it may write until it releases the lock, and
    /// it sees everything that was done during earlier pauses.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Acquire)
    }

    /// Waits for the current pause and the current write. The caller does not hold the lock.
    pub fn pause_writes(&self) -> WritePause<'_> {
        let guard = self.pause_lock.lock();
        self.is_paused.store(true, Ordering::Relaxed);
        // A commit that did not see the flag finishes its append before this returns.
        drop(self.writer.lock());
        WritePause { is_paused: &self.is_paused, _guard: guard }
    }
}

impl Drop for WritePause<'_> {
    fn drop(&mut self) {
        self.is_paused.store(false, Ordering::Release);
    }
}
