//! Damage to a live file accuses nobody.

use std::fs;
use std::os::unix::fs::FileExt;

use fabtrace_diagnose::Report;
use fabtrace_records::{LiveFile, Writer};
use fabtrace_rundir::RunDir;
use fabtrace_sink::Event;

use crate::jobs::{Fault, Job, diagnose};
use crate::shapes::Shape;

const PAGE_WORDS: usize = 512;

/// Damages an innocent rank's live file in many ways, one at a time.
fn each_damage(job: &Job, rounds: u64, check: impl Fn(&Report, u64)) {
    let temp = tempfile::tempdir().unwrap();
    let dir = RunDir::create(&temp.path().join("run")).unwrap();
    let copies = temp.path().join("copies");
    fs::create_dir(&copies).unwrap();
    let (machine, now_ns) = job.run();
    for who in 0..job.ranks {
        let records = machine.records(who, now_ns, 0);
        let (first, last) = (records[0], records[records.len() - 1]);
        let Event::Process(process) = last.event else {
            panic!("{last:?}");
        };
        let file = LiveFile::create(
            &dir,
            "live",
            1 << 20,
            process,
            &[],
            (first.time_ns, first.time_ns),
        )
        .unwrap();
        let mut writer = Writer::new(file.store(), 1);
        (records.iter()).for_each(|record| writer.event(record.time_ns, &record.event));
        (0..2).for_each(|_| file.store().beat(last.time_ns, last.time_ns));
        file.renew();
        fs::copy(dir.entry("live.ftrec"), copies.join(format!("{who}.ftrec"))).unwrap();
    }
    let path = copies.join(format!("{}.ftrec", (job.culprit + 1) % job.ranks));
    let (whole, file) = (
        fs::read(&path).unwrap(),
        fs::File::options().write(true).open(&path).unwrap(),
    );
    let words = whole.as_chunks::<8>().0;
    let used = Vec::from_iter((2..words.len()).filter(|&at| words[at] != [0; 8]));
    for seed in 0..rounds {
        let mut random = fastrand::Rng::with_seed(seed);
        // The tables are a small part of the file, and matter the most.
        let among = if random.bool() { used.len() } else { 700 };
        let at = used[random.usize(..among)];
        let flipped = u64::from_le_bytes(words[at]) ^ 1 << random.u32(..64);
        let (at, bytes) = match random.u8(..4) {
            0 => (at, flipped.to_le_bytes().to_vec()),
            1 => (
                at,
                Vec::from_iter((0..8 * random.usize(1..8)).map(|_| random.u8(..))),
            ),
            2 => (at, vec![0; 8]),
            _ => (at - at % PAGE_WORDS, vec![0; 8 * PAGE_WORDS]),
        };
        file.write_all_at(&bytes, 8 * at as u64).unwrap();
        check(&diagnose(&copies), seed);
        file.write_all_at(&whole[8 * at..][..bytes.len()], 8 * at as u64)
            .unwrap();
    }
}

fn job(shape: Shape, fault: Fault) -> Job {
    let mut job = Job::new(shape, fault, true, 1);
    (job.ranks, job.culprit, job.steps, job.at) = (4, 2, 10, 8);
    job
}

#[test]
fn in_a_healthy_job_it_names_no_rank() {
    each_damage(
        &job(Shape::TensorByData, Fault::None),
        300,
        |report, seed| {
            let named = report
                .findings
                .iter()
                .filter_map(|finding| finding.culprit.rank);
            assert_eq!(named.count(), 0, "seed {seed}:\n{report}");
        },
    );
}

#[test]
fn in_a_stuck_job_it_names_no_other_rank_and_hides_nothing() {
    for (shape, fault) in [(Shape::Fsdp, Fault::GpuHang), (Shape::Ddp, Fault::Loader)] {
        each_damage(&job(shape, fault), 150, |report, seed| {
            let named = Vec::from_iter(report.findings.iter().map(|finding| finding.culprit.rank));
            assert_eq!(named, [Some(2)], "seed {seed}:\n{report}");
        });
    }
}
