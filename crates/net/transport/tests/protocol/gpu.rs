//! Flushes and optional completion. `traffic` moves data in and out of GPU memory.

use fabtrace_sim::Profile;
use fabtrace_sink::Event;
use std::time::Duration;

use fabtrace_fabric::Location;

use crate::rig::{EAGER, Rig, each_world};

#[test]
fn a_flush_reads_on_every_rail_and_is_never_refused() {
    each_world(4, |rig| {
        let (_, receiver) = rig.pair(3);
        let host = rig.lend(receiver, 64, Location::Host);
        assert_eq!(
            rig.engine(1).flush(receiver.conn, &[host.post(64, 0)]),
            Ok(None)
        );
        if !rig.profile.gpu {
            return;
        }
        let gpu = rig.lend(receiver, 64, Location::Cuda);
        assert_eq!(
            rig.engine(1).flush(receiver.conn, &[gpu.post(0, 0)]),
            Ok(None)
        );
        let posts = [gpu.post(64, 0), host.post(64, 0), gpu.post(0, 0)];
        let flushes: Vec<_> = (0..32)
            .map(|_| rig.engine(1).flush(receiver.conn, &posts).unwrap().unwrap())
            .collect();
        for flush in flushes {
            assert_eq!(rig.wait((1, flush)), Ok(vec![]));
        }
        assert_eq!(rig.world.flushes(), [32, 32, 32, 0]);
        rig.finish();
    });
}

#[test]
fn optional_completion_is_taken_only_where_the_data_lands_unaided() {
    for eager in [None, Some(EAGER)] {
        each_world(3, |rig| {
            let (from, to) = (rig.node(2, eager), rig.node(2, eager));
            let (sender, receiver) = rig.connect(from, to);
            for len in [0, 8, 4099] {
                let target = rig.lend(receiver, len, Location::Host);
                let recv = rig
                    .try_recv(receiver, &[target.post(len, 0)], true)
                    .unwrap()
                    .unwrap();
                rig.idle(Duration::from_secs(1));
                let is_safe = rig.profile.passive_target && eager.is_none() && !rig.failover;
                assert_eq!(rig.test(recv), Ok(is_safe.then(|| vec![0])));
                rig.nodes[to].running = !is_safe;
                let (send, source) = rig.send(sender, len);
                assert_eq!(rig.wait(send), Ok(vec![len]));
                if !is_safe {
                    assert_eq!(rig.wait(recv), Ok(vec![len]));
                }
                assert_eq!(target.memory.read(), source.memory.read());
                rig.nodes[to].running = true;
            }
            rig.finish();
        });
    }
}

#[test]
fn a_flush_does_not_wait_behind_the_links_own_writes_for_a_full_queue() {
    for seed in 0..10 {
        let rig = &mut Rig::new(Profile::EFA_DIRECT_RX_CQ_DATA, seed);
        let (sender, receiver) = rig.pair(1);
        let (_, back) = rig.connect(receiver.node, sender.node);
        let _receives = Vec::from_iter((0..30).map(|_| rig.recv(receiver, 5000)));
        rig.idle(Duration::from_secs(1));
        let _sends = Vec::from_iter((0..30).map(|_| rig.send(sender, 5000)));
        let memory = rig.lend(back, 8, Location::Cuda);
        let flush = rig.engine(back.node).flush(back.conn, &[memory.post(8, 0)]);
        rig.wait((back.node, flush.unwrap().unwrap())).unwrap();
        let is_write = |event: &&Event| matches!(event, Event::WriteSegmentComplete(_));
        let before = rig.events(sender.node).iter().filter(is_write).count();
        assert!(before < 20, "{before} writes came first");
    }
}
