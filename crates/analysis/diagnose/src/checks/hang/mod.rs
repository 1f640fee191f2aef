//! Who a job that has stopped is waiting for.
//!
//! [`fronts`] finds the operations that block, [`waits`] lists what each process waits for, [`graph`] follows those waits to where they end,
//! and [`explain`] says what is there. All of it is about the time before the first error, since
//! a watchdog that ends a hang is not its cause.

mod absence;
mod circle;
mod explain;
mod fronts;
mod gather;
mod gpu;
mod graph;
mod start;
mod unexplained;
mod waits;
mod wire;

use fabtrace_records::Liveness;

use crate::job::{Job, Who};
use crate::{Finding, Kind};

use explain::silence;
pub(super) use unexplained::{outsider, unexplained};

pub(super) fn find(job: &Job) -> Option<Finding> {
    let hang = waits::Hang::find(job).and_then(|hang| hang.explain(&graph::ends(&hang)));
    match hang {
        Some(hang) if hang.kind != Kind::CannotTell => Some(hang),
        hang => stopped(job)
            .or(hang)
            .or_else(|| start::absent_from_init(job)),
    }
}

/// A stopped process is a finding even before anyone is seen to wait for it.
fn stopped(job: &Job) -> Option<Finding> {
    let stopped = job
        .recorded()
        .filter(|(_, process)| match process.liveness {
            Liveness::Stopped => true,
            Liveness::Running => {
                process.gaps.is_empty() && process.taken - process.alive > 2.0 * process.patience
            }
            _ => false,
        });
    let stopped: Vec<Who> = stopped.map(|(who, _)| who).collect();
    (!stopped.is_empty()).then(|| silence(job, &stopped))
}
