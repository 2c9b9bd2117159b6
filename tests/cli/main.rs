//! The `siftdb` command, run as a user would.
#![cfg(feature = "cli")]

mod bench;
mod blobs;
mod bloom;
mod docs;
mod inspect;
mod inspect_entries;
mod leveldb;
mod load;
mod load_records;
mod prefix_filters;
mod read_amp;
mod store;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// A scratch directory to run commands in.
struct Shell(TempDir);

struct Ran {
    status: i32,
    out: String,
    err: String,
}

impl Shell {
    fn new() -> Self {
        Self(tempfile::tempdir().expect("a scratch directory"))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn save(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).expect("a scratch file");
    }

    /// Each file of a directory, by name.
    fn contents(&self, dir: &str) -> BTreeMap<OsString, Vec<u8>> {
        contents_of(&self.path(dir))
    }

    /// `arguments` are separated by single spaces.
    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_siftdb"));
        command.args(arguments.split(' ')).current_dir(self.0.path());
        command
    }

    fn run(&self, arguments: &str) -> Ran {
        let output = self.command(arguments).output().expect("the command starts");
        let text = |bytes| String::from_utf8(bytes).expect("the output is text");
        let status = output.status.code().expect("no signal");
        Ran { status, out: text(output.stdout), err: text(output.stderr) }
    }

    #[track_caller]
    fn ok(&self, arguments: &str) -> String {
        let ran = self.run(arguments);
        assert_eq!(ran.status, 0, "{arguments}: {}", ran.err);
        ran.out
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> serde_json::Value {
        serde_json::from_str(&self.ok(&format!("{arguments} --json"))).expect("the output is JSON")
    }

    #[track_caller]
    fn fails(&self, arguments: &str, cause: &str) {
        let ran = self.run(arguments);
        assert!(
            ran.status == 2 && ran.err.contains(cause),
            "{arguments}: {} {}",
            ran.status,
            ran.err
        );
    }
}

fn contents_of(dir: &Path) -> BTreeMap<OsString, Vec<u8>> {
    let read =
        |file: std::fs::DirEntry| (file.file_name(), std::fs::read(file.path()).expect("a file"));
    dir.read_dir().expect("a directory").flatten().map(read).collect()
}

/// `text` in the encodings and line endings that people's tools produce.
fn as_people_save_it(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    vec![
        marked.clone().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        text.replace('\n', "\r").into(),
        format!("\n{text}\n\n").into(),
        text.trim_end().into(),
    ]
}
