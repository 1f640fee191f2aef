//! Merges made-up jobs, and reads the result back as Chrome's JSON.

mod common;

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use common::{PERIOD_NS, Ring, START_NS, export};
use fabtrace_export::{Error, Format, Job, Selection, Summary};
use fabtrace_records::Recording;
use fabtrace_sink::event::{
    RailFenced, RailLost, RailResent, RailRestored, RailReweighted, RecvComplete,
    RecvSegmentComplete,
};
use fabtrace_sink::{Event, Record};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

struct Merged {
    summary: Summary,
    events: Vec<Value>,
}

impl Merged {
    fn of(dir: &Path, selection: &Selection) -> Self {
        let mut json = Vec::new();
        let summary = export(dir, selection, Format::Chrome, &mut json);
        let mut json: Value = serde_json::from_slice(&json).unwrap();
        let events = serde_json::from_value(json["traceEvents"].take()).unwrap();
        let this = Self { summary, events };
        assert_eq!(this.with("ph", "B").count(), this.with("ph", "E").count());
        this
    }

    fn all(dir: &Path) -> Self {
        Self::of(dir, &Selection::default())
    }

    fn with(&self, key: &str, value: &str) -> impl Iterator<Item = &Value> {
        self.events.iter().filter(move |event| event[key] == value)
    }

    /// How many microseconds each arrow that has an end takes.
    fn arrows(&self) -> Vec<f64> {
        let time = |event: &Value| (event["id"].to_string(), event["ts"].as_f64().unwrap());
        let starts: HashMap<_, _> = self.with("ph", "s").map(time).collect();
        self.with("ph", "f")
            .map(time)
            .map(|(id, end)| end - starts[&id])
            .collect()
    }

    fn sends(&self) -> Vec<u64> {
        self.summary
            .processes
            .iter()
            .map(|process| process.sends)
            .collect()
    }
}

fn run(ring: &Ring) -> TempDir {
    let dir = tempdir().unwrap();
    ring.run(dir.path());
    dir
}

/// Checks that no arrow points back, and that no rank is further off than the stated bound.
fn aligned(ring: &Ring) -> Summary {
    let merged = Merged::all(run(ring).path());
    let arrows = merged.arrows();
    assert_eq!(arrows.len() as u64, 3 * ring.ranks * ring.rounds);
    assert!(arrows.iter().all(|&time| time >= 0.0));
    assert_eq!(merged.summary.early_receives, 0);

    // In truth, all ranks begin each all-reduce at once.
    let starts: Vec<_> = merged
        .with("name", "AllReduce")
        .map(|op| op["ts"].as_f64().unwrap())
        .collect();
    for (process, own) in merged
        .summary
        .processes
        .iter()
        .zip(starts.chunks(ring.rounds as usize))
    {
        let off = own
            .iter()
            .zip(&starts)
            .map(|(own, reference)| (own - reference).abs() * 1e3);
        let (worst, bound) = (off.fold(0.0, f64::max), process.clock.error_ns.unwrap());
        assert!(worst <= bound as f64 + 2.0, "{worst} ns off: {process:?}");
    }
    merged.summary
}

#[test]
fn offset_and_drift_leave_no_receive_before_its_send() {
    const SIGNS: [f64; 4] = [0.0, 1.0, -1.0, 1.0];
    for eager in [false, true] {
        let ahead = |rank, seconds| SIGNS[rank as usize] * (50e6 + 100e3 * seconds);
        let summary = aligned(&Ring {
            rounds: 400,
            eager,
            ahead,
            ..Ring::default()
        });
        for (process, sign) in summary.processes.iter().zip(SIGNS) {
            let clock = process.clock;
            assert!(
                (clock.offset_ns as f64 - sign * 50e6).abs() < 10e3,
                "{clock:?}"
            );
            assert!((clock.drift_ppm - sign * 100.0).abs() < 1.0, "{clock:?}");
            assert!(clock.error_ns.unwrap() < 40_000, "{clock:?}");
        }
    }
}

#[test]
fn clocks_may_be_days_apart() {
    aligned(&Ring {
        ahead: |rank, seconds| rank as f64 * (1e14 - 30e3 * seconds),
        ..Ring::default()
    });
}

#[test]
fn clocks_may_wander() {
    aligned(&Ring {
        rounds: 400,
        ahead: |rank, seconds| rank as f64 * 30e3 * (2.0 * seconds).sin(),
        ..Ring::default()
    });
}

#[test]
fn clocks_that_agree_are_left_alone() {
    let summary = aligned(&Ring::default());
    assert!(
        summary
            .processes
            .iter()
            .all(|process| process.clock.offset_ns == 0)
    );
}

#[test]
fn three_arrivals_stamped_early_move_no_clock() {
    for eager in [false, true] {
        let ring = Ring {
            eager,
            ..Ring::default()
        };
        let dir = run(&ring);
        let stamp = |mut record: Record| {
            if matches!(record.event, Event::RecvComplete(e) if (40..43).contains(&e.msg)) {
                record.time_ns -= 6_000_000;
            }
            record
        };
        ring.save(1, &dir.path().join("1.pftrace"), ring.records(1).map(stamp));
        let summary = Merged::all(dir.path()).summary;
        assert_eq!(summary.early_receives, 3);
        for clock in summary.processes.iter().map(|process| process.clock) {
            assert_eq!((clock.offset_ns, clock.drift_ppm), (0, 0.0));
            assert!(clock.error_ns.unwrap() < 40_000, "{clock:?}");
        }
    }
}

#[test]
fn no_drift_is_made_up_where_an_offset_will_do() {
    let summary = aligned(&Ring {
        ahead: |rank, _| rank as f64 * 80e3,
        ..Ring::default()
    });
    assert!(
        summary
            .processes
            .iter()
            .all(|process| process.clock.drift_ppm == 0.0)
    );
}

#[test]
fn messages_one_way_are_put_in_order_but_give_no_bound() {
    let dir = run(&Ring {
        eager: true,
        ahead: |rank, _| rank as f64 * -50e6,
        ..Ring::default()
    });
    fs::remove_file(dir.path().join("3.pftrace")).unwrap();
    let summary = Merged::all(dir.path()).summary;
    assert_eq!(summary.early_receives, 0);
    assert!(summary.processes[2].clock.offset_ns < -99_000_000);
    assert_eq!(summary.processes[2].clock.error_ns, None);
}

#[test]
fn selects_by_time_rank_and_collective() {
    let dir = run(&Ring {
        ahead: |rank, _| rank as f64 * 50e6,
        ..Ring::default()
    });
    let into_round = |round, ns| Some(Duration::from_nanos(round * PERIOD_NS + ns));

    // The receives of round 10 are open by then, and those of round 19 have not ended.
    let times = Selection {
        from: into_round(10, 20_000),
        to: into_round(19, 20_000),
        ..Selection::default()
    };
    let merged = Merged::of(dir.path(), &times);
    for process in &merged.summary.processes {
        assert_eq!(
            (
                process.operations,
                process.receives,
                process.sends,
                process.unfinished
            ),
            (10, 10, 9, 0)
        );
    }

    let ranks = Selection {
        ranks: vec![Selection::range("1-2").unwrap()],
        ..Selection::default()
    };
    let processes = Merged::of(dir.path(), &ranks).summary.processes;
    assert_eq!(
        Vec::from_iter(processes.iter().map(|process| process.rank)),
        [Some(1), Some(2)]
    );

    let collectives = vec![
        "all_reduce:5-7".parse().unwrap(),
        "Broadcast".parse().unwrap(),
    ];
    let merged = Merged::of(
        dir.path(),
        &Selection {
            collectives,
            ..Selection::default()
        },
    );
    assert!(
        merged
            .with("name", "send")
            .all(|send| (5..=7).contains(&send["args"]["msg"].as_u64().unwrap()))
    );
    assert_eq!((merged.sends(), merged.arrows().len()), (vec![3; 4], 36));
}

#[test]
fn a_process_in_overlapping_files_is_drawn_once() {
    let ring = Ring::default();
    let dir = run(&ring);
    let whole = Merged::all(dir.path());
    ring.save(1, &dir.path().join("1.pftrace"), ring.records(1).take(605));
    Recording::from_records(ring.records(1).take(300))
        .save(&dir.path().join("early.ftrec"))
        .unwrap();
    Recording::from_records(ring.records(1))
        .save(&dir.path().join("late.ftrec"))
        .unwrap();
    let merged = Merged::all(dir.path());
    assert_eq!(merged.summary.notes, [""; 0]);
    assert_eq!(
        (merged.sends(), merged.events.len()),
        (whole.sends(), whole.events.len())
    );
}

#[test]
fn no_slice_spans_the_gap_between_two_traces() {
    let (ring, dir) = (Ring::default(), tempdir().unwrap());
    let before =
        |round: u64| move |record: &Record| record.time_ns < START_NS + round * PERIOD_NS + 2_000;
    ring.save(
        0,
        &dir.path().join("a.pftrace"),
        ring.records(0).take_while(before(10)),
    );
    ring.save(
        0,
        &dir.path().join("b.pftrace"),
        ring.records(0).skip_while(before(90)),
    );
    let merged = Merged::all(dir.path());
    assert_eq!(
        (merged.sends(), merged.summary.processes[0].unfinished),
        (vec![20], 2)
    );
    let times = Vec::from_iter(
        merged
            .events
            .iter()
            .filter_map(|event| event["ts"].as_f64()),
    );
    let unfinished = merged
        .events
        .iter()
        .filter(|event| event["args"]["outcome"] == "unfinished");
    assert!(
        unfinished
            .map(|end| end["ts"].as_f64().unwrap() - times[0])
            .all(|us| us < 101_000.0)
    );
}

#[test]
fn a_dump_shows_open_work_that_its_ring_has_lost() {
    let (ring, dir) = (Ring::default(), tempdir().unwrap());
    let hung = ring
        .records(0)
        .take_while(|record| !matches!(record.event, Event::RecvComplete(_)));
    let mut recording = Recording::from_records(hung);
    recording.records = Default::default();
    recording.save(&dir.path().join("hung.ftrec")).unwrap();
    let merged = Merged::all(dir.path());
    let process = &merged.summary.processes[0];
    assert_eq!(
        (process.operations, process.receives, process.unfinished),
        (1, 1, 2)
    );
    assert!(
        merged
            .with("name", "thread_name")
            .any(|row| row["args"]["name"] == "recv from rank 3")
    );
}

#[test]
fn a_failover_is_drawn_once_and_what_holds_shows_in_any_part_of_the_job() {
    const NAMES: [&str; 5] = ["lost", "fenced", "resent", "restored", "reweighted"];
    let events: [Event; 6] = [
        RailLost::default().into(),
        RailFenced::default().into(),
        RailResent::default().into(),
        RailRestored::default().into(),
        RailLost {
            link: 1,
            ..Default::default()
        }
        .into(),
        RailReweighted {
            share_permille: 90,
            ..Default::default()
        }
        .into(),
    ];
    let early = (1..)
        .zip(events)
        .map(|(at, it)| Record::new(START_NS + at, 3, it));
    let (ring, dir) = (Ring::default(), tempdir().unwrap());
    let mut recording = Recording::from_records(early.chain(ring.records(0)));
    let drawn = |recording: &Recording, from| {
        recording.save(&dir.path().join("0.ftrec")).unwrap();
        let merged = Merged::of(
            dir.path(),
            &Selection {
                from,
                ..Selection::default()
            },
        );
        NAMES.map(|name| merged.with("name", &format!("rail_{name}")).count())
    };
    assert_eq!(drawn(&recording, None), [2, 1, 1, 1, 1]);
    let later = Some(Duration::from_nanos(5 * PERIOD_NS));
    assert_eq!(drawn(&recording, later), [1, 0, 0, 0, 1]);
    recording.records = Recording::from_records(ring.records(0)).records;
    assert_eq!(drawn(&recording, None), [2, 0, 0, 1, 1]);
}

#[test]
fn a_segment_that_is_sent_again_after_it_arrived_moves_no_clock() {
    let ring = Ring {
        eager: false,
        ..Ring::default()
    };
    let dir = run(&ring);
    let mut records = Vec::from_iter(ring.records(0));
    let is_segment = |it: &&Record| {
        matches!(
            it.event,
            Event::WriteSegmentStart(_) | Event::WriteSegmentComplete(_)
        )
    };
    let again = |it: &Record| Record::new(it.time_ns + 3 * PERIOD_NS, it.source, it.event);
    let resent = Vec::from_iter(records.iter().filter(is_segment).map(again));
    records.extend(resent);
    records.sort_by_key(|it| it.time_ns);
    ring.save(0, &dir.path().join("0.pftrace"), records.into_iter());
    let with_landing = |record: Record| {
        let landed = match record.event {
            Event::RecvComplete(RecvComplete { conn, msg, .. }) => Some(RecvSegmentComplete {
                conn,
                msg,
                ..Default::default()
            }),
            _ => None,
        };
        let landed = landed.map(|it| Record::new(record.time_ns, record.source, it));
        landed.into_iter().chain([record])
    };
    let received = ring.records(1).flat_map(with_landing);
    ring.save(1, &dir.path().join("1.pftrace"), received);
    let merged = Merged::all(dir.path());
    assert_eq!(merged.summary.early_receives, 0);
    for process in &merged.summary.processes {
        assert_eq!((process.clock.offset_ns, process.unfinished), (0, 0));
    }
    assert_eq!(
        merged.with("name", "segment").count() as u64,
        (ring.ranks + 1) * ring.rounds
    );
}

#[test]
fn bad_files_give_a_partial_result_and_a_note_each() {
    let dir = run(&Ring::default());
    let path = |name: &str| dir.path().join(name);
    let mut earlier = Vec::new();
    export(
        dir.path(),
        &Selection::default(),
        Format::Perfetto,
        &mut earlier,
    );
    fs::write(path("earlier.pftrace"), earlier).unwrap();
    let trace = fs::read(path("1.pftrace")).unwrap();
    fs::write(path("1.pftrace"), &trace[..trace.len() / 2]).unwrap();
    let mut newer = fs::read(path("2.pftrace")).unwrap();
    newer[6] = 2;
    fs::write(path("2.pftrace"), newer).unwrap();
    fs::write(path("empty.pftrace"), "").unwrap();
    fs::write(path("text.ftrec"), "not a recording").unwrap();
    fs::write(path("text.pftrace"), "not a trace").unwrap();

    let merged = Merged::all(dir.path());
    assert!(
        matches!(merged.sends()[..], [100, 30..=50, 100]),
        "{:?}",
        merged.sends()
    );
    let expected = [
        "1.pftrace: it is cut short",
        "use a newer fabtrace",
        "empty.pftrace: it is empty",
        "text.ftrec: ",
        "not a trace that fabtrace wrote",
    ];
    assert_eq!(
        merged.summary.notes.len(),
        expected.len(),
        "{:?}",
        merged.summary.notes
    );
    for (note, expected) in merged.summary.notes.iter().zip(expected) {
        assert!(note.contains(expected), "{note}");
    }
    let alone = Job::survey(&[path("text.pftrace")], &mut |_| {});
    assert!(matches!(alone, Err(Error::NoRecords(_))));
}

#[test]
fn damage_anywhere_never_panics() {
    let dir = run(&Ring {
        ranks: 2,
        rounds: 5,
        ..Ring::default()
    });
    let path = dir.path().join("1.pftrace");
    let (trace, mut rng) = (fs::read(&path).unwrap(), fastrand::Rng::with_seed(1));
    for _ in 0..300 {
        let mut damaged = trace.clone();
        for _ in 0..rng.usize(1..4) {
            // The records are at the end.
            damaged[trace.len() - rng.usize(1..1000)] = rng.u8(..);
        }
        fs::write(&path, damaged).unwrap();
        assert_eq!(
            Merged::all(dir.path())
                .summary
                .processes
                .iter()
                .map(|process| process.sends)
                .max(),
            Some(5)
        );
    }
}
