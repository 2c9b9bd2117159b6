//! Group commit: one sync of the WALs serves every thread that is waiting for one.
//!
//! In LevelDB a leader appends and syncs for a queue of writers, and blocks all later writers
//! meanwhile. Here each writer appends its own record and only the sync is shared, so writes
//! continue during a sync.
//!
//! A writer that a sync releases usually writes again at once. If the next sync started without it,
//! the writers would split into two groups that take turns. So a sync starts when all the threads
//! that waited for the previous one are back, or when none has arrived for half a sync's duration.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use crate::base::key::SequenceNumber;
use crate::util::error::{Error, Result};
use crate::util::sync::{AtomicU64, Instant, Monitor, MonitorGuard};

/// Waking more threads than this takes longer than a sync, so it is better to overlap the two.
/// Windows rounds a timeout up to as much as 16 ms, so there no writer waits for another.
const MAX_AWAITED_WRITERS: usize = if cfg!(windows) { 1 } else { 16 };
/// The longest wait for the next writer of a group.
const MAX_ARRIVAL_TIMEOUT: Duration = Duration::from_millis(1);
/// After a wait in which no writer arrived, this many syncs start without one.
const BACKOFF_SYNC_COUNT: u64 = 16;

/// A log file, as the thread that syncs it sees it.
pub(crate) trait SyncableLog {
    /// Makes all the records appended so far durable. One thread calls it at a time, and it does
    /// not panic.
    fn sync(&self) -> Result<()>;

    /// Prevents further appends.
    fn mark_failed(&self);
}

pub(crate) struct GroupCommit<Log> {
    /// The newest write whose whole record is in a WAL.
    appended_sequence: CachePadded<AtomicU64>,
    /// Notified after each sync.
    state: Monitor<State<Log>>,
}

type StateGuard<'a, Log> = MonitorGuard<'a, State<Log>>;

struct State<Log> {
    /// The WALs whose memtables have not been flushed, oldest first.
    logs: Vec<Arc<Log>>,
    /// Every write up to this one would survive a power cut.
    durable_sequence: SequenceNumber,
    has_leader: bool,
    started_sync_count: u64,
    /// The value of `started_sync_count` during the last sync that succeeded.
    last_successful_sync: u64,
    is_closed: bool,
    /// The error of a background sync, until a caller has received it.
    unreported_error: Option<Error>,
    /// The threads that are waiting for a sync or leading one.
    waiter_count: usize,
    next_group: NextGroup,
}

/// Decides when the next sync starts.
#[derive(Default)]
struct NextGroup {
    /// The threads that waited during the previous sync, and have not asked for this one yet.
    missing_count: usize,
    arrival_timeout: Duration,
    /// No sync waits for writers before `started_sync_count` has reached this.
    backoff_end: u64,
}

impl<Log: SyncableLog> GroupCommit<Log> {
    pub fn new(last_sequence: SequenceNumber) -> Self {
        let state = State {
            logs: Vec::new(),
            durable_sequence: SequenceNumber::ZERO,
            has_leader: false,
            started_sync_count: 0,
            last_successful_sync: 0,
            is_closed: false,
            unreported_error: None,
            waiter_count: 0,
            next_group: NextGroup::default(),
        };
        Self {
            appended_sequence: CachePadded::new(AtomicU64::new(last_sequence.0)),
            state: Monitor::new(state),
        }
    }

    pub fn add_log(&self, log: Arc<Log>) {
        self.state.lock().logs.push(log);
    }

    /// Oldest first.
    pub fn get_logs(&self) -> Vec<Arc<Log>> {
        self.state.lock().logs.clone()
    }

    /// The caller holds the write lock.
    #[inline]
    pub fn record_append(&self, last_sequence: SequenceNumber) {
        self.appended_sequence.store(last_sequence.0, Ordering::Release);
    }

    /// Records that tables hold every write up to `last_sequence`, so obsolete WALs need no sync.
    pub fn record_flush(&self, last_sequence: SequenceNumber, is_obsolete: impl Fn(&Log) -> bool) {
        let mut state = self.state.lock();
        state.logs.retain(|log| !is_obsolete(log));
        state.durable_sequence = state.durable_sequence.max(last_sequence);
    }

    /// Returns when the writes up to `sequence`, which have all been appended, are durable.
    pub fn sync_through(&self, sequence: SequenceNumber) -> Result<()> {
        self.sync_until(|state| state.durable_sequence >= sequence)
    }

    /// Returns when every write appended so far is durable.
    pub fn sync_appended(&self) -> Result<()> {
        self.sync_through(SequenceNumber(self.appended_sequence.load(Ordering::Acquire)))
    }

    /// Syncs every byte of every WAL, and returns the error of an earlier background sync, if any.
    pub fn sync_all(&self) -> Result<()> {
        // Any sync that starts after this point is sufficient, whichever thread leads it.
        let earlier_sync_count = self.state.lock().started_sync_count;
        let result = self.sync_until(|state| state.last_successful_sync > earlier_sync_count);
        self.state.lock().unreported_error.take().map_or(result, Err)
    }

    pub fn sync_in_background(&self) {
        self.try_sync_through(SequenceNumber(self.appended_sequence.load(Ordering::Acquire)));
    }

    /// As [`sync_through`](Self::sync_through), for background work. It returns whether it succeeded,
    /// and leaves an error for the next [`sync_all`](Self::sync_all).
    pub fn try_sync_through(&self, sequence: SequenceNumber) -> bool {
        let Err(error) = self.sync_through(sequence) else { return true };
        tracing::error!(%error, "background sync failed");
        self.state.lock().unreported_error = Some(error);
        false
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.logs.clear();
        state.is_closed = true;
    }

    /// Waits for the current leader, or becomes the leader, until `is_satisfied`. Any sync that starts
    /// after the call must satisfy it.
    fn sync_until(&self, is_satisfied: impl Fn(&State<Log>) -> bool) -> Result<()> {
        let mut state = self.state.lock();
        let mut has_joined_group = false;
        state.waiter_count += 1;
        while !is_satisfied(&state) {
            if state.has_leader {
                state = self.state.wait(state);
            } else if state.is_closed {
                state.waiter_count -= 1;
                return Err(Error::closed());
            } else if !std::mem::replace(&mut has_joined_group, true) {
                state.next_group.missing_count = state.next_group.missing_count.saturating_sub(1);
            } else if state.next_group.missing_count > 0 {
                state = self.wait_for_arrival(state);
            } else {
                return self.lead_sync(state);
            }
        }
        state.waiter_count -= 1;
        Ok(())
    }

    /// Waits for the arrival timeout. If no thread has joined the group by then, the group is complete.
    fn wait_for_arrival<'a>(&'a self, state: StateGuard<'a, Log>) -> StateGuard<'a, Log> {
        let progress = (state.started_sync_count, state.next_group.missing_count);
        let timeout = state.next_group.arrival_timeout;
        let mut state = self.state.wait_timeout(state, timeout);
        if (state.started_sync_count, state.next_group.missing_count) == progress {
            state.next_group.missing_count = 0;
            state.next_group.backoff_end = state.started_sync_count + BACKOFF_SYNC_COUNT;
        }
        state
    }

    /// Syncs the WALs with the lock released, and wakes the other waiters.
    fn lead_sync(&self, mut state: StateGuard<'_, Log>) -> Result<()> {
        // The writes up to `covered_sequence` are in `logs`, within the lengths that will be synced.
        let covered_sequence = SequenceNumber(self.appended_sequence.load(Ordering::Acquire));
        let logs = state.logs.clone();
        state.has_leader = true;
        state.started_sync_count += 1;
        drop(state);

        // Oldest first, so that no WAL is durable beyond a gap in the previous one.
        let start = Instant::now();
        let result = logs.iter().try_for_each(|log| log.sync());
        let arrival_timeout = MAX_ARRIVAL_TIMEOUT.min(start.elapsed() / 2);

        let mut state = self.state.lock();
        let group_size = state.waiter_count;
        (state.has_leader, state.waiter_count) = (false, group_size - 1);
        if result.is_ok() {
            state.durable_sequence = state.durable_sequence.max(covered_sequence);
            state.last_successful_sync = state.started_sync_count;
            if group_size <= MAX_AWAITED_WRITERS
                && state.started_sync_count >= state.next_group.backoff_end
            {
                state.next_group.missing_count = group_size;
                state.next_group.arrival_timeout = arrival_timeout;
            }
        } else {
            // The newest WAL may be intact, but no write in it can become durable now.
            state.logs.iter().for_each(|log| log.mark_failed());
        }
        drop(state);
        // A notification is a system call, which a lone writer does not need.
        if group_size > 1 {
            self.state.notify_all();
        }
        result
    }
}
