//! What each sink says that a job sent and received.

use std::fs;
use std::path::Path;

use fabtrace_testkit::lttng::Traced;
use fabtrace_testkit::nvtx::{Shown, Timeline};
use fabtrace_testkit::run;
use serde::Deserialize;
use serde_json::Value;
use support::{Sandbox, repository};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Story {
    pub(crate) sent: Total,
    pub(crate) received: Total,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
pub(crate) struct Total {
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
}

impl Total {
    fn add(&mut self, messages: u64, bytes: u64) {
        self.messages += messages;
        self.bytes += bytes;
    }
}

impl Story {
    fn event(&mut self, name: &str, bytes: impl FnOnce() -> u64) {
        match name {
            "send_complete" => self.sent.add(1, bytes()),
            "recv_complete" => self.received.add(1, bytes()),
            _ => {}
        }
    }
}

/// The demo counts its calls of the plugin, and knows nothing of events.
pub(crate) fn of_demo(summary: &str) -> Story {
    let sent = serde_json::from_str(summary).unwrap();
    Story {
        sent,
        received: sent,
    }
}

pub(crate) fn of_lttng(trace: &[Traced]) -> Story {
    let mut story = Story::default();
    for event in trace {
        story.event(&event.name, || event.number("bytes"));
    }
    story
}

pub(crate) fn of_log(sandbox: &Sandbox) -> Story {
    let mut story = Story::default();
    for path in sandbox.files("jsonl") {
        for line in fs::read_to_string(path).unwrap().lines() {
            let line: Value = serde_json::from_str(line).unwrap();
            story.event(line["target"].as_str().unwrap(), || {
                line["bytes"].as_u64().unwrap()
            });
        }
    }
    story
}

pub(crate) fn of_perfetto(python: &Path, sandbox: &Sandbox) -> Story {
    let mut reader = sandbox.command(python);
    reader.arg(repository().join("tests/tools/pftrace.py"));
    let summary: Value =
        serde_json::from_str(&run(reader.args(sandbox.files("pftrace"))).stdout).unwrap();
    let total = |name: &str| Total {
        messages: summary["slices"][name]["count"].as_u64().unwrap(),
        bytes: summary["slices"][name]["bytes"].as_u64().unwrap(),
    };
    Story {
        sent: total("send"),
        received: total("recv"),
    }
}

/// A `Recv` range starts with the size of its buffer, so what arrived is in its marks.
pub(crate) fn of_nvtx(timeline: &Timeline) -> Story {
    let mut shown = timeline.shown.clone();
    shown.retain(|shown| shown.domain.contains("_comm "));
    Story {
        sent: total(&shown, &["Send"]),
        received: Total {
            messages: total(&shown, &["Recv"]).messages,
            bytes: total(&shown, &["Eager_recv", "Recv_segment_complete"]).bytes,
        },
    }
}

/// The number and the payloads of the ranges and marks that have these names.
pub(crate) fn total(shown: &[Shown], names: &[&str]) -> Total {
    let mut total = Total::default();
    for shown in shown.iter().filter(|shown| names.contains(&&*shown.name)) {
        total.add(1, shown.bytes.unwrap());
    }
    total
}

pub(crate) fn of_example(language: &str, stderr: &str) -> Story {
    let (mut story, prefix) = (Story::default(), format!("{language} sink: "));
    for line in stderr.lines().filter(|line| line.starts_with(&prefix)) {
        let numbers = Vec::from_iter(line.split(' ').filter_map(|word| word.parse().ok()));
        let [sends, sent, recvs, received, 0] = numbers[..] else {
            panic!("not the totals of a sink that missed nothing: {line}");
        };
        story.sent.add(sends, sent);
        story.received.add(recvs, received);
    }
    story
}
