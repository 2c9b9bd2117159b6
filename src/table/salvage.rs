//! Reading what is still intact in a corrupt table.

use std::ops::Range;
use std::sync::Arc;

use super::block::visit_entries;
use super::block_reader::BlockReader;
use super::compression::{Lz4Dictionary, TRAILER_BYTES};
use super::filter::TableFilter;
use super::format::MetaIndex;
use super::index::Index;
use super::{Properties, Table, TableContext};
use crate::base::key::{Entry, SequenceNumber};
use crate::base::key_range::KeySpan;
use crate::base::range_tombstone::RangeTombstone;
use crate::fs::{FileName, FileNumber};
use crate::util::allocation::{collect_items, push_item};
use crate::util::bytewise::successor;
use crate::util::error::{Error, Malformed, Result, propagate_fatal};
use crate::util::zstd::ZstdDictionary;

const ZSTD_FRAME_MAGIC: [u8; 4] = 0xfd2f_b528_u32.to_le_bytes();

/// A table file in which any part may be corrupt.
///
/// Its methods return every [fatal](Error::is_fatal) error, so the errors that it stores or
/// reports as causes are never fatal.
pub(crate) struct SalvageReader {
    pub(super) blocks: BlockReader,
    /// `None` if they are unreadable.
    pub properties: Option<Properties>,
    /// An error if they are unreadable, or if it is unknown whether there are any.
    pub range_tombstones: Result<Vec<RangeTombstone>>,
    index: Result<Index>,
}

impl SalvageReader {
    pub fn open(context: &Arc<TableContext>, number: FileNumber) -> Result<Self> {
        let mut blocks =
            BlockReader::new(context, number, context.open_file(FileName::Table(number))?);
        let meta_index = propagate_fatal(MetaIndex::read(&blocks))?;
        let get_meta_index = || meta_index.as_ref().map_err(Error::clone);
        let properties =
            propagate_fatal(get_meta_index().and_then(MetaIndex::read_properties))?.ok();
        let range_tombstones =
            propagate_fatal(get_meta_index().and_then(MetaIndex::read_range_tombstones))?;
        let index =
            propagate_fatal(get_meta_index().and_then(|meta_index| meta_index.read_index(&[])))?;
        blocks.dictionary = propagate_fatal(get_meta_index().and_then(MetaIndex::read_dictionary))?
            .unwrap_or_default();
        Ok(Self { blocks, properties, range_tombstones, index })
    }

    /// The error, if any, that an ordinary open of the table returns.
    pub fn find_open_error(&self) -> Result<Option<Error>> {
        let table = Table::open(&self.blocks.context, self.blocks.number, self.blocks.file.clone());
        Ok(propagate_fatal(table)?.err())
    }

    /// Passes `keep` the newest version of each readable key. Returns each span of keys that is
    /// unreadable, with the cause.
    pub fn salvage_entries(
        &mut self,
        mut keep: impl FnMut(Entry<'_>) -> Result<()>,
    ) -> Result<Vec<(KeySpan, Error)>> {
        let mut lost_spans: Vec<(KeySpan, Error)> = Vec::new();
        // The keys before this one have been salvaged or reported.
        let mut next_key = self.properties.as_ref().map_or(Vec::new(), |p| p.smallest.clone());
        let mut is_in_gap = false;
        let (block_ranges, tail_error) = self.find_data_blocks()?;
        self.restore_dictionary(&block_ranges)?;
        for range in block_ranges {
            let mut keep_result = Ok(());
            let read_result = self.blocks.decode_block(range, |contents| {
                visit_entries(contents, |entry, superseded_at| {
                    if superseded_at == SequenceNumber::NEVER && keep_result.is_ok() {
                        if std::mem::take(&mut is_in_gap)
                            && let Some((gap, _)) = lost_spans.last_mut()
                        {
                            gap.end = Some(entry.key.into());
                        }
                        next_key = successor(entry.key);
                        keep_result = keep(entry);
                    }
                    Ok(())
                })
            });
            keep_result?;
            if let Err(cause) = propagate_fatal(read_result)?
                && !std::mem::replace(&mut is_in_gap, true)
            {
                push_item(&mut lost_spans, (self.get_span_from(&next_key), cause))?;
            }
        }
        if let Some(cause) = tail_error {
            push_item(&mut lost_spans, (self.get_span_from(&next_key), cause))?;
        }
        lost_spans.retain(|(span, _)| !span.is_empty());
        Ok(lost_spans)
    }

    /// An LZ4 dictionary's meta block only repeats the first data blocks, so either may be lost.
    pub(super) fn restore_dictionary(&mut self, block_ranges: &[Range<u64>]) -> Result<()> {
        if self.index.is_err()
            && self.blocks.dictionary.zstd.is_none()
            && let Some(last) = block_ranges.last()
        {
            self.blocks.dictionary.zstd = self.find_zstd_dictionary(last.end)?;
        }
        for range in block_ranges {
            if self.blocks.dictionary.lz4.is_complete() {
                break;
            }
            // A block can be of any size, so only the prefix that a dictionary holds is copied.
            let mut prefix = Lz4Dictionary::default();
            let result = self.blocks.decode_block(range.clone(), |contents| {
                prefix.extend_from_block(contents);
                Ok(())
            });
            if propagate_fatal(result)?.is_err() {
                break;
            }
            self.blocks.dictionary.lz4.extend_from_block(&prefix.0);
        }
        Ok(())
    }

    /// The keys from `start` to the end of the table.
    fn get_span_from(&self, start: &[u8]) -> KeySpan {
        let end = self.properties.as_ref().map(|properties| successor(&properties.largest));
        KeySpan { start: start.into(), end }
    }

    /// The ranges of the data blocks, and an error if more blocks may follow them.
    pub(super) fn find_data_blocks(&self) -> Result<(Vec<Range<u64>>, Option<Error>)> {
        if let Ok(index) = &self.index {
            let ranges = (0..index.get_block_count()).map(|block| index.get_block_range(block));
            return Ok((collect_items(ranges)?, None));
        }
        let bytes = match propagate_fatal(self.blocks.read_raw(0..self.blocks.get_file_size()))? {
            Ok(bytes) => bytes,
            Err(cause) => return Ok((Vec::new(), Some(cause))),
        };
        let (mut ranges, mut end) = (Vec::new(), 0);
        for (range, contents) in self.split_by_checksums(&bytes, 0) {
            match TableFilter::decode(contents) {
                Ok(_) => return Ok((ranges, None)),
                Err(Malformed::Corrupt(_)) => {}
                Err(cause) => return Err(self.blocks.create_error(cause, range.start)),
            }
            end = range.end;
            push_item(&mut ranges, range)?;
        }
        let cause = Malformed::Corrupt("neither this block nor the index can be read");
        Ok((ranges, Some(self.blocks.create_error(cause, end))))
    }

    /// Searches the meta blocks, which start at `offset`, when there is no metaindex to locate them.
    fn find_zstd_dictionary(&self, offset: u64) -> Result<Option<ZstdDictionary>> {
        let bytes = propagate_fatal(self.blocks.read_raw(offset..self.blocks.get_file_size()))?
            .unwrap_or_default();
        for (range, contents) in self.split_by_checksums(&bytes, offset) {
            match contents.starts_with(&ZSTD_FRAME_MAGIC).then(|| ZstdDictionary::decode(contents))
            {
                Some(Ok(dictionary)) => return Ok(Some(dictionary)),
                None | Some(Err(Malformed::Corrupt(_))) => {}
                Some(Err(cause)) => return Err(self.blocks.create_error(cause, range.start)),
            }
        }
        Ok(None)
    }

    /// The file range and the stored contents of each block in `bytes`, which start at `offset`, up to
    /// the first corrupt one. A block ends where the checksum so far equals the next four bytes.
    fn split_by_checksums<'a>(
        &self,
        mut bytes: &'a [u8],
        mut offset: u64,
    ) -> impl Iterator<Item = (Range<u64>, &'a [u8])> {
        std::iter::from_fn(move || {
            let mut hasher =
                crc32fast::Hasher::new_with_initial(self.blocks.number.checksum_seed(offset));
            let len = bytes.windows(TRAILER_BYTES).position(|trailer| {
                hasher.update(&trailer[..1]);
                trailer[1..] == hasher.clone().finalize().to_le_bytes()
            })?;
            let (start, contents) = (offset, &bytes[..len]);
            (bytes, offset) =
                (&bytes[len + TRAILER_BYTES..], offset + (len + TRAILER_BYTES) as u64);
            Some((start..offset, contents))
        })
    }
}
