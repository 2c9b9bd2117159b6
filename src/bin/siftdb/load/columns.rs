//! CSV and TSV: finding the delimiter and the header, and reading the rows.

use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};

use super::entry_builder::{JsonBuilder, KeyBuilder};
use super::projection::Projection;
use super::rows::{Row, RowReader};
use super::{Layout, Sink, WHOLE_ROW, reject_byte_order_mark};
use crate::input::{SAMPLE_BYTES, split_lines};
use crate::output::note;

const DELIMITERS: [u8; 4] = *b",\t;|";
/// The header must be among this many rows at the top.
const MAX_HEADER_ROW: usize = 20;

/// The file's dialect and columns, as detected from the sample.
struct Schema {
    delimiter: u8,
    /// The header's line; 0 if there is none.
    header_line: u64,
    /// Any columns after this many must be empty.
    width: usize,
    /// The first row's fields, including empty ones at its end.
    field_count: usize,
    projection: Projection,
    /// The fewest columns that include all of the projection's.
    min_column_count: usize,
    /// Whether the header has spaces after its delimiters, so that those in rows are not data.
    is_padded: bool,
}

/// `sample` is the start of `text`.
pub fn read_entries(
    layout: &Layout,
    is_tsv: bool,
    sample: &[u8],
    text: impl BufRead,
    sink: &mut Sink<'_>,
) -> Result<()> {
    if sample.len() < SAMPLE_BYTES && sample.trim_ascii().is_empty() {
        return Ok(());
    }
    // Excel declares the delimiter in a first line such as `sep=;`.
    let declared_delimiter = match split_lines(sample).next() {
        Some(&[b's', b'e', b'p', b'=', delimiter]) => Some(delimiter),
        _ => None,
    };
    let fixed =
        layout.delimiter.or(declared_delimiter).or((is_tsv && layout.no_header).then_some(b'\t'));
    let delimiters = fixed.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
    let schema = match layout.no_header {
        true => {
            Schema::without_header(layout, delimiters, sample, declared_delimiter.is_some().into())?
        }
        false => Schema::from_header(layout, delimiters, sample)?,
    };
    // Commas and semicolons imply quoting. Files with other delimiters are often written without it.
    let is_quoting_uncertain = !layout.quotes && !b",;".contains(&schema.delimiter);
    let (mut reader, mut header) =
        (RowReader::new(text, schema.delimiter, !layout.no_quotes), None);
    let mut builders = (KeyBuilder::new(&layout.key_separator), JsonBuilder::default());
    while reader.read_next_row()? {
        let line_number = reader.line_number;
        let mut process_row = || {
            if line_number < schema.header_line {
                if line_number > declared_delimiter.is_some().into() {
                    note(format_args!("line {line_number}: skipped, as a title above the header"));
                }
                return Ok(());
            }
            ensure!(
                reader.has_valid_quoting,
                "a field opens with a quote and does not end with one; quote the whole field and double the quotes inside it, or pass --no-quotes"
            );
            ensure!(
                !(is_quoting_uncertain
                    && reader.has_quoted_field
                    && schema.has_ambiguous_quotes(&reader.row)),
                "the quotes could enclose one field, or be ordinary characters of separate fields; pass --quotes for one field, or --no-quotes"
            );
            if line_number == schema.header_line {
                header = Some(std::mem::take(&mut reader.row));
                return Ok(());
            }
            reject_byte_order_mark(reader.row.get_field(0))?;
            ensure!(header.as_ref() != Some(&reader.row), "the header comes again; remove it");
            schema.check_width(&reader.row)?;
            let get_field = |index| schema.read_field(&reader.row, index);
            schema.projection.emit_entry(get_field, &mut builders, sink)
        };
        process_row().with_context(|| format!("line {line_number}"))?;
    }
    Ok(())
}

impl Schema {
    /// The header is the first row that names all of `layout`'s columns. Rows above it are a title.
    fn from_header(layout: &Layout, delimiters: &[u8], sample: &[u8]) -> Result<Self> {
        let mut schemas = Vec::new();
        for &delimiter in delimiters {
            let mut reader = RowReader::new(sample, delimiter, !layout.no_quotes);
            for _ in 0..MAX_HEADER_ROW {
                if !reader.read_next_row()? {
                    break;
                }
                let (row, header_line) = (&reader.row, reader.line_number);
                let field_count = row.count_fields();
                let names = row.iter_fields();
                let width = field_count
                    - names.rev().take_while(|name| name.trim_ascii().is_empty()).count();
                let projection = Projection::from_header(layout, row, width)
                    .with_context(|| format!("line {header_line}"))?;
                if let Some(projection) = projection {
                    let is_padded = field_count > 1
                        && row.iter_fields().skip(1).all(|name| name.starts_with(b" "));
                    let min_column_count = projection.compute_min_column_count();
                    schemas.push(Self {
                        delimiter,
                        header_line,
                        width,
                        field_count,
                        projection,
                        min_column_count,
                        is_padded,
                    });
                    // A row of one column may be a title that happens to name the key.
                    if width > 1 {
                        break;
                    }
                }
            }
        }
        schemas
            .into_iter()
            .min_by_key(|schema| {
                (schema.width == 1, schema.header_line, std::cmp::Reverse(schema.width))
            })
            .with_context(|| describe_missing_header(layout, sample))
    }

    fn without_header(
        layout: &Layout,
        delimiters: &[u8],
        sample: &[u8],
        skipped_lines: u64,
    ) -> Result<Self> {
        let needs_delimiter = Projection::from_numbers(layout, 1)?.compute_min_column_count() > 1;
        // For each delimiter that splits the first row: the row's width, and whether the next agree.
        let mut candidates = Vec::new();
        for &delimiter in delimiters {
            let (mut reader, mut widths) =
                (RowReader::new(sample, delimiter, !layout.no_quotes), Vec::new());
            while widths.len() < MAX_HEADER_ROW && reader.read_next_row()? {
                if reader.line_number > skipped_lines {
                    widths.push(if reader.has_valid_quoting {
                        reader.row.count_fields()
                    } else {
                        0
                    });
                }
            }
            if let Some(&width) =
                widths.first().filter(|&&width| width > 1 || delimiters.len() == 1)
            {
                candidates.push((delimiter, width, widths.iter().all(|&other| other == width)));
            }
        }
        if candidates.iter().any(|&(.., is_regular)| is_regular) {
            candidates.retain(|&(.., is_regular)| is_regular);
        }
        let (delimiter, width) = match candidates[..] {
            [(delimiter, _, false)] if layout.no_value && delimiters.len() > 1 => bail!(
                "line 1: only some rows are split alike by {:?}; pass --delimiter, or --format keys to load whole lines",
                delimiter as char
            ),
            [(delimiter, width, _)] => (delimiter, width),
            [] if !needs_delimiter => (b',', 1),
            [] => bail!(
                "line 1: there is no delimiter in the first row; pass --delimiter, or --no-value for keys alone"
            ),
            [(a, ..), (b, ..), ..] => bail!(
                "line 1: both {:?} and {:?} could be the delimiter; pass --delimiter",
                a as char,
                b as char
            ),
        };
        let projection = Projection::from_numbers(layout, width)?;
        Ok(Self {
            delimiter,
            header_line: skipped_lines,
            width,
            field_count: width,
            min_column_count: projection.compute_min_column_count(),
            projection,
            is_padded: false,
        })
    }

    /// Whether the source text of `row` is also plausible with its quotes as ordinary characters,
    /// and then has other fields.
    fn has_ambiguous_quotes(&self, row: &Row) -> bool {
        let (mut has_quoted_delimiter, mut has_quoted_line_break) = (false, false);
        // The columns so far on the current line, if no field were quoted.
        let mut column_count = 0;
        for field in row.iter_fields() {
            column_count += 1;
            for index in memchr::memchr2_iter(self.delimiter, b'\n', field) {
                if field[index] == self.delimiter {
                    has_quoted_delimiter = true;
                    column_count += 1;
                    continue;
                }
                let is_blank_line = field[..index].ends_with(b"\n");
                if column_count < self.min_column_count && !is_blank_line {
                    return false;
                }
                (has_quoted_line_break, column_count) = (true, 1);
            }
        }
        if !has_quoted_line_break {
            return has_quoted_delimiter && row.count_fields() < self.field_count;
        }
        column_count >= self.min_column_count
            && (has_quoted_delimiter || row.count_fields() > self.field_count)
    }

    fn check_width(&self, row: &Row) -> Result<()> {
        let (actual, required) = (row.count_fields(), self.min_column_count);
        let expected = self.width.max(required);
        ensure!(actual >= required, "the row has {actual} of {expected} columns");
        ensure!(
            row.iter_fields().skip(self.width).all(<[u8]>::is_empty),
            "the row has {actual} columns and not {expected}; quote any field that holds a {:?}",
            self.delimiter as char
        );
        Ok(())
    }

    fn read_field<'a>(&self, row: &'a Row, index: usize) -> Result<&'a [u8]> {
        let field = row.get_field(index);
        if !self.is_padded {
            return Ok(field);
        }
        ensure!(
            !(field.starts_with(b" ") && field.trim_ascii().starts_with(b"\"")),
            "there is a space before an opening quote; remove the spaces after the delimiters"
        );
        Ok(field.trim_ascii())
    }
}

fn describe_missing_header(layout: &Layout, sample: &[u8]) -> String {
    let (line, line_number) =
        split_lines(sample).zip(1..).find(|(line, _)| !line.is_empty()).unwrap_or_default();
    let start: String = String::from_utf8_lossy(line).chars().take(80).collect();
    let columns = match (layout.get_key_name(), layout.get_value_name()) {
        (key, None | Some(WHOLE_ROW)) => format!("{key:?}"),
        (key, Some(value)) => format!("{key:?} and {value:?}"),
    };
    format!(
        "line {line_number}: expected a header with the columns {columns}, and found {start:?}; \
         name the columns with --key and --value, number them with --no-header too, or pass \
         --delimiter or --format (--format keys for a list of keys)"
    )
}
