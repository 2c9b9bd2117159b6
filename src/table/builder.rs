//! Writing a table (LevelDB's `table/table_builder.cc`).

use std::ops::Range;

use super::blob_sizes::BlobSizesBuilder;
use super::block::BlockBuilder;
use super::compression::{CompressionType, Compressor, TRAILER_BYTES, append_trailer};
use super::filter::FilterBuilder;
use super::format::{
    Fingerprint, MetaBlock, Properties, RepairHints, encode_footer, encode_meta_index,
};
use super::index::{IndexBuilder, LARGE_BLOCK_BYTES};
use super::prefix_filter::PrefixFilterBuilder;
use crate::base::key::{Entry, EntryKind, HashSeed, SequenceNumber};
use crate::base::range_tombstone::RangeTombstone;
use crate::blob::BlobPointer;
use crate::fs::{FileNumber, NamedFile};
use crate::options::prefix_extractor::PrefixExtractor;
use crate::options::settings::{Compression, Filter};
use crate::sketch::HyperLogLog;
use crate::util::allocation::reserve_bytes;
use crate::util::error::Result;
use crate::util::memory::MAX_HUGE_PAGE_BYTES;

/// Writing aligned chunks of this size lets the kernel cache them, and later map them, as huge pages.
const WRITE_CHUNK_BYTES: usize = MAX_HUGE_PAGE_BYTES;

#[derive(Clone)]
pub(crate) struct TableWriterOptions {
    pub filter: Filter,
    pub prefix_extractor: PrefixExtractor,
    pub compression: Compression,
    pub block_bytes: usize,
    /// The uncompressed size of a full table.
    pub table_bytes: u64,
    /// For the caller, which replaces longer values with pointers before it adds them.
    pub min_blob_size: usize,
    pub hash_seed: HashSeed,
    pub repair_hints: RepairHints,
}

pub(crate) struct TableBuilder {
    file: TableFileWriter,
    compressor: Compressor,
    block: BlockBuilder,
    index: IndexBuilder,
    filter: FilterBuilder,
    prefix_filter: Option<PrefixFilterBuilder>,
    key_sketch: HyperLogLog,
    blob_sizes: BlobSizesBuilder,
    fingerprint: Fingerprint,
    properties: Properties,
}

impl TableBuilder {
    pub fn new(file: NamedFile, number: FileNumber, options: TableWriterOptions) -> Result<Self> {
        let TableWriterOptions {
            filter,
            prefix_extractor,
            compression,
            block_bytes,
            table_bytes,
            hash_seed,
            mut repair_hints,
            min_blob_size: _,
        } = options;
        repair_hints.oldest_ancestor = repair_hints.oldest_ancestor.min(number);
        Ok(Self {
            file: TableFileWriter { file, number, buffer: Vec::new(), written_bytes: 0 },
            compressor: Compressor::new(compression, table_bytes)?,
            block: BlockBuilder::new(block_bytes),
            index: IndexBuilder::default(),
            filter: FilterBuilder::new(filter),
            prefix_filter: PrefixFilterBuilder::new(prefix_extractor),
            key_sketch: HyperLogLog::default(),
            blob_sizes: BlobSizesBuilder::default(),
            fingerprint: Fingerprint::default(),
            properties: Properties { hash_seed, repair_hints, ..Properties::default() },
        })
    }

    /// The uncompressed size of the finished data blocks.
    pub fn get_raw_bytes(&self) -> u64 {
        self.properties.raw_bytes
    }

    /// The stored size of the finished data blocks.
    pub fn get_file_bytes(&self) -> u64 {
        self.file.written_bytes + self.file.buffer.len() as u64
    }

    /// Entries are added in key order, and the versions of a key newest first. `superseded_at` is
    /// the sequence number of the key's next newer version, or `NEVER` for its newest.
    #[inline]
    pub fn add_entry(&mut self, entry: Entry<'_>, superseded_at: SequenceNumber) -> Result<()> {
        let is_new_key = superseded_at == SequenceNumber::NEVER;
        debug_assert!(entry.kind != EntryKind::DeleteRange);
        debug_assert!(self.block.get_last_key().is_none_or(|last_key| {
            if is_new_key { last_key < entry.key } else { last_key == entry.key }
        }));
        while !self.block.try_add(entry, superseded_at)? {
            self.finish_data_block(Some(entry.key))?;
        }
        let properties = &mut self.properties;
        if entry.kind == EntryKind::BlobPointer
            && let Ok(pointer) = BlobPointer::decode(entry.value)
        {
            self.blob_sizes.add_pointer(&pointer);
            properties.uses_zstd |= pointer.codec.is_zstd();
        }
        if properties.entries == 0 {
            properties.smallest = entry.key.into();
            properties.min_sequence = entry.sequence;
        }
        properties.entries += 1;
        properties.tombstones += u64::from(entry.kind == EntryKind::Delete);
        properties.min_sequence = properties.min_sequence.min(entry.sequence);
        properties.max_sequence = properties.max_sequence.max(entry.sequence);
        if is_new_key {
            let key = properties.hash_seed.hash_key(entry.key);
            properties.keys += 1;
            self.filter.add(key)?;
            self.key_sketch.insert_hash(key.hash);
            if let Some(prefix_filter) = &mut self.prefix_filter {
                prefix_filter.add_key(entry.key, properties.hash_seed)?;
            }
        }
        Ok(())
    }

    fn finish_data_block(&mut self, next_key: Option<&[u8]>) -> Result<()> {
        let last_key = self.block.get_last_key().unwrap_or_default();
        // Half the limit leaves room for any framing.
        let may_be_large = self.block.get_data_bytes() as u64 >= LARGE_BLOCK_BYTES / 2;
        self.index.add_separator(last_key, next_key.filter(|_| !may_be_large))?;

        let start = self.file.start_block(self.block.get_max_encoded_bytes())?;
        let buffer = &mut self.file.buffer;
        self.block.finish(buffer);
        self.properties.raw_bytes += (buffer.len() - start) as u64;
        let compression = self.compressor.compress_block(buffer, start)?;
        self.properties.uses_zstd |=
            matches!(compression, CompressionType::Zstd | CompressionType::ZstdWithDictionary);
        self.properties.compressed_blocks += u64::from(compression != CompressionType::None);
        let range = self.file.finish_block(start, compression);
        self.fingerprint.add_block(&self.file.buffer);
        self.index.add_block_len(range.end - range.start);
        self.blob_sizes.finish_block()
    }

    /// Completes and syncs the table, which must have an entry or a range tombstone. Returns the
    /// file's size and the table's fingerprint.
    pub fn finish(mut self, range_tombstones: &[RangeTombstone]) -> Result<(u64, u64)> {
        assert!(self.properties.entries > 0 || !range_tombstones.is_empty());
        if let Some(last_key) = self.block.get_last_key() {
            self.properties.largest = last_key.into();
            self.finish_data_block(None)?;
        }
        // The filter comes first: without the index, a repair finds the end of the data by it.
        let mut meta_blocks = Vec::new();
        let mut file = self.file;
        for (block, contents) in [
            (MetaBlock::Filter, self.filter.finish()?),
            (MetaBlock::KeySketch, self.key_sketch.try_to_bytes()?),
            (MetaBlock::Index, self.index.encoded),
        ] {
            meta_blocks.push((block, file.add_meta_block(&contents)?));
        }
        if let Some(prefix_filter) = self.prefix_filter {
            let range = file.add_meta_block(&prefix_filter.finish()?)?;
            meta_blocks.push((MetaBlock::PrefixFilter, range));
        }
        if !self.blob_sizes.encoded.is_empty() {
            meta_blocks
                .push((MetaBlock::BlobSizes, file.add_meta_block(&self.blob_sizes.encoded)?));
        }
        if !range_tombstones.is_empty() {
            let contents = RangeTombstone::encode_block(range_tombstones)?;
            meta_blocks.push((MetaBlock::RangeTombstones, file.add_meta_block(&contents)?));
            self.fingerprint.add_block(&file.buffer);
        }
        self.properties.fingerprint = self.fingerprint.finish();
        meta_blocks.push((MetaBlock::Properties, file.add_meta_block(&self.properties.encode())?));
        if let Some((block, contents)) = self.compressor.get_dictionary_block() {
            meta_blocks.push((block, file.add_meta_block(contents)?));
        }
        let meta_index = file.add_meta_block(&encode_meta_index(&meta_blocks))?;
        let footer = encode_footer(file.number, meta_index.start);
        reserve_bytes(&mut file.buffer, footer.len())?;
        file.buffer.extend(footer);

        let file_size = file.written_bytes + file.buffer.len() as u64;
        file.file.append(&file.buffer)?;
        file.file.sync_and_close()?;
        Ok((file_size, self.properties.fingerprint))
    }
}

/// Buffers blocks, and appends them to the file in aligned chunks.
struct TableFileWriter {
    file: NamedFile,
    number: FileNumber,
    buffer: Vec<u8>,
    written_bytes: u64,
}

impl TableFileWriter {
    /// Makes room for a block of up to `max_bytes`, and returns its start in `self.buffer`.
    #[inline]
    fn start_block(&mut self, max_bytes: usize) -> Result<usize> {
        let aligned_len = self.buffer.len() / WRITE_CHUNK_BYTES * WRITE_CHUNK_BYTES;
        if aligned_len > 0 {
            self.file.append(&self.buffer[..aligned_len])?;
            self.buffer.drain(..aligned_len);
            self.written_bytes += aligned_len as u64;
        }
        reserve_bytes(&mut self.buffer, max_bytes + TRAILER_BYTES)?;
        Ok(self.buffer.len())
    }

    /// Adds the trailer of the block at `self.buffer[start..]`, and returns the block's file range.
    #[inline]
    fn finish_block(&mut self, start: usize, compression: CompressionType) -> Range<u64> {
        let offset = self.written_bytes + start as u64;
        append_trailer(&mut self.buffer, start, compression, self.number.checksum_seed(offset));
        offset..self.written_bytes + self.buffer.len() as u64
    }

    fn add_meta_block(&mut self, contents: &[u8]) -> Result<Range<u64>> {
        let start = self.start_block(contents.len())?;
        self.buffer.extend_from_slice(contents);
        Ok(self.finish_block(start, CompressionType::None))
    }
}
