//! Raw memory behind safe interfaces: prefetching, wide vectors, huge pages, the memtable's
//! arena, and zeroed atomics.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::{ptr, slice};

use crossbeam_utils::CachePadded;
use memmap2::{MmapOptions, MmapRaw};

use crate::util::error::{Error, Result};

const CACHE_LINE_BYTES: usize = 64;
pub(crate) const PAGE_BYTES: usize = 4096;
/// The largest huge page that buffers and readahead windows are sized for. The actual size is
/// [`get_huge_page_bytes`], which reaches 512 MiB on AArch64.
pub(crate) const MAX_HUGE_PAGE_BYTES: usize = 2 << 20;

/// The size of a transparent huge page, if the system has them.
pub(crate) fn get_huge_page_bytes() -> Option<usize> {
    const UNKNOWN: usize = usize::MAX;
    // Not a `OnceLock`, which a forked child could inherit in its locked state.
    static HUGE_PAGE_BYTES: AtomicUsize = AtomicUsize::new(UNKNOWN);
    if cfg!(target_os = "linux") && HUGE_PAGE_BYTES.load(Ordering::Relaxed) == UNKNOWN {
        let text = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        let bytes = text.ok().and_then(|text| parse_huge_page_bytes(&text));
        HUGE_PAGE_BYTES.store(bytes.unwrap_or(0), Ordering::Relaxed);
    }
    Some(HUGE_PAGE_BYTES.load(Ordering::Relaxed)).filter(|bytes| bytes.is_power_of_two())
}

fn parse_huge_page_bytes(text: &str) -> Option<usize> {
    text.trim().parse().ok().filter(|bytes: &usize| bytes.is_power_of_two())
}

/// Starts loading the cache line that holds `item`, so that several misses can overlap.
#[inline]
pub(crate) fn prefetch<T>(item: &T) {
    let address = ptr::from_ref(item);
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: a prefetch has no visible effect, and every x86-64 CPU has the instruction.
            unsafe { _mm_prefetch(address.cast(), _MM_HINT_T0) }
        }
        target_arch = "aarch64" => {
            // SAFETY: a prefetch has no visible effect, and every AArch64 CPU has the instruction.
            unsafe {
                std::arch::asm!(
                    "prfm pldl1keep, [{}]",
                    in(reg) address,
                    options(nostack, readonly, preserves_flags),
                );
            }
        }
        _ => { let _ = address; }
    }
}

/// Prefetches every cache line of `items`.
#[inline]
pub(crate) fn prefetch_all<T>(items: &[T]) {
    items.iter().step_by(CACHE_LINE_BYTES / size_of::<T>()).chain(items.last()).for_each(prefetch);
}

/// Runs `work`, which should be marked `#[inline(always)]`, compiled for AVX2 if the CPU has it.
#[inline]
pub(crate) fn with_wide_vectors(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the CPU has AVX2.
        return unsafe { with_avx2(work) };
    }
    work();
}

/// Passes `advice` to the kernel for the whole huge pages within `len` bytes from `start`.
#[cfg(target_os = "linux")]
fn advise_huge_pages(start: *mut u8, len: usize, advice: libc::c_int) {
    let Some(page_bytes) = get_huge_page_bytes() else { return };
    let (skipped, len) = find_whole_pages(start.addr(), len, page_bytes);
    if len > 0 {
        // SAFETY: callers pass only advice about page size, which changes no memory contents.
        unsafe { libc::madvise(start.wrapping_add(skipped).cast(), len, advice) };
    }
}

/// The offset and length of the whole pages within `len` bytes from `address`.
#[cfg(any(target_os = "linux", test))]
fn find_whole_pages(address: usize, len: usize, page_bytes: usize) -> (usize, usize) {
    let offset = address.wrapping_neg() % page_bytes;
    (offset, len.saturating_sub(offset) / page_bytes * page_bytes)
}

/// Asks for huge pages under as much of `space` as they fit, which saves a TLB miss on each random
/// access. It is only a hint, and works best before the memory is touched.
pub(crate) fn prefer_huge_pages<T>(space: &mut [T]) {
    cfg_select! {
        target_os = "linux" => {
            advise_huge_pages(space.as_mut_ptr().cast(), size_of_val(space), libc::MADV_HUGEPAGE);
        }
        _ => { let _ = space; }
    }
}

/// Zeroed memory that is reached only through raw pointers.
pub(super) struct ZeroedMemory {
    start: *mut u8,
    len: usize,
    /// Small amounts come from the heap; large ones are mapped, and cost nothing until touched.
    _owner: (Vec<u64>, Option<MmapRaw>),
}

// SAFETY: `start` points into `_owner`, which any thread may own; users synchronise their access.
unsafe impl Send for ZeroedMemory {}
// SAFETY: as above.
unsafe impl Sync for ZeroedMemory {}

impl ZeroedMemory {
    pub fn new(len: usize) -> Result<Self> {
        if len < 128 << 10 {
            let mut words = vec![0; len.div_ceil(size_of::<u64>())];
            return Ok(Self { start: words.as_mut_ptr().cast(), len, _owner: (words, None) });
        }
        let pages = MmapOptions::new().len(len).map_anon();
        let pages = MmapRaw::from(pages.map_err(|cause| Error::out_of_memory(len, cause))?);
        // Where huge pages are the system's default, the first byte written would cost a whole one.
        #[cfg(target_os = "linux")]
        advise_huge_pages(pages.as_mut_ptr(), len, libc::MADV_NOHUGEPAGE);
        Ok(Self { start: pages.as_mut_ptr(), len, _owner: (Vec::new(), Some(pages)) })
    }

    pub fn get_pointer(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < self.len);
        NonNull::new(self.start.wrapping_add(offset)).expect("the memory is allocated")
    }

    /// Switches to huge pages, and moves the first `used_bytes` into them. It is only a hint.
    pub fn enable_huge_pages(&self, used_bytes: usize) {
        cfg_select! {
            target_os = "linux" => {
                // From Linux 6.1 on. `libc` defines it only for glibc.
                const MADV_COLLAPSE: libc::c_int = 25;
                advise_huge_pages(self.start, self.len, libc::MADV_HUGEPAGE);
                let used_bytes = used_bytes.next_multiple_of(MAX_HUGE_PAGE_BYTES).min(self.len);
                advise_huge_pages(self.start, used_bytes, MADV_COLLAPSE);
            }
            _ => { let _ = used_bytes; }
        }
    }
}

/// An append-only byte string that never moves: one thread extends it while others read it.
pub(crate) struct Arena {
    memory: ZeroedMemory,
    /// While it is shared, bytes below this are never written again; bytes from it on are never read.
    len: CachePadded<AtomicUsize>,
}

impl Arena {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let len = self.len.load(Ordering::Acquire);
        // SAFETY: the first `len` bytes are inside the memory and immutable while shared, and the
        // Acquire load pairs with the Release store that followed their writing.
        unsafe { slice::from_raw_parts(self.memory.start, len) }
    }
}

/// The one handle that can extend an [`Arena`].
pub(crate) struct ArenaWriter(Arc<Arena>);

impl ArenaWriter {
    pub fn new(capacity: usize) -> Result<Self> {
        Ok(Self(Arc::new(Arena {
            memory: ZeroedMemory::new(capacity)?,
            len: CachePadded::default(),
        })))
    }

    pub fn arena(&self) -> &Arc<Arena> {
        &self.0
    }

    /// Empties an arena, if nothing else holds it and it has that capacity. It keeps its old bytes.
    pub fn reuse_arena(mut arena: Arc<Arena>, capacity: usize) -> Option<Self> {
        let unshared = Arc::get_mut(&mut arena).filter(|arena| arena.memory.len == capacity)?;
        *unshared.len.get_mut() = 0;
        Some(Self(arena))
    }

    pub fn enable_huge_pages(&self) {
        self.0.memory.enable_huge_pages(self.0.len.load(Ordering::Relaxed));
    }

    /// Has the system supply the unused part's pages now, so that no append waits for one.
    pub fn touch_pages(&mut self) {
        for offset in (self.0.len.load(Ordering::Relaxed)..self.0.memory.len).step_by(PAGE_BYTES) {
            // SAFETY: the byte is inside the memory, and past all that readers look at.
            unsafe { self.0.memory.start.add(offset).write_volatile(0) };
        }
    }

    /// Lets `fill` write the next `len` bytes, then shows them to readers.
    #[inline]
    pub fn append(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        let start = self.0.len.load(Ordering::Relaxed);
        assert!(len <= self.0.memory.len - start, "the caller checks for room");
        // SAFETY: the range is inside the memory, readers stop at `start`, and `&mut self` on the
        // only writer rules out another append.
        fill(unsafe { slice::from_raw_parts_mut(self.0.memory.start.add(start), len) });
        self.0.len.store(start + len, Ordering::Release);
    }
}

/// An array of atomics that start at zero.
pub(crate) struct AtomicSlots(ZeroedMemory);

impl AtomicSlots {
    pub fn new(len: usize) -> Result<Self> {
        ZeroedMemory::new(len.saturating_mul(size_of::<AtomicU32>())).map(Self)
    }

    pub fn enable_huge_pages(&self) {
        self.0.enable_huge_pages(self.0.len);
    }

    #[inline]
    pub fn as_slice(&self) -> &[AtomicU32] {
        let len = self.0.len / size_of::<AtomicU32>();
        // SAFETY: the memory is aligned, writable, initialised, and only reached as atomics.
        unsafe { slice::from_raw_parts(self.0.start.cast(), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn huge_page_size_is_the_one_that_the_kernel_reports() {
        let text = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        let text = text.ok().filter(|_| cfg!(target_os = "linux"));
        assert_eq!(get_huge_page_bytes().map(|bytes| format!("{bytes}\n")), text);

        // AArch64 with base pages of 16 and 64 KiB.
        assert_eq!(parse_huge_page_bytes("33554432\n"), Some(32 * MIB));
        assert_eq!(parse_huge_page_bytes("536870912\n"), Some(512 * MIB));
        for invalid_text in ["", "0\n", "3000000\n", "2M\n"] {
            assert_eq!(parse_huge_page_bytes(invalid_text), None);
        }
    }

    #[test]
    fn advice_covers_only_whole_huge_pages_of_any_size() {
        for (page_mib, expected_offset_mib, expected_len_mib) in
            [(1, 0, 100), (2, 1, 98), (32, 29, 64), (512, 509, 0)]
        {
            let expected = (expected_offset_mib * MIB, expected_len_mib * MIB);
            assert_eq!(find_whole_pages(3 * MIB, 100 * MIB, page_mib * MIB), expected);
        }
    }

    #[test]
    fn slot_count_whose_size_overflows_is_an_error() {
        assert!(AtomicSlots::new(usize::MAX / size_of::<AtomicU32>() + 2).is_err());
    }
}
