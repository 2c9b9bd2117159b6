//! Decoding WAL records, and replaying several WALs as an unbroken prefix of the writes.

use std::ops::Range;

use super::{DecodedBatch, LogReader, WAL_SIGNATURE};
use crate::base::key::KeyspaceId;
use crate::util::allocation::push_item;
use crate::util::coding::Decoder;
use crate::util::error::{Decoded, Malformed, Result};

/// A byte range of a WAL, as `inspect` shows it.
pub(crate) enum WalRecord<'a> {
    Start {
        previous_log_len: u64,
    },
    Batch {
        keyspace: KeyspaceId,
        batch: DecodedBatch<'a>,
        synced_len: u64,
    },
    Unreadable,
    /// Space that was preallocated and never used.
    Zeros,
}

/// The batches of `logs` up to the first torn record or gap, each with its default keyspace.
/// `logs` are oldest first.
pub(crate) fn replay_wals(logs: &[LogReader]) -> Result<Vec<(KeyspaceId, DecodedBatch<'_>)>> {
    let mut batches = Vec::new();
    let mut previous: Option<(&LogReader, u64)> = None;
    for (index, log) in logs.iter().enumerate() {
        let (mut records, mut len) = (log.read_records(), 0);
        if let Some(start) = records.next() {
            let expected_len = decode_start(start.payload).map_err(|e| log.create_error(e, 0))?;
            if let Some((previous_log, previous_len)) = previous
                && previous_len < expected_len
            {
                // WALs are synced oldest first, so a sync of a later one covers the missing records.
                if logs[index..].iter().any(|later| later.was_synced_past(0)) {
                    return Err(previous_log.create_lost_record_error(previous_len));
                }
                return Ok(batches);
            }
            len = start.range.end;
        }
        for record in records {
            let batch = decode_batch(record.payload).map_err(|e| log.create_error(e, len))?;
            push_item(&mut batches, batch)?;
            len = record.range.end;
        }
        log.check_end(len)?;
        previous = Some((log, len));
    }
    Ok(batches)
}

/// Every valid batch of `log`, including those after invalid records.
pub(crate) fn salvage_batches(
    log: &LogReader,
) -> impl Iterator<Item = Result<(KeyspaceId, DecodedBatch<'_>)>> {
    let records = log.salvage_records().filter(|record| record.range.start > 0);
    records.filter_map(|record| {
        skip_corrupt(decode_batch(record.payload), log, record.range.start).transpose()
    })
}

/// `None` if the record at `offset` is corrupt. A lack of memory is an error.
fn skip_corrupt<T>(decoded: Decoded<T>, log: &LogReader, offset: u64) -> Result<Option<T>> {
    match decoded {
        Err(cause @ Malformed::OutOfMemory(_)) => Err(log.create_error(cause, offset)),
        decoded => Ok(decoded.ok()),
    }
}

/// Partitions the whole of `log` into records and the bytes between them.
pub(crate) fn list_wal_records(log: &LogReader) -> Result<Vec<(Range<u64>, WalRecord<'_>)>> {
    let (mut records, mut offset) = (Vec::new(), 0);
    for record in log.salvage_records() {
        let decoded = if record.range.start == 0 {
            decode_start(record.payload).map(|len| WalRecord::Start { previous_log_len: len })
        } else {
            let synced_len = record.synced_len;
            decode_batch(record.payload).map(|(keyspace, batch)| WalRecord::Batch {
                keyspace,
                batch,
                synced_len,
            })
        };
        let Some(decoded) = skip_corrupt(decoded, log, record.range.start)? else { continue };
        if offset < record.range.start {
            push_item(&mut records, (offset..record.range.start, WalRecord::Unreadable))?;
        }
        offset = record.range.end;
        push_item(&mut records, (record.range, decoded))?;
    }
    let tail = &log.as_bytes()[offset as usize..];
    if !tail.is_empty() {
        let is_zeros = tail.iter().all(|&byte| byte == 0);
        let record = if is_zeros { WalRecord::Zeros } else { WalRecord::Unreadable };
        push_item(&mut records, (offset..offset + tail.len() as u64, record))?;
    }
    Ok(records)
}

/// Returns the length of the previous WAL.
fn decode_start(payload: &[u8]) -> Decoded<u64> {
    let mut decoder = Decoder(payload);
    decoder.read_signature(WAL_SIGNATURE)?;
    decoder.u64()
}

fn decode_batch(payload: &[u8]) -> Decoded<(KeyspaceId, DecodedBatch<'_>)> {
    let mut decoder = Decoder(payload);
    Ok((KeyspaceId(decoder.read_varint_as()?), DecodedBatch::decode(decoder.0)?))
}
