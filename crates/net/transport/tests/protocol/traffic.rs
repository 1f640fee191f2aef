//! Every byte arrives, whatever the sizes, order, pace and settings.

use std::collections::VecDeque;
use std::time::Duration;

use fabtrace_fabric::{FirstRail, Location};
use fabtrace_sim::Profile;
use fabtrace_sink::Event;
use fabtrace_sink::event::Path;
use fabtrace_transport::{MAX_GROUP, MAX_RECVS, MAX_SENDS};

use crate::rig::{EAGER, End, Lent, Rig, STRIPE, Ticket, each_world};
use crate::story;

const UNTOUCHED: u8 = 0xa5;
const REUSED: u8 = 0x5a;

struct Message {
    tag: i32,
    bytes: Vec<u8>,
    source: Lent,
    target: Lent,
}

/// A connection's messages, posted as NCCL would: each end at its own pace, and only the oldest
/// request tested. An end with nothing open makes no call at all.
pub(crate) struct Stream {
    ends: (End, End),
    messages: Vec<Message>,
    to_send: VecDeque<usize>,
    to_recv: VecDeque<Vec<usize>>,
    sending: VecDeque<(Ticket, usize)>,
    receiving: VecDeque<(Ticket, Vec<usize>)>,
    pace: [f32; 2],
    has_optional: bool,
}

impl Stream {
    pub(crate) fn new(rig: &mut Rig, ends: (End, End), groups: usize) -> Self {
        let (mut messages, mut to_send, mut to_recv) =
            (Vec::new(), VecDeque::new(), VecDeque::new());
        let (widest, on_gpu) = (
            [1, 3, MAX_GROUP][rig.rng.usize(..3)],
            rig.profile.gpu && rig.rng.bool(),
        );
        let mut small_run = 0;
        for _ in 0..groups {
            let mut tags: Vec<i32> = (-1..MAX_GROUP as i32).collect();
            if widest > 1 {
                rig.rng.shuffle(&mut tags);
            }
            let mut group = Vec::new();
            for &tag in &tags[..rig.rng.usize(1..=widest)] {
                // Long runs of small messages have control messages held back.
                small_run = if rig.rng.u8(..24) == 0 {
                    40
                } else {
                    small_run.max(1) - 1
                };
                let edge =
                    [1, EAGER, STRIPE, 2 * STRIPE, 4 * STRIPE, 2048, 16384][rig.rng.usize(..7)];
                let len = match rig.rng.u8(..4) {
                    _ if small_run > 0 => rig.rng.usize(..=32),
                    0 => rig.rng.usize(..20_000),
                    1 => 0,
                    _ => edge + rig.rng.usize(..3) - 1,
                };
                let capacity = if rig.rng.bool() { len } else { 20_000 };
                let mut place = || {
                    if on_gpu && rig.rng.bool() {
                        Location::Cuda
                    } else {
                        Location::Host
                    }
                };
                let (from, to, bytes) = (place(), place(), rig.bytes(len));
                let (source, target) =
                    (rig.lend(ends.0, len, from), rig.lend(ends.1, capacity, to));
                source.memory.write(&bytes);
                target.memory.write(&vec![UNTOUCHED; capacity]);
                group.push(messages.len());
                messages.push(Message {
                    tag,
                    bytes,
                    source,
                    target,
                });
            }
            to_recv.push_back(group.clone());
            rig.rng.shuffle(&mut group);
            to_send.extend(group);
        }
        let pace = [(); 2].map(|()| [0.1, 0.5, 1.0][rig.rng.usize(..3)]);
        Self {
            ends,
            messages,
            to_send,
            to_recv,
            sending: VecDeque::new(),
            receiving: VecDeque::new(),
            pace,
            has_optional: false,
        }
    }

    /// Makes half of the receives optional. Their bytes are checked like any others, so the link
    /// must be one that fails over, where no receive ends early.
    pub(crate) fn with_optional_receives(mut self) -> Self {
        self.has_optional = true;
        self
    }

    pub(crate) fn is_done(&self, rig: &Rig) -> bool {
        let is_done = |end: End, left| left == 0 || !rig.nodes[end.node].running;
        is_done(self.ends.0, self.to_send.len() + self.sending.len())
            && is_done(self.ends.1, self.to_recv.len() + self.receiving.len())
    }

    /// Checks that nothing has landed in a buffer since it was handed back, and ends its
    /// registrations.
    pub(crate) fn end(self, rig: &mut Rig) {
        for Message { source, target, .. } in &self.messages {
            assert!(target.memory.read().iter().all(|&byte| byte == REUSED));
            for (end, lent) in [(self.ends.0, source), (self.ends.1, target)] {
                rig.engine(end.node).deregister(end.conn, lent.key).unwrap();
            }
        }
    }

    pub(crate) fn step(&mut self, rig: &mut Rig) -> Result<(), fabtrace_transport::Error> {
        rig.count_step();
        let runs = |rig: &Rig, end: End| rig.nodes[end.node].running;
        while let Some(&next) = self
            .to_send
            .front()
            .filter(|_| runs(rig, self.ends.0) && rig.rng.f32() < self.pace[0])
        {
            let Message {
                tag, bytes, source, ..
            } = &self.messages[next];
            let Some(ticket) = rig.try_send(self.ends.0, source.post(bytes.len(), *tag))? else {
                break;
            };
            self.sending.push_back((ticket, next));
            self.to_send.pop_front();
        }
        while let Some(group) = self
            .to_recv
            .front()
            .filter(|_| runs(rig, self.ends.1) && rig.rng.f32() < self.pace[1])
        {
            let post = |&index: &usize| {
                let Message { tag, target, .. } = &self.messages[index];
                target.post(target.memory.size(), *tag)
            };
            let posts: Vec<_> = group.iter().map(post).collect();
            let optional = self.has_optional && rig.rng.bool();
            let Some(ticket) = rig.try_recv(self.ends.1, &posts, optional)? else {
                break;
            };
            self.receiving
                .extend(self.to_recv.pop_front().map(|group| (ticket, group)));
        }
        if runs(rig, self.ends.0)
            && let Some(&(ticket, index)) = self.sending.front()
            && rig.test(ticket)?.is_some()
        {
            let source = &self.messages[index].source.memory;
            source.write(&vec![!REUSED; source.size()]);
            self.sending.pop_front();
        }
        if runs(rig, self.ends.1)
            && let Some((ticket, group)) = self.receiving.front()
            && let Some(sizes) = rig.test(*ticket)?
        {
            assert_eq!(sizes.len(), group.len());
            for (&index, size) in group.iter().zip(sizes) {
                let (Message { bytes, target, .. }, mut expected) =
                    (&self.messages[index], self.messages[index].bytes.clone());
                expected.resize(target.memory.size(), UNTOUCHED);
                assert_eq!(size, bytes.len());
                assert!(
                    target.memory.read() == expected,
                    "message {index} of {size} bytes is wrong"
                );
                target.memory.write(&vec![REUSED; expected.len()]);
            }
            self.receiving.pop_front();
        }
        Ok(())
    }
}

#[test]
fn random_traffic_among_unlike_nodes_is_exact() {
    each_world(12, |rig| {
        for _ in 0..3 {
            let (rails, eager) = (
                rig.rng.u8(1..=4),
                [None, Some(0), Some(EAGER), Some(8192)][rig.rng.usize(..4)],
            );
            rig.node(rails, eager);
        }
        // Both directions at once, two connections on one link, and a node to itself.
        let ends = rig.connect_all(&[(0, 1), (1, 0), (0, 1), (2, 1), (2, 2)]);
        let mut streams: Vec<_> = ends
            .into_iter()
            .map(|ends| Stream::new(rig, ends, 40))
            .collect();
        // Time stands still, so no tick helps an end that has stopped polling.
        while !streams.iter().all(|stream| stream.is_done(rig)) {
            streams
                .iter_mut()
                .for_each(|stream| stream.step(rig).unwrap());
        }
        rig.finish();
        let total: usize = streams
            .iter()
            .flat_map(|stream| &stream.messages)
            .map(|message| message.bytes.len())
            .sum();
        let all: Vec<_> = (0..3).flat_map(|node| rig.events(node).to_vec()).collect();
        assert_eq!(story::bytes(&all), [total as u64; 4]);
        assert!(
            !all.iter()
                .any(|event| matches!(event, Event::Error(_) | Event::Stall(_)))
        );
        assert_eq!(rig.world.regions(), 0);
    });
}

#[test]
fn a_large_message_uses_every_rail() {
    each_world(1, |rig| {
        let ends = rig.pair(4);
        rig.exchange(ends, 4 * STRIPE + 1000);
        let mut rails: Vec<_> = (rig.events(1).iter())
            .filter_map(|event| {
                if let Event::RecvSegmentComplete(e) = event {
                    Some((e.rail, e.bytes))
                } else {
                    None
                }
            })
            .collect();
        rails.sort_unstable();
        let expected = match rig.profile.first_rail {
            FirstRail::Halved => [(0, 1024), (1, 1408), (2, 1408), (3, 1256)],
            _ => [(0, 1280), (1, 1280), (2, 1280), (3, 1256)],
        };
        assert_eq!(rails, expected);
    });
}

#[test]
fn smaller_messages_take_the_rails_in_turn_unless_the_first_is_spared() {
    each_world(1, |rig| {
        let ends = rig.pair(4);
        for stripes in [1, 2, 3, 2] {
            rig.exchange(ends, stripes * STRIPE);
        }
        let mut segments = [0; 4];
        for event in rig.events(1) {
            if let Event::RecvSegmentComplete(e) = event {
                segments[usize::from(e.rail)] += 1;
            }
        }
        let spared = rig.profile.first_rail != FirstRail::Equal;
        assert_eq!(segments, if spared { [0, 3, 3, 2] } else { [2; 4] });
    });
}

#[test]
fn a_halved_first_rail_takes_the_fourth_message_of_a_burst() {
    each_world(1, |rig| {
        if rig.profile.first_rail != FirstRail::Halved {
            return;
        }
        let (sender, receiver) = rig.pair(4);
        let recvs = [(); 5].map(|()| rig.recv(receiver, STRIPE));
        rig.idle(Duration::from_secs(1));
        let sends = [(); 5].map(|()| rig.send(sender, STRIPE));
        for ((send, source), (recv, target)) in sends.into_iter().zip(recvs) {
            assert_eq!(rig.wait(send), rig.wait(recv));
            assert_eq!(target.memory.read(), source.memory.read());
        }
        let rails = rig.events(0).iter().filter_map(|event| match event {
            Event::WriteSegmentStart(e) => Some(e.rail),
            _ => None,
        });
        assert_eq!(Vec::from_iter(rails), [1, 2, 3, 0, 1]);
    });
}

#[test]
fn on_tcp_a_round_of_tests_after_a_large_receive_takes_nothing_in() {
    const LARGE: usize = 64 << 10;
    each_world(4, |rig| {
        if !rig.profile.costly_packets {
            return;
        }
        let (sender, receiver) = rig.pair(1);
        let [(large, _target), (small, _room)] = [LARGE, 8].map(|len| rig.recv(receiver, len));
        let _source = rig.send(sender, LARGE);
        assert_eq!(rig.wait(large), Ok(vec![LARGE]));
        let _source = rig.send(sender, 8);
        (0..1000).for_each(|_| _ = rig.engine(sender.node).poll());
        assert_eq!(rig.test(small), Ok(None));
        assert!((0..1000).any(|_| rig.test(small) == Ok(Some(vec![8]))));
    });
}

#[test]
fn a_small_send_finishes_before_its_receive_is_posted() {
    each_world(2, |rig| {
        let (sender, receiver) = rig.pair(1);
        let (send, source) = rig.send(sender, EAGER);
        assert_eq!(rig.wait(send), Ok(vec![EAGER]));
        let (large, _large) = rig.send(sender, EAGER + 1);
        rig.idle(Duration::from_secs(1));
        assert_eq!(rig.test(large), Ok(None));
        let (recv, target) = rig.recv(receiver, EAGER);
        assert_eq!(rig.wait(recv), Ok(vec![EAGER]));
        assert_eq!(target.memory.read(), source.memory.read());
    });
}

#[test]
fn a_run_of_small_messages_needs_no_control_messages_and_a_large_one_still_follows() {
    each_world(2, |rig| {
        let (sender, receiver) = rig.pair(1);
        let target = rig.lend(receiver, 4096, Location::Host);
        for len in [8; 100].into_iter().chain([4096]) {
            let recv = rig
                .try_recv(receiver, &[target.post(4096, 0)], false)
                .unwrap()
                .unwrap();
            let (send, source) = rig.send(sender, len);
            assert_eq!(
                (rig.wait(recv), rig.wait(send)),
                (Ok(vec![len]), Ok(vec![len]))
            );
            assert_eq!(target.memory.read()[..len], source.memory.read());
        }
        let controls = rig
            .events(1)
            .iter()
            .filter(|event| matches!(event, Event::CtrlWriteStart(_)))
            .count();
        // With the smallest window, credits run out too often for a run to form.
        assert!(
            controls < 25 || rig.profile.max_posted < 256,
            "{controls} control messages"
        );
    });
}

#[test]
fn an_absent_receiver_holds_a_bounded_number_of_messages_and_blocks_no_sibling() {
    each_world(1, |rig| {
        let (sender, receiver) = rig.pair(1);
        let sibling = rig.connect(0, 1);
        let sends: Vec<_> = (0..MAX_SENDS).map(|_| rig.send(sender, EAGER)).collect();
        assert_eq!(rig.try_send(sender, sends[0].1.post(0, 0)), Ok(None));
        rig.idle(Duration::from_secs(1));
        let held = rig
            .events(1)
            .iter()
            .filter(|event| matches!(event, Event::EagerRecv(_)))
            .count();
        assert!((1..64).contains(&held), "{held} messages are held");
        for len in [0, 8, 5000] {
            rig.exchange(sibling, len);
        }
        for batch in sends.chunks(MAX_RECVS) {
            let recvs: Vec<_> = batch.iter().map(|_| rig.recv(receiver, EAGER)).collect();
            assert_eq!(
                rig.try_recv(receiver, &[recvs[0].1.post(0, 0)], false),
                Ok(None)
            );
            for ((send, source), (recv, target)) in batch.iter().zip(recvs) {
                assert_eq!(
                    (rig.wait(recv), rig.wait(*send)),
                    (Ok(vec![EAGER]), Ok(vec![EAGER]))
                );
                assert_eq!(target.memory.read(), source.memory.read());
            }
        }
        rig.finish();
    });
}

#[test]
fn eager_off_writes_even_an_empty_message() {
    each_world(1, |rig| {
        let (from, to) = (rig.node(2, None), rig.node(2, None));
        let ends = rig.connect(from, to);
        [0, 1].into_iter().for_each(|len| rig.exchange(ends, len));
        let paths = rig.events(to).iter().filter_map(|event| {
            if let Event::RecvComplete(e) = event {
                Some(e.path)
            } else {
                None
            }
        });
        assert_eq!(paths.collect::<Vec<_>>(), [Path::Write; 2]);
    });
}

#[test]
fn a_full_receive_queue_refuses_the_next_peer_and_says_why() {
    let rig = &mut Rig::new(Profile::EFA_DIRECT_RX_CQ_DATA, 1);
    let hub = rig.node(1, Some(EAGER));
    for _ in 0..8 {
        let spoke = rig.node(1, Some(EAGER));
        let ends = rig.connect(spoke, hub);
        rig.exchange(ends, 8);
    }
    let (late, (_, handle)) = (rig.node(1, Some(EAGER)), rig.engine(hub).listen().unwrap());
    let error = loop {
        match rig.engine(late).connect(&handle) {
            Ok(conn) => assert_eq!(conn, None),
            Err(error) => break error.to_string(),
        }
        rig.pass(Duration::from_millis(10));
    };
    assert!(error.contains("takes no more peers"), "{error}");
}

#[test]
fn links_take_turns_at_a_queue_that_they_have_filled() {
    for seed in 0..40 {
        let rig = &mut Rig::new(Profile::EFA_DIRECT_RX_CQ_DATA, seed);
        let [hub, first, second] = [(); 3].map(|()| rig.node(1, None));
        let ways = [first, second].map(|peer| rig.connect(hub, peer));
        let _receives = ways.map(|way| Vec::from_iter((0..30).map(|_| rig.recv(way.1, 5000))));
        rig.idle(Duration::from_secs(1));
        let _sends = ways.map(|way| Vec::from_iter((0..30).map(|_| rig.send(way.0, 5000))));
        let conn = |event: &Event| match event {
            Event::WriteSegmentComplete(end) => Some(end.conn),
            _ => None,
        };
        while rig.events(hub).iter().filter_map(conn).count() < 40 {
            rig.pass(Duration::from_millis(1));
        }
        let ended = Vec::from_iter(rig.events(hub).iter().filter_map(conn));
        // The simulator also refuses up to half of the posts by chance.
        let share = ended[..40].iter().filter(|&&it| it == ended[0]).count();
        assert!((13..=27).contains(&share), "seed {seed}: {share} of 40");
    }
}
