//! The options of `siftdb read-amp`, and the checks that need no input file.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use siftdb::lab::LookupConfig;

use crate::input::between;

const TREE_OPTIONS: [&str; 12] = [
    "keys",
    "keys_from",
    "value_size",
    "bits_per_key",
    "filter",
    "prefix_filter",
    "compaction",
    "size_ratio",
    "levels",
    "block_size",
    "sweep",
    "dir",
];

/// Measure what filters save: the same tree under each filter, and what lookups cost on it
///
/// Options that show `,...` take a comma-separated list, and every combination is measured.
#[derive(clap::Args)]
pub struct ReadAmp {
    /// How many 16-byte keys to generate, up to 200 million
    #[arg(long, help_heading = "Data", value_name = "N,...", value_delimiter = ',', default_value = "1000000", value_parser = between(2, 200_000_000))]
    pub(super) keys: Vec<usize>,
    /// Take the keys from a file, one on each line (`-` for standard input)
    #[arg(long, help_heading = "Data", value_name = "FILE", conflicts_with = "keys")]
    pub(super) keys_from: Option<PathBuf>,
    /// The size of each value
    #[arg(long, help_heading = "Data", value_name = "SIZE,...", value_delimiter = ',', default_value = "100", value_parser = |text: &str| parse_size(text, 0, 1 << 30))]
    pub(super) value_size: Vec<usize>,
    /// Determines the keys, their order and the lookups
    #[arg(
        long,
        help_heading = "Data",
        value_name = "N,...",
        value_delimiter = ',',
        default_value = "1"
    )]
    pub(super) seed: Vec<u64>,
    /// Measure this database as it is, read-only, and recommend a filter setting for it
    #[arg(long, help_heading = "Data", value_name = "DIR", conflicts_with_all = TREE_OPTIONS)]
    pub(super) db: Option<PathBuf>,
    /// With --db: this keyspace instead of the default one
    #[arg(long, help_heading = "Data", value_name = "NAME")]
    pub(super) keyspace: Option<String>,
    /// The lines of --keys-from and --lookups-from are in hexadecimal
    #[arg(long, help_heading = "Data")]
    pub(super) hex: bool,

    /// The filters to compare. optimal is the Monkey paper's allocation, for --size-ratio or --levels [default: all that apply, or bloom if no mode is get]
    #[arg(long, help_heading = "Tree", value_name = "NAME,...", value_delimiter = ',', value_parser = FilterPolicyParser)]
    pub(super) filter: Vec<FilterPolicy>,
    /// The filters' sizes, each 1 to 64. leveldb rounds them; fuse takes 8-bit fingerprints up to 12, and 16-bit ones above [default: 10]
    #[arg(long, help_heading = "Tree", value_name = "BITS,...", value_delimiter = ',', value_parser = |text: &str| parse_number(text, 1.0, 64.0))]
    pub(super) bits_per_key: Vec<f64>,
    /// Whether the tables have prefix filters [default: off,on with a scan mode, or else off]
    #[arg(long, help_heading = "Tree", value_name = "STATE,...", value_delimiter = ',')]
    pub(super) prefix_filter: Vec<Toggle>,
    /// The merge policies to compare [default: tiered]
    #[arg(long, help_heading = "Tree", value_name = "NAME,...", value_delimiter = ',')]
    pub(super) compaction: Vec<MergePolicy>,
    /// Build full trees by whole-level merges, with this ratio between levels: 2 to 100, or to 12 if tiered [default with --levels: 4]
    #[arg(long, help_heading = "Tree", value_name = "RATIO,...", value_delimiter = ',', value_parser = clap::value_parser!(u8).range(2..=100))]
    pub(super) size_ratio: Vec<u8>,
    /// Build full trees with this many levels [default with --size-ratio: as many as take about 100 flushes]
    #[arg(long, help_heading = "Tree", value_name = "N,...", value_delimiter = ',', value_parser = clap::value_parser!(u8).range(1..=14))]
    pub(super) levels: Vec<u8>,
    /// The size of a data block, from 64 bytes to 64KiB [default: 1KiB]
    #[arg(long, help_heading = "Tree", value_name = "SIZE,...", value_delimiter = ',', value_parser = |text: &str| parse_size(text, 64, 64 << 10))]
    pub(super) block_size: Vec<usize>,
    /// Where those lists are not given, take 2 to 16 bits, both merge policies, and 100%, 50% and 0% missing
    #[arg(long, help_heading = "Tree")]
    pub(super) sweep: bool,
    /// Where to build the trees, in a subdirectory that is removed afterwards [default: the system's temporary directory]
    #[arg(long, help_heading = "Tree")]
    pub(super) dir: Option<PathBuf>,

    /// The kinds of lookup
    #[arg(
        long,
        help_heading = "Lookups",
        value_name = "NAME,...",
        value_delimiter = ',',
        default_value = "get"
    )]
    pub(super) mode: Vec<Mode>,
    /// The shares of the gets that are of missing keys, as in 0.5 or 50% [default: 1,0]
    #[arg(long, help_heading = "Lookups", value_name = "SHARE,...", value_delimiter = ',', value_parser = parse_share)]
    pub(super) missing: Vec<f64>,
    /// The exponent of Zipf's law for the keys' popularity, from 0 (uniform) to 3 [default: 0]
    #[arg(long, help_heading = "Lookups", value_name = "EXPONENT,...", value_delimiter = ',', allow_negative_numbers = true, value_parser = |text: &str| parse_number(text, 0.0, LookupConfig::MAX_SKEW))]
    pub(super) skew: Vec<f64>,
    /// The length of the prefixes that are scanned and that prefix filters hold [default: 8]
    #[arg(long, help_heading = "Lookups", value_name = "BYTES,...", value_delimiter = ',', value_parser = between(1, siftdb::MAX_KEY_BYTES as u64))]
    pub(super) prefix_length: Vec<usize>,
    /// The most entries in a short range, up to 1000. With a scan mode, this many generated keys share their first 8 bytes [default: 4]
    #[arg(long, help_heading = "Lookups", value_name = "N,...", value_delimiter = ',', value_parser = between(1, 1000))]
    pub(super) range_length: Vec<usize>,
    /// Lookups for each measurement [default: 200000, or 5000 with --cold]
    #[arg(long, help_heading = "Lookups", value_name = "N,...", value_delimiter = ',', value_parser = between(1, 100_000_000))]
    pub(super) lookups: Vec<usize>,
    /// Get the keys in this file instead, one on each line, in their order and with their repeats
    #[arg(long, help_heading = "Lookups", value_name = "FILE", conflicts_with_all = ["lookups", "missing", "mode", "skew"])]
    pub(super) lookups_from: Option<PathBuf>,
    /// Read through a block cache of this size, up to 64GiB, instead of mapping the tables
    #[arg(long, help_heading = "Lookups", value_name = "SIZE,...", value_delimiter = ',', value_parser = |text: &str| parse_size(text, 0, 64 << 30))]
    pub(super) cache_size: Vec<usize>,
    /// Bypass the page cache, so that every block read goes to the disk
    #[arg(long, help_heading = "Lookups")]
    pub(super) cold: bool,

    /// Print JSON
    #[arg(long, help_heading = "Output")]
    pub(super) json: bool,
    /// Print CSV, a row for each point
    #[arg(long, help_heading = "Output", conflicts_with = "json")]
    pub(super) csv: bool,
    /// Also write a page of charts. If no option gives them an x-axis, it sweeps the bits per key
    #[arg(long, help_heading = "Output", value_name = "FILE")]
    pub(super) html: Option<PathBuf>,
    /// Also write each of those charts as a file in this directory
    #[arg(long, help_heading = "Output", value_name = "DIR")]
    pub(super) svg: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum FilterPolicy {
    None,
    Leveldb,
    Bloom,
    Monkey,
    Fuse,
    Optimal,
}

/// Parses a filter's name. For the `NAME:BITS` form of the report's rows and of the other commands,
/// its error points to `--bits-per-key`.
#[derive(Clone)]
struct FilterPolicyParser;

impl TypedValueParser for FilterPolicyParser {
    type Value = FilterPolicy;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<FilterPolicy, clap::Error> {
        if let Some((name, bits)) = value.to_str().and_then(|text| text.split_once(':'))
            && FilterPolicy::from_str(name, false).is_ok()
        {
            let message =
                format!("the size is a separate option; use --filter {name} --bits-per-key {bits}");
            let reject_value = move |_: &str| Err::<FilterPolicy, _>(message.clone());
            return reject_value.parse_ref(command, argument, value);
        }
        EnumValueParser::new().parse_ref(command, argument, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(
            FilterPolicy::value_variants().iter().filter_map(ValueEnum::to_possible_value),
        ))
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum MergePolicy {
    Tiered,
    Leveled,
}

impl MergePolicy {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Tiered => "tiered",
            Self::Leveled => "leveled",
        }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Mode {
    Get,
    EmptyPrefix,
    ShortRange,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Toggle {
    Off,
    On,
}

fn parse_number(text: &str, min: f64, max: f64) -> Result<f64> {
    let number = text.trim().parse().ok().filter(|number| (min..=max).contains(number));
    number.map(f64::abs).with_context(|| format!("expected {min} to {max}"))
}

fn parse_share(text: &str) -> Result<f64> {
    let share = match text.trim().strip_suffix('%') {
        Some(percentage) => parse_number(percentage, 0.0, 100.0).map(|number| number / 100.0),
        None => parse_number(text, 0.0, 1.0),
    };
    share.ok().context("expected 0 to 1, or 0% to 100%")
}

fn parse_size(text: &str, min_bytes: u64, max_bytes: u64) -> Result<usize> {
    let bytes = parse_size::parse_size(text.trim()).ok();
    let bytes = bytes.filter(|bytes| (min_bytes..=max_bytes).contains(bytes));
    bytes.and_then(|bytes| bytes.try_into().ok()).with_context(|| {
        format!("expected a size from {} to {}", format_size(min_bytes), format_size(max_bytes))
    })
}

/// Exact, in the largest unit that divides `bytes`, as the options take it.
pub fn format_size(bytes: u64) -> String {
    let units = [
        (1 << 30, "GiB"),
        (1_000_000_000, "GB"),
        (1 << 20, "MiB"),
        (1_000_000, "MB"),
        (1 << 10, "KiB"),
    ];
    let unit = units.into_iter().find(|&(unit, _)| bytes > 0 && bytes.is_multiple_of(unit));
    unit.map_or(format!("{bytes}B"), |(unit, name)| format!("{}{name}", bytes / unit))
}

impl ReadAmp {
    pub(super) fn has_scan_mode(&self) -> bool {
        self.mode.iter().any(|&mode| mode != Mode::Get)
    }

    pub(super) fn has_full_trees(&self) -> bool {
        !self.size_ratio.is_empty() || !self.levels.is_empty()
    }

    /// Rejects options that would have no effect, or that would overwrite an input.
    pub(super) fn validate(&self) -> Result<()> {
        ensure!(self.db.is_some() || self.keyspace.is_none(), "--keyspace needs --db");
        ensure!(
            self.missing.is_empty() || self.mode.contains(&Mode::Get),
            "--missing needs --mode get"
        );
        ensure!(
            self.range_length.is_empty() || self.has_scan_mode(),
            "--range-length needs --mode short-range or empty-prefix"
        );
        ensure!(
            self.prefix_length.is_empty()
                || self.has_scan_mode()
                || self.prefix_filter.contains(&Toggle::On),
            "--prefix-length needs --mode empty-prefix or short-range, or --prefix-filter on"
        );
        ensure!(
            self.has_full_trees() || !self.filter.contains(&FilterPolicy::Optimal),
            "--filter optimal needs --size-ratio or --levels, which fix the runs' sizes in advance"
        );
        let inputs = [&self.keys_from, &self.lookups_from].map(|path| path.as_deref());
        ensure!(inputs != [Some(Path::new("-")); 2], "only one file can be standard input");
        ensure!(!self.hex || inputs != [None; 2], "--hex is for --keys-from and --lookups-from");
        let canonicalize = |path: Option<&Path>| path?.canonicalize().ok();
        // A new file must not get the name of a table or a WAL either.
        let locate_new_file = |path: &Path| {
            let path = std::path::absolute(path).ok()?;
            Some(canonicalize(path.parent())?.join(path.file_name()?))
        };
        let page = self.html.as_deref();
        if let Some(page) = canonicalize(page).or_else(|| locate_new_file(page?)) {
            let is_in_database = canonicalize(self.db.as_deref())
                .is_some_and(|directory| page.parent() == Some(&directory));
            ensure!(
                !is_in_database || page.extension().is_some_and(|extension| extension == "html"),
                "--html {} could be a file of the database that is being read; end its name in .html",
                page.display()
            );
            ensure!(
                !inputs.map(canonicalize).contains(&Some(page)),
                "--html names a file that is being read"
            );
        }
        Ok(())
    }
}
