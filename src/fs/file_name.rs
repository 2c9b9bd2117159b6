//! The names of a database's files (LevelDB's `db/filename.cc`).

use std::ffi::OsStr;
use std::fmt;

/// WALs, tables and blob files share one counter, which never repeats a number. Manifests have another.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct FileNumber(pub u64);

impl FileNumber {
    /// Binds a checksum to its file and `offset`, so that valid bytes from elsewhere fail it.
    #[inline]
    pub fn checksum_seed(self, offset: u64) -> u32 {
        (self.0 as u32).wrapping_mul(0x9e37_79b1).wrapping_add(offset as u32)
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum FileName {
    Lock,
    /// `MANIFEST`, which names the current manifest log as LevelDB's `CURRENT` does.
    Manifest,
    /// The next `MANIFEST`, until it is renamed.
    NextManifest,
    /// `MANIFEST-NNNNNN`, a log of version edits.
    ManifestLog(FileNumber),
    /// A WAL.
    Log(FileNumber),
    Table(FileNumber),
    Blob(FileNumber),
}

impl FileName {
    /// The number from the counter that WALs, tables and blob files share.
    pub fn get_shared_number(self) -> Option<FileNumber> {
        match self {
            Self::Log(number) | Self::Table(number) | Self::Blob(number) => Some(number),
            Self::Lock | Self::Manifest | Self::NextManifest | Self::ManifestLog(_) => None,
        }
    }

    /// Accepts exactly the names that siftdb generates.
    pub fn parse(name: &OsStr) -> Option<Self> {
        let name = name.to_str()?;
        let parse_number =
            |digits: &str| digits.parse().ok().filter(|&n| n < 1 << 54).map(FileNumber);
        let parsed = match (name.split_once('.'), name.strip_prefix("MANIFEST-")) {
            (Some((digits, "log")), _) => Self::Log(parse_number(digits)?),
            (Some((digits, "sst")), _) => Self::Table(parse_number(digits)?),
            (Some((digits, "blob")), _) => Self::Blob(parse_number(digits)?),
            (Some(_), _) => Self::NextManifest,
            (None, Some(digits)) => Self::ManifestLog(parse_number(digits)?),
            (None, None) if name == "LOCK" => Self::Lock,
            (None, None) => Self::Manifest,
        };
        (parsed.to_string() == name).then_some(parsed)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lock => f.write_str("LOCK"),
            Self::Manifest => f.write_str("MANIFEST"),
            Self::NextManifest => f.write_str("MANIFEST.tmp"),
            Self::ManifestLog(number) => write!(f, "MANIFEST-{:06}", number.0),
            Self::Log(number) => write!(f, "{:06}.log", number.0),
            Self::Table(number) => write!(f, "{:06}.sst", number.0),
            Self::Blob(number) => write!(f, "{:06}.blob", number.0),
        }
    }
}
