//! The k-way merge behind scans, flushes and compactions (LevelDB's `table/merger.cc`).
//!
//! Children are given newest first, and every version of a key in one child is newer than every
//! version of it in the next. So equal keys are ordered by child, never by sequence number.
//!
//! An entry that a range tombstone hides is yielded with the kind `DeleteRange` in its summary.
//! Advancing from it seeks past the tombstone where possible.

use std::cmp::Ordering;

use super::{
    Direction, EntrySummary, InternalIterator, PrefetchStage, RangeTombstoneAggregator, SourceAge,
    VersionFilter,
};
use crate::base::key::{Entry, EntryKind};
use crate::base::key_range::KeySpan;
use crate::util::error::Result;

pub(crate) struct MergingIterator<Child> {
    children: Vec<MergeChild<Child>>,
    range_tombstones: RangeTombstoneAggregator,
    /// The target of each child's last skip since the last seek. Empty until a child skips.
    last_skip_targets: Vec<Option<Vec<u8>>>,
    /// The children that are positioned on an entry, in yield order. There are few children, and
    /// one usually holds most of the keys, so a sorted array is faster than a binary heap.
    queue: Vec<QueueEntry>,
    /// All ones when iterating backward, and otherwise zero.
    direction_mask: u128,
    version_filter: VersionFilter,
}

pub(crate) struct MergeChild<Child> {
    pub iterator: Child,
    pub source: SourceAge,
}

#[derive(Clone, Copy)]
struct QueueEntry {
    /// The child's abbreviated key XOR `direction_mask`, so that lower ranks are yielded first.
    rank: u128,
    kind: EntryKind,
    child: usize,
}

impl<Child: InternalIterator> MergingIterator<Child> {
    /// `children` are newest first.
    pub fn new(
        children: Vec<MergeChild<Child>>,
        range_tombstones: RangeTombstoneAggregator,
        version_filter: VersionFilter,
    ) -> Self {
        debug_assert!(children.is_sorted_by_key(|child| child.source.age));
        Self {
            queue: Vec::with_capacity(children.len()),
            children,
            range_tombstones,
            last_skip_targets: Vec::new(),
            direction_mask: 0,
            version_filter,
        }
    }

    /// Moves each child of age `min_age` or older that is inside `span` to the far side of `span`.
    pub fn skip_span(&mut self, span: &KeySpan, min_age: usize) -> Result<()> {
        for queue_index in (0..self.queue.len()).rev() {
            let child = self.queue[queue_index].child;
            let key = self.children[child].iterator.get_entry().map(|entry| entry.key);
            if self.children[child].source.age >= min_age
                && key.is_some_and(|key| span.contains(key))
            {
                self.skip_child_past(queue_index, span)?;
            }
        }
        self.check_range_tombstones()
    }

    #[inline(always)]
    fn create_queue_entry(&self, child: usize) -> Option<QueueEntry> {
        let EntrySummary { abbreviated_key, kind } = self.children[child].iterator.get_summary()?;
        Some(QueueEntry { rank: abbreviated_key ^ self.direction_mask, kind, child })
    }

    #[inline(always)]
    fn compare_keys(&self, a: QueueEntry, b: QueueEntry) -> Ordering {
        a.rank.cmp(&b.rank).then_with(|| self.compare_whole_keys(a.child, b.child))
    }

    #[inline(never)]
    fn compare_whole_keys(&self, a: usize, b: usize) -> Ordering {
        let [a, b] =
            [a, b].map(|child| self.children[child].iterator.get_entry().map(|entry| entry.key));
        if self.direction_mask == 0 { a.cmp(&b) } else { b.cmp(&a) }
    }

    /// Moves `entry` from `queue_index` toward the back of the queue until it is in order.
    #[inline(always)]
    fn sift_down(&mut self, mut queue_index: usize, entry: QueueEntry) {
        while let Some(&next) = self.queue.get(queue_index + 1)
            && self.compare_keys(next, entry).then(next.child.cmp(&entry.child)).is_lt()
        {
            self.queue[queue_index] = next;
            queue_index += 1;
        }
        self.queue[queue_index] = entry;
    }

    /// Restores the queue's order after `child`, which is at `queue_index`, has moved.
    #[inline(always)]
    fn requeue_child(&mut self, queue_index: usize, child: usize) {
        match self.create_queue_entry(child) {
            Some(entry) => self.sift_down(queue_index, entry),
            None => drop(self.queue.remove(queue_index)),
        }
    }

    #[inline(always)]
    fn advance_child(&mut self, queue_index: usize) -> Result<()> {
        let child = self.queue[queue_index].child;
        self.children[child].iterator.advance().inspect_err(|_| self.queue.clear())?;
        self.requeue_child(queue_index, child);
        Ok(())
    }

    /// Seeks the child at `queue_index`, which is inside `span`, to the far side of `span`.
    fn skip_child_past(&mut self, queue_index: usize, span: &KeySpan) -> Result<()> {
        let child = self.queue[queue_index].child;
        let (target, direction) = match self.direction_mask {
            0 => (span.end.as_deref(), Direction::Forward),
            _ => (Some(&span.start[..]), Direction::Backward),
        };
        let Some(target) = target else {
            self.queue.remove(queue_index);
            return Ok(());
        };
        // A table whose keys are out of order could otherwise cause an infinite loop.
        self.last_skip_targets.resize(self.children.len(), None);
        let is_progress = match (self.last_skip_targets[child].as_deref(), direction) {
            (None, _) => true,
            (Some(last_target), Direction::Forward) => target > last_target,
            (Some(last_target), Direction::Backward) => target < last_target,
        };
        if !is_progress {
            return self.advance_child(queue_index);
        }
        target.clone_into(self.last_skip_targets[child].get_or_insert_default());
        self.children[child]
            .iterator
            .seek(Some(target), direction)
            .inspect_err(|_| self.queue.clear())?;
        self.requeue_child(queue_index, child);
        Ok(())
    }

    /// Marks the current entry if a range tombstone hides it.
    #[inline(always)]
    fn check_range_tombstones(&mut self) -> Result<()> {
        if self.range_tombstones.is_empty() {
            return Ok(());
        }
        self.mark_if_range_deleted().inspect_err(|_| self.queue.clear())
    }

    #[inline(never)]
    fn mark_if_range_deleted(&mut self) -> Result<()> {
        if let Some(first) = self.queue.first_mut()
            && let Some(entry) = self.children[first.child].iterator.get_entry()
            && let fragment = self.range_tombstones.find_fragment(entry.key)?
            && fragment.hides_entry(self.children[first.child].source.age, entry.sequence)
        {
            first.kind = EntryKind::DeleteRange;
        }
        Ok(())
    }

    /// Advances the current child from an entry that a range tombstone hides. Older versions of
    /// the key in other children are hidden too, and are skipped in their turn.
    #[inline(never)]
    fn skip_range_deleted(&mut self) -> Result<()> {
        let child = self.queue[0].child;
        let SourceAge { age, max_sequence } = self.children[child].source;
        let key = self.children[child].iterator.get_entry().map_or(&[][..], |entry| entry.key);
        let fragment = self.range_tombstones.find_fragment(key)?;
        if fragment.hides_entry(age, max_sequence) {
            let span = fragment.span.clone();
            self.skip_child_past(0, &span)?;
        } else {
            self.advance_child(0)?;
        }
        self.check_range_tombstones()
    }

    /// Advances the older children past the current key.
    #[inline(never)]
    fn skip_shadowed_versions(&mut self) -> Result<()> {
        while let [first, second, ..] = self.queue[..]
            && self.compare_keys(first, second).is_eq()
        {
            self.advance_child(1)?;
        }
        Ok(())
    }
}

impl<Child: InternalIterator> InternalIterator for MergingIterator<Child> {
    fn seek(&mut self, target: Option<&[u8]>, direction: Direction) -> Result<()> {
        self.direction_mask = if direction == Direction::Forward { 0 } else { !0 };
        self.queue.clear();
        self.last_skip_targets.clear();
        if let Some(target) = target {
            for stage in [PrefetchStage::Index, PrefetchStage::Block] {
                for MergeChild { iterator, .. } in &mut self.children {
                    iterator.prefetch(target, stage);
                }
            }
        }
        for MergeChild { iterator, .. } in &mut self.children {
            iterator.seek(target, direction)?;
        }
        for child in 0..self.children.len() {
            if let Some(entry) = self.create_queue_entry(child) {
                self.queue.insert(0, entry);
                self.sift_down(0, entry);
            }
        }
        self.check_range_tombstones()
    }

    #[inline(always)]
    fn advance(&mut self) -> Result<()> {
        match self.queue[..] {
            [] => return Ok(()),
            [first, ..] if first.kind == EntryKind::DeleteRange => {
                return self.skip_range_deleted();
            }
            [first, second, ..]
                if first.rank == second.rank
                    && self.version_filter != VersionFilter::AllVersions =>
            {
                self.skip_shadowed_versions()?;
            }
            _ => {}
        }
        self.advance_child(0)?;
        self.check_range_tombstones()
    }

    #[inline(always)]
    fn advance_if(&mut self, predicate: impl FnOnce(EntrySummary) -> bool) -> bool {
        let [first, others @ ..] = &mut self.queue[..] else { return false };
        let second_rank = others.first().map_or(u128::MAX, |second| second.rank);
        self.range_tombstones.is_empty()
            && self.children[first.child].iterator.advance_if(|next| {
                let rank = next.abbreviated_key ^ self.direction_mask;
                let stays_first = rank < second_rank && predicate(next);
                if stays_first {
                    (first.rank, first.kind) = (rank, next.kind);
                }
                stays_first
            })
    }

    #[inline(always)]
    fn get_entry(&self) -> Option<Entry<'_>> {
        self.children[self.queue.first()?.child].iterator.get_entry()
    }

    #[inline(always)]
    fn get_summary(&self) -> Option<EntrySummary> {
        let first = self.queue.first()?;
        Some(EntrySummary { abbreviated_key: first.rank ^ self.direction_mask, kind: first.kind })
    }

    fn get_skipped_count(&self) -> u64 {
        self.children.iter().map(|child| child.iterator.get_skipped_count()).sum()
    }
}
