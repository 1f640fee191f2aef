//! The profiler, through the library's C tables of v4 to v8, as the `log` sink saw it.

mod bounds;
mod host;
mod kernels;
mod log;
mod network;
mod operations;
mod real_nccl;
mod signs;

use support::{Program, Rank};

use crate::host::Host;
use crate::log::Log;

const VERSIONS: [u32; 5] = [4, 5, 6, 7, 8];

/// Every event: each proxy operation and step has a span.
const DETAILED: (&str, &str) = ("FABTRACE_LOG_FILTER", "trace");
/// What the default sinks want: steps are only summed.
const BARE: (&str, &str) = (
    "FABTRACE_LOG_FILTER",
    "comm,op_,proxy_op_steps,send_start,kernel_channel",
);
const KERNELS: (&str, &str) = ("FABTRACE_KERNEL_EVENTS", "on");

type Settings<'a> = &'a [(&'a str, &'a str)];

/// Plays `scenario` in a process for each version and each set of settings, and checks its log.
fn replay(settings: &[Settings<'_>], scenario: impl FnOnce(&Host), check: impl Fn(&Log)) {
    replay_among(
        1,
        settings,
        |host, _| scenario(host),
        |logs| check(&logs[0]),
    );
}

/// The same, with `processes` for each version. They are neighbours among the job's ranks.
fn replay_among(
    processes: usize,
    settings: &[Settings<'_>],
    scenario: impl FnOnce(&Host, &Rank),
    check: impl Fn(&[Log]),
) {
    let program = Program::new(|rank| {
        scenario(&Host::load(VERSIONS[rank.index() / processes]), rank);
    });
    for settings in settings {
        let job = (program.job(processes * VERSIONS.len()))
            .env("FABTRACE_SINKS", "log")
            .env("FABTRACE_LOG_FORMAT", "json")
            .env("FABTRACE_KERNEL_EVENTS", "off")
            .env("FABTRACE_QUEUE_SIZE", "32MiB");
        let job = (settings.iter()).fold(job, |job, (name, value)| job.env(name, value));
        let dir = job.sandbox().dir();
        let mut ranks = job.run();
        for (place, version) in VERSIONS.into_iter().enumerate() {
            eprintln!("checking v{version} with {settings:?}");
            let pids = (0..processes).map(|n| ranks.rank(place * processes + n).pid());
            let logs: Vec<_> = pids.map(|pid| Log::read(&dir, pid, version)).collect();
            logs.iter().for_each(Log::assert_whole);
            check(&logs);
        }
    }
}
