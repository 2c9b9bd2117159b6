//! Keys and values that are made of several fields.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use siftdb::{MAX_KEY_BYTES, MAX_VALUE_BYTES};

use crate::input::reserve_bytes;
use crate::output::quoted;

/// Joins fields with a separator, such that different fields never give the same key.
pub struct KeyBuilder<'a> {
    separator: &'a [u8],
    key: Vec<u8>,
}

impl<'a> KeyBuilder<'a> {
    /// `separator` is not empty.
    pub fn new(separator: &'a [u8]) -> Self {
        Self { separator, key: Vec::new() }
    }

    pub fn join_fields(
        &mut self,
        fields: impl Iterator<Item = Result<impl AsRef<[u8]>>>,
    ) -> Result<&[u8]> {
        self.key.clear();
        let mut is_blank = true;
        for field in fields {
            let (field, start) = (field?, self.key.len());
            let field = field.as_ref();
            ensure!(
                start + field.len() <= MAX_KEY_BYTES,
                "the key is longer than the limit of {MAX_KEY_BYTES} bytes"
            );
            is_blank &= field.is_empty();
            self.key.extend_from_slice(field);
            self.key.extend_from_slice(self.separator);
            // This also rejects a field whose end forms a separator with the start of the real one.
            ensure!(
                memchr::memmem::find(&self.key[start..], self.separator) == Some(field.len()),
                "the key field {} contains or overlaps the separator {}; choose another with --key-separator",
                quoted(field),
                quoted(self.separator)
            );
        }
        ensure!(!is_blank, "the key is blank");
        Ok(&self.key[..self.key.len() - self.separator.len()])
    }
}

/// Writes one JSON object or array, within the limit for a value.
#[derive(Default)]
pub struct JsonBuilder {
    json: Vec<u8>,
    has_member: bool,
}

/// The value of a member.
pub enum JsonValue<'a> {
    String(&'a str),
    Encoded(&'a str),
}

impl JsonBuilder {
    /// `bracket` opens an object or an array.
    pub fn start_value(&mut self, bracket: u8) -> Result<()> {
        self.json.clear();
        self.has_member = false;
        Ok(self.write_all(&[bracket])?)
    }

    /// The members of an object have a `name`, and those of an array have none.
    pub fn add_member(&mut self, name: Option<&str>, value: JsonValue<'_>) -> Result<()> {
        if std::mem::replace(&mut self.has_member, true) {
            self.write_all(b",")?;
        }
        if let Some(name) = name {
            serde_json::to_writer(&mut *self, name)?;
            self.write_all(b":")?;
        }
        match value {
            JsonValue::String(text) => serde_json::to_writer(self, text)?,
            JsonValue::Encoded(json) => self.write_all(json.as_bytes())?,
        }
        Ok(())
    }

    pub fn finish_value(&mut self) -> Result<&[u8]> {
        self.write_all(if self.json.starts_with(b"{") { b"}" } else { b"]" })?;
        Ok(&self.json)
    }
}

impl Write for JsonBuilder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.json.len() + bytes.len() > MAX_VALUE_BYTES {
            let message =
                format!("as JSON, the value is over the limit of {MAX_VALUE_BYTES} bytes");
            return Err(io::Error::other(message));
        }
        reserve_bytes(&mut self.json, bytes.len(), MAX_VALUE_BYTES).map_err(io::Error::other)?;
        self.json.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
