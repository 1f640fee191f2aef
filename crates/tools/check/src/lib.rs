//! Tests a job's hosts, NICs and settings through the plugin, before the job.
//!
//! One process runs on each host, and learns its [`Place`] from the launcher. Each is a *member*
//! (`member`), which keeps the plugin in child processes (`host`), so that a crash or a hang there
//! is only a finding. Rank 0 is also the *leader* (`leader`). The members join it over plain TCP
//! (`meeting`), and it tells them whom to test. [`rounds`] chooses the pairs and lays the blame,
//! with no I/O, and `report` puts that into words.

#![forbid(unsafe_code)]

mod host;
mod launch;
mod leader;
mod meeting;
mod member;
mod messages;
mod report;
pub mod rounds;

use std::io;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

pub use crate::host::work;
pub use crate::launch::{Flags, Meeting, Place};
pub use crate::report::Report;

use crate::meeting::{Line, Roll};
use crate::member::Parting;

/// By when, from its start, a host's plugin must have started.
const STARTED_BY: Duration = Duration::from_secs(10);
/// By when, from the leader's start, all must have joined.
const JOINED_BY: Duration = Duration::from_secs(12);
/// By when the verdict is due. What is left of 30 s is for hearing of it, and for exiting.
const ENDED_BY: Duration = Duration::from_secs(27);
/// How much later than it should a host may answer, before it counts as silent.
const GRACE: Duration = Duration::from_secs(5);

/// How the check ended on this host.
#[derive(Debug)]
pub enum Ending {
    /// Rank 0 found nothing.
    Healthy,
    /// Rank 0 found something.
    Findings,
    /// This host never heard the verdict, for the reason given.
    CutOff(String),
}

/// Takes this host's part in the check.
///
/// `worker` makes a command that calls [`work`]. `publish` is called on rank 0 before any host
/// ends, since a launcher may kill all once one has failed. Rank 1 calls it if it has lost rank 0.
pub fn run(
    place: &Place,
    worker: impl Fn() -> Command + Send + 'static,
    publish: impl FnOnce(&Report) -> io::Result<()>,
) -> anyhow::Result<Ending> {
    let began = Instant::now();
    let healthy = if place.rank == 0 {
        lead(place, began, worker, publish)?
    } else {
        match member::take_part(place, began, worker, None)? {
            Parting::Dismissed { healthy } => healthy,
            Parting::CutOff(why) => {
                if place.rank == 1 {
                    publish(&Report::without_leader(place, &why))?;
                }
                return Ok(Ending::CutOff(why));
            }
        }
    };
    Ok(if healthy {
        Ending::Healthy
    } else {
        Ending::Findings
    })
}

/// Leads on this thread, and is a member like the others on a second. Returns whether all is well.
fn lead(
    place: &Place,
    began: Instant,
    worker: impl Fn() -> Command + Send + 'static,
    publish: impl FnOnce(&Report) -> io::Result<()>,
) -> anyhow::Result<bool> {
    let (near, far) = Line::pair()?;
    let mut roll = Roll::open(place, began + ENDED_BY, near)?;
    let own = place.clone();
    let member = move || member::take_part(&own, began, worker, Some(far));
    let member = thread::Builder::new().spawn(member)?;

    let report = leader::conduct(place, began, &mut roll)?;
    let published = publish(&report);
    roll.dismiss(report.is_healthy());
    // Whatever became of it is in the report.
    let _ = member.join();
    published?;
    Ok(report.is_healthy())
}
