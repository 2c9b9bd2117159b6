//! Appending records to a WAL or a manifest (LevelDB's `db/log_writer.cc`), and syncing the file
//! from another thread.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::batch::{EncodedBatch, Operation};
use super::{BlobBatch, RecordHeader, SyncableLog, WAL_SIGNATURE};
use crate::base::key::KeyspaceId;
use crate::fs::{FileNumber, NamedFile, SyncFile};
use crate::util::coding::{Encoder, checksum};
use crate::util::error::{Error, Result};
use crate::util::unwind::catch_panic;

/// A larger payload is appended without a copy, at the cost of a second call.
const MAX_COPIED_BYTES: usize = 64 << 10;

pub(crate) struct LogWriter {
    file: NamedFile,
    progress: Arc<LogProgress>,
    /// The header and the copied part of the record being written.
    buffer: Vec<u8>,
}

impl LogWriter {
    /// `file` is empty.
    pub fn new(file: NamedFile, number: FileNumber) -> Self {
        let progress = Arc::new(LogProgress {
            number,
            path: file.path.clone(),
            syncer: file.file.syncer(),
            written_len: AtomicU64::new(0),
            synced_len: AtomicU64::new(0),
            sync_error: OnceLock::new(),
            has_failed: AtomicBool::new(false),
        });
        Self { file, progress, buffer: vec![0; RecordHeader::BYTES] }
    }

    /// Starts a WAL in the empty `file`. Recovery checks the previous WAL against `previous_log_len`.
    pub fn start_wal(file: NamedFile, number: FileNumber, previous_log_len: u64) -> Result<Self> {
        let mut payload = Vec::new();
        payload.put_signature(WAL_SIGNATURE);
        payload.put_u64(previous_log_len);
        let mut log = Self::new(file, number);
        log.add_record(&payload)?;
        Ok(log)
    }

    pub fn get_progress(&self) -> &Arc<LogProgress> {
        &self.progress
    }

    pub fn add_record(&mut self, payload: &[u8]) -> Result<()> {
        self.buffer.truncate(RecordHeader::BYTES);
        self.finish_record(payload)
    }

    /// Writes of `batch` that name no keyspace apply to `keyspace`.
    #[inline]
    pub fn add_batch(&mut self, keyspace: KeyspaceId, batch: EncodedBatch<'_>) -> Result<()> {
        self.buffer.truncate(RecordHeader::BYTES);
        self.buffer.put_varint(keyspace.0.into());
        self.finish_record(batch.as_bytes())
    }

    /// As [`add_batch`](Self::add_batch). Returns the offset of `batch` in the file.
    pub fn add_blob_batch(&mut self, keyspace: KeyspaceId, batch: &BlobBatch<'_>) -> Result<u64> {
        self.buffer.truncate(RecordHeader::BYTES);
        self.buffer.put_varint(keyspace.0.into());
        let offset = self.progress.get_written_len() + self.buffer.len() as u64;
        let suffix = match batch.get_parts() {
            (whole, []) => whole,
            (head, tail) => {
                self.buffer.extend_from_slice(head);
                tail
            }
        };
        self.finish_record(suffix).map(|()| offset)
    }

    /// As [`add_batch`](Self::add_batch), for a batch of one write that is within the size limits.
    #[inline]
    pub fn add_operation(&mut self, keyspace: KeyspaceId, operation: Operation<'_>) -> Result<()> {
        self.buffer.truncate(RecordHeader::BYTES);
        self.buffer.put_varint(keyspace.0.into());
        let value = operation.encode_without_value(&mut self.buffer);
        self.finish_record(value)
    }

    /// Writes a record whose payload starts in `self.buffer` and ends with `suffix`. An error marks
    /// the log as failed, because its length is then unknown.
    #[inline]
    fn finish_record(&mut self, mut suffix: &[u8]) -> Result<()> {
        if suffix.len() <= MAX_COPIED_BYTES {
            self.buffer.extend_from_slice(std::mem::take(&mut suffix));
        }
        let progress = &*self.progress;
        let offset = progress.get_written_len();
        let checksum_seed = progress.number.checksum_seed(offset);
        let (header_space, payload) = self.buffer.split_at_mut(RecordHeader::BYTES);
        let mut payload_checksum = checksum(checksum_seed, payload);
        if !suffix.is_empty() {
            payload_checksum = checksum(payload_checksum, suffix);
        }
        let unsynced_bytes = offset - progress.synced_len.load(Ordering::Acquire);
        let header = RecordHeader {
            payload_len: (payload.len() + suffix.len()) as u32,
            payload_checksum,
            unsynced_bytes: unsynced_bytes.try_into().unwrap_or(u32::MAX),
        };
        debug_assert!(header.payload_len > 0);
        header_space.copy_from_slice(&header.encode(checksum_seed));
        catch_panic("write", &progress.path, || {
            self.file.append(&self.buffer)?;
            if suffix.is_empty() { Ok(()) } else { self.file.append(suffix) }
        })
        .inspect_err(|_| progress.mark_failed())?;
        let len = offset + (self.buffer.len() + suffix.len()) as u64;
        progress.written_len.store(len, Ordering::Release);
        Ok(())
    }
}

/// How much of a log has been written and synced. Syncing through it never blocks the writer.
pub(crate) struct LogProgress {
    pub number: FileNumber,
    path: PathBuf,
    syncer: Arc<dyn SyncFile>,
    written_len: AtomicU64,
    synced_len: AtomicU64,
    sync_error: OnceLock<Error>,
    has_failed: AtomicBool,
}

impl LogProgress {
    /// The total length of the log's complete records.
    #[inline]
    pub fn get_written_len(&self) -> u64 {
        self.written_len.load(Ordering::Acquire)
    }

    /// Whether all of the log's records would survive a power cut.
    pub fn is_synced(&self) -> bool {
        !self.has_failed() && self.synced_len.load(Ordering::Acquire) == self.get_written_len()
    }

    /// Whether the log must take no more records, after an error on it or on an older WAL.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }
}

impl SyncableLog for LogProgress {
    /// A failure is permanent: the kernel may have dropped the dirty pages, and a retry would then
    /// report success.
    fn sync(&self) -> Result<()> {
        if let Some(error) = self.sync_error.get() {
            return Err(error.clone());
        }
        let written_len = self.get_written_len();
        if written_len > self.synced_len.load(Ordering::Relaxed) {
            catch_panic("sync", &self.path, || {
                self.syncer.sync().map_err(|cause| Error::io("sync", &self.path, cause))
            })
            .map_err(|error| self.sync_error.get_or_init(|| error).clone())?;
            self.synced_len.store(written_len, Ordering::Release);
        }
        Ok(())
    }

    fn mark_failed(&self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }
}
