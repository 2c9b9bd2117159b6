//! Finding the file of a run whose span contains a key (LevelDB's `FindFile`).
//!
//! Every get does this in every run. So the spans' bounds are abbreviated to integers, after the
//! prefix that all of them share, and whole keys are compared only when those integers are equal.

use std::sync::Arc;

use super::FileMetadata;
use crate::util::bytewise::{abbreviate_key, abbreviate_key_after, common_prefix_len};

pub(super) struct FileIndex {
    /// Every key within the run's span starts with this.
    common_prefix: Box<[u8]>,
    /// The ends of all spans but the last, padded with `u64::MAX` to a perfect binary search tree.
    /// The children of node `n` are `2n + 1` and `2n + 2` (the Eytzinger layout).
    separators: Box<[u64]>,
    /// One for each file.
    spans: Box<[AbbreviatedSpan]>,
}

struct AbbreviatedSpan {
    start: u64,
    end: u64,
    file: Arc<FileMetadata>,
}

impl FileIndex {
    /// `files` are disjoint and in key order. `None` if there are none.
    pub fn new(files: &[Arc<FileMetadata>]) -> Option<Self> {
        let (start, end) = (&files.first()?.span.start, &files.last()?.span.end);
        let prefix_len = end.as_ref().map_or(0, |end| common_prefix_len(start, end));
        let abbreviate_bound = |bound: &Vec<u8>| abbreviate_key_after(bound, prefix_len);
        let spans = files.iter().map(|file| AbbreviatedSpan {
            start: abbreviate_bound(&file.span.start),
            end: file.span.end.as_ref().map_or(u64::MAX, abbreviate_bound),
            file: file.clone(),
        });
        let spans: Box<[_]> = spans.collect();

        let leaf_count = files.len().next_power_of_two();
        let mut separators = Vec::with_capacity(leaf_count - 1);
        for depth in 1..=leaf_count.ilog2() {
            let leaves_per_child = leaf_count >> depth;
            for right_leaf in (leaves_per_child..leaf_count).step_by(2 * leaves_per_child) {
                let has_file = right_leaf < spans.len();
                separators.push(if has_file { spans[right_leaf - 1].end } else { u64::MAX });
            }
        }
        Some(Self {
            common_prefix: start[..prefix_len].into(),
            separators: separators.into(),
            spans,
        })
    }

    #[inline(always)]
    pub fn find_file(&self, key: &[u8]) -> Option<&FileMetadata> {
        let has_prefix = !self.common_prefix.is_empty();
        let suffix = if has_prefix { key.strip_prefix(&*self.common_prefix)? } else { key };
        let abbreviated = abbreviate_key(suffix);
        let mut node_index = 0;
        while let Some(&separator) = self.separators.get(node_index) {
            node_index = 2 * node_index + 1 + usize::from(separator < abbreviated);
        }
        let index = node_index - self.separators.len();
        let span = &self.spans[index];
        if span.start < abbreviated && abbreviated < span.end {
            Some(&span.file)
        } else if abbreviated < span.start || span.end < abbreviated {
            None
        } else {
            self.resolve_tie(index, key, abbreviated)
        }
    }

    /// Compares whole keys, from the file at `index`, which has a bound equal to `abbreviated`.
    #[inline(never)]
    fn resolve_tie(&self, index: usize, key: &[u8], abbreviated: u64) -> Option<&FileMetadata> {
        let spans = &self.spans[index..];
        let tied_spans = &spans[..spans.partition_point(|span| span.end == abbreviated)];
        let span = spans.get(tied_spans.partition_point(|span| span.file.span.ends_before(key)))?;
        (span.start < abbreviated || !span.file.span.starts_after(key)).then_some(&span.file)
    }
}
