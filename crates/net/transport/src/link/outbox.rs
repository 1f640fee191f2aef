//! Gathering frames into packets, and handing those and all else that waits to the fabric.

use fabtrace_dispatch::Emitter;
use fabtrace_fabric::{Buffer, Packet, Route};

use super::state::Link;
use super::{Links, Op, Receipt};
use crate::Key;
use crate::error::Cause;
use crate::wire::{Eager, Frame, Header, VERSION};

/// How many chances to post a confirmation passes up, where packets are cheap and where they are
/// costly. The receive is then reported first, and the next control message often takes it along.
const SLACK: [u8; 2] = [2, 32];

/// Who waits for a packet to leave.
#[derive(Debug, Clone, Copy)]
pub(super) enum Waiter {
    Caller(Receipt),
    Write(Key),
    /// See `Confirming`.
    Confirmation {
        tick: u32,
    },
}

/// A protocol frame that waits for a packet.
#[derive(Debug)]
pub(super) struct Outgoing {
    frame: Frame,
    waiter: Option<Waiter>,
}

/// A packet that is being filled, or that the fabric has refused so far.
#[derive(Debug)]
pub(super) struct Draft {
    pub(super) packet: Packet,
    pub(super) len: usize,
    pub(super) waiters: Vec<Waiter>,
}

impl Draft {
    /// Appends a protocol frame, if the packet then has at most `limit` bytes.
    #[inline]
    fn push(&mut self, outgoing: &Outgoing, limit: usize) -> bool {
        let Some(len) = outgoing.frame.write(&mut self.packet[self.len..limit]) else {
            return false;
        };
        self.len += len;
        self.waiters.extend(outgoing.waiter);
        true
    }
}

impl Link {
    /// Counts one chance to post, and says whether its next packet is to wait for company.
    #[inline]
    fn lingers(&mut self) -> bool {
        if self.slack > 0 {
            let has_company = self.draft.is_some() || self.credits.are_due();
            self.slack = if has_company { 0 } else { self.slack - 1 };
            return self.slack > 0;
        }
        let is_lone = |draft: &Draft| draft.waiters.len() == 1;
        let is_alone = || self.backlog.is_empty() && self.draft.as_ref().is_some_and(is_lone);
        self.linger.holds(|| is_alone() && !self.credits.are_due())
    }

    #[inline]
    fn note_packet(&mut self, rail: u8, len: usize) {
        let traffic = &mut self.watch.rails[usize::from(rail)];
        traffic.begin();
        traffic.post(len, true);
        self.packets_out += 1;
    }
}

impl Links {
    /// Notes that a link has something to post.
    #[inline]
    pub(super) fn list(&mut self, key: Key) {
        if !std::mem::replace(&mut self.links[key].listed, true) {
            self.listed.push(key);
        }
    }

    /// Has no packet wait for company any longer. That is counted in polls, which may stop.
    pub(crate) fn hurry(&mut self) {
        for &key in &self.listed {
            if let Some(link) = self.links.get_mut(key) {
                link.linger.give_up();
                link.slack = 0;
            }
        }
    }

    /// Queues a protocol frame for the link's next packet.
    #[inline]
    pub(crate) fn queue(&mut self, key: Key, frame: Frame, receipt: Option<Receipt>) {
        self.queue_for(key, frame, receipt.map(Waiter::Caller));
    }

    pub(super) fn queue_for(&mut self, key: Key, frame: Frame, waiter: Option<Waiter>) {
        let link = &mut self.links[key];
        if link.is_up() {
            link.slack = match waiter {
                Some(Waiter::Confirmation { .. }) if !link.backlog.is_empty() => link.slack,
                Some(Waiter::Confirmation { .. }) => SLACK[usize::from(self.caps.costly_packets)],
                _ => 0,
            };
            link.backlog.push_back(Outgoing { frame, waiter });
            self.list(key);
        }
    }

    /// Says whether the host watches its latest receive buffer itself, and so waits for no empty
    /// message.
    #[inline]
    pub(crate) fn note_watcher(&mut self, key: Key, is_watched: bool) {
        (self.links[key].linger).allow(is_watched && self.caps.costly_packets);
    }

    /// Makes sure that the link has a draft with room for an eager message of `len` bytes.
    #[inline]
    pub(crate) fn make_eager_room(&mut self, key: Key, len: usize) -> bool {
        let link = &self.links[key];
        let size = link.peer.as_ref().map_or(0, |peer| peer.packet_size);
        let fits = |used: usize| used + Eager::OVERHEAD - Header::SIZE + len <= size;
        if !fits(Header::SIZE) {
            return false;
        }
        if link.draft.as_ref().is_some_and(|draft| !fits(draft.len)) {
            self.links[key].linger.give_up();
            self.post_packets(key);
        }
        let link = &mut self.links[key];
        if !link.is_up() || !link.credits.allow_eager() {
            return false;
        }
        if link.draft.is_none() {
            // Without a packet the message waits for its control message, which does no harm.
            link.draft = self.pool.draft(&mut *self.fabric).ok();
            self.list(key);
        }
        (self.links[key].draft.as_ref()).is_some_and(|draft| fits(draft.len))
    }

    /// Copies an eager message into the room that was made for it.
    #[inline]
    pub(crate) fn push_eager(&mut self, key: Key, eager: Eager, payload: Buffer, receipt: Receipt) {
        let link = &mut self.links[key];
        let draft = link.draft.as_mut().expect("room was made");
        let room = &mut draft.packet[draft.len..];
        let header = Frame::Eager(eager).write(room).expect("room was made");
        payload.read(&mut room[header..][..payload.len()]);
        draft.len += header + payload.len();
        draft.waiters.push(Waiter::Caller(receipt));
        if draft.waiters.len() == 1 {
            link.linger.begin(payload.len());
        }
    }

    /// Posts a link's frames now if it has no packet out. Otherwise they gather until the next
    /// poll: a lone message leaves at once, and a burst shares packets.
    #[inline]
    pub(crate) fn post_unless_batching(&mut self, key: Key) {
        let link = &mut self.links[key];
        if link.packets_out > 0 || (link.draft.is_none() && link.backlog.is_empty()) {
            return;
        }
        // This spares the next poll a second look. A refusal lists the link again.
        if link.queued == 0 && self.listed.pop_if(|listed| *listed == key).is_some() {
            link.listed = false;
        }
        self.post_packets(key);
    }

    /// Posts what each listed link has, and keeps listed those that the fabric refused.
    #[inline]
    pub(crate) fn post_listed(&mut self, events: &mut Emitter) {
        let count = self.listed.len();
        let mut starved = count;
        for index in 0..count {
            let (key, ops) = (self.listed[index], self.ops.len());
            if let Some(link) = self.links.get_mut(key) {
                link.listed = false;
                if link.queued > 0 {
                    self.post_work(key, events);
                }
                self.post_packets(key);
                events.advance();
            }
            // A link that got no place in a shared queue goes before those that did, or it could
            // seem to be stuck.
            if self.ops.len() == ops && self.listed[starved..].last() == Some(&key) {
                self.listed[starved..].rotate_right(1);
                starved += 1;
            }
        }
        if self.listed.len() == count {
            self.listed.clear();
        } else {
            self.listed.drain(..count);
        }
    }

    /// Posts a link's RDMA operations, in order on each rail, until the fabric refuses one.
    #[inline]
    pub(super) fn post_work(&mut self, key: Key, events: &mut Emitter) {
        // The first rail comes last. With progress threads it alone copies its data in this call,
        // and the others would wait for that.
        for rail in (0..self.links[key].rail_count()).rev() {
            // Errands come first. Behind a stream of writes, they would pass for a dead NIC.
            if !(self.post_errands(key, rail) & self.post_pieces(key, rail, events)) {
                self.list(key);
            }
        }
    }

    fn post_packets(&mut self, key: Key) {
        if !self.links[key].is_up() {
            return;
        }
        match self.try_post_packets(key) {
            Ok(true) => {}
            Ok(false) => self.list(key),
            Err(cause) => self.fail_rail(key, cause),
        }
    }

    /// Returns false if something is left for the next poll. Credits, confirmations and a new home
    /// need no retry: their arrival lists the link again.
    fn try_post_packets(&mut self, key: Key) -> Result<bool, Cause> {
        if !self.restock(key)? {
            return Ok(false);
        }
        if !self.links[key].lines.are_greeted() {
            self.send_hello(key);
        }
        let link = &mut self.links[key];
        if link.lingers() {
            return Ok(false);
        }
        let Some(route) = link.home_route() else {
            return Ok(true);
        };
        if link.ledger.has_due() && !self.resend_packets(key, route)? {
            return Ok(false);
        }
        let (link, rail) = (&mut self.links[key], route.rail);
        let Some((addressee, size)) = link.peer.as_ref().map(|it| (it.link, it.packet_size)) else {
            return Ok(true);
        };
        while let Some(number) = link.ledger.next_number() {
            let has_news = !link.backlog.is_empty() || link.credits.are_due();
            if link.draft.is_none() && !(has_news && link.credits.allow_protocol()) {
                break;
            }
            let mut draft = match link.draft.take() {
                Some(draft) => draft,
                None => self.pool.draft(&mut *self.fabric).map_err(Cause::memory)?,
            };
            while (link.backlog.front()).is_some_and(|outgoing| draft.push(outgoing, size)) {
                link.backlog.pop_front();
            }
            let Draft {
                mut packet,
                len,
                waiters,
            } = draft;
            let header = Header {
                version: VERSION,
                credits: link.credits.owed(),
                link: addressee,
                number,
                awaited: link.ledger.seen().awaited,
            };
            header.write(&mut packet);
            let op = self.ops.insert(Op::Packet {
                link: key,
                rail,
                number,
                waiters,
            });
            if let Err((refusal, packet)) = self.fabric.post_send(route, packet, len, op.bits()) {
                if let Some(Op::Packet { waiters, .. }) = self.ops.remove(op) {
                    link.draft = Some(Draft {
                        packet,
                        len,
                        waiters,
                    });
                }
                return Cause::refusal(refusal, rail).map(|()| false);
            }
            link.credits.sent();
            link.note_packet(rail, len);
            if link.fails_over {
                link.ledger.sent(len);
            }
        }
        Ok(true)
    }

    /// Posts the packets that a lost rail did not deliver, as they were. They have had their
    /// credits. Returns whether the fabric took them all.
    #[cold]
    fn resend_packets(&mut self, key: Key, route: Route) -> Result<bool, Cause> {
        let (link, rail) = (&mut self.links[key], route.rail);
        loop {
            let mut size = 0;
            let resent = link.ledger.resend(|number, packet, len| {
                let op = self.ops.insert(Op::Packet {
                    link: key,
                    rail,
                    number,
                    waiters: Vec::new(),
                });
                size = len;
                let posted = self.fabric.post_send(route, packet, len, op.bits());
                posted.inspect_err(|_| _ = self.ops.remove(op))
            });
            match resent {
                Ok(true) => link.note_packet(rail, size),
                Ok(false) => return Ok(true),
                Err(refusal) => return Cause::refusal(refusal, rail).map(|()| false),
            }
        }
    }
}
