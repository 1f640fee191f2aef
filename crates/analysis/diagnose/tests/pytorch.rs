//! Clues and Flight Recorder dumps of real PyTorch 2.11 jobs. The clues have format version 1.

use std::fs;
use std::path::{Path, PathBuf};

use fabtrace_diagnose::{Options, Report};
use serde_json::json;
use tempfile::TempDir;

const SHAPE: &str = "socket-ddp-shape";
const DUMP: &str = "nccl_trace_rank_0";

fn sample(name: &str) -> PathBuf {
    (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples")).join(name)
}

fn diagnose(paths: &[PathBuf]) -> Report {
    fabtrace_diagnose::diagnose(paths, &Options::default()).unwrap()
}

/// The job whose rank 0 passed a wrong shape, with one file replaced.
fn with_file(name: &str, bytes: &[u8]) -> Report {
    let dir = TempDir::new().unwrap();
    for file in fs::read_dir(sample(SHAPE)).unwrap().flatten() {
        fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
    }
    fs::write(dir.path().join(name), bytes).unwrap();
    diagnose(&[dir.path().into()])
}

/// The ranks, tensors and line of each call.
fn calls(report: &Report) -> Vec<String> {
    let calls = report.findings[0].calls.iter().map(|call| {
        let line = call.stack.first().map(ToString::to_string);
        format!(
            "{:?} {} {}",
            call.ranks,
            call.tensors,
            line.unwrap_or_default()
        )
    });
    calls.collect()
}

#[test]
fn calls_have_their_shapes_and_lines() {
    let report = diagnose(&[sample(SHAPE)]);
    let expected = [
        "[0] float32[2048] job.py:172 in reduce_metrics",
        "[1, 2, 3] float32[4096] job.py:172 in reduce_metrics",
    ];
    assert_eq!(calls(&report), expected);
    let culprit = &report.findings[0].culprit;
    assert_eq!(
        culprit.stack.as_ref().unwrap()[0].to_string(),
        "job.py:296 in loop"
    );
    assert!(culprit.gpu.as_ref().unwrap().starts_with("GPU-"));

    let report = diagnose(&[sample("fabtrace-two-groups-order")]);
    assert_eq!(
        calls(&report)[0],
        "[3] float32[] job.py:227 in norm_and_loss"
    );
    assert_eq!(report.html().matches(">out of turn<").count(), 1);
}

#[test]
fn a_dump_may_be_named_and_may_be_json() {
    let mut paths = Vec::from_iter((0..4).map(|n| sample(SHAPE).join(format!("{n}.ftrec"))));
    assert_eq!(calls(&diagnose(&paths)), [""; 0]);

    let recording = fabtrace_records::Recording::load(&paths[0]).unwrap();
    let entries = recording
        .records
        .iter()
        .filter_map(|record| match record.event {
            fabtrace_sink::Event::OpStart(op) => Some(json!({
                "profiling_name": "nccl:all_reduce",
                "time_created_ns": recording.moment.wall_ns(record.time_ns),
                "input_sizes": [[op.bytes / 8, 2]],
                "input_dtypes": ["Float"],
            })),
            _ => None,
        });
    let dump = json!({ "version": "2.10", "entries": Vec::from_iter(entries) });
    let dir = TempDir::new().unwrap();
    paths.extend([
        dir.path().join("mine-0.json"),
        sample(SHAPE).join("nccl_trace_rank_3"),
    ]);
    fs::write(&paths[4], format!("\u{feff}{dump:#}")).unwrap();
    let expected = [
        "[0] float32[1024, 2] ",
        "[3] float32[4096] job.py:172 in reduce_metrics",
    ];
    assert_eq!(calls(&diagnose(&paths)), expected);
}

#[test]
fn a_bad_file_costs_only_itself_and_the_note_says_why() {
    let whole = fs::read(sample(SHAPE).join(DUMP)).unwrap();
    for (name, bytes, why) in [
        (
            DUMP,
            &b"\x80\x02cbuiltins\nprint\n)R."[..],
            "names code to run",
        ),
        (DUMP, &whole[..whole.len() / 2], "cut short"),
        (DUMP, b"{}", "missing field `version`"),
        ("0.ftclue", b"FABTCLUE 2\n{}", "format version 2"),
        ("0.ftclue", b"FABTCLUE 1\n{\"proc", "cut short"),
    ] {
        let report = with_file(name, bytes);
        assert_eq!(report.findings[0].culprit.rank, Some(0));
        assert!(calls(&report).last().unwrap().starts_with("[1, 2, 3]"));
        let is_told = |note: &String| note.contains(name) && note.contains(why);
        assert!(report.notes.iter().any(is_told), "{report}");
    }
}

#[test]
fn the_dump_of_another_job_gives_no_line() {
    let foreign = fs::read(sample("fabtrace-two-groups-order").join(DUMP)).unwrap();
    assert_eq!(calls(&with_file(DUMP, &foreign)).len(), 1);
}
