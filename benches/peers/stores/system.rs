//! Measurements and controls that Linux offers for any engine.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{Advice, fadvise};
use siftdb::lab::Outcome;

const IDLE_DURATION: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Whether any other thread of this process is runnable or waiting for I/O.
fn has_busy_threads() -> Outcome<bool> {
    let stats = fs::read_dir("/proc/self/task")?
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("stat")).ok());
    Ok(stats.filter(|stat| stat.contains(") R ") || stat.contains(") D ")).count() > 1)
}

/// Waits until no other thread has been busy for `IDLE_DURATION`, and returns when one last was.
pub fn wait_until_idle() -> Outcome<Instant> {
    let mut last_busy = Instant::now();
    while last_busy.elapsed() < IDLE_DURATION {
        if has_busy_threads()? {
            last_busy = Instant::now();
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(last_busy)
}

/// As `wait_until_idle`, but returns at once if no other thread is busy now.
pub fn wait_if_busy() -> Outcome {
    if has_busy_threads()? {
        wait_until_idle()?;
    }
    Ok(())
}

/// Reads the counter `name` from `/proc/self/{file}`.
pub fn read_process_counter(file: &str, name: &str) -> Outcome<f64> {
    let text = fs::read_to_string(Path::new("/proc/self").join(file))?;
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let value = line.and_then(|rest| rest.split_whitespace().next());
    Ok(value.ok_or_else(|| format!("/proc/self/{file} has no counter {name}"))?.parse()?)
}

fn list_files(directory: &Path) -> Outcome<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        files.extend(if path.is_dir() { list_files(&path)? } else { vec![path] });
    }
    Ok(files)
}

pub fn get_disk_usage_bytes(directory: &Path) -> Outcome<u64> {
    list_files(directory)?.iter().map(|path| Ok(512 * path.metadata()?.blocks())).sum()
}

/// Writes back dirty pages, so that their I/O does not slow the next measurement.
pub fn sync_file_system(directory: &Path) -> Outcome {
    Ok(rustix::fs::syncfs(File::open(directory)?)?)
}

/// Drops the files of a closed database from the page cache.
pub fn evict_from_page_cache(directory: &Path) -> Outcome {
    sync_file_system(directory)?;
    list_files(directory)?
        .iter()
        .try_for_each(|path| Ok(fadvise(File::open(path)?, 0, None, Advice::DontNeed)?))
}
