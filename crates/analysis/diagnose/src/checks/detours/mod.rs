//! Rails that the job has routed around.
//!
//! The transport says which rails its links have lost or have found slow. Those that mean more than
//! a passing hitch (`judge`) are put down to a NIC where that is safe (`blame`), and then put into
//! words (`describe`).

mod blame;
mod describe;
mod judge;

use self::blame::Group;
use self::judge::Trouble;
use super::links::Comparison;
use crate::job::{Job, Who};
use crate::{Finding, Kind};

/// Trouble that is over, and took less than this part of the job's time, explains no lateness.
const MIN_SHARE: f64 = 0.05;

/// All that the links of one job have done about their rails.
#[derive(Debug)]
pub(super) struct Detours<'a> {
    job: &'a Job,
    /// The worst first.
    groups: Vec<Group>,
    pub(super) notes: Vec<String>,
}

impl<'a> Detours<'a> {
    pub(super) fn new(job: &'a Job, has_stopped: bool) -> Self {
        let detours = judge::all(job, has_stopped).into_iter();
        let (mut passing, detours): (Vec<_>, _) =
            detours.partition(|it| it.trouble == Trouble::Passing);
        let groups = blame::all(job, detours);
        passing.retain(|it| !groups.iter().any(|group| group.explains(it)));
        Self {
            job,
            groups,
            notes: describe::passing(job, &passing),
        }
    }

    /// The findings that may follow those about why the job stopped: all but those about that rail.
    pub(super) fn besides(&self, stops: &[Finding]) -> Vec<Finding> {
        let is_told = |group: &Group| {
            stops.iter().any(|stop| match stop.culprit.rail {
                Some(rail) => rail == group.first().rail,
                None => stop.kind == Kind::StuckRail,
            })
        };
        let groups = self.groups.iter().filter(|group| !is_told(group));
        Vec::from_iter(groups.map(|group| describe::finding(self.job, group)))
    }

    /// The comparisons of times in transit that can still be believed. A rail that stands in for
    /// another is slow through no fault of its own, and one with a small share only seems to keep up.
    pub(super) fn credible(&self, paths: &[Comparison]) -> Vec<Comparison> {
        let is_credible = |it: &&Comparison| {
            let ends = [it.path.from, it.path.to];
            let mut detours = self.groups.iter().flat_map(|group| &group.detours);
            let mut own = self.job[it.path.from.0].detours.rails();
            match it.slow {
                true => !detours.any(|on| on.joins(ends) && Some(on.rail) != it.path.rail),
                false => !own.any(|on| (self.job.who(on.peer), on.peer_dev) == it.path.to),
            }
        };
        paths.iter().filter(is_credible).copied().collect()
    }

    /// Its findings and those from times in transit, with one for each fault.
    pub(super) fn merge(&self, mut timed: Vec<Finding>) -> Vec<Finding> {
        let (job, mut findings) = (self.job, Vec::new());
        for group in &self.groups {
            let is_in_it = |who: Who| group.detours.iter().any(|it| it.touches(who));
            let is_alike = |it: &mut Finding| {
                let far = it.culprit.far_end.as_ref();
                let far = far.and_then(|end| job.find(end.host.as_deref()?, end.pid?));
                let near = crate::detail::culprit(job, it);
                it.culprit.rail == Some(group.first().rail)
                    && (near.is_none() || near.into_iter().chain(far).any(is_in_it))
            };
            let mut alike = Vec::from_iter(timed.extract_if(.., is_alike));
            let own = describe::finding(job, group);
            // Times in transit may tell the two ends of a lone link apart.
            let knows_more = own.culprit.far_end.is_some()
                && matches!(&alike[..], [it] if it.culprit.pid.is_some() && it.culprit.far_end.is_none());
            findings.push(match alike.pop().filter(|_| knows_more) {
                Some(timed) => timed.because(describe::shares(&group.detours)),
                None => own,
            });
        }
        findings.extend(timed);
        findings
    }

    /// The findings that a thread which does not poll cannot explain.
    pub(super) fn still_out(&self) -> Vec<Finding> {
        let is_out =
            |group: &&Group| matches!(group.first().trouble, Trouble::Out | Trouble::JustOut);
        let groups = self.groups.iter().filter(is_out);
        Vec::from_iter(groups.map(|group| describe::finding(self.job, group)))
    }

    /// Whether they have slowed the job for long enough to make other ranks seem late.
    pub(super) fn are_weighty(&self) -> bool {
        let mut detours = self.groups.iter().flat_map(|group| &group.detours);
        detours.any(|it| {
            let span = self.job.end() - self.job[it.ends[0].0].started;
            it.holds || it.time >= MIN_SHARE * span
        })
    }
}
