//! The false-positive formula of a classic Bloom filter, and parameter validation.

use crate::util::error::{Error, Result};

/// The largest filter: 2^40 bits, or 128 GiB.
const MAX_BITS: u64 = 1 << 40;

/// `(1 - e^(-kn/m))^k`, for `m` bits, `k` hashes and `n` items.
pub(super) fn compute_classic_rate(bit_count: f64, hash_count: u32, item_count: f64) -> f64 {
    (-(-f64::from(hash_count) * item_count / bit_count).exp_m1()).powf(hash_count.into())
}

/// Validates `bit_count` and rounds it up.
pub(super) fn check_bit_count(bit_count: f64) -> Result<u64> {
    if bit_count > 0.0 && bit_count <= MAX_BITS as f64 {
        return Ok(bit_count.ceil() as u64);
    }
    Err(Error::invalid_input(format!(
        "cannot size a filter: the bit count {bit_count:.3e} is out of range; use 1 to 2^40 bits"
    )))
}

pub(super) fn check_rate(rate: f64) -> Result<f64> {
    if rate > 0.0 && rate < 1.0 {
        return Ok(rate);
    }
    Err(Error::invalid_input(format!(
        "cannot size a filter: the false-positive rate {rate} is out of range; use a fraction \
         between 0 and 1"
    )))
}
