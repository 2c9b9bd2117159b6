//! The parameters in which a sweep's points can differ. Tables derive their leading columns from
//! them, and charts their axes, series and file names.

use siftdb::lab::LookupMode;

use super::arguments::format_size;
use super::report::Point;
use crate::output::{count, percent};

#[derive(Clone, Copy, PartialEq)]
pub enum Dimension {
    /// The mode, and for gets the share of missing keys.
    Kind,
    Filter,
    Bits,
    Keys,
    ValueSize,
    Seed,
    Compaction,
    SizeRatio,
    Levels,
    BlockSize,
    PrefixFilter,
    PrefixLength,
    RangeLength,
    Lookups,
    Skew,
    CacheSize,
}

use Dimension::*;

impl Dimension {
    pub const ALL: [Self; 16] = [
        Kind,
        Filter,
        Bits,
        Keys,
        ValueSize,
        Seed,
        Compaction,
        SizeRatio,
        Levels,
        BlockSize,
        PrefixFilter,
        PrefixLength,
        RangeLength,
        Lookups,
        Skew,
        CacheSize,
    ];

    pub fn get_name(self) -> &'static str {
        match self {
            Kind => "kind",
            Filter => "filter",
            Bits => "bits per key",
            Keys => "keys",
            ValueSize => "value size",
            Seed => "seed",
            Compaction => "compaction",
            SizeRatio => "size ratio",
            Levels => "levels",
            BlockSize => "block size",
            PrefixFilter => "prefix filter",
            PrefixLength => "prefix length",
            RangeLength => "range length",
            Lookups => "lookups",
            Skew => "skew",
            CacheSize => "cache size",
        }
    }

    /// `None` if the dimension is not numeric, or does not apply to `point`.
    pub fn get_number(self, point: &Point) -> Option<f64> {
        let (parameters, tree) = (&point.parameters, point.tree.parameters);
        let lookups = &parameters.lookups;
        let number = match self {
            Kind | Filter | Compaction | PrefixFilter | Seed => None,
            Bits => return parameters.requested_bits,
            Skew => return Some(lookups.skew),
            Keys => tree.map(|tree| tree.data.key_count),
            ValueSize => tree.map(|tree| tree.data.value_size),
            SizeRatio => parameters.size_ratio.map(usize::from),
            Levels => parameters.requested_levels.map(usize::from),
            BlockSize => tree.map(|tree| tree.tree.block_bytes),
            PrefixLength => {
                (!point.is_get() || parameters.has_prefix_filter()).then_some(lookups.prefix_length)
            }
            RangeLength => (lookups.mode == LookupMode::ShortRange)
                .then_some(lookups.range_length)
                .or(parameters.data.group_size),
            Lookups => (!point.is_replayed).then_some(lookups.count),
            CacheSize => parameters.cache_bytes,
        };
        number.map(|number| number as f64)
    }

    /// `None` if the dimension does not apply to `point`. Distinct values give distinct text.
    pub fn format_value(self, point: &Point) -> Option<String> {
        let tree = point.tree.parameters;
        Some(match self {
            Kind => describe_kind(point),
            Filter => point.tree.get_filter_name().into(),
            Compaction => tree?.merge_policy.get_name().into(),
            PrefixFilter => if tree?.has_prefix_filter() { "on" } else { "off" }.into(),
            Seed => point.parameters.data.seed.to_string(),
            Keys | Lookups => count(self.get_number(point)? as u64),
            ValueSize | BlockSize | CacheSize => format_size(self.get_number(point)? as u64),
            _ => self.get_number(point)?.to_string(),
        })
    }

    /// The value as a phrase that stands on its own.
    pub fn format_label(self, point: &Point) -> Option<String> {
        let (name, value) = (self.get_name(), self.format_value(point)?);
        Some(match self {
            Kind | Compaction => value,
            Filter => point.tree.format_filter(),
            Levels if value == "1" => "1 level".into(),
            Bits | Keys | Lookups | Levels => format!("{value} {name}"),
            _ => format!("{name} {value}"),
        })
    }

    /// Whether two of `points` have different values.
    pub fn is_varied(self, points: &[&Point]) -> bool {
        let mut values = points.iter().filter_map(|point| self.format_value(point));
        values.next().is_some_and(|first| values.any(|value| value != first))
    }
}

fn describe_kind(point: &Point) -> String {
    let lookups = &point.parameters.lookups;
    let missing_share =
        if point.is_replayed { point.measurement.missing_share } else { lookups.missing_share };
    match (lookups.mode, missing_share) {
        (LookupMode::EmptyPrefix, _) => "empty prefixes".into(),
        (LookupMode::ShortRange, _) => "short ranges".into(),
        (_, 1.0) => "missing keys".into(),
        (_, 0.0) => "present keys".into(),
        (_, share) if point.is_replayed => format!("{} missing keys", percent(share)),
        (_, share) => format!("{}% missing keys", (share * 1e12).round() / 1e10),
    }
}
