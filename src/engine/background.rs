//! When background work happens. One thread flushes and preallocates, one syncs the WAL and calls
//! `tick`, one syncs tables while they are being written, one helps writers to compress long values,
//! and the others run the [`CompactionScheduler`](crate::compaction::CompactionScheduler).
//!
//! The threads only call functions that any thread can call, and time reaches the engine only as
//! calls to `tick`. So [`Engine::step`] can do all the same work deterministically.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Engine;
use super::commit_pipeline::CommitEvents;
use super::read_state::MAX_IMMUTABLE_MEMTABLES;
use crate::base::key::KeyspaceId;
use crate::base::key_range::KeySpan;
use crate::compaction::WriteLoad;
use crate::options::Background;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::unwind::catch_panic;
use crate::version::TableTotals;

const TICK_INTERVAL: Duration = Duration::from_secs(1);
/// A failed flush is retried after one tick, then two, and so on up to this.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(32);
/// An idle memtable is flushed once it has this many tombstones, so that compaction can drop them.
const MIN_TOMBSTONES_TO_FLUSH: u64 = 1024;
/// With fewer, it is flushed if they may free this much and a quarter of the tables.
const MIN_FREED_BYTES_TO_FLUSH: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct BackgroundThreads {
    handles: Mutex<Vec<JoinHandle<()>>>,
    flush_thread: OnceLock<Thread>,
    is_stopping: AtomicBool,
    needs_preallocation: AtomicBool,
}

impl BackgroundThreads {
    fn wake_flush_thread(&self) {
        self.flush_thread.get().inspect(|thread| thread.unpark());
    }

    fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    /// Sleeps until `deadline` however often it is unparked, unless the threads are stopping.
    fn sleep_until(&self, deadline: Instant) {
        while let Some(remaining) = deadline.checked_duration_since(Instant::now())
            && !self.is_stopping()
        {
            thread::park_timeout(remaining);
        }
    }

    /// The scheduler must have been stopped.
    pub fn join_all(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        let handles = std::mem::take(&mut *self.handles.lock());
        handles.iter().for_each(|handle| handle.thread().unpark());
        handles.into_iter().for_each(|handle| drop(handle.join()));
    }
}

impl Engine {
    pub(super) fn start_early_sync_thread(self: &Arc<Self>) -> Result<()> {
        if self.options.background == Background::Threads {
            let thread = self.spawn_thread("sync", Self::run_early_sync_thread)?;
            self.flusher.output.early_syncs.set_thread(thread);
        }
        Ok(())
    }

    pub(super) fn start_other_threads(self: &Arc<Self>) -> Result<()> {
        if self.options.background != Background::Threads {
            return Ok(());
        }
        let flush_thread = self.spawn_thread("flush", Self::run_flush_thread)?;
        self.threads.flush_thread.get_or_init(|| flush_thread);
        for _ in 0..self.options.get_max_background_jobs() {
            self.spawn_thread("compact", |engine| engine.scheduler.run_worker())?;
        }
        if thread::available_parallelism().is_ok_and(|cpu_count| cpu_count.get() > 1) {
            let thread = self.spawn_thread("lz4", Self::run_compression_thread)?;
            self.compression_helper.set_thread(thread);
        }
        self.spawn_thread("clock", Self::run_clock_thread).map(drop)
    }

    fn spawn_thread(self: &Arc<Self>, name: &str, main: fn(&Self)) -> Result<Thread> {
        let engine = self.clone();
        let handle = thread::Builder::new()
            .name(format!("siftdb-{name}"))
            .spawn(move || main(&engine))
            .map_err(|cause| Error::io("start a thread for", self.get_directory().path(), cause))?;
        let thread = handle.thread().clone();
        self.threads.handles.lock().push(handle);
        Ok(thread)
    }

    fn run_flush_thread(&self) {
        let mut retry_delay = TICK_INTERVAL;
        while !self.threads.is_stopping() {
            match catch_panic("flush", self.get_directory().path(), || self.run_flush_work()) {
                _ if self.threads.is_stopping() => return,
                Ok(()) => {
                    retry_delay = TICK_INTERVAL;
                    thread::park();
                }
                Err(error) => {
                    self.statistics.record_error(error);
                    self.threads.sleep_until(Instant::now() + retry_delay);
                    retry_delay = (2 * retry_delay).min(MAX_RETRY_DELAY);
                }
            }
        }
    }

    fn run_early_sync_thread(&self) {
        while !self.threads.is_stopping() {
            if !self.flusher.output.early_syncs.sync_next_file() {
                thread::park();
            }
        }
    }

    fn run_compression_thread(&self) {
        while !self.threads.is_stopping() {
            thread::park();
            while self.compression_helper.run_next_task() {}
        }
    }

    fn run_clock_thread(&self) {
        let mut last_tick = Instant::now();
        loop {
            self.threads.sleep_until(last_tick + TICK_INTERVAL);
            if self.threads.is_stopping() {
                return;
            }
            last_tick = Instant::now();
            self.tick();
        }
    }

    /// The work that is due once a second.
    fn tick(&self) {
        self.commit_pipeline.group_commit.sync_in_background();
        self.threads.wake_flush_thread();
        self.scheduler.tick();
    }

    /// Everything that the flush thread does when it is woken.
    fn run_flush_work(&self) -> Result<()> {
        let preallocator = &self.commit_pipeline.preallocator;
        // A spare memtable takes the place of an immutable one in the memory bound.
        let get_max_spare_count =
            || MAX_IMMUTABLE_MEMTABLES.saturating_sub(self.read_state.load().immutables.len());
        if self.threads.needs_preallocation.swap(false, Ordering::Relaxed) {
            preallocator.prepare_log()?;
            preallocator.prepare_memtable(None, get_max_spare_count);
        } else if self.scheduler.get_write_load() == WriteLoad::Idle {
            preallocator.release_memtables();
        }
        while let Some(oldest) = self.flusher.get_oldest_immutable()
            && !self.threads.is_stopping()
        {
            preallocator.prepare_log()?;
            self.flusher.flush_oldest_before_log(oldest.next_log)?;
            // A rotation may be imminent, so the next memtable and WAL come before the slow removal.
            if self.scheduler.get_write_load() == WriteLoad::Busy {
                preallocator.prepare_memtable(Some(oldest.memtable), get_max_spare_count);
            }
            preallocator.prepare_log()?;
            self.versions.remove_obsolete_files();
        }
        self.versions.remove_obsolete_files();
        if self.should_flush_active(self.scheduler.get_write_load())? {
            self.flush()
        } else {
            Ok(())
        }
    }

    /// Whether the active memtable should be flushed without waiting for it to fill.
    fn should_flush_active(&self, load: WriteLoad) -> Result<bool> {
        let writer = self.commit_pipeline.lock_writer()?;
        let (memtable, tombstone_count) =
            (writer.memtable.get_memtable(), writer.memtable.tombstone_count);
        if writer.needs_wal_replacement()
            || memtable.get_size_bytes() > self.options.write_buffer_size
        {
            return Ok(true);
        }
        let TableTotals { entries, tombstones, raw_bytes, blob_bytes, .. } =
            self.read_state.load().version.totals;
        let stored_bytes = raw_bytes + blob_bytes;
        let freed_bytes =
            tombstone_count.saturating_mul(stored_bytes / (entries - tombstones).max(1));
        let has_garbage = memtable.has_range_tombstones()
            || tombstone_count >= MIN_TOMBSTONES_TO_FLUSH
            || freed_bytes >= MIN_FREED_BYTES_TO_FLUSH.max(stored_bytes / 4);
        Ok(has_garbage && load == WriteLoad::Idle)
    }

    /// The write has been committed, so an error here is recorded and not returned.
    #[cold]
    pub(super) fn schedule_after_commit(&self, events: CommitEvents) {
        let has_threads = self.options.background == Background::Threads;
        if events.has_filled_memtable || has_threads {
            self.scheduler.record_busy();
        }
        if events.is_filling_fast && has_threads {
            self.threads.needs_preallocation.store(true, Ordering::Relaxed);
        }
        self.threads.wake_flush_thread();
        if events.has_filled_memtable && self.options.background == Background::Inline {
            let result = self.should_flush_active(WriteLoad::Busy).and_then(|includes_active| {
                if includes_active {
                    self.flush()
                } else {
                    self.flusher.flush_immutable_memtables()
                }
            });
            result.unwrap_or_else(|error| self.statistics.record_error(error));
            self.run_inline_compactions();
        }
    }

    /// Under [`Background::Inline`], runs the compactions that are due. One keyspace's failure is
    /// recorded, and fails no other keyspace's write.
    pub(super) fn run_inline_compactions(&self) {
        if self.options.background != Background::Inline {
            return;
        }
        loop {
            match self.scheduler.select_and_run_job(WriteLoad::Busy) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => self.statistics.record_error(error),
            }
        }
    }

    /// Flushes the active and immutable memtables.
    pub fn flush(&self) -> Result<()> {
        self.check_writable()?;
        self.commit_pipeline.freeze_memtable()?;
        self.flusher.flush_immutable_memtables()?;
        self.run_inline_compactions();
        Ok(())
    }

    /// Rewrites all that `keyspace` holds of `span` into its last run.
    pub fn compact_range(&self, keyspace: KeyspaceId, span: KeySpan) -> Result<()> {
        self.read_state.load().get_tree(keyspace)?;
        self.flush()?;
        self.scheduler
            .compact_range(keyspace, span)
            .inspect_err(|error| self.record_corruption(error))?;
        self.run_inline_compactions();
        Ok(())
    }

    /// Runs one flush or one compaction job and returns true. If none is due, runs one tick.
    pub fn step(&self) -> Result<bool> {
        self.check_writable()?;
        if let Some(next_log) = self.flusher.get_oldest_immutable().map(|oldest| oldest.next_log) {
            self.commit_pipeline.preallocator.prepare_log()?;
            self.flusher.flush_before_log(next_log)?;
            return Ok(true);
        }
        let result = self.scheduler.select_and_run_job(self.scheduler.get_write_load());
        if result.inspect_err(|error| self.record_corruption(error))? {
            return Ok(true);
        }
        self.tick();
        self.run_flush_work()?;
        Ok(false)
    }

    /// Does the work that an idle database would do in the background, or waits for it.
    pub fn wait_for_compactions(&self) -> Result<()> {
        self.check_open()?;
        if self.options.read_only {
            return Ok(());
        }
        loop {
            self.flusher.flush_immutable_memtables()?;
            if self.should_flush_active(WriteLoad::Idle)? {
                self.flush()?;
            }
            if !self
                .scheduler
                .run_until_idle()
                .inspect_err(|error| self.record_corruption(error))?
            {
                break;
            }
        }
        self.versions.remove_obsolete_files();
        Ok(())
    }

    /// Background compactions avoid a corrupt table from now on, so they will not report it.
    fn record_corruption(&self, error: &Error) {
        if error.kind() == ErrorKind::Corruption {
            self.statistics.record_error(error.clone());
        }
    }
}
