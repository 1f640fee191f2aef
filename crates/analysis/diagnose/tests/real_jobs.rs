//! Verdicts on the records of real PyTorch jobs of four ranks, each with a known fault.
//!
//! A sample's name begins with its transport: fabtrace's, NCCL's Socket, or none inside one host.
//! Those of the first release have no kernel events and no pace.

use std::path::Path;

use fabtrace_diagnose::Kind::{self, *};
use fabtrace_diagnose::{Options, Verdict};

/// The one finding, its rank and some words of it; or none for a healthy job.
type Truth = Option<(Kind, Option<i32>, &'static str)>;

#[rustfmt::skip]
const SAMPLES: &[(&str, Truth)] = &[
    ("fabtrace-ddp-slow-receiver", Some((SlowRail, Some(2), "(eth0) is slow from rank 1"))),
    ("fabtrace-experts-drifting-clock", Some((Straggler, Some(2), "on the CPU,"))),
    ("fabtrace-fsdp-slow-gpu", Some((Straggler, Some(2), "on the GPU,"))),
    ("fabtrace-pipeline-slow-cpu", Some((Straggler, Some(1), "up to"))),
    ("fabtrace-pipeline-unplugged", Some((StuckRail, None, "to rank 2"))),
    ("fabtrace-two-groups-order", Some((Deadlock, Some(3), "\"mesh_tp\" (ranks 2 and 3)"))),
    ("first-release-ddp-datatype", Some((Mismatch, Some(2), "ncclInt32"))),
    ("first-release-ddp-size", Some((Mismatch, Some(2), "2048 ×"))),
    ("first-release-fsdp-sigkill", Some((Died, Some(2), "died"))),
    ("first-release-pipeline-loader", Some((NeverPosted, Some(0), "the Send #35"))),
    ("first-release-pipeline-no-send", Some((NeverPosted, Some(2), "the Send #35"))),
    ("first-release-profiler-sigstop", Some((Died, Some(2), "died or froze"))),
    ("first-release-profiler-stuck-gpu", Some((CannotTell, None, "AllGather #40"))),
    ("one-host-ddp-exception", Some((Died, Some(2), "exited"))),
    ("one-host-experts-splits", Some((Mismatch, Some(2), "Send #81"))),
    ("one-host-fsdp-slow-cpu", Some((Straggler, Some(2), "on the CPU,"))),
    ("one-host-fsdp-stuck-gpu", Some((GpuStuck, Some(2), "AllGather #40"))),
    ("one-host-graph-slow-gpu", Some((Straggler, Some(2), "the CPU or the GPU"))),
    ("one-host-pipeline-healthy", None),
    ("one-host-two-groups-order", Some((Deadlock, Some(2), "the communicator of ranks 2 and 3"))),
    ("socket-ddp-before-first-collective", Some((NeverPosted, Some(2), "AllGather #0"))),
    ("socket-ddp-shape", Some((Mismatch, Some(0), "2048 ×"))),
    ("socket-ddp-slow-nic", Some((SlowRail, Some(2), "to rank 3"))),
    ("socket-ddp-unplugged", Some((StuckRail, None, "from rank 1"))),
    ("socket-graph-loader", Some((NeverPosted, Some(2), "#23 (in a CUDA graph)"))),
    ("socket-pipeline-loaded-cores", None),
    ("socket-pipeline-skipped-step", Some((Deadlock, Some(2), "usually calls Recv"))),
    ("socket-pipeline-slow-cpu", Some((Straggler, Some(2), "up to"))),
    ("socket-pipeline-stuck-gpu", Some((GpuStuck, Some(1), "Recv #35"))),
    ("socket-pipeline-unplugged", Some((StuckRail, None, "from rank 2"))),
    ("socket-two-groups-healthy", None),
    ("socket-two-groups-sigkill", Some((Died, Some(2), "died"))),
];

#[test]
fn each_sample_gets_its_true_verdict() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples");
    assert_eq!(samples.read_dir().unwrap().count(), SAMPLES.len());
    for &(name, truth) in SAMPLES {
        let report =
            fabtrace_diagnose::diagnose(&[samples.join(name)], &Options::default()).unwrap();
        let found = Vec::from_iter(report.findings.iter().map(|f| (f.kind, f.culprit.rank)));
        let expected = Vec::from_iter(truth.map(|(kind, rank, _)| (kind, rank)));
        assert_eq!(found, expected, "{name}:\n{report}");
        match truth {
            Some((.., words)) => assert!(
                report.findings[0].summary.contains(words),
                "{name}:\n{report}"
            ),
            None => assert_eq!(report.verdict, Verdict::Healthy, "{name}"),
        }
    }
}

#[test]
fn the_json_says_which_checks_could_not_be_run_and_how_late_each_rank_is() {
    let sample =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/one-host-pipeline-healthy");
    let report = fabtrace_diagnose::diagnose(&[sample], &Options::default()).unwrap();
    let json = serde_json::to_value(&report).unwrap();
    let checks = json["checks"].as_object().unwrap();
    let skipped = checks.iter().filter(|(_, check)| check["ran"] == false);
    assert!(
        skipped
            .clone()
            .map(|(name, _)| name)
            .eq(["not_polling", "slow_rail"])
    );
    assert!({ skipped }.all(|(_, check)| check["reason"].is_string()));
    let ranks = json["lateness"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| &row["rank"]);
    assert!(ranks.eq(&[0, 3, 1, 2]), "{report}");
    assert!(
        report
            .to_string()
            .contains("Not checked for slow links: no traffic")
    );
}

#[test]
fn a_rank_that_is_left_out_of_a_deadlock_is_not_blamed_for_it() {
    let sample =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/one-host-two-groups-order");
    for missing in 0..4 {
        let kept = (0..4).filter(|&file| file != missing);
        let files = Vec::from_iter(kept.map(|file| sample.join(format!("{file}.ftrec"))));
        let report = fabtrace_diagnose::diagnose(&files, &Options::default()).unwrap();
        assert!(
            matches!(report.findings[0].culprit.rank, None | Some(2)),
            "{report}"
        );
    }
}
