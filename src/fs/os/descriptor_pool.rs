//! The descriptors that all positional readers in the process share, so that the number of tables
//! does not determine the number of open files.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use quick_cache::sync::Cache;

use super::platform;
use crate::fs::process::ProcessLocal;

const MAX_POOLED_DESCRIPTORS: u64 = 96;

fn get_pool() -> &'static Cache<u64, Arc<File>> {
    static POOL: ProcessLocal<Cache<u64, Arc<File>>> = ProcessLocal::new();
    POOL.get_or_init(|| {
        // Most of a low limit is left to the application.
        let share = platform::get_descriptor_limit().unwrap_or(u64::MAX) / 4;
        Cache::new(share.clamp(1, MAX_POOLED_DESCRIPTORS) as usize)
    })
}

/// Calls `open`. If the process is out of descriptors, closes the pooled ones and calls it again.
pub(super) fn open_with_eviction<T>(open: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match open() {
        Err(error) if platform::is_out_of_descriptors(&error) => {
            get_pool().clear();
            open()
        }
        result => result,
    }
}

/// A descriptor that the pool may close at any time.
pub(super) struct PooledDescriptor {
    key: u64,
}

impl PooledDescriptor {
    pub fn new(file: File) -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        let key = NEXT_KEY.fetch_add(1, Ordering::Relaxed);
        get_pool().insert(key, Arc::new(file));
        Self { key }
    }

    pub fn get_or_reopen(
        &self,
        reopen: impl FnOnce() -> io::Result<File>,
    ) -> io::Result<Arc<File>> {
        let pool = get_pool();
        if let Some(file) = pool.get(&self.key) {
            return Ok(file);
        }
        let file = Arc::new(reopen()?);
        pool.insert(self.key, file.clone());
        Ok(file)
    }
}

impl Drop for PooledDescriptor {
    fn drop(&mut self) {
        get_pool().remove(&self.key);
    }
}
