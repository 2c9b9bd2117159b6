//! The costs that may grow linearly, each with its reason. All others must be constant.

use super::Counter::{self, *};
use super::fixture::Dimension::{self, *};
use super::{Case, Storage};

pub(super) struct LinearCost {
    pub reason: &'static str,
    operations: &'static [&'static [&'static str]],
    dimensions: &'static [&'static [Dimension]],
    /// `None` for both.
    storage: Option<Storage>,
    /// Whether the cost is amortized, so that the second call must be constant.
    is_first_call_only: bool,
    counters: &'static [Counter],
}

impl LinearCost {
    pub fn matches_case(&self, case: Case) -> bool {
        self.operations.iter().any(|group| group.contains(&case.operation))
            && self.dimensions.iter().any(|group| group.contains(&case.dimension))
            && self.storage.is_none_or(|storage| storage == case.storage)
            && (case.call_index == 0 || !self.is_first_call_only)
            && self.counters.contains(&case.counter)
    }
}

const GETS: &[&str] = &["get", "get_many", "contains_key", "compare_and_swap", "explain"];
const SCANS: &[&str] =
    &["range", "range reverse", "prefix", "prefix reverse", "range after writes", "transaction"];
const OLD_SCANS: &[&str] = &["snapshot range", "snapshot range reverse", "old transaction commit"];

const POINT_ENTRIES: &[Dimension] =
    &[OldVersions, KeysNewerThanReader, Tombstones, TombstonesInTargetRange];
const RANGE_TOMBSTONES: &[Dimension] =
    &[DisjointRangeTombstones, NestedRangeTombstones, RangeTombstonesNewerThanReader];

const HEAP: &[Counter] = &[Allocations, AllocatedBytes];
const HEAP_AND_BYTES: &[Counter] = &[Allocations, AllocatedBytes, FileBytes];
const HEAP_AND_IO: &[Counter] = &[Allocations, AllocatedBytes, FileBytes, FileOperations];

pub(super) const LINEAR_COSTS: &[LinearCost] = &[
    // The operation's own input or output is linear.
    LinearCost {
        reason: "a flush writes the whole memtable, which all keyspaces share",
        operations: &[&["flush", "bulk_load", "compact_range", "close"]],
        dimensions: &[&[Keyspaces], POINT_ENTRIES, RANGE_TOMBSTONES],
        storage: Some(Storage::Memtable),
        is_first_call_only: true,
        counters: HEAP_AND_IO,
    },
    LinearCost {
        reason: "a checkpoint writes the memtable as tables",
        operations: &[&["checkpoint"]],
        dimensions: &[POINT_ENTRIES, RANGE_TOMBSTONES],
        storage: Some(Storage::Memtable),
        is_first_call_only: false,
        counters: HEAP_AND_BYTES,
    },
    LinearCost {
        reason: "a checkpoint links every table and blob file, and an open lists every file",
        operations: &[&["checkpoint", "open"]],
        dimensions: &[&[Keyspaces, Tables, TablesInOtherKeyspace, BlobFiles]],
        storage: None,
        is_first_call_only: false,
        counters: HEAP_AND_IO,
    },
    LinearCost {
        reason: "the result describes every table of the keyspace",
        operations: &[&["layout", "explain"]],
        dimensions: &[&[Tables]],
        storage: None,
        is_first_call_only: false,
        counters: HEAP,
    },
    LinearCost {
        reason: "a compaction rewrites whole tables, and these entries share one with the range",
        operations: &[&["compact_range"]],
        dimensions: &[POINT_ENTRIES, RANGE_TOMBSTONES, &[BlobFiles]],
        storage: None,
        is_first_call_only: false,
        counters: HEAP_AND_BYTES,
    },
    LinearCost {
        reason: "a scan decodes whole blocks, and N pointers are too few to fill the range's block",
        operations: &[&["snapshot range", "snapshot range reverse"]],
        dimensions: &[&[BlobFiles]],
        storage: None,
        is_first_call_only: false,
        counters: &[EntriesSkipped],
    },
    // The first call does work that later calls reuse.
    LinearCost {
        reason: "an open decodes the edits since the manifest log rolled over, up to 8 KiB here",
        operations: &[&["open"]],
        dimensions: &[&[SnapshotsOfDistinctKeyspaceSets]],
        storage: Some(Storage::Flushed),
        is_first_call_only: true,
        counters: &[Allocations],
    },
    LinearCost {
        reason: "the first scan sorts the memtable's new entries",
        operations: &[SCANS, OLD_SCANS, &["cursor"]],
        dimensions: &[&[Keyspaces], POINT_ENTRIES],
        storage: Some(Storage::Memtable),
        is_first_call_only: true,
        counters: HEAP,
    },
    LinearCost {
        reason: "the first read indexes the range tombstones of a memtable or a table",
        operations: &[GETS, SCANS, OLD_SCANS, &["cursor", "snapshot get"]],
        dimensions: &[RANGE_TOMBSTONES],
        storage: None,
        is_first_call_only: true,
        counters: HEAP,
    },
    LinearCost {
        reason: "the first scan skips each tombstone in its range, and caches the range as empty",
        operations: &[SCANS],
        dimensions: &[&[TombstonesInTargetRange]],
        storage: None,
        is_first_call_only: true,
        counters: &[EntriesSkipped, FileBytes],
    },
    LinearCost {
        reason: "the first estimate merges the key sketches of the tables and the memtable",
        operations: &[&["estimate_stored_keys", "stats"]],
        dimensions: &[&[Keyspaces, Tables]],
        storage: None,
        is_first_call_only: true,
        counters: HEAP,
    },
];
