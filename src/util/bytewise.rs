//! Bytewise key order (LevelDB's `BytewiseComparator`), and abbreviated keys that speed it up.

use std::cmp::Ordering;

/// The first eight bytes of `key`, zero-padded, as a number. Two different results order their
/// keys; equal results require a comparison of the whole keys.
#[inline(always)]
pub(crate) fn abbreviate_key(key: &[u8]) -> u64 {
    if let Some(first) = key.first_chunk() {
        return u64::from_be_bytes(*first);
    }
    // Loads that overlap cover every length without a loop or a call to memcpy.
    let len = key.len();
    if let (Some(first), Some(last)) = (key.first_chunk(), key.last_chunk()) {
        let (first, last) = (u32::from_be_bytes(*first), u32::from_be_bytes(*last));
        return u64::from(first) << 32 | u64::from(last) << (64 - 8 * len);
    }
    let byte_at = |at: usize| u64::from(key[at]) << (56 - 8 * at);
    if len == 0 { 0 } else { byte_at(0) | byte_at(len / 2) | byte_at(len - 1) }
}

/// The [`abbreviate_key`] of what follows the first `skip` bytes.
#[inline]
pub(crate) fn abbreviate_key_after(key: &[u8], skip: usize) -> u64 {
    abbreviate_key(key.get(skip..).unwrap_or_default())
}

/// Like [`abbreviate_key`], for the first sixteen bytes.
#[inline]
pub(crate) fn abbreviate_key_wide(key: &[u8]) -> u128 {
    match key.first_chunk() {
        Some(first) => u128::from_be_bytes(*first),
        None => u128::from(abbreviate_key(key)) << 64 | u128::from(abbreviate_key_after(key, 8)),
    }
}

/// Bytewise order. Most pairs differ in their first eight bytes, which saves the call to memcmp.
#[inline(always)]
pub(crate) fn compare(a: &[u8], b: &[u8]) -> Ordering {
    match (a.first_chunk(), b.first_chunk()) {
        (Some(a), Some(b)) if a != b => u64::from_be_bytes(*a).cmp(&u64::from_be_bytes(*b)),
        (Some(_), Some(_)) => a.cmp(b),
        _ => compare_short(a, b),
    }
}

/// Out of line, so that each caller inlines only a few instructions.
#[inline(never)]
fn compare_short(a: &[u8], b: &[u8]) -> Ordering {
    abbreviate_key(a).cmp(&abbreviate_key(b)).then_with(|| a.cmp(b))
}

#[inline]
pub(crate) fn common_prefix_len(a: &[u8], b: &[u8]) -> usize {
    let limit = a.len().min(b.len());
    let mut len = 0;
    while len < limit {
        let difference = abbreviate_key(&a[len..]) ^ abbreviate_key(&b[len..]);
        len += difference.leading_zeros() as usize / 8;
        if difference != 0 {
            break;
        }
    }
    len.min(limit)
}

/// The least key greater than `key`.
pub(crate) fn successor(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Keys that have equal abbreviations, are prefixes of each other, and hold 0x00 and 0xff.
    pub fn generate_edge_case_key(rng: &mut fastrand::Rng) -> Vec<u8> {
        let mut key = vec![b'p'; [0, 0, 3, 7, 8, 21][rng.usize(..6)]];
        key.extend((0..rng.usize(..7)).map(|_| [0, 1, b'p', 0xff][rng.usize(..4)]));
        key
    }

    #[test]
    fn abbreviations_agree_with_bytewise_comparison() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let (a, b) = (generate_edge_case_key(&mut rng), generate_edge_case_key(&mut rng));
            assert_eq!(abbreviate_key(&a).to_be_bytes(), [&a[..], &[0; 8]].concat()[..8]);
            assert_eq!(compare(&a, &b), a.cmp(&b));
            let common = a.iter().zip(&b).take_while(|(a, b)| a == b).count();
            assert_eq!(common_prefix_len(&a, &b), common);
        }
    }
}
