//! Queue workloads against a `BTreeMap`. Scans skip the ranges that earlier scans found empty, so
//! every way of writing into such a range must invalidate it.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use siftdb::{Batch, Compaction, Iter, Keyspace, Snapshot};

use crate::support::{TestResult, key, simulated, stepped, until_total};

const KEY_COUNT: u64 = 1500;
const OPERATIONS_PER_SEED: u64 = 1500;

type Model = BTreeMap<u64, u64>;

struct Queue {
    keyspace: Keyspace,
    model: Model,
    snapshots: Vec<(Snapshot, Model)>,
    /// An iterator that has not been advanced yet, and the contents when it was created.
    idle_iterator: Option<(Iter, Model)>,
}

fn generate_range(rng: &mut Rng) -> Range<u64> {
    let start = if rng.bool() { 0 } else { rng.u64(..KEY_COUNT) };
    start..if rng.bool() { KEY_COUNT } else { rng.u64(start..=KEY_COUNT) }
}

fn encode_range(range: &Range<u64>) -> Range<Vec<u8>> {
    key(range.start)..key(range.end)
}

/// Compares a few entries from either end. Returns the first key index that it read.
fn check_peek(
    mut actual: Iter,
    model: &Model,
    range: Range<u64>,
    rng: &mut Rng,
) -> TestResult<Option<u64>> {
    let (mut expected, mut indexes) = (model.range(range), Vec::new());
    for _ in 0..rng.usize(1..4) {
        let (entry, expected_entry) = if rng.bool() {
            (actual.next(), expected.next())
        } else {
            (actual.next_back(), expected.next_back())
        };
        assert_eq!(
            entry.transpose()?.map(|(key, value)| (key.to_vec(), value.to_vec())),
            expected_entry.map(|(&index, &value)| (key(index), key(value)))
        );
        indexes.extend(expected_entry.map(|(&index, _)| index));
    }
    Ok(indexes.first().copied())
}

impl Queue {
    fn run_operation(&mut self, rng: &mut Rng, value: u64) -> TestResult {
        let Self { keyspace, model, snapshots, idle_iterator } = self;
        let (range, index) = (generate_range(rng), rng.u64(..KEY_COUNT));
        let bounds = encode_range(&range);
        match rng.u32(..200) {
            0..90 => {
                if let Some(popped) = check_peek(keyspace.range(bounds), model, range, rng)? {
                    keyspace.delete(key(popped))?;
                    model.remove(&popped);
                }
            }
            90..110 => {
                keyspace.put(key(index), key(value))?;
                model.insert(index, value);
            }
            110..120 => drop(check_peek(keyspace.iter(), model, 0..KEY_COUNT, rng)?),
            120..150 if !snapshots.is_empty() => {
                let (snapshot, model) = &snapshots[rng.usize(..snapshots.len())];
                check_peek(snapshot.range(bounds), model, range, rng)?;
            }
            120..154 => {
                snapshots.drain(..snapshots.len().saturating_sub(3));
                snapshots.push((keyspace.snapshot(), model.clone()));
            }
            154..158 => {
                let previous = idle_iterator.replace((keyspace.iter(), model.clone()));
                if let Some((iterator, model)) = previous {
                    check_peek(iterator, &model, 0..KEY_COUNT, rng)?;
                }
            }
            158..170 => self.run_transaction(rng, value)?,
            170..178 => {
                let (mut batch, is_put) = (Batch::new(), rng.u8(..3) == 0);
                for index in index..KEY_COUNT.min(index + rng.u64(..400)) {
                    if is_put {
                        batch.put(key(index), key(value));
                        model.insert(index, value);
                    } else {
                        batch.delete(key(index));
                        model.remove(&index);
                    }
                }
                keyspace.write(&batch)?;
            }
            178..195 => {
                let mut cursor = keyspace.cursor();
                cursor.seek(key(index))?;
                let next = model.range(index..).next().map(|(&index, _)| key(index));
                assert_eq!(cursor.current().map(|(key, _)| key), next.as_deref());
                if next.is_some() {
                    cursor.move_prev()?;
                    let previous = model.range(..index).next_back().map(|(&index, _)| key(index));
                    assert_eq!(cursor.current().map(|(key, _)| key), previous.as_deref());
                }
            }
            195 => {
                keyspace.delete_range(key(index)..key(index + 100))?;
                model.retain(|other, _| !(index..index + 100).contains(other));
            }
            196 => keyspace.flush()?,
            197 => {
                let mut load = keyspace.bulk_load()?;
                load.put(key(index), key(value))?;
                load.finish()?;
                model.insert(index, value);
            }
            _ => snapshots.truncate(1),
        }
        Ok(())
    }

    /// Uncommitted writes must neither be hidden by the cache nor be recorded in it.
    fn run_transaction(&mut self, rng: &mut Rng, value: u64) -> TestResult {
        let (transaction, mut model) = (self.keyspace.begin(), self.model.clone());
        for _ in 0..3 {
            let (index, range) = (rng.u64(..KEY_COUNT), generate_range(rng));
            if rng.bool() {
                transaction.put(key(index), key(value))?;
                model.insert(index, value);
            } else {
                for index in index..KEY_COUNT.min(index + 100) {
                    transaction.delete(key(index))?;
                    model.remove(&index);
                }
            }
            check_peek(transaction.range(encode_range(&range)), &model, range, rng)?;
        }
        if rng.bool() {
            transaction.commit()?;
            self.model = model;
        }
        Ok(())
    }
}

fn run_seed(seed: u64) -> TestResult<u64> {
    let mut rng = Rng::with_seed(seed);
    let options = stepped().write_buffer_size([64 << 10, 4 << 20][seed as usize % 2]);
    let compaction = [Compaction::Manual, Compaction::Leveled][seed as usize / 2 % 2];
    let (_disk, db) = simulated(options.compaction(compaction))?;
    let mut queues = [db.default_keyspace(), db.keyspace("other")?].map(|keyspace| {
        let model = (0..KEY_COUNT).map(|index| (index, 0)).collect();
        (0..KEY_COUNT).for_each(|index| keyspace.put(key(index), key(0)).unwrap());
        Queue { keyspace, model, snapshots: Vec::new(), idle_iterator: None }
    });
    for value in 1..=OPERATIONS_PER_SEED {
        queues[usize::from(rng.u8(..4) == 0)].run_operation(&mut rng, value)?;
        if rng.u8(..100) == 0 {
            db.step()?;
        }
    }
    Ok(OPERATIONS_PER_SEED)
}

#[test]
fn queue_workloads_match_the_model() {
    until_total(12 * OPERATIONS_PER_SEED, run_seed);
}

#[test]
#[ignore = "the long version"]
fn five_million_queue_operations_match_the_model() {
    until_total(5_000_000, run_seed);
}
