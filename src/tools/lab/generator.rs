//! Chooses the keys, prefixes and ranges to look up, for a workload or for an existing keyspace.

use super::workload::{Stream, create_missing_key, generate_random};
use super::zipf::draw_keys;
use super::{KeyList, LookupMode, Lookups, Workload};
use crate::{Error, Keyspace, Result};

/// The search for scans gives up after this many candidates for each one requested.
const MAX_ATTEMPTS_PER_SCAN: usize = 20;

type Entries = Vec<(Vec<u8>, Vec<u8>)>;

/// Which lookups to generate.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LookupConfig {
    /// The operation.
    pub mode: LookupMode,
    /// The number of lookups. There are fewer if the keys leave too few gaps for missing ones.
    pub count: usize,
    /// For gets: the share, from 0 to 1, that are of missing keys.
    pub missing_share: f64,
    /// The exponent of Zipf's law for the keys' popularity, from 0 (uniform) to
    /// [`MAX_SKEW`](Self::MAX_SKEW).
    pub skew: f64,
    /// For scans: the length of the prefix that each stays within. Default 8.
    pub prefix_length: usize,
    /// For short ranges: the most entries in each. Default 4.
    pub range_length: usize,
}

impl LookupConfig {
    /// At this skew, five in six lookups are of one key.
    pub const MAX_SKEW: f64 = 3.0;

    /// `count` uniform lookups. Gets are all of missing keys.
    pub fn new(mode: LookupMode, count: usize) -> Self {
        Self { mode, count, missing_share: 1.0, skew: 0.0, prefix_length: 8, range_length: 4 }
    }

    /// How many of the first `get_count` gets are of missing keys.
    fn count_missing_keys(&self, get_count: usize) -> usize {
        (get_count as f64 * self.missing_share).round() as usize
    }

    /// Missing keys occur at regular intervals among present ones.
    fn is_key_missing(&self, get_index: usize) -> bool {
        self.count_missing_keys(get_index + 1) > self.count_missing_keys(get_index)
    }

    fn validate(&self) -> Result<()> {
        let problem = if !(0.0..=1.0).contains(&self.missing_share) {
            format!("missing_share must be from 0 to 1, not {}", self.missing_share)
        } else if !(0.0..=Self::MAX_SKEW).contains(&self.skew) {
            format!("skew must be from 0 to {}, not {}", Self::MAX_SKEW, self.skew)
        } else if self.prefix_length == 0 || self.range_length == 0 {
            "prefix_length and range_length must be at least 1".into()
        } else {
            return Ok(());
        };
        Err(Error::invalid_input(problem))
    }
}

/// Generates [`Lookups`] from a workload's keys, or from a sample of a keyspace's.
#[derive(Debug)]
pub struct LookupGenerator<'a> {
    source: Source<'a>,
}

#[derive(Debug)]
enum Source<'a> {
    Workload(&'a Workload),
    Keyspace { keyspace: &'a Keyspace, sample: Workload, key_count: usize, live_bytes: u64 },
}

impl<'a> LookupGenerator<'a> {
    /// For any tree that holds exactly the entries of `workload`.
    pub fn new(workload: &'a Workload) -> Self {
        Self { source: Source::Workload(workload) }
    }

    /// Scans `keyspace` once, and keeps a uniform sample of up to `sample_size` of its keys. With a
    /// [`LookupConfig::count`] above that, keys repeat more often than in draws from the keyspace.
    pub fn sample_keyspace(keyspace: &'a Keyspace, sample_size: usize, seed: u64) -> Result<Self> {
        let (mut rng, mut cursor) = (fastrand::Rng::with_seed(seed), keyspace.cursor());
        let (mut reservoir, mut key_count, mut live_bytes) = (Vec::new(), 0, 0);
        cursor.seek_to_first()?;
        while let Some((key, value)) = cursor.current() {
            key_count += 1;
            live_bytes += (key.len() + value.len()) as u64;
            if reservoir.len() < sample_size.max(2) {
                reservoir.push(key.to_vec());
            } else if let Some(replaced) = reservoir.get_mut(rng.usize(..key_count)) {
                key.clone_into(replaced);
            }
            cursor.move_next()?;
        }
        if key_count < 2 {
            return Err(Error::invalid_input(
                "the keyspace has fewer than two keys; is the data in another one?",
            ));
        }
        let sample = Workload::from_keys(reservoir.iter().map(Vec::as_slice).collect(), 0, seed)?;
        Ok(Self { source: Source::Keyspace { keyspace, sample, key_count, live_bytes } })
    }

    /// The size of all keys and values, sampled or not.
    pub fn get_live_bytes(&self) -> u64 {
        match self.source {
            Source::Workload(workload) => workload.size_bytes(),
            Source::Keyspace { live_bytes, .. } => live_bytes,
        }
    }

    /// Equal sources and configurations give equal lookups.
    pub fn generate_lookups(&self, config: &LookupConfig) -> Result<Lookups> {
        config.validate()?;
        match (&self.source, config.mode) {
            (Source::Workload(workload), LookupMode::Get) => Ok(generate_gets(workload, config)),
            (Source::Keyspace { keyspace, sample, key_count, .. }, LookupMode::Get) => {
                let keys = match sample.keys().len() < *key_count {
                    true => draw_keys_from_sample(sample, *key_count, config),
                    false => generate_gets(sample, config).keys,
                };
                Lookups::replay(keyspace, &keys)
            }
            (Source::Workload(workload), _) => {
                let sorted_keys = workload.sorted_keys();
                let sorted_keys: Vec<_> = sorted_keys.iter().collect();
                generate_scans(workload, sorted_keys.len(), config, |prefix, limit| {
                    let keys = &sorted_keys[sorted_keys.partition_point(|&key| key < prefix)..];
                    let keys = keys.iter().take(limit).take_while(|key| key.starts_with(prefix));
                    Ok(keys.map(|key| (key.to_vec(), workload.value(key).to_vec())).collect())
                })
            }
            (Source::Keyspace { keyspace, sample, key_count, .. }, _) => {
                // An unbounded cursor probes no prefix filter.
                let mut cursor = keyspace.cursor();
                generate_scans(sample, *key_count, config, |prefix, limit| {
                    let mut entries = Vec::new();
                    cursor.seek(prefix)?;
                    while let Some((key, value)) = cursor.current()
                        && key.starts_with(prefix)
                        && entries.len() < limit
                    {
                        entries.push((key.to_vec(), value.to_vec()));
                        cursor.move_next()?;
                    }
                    Ok(entries)
                })
            }
        }
    }
}

impl Lookups {
    /// For each share of missing keys, about `count` gets drawn uniformly from all of a keyspace.
    /// Also returns the size of its keys and values, since it scans them.
    pub fn sample(
        keyspace: &Keyspace,
        count: usize,
        missing_shares: &[f64],
        seed: u64,
    ) -> Result<(Vec<Self>, u64)> {
        let generator = LookupGenerator::sample_keyspace(keyspace, count, seed)?;
        let config = LookupConfig::new(LookupMode::Get, count);
        let generate =
            |&missing_share| generator.generate_lookups(&LookupConfig { missing_share, ..config });
        let lookups = missing_shares.iter().map(generate).collect::<Result<_>>()?;
        Ok((lookups, generator.get_live_bytes()))
    }
}

/// Gets for a tree that holds exactly the entries of `workload`.
pub(super) fn generate_gets(workload: &Workload, config: &LookupConfig) -> Lookups {
    let (count, missing_count) = (config.count, config.count_missing_keys(config.count));
    let (present_keys, missing_keys) = if config.skew == 0.0 {
        (workload.present(count), workload.missing(missing_count))
    } else {
        // The missing keys are drawn from as many candidates as the present ones.
        let candidates =
            workload.missing(if missing_count > 0 { workload.keys().len() } else { 0 });
        let seeds = [0, 1].map(|index| generate_random(workload.seed, Stream::Skew, index));
        (
            draw_keys(workload.keys(), workload.keys().len(), count, config.skew, seeds[0]),
            draw_keys(&candidates, candidates.len(), missing_count, config.skew, seeds[1]),
        )
    };
    let (mut lookups, mut missing_keys) = (Lookups::default(), missing_keys.iter());
    for (index, key) in present_keys.iter().enumerate() {
        if !config.is_key_missing(index) {
            lookups.push_get(key, Some(workload.value(key)));
        } else if let Some(key) = missing_keys.next() {
            lookups.push_get(key, None);
        }
    }
    lookups
}

/// The keys of gets from a keyspace of `key_count` keys, of which `sample` holds only some.
fn draw_keys_from_sample(sample: &Workload, key_count: usize, config: &LookupConfig) -> KeyList {
    let seed = generate_random(sample.seed, Stream::Present, 0);
    let present_keys = draw_keys(sample.keys(), key_count, config.count, config.skew, seed);
    let mut keys = KeyList::default();
    for (index, key) in present_keys.iter().enumerate() {
        if config.is_key_missing(index) {
            // Uniform missing keys are distinct, and skewed ones repeat.
            keys.push(&create_missing_key(key, if config.skew == 0.0 { index as u64 } else { 0 }));
        } else {
            keys.push(key);
        }
    }
    keys
}

/// `workload` holds all or a sample of the tree's `key_count` keys. `read_prefix(prefix, limit)`
/// returns the first `limit` entries that have `prefix`.
fn generate_scans(
    workload: &Workload,
    key_count: usize,
    config: &LookupConfig,
    mut read_prefix: impl FnMut(&[u8], usize) -> Result<Entries>,
) -> Result<Lookups> {
    let (keys, length) = (workload.keys(), config.prefix_length);
    let is_empty_mode = config.mode == LookupMode::EmptyPrefix;
    let key_range = keys.iter().min()..keys.iter().max();
    let candidates: KeyList = keys.iter().filter_map(|key| key.get(..length)).collect();
    let mut rng = fastrand::Rng::with_seed(generate_random(workload.seed, Stream::Scans, 0));

    // Under skew or from a sample, each key first yields a prefix, and the scans are drawn from those.
    let is_direct_draw = config.skew == 0.0 && keys.len() == key_count;
    let prefix_count = if is_direct_draw { config.count } else { keys.len() };
    let attempt_count = if candidates.is_empty() { 0 } else { prefix_count.max(100) };
    let mut prefixes = KeyList::default();
    for attempt in 0..attempt_count.saturating_mul(MAX_ATTEMPTS_PER_SCAN) {
        if prefixes.len() == prefix_count {
            break;
        }
        let index =
            if is_direct_draw { rng.usize(..candidates.len()) } else { attempt % candidates.len() };
        let mut prefix = candidates.get(index).to_vec();
        if is_empty_mode {
            // Changing only the last byte distributes the empty prefixes like the stored ones.
            prefix[length - 1] = rng.u8(..);
            if !key_range.contains(&Some(&prefix)) || !read_prefix(&prefix, 1)?.is_empty() {
                continue;
            }
        }
        prefixes.push(&prefix);
    }
    if prefixes.is_empty() && config.count > 0 {
        return Err(Error::invalid_input(match candidates.is_empty() {
            true => format!("no key is as long as the prefix length of {length} bytes"),
            false => format!(
                "found no empty prefix of {length} bytes between the keys; use a longer prefix"
            ),
        }));
    }
    if !is_direct_draw {
        prefixes = draw_keys(&prefixes, key_count, config.count, config.skew, rng.u64(..));
    }
    let mut lookups = Lookups::new(config.mode);
    for prefix in prefixes.iter() {
        let entries =
            if is_empty_mode { Vec::new() } else { read_prefix(prefix, config.range_length)? };
        lookups.push_scan(prefix, &entries);
    }
    Ok(lookups)
}
