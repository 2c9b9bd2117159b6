//! Identifying the engine that wrote a directory, its current manifest and any running writer.

use std::path::{Path, PathBuf};

use super::table;
use crate::fs::{FileSystem, OsFileSystem, ReadFile, ReadMode};
use crate::util::allocation::collect_items;
use crate::util::error::{Error, ErrorKind, Malformed, Result, propagate_fatal};

pub(super) fn open_file(path: &Path) -> Result<Box<dyn ReadFile>> {
    OsFileSystem.open(path, ReadMode::Positional).map_err(|cause| match cause.kind() {
        std::io::ErrorKind::NotFound => Error::for_path(ErrorKind::Corruption, path, "is missing"),
        _ => Error::io("open", path, cause),
    })
}

/// Whether `path` is a directory or file of LevelDB's family, and not one of siftdb's.
pub fn recognises(path: impl AsRef<Path>) -> bool {
    let path = path.as_ref();
    if path.is_dir() {
        let is_leveldb_file = |name: &String| {
            name == "CURRENT" || (name.starts_with("MANIFEST-") && recognises(path.join(name)))
        };
        return !path.join("MANIFEST").exists()
            && list_names(path).is_ok_and(|names| names.iter().any(is_leveldb_file));
    }
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("ldb") => true,
        Some("sst") => table::detect_table_writer(path).is_some(),
        Some("log") => !is_siftdb_log(path, b"siftwlog"),
        _ => {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"MANIFEST-"))
                && !is_siftdb_log(path, b"siftedit")
        }
    }
}

/// siftdb's WALs and manifest logs have `magic` just after the first record header. If that is
/// corrupt, the `MANIFEST` beside them identifies them.
fn is_siftdb_log(path: &Path, magic: &[u8; 8]) -> bool {
    let stored_magic = open_file(path).ok().and_then(|file| file.read(16..24).ok());
    stored_magic.is_some_and(|stored| *stored == *magic) || path.with_file_name("MANIFEST").exists()
}

fn list_names(dir: &Path) -> Result<Vec<String>> {
    let names = OsFileSystem.list(dir).map_err(|cause| Error::io("list", dir, cause))?;
    collect_items(names.into_iter().filter_map(|name| name.into_string().ok()))
}

pub(super) fn make_foreign_engine_error(path: &Path, writer: &str) -> Error {
    let message =
        format!("was written by {writer}, which shares LevelDB's file names and not its format");
    Error::for_path(ErrorKind::InvalidInput, path, &message)
}

/// The names in a directory that looks like LevelDB's own.
pub(super) fn list_leveldb_files(dir: &Path) -> Result<Vec<String>> {
    let names = list_names(dir)?;
    let has_prefix = |prefix: &str| names.iter().any(|name| name.starts_with(prefix));
    let first_table = names.iter().find(|name| name.ends_with(".sst"));
    let writer = match first_table.and_then(|name| table::detect_table_writer(&dir.join(name))) {
        _ if has_prefix("marker.") => "Pebble",
        Some(writer) if writer != table::LEVELDB => writer,
        _ if has_prefix("OPTIONS-") || has_prefix("IDENTITY") => "RocksDB or Pebble",
        _ if has_prefix("sst_0") => "Basho's fork",
        _ if has_prefix("CURRENT") || has_prefix("MANIFEST-") => return Ok(names),
        _ => {
            return Err(Error::for_path(
                ErrorKind::NotFound,
                dir,
                "holds no LevelDB database: it has no CURRENT file",
            ));
        }
    };
    Err(make_foreign_engine_error(dir, writer))
}

/// The manifest that `CURRENT` names. goleveldb also keeps a backup, `CURRENT.bak`, and can leave a
/// newer one pending as `CURRENT.n`.
pub(super) fn find_current_manifest(dir: &Path) -> Result<PathBuf> {
    let find_manifest = |name: &str| -> Result<_> {
        let manifest = propagate_fatal(read_manifest_pointer(dir, name))?;
        Ok(manifest.ok().filter(|(_, path)| path.exists()))
    };
    let is_pending =
        |name: &&String| name.strip_prefix("CURRENT.").is_some_and(|n| n.parse::<u64>().is_ok());
    let mut newest = find_manifest("CURRENT")?;
    if newest.is_none() {
        newest = find_manifest("CURRENT.bak")?;
    }
    for name in list_names(dir)?.iter().filter(is_pending) {
        newest = newest.max(find_manifest(name)?);
    }
    newest.map_or_else(|| read_manifest_pointer(dir, "CURRENT"), Ok).map(|(_, path)| path)
}

/// The number and path of the manifest that the file `pointer` names, which must be in `dir`.
fn read_manifest_pointer(dir: &Path, pointer: &str) -> Result<(u64, PathBuf)> {
    let path = dir.join(pointer);
    let file = open_file(&path)?;
    let text =
        file.read(0..file.size().min(64)).map_err(|cause| Error::io("read", &path, cause))?;
    let name = str::from_utf8(&text)
        .ok()
        .and_then(|text| text.strip_suffix('\n'))
        .map(|line| line.trim_end_matches('\r'));
    let parse_name =
        |name: &str| Some((name.strip_prefix("MANIFEST-")?.parse().ok()?, dir.join(name)));
    let cause = Malformed::Corrupt("it does not name a manifest; is the database encrypted?");
    name.and_then(parse_name).ok_or_else(|| cause.at(&path, 0))
}

/// The C++ library locks with `fcntl` and goleveldb with `flock`, and neither sees the other.
pub(super) fn require_no_writer(dir: &Path) -> Result<()> {
    if is_locked(&dir.join("LOCK")) {
        let message =
            "is in use by a running program; close that, or work on a copy made while it is closed";
        return Err(Error::for_path(ErrorKind::Locked, dir, message));
    }
    Ok(())
}

fn is_locked(path: &Path) -> bool {
    // Without it, one thread's probe could detect another's as a writer.
    static PROBE_MUTEX: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _guard = PROBE_MUTEX.lock();
    // `F_GETLK` does not report this process's own lock, and closing the file would release it.
    if is_open_in_this_process(path) {
        return true;
    }
    // Opened for reading only, and never created.
    match std::fs::File::open(path) {
        Ok(file) => {
            has_record_lock(&file)
                || matches!(file.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock))
        }
        // On Windows a writer does not even share the file.
        Err(cause) => cfg!(windows) && cause.kind() != std::io::ErrorKind::NotFound,
    }
}

fn is_open_in_this_process(path: &Path) -> bool {
    cfg_select! {
        unix => {
            use std::os::unix::fs::MetadataExt;
            let get_file_id = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
            let Some(file_id) = get_file_id(path) else { return false };
            let mut descriptors = Path::new("/dev/fd").read_dir().into_iter().flatten().flatten();
            descriptors.any(|descriptor| get_file_id(&descriptor.path()) == Some(file_id))
        }
        _ => {
            let _ = path;
            false
        }
    }
}

fn has_record_lock(file: &std::fs::File) -> bool {
    cfg_select! {
        unix => {
            use rustix::process::{FlockType, fcntl_getlk};
            fcntl_getlk(file, &FlockType::ReadLock.into()).is_ok_and(|holder| holder.is_some())
        }
        _ => {
            let _ = file;
            false
        }
    }
}
