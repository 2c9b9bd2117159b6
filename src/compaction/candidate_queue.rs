//! The keyspaces that may need a compaction. A keyspace is examined again only when something that
//! the picker depends on has changed, so idle keyspaces cost the scheduler nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::base::key::{KeyspaceId, SequenceNumber};

/// A failed compaction is retried after one tick, then two, and so on up to this.
const MAX_RETRY_DELAY_TICKS: u64 = 32;

#[derive(Default)]
pub(super) struct CandidateQueue {
    /// Ordered by the number of runs in level 0, greatest first.
    ready: BTreeSet<(Reverse<usize>, KeyspaceId)>,
    /// Examined under write load with no result, or read at a cost that may justify a merge.
    awaiting_idle: BTreeSet<KeyspaceId>,
    /// Examined with no result while this was the smallest snapshot, and the tree had newer writes.
    awaiting_snapshot: BTreeSet<(SequenceNumber, KeyspaceId)>,
    /// Keyspaces whose last compaction failed.
    retries: BTreeMap<KeyspaceId, Retry>,
}

struct Retry {
    delay_ticks: u64,
    remaining_ticks: u64,
}

impl CandidateQueue {
    pub fn push(&mut self, keyspace: KeyspaceId, level0_run_count: usize) {
        self.ready.insert((Reverse(level0_run_count), keyspace));
    }

    /// Removes the most urgent keyspace, if it has at least `min_level0_run_count` runs in level 0.
    pub fn pop(&mut self, min_level0_run_count: usize) -> Option<KeyspaceId> {
        self.ready.first().filter(|(Reverse(count), _)| *count >= min_level0_run_count)?;
        self.ready.pop_first().map(|(_, keyspace)| keyspace)
    }

    pub fn defer_until_idle(&mut self, keyspace: KeyspaceId) {
        self.awaiting_idle.insert(keyspace);
    }

    pub fn defer_until_release(&mut self, keyspace: KeyspaceId, smallest_snapshot: SequenceNumber) {
        self.awaiting_snapshot.insert((smallest_snapshot, keyspace));
    }

    /// Requeues the deferred keyspaces whose condition now holds.
    pub fn requeue_deferred(&mut self, is_idle: bool, smallest_snapshot: SequenceNumber) {
        if is_idle {
            for keyspace in std::mem::take(&mut self.awaiting_idle) {
                // Reads must not shorten the delay after a failure. Its end requeues the keyspace.
                if self.retries.get(&keyspace).is_none_or(|retry| retry.remaining_ticks == 0) {
                    self.push(keyspace, 0);
                }
            }
        }
        while let Some(&(snapshot, keyspace)) = self.awaiting_snapshot.first()
            && snapshot < smallest_snapshot
        {
            self.awaiting_snapshot.pop_first();
            self.push(keyspace, 0);
        }
    }

    pub fn record_failure(&mut self, keyspace: KeyspaceId) {
        let last_delay = self.retries.get(&keyspace).map_or(0, |retry| retry.delay_ticks);
        let delay_ticks = (2 * last_delay).clamp(1, MAX_RETRY_DELAY_TICKS);
        self.retries.insert(keyspace, Retry { delay_ticks, remaining_ticks: delay_ticks });
        self.ready.retain(|&(_, candidate)| candidate != keyspace);
    }

    pub fn record_success(&mut self, keyspace: KeyspaceId) {
        self.retries.remove(&keyspace);
    }

    /// Requeues the failed keyspaces whose delay ends within `elapsed_ticks`.
    pub fn advance_retries(&mut self, elapsed_ticks: u64) {
        for (&keyspace, retry) in
            self.retries.iter_mut().filter(|(_, retry)| retry.remaining_ticks > 0)
        {
            retry.remaining_ticks = retry.remaining_ticks.saturating_sub(elapsed_ticks);
            if retry.remaining_ticks == 0 {
                self.ready.insert((Reverse(0), keyspace));
            }
        }
    }
}
