//! How many bytes of blob files each data block points to, so that size estimates are as exact for
//! those values as for the others, and so that values can be sampled by size.

use std::ops::Range;

use super::Table;
use super::block::visit_entries;
use crate::base::key::{EntryKind, SequenceNumber};
use crate::blob::BlobPointer;
use crate::util::allocation::{push_decoded, reserve_bytes};
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, Result};

const MAX_VARINT_BYTES: usize = 10;

/// Encodes a varint for each data block, up to the last one that has a pointer.
#[derive(Default)]
pub(super) struct BlobSizesBuilder {
    /// Empty if the table has no pointers.
    pub encoded: Vec<u8>,
    block_bytes: u64,
    /// The finished blocks after the last encoded one. They have no pointers.
    skipped_block_count: usize,
}

impl BlobSizesBuilder {
    pub fn add_pointer(&mut self, pointer: &BlobPointer) {
        self.block_bytes += u64::from(pointer.stored_len);
    }

    pub fn finish_block(&mut self) -> Result<()> {
        if self.block_bytes == 0 {
            self.skipped_block_count += 1;
            return Ok(());
        }
        reserve_bytes(&mut self.encoded, self.skipped_block_count + MAX_VARINT_BYTES)?;
        self.encoded.extend(std::iter::repeat_n(0, std::mem::take(&mut self.skipped_block_count)));
        self.encoded.put_varint(std::mem::take(&mut self.block_bytes));
        Ok(())
    }
}

/// Element `i` is the sum over the blocks up to and including block `i`.
#[derive(Default)]
pub(super) struct BlobSizes(Vec<u64>);

impl BlobSizes {
    pub fn decode(encoded: &[u8]) -> Decoded<Self> {
        let (mut decoder, mut sums, mut sum) = (Decoder(encoded), Vec::new(), 0u64);
        while !decoder.0.is_empty() {
            sum = sum.saturating_add(decoder.varint()?);
            push_decoded(&mut sums, sum)?;
        }
        Ok(Self(sums))
    }

    /// The block that points to byte `position` of the table's values, and the position among its own.
    pub fn find_block(&self, position: u64) -> (usize, u64) {
        let block_index = self.0.partition_point(|&sum| sum <= position);
        (block_index, position.saturating_sub(self.sum_blocks(0..block_index)))
    }

    pub fn sum_blocks(&self, blocks: Range<usize>) -> u64 {
        let sum_before = |end: usize| self.0[..end.min(self.0.len())].last().copied().unwrap_or(0);
        sum_before(blocks.end).saturating_sub(sum_before(blocks.start))
    }
}

impl Table {
    /// The key of the value that has byte `position` of all those that the table points to, and the
    /// sequence number that superseded it, or `NEVER`.
    pub fn find_blob_entry(&self, position: u64) -> Result<Option<(Vec<u8>, SequenceNumber)>> {
        let (block_index, position) = self.blob_sizes.find_block(position);
        if block_index >= self.get_block_count() {
            return Ok(None);
        }
        self.blocks.decode_block(self.index.get_block_range(block_index), |contents| {
            let (mut end, mut found) = (0, None);
            visit_entries(contents, |entry, superseded_at| {
                if entry.kind == EntryKind::BlobPointer && found.is_none() {
                    end += u64::from(BlobPointer::decode(entry.value)?.stored_len);
                    found = (position < end).then(|| (entry.key.to_vec(), superseded_at));
                }
                Ok(())
            })?;
            Ok(found)
        })
    }
}
