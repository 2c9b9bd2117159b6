//! Compressing one large value by itself.
//!
//! A commit uses LZ4 even under [`Compression::Zstd`], which is several times slower and has no
//! dictionary before it has seen many values. The flush then compresses those values again.

use lz4_flex::block as lz4;

use super::lz4_chunks::{self, CompressionHelper};
use crate::options::settings::Compression;
use crate::util::allocation::allocate_zeroed;
use crate::util::compression::{MAX_LZ4_RATIO, ZstdFrame, is_worth_storing};
use crate::util::error::{Decoded, Malformed, Result, require};
use crate::util::zstd::{self, ZstdCompressor, ZstdDictionary};

/// A value of at least this size is compressed only if one of two samples of it shrinks.
const MIN_SAMPLED_BYTES: usize = 16 << 10;
const SAMPLE_BYTES: usize = 2 << 10;
/// The library's default.
const ZSTD_LEVEL: i32 = 3;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum BlobCodec {
    None = 0,
    Lz4 = 1,
    /// See [`lz4_chunks`].
    Lz4Chunks = 2,
    Zstd = 3,
    /// With the dictionary of the value's blob file.
    ZstdWithDictionary = 4,
}

impl BlobCodec {
    pub fn decode(code: u8) -> Decoded<Self> {
        [Self::None, Self::Lz4, Self::Lz4Chunks, Self::Zstd, Self::ZstdWithDictionary]
            .get(usize::from(code))
            .copied()
            .ok_or(Malformed::Corrupt("a value's compression type is unknown"))
    }

    pub fn is_zstd(self) -> bool {
        matches!(self, Self::Zstd | Self::ZstdWithDictionary)
    }

    /// The `value_len` bytes that `stored` encodes, or `None` if those are `stored` itself.
    pub fn decompress_value(
        self,
        stored: &[u8],
        value_len: usize,
        dictionary: Option<&ZstdDictionary>,
    ) -> Decoded<Option<Vec<u8>>> {
        const MESSAGE: &str = "a value does not decompress";
        let allocate_value = |is_len_possible| {
            require(is_len_possible, MESSAGE)?;
            allocate_zeroed(value_len).map_err(|_| Malformed::OutOfMemory(value_len))
        };
        let is_lz4_len_possible = value_len / MAX_LZ4_RATIO <= stored.len();
        let mut value;
        match self {
            Self::None => return Ok(None),
            Self::Lz4 => {
                value = allocate_value(is_lz4_len_possible)?;
                let result = lz4::decompress_into(stored, &mut value);
                require(result.is_ok_and(|len| len == value_len), MESSAGE)?;
            }
            Self::Lz4Chunks => {
                value = allocate_value(is_lz4_len_possible)?;
                lz4_chunks::decompress_chunks(stored, &mut value)?;
            }
            Self::Zstd | Self::ZstdWithDictionary => {
                value = allocate_value(zstd::read_content_len(stored)? == value_len)?;
                zstd::decompress_frame(stored, &mut value, dictionary)?;
            }
        }
        Ok(Some(value))
    }
}

/// The codec and the stored form of `value`: a part of `buffer` if LZ4 saves an eighth, and
/// otherwise `value` itself.
pub(crate) fn compress_with_lz4<'a>(
    value: &'a [u8],
    helper: Option<&CompressionHelper>,
    buffer: &'a mut Vec<u8>,
) -> Result<(BlobCodec, &'a [u8])> {
    if value.len() >= MIN_SAMPLED_BYTES && !get_samples(value).into_iter().any(is_lz4_compressible)
    {
        return Ok((BlobCodec::None, value));
    }
    let max_len = lz4_chunks::get_max_output_len(value.len());
    if buffer.len() < max_len {
        *buffer = allocate_zeroed(max_len)?;
    }
    let (codec, len) = match helper {
        Some(helper) if value.len() >= lz4_chunks::MIN_VALUE_BYTES => {
            (BlobCodec::Lz4Chunks, helper.compress_chunks(value, buffer))
        }
        _ => (BlobCodec::Lz4, lz4::compress_into(value, buffer).unwrap_or(value.len())),
    };
    Ok(if is_worth_storing(len, value.len()) {
        (codec, &buffer[..len])
    } else {
        (BlobCodec::None, value)
    })
}

/// Whether a flush would store `value` as it is under [`Compression::Zstd`], judging by samples.
pub(crate) fn is_incompressible_by_zstd(value: &[u8]) -> bool {
    !get_samples(value).into_iter().any(zstd::is_compressible)
}

fn is_lz4_compressible(sample: &[u8]) -> bool {
    lz4::compress_into(sample, &mut [0; 2 * SAMPLE_BYTES]).is_ok_and(|len| len < sample.len())
}

/// They avoid the start of `value`, where even an image or an archive has a compressible header.
fn get_samples(value: &[u8]) -> [&[u8]; 2] {
    let len = SAMPLE_BYTES.min(value.len() / 2);
    [value.len() / 4, (value.len() / 4 * 3).min(value.len() - len)]
        .map(|start| &value[start..][..len])
}

/// Compresses the values that one flush or compaction job writes.
pub(crate) struct BlobCompressor {
    compression: Compression,
    /// The uncompressed size that a dictionary is sized for.
    file_bytes: u64,
    lz4_buffer: Vec<u8>,
    /// Created for the first value.
    zstd: Option<ZstdCompressor>,
}

impl BlobCompressor {
    pub fn new(compression: Compression, file_bytes: u64) -> Self {
        Self { compression, file_bytes, lz4_buffer: Vec::new(), zstd: None }
    }

    pub fn get_compression(&self) -> Compression {
        self.compression
    }

    /// The codec and the stored form of `value`.
    pub fn compress_value<'a>(&'a mut self, value: &'a [u8]) -> Result<(BlobCodec, &'a [u8])> {
        let zstd = match (self.compression, &mut self.zstd) {
            (Compression::None, _) => return Ok((BlobCodec::None, value)),
            (Compression::Lz4, _) => return compress_with_lz4(value, None, &mut self.lz4_buffer),
            (Compression::Zstd, _)
                if value.len() >= MIN_SAMPLED_BYTES && is_incompressible_by_zstd(value) =>
            {
                return Ok((BlobCodec::None, value));
            }
            (Compression::Zstd, Some(zstd)) => zstd,
            (Compression::Zstd, empty) => {
                empty.insert(ZstdCompressor::new(ZSTD_LEVEL, self.file_bytes)?)
            }
        };
        Ok(match zstd.compress_frame(value)? {
            Some(ZstdFrame { bytes, needs_dictionary: true }) => {
                (BlobCodec::ZstdWithDictionary, bytes)
            }
            Some(ZstdFrame { bytes, needs_dictionary: false }) => (BlobCodec::Zstd, bytes),
            None => (BlobCodec::None, value),
        })
    }

    /// The encoded dictionary that the next value may need, or nothing.
    pub fn prepare_dictionary(&mut self) -> Result<&[u8]> {
        let Some(zstd) = &mut self.zstd else { return Ok(&[]) };
        zstd.train_if_due()?;
        Ok(zstd.get_encoded_dictionary())
    }
}
