//! LevelDB's blocks: their trailers, compression and prefix-coded entries.

use std::cmp::Reverse;
use std::io::{self, Read};

use flate2::read::{DeflateDecoder, ZlibDecoder};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::base::key::{Entry, EntryKind, MAX_VALUE_BYTES, SequenceNumber};
use crate::util::allocation::{check_headroom_decoded, copy_decoded, reserve_decoded};
use crate::util::coding::Decoder;
use crate::util::error::{Decoded, Malformed, require};

/// A compression byte and a checksum follow each block.
pub(super) const TRAILER_BYTES: u64 = 5;
/// An upper bound on the size of a block whose values siftdb can import.
const MAX_BLOCK_BYTES: u64 = MAX_VALUE_BYTES as u64 + (16 << 20);
const UNDECODABLE: Malformed = Malformed::Corrupt("a block does not decompress");
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// The most that one block of a Zstandard frame decompresses to.
const ZSTD_MAX_BLOCK_BYTES: usize = 128 << 10;
/// An estimate of ruzstd's buffers for the literals and sequences of one block, at their largest.
const ZSTD_SCRATCH_BYTES: usize = 4 << 20;

pub(super) fn compute_masked_checksum(bytes: &[u8]) -> u32 {
    mask_crc(crc32c::crc32c(bytes))
}

pub(super) fn mask_crc(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xa282_ead8)
}

/// Verifies a block with its trailer. Returns its contents, and the name of its compression.
pub(super) fn decode_block(stored: &[u8]) -> Decoded<(Vec<u8>, &'static str)> {
    let (checked, checksum) = stored.split_last_chunk().ok_or(Malformed::TRUNCATED)?;
    if compute_masked_checksum(checked) != u32::from_le_bytes(*checksum) {
        return Err(Malformed::BAD_CHECKSUM);
    }
    let (id, body) = checked.split_last().ok_or(Malformed::TRUNCATED)?;
    let (contents, name) = match id {
        0 => (copy_decoded(body), "none"),
        1 => (decompress_snappy(body), "snappy"),
        // LevelDB uses 2 for Zstandard and Mojang for zlib; the first bytes distinguish them.
        2 | 3 if body.starts_with(&ZSTD_MAGIC) => (decompress_zstd(body), "zstd"),
        2 => (decompress_stream(ZlibDecoder::new(body)), "zlib"),
        4 => (decompress_stream(DeflateDecoder::new(body)), "deflate"),
        _ => return Err(Malformed::Corrupt("the compression is unknown")),
    };
    Ok((contents?, name))
}

fn decompress_snappy(body: &[u8]) -> Decoded<Vec<u8>> {
    // Snappy cannot expand 32-fold, so a greater declared length is corrupt.
    let len = snap::raw::decompress_len(body).ok().filter(|len| len / 32 <= body.len());
    let len = len.ok_or(UNDECODABLE)?;
    let mut contents = bytemuck::try_zeroed_vec(len).map_err(|()| Malformed::OutOfMemory(len))?;
    snap::raw::Decoder::new().decompress(body, &mut contents).map_err(|_| UNDECODABLE)?;
    Ok(contents)
}

/// ruzstd panics if it cannot grow its window buffer, so each block is preceded by a check. That
/// buffer grows with the output, so a large declared window alone requires no memory.
fn decompress_zstd(frame: &[u8]) -> Decoded<Vec<u8>> {
    let (mut decoder, mut input, mut contents) = (FrameDecoder::new(), frame, Vec::new());
    // This verifies the header, and rejects a window above 128 MiB.
    decoder.init(&mut input).map_err(|_| UNDECODABLE)?;
    let is_single_segment = frame[4] & 0x20 != 0;
    // The window descriptor's exponent, rounded up in place of its mantissa.
    let max_window_bytes =
        if is_single_segment { decoder.content_size() as usize } else { 2048 << (frame[5] >> 3) };
    while !decoder.is_finished() {
        let max_output_bytes = decoder.blocks_decoded().saturating_mul(ZSTD_MAX_BLOCK_BYTES);
        // The buffer's capacity is rounded up to a power of two.
        check_headroom_decoded(2 * max_output_bytes.min(max_window_bytes) + ZSTD_SCRATCH_BYTES)?;
        decoder
            .decode_blocks(&mut input, BlockDecodingStrategy::UptoBlocks(1))
            .map_err(|_| UNDECODABLE)?;
        if (contents.len() + decoder.can_collect()) as u64 >= MAX_BLOCK_BYTES {
            return Err(UNDECODABLE);
        }
        reserve_decoded(&mut contents, decoder.can_collect())?;
        decoder.collect_to_writer(&mut contents).map_err(|_| UNDECODABLE)?;
    }
    Ok(contents)
}

fn decompress_stream(stream: impl Read) -> Decoded<Vec<u8>> {
    let mut contents = Vec::new();
    match stream.take(MAX_BLOCK_BYTES).read_to_end(&mut contents) {
        Ok(len) if (len as u64) < MAX_BLOCK_BYTES => Ok(contents),
        // `read_to_end` doubles the buffer.
        Err(cause) if cause.kind() == io::ErrorKind::OutOfMemory => {
            Err(Malformed::OutOfMemory(contents.len().saturating_mul(2)))
        }
        _ => Err(UNDECODABLE),
    }
}

/// Calls `visit` with each key and value of a block. The restart points only speed up searches.
pub(super) fn for_each_pair(
    block: &[u8],
    mut visit: impl FnMut(&[u8], &[u8]) -> Decoded<()>,
) -> Decoded<()> {
    let (rest, restarts) = block.split_last_chunk().ok_or(Malformed::TRUNCATED)?;
    let len = rest.len().checked_sub((u32::from_le_bytes(*restarts) as usize).saturating_mul(4));
    let (mut entries, mut key) = (Decoder(&rest[..len.ok_or(Malformed::TRUNCATED)?]), Vec::new());
    while !entries.0.is_empty() {
        let (shared_len, unshared_len, value_len) =
            (entries.read_varint_as()?, entries.read_varint_as()?, entries.read_varint_as()?);
        require(shared_len <= key.len(), "a key shares more than the key before it has")?;
        key.truncate(shared_len);
        let suffix = entries.take(unshared_len)?;
        reserve_decoded(&mut key, suffix.len())?;
        key.extend_from_slice(suffix);
        visit(&key, entries.take(value_len)?)?;
    }
    Ok(())
}

/// Splits a stored key from the eight bytes of sequence number and kind that follow it.
pub(super) fn decode_entry<'a>(stored_key: &'a [u8], value: &'a [u8]) -> Decoded<Entry<'a>> {
    let (key, trailer) = stored_key.split_last_chunk().ok_or(Malformed::TRUNCATED)?;
    let sequence = SequenceNumber(u64::from_le_bytes(*trailer) >> 8);
    Ok(Entry { key, value, kind: EntryKind::decode_point(trailer[0])?, sequence })
}

#[derive(Debug)]
pub(super) struct InternalKey {
    pub key: Vec<u8>,
    sequence: SequenceNumber,
}

impl InternalKey {
    pub fn decode(stored: &[u8]) -> Decoded<Self> {
        let entry = decode_entry(stored, &[])?;
        Ok(Self { key: copy_decoded(entry.key)?, sequence: entry.sequence })
    }

    /// Under the bytewise comparator: by key, then newest first.
    pub fn get_sort_key(&self) -> (&[u8], Reverse<SequenceNumber>) {
        (&self.key, Reverse(self.sequence))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn allocation_failure_in_a_stream_is_not_corruption() {
        struct FailingReader;
        impl Read for FailingReader {
            fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
                Err(io::ErrorKind::OutOfMemory.into())
            }
        }
        assert!(matches!(decompress_stream(FailingReader), Err(Malformed::OutOfMemory(_))));
    }

    #[test]
    fn the_compression_type_of_each_fork_is_detected() -> std::io::Result<()> {
        let text = b"the same few words, the same few words, the same few words";
        let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
        let mut deflate =
            flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::default());
        zlib.write_all(text).and(deflate.write_all(text))?;
        let zstd = ruzstd::encoding::compress_to_vec(
            &text[..],
            ruzstd::encoding::CompressionLevel::Fastest,
        );
        for (id, mut stored, name) in [
            (1, snap::raw::Encoder::new().compress_vec(text)?, "snappy"),
            (2, zlib.finish()?, "zlib"),
            (2, zstd.clone(), "zstd"),
            (3, zstd, "zstd"),
            (4, deflate.finish()?, "deflate"),
        ] {
            stored.push(id);
            stored.extend(compute_masked_checksum(&stored).to_le_bytes());
            assert_eq!(decode_block(&stored), Ok((text.to_vec(), name)));
        }
        assert_eq!(compute_masked_checksum(b"123456789"), 0xc78a_b0e5);
        Ok(())
    }
}
