//! The layout of entries in a memtable's arena: a header, the key, the value, padding, and for an
//! overwrite a skip link.
//!
//! The versions of a key form a linked list, newest first. Skip links let a snapshot find its
//! version in a logarithmic number of steps. Every sixteenth version is an anchor, and the anchors
//! are linked as a skew-binary random-access list (Myers, 1983). Every other version links to the
//! anchor before it, so most overwrites read only the previous version.

use std::num::NonZeroU32;

use bytemuck::{Pod, Zeroable};

use crate::base::key::{Entry, EntryKind, KeyspaceId, SequenceNumber};
use crate::util::error::{Error, Result};
use crate::util::memory::prefetch_all;

const ALIGNMENT: usize = 8;
const VERSIONS_PER_ANCHOR: u32 = 16;

/// A record's offset in the arena, in four bytes. Later records have greater ids.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct RecordId(NonZeroU32);

impl RecordId {
    #[inline]
    pub fn new(raw: u32) -> Option<Self> {
        NonZeroU32::new(raw).map(Self)
    }

    #[inline]
    pub fn from_offset(offset: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add((offset / ALIGNMENT) as u32))
    }

    #[inline]
    pub fn get(self) -> u32 {
        self.0.get()
    }

    #[inline]
    pub fn to_offset(self) -> usize {
        (self.get() - 1) as usize * ALIGNMENT
    }

    /// The low bits that ids need in an arena of `capacity_bytes`.
    pub fn compute_mask(capacity_bytes: usize) -> Result<u32> {
        let mask = (capacity_bytes / ALIGNMENT + 1).next_power_of_two() - 1;
        mask.try_into().map_err(|_| Error::invalid_input("a memtable cannot hold over 32 GiB"))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    sequence_and_kind: u64,
    previous: u32,
    keyspace: u32,
    key_len: u32,
    value_len: u32,
}

/// Stored at the end of each record that has a previous one.
#[derive(Clone, Copy)]
pub(super) struct SkipLink {
    /// The number of older versions.
    depth: u32,
    /// An older anchor.
    target: RecordId,
}

impl SkipLink {
    const BYTES: usize = 8;
}

#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub entry: Entry<'a>,
    pub keyspace: KeyspaceId,
    /// The previous version of the same key, or the previous range tombstone.
    pub previous: Option<RecordId>,
}

impl Record<'_> {
    pub const MAX_OVERHEAD_BYTES: usize = size_of::<Header>() + ALIGNMENT - 1 + SkipLink::BYTES;

    #[inline]
    pub fn get_size_bytes(&self) -> usize {
        let Entry { key, value, .. } = self.entry;
        let link_bytes = if self.previous.is_some() { SkipLink::BYTES } else { 0 };
        (size_of::<Header>() + key.len() + value.len()).next_multiple_of(ALIGNMENT) + link_bytes
    }

    /// `skip_link` is present if and only if the record has a previous one.
    #[inline]
    pub fn encode(&self, skip_link: Option<SkipLink>, space: &mut [u8]) {
        debug_assert_eq!(skip_link.is_some(), self.previous.is_some());
        let Entry { key, value, kind, sequence } = self.entry;
        let header = Header {
            sequence_and_kind: sequence.0 << 8 | kind as u64,
            previous: self.previous.map_or(0, RecordId::get),
            keyspace: self.keyspace.0,
            key_len: key.len() as u32,
            value_len: value.len() as u32,
        };
        let (header_space, space) = space.split_at_mut(size_of::<Header>());
        let (key_space, space) = space.split_at_mut(key.len());
        header_space.copy_from_slice(bytemuck::bytes_of(&header));
        key_space.copy_from_slice(key);
        space[..value.len()].copy_from_slice(value);
        if let (Some(link), Some(link_space)) = (skip_link, space.last_chunk_mut()) {
            *link_space =
                bytemuck::cast::<_, [u8; SkipLink::BYTES]>([link.depth, link.target.get()]);
        }
    }
}

/// The records that had been written when the arena's length was loaded.
#[derive(Clone, Copy)]
pub(super) struct Records<'a>(pub &'a [u8]);

impl<'a> Records<'a> {
    pub fn get_size_bytes(self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn get(self, id: RecordId) -> Record<'a> {
        let (header, rest) = self.0[id.to_offset()..].split_at(size_of::<Header>());
        let header: Header = bytemuck::pod_read_unaligned(header);
        let (key, rest) = rest.split_at(header.key_len as usize);
        let kind = EntryKind::decode_point(header.sequence_and_kind as u8);
        let entry = Entry {
            key,
            value: &rest[..header.value_len as usize],
            kind: kind.unwrap_or(EntryKind::DeleteRange),
            sequence: SequenceNumber(header.sequence_and_kind >> 8),
        };
        let (keyspace, previous) = (KeyspaceId(header.keyspace), RecordId::new(header.previous));
        Record { entry, keyspace, previous }
    }

    #[inline]
    pub fn get_key(self, id: RecordId) -> &'a [u8] {
        self.get(id).entry.key
    }

    /// Prefetches a record's header, its key and the start of its value.
    #[inline]
    pub fn prefetch(self, id: RecordId) {
        let record = &self.0[id.to_offset()..];
        prefetch_all(&record[..record.len().min(144)]);
    }

    /// The oldest version is an anchor that links to itself.
    #[inline]
    fn get_skip_link(self, id: RecordId) -> SkipLink {
        let record = self.get(id);
        if record.previous.is_none() {
            return SkipLink { depth: 0, target: id };
        }
        let end = id.to_offset() + record.get_size_bytes();
        let [depth, target]: [u32; 2] =
            bytemuck::pod_read_unaligned(&self.0[end - SkipLink::BYTES..end]);
        SkipLink { depth, target: RecordId::new(target).unwrap_or(id) }
    }

    /// The skip link of a new version that follows `previous`.
    #[inline]
    pub fn create_skip_link(self, previous: RecordId) -> SkipLink {
        let previous_link = self.get_skip_link(previous);
        let depth = previous_link.depth + 1;
        let is_previous_anchor = previous_link.depth.is_multiple_of(VERSIONS_PER_ANCHOR);
        let anchor = if is_previous_anchor { previous } else { previous_link.target };
        if !depth.is_multiple_of(VERSIONS_PER_ANCHOR) {
            return SkipLink { depth, target: anchor };
        }
        // Two consecutive links of equal length are merged into one.
        let first = self.get_skip_link(anchor);
        let second = self.get_skip_link(first.target);
        let third = self.get_skip_link(second.target);
        let are_equal = first.depth - second.depth == second.depth - third.depth;
        SkipLink { depth, target: if are_equal { second.target } else { anchor } }
    }

    /// The newest version at or before `read_sequence` in the list that starts at `id`.
    #[inline]
    pub fn find_visible_version(
        self,
        mut id: RecordId,
        read_sequence: SequenceNumber,
        skipped_count: &mut u64,
    ) -> Option<RecordId> {
        loop {
            let record = self.get(id);
            if record.entry.sequence <= read_sequence {
                return Some(id);
            }
            *skipped_count += 1;
            let (previous, anchor) = (record.previous?, self.get_skip_link(id).target);
            id = if self.get(anchor).entry.sequence > read_sequence { anchor } else { previous };
        }
    }

    /// The records of the writes up to `sequence`.
    pub fn truncate_after(self, sequence: SequenceNumber) -> Self {
        let first_newer = self.iter_all(0).find(|(_, record)| record.entry.sequence > sequence);
        first_newer.map_or(self, |(id, _)| Self(&self.0[..id.to_offset()]))
    }

    /// The records from byte `offset` on, except range tombstones, oldest first.
    pub fn iter_points(self, offset: usize) -> impl Iterator<Item = (RecordId, Record<'a>)> {
        self.iter_all(offset).filter(|(_, record)| record.entry.kind != EntryKind::DeleteRange)
    }

    pub fn iter_all(self, mut offset: usize) -> impl Iterator<Item = (RecordId, Record<'a>)> {
        std::iter::from_fn(move || {
            let id = (offset < self.0.len()).then(|| RecordId::from_offset(offset))?;
            let record = self.get(id);
            offset += record.get_size_bytes();
            Some((id, record))
        })
    }
}
