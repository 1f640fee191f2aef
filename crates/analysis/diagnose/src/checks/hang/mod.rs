//! Who a job that has stopped is waiting for.
//!
//! [`waits`] lists what each process waits for, [`graph`] follows those waits to where they end,
//! and [`explain`] says what is there. All of it is about the time before the first error, since
//! a watchdog that ends a hang is not its cause.

mod absence;
mod circle;
mod explain;
mod graph;
mod waits;
mod wire;

use fabtrace_records::Liveness;

use crate::Finding;
use crate::job::{Job, Who};

pub(super) fn find(job: &Job) -> Option<Finding> {
    let hang = waits::Hang::find(job).and_then(|hang| hang.explain(&graph::ends(&hang)));
    hang.or_else(|| stopped(job))
}

/// A stopped process is a finding even before anyone is seen to wait for it.
fn stopped(job: &Job) -> Option<Finding> {
    let end = job.end();
    let stopped = (job.recorded())
        .filter(|(_, p)| p.liveness == Liveness::Stopped && end - p.alive >= p.patience);
    let stopped: Vec<Who> = stopped.map(|(who, _)| who).collect();
    (!stopped.is_empty()).then(|| explain::silence(job, &stopped))
}
