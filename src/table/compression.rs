//! The stored form of a block: compressed if that saves enough, then checksummed (LevelDB's
//! `WriteBlock` and `ReadBlock`).
//!
//! A block of 1 KiB gives LZ4 few matches in real text. So a table's first data bytes are a
//! dictionary for its later blocks, as long as trials show that this is worth the slower compression.
//! zstd [trains](crate::util::zstd) its dictionary instead.

use lz4_flex::block::{self as lz4, CompressTable};

use super::buffer::BlockBuffer;
use super::format::MetaBlock;
use crate::base::key::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
use crate::options::settings::Compression;
use crate::util::allocation::reserve_bytes;
use crate::util::coding::{Decoder, Encoder, append_checksum, strip_checksum};
use crate::util::compression::{MAX_LZ4_RATIO, ZstdFrame, is_worth_storing};
use crate::util::error::{Decoded, Malformed, Result, require};
use crate::util::zstd::{self, ZstdCompressor, ZstdDictionary};

/// The compression type and the checksum.
pub(super) const TRAILER_BYTES: usize = 5;
/// Part of the format. LZ4 indexes the dictionary for each block, so a larger one is too slow.
const DICTIONARY_BYTES: usize = 2048;
/// The dictionary is tried on one block in this many.
const TRIAL_INTERVAL: u64 = 32;
/// The dictionary is used while it saves at least one in this many of the tried bytes.
const TRIED_BYTES_PER_SAVED_BYTE: usize = 16;
/// A block with the longest key and value is smaller.
const MAX_BLOCK_BYTES: usize = MAX_VALUE_BYTES + 2 * MAX_KEY_BYTES;
/// It takes three times as long as the default level, and makes up for blocks as small as LZ4's.
/// Those can be [pinned](super::pinned_blocks), and are faster to decompress.
const ZSTD_LEVEL: i32 = 5;

/// The code in a block's trailer.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum CompressionType {
    None = 0,
    Lz4 = 1,
    Lz4WithDictionary = 2,
    Zstd = 3,
    ZstdWithDictionary = 4,
}

/// What a table's data blocks need for their decompression.
#[derive(Default)]
pub(super) struct Dictionary {
    pub lz4: Lz4Dictionary,
    pub zstd: Option<ZstdDictionary>,
}

/// The start of the concatenation of a table's uncompressed data blocks.
#[derive(Default)]
pub(super) struct Lz4Dictionary(pub Vec<u8>);

impl Lz4Dictionary {
    pub fn decode(encoded: &[u8]) -> Decoded<Self> {
        require(encoded.len() == DICTIONARY_BYTES, "the dictionary has the wrong length")?;
        Ok(Self(encoded.into()))
    }

    pub fn is_complete(&self) -> bool {
        self.0.len() == DICTIONARY_BYTES
    }

    /// Appends as much of the next block's contents as is missing.
    pub fn extend_from_block(&mut self, contents: &[u8]) {
        self.0.extend(contents.iter().take(DICTIONARY_BYTES.saturating_sub(self.0.len())));
    }
}

/// Compresses one table's data blocks, in order.
pub(super) enum Compressor {
    None,
    Lz4(Lz4Compressor),
    Zstd(ZstdCompressor),
}

impl Compressor {
    /// `table_bytes` is the uncompressed size of a full table.
    pub fn new(compression: Compression, table_bytes: u64) -> Result<Self> {
        Ok(match compression {
            Compression::None => Self::None,
            Compression::Lz4 => Self::Lz4(Lz4Compressor::default()),
            Compression::Zstd => Self::Zstd(ZstdCompressor::new(ZSTD_LEVEL, table_bytes)?),
        })
    }

    /// Compresses the block at `buffer[start..]` in place, if that saves an eighth of its size.
    pub fn compress_block(
        &mut self,
        buffer: &mut Vec<u8>,
        start: usize,
    ) -> Result<CompressionType> {
        match self {
            Self::None => Ok(CompressionType::None),
            Self::Lz4(compressor) => compressor.compress_block(buffer, start),
            Self::Zstd(compressor) => {
                compressor.train_if_due()?;
                let Some(ZstdFrame { bytes, needs_dictionary }) =
                    compressor.compress_frame(&buffer[start..])?
                else {
                    return Ok(CompressionType::None);
                };
                buffer.truncate(start);
                buffer.extend_from_slice(bytes);
                Ok(if needs_dictionary {
                    CompressionType::ZstdWithDictionary
                } else {
                    CompressionType::Zstd
                })
            }
        }
    }

    /// The type and the contents of the dictionary's meta block, if the table has one.
    pub fn get_dictionary_block(&self) -> Option<(MetaBlock, &[u8])> {
        match self {
            Self::None => None,
            Self::Lz4(lz4) => {
                lz4.has_used_dictionary.then_some((MetaBlock::Lz4Dictionary, &lz4.dictionary.0))
            }
            Self::Zstd(zstd) => Some((MetaBlock::ZstdDictionary, zstd.get_encoded_dictionary()))
                .filter(|(_, contents)| !contents.is_empty()),
        }
    }
}

#[derive(Default)]
pub(super) struct Lz4Compressor {
    output: Vec<u8>,
    lz4_table: CompressTable,
    dictionary: Lz4Dictionary,
    block_count: u64,
    /// Exponentially decaying sums over the trials: their size, and what the dictionary saved.
    tried_bytes: usize,
    saved_bytes: usize,
    has_used_dictionary: bool,
}

impl Lz4Compressor {
    fn compress_block(&mut self, buffer: &mut Vec<u8>, start: usize) -> Result<CompressionType> {
        let (contents, len) = (&buffer[start..], buffer.len() - start);
        let max_output_len = lz4::get_maximum_output_size(len);
        let additional_bytes = max_output_len.saturating_sub(self.output.len());
        reserve_bytes(&mut self.output, additional_bytes)?;
        self.output.resize(max_output_len, 0);
        self.block_count += 1;
        if self.block_count.is_multiple_of(TRIAL_INTERVAL) && self.dictionary.is_complete() {
            let plain_len = self.run_lz4(contents, CompressionType::Lz4);
            let dictionary_len = self.run_lz4(contents, CompressionType::Lz4WithDictionary);
            self.tried_bytes = self.tried_bytes / 4 * 3 + len;
            self.saved_bytes = self.saved_bytes / 4 * 3 + plain_len.saturating_sub(dictionary_len);
        }
        let uses_dictionary = self.saved_bytes > self.tried_bytes / TRIED_BYTES_PER_SAVED_BYTE;
        let compression =
            if uses_dictionary { CompressionType::Lz4WithDictionary } else { CompressionType::Lz4 };
        let compressed_len = self.run_lz4(contents, compression);
        self.dictionary.extend_from_block(contents);
        if !is_worth_storing(compressed_len, len) {
            return Ok(CompressionType::None);
        }
        self.has_used_dictionary |= uses_dictionary;
        buffer.truncate(start);
        buffer.put_varint(len as u64);
        buffer.extend_from_slice(&self.output[..compressed_len]);
        Ok(compression)
    }

    /// Compresses into `self.output`, and returns the compressed length.
    fn run_lz4(&mut self, contents: &[u8], compression: CompressionType) -> usize {
        let compressed_len = if compression == CompressionType::Lz4WithDictionary {
            lz4::compress_into_with_dict(contents, &mut self.output, &self.dictionary.0)
        } else {
            lz4::compress_into_with_table(contents, &mut self.output, &mut self.lz4_table)
        };
        compressed_len.unwrap_or(contents.len())
    }
}

/// Completes the stored block at `buffer[start..]`.
pub(super) fn append_trailer(
    buffer: &mut Vec<u8>,
    start: usize,
    compression: CompressionType,
    checksum_seed: u32,
) {
    buffer.push(compression as u8);
    append_checksum(buffer, start, checksum_seed);
}

pub(super) enum DecodedBlock<'a> {
    InPlace(&'a [u8]),
    Decompressed(BlockBuffer),
}

/// Verifies a stored block's checksum, and decompresses it if necessary.
#[inline]
pub(super) fn decode_stored_block<'a>(
    stored: &'a [u8],
    checksum_seed: u32,
    dictionary: &Dictionary,
) -> Decoded<DecodedBlock<'a>> {
    const MISSING_DICTIONARY: &str = "the dictionary that this block needs is missing or corrupt";
    let checked = strip_checksum(stored, checksum_seed)?;
    let (&code, body) = checked.split_last().ok_or(Malformed::TRUNCATED)?;
    match code {
        _ if code == CompressionType::None as u8 => Ok(DecodedBlock::InPlace(body)),
        _ if code == CompressionType::Lz4 as u8 => decompress_lz4(body, None),
        _ if code == CompressionType::Lz4WithDictionary as u8 => {
            require(dictionary.lz4.is_complete(), MISSING_DICTIONARY)?;
            decompress_lz4(body, Some(&dictionary.lz4))
        }
        _ if code == CompressionType::Zstd as u8 => decompress_zstd(body, None),
        _ if code == CompressionType::ZstdWithDictionary as u8 => {
            require(dictionary.zstd.is_some(), MISSING_DICTIONARY)?;
            decompress_zstd(body, dictionary.zstd.as_ref())
        }
        _ => Err(Malformed::Corrupt("the compression type is unknown")),
    }
}

fn decompress_lz4(
    body: &[u8],
    dictionary: Option<&Lz4Dictionary>,
) -> Decoded<DecodedBlock<'static>> {
    const MESSAGE: &str = "a block does not decompress";
    let mut decoder = Decoder(body);
    let len: usize = decoder.read_varint_as()?;
    require(len / MAX_LZ4_RATIO <= body.len(), MESSAGE)?;
    let buffer = BlockBuffer::fill_new(len, |output| {
        let output_len = match dictionary {
            Some(dictionary) => lz4::decompress_into_with_dict(decoder.0, output, &dictionary.0),
            None => lz4::decompress_into(decoder.0, output),
        };
        require(output_len.is_ok_and(|output_len| output_len == len), MESSAGE)
    })?;
    Ok(DecodedBlock::Decompressed(buffer))
}

#[inline(never)]
fn decompress_zstd(
    frame: &[u8],
    dictionary: Option<&ZstdDictionary>,
) -> Decoded<DecodedBlock<'static>> {
    let len = zstd::read_content_len(frame)?;
    require(len <= MAX_BLOCK_BYTES, "a block is too long")?;
    BlockBuffer::fill_new(len, |output| {
        zstd::decompress_frame(frame, &mut output[..len], dictionary)
    })
    .map(DecodedBlock::Decompressed)
}
