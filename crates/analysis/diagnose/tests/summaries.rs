//! Summaries give the verdicts that their records give, and no bytes can harm their reader.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fabtrace_clues::Clues;
use fabtrace_diagnose::{
    Collection, Kind, Options, Packed, Place, Pulse, Refusal, Report, Silence,
};
use fabtrace_records::{Ending, Liveness, Recording};
use miniz_oxide::deflate::compress_to_vec_zlib;
use miniz_oxide::inflate::decompress_to_vec_zlib;

/// The magic and the version.
const HEAD: usize = 16;

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests")
        .join(name)
}

fn recordings(sample: &Path) -> Vec<Recording> {
    let files = fabtrace_records::files_in(sample).unwrap();
    files
        .iter()
        .map(|file| Recording::load(file).unwrap())
        .collect()
}

fn pack(recording: &Recording, user: u32) -> Packed {
    let place = Place {
        node: Some(recording.process.host.to_string()),
        pod: None,
        user: Some(user),
    };
    Packed::summary(recording, place, Clues::default())
}

fn diagnose(parts: impl IntoIterator<Item = Packed>) -> Report {
    let collection = Collection::parse(&Packed::join(parts)).unwrap();
    collection.diagnose(&Options::default()).unwrap()
}

/// A hang of rank 2 under the profiler alone, with each rank on a host of its own.
fn spread_hang() -> Vec<Recording> {
    let mut ranks = recordings(&path("samples/socket-graph-loader"));
    for rank in &mut ranks {
        rank.process.host = format!("node{}", rank.process.rank).as_str().into();
    }
    ranks
}

#[test]
fn each_real_job_gets_the_same_report_from_its_summaries() {
    for sample in path("samples").read_dir().unwrap() {
        let sample = sample.unwrap().path();
        let files = fabtrace_records::files_in(&sample).unwrap();
        let direct = fabtrace_diagnose::diagnose(&files, &Options::default()).unwrap();
        let report = diagnose(recordings(&sample).iter().map(|it| pack(it, 0)));
        assert_eq!(
            report.to_string(),
            direct.to_string(),
            "{}",
            sample.display()
        );
        for finding in &report.findings {
            assert_eq!(serde_json::json!(finding.kind), finding.kind.name());
        }
    }
}

#[test]
fn a_file_of_version_1_opens_whole() {
    let report = fabtrace_diagnose::diagnose(&[path("formats")], &Options::default()).unwrap();
    let finding = &report.findings[0];
    assert_eq!(
        (finding.kind, finding.culprit.rank),
        (Kind::Deadlock, Some(3))
    );
    assert_eq!(
        (
            finding.culprit.pod.as_deref(),
            finding.culprit.node.as_deref()
        ),
        (Some("pod3"), Some("node3"))
    );
    assert!(finding.culprit.stack.is_some());
    assert_eq!(report.processes.len(), 4);
    assert_eq!(
        report.notes,
        ["The agent of spare gave no usable answer: it is off."]
    );
}

#[test]
fn a_silent_agent_is_blamed_only_for_ranks_that_can_be_its_own() {
    let ranks = spread_hang();
    let silence = |node: &str, had: Option<&[usize]>| {
        let pulse = |&rank: &usize| {
            let state = Liveness::Running;
            Pulse {
                state,
                ..Pulse::new(&ranks[rank], 0, None)
            }
        };
        let (node, why) = (node.to_owned(), "it is off".to_owned());
        Packed::silence(Silence {
            node,
            why,
            heard: if had.is_some_and(|it| it.len() > 1) {
                1.0
            } else {
                4e9
            },
            ranks: had.map(|it| it.iter().map(pulse).collect()),
        })
    };
    let blamed = |heard: &[usize], silences: &[Packed]| {
        let heard = heard.iter().map(|&rank| pack(&ranks[rank], 0));
        diagnose(heard.chain(silences.to_vec()))
            .findings
            .remove(0)
            .culprit
            .node
    };
    let (never_heard, heard_before) = (silence("node2", None), silence("node2", Some(&[2])));
    assert_eq!(
        blamed(&[0, 1, 3], std::slice::from_ref(&never_heard)).unwrap(),
        "node2"
    );
    assert_eq!(
        blamed(&[0, 1, 3], &[heard_before, silence("spare", None)]).unwrap(),
        "node2"
    );
    // The culprit is on record, whoever else is silent.
    assert_eq!(
        blamed(&[0, 1, 2], &[silence("node3", Some(&[3]))]).unwrap(),
        "node2"
    );
    assert_eq!(
        blamed(&[0, 1, 3], &[never_heard.clone(), silence("spare", None)]),
        None
    );
    assert_eq!(blamed(&[0, 1, 3], &[silence("spare", Some(&[]))]), None);
    // These were the ranks of an earlier job.
    assert_eq!(blamed(&[0, 1, 3], &[silence("spare", Some(&[2, 3]))]), None);
    assert_eq!(blamed(&[0, 1], &[never_heard]), None);
}

#[test]
fn a_watch_does_not_guess_and_knows_a_death_from_a_silence() {
    let ranks = spread_hang();
    let found = |had: Option<Vec<Pulse>>| {
        let heard = ranks[2].moment.started_ns as f64 / 1e9 + 1.0;
        let silence = Silence {
            node: "node2".into(),
            why: "it is off".into(),
            ranks: had,
            heard,
        };
        let parts = [0, 1, 3].map(|rank| pack(&ranks[rank], 0)).into_iter();
        let collection = Collection::parse(&Packed::join(parts.chain([Packed::silence(silence)])));
        let finding = collection
            .unwrap()
            .diagnose_all(Duration::MAX)
            .remove(0)
            .findings
            .remove(0);
        (finding.kind, finding.culprit.node)
    };
    let last = |state| {
        Some(vec![Pulse {
            state,
            silent: 0.0,
            ..Pulse::new(&ranks[2], 0, None)
        }])
    };
    let node = Some("node2".to_owned());
    assert_eq!(found(None), (Kind::NoRecord, None));
    assert_eq!(
        found(last(Liveness::Running)),
        (Kind::NoRecord, node.clone())
    );
    assert_eq!(found(last(Liveness::Dead)), (Kind::Died, node));
}

#[test]
fn one_users_records_have_no_say_in_the_job_of_another() {
    let ranks = spread_hang();
    let mut forged = ranks[0].clone();
    forged.moment.heartbeat_ns += 1_000_000_000;
    forged.latest.clear();
    let parts = ranks
        .iter()
        .map(|it| pack(it, 1000))
        .chain([pack(&forged, 1001)]);
    let mut reports = Collection::parse(&Packed::join(parts))
        .unwrap()
        .diagnose_all(Duration::MAX);
    reports.retain(|report| report.processes.len() == 4);
    let alone = diagnose(ranks.iter().map(|it| pack(it, 1000)));
    assert_eq!(reports[0].findings, alone.findings);
}

#[test]
fn a_job_is_cancelled_only_if_its_culprit_was_asked_to_end() {
    let sigterm = |wall_ns| {
        Some(Ending {
            wall_ns,
            status: Some(15),
        })
    };
    let mut ranks = recordings(&path("samples/one-host-ddp-exception"));
    // The end of a rank that exits is not always seen, and its launcher ends the others.
    ranks[2].moment.ending = None;
    let report = diagnose(ranks.iter().map(|it| pack(it, 0)));
    assert_eq!(
        (report.findings[0].culprit.rank, report.was_cancelled),
        (Some(2), false)
    );
    ranks[2].moment.ending = sigterm(ranks[2].moment.heartbeat_wall_ns);
    assert!(diagnose(ranks.iter().map(|it| pack(it, 0))).was_cancelled);
}

#[test]
fn jobs_with_no_id_that_run_at_once_stay_apart() {
    let mut ranks = spread_hang();
    let mut others = recordings(&path("samples/one-host-pipeline-healthy"));
    let first = ranks[0].moment;
    for (delay, other) in (1..).zip(&mut others) {
        // The highest rank starts first, and only its number is free in the job that hangs.
        other.process.rank += 1;
        other.process.job = ranks[0].process.job;
        let lived = other.moment.heartbeat_ns - other.moment.started_ns;
        other.moment.heartbeat_wall_ns = first.heartbeat_wall_ns + lived - delay * 100_000_000;
    }
    ranks.extend(others);
    let collection = Collection::parse(&Packed::join(ranks.iter().map(|it| pack(it, 0))));
    let reports = collection.unwrap().diagnose_all(Duration::MAX);
    assert!(reports.iter().map(|it| it.processes.len()).eq([4, 4]));
}

fn file_of(parts: &[Vec<u8>]) -> Vec<u8> {
    let mut file = Packed::join([])[..HEAD].to_vec();
    for part in parts.iter().map(Vec::as_slice).chain([&[][..]]) {
        file.extend((part.len() as u32).to_le_bytes().iter().chain(part));
    }
    file
}

#[test]
fn a_part_that_unpacks_to_too_much_is_refused() {
    let file = file_of(&[compress_to_vec_zlib(&vec![0; 17 << 20], 1)]);
    assert!(matches!(Collection::parse(&file), Err(Refusal::TooLarge)));
}

/// Changes are made both to the file, and inside its parts, where no checksum can catch them.
#[test]
fn fuzzed_summaries_are_refused_or_diagnosed() {
    let rounds = env::var("TEST_FUZZ_ROUNDS").map_or(30, |it| it.parse().unwrap());
    let (mut random, mut diagnosed) = (fastrand::Rng::with_seed(1), 0);
    for sample in [
        "fabtrace-pipeline-unplugged",
        "one-host-experts-splits",
        "socket-pipeline-slow-cpu",
        "first-release-fsdp-sigkill",
    ] {
        let part = |recording: &Recording| {
            let file = Packed::join([pack(recording, 0)]);
            file[HEAD + 4..file.len() - 4].to_vec()
        };
        let sound = Vec::from_iter(recordings(&path("samples").join(sample)).iter().map(part));
        for _ in 0..rounds {
            let mut file = file_of(&sound);
            let at = random.usize(..file.len() - 4);
            match random.bool() {
                true => file.truncate(at),
                false => file[at] ^= 1 << random.u8(..8),
            }
            // Only padding has no checksum.
            if let Ok(collection) = Collection::parse(&file) {
                assert_eq!(
                    collection
                        .diagnose(&Options::default())
                        .unwrap()
                        .processes
                        .len(),
                    sound.len()
                );
            }

            let (mut parts, which) = (sound.clone(), random.usize(..sound.len()));
            let mut plain = decompress_to_vec_zlib(&parts[which]).unwrap();
            for _ in 0..random.usize(1..6) {
                // The fields of the process itself are at the two ends.
                let (length, near) = (plain.len(), random.usize(1..400));
                let at = [near, length - near, random.usize(..length)][random.usize(..3)];
                let (any, near) = (random.u8(..), plain[at] ^ 1 << random.u8(..8));
                plain[at] = [0, 0x7f, 0xff, any, near, near][random.usize(..6)];
            }
            parts[which] = compress_to_vec_zlib(&plain, 0);
            let collection = Collection::parse(&file_of(&parts)).unwrap();
            for report in collection.diagnose_all(Duration::from_secs(30)) {
                assert!(!report.to_string().is_empty() && !report.html().is_empty());
                diagnosed += usize::from(report.processes.len() == sound.len());
            }
        }
    }
    assert!(
        diagnosed > rounds / 2,
        "only {diagnosed} changed summaries got as far as the checks"
    );
}
