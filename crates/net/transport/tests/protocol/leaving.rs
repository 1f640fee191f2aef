//! A peer that has left takes nothing with it that was not its own.

use std::time::Duration;

use fabtrace_fabric::Location;
use fabtrace_sim::{Cut, Profile};
use fabtrace_transport::Error;

use crate::rig::{EAGER, End, Rig, each_world};

/// Has `count` eager messages wait at their receiver, and then ends their sender.
fn leave_messages(rig: &mut Rig, sender: End, count: usize) {
    let sends: Vec<_> = (0..count).map(|_| rig.send(sender, EAGER)).collect();
    rig.idle(Duration::from_secs(1));
    rig.kill(sender.node);
    rig.idle(Duration::from_secs(1));
    drop(sends);
}

#[test]
fn the_unread_messages_of_a_dead_peer_take_no_receives_from_others() {
    each_world(1, |rig| {
        let (sender, receiver) = rig.pair(1);
        let third = rig.node(1, Some(EAGER));
        let (other_sender, other_receiver) = rig.connect(third, receiver.node);
        leave_messages(rig, sender, 64);
        for _ in 0..100 {
            rig.exchange((other_sender, other_receiver), EAGER);
        }
        // These use every eager credit, and the world panics if one finds no receive.
        let _sends: Vec<_> = (0..64).map(|_| rig.send(other_sender, EAGER)).collect();
        rig.idle(Duration::from_secs(1));
        rig.finish();
    });
}

#[test]
fn a_flush_outlives_its_peer() {
    let rig = &mut Rig::new(Profile::VERBS, 1);
    let (sender, receiver) = rig.pair(1);
    let gpu = rig.lend(receiver, 64, Location::Cuda);
    rig.kill(sender.node);
    rig.world.cut_rail(rig.nodes[1].host, 0, Cut::Both);
    let flush = rig.engine(1).flush(receiver.conn, &[gpu.post(64, 0)]);
    rig.idle(Duration::from_secs(1));
    rig.world.cut_rail(rig.nodes[1].host, 0, Cut::None);
    assert_eq!(rig.wait((1, flush.unwrap().unwrap())), Ok(vec![]));
    rig.finish();
}

#[test]
fn a_flush_on_a_dead_rail_fails() {
    let rig = &mut Rig::new(Profile::VERBS, 1);
    let [(_, early), (_, late)] = [rig.pair(2), rig.connect(0, 1)];
    rig.world.cut_rail(rig.nodes[1].host, 1, Cut::Both);
    for receiver in [early, late] {
        let gpu = rig.lend(receiver, 64, Location::Cuda);
        let flush = rig.engine(1).flush(receiver.conn, &[gpu.post(64, 0)]);
        let error = flush.and_then(|flush| rig.wait((1, flush.unwrap())));
        assert!(error.unwrap_err().to_string().contains("on rail 1"));
    }
}

#[test]
fn peers_that_come_and_go_give_their_receives_back() {
    // Its queue has room for eight peers at a time.
    let rig = &mut Rig::new(Profile::EFA_DIRECT_RX_CQ_DATA, 1);
    let hub = rig.node(1, Some(EAGER));
    for _ in 0..20 {
        let spoke = rig.node(1, Some(EAGER));
        let (sender, receiver) = rig.connect(spoke, hub);
        leave_messages(rig, sender, 2);
        rig.close(receiver);
    }
    rig.finish();
}

#[test]
fn a_move_into_gpu_memory_that_fails_after_the_peer_left_ends_its_request() {
    for (seed, by_abort) in (0..4).flat_map(|seed| [(seed, false), (seed, true)]) {
        let rig = &mut Rig::new(Profile::EFA_DIRECT_RX_CQ_DATA, seed);
        let (sender, receiver) = rig.pair(1);
        let third = rig.node(1, None);
        let (_, other) = rig.connect(third, receiver.node);
        let _exposed = rig.recv(other, 5000);
        leave_messages(rig, sender, 1);

        let gpu = rig.lend(receiver, EAGER, Location::Cuda);
        let post = gpu.post(EAGER, 0);
        rig.world.fail_next(rig.nodes[1].host);
        let recv = rig.try_recv(receiver, &[post], false).unwrap().unwrap();
        if by_abort {
            // More than the fabric takes, so that some are still queued when the port closes.
            (0..4).for_each(|_| _ = rig.engine(1).flush(receiver.conn, &[post]));
            rig.engine(1).close(other.conn).unwrap();
        }
        assert!(matches!(rig.wait(recv), Err(Error::Failed(_))));
        rig.finish();
    }
}

#[test]
fn an_optional_receive_ends_well_though_the_close_overtakes_its_completion() {
    for seed in 0..200 {
        let rig = &mut Rig::new(Profile::EFA_DIRECT, seed);
        let (from, to) = (rig.node(1, None), rig.node(1, None));
        let (sender, receiver) = rig.connect(from, to);
        let target = rig.lend(receiver, 64, Location::Host);
        let recv = rig.try_recv(receiver, &[target.post(64, 0)], true);
        let (send, source) = rig.send(sender, 64);
        while rig.test(send).unwrap().is_none() {
            if rig.rng.u8(..16) == 0 {
                rig.engine(to).poll();
            }
        }
        rig.close(sender);
        (0..50).for_each(|_| _ = rig.engine(from).poll());
        assert_eq!(rig.wait(recv.unwrap().unwrap()), Ok(vec![0]));
        assert_eq!(target.memory.read(), source.memory.read());
    }
}

#[test]
fn a_receiver_that_was_stopped_still_gets_what_a_dead_peer_sent() {
    for seed in 0..10 {
        let rig = &mut Rig::new(Profile::TCP, seed);
        let ends @ (sender, receiver) = rig.pair(1);
        rig.exchange(ends, 8);
        let ((recv, target), host) = (rig.recv(receiver, 8), rig.nodes[1].host);
        rig.idle(Duration::from_secs(1));
        rig.world.cut_rail(host, 0, Cut::Both);
        let (send, source) = rig.send(sender, 8);
        assert_eq!(rig.wait(send), Ok(vec![8]));
        rig.kill(sender.node);
        rig.idle(Duration::from_millis(20));
        // Its next tick comes long after the last, and before it has read the message.
        rig.pass(Duration::from_secs(60));
        rig.world.cut_rail(host, 0, Cut::None);
        assert_eq!(rig.wait(recv), Ok(vec![8]));
        assert_eq!(target.memory.read(), source.memory.read());
    }
}

#[test]
fn a_listener_whose_endpoint_was_closed_says_so() {
    let rig = &mut Rig::new(Profile::VERBS, 2);
    let (_, receiver) = rig.pair(1);
    let (listener, _) = rig.engine(1).listen().unwrap();
    let _exposed = rig.recv(receiver, 5000);
    rig.engine(1).close(receiver.conn).unwrap();
    let error = rig.engine(1).accept(listener).unwrap_err();
    assert!(error.to_string().contains("closed by an abort"), "{error}");
}
