//! A buffer for a decompressed block. Allocating and zeroing one for each block would cost a third
//! as much as the decompression, so each thread keeps a small pool.

use std::cell::RefCell;
use std::ops::Deref;

use crate::util::allocation::allocate_zeroed;
use crate::util::error::{Decoded, Malformed};

/// Enough for an ordinary block, with slack that lets LZ4 use wide copies up to the end.
const POOLED_BUFFER_BYTES: usize = 2048;
/// A scan holds one buffer for each run.
const MAX_POOLED_BUFFERS: usize = 16;

thread_local! {
    static POOL: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct BlockBuffer {
    storage: Vec<u8>,
    len: usize,
}

impl BlockBuffer {
    /// Passes `fill` at least `len` bytes, of which it must write the first `len`.
    #[inline]
    pub fn fill_new(len: usize, fill: impl FnOnce(&mut [u8]) -> Decoded<()>) -> Decoded<Self> {
        let pooled = POOL.try_with(|pool| pool.borrow_mut().pop_if(|_| len <= POOLED_BUFFER_BYTES));
        let mut storage = match pooled {
            Ok(Some(storage)) => storage,
            _ => allocate_zeroed(len.max(POOLED_BUFFER_BYTES))
                .map_err(|_| Malformed::OutOfMemory(len))?,
        };
        fill(&mut storage)?;
        Ok(Self { storage, len })
    }

    /// The contents, without spare capacity.
    pub fn into_vec(mut self) -> Vec<u8> {
        if self.len == self.storage.len() {
            std::mem::take(&mut self.storage)
        } else {
            self.to_vec()
        }
    }
}

impl Deref for BlockBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.storage[..self.len]
    }
}

impl Drop for BlockBuffer {
    #[inline]
    fn drop(&mut self) {
        // This fails only while the thread is running its thread-local destructors.
        let _ = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if self.storage.len() == POOLED_BUFFER_BYTES && pool.len() < MAX_POOLED_BUFFERS {
                pool.push(std::mem::take(&mut self.storage));
            }
        });
    }
}
