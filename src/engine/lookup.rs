//! The point lookup (LevelDB's `DBImpl::Get` and `Version::Get`). `get`, `get_many`, `explain` and
//! conflict detection all use it:
//!
//! 1. Load the read state and the sequence number to read at, and hash the key once.
//! 2. Search the memtables, newest first.
//! 3. In each run, newest first, find the table whose span contains the key and probe its filter.
//!    Search the table only if the filter may contain the key.
//! 4. Stop at the first version found. If it has a value, check whether a newer range tombstone
//!    hides it.
//! 5. If the value is in a blob file and the caller needs it, read it from there.
//!
//! [`prediction`](super::prediction) runs ahead of steps 2 and 3, and lets them skip the memtables
//! and runs that cannot hold the key.

use std::sync::Arc;

use arc_swap::Guard;

use super::prediction::Prediction;
use super::{Engine, ReadState, SnapshotGuard};
use crate::base::key::{Entry, HashedKey, KeyspaceId, SequenceNumber};
use crate::base::statistics::ReadStats;
use crate::base::trace::{Explanation, Observer, Step};
use crate::base::value::{StoredValue, ValueRef};
use crate::blob::BlobPointer;
use crate::iterator::RangeTombstoneAggregator;
use crate::util::error::Result;
use crate::version::{BlobAccess, BlobFile, FileMetadata, ReadPurpose, Run};

/// What a handle reads: one keyspace, at a snapshot or at the newest visible write.
#[derive(Clone, Copy)]
pub(crate) struct ReadTarget<'a> {
    pub engine: &'a Engine,
    pub keyspace: KeyspaceId,
    pub snapshot: Option<&'a SnapshotGuard>,
}

impl ReadTarget<'_> {
    /// Passes `read` the value of `key`, if it has one.
    #[inline]
    pub fn get<T>(self, key: &[u8], read: impl Fn(ValueRef<'_>) -> Result<T>) -> Result<Option<T>> {
        self.look_up_key(key, true, read)
    }

    #[inline]
    pub fn contains_key(self, key: &[u8]) -> Result<bool> {
        Ok(self.look_up_key(key, false, |_| Ok(()))?.is_some())
    }

    #[inline(always)]
    fn look_up_key<T>(
        self,
        key: &[u8],
        reads_blobs: bool,
        read: impl Fn(ValueRef<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        let (state, read_sequence) = self.load_state_for_one_key()?;
        let view = ReadView { reads_blobs, ..ReadView::new(&state, self.keyspace, read_sequence)? };
        let key = view.hash_key(key);
        let prediction = view.predict_lookup(key);
        if view.excludes_all_sources(prediction) {
            state.table_context.counters.add_get(prediction.rejection_count);
            return Ok(None);
        }
        let mut cost = ReadStats::default();
        let result = view.find_value(key, prediction, &mut cost, read);
        self.record_cost(&state, &cost);
        result
    }

    /// Counts the cost of some gets. Their wasted searches may trigger a compaction.
    #[inline(always)]
    pub(super) fn record_cost(self, state: &ReadState, cost: &ReadStats) {
        state.table_context.counters.add(cost);
        if cost.wasted_searches > 0
            && let Some(tree) = state.version.get_tree(self.keyspace)
        {
            self.engine.scheduler.record_wasted_searches(tree, cost.wasted_searches);
        }
    }

    /// As [`get`](Self::get), but without `predict_lookup`, so that every step is recorded.
    pub fn explain(self, key: &[u8]) -> Result<Explanation> {
        let (state, read_sequence) = self.load_state_for_one_key()?;
        let view = ReadView::new(&state, self.keyspace, read_sequence)?;
        let (key, mut explanation) = (view.hash_key(key), Explanation::default());
        let result =
            view.find_value(key, Prediction::default(), &mut explanation, |value| value.to_value());
        state.table_context.counters.add(&explanation.cost);
        Ok(Explanation { value: result?, ..explanation })
    }

    #[inline(always)]
    fn load_state_for_one_key(self) -> Result<(Guard<Arc<ReadState>>, SequenceNumber)> {
        self.engine.check_open()?;
        Ok(match self.snapshot {
            Some(snapshot) => self.load_snapshot_state(snapshot),
            None => self.engine.read_state.load_for_one_key(),
        })
    }

    #[inline]
    pub(super) fn load_consistent_state(self) -> Result<(Guard<Arc<ReadState>>, SequenceNumber)> {
        self.engine.check_open()?;
        Ok(match self.snapshot {
            Some(snapshot) => self.load_snapshot_state(snapshot),
            None => self.engine.read_state.load_consistent(),
        })
    }

    #[inline]
    fn load_snapshot_state(
        self,
        snapshot: &SnapshotGuard,
    ) -> (Guard<Arc<ReadState>>, SequenceNumber) {
        let state = self.engine.read_state.load();
        if state.version.get_tree(self.keyspace).is_none()
            && let Some(retained) = snapshot.find_dropped_keyspace(self.keyspace, &state)
        {
            return (Guard::from_inner(retained), snapshot.sequence);
        }
        (state, snapshot.sequence)
    }
}

/// The result of steps 2 to 4 for a key that has a value.
pub(super) enum FoundValue<'a, T> {
    Read(T),
    Unread(BlobPointer, &'a BlobFile),
}

/// One keyspace of a read state, at one sequence number.
#[derive(Clone, Copy)]
pub(super) struct ReadView<'a> {
    pub state: &'a ReadState,
    pub keyspace: KeyspaceId,
    /// Newest first.
    pub runs: &'a [Arc<Run>],
    pub read_sequence: SequenceNumber,
    /// For conflict detection, which skips the runs that have no write after this.
    pub newer_than: Option<SequenceNumber>,
    /// If false, a value in a blob file reads as empty.
    reads_blobs: bool,
}

impl<'a> ReadView<'a> {
    #[inline(always)]
    pub fn new(
        state: &'a ReadState,
        keyspace: KeyspaceId,
        read_sequence: SequenceNumber,
    ) -> Result<Self> {
        let runs = &state.get_tree(keyspace)?.runs;
        Ok(Self { state, keyspace, runs, read_sequence, newer_than: None, reads_blobs: true })
    }

    #[inline(always)]
    pub fn hash_key<'k>(&self, key: &'k [u8]) -> HashedKey<'k> {
        self.state.version.hash_seed.hash_key(key)
    }

    /// Steps 2 to 5. It is not inlined, because most gets of missing keys do not reach it.
    #[inline(never)]
    pub fn find_value<T>(
        self,
        key: HashedKey<'_>,
        prediction: Prediction,
        observer: &mut impl Observer,
        read: impl Fn(ValueRef<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.find_stored_value(key, prediction, observer, &read)? {
            None => Ok(None),
            Some(FoundValue::Read(value)) => Ok(Some(value)),
            Some(FoundValue::Unread(pointer, file)) => {
                let access = BlobAccess::new(&self.state.version, ReadPurpose::Get, false);
                read(file.read_value(&pointer, access, observer)?.as_value_ref()).map(Some)
            }
        }
    }

    /// Steps 2 to 4.
    #[inline(always)]
    pub fn find_stored_value<T>(
        self,
        key: HashedKey<'_>,
        prediction: Prediction,
        observer: &mut impl Observer,
        read: impl Fn(ValueRef<'_>) -> Result<T>,
    ) -> Result<Option<FoundValue<'a, T>>> {
        observer.get_stats_mut().add_gets(1, prediction.rejection_count);
        let (mut is_range_deleted, mut blob) = (false, None);
        let found = self.find_newest_version(key, prediction, observer, |age, entry, value| {
            let Some(value) = value else { return Ok(None) };
            is_range_deleted = self.is_range_deleted(age, entry)?;
            match value {
                _ if is_range_deleted => Ok(None),
                StoredValue::Inline(value) => read(value).map(Some),
                StoredValue::BlobPointer(_) if !self.reads_blobs => read(ValueRef::EMPTY).map(Some),
                StoredValue::BlobPointer(encoded) => {
                    blob = Some(self.state.version.blob_files.resolve_pointer(encoded)?);
                    Ok(None)
                }
            }
        })?;
        observer.record_steps(|| is_range_deleted.then_some(Step::RangeDeleted));
        Ok(match blob {
            Some((pointer, file)) => Some(FoundValue::Unread(pointer, file)),
            None => found.flatten().map(FoundValue::Read),
        })
    }

    /// Steps 2 and 3. Passes `read` the age of the memtable or run in which it found the newest
    /// visible version, that version, and its value.
    #[inline(always)]
    pub fn find_newest_version<T>(
        &self,
        key: HashedKey<'_>,
        mut prediction: Prediction,
        observer: &mut impl Observer,
        mut read: impl FnMut(usize, Entry<'_>, Option<StoredValue<'_>>) -> Result<T>,
    ) -> Result<Option<T>> {
        let Self { state, keyspace, read_sequence, .. } = *self;
        let (first_age, memtable_count) = (prediction.first_age, self.get_memtable_count());
        for age in first_age..memtable_count {
            let skipped_count = &mut observer.get_stats_mut().entries_skipped;
            let entry = state.get_memtable(age).get(keyspace, key, read_sequence, skipped_count);
            observer
                .record_steps(|| [Step::Memtable { found: entry.map(|entry| entry.kind).into() }]);
            if let Some(entry) = entry {
                return read(age, entry, StoredValue::resolve_entry(entry, None)).map(Some);
            }
        }
        for age in first_age.max(memtable_count)..memtable_count + self.runs.len() {
            let run = &self.runs[age - memtable_count];
            if self.newer_than.is_some_and(|sequence| run.max_sequence <= sequence) {
                continue;
            }
            let file = run.find_entry_file(key.bytes);
            observer.record_steps(|| describe_tables(run, file));
            let Some(file) = file else { continue };
            let (table, known_block) = (file.load_table()?, prediction.block_index.take());
            let found = table.get(key, known_block, read_sequence, observer, |entry, value| {
                read(age, entry, value)
            })?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Step 4: whether a range tombstone hides `entry`, which is from the memtable or run of age
    /// `entry_age`. A table's tombstones apply even if its filter rejected the key.
    #[inline]
    fn is_range_deleted(&self, entry_age: usize, entry: Entry<'_>) -> Result<bool> {
        let entry = (entry.key, entry_age, entry.sequence);
        for (age, memtable) in self.state.iter_memtables().enumerate().take(entry_age + 1) {
            if let Some(tombstones) = memtable.get_range_tombstones(self.keyspace)?
                && RangeTombstoneAggregator::is_hidden_by(
                    (&*tombstones, age),
                    entry,
                    self.read_sequence,
                )?
            {
                return Ok(true);
            }
        }
        for (age, run) in (self.get_memtable_count()..entry_age + 1).zip(self.runs) {
            if !run.get_files_with_range_tombstones().is_empty()
                && RangeTombstoneAggregator::is_hidden_by((&**run, age), entry, self.read_sequence)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The number of active and immutable memtables, which equals the age of the newest run.
    #[inline(always)]
    pub fn get_memtable_count(&self) -> usize {
        1 + self.state.immutables.len()
    }
}

/// For `explain`: the tables of `run` whose key ranges exclude the key, and then `candidate`.
fn describe_tables(run: &Run, candidate: Option<&FileMetadata>) -> Vec<Step> {
    let mut steps = Vec::new();
    for file in &run.files {
        let is_in_range =
            candidate.is_some_and(|candidate| candidate.get_number() == file.get_number());
        let ((smallest, largest), level) = (file.get_key_bounds(), run.id.level);
        let file = file.get_name().to_string();
        steps.push(Step::Table { file, level, smallest, largest, is_in_range });
    }
    steps.sort_by_key(|step| matches!(step, Step::Table { is_in_range: true, .. }));
    steps
}
