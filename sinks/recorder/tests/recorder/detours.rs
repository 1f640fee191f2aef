//! The rails that links have lost or reweighted.

use fabtrace_records::{Outage, Recording, Timed};
use fabtrace_sink::event::Direction::Send;
use fabtrace_sink::event::{Outcome, RailLost};
use fabtrace_sink::{Event, Kind};
use fabtrace_testkit::{own_process, run};

use crate::script::{OK, Process, emit, event, open, record, send};

fn lost(link: u64) -> Event {
    event!(RailLost { link, rail: 1 })
}

fn restored(link: u64, duration_ns: u64, outcome: Outcome) -> Event {
    event!(RailRestored {
        link,
        rail: 1,
        duration_ns,
        outcome
    })
}

fn share(link: u64, share_permille: u32, gain_percent: u32) -> Event {
    event!(RailReweighted {
        link,
        rail: 1,
        rails: 2,
        share_permille,
        gain_percent
    })
}

#[test]
fn the_losses_of_one_rail_are_summed_in_one_entry() {
    let resent = event!(RailResent {
        link: 7,
        rail: 1,
        bytes: 100
    });
    let (short, long) = (restored(7, 5, OK), restored(7, 9, OK));
    let recording = record([
        lost(7),
        resent,
        long,
        lost(7),
        short,
        lost(7),
        lost(7),
        resent,
    ]);
    let event = RailLost {
        link: 7,
        rail: 1,
        ..RailLost::default()
    };
    let expected = Outage {
        lost: Timed { time_ns: 60, event },
        ended: None,
        losses: 3,
        earlier_ns: [10, 40],
        out_ns: 14,
        longest_ns: 9,
        resent_bytes: 200,
    };
    assert_eq!(recording.outages, [expected]);
}

#[test]
fn a_slow_rail_is_remembered_after_mild_and_equal_shares() {
    let mild = record([share(7, 300, 124), share(7, 0, 100)]);
    assert!(!mild.has_detours());
    let changes = [(200, 250), (90, 500), (400, 110), (0, 100)];
    let slow = record(changes.map(|(permille, gain)| share(7, permille, gain)));
    let [it] = slow.weightings[..] else {
        panic!("{:?}", slow.weightings);
    };
    assert_eq!(
        (it.slow_ns, it.slow_until_ns, it.slow_gain_percent),
        (20, 30, 500)
    );
    assert_eq!((it.is_slow(), it.slow_speed()), (false, Some(90.0 / 910.0)));
}

#[test]
fn what_holds_outlasts_the_ring_and_any_amount_of_history() {
    let process = Process::recording();
    let mut emitter = process.emit([open(1, Send), lost(1), share(1, 90, 500)]);
    for link in 2..1000 {
        let history = [
            lost(link),
            restored(link, 1, OK),
            share(link, 90, 500),
            share(link, 0, 100),
        ];
        emit(&mut emitter, history);
    }
    emit(&mut emitter, [lost(1000)]);
    emit(&mut emitter, (0..20_000).flat_map(|msg| send(1, msg)));

    let live = process.live();
    assert!(
        live.records
            .iter()
            .all(|it| it.event.kind() != Kind::RailLost)
    );
    let path = process.temp.path().join("dump.ftrec");
    live.save(&path).unwrap();
    let dump = Recording::load(&path).unwrap();
    let copy = crate::damage::load(&process.live_bytes()).unwrap();
    for read in [dump, copy] {
        assert_eq!(
            (&read.outages, &read.weightings),
            (&live.outages, &live.weightings)
        );
        assert_eq!(read.gaps, []);
    }
    let out = live.outages.iter().filter(|it| it.ended.is_none());
    assert_eq!(Vec::from_iter(out.map(|it| it.lost.event.link)), [1, 1000]);
    let slow = live.weightings.iter().filter(|it| it.is_slow());
    assert_eq!(Vec::from_iter(slow.map(|it| it.latest.event.link)), [1]);
}

#[test]
fn a_clean_exit_leaves_a_dump_if_a_rail_was_lost() {
    const FOLDER: &str = "TEST_FOLDER";
    let Some(mut command) = own_process() else {
        let mut process = Process::new();
        let folder = std::env::var(FOLDER).unwrap();
        let run_dir = format!("{folder}/run");
        let settings = [("FABTRACE_DIR", &*folder), ("FABTRACE_RUN_DIR", &*run_dir)];
        process.context = fabtrace_testkit::context(&settings);
        process.start();
        drop(process.emit([lost(1), restored(1, 5, Outcome::Unfinished)]));
        return fabtrace_guest::begin_exit();
    };
    let dir = tempfile::tempdir().unwrap();
    run(command.env(FOLDER, dir.path()));
    let files = fabtrace_records::files_in(dir.path()).unwrap();
    let outages = Recording::load(&files[0]).unwrap().outages;
    assert_eq!(outages[0].ended.unwrap().event, Outcome::Unfinished);
}
