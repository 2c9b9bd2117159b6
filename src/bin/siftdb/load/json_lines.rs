//! JSON Lines: on each line an object, whose fields make up the key and the value.

use std::borrow::Cow;
use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use siftdb::MAX_VALUE_BYTES;

use super::entry_builder::{JsonBuilder, JsonValue, KeyBuilder};
use super::hex_lines::decode_digits;
use super::json_paths::{
    EXPECTED_OBJECT, Field, HexForm, JsonString, PathMatches, PathSet, describe_error,
};
use super::{Layout, MAX_LINE_BYTES, Sink, WHOLE_ROW, split_names};
use crate::input::{for_each_line, require_free_memory};
use crate::output::Text;

const ARRAY_HINT: &str = "`jq -c '.[]'` turns an array into such lines";

/// The argument of `--key` or `--value`. In the [`PathSet`], the paths that it lists follow it.
struct Selector<'n> {
    name: &'n str,
    path_index: usize,
    listed_paths: Vec<&'n str>,
}

impl<'n> Selector<'n> {
    /// Adds its paths to `all_paths`.
    fn new(name: &'n str, all_paths: &mut Vec<&'n str>) -> Self {
        let (path_index, listed_paths) = (all_paths.len(), split_names(name));
        all_paths.push(name);
        all_paths.extend(&listed_paths);
        Self { name, path_index, listed_paths }
    }

    fn iter_listed_paths(&self) -> impl Iterator<Item = (usize, &'n str)> {
        (self.path_index + 1..).zip(self.listed_paths.iter().copied())
    }
}

struct EntryReader<'n> {
    key: Selector<'n>,
    value: Option<Selector<'n>>,
    key_builder: KeyBuilder<'n>,
    json_builder: JsonBuilder,
    /// The paths that `value` lists and that no line has had. It is `None` until the list is used.
    unseen_paths: Option<Vec<&'n str>>,
}

pub fn read_entries(text: impl BufRead, layout: &Layout, sink: &mut Sink<'_>) -> Result<()> {
    let mut all_paths = Vec::new();
    let mut reader = EntryReader {
        key: Selector::new(layout.get_key_name(), &mut all_paths),
        value: layout.get_value_name().map(|name| Selector::new(name, &mut all_paths)),
        key_builder: KeyBuilder::new(&layout.key_separator),
        json_builder: JsonBuilder::default(),
        unseen_paths: None,
    };
    let paths = PathSet::new(all_paths);
    for_each_line(text, MAX_LINE_BYTES, validate_prefix, |line| {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        require_object(line)?;
        // The parser's scratch buffer doubles as it takes in escaped names and nested brackets.
        require_free_memory(line.len().saturating_mul(2))?;
        reader.emit_entry(line, &paths.search_object(line).map_err(describe_error)?, sink)
    })?;
    match reader.unseen_paths.as_deref() {
        Some([path, ..]) => bail!("no line has the field {path:?}, which --value lists"),
        _ => Ok(()),
    }
}

impl EntryReader<'_> {
    /// A field that has the whole name of a selector takes precedence over its other meanings.
    fn emit_entry(
        &mut self,
        line: &[u8],
        matches: &PathMatches<'_, '_>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let find_field = |path_index| matches.find_field(path_index, HexForm::Accepted);
        let read_field = |(path_index, path)| decode_field(path, find_field(path_index)?);
        let key = match (find_field(self.key.path_index)?, &self.key.listed_paths[..]) {
            (field @ Some(_), _) | (field, []) => decode_field(self.key.name, field)?,
            (None, &[path]) => read_field((self.key.path_index + 1, path))?,
            (None, _) => {
                self.key_builder.join_fields(self.key.iter_listed_paths().map(read_field))?.into()
            }
        };
        let Some(value) = &self.value else { return sink(&key, &[]) };
        let value_field = find_field(value.path_index)?;
        if value_field.is_none() && value.name == WHOLE_ROW {
            return sink(&key, line.trim_ascii());
        }
        if value_field.is_some() || value.listed_paths.is_empty() {
            return sink(&key, &decode_field(value.name, value_field)?);
        }
        // Objects often leave out optional fields, so only one that no line has is an error.
        let unseen_paths = self.unseen_paths.get_or_insert_with(|| value.listed_paths.clone());
        self.json_builder.start_value(b'{')?;
        for (index, path) in value.iter_listed_paths() {
            if let Some(Field { json, .. }) = matches.find_field(index, HexForm::Ignored)? {
                self.json_builder.add_member(Some(path), JsonValue::Encoded(json))?;
                unseen_paths.retain(|&unseen| unseen != path);
            }
        }
        sink(&key, self.json_builder.finish_value()?)
    }
}

/// Precedes the parser, whose error for a string in place of an object would quote all of it.
fn require_object(line: &[u8]) -> Result<()> {
    let json = line.trim_ascii_start();
    ensure!(
        json.is_empty() || json.starts_with(b"{"),
        "{EXPECTED_OBJECT}, and found {}; {ARRAY_HINT}",
        Text(&json[..json.len().min(20)])
    );
    Ok(())
}

fn validate_prefix(prefix: &[u8]) -> Result<()> {
    require_object(prefix)?;
    match PathSet::new([]).search_object(prefix).map(drop) {
        // An error at the very end may come from cutting a token in two.
        Err(error) if !error.is_eof() && error.column() < prefix.len() => {
            Err(describe_error(error))
        }
        _ => Ok(()),
    }
}

/// A string's contents, the bytes that a `_hex` field encodes, or any other JSON as it is written.
fn decode_field<'a>(name: &str, field: Option<Field<'a>>) -> Result<Cow<'a, [u8]>> {
    match field {
        None => bail!("there is no field {name:?}; name the right ones with --key and --value"),
        Some(Field { json, is_hex: true }) => {
            let (description, mut bytes) = (format!("field \"{name}_hex\""), Vec::new());
            let digits = decode_string(json).with_context(|| format!("the {description}"))?;
            decode_digits(&description, &digits, MAX_VALUE_BYTES, &mut bytes)?;
            Ok(bytes.into())
        }
        Some(Field { json: "null", .. }) => bail!("the field {name:?} is null"),
        Some(Field { json, .. }) if json.starts_with('"') => {
            decode_string(json).with_context(|| format!("the field {name:?}"))
        }
        Some(Field { json, .. }) => Ok(json.as_bytes().into()),
    }
}

fn decode_string(json: &str) -> Result<Cow<'_, [u8]>> {
    if json.contains('\\') {
        // The parser unescapes into a scratch buffer that doubles, and then copies the result.
        require_free_memory(json.len().saturating_mul(3))?;
    }
    Ok(match serde_json::from_str::<JsonString<'_>>(json)?.0 {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    })
}
