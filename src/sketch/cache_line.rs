//! The Bloom filter that tables embed by default.

use std::fmt;

use byteorder::{ByteOrder, LittleEndian};

use super::line::{LINE_BITS, Line, LineProbe, MAX_PROBES, compute_bit_offsets};
use super::seed::{hash_item, impl_seed_methods};
use super::serialization::{SEEDED_VERSION, decode_sketch, encode_sketch, require_unseeded};
use super::sizing::{check_bit_count, check_rate};
use super::storage::{
    AllocationError, allocate_zeroed, copy_array, impl_infallible_copies, narrow_index,
};
use crate::base::trace::ProbedBit;
use crate::util::coding::{Decoder, Encoder, Signature};
use crate::util::error::{Decoded, Error, Result, require};
use crate::util::hash::scale;
use crate::util::huge_page_pool::{HugePagePool, PooledArray};
use crate::util::memory::prefetch;

const MIN_RATE: f64 = 1e-7;
/// Above this, `MAX_PROBES` is optimal and the rates differ by less than their rounding error.
const MAX_USEFUL_BITS_PER_ITEM: f64 = 128.0;
/// The number of lines that a batched lookup prefetches before it probes them.
const BATCH_SIZE: usize = 64;

/// A Bloom filter that keeps all of an item's bits in one 64-byte cache line.
///
/// A lookup costs one cache miss and no branch, where a classic filter costs up to one of each per
/// probe. However, lines fill unevenly: the false-positive rate at ten bits per item is 0.96%
/// instead of 0.82%, and the ratio increases with more bits.
///
/// ```
/// use siftdb::sketch::CacheLineFilter;
///
/// let mut filter = CacheLineFilter::with_bits_per_item(1_000, 10.0)?;
/// filter.insert("apple");
/// assert!(filter.contains("apple"));
/// assert!(!filter.contains("pear"));
/// # Ok::<(), siftdb::Error>(())
/// ```
#[derive(Eq, PartialEq)]
pub struct CacheLineFilter {
    lines: PooledArray<Line>,
    probe_count: u32,
    seed: u64,
}

impl_seed_methods!(CacheLineFilter);
impl_infallible_copies!(CacheLineFilter);

impl CacheLineFilter {
    const SIGNATURE: Signature = Signature { magic: *b"siftline", version: SEEDED_VERSION };
    /// The most that rounding up to whole lines adds to a filter.
    pub(crate) const MAX_ROUNDING_BITS: u64 = LINE_BITS as u64;

    /// An empty filter for `item_count` items, with the optimal probe count for `bits_per_item`.
    pub fn with_bits_per_item(item_count: u64, bits_per_item: f64) -> Result<Self> {
        if bits_per_item.is_nan() || bits_per_item <= 0.0 {
            return Err(Error::invalid_input(format!(
                "cannot create a CacheLineFilter: bits_per_item {bits_per_item} is out of range; \
                 use a positive number"
            )));
        }
        let bit_count = check_bit_count(item_count.max(1) as f64 * bits_per_item)?;
        let lines = allocate_zeroed(bit_count.div_ceil(LINE_BITS.into()))
            .map_err(AllocationError::into_error)?;
        Ok(Self { lines: lines.into(), probe_count: choose_probe_count(bits_per_item).0, seed: 0 })
    }

    /// The smallest empty filter for `item_count` items at false-positive `rate`, from 10^-7 to 1.
    /// For lower rates, use a [`BloomFilter`](super::BloomFilter).
    pub fn with_rate(item_count: u64, rate: f64) -> Result<Self> {
        if check_rate(rate)? < MIN_RATE {
            return Err(Error::invalid_input(format!(
                "cannot create a CacheLineFilter: the false-positive rate {rate} is below its \
                 minimum of {MIN_RATE}; use a BloomFilter"
            )));
        }
        let (mut lower_bound, mut upper_bound) = (0.0, MAX_USEFUL_BITS_PER_ITEM);
        for _ in 0..20 {
            let midpoint = f64::midpoint(lower_bound, upper_bound);
            if Self::best_rate(midpoint) > rate {
                lower_bound = midpoint
            } else {
                upper_bound = midpoint
            }
        }
        Self::with_bits_per_item(item_count, upper_bound)
    }

    /// The false-positive rate at `bits_per_item`, with the optimal probe count.
    pub(crate) fn best_rate(bits_per_item: f64) -> f64 {
        choose_probe_count(bits_per_item).1
    }

    /// Adds an item.
    #[inline]
    pub fn insert(&mut self, item: impl AsRef<[u8]>) {
        self.insert_hash(hash_item(item, self.seed));
    }

    /// Adds an item by its 64-bit [hash](Self::get_seed).
    #[inline]
    pub fn insert_hash(&mut self, hash: u64) {
        let index = self.get_line_index(hash);
        self.lines[index].insert(hash as u32, self.probe_count);
    }

    /// False if the item was never inserted; true if it probably was.
    #[inline]
    pub fn contains(&self, item: impl AsRef<[u8]>) -> bool {
        self.contains_hash(hash_item(item, self.seed))
    }

    /// [`contains`](Self::contains), given the item's [hash](Self::get_seed).
    #[inline]
    pub fn contains_hash(&self, hash: u64) -> bool {
        self.lines[self.get_line_index(hash)].contains(hash as u32, self.probe_count)
    }

    /// [`contains`](Self::contains) for each of `items`, with their cache misses overlapped.
    /// The result, a byte for each item, is allocated as by [`Iterator::collect`].
    ///
    /// ```
    /// # let mut filter = siftdb::sketch::CacheLineFilter::with_rate(100, 0.01)?;
    /// filter.insert("apple");
    /// assert_eq!(filter.contains_many(["apple", "pear"]), [true, false]);
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    pub fn contains_many(&self, items: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<bool> {
        self.contains_hashes(items.into_iter().map(|item| hash_item(item, self.seed)))
    }

    /// [`contains_many`](Self::contains_many), given the items' [hashes](Self::get_seed).
    pub fn contains_hashes(&self, hashes: impl IntoIterator<Item = u64>) -> Vec<bool> {
        let mut hashes = hashes.into_iter().fuse();
        let mut results = Vec::with_capacity(hashes.size_hint().0);
        let mut batch = [LineProbe::NEGATIVE; BATCH_SIZE];
        loop {
            let mut len = 0;
            for (slot, hash) in batch.iter_mut().zip(&mut hashes) {
                *slot = self.start_probe(hash);
                len += 1;
            }
            let match_mask = LineProbe::finish_batch(&batch[..len]);
            results.extend((0..len).map(|index| match_mask >> index & 1 == 1));
            if len < BATCH_SIZE {
                return results;
            }
        }
    }

    /// The bits that [`contains`](Self::contains) tests for an item.
    pub fn probed_bits(&self, item: impl AsRef<[u8]>) -> Vec<ProbedBit> {
        self.list_probed_bits(hash_item(item, self.seed))
    }

    pub(crate) fn list_probed_bits(&self, hash: u64) -> Vec<ProbedBit> {
        let index = self.get_line_index(hash);
        let probe_bit = |offset: usize| ProbedBit {
            position: index as u64 * u64::from(LINE_BITS) + offset as u64,
            is_set: self.lines[index].0[offset / 32] >> (offset % 32) & 1 == 1,
        };
        compute_bit_offsets(hash as u32, self.probe_count).map(probe_bit).collect()
    }

    /// Prefetches the line of `hash`.
    #[inline]
    pub(crate) fn start_probe(&self, hash: u64) -> LineProbe<'_> {
        let line = &self.lines[self.get_line_index(hash)];
        prefetch(line);
        LineProbe { line, hash: hash as u32, probe_count: self.probe_count }
    }

    pub(crate) fn move_to_pool(&mut self, pool: &HugePagePool) {
        pool.relocate_array(&mut self.lines);
    }

    /// The hash's high bits select the line, and its low 32 bits select the bits in that line.
    #[inline]
    fn get_line_index(&self, hash: u64) -> usize {
        narrow_index(scale(hash, self.lines.len() as u64))
    }

    fn is_empty(&self) -> bool {
        self.lines.iter().all(|line| line.0 == [0; _])
    }

    /// The size of the bit array: a multiple of 512.
    pub fn bits(&self) -> u64 {
        self.lines.len() as u64 * u64::from(LINE_BITS)
    }

    /// The number of bits that each item sets.
    pub fn hashes(&self) -> u32 {
        self.probe_count
    }

    /// The expected false-positive rate with `item_count` distinct items.
    pub fn predicted_rate(&self, item_count: u64) -> f64 {
        compute_rate(item_count as f64 / self.lines.len() as f64, self.probe_count)
    }

    /// [`clone`](Clone::clone), but fails if memory cannot be allocated.
    pub fn try_clone(&self) -> Result<Self> {
        let lines = copy_array(&self.lines).map_err(AllocationError::into_error)?;
        Ok(Self { lines: lines.into(), ..*self })
    }

    /// [`to_bytes`](Self::to_bytes), but fails if memory cannot be allocated.
    pub fn try_to_bytes(&self) -> Result<Vec<u8>> {
        let array_bytes = size_of_val(&*self.lines);
        encode_sketch(Self::SIGNATURE, self.seed, array_bytes, |output| {
            output.push(self.probe_count as u8);
            output.put_varint(self.lines.len() as u64);
            let start = output.len();
            output.resize(start + array_bytes, 0);
            LittleEndian::write_u32_into(bytemuck::cast_slice(&self.lines), &mut output[start..]);
        })
    }

    /// Deserializes the output of [`to_bytes`](Self::to_bytes). Fails on corruption or if memory
    /// cannot be allocated.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode_sketch(Self::SIGNATURE, bytes, Self::decode_body)
            .map_err(|error| error.within("the cache-line filter"))
    }

    /// Decodes a filter that is embedded in a database, whose seed must be 0.
    pub(crate) fn decode(bytes: &[u8]) -> Decoded<Self> {
        let filter = decode_sketch(Self::SIGNATURE, bytes, Self::decode_body)?;
        require_unseeded(filter.seed)?;
        Ok(filter)
    }

    fn decode_body(decoder: &mut Decoder<'_>, seed: u64) -> Decoded<Self> {
        let (probe_count, line_count) = (decoder.u8()?.into(), decoder.varint()?);
        require((1..=MAX_PROBES).contains(&probe_count), "its probe count is out of range")?;
        require(line_count > 0, "its line count is 0")?;
        let encoded_lines =
            decoder.take_long(line_count.saturating_mul(size_of::<Line>() as u64))?;
        let mut lines = allocate_zeroed::<Line>(line_count)?;
        LittleEndian::read_u32_into(encoded_lines, bytemuck::cast_slice_mut(&mut lines));
        Ok(Self { lines: lines.into(), probe_count, seed })
    }
}

impl fmt::Debug for CacheLineFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("CacheLineFilter");
        fields.field("bits", &self.bits()).field("hashes", &self.probe_count);
        fields.field("seed", &self.seed).finish()
    }
}

/// The probe count with the lowest false-positive rate, and that rate.
fn choose_probe_count(bits_per_item: f64) -> (u32, f64) {
    let items_per_line = f64::from(LINE_BITS) / bits_per_item.min(MAX_USEFUL_BITS_PER_ITEM);
    let candidates = (1..=MAX_PROBES).map(|count| (count, compute_rate(items_per_line, count)));
    candidates.fold((1, 1.0), |best, next| if next.1 < best.1 { next } else { best })
}

/// The probability that all bits of an absent item are set, for Poisson-distributed line loads.
fn compute_rate(items_per_line: f64, probe_count: u32) -> f64 {
    let (line_bits, probe_count) = (f64::from(LINE_BITS), probe_count as usize);
    // `all_set[d]`: the probability that `d` given bits are all set. It starts as the probability
    // that they are all clear; repeated differencing then applies inclusion-exclusion.
    let mut all_set = [0.0; MAX_PROBES as usize + 1];
    for (d, probability) in all_set.iter_mut().enumerate().take(probe_count + 1) {
        let miss_probability = (1.0 - d as f64 / line_bits).powi(probe_count as i32);
        *probability = (-items_per_line * (1.0 - miss_probability)).exp();
    }
    for round in 1..=probe_count {
        for d in (round..=probe_count).rev() {
            all_set[d] = all_set[d - 1] - all_set[d];
        }
    }
    // `distinct[d]`: the probability that the absent item probes exactly `d` distinct bits.
    let mut distinct = [0.0; MAX_PROBES as usize + 1];
    distinct[1] = 1.0;
    for _ in 1..probe_count {
        for d in (1..=probe_count).rev() {
            let repeat_probability = d as f64 / line_bits;
            let new_bit_probability = 1.0 - (d - 1) as f64 / line_bits;
            distinct[d] = distinct[d] * repeat_probability + distinct[d - 1] * new_bit_probability;
        }
    }
    let bit_collision_rate: f64 = distinct.iter().zip(all_set).map(|(a, b)| a * b).sum();
    let hash_collision_rate = items_per_line / 2f64.powi(32);
    (bit_collision_rate.max(0.0) + hash_collision_rate).min(1.0)
}
