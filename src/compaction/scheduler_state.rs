//! What the scheduler's lock protects: the compactions in progress, and the order of their jobs.

use std::collections::BTreeMap;

use super::CompactionPlan;
use super::candidate_queue::CandidateQueue;
use super::selection::Reservation;
use crate::base::key::KeyspaceId;
use crate::version::{LEVEL0_SLOWDOWN_TRIGGER, Version};

pub(super) struct State {
    pub compactions: Vec<ActiveCompaction>,
    pub candidates: CandidateQueue,
    /// The keyspaces for which a picker is running, each with whether it has changed since.
    pub picking: BTreeMap<KeyspaceId, bool>,
    /// The keyspaces for which a manual compaction is waiting. No background job starts in them.
    pub manual_requests: Vec<KeyspaceId>,
    pub change_count: u64,
    next_id: u64,
    /// Breaks ties between waiting compactions. It is seeded, so `Engine::step` is deterministic.
    rng: fastrand::Rng,
}

pub(super) struct ActiveCompaction {
    pub id: u64,
    pub keyspace: KeyspaceId,
    pub reservation: Reservation,
    /// A manual compaction's caller runs all its jobs.
    is_manual: bool,
    /// `None` while a thread is running one of its jobs.
    pub plan: Option<CompactionPlan>,
}

impl ActiveCompaction {
    /// Whether any thread may run its next job.
    pub fn is_schedulable(&self) -> bool {
        self.plan.is_some() && !self.is_manual
    }

    fn reads_level0(&self) -> bool {
        self.reservation.runs.start().level == 0
    }
}

impl State {
    pub fn new(seed: u64) -> Self {
        let (compactions, candidates, picking, manual_requests) = Default::default();
        let rng = fastrand::Rng::with_seed(seed);
        Self { compactions, candidates, picking, manual_requests, change_count: 0, next_id: 0, rng }
    }

    /// The compactions that count toward the limit, including those being picked.
    pub fn count_automatic(&self) -> usize {
        self.picking.len()
            + self.compactions.iter().filter(|compaction| !compaction.is_manual).count()
    }

    /// Whether a thread is picking or running a compaction of `keyspace`.
    pub fn is_active_in(&self, keyspace: KeyspaceId) -> bool {
        self.picking.contains_key(&keyspace)
            || self
                .compactions
                .iter()
                .any(|other| other.keyspace == keyspace && !other.is_schedulable())
    }

    /// Returns the compaction's id.
    pub fn add_compaction(&mut self, plan: CompactionPlan, is_manual: bool) -> u64 {
        let (id, keyspace, reservation) = (self.next_id, plan.keyspace, plan.reservation.clone());
        let mut others = self.compactions.iter().filter(|other| other.keyspace == keyspace);
        assert!(others.all(|other| !other.reservation.overlaps(&reservation)));
        self.next_id += 1;
        self.compactions.push(ActiveCompaction {
            id,
            keyspace,
            reservation,
            is_manual,
            plan: Some(plan),
        });
        id
    }

    /// The waiting compaction of an eligible keyspace whose job should run next. In order:
    ///
    /// 1. The shortest of those that read a level 0 that is about to delay writes.
    /// 2. Any that reads level 0.
    /// 3. Any other.
    pub fn choose_compaction(
        &mut self,
        version: &Version,
        is_eligible: impl Fn(&Self, KeyspaceId) -> bool,
    ) -> Option<u64> {
        let waiting =
            self.compactions.iter().filter(|c| c.is_schedulable() && is_eligible(self, c.keyspace));
        let (level0, deeper): (Vec<_>, Vec<_>) =
            waiting.partition(|compaction| compaction.reads_level0());
        let urgent = level0.iter().filter(|compaction| {
            version
                .get_tree(compaction.keyspace)
                .is_some_and(|tree| tree.get_level0_backlog() >= LEVEL0_SLOWDOWN_TRIGGER)
        });
        if let Some(shortest) =
            urgent.min_by_key(|c| c.plan.as_ref().map(CompactionPlan::get_remaining_bytes))
        {
            return Some(shortest.id);
        }
        self.rng
            .choice(if level0.is_empty() { deeper } else { level0 })
            .map(|compaction| compaction.id)
    }
}
