//! Seeded faults in generated jobs of every shape, as the profiler alone sees them, over a network
//! and inside one host. `CAMPAIGN=full` runs 20 seeds of each case in place of one.

mod damage;
mod jobs;
mod machine;
mod shapes;

use fabtrace_diagnose::{Kind, Verdict};

use crate::jobs::{Fault, Job};
use crate::machine::MS;
use crate::shapes::Shape;

fn jobs(shapes: &[Shape], fault: Fault) -> impl Iterator<Item = Job> {
    let is_full = std::env::var_os("CAMPAIGN").is_some_and(|size| size == "full");
    let needs_network = matches!(fault, Fault::SlowLink | Fault::StuckLink);
    shapes.iter().flat_map(move |&shape| {
        (0..if is_full { 40 } else { 2 }).map(move |round| {
            let seed = round << 16 | (fault as u64) << 8 | shape as u64;
            Job::new(shape, fault, needs_network || round % 2 == 0, seed)
        })
    })
}

/// Runs a fault on these shapes. `expected` is the one finding, and words that it must have.
#[track_caller]
fn check(shapes: &[Shape], fault: Fault, expected: Option<(Kind, &str)>) {
    for job in jobs(shapes, fault) {
        judge(&job, expected);
    }
}

#[track_caller]
fn judge(job: &Job, expected: Option<(Kind, &str)>) {
    let report = job.diagnose();
    let found = Vec::from_iter(report.findings.iter().map(|f| (f.kind, f.culprit.rank)));
    let wanted = Vec::from_iter(expected.map(|(kind, _)| (kind, Some(job.culprit as i32))));
    assert_eq!(found, wanted, "{job:?}\n{report}");
    match expected {
        Some((_, words)) => assert!(
            report.findings[0].summary.contains(words),
            "{job:?}\n{report}"
        ),
        None => assert_eq!(report.verdict, Verdict::Healthy, "{job:?}\n{report}"),
    }
}

const EAGER: &[Shape] = Shape::ALL.split_last().unwrap().1;

#[test]
fn healthy_jobs_give_no_finding() {
    check(&Shape::ALL, Fault::None, None);
    check(&Shape::ALL, Fault::Cancel, None);
    check(&[Shape::Ddp, Shape::Fsdp], Fault::Chores, None);
}

#[test]
fn a_rank_that_never_posts() {
    check(
        &Shape::ALL,
        Fault::Loader,
        Some((Kind::NeverPosted, "never posted")),
    );
}

#[test]
fn a_stuck_gpu() {
    let shapes = [
        Shape::Ddp,
        Shape::Fsdp,
        Shape::TensorByData,
        Shape::Pipeline,
    ];
    check(
        &shapes,
        Fault::GpuHang,
        Some((Kind::GpuStuck, "has not begun")),
    );
}

#[test]
fn a_rank_that_is_stopped_or_killed() {
    check(&Shape::ALL, Fault::Stop, Some((Kind::Froze, "froze")));
    check(&Shape::ALL, Fault::Kill, Some((Kind::Died, "died")));
}

#[test]
fn mismatches() {
    check(
        &Shape::ALL,
        Fault::Datatype,
        Some((Kind::Mismatch, "ncclInt32")),
    );
    check(
        &[Shape::Experts, Shape::Pipeline],
        Fault::Splits,
        Some((Kind::Mismatch, "Recv of")),
    );
}

#[test]
fn deadlocks() {
    check(
        &[Shape::TensorByData],
        Fault::Order,
        Some((Kind::Deadlock, "usually calls")),
    );
    check(
        &[Shape::Pipeline],
        Fault::SkipStep,
        Some((Kind::Deadlock, "usually calls")),
    );
}

#[test]
fn stragglers() {
    check(
        EAGER,
        Fault::SlowCpu,
        Some((Kind::Straggler, "on the CPU,")),
    );
    check(
        &[Shape::Ddp, Shape::Fsdp],
        Fault::SlowGpu,
        Some((Kind::Straggler, "on the GPU,")),
    );
    check(
        &[Shape::Graph],
        Fault::SlowGpu,
        Some((Kind::Straggler, "the CPU or the GPU")),
    );
}

#[test]
fn stragglers_at_one_step_in_ten() {
    check(&Shape::ALL, Fault::Pauses, Some((Kind::Straggler, "late")));
}

#[test]
fn a_slow_link() {
    check(
        &Shape::ALL,
        Fault::SlowLink,
        Some((Kind::SlowRail, "is slow")),
    );
}

/// One stuck path may look the same whichever end has failed. The finding then gives both, and blames
/// neither.
#[test]
fn a_stuck_link() {
    for job in jobs(&Shape::ALL, Fault::StuckLink) {
        let report = job.diagnose();
        let found = &report.findings[0];
        let ends = found.culprit.ends.iter().flatten().map(|end| end.rank);
        let named = Vec::from_iter(ends.chain([found.culprit.rank]).flatten());
        assert_eq!(found.kind, Kind::StuckRail, "{job:?}\n{report}");
        assert!(named.contains(&(job.culprit as i32)), "{job:?}\n{report}");
    }
}

/// The ring of these jobs holds only their last steps.
#[test]
fn the_whole_run_counts_with_a_thousand_collectives_a_step() {
    let long = |fault| {
        let mut job = Job::new(Shape::Many, fault, false, 3);
        (job.ranks, job.culprit, job.steps, job.at, job.delay) = (4, 0, 30, 1, 25 * MS);
        job
    };
    judge(
        &long(Fault::SlowCpu),
        Some((Kind::Straggler, "on the CPU,")),
    );
    judge(
        &long(Fault::Datatype),
        Some((Kind::Mismatch, "something else")),
    );
}

#[test]
fn a_straggler_that_began_late_in_a_long_run() {
    let mut job = Job::new(Shape::Ddp, Fault::SlowCpu, false, 4);
    (job.ranks, job.culprit, job.steps, job.at, job.delay) = (4, 1, 8000, 7300, 10 * MS);
    judge(&job, Some((Kind::Straggler, "on the CPU,")));
}

/// Its layers repeat a thousand times as often as its pauses, which are no checkpoints for that.
#[test]
fn a_straggler_that_is_seconds_late_in_each_step_of_a_deep_model() {
    let mut job = Job::new(Shape::Many, Fault::SlowCpu, false, 5);
    (job.ranks, job.culprit, job.steps, job.delay) = (4, 0, 12, 2000 * MS);
    judge(&job, Some((Kind::Straggler, "on the CPU,")));
}
