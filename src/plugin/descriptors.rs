//! Notices that the process has run out of file descriptors.
//!
//! libfabric reports that as some other error, or not at all.

use std::fs;
use std::sync::Arc;

use fabtrace_dispatch::{Context, Emitter};
use fabtrace_sink::event::{self, Fault};
use fabtrace_transport::Error::{Failed, System};
use fabtrace_transport::Failure;
use rustix::process::{Resource, getrlimit};

use super::Error;

/// The most that one link takes: a lifeline each way, and on each of four rails a listener and a
/// stream, with one to spare for a stream that both ends open at once.
const PER_PEER: u64 = 11;

/// Replaces an error of the system's that is due to the shortage, and tells the log and the sinks.
/// The call that failed has closed what it had opened.
#[cold]
pub(super) fn explain(error: Error, context: &Context) -> Error {
    let Error::Transport(System(cause)) = &error else {
        return error;
    };
    let Some(shortage) = shortage(2 * PER_PEER) else {
        return error;
    };
    let (fault, call) = (Fault::Exhausted, cause.call);
    let message = format!("{call} failed, since {shortage}; `fabtrace run` raises the soft limit");
    tracing::error!("{message}");
    Emitter::new(&context.hub).emit(|| event::Error {
        fault,
        message: message.as_str().into(),
        peer_rank: -1,
        ..Default::default()
    });
    Failed(Arc::new(Failure { fault, message })).into()
}

/// Says so, if fewer than `wanted` are left.
pub(super) fn shortage(wanted: u64) -> Option<String> {
    let limit = getrlimit(Resource::Nofile).current?;
    // The kernel hands out the lowest numbers first, so this nearly always saves a long listing.
    let is_open = |number| fs::symlink_metadata(format!("/proc/self/fd/{number}")).is_ok();
    if !(limit.saturating_sub(wanted)..limit).any(is_open) {
        return None;
    }
    let open = match fs::read_dir("/proc/self/fd") {
        // One is the listing's own.
        Ok(entries) => (entries.count() as u64).saturating_sub(1),
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => limit,
        Err(_) => return None,
    };
    (open + wanted > limit).then(|| {
        format!(
            "the process is out of file descriptors: `ulimit -n` is {limit}, and each peer of each \
             communicator takes 3 to {PER_PEER}"
        )
    })
}
