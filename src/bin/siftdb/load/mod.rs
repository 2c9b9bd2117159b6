//! `siftdb load`

mod columns;
mod entry_builder;
mod hex_lines;
mod json_lines;
mod json_paths;
mod key_lines;
mod projection;
mod rows;

use std::io::BufRead;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use crate::database::{WriteArgs, parse_escaped_byte};
use crate::input;
use crate::output::{count, print_summary, progress_bar};

/// The longest line of hex or JSON: the longest key and value in hexadecimal, and field names.
const MAX_LINE_BYTES: usize = 2 * (siftdb::MAX_VALUE_BYTES + siftdb::MAX_KEY_BYTES) + 64;

/// As the argument of `--value`.
const WHOLE_ROW: &str = ".";

/// Bulk-load CSV, TSV, JSON Lines, hex or a list of keys: every entry, or none
#[derive(clap::Args)]
pub struct Load {
    #[command(flatten)]
    database: WriteArgs,
    /// The file to load, which is decompressed if it ends in .gz or .zst; or `-` for standard input
    file: PathBuf,
    /// The file's format [default: from its name, or else from its first lines]
    #[arg(long)]
    format: Option<Format>,
    #[command(flatten)]
    layout: Layout,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Csv,
    Tsv,
    Jsonl,
    Hex,
    Keys,
}

/// Where the keys and values are.
#[derive(clap::Args)]
struct Layout {
    /// The keys' column or field, in any letter case; with --no-header, its number. Several are
    /// joined, as in city,id. A nested JSON field is written as in user.id [default: key, or 1]
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// The text between the fields of a key, or one escaped byte, as in \t or \x00
    #[arg(long, value_name = "TEXT", default_value = ":", value_parser = parse_key_separator)]
    key_separator: Box<[u8]>,
    /// The values' column or field, likewise. Several, as in name,email, are stored as JSON, and so
    /// is the whole row, which is written `.` [default: value, or 2]
    #[arg(long, value_name = "NAME")]
    value: Option<String>,
    /// Store an empty value for each key
    #[arg(long, conflicts_with = "value")]
    no_value: bool,
    /// The first row is data
    #[arg(long)]
    no_header: bool,
    /// The character between columns, or `tab` [default: whichever of , ; | and tab fits]
    #[arg(long, value_name = "CHAR", value_parser = parse_delimiter)]
    delimiter: Option<u8>,
    /// Quotation marks are ordinary characters, as in most databases' TSV
    #[arg(long)]
    no_quotes: bool,
    /// Quotation marks enclose fields, as in spreadsheets' TSV, even where that is ambiguous
    #[arg(long, conflicts_with = "no_quotes")]
    quotes: bool,
}

/// Takes each entry that is read.
type Sink<'a> = dyn FnMut(&[u8], &[u8]) -> Result<()> + 'a;

fn parse_delimiter(text: &str) -> Result<u8> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => bail!("expected one ASCII character other than a quote, or `tab`"),
    }
}

fn parse_key_separator(text: &str) -> Result<Box<[u8]>> {
    ensure!(
        !text.is_empty(),
        "expected at least one character, or different fields could give one key"
    );
    if let Ok(byte) = parse_escaped_byte(if text == "tab" { "\t" } else { text }) {
        return Ok([byte].into());
    }
    ensure!(
        !text.contains('\\'),
        "expected text without a backslash, or one escaped byte, as in \\x00"
    );
    Ok(text.as_bytes().into())
}

impl Layout {
    fn get_key_name(&self) -> &str {
        self.key.as_deref().unwrap_or("key")
    }

    fn get_value_name(&self) -> Option<&str> {
        (!self.no_value).then(|| self.value.as_deref().unwrap_or("value"))
    }

    fn has_field_selectors(&self) -> bool {
        self.key.is_some() || self.value.is_some()
    }

    fn describes_columns(&self) -> bool {
        self.no_header || self.no_quotes || self.quotes || self.delimiter.is_some()
    }
}

/// Whether `text` is `name`, whatever its letter case and the space around it.
fn matches_name(text: &str, name: &str) -> bool {
    let [text, name] = [text, name].map(|text| text.trim().chars().flat_map(char::to_lowercase));
    text.eq(name)
}

/// The distinct names in a list such as `city,id`. It is empty if `list` has no comma.
fn split_names(list: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for name in list.split(',').map(str::trim).filter(|_| list.contains(',')) {
        if !name.is_empty() && !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// `start` is the start of a line.
fn reject_byte_order_mark(start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with("\u{feff}".as_bytes()),
        "a byte-order mark is in the middle; load joined files one at a time"
    );
    Ok(())
}

impl Load {
    pub fn run(self) -> Result<()> {
        let name =
            if self.is_piped() { "standard input".into() } else { self.file.display().to_string() };
        let bar = progress_bar(
            self.file.metadata().ok().filter(|file| file.is_file()).map(|file| file.len()),
        )?;
        let source =
            input::decompress_source(&self.file, bar.wrap_read(input::open_file(&self.file)?))?;
        let (sample, text) = input::decode_text(source).with_context(|| name.clone())?;

        let (mut rows, mut keys) = (0, 0);
        self.database.run_staged(|keyspace| {
            let mut load = keyspace.bulk_load()?;
            let mut put = |key: &[u8], value: &[u8]| {
                rows += 1;
                Ok(load.put(key, value)?)
            };
            self.read_entries(&sample, text, &mut put).context(name)?;
            keys = load.finish()?;
            Ok(())
        })?;
        drop(bar);
        let mut summary = format!("keys loaded: {}", count(keys));
        if rows > keys {
            summary +=
                &format!(", from {} rows; of a repeated key's rows the last counts", count(rows));
        }
        print_summary(self.json, json!({ "rows": rows, "keys": keys }), summary)
    }

    fn is_piped(&self) -> bool {
        self.file.as_os_str() == "-"
    }

    fn read_entries(&self, sample: &[u8], text: impl BufRead, sink: &mut Sink<'_>) -> Result<()> {
        let format = self.format.map_or_else(|| self.detect_format(sample), Ok)?;
        let has_columns = matches!(format, Format::Csv | Format::Tsv);
        ensure!(
            has_columns || !self.layout.describes_columns(),
            "--no-header, --quotes, --no-quotes and --delimiter are for CSV and TSV"
        );
        ensure!(
            format != Format::Keys || !self.layout.has_field_selectors(),
            "--key and --value are for CSV, TSV and JSON Lines; --no-value loads one column's keys"
        );
        match format {
            Format::Hex if self.layout.no_value => {
                hex_lines::read_entries(text, &mut |key, _| sink(key, &[]))
            }
            Format::Hex => hex_lines::read_entries(text, sink),
            Format::Keys => key_lines::read_entries(text, sink),
            Format::Jsonl => json_lines::read_entries(text, &self.layout, sink),
            Format::Csv | Format::Tsv => {
                columns::read_entries(&self.layout, format == Format::Tsv, sample, text, sink)
            }
        }
    }

    fn detect_format(&self, sample: &[u8]) -> Result<Format> {
        let is_hex = |byte: &u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f' | b'\t' | b'\r' | b'\n');
        let names_columns = self.layout.has_field_selectors();
        Ok(match &*input::get_content_extension(&self.file) {
            "csv" => Format::Csv,
            "tsv" | "tab" => Format::Tsv,
            "jsonl" | "ndjson" | "json" => Format::Jsonl,
            "hex" => Format::Hex,
            _ if self.layout.describes_columns() => Format::Csv,
            _ if sample.trim_ascii_start().starts_with(b"{") => Format::Jsonl,
            _ if !names_columns && sample.contains(&b'\t') && sample.iter().all(is_hex) => {
                // A pipe is taken to come from `scan`; a file of digits may well be a table of numbers.
                ensure!(
                    self.is_piped() || sample.iter().any(u8::is_ascii_lowercase),
                    "line 1: the digits could be hexadecimal or plain numbers; pass --format hex or --no-header"
                );
                Format::Hex
            }
            _ => Format::Csv,
        })
    }
}
