//! Fork detection without a system call.
//!
//! A `pthread_atfork` handler increments a counter in each child, so comparing the counter with an
//! earlier value tells whether an object was inherited from another process.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::{io, ptr};

use crossbeam_utils::CachePadded;

/// Padded, because every read and write loads it.
static FORK_COUNT: CachePadded<AtomicUsize> = CachePadded::new(AtomicUsize::new(0));

/// Distinguishes a process from its forked descendants.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProcessId(usize);

impl ProcessId {
    pub fn get_current() -> Self {
        #[cfg(unix)]
        register_fork_handler();
        Self(FORK_COUNT.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORK_COUNT.load(Ordering::Relaxed)
    }

    /// Guards a write to a file, whose offset and mappings a child shares with its parent.
    #[inline]
    pub(super) fn check_current(self) -> io::Result<()> {
        if self.is_current() {
            return Ok(());
        }
        Err(io::Error::other("the file was opened before a fork and belongs to the parent process"))
    }
}

#[cfg(unix)]
fn register_fork_handler() {
    use std::sync::atomic::AtomicBool;

    extern "C" fn increment_fork_count() {
        FORK_COUNT.fetch_add(1, Ordering::Relaxed);
    }
    // Not a `Once`, which a child could inherit in its locked state. Registering twice is harmless.
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.load(Ordering::Acquire) {
        // SAFETY: the handler only increments an atomic, which is async-signal-safe.
        let status = unsafe { libc::pthread_atfork(None, None, Some(increment_fork_count)) };
        IS_REGISTERED.fetch_or(status == 0, Ordering::Release);
    }
}

/// A static that each process initializes separately. A child never uses its parent's value, whose
/// locks may be held by threads that do not exist in the child.
pub(super) struct ProcessLocal<T> {
    entry: AtomicPtr<(ProcessId, T)>,
    _value: PhantomData<T>,
}

impl<T: Send + Sync> ProcessLocal<T> {
    pub const fn new() -> Self {
        Self { entry: AtomicPtr::new(ptr::null_mut()), _value: PhantomData }
    }

    pub fn get_or_init(&self, create_value: impl Fn() -> T) -> &T {
        loop {
            let entry = self.entry.load(Ordering::Acquire);
            // SAFETY: a non-null entry came from `Box::into_raw`, and is never freed or mutated.
            if let Some((process_id, value)) = unsafe { entry.as_ref() }
                && process_id.is_current()
            {
                return value;
            }
            let new_entry = Box::into_raw(Box::new((ProcessId::get_current(), create_value())));
            let exchange =
                self.entry.compare_exchange(entry, new_entry, Ordering::Release, Ordering::Relaxed);
            if exchange.is_err() {
                // SAFETY: `new_entry` was not published, so this thread is its only owner.
                drop(unsafe { Box::from_raw(new_entry) });
            }
        }
    }
}
