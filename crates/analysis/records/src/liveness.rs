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
pub fn is_held(file: &File) -> Option<bool> {
    match file.try_lock_shared() {
        Ok(()) => Some(false),
        Err(TryLockError::WouldBlock) => Some(true),
        Err(TryLockError::Error(_)) => None,
    }
}

/// When this process began, in clock ticks since boot.
pub(crate) fn own_birth() -> u64 {
    read_stat("self").map_or(0, |stat| stat.birth)
}

/// The state of a process that holds its lock. One that `/proc` does not show counts as running.
pub(crate) fn of_holder(pid: u32, birth: u64) -> Liveness {
    match stat(pid, birth) {
        Some(stat) if stat.is_stopped => Liveness::Stopped,
        _ => Liveness::Running,
    }
}

/// What `/proc` says of a process.
#[derive(Debug)]
pub(crate) struct Stat {
    birth: u64,
    is_stopped: bool,
    pub(crate) is_ending: bool,
    /// As `wait` will give it.
    pub(crate) status: u32,
}

/// The process with this id and birth, unless it is gone.
pub(crate) fn stat(pid: u32, birth: u64) -> Option<Stat> {
    read_stat(&pid.to_string()).filter(|stat| stat.birth == birth)
}

fn read_stat(pid: &str) -> Option<Stat> {
    const PF_EXITING: u64 = 4;
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The fields follow the command's name, which may hold any byte.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    let fields: Vec<&str> = str::from_utf8(fields)
        .ok()?
        .split_ascii_whitespace()
        .collect();
    // By the field's number in proc_pid_stat(5).
    let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
    Some(Stat {
        birth: number(22)?,
        is_stopped: matches!(*fields.first()?, "T" | "t"),
        is_ending: number(9)? & PF_EXITING != 0,
        status: number(52).unwrap_or(0) as u32,
    })
}
