//! Reads beside writes, rotations, flushes, compactions and bulk loads.
//!
//! [`Database`] calls [`PublishedState`] and [`VisibleSequence`] in the order in which the engine
//! does. An entry is a key and a sequence number; the sequence number also serves as its value.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU64;

use crate::base::key::SequenceNumber;
use crate::util::sync::Mutex;
use crate::visibility::{PublishedState, VisibleSequence};
use crate::{check_model, spawn_with};

const KEY_COUNT: usize = 2;
const MAX_SEQUENCE: usize = 3;

#[derive(Clone, Copy)]
struct Entry {
    key: usize,
    sequence: u64,
}

/// Slot `sequence - 1` holds `key + 1`, or 0 if it is empty. Accesses are relaxed, so an insert is
/// certain to be seen only through the orderings under test.
struct Memtable([AtomicU64; MAX_SEQUENCE]);

impl Memtable {
    fn new() -> Arc<Self> {
        Arc::new(Self(std::array::from_fn(|_| AtomicU64::new(0))))
    }

    fn list_entries(&self, read_sequence: u64) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (sequence, slot) in (1..=read_sequence).zip(&self.0) {
            if let Some(key) = slot.load(Relaxed).checked_sub(1) {
                entries.push(Entry { key: key as usize, sequence });
            }
        }
        entries
    }
}

#[derive(Clone)]
struct ReadState {
    active: Arc<Memtable>,
    immutable: Option<Arc<Memtable>>,
    table_entries: Vec<Entry>,
}

impl ReadState {
    /// The newest version of each key at `read_sequence`, or 0 for a key that has none.
    fn read_keys(&self, SequenceNumber(read_sequence): SequenceNumber) -> [u64; KEY_COUNT] {
        let mut entries = self.table_entries.clone();
        for memtable in self.immutable.iter().chain([&self.active]) {
            entries.extend(memtable.list_entries(read_sequence));
        }
        let mut versions = [0; KEY_COUNT];
        for Entry { key, sequence } in entries {
            if sequence <= read_sequence {
                versions[key] = versions[key].max(sequence);
            }
        }
        versions
    }
}

struct Database {
    published: PublishedState<ReadState>,
    update_lock: Mutex<()>,
}

impl Database {
    fn new() -> Arc<Self> {
        let state =
            ReadState { active: Memtable::new(), immutable: None, table_entries: Vec::new() };
        let visible_sequence = Arc::new(VisibleSequence::new(SequenceNumber::ZERO));
        let published = PublishedState::new(state, visible_sequence);
        Arc::new(Self { published, update_lock: Mutex::new(()) })
    }

    fn insert_entry(&self, key: usize, sequence: u64) {
        self.published.load().active.0[sequence as usize - 1].store(key as u64 + 1, Relaxed);
    }

    fn publish(&self, sequence: u64) {
        self.published.visible_sequence.publish(SequenceNumber(sequence));
    }

    fn publish_last(&self, sequence: u64) {
        self.published.visible_sequence.publish_last(SequenceNumber(sequence));
    }

    fn put_key(&self, key: usize, sequence: u64) {
        self.insert_entry(key, sequence);
        self.publish_last(sequence);
    }

    fn update_state(&self, update: impl FnOnce(&mut ReadState)) {
        let _guard = self.update_lock.lock();
        let mut state = ReadState::clone(&self.published.load());
        update(&mut state);
        self.published.replace(state);
    }

    fn rotate_memtable(&self) {
        self.update_state(|state| {
            state.immutable = Some(std::mem::replace(&mut state.active, Memtable::new()));
        });
    }

    fn flush_memtable(&self, last_sequence: u64) {
        self.update_state(|state| {
            let immutable = state.immutable.take().unwrap();
            state.table_entries.extend(immutable.list_entries(last_sequence));
        });
        self.publish(last_sequence);
    }

    /// Drops each version that a newer visible version in the tables hides.
    fn compact_tables(&self) {
        let SequenceNumber(latest) = self.published.visible_sequence.load();
        self.update_state(|state| {
            let inputs = state.table_entries.clone();
            state.table_entries.retain(|entry| {
                let newer_sequences = entry.sequence + 1..=latest;
                !inputs.iter().any(|other| {
                    other.key == entry.key && newer_sequences.contains(&other.sequence)
                })
            });
        });
    }

    fn ingest_key(&self, key: usize, sequence: u64) {
        self.update_state(|state| state.table_entries.push(Entry { key, sequence }));
        self.publish(sequence);
    }

    fn get_key(&self, key: usize) -> u64 {
        let (state, read_sequence) = self.published.load_for_one_key();
        state.read_keys(read_sequence)[key]
    }

    /// Asserts that a scan returns `history[n]`, where `n` is the scan's sequence number.
    fn assert_scan_matches(&self, history: &[[u64; KEY_COUNT]]) {
        let (state, read_sequence) = self.published.load_consistent();
        let expected = history[read_sequence.0 as usize];
        assert_eq!(state.read_keys(read_sequence), expected, "at {read_sequence:?}");
    }
}

#[test]
fn a_reader_sees_a_whole_published_batch_and_no_unpublished_insert() {
    for publish in [Database::publish_last, Database::publish] {
        check_model(4, move || {
            let database = Database::new();
            let writer = spawn_with(&database, move |database| {
                database.insert_entry(0, 1);
                database.insert_entry(1, 2);
                publish(database, 2);
                database.insert_entry(0, 3);
            });
            let reader = spawn_with(&database, |database| {
                let (state, read_sequence) = database.published.load_consistent();
                let versions = state.read_keys(read_sequence);
                assert!(versions == [0, 0] || versions == [1, 2], "read {versions:?}");
            });
            writer.join().unwrap();
            reader.join().unwrap();
            assert_eq!([database.get_key(0), database.get_key(1)], [1, 2]);
        });
    }
}

#[test]
fn a_get_beside_a_rotation_a_flush_and_a_compaction_finds_a_version() {
    check_model(3, || {
        let database = Database::new();
        database.put_key(0, 1);
        let reader = spawn_with(&database, |database| {
            let first = database.get_key(0);
            assert_ne!(first, 0, "the key is missing");
            assert!(database.get_key(0) >= first, "the second get returned an older version");
        });
        database.put_key(0, 2);
        database.rotate_memtable();
        database.flush_memtable(2);
        database.compact_tables();
        reader.join().unwrap();
        assert_eq!(database.published.load().table_entries.len(), 1);
    });
}

#[test]
fn a_scan_beside_a_writer_and_background_jobs_has_every_write_up_to_its_sequence_number() {
    check_model(2, || {
        let database = Database::new();
        database.put_key(0, 1);
        let reader = spawn_with(&database, |database| {
            database.assert_scan_matches(&[[0, 0], [1, 0], [2, 0], [2, 3]]);
        });
        database.put_key(0, 2);
        database.rotate_memtable();
        let background = spawn_with(&database, |database| {
            database.flush_memtable(2);
            database.compact_tables();
        });
        database.put_key(1, 3);
        background.join().unwrap();
        reader.join().unwrap();
    });
}

#[test]
fn a_scan_never_sees_a_write_without_the_earlier_bulk_load() {
    check_model(2, || {
        let database = Database::new();
        let reader = spawn_with(&database, |database| {
            database.assert_scan_matches(&[[0, 0], [1, 0], [1, 2]]);
        });
        // The load replaces the state and keeps the memtable that takes the next write.
        database.ingest_key(0, 1);
        database.put_key(1, 2);
        reader.join().unwrap();
    });
}

#[test]
fn the_visible_sequence_number_never_decreases_when_a_flush_publishes_beside_a_writer() {
    check_model(4, || {
        let visible = Arc::new(VisibleSequence::new(SequenceNumber(1)));
        let flush = spawn_with(&visible, |visible| visible.publish(SequenceNumber(1)));
        let reader = spawn_with(&visible, |visible| {
            let first = visible.load();
            assert!(visible.load() >= first);
        });
        visible.publish_last(SequenceNumber(2));
        flush.join().unwrap();
        reader.join().unwrap();
        assert_eq!(visible.load(), SequenceNumber(2));
    });
}

#[test]
fn writers_that_publish_out_of_order_after_a_shared_sync_leave_both_writes_visible() {
    check_model(4, || {
        let database = Database::new();
        database.insert_entry(0, 1);
        let first_writer = spawn_with(&database, |database| {
            database.publish(1);
            database.assert_scan_matches(&[[0, 0], [1, 0], [1, 2]]);
        });
        database.insert_entry(1, 2);
        database.publish(2);
        first_writer.join().unwrap();
        assert_eq!([database.get_key(0), database.get_key(1)], [1, 2]);
    });
}
