//! How much of the run folder a process may take. NCCL and data loaders need the same shared memory,
//! and a container may have very little.

use std::path::Path;

/// A process takes at most this part of the room that is free when it makes its file. That needs no
/// agreement between ranks that start at once, and no knowledge of how many there are.
const SHARE: u64 = 100;

/// The most that a new live file in `dir` may take, in bytes.
pub(crate) fn allowance(dir: &Path) -> u64 {
    fabtrace_rundir::room(dir) / SHARE
}
