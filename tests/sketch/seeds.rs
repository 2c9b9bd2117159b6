//! Seeded sketches: accuracy on sharded keys, serialization, and seed mismatches.

use std::sync::LazyLock;

use siftdb::sketch::{
    BloomFilter, CacheLineFilter, CountingBloomFilter, HyperLogLog, ScalableBloomFilter, hash,
    hash_with_seed,
};
use siftdb::{ErrorKind, Result};

use crate::{append_checksum, generate_items};

const SEED: u64 = 12_345;
const OTHER_SEED: u64 = 678;
const KEY_COUNT: usize = 10_000;
const ABSENT_KEY_COUNT: usize = 30_000;
const RATE: f64 = 0.01;

/// Two shards by the unseeded hash: its low byte is 0, or it is in the lowest quarter of its range.
/// Each has `KEY_COUNT` keys to insert, then `ABSENT_KEY_COUNT` to look up.
static SHARDS: LazyLock<[Vec<[u8; 8]>; 2]> = LazyLock::new(|| {
    let predicates: [fn(u64) -> bool; 2] = [|hash| hash % 256 == 0, |hash| hash < 1 << 62];
    predicates.map(|is_in_shard| {
        let keys = generate_items(0, u64::MAX).filter(|key| is_in_shard(hash(key)));
        keys.take(KEY_COUNT + ABSENT_KEY_COUNT).collect()
    })
});

/// Inserts a shard's keys, asserts that all are found, and returns the false-positive rate.
macro_rules! measure_rate {
    ($filter:expr, $shard:expr) => {{
        let (mut filter, (keys, absent_keys)) = ($filter, $shard.split_at(KEY_COUNT));
        keys.iter().for_each(|key| _ = filter.insert(key));
        assert!(keys.iter().all(|key| filter.contains(key)));
        absent_keys.iter().filter(|key| filter.contains(key)).count() as f64
            / ABSENT_KEY_COUNT as f64
    }};
}

/// Runs `$body` with `$empty` bound to an empty sketch of each type that takes a seed, and
/// `$sketch` naming that type.
macro_rules! for_each_sketch {
    (|$empty:ident: $sketch:ident| $body:block) => {
        for_each_sketch!(@ $empty $sketch $body BloomFilter::with_rate(1000, RATE));
        for_each_sketch!(@ $empty $sketch $body CacheLineFilter::with_rate(1000, RATE));
        for_each_sketch!(@ $empty $sketch $body CountingBloomFilter::with_rate(1000, RATE));
        for_each_sketch!(@ $empty $sketch $body ScalableBloomFilter::with_rate(1, RATE));
        for_each_sketch!(@ $empty $sketch $body HyperLogLog::new(12));
    };
    (@ $empty:ident $sketch:ident $body:block $type:ident::$constructor:ident $arguments:tt) => {{
        type $sketch = $type;
        let $empty: $sketch = $type::$constructor $arguments?;
        #[allow(clippy::let_unit_value, reason = "`insert` returns `()` for only some types")]
        $body
    }};
}

#[track_caller]
fn assert_error_names_both_seeds<T>(result: Result<T>) {
    let error = result.err().expect("the seeds differ");
    let message = error.to_string();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!([SEED, OTHER_SEED].iter().all(|seed| message.contains(&seed.to_string())), "{message}");
}

#[test]
fn seeded_filters_have_the_nominal_rate_on_sharded_keys() -> Result<()> {
    let tolerance = 4.0 * (RATE / ABSENT_KEY_COUNT as f64).sqrt();
    let key_count = KEY_COUNT as u64;
    for shard in &*SHARDS {
        let rates = [
            measure_rate!(BloomFilter::with_rate(key_count, RATE)?.with_seed(SEED)?, shard),
            measure_rate!(CacheLineFilter::with_rate(key_count, RATE)?.with_seed(SEED)?, shard),
            measure_rate!(CountingBloomFilter::with_rate(key_count, RATE)?.with_seed(SEED)?, shard),
        ];
        assert!(rates.iter().all(|rate| (rate - RATE).abs() < tolerance), "{rates:?}");
        let rate = measure_rate!(ScalableBloomFilter::with_rate(1, RATE)?.with_seed(SEED)?, shard);
        assert!(rate <= RATE, "{rate}");
    }
    // Control: with seed 0, the second shard uses only a quarter of the lines.
    let unseeded_rate = measure_rate!(CacheLineFilter::with_rate(key_count, RATE)?, SHARDS[1]);
    assert!(unseeded_rate > 10.0 * RATE, "{unseeded_rate}");
    Ok(())
}

#[test]
fn a_seeded_hyperloglog_has_the_nominal_error_on_sharded_keys() -> Result<()> {
    for shard in &*SHARDS {
        let measure_error = |seed| -> Result<f64> {
            let mut sketch = HyperLogLog::new(12)?.with_seed(seed)?;
            shard.iter().for_each(|key| sketch.insert(key));
            Ok((sketch.estimate() / shard.len() as f64 - 1.0).abs())
        };
        let (seeded_error, unseeded_error) = (measure_error(SEED)?, measure_error(0)?);
        assert!(seeded_error < 3.0 * 1.04 / 64.0, "{seeded_error}");
        assert!(unseeded_error > 0.5, "{unseeded_error}");
    }
    Ok(())
}

#[test]
fn item_methods_and_hash_methods_use_the_same_seed() -> Result<()> {
    for_each_sketch!(|empty: Sketch| {
        let mut by_item = empty.with_seed(SEED)?;
        let mut by_hash = by_item.clone();
        for item in generate_items(0, 1000) {
            _ = by_item.insert(item);
            _ = by_hash.insert_hash(hash_with_seed(item, SEED));
        }
        assert_eq!(by_item, by_hash);
    });

    let mut filter = CacheLineFilter::with_rate(1000, RATE)?.with_seed(SEED)?;
    filter.insert("apple");
    assert_eq!(filter.contains_many(["apple", "pear"]), [true, false]);
    assert!(filter.probed_bits("apple").iter().all(|bit| bit.is_set));

    let mut filter = CountingBloomFilter::with_rate(1000, RATE)?.with_seed(SEED)?;
    filter.insert("apple");
    assert!(filter.remove("apple") && !filter.contains("apple"));
    Ok(())
}

#[test]
fn version_2_is_the_seed_followed_by_the_version_1_body() -> Result<()> {
    for_each_sketch!(|empty: Sketch| {
        let (mut unseeded, mut seeded) = (empty.clone().with_seed(0)?, empty.with_seed(SEED)?);
        for hash in generate_items(0, 1000).map(hash) {
            _ = (unseeded.insert_hash(hash), seeded.insert_hash(hash));
        }
        let version_1 = unseeded.to_bytes();
        assert_eq!(version_1[8..12], 1u32.to_le_bytes());
        let encode_with_seed = |version: u32, seed: u64| {
            let (magic, body) = (&version_1[..8], &version_1[12..version_1.len() - 4]);
            let mut bytes = [magic, &version.to_le_bytes(), &seed.to_le_bytes(), body].concat();
            append_checksum(&mut bytes);
            bytes
        };
        assert_eq!(seeded.to_bytes(), encode_with_seed(2, SEED));
        let decoded = Sketch::from_bytes(&seeded.to_bytes())?;
        assert_eq!((decoded.get_seed(), decoded), (SEED, seeded));
        for (version, seed, expected) in
            [(2, 0, ErrorKind::Corruption), (3, SEED, ErrorKind::UnsupportedVersion)]
        {
            let result = Sketch::from_bytes(&encode_with_seed(version, seed));
            assert_eq!(result.map_err(|error| error.kind()), Err(expected));
        }
    });
    Ok(())
}

#[test]
fn the_seed_of_a_non_empty_sketch_cannot_change() -> Result<()> {
    for_each_sketch!(|empty: Sketch| {
        let mut sketch = empty.with_seed(SEED)?;
        _ = sketch.insert("apple");
        assert_eq!(sketch.clone().with_seed(SEED)?, sketch);
        assert_error_names_both_seeds(
            Sketch::from_bytes(&sketch.to_bytes())?.with_seed(OTHER_SEED),
        );
        assert_error_names_both_seeds(sketch.with_seed(OTHER_SEED));
    });
    Ok(())
}

#[test]
fn comparison_requires_equal_seeds() -> Result<()> {
    for_each_sketch!(|empty: Sketch| {
        let (first, other) = (empty.clone().with_seed(SEED)?, empty.with_seed(OTHER_SEED)?);
        assert_error_names_both_seeds(first.try_eq(&other));
        assert_ne!(first, other);
        let mut second = first.clone();
        assert!(first.try_eq(&second)?);
        _ = second.insert("apple");
        assert!(!first.try_eq(&second)?);
    });
    Ok(())
}

#[test]
fn merging_requires_equal_seeds() -> Result<()> {
    let create_sketches = |seed, item: &str| -> Result<_> {
        let mut filter = BloomFilter::with_rate(1000, RATE)?.with_seed(seed)?;
        let mut sketch = HyperLogLog::default().with_seed(seed)?;
        filter.insert(item);
        sketch.insert(item);
        Ok((filter, sketch))
    };
    for seed in [0, SEED] {
        let (mut filter, mut sketch) = create_sketches(seed, "apple")?;
        let (stored_filter, stored_sketch) = create_sketches(seed, "pear")?;
        filter.union(&BloomFilter::from_bytes(&stored_filter.to_bytes())?)?;
        sketch.merge(&HyperLogLog::from_bytes(&stored_sketch.to_bytes())?)?;
        assert!(filter.contains("apple") && filter.contains("pear"));
        assert_eq!(sketch.estimate().round(), 2.0);
    }
    let (mut filter, mut sketch) = create_sketches(SEED, "apple")?;
    let (other_filter, other_sketch) = create_sketches(OTHER_SEED, "pear")?;
    assert_error_names_both_seeds(filter.union(&other_filter));
    assert_error_names_both_seeds(sketch.merge(&other_sketch));
    assert_eq!((filter, sketch), create_sketches(SEED, "apple")?);
    Ok(())
}
