//! What follows a table's data blocks: the meta blocks, the metaindex and the footer (LevelDB's
//! `table/format.cc`).

use std::ops::Range;

use xxhash_rust::xxh3::Xxh3Default;

use super::blob_sizes::BlobSizes;
use super::block_reader::BlockReader;
use super::compression::{Dictionary, Lz4Dictionary};
use super::index::Index;
use super::prefix_filter::PrefixFilter;
use crate::base::key::{HashSeed, KeyspaceId, SequenceNumber};
use crate::base::range_tombstone::RangeTombstone;
use crate::fs::FileNumber;
use crate::util::coding::{Decoder, Encoder, Signature, seal, unseal};
use crate::util::error::{Decoded, Malformed, Result, require};
use crate::util::zstd::ZstdDictionary;

/// Version 2 adds range tombstones, prefix filters, four properties, and prefix compression in the index.
const SIGNATURE: Signature = Signature { magic: *b"sifttabl", version: 2 };
pub(super) const FOOTER_BYTES: u64 = 32;

/// What a table records about itself.
#[derive(Default)]
pub(crate) struct Properties {
    /// The first and last keys of the entries. Both are empty if there are only range tombstones.
    pub smallest: Vec<u8>,
    pub largest: Vec<u8>,
    /// Distinct keys.
    pub keys: u64,
    /// Versions of those keys, tombstones included.
    pub entries: u64,
    pub tombstones: u64,
    /// The size of the data blocks before compression.
    pub raw_bytes: u64,
    pub compressed_blocks: u64,
    /// Bounds on the sequence numbers stored in the entries.
    pub min_sequence: SequenceNumber,
    pub max_sequence: SequenceNumber,
    /// Identifies the contents. The manifest repeats it, to tell this table from one with the same
    /// number and size in a copy of the database that has diverged.
    pub fingerprint: u64,
    /// The seed of the hash in the filter and the key sketch.
    pub hash_seed: HashSeed,
    /// Whether a block, or a value that the table points to, is compressed with zstd.
    pub uses_zstd: bool,
    pub repair_hints: RepairHints,
}

/// Where a table belonged when it was written. Only a repair without a manifest uses this.
#[derive(Clone, Default)]
pub(crate) struct RepairHints {
    pub keyspace: KeyspaceId,
    pub keyspace_name: String,
    pub level: u8,
    /// The first table that held any of this table's entries.
    pub oldest_ancestor: FileNumber,
}

/// A hash of the checksums of a table's data blocks and range tombstone block. In a CRC of those
/// checksums, changes could cancel out.
#[derive(Default)]
pub(super) struct Fingerprint(Xxh3Default);

impl Fingerprint {
    pub const BYTES_PER_BLOCK: usize = size_of::<u32>();

    /// `stored` ends with the block's checksum.
    pub fn add_block(&mut self, stored: &[u8]) {
        self.0.update(&stored[stored.len().saturating_sub(Self::BYTES_PER_BLOCK)..]);
    }

    pub fn finish(&self) -> u64 {
        self.0.digest()
    }
}

impl Properties {
    #[inline]
    pub(super) fn is_compressed(&self) -> bool {
        self.compressed_blocks > 0
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_bytes(&self.smallest);
        out.put_bytes(&self.largest);
        let Self { keys, entries, tombstones, raw_bytes, compressed_blocks, max_sequence, .. } =
            *self;
        for count in [keys, entries, tombstones, raw_bytes, compressed_blocks, max_sequence.0] {
            out.put_varint(count);
        }
        out.put_u32(self.fingerprint as u32);
        out.put_varint(self.repair_hints.keyspace.0.into());
        out.put_bytes(self.repair_hints.keyspace_name.as_bytes());
        out.push(self.repair_hints.level);
        out.put_varint(self.repair_hints.oldest_ancestor.0);
        out.put_u32((self.fingerprint >> 32) as u32);
        out.put_u64(self.hash_seed.0);
        out.put_varint(self.min_sequence.0);
        out.extend(self.uses_zstd.then_some(1));
        out
    }

    /// Bytes after the known fields are reserved for later fields.
    fn decode(encoded: &[u8], format_version: u32) -> Decoded<Self> {
        let mut decoder = Decoder(encoded);
        let mut properties = Self {
            smallest: decoder.bytes()?.into(),
            largest: decoder.bytes()?.into(),
            keys: decoder.varint()?,
            entries: decoder.varint()?,
            tombstones: decoder.varint()?,
            raw_bytes: decoder.varint()?,
            compressed_blocks: decoder.varint()?,
            max_sequence: SequenceNumber(decoder.varint()?),
            fingerprint: decoder.u32()?.into(),
            repair_hints: RepairHints {
                keyspace: KeyspaceId(decoder.read_varint_as()?),
                keyspace_name: decoder.text()?.into(),
                level: decoder.u8()?,
                oldest_ancestor: FileNumber(decoder.varint()?),
            },
            ..Self::default()
        };
        if format_version >= 2 {
            properties.fingerprint |= u64::from(decoder.u32()?) << 32;
            properties.hash_seed = HashSeed(decoder.u64()?);
            properties.min_sequence = SequenceNumber(decoder.varint()?);
            properties.uses_zstd = decoder.u8() == Ok(1);
        }
        // The upper bound keeps sums over many tables from overflowing.
        let Self { keys, entries, tombstones, raw_bytes, .. } = properties;
        let is_consistent = [entries.min(1), keys, entries, raw_bytes, 1 << 44].is_sorted()
            && tombstones <= entries
            && properties.smallest <= properties.largest;
        require(is_consistent, "the properties are inconsistent")?;
        Ok(properties)
    }
}

/// The blocks that follow the data blocks. A reader skips any type that it does not know.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum MetaBlock {
    Filter = 1,
    KeySketch = 2,
    Index = 3,
    Properties = 4,
    /// Present only if a data block needs it.
    Lz4Dictionary = 5,
    /// Present only if the table has any.
    RangeTombstones = 6,
    /// Present only if the table was written with a prefix extractor.
    PrefixFilter = 7,
    /// Present only if the table has blob pointers.
    BlobSizes = 8,
    /// Present only if one was trained.
    ZstdDictionary = 9,
}

pub(super) fn encode_meta_index(blocks: &[(MetaBlock, Range<u64>)]) -> Vec<u8> {
    let mut out = Vec::new();
    out.put_list(blocks, |out, (block, range)| {
        out.push(*block as u8);
        out.put_varint(range.start);
        out.put_varint(range.end);
    });
    out
}

pub(super) fn encode_footer(number: FileNumber, meta_index_offset: u64) -> Vec<u8> {
    seal(SIGNATURE, |out| {
        out.put_u64(number.0);
        out.put_u64(meta_index_offset);
    })
}

/// The positions of a table's meta blocks.
pub(super) struct MetaIndex<'a> {
    reader: &'a BlockReader,
    pub format_version: u32,
    pub offset: u64,
    /// The type code and the range of each meta block.
    pub blocks: Vec<(u8, Range<u64>)>,
}

impl<'a> MetaIndex<'a> {
    pub fn read(reader: &'a BlockReader) -> Result<Self> {
        let footer_offset = reader.get_file_size().saturating_sub(FOOTER_BYTES);
        let footer = reader.read_raw(footer_offset..reader.get_file_size())?;
        let (format_version, offset) = unseal(SIGNATURE, &footer, |fields, format_version| {
            require(fields.u64()? == reader.number.0, "it is another table's file")?;
            let offset = fields.u64()?;
            require(offset <= footer_offset, "the footer points outside the file")?;
            Ok((format_version, offset))
        })
        .map_err(|cause| reader.create_error(cause, footer_offset))?;
        let blocks = reader.decode_block(offset..footer_offset, |encoded| {
            Decoder(encoded).list(|item| {
                let (code, start, end) = (item.u8()?, item.varint()?, item.varint()?);
                require(start <= end && end <= offset, "a meta block is outside the file")?;
                Ok((code, start..end))
            })
        })?;
        Ok(Self { reader, format_version, offset, blocks })
    }

    pub fn find_block(&self, block: MetaBlock) -> Option<Range<u64>> {
        self.blocks.iter().find(|(code, _)| *code == block as u8).map(|(_, range)| range.clone())
    }

    /// Fails if the block is absent.
    pub fn read_block<T>(
        &self,
        block: MetaBlock,
        decode: impl FnOnce(&[u8]) -> Decoded<T>,
    ) -> Result<T> {
        let cause = Malformed::Corrupt("a meta block is missing");
        let range =
            self.find_block(block).ok_or_else(|| self.reader.create_error(cause, self.offset))?;
        self.reader.decode_block(range, decode)
    }

    pub fn read_properties(&self) -> Result<Properties> {
        self.read_block(MetaBlock::Properties, |bytes| {
            Properties::decode(bytes, self.format_version)
        })
    }

    pub fn read_index(&self, smallest_key: &[u8]) -> Result<Index> {
        self.read_block(MetaBlock::Index, |bytes| {
            Index::decode(bytes, self.format_version >= 2, smallest_key, self.offset)
        })
    }

    /// Empty if the table has none.
    pub fn read_dictionary(&self) -> Result<Dictionary> {
        let mut dictionary = Dictionary::default();
        if let Some(range) = self.find_block(MetaBlock::Lz4Dictionary) {
            dictionary.lz4 = self.reader.decode_block(range, Lz4Dictionary::decode)?;
        }
        if let Some(range) = self.find_block(MetaBlock::ZstdDictionary) {
            dictionary.zstd = Some(self.reader.decode_block(range, ZstdDictionary::decode)?);
        }
        Ok(dictionary)
    }

    pub fn read_prefix_filter(&self) -> Result<Option<PrefixFilter>> {
        let range = self.find_block(MetaBlock::PrefixFilter);
        range.map(|range| self.reader.decode_block(range, PrefixFilter::decode)).transpose()
    }

    pub fn read_blob_sizes(&self) -> Result<BlobSizes> {
        let range = self.find_block(MetaBlock::BlobSizes);
        range.map_or(Ok(BlobSizes::default()), |range| {
            self.reader.decode_block(range, BlobSizes::decode)
        })
    }

    pub fn read_range_tombstones(&self) -> Result<Vec<RangeTombstone>> {
        if self.find_block(MetaBlock::RangeTombstones).is_none() {
            return Ok(Vec::new());
        }
        self.read_block(MetaBlock::RangeTombstones, |bytes| {
            RangeTombstone::decode_list(&mut Decoder(bytes))
        })
    }
}
