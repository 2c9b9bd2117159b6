//! Packs the filters and indexes of several tables into huge pages.
//!
//! Each of those arrays is smaller than a huge page, and is read at random. On the heap they would
//! span more base pages than the TLB holds, so most probes would wait for a page walk too.
//!
//! A page is divided into 64 units, and an array takes the first free units that fit it. A page is
//! unmapped with its last array.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, RangeInclusive};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::memory::{MAX_HUGE_PAGE_BYTES, PAGE_BYTES, ZeroedMemory, get_huge_page_bytes};

const UNIT_BYTES: usize = MAX_HUGE_PAGE_BYTES / u64::BITS as usize;
/// The lower limit keeps a small database from paying for a huge page.
const POOLED_BYTES: RangeInclusive<usize> = 4 * UNIT_BYTES..=MAX_HUGE_PAGE_BYTES;
/// It bounds the mappings and the search for free units. Further arrays stay on the heap.
const MAX_PAGE_COUNT: usize = 256;

#[derive(Default)]
pub(crate) struct HugePagePool {
    pages: Mutex<Vec<Weak<Page>>>,
}

struct Page {
    memory: ZeroedMemory,
    /// A bit for each unit. Bits are set only under the pool's lock, and are cleared without it.
    used_units: AtomicU64,
}

/// Adjacent units that nothing else accesses.
struct Allocation {
    page: Arc<Page>,
    units: u64,
}

impl HugePagePool {
    /// Moves the items of `array` into a huge page, if they suit one and memory is available.
    pub fn relocate_array<T: Copy>(&self, array: &mut PooledArray<T>) {
        const { assert!(align_of::<T>() <= PAGE_BYTES) };
        let Some(allocation) = self.allocate_units(size_of_val(&**array)) else { return };
        let offset = allocation.units.trailing_zeros() as usize * UNIT_BYTES;
        let start = allocation.page.memory.get_pointer(offset).cast::<T>();
        // SAFETY: the units are page-aligned, large enough, and not part of any other array.
        unsafe { start.copy_from_nonoverlapping(array.items.cast(), array.len()) };
        let items = NonNull::slice_from_raw_parts(start, array.len());
        *array = PooledArray { items, _owner: (Vec::new(), Some(allocation)) };
    }

    fn allocate_units(&self, size_bytes: usize) -> Option<Allocation> {
        if !POOLED_BYTES.contains(&size_bytes) || get_huge_page_bytes()? > MAX_HUGE_PAGE_BYTES {
            return None;
        }
        let first_units = u64::MAX >> (u64::BITS as usize - size_bytes.div_ceil(UNIT_BYTES));
        // In a forked child, the lock's holder may not exist.
        let mut pages = self.pages.try_lock()?;
        pages.retain(|page| page.strong_count() > 0);
        for page in pages.iter().filter_map(Weak::upgrade) {
            // This pairs with the Release that freed the units, after their last read.
            let used_units = page.used_units.load(Ordering::Acquire);
            let mut candidates =
                (0..=first_units.leading_zeros()).map(|shift| first_units << shift);
            if let Some(units) = candidates.find(|units| units & used_units == 0) {
                page.used_units.fetch_or(units, Ordering::Relaxed);
                return Some(Allocation { page, units });
            }
        }
        if pages.len() == MAX_PAGE_COUNT {
            return None;
        }
        let memory = ZeroedMemory::new(MAX_HUGE_PAGE_BYTES).ok()?;
        memory.enable_huge_pages(0);
        let page = Arc::new(Page { memory, used_units: AtomicU64::new(first_units) });
        pages.push(Arc::downgrade(&page));
        Some(Allocation { page, units: first_units })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.page.used_units.fetch_and(!self.units, Ordering::Release);
    }
}

/// A boxed slice that is on the heap or in a [`HugePagePool`]. Indexing costs the same for both.
pub(crate) struct PooledArray<T> {
    items: NonNull<[T]>,
    _owner: (Vec<T>, Option<Allocation>),
}

// SAFETY: the array owns its items, as a `Vec` does.
unsafe impl<T: Send> Send for PooledArray<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for PooledArray<T> {}

impl<T> From<Vec<T>> for PooledArray<T> {
    fn from(mut items: Vec<T>) -> Self {
        // Unlike a reference, this pointer stays valid when the vector is moved.
        let start = NonNull::new(items.as_mut_ptr()).expect("a vector's pointer is not null");
        Self { items: NonNull::slice_from_raw_parts(start, items.len()), _owner: (items, None) }
    }
}

impl<T> Deref for PooledArray<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `_owner` keeps the items alive and at this address, and never accesses them.
        unsafe { self.items.as_ref() }
    }
}

impl<T> DerefMut for PooledArray<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and `&mut self` is the only path to them.
        unsafe { self.items.as_mut() }
    }
}

impl<T: PartialEq> PartialEq for PooledArray<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Eq> Eq for PooledArray<T> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_keep_their_items_while_the_units_of_dropped_arrays_are_reused() {
        let (pool, mut rng) = (HugePagePool::default(), fastrand::Rng::with_seed(5));
        let has_huge_pages =
            get_huge_page_bytes().is_some_and(|bytes| bytes <= MAX_HUGE_PAGE_BYTES);
        let count_pages = || pool.pages.lock().iter().filter_map(Weak::upgrade).count();
        let mut arrays = Vec::new();
        for first_item in 1..=200u64 {
            let max_len = MAX_HUGE_PAGE_BYTES / size_of::<u64>();
            let len = if first_item <= 2 {
                max_len + first_item as usize - 1
            } else {
                rng.usize(..max_len / 4)
            };
            let mut array = PooledArray::from(Vec::from_iter((first_item..).take(len)));
            pool.relocate_array(&mut array);
            let is_poolable = has_huge_pages && POOLED_BYTES.contains(&size_of_val(&*array));
            assert_eq!(array._owner.1.is_some(), is_poolable);
            arrays.push((array, first_item..first_item + len as u64));
            if arrays.len() > 20 {
                let (array, expected_items) = arrays.swap_remove(rng.usize(..arrays.len()));
                assert!(array.iter().copied().eq(expected_items));
            }
            // The 20 arrays take about 3 pages, and all 200 would take 25.
            assert!(count_pages() <= 6);
        }
        drop(arrays);
        assert_eq!(count_pages(), 0);
    }
}
