//! Reading input files and numeric arguments.

mod compression;
mod decoder;
mod lines;
mod memory;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
pub use compression::{decompress_source, get_content_extension};
use decoder::TextDecoder;
pub use lines::{for_each_line, split_lines};
pub use memory::{require_free_memory, reserve_bytes};
use siftdb::MAX_KEY_BYTES;
use siftdb::lab::KeyList;

/// How much of the input is examined to detect its format, header and delimiter.
pub const SAMPLE_BYTES: usize = 256 << 10;

pub fn between(min: u64, max: u64) -> RangedU64ValueParser<usize> {
    (min..=max).into()
}

/// Opens a file, or standard input for `-`.
pub fn open_file(path: &Path) -> Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(File::open(path).with_context(|| format!("could not open {}", path.display()))?))
}

/// Decodes `source`. Returns its first [`SAMPLE_BYTES`], and a reader of the whole text.
pub fn decode_text(source: impl Read) -> Result<(Vec<u8>, impl BufRead)> {
    let mut text = TextDecoder::new(source);
    let mut sample = Vec::new();
    let result = text.by_ref().take(SAMPLE_BYTES as u64).read_to_end(&mut sample);
    // A binary file is usually invalid UTF-8 too, and this error is the more specific one.
    reject_binary(&sample)?;
    result.with_context(|| format!("line {}", lines::get_last_line_number(&sample)))?;
    let text = BufReader::with_capacity(64 << 10, io::Cursor::new(sample.clone()).chain(text));
    Ok((sample, text))
}

/// Text has no NUL bytes. UTF-16 without its byte-order mark, archives and spreadsheets do.
fn reject_binary(sample: &[u8]) -> Result<()> {
    ensure!(
        !sample.starts_with(b"PK\x03\x04"),
        "it is a workbook or a ZIP archive; save or unpack it as CSV"
    );
    if let Some(index) = memchr::memchr(0, sample) {
        let line_number = lines::get_last_line_number(&sample[..index]);
        bail!(
            "line {line_number} has a NUL byte; if the file is UTF-16 or not plain text, save it as UTF-8 text"
        );
    }
    Ok(())
}

/// One key for each line that is not blank: the line's text, or with `is_hex` the bytes it encodes.
pub fn read_keys(path: &Path, is_hex: bool) -> Result<KeyList> {
    let source = decompress_source(path, open_file(path)?)?;
    let mut text = Vec::new();
    let decode_key = |(line, line_number): (&[u8], u64)| {
        ensure!(
            !line.trim_ascii().contains(&b'\t'),
            "line {line_number} has more than one column; keep only the keys, as `cut -f 1` does"
        );
        let key_length = if is_hex { line.trim_ascii().len() / 2 } else { line.len() };
        ensure!(
            key_length <= MAX_KEY_BYTES,
            "line {line_number} is longer than a key's limit of 64 KiB"
        );
        if !is_hex {
            return Ok(line.to_vec());
        }
        hex::decode(line.trim_ascii())
            .with_context(|| format!("line {line_number} is not hexadecimal"))
    };
    let result = TextDecoder::new(source).read_to_end(&mut text);
    let parse_keys = || {
        reject_binary(&text)?;
        result.with_context(|| format!("line {}", lines::get_last_line_number(&text)))?;
        let lines = split_lines(&text).zip(1..).filter(|(line, _)| !line.trim_ascii().is_empty());
        lines.map(decode_key).collect::<Result<_>>()
    };
    parse_keys().with_context(|| path.display().to_string())
}
