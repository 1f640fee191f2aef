//! What the plugin says it did, read from the `log` sink. This is how a test knows that it took the
//! path that it is named for.

use std::fs;

use serde_json::Value;
use support::{Job, Running};

/// Has the ranks log these events.
pub(crate) fn logging(job: Job, events: &str) -> Job {
    job.env("FABTRACE_SINKS", "log")
        .env("FABTRACE_LOG_FORMAT", "json")
        .env("FABTRACE_LOG_FILTER", events)
}

/// The fields of each `event` that any rank logged, in each rank's order.
pub(crate) fn logged(job: &Running, event: &str) -> Vec<Value> {
    let files = job.files("jsonl");
    assert!(!files.is_empty(), "no rank left a log");
    let text: String = files
        .iter()
        .map(|file| fs::read_to_string(file).unwrap())
        .collect();
    (text
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()))
    .filter(|line| line["target"] == event)
    .collect()
}

/// A number among an event's fields.
pub(crate) fn number(event: &Value, field: &str) -> usize {
    event[field]
        .as_u64()
        .unwrap_or_else(|| panic!("no {field} in {event}")) as usize
}
