//! A list of keys: one on each line, with an empty value.

use std::io::BufRead;

use anyhow::{Result, ensure};
use siftdb::MAX_KEY_BYTES;

use super::{Sink, reject_byte_order_mark};
use crate::input::for_each_line;

pub fn read_entries(text: impl BufRead, sink: &mut Sink<'_>) -> Result<()> {
    for_each_line(
        text,
        MAX_KEY_BYTES,
        |_| Ok(()),
        |line| {
            if line.trim_ascii().is_empty() {
                return Ok(());
            }
            reject_byte_order_mark(line)?;
            ensure!(
                !line.contains(&b'\t'),
                "the line has a tab, so it has several columns; pass --format tsv, with --no-value for keys alone"
            );
            sink(line, &[])
        },
    )
}
