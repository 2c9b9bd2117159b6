//! The one error type.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

/// The result of a siftdb operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to match on.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operating system failed an operation; see [`Error::io_error`].
    Io,
    /// Stored bytes are damaged, or a file is missing.
    Corruption,
    /// The database is already open for writing.
    Locked,
    /// An argument is out of range, or the directory holds someone else's files.
    InvalidInput,
    /// There is no such database or keyspace, and none may be created.
    NotFound,
    /// The database was closed through another handle.
    Closed,
    /// A write was attempted on a database opened read-only.
    ReadOnly,
    /// A transaction or compare-and-swap lost to another write, and changed nothing.
    Conflict,
    /// The data was written by a newer siftdb, or needs a Cargo feature that this build lacks.
    UnsupportedVersion,
}

/// An error: a [kind](Error::kind), a sentence, and the file and offset where they apply.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    path: Option<PathBuf>,
    offset: Option<u64>,
    io_error: Option<io::Error>,
}

impl Error {
    /// The category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file or directory concerned.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// Where in [`path`](Error::path) the damaged block or record starts.
    pub fn offset(&self) -> Option<u64> {
        self.0.offset
    }

    /// The operating system's error, which the message already quotes.
    pub fn io_error(&self) -> Option<&io::Error> {
        self.0.io_error.as_ref()
    }

    /// Whether the error says nothing about the stored bytes, so that a tool that skips unreadable
    /// data must return it instead.
    pub(crate) fn is_fatal(&self) -> bool {
        self.kind() == ErrorKind::UnsupportedVersion
            || self.io_error().is_some_and(|cause| cause.kind() == io::ErrorKind::OutOfMemory)
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Arc::new(Details { kind, message, path: None, offset: None, io_error: None }))
    }

    #[cold]
    pub(crate) fn invalid_input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    #[cold]
    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the database has been closed")
    }

    /// `predicate` completes a sentence whose subject is `path`.
    #[cold]
    pub(crate) fn for_path(kind: ErrorKind, path: &Path, predicate: &str) -> Self {
        let message = format!("{} {predicate}", path.display());
        let path = Some(path.into());
        Self(Arc::new(Details { kind, message, path, offset: None, io_error: None }))
    }

    /// `action` completes "could not ...".
    #[cold]
    pub(crate) fn io(action: &str, path: &Path, cause: io::Error) -> Self {
        Self(Arc::new(Details {
            kind: ErrorKind::Io,
            message: format!("could not {action} {}: {cause}", path.display()),
            path: Some(path.into()),
            offset: None,
            io_error: Some(cause),
        }))
    }

    #[cold]
    pub(crate) fn out_of_memory(bytes: usize, cause: io::Error) -> Self {
        Self(Arc::new(Details {
            kind: ErrorKind::Io,
            message: format!("could not allocate {bytes} bytes: {cause}"),
            path: None,
            offset: None,
            io_error: Some(cause),
        }))
    }
}

/// Returns a [fatal](Error::is_fatal) error as the outer one, and leaves any other to the caller.
pub(crate) fn propagate_fatal<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.is_fatal() => Err(error),
        result => Ok(result),
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    /// The same error as [`Error::io_error`]. The message already quotes it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.io_error().map(|cause| cause as _)
    }
}

/// Wraps the error, which `io::Error::downcast` recovers. An I/O error keeps its cause's kind.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        // Callers retry `WouldBlock` and `Interrupted` and often ignore `BrokenPipe`, so `Locked`,
        // `Conflict` and `Closed` do not map to them.
        let kind = match error.kind() {
            ErrorKind::Io => error.io_error().map_or(io::ErrorKind::Other, io::Error::kind),
            ErrorKind::Corruption => io::ErrorKind::InvalidData,
            ErrorKind::Locked | ErrorKind::Conflict => io::ErrorKind::ResourceBusy,
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::Closed => io::ErrorKind::NotConnected,
            ErrorKind::ReadOnly => io::ErrorKind::PermissionDenied,
            ErrorKind::UnsupportedVersion => io::ErrorKind::Unsupported,
        };
        Self::new(kind, error)
    }
}

/// Why a decoder rejected its bytes. Decoders do not know where bytes came from; their callers add
/// that with [`Malformed::at`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Malformed {
    Corrupt(&'static str),
    NewerVersion(u32),
    NeedsZstd,
    /// The bytes may be valid, but decoding them needs a buffer of this size.
    OutOfMemory(usize),
}

pub(crate) type Decoded<T> = Result<T, Malformed>;

impl Malformed {
    pub const BAD_CHECKSUM: Self = Self::Corrupt("the checksum does not match");
    pub const TRUNCATED: Self = Self::Corrupt("the data ends too early");

    #[cold]
    pub fn at(self, path: &Path, offset: u64) -> Error {
        let details = self.describe(&format!("{} at offset {offset}", path.display()));
        Error(Arc::new(Details { path: Some(path.into()), offset: Some(offset), ..details }))
    }

    /// For bytes that the caller passed in, which have no file.
    #[cold]
    pub fn within(self, subject: &str) -> Error {
        Error(Arc::new(self.describe(subject)))
    }

    fn describe(self, subject: &str) -> Details {
        let (kind, message) = match self {
            Self::Corrupt(reason) => {
                (ErrorKind::Corruption, format!("{subject} is damaged: {reason}"))
            }
            Self::NewerVersion(version) => (
                ErrorKind::UnsupportedVersion,
                format!("{subject} has format version {version}; upgrade siftdb to read it"),
            ),
            Self::NeedsZstd => (
                ErrorKind::UnsupportedVersion,
                format!(
                    "{subject} uses zstd compression; build siftdb with the Cargo feature `zstd`"
                ),
            ),
            Self::OutOfMemory(bytes) => {
                (ErrorKind::Io, format!("could not allocate {bytes} bytes to decode {subject}"))
            }
        };
        let io_error = (kind == ErrorKind::Io).then(|| io::ErrorKind::OutOfMemory.into());
        Details { kind, message, path: None, offset: None, io_error }
    }
}

/// Fails with `reason` unless `condition` is true.
#[inline]
pub(crate) fn require(condition: bool, reason: &'static str) -> Decoded<()> {
    if condition { Ok(()) } else { Err(Malformed::Corrupt(reason)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_error_kind_maps_to_an_io_error_kind() {
        for (kind, expected) in [
            (ErrorKind::Io, io::ErrorKind::Other),
            (ErrorKind::Corruption, io::ErrorKind::InvalidData),
            (ErrorKind::Locked, io::ErrorKind::ResourceBusy),
            (ErrorKind::InvalidInput, io::ErrorKind::InvalidInput),
            (ErrorKind::NotFound, io::ErrorKind::NotFound),
            (ErrorKind::Closed, io::ErrorKind::NotConnected),
            (ErrorKind::ReadOnly, io::ErrorKind::PermissionDenied),
            (ErrorKind::Conflict, io::ErrorKind::ResourceBusy),
            (ErrorKind::UnsupportedVersion, io::ErrorKind::Unsupported),
        ] {
            let converted = io::Error::from(Error::new(kind, "message"));
            assert_eq!(converted.kind(), expected);
            assert_eq!(converted.downcast::<Error>().ok().map(|error| error.kind()), Some(kind));
        }
    }
}
