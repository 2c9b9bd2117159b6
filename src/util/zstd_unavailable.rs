//! The interface of `zstd.rs` in a build without the Cargo feature `zstd`. Every use is an error.

use super::compression::ZstdFrame;
use super::error::{Decoded, Malformed, Result};

pub(crate) const IS_AVAILABLE: bool = false;

pub(crate) enum ZstdCompressor {}

impl ZstdCompressor {
    pub fn new(_level: i32, _file_bytes: u64) -> Result<Self> {
        Err(Malformed::NeedsZstd.within("the keyspace"))
    }

    pub fn compress_frame(&mut self, _input: &[u8]) -> Result<Option<ZstdFrame<'_>>> {
        match *self {}
    }

    pub fn train_if_due(&mut self) -> Result<()> {
        match *self {}
    }

    pub fn get_encoded_dictionary(&self) -> &[u8] {
        match *self {}
    }
}

pub(crate) fn is_compressible(_sample: &[u8]) -> bool {
    false
}

pub(crate) enum ZstdDictionary {}

impl ZstdDictionary {
    pub fn decode(_encoded: &[u8]) -> Decoded<Self> {
        Err(Malformed::NeedsZstd)
    }
}

pub(crate) fn read_content_len(_frame: &[u8]) -> Decoded<usize> {
    Err(Malformed::NeedsZstd)
}

pub(crate) fn decompress_frame(
    _frame: &[u8],
    _output: &mut [u8],
    _dictionary: Option<&ZstdDictionary>,
) -> Decoded<()> {
    Err(Malformed::NeedsZstd)
}
