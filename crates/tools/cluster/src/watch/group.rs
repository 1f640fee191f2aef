//! The ranks of one user and job id: when they are due a diagnosis, and when their findings expire.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fabtrace_diagnose::Kind;
use fabtrace_words::printable;

use super::case::{Alert, Case, Change, Opinion};
use super::{ROUND, Rules};
use crate::fleet::{Heard, Hearing};

#[derive(Debug)]
pub(super) struct Group {
    rules: Rules,
    since: Instant,
    ranks: BTreeMap<u64, Rank>,
    cases: Vec<Case>,
    due: Option<Instant>,
    /// Whether that is for news, and not by routine.
    is_urgent: bool,
    /// The pause between diagnoses that settle nothing. It doubles.
    pause: Duration,
    /// How many times in a row some summaries could not be had.
    pub(super) failures: u32,
}

#[derive(Debug)]
struct Rank {
    sign: Sign,
    /// When it was last in a roll call, and when its agent last answered one.
    listed: Instant,
    heard: Instant,
    /// When its findings expire, unless it is seen to run again.
    expiry: Instant,
    /// Its job's id and its node, once its host is lost.
    lost: Option<(String, String)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sign {
    Working,
    Failed,
    Still,
    Unheard,
    Lost,
    Ended,
}

impl Sign {
    fn of(Heard { pulse, hearing, .. }: Heard<'_>, grace: Duration) -> Self {
        match hearing {
            _ if pulse.has_ended() => Self::Ended,
            Hearing::Lost => Self::Lost,
            Hearing::Absent | Hearing::Unusable => Self::Unheard,
            Hearing::Answered if pulse.still >= grace.as_secs_f64() => Self::Still,
            Hearing::Answered if pulse.has_failed => Self::Failed,
            Hearing::Answered => Self::Working,
        }
    }

    fn runs(self) -> bool {
        matches!(self, Self::Working | Self::Failed | Self::Still)
    }
}

impl Rank {
    /// Whether it runs, or ran lately enough. A lost host is a finding only after the grace.
    fn is_current(&self, now: Instant, rules: &Rules) -> bool {
        let more = if self.sign == Sign::Lost {
            rules.grace
        } else {
            Duration::ZERO
        };
        self.sign.runs() || now < self.expiry + more
    }
}

impl Group {
    pub(super) fn new(now: Instant, rules: Rules) -> Self {
        Self {
            rules,
            since: now,
            ranks: BTreeMap::new(),
            cases: Vec::new(),
            due: None,
            is_urgent: false,
            pause: Duration::ZERO,
            failures: 0,
        }
    }

    pub(super) fn alerts(&self) -> impl Iterator<Item = &Alert> {
        self.cases.iter().flat_map(Case::alerts)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ranks.is_empty()
    }

    pub(super) fn runs(&self) -> bool {
        self.ranks.values().any(|rank| rank.sign.runs())
    }

    /// If it is due a diagnosis: the less, the sooner.
    pub(super) fn priority(&self, now: Instant) -> Option<(bool, Instant)> {
        self.due
            .filter(|&at| at <= now)
            .map(|at| (!self.is_urgent, at))
    }

    /// Takes one rank of a roll call.
    pub(super) fn hear(&mut self, now: Instant, heard: Heard<'_>) {
        let (sign, pulse) = (Sign::of(heard, self.rules.grace), heard.pulse);
        let before = self.ranks.remove(&pulse.process);
        let ago = Duration::try_from_secs_f64(pulse.silent).unwrap_or_default();
        let (last_heard, expiry) = match &before {
            // A round that ran long must not use up the time of a rank that ended during it.
            Some(before) if sign == Sign::Ended && before.sign.runs() => {
                let in_time = now + self.rules.linger.saturating_sub(ROUND);
                (before.heard, before.expiry.max(in_time))
            }
            Some(before) if !sign.runs() => (before.heard, before.expiry),
            None if !sign.runs() => (now, now + self.rules.linger.saturating_sub(ago)),
            _ => (now, now + self.rules.linger),
        };
        let rank = Rank {
            sign,
            listed: now,
            heard: last_heard,
            expiry,
            lost: (sign == Sign::Lost).then(|| (pulse.job_id.clone(), heard.node.to_owned())),
        };
        let before = before.map(|it| it.sign);
        if before != Some(sign) && rank.is_current(now, &self.rules) {
            match sign {
                Sign::Working if before.is_none() || self.alerts().next().is_none() => {
                    self.due.get_or_insert(now + self.rules.interval);
                }
                // Its launcher is about to end the others.
                Sign::Ended => self.hurry(now + ROUND / 2),
                _ => self.hurry(now),
            }
        }
        self.ranks.insert(pulse.process, rank);
    }

    /// Ends a roll call. Returns the findings that expire.
    pub(super) fn end_roll(&mut self, now: Instant) -> Vec<Alert> {
        // An agent that has started anew has forgotten those that it kept only in memory.
        for rank in self.ranks.values_mut().filter(|rank| rank.listed != now) {
            (rank.sign, rank.lost) = (Sign::Ended, None);
        }
        (self.ranks).retain(|_, rank| rank.listed == now || rank.is_current(now, &self.rules));
        let (current, over): (_, Vec<Case>) = (std::mem::take(&mut self.cases).into_iter())
            .partition(|case| self.is_current(&case.processes, now));
        self.cases = current;
        over.iter().flat_map(Case::alerts).cloned().collect()
    }

    /// Takes a diagnosis of each of its jobs. Each change comes with the place of its opinion, which is
    /// past the end for a job of which no record is left.
    pub(super) fn judge(
        &mut self,
        now: Instant,
        mut opinions: Vec<Opinion>,
    ) -> Vec<(usize, Change)> {
        let unheard = self.unheard(now);
        let is_waiting = |it: &Opinion| it.missing > 0 && self.is_current(&it.processes, now);
        if !opinions.iter().any(is_waiting) {
            opinions.extend(self.vanished(now, unheard.0));
        }
        let mut changes = Vec::new();
        for (at, opinion) in opinions.into_iter().enumerate() {
            if !self.is_current(&opinion.processes, now) {
                continue;
            }
            let is_its = |case: &Case| !case.processes.is_disjoint(&opinion.processes);
            let place = self.cases.iter().position(is_its).unwrap_or_else(|| {
                self.cases.push(Case::default());
                self.cases.len() - 1
            });
            let changed =
                self.cases[place].judge(now, &Opinion { unheard, ..opinion }, self.rules.grace);
            changes.extend(changed.into_iter().map(|change| (at, change)));
        }
        let is_still = self.ranks.values().any(|rank| rank.sign == Sign::Still);
        let is_unexplained = is_still && !self.cases.iter().any(Case::explains_a_stall);
        if is_unexplained || self.cases.iter().any(Case::is_unsettled) {
            self.try_again(now);
        } else {
            self.due = self.runs().then(|| now + self.rules.interval);
            (self.is_urgent, self.pause) = (false, Duration::ZERO);
        }
        changes
    }

    pub(super) fn try_again(&mut self, now: Instant) {
        self.pause = (self.pause * 2).max(ROUND / 2).min(self.rules.interval);
        (self.due, self.is_urgent) = (Some(now + self.pause), self.pause < self.rules.interval);
    }

    fn hurry(&mut self, by: Instant) {
        self.due = Some(self.due.map_or(by, |due| due.min(by)));
        (self.is_urgent, self.pause) = (true, Duration::ZERO);
    }

    fn is_current(&self, processes: &BTreeSet<u64>, now: Instant) -> bool {
        let mut known = processes.iter().filter_map(|it| self.ranks.get(it));
        known.any(|rank| rank.is_current(now, &self.rules))
    }

    /// For how long its silent agents have been silent, and whether their hosts are too. Of an agent
    /// that never answered, all that is known is that it has been since the group was first seen.
    fn unheard(&self, now: Instant) -> (Duration, bool) {
        let current = self
            .ranks
            .values()
            .filter(|it| it.is_current(now, &self.rules));
        let silent = current.filter(|it| matches!(it.sign, Sign::Unheard | Sign::Lost));
        let last = silent.max_by_key(|it| it.heard);
        let (since, is_lost) =
            last.map_or((self.since, false), |it| (it.heard, it.sign == Sign::Lost));
        (now - since, is_lost)
    }

    /// The job that was wholly on one host, which is lost. No other rank is there to wait for it.
    fn vanished(&self, now: Instant, silent_for: Duration) -> Option<Opinion> {
        let current = self
            .ranks
            .iter()
            .filter(|(_, it)| it.is_current(now, &self.rules));
        let lost =
            BTreeMap::from_iter(current.filter_map(|(&id, it)| Some((id, it.lost.as_ref()?))));
        let &first @ (job_id, node) = lost.values().next()?;
        let node = printable(node);
        lost.values().all(|&it| it == first).then(|| Opinion {
            processes: lost.keys().copied().collect(),
            alerts: vec![Alert {
                job_id: (!job_id.is_empty()).then(|| printable(job_id)),
                kind: Kind::NoRecord,
                host: Some(node.clone()),
                rank: None,
                nic: None,
                pod: None,
                summary: format!(
                    "The job has no ranks left but those on {node}, which does not answer."
                ),
                node: Some(node),
            }],
            quiet: silent_for.as_secs_f64(),
            missing: lost.len(),
            ..Opinion::default()
        })
    }
}
