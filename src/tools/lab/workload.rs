//! Keys and values derived from a seed, so that every result can be checked.

use std::sync::Arc;

use crate::util::hash::{hash, scale};
use crate::{Error, MAX_KEY_BYTES, MAX_VALUE_BYTES, Result};

/// Values are slices of a pool of this size, which fits in the CPU's cache.
const VALUE_POOL_BYTES: usize = 256 << 10;

/// Keys stored contiguously, so that iterating over them adds little to a benchmark.
#[derive(Clone, Debug, Default)]
pub struct KeyList {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl KeyList {
    /// The number of keys.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The keys, in order.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (0..self.len()).map(|index| self.get(index))
    }

    /// Adds a key at the end.
    pub fn push(&mut self, key: &[u8]) {
        self.bytes.extend_from_slice(key);
        self.ends.push(self.bytes.len());
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.bytes[start..self.ends[index]]
    }
}

impl<K: AsRef<[u8]>> FromIterator<K> for KeyList {
    fn from_iter<I: IntoIterator<Item = K>>(keys: I) -> Self {
        let mut list = Self::default();
        keys.into_iter().for_each(|key| list.push(key.as_ref()));
        list
    }
}

/// Values as slices of a pool of bytes.
#[derive(Clone, Debug)]
pub(super) struct Values {
    pool: Arc<[u8]>,
    size: usize,
    /// This percentage of the values has `small_size` instead.
    small_percent: u32,
    small_size: usize,
}

impl Values {
    /// The offset in the pool of that version of the key's value.
    #[inline]
    pub fn compute_offset(&self, key: &[u8], version: u8) -> u32 {
        let bits = hash(key).wrapping_add(u64::from(version).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        scale(bits, (self.pool.len() - self.size) as u64) as u32
    }

    #[inline]
    pub fn get_value(&self, offset: u32) -> &[u8] {
        let is_small = self.small_percent > 0 && offset % 100 < self.small_percent;
        &self.pool[offset as usize..][..if is_small { self.small_size } else { self.size }]
    }
}

/// Distinct keys in random order, a value for each, and keys to look up.
#[derive(Clone, Debug)]
pub struct Workload {
    keys: KeyList,
    is_generated: bool,
    pub(super) seed: u64,
    pub(super) values: Values,
}

/// Each use of randomness has a stream of its own.
#[derive(Clone, Copy)]
pub(super) enum Stream {
    Keys = 1,
    Order,
    Values,
    Present,
    Missing,
    Prefixes,
    Scans,
    Skew,
}

impl Workload {
    /// `count` keys of 16 hexadecimal digits.
    pub fn generated(count: usize, value_size: usize, seed: u64) -> Result<Self> {
        let keys = (0..count as u64).map(|index| generate_key(seed, index)).collect();
        Self::new(keys, true, value_size, seed)
    }

    /// `key_count` keys of 16 hexadecimal digits, in groups of `group_size` that share the first 8.
    pub fn generate_grouped(
        key_count: usize,
        group_size: usize,
        value_size: usize,
        seed: u64,
    ) -> Result<Self> {
        if group_size == 0 || u32::try_from(key_count).is_err() {
            return Err(Error::invalid_input(format!(
                "group_size {group_size} must be at least 1, and key_count {key_count} under 2^32"
            )));
        }
        let create_key = |index: usize| {
            let prefix = generate_random(seed, Stream::Prefixes, (index / group_size) as u64);
            // An odd multiplier keeps the suffixes distinct.
            format_key(prefix << 32 | u64::from((index as u32).wrapping_mul(0x9e37_79b9)))
        };
        let keys: KeyList = (0..key_count).map(create_key).collect();
        Self::from_keys(keys.iter().collect(), value_size, seed)
    }

    /// The given keys, without repeats and shuffled. Their order does not affect the result.
    pub fn from_keys(mut keys: Vec<&[u8]>, value_size: usize, seed: u64) -> Result<Self> {
        if let Some(long) = keys.iter().find(|key| key.len() > MAX_KEY_BYTES) {
            let message = format!("a key of {} bytes is over the limit of 64 KiB", long.len());
            return Err(Error::invalid_input(message));
        }
        keys.sort_unstable();
        keys.dedup();
        for last in 1..keys.len() {
            let other = scale(generate_random(seed, Stream::Order, last as u64), last as u64 + 1);
            keys.swap(last, other as usize);
        }
        Self::new(keys.into_iter().collect(), false, value_size, seed)
    }

    fn new(keys: KeyList, is_generated: bool, value_size: usize, seed: u64) -> Result<Self> {
        if keys.len() < 2 {
            let message = "at least two distinct keys are needed, for missing keys to fall between";
            return Err(Error::invalid_input(message));
        }
        if value_size > MAX_VALUE_BYTES {
            let message = format!("a value of {value_size} bytes is over the limit of 1 GiB");
            return Err(Error::invalid_input(message));
        }
        // Every 24 random bytes come twice, so values compress to a little over half.
        let word = |index: u64| generate_random(seed, Stream::Values, index / 6 * 3 + index % 3);
        let value_pool =
            (0..).flat_map(|index| word(index).to_le_bytes()).take(VALUE_POOL_BYTES + value_size);
        Ok(Self {
            keys,
            is_generated,
            seed,
            values: Values {
                pool: value_pool.collect(),
                size: value_size,
                small_percent: 0,
                small_size: 0,
            },
        })
    }

    /// Slices the values from `text`, which must be longer than a value, instead of generating them.
    pub fn with_values_from(mut self, text: &[u8]) -> Result<Self> {
        if text.len() <= self.values.size || u32::try_from(text.len()).is_err() {
            return Err(Error::invalid_input(
                "the text must be longer than a value, and under 4 GiB",
            ));
        }
        self.values.pool = text.into();
        Ok(self)
    }

    /// Shortens about `percent` of the values to `value_size`. Each write of a key draws anew.
    pub fn with_small_values(mut self, percent: u32, value_size: usize) -> Result<Self> {
        if percent > 100 || value_size > self.values.size {
            return Err(Error::invalid_input(format!(
                "percent {percent} must be at most 100, and value_size {value_size} at most {}",
                self.values.size
            )));
        }
        (self.values.small_percent, self.values.small_size) = (percent, value_size);
        Ok(self)
    }

    /// The keys, in the order to write them.
    pub fn keys(&self) -> &KeyList {
        &self.keys
    }

    /// The keys, in key order.
    pub fn sorted_keys(&self) -> KeyList {
        let mut sorted: Vec<_> = self.keys.iter().collect();
        sorted.sort_unstable();
        sorted.into_iter().collect()
    }

    /// The size of all keys and values.
    pub fn size_bytes(&self) -> u64 {
        let value_bytes = match self.values.small_percent {
            0 => self.keys.len() * self.values.size,
            _ => self.keys.iter().map(|key| self.value(key).len()).sum(),
        };
        (self.keys.bytes.len() + value_bytes) as u64
    }

    /// The value that belongs to `key`.
    #[inline]
    pub fn value(&self, key: &[u8]) -> &[u8] {
        self.values.get_value(self.values.compute_offset(key, 0))
    }

    /// `count` of the keys, drawn uniformly and with replacement.
    pub fn present(&self, count: usize) -> KeyList {
        (0..count as u64).map(|index| self.draw_key(Stream::Present, index)).collect()
    }

    /// Up to `count` distinct keys that are absent, spread like the present ones and between the
    /// smallest and the largest of them: outside that range no filter would be probed.
    pub fn missing(&self, count: usize) -> KeyList {
        let mut sorted: Vec<&[u8]> = Vec::new();
        if !self.is_generated {
            sorted.extend(self.keys.iter());
            sorted.sort_unstable();
        }
        let candidate = |index: u64| match self.is_generated {
            true => generate_key(self.seed, self.keys.len() as u64 + index).to_vec(),
            false => create_missing_key(self.draw_key(Stream::Missing, index), index),
        };
        let (smallest, largest) = (self.keys.iter().min(), self.keys.iter().max());
        let is_usable = |key: &Vec<u8>| {
            (smallest..largest).contains(&Some(key)) && sorted.binary_search(&&key[..]).is_err()
        };
        (0..100 * count as u64).map(candidate).filter(is_usable).take(count).collect()
    }

    fn draw_key(&self, stream: Stream, index: u64) -> &[u8] {
        self.keys
            .get(scale(generate_random(self.seed, stream, index), self.keys.len() as u64) as usize)
    }
}

/// Permutes `index`. Every step is invertible, so distinct indexes give distinct numbers.
pub(super) fn generate_random(seed: u64, stream: Stream, index: u64) -> u64 {
    let start =
        index.wrapping_add(hash([seed, stream as u64].map(u64::to_le_bytes).as_flattened()));
    (0..3).fold(start, |bits, _| (bits ^ bits >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// A key that sorts just after `present_key`, and differs for each `index`.
pub(super) fn create_missing_key(present_key: &[u8], index: u64) -> Vec<u8> {
    [present_key, format!("\0{index:x}").as_bytes()].concat()
}

fn generate_key(seed: u64, index: u64) -> [u8; 16] {
    format_key(generate_random(seed, Stream::Keys, index))
}

fn format_key(bits: u64) -> [u8; 16] {
    std::array::from_fn(|digit| b"0123456789abcdef"[(bits >> (60 - 4 * digit)) as usize & 15])
}
