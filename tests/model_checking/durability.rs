//! Group commit. A lost wakeup fails any of these tests, because `loom` reports a deadlock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::{AtomicBool, AtomicU64};

use crate::base::key::SequenceNumber;
use crate::group_commit::{GroupCommit, SyncableLog};
use crate::util::error::{Error, Result};
use crate::util::sync::Mutex;
use crate::{check_model, spawn_with};

/// Accesses are relaxed, so they are ordered only by the code under test.
struct Log {
    /// The last sequence number appended.
    written_sequence: AtomicU64,
    synced_sequence: AtomicU64,
    is_syncing: AtomicBool,
    is_marked_failed: AtomicBool,
    /// As in a WAL, every sync after a failed one fails too.
    is_sync_failing: bool,
}

impl Log {
    fn new(is_sync_failing: bool) -> Arc<Self> {
        Arc::new(Self {
            written_sequence: AtomicU64::new(0),
            synced_sequence: AtomicU64::new(0),
            is_syncing: AtomicBool::new(false),
            is_marked_failed: AtomicBool::new(false),
            is_sync_failing,
        })
    }

    fn assert_synced(&self, sequence: SequenceNumber) {
        assert!(self.synced_sequence.load(Relaxed) >= sequence.0, "{sequence:?} is not durable");
    }
}

impl SyncableLog for Log {
    fn sync(&self) -> Result<()> {
        assert!(!self.is_syncing.swap(true, Relaxed), "two threads sync at once");
        if !self.is_sync_failing {
            self.synced_sequence.store(self.written_sequence.load(Relaxed), Relaxed);
        }
        self.is_syncing.swap(false, Relaxed);
        if self.is_sync_failing { Err(Error::SyncFailed) } else { Ok(()) }
    }

    fn mark_failed(&self) {
        self.is_marked_failed.store(true, Relaxed);
    }
}

struct Pipeline {
    /// The write lock, with the active WAL and the last sequence number.
    writer: Mutex<(Arc<Log>, SequenceNumber)>,
    group_commit: GroupCommit<Log>,
}

impl Pipeline {
    fn new(log: Arc<Log>) -> Arc<Self> {
        let group_commit = GroupCommit::new(SequenceNumber::ZERO);
        group_commit.add_log(log.clone());
        Arc::new(Self { writer: Mutex::new((log, SequenceNumber::ZERO)), group_commit })
    }

    fn append_write(&self) -> (Arc<Log>, SequenceNumber) {
        let mut writer = self.writer.lock();
        let (log, last_sequence) = &mut *writer;
        last_sequence.0 += 1;
        log.written_sequence.store(last_sequence.0, Relaxed);
        self.group_commit.record_append(*last_sequence);
        writer.clone()
    }

    /// Asserts that the write is durable if it succeeds.
    fn commit_write(&self) -> Result<()> {
        let (log, sequence) = self.append_write();
        self.group_commit.sync_through(sequence)?;
        log.assert_synced(sequence);
        Ok(())
    }

    fn rotate_log(&self, log: Arc<Log>) {
        let mut writer = self.writer.lock();
        self.group_commit.add_log(log.clone());
        writer.0 = log;
    }
}

fn commit_three_writes_concurrently(pipeline: &Arc<Pipeline>) -> [Result<()>; 3] {
    let [first, second] = [(); 2].map(|()| spawn_with(pipeline, Pipeline::commit_write));
    [pipeline.commit_write(), first.join().unwrap(), second.join().unwrap()]
}

#[test]
fn every_concurrent_commit_returns_and_is_durable_by_then() {
    check_model(2, || {
        let results = commit_three_writes_concurrently(&Pipeline::new(Log::new(false)));
        assert_eq!(results, [const { Ok(()) }; 3]);
    });
}

#[test]
fn a_sync_that_waits_for_the_previous_writers_starts_without_those_that_never_return() {
    check_model(3, || {
        let pipeline = Pipeline::new(Log::new(false));
        let other_writer =
            spawn_with(&pipeline, |pipeline| pipeline.commit_write().and(pipeline.commit_write()));
        (0..3).for_each(|_| assert_eq!(pipeline.commit_write(), Ok(())));
        assert_eq!(other_writer.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_failed_sync_gives_an_error_to_every_waiter() {
    check_model(2, || {
        let log = Log::new(true);
        let results = commit_three_writes_concurrently(&Pipeline::new(log.clone()));
        assert_eq!(results, [const { Err(Error::SyncFailed) }; 3]);
        assert!(log.is_marked_failed.load(Relaxed));
    });
}

#[test]
fn a_commit_after_a_rotation_is_durable_with_the_writes_in_the_previous_log() {
    check_model(3, || {
        let pipeline = Pipeline::new(Log::new(false));
        let background = spawn_with(&pipeline, Pipeline::commit_write);
        let (previous_log, sequence) = pipeline.append_write();
        pipeline.rotate_log(Log::new(false));
        assert_eq!(pipeline.commit_write(), Ok(()));
        previous_log.assert_synced(sequence);
        assert_eq!(background.join().unwrap(), Ok(()));
    });
}

#[test]
fn sync_all_does_not_rely_on_a_sync_that_started_before_it() {
    check_model(4, || {
        let pipeline = Pipeline::new(Log::new(false));
        let other_writer = spawn_with(&pipeline, Pipeline::commit_write);
        let (log, sequence) = pipeline.append_write();
        assert_eq!(pipeline.group_commit.sync_all(), Ok(()));
        log.assert_synced(sequence);
        assert_eq!(other_writer.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_flush_beside_a_failing_background_sync_makes_the_write_durable() {
    check_model(4, || {
        let failing_log = Log::new(true);
        let pipeline = Pipeline::new(failing_log.clone());
        let (_, sequence) = pipeline.append_write();
        let background =
            spawn_with(&pipeline, |pipeline| pipeline.group_commit.sync_in_background());
        pipeline.rotate_log(Log::new(false));
        pipeline.group_commit.record_flush(sequence, |log| log.is_sync_failing);
        assert_eq!(pipeline.group_commit.sync_through(sequence), Ok(()));
        background.join().unwrap();
        assert_eq!(pipeline.commit_write(), Ok(()));
    });
}

#[test]
fn a_commit_beside_a_close_is_durable_or_fails() {
    check_model(2, || {
        let pipeline = Pipeline::new(Log::new(false));
        let writers = [(); 2].map(|()| spawn_with(&pipeline, Pipeline::commit_write));
        pipeline.group_commit.close();
        for writer in writers {
            let result = writer.join().unwrap();
            assert!(matches!(result, Ok(()) | Err(Error::Closed)), "{result:?}");
        }
    });
}
