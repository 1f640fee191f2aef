//! Where a process's time went, over the span of its ring.

use fabtrace_records::Recording;
use fabtrace_sink::Event;
use fabtrace_sink::event::{Direction, WaitFor};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Clock, End, seconds};
use crate::{Seconds, stats};

/// A shorter time with nothing open is only the step from one message to the next.
const MOMENT: Seconds = 0.002;

/// What a process does at an instant. Where its requests differ, the first of these counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    NotPolling,
    BackPressure,
    Wire,
    Peer,
    Gpu,
    /// Nothing is open: it computes, or it idles.
    Elsewhere,
}

impl Activity {
    pub(crate) const ALL: [Self; 6] = [
        Self::NotPolling,
        Self::BackPressure,
        Self::Wire,
        Self::Peer,
        Self::Gpu,
        Self::Elsewhere,
    ];

    /// Its name in JSON, and how it reads after a share of time.
    pub(crate) fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::NotPolling => ("not_polling", "with the proxy not polling"),
            Self::BackPressure => ("back_pressure", "under back-pressure"),
            Self::Wire => ("wire", "on the wire"),
            Self::Peer => ("peer", "waiting for peers"),
            Self::Gpu => ("gpu", "waiting for the GPU"),
            Self::Elsewhere => ("elsewhere", "outside the network"),
        }
    }

    fn of(waiting: WaitFor) -> Self {
        match waiting {
            WaitFor::BackPressure => Self::BackPressure,
            WaitFor::Wire => Self::Wire,
            WaitFor::Control | WaitFor::Data | WaitFor::Connect | WaitFor::Unknown => Self::Peer,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Breakdown {
    spent: [Seconds; Activity::ALL.len()],
    /// How often it had nothing open for more than a moment,
    pub(crate) rests: usize,
    /// and the median length of those rests.
    pub(crate) usual_rest: Seconds,
    pub(crate) poll_gaps: usize,
    /// The third longest time for which it had work open and nothing happened.
    pub(super) usual_pause: Seconds,
}

impl Breakdown {
    pub(crate) fn spent(&self, activity: Activity) -> Seconds {
        self.spent[activity as usize]
    }

    pub(crate) fn total(&self) -> Seconds {
        self.spent.iter().sum()
    }

    pub(crate) fn share(&self, activity: Activity) -> f64 {
        self.spent(activity) / self.total().max(f64::MIN_POSITIVE)
    }

    pub(crate) fn add(&mut self, other: &Self) {
        std::iter::zip(&mut self.spent, other.spent).for_each(|(sum, more)| *sum += more);
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = Seconds> {
        self.spent
            .into_iter()
            .chain([self.usual_rest, self.usual_pause])
    }

    /// Books up to `amount` of the time spent in `from` under `to`, and returns what is left.
    fn rebook(&mut self, from: Activity, to: Activity, amount: Seconds) -> Seconds {
        let moved = amount.min(self.spent(from));
        self.spent[from as usize] -= moved;
        self.spent[to as usize] += moved;
        amount - moved
    }
}

/// How long one end has had a request that waits for its peer.
#[derive(Debug, Default)]
struct Waiting {
    requests: usize,
    since: Seconds,
    total: Seconds,
}

#[derive(Debug, Default)]
pub(super) struct Sweep {
    breakdown: Breakdown,
    /// Earlier events are left out, because their neighbours may have been overwritten.
    from: Seconds,
    now: Option<Seconds>,
    requests: FxHashMap<(u64, Direction, u64), Activity>,
    /// How many requests are in each activity.
    counts: [usize; Activity::ALL.len()],
    waiting: FxHashMap<(u64, Direction), Waiting>,
    longest_pauses: [Seconds; 3],
    rests: Vec<Seconds>,
    not_polling: Seconds,
    gpu: Seconds,
}

impl Sweep {
    pub(super) fn new(recording: &Recording, clock: Clock) -> Self {
        let mut sweep = Self::default();
        let overwritten = recording.moment.overwritten_ns;
        if overwritten > 0 {
            sweep.from = clock.at(overwritten);
            for old in (recording.requests.iter()).filter(|r| r.started_ns <= overwritten) {
                let key = (old.conn, old.direction, old.msg);
                sweep.set(sweep.from, key, Some(Activity::of(old.waiting)));
            }
        }
        sweep
    }

    pub(super) fn record(&mut self, time: Seconds, event: &Event) {
        use Activity::{Peer, Wire};
        use Direction::{Recv, Send};
        if time < self.from {
            return;
        }
        match event {
            Event::SendStart(e) => self.set(time, (e.conn, Send, e.msg), Some(Wire)),
            Event::RecvStart(e) => self.set(time, (e.conn, Recv, e.msg), Some(Peer)),
            Event::SendComplete(e) => self.set(time, (e.conn, Send, e.msg), None),
            Event::RecvComplete(e) => self.set(time, (e.conn, Recv, e.msg), None),
            Event::WaitStart(e) => self.change(time, (e.conn, Send, e.msg), Activity::of(e.reason)),
            Event::WaitComplete(e) => self.change(time, (e.conn, Send, e.msg), Wire),
            Event::RecvSegmentComplete(e) => self.change(time, (e.conn, Recv, e.msg), Wire),
            Event::PollGap(e) => {
                self.breakdown.poll_gaps += 1;
                self.not_polling += seconds(e.duration_ns);
            }
            Event::OpComplete(e) => self.gpu += seconds(e.gpu_wait_ns),
            _ => {}
        }
    }

    /// Ends the sweep at `time`, and tells each end how long it has waited.
    pub(super) fn finish(mut self, time: Seconds, ends: &mut [End]) -> Breakdown {
        use Activity::{BackPressure, Elsewhere, Gpu, NotPolling, Peer, Wire};
        self.breakdown.usual_pause = self.longest_pauses[0];
        self.breakdown.rests = self.rests.len();
        self.breakdown.usual_rest = stats::median(self.rests.drain(..)).unwrap_or_default();
        self.advance(time);
        for end in ends {
            if let Some(waiting) = self.waiting.get(&(end.open.conn, end.open.direction)) {
                let lasting = (waiting.requests > 0).then_some(time - waiting.since);
                end.waited = waiting.total + lasting.unwrap_or(0.0);
            }
        }
        // These two are reported only afterwards, as sums.
        let mut breakdown = self.breakdown;
        [Peer, Wire, BackPressure]
            .into_iter()
            .fold(self.not_polling, |left, from| {
                breakdown.rebook(from, NotPolling, left)
            });
        [Elsewhere, Peer]
            .into_iter()
            .fold(self.gpu, |left, from| breakdown.rebook(from, Gpu, left));
        breakdown
    }

    fn advance(&mut self, time: Seconds) {
        let elapsed = self.now.map_or(0.0, |now| (time - now).max(0.0));
        self.now = Some(time);
        let busy = (Activity::ALL.into_iter()).find(|&a| self.counts[a as usize] > 0);
        self.breakdown.spent[busy.unwrap_or(Activity::Elsewhere) as usize] += elapsed;
        if busy.is_none() && elapsed >= MOMENT {
            self.rests.push(elapsed);
        }
        if busy.is_some() && elapsed > self.longest_pauses[0] {
            self.longest_pauses[0] = elapsed;
            self.longest_pauses.sort_by(f64::total_cmp);
        }
    }

    fn change(&mut self, time: Seconds, key: (u64, Direction, u64), activity: Activity) {
        if self.requests.contains_key(&key) {
            self.set(time, key, Some(activity));
        }
    }

    fn set(&mut self, time: Seconds, key: (u64, Direction, u64), new: Option<Activity>) {
        self.advance(time);
        let old = match new {
            Some(activity) => self.requests.insert(key, activity),
            None => self.requests.remove(&key),
        };
        old.inspect(|&old| self.counts[old as usize] -= 1);
        new.inspect(|&new| self.counts[new as usize] += 1);

        let [waited, waits] = [old, new].map(|activity| activity == Some(Activity::Peer));
        if waited != waits {
            let waiting = self.waiting.entry((key.0, key.1)).or_default();
            if waiting.requests > 0 {
                waiting.total += time - waiting.since;
            }
            waiting.since = time;
            waiting.requests = waiting.requests + usize::from(waits) - usize::from(waited);
        }
    }
}
