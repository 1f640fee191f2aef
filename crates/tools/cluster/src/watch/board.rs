//! Which jobs there are, when each is due a diagnosis, and when its findings expire.
//!
//! Pulses do not say which ranks work together. So they are grouped by user and job id, and a diagnosis
//! sorts each group into its jobs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fabtrace_diagnose::Pulse;

use super::case::{Alert, Case, Change, Opinion};
use super::{ROUND, Rules};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) job_id: String,
    pub(super) user: u32,
}

#[derive(Debug)]
pub(super) struct Board {
    rules: Rules,
    groups: BTreeMap<Key, Group>,
}

#[derive(Debug, Default)]
struct Group {
    ranks: BTreeMap<u64, Rank>,
    cases: Vec<Case>,
    due: Option<Instant>,
    /// Whether that is for news, and not by routine.
    is_urgent: bool,
    /// The pause between diagnoses that settle nothing. It doubles.
    pause: Duration,
    is_postponed: bool,
}

#[derive(Debug, Clone, Copy)]
struct Rank {
    sign: Sign,
    /// When its findings expire, unless it is seen to run again.
    expiry: Instant,
    is_listed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sign {
    Working,
    Failed,
    Still,
    Unheard,
    Ended,
}

impl Sign {
    fn of(pulse: &Pulse, is_heard: bool, grace: Duration) -> Self {
        match () {
            () if pulse.has_ended() => Self::Ended,
            () if !is_heard => Self::Unheard,
            () if pulse.still >= grace.as_secs_f64() => Self::Still,
            () if pulse.has_failed => Self::Failed,
            () => Self::Working,
        }
    }

    fn runs(self) -> bool {
        !matches!(self, Self::Unheard | Self::Ended)
    }
}

impl Board {
    pub(super) fn new(rules: Rules) -> Self {
        let groups = BTreeMap::new();
        Self { rules, groups }
    }

    /// Takes a roll call: each rank, and whether its agent answered. Returns the findings that expire.
    pub(super) fn hear<'a>(
        &mut self,
        now: Instant,
        pulses: impl Iterator<Item = (&'a Pulse, bool)>,
    ) -> Vec<Alert> {
        let ranks = self
            .groups
            .values_mut()
            .flat_map(|it| it.ranks.values_mut());
        ranks.for_each(|rank| rank.is_listed = false);
        for (pulse, is_heard) in pulses {
            let (job_id, user) = (pulse.job_id.clone(), pulse.user);
            let group = self.groups.entry(Key { job_id, user }).or_default();
            group.hear(now, pulse, is_heard, &self.rules);
        }
        let mut expired = Vec::new();
        self.groups.retain(|_, group| {
            // An agent that has started anew has forgotten those that it kept only in memory.
            let gone = group.ranks.values_mut().filter(|rank| !rank.is_listed);
            gone.for_each(|rank| rank.sign = Sign::Ended);
            group
                .ranks
                .retain(|_, rank| rank.is_listed || now < rank.expiry);
            let ranks = &group.ranks;
            let over = group
                .cases
                .extract_if(.., |case| !is_current(ranks, &case.processes, now));
            over.for_each(|case| expired.extend(case.alerts().cloned()));
            !group.ranks.is_empty()
        });
        expired
    }

    /// The most urgent first.
    pub(super) fn due(&self, now: Instant) -> Vec<Key> {
        let mut due = Vec::from_iter(
            self.groups
                .iter()
                .filter(|(_, it)| it.due.is_some_and(|at| at <= now)),
        );
        due.sort_by_key(|(_, group)| (!group.is_urgent, group.due));
        due.into_iter().map(|(key, _)| key.clone()).collect()
    }

    /// Takes a diagnosis of each job of a group. Each change comes with the place of its opinion.
    pub(super) fn judge(
        &mut self,
        now: Instant,
        key: &Key,
        opinions: impl Iterator<Item = Opinion>,
    ) -> Vec<(usize, Change)> {
        let (group, mut changes) = (self.groups.entry(key.clone()).or_default(), Vec::new());
        for (at, opinion) in opinions.enumerate() {
            if !is_current(&group.ranks, &opinion.processes, now) {
                continue;
            }
            let is_its = |case: &Case| !case.processes.is_disjoint(&opinion.processes);
            let place = group.cases.iter().position(is_its).unwrap_or_else(|| {
                group.cases.push(Case::default());
                group.cases.len() - 1
            });
            let changed = group.cases[place].judge(now, &opinion, self.rules.grace);
            changes.extend(changed.into_iter().map(|change| (at, change)));
        }
        let has = |sign| group.ranks.values().any(|rank| rank.sign == sign);
        let is_unexplained = has(Sign::Still) && group.alerts().next().is_none();
        let is_unsettled = is_unexplained || group.cases.iter().any(Case::is_unsettled);
        let runs = group.ranks.values().any(|rank| rank.sign.runs());
        group.is_postponed = false;
        match is_unsettled {
            true if runs => group.try_again(now, &self.rules),
            _ => {
                (group.due, group.is_urgent, group.pause) = (
                    runs.then(|| now + self.rules.interval),
                    false,
                    Duration::ZERO,
                )
            }
        }
        changes
    }

    /// Takes the news that a group could not be diagnosed. Returns whether it could be the time before.
    pub(super) fn postpone(&mut self, now: Instant, key: &Key) -> bool {
        let group = self.groups.entry(key.clone()).or_default();
        group.try_again(now, &self.rules);
        !std::mem::replace(&mut group.is_postponed, true)
    }

    pub(super) fn alerts(&self) -> impl Iterator<Item = &Alert> {
        self.groups.values().flat_map(Group::alerts)
    }

    /// How many groups have a rank that runs.
    pub(super) fn running(&self) -> usize {
        let runs = |group: &&Group| group.ranks.values().any(|rank| rank.sign.runs());
        self.groups.values().filter(runs).count()
    }
}

impl Group {
    fn alerts(&self) -> impl Iterator<Item = &Alert> {
        self.cases.iter().flat_map(Case::alerts)
    }

    fn hear(&mut self, now: Instant, pulse: &Pulse, is_heard: bool, rules: &Rules) {
        let sign = Sign::of(pulse, is_heard, rules.grace);
        let before = self.ranks.get(&pulse.process).copied();
        let ago = Duration::try_from_secs_f64(pulse.silent).unwrap_or_default();
        let expiry = match (sign, before) {
            (Sign::Ended | Sign::Unheard, Some(before)) => before.expiry,
            (Sign::Ended, None) => now + rules.linger.saturating_sub(ago),
            _ => now + rules.linger,
        };
        let is_listed = true;
        self.ranks.insert(
            pulse.process,
            Rank {
                sign,
                expiry,
                is_listed,
            },
        );
        if before.map(|it| it.sign) == Some(sign) || expiry <= now {
            return;
        }
        let wait = match sign {
            Sign::Working if before.is_none() || self.alerts().next().is_none() => None,
            // Its launcher is about to end the others.
            Sign::Ended => Some(ROUND / 2),
            _ => Some(Duration::ZERO),
        };
        let due = now + wait.unwrap_or(rules.interval);
        self.due = Some(self.due.map_or(due, |known| known.min(due)));
        if wait.is_some() {
            (self.is_urgent, self.pause) = (true, Duration::ZERO);
        }
    }

    fn try_again(&mut self, now: Instant, rules: &Rules) {
        self.pause = (self.pause * 2).max(ROUND / 2).min(rules.interval);
        (self.due, self.is_urgent) = (Some(now + self.pause), self.pause < rules.interval);
    }
}

/// Whether any of these processes runs, or ran lately enough.
fn is_current<'a>(
    ranks: &BTreeMap<u64, Rank>,
    processes: impl IntoIterator<Item = &'a u64>,
    now: Instant,
) -> bool {
    let mut known = processes
        .into_iter()
        .filter_map(|process| ranks.get(process));
    known.any(|rank| rank.sign.runs() || now < rank.expiry)
}

#[cfg(test)]
mod tests {
    use fabtrace_diagnose::Kind;
    use fabtrace_records::Liveness;

    use super::super::case::tests::opinion;
    use super::*;

    struct Rig(Board, Instant);

    impl Rig {
        fn new() -> Self {
            let [grace, interval, linger] = [10, 60, 100].map(Duration::from_secs);
            Self(
                Board::new(Rules {
                    grace,
                    interval,
                    linger,
                }),
                Instant::now(),
            )
        }

        /// At `second`, one rank has been still for so long. Returns how many findings expire, and
        /// whether a diagnosis is due, which then finds `found`.
        fn round(
            &mut self,
            second: u64,
            state: Liveness,
            still: f64,
            found: Option<Kind>,
        ) -> (usize, bool) {
            let now = self.1 + Duration::from_secs(second);
            let silent = if state == Liveness::Dead { still } else { 0.0 };
            let pulse = Pulse {
                state,
                still,
                silent,
                ..Pulse::default()
            };
            let expired = self.0.hear(now, [(&pulse, true)].into_iter()).len();
            let due = self.0.due(now);
            for key in &due {
                let found = Vec::from_iter(found.map(|kind| (kind, Some(0))));
                let ended = if pulse.has_ended() { 4 } else { 0 };
                self.0
                    .judge(now, key, [opinion(&found, still, ended)].into_iter());
            }
            (expired, !due.is_empty())
        }
    }

    #[test]
    fn a_job_at_work_is_diagnosed_once_an_interval_whatever_its_checkpoints() {
        let mut rig = Rig::new();
        let is_due = |&second: &u64| {
            rig.round(second, Liveness::Running, (second % 10) as f64, None)
                .1
        };
        assert_eq!(
            Vec::from_iter((0..200).step_by(2).filter(is_due)),
            [60, 120, 180]
        );
    }

    #[test]
    fn a_stall_with_no_finding_is_diagnosed_at_once_and_then_ever_less_often() {
        let mut rig = Rig::new();
        let is_due = |&second: &u64| rig.round(second, Liveness::Running, second as f64, None).1;
        assert_eq!(
            Vec::from_iter((0..200).step_by(2).filter(is_due)),
            [10, 12, 14, 18, 26, 42, 74, 134, 194]
        );
    }

    #[test]
    fn a_finding_outlives_its_job_and_is_not_raised_again() {
        let (mut rig, died) = (Rig::new(), Some(Kind::Died));
        rig.round(0, Liveness::Running, 0.0, None);
        let mut standing = Vec::new();
        for second in (2..200).step_by(2) {
            let (expired, _) = rig.round(second, Liveness::Dead, second as f64, died);
            assert_eq!(expired, usize::from(second == 100));
            standing.extend(rig.0.alerts().map(|_| second));
        }
        assert_eq!(standing, Vec::from_iter((4..100).step_by(2)));
    }

    #[test]
    fn a_job_that_ended_long_before_the_watch_began_is_left_alone() {
        let mut rig = Rig::new();
        let round = |second| rig.round(second, Liveness::Dead, 500.0, Some(Kind::Died));
        assert!((0..100).map(round).all(|seen| seen == (0, false)));
    }
}
