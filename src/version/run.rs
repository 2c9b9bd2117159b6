//! A sorted run: tables whose key spans are disjoint and ascending.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::file_index::FileIndex;
use super::{FileMetadata, TableTotals};
use crate::base::key::SequenceNumber;
use crate::base::key_range::KeySpan;
use crate::base::range_tombstone::Coverage;
use crate::iterator::RangeTombstoneSource;
use crate::sketch::HyperLogLog;
use crate::table::Table;
use crate::util::error::Result;

/// A run with this many tables keeps their merged key sketch, which takes 16 KiB.
const MIN_FILES_FOR_CACHED_SKETCH: usize = 4;

/// Names a run within its tree. Ids are ordered by age: a lesser id belongs to a newer run.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct RunId {
    pub level: u8,
    /// Within a level, a newer run has a greater ordinal.
    pub ordinal: u64,
}

impl Ord for RunId {
    fn cmp(&self, other: &Self) -> Ordering {
        self.level.cmp(&other.level).then(other.ordinal.cmp(&self.ordinal))
    }
}

impl PartialOrd for RunId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

pub(crate) struct Run {
    pub id: RunId,
    /// In key order. Never empty.
    pub files: Vec<Arc<FileMetadata>>,
    pub totals: TableTotals,
    /// An upper bound on the sequence numbers of its entries and range tombstones.
    pub max_sequence: SequenceNumber,
    file_index: FileIndex,
    files_with_range_tombstones: Vec<Arc<FileMetadata>>,
    key_sketch: OnceLock<HyperLogLog>,
}

impl Run {
    /// `None` if `files` is empty.
    pub fn new(id: RunId, files: Vec<Arc<FileMetadata>>) -> Option<Arc<Self>> {
        assert!(Self::are_disjoint_and_sorted(&files));
        let with_range_tombstones = files.iter().filter(|file| file.has_range_tombstones());
        Some(Arc::new(Self {
            id,
            totals: files.iter().map(|file| file.totals).sum(),
            max_sequence: files.iter().map(|file| file.max_sequence).max()?,
            file_index: FileIndex::new(&files)?,
            files_with_range_tombstones: with_range_tombstones.cloned().collect(),
            key_sketch: OnceLock::new(),
            files,
        }))
    }

    pub fn are_disjoint_and_sorted(files: &[Arc<FileMetadata>]) -> bool {
        files.is_sorted_by(|a, b| a.span.ends_before(&b.span.start))
    }

    /// The smallest span that contains the whole run.
    pub fn get_span(&self) -> KeySpan {
        let end = self.files[self.files.len() - 1].span.end.clone();
        KeySpan { start: self.files[0].span.start.clone(), end }
    }

    /// The file whose span contains `key`.
    #[inline(always)]
    pub fn find_file(&self, key: &[u8]) -> Option<&FileMetadata> {
        let file = self.file_index.find_file(key);
        debug_assert_eq!(
            file.map(FileMetadata::get_number),
            self.files
                .get(self.seek_file(key))
                .filter(|file| file.span.contains(key))
                .map(|file| file.get_number())
        );
        file
    }

    /// The file whose entries span `key`. Its range tombstones may extend further.
    #[inline(always)]
    pub fn find_entry_file(&self, key: &[u8]) -> Option<&FileMetadata> {
        self.find_file(key).filter(|file| file.is_within_entries(key))
    }

    /// If a loaded table's entries span `key`, prefetches the leaf of its index for `key`, and
    /// returns the table and that leaf.
    #[inline(never)]
    pub fn prefetch_index_leaf(&self, key: &[u8]) -> Option<(&Table, usize)> {
        let table = self.find_entry_file(key)?.handle.get_loaded()?;
        Some((table, table.find_index_leaf(key)))
    }

    /// The index of the first file that does not end before `key`.
    pub fn seek_file(&self, key: &[u8]) -> usize {
        self.files.partition_point(|file| file.span.ends_before(key))
    }

    /// The indexes of the files whose spans overlap `span`.
    pub fn find_overlapping_range(&self, span: &KeySpan) -> Range<usize> {
        let start = self.seek_file(&span.start);
        let len = self.files[start..].partition_point(|file| !span.ends_before(&file.span.start));
        start..start + len
    }

    pub fn get_overlapping_files(&self, span: &KeySpan) -> &[Arc<FileMetadata>] {
        &self.files[self.find_overlapping_range(span)]
    }

    pub fn get_files_with_range_tombstones(&self) -> &[Arc<FileMetadata>] {
        &self.files_with_range_tombstones
    }

    /// The approximate number of bytes of table files that hold `span`.
    pub fn estimate_size(&self, span: &KeySpan) -> u64 {
        self.get_overlapping_files(span).iter().map(|file| file.estimate_size(span)).sum()
    }

    /// As [`Tree::add_keys_to`](super::Tree::add_keys_to).
    pub fn add_keys_to(&self, sketch: &mut HyperLogLog) -> u64 {
        if self.files.len() < MIN_FILES_FOR_CACHED_SKETCH {
            return Self::add_file_keys_to(&self.files, sketch);
        }
        if let Some(cached) = self.key_sketch.get() {
            sketch.absorb(cached);
            return 0;
        }
        let mut merged = HyperLogLog::default();
        let unloaded_count = Self::add_file_keys_to(&self.files, &mut merged);
        sketch.absorb(&merged);
        if unloaded_count == 0 {
            self.key_sketch.get_or_init(|| merged);
        }
        unloaded_count
    }

    /// Adds the keys of `files` to `sketch`. Returns the number of keys in tables that could not be
    /// loaded.
    pub fn add_file_keys_to<'a>(
        files: impl IntoIterator<Item = &'a Arc<FileMetadata>>,
        sketch: &mut HyperLogLog,
    ) -> u64 {
        let mut unloaded_count = 0;
        for file in files {
            match file.load_table().ok().and_then(|view| view.table.get_key_sketch()) {
                Some(keys) => sketch.absorb(&keys),
                None => unloaded_count += file.totals.keys,
            }
        }
        unloaded_count
    }
}

impl RangeTombstoneSource for Run {
    fn find_coverage(&self, key: &[u8], read_sequence: SequenceNumber) -> Result<Coverage<'_>> {
        let files = &self.files_with_range_tombstones;
        let index = files.partition_point(|file| file.span.ends_before(key));
        if let Some(file) = files.get(index).filter(|file| file.span.contains(key)) {
            return file.find_coverage(key, read_sequence);
        }
        let start =
            index.checked_sub(1).map_or(&[][..], |previous| files[previous].span.get_encoded_end());
        Ok(Coverage {
            start,
            end: files.get(index).map(|next| &next.span.start[..]),
            sequence: None,
        })
    }
}
