//! The bytes that reads return.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::base::key::{Entry, EntryKind};
use crate::util::allocation::copy_bytes;
use crate::util::error::Result;

/// From this size on, sharing a verified copy of a value beats checking and copying it on each read.
pub(crate) const SHARED_VALUE_BYTES: usize = 16 << 10;
/// The same for a value from a blob file, if it is on the heap already.
const MIN_SHARED_BLOB_BYTES: usize = 1 << 10;

/// A key or value that owns its bytes. It derefs to `[u8]` and pins nothing in the database.
///
/// Up to 24 bytes are held inline, so most keys cost no allocation. A get of a large value shares
/// its bytes with the cache. It compares equal to any string or slice of the same bytes.
#[derive(Clone, Default)]
pub struct Value(Storage);

#[derive(Clone)]
enum Storage {
    Owned(SmallVec<u8, 24>),
    Shared(Bytes),
}

impl Default for Storage {
    fn default() -> Self {
        Self::Owned(SmallVec::new())
    }
}

/// A borrowed value, and the heap block that contains it if that block can be shared.
#[derive(Clone, Copy)]
pub(crate) struct ValueRef<'a> {
    pub bytes: &'a [u8],
    pub block: Option<&'a Bytes>,
}

/// The value of an entry, as the entry holds it.
#[derive(Clone, Copy)]
pub(crate) enum StoredValue<'a> {
    Inline(ValueRef<'a>),
    /// An encoded pointer, which only a read that needs the value follows.
    BlobPointer(&'a [u8]),
}

impl<'a> StoredValue<'a> {
    /// The value resolver: what a read returns for the newest visible version of a key.
    #[inline(always)]
    pub fn resolve_entry(entry: Entry<'a>, block: Option<&'a Bytes>) -> Option<Self> {
        match entry.kind {
            EntryKind::Put => Some(Self::Inline(ValueRef { bytes: entry.value, block })),
            EntryKind::BlobPointer => Some(Self::BlobPointer(entry.value)),
            EntryKind::Delete | EntryKind::DeleteRange => None,
        }
    }
}

impl ValueRef<'_> {
    pub const EMPTY: Self = Self { bytes: &[], block: None };

    /// Fails if there is no memory for the copy.
    #[inline]
    pub fn to_value(self) -> Result<Value> {
        let fills_block = || self.block.is_some_and(|block| block.len() == self.bytes.len());
        let len = self.bytes.len();
        if len < MIN_SHARED_BLOB_BYTES || (len < SHARED_VALUE_BYTES && !fills_block()) {
            return Ok(self.bytes.into());
        }
        // A large value has a block to itself, so sharing the block retains little else.
        Ok(Value(match self.block {
            Some(block) => Storage::Shared(block.slice_ref(self.bytes)),
            None => Storage::Owned(copy_bytes(self.bytes)?.into()),
        }))
    }
}

impl Value {
    /// Fails if there is no memory for the copy.
    pub(crate) fn try_copy(bytes: &[u8]) -> Result<Self> {
        ValueRef { bytes, block: None }.to_value()
    }
}

impl Deref for Value {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::Owned(bytes) => bytes,
            Storage::Shared(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for Value {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for Value {
    #[inline]
    fn eq(&self, other: &T) -> bool {
        **self == *other.as_ref()
    }
}

impl Eq for Value {}

impl Ord for Value {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        (**self).cmp(other)
    }
}

impl PartialOrd for Value {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl Borrow<[u8]> for Value {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl From<&[u8]> for Value {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self(Storage::Owned(SmallVec::from(bytes)))
    }
}

impl From<Value> for Vec<u8> {
    fn from(value: Value) -> Self {
        match value.0 {
            Storage::Owned(bytes) => bytes.into_vec(),
            Storage::Shared(bytes) => bytes.into(),
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b\"{}\"", self.escape_ascii())
    }
}

/// Serialises as a string, in which whatever is not printable ASCII is escaped as in a Rust literal.
#[cfg(feature = "serde")]
impl serde::Serialize for Value {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&self.escape_ascii())
    }
}
