//! The findings of one job. Diagnoses come and go, and one fault must give one finding.
//!
//! A fault looks different as it unfolds: a host is first silent and then dead, and a hang ends in
//! errors. So a finding keeps the labels that it was raised with for as long as its culprit is the same.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fabtrace_diagnose::{Finding, Kind, Report};
use fabtrace_words::printable;
use serde::Serialize;

/// A death or an error is no checkpoint, so the job need stand still for no longer than this.
const AFTER_FAILURE: Duration = Duration::from_secs(5);
/// How many findings of one job stand at a time.
const MAX_STANDING: usize = 8;

/// A finding, as far as its labels and one sentence tell it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub(super) struct Alert {
    pub(super) job_id: Option<String>,
    pub(super) kind: Kind,
    pub(super) host: Option<String>,
    pub(super) rank: Option<i32>,
    pub(super) nic: Option<String>,
    pub(super) node: Option<String>,
    pub(super) pod: Option<String>,
    pub(super) summary: String,
}

/// What one diagnosis says of one job.
#[derive(Debug, Clone, Default)]
pub(super) struct Opinion {
    pub(super) processes: BTreeSet<u64>,
    pub(super) alerts: Vec<Alert>,
    /// For how many seconds the job has stood still.
    pub(super) quiet: f64,
    /// How many of its processes have ended, and how many are not on record.
    pub(super) ended: usize,
    pub(super) missing: usize,
    pub(super) was_cancelled: bool,
    /// For how long the agents of the missing ones have been silent, and whether their hosts are too.
    pub(super) unheard: (Duration, bool),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Change {
    Raised(Alert),
    Cleared(Alert),
}

#[derive(Debug, Default)]
pub(super) struct Case {
    pub(super) processes: BTreeSet<u64>,
    /// Why the job stopped.
    stop: Option<Alert>,
    /// A job may run on from this, and never gets over it.
    mismatch: Option<Alert>,
    /// What slows it.
    slow: Vec<Slowness>,
    /// Whether the last diagnosis had a finding that was too young.
    is_ripening: bool,
}

#[derive(Debug)]
struct Slowness {
    alert: Alert,
    since: Instant,
    is_raised: bool,
    /// Whether the last diagnosis lacked it. One more clears it.
    was_missed: bool,
}

impl Alert {
    fn of(report: &Report, finding: &Finding) -> Self {
        let text = |it: &Option<String>| it.as_deref().map(printable);
        let culprit = &finding.culprit;
        Self {
            job_id: text(&report.job),
            kind: finding.kind,
            host: text(&culprit.host),
            rank: culprit.rank,
            nic: text(&culprit.nic),
            // Of two ends that may each be at fault, neither is to be drained.
            node: text(&culprit.node).filter(|_| culprit.far_end.is_none()),
            pod: text(&culprit.pod).filter(|_| culprit.far_end.is_none()),
            summary: printable(&finding.summary),
        }
    }

    /// Each label and its value, which is empty where it is not known.
    pub(super) fn labels(&self) -> [(&'static str, String); 7] {
        let text = |it: &Option<String>| it.clone().unwrap_or_default();
        [
            ("job_id", text(&self.job_id)),
            ("kind", self.kind.name()),
            ("host", text(&self.host)),
            (
                "rank",
                self.rank.map(|rank| rank.to_string()).unwrap_or_default(),
            ),
            ("nic", text(&self.nic)),
            ("node", text(&self.node)),
            ("pod", text(&self.pod)),
        ]
    }

    fn blames_the_same(&self, other: &Self) -> bool {
        self.host == other.host && self.rank.zip(other.rank).is_none_or(|(a, b)| a == b)
    }

    /// Whether it says more than `standing`, or puts that right.
    fn supersedes(&self, standing: &Self, opinion: &Opinion) -> bool {
        let blames_another = self.host.is_some() && !self.blames_the_same(standing);
        match (standing.kind, self.kind) {
            // The missing ranks are on record now.
            (Kind::NoRecord, _) if opinion.missing == 0 => opinion.ended == 0 || blames_another,
            (_, Kind::CannotTell) => false,
            (Kind::CannotTell, _) => true,
            (_, Kind::NoRecord) => false,
            // Once ranks give up, the record shows less than it did.
            _ => opinion.ended == 0 && blames_another,
        }
    }
}

impl Opinion {
    pub(super) fn of(report: &Report) -> Self {
        Self {
            processes: report.processes.iter().copied().collect(),
            alerts: report
                .findings
                .iter()
                .map(|it| Alert::of(report, it))
                .collect(),
            quiet: report.quiet,
            ended: report.ended,
            missing: report.missing,
            was_cancelled: report.was_cancelled,
            unheard: Default::default(),
        }
    }

    fn has_ended(&self) -> bool {
        self.ended == self.processes.len()
    }

    fn is_ripe(&self, kind: Kind, grace: Duration) -> bool {
        let has_stood = |time: Duration| self.quiet >= time.as_secs_f64();
        match kind {
            Kind::Died | Kind::Failed if self.was_cancelled => {
                !self.has_ended() && has_stood(grace)
            }
            Kind::Died | Kind::Failed => self.has_ended() || has_stood(grace.min(AFTER_FAILURE)),
            // That is how a job looks that was cancelled. One that still runs may yet show its culprit.
            Kind::CannotTell => !self.has_ended() && has_stood(grace.saturating_mul(2)),
            // An agent that is being restarted is no lost host.
            Kind::NoRecord => {
                let (time, is_lost) = self.unheard;
                time >= grace && (has_stood(grace) || (is_lost && self.has_ended()))
            }
            _ => has_stood(grace),
        }
    }
}

impl Case {
    pub(super) fn alerts(&self) -> impl Iterator<Item = &Alert> {
        let slow = self.slow.iter().filter(|it| it.is_raised);
        self.stop
            .iter()
            .chain(&self.mismatch)
            .chain(slow.map(|it| &it.alert))
    }

    pub(super) fn explains_a_stall(&self) -> bool {
        self.stop.is_some() || self.mismatch.is_some()
    }

    /// Whether another diagnosis soon may settle something.
    pub(super) fn is_unsettled(&self) -> bool {
        self.is_ripening || self.slow.iter().any(|it| !it.is_raised)
    }

    pub(super) fn judge(
        &mut self,
        now: Instant,
        opinion: &Opinion,
        grace: Duration,
    ) -> Vec<Change> {
        self.processes.extend(&opinion.processes);
        let mismatch = opinion.alerts.iter().find(|it| it.kind == Kind::Mismatch);
        let stop =
            (opinion.alerts.iter()).find(|it| it.kind.stops_the_job() && it.kind != Kind::Mismatch);
        let works = opinion.quiet < grace.as_secs_f64() && !opinion.has_ended();
        let mut changes = Vec::new();
        self.is_ripening = false;
        let new_mismatch = mismatch.filter(|_| self.mismatch.is_none());
        match (stop, &self.stop) {
            (None, _) if works || new_mismatch.is_some() => {
                changes.extend(self.stop.take().map(Change::Cleared))
            }
            (None, _) => {}
            (Some(new), Some(standing)) if !new.supersedes(standing, opinion) => {}
            (Some(new), _) if opinion.is_ripe(new.kind, grace) => {
                changes.extend(self.stop.replace(new.clone()).map(Change::Cleared));
                changes.push(Change::Raised(new.clone()));
            }
            (Some(_), _) => self.is_ripening = !opinion.has_ended() || opinion.unheard.1,
        }
        if let Some(mismatch) = new_mismatch {
            self.mismatch = Some(mismatch.clone());
            changes.push(Change::Raised(mismatch.clone()));
        }
        // Slowness is not looked for in a job that has stopped, and a missing rank may be the slow one.
        if opinion.has_ended() {
            self.slow.retain(|it| it.is_raised);
        } else if works && stop.is_none() && opinion.missing == 0 {
            self.judge_slowness(now, opinion, grace, &mut changes);
        }
        changes
    }

    fn judge_slowness(
        &mut self,
        now: Instant,
        opinion: &Opinion,
        grace: Duration,
        changes: &mut Vec<Change>,
    ) {
        let mut found = Vec::from_iter(opinion.alerts.iter().filter(|it| !it.kind.stops_the_job()));
        self.slow.retain_mut(|known| {
            let is_it =
                |it: &mut &Alert| it.kind == known.alert.kind && it.blames_the_same(&known.alert);
            let Some(&again) = Vec::from_iter(found.extract_if(.., is_it)).first() else {
                let is_over = std::mem::replace(&mut known.was_missed, true);
                changes.extend(
                    (known.is_raised && is_over).then(|| Change::Cleared(known.alert.clone())),
                );
                return known.is_raised && !is_over;
            };
            known.was_missed = false;
            if !known.is_raised && now - known.since >= grace {
                (known.alert, known.is_raised) = (again.clone(), true);
                changes.push(Change::Raised(again.clone()));
            }
            true
        });
        for alert in found {
            let is_it =
                |it: &Slowness| it.alert.kind == alert.kind && it.alert.blames_the_same(alert);
            if self.slow.len() < MAX_STANDING && !self.slow.iter().any(is_it) {
                self.slow.push(Slowness {
                    alert: alert.clone(),
                    since: now,
                    is_raised: false,
                    was_missed: false,
                });
            }
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use Kind::*;

    const GRACE: Duration = Duration::from_secs(10);

    /// A job of four ranks, each on a host of its own.
    pub(in crate::watch) fn opinion(
        found: &[(Kind, Option<i32>)],
        quiet: f64,
        ended: usize,
    ) -> Opinion {
        let alert = |&(kind, rank): &(Kind, Option<i32>)| Alert {
            job_id: None,
            kind,
            host: rank.map(|rank| format!("host{rank}")),
            rank,
            nic: None,
            node: None,
            pod: None,
            summary: format!("after {quiet} s"),
        };
        Opinion {
            processes: (0..4).collect(),
            alerts: found.iter().map(alert).collect(),
            quiet,
            ended,
            missing: usize::from(found.iter().any(|&(kind, _)| kind == NoRecord)),
            was_cancelled: false,
            unheard: (Duration::from_secs_f64(quiet), false),
        }
    }

    /// What changes with each of these diagnoses, which come 6 s apart.
    fn story(opinions: &[Opinion]) -> Vec<String> {
        let (mut case, start) = (Case::default(), Instant::now());
        let tell = |change: &Change| match change {
            Change::Raised(it) => format!("+{} {}", it.kind.name(), it.rank.unwrap_or(-1)),
            Change::Cleared(it) => format!("-{} {}", it.kind.name(), it.rank.unwrap_or(-1)),
        };
        let judge = |(at, opinion): (u64, _)| {
            case.judge(start + Duration::from_secs(6 * at), opinion, GRACE)
        };
        let changes = (0..).zip(opinions).map(judge);
        changes
            .map(|all| Vec::from_iter(all.iter().map(tell)).join(", "))
            .collect()
    }

    #[test]
    fn a_pause_is_a_finding_only_past_the_grace_and_until_the_job_works() {
        let pause = |quiet| opinion(&[(NeverPosted, Some(0))], quiet, 0);
        let told = story(&[
            pause(9.0),
            opinion(&[], 0.0, 0),
            pause(10.0),
            pause(16.0),
            opinion(&[], 0.1, 0),
        ]);
        assert_eq!(told, ["", "", "+never_posted 0", "", "-never_posted 0"]);
    }

    #[test]
    fn a_job_that_is_cancelled_during_a_checkpoint_or_at_work_gives_nothing() {
        assert_eq!(story(&[opinion(&[(NeverPosted, Some(0))], 3.0, 4)]), [""]);
        assert_eq!(story(&[opinion(&[(CannotTell, None)], 99.0, 4)]), [""]);
    }

    #[test]
    fn a_fault_keeps_its_first_labels_while_it_unfolds() {
        let told = story(&[
            opinion(&[(NoRecord, Some(2))], 11.0, 0),
            Opinion {
                missing: 1,
                ..opinion(&[(Died, Some(2))], 30.0, 0)
            },
            opinion(&[(NoRecord, Some(1))], 30.0, 0),
            Opinion {
                missing: 1,
                ..opinion(&[(Died, Some(0))], 30.0, 1)
            },
            opinion(&[], 0.0, 4),
        ]);
        assert_eq!(told, ["+no_record 2", "", "", "", ""]);
    }

    #[test]
    fn a_better_answer_replaces_a_finding() {
        let unknown = |quiet| opinion(&[(CannotTell, None)], quiet, 0);
        let told = story(&[
            unknown(12.0),
            unknown(20.0),
            opinion(&[(NoRecord, Some(1))], 26.0, 0),
            opinion(&[(GpuStuck, Some(3))], 32.0, 0),
        ]);
        assert_eq!(
            told,
            [
                "",
                "+cannot_tell -1",
                "-cannot_tell -1, +no_record 1",
                "-no_record 1, +gpu_stuck 3"
            ]
        );
    }

    #[test]
    fn a_death_needs_no_grace_once_the_job_stands_or_has_ended() {
        let death = |quiet, ended| opinion(&[(Died, Some(2))], quiet, ended);
        assert_eq!(story(&[death(1.0, 1), death(5.0, 1)]), ["", "+died 2"]);
        assert_eq!(story(&[death(0.0, 4)]), ["+died 2"]);
    }

    #[test]
    fn a_host_is_blamed_for_its_silence_only_after_the_grace_and_until_it_answers() {
        let silent = |seconds, is_lost, quiet, ended| Opinion {
            unheard: (Duration::from_secs(seconds), is_lost),
            ..opinion(&[(NoRecord, Some(1))], quiet, ended)
        };
        let back = opinion(&[(CannotTell, None)], 99.0, 0);
        let told = story(&[silent(2, true, 60.0, 0), silent(10, true, 68.0, 0), back]);
        assert_eq!(told, ["", "+no_record 1", "-no_record 1, +cannot_tell -1"]);
        let whole = opinion(&[(NeverPosted, Some(3))], 99.0, 1);
        assert_eq!(
            story(&[silent(10, true, 68.0, 0), whole])[1],
            "-no_record 1, +never_posted 3"
        );
        // The others were ended soon after it. Only a host that is gone can be why.
        assert_eq!(
            story(&[silent(10, false, 2.0, 4), silent(10, true, 2.0, 4)]),
            ["", "+no_record 1"]
        );
    }

    #[test]
    fn a_rank_that_was_asked_to_end_is_a_finding_only_if_the_rest_hang() {
        let asked = |quiet, ended| Opinion {
            was_cancelled: true,
            ..opinion(&[(Died, Some(2))], quiet, ended)
        };
        assert_eq!(story(&[asked(6.0, 1), asked(7.0, 4)]), ["", ""]);
        assert_eq!(story(&[asked(6.0, 1), asked(12.0, 1)]), ["", "+died 2"]);
    }

    #[test]
    fn a_mismatch_that_the_job_runs_on_from_stands_beside_later_faults() {
        let wrong = opinion(&[(Mismatch, Some(2))], 0.0, 0);
        let stuck = opinion(&[(NeverPosted, Some(2)), (Mismatch, Some(2))], 10.0, 0);
        let told = story(&[wrong.clone(), stuck, wrong, opinion(&[], 0.0, 0)]);
        assert_eq!(
            told,
            ["+mismatch 2", "+never_posted 2", "-never_posted 2", ""]
        );
    }

    #[test]
    fn slowness_must_last_for_the_grace_and_be_missed_twice() {
        let (slow, well) = (
            opinion(&[(Straggler, Some(1))], 0.0, 0),
            opinion(&[], 0.0, 0),
        );
        let partial = Opinion {
            missing: 1,
            ..well.clone()
        };
        let seen = [
            &slow, &well, &slow, &slow, &slow, &well, &slow, &partial, &partial, &well, &well,
        ];
        let told = story(&seen.map(Clone::clone));
        assert_eq!(
            told,
            [
                "",
                "",
                "",
                "",
                "+straggler 1",
                "",
                "",
                "",
                "",
                "",
                "-straggler 1"
            ]
        );
    }
}
