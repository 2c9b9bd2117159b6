//! How much memory the process may use on Linux, page cache included.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// The smallest of the machine's memory and the limits of the process's control groups.
pub(super) fn read_memory_limit() -> u64 {
    let system = rustix::system::sysinfo();
    #[allow(clippy::useless_conversion, reason = "`totalram` has 32 bits on some targets")]
    let total_bytes = u64::from(system.totalram).saturating_mul(system.mem_unit.into());
    let paths = list_limit_files(&read_to_string("/proc/self/cgroup").unwrap_or_default());
    // A group without a limit has no such file, or the word `max` in it.
    let limits = paths.iter().filter_map(|path| read_to_string(path).ok()?.trim().parse().ok());
    limits.fold(total_bytes, u64::min)
}

/// The files that may hold a limit, for each group in `membership` and its ancestors. `cgroups(7)`
/// has the format.
fn list_limit_files(membership: &str) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for line in membership.lines() {
        let (root, name, group) = match line
            .split_once(':')
            .and_then(|(_, rest)| rest.split_once(":/"))
        {
            Some(("", group)) => ("/sys/fs/cgroup", "memory.max", group),
            Some(("memory", group)) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        paths.extend(
            Path::new(group).ancestors().map(|group| Path::new(root).join(group).join(name)),
        );
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_files_cover_both_cgroup_versions_and_all_ancestors() {
        let expected = [
            "/sys/fs/cgroup/memory/memory.limit_in_bytes",
            "/sys/fs/cgroup/a/b/memory.max",
            "/sys/fs/cgroup/a/memory.max",
            "/sys/fs/cgroup/memory.max",
        ];
        assert_eq!(
            list_limit_files("5:cpu:/x\n4:memory:/\n0::/a/b\n"),
            expected.map(PathBuf::from)
        );
    }
}
