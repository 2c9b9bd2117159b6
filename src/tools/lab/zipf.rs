//! Skewed key popularity.

use std::collections::HashMap;

use fastrand::Rng;

use super::KeyList;
use crate::util::hash::{hash, scale};

/// A rank `k` from 1 to `count`, with probability proportional to `k^-exponent`.
///
/// Rejection sampling: a point under the continuous curve is accepted if it lies within the area
/// that belongs to the nearest integer.
pub(super) fn draw_zipf(rng: &mut Rng, count: usize, exponent: f64) -> usize {
    let power = 1.0 - exponent;
    let is_logarithmic = power.abs() < 1e-6;
    let integrate = |x: f64| if is_logarithmic { x.ln() } else { x.powf(power) / power };
    let (low, high) = (integrate(0.5), integrate(count as f64 + 0.5));
    loop {
        let area = low + rng.f64() * (high - low);
        let x = if is_logarithmic { area.exp() } else { (area * power).powf(1.0 / power) };
        let rank = x.round().clamp(1.0, count as f64);
        if area >= integrate(rank + 0.5) - rank.powf(-exponent) {
            return rank as usize;
        }
    }
}

/// An index below `count`, by YCSB's scrambled Zipfian distribution. Ranks are hashed, so popularity
/// is unrelated to a key's age, and collisions leave about 37% of the indexes unreachable.
pub(super) fn draw_skewed_index(rng: &mut Rng, count: usize, exponent: f64) -> usize {
    scale(hash(draw_zipf(rng, count, exponent).to_le_bytes()), count as u64) as usize
}

/// `draw_count` draws with replacement, by Zipf's law, from a population of `population_size` keys of
/// which `sample` is a uniform sample. Returns none if `sample` is empty.
///
/// The first draw of a rank assigns it an unused key of `sample`, so keys repeat exactly as often as
/// ranks do. That needs `sample` to be the whole population, or to have at least `draw_count` keys.
pub(super) fn draw_keys(
    sample: &KeyList,
    population_size: usize,
    draw_count: usize,
    exponent: f64,
    seed: u64,
) -> KeyList {
    let mut keys = KeyList::default();
    if sample.is_empty() {
        return keys;
    }
    let mut rng = Rng::with_seed(seed);
    let mut unused_indexes: Vec<_> = (0..sample.len()).collect();
    let mut index_by_rank = HashMap::new();
    for _ in 0..draw_count {
        let rank = draw_zipf(&mut rng, population_size, exponent);
        let index = index_by_rank.entry(rank).or_insert_with(|| match unused_indexes.len() {
            0 => rng.usize(..sample.len()),
            unused_count => unused_indexes.swap_remove(rng.usize(..unused_count)),
        });
        keys.push(sample.get(*index));
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_zipfs_law() {
        for exponent in [0.0, 0.5, 0.99, 1.0, 2.0] {
            let (mut rng, mut counts) = (Rng::with_seed(1), [0.0; 100]);
            (0..200_000).for_each(|_| counts[draw_zipf(&mut rng, 100, exponent) - 1] += 1.0);
            let get_weight = |rank: usize| (rank as f64).powf(-exponent);
            let total_weight: f64 = (1..=100).map(get_weight).sum();
            for rank in [1, 2, 10, 100] {
                let expected = 200_000.0 * get_weight(rank) / total_weight;
                let error = (counts[rank - 1] - expected).abs();
                assert!(error < 4.0 * expected.sqrt(), "rank {rank}, exponent {exponent}");
            }
        }
    }

    #[test]
    fn keys_repeat_as_often_as_draws_from_the_population() {
        let sample: KeyList = (0..2000u32).map(u32::to_be_bytes).collect();
        for (population_size, draw_count) in [(2000, 2000), (2000, 40_000), (20_000, 2000)] {
            let keys = draw_keys(&sample, population_size, draw_count, 0.0, 1);
            let distinct_count = keys.iter().collect::<std::collections::HashSet<_>>().len();
            let draws_per_key = draw_count as f64 / population_size as f64;
            let expected = population_size as f64 * (1.0 - (-draws_per_key).exp());
            assert!(
                (distinct_count as f64 - expected).abs() < 50.0,
                "{distinct_count}, {expected}"
            );
        }
    }
}
