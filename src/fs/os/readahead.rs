//! Readahead for mapped files, whose pages would otherwise be read one fault at a time.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use memmap2::{Advice, Mmap};

/// From this length on, the system call is negligible beside the read, so it is always made.
const MIN_UNSAMPLED_BYTES: usize = 32 << 10;
/// Linux truncates each `MADV_WILLNEED` to the device's readahead limit, which defaults to this.
const MAX_ADVICE_BYTES: usize = 128 << 10;
/// While pages are resident, one read in this many checks residency.
const SAMPLE_INTERVAL: i32 = 64;

/// Starts reading `range` of `mapping` from the device, unless it is short and probably resident.
#[inline]
pub(super) fn issue_readahead(mapping: &Mmap, range: Range<usize>) {
    if range.len() < MIN_UNSAMPLED_BYTES && !mapping[..range.end].last().is_some_and(sample_miss) {
        return;
    }
    let mut start = range.start;
    while start < range.end {
        // Aligned, so that rounding to pages cannot extend a chunk beyond the limit.
        let end = (start + 1).next_multiple_of(MAX_ADVICE_BYTES).min(range.end);
        let _ = mapping.advise_range(Advice::WillNeed, start, end - start);
        start = end;
    }
}

/// Whether three quarters of a sample of the pages of `mapping` are resident.
#[cfg(target_os = "linux")]
pub(super) fn is_mostly_resident(mapping: &Mmap) -> bool {
    const SAMPLE_COUNT: usize = 16;
    let samples = mapping.iter().step_by(mapping.len() / SAMPLE_COUNT + 1);
    samples.filter(|byte| !is_resident(byte)).count() <= SAMPLE_COUNT / 4
}

/// Whether `byte` was sampled and is not resident. A check costs a system call, so each thread
/// samples rarely until it finds a missing page, and then checks every read while misses continue.
fn sample_miss(byte: &u8) -> bool {
    thread_local! {
        /// While it is positive every read is checked. It then counts down to the next sample.
        static COUNTDOWN: Cell<i32> = const { Cell::new(1) };
    }
    let countdown = COUNTDOWN.get();
    let is_miss = (countdown > 0 || countdown == -SAMPLE_INTERVAL) && !is_resident(byte);
    COUNTDOWN.set(match countdown {
        _ if is_miss => SAMPLE_INTERVAL,
        _ if countdown == -SAMPLE_INTERVAL => 0,
        _ => countdown - 1,
    });
    is_miss
}

/// Whether the mapped `byte` can be read without I/O. True if `mincore` fails.
fn is_resident(byte: &u8) -> bool {
    let page_mask = !(rustix::param::page_size() - 1);
    let page = std::ptr::from_ref(byte).map_addr(|address| address & page_mask);
    let mut status = 1u8;
    // SAFETY: the call reads no memory, and writes one byte for the one page.
    unsafe { libc::mincore(page.cast_mut().cast(), 1, (&raw mut status).cast()) };
    status & 1 != 0
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::{self, Write};
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn sampling_detects_a_miss_within_one_interval_and_then_every_miss() -> io::Result<()> {
        let (missing, resident) = (memmap2::MmapMut::map_anon(4096)?, 1u8);
        assert!((0..1000).all(|_| !sample_miss(&resident)));
        assert!((0..SAMPLE_INTERVAL + 2).any(|_| sample_miss(&missing[0])));
        assert!((0..1000).all(|_| !sample_miss(&resident) && sample_miss(&missing[0])));
        Ok(())
    }

    #[test]
    fn readahead_covers_a_range_longer_than_the_device_limit() -> io::Result<()> {
        let mut file = tempfile::tempfile()?;
        file.write_all(&vec![1; 20 << 20])?;
        file.sync_all()?;
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
        // SAFETY: the file has no name, and is not written again.
        let mapping = unsafe { Mmap::map(&file)? };
        issue_readahead(&mapping, 1000..mapping.len());
        let count_missing = || mapping.iter().step_by(4096).filter(|b| !is_resident(b)).count();
        let deadline = Instant::now() + Duration::from_secs(20);
        while count_missing() > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
        assert_eq!(count_missing(), 0);
        Ok(())
    }
}
