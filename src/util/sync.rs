//! The synchronization primitives of the modules that `tests/model_checking` compiles against `loom`.

pub(crate) use std::sync::MutexGuard as MonitorGuard;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Condvar, PoisonError};
use std::time::Duration;
pub(crate) use std::time::Instant;

pub(crate) use arc_swap::{ArcSwap, Guard};
pub(crate) use parking_lot::{Mutex, MutexGuard};

/// A mutex and its condition variable, without poisoning. These are the standard library's, which
/// wake all waiters with one system call. `parking_lot` would wake them one after another.
pub(crate) struct Monitor<T> {
    mutex: std::sync::Mutex<T>,
    condvar: Condvar,
}

impl<T> Monitor<T> {
    pub fn new(value: T) -> Self {
        Self { mutex: value.into(), condvar: Condvar::new() }
    }

    pub fn lock(&self) -> MonitorGuard<'_, T> {
        self.mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It may return without a notification.
    pub fn wait<'a>(&'a self, guard: MonitorGuard<'a, T>) -> MonitorGuard<'a, T> {
        self.condvar.wait(guard).unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wait_timeout<'a>(
        &'a self,
        guard: MonitorGuard<'a, T>,
        timeout: Duration,
    ) -> MonitorGuard<'a, T> {
        self.condvar.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn notify_all(&self) {
        self.condvar.notify_all();
    }
}
