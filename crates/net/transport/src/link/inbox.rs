//! Polling the fabric, and routing what it reports.

use fabtrace_dispatch::Emitter;
use fabtrace_fabric::{Completion, Error as FabricError, Packet};

use super::loopback::Errand;
use super::outbox::Waiter;
use super::state::InboxState;
use super::writes::Piece;
use super::{Links, News};
use crate::Key;
use crate::error::Cause;
use crate::wire::{Header, Immediate};

/// An operation that the fabric has.
#[derive(Debug)]
pub(super) enum Op {
    Recv {
        port: Key,
        rail: u8,
    },
    Packet {
        link: Key,
        rail: u8,
        number: u32,
        waiters: Vec<Waiter>,
    },
    Piece(Piece),
    Errand {
        link: Key,
        rail: u8,
        errand: Errand,
    },
    Trial {
        link: Key,
        rail: u8,
        epoch: u32,
    },
}

type Outcome = Result<usize, Box<FabricError>>;

impl Links {
    /// Posts what waits, and takes what has completed. Returns whether anything has.
    #[inline]
    pub(crate) fn poll(&mut self, events: &mut Emitter) -> bool {
        if !self.listed.is_empty() {
            self.post_listed(events);
        }
        self.fabric.poll(&mut self.completions);
        events.advance();
        if self.completions.is_empty() {
            return false;
        }
        self.take_completions(events);
        true
    }

    pub(super) fn take_completions(&mut self, events: &mut Emitter) {
        let mut completions = std::mem::take(&mut self.completions);
        for completion in completions.drain(..) {
            match completion {
                Completion::Done {
                    token,
                    packet,
                    result,
                } => self.on_done(Key::from_bits(token), packet, result, events),
                Completion::Landed { rail, immediate } => {
                    self.on_landed(rail, Immediate::decode(immediate), events)
                }
                Completion::Stray(error) => {
                    tracing::debug!("the provider reported an error: {error}")
                }
            }
        }
        self.completions = completions;
    }

    #[inline]
    fn on_done(&mut self, op: Key, packet: Option<Packet>, result: Outcome, events: &mut Emitter) {
        let cause = |result: Outcome, rail| result.err().map(|error| Cause::fabric(&error, rail));
        match (self.ops.remove(op), packet) {
            (Some(Op::Recv { port, rail }), Some(packet)) => {
                self.on_received(port, rail, packet, result)
            }
            (
                Some(Op::Packet {
                    link,
                    rail,
                    number,
                    waiters,
                }),
                Some(packet),
            ) => {
                let own = &mut self.links[link];
                own.packets_out -= 1;
                own.watch.rails[usize::from(rail)].end(result.is_err());
                if let Some(packet) = own.ledger.keep(number, packet) {
                    self.pool.put(packet);
                }
                // A packet that is kept will get there, as surely as one that has left.
                if result.is_ok() || (own.fails_over && own.is_up()) {
                    for &waiter in &waiters {
                        match waiter {
                            Waiter::Caller(receipt) => self.news.push_back(News::Left(receipt)),
                            Waiter::Write(write) => self.on_notice_left(write),
                            Waiter::Confirmation { tick } => self.confirming.remove(tick),
                        }
                    }
                }
                self.pool.put_waiters(waiters);
                if let Some(cause) = cause(result, rail) {
                    self.fail_rail(link, cause);
                }
            }
            (Some(Op::Piece(piece)), _) => {
                self.on_piece_done(piece, cause(result, piece.rail), events)
            }
            (Some(Op::Errand { link, rail, errand }), packet) => {
                self.end_errand(link, rail, (errand, packet), cause(result, rail))
            }
            (Some(Op::Trial { link, rail, epoch }), Some(packet)) => {
                self.pool.put(packet);
                tracing::debug!("a trial on rail {rail} has ended: {result:?}");
                self.on_trial_done(link, rail, epoch, result.is_ok());
            }
            _ => self.warn_stray(format_args!("the provider completed an operation twice")),
        }
    }

    #[inline]
    fn on_received(&mut self, port: Key, rail: u8, packet: Packet, result: Outcome) {
        let len = match result {
            Ok(len) => len.min(packet.len()),
            Err(error) => return self.discard(port, rail, packet, &Cause::fabric(&error, rail)),
        };
        let key = match Header::parse(&packet[..len]) {
            Ok((header, _)) => Key::from_bits(header.link),
            Err(malformed) => return self.discard(port, rail, packet, &Cause::protocol(malformed)),
        };
        let Some(link) = self.links.get_mut(key).filter(|link| {
            link.port == port && link.inbox_rail == rail && link.inbox == InboxState::Open
        }) else {
            let cause = Cause::protocol("a packet names no link");
            return self.discard(port, rail, packet, &cause);
        };
        link.note_arrival(rail, self.running_time);
        if link.is_dead() {
            self.recycle(port, rail, packet);
        } else if link.peer.is_some() {
            self.admit_packet(key, packet, len);
        } else {
            link.early.push((packet, len));
        }
    }

    /// Takes the header of a packet, and passes the packet up unless it is a repeat.
    #[inline]
    pub(super) fn admit_packet(&mut self, key: Key, packet: Packet, len: usize) {
        let link = &mut self.links[key];
        let mut admit = || {
            let (header, _) = Header::parse(&packet[..len]).map_err(Cause::protocol)?;
            if link.fails_over {
                if !link
                    .ledger
                    .receive(header.number)
                    .map_err(Cause::protocol)?
                {
                    return Ok(false);
                }
                if link.ledger.confirm(header.awaited, |it| self.pool.put(it)) {
                    link.watch.rails[usize::from(link.home.rail)].hear();
                }
            }
            (link.credits.received(header.credits)).map_err(Cause::protocol)?;
            Ok(true)
        };
        let admitted = admit();
        let (port, rail) = (link.port, link.inbox_rail);
        self.list(key);
        if admitted == Ok(true) {
            let link = key;
            return self.news.push_back(News::Packet { link, packet, len });
        }
        self.recycle(port, rail, packet);
        if let Err(cause) = admitted {
            self.give_up_link(key, cause);
        }
    }

    /// Takes a received packet back, so that its credit can go to the peer.
    #[inline]
    pub(crate) fn release(&mut self, key: Key, packet: Packet) {
        let link = &mut self.links[key];
        link.credits.release();
        let (port, rail) = (link.port, link.inbox_rail);
        self.recycle(port, rail, packet);
        self.list(key);
    }

    /// Drops a receive that cannot be read. If the port has one peer, that peer has lost a packet.
    /// On a shared port, the sender's probes find that out.
    #[cold]
    fn discard(&mut self, port: Key, rail: u8, packet: Packet, cause: &Cause) {
        self.recycle(port, rail, packet);
        if (self.ports.get(port)).is_none_or(|it| it.endpoints[usize::from(rail)].is_vacant()) {
            return;
        }
        for key in self.links.select(|link| link.port == port && link.is_up()) {
            if self.caps.port_per_peer {
                self.fail_rail(key, cause.clone());
            } else {
                self.warn_stray(format_args!("dropped a packet: {}", cause.detail));
            }
            self.list(key);
        }
    }
}
