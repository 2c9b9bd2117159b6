//! What a version knows about a table without opening it (LevelDB's `FileMetaData`).

use std::collections::BTreeSet;
use std::iter::Sum;
use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use super::BlobReference;
use super::table_cache::{TableCache, TableHandle};
use super::version_edit::{decode_counter, decode_limited};
use crate::base::key::SequenceNumber;
use crate::base::key_range::KeySpan;
use crate::base::range_tombstone::{Coverage, RangeTombstone, RangeTombstoneSet};
use crate::base::value::Value;
use crate::fs::{FileName, FileNumber};
use crate::iterator::RangeTombstoneSource;
use crate::table::{Table, TableView};
use crate::util::allocation::reserve_bytes;
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, Result, require};

/// Keeps sums over many tables, and small multiples of those sums, from overflowing.
const MAX_COUNT: u64 = 1 << 44;
/// The encoded size of the fields other than keys, roughly.
const FIXED_METADATA_BYTES: u64 = 48;
/// An upper bound on the same size: 19 varints and 17 other bytes.
const MAX_FIXED_METADATA_BYTES: usize = 19 * 10 + 17;
/// The typical encoded size of a reference to a blob file.
const BLOB_REFERENCE_BYTES: u64 = 10;

const IS_TRIMMED: u8 = 1;
const HAS_RANGE_TOMBSTONES: u8 = 2;
const HAS_ENTRIES: u8 = 4;
const HAS_PREFIX_FILTER: u8 = 8;
const HAS_BLOB_REFERENCES: u8 = 16;
const USES_ZSTD: u8 = 32;

#[derive(Clone)]
pub(crate) struct FileMetadata {
    pub handle: Arc<TableHandle>,
    /// The live keys: those of the entries and of the range tombstones. Never empty.
    pub span: KeySpan,
    /// Whether a compaction has consumed the part of the table before `span`.
    pub is_trimmed: bool,
    /// The sequence number of the entries that store none. A bulk load sets it.
    pub base_sequence: SequenceNumber,
    /// A lower bound on the sequence numbers of the entries.
    pub min_sequence: SequenceNumber,
    /// An upper bound on those of the entries and the range tombstones.
    pub max_sequence: SequenceNumber,
    pub totals: TableTotals,
    pub false_positive_rate: f64,
    /// Whether a block, or a value in a blob file, is compressed with zstd.
    pub uses_zstd: bool,
    /// `None` if the table has no range tombstones.
    pub range_tombstones: Option<Box<RangeTombstoneMetadata>>,
    /// In order of file number. They include those of the entries that have been trimmed.
    pub blob_references: Box<[BlobReference]>,
}

#[derive(Clone)]
pub(crate) struct RangeTombstoneMetadata {
    /// The keys of the entries alone; `None` if there are no entries.
    pub entry_span: Option<KeySpan>,
    /// Tombstones that a format 1 manifest held. They stay in the manifest until the table is
    /// compacted, because the upgrade rewrites no table.
    pub inherited: RangeTombstoneSet,
}

impl RangeTombstoneMetadata {
    #[inline(never)]
    fn is_within_entries(&self, key: &[u8]) -> bool {
        self.entry_span.as_ref().is_some_and(|span| span.contains(key))
    }
}

macro_rules! define_table_totals {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The counts of one table, or their sums over several.
        #[derive(Clone, Copy, Default)]
        pub(crate) struct TableTotals {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl AddAssign for TableTotals {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }

        impl SubAssign for TableTotals {
            fn sub_assign(&mut self, other: Self) {
                $(self.$name -= other.$name;)*
            }
        }
    };
}

define_table_totals! {
    file_bytes,
    /// The stored size of the data blocks.
    data_bytes,
    /// The uncompressed size of the entries and range tombstones. Tables and levels are sized by it.
    raw_bytes,
    /// The stored size of the values that the entries point to in blob files.
    blob_bytes,
    /// Distinct keys.
    keys,
    /// Versions of those keys, tombstones included.
    entries,
    tombstones,
    range_tombstones,
    filter_bits,
    prefix_filter_bits,
    /// The memory that the index takes when it is loaded.
    index_bytes,
    /// The approximate size of the metadata in the manifest.
    metadata_bytes,
}

impl Sum for TableTotals {
    fn sum<I: Iterator<Item = Self>>(items: I) -> Self {
        let mut sum = Self::default();
        items.for_each(|totals| sum += totals);
        sum
    }
}

impl TableTotals {
    /// The entries that a compaction to the last run drops if no snapshot needs them.
    pub fn count_garbage_entries(&self) -> u64 {
        self.tombstones + self.entries - self.keys
    }
}

impl FileMetadata {
    /// The metadata of `table`, with the given [inherited](RangeTombstoneMetadata::inherited)
    /// range tombstones. Without a table, the span is all keys.
    pub(super) fn new(
        handle: Arc<TableHandle>,
        table: Option<&Table>,
        inherited: Vec<RangeTombstone>,
    ) -> Self {
        let mut file = Self {
            totals: TableTotals { file_bytes: handle.file_size, ..TableTotals::default() },
            handle,
            span: KeySpan::default(),
            is_trimmed: false,
            base_sequence: SequenceNumber::ZERO,
            min_sequence: SequenceNumber::ZERO,
            max_sequence: SequenceNumber::ZERO,
            false_positive_rate: 1.0,
            uses_zstd: table.is_some_and(|table| table.properties.uses_zstd),
            range_tombstones: None,
            blob_references: Box::default(),
        };
        let mut entry_span = None;
        if let Some(table @ Table { properties, filter, prefix_filter, .. }) = table {
            entry_span = (properties.entries > 0)
                .then(|| KeySpan::new(&properties.smallest..=&properties.largest));
            (file.min_sequence, file.max_sequence) =
                (properties.min_sequence, properties.max_sequence);
            // The last bits depend on the platform's libm, and the manifest stores the rate.
            file.false_positive_rate = f64::from(filter.predict_rate(properties.keys) as f32);
            file.totals = TableTotals {
                data_bytes: table.get_data_bytes(),
                raw_bytes: properties.raw_bytes,
                keys: properties.keys,
                entries: properties.entries,
                tombstones: properties.tombstones,
                filter_bits: filter.get_bit_count(),
                prefix_filter_bits: prefix_filter.as_ref().map_or(0, |filter| filter.bloom.bits()),
                index_bytes: table.get_index_bytes() as u64,
                ..file.totals
            };
        }
        let mut hull = entry_span.clone();
        let stored = table.iter().flat_map(|table| table.range_tombstones.iter());
        for RangeTombstone { span, sequence } in stored.chain(&inherited) {
            hull.get_or_insert_with(|| span.clone()).extend_to_cover(span);
            file.max_sequence = file.max_sequence.max(*sequence);
            file.totals.range_tombstones += 1;
            file.totals.raw_bytes += (span.start.len() + span.get_encoded_end().len() + 3) as u64;
        }
        file.span = hull.filter(|_| table.is_some()).unwrap_or_default();
        if file.totals.range_tombstones > 0 {
            let inherited = RangeTombstoneSet::new(inherited);
            file.range_tombstones =
                Some(Box::new(RangeTombstoneMetadata { entry_span, inherited }));
        }
        file.with_metadata_bytes()
    }

    fn with_metadata_bytes(mut self) -> Self {
        let inherited = self.range_tombstones.iter().flat_map(|metadata| metadata.inherited.iter());
        let spans = inherited.map(|tombstone| &tombstone.span).chain([&self.span]);
        let key_bytes = spans.map(|span| (span.start.len() + span.get_encoded_end().len()) as u64);
        self.totals.metadata_bytes = FIXED_METADATA_BYTES
            + key_bytes.sum::<u64>()
            + BLOB_REFERENCE_BYTES * self.blob_references.len() as u64;
        self
    }

    pub fn with_blob_references(mut self, references: Vec<BlobReference>) -> Self {
        self.totals.blob_bytes =
            references.iter().map(|reference| reference.live_bytes).fold(0, u64::saturating_add);
        self.blob_references = references.into();
        self.with_metadata_bytes()
    }

    /// The blob files that `files` point into.
    pub fn list_blob_files<'a>(files: impl Iterator<Item = &'a Arc<Self>>) -> BTreeSet<FileNumber> {
        files
            .flat_map(|file| &file.blob_references)
            .map(|reference| reference.file.number)
            .collect()
    }

    /// The same table as a write with the sequence number `base_sequence`.
    pub fn with_base_sequence(&self, base_sequence: SequenceNumber) -> Self {
        let (min_sequence, max_sequence) =
            (self.min_sequence.max(base_sequence), self.max_sequence.max(base_sequence));
        Self { base_sequence, min_sequence, max_sequence, ..self.clone() }
    }

    /// The same table without the keys before `start`, which is within its span.
    pub fn trim_before(&self, start: &[u8]) -> Self {
        assert!(self.span.contains(start));
        let span = KeySpan { start: start.into(), end: self.span.end.clone() };
        Self { span, is_trimmed: true, ..self.clone() }
    }

    pub fn get_number(&self) -> FileNumber {
        self.handle.number
    }

    pub fn get_name(&self) -> FileName {
        FileName::Table(self.get_number())
    }

    #[inline]
    pub fn has_range_tombstones(&self) -> bool {
        self.range_tombstones.is_some()
    }

    /// The span of the entries alone, which may include trimmed keys.
    pub fn get_entry_span(&self) -> Option<&KeySpan> {
        match &self.range_tombstones {
            Some(metadata) => metadata.entry_span.as_ref(),
            None => Some(&self.span),
        }
    }

    /// Whether `key`, which is within the span, lies between the first and the last entry.
    #[inline(always)]
    pub fn is_within_entries(&self, key: &[u8]) -> bool {
        self.range_tombstones.as_ref().is_none_or(|metadata| metadata.is_within_entries(key))
    }

    /// The first and last keys of the entries, for display. Without entries, the span's bounds.
    pub fn get_key_bounds(&self) -> (Value, Value) {
        let Some(entries) = self.get_entry_span() else {
            return (self.span.start[..].into(), self.span.get_encoded_end().into());
        };
        let end = entries.get_encoded_end();
        let smallest = (&entries.start).max(&self.span.start);
        (smallest[..].into(), end.strip_suffix(&[0]).unwrap_or(end).into())
    }

    /// Returns the table, opening it on first use.
    #[inline]
    pub fn load_table(&self) -> Result<TableView<'_>> {
        let table = match self.handle.get_loaded() {
            Some(table) => table,
            None => self.handle.load_table(|table| self.check_table(table))?,
        };
        let live_start = self.is_trimmed.then_some(&self.span.start[..]);
        Ok(TableView { table, base_sequence: self.base_sequence, live_start })
    }

    fn check_table(&self, Table { properties, .. }: &Table) -> Decoded<()> {
        let is_within_span = if properties.entries == 0 {
            self.get_entry_span().is_none()
        } else {
            (self.is_trimmed || self.span.contains(&properties.smallest))
                && !self.span.ends_before(&properties.largest)
        };
        let is_consistent = is_within_span && properties.max_sequence <= self.max_sequence;
        require(is_consistent, "its keys or sequence numbers do not match the manifest")
    }

    /// The table's range tombstones. They may extend beyond the span if the table is trimmed.
    pub fn load_range_tombstones(&self) -> Result<Option<&RangeTombstoneSet>> {
        Ok(match &self.range_tombstones {
            None => None,
            Some(metadata) if !metadata.inherited.is_empty() => Some(&metadata.inherited),
            Some(_) => Some(&self.load_table()?.table.range_tombstones),
        })
    }

    /// The approximate number of bytes that hold `span`, which overlaps the file's span. It includes
    /// the values in blob files.
    pub fn estimate_size(&self, span: &KeySpan) -> u64 {
        let total_bytes = self.totals.data_bytes + self.totals.blob_bytes;
        if (self.is_trimmed || !span.contains_span(&self.span))
            && let Ok(view) = self.load_table()
        {
            return view.table.estimate_size(&span.intersect(&self.span)).min(total_bytes);
        }
        total_bytes
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) -> Result<()> {
        let spans = self.get_entry_span().into_iter().chain([&self.span]);
        let key_bytes: usize =
            spans.map(|span| span.start.len() + span.get_encoded_end().len()).sum();
        let reference_bytes = self.blob_references.len() * BlobReference::MAX_ENCODED_BYTES;
        reserve_bytes(out, MAX_FIXED_METADATA_BYTES + key_bytes + reference_bytes)?;
        out.put_varint(self.handle.number.0);
        out.put_varint(self.handle.file_size);
        out.put_u64(self.handle.fingerprint);
        self.span.encode(out);
        for sequence in [self.base_sequence, self.min_sequence, self.max_sequence] {
            out.put_varint(sequence.0);
        }
        let totals = &self.totals;
        for count in [
            totals.data_bytes,
            totals.raw_bytes,
            totals.keys,
            totals.entries,
            totals.tombstones,
            totals.range_tombstones,
            totals.filter_bits,
            totals.index_bytes,
        ] {
            out.put_varint(count);
        }
        out.put_u64(self.false_positive_rate.to_bits());
        let flags = (IS_TRIMMED * u8::from(self.is_trimmed))
            | (HAS_RANGE_TOMBSTONES * u8::from(self.has_range_tombstones()))
            | (HAS_ENTRIES * u8::from(self.get_entry_span().is_some()))
            | (HAS_PREFIX_FILTER * u8::from(totals.prefix_filter_bits > 0))
            | (HAS_BLOB_REFERENCES * u8::from(totals.blob_bytes > 0))
            | (USES_ZSTD * u8::from(self.uses_zstd));
        out.push(flags);
        if totals.prefix_filter_bits > 0 {
            out.put_varint(totals.prefix_filter_bits);
        }
        if totals.blob_bytes > 0 {
            out.put_list(&self.blob_references, |out, reference| reference.encode(out));
        }
        if let Some(metadata) = &self.range_tombstones {
            metadata.entry_span.iter().for_each(|span| span.encode(out));
            let mut inherited = Vec::new();
            RangeTombstone::append_copies(metadata.inherited.iter(), &mut inherited)?;
            let encoded = RangeTombstone::encode_block(&inherited)?;
            reserve_bytes(out, encoded.len())?;
            out.extend_from_slice(&encoded);
        }
        Ok(())
    }

    pub(super) fn decode(decoder: &mut Decoder<'_>, table_cache: &TableCache) -> Decoded<Self> {
        let number = FileNumber(decode_counter(decoder)?);
        let (file_bytes, fingerprint) = (decode_limited(decoder, MAX_COUNT)?, decoder.u64()?);
        let span = KeySpan::decode(decoder)?;
        let mut decode_sequence = || decode_counter(decoder).map(SequenceNumber);
        let (base_sequence, min_sequence, max_sequence) =
            (decode_sequence()?, decode_sequence()?, decode_sequence()?);
        let mut decode_count = || decode_limited(decoder, MAX_COUNT);
        let mut totals = TableTotals {
            file_bytes,
            data_bytes: decode_count()?,
            raw_bytes: decode_count()?,
            keys: decode_count()?,
            entries: decode_count()?,
            tombstones: decode_count()?,
            range_tombstones: decode_count()?,
            filter_bits: decode_count()?,
            index_bytes: decode_count()?,
            ..TableTotals::default()
        };
        let (false_positive_rate, flags) = (f64::from_bits(decoder.u64()?), decoder.u8()?);
        if flags & HAS_PREFIX_FILTER != 0 {
            totals.prefix_filter_bits = decode_limited(decoder, MAX_COUNT)?;
        }
        let mut blob_references = Vec::new();
        if flags & HAS_BLOB_REFERENCES != 0 {
            blob_references = decoder.list(|item| BlobReference::decode(item, table_cache))?;
        }
        let mut range_tombstones = None;
        if flags & HAS_RANGE_TOMBSTONES != 0 {
            let entry_span =
                (flags & HAS_ENTRIES != 0).then(|| KeySpan::decode(decoder)).transpose()?;
            let inherited = RangeTombstoneSet::new(RangeTombstone::decode_list(decoder)?);
            range_tombstones = Some(Box::new(RangeTombstoneMetadata { entry_span, inherited }));
        }
        let is_consistent = totals.keys.max(totals.tombstones) <= totals.entries
            && base_sequence <= max_sequence
            && blob_references.is_sorted_by(|a, b| a.file.number < b.file.number)
            && flags < 2 * USES_ZSTD;
        require(is_consistent, "a table's metadata is inconsistent")?;
        let file = Self {
            handle: table_cache.get_handle(number, file_bytes, fingerprint)?,
            span,
            is_trimmed: flags & IS_TRIMMED != 0,
            base_sequence,
            min_sequence,
            max_sequence,
            totals,
            false_positive_rate,
            uses_zstd: flags & USES_ZSTD != 0,
            range_tombstones,
            blob_references: Box::default(),
        }
        .with_blob_references(blob_references);
        require(file.totals.blob_bytes <= MAX_COUNT, "a number is out of range")?;
        Ok(file)
    }
}

impl RangeTombstoneSource for FileMetadata {
    /// `key` is within the file's span.
    fn find_coverage(&self, key: &[u8], read_sequence: SequenceNumber) -> Result<Coverage<'_>> {
        let tombstones = self.load_range_tombstones()?;
        let mut coverage = tombstones
            .map(|set| set.find_coverage(key, read_sequence))
            .transpose()?
            .unwrap_or_default();
        coverage.restrict_to(&self.span.start, self.span.end.as_deref());
        Ok(coverage)
    }
}
