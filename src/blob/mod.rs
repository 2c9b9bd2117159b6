//! Large values, stored apart from their keys (WiscKey, FAST 2016; LevelDB has no counterpart).
//!
//! A table holds a [`BlobPointer`] in place of a value of `min_blob_size` or more, so compaction
//! moves a few bytes for it. The value itself is usually written only once:
//!
//! 1. Its writer compresses it, and appends it to the WAL like any other value.
//! 2. The flush gives that WAL a second name, as a *blob file*, and writes pointers into it.
//! 3. A blob file is deleted when no table points into it. Before that, garbage collection may
//!    copy its remaining values to a new one.
//!
//! One sync of the WAL therefore covers a write and its values, and recovery reads no blob file.
//! A value's checksum is in its pointer, so a blob file needs no index of its own.

mod compression;
mod lz4_chunks;
mod pointer;
mod writer;

pub(crate) use compression::{
    BlobCodec, BlobCompressor, compress_with_lz4, is_incompressible_by_zstd,
};
pub(crate) use lz4_chunks::CompressionHelper;
pub(crate) use pointer::BlobPointer;
pub(crate) use writer::{
    BLOB_HEADER_BYTES, BLOB_SIGNATURE, BlobFileSize, BlobWriter, read_dictionary,
};
