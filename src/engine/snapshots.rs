//! Snapshots. The [`SnapshotList`] makes compaction keep the versions that they see. This module
//! also keeps a dropped keyspace readable for the snapshots that were taken before the drop.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Engine, ReadState, ReadTarget};
use crate::base::key::{KeyspaceId, SequenceNumber};
use crate::util::error::Result;
use crate::version::{KeyspaceDescriptor, SnapshotList, Tree};

/// While it lives, the database stays readable as of `sequence`.
pub(crate) struct SnapshotGuard {
    pub engine: Arc<Engine>,
    pub sequence: SequenceNumber,
    /// `None` in a forked child, where the snapshot is not registered and every read fails.
    epoch: Option<Arc<KeyspaceEpoch>>,
}

/// Shared by the snapshots that were taken while the same keyspaces existed.
struct KeyspaceEpoch {
    /// Keyspaces with greater ids were created later.
    last_keyspace: KeyspaceId,
    /// The last state of each keyspace that has been dropped since.
    dropped_keyspaces: Mutex<HashMap<KeyspaceId, Arc<ReadState>>>,
}

pub(super) struct SnapshotRegistry {
    pub list: Arc<SnapshotList>,
    epochs: Mutex<Epochs>,
}

struct Epochs {
    current: Arc<KeyspaceEpoch>,
    earlier: Vec<Weak<KeyspaceEpoch>>,
}

impl KeyspaceEpoch {
    fn new(last_keyspace: KeyspaceId) -> Arc<Self> {
        Arc::new(Self { last_keyspace, dropped_keyspaces: Mutex::default() })
    }
}

impl SnapshotRegistry {
    pub fn new(list: Arc<SnapshotList>, last_keyspace: KeyspaceId) -> Self {
        let epochs = Epochs { current: KeyspaceEpoch::new(last_keyspace), earlier: Vec::new() };
        Self { list, epochs: Mutex::new(epochs) }
    }

    /// Called before a keyspace is created, and after one is dropped.
    pub fn start_epoch(&self, last_keyspace: KeyspaceId) {
        let mut epochs = self.epochs.lock();
        let previous = std::mem::replace(&mut epochs.current, KeyspaceEpoch::new(last_keyspace));
        if Arc::strong_count(&previous) > 1 {
            // Pruning only before the vector grows keeps the amortized cost constant.
            if epochs.earlier.len() == epochs.earlier.capacity() {
                epochs.earlier.retain(|epoch| epoch.strong_count() > 0);
            }
            epochs.earlier.push(Arc::downgrade(&previous));
        }
    }

    /// Called before `keyspace` is dropped, while writes are paused. The snapshots that can see it
    /// retain its tables and its entries in the memtables.
    pub fn retain_keyspace(&self, state: &ReadState, keyspace: KeyspaceId) -> Result<()> {
        let mut retained = state.isolate_tree(state.get_tree(keyspace)?.clone());
        // With no snapshot, only one that is taken during the drop could retain the whole memtables.
        if !self.list.is_empty() {
            retained = retained.isolate_memtables(keyspace)?;
        }
        let retained = Arc::new(retained);
        let epochs = self.epochs.lock();
        for epoch in epochs.earlier.iter().filter_map(Weak::upgrade).chain([epochs.current.clone()])
        {
            if keyspace <= epoch.last_keyspace {
                epoch.dropped_keyspaces.lock().insert(keyspace, retained.clone());
            }
        }
        Ok(())
    }
}

impl SnapshotGuard {
    pub fn new(engine: &Arc<Engine>) -> Self {
        if engine.get_directory().is_inherited() {
            return Self { engine: engine.clone(), sequence: SequenceNumber::ZERO, epoch: None };
        }
        let epochs = engine.snapshots.epochs.lock();
        let sequence = engine.snapshots.list.acquire_snapshot();
        Self { engine: engine.clone(), sequence, epoch: Some(epochs.current.clone()) }
    }

    #[inline]
    pub fn get_target(&self, keyspace: KeyspaceId) -> ReadTarget<'_> {
        ReadTarget { engine: &self.engine, keyspace, snapshot: Some(self) }
    }

    /// The state in which to read `keyspace`, which `current` does not have. `None` if the keyspace
    /// was dropped before the snapshot was taken, or never existed.
    #[cold]
    pub(super) fn find_dropped_keyspace(
        &self,
        keyspace: KeyspaceId,
        current: &ReadState,
    ) -> Option<Arc<ReadState>> {
        let epoch = self.epoch.as_ref()?;
        if epoch.last_keyspace < keyspace && keyspace <= current.version.last_keyspace {
            // It was created after the snapshot, which sees none of its writes.
            let keyspace = KeyspaceDescriptor { id: keyspace, ..KeyspaceDescriptor::default() };
            return Some(Arc::new(current.isolate_tree(Arc::new(Tree::new(keyspace, Vec::new())))));
        }
        epoch.dropped_keyspaces.lock().get(&keyspace).cloned()
    }
}

impl Drop for SnapshotGuard {
    fn drop(&mut self) {
        if self.engine.get_directory().is_inherited() {
            // The locks that the destructors take may be held by threads of the parent process.
            std::mem::forget(self.epoch.take());
        } else {
            self.engine.snapshots.list.release_snapshot(self.sequence);
        }
    }
}
