//! Data that both ends are ready for, and that does not arrive.

use super::waits::{Awaited, Hang, Wait};
use crate::checks::links::STUCK_ADVICE;
use crate::job::{Job, Who};
use crate::summary::{End, Open};
use crate::{Finding, Kind, Seconds, stats, words};

/// A path on which nothing moves.
#[derive(Debug)]
struct Stuck {
    from: Who,
    to: Who,
    /// The sender's device and rail.
    rail: Option<(u32, u8)>,
    /// When the data that has not arrived was ready.
    since: Seconds,
    though: String,
}

impl<'a> Hang<'a> {
    pub(super) fn stuck_rail(&self, stuck: &[&Wait<'a>]) -> Option<Finding> {
        let job = self.job;
        let mut paths: Vec<Stuck> = stuck.iter().filter_map(|wait| path(job, wait)).collect();
        paths.sort_by_key(|path| (path.from, path.to, path.rail.is_none()));
        paths.dedup_by_key(|path| (path.from, path.to));
        let first = paths.first()?;
        let rail = paths.iter().find_map(|path| path.rail);
        let touches_all =
            |is_it: &dyn Fn(Who) -> bool| paths.iter().all(|p| is_it(p.from) || is_it(p.to));
        let ends = [first.from, first.to];
        let shared = stats::sole(
            ends.into_iter()
                .filter(|&end| touches_all(&|who| who == end)),
        );
        let on_one_host = |&end: &Who| touches_all(&|who| job[who].host == job[end].host);
        let shared_host = stats::sole(ends.into_iter().filter(on_one_host));

        let on = |who| rail.map(|(dev, rail)| format!(" on {}", job.rail_name(who, dev, rail)));
        let blame = |who| job.blame_rail(who, rail.map_or(0, |r| r.0), rail.map(|r| r.1));
        let is_one_pair = paths
            .iter()
            .all(|p| ends.contains(&p.from) && ends.contains(&p.to));
        let (culprit, summary) = match (shared, shared_host) {
            (Some(who), _) => {
                let way = match (
                    paths.iter().any(|p| p.from == who),
                    paths.iter().any(|p| p.to == who),
                ) {
                    (true, true) => "to or from",
                    (true, false) => "from",
                    (false, _) => "to",
                };
                let on = on(who).unwrap_or_default();
                (
                    blame(who),
                    format!("Nothing gets through{on} {way} {}.", job.name(who)),
                )
            }
            (None, Some(who)) if !is_one_pair => {
                let host = job[who].host.clone();
                let summary = format!(
                    "Nothing gets through to or from {}.",
                    host.as_deref().unwrap_or("one host")
                );
                (
                    crate::Culprit {
                        host,
                        ..Default::default()
                    },
                    summary,
                )
            }
            _ => {
                let (from, to) = (job.name(first.from), job.name(first.to));
                let (on, though) = (on(first.from).unwrap_or_default(), &first.though);
                let rail = rail.filter(|_| is_one_pair).map(|(_, rail)| rail);
                let culprit = match self.faulty_end(first).filter(|_| is_one_pair) {
                    Some(who) => blame(who),
                    None => crate::Culprit {
                        rail,
                        ends: is_one_pair.then(|| ends.map(|who| job.end_of_path(who))),
                        ..Default::default()
                    },
                };
                (
                    culprit,
                    format!("Nothing arrives{on} from {from} to {to}, though {though}."),
                )
            }
        };
        let pairs = (paths.iter())
            .map(|p| format!("{} to {}", job.short_name(p.from), job.short_name(p.to)));
        let finding = Finding::new(Kind::StuckRail, summary, STUCK_ADVICE)
            .blaming(culprit)
            .because(format!(
                "Stuck while both ends ran: {}.",
                words::list(pairs)
            ));
        Some(match (is_one_pair, finding.culprit.pid) {
            (true, None) => finding.because("The fault may be at either end, or between them."),
            (true, Some(_)) => {
                let name = self.faulty_end(first).map(|who| job.name(who))?;
                finding.because(format!(
                    "Other traffic or its link shows that the end at fault is {name}."
                ))
            }
            (false, _) => finding,
        })
    }

    /// The end of a stuck path that is at fault, if only its link has gone down, or if only the other
    /// has since done with a third rank what it cannot do here.
    fn faulty_end(&self, stuck: &Stuck) -> Option<Who> {
        let (job, ends) = (self.job, [stuck.from, stuck.to]);
        let has_gone_down = |&who: &Who| {
            let mut nics = job[who].clues.nics.iter().flat_map(|nics| &nics.value);
            nics.any(|nic| !nic.up && nic.at_start.as_ref().is_some_and(|start| start.up))
        };
        let routes = job.numbered_comms().flat_map(|comm| job.routes(comm));
        let flows = routes.filter(|it| it.sender.ready > 0 && it.receiver.done == it.sender.ready);
        let flows = flows.filter(|it| job[it.to.who].ends.is_empty());
        let flows = flows.map(|it| ([it.from.who, it.to.who], it.sender.ready_at));
        let messages = job.links().filter_map(|link| {
            let arrived = link.sender.transits(link.receiver);
            Some((
                [link.from, link.to],
                stats::max(arrived.map(|(sent, _)| sent.time))?,
            ))
        });
        let later = Vec::from_iter(
            flows
                .chain(messages)
                .filter(|&(_, sent)| sent > stuck.since),
        );
        // A NIC may have failed in one direction only.
        let works = |side: &usize| {
            later
                .iter()
                .any(|(pair, _)| pair[*side] == ends[*side] && *pair != ends)
        };
        stats::sole(ends.into_iter().filter(has_gone_down))
            .or_else(|| Some(ends[1 - stats::sole((0..2).filter(works))?]))
    }
}

fn path(job: &Job, wait: &Wait<'_>) -> Option<Stuck> {
    let (from, to, rail, though) = match wait.on {
        Awaited::Wire(end, open) => {
            let (from, to, dev) = match end.sends() {
                true => (wait.who, job.peer(end), end.open.dev),
                false => (job.peer(end), wait.who, end.open.peer_dev),
            };
            let rail = lost_rail(job, end, open).map(|rail| (dev, rail));
            (
                from,
                to,
                rail,
                format!("both have posted message {}", open.ordinal()),
            )
        }
        Awaited::Flow(route) => {
            let channel = route.sender.key.channel;
            let though =
                format!("on channel {channel} the one has data ready and the other a buffer");
            (route.from.who, route.to.who, None, though)
        }
        Awaited::SetUp(set_up) => {
            let peer = job.who(set_up.peer?);
            let (from, to) = if set_up.dials {
                (wait.who, peer)
            } else {
                (peer, wait.who)
            };
            (from, to, None, "both are trying to connect".to_owned())
        }
        _ => return None,
    };
    let since = match wait.on {
        Awaited::Flow(route) => route.sender.ready_at,
        Awaited::Wire(end, open) => {
            let theirs = job.other_end(end).and_then(|other| other.unfinished);
            let own = [end].into_iter().chain(job.other_end(end));
            let left = own
                .flat_map(|end| &end.samples)
                .filter(|it| it.msg == open.msg);
            let posted = theirs.into_iter().chain([open]).map(|it| it.started);
            stats::max(left.map(|sample| sample.time).chain(posted))?
        }
        _ => wait.since,
    };
    Some(Stuck {
        since,
        from,
        to,
        rail,
        though,
    })
}

/// The one rail on which the message has not left, or has left and not landed.
fn lost_rail(job: &Job, end: &End, open: Open) -> Option<u8> {
    let other = job.other_end(end)?;
    let (sender, receiver) = if end.sends() {
        (end, other)
    } else {
        (other, end)
    };
    let sampled = |end: &End| {
        let samples = end.samples.iter().filter(|sample| sample.msg == open.msg);
        samples.fold(0, |rails, sample| {
            rails | 1u8.unbounded_shl(sample.rail.into())
        })
    };
    let same = |end: &End| end.unfinished.filter(|theirs| theirs.msg == open.msg);
    let left = same(sender).map_or(0, |open| open.rails_busy | open.rails_done) | sampled(sender);
    let landed = same(receiver)?.rails_done | sampled(receiver);
    let lost = left & !landed;
    lost.is_power_of_two().then(|| lost.trailing_zeros() as u8)
}
