//! Timing lookups and counting their block reads. No pass repeats a missing key or an empty prefix,
//! so no false positive finds its block cached by an earlier lookup of the same key.

use std::time::{Duration, Instant};

use siftdb::lab::{KeyList, Outcome};

use super::ScanDigest;
use crate::args::Args;
use crate::database::{Database, rotate_for_pass};
use crate::engines::{Engine, IteratorMode, SIFTDB};
use crate::results::Results;
use crate::system;

const KEYS_PER_GET_MANY: usize = 100;
const WARM_UP_BATCH_LEN: usize = 20_000;

#[derive(Clone, Copy, PartialEq)]
pub enum MemtableState {
    Flushed,
    HalfFull,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lookup {
    MissingGet,
    MissingGetMany,
    EmptyPrefix,
    PresentPrefix,
    /// Only RocksDB can refresh an iterator. These two show its cost when it does not, and siftdb's
    /// when it copies each entry.
    EmptyPrefixNewIterator,
    PresentPrefixNewIterator,
}

impl Lookup {
    pub fn get_row_name(self) -> &'static str {
        match self {
            Self::MissingGet => "get, missing key",
            Self::MissingGetMany => "get_many of 100, missing keys",
            Self::EmptyPrefix => "empty prefix",
            Self::PresentPrefix => "prefix of four entries",
            Self::EmptyPrefixNewIterator => "empty prefix, new iterator",
            Self::PresentPrefixNewIterator => "prefix of four entries, new iterator",
        }
    }

    fn get_iterator_mode(self) -> Option<IteratorMode> {
        match self {
            Self::MissingGet | Self::MissingGetMany => None,
            Self::EmptyPrefix | Self::PresentPrefix => Some(IteratorMode::Fastest),
            Self::EmptyPrefixNewIterator | Self::PresentPrefixNewIterator => {
                Some(IteratorMode::New)
            }
        }
    }

    fn applies_to(self, engine_name: &str) -> bool {
        self.get_iterator_mode() != Some(IteratorMode::New)
            || engine_name == SIFTDB
            || engine_name.starts_with("rocksdb")
    }

    /// Looks up `keys`, checks the results, and returns the time for each key in nanoseconds.
    fn time_lookups(self, engine: &dyn Engine, keys: &[&[u8]]) -> Outcome<f64> {
        let iterator_mode = self.get_iterator_mode();
        let expected = iterator_mode.map(|_| ScanDigest::compute_expected(keys)).transpose()?;
        let start = Instant::now();
        let is_correct = match iterator_mode {
            Some(mode) => Some(engine.scan_prefixes(keys, mode)?) == expected,
            None if self == Self::MissingGet => engine.count_found(keys)? == 0,
            None => engine.count_found_in_batches(keys, KEYS_PER_GET_MANY)? == 0,
        };
        let elapsed = start.elapsed();
        if !is_correct {
            return Err(format!("wrong result in row \"{}\"", self.get_row_name()).into());
        }
        Ok(elapsed.as_nanos() as f64 / keys.len() as f64)
    }
}

pub struct LookupBenchmark<'a> {
    pub args: &'a Args,
    pub databases: &'a [&'a Database],
    /// The missing keys or empty prefixes that no pass has used yet.
    absent_keys: Box<dyn Iterator<Item = &'a [u8]> + 'a>,
    present_prefixes: Box<dyn Iterator<Item = &'a [u8]> + 'a>,
    results: &'a mut Results,
}

impl<'a> LookupBenchmark<'a> {
    /// The number of keys that `wait_for_read_compactions` and `row_count` rows in both states use.
    pub fn count_required_keys(args: &Args, row_count: usize) -> usize {
        WARM_UP_BATCH_LEN + 2 * row_count * (args.passes + 1) * args.operations
    }

    pub fn new(
        args: &'a Args,
        databases: &'a [&'a Database],
        absent_keys: &'a KeyList,
        results: &'a mut Results,
    ) -> Self {
        let (absent_keys, present_prefixes) =
            (Box::new(absent_keys.iter()), Box::new(std::iter::empty()));
        Self { args, databases, absent_keys, present_prefixes, results }
    }

    pub fn with_present_prefixes(self, prefixes: &'a KeyList) -> Self {
        Self { present_prefixes: Box::new(prefixes.iter()), ..self }
    }

    /// LevelDB and siftdb compact the tables that gets often search in vain, which makes later reads
    /// faster. This repeats gets on each engine for the same time, and waits for that work.
    pub fn wait_for_read_compactions(&mut self) -> Outcome {
        let keys: Vec<_> = self.absent_keys.by_ref().take(WARM_UP_BATCH_LEN).collect();
        for Database { engine, .. } in self.databases {
            let deadline = Instant::now() + Duration::from_secs(self.args.warm_up_seconds);
            while Instant::now() < deadline {
                Lookup::MissingGet.time_lookups(&**engine, &keys)?;
            }
            system::wait_until_idle()?;
        }
        Ok(())
    }

    pub fn record_filter_memory(&mut self, key_count: usize) -> Outcome {
        for Database { name, engine, path, .. } in self.databases {
            let bits_per_key = 8.0 * engine.get_filter_bytes(path)? as f64 / key_count as f64;
            self.results.add_sample("filter memory, in bits for each key", name, bits_per_key);
        }
        Ok(())
    }

    /// Runs an untimed pass, which warms up and counts block reads, and then the timed passes.
    pub fn measure_lookups(&mut self, lookup: Lookup, state: MemtableState) -> Outcome {
        let row = match state {
            MemtableState::Flushed => format!("{}, after a flush", lookup.get_row_name()),
            MemtableState::HalfFull => format!("{}, half-full memtable", lookup.get_row_name()),
        };
        let mut databases = self.databases.to_vec();
        databases.retain(|database| lookup.applies_to(database.name));
        for pass in 0..=self.args.passes {
            let source = match lookup {
                Lookup::PresentPrefix | Lookup::PresentPrefixNewIterator => {
                    &mut self.present_prefixes
                }
                _ => &mut self.absent_keys,
            };
            let keys: Vec<_> = source.take(self.args.operations).collect();
            for database in rotate_for_pass(&databases, pass) {
                let (name, engine) = (database.name, &*database.engine);
                if pass > 0 {
                    self.results.add_sample(&row, name, lookup.time_lookups(engine, &keys)?);
                } else if let Some(count) =
                    engine.count_block_reads(&|| lookup.time_lookups(engine, &keys).map(drop))?
                    && matches!(lookup, Lookup::MissingGet | Lookup::EmptyPrefix)
                {
                    self.results.add_sample(
                        &format!("blocks read: {row}"),
                        name,
                        count as f64 / keys.len() as f64,
                    );
                }
                system::wait_if_busy()?;
                check_memtable_state(database, state)?;
            }
        }
        Ok(())
    }
}

/// Fails if an engine has flushed by itself, or not when asked, which would mislabel its row.
fn check_memtable_state(database: &Database, state: MemtableState) -> Outcome {
    match database.engine.is_memtable_empty()? {
        Some(is_empty) if is_empty != (state == MemtableState::Flushed) => {
            Err(format!("{}: unexpected memtable state, is_empty = {is_empty}", database.name)
                .into())
        }
        _ => Ok(()),
    }
}
