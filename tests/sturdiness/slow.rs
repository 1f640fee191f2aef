//! Peers that are only slow or stopped, and strangers: none of them fails anything.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;
use std::{iter, process, thread};

use fabtrace_driver::log;
use fabtrace_transport::wire::Handle;
use support::{
    Program, Signal, done, irecv, isend, pattern, recv_checked, send_filled, wait_until,
};

use crate::common::*;

#[test]
fn a_peer_that_is_stopped_for_longer_than_the_timeout_is_only_a_stall() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let (mut sender, mut receiver) = rank.ring(&net);
        let (me, peer) = (rank.index() as u64, 1 - rank.index() as u64);
        let (mut from, mut into) = (sender.buffer(HUGE).unwrap(), receiver.buffer(HUGE).unwrap());
        pattern::fill(from.bytes_mut(), me);
        let recv = irecv(&mut receiver, &[into.all()]);
        // This exchange brings the control message too, so the send will fill the sockets.
        let (mut ping, mut pong) = rank.ring_named(&net, "ping");
        send_filled(&mut ping, SMALL, 0);
        recv_checked(&mut pong, SMALL, 0);
        rank.put(&format!("posted.{me}"), []);
        rank.get("stopped");
        let send = isend(&mut sender, from.all());
        if me == 0 {
            let stalls = || warnings_with(&["stall: a ", "rank 1, host "]);
            wait_until("a stall", || !stalls().is_empty());
            rank.put("stalled", []);
        }
        assert_eq!([send, recv].map(|request| done(request).size(0)), [HUGE; 2]);
        pattern::check(into.bytes(), peer);
        assert_eq!(warnings_with(&["failed"]), [""; 0]);
    });
    on_each_libfabric(&program, 2, |job| {
        let mut job = (job.env("FABTRACE_TIMEOUT", "1s"))
            .env("FABTRACE_STALL_AFTER", "500ms")
            .start();
        job.get("posted.0");
        job.get("posted.1");
        job.rank(1).signal(Signal::STOP);
        job.put("stopped", []);
        job.get("stalled");
        thread::sleep(Duration::from_secs(3));
        job.rank(1).signal(Signal::CONT);
        job.succeed();
    });
}

#[test]
fn a_sender_that_leaves_after_its_last_completion_loses_nothing() {
    const EAGER: u64 = 16;
    // It fits a socket, so its send may complete while the receiver reads nothing.
    const WRITTEN: usize = 48 << 10;
    let program = Program::new(|rank| {
        let net = rank.net();
        if rank.index() == 0 {
            let mut sender = rank.connect(&net, "last");
            // The control message has come before this.
            recv_checked(&mut rank.accept(&net, "back"), SMALL, 0);
            rank.put("posted", []);
            rank.get("go");
            send_filled(&mut sender, WRITTEN, 1);
            (0..EAGER).for_each(|seed| send_filled(&mut sender, 4096, seed));
            if rank.argument::<String>().contains("exits") {
                process::exit(0);
            }
            return;
        }
        let mut receiver = rank.accept(&net, "last");
        let mut buffer = receiver.buffer(WRITTEN).unwrap();
        let mut written = irecv(&mut receiver, &[buffer.all()]);
        assert!(!written.test().unwrap());
        send_filled(&mut rank.connect(&net, "back"), SMALL, 0);
        // Its close has left. Sent too late, it would reset the socket with all that it holds.
        rank.put("quiet", []);
        rank.get("gone");
        // By now the plugin knows that its peer has ended.
        thread::sleep(Duration::from_millis(500));
        assert_eq!(done(written).size(0), WRITTEN);
        pattern::check(buffer.bytes(), 1);
        (0..EAGER).for_each(|seed| recv_checked(&mut receiver, 4096, seed));
        assert_eq!(log::warnings(), [""; 0]);
        assert_remote(receive_all(&mut receiver, SMALL));
    });
    let play = |case: &str| {
        on_each_libfabric(&program, 2, |job| {
            let mut job = job.argument(case).start();
            job.get("posted");
            job.get("quiet");
            if case.contains("stopped") {
                job.rank(1).signal(Signal::STOP);
            }
            job.put("go", []);
            job.rank(0).finish().success();
            job.rank(1).signal(Signal::CONT);
            job.put("gone", []);
            job.succeed();
        });
    };
    thread::scope(|scope| {
        for case in ["exits", "closes", "exits, stopped", "closes, stopped"] {
            scope.spawn(move || play(case));
        }
    });
}

#[test]
fn garbage_on_the_lifeline_port_costs_one_warning() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let (mut sender, mut receiver) = rank.ring(&net);
        let ours = Handle::parse(&rank.handle(&format!("ring.{}", rank.index()))).unwrap();
        let preamble = &ours.encode()[..6];
        let mut random = fastrand::Rng::with_seed(7);
        let mut noise = |len| Vec::from_iter(iter::repeat_with(|| random.u8(..)).take(len));
        let mut lines = vec![
            vec![],
            noise(3),
            noise(100_000),
            b"GET / HTTP/1.1\r\n\r\n".into(),
        ];
        // Every kind of message, and some that there are not, with nothing but noise in them.
        lines.extend((0..6_u16).map(|kind| [preamble, &kind.to_le_bytes(), &noise(1000)].concat()));
        let mut strangers = Vec::new();
        for (seed, line) in (0..).zip(lines) {
            let mut stranger = TcpStream::connect(ours.address).unwrap();
            // It may be turned away before it has finished.
            let _ = stranger.write_all(&line);
            strangers.push(stranger);
            send_filled(&mut sender, SMALL, seed);
            recv_checked(&mut receiver, SMALL, seed);
        }
        wait_until("a warning", || !log::warnings().is_empty());
        let (mut sender, mut receiver) = rank.ring_named(&net, "later");
        send_filled(&mut sender, SMALL, 99);
        recv_checked(&mut receiver, SMALL, 99);
        assert_eq!(
            warnings_with(&["turned a connection away"]),
            log::warnings()
        );
        assert_eq!(log::warnings().len(), 1);
    });
    program.job(2).run();
}
