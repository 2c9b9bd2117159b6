//! Linux-specific system calls.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

/// The file systems that are handled specially. None of them copies on an ordinary write.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum FileSystemType {
    Ext4,
    Xfs,
    Tmpfs,
}

impl FileSystemType {
    /// Matches the magic numbers that `statfs(2)` lists.
    pub fn detect(file: &File) -> Option<Self> {
        match rustix::fs::fstatfs(file).ok()?.f_type as u32 {
            0xef53 => Some(Self::Ext4),
            0x5846_5342 => Some(Self::Xfs),
            0x0102_1994 => Some(Self::Tmpfs),
            _ => None,
        }
    }

    /// Whether a write to allocated blocks never needs more space. On XFS any reader can make a
    /// reflink copy at any time, as `cp` does by default, after which each write allocates.
    pub fn always_overwrites_in_place(self) -> bool {
        self != Self::Xfs
    }
}

/// Starts writing the dirty pages of `file` without waiting. The next sync reports any failure.
pub(super) fn start_writeback(file: &File) {
    // SAFETY: the descriptor is open, and the call accesses no memory.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
