//! A static B-tree over sorted keys that touches one cache line for each 16-fold narrowing.
//!
//! LevelDB binary-searches its index blocks, at a cache miss and a `memcmp` for each halving. Here,
//! every target that reaches a node lies between the node's two fence keys, and so shares their
//! common prefix. The node stores only the length of that prefix and the next four bytes of fifteen
//! separators. Whole keys are compared only when those four bytes are equal.

use std::cmp::Ordering;
use std::ops::Range;

use crate::util::allocation::reserve_decoded;
use crate::util::bytewise::{abbreviate_key_after, common_prefix_len};
use crate::util::error::Decoded;
use crate::util::huge_page_pool::{HugePagePool, PooledArray};
use crate::util::memory::prefetch;

const FANOUT: usize = 16;
const FANOUT_BITS: u32 = FANOUT.ilog2();

/// The ascending keys that a [`SearchTree`] indexes. The tree does not store them.
pub(crate) trait SortedKeys {
    /// Orders the key at `index` relative to `target`.
    fn compare_key(&self, index: usize, target: &[u8]) -> Ordering;

    /// Called one cache miss before the search ends, with the indexes that may be its result.
    fn prefetch(&self, _candidates: Range<usize>) {}
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Node {
    /// Separator `i` is the last key under child `i`. The sixteenth is the node's upper fence.
    abbreviated_separators: [u32; FANOUT - 1],
    prefix_len: u32,
}

impl Node {
    /// Two four-way steps without branches. That is a third of the instructions of comparing all
    /// fifteen separators with the vectors of baseline x86-64.
    #[inline(always)]
    fn count_separators_below(&self, abbreviated: u32) -> usize {
        let count_below = |indexes: [usize; 3]| -> usize {
            let separators = indexes.map(|index| self.abbreviated_separators[index]);
            separators.iter().map(|&separator| usize::from(separator < abbreviated)).sum()
        };
        let first = 4 * count_below([3, 7, 11]);
        first + count_below([first, first + 1, first + 2])
    }
}

pub(crate) struct SearchTree {
    /// Leaves first. The children of node `n` are `16n..16n + 16` in the level below.
    levels: Vec<PooledArray<Node>>,
    key_count: usize,
}

impl SearchTree {
    /// Indexes `key_count` keys, for targets from `min_target` up to the last key. Fails only if
    /// memory runs out.
    pub fn new<'a>(
        key_count: usize,
        get_key: impl Fn(usize) -> &'a [u8],
        min_target: &[u8],
    ) -> Decoded<Self> {
        let mut levels = Vec::new();
        let mut keys_per_child = 1;
        while keys_per_child < key_count {
            let build_node = |first: usize| {
                let get_separator =
                    |child: usize| get_key(key_count.min(first + (child + 1) * keys_per_child) - 1);
                let lower_fence = if first == 0 { min_target } else { get_key(first - 1) };
                let prefix_len = common_prefix_len(lower_fence, get_separator(FANOUT - 1));
                let abbreviated_separators =
                    std::array::from_fn(|child| abbreviate_key(get_separator(child), prefix_len));
                Node { abbreviated_separators, prefix_len: prefix_len as u32 }
            };
            let first_indexes = (0..key_count).step_by(keys_per_child * FANOUT);
            let mut nodes = Vec::new();
            reserve_decoded(&mut nodes, first_indexes.len())?;
            nodes.extend(first_indexes.map(build_node));
            levels.push(nodes.into());
            keys_per_child *= FANOUT;
        }
        Ok(Self { levels, key_count })
    }

    /// The index of the first key at or after `target`. For a target below `min_target` or above
    /// the last key, it is an arbitrary valid index.
    #[inline]
    pub fn find_lower_bound(&self, keys: &impl SortedKeys, target: &[u8]) -> usize {
        self.search_leaf(self.find_leaf(keys, target), keys, target)
    }

    /// The first half of [`find_lower_bound`](Self::find_lower_bound). It prefetches the leaf, which
    /// is the node least likely to be in the CPU's cache.
    #[inline]
    pub fn find_leaf(&self, keys: &impl SortedKeys, target: &[u8]) -> usize {
        let leaf = self.descend_levels(keys, target, 1..self.levels.len(), 0);
        if let Some(leaves) = self.levels.first() {
            prefetch(&leaves[leaf]);
            keys.prefetch(leaf * FANOUT..self.key_count.min((leaf + 1) * FANOUT));
        }
        leaf
    }

    /// The second half of [`find_lower_bound`](Self::find_lower_bound).
    #[inline]
    pub fn search_leaf(&self, leaf: usize, keys: &impl SortedKeys, target: &[u8]) -> usize {
        self.descend_levels(keys, target, 0..self.levels.len().min(1), leaf)
    }

    /// Descends through `heights`, starting at node `node_index` of the highest one.
    #[inline]
    fn descend_levels(
        &self,
        keys: &impl SortedKeys,
        target: &[u8],
        heights: Range<usize>,
        mut node_index: usize,
    ) -> usize {
        for height in heights.rev() {
            let node = &self.levels[height][node_index];
            let abbreviated = abbreviate_key(target, node.prefix_len as usize);
            let child = node.count_separators_below(abbreviated);
            node_index = node_index * FANOUT + child;
            if node.abbreviated_separators.get(child) == Some(&abbreviated) {
                let tied_count = node.abbreviated_separators[child..]
                    .iter()
                    .take_while(|&&separator| separator == abbreviated)
                    .count();
                node_index =
                    self.resolve_tie(keys, target, height, node_index..node_index + tied_count);
            }
            node_index = node_index.min((self.key_count - 1) >> (height as u32 * FANOUT_BITS));
        }
        node_index
    }

    /// The first of the `children` of a node at `height` whose separator is not below `target`, or
    /// else the end of that range.
    #[inline(never)]
    fn resolve_tie(
        &self,
        keys: &impl SortedKeys,
        target: &[u8],
        height: usize,
        mut children: Range<usize>,
    ) -> usize {
        let end = children.end;
        let shift = height as u32 * FANOUT_BITS;
        children
            .find(|child| {
                keys.compare_key(self.key_count.min((child + 1) << shift) - 1, target).is_ge()
            })
            .unwrap_or(end)
    }

    pub fn move_to_pool(&mut self, pool: &HugePagePool) {
        self.levels.iter_mut().for_each(|level| pool.relocate_array(level));
    }

    pub fn get_memory_bytes(&self) -> usize {
        self.levels.iter().map(|level| size_of_val(&**level)).sum()
    }
}

/// The four bytes of `key` that follow `prefix_len`.
#[inline]
fn abbreviate_key(key: &[u8], prefix_len: usize) -> u32 {
    match key.get(prefix_len..).and_then(<[u8]>::first_chunk) {
        Some(bytes) => u32::from_be_bytes(*bytes),
        None => (abbreviate_key_after(key, prefix_len) >> 32) as u32,
    }
}

impl<Key: AsRef<[u8]>> SortedKeys for Vec<Key> {
    #[inline]
    fn compare_key(&self, index: usize, target: &[u8]) -> Ordering {
        self[index].as_ref().cmp(target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::bytewise::tests::generate_edge_case_key;

    #[test]
    fn agrees_with_binary_search() {
        let mut rng = fastrand::Rng::with_seed(2);
        for count in [1, 2, 15, 16, 17, 255, 256, 257, 4097] {
            let mut keys: Vec<_> = (0..count).map(|_| generate_edge_case_key(&mut rng)).collect();
            keys.sort();
            let tree = SearchTree::new(count, |index| &keys[index], &keys[0]).unwrap();
            let others: Vec<_> = (0..2000).map(|_| generate_edge_case_key(&mut rng)).collect();
            let in_range = |key: &&Vec<u8>| (&keys[0]..=&keys[count - 1]).contains(key);
            for target in keys.iter().chain(others.iter().filter(in_range)) {
                assert_eq!(
                    tree.find_lower_bound(&keys, target),
                    keys.partition_point(|k| k < target)
                );
            }
        }
    }
}
