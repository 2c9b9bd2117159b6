//! Listing every entry of a table that may be corrupt (RocksDB's `sst_dump --command=scan`).

use std::ops::Range;

use super::SalvageReader;
use super::block::visit_entries;
use crate::base::key::{Entry, EntryKind, SequenceNumber};
use crate::base::layout::Part;
use crate::blob::BlobPointer;
use crate::fs::FileName;
use crate::util::error::{Error, ErrorKind, Malformed, Result};

/// Passes entries and corrupt blocks to a callback until that returns false, and keeps the first
/// corruption error for the end of the listing.
pub(crate) struct EntryListing<'a> {
    visit: &'a mut dyn FnMut(Part) -> bool,
    is_stopped: bool,
    first_corruption: Option<Error>,
}

impl<'a> EntryListing<'a> {
    pub fn new(visit: &'a mut dyn FnMut(Part) -> bool) -> Self {
        Self { visit, is_stopped: false, first_corruption: None }
    }

    pub fn add_entry(&mut self, entry: Entry<'_>, superseded_at: SequenceNumber) -> Result<()> {
        if self.is_stopped {
            return Ok(());
        }
        let (kind, value) = match entry.kind {
            EntryKind::Put => ("put", Some(entry.value)),
            EntryKind::BlobPointer => ("blob pointer", None),
            // Range tombstones are never in a data block.
            EntryKind::Delete | EntryKind::DeleteRange => ("delete", None),
        };
        let mut part = Part::new(kind)
            .try_with_bytes("key", entry.key)?
            .with_number("sequence", entry.sequence.0);
        if superseded_at != SequenceNumber::NEVER {
            part = part.with_number("superseded_at", superseded_at.0);
        }
        if let Some(value) = value {
            part = part.try_with_bytes("value", value)?;
        }
        if entry.kind == EntryKind::BlobPointer
            && let Ok(pointer) = BlobPointer::decode(entry.value)
        {
            part = part
                .with_text("file", FileName::Blob(pointer.file_number))
                .with_number("offset", pointer.offset)
                .with_number("stored_bytes", pointer.stored_len.into())
                .with_number("value_bytes", pointer.value_len.into());
        }
        self.add_part(part);
        Ok(())
    }

    /// Calls `list_block` with each of `block_ranges`, and continues after a corrupt block.
    pub fn add_blocks(
        &mut self,
        block_ranges: impl IntoIterator<Item = Range<u64>>,
        mut list_block: impl FnMut(&mut Self, Range<u64>) -> Result<()>,
    ) -> Result<()> {
        for range in block_ranges {
            if self.is_stopped {
                break;
            }
            if let Err(error) = list_block(self, range) {
                self.add_corruption(error)?;
            }
        }
        Ok(())
    }

    /// Returns the first corruption error, if there was one.
    pub fn finish(self) -> Result<()> {
        self.first_corruption.map_or(Ok(()), Err)
    }

    /// Returns `error` if it is of any other kind, such as an I/O error or a newer format version.
    fn add_corruption(&mut self, error: Error) -> Result<()> {
        if error.kind() != ErrorKind::Corruption {
            return Err(error);
        }
        let mut part = Part::new("unreadable");
        if let Some(name) = error.path().and_then(|path| path.file_name()) {
            part = part.with_text("file", name.display());
        }
        if let Some(offset) = error.offset() {
            part = part.with_number("offset", offset);
        }
        self.add_part(part.with_text("error", &error));
        self.first_corruption.get_or_insert(error);
        Ok(())
    }

    fn add_part(&mut self, part: Part) {
        self.is_stopped = self.is_stopped || !(self.visit)(part);
    }
}

impl SalvageReader {
    /// Lists corrupt metadata, then the range tombstones, and then the data blocks' entries.
    pub fn list_entries(&mut self, listing: &mut EntryListing<'_>) -> Result<()> {
        let open_error = self.find_open_error()?;
        let open_error_offset = open_error.as_ref().map(Error::offset);
        if let Some(error) = open_error {
            listing.add_corruption(error)?;
        }
        match &self.range_tombstones {
            Ok(tombstones) => {
                for tombstone in tombstones {
                    let part = Part::from_deleted_span(&tombstone.span);
                    listing.add_part(part.with_number("sequence", tombstone.sequence.0));
                }
            }
            Err(error) if Some(error.offset()) == open_error_offset => {}
            Err(error) => listing.add_corruption(error.clone())?,
        }
        let (block_ranges, tail_error) = self.find_data_blocks()?;
        self.restore_dictionary(&block_ranges)?;
        listing.add_blocks(block_ranges, |listing, range| {
            self.blocks.decode_block(range, |contents| {
                visit_entries(contents, |entry, superseded_at| {
                    let result = listing.add_entry(entry, superseded_at);
                    result.map_err(|_| Malformed::OutOfMemory(entry.key.len() + entry.value.len()))
                })
            })
        })?;
        tail_error.map_or(Ok(()), |error| listing.add_corruption(error))
    }
}
