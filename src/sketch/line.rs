//! One 512-bit line of a cache-line filter, and its probe sequence.
//!
//! Probe `i` of a 32-bit hash `h` is the bit numbered by the top nine bits of `h * MULTIPLIERS[i]`.
//! The AVX2 and portable implementations both compute that, so results are the same on any CPU.
#![allow(unsafe_code)]

use bytemuck::{Pod, Zeroable};

pub(super) const LINE_BITS: u32 = 512;
pub(super) const MAX_PROBES: u32 = 16;

/// Arbitrary odd numbers. Stored filters depend on them.
const MULTIPLIERS: [u32; MAX_PROBES as usize] = [
    0xc8d3_73a5,
    0xdd6a_45ad,
    0xac43_2aa7,
    0x39f7_4979,
    0x2323_328b,
    0x0b95_5209,
    0x0f42_0a63,
    0x5dbd_30db,
    0x9ce4_975b,
    0xe8e1_e733,
    0x2ca4_0b89,
    0xa87b_4509,
    0x728f_2107,
    0x42d8_e617,
    0x047f_c345,
    0x61f6_123d,
];

#[derive(Clone, Copy, Eq, PartialEq, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Line(pub [u32; 16]);

#[inline]
pub(super) fn compute_bit_offsets(hash: u32, probe_count: u32) -> impl Iterator<Item = usize> {
    MULTIPLIERS
        .iter()
        .take(probe_count as usize)
        .map(move |&m| (hash.wrapping_mul(m) >> 23) as usize)
}

impl Line {
    #[inline]
    pub fn insert(&mut self, hash: u32, probe_count: u32) {
        for bit in compute_bit_offsets(hash, probe_count) {
            self.0[bit / 32] |= 1 << (bit % 32);
        }
    }

    #[inline]
    pub fn contains(&self, hash: u32, probe_count: u32) -> bool {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2.
            return unsafe { self.contains_avx2(hash, probe_count) };
        }
        self.contains_portable(hash, probe_count)
    }

    /// No early exit: a mispredicted branch costs more than the remaining probes.
    #[inline]
    fn contains_portable(&self, hash: u32, probe_count: u32) -> bool {
        compute_bit_offsets(hash, probe_count)
            .fold(1, |all_set, bit| all_set & self.0[bit / 32] >> (bit % 32))
            == 1
    }

    /// Tests eight bits at a time.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    #[inline]
    fn contains_avx2(&self, hash: u32, probe_count: u32) -> bool {
        use std::arch::x86_64::*;

        let [low_half, high_half]: [__m256i; 2] = bytemuck::cast(self.0);
        let [first_eight, last_eight]: [__m256i; 2] = bytemuck::cast(MULTIPLIERS);
        let test_bits = |multipliers: __m256i| {
            let products = _mm256_mullo_epi32(_mm256_set1_epi32(hash as i32), multipliers);
            // A product's top bit selects the half, the next three the word, the next five the bit.
            let word_in_half = _mm256_srli_epi32::<28>(products);
            let words = _mm256_castps_si256(_mm256_blendv_ps(
                _mm256_castsi256_ps(_mm256_permutevar8x32_epi32(low_half, word_in_half)),
                _mm256_castsi256_ps(_mm256_permutevar8x32_epi32(high_half, word_in_half)),
                _mm256_castsi256_ps(products),
            ));
            let bits_above =
                _mm256_andnot_si256(_mm256_srli_epi32::<23>(products), _mm256_set1_epi32(31));
            _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_sllv_epi32(words, bits_above))) as u32
        };
        let mut set_mask = test_bits(first_eight);
        if probe_count > 8 {
            set_mask |= test_bits(last_eight) << 8;
        }
        (!set_mask).trailing_zeros() >= probe_count
    }
}

/// A lookup whose line has been selected, and is usually being prefetched.
#[derive(Clone, Copy)]
pub(crate) struct LineProbe<'a> {
    pub(super) line: &'a Line,
    pub(super) hash: u32,
    pub(super) probe_count: u32,
}

impl LineProbe<'_> {
    /// A placeholder whose result is false.
    pub const NEGATIVE: Self = Self { line: &Line([0; _]), hash: 0, probe_count: 1 };

    /// Whether the filter may contain the item.
    #[inline]
    pub fn finish_probe(self) -> bool {
        self.line.contains(self.hash, self.probe_count)
    }

    /// Bit `i` is the result of `probes[i]`. Detecting AVX2 once lets the lookup be inlined.
    #[inline]
    pub fn finish_batch(probes: &[Self]) -> u64 {
        debug_assert!(probes.len() <= u64::BITS as usize);
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn finish_batch_avx2(probes: &[LineProbe<'_>]) -> u64 {
                let mut mask = 0;
                for (index, probe) in probes.iter().enumerate() {
                    mask |=
                        u64::from(probe.line.contains_avx2(probe.hash, probe.probe_count)) << index;
                }
                mask
            }
            // SAFETY: the CPU has AVX2.
            return unsafe { finish_batch_avx2(probes) };
        }
        probes.iter().rev().fold(0, |mask, probe| 2 * mask + u64::from(probe.finish_probe()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn avx2_and_portable_lookups_return_equal_results() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut match_count = 0;
        for _ in 0..100_000 {
            let line = Line(std::array::from_fn(|_| rng.u32(..) | rng.u32(..) | rng.u32(..)));
            let (hash, probe_count) = (rng.u32(..), rng.u32(1..=MAX_PROBES));
            assert_eq!(line.contains(hash, probe_count), line.contains_portable(hash, probe_count));
            match_count += u32::from(line.contains(hash, probe_count));
        }
        assert!((20_000..60_000).contains(&match_count), "both results must be exercised");
    }
}
