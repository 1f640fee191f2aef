//! Errors that come from how a host is set up. They explain any wait, and no cable is at fault.

use fabtrace_sink::event::Fault;

use crate::job::{Job, Who};
use crate::summary::Failure;
use crate::{Culprit, Finding, Kind, Seconds, stats};

/// A failed dial is reported at least this long after it was refused.
const REPORTED_AFTER: Seconds = 0.2;

pub(super) fn find(job: &Job) -> Option<Finding> {
    let firsts = (job.recorded()).filter_map(|(who, p)| Some((who, p.failures.first()?)));
    let firsts = Vec::from_iter(firsts);
    // Its peers may notice sooner than it does, and take it for a dead rail.
    let exhausted = firsts.iter().filter(|(_, it)| it.fault == Fault::Exhausted);
    if let Some(&(who, failure)) = stats::least(exhausted, |(_, it)| it.time) {
        return Some(out_of_descriptors(job, who, failure));
    }
    let &(who, failure) = stats::least(&firsts, |(_, it)| it.time)?;
    let peer = job.who(failure.peer?);
    match failure.fault {
        Fault::Mtu => Some(too_large(job, who, peer, failure)),
        Fault::CannotConnect if !had_ended(job, peer, failure) => Some(no_way(job, who, peer)),
        // A host that is unplugged times out on others too, which then tells the two ends apart.
        Fault::PeerUnreachable
            if !job[who].has_made(failure)
                && job[peer].alive > failure.time - REPORTED_AFTER
                && job[peer].failures.is_empty() =>
        {
            Some(no_way(job, who, peer))
        }
        _ => None,
    }
}

/// Whether a dial was refused only because the peer was gone.
pub(super) fn had_ended(job: &Job, peer: Who, failure: &Failure) -> bool {
    job[peer].has_ended() && job[peer].alive <= failure.time - REPORTED_AFTER
}

fn out_of_descriptors(job: &Job, who: Who, failure: &Failure) -> Finding {
    let summary = format!("{} ran out of file descriptors.", job.name(who));
    let advice = "Raise its limit with `ulimit -n`. `fabtrace run` raises the soft limit to the \
                  hard one.";
    let finding = Finding::new(Kind::Failed, summary, advice).blaming(job.blame(&[who]));
    match super::failure::first(job).is_some_and(|(first, _)| first == who) {
        true => finding,
        false => finding.because(format!("It said: {}.", failure.message)),
    }
}

fn too_large(job: &Job, who: Who, peer: Who, failure: &Failure) -> Finding {
    let rail = job.rail_name(who, failure.dev, failure.rail);
    let (one, other) = (job.name(who), job.name(peer));
    let summary = format!("{rail} carries only small messages between {one} and {other}.");
    let advice = "Compare the MTU of both interfaces with that of each switch port and tunnel \
                  between them. `ping -M do -s SIZE` finds the largest packet that passes.";
    Finding::new(Kind::Failed, summary, advice).blaming(Culprit {
        rail: Some(failure.rail),
        ..between(job, who, peer)
    })
}

fn no_way(job: &Job, who: Who, peer: Who) -> Finding {
    let state = match job[peer].is_recorded() {
        true => "which was running",
        false => "which is not on record",
    };
    let (one, other) = (job.name(who), job.name(peer));
    let advice = "Check the routes and firewalls between the two addresses in the error, and that \
                  NCCL_SOCKET_IFNAME names a network that all hosts share. `fabtrace check` tests \
                  that without a job.";
    let summary = format!("{one} could not connect to {other}, {state}.");
    let finding = Finding::new(Kind::Failed, summary, advice).blaming(between(job, who, peer));
    let others = job.recorded().filter(|&(other, process)| {
        let first = process.failures.first();
        other != who && first.is_some_and(|it| !process.has_made(it))
    });
    match Vec::from_iter(others.map(|(other, _)| other)) {
        others if others.is_empty() => finding,
        others => finding.because(format!("{} could not connect either.", job.names(others))),
    }
}

/// Neither end, since the fault may be at either or on the way.
fn between(job: &Job, from: Who, to: Who) -> Culprit {
    Culprit {
        ends: Some([from, to].map(|who| job.end_of_path(who))),
        ..Culprit::default()
    }
}
