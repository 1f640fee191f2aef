//! From emitters to sinks: who gets what, and what a bad sink costs.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{iter, thread};

use fabtrace_dispatch::{Background, Collector, Emitter, Hub, Output, Tap};
use fabtrace_sink::event::{ConnOpen, Rail, RecvStart, SendStart};
use fabtrace_sink::{Event, Interest, Kind, Record, Sink};
use fabtrace_testkit::{Warnings, soon};

const ROOMY: usize = 1 << 20;
const SENDS: Interest = Interest::of(&[Kind::SendStart, Kind::Dropped]);

struct Calls<F>(Interest, F);

impl<F: FnMut(&Record) + Send + 'static> Sink for Calls<F> {
    fn interest(&self) -> Interest {
        self.0
    }

    fn record(&mut self, record: &Record) {
        self.1(record);
    }
}

/// Attaches a background sink that runs `before` on each record and then passes it on.
fn attach(
    hub: &Hub,
    name: &str,
    (interest, queue_size): (Interest, usize),
    mut before: impl FnMut() + Send + 'static,
) -> mpsc::Receiver<Record> {
    let (sender, records) = mpsc::channel();
    let sink = Calls(interest, move |record: &Record| {
        before();
        let _ = sender.send(*record);
    });
    let output = Background::start(name, queue_size, sink).unwrap();
    hub.attach(name, Arc::new(output));
    records
}

fn send(msg: u64) -> SendStart {
    SendStart {
        msg,
        ..SendStart::default()
    }
}

fn conn(conn: u64) -> ConnOpen {
    ConnOpen {
        conn,
        ..ConnOpen::default()
    }
}

fn events(records: impl IntoIterator<Item = Record>) -> Vec<Event> {
    records.into_iter().map(|record| record.event).collect()
}

#[test]
fn an_event_is_built_only_if_wanted_and_goes_only_to_who_wants_it() {
    let hub = Hub::new();
    let mut emitter = Emitter::new(&hub);
    let sends = attach(&hub, "sends", (SENDS, ROOMY), || ());
    emitter.emit(|| -> RecvStart { unreachable!() });
    let all = attach(&hub, "all", (Interest::ALL, ROOMY), || ());
    emitter.emit(RecvStart::default);
    emitter.emit(|| send(1));
    hub.flush(soon());
    assert_eq!(events(sends.try_iter()), [send(1).into()]);
    assert_eq!(
        events(all.try_iter()),
        [RecvStart::default().into(), send(1).into()]
    );

    assert_eq!(hub.detach("all", soon()), Some(0));
    assert_eq!(hub.detach("all", soon()), None);
    emitter.emit(|| -> RecvStart { unreachable!() });
}

#[test]
fn each_source_arrives_whole_and_in_order() {
    let hub = Hub::new();
    let records = attach(&hub, "ordered", (SENDS, ROOMY), || ());
    thread::scope(|scope| {
        for mut emitter in iter::repeat_with(|| Emitter::new(&hub)).take(4) {
            scope.spawn(move || (0..5000).for_each(|msg| emitter.emit(|| send(msg))));
        }
    });
    hub.detach("ordered", soon());
    let records = Vec::from_iter(records);
    for source in 1..=4 {
        let own = records.iter().filter(|record| record.source == source);
        assert!(
            own.map(|r| r.event)
                .eq((0..5000).map(|msg| send(msg).into()))
        );
    }
}

#[test]
fn adjacent_events_share_a_clock_reading() {
    let (hub, collector) = (Hub::new(), Collector::default());
    hub.attach("collector", Arc::new(collector.clone()));
    let mut emitter = Emitter::new(&hub);
    emitter.emit(|| send(0));
    thread::sleep(Duration::from_millis(2));
    emitter.emit(|| send(1));
    emitter.advance();
    emitter.emit(|| send(2));
    let times = Vec::from_iter(collector.take().iter().map(|record| record.time_ns));
    assert!(
        times[0] == times[1] && times[2] > times[1] + 1_000_000,
        "{times:?}"
    );
}

#[test]
fn a_sink_switched_on_mid_stream_first_learns_what_still_holds() {
    let hub = Hub::new();
    hub.announce(Rail::default());
    let mut emitter = Emitter::new(&hub);
    for id in [3, 2, 1] {
        emitter.set_time(10 - id);
        emitter.retain(id, conn(id));
    }
    emitter.release(2);
    for msg in 0..2 {
        emitter.emit(|| send(100));
        let collector = Collector::default();
        hub.attach("late", Arc::new(collector.clone()));
        emitter.emit(|| send(msg));
        hub.detach("late", soon());
        emitter.emit(|| send(101));

        let records = collector.take();
        assert_eq!(records[1].time_ns, 7, "identity keeps its time");
        let identity = [Rail::default().into(), conn(3).into(), conn(1).into()];
        assert_eq!(
            events(records),
            [&identity[..], &[send(msg).into()]].concat()
        );
    }
}

#[test]
fn a_stuck_sink_costs_counted_drops_and_one_warning() {
    let warnings = Warnings::capture();
    let hub = Hub::new();
    let (release, gate) = mpsc::channel::<()>();
    let stuck = attach(&hub, "stuck", (SENDS, 4096), move || _ = gate.recv());
    let healthy = attach(&hub, "healthy", (SENDS, ROOMY), || ());
    let mut emitter = Emitter::new(&hub);
    (0..1000).for_each(|msg| emitter.emit(|| send(msg)));
    // This returns although the sink cannot answer.
    hub.flush(Instant::now() + Duration::from_millis(50));
    hub.detach("healthy", soon());
    assert_eq!(healthy.iter().count(), 1000);

    let [(_, dropped)] = hub.sinks()[..] else {
        panic!("one sink is left");
    };
    drop(release);
    assert_eq!(hub.detach("stuck", soon()), Some(dropped));
    let (mut delivered, mut reported) = (0, 0);
    for record in stuck {
        match record.event {
            Event::Dropped(dropped) => reported += dropped.count,
            _ => delivered += 1,
        }
    }
    assert!(dropped > 900);
    assert_eq!((delivered, reported), (1000 - dropped, dropped));
    assert!(warnings.only("stuck").contains("FABTRACE_QUEUE_SIZE"));
}

#[test]
fn a_panicking_sink_costs_one_warning_and_the_others_run_on() {
    let warnings = Warnings::capture();
    let hub = Hub::new();
    let broken = attach(&hub, "broken", (SENDS, 4096), || panic!("a bug"));
    let healthy = attach(&hub, "sound", (SENDS, ROOMY), || ());
    let mut emitter = Emitter::new(&hub);
    emitter.emit(|| send(0));
    hub.flush(soon());
    assert_eq!(broken.iter().count(), 0);
    (1..1000).for_each(|msg| emitter.emit(|| send(msg)));
    assert!(hub.detach("broken", soon()).is_some() && hub.detach("sound", soon()).is_some());
    assert_eq!(healthy.iter().count(), 1000);
    assert!(warnings.only("broken").contains("panicked"));
}

#[test]
fn a_queue_that_fills_during_a_panic_is_not_blamed_on_a_slow_sink() {
    /// Keeps a panic from being caught until it is let go.
    struct Gate<'a>(&'a mpsc::Receiver<()>);

    impl Drop for Gate<'_> {
        fn drop(&mut self) {
            let _ = self.0.recv();
        }
    }

    let (warnings, hub) = (Warnings::capture(), Hub::new());
    let (release, gate) = mpsc::channel();
    let _records = attach(&hub, "unwinding", (SENDS, 4096), move || {
        let _gate = Gate(&gate);
        panic!("a bug");
    });
    let mut emitter = Emitter::new(&hub);
    (0..1000).for_each(|msg| emitter.emit(|| send(msg)));
    drop(release);
    assert!(hub.detach("unwinding", soon()) > Some(900));
    assert!(warnings.only("unwinding").contains("panicked"));
}

#[test]
fn a_sink_that_panics_again_as_it_is_dropped_does_not_abort_its_host() {
    struct Twice;

    impl Sink for Twice {
        fn record(&mut self, _: &Record) {
            panic!("a bug");
        }
    }

    impl Drop for Twice {
        fn drop(&mut self) {
            panic!("another bug");
        }
    }

    let (warnings, hub) = (Warnings::capture(), Hub::new());
    let output = Background::start("twice", ROOMY, Twice).unwrap();
    hub.attach("twice", Arc::new(output));
    Emitter::new(&hub).emit(|| send(0));
    hub.detach("twice", soon());
    assert!(warnings.only("twice").contains("panicked"));
}

#[test]
fn a_sink_that_stays_stuck_is_reported_while_traffic_runs() {
    let (warnings, hub) = (Warnings::capture(), Hub::new());
    let (_release, gate) = mpsc::channel::<()>();
    let _records = attach(&hub, "silent", (SENDS, 4096), move || _ = gate.recv());
    let mut emitter = Emitter::new(&hub);
    for msg in 0..1000 {
        emitter.set_time((1 + msg) * 10_000_000);
        emitter.emit(|| send(msg));
    }
    assert!(warnings.only("silent").contains("cannot keep up"));
}

#[test]
fn a_panicking_tap_does_not_reach_the_traffic_thread() {
    struct Panics;

    impl Output for Panics {
        fn interest(&self) -> Interest {
            SENDS
        }

        fn tap(&self, _: u32) -> Box<dyn Tap> {
            Box::new(Self)
        }
    }

    impl Tap for Panics {
        fn event(&mut self, _: u64, _: &Event) {
            panic!("a bug");
        }
    }

    let warnings = Warnings::capture();
    let (hub, collector) = (Hub::new(), Collector::default());
    hub.attach("inline", Arc::new(Panics));
    hub.attach("collector", Arc::new(collector.clone()));
    let mut emitter = Emitter::new(&hub);
    (0..3).for_each(|msg| emitter.emit(|| send(msg)));
    assert_eq!(collector.take().len(), 3);
    warnings.only("will miss events");
}
