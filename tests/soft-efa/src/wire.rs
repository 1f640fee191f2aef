//! The network between the cards. Work leaves each queue pair in order, and arrives in any order.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::cards::Cards;
use crate::protocol::{QueueId, QueueLayout, Status, Verb, Work};
use crate::{Cut, TIMEOUT};

/// A write travels as about this many pieces, unless that would make them too large.
const PIECES: u64 = 4;
const MAX_PIECE: u64 = 128 << 10;
/// One piece in this many takes a longer path, of up to [`DETOUR`].
const DETOUR_ONE_IN: u8 = 4;
const DETOUR: Duration = Duration::from_micros(200);
/// When a card sends again what got no answer, or found no receive.
const RETRY: Duration = Duration::from_millis(2);

/// Work that has been posted, and has not wholly arrived.
#[derive(Debug)]
struct Flight {
    work: Work,
    layout: QueueLayout,
    /// How many of its bytes have left and have landed, and how many pieces are on the way.
    sent: u64,
    landed: u64,
    pieces: usize,
    /// Whether its own card has forgotten it: it has failed, or its queue pair has gone. What is on
    /// the way may still land.
    is_abandoned: bool,
}

#[derive(Debug)]
struct Piece {
    flight: u64,
    offset: u64,
    length: u64,
    bytes: Vec<u8>,
    left_at: Instant,
    /// Whether only its acknowledgement is missing.
    has_landed: bool,
}

#[derive(Debug)]
pub(crate) struct Wire {
    pub(crate) cards: Cards,
    /// By pid and the index of the card.
    pub(crate) cuts: HashMap<(u32, usize), Cut>,
    /// The count of missing receives at which the queue pair that lacks one goes.
    pub(crate) fatal_miss: Option<u64>,
    flights: HashMap<u64, Flight>,
    /// By when they arrive, and a serial number.
    pieces: BTreeMap<(Instant, u64), Piece>,
    /// The serial number of the newest work that has arrived from each queue pair.
    newest: HashMap<QueueId, u64>,
    serials: u64,
    random: Rng,
}

impl Wire {
    pub(crate) fn new(cards: Cards) -> Self {
        Self {
            cards,
            cuts: HashMap::new(),
            fatal_miss: None,
            flights: HashMap::new(),
            pieces: BTreeMap::new(),
            newest: HashMap::new(),
            serials: 0,
            random: Rng::with_seed(0),
        }
    }

    pub(crate) fn post(&mut self, work: Work) {
        self.serials += 1;
        let layout = self.cards.layout(work.from);
        if let Some((layout, queue)) = layout.zip(self.cards.queues.get_mut(&work.from)) {
            queue.waiting.push_back(self.serials);
            let flight = Flight {
                work,
                layout,
                sent: 0,
                landed: 0,
                pieces: 0,
                is_abandoned: false,
            };
            self.flights.insert(self.serials, flight);
        }
    }

    pub(crate) fn destroy_queue(&mut self, id: QueueId) {
        self.cards.queues.remove(&id);
        self.flights.retain(|_, flight| {
            flight.is_abandoned |= flight.work.from == id;
            flight.pieces > 0 || !flight.is_abandoned
        });
    }

    /// Lets each queue pair send one piece, and lands what is due. Returns when to call it again.
    pub(crate) fn step(&mut self, now: Instant) -> Option<Instant> {
        let queues = self.cards.queues.values_mut();
        let oldest: Vec<_> = (queues.filter_map(|queue| queue.waiting.pop_front())).collect();
        for &serial in &oldest {
            self.send_piece(serial, now);
        }
        while let Some(first) = self.pieces.first_entry().filter(|it| it.key().0 <= now) {
            let piece = first.remove();
            self.arrive(piece, now);
        }
        let is_busy = (self.cards.queues.values()).any(|queue| !queue.waiting.is_empty());
        let next = self.pieces.first_key_value().map(|(&(due, _), _)| due);
        if is_busy { Some(now) } else { next }
    }

    fn send_piece(&mut self, serial: u64, now: Instant) {
        let Some(flight) = self.flights.get_mut(&serial).filter(|it| !it.is_abandoned) else {
            return;
        };
        let (work, offset) = (&flight.work, flight.sent);
        let length = piece_length(work, offset, self.cards.model.ordered);
        let bytes = match self.cards.fetch(work, offset, length) {
            Ok(bytes) => bytes,
            Err(status) => return self.end(serial, Err(status)),
        };
        (flight.sent, flight.pieces) = (offset + length, flight.pieces + 1);
        if let Some(queue) = self.cards.queues.get_mut(&work.from)
            && flight.sent < work.length()
        {
            queue.waiting.push_front(serial);
        }
        let detour = match self.random.u8(..DETOUR_ONE_IN) {
            0 => DETOUR.mul_f64(self.random.f64()),
            _ => Duration::ZERO,
        };
        let piece = Piece {
            flight: serial,
            offset,
            length,
            bytes,
            left_at: now,
            has_landed: false,
        };
        self.schedule(piece, now + self.cards.model.latency + detour);
    }

    fn schedule(&mut self, piece: Piece, due: Instant) {
        self.serials += 1;
        self.pieces.insert((due, self.serials), piece);
    }

    fn arrive(&mut self, mut piece: Piece, now: Instant) {
        let serial = piece.flight;
        let (from, to) = (
            self.flights[&serial].work.from,
            self.flights[&serial].work.to,
        );
        let mut result = Ok(());
        if !piece.has_landed && self.carries(from.0, to.0) {
            result = self.land(&piece);
            piece.has_landed = result.is_ok();
        }
        let misses = self.cards.seen.missing_receives;
        if self.fatal_miss.take_if(|nth| *nth <= misses).is_some() {
            self.destroy_queue(to);
        }
        let is_unanswered = !self.carries(from.0, to.0) || !self.carries(to.0, from.0);
        let waits = result == Err(Status::NoReceive) && self.cards.waits_for_receives(from);
        if waits || is_unanswered && now < piece.left_at + TIMEOUT {
            return self.schedule(piece, now + RETRY);
        }
        let flight = self.flights.get_mut(&serial).expect("it has a piece");
        flight.pieces -= 1;
        if is_unanswered {
            self.end(serial, Err(Status::NoAnswer));
        } else if result.is_err() || flight.pieces == 0 && flight.has_left() || flight.is_abandoned
        {
            self.end(serial, result);
        }
    }

    fn land(&mut self, piece: &Piece) -> Result<(), Status> {
        let flight = self.flights.get_mut(&piece.flight).expect("it has a piece");
        let (work, range) = (&flight.work, (piece.offset, piece.length));
        (self.cards).transfer(
            (work, flight.layout),
            range,
            &piece.bytes,
            !flight.is_abandoned,
        )?;
        if flight.landed + piece.length == work.length() {
            let announced = self.cards.announce(work, &piece.bytes);
            self.cards.seen.missing_receives += u64::from(announced == Err(Status::NoReceive));
            announced?;
            let newest = self.newest.entry(work.from).or_default();
            self.cards.seen.reordered += u64::from(*newest > piece.flight);
            *newest = piece.flight.max(*newest);
        }
        flight.landed += piece.length;
        Ok(())
    }

    /// Reports the end of work, once, and forgets it when nothing of it is on the way.
    fn end(&mut self, serial: u64, result: Result<(), Status>) {
        let flight = self.flights.get_mut(&serial).expect("it has not ended");
        if !std::mem::replace(&mut flight.is_abandoned, true) {
            self.cards.complete(&flight.work, result);
        }
        if flight.pieces == 0 {
            self.flights.remove(&serial);
        }
    }

    /// Whether what one card sends gets to another. A card needs no link to reach itself.
    fn carries(&self, from: u64, to: u64) -> bool {
        let cut = |card| self.cuts.get(&self.cards.owner(card)?).copied();
        from == to || cut(from) != Some(Cut::BothWays) && cut(to).is_none()
    }
}

impl Flight {
    fn has_left(&self) -> bool {
        self.sent == self.work.length()
    }
}

/// A card that keeps each aligned 128 bytes in order cuts a write only between them.
fn piece_length(work: &Work, offset: u64, is_ordered: bool) -> u64 {
    let rest = work.length() - offset;
    if work.verb == Verb::Send {
        return rest;
    }
    let start = work.remote.address + offset;
    let end = start + work.length().div_ceil(PIECES).clamp(1, MAX_PIECE);
    let end = end.next_multiple_of(if is_ordered { 128 } else { 1 });
    rest.min(end - start)
}
