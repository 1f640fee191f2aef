//! Seeded faults in real processes: does the first finding name the culprit?
//!
//! By default each fault runs once. `CAMPAIGN=full` runs 140 faulty jobs and 24 healthy ones:
//!
//! ```text
//! CAMPAIGN=full cargo test --test campaign -- --nocapture
//! ```

#![cfg(feature = "recorder")]

use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, hint, thread};

use serde_json::Value;
use support::{Child, Sandbox};

/// Each fault, and the kind of finding that it should give.
const FAULTS: [(&str, &str); 7] = [
    ("hang", "never_posted"),
    ("kill", "died"),
    ("stop", "froze"),
    ("mismatch", "mismatch"),
    ("straggler", "straggler"),
    ("slow-rail", "slow_rail"),
    ("dead-rail", "lost_rail"),
];

/// What a culprit and an injected fault have in common.
const FIELDS: [&str; 3] = ["rank", "pid", "rail"];

fn is_full() -> bool {
    env::var_os("CAMPAIGN").is_some_and(|size| size == "full")
}

/// Runs one job of 4 to 8 ranks. `None` if this system has no namespaces for it.
fn run(fault: &str, seed: u64) -> Option<Value> {
    let (ranks, seed) = ((4 + seed % 5).to_string(), seed.to_string());
    let arguments = [
        "demo", "--json", "--fault", fault, "--ranks", &ranks, "--seed", &seed,
    ];
    let finished = Child::run(&mut Sandbox::new().fabtrace(&arguments));
    if finished.stderr.contains("needs network namespaces") {
        support::skip(&finished.stderr);
        return None;
    }
    Some(serde_json::from_str(&finished.success().stdout).expect("it prints JSON"))
}

/// Runs `work` beside two spinning threads for each core.
fn overloaded<T>(work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&stopped);
        for _ in 0..2 * thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while !stopped.load(Ordering::Relaxed) {
                    hint::spin_loop();
                }
            });
        }
        work()
    })
}

/// Whether the first finding is of this kind and names just what was injected.
fn names_culprit(outcome: &Value, kind: &str) -> bool {
    let first = &outcome["findings"][0];
    let is_right = |field| first["culprit"][field] == outcome["injected"][field];
    first["kind"] == kind && FIELDS.into_iter().all(is_right)
}

/// Whether any finding at all names something else.
fn names_innocent(outcome: &Value) -> bool {
    let findings = outcome["findings"].as_array().expect("it is a list");
    findings.iter().any(|finding| {
        FIELDS.into_iter().any(|field| {
            let blamed = &finding["culprit"][field];
            !blamed.is_null() && *blamed != outcome["injected"][field]
        })
    })
}

#[test]
fn the_first_finding_names_the_culprit_and_no_finding_an_innocent() {
    let each = if is_full() { 20 } else { 1 };
    let try_fault = |at: usize| {
        let ((fault, kind), first_seed) = (FAULTS[at], 101 * at as u64);
        let outcomes = (first_seed..first_seed + each).map_while(|seed| run(fault, seed));
        let judged = outcomes.map(|outcome| (names_culprit(&outcome, kind), outcome));
        let judged: Vec<(bool, Value)> = judged.collect();
        let named = judged.iter().filter(|(named, _)| *named).count();
        println!("{fault}: named in {named} of {}", judged.len());
        judged
    };
    // The ranks mostly sleep, so three jobs run at a time.
    let judged: Vec<(bool, Value)> = thread::scope(|scope| {
        let lanes = [&[0, 1, 2][..], &[3, 4, 5], &[6]]
            .map(|lane| scope.spawn(move || Vec::from_iter(lane.iter().copied().map(try_fault))));
        (lanes.into_iter())
            .flat_map(|lane| lane.join().expect("the demo runs"))
            .flatten()
            .collect()
    });
    let missed: Vec<String> = judged
        .iter()
        .filter(|(named, _)| !named)
        .map(|(_, o)| o.to_string())
        .collect();
    let innocent: Vec<String> = judged
        .iter()
        .filter(|(_, o)| names_innocent(o))
        .map(|(_, o)| o.to_string())
        .collect();
    let runs = judged.len();
    println!(
        "named in {} of {runs}, an innocent in {}",
        runs - missed.len(),
        innocent.len()
    );
    missed
        .iter()
        .for_each(|outcome| println!("missed: {outcome}"));
    assert!(innocent.is_empty(), "{innocent:#?}");
    assert!(missed.len() * 100 <= runs * 5, "too many were missed");
}

#[test]
fn healthy_jobs_give_no_finding_even_on_overloaded_cores() {
    let runs = if is_full() { 24 } else { 2 };
    let outcomes = (0..runs).filter_map(|seed| match seed % 2 {
        0 => overloaded(|| run("none", seed)),
        _ => run("none", seed),
    });
    let alarms: Vec<Value> = outcomes
        .filter(|outcome| outcome["verdict"] != "healthy")
        .collect();
    println!("a finding in {} of {runs} healthy jobs", alarms.len());
    assert!(alarms.is_empty(), "{alarms:#?}");
}
