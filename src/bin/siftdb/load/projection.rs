//! Which columns of CSV or TSV make up the key and the value.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};

use super::entry_builder::{JsonBuilder, JsonValue, KeyBuilder};
use super::rows::Row;
use super::{Layout, Sink, WHOLE_ROW, matches_name, split_names};

pub struct Projection {
    key_indexes: Vec<usize>,
    value: ValueColumns,
}

enum ValueColumns {
    None,
    Single(usize),
    /// A JSON object if the columns have names, and otherwise a JSON array.
    Json(Vec<(Option<String>, usize)>),
}

impl Projection {
    /// `None` if `header` lacks a column that `layout` names. `width` is its number of columns.
    pub fn from_header(layout: &Layout, header: &Row, width: usize) -> Result<Option<Self>> {
        let key_name = layout.get_key_name();
        let key_columns = match find_columns(header, [key_name]) {
            None => find_columns(header, split_names(key_name)),
            columns => columns,
        };
        let Some(key_indexes) = key_columns else { return Ok(None) };
        let value = match layout.get_value_name() {
            None => ValueColumns::None,
            Some(name) => match find_value_columns(header, width, name) {
                Some(columns) => columns?,
                None => return Ok(None),
            },
        };
        Ok(Some(Self { key_indexes: key_indexes?, value }))
    }

    /// For a file of `width` columns without a header.
    pub fn from_numbers(layout: &Layout, width: usize) -> Result<Self> {
        let value = match layout.value.as_deref().unwrap_or("2") {
            _ if layout.no_value => ValueColumns::None,
            WHOLE_ROW => ValueColumns::Json((0..width).map(|index| (None, index)).collect()),
            numbers if numbers.contains(',') => {
                let indexes = parse_column_numbers(numbers)?;
                ValueColumns::Json(indexes.into_iter().map(|index| (None, index)).collect())
            }
            number => ValueColumns::Single(parse_column_number(number)?),
        };
        let key_indexes = parse_column_numbers(layout.key.as_deref().unwrap_or("1"))?;
        Ok(Self { key_indexes, value })
    }

    /// The fewest columns that include all of the key's and the value's.
    pub fn compute_min_column_count(&self) -> usize {
        let last_value_index = match &self.value {
            ValueColumns::None => None,
            ValueColumns::Single(index) => Some(*index),
            ValueColumns::Json(columns) => columns.iter().map(|&(_, index)| index).max(),
        };
        self.key_indexes.iter().copied().chain(last_value_index).max().unwrap_or(0) + 1
    }

    /// Passes `sink` the entry of the row whose fields `get_field` returns.
    pub fn emit_entry<'a>(
        &self,
        get_field: impl Fn(usize) -> Result<&'a [u8]>,
        (key_builder, json_builder): &mut (KeyBuilder<'_>, JsonBuilder),
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let key = match self.key_indexes[..] {
            [index] => get_field(index)?,
            _ => key_builder.join_fields(self.key_indexes.iter().map(|&index| get_field(index)))?,
        };
        ensure!(!key.is_empty(), "the key is blank");
        match &self.value {
            ValueColumns::None => sink(key, &[]),
            ValueColumns::Single(index) => sink(key, get_field(*index)?),
            ValueColumns::Json(columns) => {
                let has_names = columns.iter().any(|(name, _)| name.is_some());
                json_builder.start_value(if has_names { b'{' } else { b'[' })?;
                for (name, index) in columns {
                    let text = str::from_utf8(get_field(*index)?)?;
                    json_builder.add_member(name.as_deref(), JsonValue::String(text))?;
                }
                sink(key, json_builder.finish_value()?)
            }
        }
    }
}

fn parse_column_number(number: &str) -> Result<usize> {
    let index = number.parse().ok().and_then(|number: usize| number.checked_sub(1));
    index.context("with --no-header, --key and --value take column numbers, from 1")
}

fn parse_column_numbers(numbers: &str) -> Result<Vec<usize>> {
    let names = split_names(numbers);
    if names.is_empty() {
        return parse_column_number(numbers).map(|index| vec![index]);
    }
    names.into_iter().map(parse_column_number).collect()
}

/// A column that is called `name` takes precedence over the other meanings of `name`.
fn find_value_columns(header: &Row, width: usize, name: &str) -> Option<Result<ValueColumns>> {
    if let Some(index) = find_column(header, name) {
        return Some(index.map(ValueColumns::Single));
    }
    if name == WHOLE_ROW {
        return Some(list_all_columns(header, width));
    }
    let names = split_names(name);
    let indexes = find_columns(header, names.iter().copied())?;
    let names = names.into_iter().map(|name| Some(name.into()));
    Some(indexes.map(|indexes| ValueColumns::Json(names.zip(indexes).collect())))
}

fn list_all_columns(header: &Row, width: usize) -> Result<ValueColumns> {
    let (mut columns, mut names) = (Vec::new(), BTreeSet::new());
    for (index, name) in header.iter_fields().take(width).enumerate() {
        let name = str::from_utf8(name)?.trim();
        ensure!(
            names.insert(name),
            "several columns are called {name:?}; rename one, or list the others in --value"
        );
        columns.push((Some(name.into()), index));
    }
    Ok(ValueColumns::Json(columns))
}

/// `None` unless there are some `names`, and `header` has them all.
fn find_columns<'a>(
    header: &Row,
    names: impl IntoIterator<Item = &'a str>,
) -> Option<Result<Vec<usize>>> {
    let indexes: Option<Vec<_>> = names.into_iter().map(|name| find_column(header, name)).collect();
    indexes.filter(|indexes| !indexes.is_empty()).map(|indexes| indexes.into_iter().collect())
}

/// The index of the column called `name`, if any: an error if several are.
fn find_column(header: &Row, name: &str) -> Option<Result<usize>> {
    let find_matches = |is_exact: bool| -> Vec<usize> {
        let is_match = |field: &[u8]| {
            if is_exact {
                field == name.as_bytes()
            } else {
                matches_name(&String::from_utf8_lossy(field), name)
            }
        };
        (0..header.count_fields()).filter(|&index| is_match(header.get_field(index))).collect()
    };
    match (&find_matches(true)[..], &find_matches(false)[..]) {
        (_, []) => None,
        (&[only], _) | (_, &[only]) => Some(Ok(only)),
        _ => Some(Err(anyhow!("several columns are called {name:?}"))),
    }
}
