//! Runs compaction jobs, several at once (LevelDB's `MaybeScheduleCompaction` and
//! `BackgroundCompaction`, which run one).
//!
//! Each compaction in progress holds a [`Reservation`](super::selection::Reservation), and a new one starts only if it overlaps
//! none. Between two jobs a compaction waits in the list, so a more urgent one can go first. Any
//! thread can run a job: a background worker, a stalled writer, or a caller of `Db::step`. The lock
//! is held neither during a job nor while the picker runs.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::blob_picker::{MANUAL_GARBAGE_FRACTION, compute_excess_garbage_bytes, is_collectable};
use super::picker::Picker;
use super::scheduler_state::State;
use super::{CompactionPlan, InputSelection, OutputContext, WriteLoad};
use crate::base::key::{KeyspaceId, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::base::statistics::BackgroundStatistics;
use crate::fs::FileNumber;
use crate::options::settings::Compaction;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::unwind::catch_panic;
use crate::version::{
    FileMetadata, LEVEL0_SLOWDOWN_TRIGGER, LEVEL0_STOP_TRIGGER, SnapshotList, Tree, VersionSet,
};

/// The picker examines a tree again each time gets have wasted this many more searches in it.
const WASTED_SEARCHES_PER_PICK: u64 = 64;

pub(crate) struct CompactionScheduler {
    versions: Arc<VersionSet>,
    snapshots: Arc<SnapshotList>,
    statistics: Arc<BackgroundStatistics>,
    /// Its cancellation flag also stops the scheduler.
    output: OutputContext,
    max_compaction_count: usize,
    /// Whether the write load was busy during this tick, and during the previous one.
    is_busy: [AtomicBool; 2],
    /// Whether blob files held more garbage than an idle database allows, at the last check.
    has_excess_garbage: AtomicBool,
    state: Mutex<State>,
    /// Signaled whenever `State::change_count` increases.
    state_changed: Condvar,
}

impl CompactionScheduler {
    pub fn new(
        versions: Arc<VersionSet>,
        snapshots: Arc<SnapshotList>,
        statistics: Arc<BackgroundStatistics>,
        output: OutputContext,
        max_compaction_count: usize,
    ) -> Self {
        let mut state = State::new(output.table_cache.get_hash_seed().0);
        for tree in versions.get_current().iter_trees().filter(|tree| !tree.runs.is_empty()) {
            state.candidates.push(tree.keyspace.id, tree.get_level0_backlog());
        }
        let (is_busy, has_excess_garbage, state_changed) = Default::default();
        let state = Mutex::new(state);
        Self {
            versions,
            snapshots,
            statistics,
            output,
            max_compaction_count,
            is_busy,
            has_excess_garbage,
            state,
            state_changed,
        }
    }

    /// Called after an edit has changed the trees of `keyspaces`.
    pub fn notify_changed(&self, keyspaces: impl IntoIterator<Item = KeyspaceId>) {
        let mut state = self.state.lock();
        keyspaces.into_iter().for_each(|keyspace| self.enqueue_keyspace(&mut state, keyspace));
        self.signal_change(&mut state);
    }

    /// Called after gets have searched `count` tables of `tree` without finding their keys. It never
    /// blocks. The picker runs at the first tick at which the write load is idle.
    #[inline(never)]
    pub fn record_wasted_searches(&self, tree: &Tree, count: u64) {
        // Only leveled compaction spends writes on reads, and one run leaves nothing to merge.
        if tree.keyspace.settings.compaction == Compaction::Leveled
            && tree.runs.len() > 1
            && tree.add_wasted_searches(count) % WASTED_SEARCHES_PER_PICK + count
                >= WASTED_SEARCHES_PER_PICK
            && let Some(mut state) = self.state.try_lock()
        {
            state.candidates.defer_until_idle(tree.keyspace.id);
        }
    }

    /// Called after an edit has removed pointers into these blob files. Other keyspaces may share them.
    pub fn notify_blob_garbage(&self, blob_files: BTreeSet<FileNumber>) {
        let (version, mut keyspaces) = (self.versions.get_current(), BTreeSet::<KeyspaceId>::new());
        let changed_usages = blob_files.iter().filter_map(|&number| version.blob_files.get(number));
        if let Some(error) = changed_usages.clone().find_map(|usage| usage.file.corruption.get()) {
            self.statistics.0.lock().last_error = Some(error.clone());
        }
        // When the database first exceeds its limit, the garbage in any other file may be due too.
        let has_excess = compute_excess_garbage_bytes(&version, WriteLoad::Idle) > 0;
        let is_excess_new =
            !self.has_excess_garbage.swap(has_excess, Ordering::Relaxed) && has_excess;
        for usage in changed_usages.chain(version.blob_files.iter().take_while(|_| is_excess_new)) {
            if is_collectable(usage, WriteLoad::Idle.get_min_garbage_fraction()) {
                keyspaces.extend(&*usage.file.keyspaces.lock());
            }
        }
        if !keyspaces.is_empty() {
            self.notify_changed(keyspaces);
        }
    }

    pub fn record_busy(&self) {
        self.is_busy[0].store(true, Ordering::Relaxed);
    }

    pub fn get_write_load(&self) -> WriteLoad {
        let is_busy = self.is_busy.iter().any(|tick| tick.load(Ordering::Relaxed));
        if is_busy { WriteLoad::Busy } else { WriteLoad::Idle }
    }

    /// Called once a second.
    pub fn tick(&self) {
        self.is_busy[1].store(self.is_busy[0].swap(false, Ordering::Relaxed), Ordering::Relaxed);
        let mut state = self.state.lock();
        state.candidates.advance_retries(1);
        self.signal_change(&mut state);
    }

    /// Runs the most urgent job on this thread. Returns whether there was one.
    pub fn select_and_run_job(&self, load: WriteLoad) -> Result<bool> {
        let mut state = self.state.lock();
        match self.select_job(&mut state, load) {
            Some(id) => self.run_job_and_requeue(&mut state, id).map(|()| true),
            None => Ok(false),
        }
    }

    /// The loop of a background thread. It runs one job before it checks for a stop, so that even
    /// a process that opens the database for a single write merges its small tables.
    pub fn run_worker(&self) {
        loop {
            let change_count = self.state.lock().change_count;
            let result = catch_panic("compact", self.get_path(), || {
                self.select_and_run_job(self.get_write_load())
            });
            let has_run_job = result.unwrap_or_else(|error| {
                if !self.is_stopped() {
                    self.statistics.record_error(error);
                }
                false
            });
            let mut state = self.state.lock();
            while !has_run_job && state.change_count == change_count && !self.is_stopped() {
                self.state_changed.wait(&mut state);
            }
            if self.is_stopped() {
                return;
            }
        }
    }

    /// Runs or waits for jobs until an idle database would have none left. Returns whether any ran.
    pub fn run_until_idle(&self) -> Result<bool> {
        let (mut state, mut has_run_job) = (self.state.lock(), false);
        state.candidates.advance_retries(u64::MAX);
        loop {
            self.check_running()?;
            if let Some(id) = self.select_job(&mut state, WriteLoad::Idle) {
                self.run_job_and_requeue(&mut state, id)?;
            } else if state.compactions.is_empty() && state.picking.is_empty() {
                return Ok(has_run_job);
            } else {
                self.state_changed.wait(&mut state);
            }
            has_run_job = true;
        }
    }

    /// Runs or waits for the jobs of `keyspace` until its level 0 is below the stop trigger.
    pub fn reduce_level0_backlog(&self, keyspace: KeyspaceId) -> Result<()> {
        let is_stalled = || {
            self.get_tree(keyspace)
                .is_some_and(|tree| tree.get_level0_backlog() >= LEVEL0_STOP_TRIGGER)
        };
        let mut state = self.state.lock();
        while is_stalled() {
            self.check_running()?;
            let change_count = state.change_count;
            self.pick_and_reserve_compaction(&mut state, keyspace, WriteLoad::Busy, true);
            // The pick itself counts as one change.
            let has_changed = state.change_count > change_count + 1;
            let version = self.versions.get_current();
            let id = state.choose_compaction(&version, |_, other| other == keyspace);
            drop(version);
            match id.map(|id| self.run_job_and_requeue(&mut state, id)) {
                // The picker now avoids the corrupt table.
                Some(Err(error)) if self.is_known_corruption(keyspace, &error) => {}
                Some(result) => result?,
                None if has_changed => {}
                None if state.is_active_in(keyspace) => self.state_changed.wait(&mut state),
                None => {
                    let tree = self.get_tree(keyspace).unwrap_or_default();
                    let corruption =
                        tree.iter_files().find_map(|file| file.handle.corruption.get());
                    return corruption.cloned().map_or(Ok(()), Err);
                }
            }
        }
        Ok(())
    }

    /// Rewrites `span` of `keyspace` into its last run, on this thread. If that leaves garbage in blob
    /// files, a second pass collects them.
    pub fn compact_range(&self, keyspace: KeyspaceId, span: KeySpan) -> Result<()> {
        self.rewrite_range(keyspace, span.clone(), BTreeSet::new())?;
        let version = self.versions.get_current();
        let runs = version.get_tree(keyspace).into_iter().flat_map(|tree| &tree.runs);
        let mut collected_files =
            FileMetadata::list_blob_files(runs.flat_map(|run| run.get_overlapping_files(&span)));
        collected_files.retain(|&number| {
            version
                .blob_files
                .get(number)
                .is_some_and(|usage| is_collectable(usage, MANUAL_GARBAGE_FRACTION))
        });
        drop(version);
        if collected_files.is_empty() {
            Ok(())
        } else {
            self.rewrite_range(keyspace, span, collected_files)
        }
    }

    fn rewrite_range(
        &self,
        keyspace: KeyspaceId,
        span: KeySpan,
        collected_files: BTreeSet<FileNumber>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        state.manual_requests.push(keyspace);
        while state.is_active_in(keyspace) {
            self.state_changed.wait(&mut state);
        }
        let request_index = state.manual_requests.iter().position(|&other| other == keyspace);
        state.manual_requests.remove(request_index.expect("it was added above"));
        // The tree is valid between jobs, so the waiting compactions can be abandoned.
        state.compactions.retain(|compaction| compaction.keyspace != keyspace);
        self.enqueue_keyspace(&mut state, keyspace);
        self.signal_change(&mut state);

        let plan = self.get_tree(keyspace).and_then(|tree| {
            let selection = InputSelection::to_last_run(&tree, 0, span)?.with_all_rewritten();
            CompactionPlan::new(
                &selection,
                self.output.sizes,
                self.snapshots.get_smallest_snapshot(),
            )
        });
        let Some(mut plan) = plan else { return Ok(()) };
        (plan.collected_files, plan.applies_blob_settings) = (collected_files, true);
        let id = state.add_compaction(plan, true);
        while state.compactions.iter().any(|compaction| compaction.id == id) {
            self.check_running().inspect_err(|_| self.remove_compaction(&mut state, id))?;
            self.run_job_and_requeue(&mut state, id)?;
        }
        Ok(())
    }

    /// Cancels long jobs, and makes the workers exit.
    pub fn stop(&self) {
        self.output.is_cancelled.store(true, Ordering::Relaxed);
        self.signal_change(&mut self.state.lock());
    }

    /// After [`stop`](Self::stop): waits for the running jobs, and abandons all compactions.
    pub fn drain(&self) {
        let mut state = self.state.lock();
        while !state.picking.is_empty()
            || state.compactions.iter().any(|compaction| !compaction.is_schedulable())
        {
            self.state_changed.wait(&mut state);
        }
        state.compactions.clear();
    }

    pub fn get_cancellation_flag(&self) -> &Arc<AtomicBool> {
        &self.output.is_cancelled
    }

    fn get_path(&self) -> &Path {
        self.output.table_cache.get_directory().path()
    }

    fn is_stopped(&self) -> bool {
        self.output.is_cancelled.load(Ordering::Relaxed)
    }

    fn check_running(&self) -> Result<()> {
        if self.is_stopped() { Err(Error::closed()) } else { Ok(()) }
    }

    fn get_tree(&self, keyspace: KeyspaceId) -> Option<Arc<Tree>> {
        self.versions.get_current().get_tree(keyspace).cloned()
    }

    fn enqueue_keyspace(&self, state: &mut State, keyspace: KeyspaceId) {
        if let Some(tree) = self.get_tree(keyspace) {
            state.candidates.push(keyspace, tree.get_level0_backlog());
        }
    }

    fn signal_change(&self, state: &mut State) {
        state.change_count += 1;
        self.state_changed.notify_all();
    }

    /// Starts compactions up to the limit, and returns the one whose job should run next.
    fn select_job(&self, state: &mut MutexGuard<'_, State>, load: WriteLoad) -> Option<u64> {
        let smallest_snapshot = self.snapshots.get_smallest_snapshot();
        state.candidates.requeue_deferred(load == WriteLoad::Idle, smallest_snapshot);
        loop {
            // A level 0 that is about to delay writes is compacted even beyond the limit.
            let is_at_limit = state.count_automatic() >= self.max_compaction_count;
            let min_level0_run_count = if is_at_limit { LEVEL0_SLOWDOWN_TRIGGER } else { 0 };
            let Some(keyspace) = state.candidates.pop(min_level0_run_count) else { break };
            // A manual compaction requeues its keyspace when it starts.
            if !state.manual_requests.contains(&keyspace) {
                self.pick_and_reserve_compaction(state, keyspace, load, is_at_limit);
            }
        }
        let version = self.versions.get_current();
        state.choose_compaction(&version, |state, keyspace| {
            !state.manual_requests.contains(&keyspace)
        })
    }

    /// Picks and reserves a compaction of `keyspace`, or records what could make one due. Picking
    /// may load tables, so the lock is released meanwhile. The compactions that run meanwhile change
    /// only what they have reserved, which the picker avoids.
    fn pick_and_reserve_compaction(
        &self,
        state: &mut MutexGuard<'_, State>,
        keyspace: KeyspaceId,
        load: WriteLoad,
        is_level0_only: bool,
    ) {
        let version = self.versions.get_current();
        let Some(tree) = version.get_tree(keyspace) else { return };
        if let Some(is_stale) = state.picking.get_mut(&keyspace) {
            *is_stale = true;
            return;
        }
        state.picking.insert(keyspace, false);
        let in_progress =
            state.compactions.iter().filter(|compaction| compaction.keyspace == keyspace);
        let reservations: Vec<_> =
            in_progress.map(|compaction| compaction.reservation.clone()).collect();
        let smallest_snapshot = self.snapshots.get_smallest_snapshot();
        let picker = Picker {
            version: &version,
            tree,
            sizes: self.output.sizes,
            load,
            smallest_snapshot,
            reservations: &reservations,
        };
        let plan = MutexGuard::unlocked(state, || {
            let pick = || {
                Ok(if is_level0_only { picker.pick_for_level0() } else { picker.pick_compaction() })
            };
            catch_panic("compact", self.get_path(), pick)
                .map_err(|error| self.statistics.record_error(error))
        });

        let is_stale = state.picking.remove(&keyspace) == Some(true);
        if let Ok(Some(plan)) = plan {
            state.add_compaction(plan, false);
            self.enqueue_keyspace(state, keyspace);
        } else if is_stale {
            self.enqueue_keyspace(state, keyspace);
        } else if is_level0_only {
            state.candidates.push(keyspace, 0);
        } else {
            if load == WriteLoad::Busy {
                state.candidates.defer_until_idle(keyspace);
            }
            if tree.runs.iter().any(|run| run.max_sequence > smallest_snapshot) {
                state.candidates.defer_until_release(keyspace, smallest_snapshot);
            }
        }
        self.signal_change(state);
    }

    fn remove_compaction(&self, state: &mut State, id: u64) {
        state.compactions.retain(|compaction| compaction.id != id);
        self.signal_change(state);
    }

    /// Runs the next job of compaction `id`, releasing the lock meanwhile. An error abandons the
    /// compaction.
    fn run_job_and_requeue(&self, state: &mut MutexGuard<'_, State>, id: u64) -> Result<()> {
        let compaction = state.compactions.iter_mut().find(|compaction| compaction.id == id);
        let mut plan = compaction.and_then(|c| c.plan.take()).expect("the compaction is waiting");
        let keyspace = plan.keyspace;
        let result = MutexGuard::unlocked(state, || {
            let result =
                catch_panic("compact", self.get_path(), || self.run_and_install_job(&mut plan));
            result.inspect_err(|error| Self::mark_corrupt_table(&plan, error))
        });

        match &result {
            Ok(true) => {
                let compaction =
                    state.compactions.iter_mut().find(|compaction| compaction.id == id);
                let compaction = compaction.expect("only its own job removes a running compaction");
                compaction.reservation = plan.reservation.clone();
                compaction.plan = Some(plan);
                self.signal_change(state);
            }
            Ok(false) | Err(_) => self.remove_compaction(state, id),
        }
        match &result {
            Err(error) if !self.is_known_corruption(keyspace, error) => {
                state.candidates.record_failure(keyspace);
            }
            _ => {
                state.candidates.record_success(keyspace);
                self.enqueue_keyspace(state, keyspace);
            }
        }
        result.map(drop)
    }

    /// Runs and installs one job. Returns whether the compaction has more jobs.
    fn run_and_install_job(&self, plan: &mut CompactionPlan) -> Result<bool> {
        let start = Instant::now();
        self.versions.ensure_manifest_current()?;
        let Some(tree) = self.get_tree(plan.keyspace) else { return Ok(false) };
        // A stripe is the sequence numbers between two adjacent snapshots. Tables can span all.
        let snapshots = self.snapshots.get_stripes(SequenceNumber::ZERO);
        let blob_files = plan.list_next_blob_files(self.output.sizes);
        let edit = plan.run_next_job(&tree, &snapshots, &self.output)?;
        drop(tree);
        let bytes = edit.compute_created_bytes(|_| true);
        self.versions.log_and_apply(edit)?;
        self.notify_blob_garbage(blob_files);
        self.versions.remove_obsolete_files();

        let mut totals = self.statistics.0.lock();
        totals.compactions += u64::from(plan.is_finished());
        totals.bytes_compacted += bytes;
        drop(totals);
        let level = plan.get_output_run().level;
        tracing::info!(level, bytes, elapsed = ?start.elapsed(), "compaction job finished");
        Ok(!plan.is_finished())
    }

    fn mark_corrupt_table(plan: &CompactionPlan, error: &Error) {
        let mut inputs = plan.iter_rewritten_files();
        if error.kind() == ErrorKind::Corruption
            && let Some(file) = inputs.find(|file| error.path() == Some(&file.handle.get_path()))
        {
            file.handle.corruption.get_or_init(|| error.clone());
        }
    }

    /// Whether `error` is about a table that has been marked as corrupt.
    fn is_known_corruption(&self, keyspace: KeyspaceId, error: &Error) -> bool {
        let tree = self.get_tree(keyspace).unwrap_or_default();
        let mut marked = tree.iter_files().filter_map(|file| file.handle.corruption.get());
        error.kind() == ErrorKind::Corruption && marked.any(|known| known.path() == error.path())
    }
}
