//! The checks, and which of their findings explain which.

mod coverage;
mod detours;
mod failure;
mod first_end;
mod habit;
mod hang;
mod host_fault;
mod lateness;
mod links;
mod mismatch;

pub(crate) use coverage::Check;
pub(crate) use first_end::was_cancelled;
pub(crate) use lateness::Survey;
pub(crate) use links::Comparison;

use self::detours::Detours;
use crate::job::Job;
use crate::{Finding, Kind};

/// What the checks found, and what they measured on the way.
#[derive(Debug, Default)]
pub(crate) struct Results {
    /// The most important first.
    pub(crate) findings: Vec<Finding>,
    pub(crate) checks: Vec<Check>,
    pub(crate) notes: Vec<String>,
    pub(crate) paths: Vec<Comparison>,
    pub(crate) lateness: Option<Survey>,
}

pub(crate) fn run(job: &Job) -> Results {
    let mut results = Results {
        checks: coverage::of_stoppage(job).into(),
        ..Results::default()
    };
    let (findings, has_stopped) = stoppage(job);
    results.findings = findings;
    let detours = Detours::new(job, has_stopped);
    if has_stopped {
        results.findings.extend(detours.besides(&results.findings));
    }
    // The last moments of a job that has stopped are slow for that reason.
    let (links, straggler, polling) = match has_stopped {
        true => [Some("the job has stopped"); 3],
        false => slowness(job, &detours, &mut results),
    }
    .into();
    results.notes.extend(detours.notes);
    results.checks.extend([
        Check::new("slow_rail", "slow links", links),
        Check::new("straggler", "stragglers", straggler),
        Check::new("not_polling", "starved proxy threads", polling),
    ]);
    results
}

/// Why the job stopped, and whether it did. A mismatch causes hangs and failures, and a hang causes
/// failures when a watchdog ends it, so each is believed before the next.
fn stoppage(job: &Job) -> (Vec<Finding>, bool) {
    if let Some(mut finding) = host_fault::find(job) {
        finding.evidence.extend(failure::first_error(job));
        return (vec![finding], true);
    }
    let hang = hang::find(job);
    let failure = match failure::find(job) {
        Some(failure) if failure.kind != Kind::CannotTell => Some(failure),
        failure => first_end::find(job).or(failure),
    };
    let hang = hang.or_else(|| failure.is_none().then(|| hang::unexplained(job))?);
    let is_told = |finding: &Finding| finding.kind != Kind::CannotTell;
    let hang = hang.map(|hang| match is_told(&hang) {
        true => hang,
        false => hang::outsider(job).unwrap_or(hang),
    });
    let has_stopped = hang.is_some() || failure.as_ref().is_some_and(is_told);
    let recent = mismatch::recent(job);
    let old = recent.is_none().then(|| mismatch::old(job)).flatten();
    let mut findings = match (recent, hang, failure) {
        (Some(mismatch), None, None) => vec![mismatch.because(
            "The job was not seen to stop. If it ran on, its results are wrong from there.",
        )],
        (Some(mismatch), ..) => vec![mismatch],
        (None, Some(hang), Some(failure)) if failure.kind == Kind::Failed => {
            match failure::is_fault_of_its_own(job) {
                true if !is_told(&hang) => vec![failure],
                true => vec![hang, failure],
                false => vec![hang],
            }
        }
        // A host that vanishes leaves no records, but its peers time out on it.
        (None, Some(hang), Some(failure))
            if !is_told(&hang) && failure::began_with_timeout(job) =>
        {
            vec![failure]
        }
        (None, hang, failure) => hang.or(failure).into_iter().collect(),
    };
    if let Some(first) = findings.first_mut() {
        first.evidence.extend(failure::first_error(job));
    }
    // The job ran on from it, so it is not what stopped the job.
    let old = old.map(|old| old.because("The job ran on, so its results are wrong from there."));
    let told = findings.iter().take_while(|found| is_told(found)).count();
    findings.splice(told..told, old);
    (findings, has_stopped)
}

/// Adds what slows the job down. Returns why links, stragglers and polling could not be checked.
fn slowness(job: &Job, detours: &Detours<'_>, results: &mut Results) -> [Option<&'static str>; 3] {
    let paths = links::compare(job);
    let timed = links::blame(job, &detours.credible(&paths));
    let mut is_explained = !timed.is_empty() || detours.are_weighty();
    let mut findings = detours.merge(timed);
    let has_messages = job.recorded().any(|(_, process)| !process.ends.is_empty());
    let has_flows = job
        .recorded()
        .any(|(_, p)| p.members.iter().any(|m| !m.flows.is_empty()));
    let links = paths.is_empty().then_some(match has_messages || has_flows {
        true => "no two paths have enough transfers of one size on record",
        false => "no traffic over a network is on record, and NCCL does not report NVLink's",
    });
    // A thread that does not poll makes its links look slow.
    if let Some(not_polling) = lateness::not_polling(job) {
        findings = [vec![not_polling], detours.still_out()].concat();
        is_explained = true;
    }
    let straggler;
    let late = match lateness::find(job) {
        Ok(lateness) => {
            (results.notes, results.lateness) = (lateness.notes, Some(lateness.survey));
            straggler = lateness.doubt;
            lateness.finding
        }
        Err(_) if job.comms.is_empty() => {
            straggler = Some("without the profiler, only those among ranks with even traffic show");
            lateness::by_idleness(job)
        }
        Err(reason) => {
            straggler = Some(reason);
            None
        }
    };
    // A slow link keeps its two ends in NCCL's kernels, so that other ranks seem to rest more.
    let late = late.filter(|_| !is_explained);
    results.paths = paths;
    results.findings.extend(findings.into_iter().chain(late));
    [
        links,
        straggler,
        (!has_messages).then_some("only fabtrace's transport sees its polling"),
    ]
}
