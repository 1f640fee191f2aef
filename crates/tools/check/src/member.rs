//! The life of one host: it starts its plugin, joins the leader, and does as it is told.

use std::io;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use fabtrace_words::printable;

use crate::host::{self, Host};
use crate::meeting::{self, Line};
use crate::messages::{Call, Hello, Reply};
use crate::{ENDED_BY, GRACE, Place, STARTED_BY};

/// How long after the verdict is due a member still waits for it.
const LAST_CALL: Duration = Duration::from_secs(1);
/// A member gives up on its prober sooner than the leader would on it, and so can say why.
const HEAD_START: Duration = Duration::from_secs(1);

/// How a member's part ended.
#[derive(Debug)]
pub(crate) enum Parting {
    Dismissed {
        healthy: bool,
    },
    /// It lost the leader or never found it, as this sentence says.
    CutOff(String),
}

/// Takes part over `line`, or else over one that it dials. Being turned away is an error.
pub(crate) fn take_part(
    place: &Place,
    began: Instant,
    worker: impl Fn() -> Command,
    line: Option<Line>,
) -> anyhow::Result<Parting> {
    let mut host = Host::start(worker, place.hosts, began + STARTED_BY);
    let leader = (place.meeting.as_ref()).map_or("rank 0".into(), |at| format!("rank 0 at {at}"));
    let rank = place.rank;
    // It keeps trying to the end. If it left sooner, the launcher might kill rank 0 as well.
    let deadline = began + ENDED_BY;
    let joined = match line {
        Some(line) => Ok(line),
        None => meeting::dial(
            place.meeting.as_ref().context("no meeting place")?,
            deadline,
        ),
    };
    let parting = match joined.and_then(|line| introduce(place, line, deadline)) {
        Ok((Call::Welcome(left), line)) => {
            let deadline = Instant::now() + left.min(ENDED_BY) + LAST_CALL;
            serve(&mut host, line, deadline).unwrap_or_else(|error| {
                Parting::CutOff(format!("rank {rank} lost {leader}: {error}"))
            })
        }
        Ok((Call::Refused(why), _)) => bail!("{leader} turned this host away: {}", printable(&why)),
        Ok(_) => Parting::CutOff(format!("{leader} did not welcome rank {rank}")),
        Err(error) => Parting::CutOff(format!("rank {rank} could not join {leader}: {error}")),
    };
    host.stop();
    Ok(parting)
}

fn introduce(place: &Place, mut line: Line, deadline: Instant) -> io::Result<(Call, Line)> {
    line.send(&Hello {
        version: env!("CARGO_PKG_VERSION").into(),
        host: host::name(),
        rank: place.rank,
        hosts: place.hosts,
    })?;
    Ok((line.receive(deadline)?, line))
}

fn serve(host: &mut Host, mut line: Line, deadline: Instant) -> io::Result<Parting> {
    loop {
        let reply = match line.receive(deadline)? {
            Call::Describe => Reply::Described(host.description().clone()),
            Call::Probe(order) => {
                let limit = order.limit().min(ENDED_BY) + GRACE - HEAD_START;
                host.probe(&order, deadline.min(Instant::now() + limit))
            }
            Call::Dismissed { healthy } => return Ok(Parting::Dismissed { healthy }),
            Call::Welcome(_) | Call::Refused(_) => {
                return Err(io::Error::other("it spoke out of turn"));
            }
        };
        // If the leader has stopped listening, its verdict may still be there to read.
        let _ = line.send(&reply);
    }
}
