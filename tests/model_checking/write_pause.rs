//! The write pause.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU64;

use crate::write_lock::WriteLock;
use crate::{check_model, spawn_with};

struct Pipeline {
    write_lock: WriteLock<()>,
    /// Incremented by a relaxed load and a relaxed store, so an increment is lost unless the code
    /// under test both excludes and orders the others.
    update_count: AtomicU64,
}

impl Pipeline {
    fn new() -> Arc<Self> {
        Arc::new(Self { write_lock: WriteLock::new(()), update_count: AtomicU64::new(0) })
    }

    /// Returns the previous count.
    fn increment_count(&self) -> u64 {
        let count = self.update_count.load(Relaxed);
        self.update_count.store(count + 1, Relaxed);
        count
    }

    /// Acquires the lock as `CommitPipeline::acquire_writer` does, which releases the pause before
    /// it writes.
    fn commit_write(&self) -> u64 {
        let mut guard = self.write_lock.lock();
        if self.write_lock.is_paused() {
            drop(guard);
            let _pause = self.write_lock.pause_writes();
            guard = self.write_lock.lock();
        }
        let count = self.increment_count();
        drop(guard);
        count
    }

    fn update_during_pause(&self) -> u64 {
        let _pause = self.write_lock.pause_writes();
        self.increment_count()
    }
}

/// Runs each of `updates` on its own thread, and asserts that each saw all the earlier ones.
fn check_serialized<const COUNT: usize>(
    max_preemptions: usize,
    updates: [fn(&Pipeline) -> u64; COUNT],
) {
    check_model(max_preemptions, move || {
        let pipeline = Pipeline::new();
        let threads = updates.map(|update| spawn_with(&pipeline, update));
        let mut counts = threads.map(|thread| thread.join().unwrap());
        counts.sort_unstable();
        assert_eq!(counts, std::array::from_fn(|index| index as u64));
    });
}

#[test]
fn a_pause_excludes_a_writer() {
    check_serialized(5, [Pipeline::update_during_pause, Pipeline::commit_write]);
}

#[test]
fn a_pause_excludes_two_writers() {
    let (pause, write) = (Pipeline::update_during_pause, Pipeline::commit_write);
    check_serialized(2, [pause, write, write]);
}

#[test]
fn the_end_of_one_pause_does_not_admit_a_writer_during_the_next() {
    let (pause, write) = (Pipeline::update_during_pause, Pipeline::commit_write);
    check_serialized(2, [pause, pause, write]);
}
