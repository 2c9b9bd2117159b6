//! An operation's cost does not grow with state that it does not need.
//!
//! Each of the [`OPERATIONS`] is called twice on a new database with N, and on one with 10N, of each
//! [`Dimension`]. Every [`Counter`] must stay about constant, except where [`LINEAR_COSTS`] gives a
//! reason. A loop that neither allocates, reads nor skips an entry is invisible to these counters.

mod counting_disk;
mod fixture;
mod linear_costs;
mod operations;

use self::counting_disk::count_file_io;
use self::fixture::{Dimension, Fixture, Storage};
use self::linear_costs::LINEAR_COSTS;
use self::operations::{OPERATIONS, Operation};
use crate::allocator::count_allocations;
use crate::support::TestResult;

/// The first call pays for the state that is built on demand, and the second shows that it is kept.
const CALL_COUNT: usize = 2;
const SIZE_RATIO: u64 = 10;
/// Allows logarithmic growth.
const MAX_CONSTANT_COST_RATIO: u64 = 2;
/// Allows `N log N`, and a vector that doubles.
const MAX_LINEAR_COST_RATIO: u64 = 2 * SIZE_RATIO;

const SCENARIOS: &[(Dimension, &[Storage])] = {
    use Dimension::*;
    const BOTH: &[Storage] = &[Storage::Memtable, Storage::Flushed];
    const FLUSHED: &[Storage] = &[Storage::Flushed];
    &[
        (Keyspaces, BOTH),
        (Tables, FLUSHED),
        (TablesInOtherKeyspace, FLUSHED),
        (BlobFiles, FLUSHED),
        (Snapshots, FLUSHED),
        (SnapshotsOfDistinctKeyspaceSets, FLUSHED),
        (Iterators, FLUSHED),
        (OldVersions, BOTH),
        (KeysNewerThanReader, BOTH),
        (Tombstones, BOTH),
        (TombstonesInTargetRange, BOTH),
        (DisjointRangeTombstones, BOTH),
        (NestedRangeTombstones, BOTH),
        (RangeTombstonesNewerThanReader, BOTH),
    ]
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Counter {
    BlocksRead,
    RunsProbed,
    EntriesSkipped,
    FileOperations,
    FileBytes,
    Allocations,
    AllocatedBytes,
}

impl Counter {
    /// The constant that is added to each limit.
    fn get_tolerance(self) -> u64 {
        match self {
            Self::RunsProbed => 1,
            Self::BlocksRead | Self::FileOperations => 4,
            Self::EntriesSkipped | Self::Allocations => 16,
            Self::FileBytes | Self::AllocatedBytes => 2048,
        }
    }
}

/// One counter of one call of an operation.
#[derive(Clone, Copy, Debug)]
struct Case {
    operation: &'static str,
    dimension: Dimension,
    storage: Storage,
    call_index: usize,
    counter: Counter,
}

fn measure_operation(
    operation: &Operation,
    (dimension, storage): (Dimension, Storage),
    size: u64,
) -> TestResult<Vec<(Case, u64)>> {
    let mut fixture = Fixture::build(dimension, storage, size)?;
    let mut costs = Vec::new();
    for call_index in 0..CALL_COUNT {
        (operation.prepare)(&mut fixture, call_index)?;
        let reads_before = fixture.get_read_stats();
        let ((result, allocations), file_io) =
            count_file_io(|| count_allocations(|| (operation.run)(&mut fixture, call_index)));
        let operation = operation.name;
        result.map_err(|error| format!("{operation} with {size} {dimension:?}: {error}"))?;
        let reads = fixture.get_read_stats() - reads_before;
        for (counter, cost) in [
            (Counter::BlocksRead, reads.blocks_read),
            (Counter::RunsProbed, reads.runs_probed),
            (Counter::EntriesSkipped, reads.entries_skipped),
            (Counter::FileOperations, file_io.operation_count),
            (Counter::FileBytes, file_io.bytes),
            (Counter::Allocations, allocations.count),
            (Counter::AllocatedBytes, allocations.bytes),
        ] {
            costs.push((Case { operation, dimension, storage, call_index, counter }, cost));
        }
    }
    Ok(costs)
}

/// The cases whose costs are not constant, each with its costs at N and at 10N.
fn find_growing_costs() -> TestResult<Vec<(Case, u64, u64)>> {
    let mut growing_costs = Vec::new();
    for &(dimension, storages) in SCENARIOS {
        let size = dimension.get_base_size();
        for &storage in storages {
            for operation in OPERATIONS {
                let small = measure_operation(operation, (dimension, storage), size)?;
                let large = measure_operation(operation, (dimension, storage), SIZE_RATIO * size)?;
                for ((case, small), (_, large)) in small.into_iter().zip(large) {
                    if large > MAX_CONSTANT_COST_RATIO * small + case.counter.get_tolerance() {
                        growing_costs.push((case, small, large));
                    }
                }
            }
        }
    }
    Ok(growing_costs)
}

#[test]
fn costs_do_not_grow_with_state_that_the_operation_does_not_need() -> TestResult {
    let growing_costs = find_growing_costs()?;
    let mut failures = Vec::new();
    for &(case, small, large) in &growing_costs {
        let expected = if !LINEAR_COSTS.iter().any(|linear| linear.matches_case(case)) {
            "constant"
        } else if large > MAX_LINEAR_COST_RATIO * small + SIZE_RATIO * case.counter.get_tolerance()
        {
            "linear"
        } else {
            continue;
        };
        failures.push(format!("{case:?}: {small} at N, {large} at 10N, expected {expected}"));
    }
    // An obsolete entry would hide a regression.
    for linear in LINEAR_COSTS {
        if !growing_costs.iter().any(|&(case, ..)| linear.matches_case(case)) {
            failures.push(format!("no cost grows, so remove the entry {:?}", linear.reason));
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    Ok(())
}
