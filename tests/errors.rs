//! `siftdb::Error` as a `std::error::Error`, as an `io::Error`, and as the command prints it.

use std::error::Error as _;
use std::io;

use siftdb::{Db, Error, ErrorKind};
use tempfile::NamedTempFile;

/// Fails to open a database whose parent directory is the regular file `file`.
fn cause_io_error(file: &NamedTempFile) -> Error {
    let error = Db::open(file.path().join("db")).expect_err("the parent is not a directory");
    assert_eq!(error.kind(), ErrorKind::Io);
    error
}

#[test]
fn source_is_the_io_error_that_the_message_quotes() -> io::Result<()> {
    let error = cause_io_error(&NamedTempFile::new()?);
    let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    let source = source.expect("the source is an io::Error");
    assert!(source.raw_os_error().is_some());
    assert!(error.to_string().ends_with(&format!(": {source}")), "{error}");
    Ok(())
}

#[test]
fn an_error_without_an_io_cause_has_no_source() {
    let error = siftdb::sketch::HyperLogLog::new(0).expect_err("precision 0 is out of range");
    assert!(error.source().is_none());
}

#[test]
fn conversion_to_io_error_preserves_the_kind_message_and_original() -> io::Result<()> {
    let error = cause_io_error(&NamedTempFile::new()?);
    let converted = io::Error::from(error.clone());
    assert_eq!(Some(converted.kind()), error.io_error().map(io::Error::kind));
    assert_eq!(converted.to_string(), error.to_string());
    let original = converted.downcast::<Error>()?;
    assert_eq!((original.kind(), original.path()), (ErrorKind::Io, error.path()));
    Ok(())
}

#[test]
#[cfg(feature = "cli")]
fn the_command_prints_the_cause_once() -> io::Result<()> {
    let file = NamedTempFile::new()?;
    let cause = cause_io_error(&file).source().expect("an I/O error has a source").to_string();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_siftdb"));
    let output = command.arg("put").arg(file.path().join("db")).args(["key", "value"]).output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2));
    assert!(stderr.starts_with("siftdb: could not "), "{stderr}");
    assert_eq!(stderr.matches(&cause).count(), 1, "{stderr}");
    Ok(())
}
