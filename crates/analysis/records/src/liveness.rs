//! Tells whether the writer of a live file still runs.
//!
//! The writer holds a lock on the file, which the kernel drops when it dies. Unlike a pid, that
//! cannot be reused, and it holds across pid namespaces.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;

use crate::Liveness;

/// What tells a file from a copy of it, and from itself seen on another host or after a reboot.
/// Its lock says nothing in those cases.
pub(crate) fn place(file: &File) -> io::Result<[u64; 3]> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let digits = boot_id.chars().filter_map(|digit| digit.to_digit(16));
    let boot = digits.fold(0, |boot, digit| boot << 4 | u64::from(digit));
    let metadata = file.metadata()?;
    Ok([metadata.dev(), metadata.ino(), boot])
}

/// Whether a writer holds the file, if its file system has locks.
pub(crate) fn is_held(file: &File) -> Option<bool> {
    match file.try_lock_shared() {
        Ok(()) => Some(false),
        Err(TryLockError::WouldBlock) => Some(true),
        Err(TryLockError::Error(_)) => None,
    }
}

/// When this process began, in clock ticks since boot.
pub(crate) fn own_birth() -> u64 {
    stat("self").map_or(0, |(_, birth)| birth)
}

/// The state of a process that holds its lock. One that `/proc` does not show counts as running.
pub(crate) fn of_holder(pid: u32, birth: u64) -> Liveness {
    match stat(&pid.to_string()) {
        Some((b'T' | b't', found)) if found == birth => Liveness::Stopped,
        _ => Liveness::Running,
    }
}

/// A process's state letter and birth.
fn stat(pid: &str) -> Option<(u8, u64)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The fields follow the command's name, which may hold any byte.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    let mut fields = str::from_utf8(fields).ok()?.split_ascii_whitespace();
    let state = fields.next()?.bytes().next()?;
    Some((state, fields.nth(18)?.parse().ok()?))
}
