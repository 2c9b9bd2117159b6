//! Entries, sequence numbers and keyspace ids (LevelDB's `db/dbformat.h`).
//!
//! LevelDB appends the sequence number to the user key, and sorts by both. Here they are separate
//! fields. Memtables and runs are ordered by age, so a sequence number decides only which readers
//! see an entry, and compaction sets it to zero once all of them do.

use crate::util::error::{Decoded, Malformed};
use crate::util::hash::hash_with_seed;

/// The longest key: 64 KiB.
pub const MAX_KEY_BYTES: usize = 64 << 10;
/// The longest value: 1 GiB.
pub const MAX_VALUE_BYTES: usize = 1 << 30;

/// The position of a write in the database's history. The first write has number 1.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct SequenceNumber(pub u64);

impl SequenceNumber {
    /// Visible to every reader.
    pub const ZERO: Self = Self(0);
    /// A reader at this number sees every write, including those not yet published.
    pub const ALL_WRITES: Self = Self(u64::MAX - 1);
    /// Greater than the sequence number of every write and reader.
    pub const NEVER: Self = Self(u64::MAX);
}

/// Identifies one LSM tree of a database. All trees share the WAL, the memtable and the manifest.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct KeyspaceId(pub u32);

impl KeyspaceId {
    pub const DEFAULT: Self = Self(0);
    pub const MAX: Self = Self(u32::MAX - 2);
    /// Never allocated. It stands for a keyspace of another database.
    pub const INVALID: Self = Self(u32::MAX - 1);
}

/// What a write does to its key (LevelDB's `ValueType`).
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) enum EntryKind {
    /// A tombstone. It hides the older versions of its key until compaction drops them.
    #[default]
    Delete = 0,
    Put = 1,
    /// In a batch or a memtable, a range tombstone. From a merging iterator, an entry that a range
    /// tombstone hides. Data blocks never store this kind.
    DeleteRange = 2,
    /// A put whose value is in a blob file. Only data blocks store this kind.
    BlobPointer = 3,
}

impl EntryKind {
    /// Decodes the kinds that apply to a single key.
    #[inline]
    pub fn decode_point(code: u8) -> Decoded<Self> {
        match code {
            0 => Ok(Self::Delete),
            1 => Ok(Self::Put),
            3 => Ok(Self::BlobPointer),
            _ => Err(Malformed::Corrupt("an entry is of an unknown kind")),
        }
    }

    /// Whether a key whose newest version is of this kind exists.
    #[inline(always)]
    pub fn has_value(self) -> bool {
        match self {
            Self::Put | Self::BlobPointer => true,
            Self::Delete | Self::DeleteRange => false,
        }
    }
}

/// One version of one key.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Entry<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub kind: EntryKind,
    pub sequence: SequenceNumber,
}

/// The seed of the key hash that a database's memtables, filters and key sketches share. It keeps
/// them accurate for keys that the user selected by the unseeded hash, as sharding does.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct HashSeed(pub u64);

impl HashSeed {
    #[inline]
    pub fn hash_key(self, bytes: &[u8]) -> HashedKey<'_> {
        HashedKey { bytes, hash: hash_with_seed(bytes, self.0) }
    }
}

/// A key with its hash, which is computed once for the memtables and all filters.
#[derive(Clone, Copy)]
pub(crate) struct HashedKey<'a> {
    pub bytes: &'a [u8],
    pub hash: u64,
}
