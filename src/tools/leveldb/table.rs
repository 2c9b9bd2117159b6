//! LevelDB's tables: the footer, the index, and the filter block with a filter for each 2 KiB.

use std::ops::Range;
use std::path::{Path, PathBuf};

use byteorder::{ByteOrder, LittleEndian};

use super::block::{InternalKey, TRAILER_BYTES, decode_block, decode_entry, for_each_pair};
use super::directory::{make_foreign_engine_error, open_file};
use crate::base::key::Entry;
use crate::fs::ReadFile;
use crate::sketch::LevelDbFilter;
use crate::util::allocation::{copy_decoded, push_decoded, reserve_decoded};
use crate::util::coding::Decoder;
use crate::util::error::{Decoded, Error, Malformed, Result, require};

pub(super) const LEVELDB: &str = "LevelDB";
pub(super) const FOOTER_BYTES: u64 = 48;
const FILTER_BLOCK_NAME: &[u8] = b"filter.leveldb.BuiltinBloomFilter2";
/// Under this name, some writers hashed a key's last one to three bytes as signed.
const OLD_FILTER_BLOCK_NAME: &[u8] = b"filter.leveldb.BuiltinBloomFilter";

fn identify_magic(magic: &[u8]) -> Option<&'static str> {
    match LittleEndian::read_u64(magic) {
        0xdb47_7524_8b80_fb57 => Some(LEVELDB),
        0x88e2_41b7_85f4_cff7 => Some("RocksDB"),
        0xb3aa_9ff0_b3aa_9ff0 => Some("Pebble"),
        _ => None,
    }
}

/// Which engine's magic number the file ends with.
pub(super) fn detect_table_writer(path: &Path) -> Option<&'static str> {
    let file = open_file(path).ok()?;
    identify_magic(&file.read(file.size().checked_sub(8)?..file.size()).ok()?)
}

pub(super) fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

pub(super) struct Table {
    pub path: PathBuf,
    file: Box<dyn ReadFile>,
    pub size: u64,
    pub index_range: Range<u64>,
    pub metaindex_range: Range<u64>,
    /// Each data block's separator and byte range.
    pub blocks: Vec<(InternalKey, Range<u64>)>,
    /// Each meta block's name and byte range.
    pub meta_blocks: Vec<(Vec<u8>, Range<u64>)>,
}

/// The byte range of a block and its trailer, in a file of `size` bytes.
fn decode_handle(handle: &mut Decoder<'_>, size: u64) -> Decoded<Range<u64>> {
    let start = handle.varint()?;
    let end = start.saturating_add(handle.varint()?).saturating_add(TRAILER_BYTES);
    require(end <= size, "a block is outside the file").map(|()| start..end)
}

impl Table {
    /// Like LevelDB, it uses the size in the manifest if there is one.
    pub fn open(path: &Path, recorded_size: Option<u64>) -> Result<Self> {
        let file = open_file(path)?;
        let size = recorded_size.unwrap_or(file.size());
        if !(FOOTER_BYTES..=file.size()).contains(&size) {
            return Err(Malformed::TRUNCATED.at(path, file.size()));
        }
        let footer =
            file.read(size - FOOTER_BYTES..size).map_err(|cause| Error::io("read", path, cause))?;
        let corruption = |cause: Malformed| cause.at(path, size - FOOTER_BYTES);
        match identify_magic(&footer[40..]) {
            Some(LEVELDB) => {}
            Some(other) => return Err(make_foreign_engine_error(path, other)),
            None => {
                return Err(corruption(Malformed::Corrupt(
                    "it does not end as a table does; is it encrypted?",
                )));
            }
        }
        let mut handles = Decoder(&footer);
        let metaindex_range = decode_handle(&mut handles, size).map_err(corruption)?;
        let index_range = decode_handle(&mut handles, size).map_err(corruption)?;
        let (blocks, meta_blocks) = Default::default();
        let mut table = Self {
            path: path.into(),
            file,
            size,
            index_range,
            metaindex_range,
            blocks,
            meta_blocks,
        };
        table.blocks = table.read_handles(&table.index_range, InternalKey::decode)?;
        table.meta_blocks = table.read_handles(&table.metaindex_range, copy_decoded)?;
        // Blocks are contiguous, so a gap would be data that the index has lost.
        let data_end = table
            .meta_blocks
            .iter()
            .map(|(_, range)| range.start)
            .fold(table.metaindex_range.start, u64::min);
        let end = table
            .blocks
            .iter()
            .try_fold(0, |end, (_, range)| (range.start == end).then_some(range.end));
        require(end == Some(data_end), "the index does not cover the data")
            .map_err(|cause| cause.at(path, table.index_range.start))?;
        Ok(table)
    }

    pub fn get_file_name(&self) -> String {
        get_file_name(&self.path)
    }

    /// A verified block's contents, and the name of its compression.
    pub fn read_block(&self, range: &Range<u64>) -> Result<(Vec<u8>, &'static str)> {
        let stored =
            self.file.read(range.clone()).map_err(|cause| Error::io("read", &self.path, cause))?;
        decode_block(&stored).map_err(|cause| cause.at(&self.path, range.start))
    }

    fn read_handles<K>(
        &self,
        range: &Range<u64>,
        key: impl Fn(&[u8]) -> Decoded<K>,
    ) -> Result<Vec<(K, Range<u64>)>> {
        let (block, mut handles, mut key_bytes) = (self.read_block(range)?.0, Vec::new(), 0);
        let decoded = for_each_pair(&block, |name, handle| {
            // No writer lets more than sixteen keys share bytes.
            key_bytes += name.len();
            require(key_bytes / 16 <= block.len(), "its keys are impossibly long")?;
            push_decoded(
                &mut handles,
                (key(name)?, decode_handle(&mut Decoder(handle), self.size)?),
            )
        });
        decoded.map(|()| handles).map_err(|cause| cause.at(&self.path, range.start))
    }

    /// Calls `visit` with each entry of a data block, and returns the name of its compression.
    pub fn for_each_entry(
        &self,
        range: &Range<u64>,
        mut visit: impl FnMut(Entry<'_>) -> Result<()>,
    ) -> Result<&'static str> {
        let ((contents, compression), mut visit_result) = (self.read_block(range)?, Ok(()));
        let decoded = for_each_pair(&contents, |key, value| {
            let entry = decode_entry(key, value)?;
            visit_result = visit_result.clone().and_then(|()| visit(entry));
            Ok(())
        });
        decoded
            .map_err(|cause| cause.at(&self.path, range.start))
            .and(visit_result)
            .map(|()| compression)
    }

    /// The filter block, if it is of LevelDB's own policy.
    pub fn read_filters(&self) -> Result<Option<Filters>> {
        let Some((name, range)) = self
            .meta_blocks
            .iter()
            .find(|(name, _)| name == FILTER_BLOCK_NAME || name == OLD_FILTER_BLOCK_NAME)
        else {
            return Ok(None);
        };
        let filters = Filters::decode(
            &self.read_block(range)?.0,
            name == OLD_FILTER_BLOCK_NAME,
            range.clone(),
        );
        filters.map(Some).map_err(|cause| cause.at(&self.path, range.start))
    }
}

pub(super) struct Filters {
    pub range: Range<u64>,
    /// Filter `i` is for the blocks that start at offsets with `offset >> shift == i`. It is `None`
    /// where no block starts, or if its encoding is a reserved one.
    pub by_offset: Vec<Option<LevelDbFilter>>,
    pub shift: u8,
    has_old_name: bool,
}

impl Filters {
    fn decode(block: &[u8], has_old_name: bool, range: Range<u64>) -> Decoded<Self> {
        let (rest, &[array @ .., shift]) =
            block.split_last_chunk::<5>().ok_or(Malformed::TRUNCATED)?;
        let array_start = u32::from_le_bytes(array) as usize;
        let (filters, offsets) = rest.split_at_checked(array_start).ok_or(Malformed::TRUNCATED)?;
        let starts =
            offsets.as_chunks::<4>().0.iter().map(|offset| LittleEndian::read_u32(offset) as usize);
        let mut bounds = Vec::new();
        reserve_decoded(&mut bounds, starts.len() + 1)?;
        bounds.extend(starts.chain([array_start]));
        require(bounds.is_sorted() && shift < 64, "the filters' offsets are impossible")?;
        let mut by_offset = Vec::new();
        for pair in bounds.windows(2) {
            let encoded = &filters[pair[0]..pair[1]];
            let filter = match LevelDbFilter::from_leveldb_bytes(encoded) {
                Err(error) if error.is_fatal() => {
                    return Err(Malformed::OutOfMemory(encoded.len()));
                }
                result => result.ok(),
            };
            push_decoded(&mut by_offset, filter)?;
        }
        Ok(Self { range, by_offset, shift, has_old_name })
    }

    /// The filter to probe for `key` before reading the block at `offset`, if there is a usable one.
    pub fn get_block_filter(&self, offset: u64, key: &[u8]) -> Option<&LevelDbFilter> {
        let is_hash_ambiguous = self.has_old_name && !key.as_chunks::<4>().1.is_ascii();
        self.by_offset.get((offset >> self.shift) as usize)?.as_ref().filter(|_| !is_hash_ambiguous)
    }

    /// The mean false-positive rate, from how full each filter is.
    pub fn predict_false_positive_rate(&self) -> f64 {
        let filters = self.by_offset.iter().flatten();
        let rate_sum: f64 = filters.clone().map(LevelDbFilter::false_positive_rate).sum();
        match filters.count() {
            0 => 1.0,
            filter_count => rate_sum / filter_count as f64,
        }
    }
}
