//! Converts panics to errors, so that no thread waits for work that will never finish.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use crate::util::error::{Error, Result};

/// Calls `operation`, which may run user code such as a custom file system. A panic becomes an I/O
/// error that reads "could not `action` `path`".
#[inline]
pub(crate) fn catch_panic<T>(
    action: &str,
    path: &Path,
    operation: impl FnOnce() -> Result<T>,
) -> Result<T> {
    catch_unwind(AssertUnwindSafe(operation)).unwrap_or_else(|payload| {
        let message = match payload.downcast_ref::<String>() {
            Some(message) => message,
            None => payload.downcast_ref::<&str>().copied().unwrap_or("no message"),
        };
        Err(Error::io(action, path, io::Error::other(format!("panicked: {message}"))))
    })
}
