//! The arguments that name a database and a keyspace, and opening them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use siftdb::fs::build_aside;
use siftdb::leveldb::LevelDb;
use siftdb::{
    Compression, Db, Filter, Keyspace, KeyspaceOptions, MAX_KEY_BYTES, Options, PrefixExtractor,
};
use tempfile::TempDir;

/// Reading commands never create or lock anything, so they work beside a writer.
pub fn open_to_read(dir: &Path) -> Result<Db> {
    open_to_read_with(dir, Options::default())
}

pub fn open_to_read_with(dir: &Path, options: Options) -> Result<Db> {
    reject_leveldb(dir)?;
    Ok(Db::open_with(dir, options.read_only(true))?)
}

/// A new directory within `parent`, or the system's temporary one, which goes when it is dropped.
pub fn scratch_dir(parent: Option<&Path>) -> Result<TempDir> {
    let parent = parent.map_or_else(std::env::temp_dir, PathBuf::from);
    std::fs::create_dir_all(&parent)
        .and_then(|()| TempDir::with_prefix_in("siftdb-scratch-", &parent))
        .with_context(|| format!("could not work in {}", parent.display()))
}

pub fn reject_leveldb(dir: &Path) -> Result<()> {
    ensure!(
        !siftdb::leveldb::recognises(dir),
        "{} is not a siftdb database; if it is LevelDB's, `siftdb import` migrates it",
        dir.display()
    );
    Ok(())
}

#[derive(clap::Args)]
pub struct ReadArgs {
    /// The database's directory
    pub dir: PathBuf,
    /// Use this keyspace instead of the default one
    #[arg(long, value_name = "NAME")]
    pub keyspace: Option<String>,
}

impl ReadArgs {
    pub fn open(&self) -> Result<(Db, Keyspace)> {
        let db = open_to_read(&self.dir)?;
        let keyspace = self.keyspace_of(&db)?;
        Ok((db, keyspace))
    }

    /// The directory, if it is one of LevelDB's.
    pub fn leveldb(&self) -> Result<Option<LevelDb>> {
        if !siftdb::leveldb::recognises(&self.dir) {
            return Ok(None);
        }
        ensure!(self.keyspace.is_none(), "LevelDB has no keyspaces");
        Ok(Some(LevelDb::open(&self.dir)?))
    }

    pub fn keyspace_of(&self, db: &Db) -> siftdb::Result<Keyspace> {
        self.keyspace.as_ref().map_or(Ok(db.default_keyspace()), |name| db.keyspace(name))
    }
}

#[derive(clap::Args)]
pub struct WriteArgs {
    #[command(flatten)]
    target: ReadArgs,
    #[command(flatten)]
    tuning: Tuning,
}

#[derive(clap::Args)]
pub struct Tuning {
    /// The keyspace's filter from now on: none; monkey, bloom or leveldb with an optional
    /// number of bits per key, as in bloom:12; or fuse with 8 or 16 fingerprint bits, as in fuse:8
    #[arg(long, value_parser = filter)]
    filter: Option<Filter>,
    /// The keyspace's prefix extractor from now on: none, fixed:LENGTH as in fixed:8, or
    /// delimiter:BYTE:COUNT as in delimiter:/:2, where BYTE may be escaped, as in \x00
    #[arg(long, value_name = "EXTRACTOR", value_parser = parse_prefix_extractor)]
    prefix_extractor: Option<PrefixExtractor>,
    /// The keyspace's compression from now on: none, lz4 or zstd
    #[arg(long, value_parser = parse_compression)]
    compression: Option<Compression>,
    /// The keyspace's values of this size or more go in blob files from now on, as in 1KiB; or never
    #[arg(long, value_name = "SIZE", value_parser = parse_min_blob_size)]
    min_blob_size: Option<usize>,
    /// The memtable's size, in bytes or as in 16MiB [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    write_buffer_size: Option<usize>,
}

impl Tuning {
    /// The options for a new database.
    pub fn options(&self) -> Options {
        let options = self.filter.into_iter().fold(self.buffer_options(), Options::filter);
        let options = self.compression.into_iter().fold(options, Options::compression);
        let options = self.min_blob_size.into_iter().fold(options, Options::min_blob_size);
        self.prefix_extractor.into_iter().fold(options, Options::prefix_extractor)
    }

    fn buffer_options(&self) -> Options {
        self.write_buffer_size.into_iter().fold(Options::default(), Options::write_buffer_size)
    }
}

/// Whether a command may make the database and the keyspace that it is given.
#[derive(Clone, Copy, PartialEq)]
pub enum IfMissing {
    Create,
    Fail,
}

pub fn filter(text: &str) -> Result<Filter> {
    let (name, bits) = text.split_once([':', '=']).unwrap_or((text, "10"));
    let filter = match &*name.to_lowercase() {
        "none" if name == text => Filter::None,
        "bloom" => Filter::bloom(bits.parse()?),
        "monkey" => Filter::monkey(bits.parse()?),
        "leveldb" => Filter::leveldb(bits.parse()?),
        "fuse" if name == text => Filter::binary_fuse(8),
        "fuse" => {
            ensure!(matches!(bits, "8" | "16"), "expected 8 or 16 fingerprint bits");
            Filter::binary_fuse(bits.parse()?)
        }
        _ => bail!("expected none, monkey, bloom, leveldb or fuse"),
    };
    ensure!(
        filter.bits_per_key().is_none_or(|bits| (1.0..=64.0).contains(&bits)),
        "expected 1 to 64 bits"
    );
    Ok(filter)
}

/// The inverse of `PrefixExtractor`'s `Display`. The delimiter's count defaults to 1.
fn parse_prefix_extractor(text: &str) -> Result<PrefixExtractor> {
    let parse_count = |text: &str, parameter: &str| {
        let count = text.parse().ok().filter(|count| (1..=MAX_KEY_BYTES).contains(count));
        count.with_context(|| format!("expected a {parameter} from 1 to {MAX_KEY_BYTES}"))
    };
    let (name, parameters) = text.split_once(':').unwrap_or((text, ""));
    Ok(match &*name.to_lowercase() {
        "none" if name == text => PrefixExtractor::None,
        "fixed" => PrefixExtractor::FixedLength(parse_count(parameters, "length")?),
        "delimiter" => {
            // The delimiter itself may be a colon.
            let split = parameters.rsplit_once(':').filter(|(byte, _)| !byte.is_empty());
            let (byte, count) = split.unwrap_or((parameters, "1"));
            PrefixExtractor::Delimiter {
                byte: parse_escaped_byte(byte)?,
                count: parse_count(count, "delimiter count")?,
            }
        }
        _ => bail!("expected none, fixed:LENGTH or delimiter:BYTE:COUNT"),
    })
}

fn parse_compression(text: &str) -> Result<Compression> {
    [Compression::None, Compression::Lz4, Compression::Zstd]
        .into_iter()
        .find(|compression| compression.to_string().eq_ignore_ascii_case(text))
        .context("expected none, lz4 or zstd")
}

fn parse_min_blob_size(text: &str) -> Result<usize> {
    if text.eq_ignore_ascii_case("never") {
        return Ok(usize::MAX);
    }
    let bytes = parse_size::parse_size(text).ok().filter(|bytes| (1..=1 << 30).contains(bytes));
    Ok(bytes.context("expected a size from 1 to 1GiB, or never")? as usize)
}

pub fn parse_escaped_byte(text: &str) -> Result<u8> {
    let is_match = |byte: &u8| {
        text.as_bytes() == [*byte]
            || text == byte.escape_ascii().to_string()
            || text.eq_ignore_ascii_case(&format!("\\x{byte:02x}"))
    };
    (0..=u8::MAX).find(is_match).context("expected a delimiter of one byte, as in / or \\x00")
}

pub fn size(text: &str) -> Result<usize> {
    let bytes = parse_size::parse_size(text)?;
    ensure!((1 << 10..=1 << 30).contains(&bytes), "expected 1KiB to 1GiB");
    Ok(bytes as usize)
}

/// Whether `dir` exists and has only hidden entries and `lost+found`.
fn is_empty_directory(dir: &Path) -> bool {
    let is_ignored =
        |name: OsString| name.as_encoded_bytes().starts_with(b".") || name == "lost+found";
    dir.read_dir().is_ok_and(|mut entries| {
        entries.all(|entry| entry.is_ok_and(|entry| is_ignored(entry.file_name())))
    })
}

impl WriteArgs {
    /// Runs `write` and syncs. If it fails, no new database, keyspace or setting remains.
    pub fn run<T>(
        &self,
        if_missing: IfMissing,
        write: impl FnOnce(&Keyspace) -> Result<T>,
    ) -> Result<T> {
        let dir = &self.target.dir;
        reject_leveldb(dir)?;
        if if_missing == IfMissing::Fail || dir.symlink_metadata().is_ok() {
            return self.run_in(dir, if_missing, write);
        }
        build_aside(dir, |staging| self.run_in(staging, if_missing, write))
    }

    /// [`run`](Self::run) for a long write that is likely to fail. In an existing empty directory
    /// too, the new database appears only if `write` succeeds.
    pub fn run_staged<T>(&self, write: impl FnOnce(&Keyspace) -> Result<T>) -> Result<T> {
        let dir = &self.target.dir;
        if !is_empty_directory(dir) {
            return self.run(IfMissing::Create, write);
        }
        build_aside(dir, |staging| {
            let result = self.run_in(staging, IfMissing::Create, write)?;
            ensure!(
                is_empty_directory(dir),
                "another process created files in {} during the load; run the command again",
                dir.display()
            );
            Ok(result)
        })
    }

    fn run_in<T>(
        &self,
        dir: &Path,
        if_missing: IfMissing,
        write: impl FnOnce(&Keyspace) -> Result<T>,
    ) -> Result<T> {
        let db = Db::open_with(
            dir,
            self.tuning.buffer_options().create_if_missing(if_missing == IfMissing::Create),
        )?;
        let new_name =
            self.target.keyspace.as_ref().filter(|name| !db.keyspace_names().contains(name));
        if let (Some(name), IfMissing::Fail) = (new_name, if_missing) {
            bail!("{} has no keyspace {name:?}", dir.display());
        }
        let keyspace = self.target.keyspace_of(&db)?;
        let configure_keyspace = |filter, extractor, compression, min_blob_size| {
            let options = KeyspaceOptions::default().filter(filter).prefix_extractor(extractor);
            keyspace.configure(options.compression(compression).min_blob_size(min_blob_size))
        };
        let old = keyspace.stats();
        configure_keyspace(
            self.tuning.filter.unwrap_or(old.filter),
            self.tuning.prefix_extractor.unwrap_or(old.prefix_extractor),
            self.tuning.compression.unwrap_or(old.compression),
            self.tuning.min_blob_size.unwrap_or(old.min_blob_size),
        )?;
        let result = write(&keyspace).inspect_err(|_| {
            // The error worth reporting is the first.
            let _ = match new_name {
                Some(name) => db.drop_keyspace(name).map(drop),
                None => configure_keyspace(
                    old.filter,
                    old.prefix_extractor,
                    old.compression,
                    old.min_blob_size,
                ),
            };
        })?;
        db.close()?;
        Ok(result)
    }
}
