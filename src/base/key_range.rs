//! Ranges of keys. Every form of bound becomes one half-open [`KeySpan`] in the public API.

use std::ops::{
    Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive,
};

use crate::base::key::MAX_KEY_BYTES;
use crate::util::allocation::copy_decoded;
use crate::util::bytewise::{compare, successor};
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, require};

/// A range of keys: `a..b`, `a..`, `..=b`, `..`, or a pair of [`Bound`]s.
///
/// A range whose start is after its end is empty.
pub trait KeyRange {
    /// The lower and upper bound.
    fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>);
}

impl KeyRange for RangeFull {
    fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>) {
        (Bound::Unbounded, Bound::Unbounded)
    }
}

macro_rules! impl_key_range {
    ($($range:ty),*) => {$(
        impl<K: AsRef<[u8]>> KeyRange for $range {
            fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>) {
                (self.start_bound().map(K::as_ref), self.end_bound().map(K::as_ref))
            }
        }
    )*};
}

impl_key_range!(Range<K>, RangeFrom<K>, RangeInclusive<K>, RangeTo<K>, RangeToInclusive<K>);
impl_key_range!((Bound<K>, Bound<K>));

/// The first key after all those that start with `prefix`, if there is one.
///
/// ```
/// assert_eq!(siftdb::prefix_end("user/"), Some(b"user0".to_vec()));
/// assert_eq!(siftdb::prefix_end([0xff]), None);
/// ```
pub fn prefix_end(prefix: impl AsRef<[u8]>) -> Option<Vec<u8>> {
    let prefix = prefix.as_ref();
    let last = prefix.iter().rposition(|&byte| byte != 0xff)?;
    let mut end = prefix[..=last].to_vec();
    end[last] += 1;
    Some(end)
}

/// Limits the size of a bound's copy. The result compares to every valid key as `bound` does, and
/// still exceeds the limit for a range deletion's bounds, which is one byte more than a key's.
#[inline]
pub(crate) fn truncate_bound(bound: &[u8]) -> &[u8] {
    &bound[..bound.len().min(MAX_KEY_BYTES + 2)]
}

/// The keys from `start` up to but excluding `end`. The default is all keys.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub(crate) struct KeySpan {
    pub start: Vec<u8>,
    /// `None` for no upper bound.
    pub end: Option<Vec<u8>>,
}

impl KeySpan {
    pub fn new(range: impl KeyRange) -> Self {
        let (start, end) = range.bounds();
        let start = match start.map(truncate_bound) {
            Bound::Included(key) => key.to_vec(),
            Bound::Excluded(key) => successor(key),
            Bound::Unbounded => Vec::new(),
        };
        let end = match end.map(truncate_bound) {
            Bound::Included(key) => Some(successor(key)),
            Bound::Excluded(key) => Some(key.to_vec()),
            Bound::Unbounded => None,
        };
        Self { start, end }
    }

    pub fn from_prefix(prefix: &[u8]) -> Self {
        let prefix = truncate_bound(prefix);
        Self { start: prefix.to_vec(), end: prefix_end(prefix) }
    }

    /// The smallest span that contains all of `spans`, if there are any.
    pub fn compute_hull<'a>(spans: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut spans = spans.into_iter();
        let mut hull = spans.next()?.clone();
        for span in spans {
            hull.extend_to_cover(span);
        }
        Some(hull)
    }

    #[inline]
    pub fn starts_after(&self, key: &[u8]) -> bool {
        !self.start.is_empty() && compare(key, &self.start).is_lt()
    }

    #[inline]
    pub fn ends_before(&self, key: &[u8]) -> bool {
        self.end.as_ref().is_some_and(|end| compare(key, end).is_ge())
    }

    #[inline]
    pub fn contains(&self, key: &[u8]) -> bool {
        !self.starts_after(key) && !self.ends_before(key)
    }

    pub fn contains_span(&self, other: &Self) -> bool {
        let contains_end = match (&self.end, &other.end) {
            (None, _) => true,
            (Some(_), None) => false,
            (Some(end), Some(other_end)) => other_end <= end,
        };
        self.start <= other.start && contains_end
    }

    pub fn is_empty(&self) -> bool {
        self.ends_before(&self.start)
    }

    pub fn is_unbounded(&self) -> bool {
        self.start.is_empty() && self.end.is_none()
    }

    /// Neither span may be empty.
    pub fn overlaps(&self, other: &Self) -> bool {
        !self.ends_before(&other.start) && !other.ends_before(&self.start)
    }

    /// The keys in both spans.
    pub fn intersect(&self, other: &Self) -> Self {
        let start = (&self.start).max(&other.start).clone();
        Self { start, end: self.end.iter().chain(&other.end).min().cloned() }
    }

    pub fn extend_to_cover(&mut self, other: &Self) {
        if other.start < self.start {
            self.start.clone_from(&other.start);
        }
        if other.end.as_ref().is_none_or(|end| self.ends_before(end)) {
            self.end.clone_from(&other.end);
        }
    }

    /// The end as files store it. Only an empty span could end at the empty key, so the empty key
    /// encodes the absence of an upper bound.
    pub fn get_encoded_end(&self) -> &[u8] {
        self.end.as_deref().unwrap_or_default()
    }

    pub fn from_encoded(start: &[u8], encoded_end: &[u8]) -> Self {
        Self { start: start.into(), end: (!encoded_end.is_empty()).then(|| encoded_end.into()) }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_bytes(&self.start);
        out.put_bytes(self.get_encoded_end());
    }

    /// Rejects an empty span.
    pub fn decode(decoder: &mut Decoder<'_>) -> Decoded<Self> {
        let (start, end) = (copy_decoded(decoder.bytes()?)?, copy_decoded(decoder.bytes()?)?);
        let span = Self { start, end: (!end.is_empty()).then_some(end) };
        require(!span.is_empty(), "a key range is empty")?;
        Ok(span)
    }
}
