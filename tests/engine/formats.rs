//! The hex examples in `docs/formats.md` are what the engine writes.

use siftdb::{Compression, Filter};

use crate::damage::{files, read};
use crate::support::{TestResult, inline, simulated};

/// The hex digits under the heading that names `file_name`: those of each line, up to its `#`.
fn read_documented_hex(document: &str, file_name: &str) -> Option<String> {
    let (_, after_heading) = document.split_once(&format!("### `{file_name}`"))?;
    let lines = after_heading.split("```").nth(1)?.lines().skip(1);
    Some(lines.flat_map(|line| line.split('#').next().unwrap_or("").split_whitespace()).collect())
}

#[test]
fn the_worked_example_is_byte_for_byte_what_is_written() -> TestResult {
    let options = inline().hash_seed(7).filter(Filter::leveldb(10)).compression(Compression::None);
    let (disk, db) = simulated(options)?;
    db.put("key1", "a")?;
    db.put("key2", "b")?;
    db.flush()?;
    db.delete("key1")?;
    db.close()?;

    let document =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/formats.md"))?;
    let (mut written, mut documented) = (Vec::new(), Vec::new());
    for path in files(&disk)? {
        let file_name = path.strip_prefix("/db")?.to_string_lossy().into_owned();
        documented.push((file_name.clone(), read_documented_hex(&document, &file_name)));
        written.push((file_name, Some(hex::encode(read(&disk, &path)?))));
    }
    assert_eq!(written, documented);
    assert_eq!(written.len(), 4);
    Ok(())
}
