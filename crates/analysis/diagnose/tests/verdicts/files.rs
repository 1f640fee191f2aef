//! Records that are missing, old, damaged or mixed up.

use std::fs;

use fabtrace_records::Recording;
use fabtrace_sink::{Kind as EventKind, Record};

use crate::scene::SECOND;
use crate::*;

/// Rank 2 of four has kept the others waiting for a minute.
fn hung(job: u64) -> Scene {
    let (mut scene, world) = trained_in(Scene::new(job, 4, 1), true);
    scene.post_without(&world, &[2]);
    scene.pass(60 * SECOND);
    scene
}

#[test]
fn a_missing_rank_is_named_only_if_nothing_else_fits() {
    let scene = hung(1);
    assert_finds(&scene.diagnose_without(&[2]), Kind::NoRecord, Some(2));
    assert_finds(&scene.diagnose_without(&[3]), Kind::NeverPosted, Some(2));
    let report = scene.diagnose_without(&[2, 3]);
    assert_finds(&report, Kind::CannotTell, None);
    assert_says(&report, "There is no record of ranks 2 and 3");
}

#[test]
fn dumps_of_an_earlier_stall_do_not_mislead() {
    let dir = tempfile::tempdir().unwrap();
    let (mut scene, world) = trained(4);
    scene.post_without(&world, &[0]);
    scene.pass(40 * SECOND);
    scene.save(dir.path(), 0..4);

    scene.pass(5 * SECOND);
    scene.post_without(&world, &[1, 2, 3]);
    scene.train(&world, 200);
    scene.save(dir.path(), [3]);
    assert_healthy(&diagnose(dir.path()));

    scene.post_without(&world, &[2]);
    scene.pass(60 * SECOND);
    scene.save(dir.path(), [1, 3]);
    assert_finds(&diagnose(dir.path()), Kind::CannotTell, None);
    scene.save(dir.path(), [2]);
    assert_finds(&diagnose(dir.path()), Kind::NeverPosted, Some(2));
}

#[test]
fn of_two_jobs_in_one_folder_the_latest_is_diagnosed() {
    let dir = tempfile::tempdir().unwrap();
    hung(1).save(dir.path(), 0..4);
    trained_in(Scene::new(2, 4, 4), false)
        .0
        .save(dir.path(), 0..4);
    let report = diagnose(dir.path());
    assert_healthy(&report);
    assert_says(&report, "another job (--job 2), with 1 finding");

    let job = |job| {
        fabtrace_diagnose::diagnose(
            &[dir.path().into()],
            &Options {
                job,
                ..Options::default()
            },
        )
    };
    assert_finds(&job(1).unwrap(), Kind::NeverPosted, Some(2));
    assert_eq!(
        job(2).unwrap_err().to_string(),
        "no such job: the files hold 2 jobs"
    );
}

#[test]
fn no_cut_or_flipped_byte_in_an_innocent_record_gets_it_blamed() {
    let dir = tempfile::tempdir().unwrap();
    let scene = hung(1);
    scene.save(dir.path(), 0..3);
    let path = dir.path().join("damaged.ftrec");
    scene.recording(3, 0).save(&path).unwrap();
    let whole = fs::read(&path).unwrap();
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..150 {
        let (mut bytes, at) = (whole.clone(), random.usize(..whole.len()));
        match random.bool() {
            true => bytes.truncate(at),
            false => bytes[at] ^= 1 << random.u8(..8),
        }
        fs::write(&path, bytes).unwrap();
        let report = diagnose(dir.path());
        assert_eq!(
            report.findings[0].culprit.rank,
            Some(2),
            "at byte {at}:\n{report}"
        );
    }
}

#[test]
fn a_foreign_file_is_passed_over_with_a_note() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("notes.ftrec"), "not a recording").unwrap();
    let error = fabtrace_diagnose::diagnose(&[dir.path().into()], &Options::default()).unwrap_err();
    assert!(
        error.to_string().starts_with("no usable recorder file"),
        "{error}"
    );

    hung(1).save(dir.path(), 0..4);
    let report = diagnose(dir.path());
    assert_finds(&report, Kind::NeverPosted, Some(2));
    assert_says(&report, "notes.ftrec was passed over");
}

#[test]
fn a_record_with_no_work_in_it_is_not_called_healthy() {
    assert_eq!(Scene::new(1, 2, 1).diagnose().verdict, Verdict::CannotTell);
}

/// Whole files of nonsense get past the reader, and must not make the checks panic.
#[test]
fn senseless_events_give_a_report() {
    let scene = hung(1);
    for seed in 0..60 {
        let dir = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(seed);
        for (who, rank) in scene.ranks.iter().enumerate() {
            let events = rank
                .events
                .iter()
                .chain([&(rank.now, rank.process.into())])
                .copied()
                .collect::<Vec<_>>();
            let records = events.into_iter().map(|(time_ns, event)| {
                let mut words = [0; Event::MAX_WORDS];
                let (used, mut kind) = (event.encode(&mut words), event.kind());
                let odd = [0, 1, 2, u64::MAX, i32::MAX as u64, random.u64(..)][random.usize(..6)];
                match random.u8(..24) {
                    0..4 => words[random.usize(..used)] = odd,
                    4 => kind = EventKind::ALL[random.usize(..EventKind::ALL.len())],
                    _ => {}
                }
                let time_ns = if random.u8(..100) == 0 { odd } else { time_ns };
                Record {
                    time_ns,
                    source: 0,
                    event: Event::decode(kind, &words),
                }
            });
            let mut recording = Recording::from_records(records);
            recording.moment.liveness = Liveness::ALL[random.usize(..Liveness::ALL.len())];
            recording
                .save(&dir.path().join(format!("{who}.ftrec")))
                .unwrap();
        }
        let report = diagnose(dir.path());
        assert!(report.to_string().contains("Record:"), "seed {seed}");
        assert!(report.html().ends_with("</html>"), "seed {seed}");
    }
}

#[test]
fn an_older_snapshot_does_not_win_after_the_clock_steps_back() {
    let dir = tempfile::tempdir().unwrap();
    let (mut scene, world) = trained(4);
    let save = |scene: &Scene, name: &str, ahead_ns: u64| {
        for who in 0..4 {
            let mut recording = scene.recording(who, scene.ranks[who].now);
            recording.moment.heartbeat_wall_ns += ahead_ns;
            recording.moment.taken_wall_ns += ahead_ns;
            recording
                .save(&dir.path().join(format!("{name}{who}.ftrec")))
                .unwrap();
        }
    };
    save(&scene, "older", 600 * SECOND);
    scene.post_without(&world, &[2]);
    scene.pass(60 * SECOND);
    save(&scene, "newer", 0);
    assert_finds(&diagnose(dir.path()), Kind::NeverPosted, Some(2));
}

#[test]
fn a_host_is_not_blamed_because_only_the_other_is_on_record() {
    let (mut scene, world) = trained_in(Scene::new(1, 4, 2), true);
    scene.post_without(&world, &[2]);
    scene.pass(60 * SECOND);
    assert_finds(&scene.diagnose_without(&[2, 3]), Kind::CannotTell, None);
}
