//! Splitting text into lines that end in LF, CRLF or CR.

use std::io::BufRead;

use anyhow::{Context, Result, ensure};

use super::reserve_bytes;

/// How much of a long line is buffered before its prefix is validated. It exceeds the longest key
/// in hexadecimal.
const PREFIX_BYTES: usize = 256 << 10;

/// The lines of text that is already in memory.
pub fn split_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let by_feed = text.strip_suffix(b"\n").unwrap_or(text).split(|&byte| byte == b'\n');
    by_feed.flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'))
}

/// The number, from 1, of the line that continues after `text`.
pub fn get_last_line_number(text: &[u8]) -> usize {
    split_lines(text).count() + usize::from(text.ends_with(b"\n"))
}

/// Calls `visit` with each line, without its terminator, and adds the line number to any error.
///
/// `validate_prefix` gets the start of each long line, so that a malformed one is rejected before
/// all of it is buffered.
pub fn for_each_line(
    mut text: impl BufRead,
    max_line_bytes: usize,
    validate_prefix: impl Fn(&[u8]) -> Result<()>,
    mut visit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut line = Vec::new();
    let mut follows_carriage_return = false;
    // Returns whether the line had a terminator.
    let mut visit_next_line = || -> Result<bool> {
        line.clear();
        if follows_carriage_return && text.fill_buf()?.starts_with(b"\n") {
            text.consume(1);
        }
        loop {
            let input = text.fill_buf()?;
            if input.is_empty() {
                return if line.is_empty() { Ok(false) } else { visit(&line).map(|()| false) };
            }
            let terminator_index = memchr::memchr2(b'\n', b'\r', input);
            let length = terminator_index.unwrap_or(input.len());
            ensure!(
                line.len() + length <= max_line_bytes,
                "the line is longer than the limit of {max_line_bytes} bytes"
            );
            reserve_bytes(&mut line, length, max_line_bytes)?;
            let previous_length = line.len();
            line.extend_from_slice(&input[..length]);
            if previous_length < PREFIX_BYTES && line.len() >= PREFIX_BYTES {
                validate_prefix(&line[..PREFIX_BYTES])?;
            }
            if terminator_index.is_some() {
                follows_carriage_return = input[length] == b'\r';
                text.consume(length + 1);
                return visit(&line).map(|()| true);
            }
            text.consume(length);
        }
    };
    let mut line_number = 1u64;
    while visit_next_line().with_context(|| format!("line {line_number}"))? {
        line_number += 1;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{self, BufReader, Read};

    use super::*;

    #[test]
    fn terminators_are_recognized_across_buffer_boundaries() -> Result<()> {
        for capacity in 1..5 {
            let text = BufReader::with_capacity(capacity, &b"a\r\nb\r\rc\n\nd"[..]);
            let mut lines = Vec::new();
            let collect_line = |line: &[u8]| {
                lines.push(String::from_utf8(line.to_vec())?);
                Ok(())
            };
            for_each_line(text, 1, |_| Ok(()), collect_line)?;
            assert_eq!(lines, ["a", "b", "", "c", "", "d"]);
        }
        Ok(())
    }

    #[test]
    fn an_endless_line_is_rejected_at_the_limit() {
        let text = BufReader::new(b"a\r".chain(io::repeat(b'a')));
        let error = for_each_line(text, 1000, |_| Ok(()), |_| Ok(())).unwrap_err();
        assert_eq!(format!("{error:#}"), "line 2: the line is longer than the limit of 1000 bytes");
    }
}
