//! `get_many` (RocksDB's `MultiGet`): the point lookup, preceded by prefetching.
//!
//! It takes each step for many keys before the next, so that their cache misses and device reads
//! overlap:
//!
//! 1. Prefetch each key's memtable slot and its line of every run's filter, as `get` does.
//! 2. Probe the memtables, and then the filters run by run, until a source may hold the key.
//! 3. If that source is a table, search its index, and start reading the block.
//! 4. Do the lookups, which omit the probes and the index searches already done.
//! 5. Read the values that are in blob files, whose reads the lookups have started.

use super::ReadTarget;
use super::lookup::{FoundValue, ReadView};
use super::prediction::{Prediction, RunProbe, is_rejected_by_filter};
use crate::base::key::HashedKey;
use crate::base::statistics::ReadStats;
use crate::base::value::ValueRef;
use crate::sketch::LineProbe;
use crate::table::Table;
use crate::util::allocation::allocate_items;
use crate::util::error::Result;
use crate::version::{BlobAccess, ReadPurpose, Run};

/// The device reads of a group overlap.
const KEYS_PER_GROUP: usize = 128;
/// Steps 1 to 3 take up to this many keys at a time, which is about as many cache misses as a core
/// overlaps. A false positive's block is then fetched while the next batch is probed.
const MAX_KEYS_PER_BATCH: usize = 32;
/// How many lookups ahead blocks are prefetched. A block takes about sixteen cache lines.
const BLOCK_PREFETCH_DISTANCE: usize = 3;

/// A subset of a batch: bit `i` is set if it has key `i`.
type KeyMask = u64;

/// The probes of one run for a batch.
#[derive(Clone)]
struct RunProbes<'a> {
    lines: [LineProbe<'a>; MAX_KEYS_PER_BATCH],
    /// The keys of [`RunProbe::OutOfRange`] and [`RunProbe::Deferred`], which have no line.
    out_of_range_keys: KeyMask,
    deferred_keys: KeyMask,
}

/// A key that some source may hold.
struct Lookup<'a> {
    key: HashedKey<'a>,
    /// The index of its value among those of its group.
    value_index: usize,
    prediction: Prediction,
    /// If that source is a loaded table, the table and the leaf of its index for the key.
    leaf: Option<(&'a Table, usize)>,
}

/// Steps 1 to 3.
struct BatchProber<'a> {
    view: ReadView<'a>,
    keys: Vec<HashedKey<'a>>,
    /// One for each run.
    probes: Vec<RunProbes<'a>>,
    lookups: Vec<Lookup<'a>>,
}

impl ReadTarget<'_> {
    /// Gets all `keys` from one view.
    pub fn get_many<T>(
        self,
        keys: &[impl AsRef<[u8]>],
        read: impl Fn(ValueRef<'_>) -> Result<T>,
    ) -> Result<Vec<Option<T>>> {
        let (state, read_sequence) = self.load_consistent_state()?;
        let view = ReadView::new(&state, self.keyspace, read_sequence)?;
        let mut values = allocate_items(keys.len())?;
        values.resize_with(keys.len(), || None);
        let (mut prober, mut unread_values) = (BatchProber::new(view), Vec::new());
        for (keys, values) in keys.chunks(KEYS_PER_GROUP).zip(values.chunks_mut(KEYS_PER_GROUP)) {
            let mut cost = ReadStats::default();
            // A short last batch would have too little work to overlap with its cache misses.
            let batch_len = keys.len().div_ceil(keys.len().div_ceil(MAX_KEYS_PER_BATCH));
            for (batch_index, batch) in keys.chunks(batch_len).enumerate() {
                prober.hash_keys(batch);
                prober.probe_batch(batch_index * batch_len, &mut cost);
            }
            for (index, lookup) in prober.lookups.iter().enumerate() {
                if let Some(upcoming) = prober.lookups.get(index + BLOCK_PREFETCH_DISTANCE) {
                    upcoming.prefetch_block();
                }
                match view.find_stored_value(lookup.key, lookup.prediction, &mut cost, &read)? {
                    None => {}
                    Some(FoundValue::Read(value)) => values[lookup.value_index] = Some(value),
                    Some(FoundValue::Unread(pointer, file)) => {
                        file.issue_readahead(&pointer);
                        unread_values.push((lookup.value_index, pointer, file));
                    }
                }
            }
            for (value_index, pointer, file) in unread_values.drain(..) {
                let access = BlobAccess::new(&state.version, ReadPurpose::Get, true);
                values[value_index] =
                    Some(read(file.read_value(&pointer, access, &mut cost)?.as_value_ref())?);
            }
            self.record_cost(&state, &cost);
            prober.lookups.clear();
        }
        Ok(values)
    }
}

impl<'a> BatchProber<'a> {
    fn new(view: ReadView<'a>) -> Self {
        let probes =
            RunProbes { lines: [LineProbe::NEGATIVE; _], out_of_range_keys: 0, deferred_keys: 0 };
        Self { view, keys: Vec::new(), probes: vec![probes; view.runs.len()], lookups: Vec::new() }
    }

    #[inline]
    fn hash_keys(&mut self, batch: &'a [impl AsRef<[u8]>]) {
        let view = self.view;
        self.keys.clear();
        self.keys.extend(batch.iter().map(|key| {
            let key = view.hash_key(key.as_ref());
            view.prefetch_memtable(key);
            key
        }));
    }

    /// Adds the keys that need a lookup to `self.lookups`, and counts the gets of the others.
    fn probe_batch(&mut self, first_value_index: usize, cost: &mut ReadStats) {
        let Self { view, keys, probes, lookups } = self;
        // The oldest run's filter is the largest, so its lines need the most time to arrive.
        for (run, probes) in view.runs.iter().zip(&mut *probes).rev() {
            probes.start_probes(run, keys);
        }

        let first_lookup_index = lookups.len();
        let mut pending_keys: KeyMask = 0;
        let mut add_lookup = |index: usize, first_age, run: Option<&'a Run>| {
            let (key, value_index) = (keys[index], first_value_index + index);
            let leaf = run.and_then(|run| run.prefetch_index_leaf(key.bytes));
            let prediction = Prediction { first_age, ..Prediction::default() };
            lookups.push(Lookup { key, value_index, prediction, leaf });
        };
        for (index, &key) in keys.iter().enumerate() {
            if view.may_be_in_memtables(key) {
                add_lookup(index, 0, None);
            } else {
                pending_keys |= 1 << index;
            }
        }
        for (age, (run, probes)) in (view.get_memtable_count()..).zip(view.runs.iter().zip(probes))
        {
            let matching_keys = probes.finish_probes(run, keys, pending_keys);
            iter_indexes(matching_keys).for_each(|index| add_lookup(index, age, Some(run)));
            pending_keys &= !matching_keys;
            cost.add_gets(0, (pending_keys & !probes.out_of_range_keys).count_ones().into());
        }
        cost.add_gets(pending_keys.count_ones().into(), 0);

        for (index, lookup) in lookups.iter_mut().enumerate().skip(first_lookup_index) {
            lookup.predict_block();
            if index < BLOCK_PREFETCH_DISTANCE {
                lookup.prefetch_block();
            }
        }
    }
}

impl<'a> RunProbes<'a> {
    #[inline(never)]
    fn start_probes(&mut self, run: &'a Run, keys: &[HashedKey<'_>]) {
        (self.out_of_range_keys, self.deferred_keys) = (0, 0);
        for (index, (line, &key)) in self.lines.iter_mut().zip(keys).enumerate() {
            match RunProbe::start_probe(run, key) {
                RunProbe::CacheLine(probe) => *line = probe,
                RunProbe::OutOfRange => self.out_of_range_keys |= 1 << index,
                RunProbe::Deferred(_) => self.deferred_keys |= 1 << index,
            }
        }
    }

    /// Those of `pending_keys` that `run` may hold.
    fn finish_probes(&self, run: &Run, keys: &[HashedKey<'_>], pending_keys: KeyMask) -> KeyMask {
        let line_keys = pending_keys & !(self.out_of_range_keys | self.deferred_keys);
        let mut matching_keys = 0;
        if line_keys != 0 {
            matching_keys = LineProbe::finish_batch(&self.lines[..keys.len()]) & line_keys;
        }
        for index in iter_indexes(pending_keys & self.deferred_keys) {
            let HashedKey { bytes, hash } = keys[index];
            if run
                .find_entry_file(bytes)
                .is_some_and(|file| !is_rejected_by_filter(file, bytes, hash))
            {
                matching_keys |= 1 << index;
            }
        }
        matching_keys
    }
}

/// The indexes of the keys in `mask`, in ascending order.
fn iter_indexes(mut mask: KeyMask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = mask.lowest_one()?;
        mask &= mask - 1;
        Some(index as usize)
    })
}

impl Lookup<'_> {
    fn predict_block(&mut self) {
        if let Some((table, leaf_index)) = self.leaf {
            let block_index = table.search_index_leaf(leaf_index, self.key.bytes);
            table.issue_readahead(block_index);
            self.prediction.block_index = Some(block_index);
        }
    }

    fn prefetch_block(&self) {
        if let (Some((table, _)), Some(block_index)) = (self.leaf, self.prediction.block_index) {
            table.prefetch_block(block_index);
        }
    }
}
