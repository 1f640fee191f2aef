//! Rails that die and return under traffic. A [`Stream`] overwrites each buffer as soon as it has
//! it back, so a write that is read or lands too late shows.

use std::sync::mpsc;
use std::time::Duration;

use fabtrace_fabric::Location;
use fabtrace_sim::Cut;
use fabtrace_sink::Event;
use fabtrace_sink::event::{Fault, Outcome};
use fabtrace_transport::Error;
use fabtrace_transport::wire::{Frame, Header};

use crate::rig::{EAGER, End, Rig, each_world};
use crate::traffic::Stream;

const TICK: Duration = Duration::from_millis(25);
const CUTS: [Cut; 3] = [Cut::Both, Cut::Inbound, Cut::Outbound];

/// Runs a scenario with failover, and with the default timeout.
fn each_world_that_fails_over(seeds: u64, scenario: impl Fn(&mut Rig)) {
    each_world(seeds, |rig| {
        (rig.failover, rig.timeout) = (true, Duration::from_secs(60));
        if rig.profile.port_per_peer {
            rig.world.put_lifelines_on_rails();
        }
        scenario(rig);
    });
}

fn cut(rig: &Rig, node: usize, rail: u8, cut: Cut) {
    rig.world.cut_rail(rig.nodes[node].host, rail, cut);
}

/// Lets time pass in steps so short that even the slowest world does not seem to stand still.
fn idle(rig: &mut Rig, time: Duration) {
    let end = rig.now + time;
    while rig.now < end {
        rig.pass(TICK / 5);
    }
}

/// One tick's worth of calls.
fn step(rig: &mut Rig, streams: &mut [Stream], calls: usize) {
    for _ in 0..calls {
        streams.iter_mut().for_each(|it| it.step(rig).unwrap());
    }
    idle(rig, TICK);
}

fn finish(rig: &mut Rig, mut streams: Vec<Stream>) {
    while !streams.iter().all(|stream| stream.is_done(rig)) {
        step(rig, &mut streams, 4);
    }
    // Whatever a cut still held has its chance to arrive.
    rig.idle(Duration::from_secs(1));
    streams.into_iter().for_each(|stream| stream.end(rig));
    rig.finish();
    for node in 0..rig.nodes.len() {
        let mut events = rig.events(node).iter();
        assert_eq!(events.find(|event| matches!(event, Event::Error(_))), None);
    }
}

/// Sends a message that is striped over every rail, and returns how long that took.
fn exchange(rig: &mut Rig, ends: (End, End)) -> Duration {
    let began = rig.now;
    rig.exchange(ends, 9001);
    rig.now - began
}

/// A pair whose rails have all carried traffic both ways, and a connection in each direction.
fn warm_pair(rig: &mut Rig, rails: u8) -> [(End, End); 2] {
    let ends = [rig.pair(rails), rig.connect(1, 0)];
    ends.iter().for_each(|&ends| _ = exchange(rig, ends));
    rig.idle(Duration::from_secs(1));
    ends
}

/// The rails that a node has reported lost, and those that it has reported back, in order.
fn reports(rig: &mut Rig, node: usize) -> [Vec<u8>; 2] {
    let mut reports = [Vec::new(), Vec::new()];
    for event in rig.events(node) {
        match event {
            Event::RailLost(e) => reports[0].push(e.rail),
            Event::RailRestored(e) if e.outcome == Outcome::Ok => reports[1].push(e.rail),
            _ => {}
        }
    }
    reports
}

fn carries(rig: &mut Rig, ends: (End, End), rail: u8) -> bool {
    let before = rig.events(ends.1.node).len();
    exchange(rig, ends);
    let mut events = rig.events(ends.1.node)[before..].iter();
    events.any(|event| matches!(event, Event::RecvSegmentComplete(e) if e.rail == rail))
}

#[test]
fn every_byte_is_exact_while_rails_die_and_return_at_any_step() {
    each_world_that_fails_over(20, |rig| {
        let rails = rig.rng.u8(2..=4);
        for _ in 0..3 {
            let eager = [None, Some(EAGER), Some(8192)][rig.rng.usize(..3)];
            rig.node(rails, eager);
        }
        let ends = rig.connect_all(&[(0, 1), (1, 0), (1, 2), (2, 0), (2, 2)]);
        rig.idle(Duration::from_millis(200));
        let stream = |ends| Stream::new(rig, ends, 10).with_optional_receives();
        let mut streams = Vec::from_iter(ends.into_iter().map(stream));
        let mut last_reset = rig.now;
        for _ in 0..16 {
            let (node, rail) = (rig.rng.usize(..3), rig.rng.u8(..rails));
            let host = rig.nodes[node].host;
            match rig.rng.u8(..8) {
                kind @ 0..3 => cut(rig, node, rail, CUTS[usize::from(kind)]),
                // The end of a link's last lifeline is the end of its peer, for all that it knows.
                3 if !rig.profile.port_per_peer || rig.now >= last_reset => {
                    if rig.profile.port_per_peer {
                        mend(rig, rails);
                        rig.idle(Duration::from_secs(5));
                    }
                    rig.world.reset_rail(host, rail);
                    last_reset = rig.now + Duration::from_secs(5);
                }
                4 => rig.world.fail_next(host),
                5 => rig.nodes[node].running = false,
                _ => mend(rig, rails),
            }
            // Few calls, so that the traffic outlasts the faults.
            for tick in 0..[1, 4, 16, 64][rig.rng.usize(..4)] {
                if tick % 8 == 0 {
                    streams.iter_mut().for_each(|it| it.step(rig).unwrap());
                }
                // With so few polls, a slow world also loses rails that are only congested.
                rig.pass(TICK);
            }
        }
        mend(rig, rails);
        finish(rig, streams);
    });
}

fn mend(rig: &mut Rig, rails: u8) {
    for node in 0..rig.nodes.len() {
        rig.nodes[node].running = true;
        (0..rails).for_each(|rail| cut(rig, node, rail, Cut::None));
    }
}

#[test]
fn any_rail_is_left_within_two_seconds_and_is_back_within_ten() {
    each_world_that_fails_over(6, |rig| {
        let [there, back] = warm_pair(rig, 3);
        let (node, rail) = (rig.rng.usize(..2), rig.rng.u8(..3));
        for failures in 1..=8 {
            let how = CUTS[rig.rng.usize(..3)];
            cut(rig, node, rail, how);
            let took = exchange(rig, there) + exchange(rig, back);
            assert!(took < Duration::from_secs(2), "{took:?}");
            let outage = Duration::from_millis(rig.rng.u64(500..8000));
            idle(rig, outage);
            assert!(!carries(rig, there, rail));
            cut(rig, node, rail, Cut::None);
            idle(rig, Duration::from_secs(9));
            assert!(carries(rig, there, rail) && carries(rig, back, rail));
            for node in 0..2 {
                assert_eq!(reports(rig, node), [(); 2].map(|()| vec![rail; failures]));
            }
        }
        finish(rig, Vec::new());
    });
}

#[test]
fn rails_die_down_to_the_last_even_during_a_failover() {
    each_world_that_fails_over(6, |rig| {
        let ends = warm_pair(rig, 4);
        let mut streams = Vec::from(ends.map(|ends| Stream::new(rig, ends, 60)));
        let mut rails = [0, 1, 2, 3];
        rig.rng.shuffle(&mut rails);
        for &rail in &rails[..3] {
            let node = rig.rng.usize(..2);
            cut(rig, node, rail, Cut::Both);
            (0..rig.rng.usize(..50)).for_each(|_| step(rig, &mut streams, 1));
        }
        finish(rig, streams);
    });
}

#[test]
fn a_rail_that_is_dead_from_the_start_is_done_without() {
    each_world_that_fails_over(6, |rig| {
        let (from, to) = (rig.node(2, Some(EAGER)), rig.node(2, Some(EAGER)));
        let (node, rail) = (rig.rng.usize(..2), rig.rng.u8(..2));
        cut(rig, node, rail, Cut::Both);
        let (listener, handle) = rig.engine(to).listen().unwrap();
        let (mut sender, mut receiver) = (None, None);
        while sender.is_none() || receiver.is_none() {
            sender = sender.or_else(|| rig.engine(from).connect(&handle).unwrap());
            receiver = receiver.or_else(|| rig.engine(to).accept(listener).unwrap());
            rig.pass(TICK / 10);
        }
        let [sender, receiver] = [(from, sender), (to, receiver)].map(|(node, conn)| End {
            node,
            conn: conn.unwrap(),
        });
        exchange(rig, (sender, receiver));
        let limit = if rig.profile.port_per_peer { 2 } else { 6 };
        assert!(rig.now < Duration::from_secs(limit), "{:?}", rig.now);
        rig.idle(Duration::from_millis(100));
        assert_eq!(
            [from, to].map(|it| reports(rig, it)[0].clone()),
            [[rail]; 2]
        );
        finish(rig, Vec::new());
    });
}

#[test]
fn only_the_loss_of_every_rail_is_an_error_and_only_after_the_timeout() {
    each_world(4, |rig| {
        rig.failover = true;
        let [ends, _] = warm_pair(rig, 2);
        (0..2).for_each(|rail| cut(rig, 1, rail, Cut::Both));
        let began = rig.now;
        let ((recv, _target), (send, _source)) = (rig.recv(ends.1, 9000), rig.send(ends.0, 9000));
        for ticket in [recv, send] {
            match rig.wait(ticket) {
                Err(Error::Failed(failure)) => assert_eq!(failure.fault, Fault::RailDead),
                other => panic!("{other:?}"),
            }
        }
        let took = rig.now - began;
        assert!(took >= rig.timeout && took < 2 * rig.timeout, "{took:?}");
        rig.finish();
    });
}

#[test]
fn a_peer_that_stops_or_dies_costs_no_rail() {
    each_world_that_fails_over(4, |rig| {
        let ends = warm_pair(rig, 2);
        let mut streams = Vec::from(ends.map(|ends| Stream::new(rig, ends, 60)));
        step(rig, &mut streams, 10);
        rig.nodes[1].running = false;
        idle(rig, TICK * 4);
        rig.idle(Duration::from_secs(600));
        rig.nodes[1].running = true;
        (0..80).for_each(|_| step(rig, &mut streams, 4));
        let (sender, _) = rig.connect(0, 1);
        let _open = [rig.send(sender, 8), rig.send(sender, 9000)];
        rig.kill(1);
        rig.idle(Duration::from_secs(3));
        for node in 0..2 {
            assert_eq!(reports(rig, node), [[]; 2]);
        }
        rig.finish();
    });
}

#[test]
fn one_peers_dead_rail_is_not_blamed_on_the_others() {
    each_world_that_fails_over(4, |rig| {
        let [ends, _] = warm_pair(rig, 2);
        let others = [(); 2].map(|()| rig.node(2, Some(EAGER)));
        let bystanders = rig.connect_all(&[(0, others[0]), (others[1], 0), (others[0], others[1])]);
        let mut streams = Vec::from_iter(bystanders.iter().map(|&it| Stream::new(rig, it, 100)));
        let rail = rig.rng.u8(..2);
        cut(rig, 1, rail, Cut::Both);
        step(rig, &mut streams, 8);
        let ((recv, _target), (send, _source)) = (rig.recv(ends.1, 9000), rig.send(ends.0, 9000));
        for ticket in [recv, send] {
            while rig.test(ticket).unwrap().is_none() {
                step(rig, &mut streams, 8);
            }
        }
        idle(rig, Duration::from_secs(2));
        assert_eq!(reports(rig, 0), [vec![rail], vec![]]);
        for node in others {
            assert_eq!(reports(rig, node), [[]; 2]);
        }
        while !streams.iter().all(|stream| stream.is_done(rig)) {
            step(rig, &mut streams, 8);
        }
        // Now and then they leave it for a moment, while a shared endpoint is renewed.
        for ends in bystanders {
            assert!((0..3).any(|_| {
                idle(rig, Duration::from_millis(700));
                carries(rig, ends, rail)
            }));
        }
        finish(rig, streams);
    });
}

#[test]
fn a_rail_that_has_just_come_back_is_flushed() {
    each_world_that_fails_over(6, |rig| {
        if !rig.profile.gpu {
            return;
        }
        let [ends, _] = warm_pair(rig, 2);
        cut(rig, 0, 1, Cut::Both);
        exchange(rig, ends);
        cut(rig, 0, 1, Cut::None);
        while reports(rig, 0)[1].is_empty() {
            rig.pass(TICK / 5);
        }
        // Only the sender may know yet, and with no tick the receiver cannot learn it.
        let lent = rig.lend(ends.1, 64, Location::Cuda);
        let flush = rig.engine(1).flush(ends.1.conn, &[lent.post(64, 0)]);
        rig.wait((1, flush.unwrap().unwrap())).unwrap();
        assert_eq!(rig.world.flushes()[..2], [1, 1]);
        finish(rig, Vec::new());
    });
}

#[test]
fn an_abort_on_a_failing_rail_waits_for_the_fence_and_spares_its_siblings() {
    each_world_that_fails_over(20, |rig| {
        let [(sender, receiver), sibling] = warm_pair(rig, 2);
        let ((_, target), (_, _source)) = (rig.recv(receiver, 90_001), rig.send(sender, 90_001));
        (0..rig.rng.usize(..30)).for_each(|_| rig.pass(Duration::from_micros(10)));
        let (host, rail) = (rig.nodes[0].host, rig.rng.u8(..2));
        cut(rig, 0, rail, Cut::Both);
        rig.world.reset_rail(host, rail);
        rig.engine(0).withdraw(sender.conn, None).unwrap();
        rig.engine(1).withdraw(receiver.conn, None).unwrap();
        // Packets are far quicker than the statuses that lead to the fence.
        for polls in 1.. {
            if rig.engine(1).is_quiet(receiver.conn) {
                break;
            }
            (0..2).for_each(|node| _ = rig.engine(node).poll());
            if polls % 200 == 0 {
                rig.pass(TICK);
            }
        }
        rig.engine(1).close(receiver.conn).unwrap();
        // From here on, the world panics if anything touches it.
        drop(target);
        cut(rig, 0, rail, Cut::None);
        (0..200).for_each(|polls| _ = rig.engine(polls % 2).poll());
        exchange(rig, sibling);
        rig.close(sender);
        rig.finish();
    });
}

#[test]
fn a_dead_nic_is_reported_by_each_link_that_has_left_it() {
    each_world_that_fails_over(4, |rig| {
        if rig.profile.port_per_peer {
            return;
        }
        let ([ends, _], third) = (warm_pair(rig, 2), rig.node(2, Some(EAGER)));
        rig.connect(0, third);
        idle(rig, Duration::from_secs(1));
        cut(rig, 0, 1, Cut::Both);
        exchange(rig, ends);
        idle(rig, Duration::from_secs(5));
        assert_eq!([0, third].map(|it| reports(rig, it)[0].len()), [2, 1]);
        finish(rig, Vec::new());
    });
}

#[test]
fn a_flush_outlasts_the_nic_that_it_reads_through() {
    each_world_that_fails_over(4, |rig| {
        if !rig.profile.gpu {
            return;
        }
        let [(_, receiver), _] = warm_pair(rig, 2);
        let (lent, rail) = (rig.lend(receiver, 64, Location::Cuda), rig.rng.u8(..2));
        cut(rig, receiver.node, rail, Cut::Both);
        let began = rig.now;
        for _ in 0..3 {
            let flush = (rig.engine(receiver.node)).flush(receiver.conn, &[lent.post(64, 0)]);
            rig.wait((receiver.node, flush.unwrap().unwrap())).unwrap();
        }
        assert!(rig.now - began < Duration::from_secs(2));
        let reads = rig.world.flushes();
        assert_eq!([rail, 1 - rail].map(|it| reads[usize::from(it)]), [0, 3]);
        finish(rig, Vec::new());
    });
}

#[test]
fn a_message_of_any_size_crosses_a_nic_with_a_limit() {
    each_world(2, |rig| {
        let rails = rig.rng.u8(1..=4);
        let ends = rig.pair(rails);
        let limit = rig.profile.max_write.min(4 << 20);
        for len in [limit, limit + 1, 2 * limit + 77] {
            rig.exchange(ends, if limit < 1 << 20 { 8 * len } else { len });
        }
        rig.finish();
    });
}

/// The last segment's length fits no immediate, so it follows in a packet on rail 0.
#[test]
fn a_rail_is_not_timed_by_a_packet_that_waits_on_another() {
    const POLLS: u32 = 1000;
    each_world_that_fails_over(2, |rig| {
        if !rig.profile.immediate {
            return;
        }
        let [(sender, receiver), _] = warm_pair(rig, 2);
        let (tell, leads) = mpsc::channel();
        rig.world.tamper(move |packet| {
            let (_, mut frames) = Header::parse(packet).unwrap();
            while let Ok((frame, _)) = Frame::parse(&mut frames) {
                if let Frame::Received(received) = frame {
                    tell.send(received.lead_ns).unwrap();
                }
            }
        });
        let (recv, _target) = rig.recv(receiver, 9001);
        idle(rig, 4 * TICK);
        cut(rig, sender.node, 0, Cut::Outbound);
        let (send, _source) = rig.send(sender, 9001);
        for _ in 0..POLLS {
            assert_eq!([rig.test(send), rig.test(recv)], [Ok(None), Ok(None)]);
        }
        cut(rig, sender.node, 0, Cut::None);
        assert_eq!(
            [rig.wait(recv), rig.wait(send)],
            [Ok(vec![9001]), Ok(vec![9001])]
        );
        // A simulated poll takes a microsecond.
        let [slow, fast, ..] = leads.try_recv().unwrap().map(|ns| ns / 1000);
        assert!(slow < POLLS / 2 && fast > POLLS / 2, "{slow}, {fast}");
        finish(rig, Vec::new());
    });
}
