//! The stored form of atomic groups of writes (LevelDB's `db/write_batch.cc`). A batch is kept as
//! the log stores it, so committing and replaying it take the same path into the memtable.

use crate::base::key::{EntryKind, KeyspaceId, MAX_KEY_BYTES, MAX_VALUE_BYTES};
use crate::base::key_range::KeySpan;
use crate::util::allocation::reserve_bytes;
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, Error, Malformed, Result, require};

/// The most that a batch can hold, counted by [`Batch::size_bytes`](crate::Batch::size_bytes): 2 GiB.
pub const MAX_BATCH_BYTES: usize = 2 << 30;

/// A kind byte, a keyspace and two lengths.
const MAX_FRAMING_BYTES: usize = 1 + 5 + 3 + 5;
/// Set in the kind byte of a write that names its own keyspace.
const HAS_KEYSPACE: u8 = 0x80;
const PUT: u8 = EntryKind::Put as u8;
const DELETE: u8 = EntryKind::Delete as u8;
const DELETE_RANGE: u8 = EntryKind::DeleteRange as u8;

/// One write. A range deletion has its start as the key and its encoded end as the value.
#[derive(Clone, Copy)]
pub(crate) struct Operation<'a> {
    /// `None` for the keyspace that the batch is written to.
    pub keyspace: Option<KeyspaceId>,
    pub kind: EntryKind,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

impl<'a> Operation<'a> {
    #[inline]
    pub fn put(key: &'a [u8], value: &'a [u8]) -> Self {
        Self { keyspace: None, kind: EntryKind::Put, key, value }
    }

    #[inline]
    pub fn delete(key: &'a [u8]) -> Self {
        Self { keyspace: None, kind: EntryKind::Delete, key, value: &[] }
    }

    /// `None` if there is nothing to delete.
    pub fn delete_range(span: &'a KeySpan) -> Option<Self> {
        let (key, value) = (&span.start[..], span.get_encoded_end());
        (!span.is_empty()).then_some(Self {
            keyspace: None,
            kind: EntryKind::DeleteRange,
            key,
            value,
        })
    }

    #[inline(always)]
    pub fn check_limits(&self) -> Result<()> {
        if self.kind == EntryKind::DeleteRange {
            // An inclusive end or an exclusive start is stored as the key after it. A longer bound
            // has been truncated, so the error cannot state its length.
            if self.key.len().max(self.value.len()) > MAX_KEY_BYTES + 1 {
                return Err(Error::invalid_input("a range bound is over the limit of 64 KiB"));
            }
            return Ok(());
        }
        check_limit("key", self.key.len(), MAX_KEY_BYTES, "64 KiB")?;
        check_limit("value", self.value.len(), MAX_VALUE_BYTES, "1 GiB")
    }

    /// An upper bound on the size of the encoded write.
    #[inline]
    pub fn get_max_encoded_bytes(&self) -> usize {
        self.key.len() + self.value.len() + MAX_FRAMING_BYTES
    }

    /// Appends the encoded write except for its value, and returns the bytes that must follow.
    #[inline(always)]
    pub(super) fn encode_without_value(&self, out: &mut Vec<u8>) -> &'a [u8] {
        out.push(self.kind as u8 | self.keyspace.map_or(0, |_| HAS_KEYSPACE));
        if let Some(keyspace) = self.keyspace {
            out.put_varint(keyspace.0.into());
        }
        out.put_bytes(self.key);
        if self.kind == EntryKind::Delete {
            return &[];
        }
        out.put_varint(self.value.len() as u64);
        self.value
    }

    #[inline(always)]
    fn decode(decoder: &mut Decoder<'a>) -> Decoded<Self> {
        Self::decode_after_code(decoder.u8()?, decoder)
    }

    /// Decodes the rest of a write whose first byte is `code`.
    #[inline(always)]
    pub(super) fn decode_after_code(code: u8, decoder: &mut Decoder<'a>) -> Decoded<Self> {
        let kind = match code & !HAS_KEYSPACE {
            PUT => EntryKind::Put,
            DELETE => EntryKind::Delete,
            DELETE_RANGE => EntryKind::DeleteRange,
            _ => return Err(Malformed::Corrupt("a write is of an unknown kind")),
        };
        let keyspace = if code & HAS_KEYSPACE != 0 {
            Some(KeyspaceId(decoder.read_varint_as()?))
        } else {
            None
        };
        let key = decoder.bytes()?;
        let value = if kind == EntryKind::Delete { &[] } else { decoder.bytes()? };
        Ok(Self { keyspace, kind, key, value })
    }
}

#[inline(always)]
fn check_limit(subject: &str, bytes: usize, limit: usize, limit_text: &str) -> Result<()> {
    if bytes <= limit { Ok(()) } else { Err(create_limit_error(subject, bytes, limit_text)) }
}

#[cold]
fn create_limit_error(subject: &str, bytes: usize, limit_text: &str) -> Error {
    Error::invalid_input(format!("a {subject} of {bytes} bytes is over the limit of {limit_text}"))
}

/// A batch under construction (LevelDB's `WriteBatch`).
#[derive(Clone, Default)]
pub(crate) struct BatchBuffer {
    encoded: Vec<u8>,
    count: u32,
    max_value_len: u32,
}

impl BatchBuffer {
    /// Adds a write. On an error, which means a size limit or no memory, the buffer is unchanged.
    #[inline]
    pub fn push(&mut self, operation: Operation<'_>) -> Result<()> {
        let Operation { key, value, .. } = operation;
        operation.check_limits()?;
        let start = self.encoded.len();
        let check_size = |bytes: usize| check_limit("batch", bytes, MAX_BATCH_BYTES, "2 GiB");
        check_size(start + key.len() + value.len())?;
        reserve_bytes(&mut self.encoded, operation.get_max_encoded_bytes())?;
        let value = operation.encode_without_value(&mut self.encoded);
        self.encoded.extend_from_slice(value);
        check_size(self.encoded.len()).inspect_err(|_| self.encoded.truncate(start))?;
        self.count += 1;
        self.max_value_len = self.max_value_len.max(value.len() as u32);
        Ok(())
    }

    #[inline]
    pub fn as_batch(&self) -> EncodedBatch<'_> {
        EncodedBatch {
            encoded: &self.encoded,
            count: self.count,
            max_value_len: self.max_value_len,
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.encoded.clear();
        (self.count, self.max_value_len) = (0, 0);
    }
}

/// Encoded writes that are known to be well formed.
#[derive(Clone, Copy)]
pub(crate) struct EncodedBatch<'a> {
    encoded: &'a [u8],
    count: u32,
    /// An upper bound, so that a batch of small values is never searched for large ones.
    max_value_len: u32,
}

impl<'a> EncodedBatch<'a> {
    /// Checks all of `encoded` first, so that a batch is never applied in part.
    pub fn decode(encoded: &'a [u8]) -> Decoded<Self> {
        let (mut decoder, mut count, mut max_value_len) = (Decoder(encoded), 0, 0);
        while !decoder.0.is_empty() {
            let operation = Operation::decode(&mut decoder)?;
            if operation.kind == EntryKind::DeleteRange {
                let span = KeySpan::from_encoded(operation.key, operation.value);
                require(!span.is_empty(), "a key range is empty")?;
            }
            count += 1;
            max_value_len = max_value_len.max(operation.value.len() as u32);
        }
        Ok(Self { encoded, count, max_value_len })
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.encoded
    }

    pub fn get_count(self) -> usize {
        self.count as usize
    }

    pub fn get_max_value_len(self) -> usize {
        self.max_value_len as usize
    }

    /// The writes after the first `count`, whose encoded size is `bytes`.
    pub fn skip_prefix(self, count: usize, bytes: usize) -> Self {
        Self { encoded: &self.encoded[bytes..], count: self.count - count as u32, ..self }
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Operation<'a>> + Clone {
        let mut decoder = Decoder(self.encoded);
        std::iter::from_fn(move || Operation::decode(&mut decoder).ok())
    }
}
