//! The rails that a process's links have done without, or have given less to carry.

use fabtrace_records::{Outage, Recording, Weighting};
use fabtrace_sink::event::{Fault, Outcome};
use serde::{Deserialize, Serialize};

use super::trouble::peer;
use super::{Clock, Peer, seconds, stored};
use crate::Seconds;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Detours {
    pub(crate) lost: Vec<LostRail>,
    pub(crate) shared: Vec<SharedRail>,
}

/// One rail of one link, seen from this process.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct LinkRail {
    pub(crate) link: u64,
    pub(crate) dev: u32,
    pub(crate) rail: u8,
    pub(crate) peer: Peer,
    pub(crate) peer_dev: u32,
}

/// A rail that a link has lost, once or more.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LostRail {
    pub(crate) of: LinkRail,
    /// These five are about the latest loss.
    #[serde(with = "stored::choice")]
    pub(crate) fault: Fault,
    pub(crate) rails: u8,
    pub(crate) since: Seconds,
    pub(crate) until: Option<Seconds>,
    pub(crate) is_back: bool,
    pub(crate) losses: u64,
    /// When the first of the latest three losses was.
    pub(crate) third_latest: Option<Seconds>,
    /// The sum and the longest of the losses that have ended.
    pub(crate) out: Seconds,
    pub(crate) longest: Seconds,
    pub(crate) resent: u64,
}

/// A rail to which this process has given another share than to the link's other rails.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SharedRail {
    pub(crate) of: LinkRail,
    /// Its speed as a part of the others' average, if the shares have ever shown it to be slow,
    pub(crate) speed: Option<f64>,
    /// and the link's speed then, where 100 is that with equal shares.
    pub(crate) gain_percent: u32,
    /// Whether they still do.
    pub(crate) is_slow: bool,
    /// When they last changed if so, and otherwise when they last did.
    pub(crate) changed: Seconds,
    /// For how long it had been slow by then.
    pub(crate) slow: Seconds,
}

macro_rules! link_rail {
    ($event:expr) => {
        peer!($event).map(|peer| LinkRail {
            link: $event.link,
            dev: $event.dev,
            rail: $event.rail,
            peer,
            peer_dev: $event.peer_dev,
        })
    };
}

impl Detours {
    pub(super) fn new(recording: &Recording, clock: Clock) -> Self {
        let lost = |it: &Outage| {
            let third_latest = Some(it.earlier_ns[0]).filter(|&time_ns| time_ns != 0);
            Some(LostRail {
                of: link_rail!(it.lost.event)?,
                fault: it.lost.event.fault,
                rails: it.lost.event.rails,
                since: clock.at(it.lost.time_ns),
                until: it.ended.map(|ended| clock.at(ended.time_ns)),
                is_back: it.ended.is_some_and(|ended| ended.event == Outcome::Ok),
                losses: it.losses,
                third_latest: third_latest.map(|time_ns| clock.at(time_ns)),
                out: seconds(it.out_ns),
                longest: seconds(it.longest_ns),
                resent: it.resent_bytes,
            })
        };
        let shared = |it: &Weighting| {
            Some(SharedRail {
                of: link_rail!(it.latest.event)?,
                speed: it.slow_speed(),
                gain_percent: it.slow_gain_percent,
                is_slow: it.is_slow(),
                changed: clock.at(match it.is_slow() || it.slow_until_ns == 0 {
                    true => it.latest.time_ns,
                    false => it.slow_until_ns,
                }),
                slow: seconds(it.slow_ns),
            })
        };
        Self {
            lost: recording.outages.iter().filter_map(lost).collect(),
            shared: recording.weightings.iter().filter_map(shared).collect(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lost.is_empty() && self.shared.is_empty()
    }

    pub(crate) fn rails(&self) -> impl Iterator<Item = LinkRail> {
        (self.lost.iter().map(|it| it.of)).chain(self.shared.iter().map(|it| it.of))
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = Seconds> {
        let lost = self.lost.iter().flat_map(|it| [it.out, it.longest]);
        lost.chain(self.shared.iter().map(|it| it.slow))
    }

    pub(super) fn times(&mut self) -> impl Iterator<Item = &mut Seconds> {
        let lost = self.lost.iter_mut().flat_map(|it| {
            let latest = std::iter::once(&mut it.since).chain(&mut it.until);
            latest.chain(&mut it.third_latest)
        });
        lost.chain(self.shared.iter_mut().map(|it| &mut it.changed))
    }
}
