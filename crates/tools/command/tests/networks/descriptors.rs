//! A rank that runs out of file descriptors, at any step of making a connection.

use support::{Child, Sandbox};

use crate::rig::*;

/// Leaves `poor` ever more descriptors, until they are enough.
fn run_out(poor: usize, step: usize) {
    on_each_libfabric(|new| {
        for spare in (0..60).step_by(step) {
            let Some((job, _hosts)) = new(2) else { return };
            let job = job.rank_env(poor, SPARE, spare.to_string());
            let mut trial = Trial::start(job.env("FABTRACE_TIMEOUT", "3s"));
            if trial.said(poor).0.is_none() {
                trial.succeeds();
                return assert!(spare >= 3, "{spare} cannot be enough");
            }
            let limit = format!("`ulimit -n` is {DESCRIPTORS}");
            trial.fails_with(poor, &["out of file descriptors", &limit, "takes 3 to 11"]);
            let finding = trial.finding();
            let summary = finding["summary"].as_str().unwrap();
            assert!(
                summary.ends_with("ran out of file descriptors."),
                "{spare}: {finding:#}"
            );
            assert_eq!(finding["culprit"]["rank"], poor, "{spare}: {finding:#}");
        }
        panic!("no number of descriptors was enough");
    });
}

#[test]
fn a_dialler_without_descriptors_says_so_and_is_the_culprit() {
    run_out(0, 3);
}

#[test]
fn a_listener_without_descriptors_says_so_and_is_the_culprit() {
    run_out(1, 1);
}

#[test]
fn run_raises_the_soft_limit_to_the_hard_one() {
    let script = r#"ulimit -Sn 256; ulimit -Hn 900; exec "$0" run -- sh -c 'ulimit -Sn'"#;
    let sandbox = Sandbox::new();
    let mut shell = sandbox.command("sh");
    let run = Child::run(shell.args(["-c", script]).arg(support::command()));
    assert_eq!(run.success().stdout, "900\n");
}
