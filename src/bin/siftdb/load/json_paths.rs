//! Finding fields of a JSON object by paths such as `user.id`, without parsing the other fields.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer as _};
use serde_json::value::RawValue;
use smallvec::SmallVec;

use super::matches_name;

pub const EXPECTED_OBJECT: &str = "expected one JSON object on each line";

/// A JSON string, borrowed from the line unless it has escapes.
#[derive(Deserialize)]
pub struct JsonString<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub json: &'a str,
    /// Whether its name is the path followed by `_hex`.
    pub is_hex: bool,
}

/// Whether a field such as `key_hex` can stand for `key`.
#[derive(Clone, Copy, PartialEq)]
pub enum HexForm {
    Accepted,
    Ignored,
}

/// Paths that are looked up together, in one pass over an object.
pub struct PathSet {
    /// For each path: itself, its `_hex` form, and its text before each dot, longest first.
    names: Vec<String>,
    /// The end of each path's names.
    path_ends: Vec<usize>,
    /// For each name that precedes a dot, the rest of its path.
    nested_paths: Vec<OnceCell<Self>>,
}

impl PathSet {
    pub fn new<'p>(paths: impl IntoIterator<Item = &'p str>) -> Self {
        let (mut names, mut path_ends) = (Vec::new(), Vec::new());
        for path in paths {
            names.extend([path.into(), format!("{path}_hex")]);
            // A list of paths is only ever the name of one field.
            let dots = path.rmatch_indices('.').filter(|_| !path.contains(','));
            names.extend(dots.map(|(index, _)| path[..index].to_string()));
            path_ends.push(names.len());
        }
        let nested_paths = names.iter().map(|_| OnceCell::new()).collect();
        Self { names, path_ends, nested_paths }
    }

    /// Validates `object`, and finds the fields that each path could refer to.
    pub fn search_object<'a>(&self, object: &'a [u8]) -> serde_json::Result<PathMatches<'_, 'a>> {
        let mut parser = serde_json::Deserializer::from_slice(object);
        let matches = parser.deserialize_map(ObjectVisitor(&self.names))?;
        parser.end().map(|()| PathMatches { paths: self, matches })
    }
}

pub struct PathMatches<'p, 'a> {
    paths: &'p PathSet,
    matches: AllMatches<'a>,
}

impl<'a> PathMatches<'_, 'a> {
    /// A field whose name is the whole path takes precedence over a nested one.
    pub fn find_field(&self, path_index: usize, hex_form: HexForm) -> Result<Option<Field<'a>>> {
        let PathSet { names, path_ends, nested_paths } = self.paths;
        let start = path_index.checked_sub(1).map_or(0, |previous| path_ends[previous]);
        let path = &names[start];
        let get_json = |index: usize| {
            let Matches { json, is_ambiguous, .. } = self.matches[index];
            ensure!(
                !is_ambiguous,
                "several fields are called {:?}; keep one of them",
                names[index]
            );
            Ok(json)
        };
        let hex_json = if hex_form == HexForm::Accepted { get_json(start + 1)? } else { None };
        match (get_json(start)?, hex_json) {
            (Some(_), Some(_)) => bail!("there is both a {path:?} and a \"{path}_hex\"; keep one"),
            (Some(json), None) => return Ok(Some(Field { json, is_hex: false })),
            (None, Some(json)) => return Ok(Some(Field { json, is_hex: true })),
            (None, None) => {}
        }
        for index in start + 2..path_ends[path_index] {
            if let Some(json) = get_json(index)?.filter(|json| json.starts_with('{')) {
                let rest = nested_paths[index]
                    .get_or_init(|| PathSet::new([&path[names[index].len() + 1..]]));
                let nested = rest.search_object(json.as_bytes()).map_err(describe_error)?;
                if let Some(field) = nested.find_field(0, hex_form)? {
                    return Ok(Some(field));
                }
            }
        }
        Ok(None)
    }
}

/// The fields of one object that match one name.
#[derive(Clone, Copy, Default)]
struct Matches<'a> {
    json: Option<&'a str>,
    /// An exact match takes precedence over those that differ in letter case or padding.
    is_exact: bool,
    is_ambiguous: bool,
}

type AllMatches<'a> = SmallVec<Matches<'a>, 8>;

/// Retains only the matches of its names, so that other fields take no memory.
struct ObjectVisitor<'n>(&'n [String]);

impl<'de> Visitor<'de> for ObjectVisitor<'_> {
    type Value = AllMatches<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut all_matches =
            self.0.iter().map(|_| Matches::default()).collect::<AllMatches<'de>>();
        while let Some((JsonString(field_name), json)) = object.next_entry::<_, &RawValue>()? {
            for (name, matches) in self.0.iter().zip(all_matches.iter_mut()) {
                let is_exact = field_name == **name;
                if is_exact || (!matches.is_exact && matches_name(&field_name, name)) {
                    let is_ambiguous = matches.json.is_some() && matches.is_exact == is_exact;
                    *matches = Matches { json: Some(json.get()), is_exact, is_ambiguous };
                }
            }
        }
        Ok(all_matches)
    }
}

pub fn describe_error(error: serde_json::Error) -> anyhow::Error {
    let column = error.column();
    let cause = error.to_string().replace(&format!(" at line 1 column {column}"), "");
    anyhow!("{EXPECTED_OBJECT}, but at column {column}: {cause}")
}
