//! `siftdb explain`

mod scan;

use std::ffi::OsString;
use std::io::Write;

use anyhow::Result;
use siftdb::inspect::{ExplainOptions, Explanation, Finding, ProbedBit, Step};

use crate::database::ReadArgs;
use crate::entry::parse_bytes;
use crate::output::{Stdout, counted, print_json, print_with, quoted};
use crate::scan::RangeArgs;

/// Trace one real get or scan: each table, filter probe and block read
///
/// With a KEY it traces a get, in a siftdb or LevelDB directory. With any of --prefix, --from, --to,
/// --reverse and --limit it traces a scan of a siftdb directory.
#[derive(clap::Args)]
pub struct Explain {
    #[command(flatten)]
    database: ReadArgs,
    /// The key to get
    #[arg(
        allow_negative_numbers = true,
        required_unless_present = "RangeArgs",
        conflicts_with = "RangeArgs"
    )]
    key: Option<OsString>,
    #[command(flatten)]
    range: RangeArgs,
    /// Take the key, --prefix, --from and --to in hexadecimal
    #[arg(long)]
    hex: bool,
    /// Print JSON, with every skipped table's range
    #[arg(long)]
    json: bool,
}

impl Explain {
    pub fn run(self) -> Result<()> {
        let Some(key) = &self.key else { return self.explain_scan() };
        let key = parse_bytes(key, self.hex)?;
        let explanation = match self.database.leveldb()? {
            Some(leveldb) => leveldb.explain(key)?,
            None => self.database.open()?.1.explain(key)?,
        };
        if self.json {
            print_json(&explanation)
        } else {
            print_with(|out| print_explanation(out, &explanation))
        }
    }

    fn explain_scan(&self) -> Result<()> {
        let bounds = self.range.parse_bounds(self.hex)?;
        let mut options = ExplainOptions::default().reverse(self.range.reverse);
        if let Some(limit) = self.range.limit {
            options = options.limit(limit as u64);
        }
        let explanation = self.database.open()?.1.explain_range(bounds, options)?;
        if self.json {
            print_json(&explanation)
        } else {
            print_with(|out| scan::print_explanation(out, &explanation))
        }
    }
}

fn print_explanation(out: &mut Stdout, explanation: &Explanation) -> Result<()> {
    let Explanation { steps, value, cost, .. } = explanation;
    let are_skipped_in_same_level = |a: &Step, b: &Step| {
        get_skipped_table(a).zip(get_skipped_table(b)).is_some_and(|(a, b)| a.0 == b.0)
    };
    for group in steps.chunk_by(are_skipped_in_same_level) {
        match &group.iter().filter_map(get_skipped_table).collect::<Vec<_>>()[..] {
            [] | [_] => writeln!(out, "{}", describe_step(&group[0]))?,
            tables => {
                for line in tables.chunks(5) {
                    let files: Vec<_> = line.iter().map(|(_, file)| *file).collect();
                    writeln!(
                        out,
                        "level {}   {}: skipped by key range",
                        line[0].0,
                        files.join(" ")
                    )?;
                }
            }
        }
    }
    writeln!(out, "answer    {}", value.as_ref().map_or("no value".into(), |value| quoted(value)))?;
    Ok(writeln!(
        out,
        "cost      {} probed, {} probed, {}, {} read, {}{}",
        counted(cost.runs_probed, "run"),
        counted(cost.filters_probed, "filter"),
        counted(cost.false_positives, "false positive"),
        counted(cost.blocks_read, "block"),
        counted(cost.bytes_read, "byte"),
        describe_blob_cost(cost),
    )?)
}

/// The end of a cost line, which is empty unless a value was read from a blob file.
fn describe_blob_cost(cost: &siftdb::ReadStats) -> String {
    match cost.blobs_read {
        0 => String::new(),
        read_count => format!(
            "; {} read, {}",
            counted(read_count, "blob value"),
            counted(cost.blob_bytes_read, "byte")
        ),
    }
}

/// The level and file of a table that its key range ruled out.
fn get_skipped_table(step: &Step) -> Option<(u8, &str)> {
    match step {
        Step::Table { file, level, is_in_range: false, .. } => Some((*level, file)),
        _ => None,
    }
}

fn describe_step(step: &Step) -> String {
    match step {
        Step::Memtable { found } => format!("memtable  {}", describe_finding(*found)),
        Step::Table { file, level, smallest, largest, is_in_range } => {
            let (smallest, largest) = (quoted(smallest), quoted(largest));
            let result = if *is_in_range { "in range" } else { "skipped by key range" };
            format!("level {level}   {file}: {result}, {smallest} to {largest}")
        }
        Step::Filter { bits, may_contain } => {
            format!("  filter  {}", describe_probe(bits, *may_contain))
        }
        Step::FuseFilter { slots, fingerprint, may_contain } => {
            let stored = slots.iter().fold(0, |xor, slot| xor ^ slot.value);
            let slots =
                slots.map(|slot| format!("{}={:#04x}", slot.position, slot.value)).join(" ");
            let result = if *may_contain { "maybe" } else { "absent" };
            format!(
                "  filter  slots {slots}, XOR {stored:#04x}, fingerprint {fingerprint:#04x}: {result}"
            )
        }
        Step::Block { offset, size, is_cached } => {
            format!("  read    {}", describe_block(*offset, *size, *is_cached))
        }
        Step::Searched { is_false_positive: true, .. } => {
            "  search  nothing: a FALSE POSITIVE".into()
        }
        Step::Searched { found, .. } => format!("  search  {}", describe_finding(*found)),
        Step::Blob { file, offset, size, is_cached } => {
            let source = if *is_cached { ", from the cache" } else { "" };
            format!("  value   {file}: {size} bytes at offset {offset}{source}")
        }
        Step::RangeDeleted => "  but     a range deletion hides it".into(),
        other => format!("{other:?}"),
    }
}

fn describe_probe(bits: &[ProbedBit], may_contain: bool) -> String {
    let bits: Vec<_> =
        bits.iter().map(|bit| format!("{}={}", bit.position, u8::from(bit.is_set))).collect();
    format!("bits {}: {}", bits.join(" "), if may_contain { "maybe" } else { "absent" })
}

fn describe_block(offset: u64, size: u64, is_cached: bool) -> String {
    let cached = if is_cached { ", cached" } else { "" };
    format!("the block at offset {offset}, {}{cached}", counted(size, "byte"))
}

fn describe_finding(found: Finding) -> &'static str {
    match found {
        Finding::Value => "found a value",
        Finding::Tombstone => "found a tombstone",
        _ => "nothing",
    }
}
