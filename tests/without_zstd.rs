//! A build without the Cargo feature `zstd`. `.ci/without-zstd` writes the samples and runs this.
#![cfg(not(feature = "zstd"))]

use std::path::PathBuf;

use siftdb::{Compression, Db, Error, ErrorKind, KeyspaceOptions, Options};

type TestResult = Result<(), Box<dyn std::error::Error>>;

fn assert_names_feature(error: Option<Error>, expected_kind: ErrorKind) {
    let error = error.expect("it is refused");
    assert_eq!(error.kind(), expected_kind);
    assert!(error.to_string().contains("the Cargo feature `zstd`"), "{error}");
}

#[test]
fn setting_is_refused() -> TestResult {
    let directory = tempfile::tempdir()?;
    let result = Db::open_with(directory.path(), Options::default().compression(Compression::Zstd));
    assert_names_feature(result.err(), ErrorKind::InvalidInput);
    let options = KeyspaceOptions::default().compression(Compression::Zstd);
    assert_names_feature(
        Db::open(directory.path())?.configure(options).err(),
        ErrorKind::InvalidInput,
    );
    Ok(())
}

#[test]
#[ignore = "it needs the samples in ZSTD_SAMPLES"]
fn database_is_refused_until_it_has_no_zstd_setting_or_data() -> TestResult {
    let (samples, options) = (PathBuf::from(std::env::var("ZSTD_SAMPLES")?), Options::default());
    for path in ["setting", "table", "blob"].map(|name| samples.join(name)) {
        for error in [
            Db::open(&path).err(),
            Db::open_with(&path, options.clone().read_only(true)).err(),
            siftdb::verify(&path, &options).err(),
            siftdb::repair(&path, samples.join("repaired"), &options).err(),
        ] {
            assert_names_feature(error, ErrorKind::UnsupportedVersion);
        }
    }
    let value = Db::open(samples.join("converted"))?.get("key")?;
    assert!(value.is_some_and(|value| value == "0".repeat(5000)));
    Ok(())
}
