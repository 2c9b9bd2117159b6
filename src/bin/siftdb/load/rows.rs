//! Rows of CSV, with line numbers, validated quoting and bounded size.
//!
//! `csv_core` never rejects bad quoting: `"a"b` becomes `ab`, and an unclosed quote extends to the
//! end of the file. So each quoted field is checked against the length of its source text.

use std::io::BufRead;

use anyhow::{Context, Result, ensure};
use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use crate::input::reserve_bytes;

/// The longest value, with room for its key and other columns.
const MAX_ROW_BYTES: usize = siftdb::MAX_VALUE_BYTES + (16 << 20);
const MAX_COLUMN_COUNT: usize = 1 << 20;

/// The unquoted fields of one row. Each line break inside a field is an LF.
#[derive(Default, PartialEq)]
pub struct Row {
    bytes: Vec<u8>,
    field_ends: Vec<usize>,
}

impl Row {
    pub fn count_fields(&self) -> usize {
        self.field_ends.len()
    }

    pub fn get_field(&self, index: usize) -> &[u8] {
        let start = if index == 0 { 0 } else { self.field_ends[index - 1] };
        &self.bytes[start..self.field_ends[index]]
    }

    pub fn iter_fields(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        (0..self.count_fields()).map(|index| self.get_field(index))
    }

    /// Replaces each CRLF and CR from index `start` on with LF.
    fn normalize_line_breaks(&mut self, start: usize) {
        let Some(offset) = memchr::memchr(b'\r', &self.bytes[start..]) else { return };
        let (mut length, mut previous_byte) = (start + offset, 0);
        for index in start + offset..self.bytes.len() {
            let byte = self.bytes[index];
            if (previous_byte, byte) != (b'\r', b'\n') {
                self.bytes[length] = if byte == b'\r' { b'\n' } else { byte };
                length += 1;
            }
            previous_byte = byte;
        }
        self.bytes.truncate(length);
    }
}

pub struct RowReader<R> {
    source: R,
    parser: Reader,
    parser_output: Vec<u8>,
    is_quoting_enabled: bool,
    max_row_bytes: usize,
    line_break_count: u64,
    follows_carriage_return: bool,
    /// The current row.
    pub row: Row,
    /// The line on which it starts, from 1.
    pub line_number: u64,
    pub has_quoted_field: bool,
    pub has_valid_quoting: bool,
}

impl<R: BufRead> RowReader<R> {
    pub fn new(source: R, delimiter: u8, is_quoting_enabled: bool) -> Self {
        let mut parser =
            ReaderBuilder::new().delimiter(delimiter).quoting(is_quoting_enabled).build();
        // The parser drops a byte-order mark from its first input, which would falsify the lengths.
        parser.read_field(b"\n", &mut [0]);
        Self {
            source,
            parser,
            parser_output: vec![0; 64 << 10],
            is_quoting_enabled,
            max_row_bytes: MAX_ROW_BYTES,
            line_break_count: 0,
            follows_carriage_return: false,
            row: Row::default(),
            line_number: 0,
            has_quoted_field: false,
            has_valid_quoting: true,
        }
    }

    /// Moves to the next row that is not blank, and returns whether there was one.
    pub fn read_next_row(&mut self) -> Result<bool> {
        while self
            .skip_empty_lines()
            .with_context(|| format!("line {}", self.line_break_count + 1))?
        {
            self.line_number = self.line_break_count + 1;
            self.read_fields().with_context(|| format!("line {}", self.line_number))?;
            if !self.has_valid_quoting || !self.row.bytes.trim_ascii().is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns whether any input remains.
    fn skip_empty_lines(&mut self) -> Result<bool> {
        loop {
            match self.source.fill_buf()?.first().copied() {
                Some(byte @ (b'\r' | b'\n')) => {
                    let completes_crlf = self.follows_carriage_return && byte == b'\n';
                    self.line_break_count += u64::from(!completes_crlf);
                    self.follows_carriage_return = byte == b'\r';
                    self.source.consume(1);
                }
                next_byte => return Ok(next_byte.is_some()),
            }
        }
    }

    fn read_fields(&mut self) -> Result<()> {
        self.row.bytes.clear();
        self.row.field_ends.clear();
        (self.has_quoted_field, self.has_valid_quoting) = (false, true);
        loop {
            let is_quoted = self.is_quoting_enabled && self.source.fill_buf()?.starts_with(b"\"");
            let is_last_field = self.read_field(is_quoted).map_err(|error| match is_quoted {
                true => error.context("in a field that opens with a quote (if that is a stray one, remove it or pass --no-quotes)"),
                false => error,
            })?;
            self.row.field_ends.push(self.row.bytes.len());
            if is_last_field {
                self.line_break_count += 1;
                return Ok(());
            }
            ensure!(
                self.row.count_fields() < MAX_COLUMN_COUNT,
                "the row has more than the limit of {MAX_COLUMN_COUNT} columns"
            );
        }
    }

    /// Appends one field to the row's bytes, and returns whether it ends the row.
    fn read_field(&mut self, is_quoted: bool) -> Result<bool> {
        let start = self.row.bytes.len();
        // Both describe the field's source text, without the delimiter or line break after it.
        let (mut source_length, mut last_source_byte) = (0, 0);
        let is_last_field = loop {
            let input = self.source.fill_buf()?;
            let (result, read_bytes, written_bytes) =
                self.parser.read_field(input, &mut self.parser_output);
            let mut source_text = &input[..read_bytes];
            if let ReadFieldResult::Field { .. } = result {
                self.follows_carriage_return = source_text.split_off_last() == Some(&b'\r');
            }
            source_length += source_text.len();
            last_source_byte = source_text.last().copied().unwrap_or(last_source_byte);
            self.source.consume(read_bytes);

            ensure!(
                self.row.bytes.len() + written_bytes <= self.max_row_bytes,
                "the row is longer than the limit of {} bytes",
                self.max_row_bytes
            );
            reserve_bytes(&mut self.row.bytes, written_bytes, self.max_row_bytes)?;
            self.row.bytes.extend_from_slice(&self.parser_output[..written_bytes]);
            match result {
                ReadFieldResult::Field { record_end } => break record_end,
                ReadFieldResult::End => break true,
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
            }
        };
        if is_quoted {
            // Valid source text is the field with each quote doubled, between two more quotes.
            let field = &self.row.bytes[start..];
            let expected_length = field.len() + memchr::memchr_iter(b'"', field).count() + 2;
            self.has_quoted_field = true;
            self.has_valid_quoting &= source_length == expected_length && last_source_byte == b'"';
            self.row.normalize_line_breaks(start);
            self.line_break_count +=
                memchr::memchr_iter(b'\n', &self.row.bytes[start..]).count() as u64;
        }
        Ok(is_last_field)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, BufReader, Read};

    use super::*;

    #[test]
    fn quoting_is_validated_across_buffer_boundaries() -> Result<()> {
        let text = "\"a\"\"\r\nb\",\"\"\r\n\r\n\"a\"b\n\"a\"b\"\rc\"d,\"e\"\n\"a\"\"";
        for capacity in 1..8 {
            let source = BufReader::with_capacity(capacity, text.as_bytes());
            let (mut reader, mut rows) = (RowReader::new(source, b',', true), Vec::new());
            while reader.read_next_row()? {
                let fields = reader.row.iter_fields().collect::<Vec<_>>().join(&b'|');
                rows.push((reader.line_number, reader.has_valid_quoting.then_some(fields)));
            }
            let (first, fourth) = (Some(b"a\"\nb|".to_vec()), Some(b"c\"d|e".to_vec()));
            assert_eq!(rows, [(1, first), (4, None), (5, None), (6, fourth), (7, None)]);
        }
        Ok(())
    }

    #[test]
    fn an_unclosed_quote_is_rejected_at_the_row_limit() {
        let source = BufReader::new(b"\na,\"".chain(io::repeat(b'\n')));
        let mut reader = RowReader { max_row_bytes: 100_000, ..RowReader::new(source, b',', true) };
        let message = format!("{:#}", reader.read_next_row().unwrap_err());
        assert!(message.starts_with("line 2: in a field that opens with a quote"), "{message}");
        assert!(
            message.ends_with("limit of 100000 bytes") && reader.row.bytes.capacity() <= 100_000
        );
    }
}
