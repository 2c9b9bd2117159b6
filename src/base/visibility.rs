//! How readers learn, without a lock, which writes they may see and where those are stored.
//!
//! LevelDB reads its last sequence number, memtables and version under the database mutex. Here
//! they are two atomics, with these rules:
//!
//! 1. A writer stores a whole batch in the current state before it publishes the batch's last
//!    sequence number.
//! 2. A reader loads the state first and the sequence number second. In the other order, a
//!    compaction between the two loads could drop the version that the reader needs.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crossbeam_utils::CachePadded;

use crate::base::key::SequenceNumber;
use crate::util::sync::{ArcSwap, AtomicU64, Guard};

/// The sequence number of the newest write that readers may see. It never decreases.
pub(crate) struct VisibleSequence(CachePadded<AtomicU64>);

impl VisibleSequence {
    pub fn new(sequence: SequenceNumber) -> Self {
        Self(CachePadded::new(AtomicU64::new(sequence.0)))
    }

    #[inline]
    pub fn load(&self) -> SequenceNumber {
        SequenceNumber(self.0.load(Ordering::Acquire))
    }

    /// Publishes the writes up to `sequence`, unless later ones are already visible.
    #[inline]
    pub fn publish(&self, sequence: SequenceNumber) {
        self.0.fetch_max(sequence.0, Ordering::Release);
    }

    /// [`publish`](Self::publish) without a locked instruction. The caller holds the write lock,
    /// and `sequence` is the last sequence number allocated.
    #[inline]
    pub fn publish_last(&self, sequence: SequenceNumber) {
        debug_assert!(self.load() <= sequence);
        self.0.store(sequence.0, Ordering::Release);
    }
}

/// An immutable `State` that is replaced as a whole, and the sequence number to read it at.
pub(crate) struct PublishedState<State> {
    state: ArcSwap<State>,
    pub visible_sequence: Arc<VisibleSequence>,
}

impl<State> PublishedState<State> {
    pub fn new(state: State, visible_sequence: Arc<VisibleSequence>) -> Self {
        Self { state: ArcSwap::from_pointee(state), visible_sequence }
    }

    /// The current state. It holds every write that was visible before the call.
    #[inline]
    pub fn load(&self) -> Guard<Arc<State>> {
        self.state.load()
    }

    /// For reading one key. The state may lack writes up to the sequence number, but only writes
    /// that were concurrent with the call.
    #[inline]
    pub fn load_for_one_key(&self) -> (Guard<Arc<State>>, SequenceNumber) {
        (self.state.load(), self.visible_sequence.load())
    }

    /// For reading several keys: the state holds every write up to the sequence number.
    ///
    /// A bulk load or a new keyspace replaces the state and keeps its memtable. Without the second
    /// load, a reader could see the writes after such a change and miss the change itself.
    #[inline]
    pub fn load_consistent(&self) -> (Guard<Arc<State>>, SequenceNumber) {
        loop {
            let (state, read_sequence) = self.load_for_one_key();
            if Arc::ptr_eq(&state, &self.state.load()) {
                return (state, read_sequence);
            }
        }
    }

    /// The caller serializes updates. Returns the previous state, for the caller to drop.
    pub fn replace(&self, state: State) -> Arc<State> {
        self.state.swap(Arc::new(state))
    }
}
