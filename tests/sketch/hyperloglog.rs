//! HyperLogLog's accuracy and merging.

use siftdb::sketch::HyperLogLog;
use siftdb::{ErrorKind, Result};

use crate::generate_items;

fn insert_items(mut sketch: HyperLogLog, start: u64, count: u64) -> HyperLogLog {
    generate_items(start, count).for_each(|item| sketch.insert(item));
    sketch
}

/// At 1, 3, 10, 30, ... up to `max_count` items, asserts that the relative error over `trial_count`
/// disjoint sets has the theoretical standard error and no bias, within the sampling error.
fn check_relative_error(precision: u8, max_count: u64, trial_count: u64) -> Result<()> {
    let item_counts = (0..10).flat_map(|power| [1, 3].map(|step| step * 10u64.pow(power)));
    let mut sketches = vec![HyperLogLog::new(precision)?; trial_count as usize];
    let (expected_error, mut inserted_count) = (1.04 / f64::from(1 << precision).sqrt(), 0);
    for count in item_counts.take_while(|&count| count <= max_count) {
        let (mut sum, mut sum_of_squares) = (0.0, 0.0);
        for (trial, sketch) in (0..).zip(&mut sketches) {
            generate_items((trial << 40) + inserted_count, count - inserted_count)
                .for_each(|item| sketch.insert(item));
            let error = sketch.estimate() / count as f64 - 1.0;
            (sum, sum_of_squares) = (sum + error, sum_of_squares + error * error);
        }
        inserted_count = count;
        let trial_count = trial_count as f64;
        let (bias, error) = (sum / trial_count, (sum_of_squares / trial_count).sqrt());
        println!(
            "p = {precision}, {count:>9} items: error {:.3}%, bias {:+.3}%",
            100.0 * error,
            100.0 * bias
        );
        assert!(error <= expected_error * (1.0 + 3.0 / (2.0 * trial_count).sqrt()));
        assert!(bias.abs() <= 3.5 * expected_error / trial_count.sqrt());
    }
    Ok(())
}

#[test]
fn standard_error_matches_the_formula_up_to_100_000_items() -> Result<()> {
    check_relative_error(14, 100_000, 200)?;
    check_relative_error(18, 100_000, 20)?;
    check_relative_error(8, 10_000, 500)
}

#[test]
#[ignore = "takes a minute or two in a release build"]
fn standard_error_matches_the_formula_up_to_100_million_items() -> Result<()> {
    check_relative_error(14, 100_000_000, 300)
}

#[test]
fn the_estimate_is_unbiased_at_minimum_precision() -> Result<()> {
    for count in [1, 10, 1000] {
        let empty = HyperLogLog::new(4)?;
        let total: f64 =
            (0..4000).map(|trial| insert_items(empty.clone(), trial << 40, count).estimate()).sum();
        assert!((total / 4000.0 / count as f64 - 1.0).abs() < 0.02, "{count}: {}", total / 4000.0);
    }
    Ok(())
}

#[test]
fn a_merge_equals_a_sketch_of_both_sets() -> Result<()> {
    let mut first = insert_items(HyperLogLog::default(), 0, 60_000);
    first.merge(&insert_items(HyperLogLog::default(), 40_000, 60_000))?;
    assert_eq!(first, insert_items(HyperLogLog::default(), 0, 100_000));
    assert_eq!(HyperLogLog::default().estimate(), 0.0);
    Ok(())
}

#[test]
fn registers_are_stored_in_12_288_bytes_or_sparsely() {
    const FRAMING_BYTES: usize = 18;
    let get_serialized_size =
        |count| insert_items(HyperLogLog::default(), 0, count).to_bytes().len();
    assert_eq!(get_serialized_size(1_000_000), 12_288 + FRAMING_BYTES);
    assert!(
        get_serialized_size(100) < 300
            && (1000..20_000)
                .step_by(500)
                .all(|n| get_serialized_size(n) <= 12_288 + FRAMING_BYTES)
    );
}

#[test]
fn invalid_and_mismatched_precisions_are_errors() -> Result<()> {
    let mismatched = HyperLogLog::new(12)?.merge(&HyperLogLog::new(13)?);
    for error in [HyperLogLog::new(3).err(), HyperLogLog::new(19).err(), mismatched.err()] {
        assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::InvalidInput));
    }
    Ok(())
}
