//! What a transaction has read, and whether any later write has changed it.
//!
//! No log of recent writes is needed. A transaction holds a snapshot, so every later write keeps its
//! sequence number, whether it is in a memtable or a table.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use parking_lot::RwLock;

use super::ReadState;
use super::iterator_sources::IteratorSources;
use super::lookup::ReadView;
use super::prediction::Prediction;
use crate::base::key::{EntryKind, KeyspaceId, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::base::statistics::ReadStats;
use crate::base::value::{Value, ValueRef};
use crate::iterator::{Direction, InternalIterator, RangeTombstoneAggregator};
use crate::util::allocation::HeadroomProbe;
use crate::util::error::{Error, Result};
use crate::wal::batch::Operation;

/// Its size depends on the distinct keys and ranges read, not on how often they are read.
#[derive(Default)]
pub(crate) struct ReadSet(RwLock<State>);

#[derive(Default)]
struct State {
    by_keyspace: BTreeMap<KeyspaceId, KeyspaceReads>,
    /// The spans that live iterators are still extending.
    open_spans: HashMap<u64, (KeyspaceId, KeySpan)>,
    next_span_id: u64,
    /// The approximate size of the closed spans that `headroom` has not counted yet.
    uncounted_bytes: usize,
    /// A `BTreeMap` has no fallible insert.
    headroom: HeadroomProbe,
}

#[derive(Default)]
struct KeyspaceReads {
    keys: HashSet<Value>,
    /// Disjoint, by start key.
    spans: BTreeMap<Vec<u8>, KeySpan>,
}

/// An iterator's entry in a read set. On drop, it is merged with the spans read earlier.
pub(super) struct ScannedSpan {
    reads: Arc<ReadSet>,
    id: u64,
}

impl ScannedSpan {
    pub fn new(reads: &Arc<ReadSet>, keyspace: KeyspaceId, span: KeySpan) -> Result<Self> {
        let mut state = reads.0.write();
        // `drop` inserts the span and cannot fail, so the probe is here.
        let added_bytes = std::mem::take(&mut state.uncounted_bytes);
        state.headroom.add_bytes(added_bytes)?;
        let table_bytes = 2 * state.open_spans.len() * size_of::<(u64, KeyspaceId, KeySpan)>();
        state
            .open_spans
            .try_reserve(1)
            .map_err(|cause| Error::out_of_memory(table_bytes, cause.into()))?;
        let id = state.next_span_id;
        state.next_span_id += 1;
        state.by_keyspace.entry(keyspace).or_default();
        state.open_spans.insert(id, (keyspace, span));
        Ok(Self { reads: reads.clone(), id })
    }

    pub fn update(&self, update_span: impl FnOnce(&mut KeySpan)) {
        if let Some((_, span)) = self.reads.0.write().open_spans.get_mut(&self.id) {
            update_span(span);
        }
    }
}

impl Drop for ScannedSpan {
    fn drop(&mut self) {
        let mut state = self.reads.0.write();
        if let Some((keyspace, span)) = state.open_spans.remove(&self.id) {
            // The start key is stored twice, and a node may be half empty.
            let span_bytes = 2 * (span.start.len() + size_of::<(Vec<u8>, KeySpan)>())
                + span.get_encoded_end().len();
            let reads = state.by_keyspace.entry(keyspace).or_default();
            let old_count = reads.spans.len();
            reads.add_span(span);
            if reads.spans.len() > old_count {
                state.uncounted_bytes += span_bytes;
            }
        }
    }
}

impl KeyspaceReads {
    fn add_span(&mut self, mut span: KeySpan) {
        if span.is_empty() {
            return;
        }
        while let Some(start) = self.find_overlapping_span(&span).map(|other| other.start.clone()) {
            self.spans.remove(&start).inspect(|other| span.extend_to_cover(other));
        }
        self.spans.insert(span.start.clone(), span);
    }

    fn find_overlapping_span(&self, span: &KeySpan) -> Option<&KeySpan> {
        let last_before_end = match &span.end {
            Some(end) => self.spans.range::<Vec<u8>, _>(..end).next_back(),
            None => self.spans.last_key_value(),
        };
        last_before_end.map(|(_, other)| other).filter(|other| other.overlaps(span))
    }
}

impl State {
    fn iter_spans(&self) -> impl Iterator<Item = (KeyspaceId, &KeySpan)> {
        let closed = self.by_keyspace.iter();
        let closed = closed
            .flat_map(|(&keyspace, reads)| reads.spans.values().map(move |span| (keyspace, span)));
        let open = self.open_spans.values().map(|(keyspace, span)| (*keyspace, span));
        closed.chain(open.filter(|(_, span)| !span.is_empty()))
    }
}

impl ReadSet {
    pub fn add_key(&self, keyspace: KeyspaceId, key: &[u8]) -> Result<()> {
        let key = ValueRef { bytes: key, block: None }.to_value()?;
        let mut state = self.0.write();
        let keys = &mut state.by_keyspace.entry(keyspace).or_default().keys;
        let table_bytes = 2 * keys.len() * size_of::<Value>();
        keys.try_reserve(1).map_err(|cause| Error::out_of_memory(table_bytes, cause.into()))?;
        keys.insert(key);
        Ok(())
    }

    /// Whether `operation`, which writes to `keyspace`, would conflict with these reads.
    pub(super) fn is_affected_by(&self, keyspace: KeyspaceId, operation: Operation<'_>) -> bool {
        let state = self.0.read();
        let Some(reads) = state.by_keyspace.get(&keyspace) else { return false };
        let (span, has_key) = match operation.kind {
            EntryKind::Put | EntryKind::Delete | EntryKind::BlobPointer => {
                (KeySpan::new(operation.key..=operation.key), reads.keys.contains(operation.key))
            }
            EntryKind::DeleteRange => {
                let span = KeySpan::from_encoded(operation.key, operation.value);
                let has_key = reads.keys.iter().any(|key| span.contains(key));
                (span, has_key)
            }
        };
        has_key || reads.find_overlapping_span(&span).is_some()
    }

    /// Fails if a keyspace that was read has been dropped.
    pub(super) fn check_keyspaces(&self, state: &ReadState) -> Result<()> {
        self.0
            .read()
            .by_keyspace
            .keys()
            .try_for_each(|&keyspace| state.get_tree(keyspace).map(drop))
    }

    /// Whether `state` has a write after `since` that affects these reads. It reads no table whose
    /// writes are all older.
    pub(super) fn has_conflict(&self, state: &ReadState, since: SequenceNumber) -> Result<bool> {
        let reads = self.0.read();
        for (&keyspace, KeyspaceReads { keys, .. }) in &reads.by_keyspace {
            let mut view = ReadView::new(state, keyspace, SequenceNumber::ALL_WRITES)?;
            view.newer_than = Some(since);
            let has_range_tombstones =
                state.iter_memtables().any(|memtable| memtable.has_range_tombstones())
                    || state.get_tree(keyspace)?.compute_totals().range_tombstones > 0;
            for key in keys {
                let newest = view.find_newest_version(
                    view.hash_key(key),
                    Prediction::default(),
                    &mut ReadStats::default(),
                    |_, entry, _| Ok(entry.sequence),
                )?;
                if newest > Some(since) {
                    return Ok(true);
                }
                if has_range_tombstones
                    && has_range_tombstone_after(state, keyspace, &KeySpan::new(key..=key), since)?
                {
                    return Ok(true);
                }
            }
        }
        for (keyspace, span) in reads.iter_spans() {
            if has_range_tombstone_after(state, keyspace, span, since)?
                || has_entry_after(state, keyspace, span, since)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn has_entry_after(
    state: &ReadState,
    keyspace: KeyspaceId,
    span: &KeySpan,
    since: SequenceNumber,
) -> Result<bool> {
    let bounds = Some(Arc::new(span.clone()));
    let mut sources = IteratorSources::new(keyspace, &bounds, None);
    sources.add_read_state(state, SequenceNumber::ALL_WRITES, &Default::default())?;
    sources.children.retain(|child| child.source.max_sequence > since);
    sources.range_tombstones = RangeTombstoneAggregator::default();
    let mut entries = sources.into_merging_iterator(SequenceNumber::ALL_WRITES);
    entries.seek(Some(&span.start), Direction::Forward)?;
    while let Some(entry) = entries.get_entry().filter(|entry| !span.ends_before(entry.key)) {
        if entry.sequence > since {
            return Ok(true);
        }
        entries.advance()?;
    }
    Ok(false)
}

fn has_range_tombstone_after(
    state: &ReadState,
    keyspace: KeyspaceId,
    span: &KeySpan,
    since: SequenceNumber,
) -> Result<bool> {
    for memtable in state.iter_memtables() {
        if let Some(set) = memtable.get_range_tombstones(keyspace)?
            && set.has_overlap_after(span, since)?
        {
            return Ok(true);
        }
    }
    for run in &state.get_tree(keyspace)?.runs {
        if run.max_sequence <= since || run.get_files_with_range_tombstones().is_empty() {
            continue;
        }
        for file in run.get_overlapping_files(span).iter().filter(|file| file.max_sequence > since)
        {
            if let Some(set) = file.load_range_tombstones()?
                && set.has_overlap_after(&span.intersect(&file.span), since)?
            {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
