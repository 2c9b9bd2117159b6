//! The forms that entries are printed in. `hex` and `jsonl` carry any bytes back through `load`.

use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use serde::Serialize;

use crate::output::{Stdout, Text, write_json_line};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum EntryFormat {
    /// The key, a tab and the value, with control characters escaped
    Text,
    /// {"key": ..., "value": ...}; whichever is not UTF-8 becomes key_hex or value_hex
    Jsonl,
    /// The key, a tab and the value, in lowercase hexadecimal
    Hex,
}

#[derive(Serialize)]
struct JsonEntry<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_hex: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_hex: Option<String>,
}

fn text_or_hex(bytes: &[u8]) -> (Option<&str>, Option<String>) {
    str::from_utf8(bytes)
        .map_or_else(|_| (None, Some(hex::encode(bytes))), |text| (Some(text), None))
}

impl EntryFormat {
    /// `line` is scratch space.
    pub fn print(
        self,
        out: &mut Stdout,
        key: &[u8],
        value: &[u8],
        line: &mut Vec<u8>,
    ) -> Result<()> {
        match self {
            Self::Text => writeln!(out, "{}\t{}", Text(key), Text(value))?,
            Self::Hex => {
                for (bytes, end) in [(key, b'\t'), (value, b'\n')] {
                    line.resize(2 * bytes.len(), 0);
                    hex::encode_to_slice(bytes, line)?;
                    line.push(end);
                    out.write_all(line)?;
                }
            }
            Self::Jsonl => {
                let ((key, key_hex), (value, value_hex)) = (text_or_hex(key), text_or_hex(value));
                write_json_line(
                    out,
                    &serde_json::to_string(&JsonEntry { key, key_hex, value, value_hex })?,
                )?;
            }
        }
        Ok(())
    }
}

/// A key from the command line: its own bytes, or with `is_hex` the bytes that it spells.
pub fn parse_bytes(text: &std::ffi::OsStr, is_hex: bool) -> Result<Cow<'_, [u8]>> {
    if !is_hex {
        return Ok(text.as_encoded_bytes().into());
    }
    let decoded = hex::decode(text.as_encoded_bytes());
    Ok(decoded
        .map_err(|cause| anyhow::anyhow!("{} is not hexadecimal: {cause}", text.display()))?
        .into())
}
