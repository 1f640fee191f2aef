//! What a job's sinks have left behind.

use std::fs;

use fabtrace_records::{Reason, Recording};
use serde_json::Value;
use support::{Child, Sandbox, python, repository};

/// The copy that a rank's recorder has made for this reason, if it has.
pub(crate) fn copy_of(sandbox: &Sandbox, rank: i32, reason: Reason) -> Option<Recording> {
    let files = sandbox.files("ftrec").into_iter();
    let mut copies = files.map(|path| Recording::load(&path).unwrap());
    copies.find(|copy| (copy.process.rank, copy.moment.reason) == (rank, reason))
}

/// The sends that completed, by the log, whose lines must all be whole.
pub(crate) fn sends_in_log(sandbox: &Sandbox) -> u64 {
    let mut sends = 0;
    for path in sandbox.files("jsonl") {
        for line in fs::read_to_string(path).unwrap().lines() {
            let event: Value = serde_json::from_str(line).unwrap();
            sends += u64::from(event["target"] == "send_complete");
        }
    }
    sends
}

/// Asserts that the log and the Perfetto traces can be read, and that each has so many sends.
#[track_caller]
pub(crate) fn assert_sends(sandbox: &Sandbox, expected: u64) {
    assert_eq!(sends_in_log(sandbox), expected, "the log");
    let Some(python) = python() else { return };
    let mut reader = sandbox.command(python);
    reader.arg(repository().join("tests/tools/pftrace.py"));
    let summary = Child::run(reader.args(sandbox.files("pftrace"))).success();
    let summary: Value = serde_json::from_str(&summary.stdout).unwrap();
    assert_eq!(summary["slices"]["send"]["count"], expected, "Perfetto");
}
