//! Every call and every fault, in any order. Whatever fails, nothing panics or hangs, what is
//! received is exact, and memory that was taken back is left alone.

use std::collections::VecDeque;
use std::time::Duration;

use fabtrace_fabric::Location;
use fabtrace_sim::Cut;
use fabtrace_sink::Event;
use fabtrace_transport::wire::Handle;
use fabtrace_transport::{Error, Key};

use crate::rig::{EAGER, End, Lent, Rig, TIMEOUT, Ticket, each_world};

const NODES: usize = 3;
const RAILS: u8 = 2;
const CAPACITY: usize = 5000;
const SEND: usize = 0;
const RECV: usize = 1;

/// A request, its memory, and for a receive the number of its message.
type Open = (Ticket, Lent, Option<usize>);

#[derive(Default)]
struct Side {
    node: usize,
    /// Until it is closed.
    conn: Option<Key>,
    open: VecDeque<Open>,
    posted: usize,
    has_failed: bool,
}

struct Connection {
    /// Each is given up once its side has an answer.
    listener: Option<Key>,
    handle: Option<Handle>,
    sides: [Side; 2],
    messages: Vec<Vec<u8>>,
}

impl Connection {
    fn new(rig: &mut Rig, from: usize, to: usize) -> Self {
        let (listener, handle) = rig.engine(to).listen().unwrap();
        Self {
            listener: Some(listener),
            handle: Some(handle),
            sides: [from, to].map(|node| Side {
                node,
                ..Side::default()
            }),
            messages: Vec::new(),
        }
    }

    /// The end of a side, if its process runs and has it open.
    fn end(&self, rig: &Rig, side: usize) -> Option<End> {
        let Side { node, conn, .. } = self.sides[side];
        Some(End { node, conn: conn? }).filter(|_| rig.nodes[node].running)
    }

    fn set_up(&mut self, rig: &mut Rig) {
        let [sender, receiver] = &mut self.sides;
        if let Some(handle) = self.handle.filter(|_| rig.nodes[sender.node].running)
            && let Some(answer) = rig.engine(sender.node).connect(&handle).transpose()
        {
            (self.handle, sender.conn) = (None, answer.ok());
        }
        if let Some(listener) = self.listener.filter(|_| rig.nodes[receiver.node].running)
            && let Some(answer) = rig.engine(receiver.node).accept(listener).transpose()
        {
            (self.listener, receiver.conn) = (None, answer.ok());
            rig.engine(receiver.node).close_listener(listener).unwrap();
        }
    }

    fn post(&mut self, rig: &mut Rig, side: usize) {
        let Some(end) = self.end(rig, side) else {
            return;
        };
        let len = match side {
            SEND => [0, 8, 8, 8, 8, EAGER, 1000, CAPACITY - 1][rig.rng.usize(..8)],
            _ => CAPACITY,
        };
        let location = match rig.profile.gpu && rig.rng.u8(..3) <= side as u8 {
            true => Location::Cuda,
            false => Location::Host,
        };
        let lent = rig.lend(end, len, location);
        let (post, bytes) = (lent.post(len, 0), rig.bytes(len));
        lent.memory.write(&bytes);
        let posted = match side {
            SEND => rig.try_send(end, post),
            // On tcp this makes the link's small messages linger.
            _ => rig.try_recv(end, &[post], rig.profile.costly_packets),
        };
        let own = &mut self.sides[side];
        own.has_failed |= posted.is_err();
        let Ok(Some(ticket)) = posted else {
            return give_back(rig, end, lent);
        };
        own.open
            .push_back((ticket, lent, (side == RECV).then_some(own.posted)));
        own.posted += 1;
        self.messages.extend((side == SEND).then_some(bytes));
    }

    /// Tests the oldest request, and follows a receive with a flush.
    fn test(&mut self, rig: &mut Rig, side: usize) {
        let Some(end) = self.end(rig, side) else {
            return;
        };
        let own = &mut self.sides[side];
        let Some(result) = (own.open.front()).and_then(|open| rig.test(open.0).transpose()) else {
            return;
        };
        assert!(!matches!(result, Err(Error::Invalid(_))), "{result:?}");
        own.has_failed |= result.is_err();
        let (_, lent, number) = own.open.pop_front().unwrap();
        if let (Ok(sizes), Some(number)) = (result, number) {
            assert!(lent.memory.read()[..sizes[0]] == self.messages[number]);
            let post = lent.post(sizes[0], 0);
            if let Ok(Some(flush)) = rig.engine(end.node).flush(end.conn, &[post]) {
                return own.open.push_front(((end.node, flush), lent, None));
            }
        }
        give_back(rig, end, lent);
    }

    fn close(&mut self, rig: &mut Rig, side: usize) {
        let Some(end) = self.end(rig, side) else {
            return;
        };
        let own = &mut self.sides[side];
        match rig.rng.u8(..4) {
            0 => rig.engine(end.node).close(end.conn).unwrap(),
            1 => {
                if let Some((_, lent, _)) = own.open.pop_back() {
                    give_back(rig, end, lent);
                }
                rig.close(end);
            }
            _ => rig.close(end),
        }
        own.conn = None;
        own.open.clear();
    }

    /// Brings both sides nearer to their end, and returns whether they are there.
    fn wind_down(&mut self, rig: &mut Rig) -> bool {
        self.set_up(rig);
        let mut is_over = self.handle.is_none() || !rig.nodes[self.sides[SEND].node].running;
        for side in [SEND, RECV] {
            if self.sides[side].posted < self.sides[1 - side].posted && !self.sides[side].has_failed
            {
                self.post(rig, side);
            }
            self.test(rig, side);
            is_over &= self.end(rig, side).is_none() || self.sides[side].open.is_empty();
        }
        is_over
    }
}

/// From here on, the world panics if anything touches the memory.
fn give_back(rig: &mut Rig, end: End, lent: Lent) {
    rig.await_quiet(end, Some(lent.key));
    rig.engine(end.node).deregister(end.conn, lent.key).unwrap();
}

fn misbehave(rig: &mut Rig, is_harsh: bool, dead: &mut Option<usize>) {
    let node = rig.rng.usize(..NODES);
    let host = rig.nodes[node].host;
    match rig.rng.u8(if is_harsh { 0..9 } else { 3..8 }) {
        _ if *dead == Some(node) => {}
        0 if dead.is_none() => rig.kill(*dead.insert(node)),
        1 => rig.world.fail_next(host),
        2 => rig.world.cut_rail(host, rig.rng.u8(..RAILS), Cut::Both),
        8 if rig.failover => rig.world.reset_rail(host, rig.rng.u8(..RAILS)),
        // In one spell, polls would be so far apart that a delay by chance could last a timeout.
        3 => (0..2).for_each(|_| rig.idle(TIMEOUT)),
        4 => rig.nodes[node].running = false,
        _ => mend(rig, node),
    }
}

fn mend(rig: &mut Rig, node: usize) {
    rig.nodes[node].running = true;
    (0..RAILS).for_each(|rail| rig.world.cut_rail(rig.nodes[node].host, rail, Cut::None));
}

/// Unless it `is_harsh`, processes only stop and go on, and no connection is closed early.
fn run(rig: &mut Rig, is_harsh: bool) {
    for _ in 0..NODES {
        let eager_max = [None, Some(EAGER), Some(EAGER), Some(8192)][rig.rng.usize(..4)];
        rig.node(RAILS, eager_max);
    }
    let (mut connections, mut dead) = (Vec::<Connection>::new(), None);
    for _ in 0..1500 {
        let (from, to) = (rig.rng.usize(..NODES), rig.rng.usize(..NODES));
        if rig.rng.usize(..=40 * connections.len()) == 0 && rig.nodes[to].running {
            connections.push(Connection::new(rig, from, to));
        }
        let Some(connection) = rig.rng.choice(&mut connections) else {
            continue;
        };
        connection.set_up(rig);
        let side = rig.rng.usize(..2);
        match rig.rng.u16(..300) {
            0..2 if is_harsh => connection.close(rig, side),
            0..5 => misbehave(rig, is_harsh, &mut dead),
            5..30 => rig.pass(Duration::from_millis(25)),
            30..130 => connection.post(rig, side),
            _ => connection.test(rig, side),
        }
    }
    for node in (0..NODES).filter(|&node| dead != Some(node)) {
        mend(rig, node);
    }
    let mut is_over = false;
    while !is_over {
        is_over = true;
        for connection in &mut connections {
            is_over &= connection.wind_down(rig);
        }
        rig.pass(Duration::from_millis(10));
    }
    rig.finish();
}

#[test]
fn any_calls_among_any_faults_end_cleanly() {
    each_world(10, |rig| run(rig, true));
}

#[test]
fn processes_that_stop_at_any_moment_fail_nothing() {
    each_world(3, |rig| {
        run(rig, false);
        for node in 0..NODES {
            let mut events = rig.events(node).iter();
            assert_eq!(events.find(|event| matches!(event, Event::Error(_))), None);
        }
    });
}
