//! Overlapping the cache misses of a point lookup. It changes no result and no counter.
//!
//! The lookup probes the memtables and the filters one after another, and each probe is a cache
//! miss. So `get` first prefetches the active memtable's slot and the filters' lines, and then probes.
//! The lookup starts at the first source that may hold the key. A missing key usually has none.

use super::lookup::ReadView;
use crate::base::key::HashedKey;
use crate::sketch::LineProbe;
use crate::version::{FileMetadata, Run};

/// Older runs than these are left to the lookup.
const MAX_PREDICTED_RUNS: usize = 12;

/// What is known about a key before its lookup starts. The default is nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Prediction {
    /// The memtables and runs of a lesser age do not hold the key.
    pub first_age: usize,
    /// The number of those runs whose filters rejected it.
    pub rejection_count: u64,
    /// In the run of age `first_age`, the first block that could hold the key. Only `get_many`
    /// sets it.
    pub block_index: Option<usize>,
}

/// A probe of one run for one key, which has prefetched its filter's memory.
#[derive(Clone, Copy)]
pub(super) enum RunProbe<'a> {
    /// No table's entries span the key.
    OutOfRange,
    CacheLine(LineProbe<'a>),
    /// The table has another filter policy, or is not loaded. [`is_rejected_by_filter`] finishes it.
    Deferred(&'a FileMetadata),
}

impl<'a> RunProbe<'a> {
    /// It loads no table, since the lookup may never need that one.
    #[inline(always)]
    pub fn start_probe(run: &'a Run, key: HashedKey<'_>) -> Self {
        let Some(file) = run.find_entry_file(key.bytes) else { return Self::OutOfRange };
        match file.handle.get_loaded().and_then(|table| table.filter.start_probe(key)) {
            Some(probe) => Self::CacheLine(probe),
            None => Self::Deferred(file),
        }
    }
}

impl ReadView<'_> {
    /// Probes the memtables' slots and the runs' filters, up to the first that may hold `key`.
    #[inline(always)]
    pub fn predict_lookup(&self, key: HashedKey<'_>) -> Prediction {
        self.prefetch_memtable(key);
        let mut probes = [RunProbe::OutOfRange; MAX_PREDICTED_RUNS];
        let probes = &mut probes[..self.runs.len().min(MAX_PREDICTED_RUNS)];
        for (run, probe) in self.runs.iter().zip(&mut *probes) {
            *probe = RunProbe::start_probe(run, key);
        }

        let mut prediction = Prediction::default();
        if self.may_be_in_memtables(key) {
            return prediction;
        }
        prediction.first_age = self.get_memtable_count();
        for probe in probes {
            match *probe {
                RunProbe::OutOfRange => {}
                // The first run whose filter may contain the key ends the prediction.
                RunProbe::CacheLine(probe) if probe.finish_probe() => break,
                RunProbe::Deferred(file) if !is_rejected_by_filter(file, key.bytes, key.hash) => {
                    break;
                }
                RunProbe::CacheLine(_) | RunProbe::Deferred(_) => prediction.rejection_count += 1,
            }
            prediction.first_age += 1;
        }
        prediction
    }

    /// Whether `prediction` leaves nothing to search.
    #[inline(always)]
    pub fn excludes_all_sources(&self, prediction: Prediction) -> bool {
        prediction.first_age == self.get_memtable_count() + self.runs.len()
    }

    #[inline(always)]
    pub fn prefetch_memtable(&self, key: HashedKey<'_>) {
        if self.is_active_memtable_visible() {
            self.state.active.prefetch(self.keyspace, key);
        }
    }

    #[inline(always)]
    pub fn may_be_in_memtables(&self, key: HashedKey<'_>) -> bool {
        let Self { state, keyspace, .. } = *self;
        (self.is_active_memtable_visible() && state.active.may_contain(keyspace, key))
            || state
                .immutables
                .iter()
                .any(|immutable| immutable.memtable.may_contain(keyspace, key))
    }

    /// False if it has no write that this view sees, so that probing it would waste a cache miss.
    #[inline(always)]
    fn is_active_memtable_visible(&self) -> bool {
        self.read_sequence > self.state.active_base_sequence
    }
}

/// Whether `file` is loaded and its filter rejects the key. A `HashedKey` parameter would make the
/// caller store the key in memory.
#[inline(never)]
pub(super) fn is_rejected_by_filter(file: &FileMetadata, bytes: &[u8], hash: u64) -> bool {
    let table = file.handle.get_loaded();
    table.is_some_and(|table| table.filter.may_contain(HashedKey { bytes, hash }) == Some(false))
}
