//! What failed first.
//!
//! One death makes its peers fail, and their exits make theirs fail. Each process's first error
//! points either at a peer or at itself, and the cause is where those pointers end.

use std::collections::BTreeMap;

use fabtrace_records::{HEARTBEAT, Liveness};
use fabtrace_sink::event::Fault;

use crate::job::{Job, Who};
use crate::summary::{Failure, Process, SILENCE};
use crate::{Finding, Kind, Seconds, stats, words};

pub(super) const DEATH_ADVICE: &str = "Read the end of its log. The other ranks only followed.";

/// A process whose trouble no other process explains.
#[derive(Debug)]
struct Origin<'a> {
    who: Who,
    /// The trouble began no earlier than this,
    earliest: Seconds,
    /// and no later than this.
    latest: Seconds,
    /// Its own first error, or else the first that a peer had because of it.
    error: Option<(Who, &'a Failure)>,
}

fn points_at_peer(fault: Fault) -> bool {
    matches!(
        fault,
        Fault::PeerDied | Fault::PeerUnreachable | Fault::PeerClosed
    )
}

pub(super) fn first(job: &Job) -> Option<(Who, &Failure)> {
    let firsts = job
        .recorded()
        .filter_map(|(who, p)| Some((who, p.failures.first()?)));
    stats::least(firsts, |(_, failure)| failure.time)
}

/// Whether the first error is one that neither a death nor a watchdog's abort would cause.
pub(super) fn is_fault_of_its_own(job: &Job) -> bool {
    let is_own = |fault| !matches!(fault, Fault::Aborted | Fault::CannotConnect);
    first(job).is_some_and(|(_, f)| !points_at_peer(f.fault) && is_own(f.fault))
}

pub(super) fn began_with_timeout(job: &Job) -> bool {
    first(job).is_some_and(|(_, failure)| failure.fault == Fault::PeerUnreachable)
}

pub(super) fn first_error(job: &Job) -> Option<String> {
    let (who, failure) = first(job)?;
    let (name, date) = (job.short_name(who), words::date(failure.time));
    let message = failure.message.trim_end_matches('.');
    Some(format!(
        "The first error was on {name}, at {date}: {message}."
    ))
}

pub(super) fn find(job: &Job) -> Option<Finding> {
    first(job)?;
    let mut origins = origins(job);
    origins.sort_by(|a, b| a.latest.total_cmp(&b.latest));
    let Some(first) = origins.first() else {
        return Some(partition(job));
    };
    if let Some((who, failure)) = first.error.filter(|&(who, _)| who == first.who) {
        return Some(own_fault(job, who, failure));
    }
    let together = origins.iter().filter(|o| o.earliest <= first.latest);
    let together: Vec<Who> = together.map(|origin| origin.who).collect();
    if is_harmless(job, &together) {
        return None;
    }
    Some(match others_outlived(job, &together, first.latest) {
        true => death(job, &together, first),
        false => Finding::new(
            Kind::CannotTell,
            "The ranks ended at about the same time, so none can be named as the first.",
            "That is how a job ends when it is cancelled, preempted or out of time. Read the \
             launcher's log.",
        ),
    })
}

fn origins(job: &Job) -> Vec<Origin<'_>> {
    let beat = HEARTBEAT.as_secs_f64();
    let mut origins = BTreeMap::<Who, Origin<'_>>::new();
    for (who, process) in job.recorded() {
        let Some(failure) = process.failures.first() else {
            // A rank that only talks over NVLink dies with no peer to notice.
            if process.liveness == Liveness::Dead
                && process.members.iter().any(|m| m.closed.is_none())
            {
                origins.entry(who).or_insert(Origin {
                    who,
                    earliest: process.alive,
                    latest: process.alive + SILENCE,
                    error: None,
                });
            }
            continue;
        };
        let peer = failure.peer.map(|peer| job.who(peer));
        let accused = match peer {
            Some(peer) if points_at_peer(failure.fault) || is_echo(job, peer, failure) => peer,
            _ => who,
        };
        if accused != who && !job[accused].failures.is_empty() {
            continue;
        }
        let origin = Origin {
            who: accused,
            earliest: match job[accused].liveness {
                Liveness::Dead | Liveness::Exited if accused != who => job[accused].alive,
                _ => failure.time - beat,
            }
            .min(failure.time),
            latest: failure.time,
            error: Some((who, failure)),
        };
        let known = origins.get(&accused);
        if known.is_none_or(|known| known.error.is_none() || origin.latest < known.latest) {
            origins.insert(accused, origin);
        }
    }
    origins.into_values().collect()
}

/// Whether the provider's error, or a refused dial, only shows that the peer had died.
fn is_echo(job: &Job, peer: Who, failure: &Failure) -> bool {
    match failure.fault {
        Fault::Fabric => job[peer].has_ended() && job[peer].alive <= failure.time,
        Fault::CannotConnect => super::host_fault::had_ended(job, peer, failure),
        _ => false,
    }
}

/// Ranks that have done all their work may leave without closing their connections.
fn is_harmless(job: &Job, ended: &[Who]) -> bool {
    let mut ends = job.processes.iter().flat_map(|process| &process.ends);
    let level = job.comms.iter().all(|comm| {
        let last =
            |seat: crate::job::Seat<'_>| seat.member.ops.iter().rev().find_map(|op| op.key());
        let mut lasts = job.seats(comm).map(last);
        lasts
            .next()
            .is_none_or(|first| lasts.all(|last| last == first))
    });
    let all_ended = (job.recorded()).all(|(_, process)| process.is_silent());
    let finished = |&who: &Who| match job[who].liveness {
        Liveness::Exited => true,
        _ => all_ended && !job.comms.is_empty(),
    };
    // A connection that was never made had work to do.
    let was_made = |p: &Process| p.failures.iter().all(|failure| p.has_made(failure));
    let has_worked = job
        .processes
        .iter()
        .flat_map(|p| &p.ends)
        .any(|end| end.messages > 0);
    level
        && has_worked
        && job.processes.iter().all(was_made)
        && ended.iter().all(finished)
        && ends.all(|end| end.unfinished.is_none())
}

/// Whether the rest of the job saw these end. If all are killed at once, some still go first.
fn others_outlived(job: &Job, ended: &[Who], time: Seconds) -> bool {
    let others = job.recorded().filter(|(who, _)| !ended.contains(who));
    let mut others = others.map(|(_, process)| process).peekable();
    let noticed = |process: &Process| !process.failures.is_empty();
    let lived_on =
        |p: &Process| p.alive > time + SILENCE || (noticed(p) && p.liveness != Liveness::Dead);
    others.peek().is_some() && (others.clone().any(lived_on) || others.all(noticed))
}

fn death(job: &Job, ended: &[Who], first: &Origin<'_>) -> Finding {
    let culprit = job.blame(ended);
    let name = job.group_name(ended);
    let fault = first.error.map(|(_, failure)| failure.fault);
    let (verb, advice) = match (fault, job[first.who].liveness) {
        (Some(Fault::PeerUnreachable), _) => (
            "stopped answering",
            "Check whether that host is up, and then its link and switch port.",
        ),
        (_, Liveness::Exited) => ("exited", DEATH_ADVICE),
        (Some(Fault::PeerClosed), _) => ("closed its connections", DEATH_ADVICE),
        _ => ("died", DEATH_ADVICE),
    };
    let mut finding = match culprit.host {
        Some(_) => {
            let summary = format!("{name} {verb} while the rest of the job was running.");
            Finding::new(Kind::Died, summary, advice).blaming(culprit)
        }
        None => {
            let summary = format!("{name} {verb} too close together to tell which was first.");
            Finding::new(Kind::CannotTell, summary, advice)
        }
    };
    if let &[who] = ended {
        finding = finding.because(match job[who].is_silent() {
            true => format!(
                "Its last sign of life was at {}, and it had no error of its own.",
                words::date(job[who].alive)
            ),
            false => "No record shows its end, but its peers name it.".to_owned(),
        });
    }
    let failed = job.recorded().filter(|(_, p)| !p.failures.is_empty());
    let followers = job.names(failed.map(|(who, _)| who));
    finding.because(format!("{followers} failed only after that."))
}

fn own_fault(job: &Job, who: Who, failure: &Failure) -> Finding {
    let name = job.name(who);
    let peer = failure.peer.map(|peer| job.who(peer));
    let peer_name = peer.map_or_else(|| "a peer".to_owned(), |peer| job.name(peer));
    let rail = job.rail_name(who, failure.dev, failure.rail);
    let mut culprit = job.blame(&[who]);
    let (summary, advice) = match failure.fault {
        Fault::Oversize => {
            let summary = format!(
                "{name} and {peer_name} disagree on a message's size: the send was larger than \
                 its receive."
            );
            let advice = "Compare the counts and datatypes that the two ranks passed to NCCL.";
            return Finding::new(Kind::Mismatch, summary, advice);
        }
        Fault::Protocol => {
            let summary = format!("{name} got a malformed message from {peer_name}.");
            let advice = "Check that all ranks load the same release of fabtrace, then look for \
                          memory errors on both hosts.";
            return Finding::new(Kind::Failed, summary, advice);
        }
        Fault::Aborted => (
            format!("{name} gave up its connections with work open, before anything else failed."),
            "Read its log for what made it abort: an exception, a watchdog or a signal.",
        ),
        fault => {
            let mut ends = job[who].ends.iter();
            let receives = ends.any(|end| end.open.conn == failure.conn && !end.sends());
            let (from, to) = match peer {
                Some(peer) if receives => (peer, name),
                _ => (who, peer_name),
            };
            let verb = match fault {
                Fault::RailDead => "delivered nothing",
                _ => "failed",
            };
            let at_fault = if fault == Fault::RailDead { from } else { who };
            culprit = job.blame_rail(at_fault, failure.dev, Some(failure.rail));
            let summary = format!("{rail} {verb} from {} to {to}.", job.name(from));
            (summary, super::links::STUCK_ADVICE)
        }
    };
    Finding::new(Kind::Failed, summary, advice).blaming(culprit)
}

/// Every accused process has errors of its own: each side of a cut blames the other.
fn partition(job: &Job) -> Finding {
    let lost = job.recorded().flat_map(|(who, process)| {
        let timeouts = (process.failures.iter()).filter(|f| f.fault == Fault::PeerUnreachable);
        timeouts.filter_map(move |failure| Some([who, job.who(failure.peer?)]))
    });
    let hosts = lost.map(|mut pair| {
        pair.sort_by_key(|&who| &job[who].host);
        (pair.map(|who| &job[who].host), pair)
    });
    let cuts: BTreeMap<_, _> = hosts.collect();
    let in_all = |&who: &Who| cuts.keys().all(|hosts| hosts.contains(&&job[who].host));
    let advice = "Check the links and switch ports of the hosts that the errors name. If they never \
                  connected, check routes and firewalls too.";
    match cuts.values().flatten().copied().find(in_all) {
        Some(who) if cuts.len() > 1 => {
            let on_host = (0..job.processes.len()).filter(|&p| job[p].host == job[who].host);
            let cut_off: Vec<Who> = on_host.collect();
            let summary = format!(
                "{} lost contact with the other hosts.",
                job.group_name(&cut_off)
            );
            Finding::new(Kind::Failed, summary, advice)
                .blaming(job.blame(&cut_off))
                .because(format!(
                    "All {} pairs of hosts that timed out include it.",
                    cuts.len()
                ))
        }
        _ => {
            let failed = job.recorded().filter(|(_, p)| !p.failures.is_empty());
            let names = job.names(failed.map(|(who, _)| who));
            let summary = format!("{names} lost each other, and each blames a peer.");
            Finding::new(Kind::CannotTell, summary, advice)
        }
    }
}
