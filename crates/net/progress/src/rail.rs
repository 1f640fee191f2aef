//! A fabric of one rail, behind a queue of writes and a queue of completions.

use std::collections::VecDeque;

use fabtrace_fabric::{Completion, Error, Fabric, PortId, Refusal, Route, Token, Write};
use rtrb::{Consumer, Producer, RingBuffer};

/// The length of each queue.
const DEPTH: usize = 256;

/// A write that was accepted, in the names of the rail's own fabric.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Order {
    pub(crate) route: Route,
    pub(crate) write: Write,
    pub(crate) token: Token,
}

impl Order {
    fn fail(&self, error: Box<Error>) -> Completion {
        Completion::Done {
            token: self.token,
            packet: None,
            result: Err(error),
        }
    }
}

/// The caller's ends of a rail's queues, which need no lock.
#[derive(Debug)]
pub(crate) struct Queues {
    pub(crate) orders: Producer<Order>,
    pub(crate) completions: Consumer<Completion>,
}

/// What belongs to whichever thread drives the rail.
pub(crate) struct Rail {
    pub(crate) fabric: Box<dyn Fabric>,
    /// Its place among the device's rails.
    index: u8,
    orders: Consumer<Order>,
    /// Orders that met back-pressure. They leave the queue, so that one slow peer holds up no other.
    waiting: VecDeque<Order>,
    completions: Producer<Completion>,
    /// Completions that are not in the queue yet.
    ended: Vec<Completion>,
}

impl Rail {
    pub(crate) fn new(fabric: Box<dyn Fabric>, index: u8) -> (Self, Queues) {
        let (to_rail, orders) = RingBuffer::new(DEPTH);
        let (completions, from_rail) = RingBuffer::new(DEPTH);
        let rail = Self {
            fabric,
            index,
            orders,
            waiting: VecDeque::with_capacity(DEPTH),
            completions,
            ended: Vec::with_capacity(DEPTH),
        };
        let queues = Queues {
            orders: to_rail,
            completions: from_rail,
        };
        (rail, queues)
    }

    /// Posts, polls and reports once. Returns whether anything began or ended.
    pub(crate) fn turn(&mut self) -> bool {
        let posted = self.post();
        // Nothing more is taken from the fabric while the caller is behind.
        if self.ended.is_empty() {
            self.fabric.poll(&mut self.ended);
        }
        let count = self.ended.len().min(self.completions.slots());
        for completion in self.ended.drain(..count) {
            let pushed = self.completions.push(on_rail(self.index, completion));
            pushed.expect("the free slots were counted");
        }
        posted || count > 0
    }

    /// Closes a port, and appends to `out` every completion that is not in the queue.
    pub(crate) fn close_port(&mut self, port: PortId, out: &mut Vec<Completion>) {
        self.fail_orders(port);
        self.fabric.close_port(port, &mut self.ended);
        self.hand_over(out);
    }

    /// The same, but another endpoint takes the closed one's place.
    pub(crate) fn renew(&mut self, port: PortId, out: &mut Vec<Completion>) -> Result<(), Error> {
        self.fail_orders(port);
        let renewed = self.fabric.renew_endpoint(port, 0, &mut self.ended);
        self.hand_over(out);
        renewed
    }

    fn fail_orders(&mut self, port: PortId) {
        self.take_orders();
        self.waiting.retain(|order| {
            let stays = order.route.port != port;
            if !stays {
                let error = Error::new("posting a transfer", "the endpoint was closed");
                self.ended.push(order.fail(error.into()));
            }
            stays
        });
    }

    fn hand_over(&mut self, out: &mut Vec<Completion>) {
        out.extend(self.ended.drain(..).map(|ended| on_rail(self.index, ended)));
    }

    fn take_orders(&mut self) {
        if let Ok(orders) = self.orders.read_chunk(self.orders.slots()) {
            self.waiting.extend(orders);
        }
    }

    /// Offers the orders to the fabric. Returns whether it took or failed any.
    fn post(&mut self) -> bool {
        self.take_orders();
        let (before, mut busy) = (self.waiting.len(), None);
        self.waiting.retain(|order| {
            if busy == Some(order.route) {
                return true;
            }
            match (self.fabric).post_write(order.route, order.write, order.token) {
                Ok(()) => {}
                Err(Refusal::Failed(error)) => self.ended.push(order.fail(error)),
                Err(Refusal::Busy) => busy = Some(order.route),
            }
            busy == Some(order.route)
        });
        self.waiting.len() < before
    }
}

/// A completion of a fabric's only rail, as one of the device's rail `index`.
fn on_rail(index: u8, mut completion: Completion) -> Completion {
    if let Completion::Landed { rail, .. } = &mut completion {
        *rail = index;
    }
    completion
}
