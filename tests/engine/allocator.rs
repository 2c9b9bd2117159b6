//! Counts each thread's heap use, which is all of a database's when it has no threads, and
//! makes large allocations fail on request.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// Under a heap limit, smaller allocations still succeed, since the input does not decide their size.
pub const MIN_FAILING_BYTES: usize = 64 << 10;
/// The engine's smallest probe for available memory.
const MIN_PROBE_BYTES: usize = 256 << 10;

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    /// The bytes in use, and the most that there have been.
    static USE: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
    static HEAP_LIMIT: Cell<isize> = const { Cell::new(isize::MAX) };
    static ALLOCATIONS: Cell<Allocations> = const { Cell::new(Allocations { count: 0, bytes: 0 }) };
    /// The size of the last allocation, if nothing has been freed since.
    static LAST_ALLOCATION_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// Totals that deallocation does not reduce. A reallocation counts as a new allocation.
#[derive(Clone, Copy)]
pub struct Allocations {
    pub count: u64,
    pub bytes: u64,
}

fn record_allocation(size: usize) {
    record_size_change(size as isize);
    LAST_ALLOCATION_BYTES.set(size);
    let Allocations { count, bytes } = ALLOCATIONS.get();
    ALLOCATIONS.set(Allocations { count: count + 1, bytes: bytes + size as u64 });
}

/// A large byte buffer that is freed at once is a probe. Its pages are never touched, so the totals
/// exclude its size.
fn discount_probe(freed: Layout) {
    let is_last_allocation = LAST_ALLOCATION_BYTES.take() == freed.size();
    if is_last_allocation && freed.size() >= MIN_PROBE_BYTES && freed.align() == 1 {
        let Allocations { count, bytes } = ALLOCATIONS.get();
        ALLOCATIONS.set(Allocations { count, bytes: bytes.saturating_sub(freed.size() as u64) });
    }
}

fn record_size_change(change: isize) {
    USE.with(|heap| heap.update(|(now, peak)| (now + change, peak.max(now + change))));
}

fn exceeds_heap_limit(bytes: usize) -> bool {
    bytes >= MIN_FAILING_BYTES && USE.get().0.saturating_add_unsigned(bytes) > HEAP_LIMIT.get()
}

// SAFETY: every call either reports failure or goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if exceeds_heap_limit(layout.size()) {
            return std::ptr::null_mut();
        }
        record_allocation(layout.size());
        // SAFETY: the caller's promises carry over.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if exceeds_heap_limit(layout.size()) {
            return std::ptr::null_mut();
        }
        record_allocation(layout.size());
        // SAFETY: the caller's promises carry over.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        if new_size > layout.size() && exceeds_heap_limit(new_size) {
            return std::ptr::null_mut();
        }
        record_allocation(new_size);
        record_size_change(-(layout.size() as isize));
        // SAFETY: the caller's promises carry over.
        unsafe { System.realloc(memory, layout, new_size) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        discount_probe(layout);
        record_size_change(-(layout.size() as isize));
        // SAFETY: the caller's promises carry over.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Runs `work`, and returns the most that it added to this thread's heap at any moment.
pub fn peak_heap<T>(work: impl FnOnce() -> T) -> (T, usize) {
    USE.set((0, 0));
    (work(), USE.get().1 as usize)
}

/// Runs `work`, and returns what it allocated on this thread. An enclosing call excludes that.
pub fn count_allocations<T>(work: impl FnOnce() -> T) -> (T, Allocations) {
    let enclosing = ALLOCATIONS.replace(Allocations { count: 0, bytes: 0 });
    (work(), ALLOCATIONS.replace(enclosing))
}

/// Runs `work`, failing each large allocation that would grow this thread's heap by over `bytes`.
pub fn run_with_heap_limit<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let enclosing_limit = HEAP_LIMIT.replace(USE.get().0.saturating_add_unsigned(bytes));
    let output = work();
    HEAP_LIMIT.set(enclosing_limit);
    output
}
