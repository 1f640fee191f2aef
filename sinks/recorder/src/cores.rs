//! How long this process's threads wait for a core. A busy host makes everything look slow.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;

/// Each thread's wait so far, by its id.
#[derive(Debug, Default)]
pub(crate) struct CoreWaits(BTreeMap<OsString, u64>);

impl CoreWaits {
    /// The longest that one thread has waited since the last call; 0 if the kernel does not say.
    pub(crate) fn longest_since_ns(&mut self) -> u64 {
        let threads = fs::read_dir("/proc/self/task").into_iter().flatten();
        let waits = threads.flatten().filter_map(|thread| {
            let figures = fs::read_to_string(thread.path().join("schedstat")).ok()?;
            let wait_ns = figures.split_ascii_whitespace().nth(1)?.parse().ok()?;
            Some((thread.file_name(), wait_ns))
        });
        let before = std::mem::replace(&mut self.0, waits.collect());
        let since = |(id, now_ns): (_, &u64)| now_ns.checked_sub(*before.get(id)?);
        self.0.iter().filter_map(since).max().unwrap_or(0)
    }
}
