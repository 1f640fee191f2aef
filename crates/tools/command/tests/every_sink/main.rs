//! Sinks in a whole job: all of them tell one story, and one that cannot start costs a warning.

#![cfg(all(
    feature = "log",
    feature = "lttng",
    feature = "nvtx",
    feature = "perfetto",
    feature = "prometheus",
    feature = "recorder"
))]

mod absent;
mod prometheus;
mod story;

use std::collections::BTreeSet;

use fabtrace_testkit::example_sinks;
use fabtrace_testkit::lttng::Daemon;
use fabtrace_testkit::nvtx::Recorder;
use support::{Child, Sandbox, python, wait_for};

use crate::prometheus::Prometheus;
use crate::story::Story;

const RANKS: usize = 3;
/// Sizes that go eagerly, in one segment and in one per rail.
const DEMO: &[&str] = &[
    "demo",
    "--json",
    "--ranks=3",
    "--rails=2",
    "--sizes=12,100K,3M",
];

#[test]
fn every_sink_gives_the_same_counts() {
    let Some(python) = python() else { return };
    let (sandbox, lttng, nvtx) = (Sandbox::new(), Daemon::start(), Recorder::build());
    let prometheus = Prometheus::start(&sandbox);
    let [in_c, in_rust] = example_sinks(sandbox.path()).map(|path| path.display().to_string());
    lttng.record("all", &["fabtrace:*"]);
    let filter = r#"bytes > 100000 && path == "write""#;
    lttng.record("large", &["fabtrace:send_complete", "--filter", filter]);

    let sinks = format!("recorder,nvtx,lttng,perfetto,prometheus,log,{in_c},{in_rust}");
    let mut demo = Child::spawn(
        (sandbox.fabtrace(DEMO).arg("--hold"))
            .envs(lttng.variables())
            .env("NVTX_INJECTION64_PATH", nvtx.library())
            .env("FABTRACE_SINKS", sinks)
            .env("FABTRACE_LOG_FORMAT", "json")
            .env("FABTRACE_PROMETHEUS_ADDR", "127.0.0.1:0"),
    );
    let truth = wait_for("the demo's summary", || {
        assert_eq!(demo.status(), None);
        demo.stdout().strip_suffix('\n').map(story::of_demo)
    });
    assert_eq!(
        truth.sent.messages,
        10 * 3 * 2 * (RANKS * (RANKS - 1)) as u64
    );
    assert_eq!(prometheus.story(RANKS), truth, "Prometheus");
    lttng.record("late", &["fabtrace:*"]);
    let stderr = demo.finish().success().stderr;
    assert!(!stderr.contains("WARN"), "{stderr}");

    assert_eq!(story::of_lttng(&lttng.read("all")), truth, "LTTng");
    assert_eq!(story::of_perfetto(&python, &sandbox), truth, "Perfetto");
    assert_eq!(story::of_nvtx(&nvtx.timeline()), truth, "NVTX");
    assert_eq!(story::of_log(&sandbox), truth, "the log");
    assert_eq!(story::of_example("C", &stderr), truth, "the C example");
    assert_eq!(
        story::of_example("Rust", &stderr),
        truth,
        "the Rust example"
    );

    let large = story::of_lttng(&lttng.read("large"));
    let sent = (large.sent.messages, large.sent.bytes);
    assert_eq!(
        sent,
        (truth.sent.messages / 3, (truth.sent.messages / 3) << 20)
    );

    let late = lttng.read("late");
    let count = |name| late.iter().filter(|event| event.name == name).count();
    let identity = ["process", "conn_open", "conn_close", "send_start"].map(count);
    assert_eq!(identity, [RANKS, 2 * RANKS, 2 * RANKS, 0]);
}

#[test]
fn the_view_by_device_has_every_byte_on_a_rail() {
    let (sandbox, nvtx) = (Sandbox::new(), Recorder::build());
    let demo = fabtrace_testkit::run(
        (sandbox.fabtrace(DEMO))
            .env("NVTX_INJECTION64_PATH", nvtx.library())
            .env("OFI_NCCL_NVTX_TRACE_DIMENSION", "PER_DEV"),
    );
    let Story { sent, .. } = story::of_demo(&demo.stdout);
    let timeline = nvtx.timeline();
    let domains = BTreeSet::from_iter(timeline.shown.iter().map(|shown| &*shown.domain));
    assert_eq!(
        domains,
        ["fabtrace dev 0_0", "fabtrace dev 0_1", "fabtrace ops"].into()
    );
    let mut on_rails = timeline.shown.clone();
    on_rails.retain(|shown| shown.domain != "fabtrace ops");
    let total = |names: &[&str]| story::total(&on_rails, names);
    assert_eq!(total(&["Send", "Recv"]).messages, 0);
    assert_eq!(total(&["Send_eager", "Send_write_seg"]).bytes, sent.bytes);
    assert_eq!(
        total(&["Eager_recv", "Recv_segment_complete"]).bytes,
        sent.bytes
    );
}
