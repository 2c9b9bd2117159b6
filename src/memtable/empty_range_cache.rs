//! Remembers key ranges in which a scan found only tombstones, so that later scans seek past them.
//!
//! LevelDB's scans step over every tombstone until a compaction drops it, so popping from a queue
//! costs more with each pop. Compacting after every few pops would rewrite a whole table each time.
//! This cache bounds the cost with no I/O, in read-only databases too.
//!
//! A cache belongs to one active memtable. Any write that could make a cached range nonempty is a
//! record of that memtable, so each use of the cache first applies the new records, and writers do
//! nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Memtable;
use super::records::Records;
use crate::base::key::{KeyspaceId, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::util::bytewise::successor;

/// A generation that outgrows this is cleared.
const MAX_GENERATION_BYTES: usize = 512 << 10;
/// The memory that a range takes besides its keys.
const RANGE_OVERHEAD_BYTES: usize = 96;
/// Insertions alternate between two generations at this interval of sequence numbers. Extending a
/// range hides it from readers that began earlier, and those readers use the other generation.
const WRITES_PER_GENERATION: u64 = 256;
/// A reader that is further behind than this many writes inserts nothing, because they would all
/// have to be checked against its range.
const MAX_READER_LAG: u64 = 4096;
const WRITES_PER_CHECKPOINT: u64 = 32;

pub(crate) struct EmptyRangeCache {
    memtable: Arc<Memtable>,
    /// Every later write is in `memtable` or a newer one.
    base_sequence: SequenceNumber,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    generations: [Generation; 2],
    /// The records before this offset have been applied to the ranges.
    applied_bytes: usize,
    /// The sequence numbers and offsets of a sample of those records.
    checkpoints: Vec<(SequenceNumber, usize)>,
}

/// Disjoint ranges, by keyspace and start key.
#[derive(Default)]
struct Generation {
    ranges: BTreeMap<(KeyspaceId, Vec<u8>), EmptyRange>,
    memory_bytes: usize,
}

#[derive(Clone)]
struct EmptyRange {
    span: KeySpan,
    /// The range is empty for readers at this sequence number or later.
    valid_from: SequenceNumber,
}

impl EmptyRangeCache {
    pub fn new(memtable: Arc<Memtable>, base_sequence: SequenceNumber) -> Self {
        Self { memtable, base_sequence, state: Mutex::default() }
    }

    pub fn get_base_sequence(&self) -> SequenceNumber {
        self.base_sequence
    }

    /// A span around `key` that has no live key at `read_sequence`, if one is known.
    pub fn find_range(
        &self,
        keyspace: KeyspaceId,
        key: &[u8],
        read_sequence: SequenceNumber,
    ) -> Option<KeySpan> {
        let mut state = self.state.lock();
        if state.generations.iter().all(|generation| generation.ranges.is_empty()) {
            return None;
        }
        state.apply_new_records(self.memtable.get_records());
        let ranges = state.generations.iter().filter_map(|ranges| ranges.find(keyspace, key));
        let valid_ranges = ranges.filter(|range| range.valid_from <= read_sequence);
        // They all contain `key`, so their hull is their union.
        KeySpan::compute_hull(valid_ranges.map(|range| &range.span))
    }

    /// Records that `span` has no live key at `read_sequence`.
    pub fn insert_range(&self, keyspace: KeyspaceId, span: KeySpan, read_sequence: SequenceNumber) {
        if read_sequence < self.base_sequence {
            return;
        }
        let mut state = self.state.lock();
        let records = self.memtable.get_records();
        state.apply_new_records(records);
        let State { generations, checkpoints, .. } = &mut *state;
        if checkpoints.last().is_some_and(|(sequence, _)| {
            sequence.0 > read_sequence.0.saturating_add(MAX_READER_LAG)
        }) {
            return;
        }
        let generation = &mut generations[(read_sequence.0 / WRITES_PER_GENERATION % 2) as usize];
        generation.merge_range(keyspace, EmptyRange { span, valid_from: read_sequence });

        // The scan did not see the writes after `read_sequence`.
        let older_count = checkpoints.partition_point(|&(sequence, _)| sequence <= read_sequence);
        let start_offset = older_count.checked_sub(1).map_or(0, |index| checkpoints[index].1);
        for (_, record) in records.iter_points(start_offset) {
            if record.entry.sequence > read_sequence && record.entry.kind.has_value() {
                generation.exclude_key(record.keyspace, record.entry.key);
            }
        }
    }
}

impl State {
    fn apply_new_records(&mut self, records: Records<'_>) {
        for (id, record) in records.iter_points(self.applied_bytes) {
            let sequence = record.entry.sequence;
            if self
                .checkpoints
                .last()
                .is_none_or(|last| sequence.0 >= last.0.0 + WRITES_PER_CHECKPOINT)
            {
                self.checkpoints.push((sequence, id.to_offset()));
            }
            if record.entry.kind.has_value() {
                for generation in &mut self.generations {
                    generation.exclude_key(record.keyspace, record.entry.key);
                }
            }
        }
        self.applied_bytes = records.get_size_bytes();
    }
}

impl Generation {
    fn find(&self, keyspace: KeyspaceId, key: &[u8]) -> Option<&EmptyRange> {
        if self.ranges.is_empty() {
            return None;
        }
        let ((found_keyspace, _), range) =
            self.ranges.range(..=(keyspace, key.into())).next_back()?;
        (*found_keyspace == keyspace && range.span.contains(key)).then_some(range)
    }

    /// Inserts the union of `new` and the ranges that it overlaps.
    fn merge_range(&mut self, keyspace: KeyspaceId, mut new: EmptyRange) {
        let first_start = self.find(keyspace, &new.span.start).unwrap_or(&new).span.start.clone();
        while let Some((key, old)) = self.ranges.range((keyspace, first_start.clone())..).next()
            && key.0 == keyspace
            && old.span.overlaps(&new.span)
        {
            let old = old.clone();
            self.remove(keyspace, &old.span);
            new.span.extend_to_cover(&old.span);
            new.valid_from = new.valid_from.max(old.valid_from);
        }
        self.insert(keyspace, new);
    }

    /// Splits the range that contains `key`, if any, around it.
    fn exclude_key(&mut self, keyspace: KeyspaceId, key: &[u8]) {
        let Some(EmptyRange { span, valid_from }) = self.find(keyspace, key).cloned() else {
            return;
        };
        self.remove(keyspace, &span);
        let before = KeySpan { start: span.start, end: Some(key.into()) };
        for span in [before, KeySpan { start: successor(key), end: span.end }] {
            self.insert(keyspace, EmptyRange { span, valid_from });
        }
    }

    fn insert(&mut self, keyspace: KeyspaceId, range: EmptyRange) {
        if self.memory_bytes > MAX_GENERATION_BYTES {
            *self = Self::default();
        }
        if !range.span.is_empty() {
            self.memory_bytes += estimate_memory_bytes(&range.span);
            self.ranges.insert((keyspace, range.span.start.clone()), range);
        }
    }

    fn remove(&mut self, keyspace: KeyspaceId, span: &KeySpan) {
        self.memory_bytes -= estimate_memory_bytes(span);
        self.ranges.remove(&(keyspace, span.start.clone()));
    }
}

fn estimate_memory_bytes(span: &KeySpan) -> usize {
    2 * span.start.len() + span.get_encoded_end().len() + RANGE_OVERHEAD_BYTES
}
