//! Allocations whose size the input decides. They return an error where `Vec` would abort.
//!
//! The functions that return [`Decoded`] are for decoders, whose callers add the file and offset.

use std::io;

use crate::util::error::{Decoded, Error, Malformed, Result};

/// An estimate of the memory for one small entry of a map or set, including unused capacity.
pub(crate) const MAP_ENTRY_BYTES: usize = 96;
/// A [`HeadroomProbe`] probes the allocator once for this many bytes.
const PROBE_INTERVAL_BYTES: usize = 64 << 10;
/// It covers the allocations until the next probe, and errors in the callers' estimates.
const HEADROOM_BYTES: usize = 4 * PROBE_INTERVAL_BYTES;

/// Ensures that `buffer` has capacity for `additional_bytes` more.
#[inline]
pub(crate) fn reserve_bytes(buffer: &mut Vec<u8>, additional_bytes: usize) -> Result<()> {
    reserve_items(buffer, additional_bytes)
}

/// Ensures that `items` has capacity for `additional_count` more.
#[inline]
pub(crate) fn reserve_items<T>(items: &mut Vec<T>, additional_count: usize) -> Result<()> {
    try_reserve(items, additional_count).map_err(create_error)
}

/// [`reserve_items`] for a decoder.
#[inline]
pub(crate) fn reserve_decoded<T>(items: &mut Vec<T>, additional_count: usize) -> Decoded<()> {
    try_reserve(items, additional_count).map_err(Malformed::OutOfMemory)
}

#[inline]
pub(crate) fn push_item<T>(items: &mut Vec<T>, item: T) -> Result<()> {
    reserve_items(items, 1)?;
    items.push(item);
    Ok(())
}

/// An empty vector with room for `capacity` items.
pub(crate) fn allocate_items<T>(capacity: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    reserve_items(&mut items, capacity).map(|()| items)
}

/// [`Iterator::collect`] into a vector.
pub(crate) fn collect_items<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let mut items = items.into_iter().fuse();
    let min_count = items.size_hint().0;
    let mut collected = allocate_items(min_count)?;
    collected.extend(items.by_ref().take(min_count));
    items.try_for_each(|item| push_item(&mut collected, item)).map(|()| collected)
}

/// [`push_item`] for a decoder.
#[inline]
pub(crate) fn push_decoded<T>(items: &mut Vec<T>, item: T) -> Decoded<()> {
    reserve_decoded(items, 1)?;
    items.push(item);
    Ok(())
}

/// Fails unless memory is available for a series of allocations that cannot return an error, such
/// as a map's nodes. They may still abort if other code takes that memory first. Small steps share
/// one probe, so a short series costs nothing.
#[derive(Default)]
pub(crate) struct HeadroomProbe {
    unprobed_bytes: usize,
}

impl HeadroomProbe {
    /// Adds a step of about `bytes`. A probe requires [`HEADROOM_BYTES`] more than that.
    pub fn add_bytes(&mut self, bytes: usize) -> Result<()> {
        self.probe_if_due(bytes).map_err(create_error)
    }

    /// [`add_bytes`](Self::add_bytes) for a decoder.
    pub fn add_decoded_bytes(&mut self, bytes: usize) -> Decoded<()> {
        self.probe_if_due(bytes).map_err(Malformed::OutOfMemory)
    }

    fn probe_if_due(&mut self, bytes: usize) -> Result<(), usize> {
        self.unprobed_bytes = self.unprobed_bytes.saturating_add(bytes);
        if self.unprobed_bytes < PROBE_INTERVAL_BYTES {
            return Ok(());
        }
        self.unprobed_bytes = 0;
        probe_allocator(bytes.saturating_add(HEADROOM_BYTES))
    }
}

/// A [`HeadroomProbe`] with one step.
pub(crate) fn check_headroom(bytes: usize) -> Result<()> {
    HeadroomProbe::default().add_bytes(bytes)
}

/// [`check_headroom`] for a decoder.
pub(crate) fn check_headroom_decoded(bytes: usize) -> Decoded<()> {
    HeadroomProbe::default().add_decoded_bytes(bytes)
}

fn probe_allocator(bytes: usize) -> Result<(), usize> {
    let mut probe = Vec::<u8>::new();
    probe.try_reserve_exact(bytes).map_err(|_| bytes)?;
    // The compiler may remove an unused allocation.
    std::hint::black_box(probe);
    Ok(())
}

/// The error is the number of bytes that were requested.
#[inline]
fn try_reserve<T>(items: &mut Vec<T>, additional_count: usize) -> Result<(), usize> {
    if items.capacity() - items.len() >= additional_count {
        return Ok(());
    }
    grow_capacity(items, additional_count)
}

#[cold]
fn grow_capacity<T>(items: &mut Vec<T>, additional_count: usize) -> Result<(), usize> {
    // Doubling the capacity can fail where less would fit. The exact size comes last, since a
    // series of pushes would then reallocate each time.
    let is_reserved = items.try_reserve(additional_count).is_ok()
        || items.try_reserve_exact(additional_count.max(items.len() / 8)).is_ok()
        || items.try_reserve_exact(additional_count).is_ok();
    let requested_count = items.len().saturating_add(additional_count);
    if is_reserved { Ok(()) } else { Err(requested_count.saturating_mul(size_of::<T>())) }
}

#[inline]
pub(crate) fn copy_bytes(bytes: &[u8]) -> Result<Vec<u8>> {
    try_copy(bytes).map_err(create_error)
}

/// [`copy_bytes`] for a decoder.
pub(crate) fn copy_decoded(bytes: &[u8]) -> Decoded<Vec<u8>> {
    try_copy(bytes).map_err(Malformed::OutOfMemory)
}

#[inline]
fn try_copy(bytes: &[u8]) -> Result<Vec<u8>, usize> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(bytes.len()).map_err(|_| bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

pub(crate) fn allocate_zeroed(len: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| create_error(len))
}

#[cold]
fn create_error(requested_bytes: usize) -> Error {
    Error::out_of_memory(requested_bytes, io::ErrorKind::OutOfMemory.into())
}
