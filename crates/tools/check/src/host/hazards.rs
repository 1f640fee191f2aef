//! What one host can tell by itself will bite a job, and the plugin has no warning for.
//!
//! Each is a sentence with its remedy. Hosts with equal sentences share one finding.

use std::env;

use fabtrace_settings::Settings;
use rustix::process::{Resource, getrlimit};

use crate::launch::open_ports;

/// The descriptors that a training process has open before it has any peer.
const OTHER_DESCRIPTORS: usize = 256;
/// The most peers that a rank has in one communicator's ring and tree.
const RING_AND_TREE: usize = 5;

/// The job that is to come.
#[derive(Debug, Clone, Copy)]
pub(super) struct Job {
    pub(super) hosts: usize,
    pub(super) ranks_per_host: usize,
    /// The rails of a device, each of which has sockets for each peer. It is 0 on an RDMA card.
    pub(super) tcp_rails: usize,
}

pub(super) fn of(job: Job, settings: &Settings) -> Vec<String> {
    let hazards = [descriptors(job), ports(job), logout(settings)];
    hazards.into_iter().flatten().collect()
}

impl Job {
    fn remote_ranks(self) -> usize {
        self.hosts.saturating_sub(1) * self.ranks_per_host
    }
}

/// Only the hard limit counts, since `fabtrace run` raises the soft one.
fn descriptors(job: Job) -> Option<String> {
    let limit = getrlimit(Resource::Nofile).maximum?;
    let needed = OTHER_DESCRIPTORS + job.remote_ranks() * (3 + 2 * job.tcp_rails);
    (limit < needed as u64).then(|| {
        format!(
            "`ulimit -Hn` is {limit}, and a rank that talks to all others needs about {needed} \
             file descriptors; raise the hard limit"
        )
    })
}

fn ports(job: Job) -> Option<String> {
    let open = open_ports(&|name| env::var(name).ok()).ok()??.len();
    let peers = job.remote_ranks().min(RING_AND_TREE);
    let needed = job.ranks_per_host * (1 + peers * job.tcp_rails);
    (open < needed).then(|| {
        format!(
            "the range of ports has {open}, and one communicator's all-reduce can need {needed} on \
             this host; raise FI_TCP_PORT_HIGH_RANGE"
        )
    })
}

fn logout(settings: &Settings) -> Option<String> {
    let dir = fabtrace_rundir::locate(settings);
    fabtrace_rundir::is_emptied_at_logout(&dir).then(|| {
        format!(
            "systemd-logind empties {} when you log out, and with it goes the record of a killed \
             rank; run `loginctl enable-linger`, or set RemoveIPC=no",
            dir.display()
        )
    })
}
