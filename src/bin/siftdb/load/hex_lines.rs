//! The hex format: on each line a key, a tab and a value, in hexadecimal.

use std::io::BufRead;

use anyhow::{Context, Result, anyhow, ensure};
use siftdb::{MAX_KEY_BYTES, MAX_VALUE_BYTES};

use super::{MAX_LINE_BYTES, Sink};
use crate::input::{for_each_line, reserve_bytes};

pub fn read_entries(text: impl BufRead, sink: &mut Sink<'_>) -> Result<()> {
    let (mut key, mut value) = (Vec::new(), Vec::new());
    for_each_line(text, MAX_LINE_BYTES, validate_prefix, |line| {
        if line.iter().all(|&byte| byte == b' ') {
            return Ok(());
        }
        let (key_digits, value_digits) = split_line(line)?;
        decode_digits("key", key_digits, MAX_KEY_BYTES, &mut key)?;
        decode_digits("value", value_digits, MAX_VALUE_BYTES, &mut value)?;
        sink(&key, &value)
    })
}

fn validate_prefix(prefix: &[u8]) -> Result<()> {
    let (key_digits, value_digits) = split_line(prefix)?;
    let whole_byte_digits = &value_digits[..value_digits.len() / 2 * 2];
    decode_digits("key", key_digits, MAX_KEY_BYTES, &mut Vec::new())?;
    decode_digits("value", whole_byte_digits, MAX_VALUE_BYTES, &mut Vec::new())
}

fn split_line(line: &[u8]) -> Result<(&[u8], &[u8])> {
    let tab_index = memchr::memchr(b'\t', line)
        .context("expected a key of at most 64 KiB, a tab and a value")?;
    Ok((line[..tab_index].trim_ascii(), line[tab_index..].trim_ascii()))
}

/// Replaces `output` with the bytes that `digits` encode. Errors refer to them as `name`.
pub fn decode_digits(
    name: &str,
    digits: &[u8],
    max_bytes: usize,
    output: &mut Vec<u8>,
) -> Result<()> {
    let length = digits.len() / 2;
    ensure!(length <= max_bytes, "the {name} has {length} bytes, over the limit of {max_bytes}");
    output.clear();
    reserve_bytes(output, length, length)?;
    output.resize(length, 0);
    hex::decode_to_slice(digits, output)
        .map_err(|cause| anyhow!("the {name} is not hexadecimal: {cause}"))
}
