//! Merging runs (LevelDB's `PickCompaction` and `DoCompactionWork`).
//!
//! 1. [`picker`] selects the input tables, from one tree alone.
//! 2. [`plan`] decides which of them to drop unread, to move, or to rewrite.
//! 3. [`job`] carries out the plan in jobs of bounded size, in key order. Each returns a version edit.
//! 4. In a job, [`compaction_iterator`] drops the versions that no reader needs, and
//!    [`output_writer`] writes the rest. A flush is this step alone, with a memtable as the input.
//! 5. [`scheduler`] runs the jobs, several at once, and installs their edits.

mod blob_output;
mod blob_picker;
mod candidate_queue;
mod compaction_iterator;
mod filter_bits_allocator;
mod job;
mod output_writer;
mod picker;
mod plan;
mod rate_limiter;
mod scheduler;
mod scheduler_state;
mod selection;
mod sorted_run_writer;

pub(crate) use blob_output::BlobInput;
#[cfg(any(test, feature = "lab"))]
pub(crate) use filter_bits_allocator::EXTRA_MEMORY_FRACTION;
pub(crate) use job::write_level0_run;
pub(crate) use output_writer::OutputContext;
pub(crate) use picker::WriteLoad;
pub(crate) use plan::CompactionPlan;
pub(crate) use rate_limiter::RateLimiter;
pub(crate) use scheduler::CompactionScheduler;
pub(crate) use selection::InputSelection;
pub(crate) use sorted_run_writer::SortedRunWriter;

use crate::options::Options;
use crate::options::tree_parameters::TreeParameters;
use crate::version::FileMetadata;

/// Table, job and level sizes, in uncompressed bytes. All derive from the write buffer's size.
#[derive(Clone, Copy)]
pub(crate) struct TargetSizes {
    write_buffer_bytes: u64,
    parameters: TreeParameters,
}

impl TargetSizes {
    const TABLES_PER_JOB: u64 = 8;
    const MAX_TABLE_BYTES: u64 = 256 << 20;

    pub fn new(options: &Options) -> Self {
        let write_buffer_bytes = options.write_buffer_size as u64;
        Self { write_buffer_bytes, parameters: options.tree_parameters }
    }

    fn get_table_bytes(self) -> u64 {
        match self.parameters.whole_level_flush_keys {
            // Nothing merges part of a run, so small tables would only add files.
            Some(_) => Self::MAX_TABLE_BYTES,
            None => self.write_buffer_bytes.min(Self::MAX_TABLE_BYTES),
        }
    }

    /// A job ends once it has consumed whole input tables of this total size.
    fn get_job_bytes(self) -> u64 {
        Self::TABLES_PER_JOB * self.get_table_bytes()
    }

    /// A small table is merged with its neighbors instead of being moved.
    fn is_small_table(self, file: &FileMetadata) -> bool {
        self.is_small_file(file.totals.raw_bytes)
    }

    fn is_small_file(self, bytes: u64) -> bool {
        bytes < self.get_table_bytes() / 16
    }

    /// For `level` 1 and deeper.
    fn get_level_bytes(self, level: u8) -> u64 {
        let ratio = self.parameters.level_size_ratio.saturating_pow(u32::from(level) - 1);
        (self.parameters.level1_write_buffers * self.write_buffer_bytes).saturating_mul(ratio)
    }
}
