//! Measured false-positive rates against their formulas, and the filter operations.

use siftdb::sketch::{
    BloomFilter, BloomShape, CacheLineFilter, CountingBloomFilter, ScalableBloomFilter,
};
use siftdb::{ErrorKind, Result};

use crate::generate_items;

const ABSENT_ITEM_COUNT: u64 = 500_000;

fn measure_rate(contains: impl Fn([u8; 8]) -> bool) -> f64 {
    generate_items(1 << 40, ABSENT_ITEM_COUNT).filter(|&item| contains(item)).count() as f64
        / ABSENT_ITEM_COUNT as f64
}

/// Allows four standard errors of sampling, plus `relative_tolerance` for variance between filters.
#[track_caller]
fn assert_near(measured: f64, predicted: f64, relative_tolerance: f64) {
    let tolerance =
        4.0 * (predicted / ABSENT_ITEM_COUNT as f64).sqrt() + relative_tolerance * predicted;
    assert!(
        (measured - predicted).abs() <= tolerance,
        "measured {measured}, predicted {predicted}"
    );
}

fn insert_items(mut filter: BloomFilter, start: u64, count: u64) -> BloomFilter {
    generate_items(start, count).for_each(|item| _ = filter.insert(item));
    filter
}

#[test]
fn rate_is_0_819_percent_at_10_bits_per_item() -> Result<()> {
    let filter = insert_items(BloomFilter::new(10_000_000, 7)?, 0, 1_000_000);
    assert!(generate_items(0, 1_000_000).all(|item| filter.contains(item)));
    assert!((filter.shape().predicted_rate(1_000_000) - 0.00819).abs() < 5e-6);
    assert_near(measure_rate(|item| filter.contains(item)), 0.00819, 0.0);
    assert!((filter.estimated_items() - 1e6).abs() < 2000.0);
    assert!((1_250_000..1_250_032).contains(&filter.to_bytes().len()));
    Ok(())
}

#[test]
fn a_filter_over_capacity_reports_its_fill_ratio_and_rate() -> Result<()> {
    let filter = insert_items(BloomFilter::new(1000, 3)?, 0, 800);
    assert!((filter.shape().predicted_fill(800) - 0.91).abs() < 0.005);
    assert!((filter.fill_ratio() - 0.91).abs() < 0.02);
    assert!((filter.false_positive_rate() - 0.75).abs() < 0.05);
    assert_near(measure_rate(|item| filter.contains(item)), filter.false_positive_rate(), 0.0);
    assert_eq!(insert_items(filter, 0, 100_000).estimated_items(), f64::INFINITY);
    Ok(())
}

#[test]
fn small_filters_achieve_low_false_positive_rates() -> Result<()> {
    let filter = insert_items(BloomFilter::with_rate(50, 1e-6)?, 0, 50);
    assert!(measure_rate(|item| filter.contains(item)) < 1e-5);
    Ok(())
}

#[test]
fn a_union_equals_a_filter_of_both_sets() -> Result<()> {
    let empty = BloomFilter::with_rate(2000, 0.01)?;
    let mut first = insert_items(empty.clone(), 0, 1200);
    first.union(&insert_items(empty.clone(), 800, 1200))?;
    assert_eq!(first, insert_items(empty, 0, 2000));
    assert!(!first.insert(0u64.to_le_bytes()) && first.insert("new"));
    Ok(())
}

#[test]
fn invalid_parameters_and_mismatched_shapes_are_errors() -> Result<()> {
    let mut errors = vec![
        BloomFilter::new(0, 3).err(),
        BloomFilter::new(u64::MAX, 3).err(),
        BloomFilter::new(100, 0).err(),
        BloomFilter::new(100, 65).err(),
        BloomFilter::with_rate(u64::MAX, 0.01).err(),
        BloomShape::for_bits(10, 0).err(),
        CacheLineFilter::with_bits_per_item(10, f64::NAN).err(),
        CacheLineFilter::with_bits_per_item(10, f64::INFINITY).err(),
        CacheLineFilter::with_rate(10, 1e-9).err(),
        BloomFilter::new(100, 3)?.union(&BloomFilter::new(101, 3)?).err(),
        BloomFilter::new(100, 3)?.union(&BloomFilter::new(100, 4)?).err(),
    ];
    for rate in [0.0, 1.0, -0.5, f64::NAN] {
        errors.push(BloomFilter::with_rate(10, rate).err());
        errors.push(CacheLineFilter::with_rate(10, rate).err());
        errors.push(CountingBloomFilter::with_rate(10, rate).err());
        errors.push(ScalableBloomFilter::with_rate(10, rate).err());
    }
    for (case, error) in errors.into_iter().enumerate() {
        assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::InvalidInput), "case {case}");
    }
    Ok(())
}

#[test]
fn cache_line_rate_matches_the_prediction_for_structured_keys() -> Result<()> {
    let patterns: [fn(u64) -> Vec<u8>; 3] = [
        |i| i.to_be_bytes().into(),
        |i| format!("{i:016}").into(),
        |i| format!("/home/shared/projects/archive/2026/{i}.txt").into(),
    ];
    for pattern in patterns {
        let absent_items: Vec<_> = (100_000..100_000 + ABSENT_ITEM_COUNT).map(pattern).collect();
        for bits in [5.0, 10.0, 16.0, 24.0] {
            let mut filter = CacheLineFilter::with_bits_per_item(100_000, bits)?;
            (0..100_000).for_each(|i| filter.insert(pattern(i)));
            assert!(filter.contains_many((0..100_000).map(pattern)).iter().all(|&found| found));
            let false_positive_count =
                absent_items.iter().filter(|item| filter.contains(item)).count();
            assert_near(
                false_positive_count as f64 / ABSENT_ITEM_COUNT as f64,
                filter.predicted_rate(100_000),
                0.05,
            );
        }
    }
    Ok(())
}

#[test]
fn batched_lookups_match_single_lookups() -> Result<()> {
    let mut filter = CacheLineFilter::with_rate(500, 0.05)?;
    assert!((0.03..=0.05).contains(&filter.predicted_rate(500)));
    (0..1000u64).step_by(2).for_each(|i| filter.insert(i.to_le_bytes()));
    for count in [0, 1, 63, 64, 65, 128, 1000] {
        let expected: Vec<_> = generate_items(0, count).map(|item| filter.contains(item)).collect();
        assert_eq!(filter.contains_many(generate_items(0, count)), expected);
    }
    Ok(())
}

#[test]
fn remove_deletes_only_the_given_items() -> Result<()> {
    let mut filter = CountingBloomFilter::with_rate(20_000, 0.01)?;
    generate_items(0, 20_000).for_each(|item| filter.insert(item));
    assert_near(measure_rate(|item| filter.contains(item)), filter.false_positive_rate(), 0.0);
    assert!(generate_items(0, 10_000).all(|item| filter.remove(item)));
    assert!(generate_items(10_000, 10_000).all(|item| filter.remove(item)));
    assert!(!filter.remove("never inserted"));
    assert_eq!(filter, CountingBloomFilter::with_rate(20_000, 0.01)?);
    Ok(())
}

#[test]
fn overflowing_counters_never_cause_a_false_negative() -> Result<()> {
    let mut filter = CountingBloomFilter::new(63, 3)?;
    generate_items(0, 1000).for_each(|item| filter.insert(item));
    assert!(generate_items(1, 999).all(|item| filter.remove(item)));
    assert!(generate_items(0, 1).all(|item| filter.contains(item)));
    Ok(())
}

#[test]
fn a_scalable_filter_stays_within_its_target_rate_as_it_grows() -> Result<()> {
    for target in [0.05, 0.001] {
        let mut filter = ScalableBloomFilter::with_rate(1, target)?;
        for count in [300, 30_000, 300_000] {
            generate_items(0, count).try_for_each(|item| filter.insert(item).map(drop))?;
            assert!(generate_items(0, count).all(|item| filter.contains(item)));
            assert!(measure_rate(|item| filter.contains(item)) <= target);
        }
        assert!(filter.bits() < 4 * BloomShape::for_rate(300_000, target)?.bits());
    }
    Ok(())
}
