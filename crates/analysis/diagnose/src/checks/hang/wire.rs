//! Data that both ends are ready for, and that does not arrive.

use super::waits::{Awaited, Hang, Wait};
use crate::checks::links::PATH_ADVICE;
use crate::job::{Job, Who};
use crate::summary::{End, Open};
use crate::{Finding, Kind, stats, words};

/// A path on which nothing moves.
#[derive(Debug)]
struct Stuck {
    from: Who,
    to: Who,
    /// The sender's device and rail.
    rail: Option<(u32, u8)>,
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
                let mut culprit = crate::Culprit::default();
                if is_one_pair {
                    let [near, far] = self.likelier_end(first.from, first.to);
                    culprit = blame(near);
                    culprit.far_end = job.far_end(far);
                }
                (
                    culprit,
                    format!("Nothing arrives{on} from {from} to {to}, though {though}."),
                )
            }
        };
        let pairs = (paths.iter())
            .map(|p| format!("{} to {}", job.short_name(p.from), job.short_name(p.to)));
        let finding = Finding::new(Kind::StuckRail, summary, PATH_ADVICE)
            .blaming(culprit)
            .because(format!(
                "Stuck while both ends ran: {}.",
                words::list(pairs)
            ));
        Some(match is_one_pair {
            true => finding.because("The fault may be at either end, or between them."),
            false => finding,
        })
    }

    /// The two ends of a stuck path. The sender comes first, unless it has exchanged data with some
    /// other rank since the receiver last did: a NIC or a cable mostly fails in both directions.
    fn likelier_end(&self, from: Who, to: Who) -> [Who; 2] {
        let job = self.job;
        let last_exchange = |who: Who| {
            let routes = job.numbered_comms().flat_map(|comm| job.routes(comm));
            let arrived = routes.filter(|route| {
                [route.from.who, route.to.who].contains(&who)
                    && route.sender.ready > 0
                    && route.receiver.done == route.sender.ready
            });
            stats::max(arrived.map(|route| route.sender.ready_at))
        };
        let is_flow = |wait: &Wait<'_>| matches!(wait.on, Awaited::Flow(_));
        match self.waits.iter().any(is_flow) && last_exchange(from) > last_exchange(to) {
            true => [to, from],
            false => [from, to],
        }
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
    Some(Stuck {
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
