//! Tells a faulty rail from a passing hitch, link by link.
//!
//! Congestion, a starved CPU or one reset connection can cost a link a rail for a second or so.

use std::collections::BTreeMap;

use fabtrace_sink::event::Fault;

use crate::Seconds;
use crate::checks::links::Port;
use crate::job::{Job, Who};
use crate::summary::{LinkRail, LostRail, Process, SharedRail};

/// A sound rail that is lost is back in half of this time.
pub(super) const MIN_OUT: Seconds = 3.0;
/// One that has come back has shown that it can work, so it must have been out for longer.
const MIN_PAST_OUT: Seconds = 5.0;
/// A rail flaps if it is lost three times within this time.
const FLAP_WINDOW: Seconds = 600.0;
/// A process whose threads lack a core for more of the time may lose a rail for that reason.
const MAX_STARVATION: f64 = 0.1;
/// A rail is slow if its share has said so for this long,
const MIN_SLOW: Seconds = 3.0;
/// or in a short job for this part of its time.
const MIN_SLOW_SHARE: f64 = 0.2;

/// What is wrong with a rail. The worst comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trouble {
    /// It has stayed out, until now or until its link closed.
    Out,
    Flapping,
    /// It was out for long, and is back.
    WasOut,
    Slow,
    /// It is out, and may yet be back as soon as a sound rail is.
    JustOut,
    /// It was lost, and nothing says that it is faulty.
    Passing,
}

/// What one link has done about one rail.
#[derive(Debug, Clone, Copy)]
pub(super) struct Detour {
    /// For a slow rail, the sender comes first.
    pub(super) ends: [Port; 2],
    pub(super) rail: u8,
    pub(super) trouble: Trouble,
    /// Whether it lasts to the end of the record.
    pub(super) holds: bool,
    /// For how long in all the rail was out, or slow.
    pub(super) time: Seconds,
    pub(super) cost: Cost,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Cost {
    Lost {
        fault: Fault,
        rails: u8,
        losses: u64,
        resent: u64,
    },
    Slow {
        speed: f64,
        gain_percent: u32,
    },
}

impl Detour {
    pub(super) fn joins(&self, [one, other]: [Port; 2]) -> bool {
        self.ends == [one, other] || self.ends == [other, one]
    }

    pub(super) fn touches(&self, who: Who) -> bool {
        self.ends.iter().any(|end| end.0 == who)
    }
}

pub(super) fn all(job: &Job, has_stopped: bool) -> Vec<Detour> {
    // Once a job has stopped, a rail may be out for that very reason.
    let now = |who: Who| match has_stopped {
        true => job[who].active,
        false => job[who].seen(),
    };
    let mut views = BTreeMap::<_, Vec<_>>::new();
    for (who, process) in job.recorded() {
        for lost in &process.detours.lost {
            let key = (lost.of.link, lost.of.rail);
            views.entry(key).or_default().push((who, lost));
        }
    }
    let lost = views.values().filter_map(|views| {
        // Both ends tell of a loss, and one record may be older than the other.
        let is_sooner = |a: &LostRail, b: &LostRail| b.since - a.since > MIN_OUT;
        let latest = views
            .iter()
            .filter(|a| !views.iter().any(|b| is_sooner(a.1, b.1)));
        let &(who, lost) = latest.max_by_key(|(_, it)| (it.losses, it.until.is_some()))?;
        let resent = views.iter().map(|(_, it)| it.resent);
        loss(
            job,
            who,
            lost,
            now(who),
            resent.fold(0, u64::saturating_add),
        )
    });
    let mut detours = Vec::from_iter(lost);
    detours.retain(|it| !has_stopped || it.trouble != Trouble::JustOut);
    for (who, process) in job.recorded() {
        let shared = process.detours.shared.iter();
        detours.extend(shared.filter_map(|it| slowness(job, who, it, now(who))));
    }
    detours
}

fn ends(job: &Job, who: Who, of: LinkRail) -> [Port; 2] {
    [(who, of.dev), (job.who(of.peer), of.peer_dev)]
}

fn is_recent(job: &Job, time: Seconds) -> bool {
    job.recent.is_none_or(|recent| job.end() - time <= recent)
}

fn loss(job: &Job, who: Who, lost: &LostRail, now: Seconds, resent: u64) -> Option<Detour> {
    let mut ends = ends(job, who, lost.of);
    ends.sort_unstable();
    let latest = (lost.until.unwrap_or(now).min(now) - lost.since).max(0.0);
    // A watch wants to know what is wrong now, and anyone else what has been.
    let (longest, flapped_until) = match job.recent {
        Some(_) => (latest, job.end()),
        None if lost.is_back => (lost.longest, lost.since),
        None => (latest, lost.since),
    };
    let is_recent = lost.until.is_none_or(|until| is_recent(job, until));
    let flaps = (lost.third_latest).is_some_and(|first| flapped_until - first <= FLAP_WINDOW);
    // Its link closed too soon to tell, but a fault would have shown on the links that went on.
    let has_worked_on = (lost.until).is_some_and(|until| job[who].active - until > MIN_OUT);
    let is_starved = |&(who, _): &Port| job[who].starvation() > MAX_STARVATION;
    let stands_out = || match lost.rails {
        ..2 => !ends.iter().any(is_starved),
        _ => fares_worse(&job[who], lost),
    };
    let trouble = if is_recent && !lost.is_back && latest >= MIN_OUT {
        Trouble::Out
    } else if flaps && stands_out() {
        Trouble::Flapping
    } else if !is_recent {
        return None;
    } else if !lost.is_back && !has_worked_on {
        Trouble::JustOut
    } else if longest >= MIN_PAST_OUT && stands_out() {
        Trouble::WasOut
    } else {
        Trouble::Passing
    };
    let holds = lost.until.is_none();
    let (fault, rails, losses) = (lost.fault, lost.rails, lost.losses);
    Some(Detour {
        ends,
        rail: lost.of.rail,
        trouble,
        holds,
        time: lost.out + if holds { latest } else { 0.0 },
        cost: Cost::Lost {
            fault,
            rails,
            losses,
            resent,
        },
    })
}

/// Whether most other rails to that peer were lost less than half as often, or for less than half
/// as long. What strikes all rails alike is no NIC's fault.
fn fares_worse(process: &Process, lost: &LostRail) -> bool {
    let is_alike = |other: &&LostRail| {
        let way = |it: &LostRail| (it.of.peer.id, it.of.dev);
        way(other) == way(lost)
            && other.of.rail != lost.of.rail
            && other.losses.saturating_mul(2) >= lost.losses
            && (other.until.is_none() || 2.0 * other.out >= lost.out)
    };
    let alike = process.detours.lost.iter().filter(is_alike);
    let alike = alike.fold(0, |rails, it| rails | 1u8.unbounded_shl(it.of.rail.into()));
    2 * alike.count_ones() < u32::from(lost.rails)
}

fn slowness(job: &Job, who: Who, shared: &SharedRail, now: Seconds) -> Option<Detour> {
    let (speed, gain_percent, holds) = (shared.speed?, shared.gain_percent, shared.is_slow);
    let time = shared.slow
        + if holds {
            (now - shared.changed).max(0.0)
        } else {
            0.0
        };
    let is_lasting = time >= MIN_SLOW.min(MIN_SLOW_SHARE * (now - job[who].started));
    (is_lasting && (holds || is_recent(job, shared.changed))).then(|| Detour {
        ends: ends(job, who, shared.of),
        rail: shared.of.rail,
        trouble: Trouble::Slow,
        holds,
        time,
        cost: Cost::Slow {
            speed,
            gain_percent,
        },
    })
}
