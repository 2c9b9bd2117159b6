//! The sequence numbers of the live snapshots (LevelDB's `db/snapshot.h`).

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::key::SequenceNumber;
use crate::base::visibility::VisibleSequence;

pub(crate) struct SnapshotList {
    visible_sequence: Arc<VisibleSequence>,
    /// The number of snapshots at each sequence number. `visible_sequence` is loaded under this
    /// lock, so a compaction sees either a new snapshot or a `latest` that is no greater.
    counts: Mutex<BTreeMap<SequenceNumber, usize>>,
}

impl SnapshotList {
    pub fn new(visible_sequence: Arc<VisibleSequence>) -> Self {
        Self { visible_sequence, counts: Mutex::default() }
    }

    /// Adds a snapshot of the newest visible write, and returns its sequence number.
    pub fn acquire_snapshot(&self) -> SequenceNumber {
        let mut counts = self.counts.lock();
        let sequence = self.visible_sequence.load();
        *counts.entry(sequence).or_default() += 1;
        sequence
    }

    pub fn release_snapshot(&self, sequence: SequenceNumber) {
        let mut counts = self.counts.lock();
        let Entry::Occupied(mut count) = counts.entry(sequence) else {
            unreachable!("there is no snapshot at {sequence:?}");
        };
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.counts.lock().is_empty()
    }

    /// Every present and future reader sees the writes up to this one.
    pub fn get_smallest_snapshot(&self) -> SequenceNumber {
        let counts = self.counts.lock();
        counts.keys().next().copied().unwrap_or_else(|| self.visible_sequence.load())
    }

    /// The stripes for a job whose input has no sequence number below `min_sequence`.
    pub fn get_stripes(&self, min_sequence: SequenceNumber) -> SnapshotStripes {
        let counts = self.counts.lock();
        let smallest = counts.keys().next().filter(|&&smallest| smallest < min_sequence);
        let snapshots =
            smallest.into_iter().chain(counts.range(min_sequence..).map(|(sequence, _)| sequence));
        SnapshotStripes {
            snapshots: snapshots.copied().collect(),
            latest: self.visible_sequence.load(),
        }
    }
}

/// Snapshots divide the sequence numbers into stripes. No reader can tell two writes of one stripe
/// apart, so a compaction keeps only a key's newest version in each stripe.
pub(crate) struct SnapshotStripes {
    /// Ascending, and none greater than `latest`.
    snapshots: Vec<SequenceNumber>,
    /// A future reader may have this sequence number or any greater one.
    latest: SequenceNumber,
}

impl SnapshotStripes {
    /// One stripe, for data of which only the newest versions will be read.
    pub const SINGLE: Self = Self { snapshots: Vec::new(), latest: SequenceNumber::ALL_WRITES };

    /// Every reader sees the writes up to this one.
    #[inline]
    pub fn get_smallest_snapshot(&self) -> SequenceNumber {
        self.snapshots.first().copied().unwrap_or(self.latest)
    }

    /// Whether some reader sees the write `older` and not the write `newer`.
    #[inline]
    pub fn has_reader_between(&self, older: SequenceNumber, newer: SequenceNumber) -> bool {
        let index = self.snapshots.partition_point(|&snapshot| snapshot < older);
        newer > self.latest || self.snapshots.get(index).is_some_and(|&snapshot| snapshot < newer)
    }
}
