//! Decides which entries and range tombstones a flush or a compaction keeps (the loop in LevelDB's
//! `DoCompactionWork`, and RocksDB's `CompactionIterator`).

use std::sync::Arc;

use crate::base::key::{Entry, EntryKind, HashSeed, SequenceNumber};
use crate::base::range_tombstone::RangeTombstone;
use crate::iterator::{Direction, InternalIterator};
use crate::util::bytewise::compare;
use crate::util::error::Result;
use crate::version::{Run, SnapshotStripes};

/// What the decisions depend on, besides the input.
#[derive(Clone, Copy)]
pub(super) struct DropRules<'a> {
    pub snapshots: &'a SnapshotStripes,
    /// The runs that are older than the output.
    pub older_runs: &'a [Arc<Run>],
    pub hash_seed: HashSeed,
}

pub(super) struct KeptEntry<'a> {
    /// Its sequence number is zero if every reader sees it.
    pub entry: Entry<'a>,
    /// The sequence number that it had in the input.
    pub input_sequence: SequenceNumber,
    /// The sequence number of the version that superseded it, or `NEVER`.
    pub superseded_at: SequenceNumber,
}

pub(super) struct CompactionIterator<'a, Input> {
    /// Yields every version of each key, newest first.
    input: Input,
    rules: DropRules<'a>,
    /// Whether `input` is on an entry that has already been examined.
    needs_advance: bool,
    current_key: Vec<u8>,
    /// The sequence number of the last version of `current_key` that was examined.
    newer_sequence: Option<SequenceNumber>,
}

impl<'a, Input: InternalIterator> CompactionIterator<'a, Input> {
    pub fn new(mut input: Input, rules: DropRules<'a>) -> Result<Self> {
        input.seek(None, Direction::Forward)?;
        Ok(Self {
            input,
            rules,
            needs_advance: false,
            current_key: Vec::new(),
            newer_sequence: None,
        })
    }

    /// The next entry to keep whose key is before `end`.
    #[inline]
    pub fn next_entry(&mut self, end: Option<&[u8]>) -> Result<Option<KeptEntry<'_>>> {
        let snapshots = self.rules.snapshots;
        let (output_sequence, superseded_at) = loop {
            if std::mem::replace(&mut self.needs_advance, true) {
                self.input.advance()?;
            }
            let Some((entry, summary)) = self.input.get_entry().zip(self.input.get_summary())
            else {
                return Ok(None);
            };
            if end.is_some_and(|end| compare(entry.key, end).is_ge()) {
                return Ok(None);
            }
            let is_tombstone = match summary.kind {
                // (A) A range tombstone that every reader sees hides the entry.
                // The merging iterator marks such an entry with this kind.
                EntryKind::DeleteRange => continue,
                EntryKind::Delete => true,
                EntryKind::Put | EntryKind::BlobPointer => false,
            };

            let superseded_at = match self.newer_sequence.replace(entry.sequence) {
                Some(newer_sequence) if compare(&self.current_key, entry.key).is_eq() => {
                    newer_sequence
                }
                _ => {
                    entry.key.clone_into(&mut self.current_key);
                    SequenceNumber::NEVER
                }
            };
            // (B) Every reader that sees this version also sees a newer one.
            if superseded_at != SequenceNumber::NEVER
                && !snapshots.has_reader_between(entry.sequence, superseded_at)
            {
                continue;
            }
            if entry.sequence > snapshots.get_smallest_snapshot() {
                break (entry.sequence, superseded_at);
            }
            // (C) Every reader sees this tombstone, so (B) drops all older versions in the input,
            // and no older run has the key.
            if is_tombstone && !self.rules.may_exist_in_older_runs(entry.key) {
                continue;
            }
            // No reader is older than this version, so it needs no sequence number.
            break (SequenceNumber::ZERO, superseded_at);
        };
        Ok(self.input.get_entry().map(|entry| KeptEntry {
            entry: Entry { sequence: output_sequence, ..entry },
            input_sequence: entry.sequence,
            superseded_at,
        }))
    }
}

impl DropRules<'_> {
    /// The opposite of LevelDB's `IsBaseLevelForKey`. It also probes filters, but only those that
    /// are loaded, so a flush never reads a table or fails because of one.
    fn may_exist_in_older_runs(&self, key: &[u8]) -> bool {
        let hashed_key = self.hash_seed.hash_key(key);
        for run in self.older_runs {
            if let Some(file) = run.find_file(key)
                && let table = file.handle.get_loaded()
                && table.and_then(|table| table.filter.may_contain(hashed_key)) != Some(false)
            {
                return true;
            }
        }
        false
    }

    /// The range tombstones to keep, as disjoint fragments within each snapshot stripe.
    pub fn select_range_tombstones(
        &self,
        mut tombstones: Vec<RangeTombstone>,
    ) -> Result<Vec<RangeTombstone>> {
        // Rule (A) drops every input entry that these hide, so they need no sequence number.
        for tombstone in &mut tombstones {
            if tombstone.sequence <= self.snapshots.get_smallest_snapshot() {
                tombstone.sequence = SequenceNumber::ZERO;
            }
        }
        tombstones.sort_unstable_by_key(|tombstone| tombstone.sequence);
        let is_same_stripe = |older: &RangeTombstone, newer: &RangeTombstone| {
            older.sequence == newer.sequence
                || !self.snapshots.has_reader_between(older.sequence, newer.sequence)
        };
        let is_needed = |fragment: &RangeTombstone| {
            fragment.sequence != SequenceNumber::ZERO
                || self
                    .older_runs
                    .iter()
                    .any(|run| !run.find_overlapping_range(&fragment.span).is_empty())
        };
        let mut fragments = Vec::new();
        for stripe in tombstones.chunk_by(is_same_stripe) {
            RangeTombstone::append_fragments(stripe, &mut fragments)?;
        }
        fragments.retain(is_needed);
        Ok(fragments)
    }
}
