//! What a table stores in place of a large value.

use super::BlobCodec;
use crate::base::key::MAX_VALUE_BYTES;
use crate::fs::FileNumber;
use crate::util::coding::{Decoder, Encoder, checksum};
use crate::util::error::{Decoded, Malformed, require};

/// Pointers are ordered by their position on disk.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct BlobPointer {
    pub file_number: FileNumber,
    pub offset: u64,
    pub stored_len: u32,
    /// The length after decompression.
    pub value_len: u32,
    pub codec: BlobCodec,
    /// For [`BlobCodec::ZstdWithDictionary`], the dictionary's offset in the same file.
    pub dictionary_offset: u32,
    /// The CRC-32 of the stored bytes. It also tells them from the bytes of another file.
    checksum: u32,
}

impl BlobPointer {
    /// A pointer to `stored`, which is a value of `value_len` bytes after `codec`. The caller sets
    /// its file number and offsets.
    pub fn new(stored: &[u8], codec: BlobCodec, value_len: usize) -> Self {
        debug_assert!(stored.len() <= value_len && value_len <= MAX_VALUE_BYTES);
        Self {
            file_number: FileNumber::default(),
            offset: 0,
            stored_len: stored.len() as u32,
            value_len: value_len as u32,
            codec,
            dictionary_offset: 0,
            checksum: checksum(0, stored),
        }
    }

    pub fn verify_checksum(&self, stored: &[u8]) -> Decoded<()> {
        if checksum(0, stored) == self.checksum { Ok(()) } else { Err(Malformed::BAD_CHECKSUM) }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.file_number.0);
        out.put_varint(self.offset);
        out.put_varint(self.stored_len.into());
        out.put_u32(self.checksum);
        out.push(self.codec as u8);
        if self.codec != BlobCodec::None {
            out.put_varint(self.value_len.into());
        }
        if self.codec == BlobCodec::ZstdWithDictionary {
            out.put_varint(self.dictionary_offset.into());
        }
    }

    pub fn decode(encoded: &[u8]) -> Decoded<Self> {
        let mut decoder = Decoder(encoded);
        let (file_number, offset) = (FileNumber(decoder.varint()?), decoder.varint()?);
        let (stored_len, checksum) = (decoder.read_varint_as()?, decoder.u32()?);
        let codec = BlobCodec::decode(decoder.u8()?)?;
        let value_len =
            if codec == BlobCodec::None { stored_len } else { decoder.read_varint_as()? };
        let dictionary_offset =
            if codec == BlobCodec::ZstdWithDictionary { decoder.read_varint_as()? } else { 0 };
        decoder.finish()?;
        let is_valid = stored_len <= value_len && value_len as usize <= MAX_VALUE_BYTES;
        require(is_valid, "a blob pointer has an invalid length")?;
        Ok(Self { file_number, offset, stored_len, value_len, codec, dictionary_offset, checksum })
    }
}
