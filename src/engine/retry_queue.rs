//! Keeps optimistic transactions from starving.
//!
//! The winner of a conflict starts its next transaction before the loser has noticed, and so tends
//! to win again. Therefore a loser takes a ticket, which records what it read. A transaction does
//! not commit a write to anything that an older ticket has read until that ticket is released. So
//! contending transactions commit in ticket order, and unrelated ones never wait.
//!
//! Waiting is advisory, and ends if the older transaction's closure runs for much longer than it did
//! at first. That closure may itself be waiting for the newer transaction.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::ReadSet;
use crate::base::key::KeyspaceId;
use crate::wal::batch::EncodedBatch;

/// Others wait for a closure for this many times the duration of its first run,
const TIMEOUT_FACTOR: u32 = 4;
/// plus this, which covers a preemption.
const MIN_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct RetryQueue {
    /// Lets a commit skip the lock while there are no tickets.
    ticket_count: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    entries: BTreeMap<u64, QueueEntry>,
    next_number: u64,
}

struct QueueEntry {
    /// What the transaction read in its last attempt.
    reads: Arc<ReadSet>,
    thread: ThreadId,
    /// How long its closure took, the first time that it was timed.
    closure_time: Option<Duration>,
    /// When its closure started, while the closure is running.
    running_since: Option<Instant>,
    released: Arc<Condvar>,
}

/// A position in the queue. Dropping it releases the transactions that wait for it.
pub(crate) struct Ticket<'a> {
    queue: &'a RetryQueue,
    number: u64,
}

impl RetryQueue {
    /// `closure_time` is how long the transaction's closure took, if that is known.
    pub fn take_ticket(&self, reads: Arc<ReadSet>, closure_time: Option<Duration>) -> Ticket<'_> {
        let entry = QueueEntry {
            reads,
            thread: thread::current().id(),
            closure_time,
            running_since: None,
            released: Arc::default(),
        };
        let mut state = self.state.lock();
        let number = state.next_number;
        state.next_number += 1;
        state.entries.insert(number, entry);
        self.ticket_count.store(state.entries.len(), Ordering::Relaxed);
        Ticket { queue: self, number }
    }

    /// Waits until no ticket older than `own_ticket` has read what `writes` change. Without a
    /// ticket, it waits for those that exist now. Writes that name no keyspace go to the default one.
    pub fn wait_for_older_tickets(
        &self,
        own_ticket: Option<&Ticket<'_>>,
        writes: EncodedBatch<'_>,
    ) {
        if self.ticket_count.load(Ordering::Relaxed) == 0 {
            return;
        }
        let own_thread = thread::current().id();
        let mut state = self.state.lock();
        let own_number = own_ticket.map_or(state.next_number, |ticket| ticket.number);
        loop {
            // Waiting for the nearest ticket forms a chain, in which a release wakes one thread.
            let blocker =
                state.entries.range(..own_number).rev().map(|(_, entry)| entry).find(|entry| {
                    entry.thread != own_thread
                        && !entry.has_timed_out()
                        && writes.iter().any(|write| {
                            entry.reads.is_affected_by(
                                write.keyspace.unwrap_or(KeyspaceId::DEFAULT),
                                write,
                            )
                        })
                });
            let Some(released) = blocker.map(|entry| entry.released.clone()) else { return };
            released.wait_for(&mut state, MIN_TIMEOUT);
        }
    }
}

impl QueueEntry {
    fn has_timed_out(&self) -> bool {
        let timeout = MIN_TIMEOUT + self.closure_time.unwrap_or_default() * TIMEOUT_FACTOR;
        self.running_since.is_some_and(|start| start.elapsed() >= timeout)
    }
}

impl Ticket<'_> {
    pub fn record_closure_start(&self) {
        self.update_entry(|entry| entry.running_since = Some(Instant::now()));
    }

    pub fn record_closure_end(&self, reads: Arc<ReadSet>, closure_time: Option<Duration>) {
        self.update_entry(|entry| {
            (entry.running_since, entry.reads) = (None, reads);
            entry.closure_time = entry.closure_time.or(closure_time);
        });
    }

    fn update_entry(&self, update: impl FnOnce(&mut QueueEntry)) {
        self.queue.state.lock().entries.get_mut(&self.number).map(update);
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        if let Some(entry) = state.entries.remove(&self.number) {
            entry.released.notify_all();
        }
        self.queue.ticket_count.store(state.entries.len(), Ordering::Relaxed);
    }
}
