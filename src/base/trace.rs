//! Tracing a get. The read path reports to an [`Observer`]: an ordinary get's only counts, and
//! compiles to nothing more, while `explain`'s also keeps each step.

use crate::base::key::EntryKind;
use crate::base::statistics::ReadStats;
use crate::base::value::Value;

/// What one get did, from [`Db::explain`](crate::Db::explain).
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Explanation {
    /// In the order that they were taken.
    pub steps: Vec<Step>,
    /// The answer.
    pub value: Option<Value>,
    /// What it added to the database's counters.
    pub cost: ReadStats,
}

/// One step of a get. Those after [`Table`](Step::Table) are about that table.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(tag = "step", rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Step {
    /// A memtable was searched.
    Memtable {
        /// The result of the search.
        found: Finding,
    },
    /// A table's key range was checked.
    Table {
        /// The table's file name.
        file: String,
        /// Its level.
        level: u8,
        /// Its first key.
        smallest: Value,
        /// Its last key.
        largest: Value,
        /// If false, the key is outside that range and the table is skipped.
        is_in_range: bool,
    },
    /// The table's Bloom filter was probed.
    Filter {
        /// The key's bits, in the order of its probes.
        bits: Vec<ProbedBit>,
        /// False if any of them is clear, and then nothing is read.
        may_contain: bool,
    },
    /// A data block was read.
    Block {
        /// The block's byte offset in the file.
        offset: u64,
        /// Its stored size.
        size: u64,
        /// Whether it came from the block cache.
        is_cached: bool,
    },
    /// The table's search ended.
    Searched {
        /// The result of the search.
        found: Finding,
        /// Whether the filter said "maybe" for a key that the table lacks.
        is_false_positive: bool,
    },
    /// A range deletion hides the value that was found.
    RangeDeleted,
    /// The table's binary fuse filter was probed, instead of a [`Filter`](Step::Filter).
    FuseFilter {
        /// The key's three slots.
        slots: [ProbedSlot; 3],
        /// The key's fingerprint.
        fingerprint: u16,
        /// False unless the XOR of the slots equals the fingerprint, and then nothing is read.
        may_contain: bool,
    },
    /// The entry that was found is a pointer, and its value was read from a blob file.
    Blob {
        /// The blob file's name.
        file: String,
        /// The value's byte offset in the file.
        offset: u64,
        /// Its stored size.
        size: u64,
        /// Whether it came from the block cache.
        is_cached: bool,
    },
}

/// What a memtable or table has for a key.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Finding {
    /// No version that the reader can see, so the get goes on.
    Nothing,
    /// A value.
    Value,
    /// A deletion, which ends the get.
    Tombstone,
}

impl From<Option<EntryKind>> for Finding {
    fn from(kind: Option<EntryKind>) -> Self {
        kind.map_or(
            Self::Nothing,
            |kind| {
                if kind.has_value() { Self::Value } else { Self::Tombstone }
            },
        )
    }
}

/// One bit that a filter tested.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct ProbedBit {
    /// Its number within the filter.
    pub position: u64,
    /// Whether it is 1.
    pub is_set: bool,
}

/// The values that a binary fuse filter compares for one item. It may contain the item if the
/// XOR of the slots' values equals the fingerprint.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct FuseProbe {
    /// The item's slots, in increasing order.
    pub slots: [ProbedSlot; 3],
    /// The item's fingerprint, which is never 0.
    pub fingerprint: u16,
}

/// One slot that a binary fuse filter read.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct ProbedSlot {
    /// Its index within the filter.
    pub position: u64,
    /// Its 8 or 16 bits.
    pub value: u16,
}

pub(crate) trait Observer {
    fn get_stats_mut(&mut self) -> &mut ReadStats;

    /// Calls `steps` only if this observer keeps a trace.
    #[inline(always)]
    fn record_steps<I: IntoIterator<Item = Step>>(&mut self, _steps: impl FnOnce() -> I) {}

    /// Records `filter_result`, which is `None` without a filter. Returns whether to search the table.
    #[inline(always)]
    fn record_filter_probe(
        &mut self,
        filter_result: Option<bool>,
        describe_probe: impl FnOnce() -> Option<Step>,
    ) -> bool {
        let stats = self.get_stats_mut();
        stats.runs_probed += 1;
        stats.filters_probed += u64::from(filter_result.is_some());
        stats.filter_rejections += u64::from(filter_result == Some(false));
        self.record_steps(describe_probe);
        filter_result != Some(false)
    }

    #[inline(always)]
    fn record_block_read(&mut self, offset: u64, size: u64, is_cached: bool) {
        let stats = self.get_stats_mut();
        stats.blocks_read += 1;
        stats.bytes_read += size;
        stats.cache_hits += u64::from(is_cached);
        self.record_steps(|| [Step::Block { offset, size, is_cached }]);
    }

    /// `has_key` if the table has any version of the key, seen by this reader or not.
    #[inline(always)]
    fn record_table_search(&mut self, has_filter: bool, has_key: bool, found: Option<EntryKind>) {
        let is_false_positive = has_filter && !has_key;
        self.get_stats_mut().wasted_searches += u64::from(!has_key);
        self.get_stats_mut().false_positives += u64::from(is_false_positive);
        self.record_steps(|| [Step::Searched { found: found.into(), is_false_positive }]);
    }
}

impl Observer for ReadStats {
    #[inline(always)]
    fn get_stats_mut(&mut self) -> &mut ReadStats {
        self
    }
}

impl Observer for Explanation {
    fn get_stats_mut(&mut self) -> &mut ReadStats {
        &mut self.cost
    }

    fn record_steps<I: IntoIterator<Item = Step>>(&mut self, steps: impl FnOnce() -> I) {
        self.steps.extend(steps());
    }
}
