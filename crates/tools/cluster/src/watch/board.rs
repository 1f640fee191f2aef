//! Which jobs there are.
//!
//! Pulses do not say which ranks work together. So they are grouped by user and job id, and a diagnosis
//! sorts each group into its jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::Rules;
use super::case::Alert;
use super::group::Group;
use crate::fleet::Heard;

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

impl Board {
    pub(super) fn new(rules: Rules) -> Self {
        let groups = BTreeMap::new();
        Self { rules, groups }
    }

    /// Takes a roll call. Returns the findings that expire.
    pub(super) fn hear<'a>(
        &mut self,
        now: Instant,
        ranks: impl Iterator<Item = Heard<'a>>,
    ) -> Vec<Alert> {
        for heard in ranks {
            let (job_id, user) = (heard.pulse.job_id.clone(), heard.pulse.user);
            let group = self.groups.entry(Key { job_id, user });
            group
                .or_insert_with(|| Group::new(now, self.rules))
                .hear(now, heard);
        }
        let expired = Vec::from_iter(self.groups.values_mut().flat_map(|it| it.end_roll(now)));
        self.groups.retain(|_, group| !group.is_empty());
        expired
    }

    /// The most urgent first.
    pub(super) fn due(&self, now: Instant) -> Vec<Key> {
        let due = self
            .groups
            .iter()
            .filter_map(|(key, it)| Some((it.priority(now)?, key)));
        BTreeSet::from_iter(due)
            .into_iter()
            .map(|(_, key)| key.clone())
            .collect()
    }

    /// One that is [`due`](Self::due).
    pub(super) fn group(&mut self, key: &Key) -> &mut Group {
        self.groups
            .get_mut(key)
            .expect("only a roll call removes a group")
    }

    pub(super) fn alerts(&self) -> impl Iterator<Item = &Alert> {
        self.groups.values().flat_map(Group::alerts)
    }

    /// How many groups have a rank that runs.
    pub(super) fn running(&self) -> usize {
        self.groups.values().filter(|it| it.runs()).count()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use fabtrace_diagnose::{Kind, Pulse};
    use fabtrace_records::Liveness;

    use super::super::case::tests::opinion;
    use super::*;
    use crate::fleet::Hearing;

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
            let expired = self
                .0
                .hear(
                    now,
                    [Heard {
                        pulse: &pulse,
                        node: "n",
                        hearing: Hearing::Answered,
                    }]
                    .into_iter(),
                )
                .len();
            let due = self.0.due(now);
            for key in &due {
                let found = Vec::from_iter(found.map(|kind| (kind, Some(0))));
                let ended = if pulse.has_ended() { 4 } else { 0 };
                self.0
                    .group(key)
                    .judge(now, vec![opinion(&found, still, ended)]);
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

    /// A round waits for the summaries of a busy agent.
    #[test]
    fn a_death_during_a_round_that_outlasts_the_linger_is_still_a_finding() {
        let mut rig = Rig::new();
        rig.round(0, Liveness::Running, 0.0, None);
        let stands = |&second: &u64| {
            rig.round(second, Liveness::Dead, second as f64, Some(Kind::Died));
            rig.0.alerts().next().is_some()
        };
        assert_eq!(
            Vec::from_iter((150..400).step_by(2).filter(stands)),
            Vec::from_iter((150..248).step_by(2))
        );
    }

    #[test]
    fn a_job_that_ended_long_before_the_watch_began_is_left_alone() {
        let mut rig = Rig::new();
        let round = |second| rig.round(second, Liveness::Dead, 500.0, Some(Kind::Died));
        assert!((0..100).map(round).all(|seen| seen == (0, false)));
    }

    #[test]
    fn a_job_that_vanishes_with_its_only_host_is_a_finding_unless_the_host_is_up() {
        for (hearing, stands) in [(Hearing::Lost, 10..110), (Hearing::Absent, 0..0)] {
            let (Rig(mut board, start), pulse) = (Rig::new(), &Pulse::default());
            let mut standing = Vec::new();
            for second in (0..200).step_by(2) {
                let now = start + Duration::from_secs(second);
                let hearing = if second == 0 {
                    Hearing::Answered
                } else {
                    hearing
                };
                board.hear(
                    now,
                    [Heard {
                        pulse,
                        node: "n",
                        hearing,
                    }]
                    .into_iter(),
                );
                for key in board.due(now) {
                    board.group(&key).judge(now, Vec::new());
                }
                let blamed = board.alerts().filter(|it| it.node.as_deref() == Some("n"));
                standing.extend(blamed.map(|_| second));
            }
            assert_eq!(standing, Vec::from_iter(stands.step_by(2)));
        }
    }
}
