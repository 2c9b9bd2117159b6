//! Iteration over sorted entries (LevelDB's `Iterator`).
//!
//! LevelDB's internal iterators yield every version of a key and leave the choice to `DBIter`, which
//! makes reverse iteration a special case. Here each iterator applies a [`VersionFilter`] itself and
//! yields at most one version of a key to a scan, so both directions run the same code.

mod merging_iterator;
mod range_tombstone_aggregator;

use std::sync::Arc;

pub(crate) use merging_iterator::{MergeChild, MergingIterator};
pub(crate) use range_tombstone_aggregator::{
    RangeTombstoneAggregator, RangeTombstoneSource, SourceAge,
};

use crate::base::key::{Entry, EntryKind, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::util::error::Result;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) enum Direction {
    #[default]
    Forward,
    Backward,
}

impl Direction {
    /// The index after `index` in this direction. Past either end it is out of bounds.
    #[inline]
    pub fn get_next_index(self, index: usize) -> usize {
        match self {
            Self::Forward => index.wrapping_add(1),
            Self::Backward => index.wrapping_sub(1),
        }
    }

    /// The first index to visit after a seek, where `lower_bound` is the index of the first item at
    /// or after the seek target.
    #[inline]
    pub fn get_seek_index(self, lower_bound: usize) -> usize {
        match self {
            Self::Forward => lower_bound,
            Self::Backward => lower_bound.wrapping_sub(1),
        }
    }

    /// The first index to visit among `len` items.
    #[inline]
    pub fn get_first_index(self, len: usize) -> usize {
        match self {
            Self::Forward => 0,
            Self::Backward => len.wrapping_sub(1),
        }
    }

    /// Whether `key` lies beyond the end of `bounds` that this direction moves toward.
    #[inline(always)]
    pub fn is_past_bounds(self, key: &[u8], bounds: &KeySpan) -> bool {
        match self {
            Self::Forward => bounds.ends_before(key),
            Self::Backward => bounds.starts_after(key),
        }
    }
}

/// Which versions of a key an iterator yields. A tombstone is a version.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum VersionFilter {
    /// For scans: the newest version at or before this sequence number.
    VisibleAt(SequenceNumber),
    /// For flushes and compactions, forward only: every version, newest first.
    AllVersions,
}

/// The bounds of a scan, if it has any. An iterator uses them to stop skipping invisible entries.
/// It may still yield keys outside them.
pub(crate) type ScanBounds = Option<Arc<KeySpan>>;

/// What a seek accesses, in order.
#[derive(Clone, Copy)]
pub(crate) enum PrefetchStage {
    Index,
    Block,
}

/// Entries in key order. After an error the iterator is invalid until the next seek.
pub(crate) trait InternalIterator {
    /// Forward, moves to the first key at or after `target`. Backward, moves to the last key
    /// before it. With no target, moves to the first key in `direction`.
    fn seek(&mut self, target: Option<&[u8]>, direction: Direction) -> Result<()>;

    /// Prefetches what a seek to `target` will access. A merging iterator takes all its children
    /// through one stage before the next, so that their cache misses overlap. The
    /// next seek that has a target must have this one, since it may reuse what the stages found.
    fn prefetch(&mut self, _target: &[u8], _stage: PrefetchStage) {}

    /// Moves to the next entry in the direction of the last seek.
    fn advance(&mut self) -> Result<()>;

    /// The fast path of [`advance`](Self::advance): moves only if the next entry is already
    /// decoded and satisfies `predicate`. Returns whether it moved.
    #[inline(always)]
    fn advance_if(&mut self, _predicate: impl FnOnce(EntrySummary) -> bool) -> bool {
        false
    }

    /// The current entry; `None` where LevelDB's `Valid()` is false.
    fn get_entry(&self) -> Option<Entry<'_>>;

    fn get_summary(&self) -> Option<EntrySummary>;

    /// The number of entries that the version filter has excluded.
    fn get_skipped_count(&self) -> u64;
}

/// What is known of the current entry without accessing its bytes.
#[derive(Clone, Copy)]
pub(crate) struct EntrySummary {
    /// See [`abbreviate_key_wide`](crate::util::bytewise::abbreviate_key_wide).
    pub abbreviated_key: u128,
    pub kind: EntryKind,
}
