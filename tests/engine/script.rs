//! Seeded scripts that use every kind of write, and what each step does to a plain map. The model,
//! crash, fault and kill tests all run these.

use std::ops::{Bound, RangeBounds};

use fastrand::Rng;
use siftdb::{
    Batch, Compaction, Compression, Db, Filter, Keyspace, Options, PrefixExtractor, ReadMode,
    Result,
};

use crate::support::Contents;

pub const KEYSPACES: [&str; 3] = ["", "left", "right"];

pub type Bounds = (Bound<Vec<u8>>, Bound<Vec<u8>>);

#[derive(Clone, Debug)]
pub enum Edit {
    Put(Vec<u8>, Vec<u8>),
    Delete(Vec<u8>),
    DeleteRange(Bounds),
    DeletePrefix(Vec<u8>),
}

/// An edit, and the name of its keyspace.
pub type Write = (&'static str, Edit);

#[derive(Clone, Debug)]
pub enum Step {
    Write(Write),
    Batch(Vec<Write>),
    Transaction(Vec<Write>),
    BulkLoad(&'static str, Vec<(Vec<u8>, Vec<u8>)>),
    DropKeyspace(&'static str),
    Sync,
    Flush,
    Background,
    Settle,
    Compact(&'static str, Bounds),
}

/// Few enough keys to collide, with long shared prefixes and the extreme bytes.
pub fn key(rng: &mut Rng) -> Vec<u8> {
    let mut key = vec![b'k'; [0, 0, 7, 19][rng.usize(..4)]];
    key.extend(
        (0..[0, 1, 2, 3, 3, 4, 4, 4][rng.usize(..8)])
            .map(|_| [0, b'a', b'k', 0xff][rng.usize(..4)]),
    );
    key
}

pub fn value(rng: &mut Rng) -> Vec<u8> {
    let len = if rng.u8(..40) == 0 { rng.usize(..3000) } else { rng.usize(..60) };
    rng.u64(..).to_le_bytes().repeat(len / 8 + 1)[..len].into()
}

pub fn bounds(rng: &mut Rng) -> Bounds {
    let mut keys = [key(rng), key(rng)];
    if rng.bool() {
        // Mostly narrow, or range deletions would keep the database nearly empty.
        keys[1] = [&keys[0][..], &[b'k', 0xff][..rng.usize(..3)]].concat();
    }
    keys.map(|key| match rng.u8(..9) {
        0 => Bound::Unbounded,
        1..5 => Bound::Included(key),
        _ => Bound::Excluded(key),
    })
    .into()
}

pub fn keyspace_name(rng: &mut Rng) -> &'static str {
    KEYSPACES[[0, 0, 0, 1, 1, 2][rng.usize(..6)]]
}

pub fn write(rng: &mut Rng) -> Write {
    let edit = match rng.u8(..100) {
        0..76 => Edit::Put(key(rng), value(rng)),
        76..97 => Edit::Delete(key(rng)),
        97..99 => Edit::DeleteRange(bounds(rng)),
        _ => Edit::DeletePrefix(key(rng)),
    };
    (keyspace_name(rng), edit)
}

/// One step in `rarity` is other than a single write.
pub fn step(rng: &mut Rng, rarity: u8) -> Step {
    let writes = |rng: &mut Rng| (0..rng.usize(..30)).map(|_| write(rng)).collect();
    match rng.u32(..32 * u32::from(rarity)) {
        0..6 => Step::Batch(writes(rng)),
        6..9 => Step::Transaction(writes(rng)),
        9..11 => {
            let mut entries: Vec<_> =
                (0..rng.usize(..60)).map(|_| (key(rng), value(rng))).collect();
            let sorted = rng.usize(..=2 * entries.len()).min(entries.len());
            entries[..sorted].sort();
            Step::BulkLoad(keyspace_name(rng), entries)
        }
        11 => Step::DropKeyspace(KEYSPACES[rng.usize(1..3)]),
        12..15 => Step::Sync,
        15..18 => Step::Flush,
        18..29 => Step::Background,
        29..31 => Step::Settle,
        31 => Step::Compact(keyspace_name(rng), bounds(rng)),
        _ => Step::Write(write(rng)),
    }
}

pub const FILTERS: [Filter; 5] = [
    Filter::None,
    Filter::leveldb(10),
    Filter::bloom(3.0),
    Filter::monkey(10.0),
    Filter::binary_fuse(8),
];
pub const COMPRESSIONS: [Compression; 3] = [Compression::None, Compression::Lz4, Compression::Zstd];
pub const COMPACTIONS: [Compaction; 3] =
    [Compaction::Leveled, Compaction::Tiered { runs_per_level: 3 }, Compaction::Manual];
pub const SETTINGS: u64 = (FILTERS.len() * COMPRESSIONS.len() * COMPACTIONS.len()) as u64;

/// Their count is coprime to [`SETTINGS`].
pub const PREFIX_EXTRACTORS: [PrefixExtractor; 7] = [
    PrefixExtractor::FixedLength(3),
    PrefixExtractor::Delimiter { byte: b'a', count: 1 },
    PrefixExtractor::FixedLength(9),
    PrefixExtractor::None,
    PrefixExtractor::FixedLength(1),
    PrefixExtractor::Delimiter { byte: 0xff, count: 2 },
    PrefixExtractor::FixedLength(2),
];

/// Most of them put most values in blob files. Their count is coprime to the other two.
const MIN_BLOB_SIZES: [usize; 11] = [8, 1, usize::MAX, 16, 8, 40, usize::MAX, 1, 16, 500, 8];

/// Any [`SETTINGS`] consecutive numbers give every combination of filter, compression and
/// compaction, and cycle through the prefix extractors and blob sizes.
pub fn with_settings(options: Options, number: u64) -> Options {
    let prefix_extractor = PREFIX_EXTRACTORS[(number % PREFIX_EXTRACTORS.len() as u64) as usize];
    let min_blob_size = MIN_BLOB_SIZES[(number % MIN_BLOB_SIZES.len() as u64) as usize];
    let number = (number % SETTINGS) as usize;
    options
        .min_blob_size(min_blob_size)
        .prefix_extractor(prefix_extractor)
        .compaction(COMPACTIONS[number % 3])
        .compression(COMPRESSIONS[number / 3 % 3])
        .filter(FILTERS[number / 9])
}

pub fn with_any_reads(options: Options, rng: &mut Rng) -> Options {
    let options = options.cache_size([0, 64 << 10][rng.usize(..2)]);
    // Without threads, the hash seed also decides the order of concurrent compactions' jobs.
    let options = options.max_background_jobs(rng.usize(1..=4)).hash_seed(rng.u64(..));
    options.read_mode([ReadMode::Mapped, ReadMode::Positional][rng.usize(..2)])
}

pub fn keyspace(db: &Db, name: &str) -> Result<Keyspace> {
    if name.is_empty() { Ok(db.default_keyspace()) } else { db.keyspace(name) }
}

/// Makes an edit on a keyspace, batch or transaction, which share methods but no trait.
macro_rules! make_edit {
    ($target:expr, $edit:expr) => {
        match $edit {
            $crate::script::Edit::Put(key, value) => $target.put(key, value),
            $crate::script::Edit::Delete(key) => $target.delete(key),
            $crate::script::Edit::DeleteRange(bounds) => $target.delete_range(bounds.clone()),
            $crate::script::Edit::DeletePrefix(prefix) => $target.delete_prefix(prefix),
        }
    };
}
pub(crate) use make_edit;

impl Step {
    pub fn run(&self, db: &Db) -> Result<()> {
        match self {
            Self::Write((name, edit)) => make_edit!(keyspace(db, name)?, edit),
            Self::Batch(writes) => {
                // The first write's keyspace is left for the handle to supply.
                let (mut batch, own) = (Batch::new(), writes.first().map_or("", |write| write.0));
                for (name, edit) in writes {
                    if *name == own {
                        make_edit!(batch, edit);
                    } else {
                        let mut tagged = batch.keyspace(&keyspace(db, name)?);
                        make_edit!(tagged, edit);
                    }
                }
                keyspace(db, own)?.write(&batch)
            }
            Self::Transaction(writes) => db.transaction(|tx| {
                writes.iter().try_for_each(|(name, edit)| {
                    make_edit!(tx.keyspace(&keyspace(db, name)?), edit)
                })
            }),
            Self::BulkLoad(name, entries) => {
                let mut load = keyspace(db, name)?.bulk_load()?;
                entries.iter().try_for_each(|(key, value)| load.put(key, value))?;
                load.finish().map(drop)
            }
            Self::DropKeyspace(name) => db.drop_keyspace(name).map(drop),
            Self::Sync => db.sync(),
            Self::Flush => db.flush(),
            Self::Background => db.step().map(drop),
            Self::Settle => db.wait_for_compactions(),
            Self::Compact(name, bounds) => keyspace(db, name)?.compact_range(bounds.clone()),
        }
    }

    pub fn apply(&self, model: &mut Contents) {
        match self {
            Self::Write(write) => apply(write, model),
            Self::Batch(writes) | Self::Transaction(writes) => {
                writes.iter().for_each(|write| apply(write, model))
            }
            Self::BulkLoad(name, entries) => {
                model.extend(
                    entries
                        .iter()
                        .map(|(key, value)| ((name.to_string(), key.clone()), value.clone())),
                );
            }
            Self::DropKeyspace(name) => model.retain(|(keyspace, _), _| keyspace != name),
            Self::Sync | Self::Flush | Self::Background | Self::Settle | Self::Compact(..) => {}
        }
    }

    /// Whether its success promises that everything so far survives a power cut.
    pub fn makes_durable(&self) -> bool {
        match self {
            Self::BulkLoad(_, entries) => !entries.is_empty(),
            other => matches!(other, Self::Sync | Self::Flush | Self::Compact(..)),
        }
    }
}

pub fn apply((name, edit): &Write, model: &mut Contents) {
    match edit {
        Edit::Put(key, value) => drop(model.insert((name.to_string(), key.clone()), value.clone())),
        Edit::Delete(key) => drop(model.remove(&(name.to_string(), key.clone()))),
        Edit::DeleteRange(bounds) => {
            model.retain(|(keyspace, key), _| keyspace != name || !bounds.contains(key))
        }
        Edit::DeletePrefix(prefix) => {
            model.retain(|(keyspace, key), _| keyspace != name || !key.starts_with(prefix))
        }
    }
}
