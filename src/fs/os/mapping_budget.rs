//! The process-wide limit on table mappings (LevelDB's `Limiter` in `util/env_posix.cc`).
//!
//! Waiting for `mmap` to fail is too late: the allocator and new threads need mappings and address
//! space too, and the process aborts when they get none.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::platform;

/// Linux's default `vm.max_map_count`, also assumed for systems that report no limit.
const DEFAULT_MAX_MAP_COUNT: usize = 65_530;
/// 512 MiB on 32-bit targets, where a process has 2 to 4 GiB of address space.
const MAX_MAPPED_BYTES: usize = usize::MAX / 8 + 1;

static MAPPING_COUNT: AtomicUsize = AtomicUsize::new(0);
static MAPPED_BYTES: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
pub(super) struct MappingBudget {
    max_count: usize,
    max_bytes: usize,
}

impl MappingBudget {
    /// Reads `RLIMIT_AS` on each call, since a process may change it.
    pub fn get_current() -> Self {
        let address_space_share = platform::get_address_space_limit().unwrap_or(u64::MAX) / 4;
        let max_bytes = address_space_share.min(MAX_MAPPED_BYTES as u64) as usize;
        Self { max_count: get_max_map_count() / 2, max_bytes }
    }

    /// The budget for optional mappings, which leaves the other half to required ones.
    #[cfg(target_os = "linux")]
    pub fn halve(self) -> Self {
        Self { max_count: self.max_count / 2, max_bytes: self.max_bytes / 2 }
    }

    /// Reserves one mapping of `len` bytes, if the process then stays within this budget.
    pub fn try_reserve(self, len: usize) -> Option<Reservation> {
        if !try_add(&MAPPING_COUNT, 1, self.max_count) {
            return None;
        }
        if !try_add(&MAPPED_BYTES, len, self.max_bytes) {
            MAPPING_COUNT.fetch_sub(1, Relaxed);
            return None;
        }
        Some(Reservation { len })
    }
}

/// Returns its share of the budget when dropped.
pub(super) struct Reservation {
    len: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        MAPPING_COUNT.fetch_sub(1, Relaxed);
        MAPPED_BYTES.fetch_sub(self.len, Relaxed);
    }
}

fn try_add(counter: &AtomicUsize, amount: usize, limit: usize) -> bool {
    let add = |total: usize| total.checked_add(amount).filter(|&sum| sum <= limit);
    counter.try_update(Relaxed, Relaxed, add).is_ok()
}

fn get_max_map_count() -> usize {
    /// Zero until it has been read.
    static MAX_MAP_COUNT: AtomicUsize = AtomicUsize::new(0);
    if MAX_MAP_COUNT.load(Relaxed) == 0 {
        let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        MAX_MAP_COUNT.store(text.trim().parse().unwrap_or(DEFAULT_MAX_MAP_COUNT), Relaxed);
    }
    MAX_MAP_COUNT.load(Relaxed)
}
