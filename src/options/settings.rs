//! The settings that a database stores: filter, prefix extractor, compression, compaction and
//! blob size.

use std::fmt;

use super::prefix_extractor::PrefixExtractor;
use crate::sketch::{BinaryFuseFilter, MIN_SLOTS_PER_ITEM};
use crate::util::coding::{Decoder, Encoder};
use crate::util::error::{Decoded, Error, Malformed, Result, require};

/// The filter that new tables embed. Each table records its own, so this can change at any open.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum Filter {
    /// No filter: a get reads a block from every table whose key range holds the key.
    None,
    /// See [`Filter::bloom`].
    Bloom(f64),
    /// See [`Filter::monkey`].
    Monkey(f64),
    /// See [`Filter::leveldb`].
    LevelDb(u32),
    /// See [`Filter::binary_fuse`].
    #[cfg_attr(feature = "serde", serde(rename = "fuse"))]
    BinaryFuse(u32),
}

impl Filter {
    /// A Bloom filter with all of a key's probes in one cache line, at 1 to 64 bits per key.
    /// Ten bits give about 1% false positives.
    pub const fn bloom(bits_per_key: f64) -> Self {
        Self::Bloom(bits_per_key)
    }

    /// The [`bloom`](Filter::bloom) filter at 1 to 64 bits per key, with extra bits for small runs,
    /// whose false positives are the cheapest to remove. A tree of several runs wastes fewer reads
    /// than with equal bits in the same memory.
    ///
    /// Every table gets at least `bits_per_key`, so no run has more false positives than under
    /// `bloom`, and a single run is identical. The extra bits are limited to 3% of the keyspace's
    /// filter memory, apart from each filter's rounding up to 64 bytes. That limit is applied when
    /// a table is written: if most keys are then removed, the remaining small runs keep their
    /// bits until they are compacted.
    pub const fn monkey(bits_per_key: f64) -> Self {
        Self::Monkey(bits_per_key)
    }

    /// LevelDB's Bloom filter, bit for bit, at 1 to 64 bits per key.
    pub const fn leveldb(bits_per_key: u32) -> Self {
        Self::LevelDb(bits_per_key)
    }

    /// A [binary fuse filter](BinaryFuseFilter) with `fingerprint_bits` of 8 or 16. Opening or
    /// configuring a keyspace with another width fails.
    ///
    /// Eight bits give 0.39% false positives, in 9 to 9.7 bits per key in tables of 100,000 keys
    /// or more, and in more bits in smaller tables. Sixteen give 0.0015% in twice the size. It is
    /// slower to build and to probe than [`bloom`](Filter::bloom), so it suits data beyond memory,
    /// where each false positive is a device read.
    pub const fn binary_fuse(fingerprint_bits: u32) -> Self {
        Self::BinaryFuse(fingerprint_bits)
    }

    /// `none`, `bloom`, `monkey`, `leveldb` or `fuse`.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Bloom(_) => "bloom",
            Self::Monkey(_) => "monkey",
            Self::LevelDb(_) => "leveldb",
            Self::BinaryFuse(_) => "fuse",
        }
    }

    /// The filter's size, if there is one. For a binary fuse filter it is the size in tables of a
    /// million keys or more, 9 or 18, which smaller tables exceed.
    pub fn bits_per_key(self) -> Option<f64> {
        match self {
            Self::None => None,
            Self::Bloom(bits) | Self::Monkey(bits) => Some(bits),
            Self::LevelDb(bits) => Some(bits.into()),
            Self::BinaryFuse(bits) => Some(f64::from(bits) * MIN_SLOTS_PER_ITEM),
        }
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if let Self::BinaryFuse(fingerprint_bits) = self {
            return write!(f, ", {fingerprint_bits}-bit fingerprints");
        }
        self.bits_per_key().map_or(Ok(()), |bits| write!(f, ", {bits} bits per key"))
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self::monkey(10.0)
    }
}

/// How the data blocks of new tables, and new values in blob files, are compressed.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum Compression {
    /// Blocks are stored as they are, and read in place.
    None = 0,
    /// LZ4, for each block that it shrinks by at least an eighth; with a dictionary for each
    /// table where that helps, as it does for text.
    #[default]
    Lz4 = 1,
    /// Zstandard, with dictionaries that flushes and compactions train. Text takes from 40% to 85%
    /// of the space that it does with LZ4, and uncached reads are slower.
    ///
    /// It needs the Cargo feature `zstd`. A build without it refuses this setting, and any database
    /// that has such data.
    Zstd = 2,
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        })
    }
}

/// How tables are merged in the background.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum Compaction {
    /// LevelDB's shape: one sorted run in each level below level 0. The fewest runs to read.
    #[default]
    Leveled,
    /// A level's runs are merged into one run of the next. Fewer rewrites, more runs to read.
    Tiered {
        /// How many runs a level gathers before they are merged: 2 to 12.
        runs_per_level: u8,
    },
    /// Nothing is merged until `compact_all` or `compact_range` asks.
    Manual,
}

impl fmt::Display for Compaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Leveled => f.write_str("leveled"),
            Self::Tiered { runs_per_level } => write!(f, "tiered by {runs_per_level}"),
            Self::Manual => f.write_str("manual"),
        }
    }
}

const DEFAULT_MIN_BLOB_SIZE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Settings {
    pub filter: Filter,
    pub prefix_extractor: PrefixExtractor,
    pub compression: Compression,
    pub compaction: Compaction,
    /// At least 1.
    pub min_blob_size: usize,
}

impl Default for Settings {
    fn default() -> Self {
        let (filter, prefix_extractor, compression, compaction) = Default::default();
        Self {
            filter,
            prefix_extractor,
            compression,
            compaction,
            min_blob_size: DEFAULT_MIN_BLOB_SIZE,
        }
    }
}

impl Settings {
    pub fn validate(&self) -> Result<()> {
        self.prefix_extractor.validate()?;
        if let Filter::BinaryFuse(fingerprint_bits) = self.filter {
            BinaryFuseFilter::check_fingerprint_bits(fingerprint_bits)?;
        }
        if let Some(bits) = self.filter.bits_per_key().filter(|bits| !(1.0..=64.0).contains(bits)) {
            let message = format!("a filter takes 1 to 64 bits per key, not {bits}");
            return Err(Error::invalid_input(message));
        }
        match self.compaction {
            Compaction::Tiered { runs_per_level: runs @ (..2 | 13..) } => {
                Err(Error::invalid_input(format!(
                    "tiered compaction takes 2 to 12 runs per level, not {runs}"
                )))
            }
            _ => Ok(()),
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let (filter_tag, filter_bits) = match self.filter {
            Filter::None => (0, 0.0),
            Filter::Bloom(bits) => (1, bits),
            Filter::LevelDb(bits) => (2, bits.into()),
            Filter::Monkey(bits) => (3, bits),
            Filter::BinaryFuse(bits) => (4, bits.into()),
        };
        out.push(filter_tag);
        out.put_u64(filter_bits.to_bits());
        out.push(self.compression as u8);
        out.push(match self.compaction {
            Compaction::Manual => 0,
            Compaction::Leveled => 1,
            Compaction::Tiered { runs_per_level } => runs_per_level,
        });
        self.prefix_extractor.encode(out);
        // Zero stands for `usize::MAX`, which depends on the platform.
        out.put_varint(if self.min_blob_size == usize::MAX {
            0
        } else {
            self.min_blob_size as u64
        });
    }

    pub fn decode(decoder: &mut Decoder<'_>) -> Decoded<Self> {
        let settings = Self::decode_format_v1_fields(decoder)?;
        let prefix_extractor = PrefixExtractor::decode(decoder)?;
        let min_blob_size =
            decoder.varint()?.try_into().ok().filter(|&bytes| bytes > 0).unwrap_or(usize::MAX);
        Ok(Self { prefix_extractor, min_blob_size, ..settings })
    }

    /// The leading fields, which are all that format 1 stores.
    pub fn decode_format_v1_fields(decoder: &mut Decoder<'_>) -> Decoded<Self> {
        let filter = match (decoder.u8()?, f64::from_bits(decoder.u64()?)) {
            (0, _) => Filter::None,
            (1, bits) => Filter::Bloom(bits),
            (3, bits) => Filter::Monkey(bits),
            (2, bits) => Filter::LevelDb(bits as u32),
            (4, bits) => Filter::BinaryFuse(bits as u32),
            _ => return Err(Malformed::Corrupt("the filter setting is unknown")),
        };
        let compression = match decoder.u8()? {
            0 => Compression::None,
            1 => Compression::Lz4,
            2 => Compression::Zstd,
            _ => return Err(Malformed::Corrupt("the compression setting is unknown")),
        };
        let compaction = match decoder.u8()? {
            0 => Compaction::Manual,
            1 => Compaction::Leveled,
            runs_per_level => Compaction::Tiered { runs_per_level },
        };
        let settings = Self { filter, compression, compaction, ..Self::default() };
        require(settings.validate().is_ok(), "a setting is out of range")?;
        Ok(settings)
    }
}
