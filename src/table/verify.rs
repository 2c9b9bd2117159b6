//! Verifying a whole table.

use super::block::visit_entries;
use super::format::{Fingerprint, MetaBlock, MetaIndex};
use super::{Properties, Table};
use crate::base::key::{Entry, EntryKind, SequenceNumber};
use crate::blob::BlobPointer;
use crate::util::allocation::push_decoded;
use crate::util::bytewise::compare;
use crate::util::error::{Decoded, Result, require};

/// Recomputes a table's properties from its entries, checking each entry on the way.
struct Verifier<'a> {
    table: &'a Table,
    computed: Properties,
    previous_sequence: SequenceNumber,
}

impl Table {
    /// Checks every block's checksum, and that the entries are consistent with each other and with
    /// the index, the filters and the properties. Returns the first error, or else the table's blob
    /// pointers.
    pub fn verify(&self) -> Result<Vec<BlobPointer>> {
        let mut pointers = Vec::new();
        let computed = Properties { min_sequence: SequenceNumber::NEVER, ..Properties::default() };
        let mut verifier =
            Verifier { table: self, computed, previous_sequence: SequenceNumber::NEVER };
        let mut fingerprint = Fingerprint::default();
        let mut add_to_fingerprint = |block_end: u64| {
            let start = block_end.saturating_sub(Fingerprint::BYTES_PER_BLOCK as u64);
            self.blocks.read_raw(start..block_end).map(|checksum| fingerprint.add_block(&checksum))
        };
        for block_index in 0..self.get_block_count() {
            let range = self.index.get_block_range(block_index);
            self.blocks.decode_block(range.clone(), |contents| {
                visit_entries(contents, |entry, superseded_at| {
                    if entry.kind == EntryKind::BlobPointer {
                        push_decoded(&mut pointers, BlobPointer::decode(entry.value)?)?;
                    }
                    verifier.check_entry(block_index, entry, superseded_at)
                })
            })?;
            add_to_fingerprint(range.end)?;
        }
        let meta_index = MetaIndex::read(&self.blocks)?;
        if let Some(range) = meta_index.find_block(MetaBlock::RangeTombstones) {
            add_to_fingerprint(range.end)?;
        }

        let (computed, stored) = (&verifier.computed, &self.properties);
        let fingerprint_mask =
            if meta_index.format_version == 1 { u32::MAX.into() } else { u64::MAX };
        let is_consistent = (&computed.smallest, &computed.largest)
            == (&stored.smallest, &stored.largest)
            && (computed.keys, computed.entries) == (stored.keys, stored.entries)
            && (computed.tombstones, computed.max_sequence)
                == (stored.tombstones, stored.max_sequence)
            && computed.min_sequence >= stored.min_sequence
            && fingerprint.finish() & fingerprint_mask == stored.fingerprint;
        let data_end = self.index.get_offset(self.get_block_count());
        require(is_consistent, "the properties do not match the entries")
            .map_err(|cause| self.blocks.create_error(cause, data_end))?;
        Ok(pointers)
    }
}

impl Verifier<'_> {
    fn check_entry(
        &mut self,
        block_index: usize,
        entry: Entry<'_>,
        superseded_at: SequenceNumber,
    ) -> Decoded<()> {
        let (Table { index, filter, prefix_filter, properties, .. }, computed) =
            (self.table, &mut self.computed);
        require(index.compare_separator(block_index, entry.key).is_ge(), "a separator is too low")?;
        if computed.entries == 0 {
            computed.smallest = entry.key.into();
        }
        if computed.entries == 0 || compare(entry.key, &computed.largest).is_gt() {
            require(
                superseded_at == SequenceNumber::NEVER,
                "a key's newest version is superseded",
            )?;
            let is_indexed = (block_index == 0
                || index.compare_separator(block_index - 1, entry.key).is_lt())
                && !index.excludes_key(block_index, entry.key);
            require(is_indexed, "the index does not lead to a key")?;
            let may_contain = filter.may_contain(properties.hash_seed.hash_key(entry.key));
            require(may_contain != Some(false), "the filter rejects one of the table's keys")?;
            let is_prefix_rejected = prefix_filter
                .as_ref()
                .is_some_and(|filter| filter.rejects_key(entry.key, properties.hash_seed));
            require(!is_prefix_rejected, "the prefix filter rejects one of the table's prefixes")?;
            entry.key.clone_into(&mut computed.largest);
            computed.keys += 1;
        } else {
            let is_older =
                entry.sequence < superseded_at && superseded_at <= self.previous_sequence;
            require(entry.key == computed.largest && is_older, "entries are out of order")?;
        }
        computed.entries += 1;
        computed.tombstones += u64::from(entry.kind == EntryKind::Delete);
        computed.min_sequence = computed.min_sequence.min(entry.sequence);
        computed.max_sequence = computed.max_sequence.max(entry.sequence);
        self.previous_sequence = entry.sequence;
        Ok(())
    }
}
