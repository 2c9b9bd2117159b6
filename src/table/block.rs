//! Data blocks (LevelDB's `table/block.cc` and `table/block_builder.cc`).
//!
//! LevelDB delta-encodes each key against the previous one, so reaching an entry means decoding up
//! to sixteen. Here the block's common prefix is stored once and every entry has an offset, so any
//! entry is one step away, in either direction. Blocks are a quarter of LevelDB's size, since a get
//! fetches and checksums a whole one.

use std::ops::Range;

use byteorder::{ByteOrder, LittleEndian};

use crate::base::key::{Entry, EntryKind, SequenceNumber};
use crate::util::allocation::reserve_bytes;
use crate::util::bytewise::{abbreviate_key, common_prefix_len};
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, Malformed, Result, require};

/// An entry's offset, flags and key length, typically.
const ENTRY_OVERHEAD_BYTES: usize = 4;

/// The same with two sequence numbers, at most.
const MAX_ENTRY_OVERHEAD_BYTES: usize = 26;

const HAS_SEQUENCE: u8 = 0x80;
const IS_SUPERSEDED: u8 = 0x40;
const OUT_OF_BOUNDS: Malformed = Malformed::Corrupt("an entry is out of bounds");

/// The offsets of a block's parts. It borrows nothing, so an iterator can store it with the bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    len: usize,
    prefix_start: usize,
    offsets_start: usize,
    entries_start: usize,
}

/// One entry, with the offsets of its key suffix and value in the block.
#[derive(Clone, Copy, Default)]
pub(super) struct BlockEntry {
    pub kind: EntryKind,
    pub sequence: SequenceNumber,
    /// The sequence number of the key's next version, if this table has one; otherwise `NEVER`.
    pub superseded_at: SequenceNumber,
    suffix_start: usize,
    value_start: usize,
    end: usize,
}

impl BlockEntry {
    #[inline]
    pub fn with_base_sequence(self, base_sequence: SequenceNumber) -> Self {
        Self { sequence: self.sequence.max(base_sequence), ..self }
    }

    #[inline]
    pub fn is_visible_at(&self, read_sequence: SequenceNumber) -> bool {
        self.sequence <= read_sequence && read_sequence < self.superseded_at
    }

    #[inline]
    pub fn get_suffix_range(&self) -> Range<usize> {
        self.suffix_start..self.value_start
    }

    #[inline]
    pub fn get_value_range(&self) -> Range<usize> {
        self.value_start..self.end
    }
}

impl Block {
    #[inline]
    pub fn decode(bytes: &[u8]) -> Decoded<Self> {
        let mut decoder = Decoder(bytes);
        let len = usize::from(decoder.read_varint_as::<u16>()?);
        require(len > 0, "a block is empty")?;
        let prefix_len = decoder.bytes()?.len();
        let offsets_start = bytes.len() - decoder.0.len();
        let entries_start = offsets_start + decoder.take(2 * len)?.len();
        Ok(Self { len, prefix_start: offsets_start - prefix_len, offsets_start, entries_start })
    }

    #[inline]
    pub fn get_entry_count(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn get_prefix_range(&self) -> Range<usize> {
        self.prefix_start..self.offsets_start
    }

    #[inline]
    pub fn get_prefix<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.get_prefix_range()]
    }

    #[inline(always)]
    pub fn decode_entry(&self, bytes: &[u8], index: usize) -> Decoded<BlockEntry> {
        let end =
            if index + 1 < self.len { self.get_entry_start(bytes, index + 1) } else { bytes.len() };
        let stored = bytes.get(self.get_entry_start(bytes, index)..end);
        let mut decoder = Decoder(stored.ok_or(OUT_OF_BOUNDS)?);
        let (kind_code, sequence, superseded_at) = decode_entry_header(&mut decoder)?;
        let kind = EntryKind::decode_point(kind_code)?;
        let suffix_len = decoder.bytes()?.len();
        let value_start = end - decoder.0.len();
        let suffix_start = value_start - suffix_len;
        Ok(BlockEntry { kind, sequence, superseded_at, suffix_start, value_start, end })
    }

    /// The part of [`decode_entry`](Self::decode_entry) that a binary search needs.
    #[inline(always)]
    pub fn decode_suffix<'a>(&self, bytes: &'a [u8], index: usize) -> Decoded<&'a [u8]> {
        let stored = bytes.get(self.get_entry_start(bytes, index)..);
        let mut decoder = Decoder(stored.ok_or(OUT_OF_BOUNDS)?);
        decode_entry_header(&mut decoder)?;
        decoder.bytes()
    }

    #[inline(always)]
    fn get_entry_start(&self, bytes: &[u8], index: usize) -> usize {
        let (offsets, _) = bytes[self.offsets_start..self.entries_start].as_chunks();
        self.entries_start + usize::from(u16::from_le_bytes(offsets[index]))
    }

    /// The index of the first entry whose key is at or after `key`.
    #[inline]
    pub fn find_lower_bound(&self, bytes: &[u8], key: &[u8]) -> Decoded<usize> {
        let prefix = self.get_prefix(bytes);
        if common_prefix_len(key, prefix) < prefix.len() {
            return Ok(if key < prefix { 0 } else { self.len });
        }
        let suffix = &key[prefix.len()..];
        // As `compare`, but the target is abbreviated once, and short suffixes need no call.
        let abbreviated_suffix = abbreviate_key(suffix);
        let (mut low, mut high) = (0, self.len);
        while low < high {
            let middle = low.midpoint(high);
            let stored = self.decode_suffix(bytes, middle)?;
            if abbreviate_key(stored)
                .cmp(&abbreviated_suffix)
                .then_with(|| stored.cmp(suffix))
                .is_lt()
            {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }
}

/// The code of an entry's kind, its sequence number, and the one that superseded it.
#[inline(always)]
fn decode_entry_header(decoder: &mut Decoder<'_>) -> Decoded<(u8, SequenceNumber, SequenceNumber)> {
    let flags = decoder.u8()?;
    let (mut sequence, mut superseded_at) = (SequenceNumber::ZERO, SequenceNumber::NEVER);
    if flags & HAS_SEQUENCE != 0 {
        sequence.0 = decoder.varint()?;
    }
    if flags & IS_SUPERSEDED != 0 {
        superseded_at.0 = decoder.varint()?;
    }
    Ok((flags & !(HAS_SEQUENCE | IS_SUPERSEDED), sequence, superseded_at))
}

/// Buffers one block's entries. They are encoded only at the end, when the prefix is known.
pub(super) struct BlockBuilder {
    target_bytes: usize,
    /// Each entry's key, then its value.
    data: Vec<u8>,
    entries: Vec<BlockEntry>,
    prefix_len: usize,
}

impl BlockBuilder {
    pub fn new(target_bytes: usize) -> Self {
        Self { target_bytes, data: Vec::new(), entries: Vec::new(), prefix_len: 0 }
    }

    /// The key most recently added.
    pub fn get_last_key(&self) -> Option<&[u8]> {
        self.entries.last().map(|entry| &self.data[entry.get_suffix_range()])
    }

    pub fn get_data_bytes(&self) -> usize {
        self.data.len()
    }

    /// Adds an entry and returns true, unless the block is full. An empty block accepts any entry.
    #[inline]
    pub fn try_add(&mut self, entry: Entry<'_>, superseded_at: SequenceNumber) -> Result<bool> {
        let Entry { key, value, kind, sequence } = entry;
        let suffix_start = self.data.len();
        let (value_start, end) = (suffix_start + key.len(), suffix_start + key.len() + value.len());
        if self.entries.is_empty() {
            self.prefix_len = key.len();
        } else {
            let prefix_len = common_prefix_len(&self.data[..self.prefix_len], key);
            let count = self.entries.len() + 1;
            let data_bytes = end - count * prefix_len;
            if data_bytes + count * ENTRY_OVERHEAD_BYTES > self.target_bytes
                || data_bytes + count * MAX_ENTRY_OVERHEAD_BYTES > u16::MAX.into()
            {
                return Ok(false);
            }
            self.prefix_len = prefix_len;
        }
        reserve_bytes(&mut self.data, key.len() + value.len())?;
        self.data.extend_from_slice(key);
        self.data.extend_from_slice(value);
        self.entries.push(BlockEntry {
            kind,
            sequence,
            superseded_at,
            suffix_start,
            value_start,
            end,
        });
        Ok(true)
    }

    /// An upper bound on the size of the encoded block.
    pub fn get_max_encoded_bytes(&self) -> usize {
        self.data.len() + (self.entries.len() + 1) * MAX_ENTRY_OVERHEAD_BYTES
    }

    /// Appends the block to `out` and starts a new one.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        out.put_varint(self.entries.len() as u64);
        out.put_bytes(&self.data[..self.prefix_len]);
        let offsets_start = out.len();
        let entries_start = offsets_start + 2 * self.entries.len();
        out.resize(entries_start, 0);
        for (index, entry) in self.entries.iter().enumerate() {
            // `try_add` keeps every offset below 64 KiB.
            let offset = (out.len() - entries_start) as u16;
            LittleEndian::write_u16(&mut out[offsets_start + 2 * index..], offset);
            let has_sequence = entry.sequence != SequenceNumber::ZERO;
            let is_superseded = entry.superseded_at != SequenceNumber::NEVER;
            let flags =
                (HAS_SEQUENCE * u8::from(has_sequence)) | (IS_SUPERSEDED * u8::from(is_superseded));
            out.push(entry.kind as u8 | flags);
            if has_sequence {
                out.put_varint(entry.sequence.0);
            }
            if is_superseded {
                out.put_varint(entry.superseded_at.0);
            }
            out.put_varint((entry.value_start - entry.suffix_start - self.prefix_len) as u64);
            out.extend_from_slice(&self.data[entry.suffix_start + self.prefix_len..entry.end]);
        }
        self.data.clear();
        self.entries.clear();
    }
}

/// Calls `visit` with each entry of a block, and the sequence number that superseded it.
pub(super) fn visit_entries(
    contents: &[u8],
    mut visit: impl FnMut(Entry<'_>, SequenceNumber) -> Decoded<()>,
) -> Decoded<()> {
    let block = Block::decode(contents)?;
    let mut key = block.get_prefix(contents).to_vec();
    for index in 0..block.get_entry_count() {
        let stored = block.decode_entry(contents, index)?;
        key.truncate(block.get_prefix_range().len());
        key.extend_from_slice(&contents[stored.get_suffix_range()]);
        let (value, kind, sequence) =
            (&contents[stored.get_value_range()], stored.kind, stored.sequence);
        visit(Entry { key: &key, value, kind, sequence }, stored.superseded_at)?;
    }
    Ok(())
}
