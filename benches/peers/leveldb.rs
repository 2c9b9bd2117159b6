//! The system's LevelDB, through its C interface.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::{ptr, slice};

use siftdb::Compression;
use siftdb::lab::{Outcome, Start, Store};

type Handle = *mut c_void;
type ErrorSlot = *mut *mut c_char;

#[link(name = "leveldb")]
unsafe extern "C" {
    fn leveldb_options_create() -> Handle;
    fn leveldb_options_destroy(options: Handle);
    fn leveldb_options_set_create_if_missing(options: Handle, create: u8);
    fn leveldb_options_set_write_buffer_size(options: Handle, bytes: usize);
    fn leveldb_options_set_max_file_size(options: Handle, bytes: usize);
    fn leveldb_options_set_compression(options: Handle, compression: c_int);
    fn leveldb_options_set_cache(options: Handle, cache: Handle);
    fn leveldb_options_set_filter_policy(options: Handle, policy: Handle);
    fn leveldb_cache_create_lru(bytes: usize) -> Handle;
    fn leveldb_cache_destroy(cache: Handle);
    fn leveldb_filterpolicy_create_bloom(bits_per_key: c_int) -> Handle;
    fn leveldb_filterpolicy_destroy(policy: Handle);
    fn leveldb_readoptions_create() -> Handle;
    fn leveldb_readoptions_destroy(options: Handle);
    fn leveldb_readoptions_set_verify_checksums(options: Handle, verify: u8);
    fn leveldb_writeoptions_create() -> Handle;
    fn leveldb_writeoptions_destroy(options: Handle);
    fn leveldb_writeoptions_set_sync(options: Handle, sync: u8);
    fn leveldb_open(options: Handle, path: *const c_char, error: ErrorSlot) -> Handle;
    fn leveldb_close(db: Handle);
    fn leveldb_put(
        db: Handle,
        options: Handle,
        key: *const u8,
        key_len: usize,
        value: *const u8,
        value_len: usize,
        error: ErrorSlot,
    );
    fn leveldb_delete(db: Handle, options: Handle, key: *const u8, len: usize, error: ErrorSlot);
    fn leveldb_writebatch_create() -> Handle;
    fn leveldb_writebatch_delete(batch: Handle, key: *const u8, key_len: usize);
    fn leveldb_writebatch_destroy(batch: Handle);
    fn leveldb_writebatch_put(
        batch: Handle,
        key: *const u8,
        key_len: usize,
        value: *const u8,
        value_len: usize,
    );
    fn leveldb_write(db: Handle, options: Handle, batch: Handle, error: ErrorSlot);
    fn leveldb_get(
        db: Handle,
        options: Handle,
        key: *const u8,
        key_len: usize,
        value_len: *mut usize,
        error: ErrorSlot,
    ) -> *mut u8;
    fn leveldb_compact_range(
        db: Handle,
        start: *const u8,
        start_len: usize,
        limit: *const u8,
        limit_len: usize,
    );
    fn leveldb_create_snapshot(db: Handle) -> Handle;
    fn leveldb_release_snapshot(db: Handle, snapshot: Handle);
    fn leveldb_create_iterator(db: Handle, options: Handle) -> Handle;
    fn leveldb_iter_destroy(cursor: Handle);
    fn leveldb_iter_seek_to_first(cursor: Handle);
    fn leveldb_iter_seek_to_last(cursor: Handle);
    fn leveldb_iter_seek(cursor: Handle, key: *const u8, len: usize);
    fn leveldb_iter_valid(cursor: Handle) -> u8;
    fn leveldb_iter_next(cursor: Handle);
    fn leveldb_iter_prev(cursor: Handle);
    fn leveldb_iter_key(cursor: Handle, len: *mut usize) -> *const u8;
    fn leveldb_iter_value(cursor: Handle, len: *mut usize) -> *const u8;
    fn leveldb_iter_get_error(cursor: Handle, error: ErrorSlot);
    fn leveldb_free(memory: *mut c_void);
}

/// The settings that all engines share.
#[derive(Clone, Copy)]
pub struct Settings {
    pub write_buffer_bytes: usize,
    pub cache_bytes: usize,
    /// LevelDB uses Snappy in place of LZ4.
    pub compression: Compression,
    pub syncs: bool,
    /// Whether the engines that can skip checksums must not.
    pub verifies: bool,
    /// Replaces siftdb's default filter. The peers' filters have `FILTER_BITS_PER_KEY`.
    #[allow(dead_code, reason = "only one of the benchmarks that share this file needs it")]
    pub siftdb_filter: Option<siftdb::Filter>,
    #[allow(dead_code, reason = "only one of the benchmarks that share this file needs it")]
    pub siftdb_min_blob_size: Option<usize>,
    /// The size of the Bloom filter whose false positive rate RocksDB's Ribbon filter matches.
    #[allow(dead_code, reason = "only one of the benchmarks that share this file needs it")]
    pub ribbon_bloom_bits: f64,
    /// The length for a fixed-length prefix extractor, in the engines that have one.
    #[allow(dead_code, reason = "only one of the benchmarks that share this file needs it")]
    pub prefix_len: Option<usize>,
}

pub const FILTER_BITS_PER_KEY: u8 = 10;

/// A LevelDB object and the function that frees it.
struct OwnedHandle(Handle, unsafe extern "C" fn(Handle));

impl Drop for OwnedHandle {
    fn drop(&mut self) {
        // SAFETY: each handle is paired with its own destructor, which runs once.
        unsafe { self.1(self.0) }
    }
}

/// Fields drop in order, so the database closes before its cache and filter policy are freed.
pub struct LevelDb {
    db: OwnedHandle,
    read: OwnedHandle,
    write: OwnedHandle,
    _cache_and_filter: [OwnedHandle; 2],
}

// SAFETY: a LevelDB database may be used from any thread, and its options are only read.
unsafe impl Sync for LevelDb {}

fn call_checked<T>(call: impl FnOnce(ErrorSlot) -> T) -> Outcome<T> {
    let mut error = ptr::null_mut();
    let outcome = call(&raw mut error);
    if !error.is_null() {
        // SAFETY: LevelDB reports an error as a C string.
        return Err(unsafe { CStr::from_ptr(error) }.to_string_lossy().into());
    }
    Ok(outcome)
}

impl LevelDb {
    pub fn open(directory: &Path, settings: Settings, table_bytes: usize) -> Outcome<Self> {
        let path = CString::new(directory.as_os_str().as_encoded_bytes())?;
        // SAFETY: every handle comes from its constructor and outlives its users.
        unsafe {
            let options = OwnedHandle(leveldb_options_create(), leveldb_options_destroy);
            let cache =
                OwnedHandle(leveldb_cache_create_lru(settings.cache_bytes), leveldb_cache_destroy);
            let bloom = leveldb_filterpolicy_create_bloom(FILTER_BITS_PER_KEY.into());
            let filter = OwnedHandle(bloom, leveldb_filterpolicy_destroy);
            leveldb_options_set_create_if_missing(options.0, 1);
            leveldb_options_set_write_buffer_size(options.0, settings.write_buffer_bytes);
            leveldb_options_set_max_file_size(options.0, table_bytes);
            leveldb_options_set_compression(
                options.0,
                (settings.compression != Compression::None).into(),
            );
            leveldb_options_set_cache(options.0, cache.0);
            leveldb_options_set_filter_policy(options.0, filter.0);
            let read = OwnedHandle(leveldb_readoptions_create(), leveldb_readoptions_destroy);
            leveldb_readoptions_set_verify_checksums(read.0, settings.verifies.into());
            let write = OwnedHandle(leveldb_writeoptions_create(), leveldb_writeoptions_destroy);
            leveldb_writeoptions_set_sync(write.0, settings.syncs.into());
            let db = call_checked(|error| leveldb_open(options.0, path.as_ptr(), error))?;
            Ok(Self {
                db: OwnedHandle(db, leveldb_close),
                read,
                write,
                _cache_and_filter: [cache, filter],
            })
        }
    }

    #[allow(dead_code, reason = "only one of the benchmarks that share this file needs it")]
    pub fn delete_in_one_batch<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> Outcome {
        // SAFETY: the handles are live, and each pointer comes with its length.
        call_checked(|error| unsafe {
            let batch = OwnedHandle(leveldb_writebatch_create(), leveldb_writebatch_destroy);
            keys.for_each(|key| leveldb_writebatch_delete(batch.0, key.as_ptr(), key.len()));
            leveldb_write(self.db.0, self.write.0, batch.0, error);
        })
    }

    /// LevelDB has no flush call, but a manual compaction starts with a flush. The range holds only
    /// the empty key, so it overlaps no table and compacts nothing.
    #[allow(dead_code, reason = "only one of the benchmarks that share this file needs it")]
    pub fn flush(&self) {
        // A null pointer would mean an unbounded range.
        let empty_key = c"".as_ptr().cast();
        // SAFETY: the handle is live, and both keys have length 0.
        unsafe { leveldb_compact_range(self.db.0, empty_key, 0, empty_key, 0) }
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        // SAFETY: the handle is live.
        Snapshot(self, unsafe { leveldb_create_snapshot(self.db.0) })
    }
}

pub struct Snapshot<'a>(&'a LevelDb, Handle);

impl Drop for Snapshot<'_> {
    fn drop(&mut self) {
        // SAFETY: the snapshot is this live database's, and is released once.
        unsafe { leveldb_release_snapshot(self.0.db.0, self.1) }
    }
}

// SAFETY, throughout: the handles are live, and each pointer comes with its length.
impl Store for LevelDb {
    fn put(&self, key: &[u8], value: &[u8]) -> Outcome {
        let (db, options) = (self.db.0, self.write.0);
        call_checked(|error| unsafe {
            leveldb_put(db, options, key.as_ptr(), key.len(), value.as_ptr(), value.len(), error)
        })
    }

    fn put_all(&self, entries: &[(&[u8], &[u8])]) -> Outcome {
        call_checked(|error| unsafe {
            let batch = OwnedHandle(leveldb_writebatch_create(), leveldb_writebatch_destroy);
            for (key, value) in entries {
                leveldb_writebatch_put(
                    batch.0,
                    key.as_ptr(),
                    key.len(),
                    value.as_ptr(),
                    value.len(),
                );
            }
            leveldb_write(self.db.0, self.write.0, batch.0, error);
        })
    }

    fn delete(&self, key: &[u8]) -> Outcome {
        call_checked(|error| unsafe {
            leveldb_delete(self.db.0, self.write.0, key.as_ptr(), key.len(), error)
        })
    }

    fn has(&self, key: &[u8], expected: Option<&[u8]>) -> Outcome<bool> {
        let (db, options, mut len) = (self.db.0, self.read.0, 0);
        // SAFETY: the result is null, or `len` bytes for us to free.
        unsafe {
            let value = call_checked(|error| {
                leveldb_get(db, options, key.as_ptr(), key.len(), &raw mut len, error)
            })?;
            let _owner = OwnedHandle(value.cast(), leveldb_free);
            Ok((!value.is_null()).then(|| slice::from_raw_parts(value, len)) == expected)
        }
    }

    fn scan(&self, start: Start<'_>, mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Outcome {
        // SAFETY: an entry is used only until the cursor moves.
        unsafe {
            let cursor =
                OwnedHandle(leveldb_create_iterator(self.db.0, self.read.0), leveldb_iter_destroy);
            match start {
                Start::First => leveldb_iter_seek_to_first(cursor.0),
                Start::Last => leveldb_iter_seek_to_last(cursor.0),
                Start::At(key) => leveldb_iter_seek(cursor.0, key.as_ptr(), key.len()),
            }
            let step = if start == Start::Last { leveldb_iter_prev } else { leveldb_iter_next };
            let (mut key_len, mut value_len) = (0, 0);
            while leveldb_iter_valid(cursor.0) != 0 {
                let key = leveldb_iter_key(cursor.0, &raw mut key_len);
                let value = leveldb_iter_value(cursor.0, &raw mut value_len);
                if !visit(
                    slice::from_raw_parts(key, key_len),
                    slice::from_raw_parts(value, value_len),
                ) {
                    break;
                }
                step(cursor.0);
            }
            call_checked(|error| leveldb_iter_get_error(cursor.0, error))
        }
    }
}
