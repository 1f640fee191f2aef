//! Peers that die, stop or leave; rails that break; and callers that give up.

use std::time::Duration;

use fabtrace_fabric::Location;
use fabtrace_sim::{Cut, Profile};
use fabtrace_sink::Event;
use fabtrace_sink::event::{Fault, WaitFor};
use fabtrace_transport::{Error, Post};

use crate::rig::{EAGER, Rig, STALL, TIMEOUT, each_world};
use crate::traffic::Stream;

fn fault<T: std::fmt::Debug>(result: Result<T, Error>) -> (Fault, String) {
    match result {
        Err(Error::Failed(failure)) => (failure.fault, failure.message.clone()),
        other => panic!("not a failure: {other:?}"),
    }
}

/// Steps a stream a little, so that a fault finds it in mid-flight.
fn begin(rig: &mut Rig, stream: &mut Stream) {
    for _ in 0..rig.rng.usize(..30) {
        stream.step(rig).unwrap();
    }
}

/// Steps a stream until it fails, or has nothing left to do at the ends that run.
fn run(rig: &mut Rig, stream: &mut Stream) -> Result<(), Error> {
    while !stream.is_done(rig) {
        stream.step(rig)?;
        rig.pass(Duration::from_millis(1));
    }
    Ok(())
}

#[test]
fn what_a_dead_peers_socket_still_holds_lands_in_no_buffer_that_was_taken_back() {
    let under_rxm = Profile {
        port_per_peer: false,
        ..Profile::TCP
    };
    for (seed, profile) in (0..40).zip([Profile::TCP, under_rxm].into_iter().cycle()) {
        let rig = &mut Rig::new(profile, seed);
        let (sender, receiver) = rig.pair(1);
        let (recv, target) = rig.recv(receiver, 5000);
        rig.idle(Duration::from_millis(100));
        // The receiver does not poll, so the write stays on its way.
        let (send, _source) = rig.send(sender, 5000);
        while rig.test(send).unwrap().is_none() {}
        let host = rig.nodes[receiver.node].host;
        rig.world.cut_rail(host, 0, Cut::Both);
        rig.kill(sender.node);
        assert_eq!(fault(rig.wait(recv)).0, Fault::PeerDied);
        rig.await_quiet(receiver, Some(target.key));
        let engine = rig.engine(receiver.node);
        engine.deregister(receiver.conn, target.key).unwrap();
        // The world panics if the write lands now.
        rig.world.cut_rail(host, 0, Cut::None);
        (0..100).for_each(|_| _ = rig.engine(receiver.node).poll());
    }
}

#[test]
fn a_killed_peer_is_named_at_once_and_others_carry_on() {
    each_world(6, |rig| {
        let ends = rig.pair(2);
        let (victim, survivor) = if rig.rng.bool() {
            (ends.0, ends.1)
        } else {
            (ends.1, ends.0)
        };
        let third = rig.node(2, Some(EAGER));
        let other = rig.connect(survivor.node, third);
        let mut stream = Stream::new(rig, ends, 100);
        begin(rig, &mut stream);
        rig.kill(victim.node);
        let killed = rig.now;
        let (fault, message) = fault(run(rig, &mut stream).and_then(|()| {
            // All its messages had crossed already.
            let memory = rig.lend(survivor, 5000, Location::Host);
            let ticket = match survivor.node {
                0 => rig.try_send(survivor, memory.post(5000, 0)),
                _ => rig.try_recv(survivor, &[memory.post(5000, 0)], false),
            };
            rig.wait(ticket?.unwrap())
        }));
        assert_eq!(fault, Fault::PeerDied);
        assert!(
            message.contains(&format!(
                "host host{0}, pid 10{0}, device 7 failed on rail",
                victim.node
            )),
            "{message}"
        );
        assert!(rig.now - killed < Duration::from_secs(2));
        rig.close(survivor);
        drop(stream);
        rig.exchange(other, 5000);
        rig.finish();
    });
}

#[test]
fn a_pending_connect_fails_when_its_listener_is_dead_closed_or_another() {
    each_world(3, |rig| {
        for case in 0..4 {
            let (from, to) = (rig.node(1, None), rig.node(1, None));
            let (listener, mut handle) = rig.engine(to).listen().unwrap();
            match case {
                0 => rig.kill(to),
                1 => rig.engine(to).close_listener(listener).unwrap(),
                2 => handle.engine ^= 1 << 60,
                _ => {
                    assert_eq!(rig.engine(from).connect(&handle), Ok(None));
                    rig.kill(to);
                }
            }
            let mut result = Ok(None);
            while result == Ok(None) {
                result = rig.engine(from).connect(&handle);
                rig.pass(Duration::from_millis(10));
            }
            let (_, message) = fault(result);
            assert!(
                message.contains(if matches!(case, 1 | 2) {
                    "stale"
                } else {
                    "has ended"
                }),
                "{message}"
            );
            assert!(message.contains(&format!("pid {}", 100 + to)), "{message}");
        }
        rig.finish();
    });
}

#[test]
fn what_a_peer_sent_before_it_left_is_still_received() {
    each_world(6, |rig| {
        let (sender, receiver) = rig.pair(2);
        let (first, written) = rig.recv(receiver, 9001);
        let sends = [rig.send(sender, 9001), rig.send(sender, 8)];
        let mut open: Vec<_> = sends.iter().map(|(send, _)| *send).collect();
        // With the smallest window the second is not eager, and needs its receive.
        let early = (rig.profile.max_posted < 256).then(|| rig.recv(receiver, 8));
        while !open.is_empty() {
            open.retain(|&send| rig.test(send).unwrap().is_none());
            rig.engine(1).poll();
            rig.count_step();
        }
        let clean = rig.rng.bool();
        if clean {
            rig.close(sender)
        } else {
            rig.kill(0)
        }
        // Short steps first, in which even the slowest world delivers what is on its way.
        rig.idle(Duration::from_millis(200));
        rig.idle(Duration::from_secs(2));
        let (second, copied) = early.unwrap_or_else(|| rig.recv(receiver, 8));
        assert_eq!(
            (rig.wait(first), rig.wait(second)),
            (Ok(vec![9001]), Ok(vec![8]))
        );
        assert!(
            written.memory.read() == sends[0].1.memory.read()
                && copied.memory.read() == sends[1].1.memory.read()
        );
        assert!(
            !rig.events(1)
                .iter()
                .any(|event| matches!(event, Event::Error(_)))
        );

        let (third, _memory) = rig.recv(receiver, 8);
        assert_eq!(
            fault(rig.wait(third)).0,
            if clean {
                Fault::PeerClosed
            } else {
                Fault::PeerDied
            }
        );
        rig.finish();
    });
}

#[test]
fn a_stopped_peer_that_fills_a_shared_queue_gets_no_other_link_blamed() {
    let short_queues = Profile {
        max_out: 4,
        ..Profile::EFA
    };
    for seed in 0..32 {
        let rig = &mut Rig::new(short_queues, seed);
        let [ours, stopped, running] = [(); 3].map(|()| rig.node(2, Some(EAGER)));
        let (hog, other) = (rig.connect(ours, stopped), rig.connect(ours, running));
        [hog, other]
            .into_iter()
            .for_each(|it| rig.exchange(it, 5000));
        let mut open = Vec::from_iter((0..8).map(|_| rig.recv(hog.1, 5000)));
        rig.idle(Duration::from_millis(500));
        rig.nodes[stopped].running = false;
        open.extend((0..8).map(|_| rig.send(hog.0, 5000)));
        open.extend([rig.recv(other.1, 5000), rig.send(other.0, 5000)]);
        (0..8).for_each(|_| rig.idle(TIMEOUT / 4));
        rig.nodes[stopped].running = true;
        for (request, _) in &open {
            assert_eq!(rig.wait(*request), Ok(vec![5000]));
        }
        let is_blame = |event: &&Event| matches!(event, Event::RailLost(_));
        assert_eq!(rig.events(ours).iter().find(is_blame), None);

        // Now time counts again.
        rig.world.cut_rail(rig.nodes[running].host, 1, Cut::Both);
        let ((recv, _target), _sent) = (rig.recv(other.1, 5000), rig.send(other.0, 5000));
        (0..8).for_each(|_| rig.idle(TIMEOUT / 4));
        match rig.failover {
            true => assert_eq!(rig.test(recv), Ok(Some(vec![5000]))),
            false => assert_eq!(fault(rig.test(recv)).0, Fault::RailDead),
        }
    }
}

#[test]
fn a_stopped_peer_is_one_stall_and_no_failure() {
    each_world(3, |rig| {
        let ends = rig.pair(2);
        let (sender, receiver) = rig.connect(0, 1);
        let mut stream = Stream::new(rig, ends, 100);
        begin(rig, &mut stream);
        let stopped = rig.rng.usize(..2);
        rig.nodes[stopped].running = false;
        let _unanswered = match stopped {
            0 => rig.recv(receiver, 5000),
            _ => rig.send(sender, 5000),
        };
        // All that needs no peer ends first, however slow this world is.
        rig.idle(Duration::from_secs(1));
        rig.idle(Duration::from_secs(1200));
        let stalls = rig.events(1 - stopped).iter().filter_map(|event| {
            if let Event::Stall(e) = event {
                Some(*e)
            } else {
                None
            }
        });
        let stalls: Vec<_> = stalls.collect();
        // The stream has one too, unless it happened to wait for nothing.
        match stalls[..] {
            [_] => {}
            [first, second] => assert_ne!(first.conn, second.conn),
            _ => panic!("{stalls:?}"),
        }
        assert!(stalls.iter().all(
            |stall| stall.age_ns >= STALL.as_nanos() as u64 && stall.reason != WaitFor::Unknown
        ));
        assert!(
            stalls
                .iter()
                .all(|stall| stall.peer_process == 1000 + stopped as u64)
        );
        rig.nodes[stopped].running = true;
        run(rig, &mut stream).unwrap();
        rig.finish();
    });
}

#[test]
fn without_failover_a_dead_rail_is_named_at_both_ends_and_a_blip_is_survived() {
    each_world(4, |rig| {
        rig.failover = false;
        let ends = rig.pair(3);
        let (host, rail) = (rig.nodes[rig.rng.usize(..2)].host, rig.rng.u8(..3));
        let mut stream = Stream::new(rig, ends, 30);
        begin(rig, &mut stream);
        rig.world.cut_rail(host, rail, Cut::Both);
        rig.idle(TIMEOUT / 2);
        rig.world.cut_rail(host, rail, Cut::None);
        run(rig, &mut stream).unwrap();

        // A large message first, so that the receiver holds no control message back.
        rig.exchange(ends, 9000);
        rig.world.cut_rail(host, rail, Cut::Both);
        let cut = rig.now;
        let ((recv, _target), (_, _source)) = (rig.recv(ends.1, 9000), rig.send(ends.0, 9000));
        (0..2).for_each(|_| rig.idle(TIMEOUT));
        let (kind, message) = fault(rig.test(recv));
        assert!(
            kind == Fault::RailDead && message.contains(&format!("on rail {rail}")),
            "{message}"
        );
        assert_eq!(
            fault(rig.try_send(ends.0, _source.post(8, 0))).0,
            Fault::RailDead
        );
        assert!(rig.now - cut <= 2 * TIMEOUT);
        rig.finish();
    });
}

#[test]
fn a_vanished_host_is_unreachable() {
    each_world(2, |rig| {
        let (_, receiver) = rig.pair(1);
        let (recv, memory) = rig.recv(receiver, 5000);
        rig.nodes[0].running = false;
        rig.world.vanish(rig.nodes[0].host);
        assert!(matches!(fault(rig.wait(recv)).0, Fault::PeerUnreachable));
        rig.close(receiver);
        drop(memory);
        rig.finish();
    });
}

#[test]
fn without_failover_a_failed_completion_is_sticky_and_spares_other_peers() {
    each_world(6, |rig| {
        rig.failover = false;
        let ends = rig.pair(2);
        let (culprit, third) = (rig.rng.usize(..2), rig.node(2, Some(EAGER)));
        let other = rig.connect(culprit, third);
        let mut stream = Stream::new(rig, ends, 200);
        begin(rig, &mut stream);
        rig.world.fail_next(rig.nodes[culprit].host);
        let mut more = Stream::new(rig, ends, 50);
        let first = fault(run(rig, &mut stream).and_then(|()| run(rig, &mut more)));
        assert!(
            first.0 == Fault::Fabric && first.1.contains("an injected failure"),
            "{first:?}"
        );
        rig.exchange(other, 5000);
        rig.idle(Duration::from_secs(1));
        assert_eq!(
            fault(rig.try_send(ends.0, Post::default())).0,
            Fault::Fabric
        );
        rig.finish();
    });
}

#[test]
fn an_oversized_send_names_both_sizes_and_writes_nothing() {
    for (size, capacity) in [(9, 8), (1, 0), (EAGER + 1, EAGER), (9000, 8999)] {
        each_world(3, |rig| {
            let (sender, receiver) = rig.pair(2);
            let sibling = rig.connect(0, 1);
            let target = rig.lend(receiver, 10_000, Location::Host);
            let early = rig.rng.bool().then(|| rig.send(sender, size));
            rig.idle(Duration::from_millis(100));
            let recv = rig
                .try_recv(receiver, &[target.post(capacity, 0)], false)
                .unwrap()
                .unwrap();
            rig.idle(Duration::from_millis(100));
            let (_, source) = early.unwrap_or_else(|| rig.send(sender, size));
            let sizes =
                format!("a send of {size} bytes is larger than its receive of {capacity} bytes");
            let at_receiver = fault(rig.wait(recv));
            rig.idle(Duration::from_millis(100));
            for (fault, message) in [at_receiver, fault(rig.try_send(sender, source.post(1, 0)))] {
                assert!(
                    fault == Fault::Oversize && message.contains(&sizes),
                    "{message}"
                );
            }
            assert_eq!(target.memory.read(), [0; 10_000]);
            rig.exchange(sibling, 5000);
            rig.finish();
        });
    }
}

#[test]
fn closing_in_flight_frees_the_memory_and_spares_siblings() {
    each_world(10, |rig| {
        let ends = rig.pair(3);
        let sibling = rig.connect(0, 1);
        let mut stream = Stream::new(rig, ends, 200);
        begin(rig, &mut stream);
        let (first, second) = if rig.rng.bool() {
            ends
        } else {
            (ends.1, ends.0)
        };
        rig.close(first);
        if rig.rng.bool() {
            rig.idle(Duration::from_millis(100));
        }
        rig.close(second);
        drop(stream);
        assert_eq!(rig.world.regions(), 0);
        rig.exchange(sibling, 5000);
        rig.finish();
    });
}

#[test]
fn deregistering_under_a_stopped_peer_does_not_wait_for_it() {
    each_world(10, |rig| {
        let (sender, receiver) = rig.pair(2);
        let ((recv, target), (send, source)) = (rig.recv(receiver, 9000), rig.send(sender, 9000));
        for _ in 0..rig.rng.usize(..4) {
            rig.engine(1).poll();
            rig.engine(0).poll();
        }
        let sides = [(sender, send, source), (receiver, recv, target)];
        let [(end, ticket, lent), (peer, _, _kept)] = if rig.rng.bool() {
            sides
        } else {
            let [a, b] = sides;
            [b, a]
        };
        rig.nodes[peer.node].running = false;
        rig.engine(end.node).deregister(end.conn, lent.key).unwrap();
        // From here on, the world panics if anything touches it.
        drop(lent);
        assert_ne!(rig.test(ticket), Ok(None));
        rig.nodes[peer.node].running = true;
        rig.idle(Duration::from_secs(1));
        rig.finish();
    });
}

/// The rest of the region may be unmapped while the part is still held.
#[test]
fn a_region_that_may_be_registered_again_serves_no_part_of_itself() {
    each_world(1, |rig| {
        let (end, _) = rig.pair(2);
        let whole = rig.lend(end, 9000, Location::Host);
        let part = whole.buffer().part(whole.buffer().address() + 1, 100);
        for buffer in [whole.buffer(), part.unwrap()] {
            (rig.engine(end.node).register(end.conn, buffer, None)).unwrap();
        }
        let cached = rig.events(end.node).iter().filter_map(|event| match event {
            Event::Register(register) => Some(register.cached),
            _ => None,
        });
        assert_eq!(
            Vec::from_iter(cached),
            [false, true, !rig.profile.regions_on_port]
        );
        rig.finish();
    });
}
