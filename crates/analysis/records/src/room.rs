//! How much of the run folder a process may take. NCCL and data loaders need the same shared memory,
//! and a container may have very little.

use std::path::Path;

use fabtrace_settings::Settings;

/// A process takes at most this part of the room that is free when it makes its file. That needs no
/// agreement between ranks that start at once, and no knowledge of how many there are.
const SHARE: u64 = 100;

/// The most that a new live file in `dir` may take, in bytes.
pub(crate) fn allowance(dir: &Path) -> u64 {
    fabtrace_rundir::room(dir) / SHARE
}

/// Says in a sentence how this host's run folder will let down a job with `ranks` on it, if it will.
pub fn run_folder_hazard(settings: &Settings, ranks: usize) -> Option<String> {
    let dir = fabtrace_rundir::locate(settings);
    let (room, size) = (fabtrace_rundir::room(&dir), settings.recorder_size as u64);
    // The last rank finds the others' files there.
    let needed = size.saturating_mul(SHARE.saturating_add(ranks.saturating_sub(1) as u64));
    let small = (room < needed).then(|| {
        let (room, needed) = (room >> 20, needed.div_ceil(1 << 20));
        format!(
            "has {room} MiB free of the {needed} MiB that whole live files need, so events can be \
             read only from the job's own IPC namespace (enlarge it, or set FABTRACE_RUN_DIR)"
        )
    });
    let emptied = fabtrace_rundir::is_emptied_at_logout(&dir).then(|| {
        "is emptied by systemd-logind when you log out, with the records of killed ranks (run \
         `loginctl enable-linger`, or set RemoveIPC=no)"
            .to_owned()
    });
    let hazards = Vec::from_iter(small.into_iter().chain(emptied)).join(", and ");
    (!hazards.is_empty()).then(|| format!("The run folder {} {hazards}.", dir.display()))
}
