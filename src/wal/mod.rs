//! The write-ahead log (WAL): a file of checksummed records, one for each batch. The manifest uses
//! the same record format.
//!
//! LevelDB (`db/log_writer.cc`, `db/log_reader.cc`) cannot tell a record that a crash tore from
//! later corruption, and by default skips both. Here every record states how much of its file had
//! been synced. An invalid record before any such sync point is corruption, and one after all of
//! them is the torn tail. Each WAL also starts with the length of the previous one, so that recovery
//! stops at a gap instead of skipping it.

pub(crate) mod batch;
mod blob_batch;
mod group_commit;
mod reader;
mod replay;
mod writer;

pub(crate) use blob_batch::{BlobBatch, DecodedBatch};
pub(crate) use group_commit::{GroupCommit, SyncableLog};
pub(crate) use reader::LogReader;
pub(crate) use replay::{WalRecord, list_wal_records, replay_wals, salvage_batches};
pub(crate) use writer::{LogProgress, LogWriter};

use crate::fs::FileNumber;
use crate::util::coding::{Decoder, Signature, checksum, strip_checksum};

const WAL_SIGNATURE: Signature = Signature { magic: *b"siftwlog", version: 1 };

/// Precedes each record's payload. It has a checksum of its own, so that a reader can search for
/// records past an invalid one in linear time.
struct RecordHeader {
    payload_len: u32,
    payload_checksum: u32,
    /// The number of bytes before this record that were not known to be synced, or `u32::MAX`.
    unsynced_bytes: u32,
}

impl RecordHeader {
    const BYTES: usize = 16;

    #[inline]
    fn encode(&self, checksum_seed: u32) -> [u8; Self::BYTES] {
        let mut words =
            [self.payload_len, self.payload_checksum, self.unsynced_bytes, 0].map(u32::to_le_bytes);
        words[3] = checksum(checksum_seed, words[..3].as_flattened()).to_le_bytes();
        bytemuck::cast(words)
    }

    #[inline]
    fn decode(log: &[u8], number: FileNumber, offset: usize) -> Option<Self> {
        let stored = log.get(offset..)?.get(..Self::BYTES)?;
        let mut fields = Decoder(stored);
        // No payload is empty, so the zeros after a log's end are rejected without a checksum.
        let payload_len = fields.u32().ok().filter(|&len| len != 0)?;
        strip_checksum(stored, number.checksum_seed(offset as u64)).ok()?;
        let (payload_checksum, unsynced_bytes) = (fields.u32().ok()?, fields.u32().ok()?);
        Some(Self { payload_len, payload_checksum, unsynced_bytes })
    }

    /// The length of the file that had been synced when this record was written at `offset`.
    fn get_synced_len(&self, offset: usize) -> usize {
        match self.unsynced_bytes {
            u32::MAX => 0,
            unsynced_bytes => offset.saturating_sub(unsynced_bytes as usize),
        }
    }
}
