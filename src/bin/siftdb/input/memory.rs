//! Fallible allocation for buffers whose size the input decides.

use anyhow::{Context, Result};

/// Makes room for `additional_bytes`. The capacity doubles, but not beyond `max_capacity`.
pub fn reserve_bytes(
    buffer: &mut Vec<u8>,
    additional_bytes: usize,
    max_capacity: usize,
) -> Result<()> {
    let required_bytes = buffer.len().saturating_add(additional_bytes);
    if required_bytes <= buffer.capacity() {
        return Ok(());
    }
    let capacity = buffer.capacity().saturating_mul(2).min(max_capacity).max(required_bytes);
    buffer.try_reserve_exact(capacity - buffer.len()).ok().with_context(|| {
        format!("could not allocate {capacity} bytes; free some memory or raise the limit")
    })
}

/// Fails unless `byte_count` bytes can be allocated now. It precedes a library call that would
/// abort the process if its own allocation failed.
pub fn require_free_memory(byte_count: usize) -> Result<()> {
    const MIN_CHECKED_BYTES: usize = 1 << 20;
    if byte_count >= MIN_CHECKED_BYTES {
        let mut buffer = Vec::new();
        reserve_bytes(&mut buffer, byte_count, byte_count)?;
        // The optimizer would remove an unused allocation.
        std::hint::black_box(&buffer);
    }
    Ok(())
}
