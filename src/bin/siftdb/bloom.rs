//! `siftdb bloom`

use std::collections::HashSet;
use std::io::Write;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use siftdb::sketch::{BloomFilter, BloomShape};

use crate::output::{count, percent, print_json, print_with, progress_bar, rounded, size};

const MAX_MEASURED_ITEMS: u64 = 1_000_000_000;
const MAX_MEASURED_BITS: u64 = 1 << 35;
/// A hash set for more items than this is not built, for the memory that it would take.
const MAX_HASH_SET_ITEMS: u64 = 100_000_000;

/// Size a Bloom filter: give two of --items, --bits and --rate, and get the third
#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Bloom {
    /// How many items it holds (n)
    #[arg(short = 'n', long, value_parser = parse_count)]
    items: Option<u64>,
    /// Its size in bits (m)
    #[arg(short = 'm', long, value_parser = parse_count)]
    bits: Option<u64>,
    /// Its false-positive rate, as 0.01 or 1%
    #[arg(short = 'p', long, value_parser = parse_rate)]
    rate: Option<f64>,
    /// The number of hashes (k) [default: the best]
    #[arg(short = 'k', long)]
    hashes: Option<u32>,
    /// Also build the filter and measure it, for up to a billion items and 4 GiB
    #[arg(long)]
    measure: bool,
    /// How many absent items --measure probes
    #[arg(long, value_name = "N", default_value = "500000", value_parser = parse_count, requires = "measure")]
    lookups: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Takes `1000000`, `1,000,000`, `1_000_000` and `1e6`.
fn parse_count(text: &str) -> Result<u64> {
    ensure!(text.split(',').skip(1).all(|group| group.len() == 3), "commas must group thousands");
    let number: f64 = text.replace([',', '_'], "").parse()?;
    ensure!(
        number.fract() == 0.0 && (1.0..=1e15).contains(&number),
        "expected a whole number from 1 to 1e15"
    );
    Ok(number as u64)
}

fn parse_rate(text: &str) -> Result<f64> {
    let rate = match text.strip_suffix('%') {
        Some(percentage) => percentage.trim().parse::<f64>()? / 100.0,
        None => text.parse()?,
    };
    ensure!(
        rate > 0.0 && rate < 1.0,
        "expected a fraction between 0 and 1, or a percentage such as 1%"
    );
    Ok(rate)
}

#[derive(Serialize)]
struct Report {
    items: u64,
    bits: u64,
    bytes: u64,
    bits_per_item: f64,
    hashes: u32,
    fill_ratio: f64,
    false_positive_rate: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    measured: Option<Measured>,
}

#[derive(Serialize)]
struct Measured {
    lookups: u64,
    false_positives: u64,
    false_negatives: u64,
    false_positive_rate: f64,
    fill_ratio: f64,
    /// The least that a `HashSet` of the same eight-byte items takes.
    hash_set_bytes: Option<u64>,
}

impl Bloom {
    pub fn run(self) -> Result<()> {
        let (items, shape) = self.solve_shape()?;
        let report = Report {
            items,
            bits: shape.bits(),
            bytes: shape.bits().div_ceil(8),
            bits_per_item: shape.bits() as f64 / items as f64,
            hashes: shape.hashes(),
            fill_ratio: shape.predicted_fill(items),
            false_positive_rate: shape.predicted_rate(items),
            measured: self
                .measure
                .then(|| measure_filter(items, shape, self.lookups))
                .transpose()?,
        };
        if self.json { print_json(&report) } else { report.print() }
    }

    fn solve_shape(&self) -> Result<(u64, BloomShape)> {
        let choose_hash_count =
            |rate| self.hashes.map_or_else(|| BloomShape::hashes_for_rate(rate), Ok);
        Ok(match (self.items, self.bits, self.rate) {
            (Some(items), None, Some(rate)) => {
                (items, BloomShape::for_rate_with_hashes(items, rate, choose_hash_count(rate)?)?)
            }
            (Some(items), Some(bits), None) => match self.hashes {
                Some(hashes) => (items, BloomShape::new(bits, hashes)?),
                None => (items, BloomShape::for_bits(items, bits)?),
            },
            (None, Some(bits), Some(rate)) => {
                let shape = BloomShape::new(bits, choose_hash_count(rate)?)?;
                let items = shape.capacity(rate)?;
                ensure!(items > 0, "{bits} bits cannot hold even one item at that rate");
                (items, shape)
            }
            _ => bail!("give exactly two of --items, --bits and --rate"),
        })
    }
}

fn measure_filter(items: u64, shape: BloomShape, lookups: u64) -> Result<Measured> {
    ensure!(
        items.max(lookups) <= MAX_MEASURED_ITEMS && shape.bits() <= MAX_MEASURED_BITS,
        "--measure takes up to a billion items and lookups, and 4 GiB"
    );
    let bar = progress_bar(Some(2 * items + lookups))?;
    let generate_items = |numbers: std::ops::Range<u64>| {
        numbers
            .inspect(|n| {
                if n % (1 << 16) == 0 {
                    bar.inc(1 << 16)
                }
            })
            .map(u64::to_le_bytes)
    };
    let mut filter = BloomFilter::with_shape(shape)?;
    generate_items(0..items).for_each(|item| _ = filter.insert(item));
    let false_negatives =
        generate_items(0..items).filter(|item| !filter.contains(item)).count() as u64;
    let false_positives =
        generate_items(items..items + lookups).filter(|item| filter.contains(item)).count() as u64;
    Ok(Measured {
        lookups,
        false_positives,
        false_negatives,
        false_positive_rate: false_positives as f64 / lookups as f64,
        fill_ratio: filter.fill_ratio(),
        hash_set_bytes: measure_hash_set_bytes(items),
    })
}

/// The size of a `HashSet` of `item_count` eight-byte items, or `None` if it cannot be allocated.
fn measure_hash_set_bytes(item_count: u64) -> Option<u64> {
    let mut set = HashSet::<[u8; 8]>::new();
    let is_allocated =
        item_count <= MAX_HASH_SET_ITEMS && set.try_reserve(item_count as usize).is_ok();
    // Each bucket has a control byte beside its item.
    is_allocated.then(|| set.capacity() as u64 * 9)
}

impl Report {
    fn print(&self) -> Result<()> {
        print_with(|out| {
            let (bits, per_item) = (count(self.bits), rounded(self.bits_per_item));
            writeln!(out, "items            {}", count(self.items))?;
            writeln!(out, "bits             {bits} ({}, {per_item} per item)", size(self.bytes))?;
            writeln!(out, "hashes           {}", self.hashes)?;
            let (fill, rate) = (percent(self.fill_ratio), percent(self.false_positive_rate));
            let Some(measured) = &self.measured else {
                return Ok(writeln!(out, "bits set         {fill}\nfalse positives  {rate}")?);
            };
            writeln!(
                out,
                "bits set         {fill} by the formula, {} measured",
                percent(measured.fill_ratio)
            )?;
            let p = self.false_positive_rate;
            writeln!(
                out,
                "false positives  {rate} by the formula, {} measured ({} of {}; sampling error {})",
                percent(measured.false_positive_rate),
                count(measured.false_positives),
                count(measured.lookups),
                percent((p * (1.0 - p) / measured.lookups as f64).sqrt()),
            )?;
            writeln!(out, "false negatives  {}", count(measured.false_negatives))?;
            if let Some(bytes) = measured.hash_set_bytes {
                writeln!(
                    out,
                    "a HashSet        at least {} for the same 8-byte items",
                    size(bytes)
                )?;
            }
            Ok(())
        })
    }
}
