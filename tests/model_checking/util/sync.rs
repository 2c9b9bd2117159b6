//! The interface of the library's `util::sync`, on `loom`'s primitives.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub use loom::sync::atomic::AtomicBool;
pub use loom::sync::{MutexGuard, MutexGuard as MonitorGuard};

/// `loom` leaves a store unordered with an earlier read-modify-write of another thread, so a later
/// load can return the overwritten value, which the memory model forbids. Modelling each store as a
/// swap with the same ordering gives the variable a total modification order.
pub struct AtomicU64(loom::sync::atomic::AtomicU64);

impl AtomicU64 {
    pub fn new(value: u64) -> Self {
        Self(loom::sync::atomic::AtomicU64::new(value))
    }

    pub fn load(&self, ordering: Ordering) -> u64 {
        self.0.load(ordering)
    }

    pub fn store(&self, value: u64, ordering: Ordering) {
        self.0.swap(value, ordering);
    }

    pub fn fetch_max(&self, value: u64, ordering: Ordering) -> u64 {
        self.0.fetch_max(value, ordering)
    }
}

/// `parking_lot`'s interface, which has no poisoning.
pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

pub struct Monitor<T> {
    mutex: Mutex<T>,
    condvar: loom::sync::Condvar,
}

impl<T> Monitor<T> {
    pub fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value), condvar: loom::sync::Condvar::new() }
    }

    pub fn lock(&self) -> MonitorGuard<'_, T> {
        self.mutex.lock()
    }

    pub fn wait<'a>(&'a self, guard: MonitorGuard<'a, T>) -> MonitorGuard<'a, T> {
        self.condvar.wait(guard).unwrap()
    }

    /// `loom` has no clock, so the timeout expires at once. Other threads may run before the lock is
    /// acquired again, which covers a notification too.
    pub fn wait_timeout<'a>(
        &'a self,
        guard: MonitorGuard<'a, T>,
        _: Duration,
    ) -> MonitorGuard<'a, T> {
        drop(guard);
        self.lock()
    }

    pub fn notify_all(&self) {
        self.condvar.notify_all();
    }
}

/// A clock that never advances, since a model must be deterministic.
pub struct Instant;

impl Instant {
    pub fn now() -> Self {
        Self
    }

    pub fn elapsed(&self) -> Duration {
        Duration::ZERO
    }
}

pub type Guard<T> = T;

/// An atomic index into all the values stored so far. A load acquires and a swap releases, which
/// is weaker than the `SeqCst` accesses of `arc_swap`, so a load may return a stale value.
pub struct ArcSwap<T> {
    current_index: AtomicU64,
    /// `loom` does not see this mutex, so it adds no ordering to the model.
    values: std::sync::Mutex<Vec<Arc<T>>>,
}

impl<T> ArcSwap<T> {
    pub fn from_pointee(value: T) -> Self {
        Self { current_index: AtomicU64::new(0), values: vec![Arc::new(value)].into() }
    }

    pub fn load(&self) -> Guard<Arc<T>> {
        self.get_value(self.current_index.load(Ordering::Acquire))
    }

    pub fn swap(&self, value: Arc<T>) -> Arc<T> {
        let mut values = self.values.lock().unwrap();
        let index = values.len() as u64;
        values.push(value);
        drop(values);
        self.get_value(self.current_index.0.swap(index, Ordering::AcqRel))
    }

    fn get_value(&self, index: u64) -> Arc<T> {
        self.values.lock().unwrap()[index as usize].clone()
    }
}
