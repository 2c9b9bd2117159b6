//! The hash that filters and sketches are built from.

/// XXH3-64 with seed 0. Stored filters depend on it, so it never changes.
///
/// It is not keyed: an adversary who chooses the items can compute false positives offline. To
/// prevent that, pass a keyed hash such as SipHash to the sketches' `*_hash` methods.
///
/// ```
/// assert_eq!(siftdb::sketch::hash(""), 0x2d06_8005_38d3_94c2);
/// ```
#[inline]
pub fn hash(item: impl AsRef<[u8]>) -> u64 {
    xxhash_rust::xxh3::xxh3_64(item.as_ref())
}

/// XXH3-64 with `seed`: the hash function of a seeded sketch. Seed 0 gives [`hash`].
///
/// XXH3 is not cryptographic, so a secret seed does not replace a keyed hash.
///
/// ```
/// use siftdb::sketch::{hash, hash_with_seed};
///
/// assert_eq!(hash_with_seed("apple", 0), hash("apple"));
/// assert_ne!(hash_with_seed("apple", 7), hash("apple"));
/// ```
#[inline]
pub fn hash_with_seed(item: impl AsRef<[u8]>, seed: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(item.as_ref(), seed)
}

/// Maps a hash evenly onto `0..len` without a division. The high bits decide.
#[inline]
pub(crate) fn scale(hash: u64, len: u64) -> u64 {
    ((u128::from(hash) * u128::from(len)) >> 64) as u64
}
