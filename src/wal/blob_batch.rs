//! The WAL form of a batch that has large values: each is compressed by itself, and its position is
//! noted, so that the WAL can become their [blob file](crate::blob).

use std::cell::Cell;

use super::batch::{BatchBuffer, EncodedBatch, Operation};
use crate::base::key::{EntryKind, KeyspaceId, MAX_VALUE_BYTES};
use crate::blob::{
    BlobCodec, BlobPointer, CompressionHelper, compress_with_lz4, is_incompressible_by_zstd,
};
use crate::options::settings::{Compression, Settings};
use crate::util::allocation::{push_item, reserve_bytes};
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, Malformed, Result, require};

/// The first byte of such a batch. No write starts with it.
const MARKER: u8 = 0x7f;
/// An upper bound on the size of a write's codec and uncompressed length.
const MAX_PREFIX_BYTES: usize = 1 + 5;
/// A thread keeps a compression buffer of up to this size, which saves zeroing one for each put.
const MAX_RETAINED_BYTES: usize = 128 << 10;

thread_local! {
    static COMPRESSION_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// The marker, and then for each write its codec, its value's length if it is compressed, and the
/// write with its stored value.
pub(crate) struct BlobBatch<'a> {
    head: Vec<u8>,
    /// The last value, if it is the only one and is not compressed. That saves copying it.
    tail: &'a [u8],
    /// The index of each write whose large value is in its final form, with a pointer whose offset is
    /// within the batch.
    pub pointers: Vec<(usize, BlobPointer)>,
}

impl<'a> BlobBatch<'a> {
    /// `None` if no value is large. `get_settings` takes the keyspace that a write names, if any.
    pub fn encode(
        operations: impl Iterator<Item = Operation<'a>> + Clone,
        get_settings: impl Fn(Option<KeyspaceId>) -> Settings,
        helper: &CompressionHelper,
    ) -> Result<Option<Self>> {
        let is_large = |write: &Operation<'_>| {
            write.kind == EntryKind::Put
                && write.value.len() >= get_settings(write.keyspace).min_blob_size
        };
        if !operations.clone().any(|operation| is_large(&operation)) {
            return Ok(None);
        }
        let mut batch = Self { head: vec![MARKER], tail: &[], pointers: Vec::new() };
        let mut operations = operations.enumerate().peekable();
        let mut buffer = COMPRESSION_BUFFER.try_with(Cell::take).unwrap_or_default();
        while let Some((index, operation)) = operations.next() {
            let (value, is_large) = (operation.value, is_large(&operation));
            let compression = if is_large {
                get_settings(operation.keyspace).compression
            } else {
                Compression::None
            };
            let (codec, stored) = match compression {
                Compression::None => (BlobCodec::None, value),
                Compression::Lz4 | Compression::Zstd => {
                    compress_with_lz4(value, Some(helper), &mut buffer)?
                }
            };
            let is_recompressed_by_flush = compression == Compression::Zstd
                && (codec != BlobCodec::None || !is_incompressible_by_zstd(value));
            let is_borrowed = index == 0 && operations.peek().is_none() && codec == BlobCodec::None;
            let write = Operation { value: stored, ..operation };
            let copied_bytes =
                write.get_max_encoded_bytes() - if is_borrowed { stored.len() } else { 0 };
            reserve_bytes(&mut batch.head, MAX_PREFIX_BYTES + copied_bytes)?;
            batch.head.push(codec as u8);
            if codec != BlobCodec::None {
                batch.head.put_varint(value.len() as u64);
            }
            write.encode_without_value(&mut batch.head);
            if is_large && !is_recompressed_by_flush {
                let mut pointer = BlobPointer::new(stored, codec, value.len());
                pointer.offset = batch.head.len() as u64;
                push_item(&mut batch.pointers, (index, pointer))?;
            }
            if is_borrowed {
                batch.tail = value;
            } else {
                batch.head.extend_from_slice(stored);
            }
        }
        if buffer.len() <= MAX_RETAINED_BYTES {
            let _ = COMPRESSION_BUFFER.try_with(|slot| slot.set(buffer));
        }
        Ok(Some(batch))
    }

    /// The encoded batch is their concatenation. If the second is not empty, the first is short.
    pub(super) fn get_parts(&self) -> (&[u8], &[u8]) {
        (&self.head, self.tail)
    }
}

/// A batch that was read from a WAL.
pub(crate) enum DecodedBatch<'a> {
    Plain(EncodedBatch<'a>),
    /// From a [`BlobBatch`], with its values decompressed.
    Expanded(Box<BatchBuffer>),
}

impl<'a> DecodedBatch<'a> {
    #[inline]
    pub(super) fn decode(encoded: &'a [u8]) -> Decoded<Self> {
        match encoded {
            [MARKER, writes @ ..] => Ok(Self::Expanded(Box::new(expand_writes(writes)?))),
            _ => EncodedBatch::decode(encoded).map(Self::Plain),
        }
    }

    #[inline]
    pub fn as_batch(&self) -> EncodedBatch<'_> {
        match self {
            Self::Plain(batch) => *batch,
            Self::Expanded(buffer) => buffer.as_batch(),
        }
    }
}

fn expand_writes(encoded: &[u8]) -> Decoded<BatchBuffer> {
    let (mut decoder, mut batch) = (Decoder(encoded), BatchBuffer::default());
    while !decoder.0.is_empty() {
        let codec = BlobCodec::decode(decoder.u8()?)?;
        require(!codec.is_zstd(), "a value's compression type is invalid in a WAL")?;
        let value_len = if codec == BlobCodec::None { 0 } else { decoder.read_varint_as()? };
        require(value_len <= MAX_VALUE_BYTES, "a value is too long")?;
        let operation = Operation::decode_after_code(decoder.u8()?, &mut decoder)?;
        let expanded = codec.decompress_value(operation.value, value_len, None)?;
        let operation =
            Operation { value: expanded.as_deref().unwrap_or(operation.value), ..operation };
        batch.push(operation).map_err(|error| {
            if error.is_fatal() {
                Malformed::OutOfMemory(operation.get_max_encoded_bytes())
            } else {
                Malformed::Corrupt("a write is over a size limit")
            }
        })?;
    }
    // This makes the checks that a plain batch gets.
    EncodedBatch::decode(batch.as_batch().as_bytes())?;
    Ok(batch)
}
