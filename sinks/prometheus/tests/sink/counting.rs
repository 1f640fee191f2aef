//! What each event does to the metrics.

use std::sync::{Arc, mpsc};
use std::thread;

use fabtrace_dispatch::{Background, Emitter, clock};
use fabtrace_sink::event::*;
use fabtrace_sink::{Record, Sink};

use crate::{Rank, promtool_accepts};

/// An event with only the fields that matter here.
macro_rules! event {
    ($name:ident $(, $field:ident $(: $value:expr)?)*) => {
        $name { $($field $(: $value)?,)* ..Default::default() }
    };
}

const OK: Outcome = Outcome::Ok;

fn send_eagerly(emitter: &mut Emitter, conn: u64, msg: u64) {
    emitter.emit(|| event!(SendStart, conn, msg, bytes: 8));
    emitter.emit(|| event!(EagerSendStart, conn, msg, bytes: 8));
    emitter.emit(|| event!(SendComplete, conn, msg, bytes: 8, path: Path::Eager, outcome: OK));
}

fn collective(func: Func, bytes: u64, duration_ns: u64) -> OpComplete {
    let (active_ns, end_ns) = (500, 700 + duration_ns);
    event!(OpComplete, func, bytes, ranks: 4, active_ns, end_ns, gpu_wait_ns: 200, children: 2, outcome: OK)
}

#[test]
fn waiting_for_the_peer_is_kept_apart_from_the_wire() {
    let mut rank = Rank::start(&[]);
    rank.emit(100, event!(SendStart, bytes: 3000));
    rank.emit(100, event!(WaitStart, reason: WaitFor::Control));
    rank.emit(800, event!(WaitComplete, reason: WaitFor::Control));
    rank.emit(800, event!(WaitStart, reason: WaitFor::BackPressure));
    rank.emit(850, event!(WaitComplete, reason: WaitFor::BackPressure));
    rank.emit(850, event!(WriteSegmentStart, dev: 7, rail: 1));
    rank.emit(850, event!(WriteSegmentStart, dev: 7, rail: 0));
    rank.emit(
        900,
        event!(WriteSegmentComplete, dev: 7, rail: 0, bytes: 1000, outcome: OK),
    );
    rank.emit(
        1100,
        event!(WriteSegmentComplete, dev: 7, rail: 1, bytes: 2000, outcome: OK),
    );
    rank.emit(
        1100,
        event!(SendComplete, bytes: 3000, path: Path::Write, outcome: OK),
    );
    rank.expect(&[
        ("messages_total{direction=send}", 1.0),
        ("messages_total{direction=recv}", 0.0),
        ("bytes_total{direction=send}", 3000.0),
        ("path_bytes_total{direction=send,path=write}", 3000.0),
        ("path_messages_total{direction=send,path=eager}", 0.0),
        ("peer_wait_seconds_sum", 0.0007),
        ("back_pressure_seconds_sum", 0.00005),
        ("wire_seconds_sum", 0.00025),
        (
            "request_duration_seconds_bucket{direction=send,le=0.0005}",
            0.0,
        ),
        (
            "request_duration_seconds_bucket{direction=send,le=0.001}",
            1.0,
        ),
        ("message_size_bytes_bucket{direction=send,le=4096}", 1.0),
        (
            "rail_bytes_total{device=7,rail=1,direction=send,path=write}",
            2000.0,
        ),
        ("rail_busy_seconds_total{device=7,rail=0}", 0.00005),
        ("rail_busy_seconds_total{device=7,rail=1}", 0.00025),
    ]);
}

#[test]
fn a_rail_is_busy_once_for_writes_that_overlap() {
    let mut rank = Rank::start(&[]);
    for (start, second, end) in [(100, 150, 200), (1000, 1010, 1100)] {
        rank.emit(start, event!(WriteSegmentStart));
        rank.emit(second, event!(WriteSegmentStart));
        rank.emit(second + 10, event!(WriteSegmentComplete, outcome: OK));
        rank.emit(end, event!(WriteSegmentComplete, outcome: OK));
    }
    rank.expect(&[("rail_busy_seconds_total{device=0,rail=0}", 0.0002)]);
}

#[test]
fn the_oldest_open_request_ages_with_no_further_event() {
    let mut rank = Rank::start(&[]);
    let now_us = clock::now_ns() / 1000;
    for (msg, age_s) in [(0, 900), (1, 600), (2, 300)] {
        rank.emit(now_us - age_s * 1_000_000, event!(RecvStart, msg));
    }
    rank.emit(
        now_us,
        event!(RecvComplete, msg: 0, outcome: Outcome::Aborted),
    );
    let age = || rank.scrape()["oldest_request_age_seconds{direction=recv}"];
    let first = age();
    assert!((600.0..700.0).contains(&first) && age() > first);
    rank.expect(&[
        ("open_requests{direction=recv}", 2.0),
        ("oldest_request_age_seconds{direction=send}", 0.0),
        ("failed_requests_total{direction=recv,outcome=aborted}", 1.0),
        ("messages_total{direction=recv}", 0.0),
    ]);
}

#[test]
fn ends_without_starts_are_counted_and_take_no_level_below_zero() {
    let mut rank = Rank::start(&[]);
    rank.emit(5, event!(WaitComplete, reason: WaitFor::Control));
    rank.emit(5, event!(RecvComplete, bytes: 9, outcome: OK));
    rank.emit(5, event!(ConnClose, direction: Direction::Recv));
    rank.expect(&[
        ("bytes_total{direction=recv}", 9.0),
        ("request_duration_seconds_count{direction=recv}", 0.0),
        ("peer_wait_seconds_count", 0.0),
        ("open_requests{direction=recv}", 0.0),
        ("connections{direction=recv}", 0.0),
    ]);
}

#[test]
fn connections_registrations_and_faults_are_counted() {
    let mut rank = Rank::start(&[]);
    for conn in 0..3 {
        rank.emit(1, event!(ConnOpen, conn, direction: Direction::Recv));
        rank.emit(
            1,
            event!(Register, bytes: 64, memory: Memory::Cuda, cached: conn > 0),
        );
    }
    rank.emit(2, event!(Deregister, memory: Memory::Cuda));
    rank.emit(2, event!(Stall, reason: WaitFor::Data));
    rank.emit(2, event!(PollGap, duration_ns: 2_000_000));
    rank.emit(2, event!(FlushComplete, outcome: OK));
    rank.emit(3, event!(Error, fault: Fault::PeerDied));
    rank.emit(3, event!(ConnClose, conn: 1, direction: Direction::Recv));
    rank.expect(&[
        ("connections{direction=recv}", 2.0),
        ("connections_opened_total{direction=recv}", 3.0),
        ("registrations_total{memory=cuda,cached=true}", 2.0),
        ("registered_bytes_total{memory=cuda}", 64.0),
        ("deregistrations_total{memory=cuda}", 1.0),
        ("stalls_total{waiting_for=data}", 1.0),
        ("poll_gap_seconds_total", 0.002),
        ("flushes_total", 1.0),
        ("errors_total{fault=peer_died}", 1.0),
        ("errors_total{fault=rail_dead}", 0.0),
    ]);
}

#[test]
fn a_rail_is_lost_for_as_long_as_any_link_does_without_it() {
    let mut rank = Rank::start(&[]);
    let expect = |rank: &Rank, values: [f64; 4]| {
        let names = [
            "lost_links",
            "losses_total",
            "restorations_total",
            "resent_bytes_total",
        ];
        for (name, value) in names.into_iter().zip(values) {
            rank.expect(&[(&format!("rail_{name}{{device=0,rail=1}}"), value)]);
        }
    };
    rank.emit(1, event!(WriteSegmentStart, rail: 1, bytes: 500));
    expect(&rank, [0.0; 4]);
    rank.emit(2, event!(RailLost, link: 1, rail: 1));
    rank.emit(2, event!(RailLost, link: 2, rail: 1));
    rank.emit(
        2,
        event!(WriteSegmentComplete, rail: 1, outcome: Outcome::Failed),
    );
    rank.emit(3, event!(RailResent, link: 1, rail: 1, bytes: 500));
    expect(&rank, [2.0, 2.0, 0.0, 500.0]);
    rank.emit(4, event!(RailRestored, link: 1, rail: 1, outcome: OK));
    expect(&rank, [1.0, 2.0, 1.0, 500.0]);
    rank.emit(
        5,
        event!(RailRestored, link: 2, rail: 1, outcome: Outcome::Unfinished),
    );
    expect(&rank, [0.0, 2.0, 1.0, 500.0]);
    rank.expect(&[("failed_requests_total{direction=send,outcome=failed}", 0.0)]);
}

#[test]
fn a_rails_share_is_the_least_of_any_link_and_source() {
    const SHARE: &str = "rail_share_ratio{device=0,rail=0}";
    let mut rank = Rank::start(&[]);
    let share = |link, share_permille| event!(RailReweighted, link, rails: 2, share_permille);
    send_eagerly(&mut rank.emitter, 0, 0);
    rank.expect(&[(SHARE, 1.0)]);
    let mut other = Emitter::new(&rank.context.hub);
    other.emit(|| share(1, 200));
    rank.emit(1, share(2, 90));
    rank.emit(1, share(3, 300));
    rank.expect(&[(SHARE, 0.18)]);
    rank.emit(2, share(2, 0));
    rank.expect(&[(SHARE, 0.4)]);
    drop(other);
    rank.expect(&[(SHARE, 0.6)]);
    rank.emit(3, share(3, 0));
    rank.expect(&[(SHARE, 1.0)]);
}

#[test]
fn collective_bandwidths_follow_nccl_tests() {
    let mut rank = Rank::start(&[]);
    rank.emit(1, event!(OpStart, func: Func::AllReduce));
    for func in [Func::AllReduce, Func::AllGather, Func::Broadcast] {
        rank.emit(2, collective(func, 1_000_000, 1_000_000));
    }
    let timed = collective(Func::AllReduce, 1_000_000, 1);
    rank.emit(
        3,
        OpComplete {
            children: 0,
            ..timed
        },
    );
    rank.emit(
        3,
        OpComplete {
            outcome: Outcome::Unfinished,
            ..timed
        },
    );

    for (labels, algorithm, bus) in [
        ("{function=AllReduce,size=64KiB-1MiB}", 1e9, 1.5e9),
        ("{function=AllGather,size=1MiB-16MiB}", 4e9, 3e9),
        ("{function=Broadcast,size=64KiB-1MiB}", 1e9, 1e9),
    ] {
        let series = |name| format!("collective_{name}{labels}");
        rank.expect(&[
            (&series("duration_seconds_sum"), 0.001),
            (&series("bytes_total"), algorithm / 1e3),
            (&series("bus_bytes_total"), bus / 1e3),
            (&series("algorithm_bandwidth_bytes_per_second"), algorithm),
            (&series("bus_bandwidth_bytes_per_second"), bus),
        ]);
    }
    rank.expect(&[
        ("collectives_started_total{function=AllReduce}", 1.0),
        ("collective_gpu_wait_seconds_total", 600e-9),
        ("collectives_untimed_total{cause=no_children}", 1.0),
        ("collectives_untimed_total{cause=unfinished}", 1.0),
    ]);
}

#[test]
fn counters_are_exact_across_threads_while_another_sink_drops() {
    struct Stuck(mpsc::Receiver<()>);
    impl Sink for Stuck {
        fn record(&mut self, _: &Record) {
            let _ = self.0.recv();
        }
    }
    let rank = Rank::start(&[]);
    let (_release, stuck) = mpsc::channel();
    let stuck = Background::start("stuck", 4096, Stuck(stuck)).unwrap();
    let hub = &rank.context.hub;
    hub.attach("stuck", Arc::new(stuck));
    thread::scope(|scope| {
        for conn in 0..4 {
            let mut emitter = Emitter::new(hub);
            scope.spawn(move || (0..10_000).for_each(|msg| send_eagerly(&mut emitter, conn, msg)));
        }
        rank.scrape();
    });
    assert!(rank.scrape()["dropped_events_total{sink=stuck}"] > 100_000.0);
    rank.expect(&[
        ("messages_total{direction=send}", 40_000.0),
        ("bytes_total{direction=send}", 320_000.0),
        (
            "rail_transfers_total{device=0,rail=0,direction=send}",
            40_000.0,
        ),
        ("dropped_events_total{sink=prometheus}", 0.0),
    ]);
}

#[test]
fn the_worst_case_stays_within_2400_series_and_passes_promtool() {
    let mut rank = Rank::start(&[]);
    for (dev, rail) in (0..100).flat_map(|dev| (0..4).map(move |rail| (dev, rail))) {
        let conn = u64::from(dev) << 8 | u64::from(rail);
        rank.emit(1, event!(Rail, dev, rail, name: "a\\\"b\n".into()));
        rank.emit(1, event!(ConnOpen, conn, peer_pid: dev));
        rank.emit(1, event!(EagerSendStart, conn, dev, rail, bytes: 1));
        rank.emit(1, event!(EagerRecv, conn, dev, rail, bytes: 1));
        rank.emit(1, event!(RecvSegmentComplete, conn, dev, rail, bytes: 1));
        rank.emit(1, event!(RailLost, link: conn, dev, rail));
        rank.emit(1, event!(RailResent, dev, rail, bytes: 1));
        rank.emit(1, event!(RailRestored, dev, rail, outcome: OK));
        rank.emit(
            1,
            event!(RailReweighted, dev, rail, rails: 4, share_permille: 9),
        );
        rank.emit(1, event!(WriteSegmentStart, conn, dev, rail));
        rank.emit(
            2,
            event!(WriteSegmentComplete, conn, dev, rail, bytes: 1, outcome: OK),
        );
    }
    for &func in Func::ALL {
        rank.emit(3, event!(OpStart, func));
        (0..40).for_each(|power| rank.emit(3, collective(func, 1 << power, 1000)));
    }
    for number in 0..100 {
        let sink = fabtrace_dispatch::Collector::default();
        (rank.context.hub).attach(&format!("sink{number}"), Arc::new(sink));
    }
    let series = rank.scrape();
    assert!((2200..=2400).contains(&series.len()), "{}", series.len());
    let overflow = "rail_bytes_total{device=other,rail=other,direction=recv,path=eager}";
    assert_eq!(series[overflow], 400.0 - 64.0);
    assert!(rank.page().contains(r#"nic="a\\\"b\n""#));
    promtool_accepts(&rank.page());
}

#[test]
fn messages_allocate_nothing_even_unscraped_and_behind_a_stuck_request() {
    let mut rank = Rank::start(&[]);
    rank.emit(1, event!(ConnOpen, direction: Direction::Send));
    rank.emit(1, event!(SendStart, msg: u64::MAX));
    send_eagerly(&mut rank.emitter, 0, 0);
    let made = allocation_counter::measure(|| {
        for msg in 1..50_000 {
            send_eagerly(&mut rank.emitter, 0, msg);
            rank.emit(2, collective(Func::AllReduce, msg, 1000));
        }
    });
    assert_eq!(made.count_total, 0);
}
