//! A table's blocks, as `inspect` shows them.

use super::Table;
use super::block::visit_entries;
use super::filter::TableFilter;
use super::format::{FOOTER_BYTES, MetaBlock, MetaIndex};
use crate::base::layout::{Field, Part};
use crate::util::error::Result;

impl Table {
    /// Passes `visit` each block of the file in order, until it returns false.
    pub fn describe_blocks(&self, visit: &mut dyn FnMut(Part) -> bool) -> Result<()> {
        for block_index in 0..self.get_block_count() {
            if !visit(self.describe_data_block(block_index)?) {
                return Ok(());
            }
        }
        let meta_index = MetaIndex::read(&self.blocks)?;
        let file_size = self.blocks.get_file_size();
        let footer_offset = file_size - FOOTER_BYTES;
        let meta_blocks = meta_index.blocks.iter();
        let meta_blocks =
            meta_blocks.map(|(code, range)| Ok(self.describe_meta_block(*code)?.at(range.clone())));
        let last_parts = [
            // The metaindex. Its kind and field are released JSON.
            Part::new("section list")
                .at(meta_index.offset..footer_offset)
                .with_number("sections", meta_index.blocks.len() as u64),
            Part::new("footer")
                .at(footer_offset..file_size)
                .with_number("file_number", self.blocks.number.0),
        ];
        Part::visit_all(meta_blocks.chain(last_parts.map(Ok)), visit)
    }

    fn describe_data_block(&self, block_index: usize) -> Result<Part> {
        let range = self.index.get_block_range(block_index);
        let (mut entry_count, mut first_key, mut last_key) = (0, None, Vec::new());
        let raw_bytes = self.blocks.decode_block(range.clone(), |contents| {
            visit_entries(contents, |entry, _| {
                entry_count += 1;
                first_key.get_or_insert_with(|| entry.key.to_vec());
                entry.key.clone_into(&mut last_key);
                Ok(())
            })?;
            Ok(contents.len() as u64)
        })?;
        Ok(Part::new("data block")
            .at(range)
            .with_number("entries", entry_count)
            .with_number("raw_bytes", raw_bytes)
            .bytes("first", &first_key.unwrap_or_default())
            .bytes("last", &last_key))
    }

    fn describe_filter_block(&self) -> Part {
        let filter = &self.filter;
        let mut part = Part::new("filter block")
            .with_text("policy", filter.get_policy_name())
            .with_number("bits", filter.get_bit_count())
            .with_number("probes", filter.get_probe_count().into());
        if let TableFilter::BinaryFuse(fuse) = filter {
            part = part.with_number("fingerprint_bits", fuse.get_fingerprint_bits().into());
        }
        let rate = filter.predict_rate(self.properties.keys);
        part.with("predicted_false_positives", Field::Rate(rate))
    }

    fn describe_meta_block(&self, code: u8) -> Result<Part> {
        let properties = &self.properties;
        Ok(match code {
            _ if code == MetaBlock::Filter as u8 => self.describe_filter_block(),
            _ if code == MetaBlock::KeySketch as u8 => {
                let estimate = self.get_key_sketch().map_or(0.0, |sketch| sketch.estimate());
                Part::new("key sketch").with_number("estimate", estimate.round() as u64)
            }
            _ if code == MetaBlock::Index as u8 => {
                Part::new("index block").with_number("separators", self.get_block_count() as u64)
            }
            _ if code == MetaBlock::RangeTombstones as u8 => Part::new("range tombstones")
                .try_with_children(
                    self.range_tombstones
                        .iter()
                        .map(|tombstone| Ok(Part::from_deleted_span(&tombstone.span))),
                )?,
            _ if code == MetaBlock::Properties as u8 => Part::new("properties")
                .with_number("keys", properties.keys)
                .with_number("entries", properties.entries)
                .with_number("tombstones", properties.tombstones)
                .bytes("smallest", &properties.smallest)
                .bytes("largest", &properties.largest),
            _ if code == MetaBlock::PrefixFilter as u8
                && let Some(prefix_filter) = &self.prefix_filter =>
            {
                prefix_filter.describe_block()
            }
            _ if code == MetaBlock::BlobSizes as u8 => Part::new("blob sizes"),
            _ if code == MetaBlock::Lz4Dictionary as u8 => Part::new("dictionary"),
            _ if code == MetaBlock::ZstdDictionary as u8 => Part::new("zstd dictionary"),
            _ => Part::new("unknown section").with_number("kind", code.into()),
        })
    }
}
