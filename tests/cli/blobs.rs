//! The command on values in blob files.

use std::fs;
use std::path::PathBuf;

use crate::Shell;

/// Stores one value of 300 incompressible bytes, and returns the path of its blob file.
fn create_blob_file(shell: &Shell) -> PathBuf {
    let mut value = [0; 300];
    fastrand::Rng::with_seed(1).fill(&mut value);
    shell.ok(&format!("put db 6b {} --hex --min-blob-size 100", hex::encode(value)));
    shell.ok("put db small value");
    shell.ok("compact db");
    let paths = fs::read_dir(shell.path("db")).unwrap().map(|entry| entry.unwrap().path());
    paths.into_iter().find(|path| path.extension() == Some("blob".as_ref())).expect("a blob file")
}

#[test]
fn min_blob_size_is_stored_and_reads_show_their_cost() {
    let shell = Shell::new();
    create_blob_file(&shell);
    let stats = shell.json("stats db");
    assert_eq!(
        (&stats["min_blob_size"], &stats["totals"]["blob_bytes"]),
        (&100.into(), &300.into())
    );
    for arguments in ["explain db k", "explain db --prefix k"] {
        assert!(shell.ok(arguments).contains("; 1 blob value read, 300 bytes"), "{arguments}");
    }
    shell.fails("put db k v --min-blob-size 0", "expected a size from 1 to 1GiB, or never");
    shell.ok("compact db --min-blob-size never");
    assert_eq!(shell.json("stats db")["totals"]["blob_bytes"], 0);
}

#[test]
fn compact_and_repair_report_a_corrupt_value() {
    let shell = Shell::new();
    let path = create_blob_file(&shell);
    let mut bytes = fs::read(&path).unwrap();
    bytes[100] ^= 1;
    fs::write(&path, bytes).unwrap();
    shell.fails("compact db --min-blob-size never", ".blob at offset");
    assert!(shell.run("repair db repaired").out.contains("writes salvaged: 1"));
}

#[test]
fn compression_is_stored_and_compact_applies_it() {
    let shell = Shell::new();
    shell.ok(&format!("put db k {} --compression none", "text".repeat(2000)));
    shell.ok("flush db");
    assert_eq!(shell.json("stats db")["totals"]["blob_bytes"], 8000);
    shell.ok("compact db --compression zstd");
    let stats = shell.json("stats db");
    assert_eq!(stats["compression"], "zstd");
    assert!(stats["totals"]["blob_bytes"].as_u64() < Some(100));
    assert_eq!(shell.ok("get db k").trim_end(), "text".repeat(2000));
    shell.fails("put db k v --compression gzip", "expected none, lz4 or zstd");
}
