//! Connects and accepts whose peer is late, stopped or gone.

use std::time::Duration;

use fabtrace_sink::Event;
use fabtrace_sink::event::{Direction, Error, Fault, Stall, WaitFor};
use fabtrace_transport::Key;
use fabtrace_transport::wire::Handle;

use crate::rig::{Rig, STALL, TIMEOUT, each_world};

/// Makes node 0, and node 1 with a listener.
fn listen(rig: &mut Rig) -> (Key, Handle) {
    let [_, listening] = [(); 2].map(|()| rig.node(1, None));
    let (listener, handle) = rig.engine(listening).listen().unwrap();
    (listener, Handle::parse(&handle.encode()).unwrap())
}

fn connect(rig: &mut Rig, handle: &Handle) -> Result<Key, fabtrace_transport::Error> {
    loop {
        match rig.engine(0).connect(handle)? {
            Some(conn) => return Ok(conn),
            None => rig.pass(Duration::from_millis(10)),
        }
    }
}

/// A node's only stall, and how many waits of its kind have ended.
fn only_stall(rig: &mut Rig, node: usize) -> (Stall, usize) {
    let (mut stalls, mut ends) = (Vec::new(), 0);
    for event in rig.events(node) {
        match event {
            Event::Stall(stall) => stalls.push(*stall),
            Event::WaitComplete(wait) => ends += usize::from(wait.reason == WaitFor::Connect),
            _ => {}
        }
    }
    assert!(
        stalls.len() == 1 && stalls[0].reason == WaitFor::Connect,
        "{stalls:?}"
    );
    assert!(stalls[0].age_ns >= STALL.as_nanos() as u64);
    (stalls[0], ends)
}

/// Has the fabric fail the first packet of a connect, at which moment the listener stops.
fn fail_first_packet(rig: &mut Rig, handle: &Handle) {
    rig.world.fail_next(rig.nodes[0].host);
    while rig.world.packets_sent() == 0 {
        rig.pass(Duration::from_millis(1));
        assert_eq!(rig.engine(0).connect(handle), Ok(None));
    }
    rig.nodes[1].running = false;
}

/// The error with which the connect ends. It names the listener.
fn error_of(rig: &mut Rig, handle: &Handle) -> Error {
    connect(rig, handle).unwrap_err();
    let error = rig.events(0).iter().find_map(|event| match event {
        Event::Error(error) => Some(*error),
        _ => None,
    });
    let error = error.unwrap();
    assert_eq!(
        (error.peer_process, error.peer_pid, error.peer_host.as_str()),
        (1001, 101, "host1")
    );
    error
}

#[test]
fn an_accept_that_nobody_dials_is_one_stall_until_someone_does() {
    each_world(2, |rig| {
        let (listener, handle) = listen(rig);
        rig.idle(2 * STALL);
        assert_eq!(rig.events(1), [], "listening is not waiting");

        for _ in 0..3 {
            assert_eq!(rig.engine(1).accept(listener), Ok(None));
            rig.idle(STALL);
        }
        let (stall, ends) = only_stall(rig, 1);
        assert_eq!((stall.conn, stall.direction, ends), (0, Direction::Recv, 0));
        assert_eq!((stall.peer_process, stall.peer_rank), (0, -1));

        connect(rig, &handle).unwrap();
        while rig.engine(1).accept(listener) == Ok(None) {
            rig.count_step();
        }
        rig.idle(2 * STALL);
        assert_eq!(only_stall(rig, 1).1, 1);
        rig.finish();
    });
}

#[test]
fn a_connect_to_a_stopped_peer_is_one_stall_that_names_it() {
    each_world(2, |rig| {
        let (_, handle) = listen(rig);
        rig.nodes[1].running = false;
        assert_eq!(rig.engine(0).connect(&handle), Ok(None));
        rig.idle(3 * STALL);
        let (stall, ends) = only_stall(rig, 0);
        assert_eq!((stall.direction, ends), (Direction::Send, 0));
        assert_eq!((stall.peer_process, stall.peer_pid), (1001, 101));

        rig.nodes[1].running = true;
        connect(rig, &handle).unwrap();
        assert_eq!(only_stall(rig, 0).1, 1);
        let opens_it = |event: &Event| matches!(event, Event::ConnOpen(e) if e.conn == stall.conn);
        assert!(rig.events(0).iter().any(opens_it));
        rig.finish();
    });
}

#[test]
fn the_fabric_is_not_blamed_for_a_peer_whose_loss_the_lifeline_learns_later() {
    for fault in [Fault::PeerDied, Fault::PeerUnreachable] {
        each_world(3, |rig| {
            let (_, handle) = listen(rig);
            fail_first_packet(rig, &handle);
            rig.idle(TIMEOUT);
            match fault {
                Fault::PeerDied => rig.kill(1),
                _ => rig.world.vanish(rig.nodes[1].host),
            }
            assert_eq!(error_of(rig, &handle).fault, fault);
            rig.finish();
        });
    }
}

#[test]
fn the_fabric_is_blamed_if_the_peer_lives_and_soon_if_it_answers() {
    for (running, within) in [(true, TIMEOUT / 2), (false, 2 * TIMEOUT)] {
        each_world(3, |rig| {
            let (_, handle) = listen(rig);
            fail_first_packet(rig, &handle);
            let failed = rig.now;
            rig.nodes[1].running = running;
            assert_eq!(error_of(rig, &handle).fault, Fault::Fabric);
            assert!(rig.now - failed < within);
            rig.finish();
        });
    }
}
