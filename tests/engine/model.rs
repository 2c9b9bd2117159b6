//! Random operations, with reopens and tiny buffers, against a `BTreeMap`. A seed decides
//! everything but the timing of background threads.

use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use siftdb::fs::SimulatedDisk;
use siftdb::{
    Background, Cursor, Db, Durability, ErrorKind, Iter, Keyspace, KeyspaceOptions, Options,
    Snapshot,
};

use crate::script::{self, Edit, PREFIX_EXTRACTORS, SETTINGS, Step, keyspace, make_edit};
use crate::support::{
    Contents, TestResult, contents, kind_of, scratch_dir, until_total, with_disk,
};

const OPERATIONS_PER_SEED: u64 = 2000;

type Entry<'a> = (&'a [u8], &'a [u8]);

/// What one keyspace of a model holds, from `start` on.
fn entries<'a>(
    model: &'a Contents,
    name: &str,
    start: &[u8],
) -> impl DoubleEndedIterator<Item = Entry<'a>> + use<'a> {
    let range = (name.to_string(), start.to_vec())..(format!("{name}\0"), Vec::new());
    model.range(range).map(|((_, key), value)| (&key[..], &value[..]))
}

/// Checks a random read on a keyspace, snapshot or transaction, which share methods but no trait.
macro_rules! check_read {
    ($source:expr, $model:expr, $name:expr, $rng:expr) => {{
        let (source, model, name, rng): (_, &Contents, &str, &mut Rng) =
            ($source, $model, $name, $rng);
        let key = script::key(rng);
        let stored =
            |key: &Vec<u8>| model.get(&(name.into(), key.clone())).map(|value| value[..].into());
        match rng.u8(..20) {
            0..10 => assert_eq!(source.get(&key)?, stored(&key)),
            10..12 => assert_eq!(source.contains_key(&key)?, stored(&key).is_some()),
            12 => {
                let keys: Vec<_> = (0..rng.usize(..40)).map(|_| script::key(rng)).collect();
                assert_eq!(source.get_many(&keys)?, keys.iter().map(stored).collect::<Vec<_>>());
            }
            13..15 => {
                let bounds = script::bounds(rng);
                let slices =
                    (bounds.0.as_ref().map(Vec::as_slice), bounds.1.as_ref().map(Vec::as_slice));
                let expected = entries(model, name, &[])
                    .filter(|(key, _)| RangeBounds::<[u8]>::contains(&slices, *key));
                check_scan(source.range(slices), expected, rng)?;
            }
            15..18 => check_scan(
                source.prefix(&key),
                entries(model, name, &key).filter(|e| e.0.starts_with(&key)),
                rng,
            )?,
            _ => check_walk(&mut source.cursor(), entries(model, name, &[]), rng)?,
        }
    }};
}

/// Takes everything from both, switching ends at random.
fn check_ends<'a>(
    mut actual: Iter,
    mut expected: impl DoubleEndedIterator<Item = Entry<'a>>,
    rng: &mut Rng,
) -> TestResult {
    let mut is_front = rng.bool();
    loop {
        is_front ^= rng.u8(..8) == 0;
        let (entry, expected) = if is_front {
            (actual.next(), expected.next())
        } else {
            (actual.next_back(), expected.next_back())
        };
        assert_eq!(
            entry.transpose()?.as_ref().map(|(key, value)| (&key[..], &value[..])),
            expected
        );
        if expected.is_none() {
            assert!(actual.next().is_none() && actual.next_back().is_none());
            return Ok(());
        }
    }
}

/// Seeks to a random key, and then moves in random directions.
fn check_walk<'a>(
    cursor: &mut Cursor,
    expected: impl Iterator<Item = Entry<'a>>,
    rng: &mut Rng,
) -> TestResult {
    let (expected, target) = (expected.collect::<Vec<_>>(), script::key(rng));
    let mut index = match rng.u8(..6) {
        0 => cursor.seek_to_first().map(|()| 0)?,
        1 => cursor.seek_to_last().map(|()| expected.len().wrapping_sub(1))?,
        _ => cursor.seek(&target).map(|()| expected.partition_point(|entry| *entry.0 < *target))?,
    };
    for _ in 0..rng.usize(1..12) {
        assert_eq!(cursor.current(), expected.get(index).copied());
        let offset = if rng.bool() {
            cursor.move_next().map(|()| 1)?
        } else {
            cursor.move_prev().map(|()| -1)?
        };
        if index < expected.len() {
            index = index.wrapping_add_signed(offset);
        }
    }
    Ok(())
}

/// Reads `actual` as an iterator or as a bounded cursor.
fn check_scan<'a>(
    actual: Iter,
    expected: impl DoubleEndedIterator<Item = Entry<'a>>,
    rng: &mut Rng,
) -> TestResult {
    if rng.u8(..4) == 0 {
        check_walk(&mut actual.into_cursor(), expected, rng)
    } else {
        check_ends(actual, expected, rng)
    }
}

/// A snapshot, a cursor on the default keyspace, and what they should go on seeing.
struct Past {
    snapshot: Snapshot,
    cursor: Cursor,
    model: Contents,
    /// The handles of the keyspaces that existed when the snapshot was taken, dropped ones included.
    keyspaces: Vec<Keyspace>,
}

impl Past {
    fn new(db: &Db, model: &Contents) -> TestResult<Self> {
        let mut keyspaces = vec![db.default_keyspace()];
        for name in db.keyspace_names() {
            keyspaces.push(db.keyspace(&name)?);
        }
        Ok(Self { snapshot: db.snapshot(), cursor: db.cursor(), model: model.clone(), keyspaces })
    }
}

#[derive(Default)]
struct PrefixFilterCounts {
    rejections: u64,
    passes: u64,
}

struct Trial {
    rng: Rng,
    options: Options,
    root: PathBuf,
    db: Db,
    model: Contents,
    past: Vec<Past>,
    /// Summed over the closed handles.
    prefix_filter_counts: PrefixFilterCounts,
}

impl Trial {
    fn start(seed: u64, real_dir: &Path) -> TestResult<Self> {
        let mut rng = Rng::with_seed(seed);
        let mut options = script::with_any_reads(Options::default(), &mut rng)
            .write_buffer_size([1 << 10, 4 << 10, 16 << 10, 200 << 10][rng.usize(..4)])
            .background(
                [Background::Threads, Background::Inline, Background::Stepped][rng.usize(..3)],
            )
            .durability([Durability::Process, Durability::Power][rng.usize(..2)]);
        if rng.u8(..4) > 0 {
            options = with_disk(&SimulatedDisk::new(), options);
        }
        let db = Db::open_with(real_dir.join("db"), script::with_settings(options.clone(), seed))?;
        Ok(Self {
            rng,
            options,
            root: real_dir.into(),
            db,
            model: Contents::new(),
            past: Vec::new(),
            prefix_filter_counts: PrefixFilterCounts::default(),
        })
    }

    fn operate(&mut self) -> TestResult {
        match self.rng.u32(..1000) {
            0..650 => {
                let step = script::step(&mut self.rng, 10);
                step.run(&self.db)?;
                step.apply(&mut self.model);
                if let Step::DropKeyspace(name) = step {
                    self.check_dropped_keyspace(name)?;
                }
            }
            650..963 => self.read()?,
            963..965 => self.change_prefix_extractor()?,
            965..975 => self.compare_and_swap()?,
            975..981 => self.transact()?,
            981..990 => {
                self.past.drain(..self.past.len().saturating_sub(3));
                self.past.push(Past::new(&self.db, &self.model)?);
            }
            990..997 => drop(self.past.pop()),
            997 => {
                let copy = self.root.join(format!("checkpoint-{}", self.rng.u64(..)));
                self.db.checkpoint(&copy)?;
                assert_eq!(contents(&Db::open_with(copy, self.options.clone())?)?, self.model);
            }
            998 => {
                let reader = Db::open_with(
                    self.root.join("db"),
                    self.options.clone().read_only(true).read_mode(siftdb::ReadMode::Mapped),
                )?;
                assert_eq!(contents(&reader)?, self.model);
            }
            _ => self.reopen()?,
        }
        Ok(())
    }

    fn read(&mut self) -> TestResult {
        let Self { rng, db, model, past, .. } = self;
        let name = script::keyspace_name(rng);
        let keyspace = keyspace(db, name)?;
        match past.get_mut(rng.usize(..6)) {
            None => check_read!(keyspace, model, name, rng),
            Some(Past { cursor, model, .. }) if rng.u8(..8) == 0 => {
                check_walk(cursor, entries(model, "", &[]), rng)?
            }
            Some(Past { snapshot, model, keyspaces, .. }) => {
                // A keyspace that was created after the snapshot is empty in it.
                let old = keyspaces.iter().find(|old| old.name() == name);
                check_read!(snapshot.keyspace(old.unwrap_or(&keyspace)), model, name, rng)
            }
        }
        Ok(())
    }

    /// Each snapshot keeps all of the dropped keyspace, and sees a new one of that name as empty.
    fn check_dropped_keyspace(&mut self, name: &str) -> TestResult {
        for Past { snapshot, model, keyspaces, .. } in &self.past {
            if let Some(old) = keyspaces.iter().find(|old| old.name() == name) {
                check_ends(
                    snapshot.keyspace(old).iter(),
                    entries(model, name, &[]),
                    &mut self.rng,
                )?;
                assert!(snapshot.keyspace(&self.db.keyspace(name)?).iter().next().is_none());
            }
        }
        Ok(())
    }

    fn compare_and_swap(&mut self) -> TestResult {
        let (key, new) = (script::key(&mut self.rng), script::value(&mut self.rng));
        let stored = self.model.get(&(String::new(), key.clone())).cloned();
        let expected = stored.clone().filter(|_| self.rng.bool());
        let outcome = self.db.compare_and_swap(&key, expected.as_deref(), Some(&new));
        assert_eq!(kind_of(outcome), (expected != stored).then_some(ErrorKind::Conflict));
        if expected == stored {
            script::apply(&("", Edit::Put(key, new)), &mut self.model);
        }
        Ok(())
    }

    /// A transaction reads its own writes over its snapshot, and commits or is dropped.
    fn transact(&mut self) -> TestResult {
        let (tx, mut own) = (self.db.begin(), self.model.clone());
        for _ in 0..self.rng.usize(..40) {
            let write = script::write(&mut self.rng);
            let view = tx.keyspace(&keyspace(&self.db, write.0)?);
            make_edit!(view, &write.1)?;
            script::apply(&write, &mut own);
            if self.rng.bool() {
                check_read!(view, &own, write.0, &mut self.rng);
            }
        }
        if self.rng.bool() {
            tx.commit()?;
            self.model = own;
        }
        Ok(())
    }

    fn change_prefix_extractor(&mut self) -> TestResult {
        let extractor = PREFIX_EXTRACTORS[self.rng.usize(..PREFIX_EXTRACTORS.len())];
        let keyspace = keyspace(&self.db, script::keyspace_name(&mut self.rng))?;
        Ok(keyspace.configure(KeyspaceOptions::default().prefix_extractor(extractor))?)
    }

    fn close_database(&mut self) -> TestResult {
        let (reads, counts) = (self.db.stats().reads, &mut self.prefix_filter_counts);
        counts.rejections += reads.prefix_filter_rejections;
        counts.passes += reads.prefix_filters_probed - reads.prefix_filter_rejections;
        Ok(self.db.close()?)
    }

    fn reopen(&mut self) -> TestResult {
        self.past.clear();
        self.close_database()?;
        let mut options = self.options.clone();
        if self.rng.bool() {
            options = script::with_settings(options, self.rng.u64(..));
        }
        self.db = Db::open_with(self.root.join("db"), options)?;
        Ok(())
    }
}

fn run_trial(seed: u64) -> TestResult<PrefixFilterCounts> {
    let dir = scratch_dir();
    let mut trial = Trial::start(seed, dir.path())?;
    (0..OPERATIONS_PER_SEED).try_for_each(|_| trial.operate())?;
    assert_eq!(contents(&trial.db)?, trial.model);
    assert_eq!(trial.db.stats().background_error, None);
    trial.close_database()?;
    let damage = siftdb::verify(dir.path().join("db"), &trial.options)?.damage;
    assert!(damage.is_empty(), "{damage:?}");
    Ok(trial.prefix_filter_counts)
}

/// Runs at least `operation_count` operations, and returns how many it ran.
fn run_trials(operation_count: u64) -> u64 {
    let (rejections, passes) = (AtomicU64::new(0), AtomicU64::new(0));
    let total = until_total(operation_count, |seed| {
        let counts = run_trial(seed)?;
        rejections.fetch_add(counts.rejections, Ordering::Relaxed);
        passes.fetch_add(counts.passes, Ordering::Relaxed);
        Ok(OPERATIONS_PER_SEED)
    });
    let (rejections, passes) = (rejections.into_inner(), passes.into_inner());
    println!("prefix filters: {rejections} rejections, {passes} passes");
    assert!(rejections.min(passes) > total / 200, "too few scans probed a prefix filter");
    total
}

#[test]
fn every_filter_compression_and_compaction_matches_the_model() {
    run_trials(4 * SETTINGS * OPERATIONS_PER_SEED);
}

#[test]
#[ignore = "the long version"]
fn fifty_million_operations_match_the_model() {
    println!("{} operations matched the model", run_trials(50_000_000));
}
