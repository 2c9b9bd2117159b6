//! The memtables and the version that a read needs (RocksDB's `SuperVersion`).

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::base::key::{KeyspaceId, SequenceNumber};
use crate::base::visibility::{PublishedState, VisibleSequence};
use crate::blob::BlobPointer;
use crate::fs::FileNumber;
use crate::memtable::{EmptyRangeCache, Memtable, MemtableWriter};
use crate::table::TableContext;
use crate::util::error::{Error, ErrorKind, Result};
use crate::version::{Tree, Version};

/// With this many immutable memtables, the next rotation waits for a flush.
pub(super) const MAX_IMMUTABLE_MEMTABLES: usize = 2;

/// Immutable, except that the active memtable grows. It is replaced on each rotation and each
/// version edit. While a reader holds it, its memtables and table files stay alive.
#[derive(Clone)]
pub(crate) struct ReadState {
    pub active: Arc<Memtable>,
    /// Every write in the active memtable has a greater sequence number than this.
    pub(super) active_base_sequence: SequenceNumber,
    /// The memtables that await their flush, newest first.
    pub(super) immutables: Vec<ImmutableMemtable>,
    pub version: Version,
    pub(super) empty_ranges: Arc<EmptyRangeCache>,
    pub(super) table_context: Arc<TableContext>,
    /// All states of a database share it, so its reference count is the number of live states.
    liveness_token: Arc<()>,
}

/// The large values of one memtable, by ascending sequence number, with their positions in its WAL.
pub(super) type LoggedValues = Vec<(SequenceNumber, BlobPointer)>;

#[derive(Clone)]
pub(super) struct ImmutableMemtable {
    pub memtable: Arc<Memtable>,
    /// The WAL after this memtable's WAL. Flushing this memtable makes all earlier WALs obsolete.
    pub next_log: FileNumber,
    pub last_sequence: SequenceNumber,
    pub logged_values: Arc<LoggedValues>,
}

impl ReadState {
    /// A state whose one memtable is a copy of this state's writes to `keyspace`.
    pub(super) fn isolate_memtables(&self, keyspace: KeyspaceId) -> Result<Self> {
        let mut memtables: Vec<&Memtable> =
            self.iter_memtables().map(|memtable| &**memtable).collect();
        memtables.reverse();
        let active = MemtableWriter::copy_keyspace(&memtables, keyspace, self.version.hash_seed)?
            .get_memtable()
            .clone();
        let empty_ranges =
            Arc::new(EmptyRangeCache::new(active.clone(), self.version.last_sequence));
        let active_base_sequence = SequenceNumber::ZERO;
        Ok(Self {
            active,
            active_base_sequence,
            immutables: Vec::new(),
            empty_ranges,
            ..self.clone()
        })
    }

    /// A state with the same memtables, in which only `tree` has tables.
    pub(super) fn isolate_tree(&self, tree: Arc<Tree>) -> Self {
        Self { version: self.version.isolate_tree(tree), ..self.clone() }
    }

    /// The active memtable has age 0.
    #[inline]
    pub fn get_memtable(&self, age: usize) -> &Memtable {
        if age == 0 { &self.active } else { &self.immutables[age - 1].memtable }
    }

    /// Newest first.
    #[inline]
    pub fn iter_memtables(&self) -> impl Iterator<Item = &Arc<Memtable>> {
        std::iter::once(&self.active)
            .chain(self.immutables.iter().map(|immutable| &immutable.memtable))
    }

    #[inline]
    pub fn get_tree(&self, keyspace: KeyspaceId) -> Result<&Arc<Tree>> {
        self.version.get_tree(keyspace).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "the keyspace was dropped, or is another database's")
        })
    }
}

/// The current [`ReadState`]. Loading it takes no lock.
pub(super) struct SharedReadState {
    published: PublishedState<ReadState>,
    update_lock: Mutex<()>,
    /// Whether any writer may have to be delayed. It saves each put from loading the state.
    has_backlog: AtomicBool,
    /// That of the current version, for the same reason.
    smallest_blob_size: AtomicUsize,
}

impl Deref for SharedReadState {
    type Target = PublishedState<ReadState>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.published
    }
}

impl SharedReadState {
    /// `active` holds the writes after those of `version`, up to `last_sequence`.
    pub fn new(
        active: Arc<Memtable>,
        version: Version,
        last_sequence: SequenceNumber,
        table_context: Arc<TableContext>,
    ) -> Self {
        let has_backlog = AtomicBool::new(version.backlogged_tree_count > 0);
        let smallest_blob_size = AtomicUsize::new(version.smallest_blob_size);
        let empty_ranges = Arc::new(EmptyRangeCache::new(active.clone(), version.last_sequence));
        let liveness_token = Arc::default();
        let is_empty = active.get_size_bytes() == 0;
        let state = ReadState {
            active,
            active_base_sequence: if is_empty { last_sequence } else { SequenceNumber::ZERO },
            immutables: Vec::new(),
            version,
            empty_ranges,
            table_context,
            liveness_token,
        };
        let published = PublishedState::new(state, Arc::new(VisibleSequence::new(last_sequence)));
        Self { published, update_lock: Mutex::default(), has_backlog, smallest_blob_size }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.has_backlog.load(Ordering::Relaxed)
    }

    /// False if no keyspace would store a value of `value_len` bytes in a blob file.
    #[inline]
    pub fn may_be_blob(&self, value_len: usize) -> bool {
        value_len >= self.smallest_blob_size.load(Ordering::Relaxed)
    }

    /// Whether an iterator or a snapshot holds a state.
    pub fn has_outstanding_readers(&self) -> bool {
        let current = arc_swap::Guard::into_inner(self.load());
        Arc::strong_count(&current) > 2 || Arc::strong_count(&current.liveness_token) > 1
    }

    /// Makes the active memtable, whose writes end at `last_sequence`, immutable.
    pub fn rotate_memtable(
        &self,
        active: Arc<Memtable>,
        next_log: FileNumber,
        last_sequence: SequenceNumber,
        logged_values: LoggedValues,
    ) {
        let logged_values = Arc::new(logged_values);
        self.update_state(|state| {
            state.empty_ranges = Arc::new(EmptyRangeCache::new(active.clone(), last_sequence));
            state.active_base_sequence = last_sequence;
            let memtable = std::mem::replace(&mut state.active, active);
            state
                .immutables
                .insert(0, ImmutableMemtable { memtable, next_log, last_sequence, logged_values });
        });
    }

    /// Installs `version` and removes the memtables that it covers, atomically.
    /// `VersionSet::log_and_apply` calls it, through the listener that `Engine::open` registers.
    pub fn install_version(&self, version: &Version) {
        self.update_state(|state| {
            state.immutables.retain(|immutable| immutable.next_log > version.log_number);
            // A bulk load is the only write that bypasses the memtable.
            if version.last_sequence > state.empty_ranges.get_base_sequence() {
                state.empty_ranges =
                    Arc::new(EmptyRangeCache::new(state.active.clone(), version.last_sequence));
            }
            state.version = version.clone();
        });
    }

    fn update_state(&self, update: impl FnOnce(&mut ReadState)) {
        let guard = self.update_lock.lock();
        let mut state = ReadState::clone(&self.load());
        update(&mut state);
        let has_backlog = state.version.backlogged_tree_count > 0
            || state.immutables.len() >= MAX_IMMUTABLE_MEMTABLES;
        self.has_backlog.store(has_backlog, Ordering::Relaxed);
        self.smallest_blob_size.store(state.version.smallest_blob_size, Ordering::Relaxed);
        let previous = self.published.replace(state);
        // Freeing a memtable is slow, and a rotation must not wait for it.
        drop(guard);
        drop(previous);
    }
}
