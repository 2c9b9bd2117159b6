//! Exact counters for reads and for background work.
//!
//! A read counts on its stack, and adds the result once to counters that only its thread writes. So
//! counting takes no locked instruction and shares no cache line.

use std::cell::Cell;
use std::ops::{AddAssign, Sub};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::util::error::Error;

macro_rules! define_read_counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What gets and scans have cost since the database was opened. Compaction's reads are not
        /// included. Subtract two readings to measure the work between them.
        #[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize))]
        #[non_exhaustive]
        pub struct ReadStats {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Sub for ReadStats {
            type Output = Self;

            fn sub(self, earlier: Self) -> Self {
                Self { $($name: self.$name.saturating_sub(earlier.$name),)* }
            }
        }

        impl AddAssign for ReadStats {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }

        #[derive(Default)]
        struct CounterShard {
            $($name: AtomicU64,)*
        }

        impl CounterShard {
            /// Only one thread writes this shard, so a load and a store lose nothing. The test for
            /// zero lets the compiler omit the counters that a caller never sets.
            #[inline(always)]
            fn add_exclusive(&self, cost: &ReadStats) {
                $(if cost.$name != 0 {
                    self.$name.store(self.$name.load(Relaxed) + cost.$name, Relaxed);
                })*
            }

            fn add_shared(&self, cost: &ReadStats) {
                $(self.$name.fetch_add(cost.$name, Relaxed);)*
            }
        }

        impl ReadCounters {
            pub fn get_total(&self) -> ReadStats {
                ReadStats {
                    $($name: self.shards.iter().map(|shard| shard.$name.load(Relaxed)).sum(),)*
                }
            }
        }
    };
}

define_read_counters! {
    /// Point lookups: `get`, `contains_key`, and each key of `get_many`.
    gets,
    /// Runs that a lookup probed, because the key was within the range of one of their tables.
    runs_probed,
    /// Filters probed. A table whose key range excludes the key is skipped without a probe.
    filters_probed,
    /// Probes that answered "absent", each saving a block read.
    filter_rejections,
    /// Probes that answered "maybe" for a key that the table lacks.
    false_positives,
    /// Tables searched for a key that they lack: false positives, and tables without a filter.
    wasted_searches,
    /// Data blocks read, whether from a file, its mapping or the cache.
    blocks_read,
    /// The stored size of those blocks.
    bytes_read,
    /// Those of the blocks that came from the block cache.
    cache_hits,
    /// Entries examined and not returned: tombstones, and versions that the reader cannot see. An
    /// iterator or cursor adds its count when it is dropped.
    entries_skipped,
    /// Prefix filters of tables that scans probed.
    prefix_filters_probed,
    /// Those probes that answered "absent", each saving a seek in the table.
    prefix_filter_rejections,
    /// Those probes that answered "maybe" for a prefix that the table lacks.
    prefix_false_positives,
    /// Values read from blob files, or from their cached copies. They are not counted as blocks.
    blobs_read,
    /// The stored size of those values.
    blob_bytes_read,
}

/// The number of threads that can have a shard to themselves.
const EXCLUSIVE_SHARD_COUNT: usize = 128;
/// The shard of all other threads, and of threads that are running their thread-local destructors.
const SHARED_SHARD: usize = EXCLUSIVE_SHARD_COUNT;
const UNASSIGNED: usize = usize::MAX;

static IS_SHARD_TAKEN: [AtomicBool; EXCLUSIVE_SHARD_COUNT] =
    [const { AtomicBool::new(false) }; EXCLUSIVE_SHARD_COUNT];

thread_local! {
    /// It has no destructor, so it stays readable until the thread ends.
    static SHARD_INDEX: Cell<usize> = const { Cell::new(UNASSIGNED) };
    static SHARD_GUARD: ShardGuard = const { ShardGuard };
}

/// Releases the thread's shard when the thread ends.
struct ShardGuard;

impl Drop for ShardGuard {
    fn drop(&mut self) {
        if let Some(is_taken) = IS_SHARD_TAKEN.get(SHARD_INDEX.replace(SHARED_SHARD)) {
            is_taken.store(false, Release);
        }
    }
}

pub(crate) struct ReadCounters {
    shards: Box<[CachePadded<CounterShard>; EXCLUSIVE_SHARD_COUNT + 1]>,
}

impl Default for ReadCounters {
    fn default() -> Self {
        Self { shards: Box::new(std::array::from_fn(|_| CachePadded::default())) }
    }
}

impl ReadStats {
    /// Counts `get_count` gets, and `rejection_count` filter probes that each answered "absent".
    #[inline(always)]
    pub(crate) fn add_gets(&mut self, get_count: u64, rejection_count: u64) {
        self.gets += get_count;
        self.runs_probed += rejection_count;
        self.filters_probed += rejection_count;
        self.filter_rejections += rejection_count;
    }
}

impl ReadCounters {
    /// [`ReadStats::add_gets`] for one get. Once inlined, it writes only those counters.
    #[inline(always)]
    pub fn add_get(&self, rejection_count: u64) {
        let mut cost = ReadStats::default();
        cost.add_gets(1, rejection_count);
        self.add(&cost);
    }

    #[inline(always)]
    pub fn add(&self, cost: &ReadStats) {
        match SHARD_INDEX.get() {
            index @ ..EXCLUSIVE_SHARD_COUNT => self.shards[index].add_exclusive(cost),
            _ => self.add_without_exclusive_shard(*cost),
        }
    }

    #[cold]
    fn add_without_exclusive_shard(&self, cost: ReadStats) {
        self.shards[SHARED_SHARD].add_shared(&cost);
        if SHARD_INDEX.get() == UNASSIGNED && SHARD_GUARD.try_with(|_| ()).is_ok() {
            let free_index = IS_SHARD_TAKEN.iter().position(|taken| !taken.swap(true, Acquire));
            SHARD_INDEX.set(free_index.unwrap_or(SHARED_SHARD));
        }
    }
}

/// What flushes, compactions and write stalls have cost since the database was opened.
#[derive(Clone, Default)]
pub(crate) struct BackgroundTotals {
    pub flushes: u64,
    pub bytes_flushed: u64,
    pub compactions: u64,
    pub bytes_compacted: u64,
    pub stall_time: Duration,
    pub last_error: Option<Error>,
}

#[derive(Default)]
pub(crate) struct BackgroundStatistics(pub Mutex<BackgroundTotals>);

impl BackgroundStatistics {
    /// Records the failure of work that no caller is waiting for.
    pub fn record_error(&self, error: Error) {
        self.0.lock().last_error = Some(error.clone());
        tracing::error!(%error, "background work failed");
    }

    /// Calls `wait`, and counts its duration as a write stall.
    pub fn record_stall<T>(&self, wait: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = wait();
        let elapsed = start.elapsed();
        self.0.lock().stall_time += elapsed;
        tracing::debug!(?elapsed, "write stalled");
        result
    }
}
