//! Slowing the writers of a keyspace whose compaction has fallen behind (part of LevelDB's
//! `MakeRoomForWrite`).
//!
//! LevelDB delays each write by a millisecond from 8 level 0 files, and stops writes at 12. Here the
//! delay is per byte and grows with the backlog, so writers converge on the rate that compaction
//! sustains and rarely reach the stop. A writer waits before it takes any lock, and only for the
//! keyspaces that it writes to.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::read_state::MAX_IMMUTABLE_MEMTABLES;
use super::{ReadState, SharedReadState};
use crate::base::key::KeyspaceId;
use crate::base::statistics::BackgroundStatistics;
use crate::compaction::CompactionScheduler;
use crate::memtable::WriteSize;
use crate::options::{Background, Options};
use crate::util::error::Result;
use crate::version::{LEVEL0_SLOWDOWN_TRIGGER, LEVEL0_STOP_TRIGGER};

/// Shorter delays are accumulated, so that few writes sleep.
const MIN_SLEEP_NANOS: u64 = 512_000;
/// A delayed writer checks the backlog at least this often.
const MAX_SLEEP: Duration = Duration::from_millis(2);
const MAX_EXCESS: usize = LEVEL0_STOP_TRIGGER - LEVEL0_SLOWDOWN_TRIGGER;

pub(super) struct WriteController {
    read_state: Arc<SharedReadState>,
    scheduler: Arc<CompactionScheduler>,
    statistics: Arc<BackgroundStatistics>,
    /// Without background threads, nothing would catch up during a delay.
    uses_delays: bool,
    write_buffer_size: usize,
    pending_delay_nanos: AtomicU64,
}

impl WriteController {
    pub fn new(
        options: &Options,
        read_state: Arc<SharedReadState>,
        scheduler: Arc<CompactionScheduler>,
        statistics: Arc<BackgroundStatistics>,
    ) -> Self {
        let uses_delays = options.background == Background::Threads;
        let (write_buffer_size, pending_delay_nanos) =
            (options.write_buffer_size, AtomicU64::new(0));
        Self {
            read_state,
            scheduler,
            statistics,
            uses_delays,
            write_buffer_size,
            pending_delay_nanos,
        }
    }

    /// Returns when a write of `size` to `keyspaces` may proceed.
    #[inline]
    pub fn throttle_write(&self, keyspaces: &[KeyspaceId], size: WriteSize) -> Result<()> {
        if self.read_state.has_backlog() { self.wait_for_backlog(keyspaces, size) } else { Ok(()) }
    }

    #[cold]
    fn wait_for_backlog(&self, keyspaces: &[KeyspaceId], size: WriteSize) -> Result<()> {
        let excess = self.compute_excess(keyspaces);
        if excess == 0 {
            return Ok(());
        }
        for &keyspace in keyspaces {
            if get_level0_backlog(&self.read_state.load(), keyspace) >= LEVEL0_STOP_TRIGGER {
                self.statistics.record_stall(|| self.scheduler.reduce_level0_backlog(keyspace))?;
            }
        }
        if self.uses_delays {
            // From 2 GB/s at an excess of one down to 8 MB/s at the greatest.
            let bytes = size.get_budget_bytes().min(self.write_buffer_size) as u64;
            let nanos = bytes * (excess * excess) as u64 / 2;
            if self.pending_delay_nanos.fetch_add(nanos, Ordering::Relaxed) + nanos
                >= MIN_SLEEP_NANOS
            {
                let delay =
                    Duration::from_nanos(self.pending_delay_nanos.swap(0, Ordering::Relaxed));
                self.statistics.record_stall(|| self.sleep_while_behind(keyspaces, delay));
            }
        }
        Ok(())
    }

    /// Sleeps for `delay`, which is long for a large batch, or until the backlog has gone.
    fn sleep_while_behind(&self, keyspaces: &[KeyspaceId], mut delay: Duration) {
        while !delay.is_zero() && self.compute_excess(keyspaces) > 0 {
            std::thread::sleep(delay.min(MAX_SLEEP));
            delay = delay.saturating_sub(MAX_SLEEP);
        }
    }

    /// How far compaction or flushing is behind: the runs in level 0 beyond the slowdown trigger, or
    /// their equivalent.
    fn compute_excess(&self, keyspaces: &[KeyspaceId]) -> usize {
        let state = self.read_state.load();
        let mut excess = self.compute_flush_excess(&state);
        for &keyspace in keyspaces {
            excess = excess
                .max(get_level0_backlog(&state, keyspace).saturating_sub(LEVEL0_SLOWDOWN_TRIGGER));
        }
        excess.min(MAX_EXCESS)
    }

    /// Zero unless the next rotation would wait for a flush. It then grows over the last quarter of
    /// the active memtable, which spreads that one long wait over many writes.
    fn compute_flush_excess(&self, state: &ReadState) -> usize {
        if state.immutables.len() < MAX_IMMUTABLE_MEMTABLES {
            return 0;
        }
        // The previous memtables show how full one gets, which depends on the sizes of its entries.
        let sizes = state.immutables.iter().map(|immutable| immutable.memtable.get_size_bytes());
        let full_bytes = sizes.fold(self.write_buffer_size / 3, usize::max);
        let step_bytes = (full_bytes / 4 / MAX_EXCESS).max(1);
        let step_count = state.active.get_size_bytes() / step_bytes;
        step_count.saturating_sub(3 * MAX_EXCESS)
    }
}

fn get_level0_backlog(state: &ReadState, keyspace: KeyspaceId) -> usize {
    state.version.get_tree(keyspace).map_or(0, |tree| tree.get_level0_backlog())
}
