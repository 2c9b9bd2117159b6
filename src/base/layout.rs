//! Descriptions of trees and files, for people to look at. siftdb's own and LevelDB's both use them.

use crate::base::key_range::KeySpan;
use crate::base::value::Value;
use crate::util::allocation::{HeadroomProbe, push_item};
use crate::util::error::Result;

/// A keyspace's tables.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TreeLayout {
    /// The keyspace's name; empty for the default one.
    pub keyspace: String,
    /// Newest first.
    pub runs: Vec<RunLayout>,
}

/// A sorted run.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct RunLayout {
    /// 0 for a fresh flush, and higher for older data.
    pub level: u8,
    /// In key order.
    pub tables: Vec<TableLayout>,
    /// How many deleted ranges it carries.
    pub range_deletions: usize,
}

/// A table, from the outside.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TableLayout {
    /// The file's name.
    pub file: String,
    /// The file's size.
    pub file_bytes: u64,
    /// The first key.
    pub smallest: Value,
    /// The last key.
    pub largest: Value,
    /// Distinct keys. LevelDB does not record them.
    pub keys: Option<u64>,
    /// `none`, `bloom`, `fuse` or `leveldb`.
    pub filter: &'static str,
    /// The filter's size.
    pub filter_bytes: u64,
    /// The share of absent keys that should get past the filter.
    pub predicted_false_positive_rate: f64,
}

/// A byte range of a file: a block, a record, or something within one.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Part {
    /// What it is, such as `data block` or `put`.
    pub kind: &'static str,
    /// Its offset and size, unless it lies within another part.
    pub place: Option<(u64, u64)>,
    /// What it says, by name.
    #[cfg_attr(feature = "serde", serde(serialize_with = "as_map"))]
    pub fields: Vec<(&'static str, Field)>,
    /// The parts within it.
    pub parts: Vec<Part>,
}

/// One thing that a [`Part`] says.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(untagged))]
#[non_exhaustive]
pub enum Field {
    /// A count, size or identifier.
    Number(u64),
    /// A fraction between 0 and 1.
    Rate(f64),
    /// Words of siftdb's own.
    Words(String),
    /// A stored key, value or name.
    Bytes(Value),
}

#[cfg(feature = "serde")]
fn as_map<S: serde::Serializer>(
    fields: &[(&'static str, Field)],
    out: S,
) -> Result<S::Ok, S::Error> {
    out.collect_map(fields.iter().map(|(name, field)| (name, field)))
}

impl Part {
    pub(crate) fn new(kind: &'static str) -> Self {
        Self { kind, place: None, fields: Vec::new(), parts: Vec::new() }
    }

    pub(crate) fn from_deleted_span(span: &KeySpan) -> Self {
        let part = Self::new("delete range").bytes("from", &span.start);
        match &span.end {
            Some(end) => part.bytes("before", end),
            None => part,
        }
    }

    /// Passes each of `parts` to `visit` until that returns false or a part is an error.
    pub(crate) fn visit_all(
        parts: impl IntoIterator<Item = Result<Self>>,
        mut visit: impl FnMut(Self) -> bool,
    ) -> Result<()> {
        for part in parts {
            if !visit(part?) {
                break;
            }
        }
        Ok(())
    }

    pub(crate) fn at(self, range: std::ops::Range<u64>) -> Self {
        Self { place: Some((range.start, range.end - range.start)), ..self }
    }

    pub(crate) fn with_number(self, name: &'static str, number: u64) -> Self {
        self.with(name, Field::Number(number))
    }

    pub(crate) fn with_text(self, name: &'static str, text: impl ToString) -> Self {
        self.with(name, Field::Words(text.to_string()))
    }

    /// [`bytes`](Self::bytes) for a field of unbounded size. Fails if memory runs out.
    pub(crate) fn try_with_bytes(self, name: &'static str, bytes: &[u8]) -> Result<Self> {
        Ok(self.with(name, Field::Bytes(Value::try_copy(bytes)?)))
    }

    /// Appends `parts` to the parts within this one. Fails if memory runs out.
    pub(crate) fn try_with_children(
        mut self,
        parts: impl IntoIterator<Item = Result<Self>>,
    ) -> Result<Self> {
        let mut probe = HeadroomProbe::default();
        for part in parts {
            let part = part?;
            probe.add_bytes(part.estimate_heap_bytes())?;
            push_item(&mut self.parts, part)?;
        }
        Ok(self)
    }

    fn estimate_heap_bytes(&self) -> usize {
        let content_bytes = self.fields.iter().map(|(_, field)| match field {
            Field::Number(_) | Field::Rate(_) => 0,
            Field::Words(text) => text.len(),
            Field::Bytes(bytes) => bytes.len(),
        });
        let child_bytes = self.parts.iter().map(Self::estimate_heap_bytes);
        self.fields.capacity() * size_of::<(&str, Field)>()
            + self.parts.capacity() * size_of::<Self>()
            + content_bytes.chain(child_bytes).sum::<usize>()
    }

    pub(crate) fn bytes(self, name: &'static str, bytes: &[u8]) -> Self {
        self.with(name, Field::Bytes(bytes.into()))
    }

    pub(crate) fn with(mut self, name: &'static str, field: Field) -> Self {
        self.fields.push((name, field));
        self
    }
}
