//! The receiving end: posted buffers, their control messages, and the messages that fill them.

use arrayvec::ArrayVec;
use fabtrace_fabric::Location;
use fabtrace_sink::event::{
    CtrlWriteComplete, CtrlWriteStart, Direction, EagerRecv, Outcome, Path, RecvComplete, RecvStart,
};

use super::{Engine, Finished, Label, Post, Request};
use crate::conn::Stashed;
use crate::fifo::{place, take};
use crate::link::{Owner, Receipt};
use crate::transfer::{ControlState, Lent, Recv, Status, Transfer};
use crate::wire::{ControlMessage, Eager, Frame, Parts, Want};
use crate::{Error, Key, MAX_GROUP, MAX_MESSAGE, MAX_RECVS};

/// Each buffer may have a landing, which an immediate names in 16 bits.
const MAX_LANDINGS: usize = 1 << u16::BITS;

impl Engine {
    /// Posts a group of buffers as one request, or returns `None` if too many are open. `label` is
    /// called with each buffer's index, the connection's id and its message's number.
    ///
    /// With `optional`, the caller watches the buffer itself, so the request may finish before the
    /// data has landed. It then reports a size of 0.
    pub fn recv(
        &mut self,
        key: Key,
        posts: &[Post],
        optional: bool,
        mut label: impl FnMut(usize, u64, u64) -> Label,
    ) -> Result<Option<Request>, Error> {
        let conn = self.own_conn(key, Direction::Recv)?;
        conn.check()?;
        if !(1..=MAX_GROUP).contains(&posts.len()) {
            let count = posts.len();
            return Err(Error::invalid(format_args!(
                "a receive takes 1 to {MAX_GROUP} buffers, not {count}"
            )));
        }
        if conn.requests as usize >= MAX_RECVS || self.recvs.len() + posts.len() > MAX_LANDINGS {
            self.poll_watched();
            return Ok(None);
        }
        let link = conn.link;
        let mut buffers = ArrayVec::<Lent, MAX_GROUP>::new();
        for post in posts {
            buffers.push(self.lend(key, post)?);
        }
        let conn = &mut self.conns[key];
        if posts.len() > 1 {
            // Numbering must not fail halfway through a group.
            posts
                .iter()
                .try_for_each(|post| conn.names.admit(post.tag))?;
        }
        let silent = optional && posts.len() == 1 && self.links.can_land_silently(link);
        self.links.note_watcher(link, optional);

        self.events.advance();
        let mut group: Option<(Key, Key)> = None;
        for (index, (post, &lent)) in posts.iter().zip(&buffers).enumerate() {
            let conn = &mut self.conns[key];
            let msg = conn.names.next(post.tag)?;
            let (conn_id, label) = (conn.id, label(index, conn.id, msg));
            conn.unfinished += 1;
            self.events.emit(|| RecvStart {
                conn: conn_id,
                msg,
                op: label.op,
                bytes: post.len as u64,
            });
            let transfer = Transfer::new(key, conn_id, msg, label, lent, self.now);
            let recv = self.recvs.insert(Recv::new(transfer, index == 0, silent));
            if let Some((_, last)) = group {
                self.recvs[last].next = Some(recv);
            }
            group = Some((group.map_or(recv, |(first, _)| first), recv));
            self.expect(recv);
        }
        self.conns[key].requests += 1;
        if self.conns[key].is_drained() || self.links[link].is_dead() {
            self.fail_if_starved(key);
        }
        self.links.post_unless_batching(link);
        self.take_news();
        Ok(group.map(|(first, _)| Request::Recv(first)))
    }

    /// Fills a new buffer from the stash, or else makes it ready for its message.
    #[inline(always)]
    fn expect(&mut self, key: Key) {
        let Transfer {
            conn, msg, lent, ..
        } = self.recvs[key].transfer;
        let conn = &mut self.conns[conn];
        if conn.failure.is_some() {
            // An earlier buffer of this group was too small for its message.
            return self.finish_recv(key, Outcome::Failed);
        }
        if let Some(Stashed { held, range }) = take(&mut conn.rx.stash, msg) {
            let packet = self.held[held]
                .packet
                .take()
                .expect("no packet is being read");
            let is_copied = self.recvs[key].copy_in(&packet[range.clone()]);
            self.fill(key, &packet[range], is_copied);
            self.held[held].packet = Some(packet);
            return self.unhold(held);
        }
        conn.rx.expecting.push_back((msg, key));
        let capacity = lent.buffer.len();
        let expects_eager = conn.holds_control_messages()
            && lent.buffer.location() == Location::Host
            && (capacity == conn.rx.eager_capacity
                || self.eager_max.is_some_and(|max| capacity <= max));
        if !expects_eager && conn.peer_close.is_none() {
            self.send_control_message(key);
        }
    }

    fn send_control_message(&mut self, key: Key) {
        let recv = &mut self.recvs[key];
        let (Transfer { msg, lent, .. }, conn) =
            (recv.transfer, &mut self.conns[recv.transfer.conn]);
        let link = conn.link;
        let (Some(remote), ControlState::Unsent, true) =
            (conn.remote, recv.control, self.links[link].is_up())
        else {
            return;
        };
        let targets = lent.source.map_or([[0; 2]; _], |(_, region)| {
            self.links.targets(link, region, lent.buffer.address())
        });
        if !recv.silent {
            let (conn, names) = (recv.transfer.conn, recv.transfer.names());
            let owner = Owner { conn, request: key };
            recv.landing = Some(self.links.open_landing(link, (owner, names), lent.buffer));
        }
        let flag = |flag: u8, set: bool| if set { flag } else { 0 };
        let control = ControlMessage {
            conn: remote,
            msg,
            capacity: lent.buffer.len().min(MAX_MESSAGE) as u32,
            landing: recv.landing.map_or(0, Key::short),
            last_rail: self.links[link].rail_count() - 1,
            flags: flag(
                ControlMessage::GPU,
                lent.buffer.location() == Location::Cuda,
            ) | flag(ControlMessage::SILENT, recv.silent),
            targets,
        };
        let rail = self.links[link].home_rail();
        (recv.control, recv.transfer.rail) = (ControlState::Leaving, rail);
        conn.rx.exposed += 1;
        self.writing = true;
        let ((conn, msg, op), dev) = (recv.transfer.names(), self.config.identity.dev);
        let bytes = lent.buffer.len() as u64;
        self.events.emit(|| CtrlWriteStart {
            conn,
            msg,
            op,
            dev,
            rail,
            bytes,
        });
        self.links.queue(
            link,
            Frame::ControlMessage(control),
            Some(Receipt::ControlMessage { recv: key }),
        );
    }

    pub(super) fn on_control_message_left(&mut self, key: Key) {
        let Some(recv) = self.recvs.get(key).filter(|recv| recv.transfer.is_open()) else {
            return;
        };
        if recv.silent && recv.transfer.path == Path::Unknown {
            self.arrive(key, Path::Write);
            self.finish_recv(key, Outcome::Ok);
        } else {
            self.end_control_message(key, Outcome::Ok);
        }
    }

    #[inline(always)]
    fn end_control_message(&mut self, key: Key, outcome: Outcome) {
        let (dev, recv) = (self.dev(), &mut self.recvs[key]);
        if recv.control == ControlState::Leaving {
            recv.control = ControlState::Left;
            let (conn, msg, op) = recv.transfer.names();
            self.events.emit(|| CtrlWriteComplete {
                conn,
                msg,
                op,
                dev,
                rail: recv.transfer.rail,
                outcome,
            });
        }
    }

    pub(super) fn on_want(&mut self, key: Key, want: Want) {
        let conn = &mut self.conns[key];
        conn.overruled = conn.overruled.max(want.control_holds);
        for index in 0..conn.rx.expecting.len() {
            self.send_control_message(self.conns[key].rx.expecting[index].1);
        }
    }

    /// Takes an eager message. Returns whether it has no buffer yet, and must be stashed.
    #[inline]
    pub(super) fn on_eager(&mut self, key: Key, eager: Eager, payload: &[u8]) -> bool {
        let (conn, msg) = (&mut self.conns[key], eager.msg);
        conn.carried.add_eager();
        if conn.closed || conn.failure.is_some() {
            return false;
        }
        conn.control_holds += u64::from(eager.hold_control != 0);
        let recv = place(&conn.rx.expecting, msg).map(|at| conn.rx.expecting[at].1);
        // Before any event, since a GPU may be watching the buffer.
        let is_copied = recv.is_some_and(|recv| self.recvs[recv].copy_in(payload));
        self.events.emit(|| EagerRecv {
            conn: conn.id,
            msg,
            op: recv.map_or(0, |recv| self.recvs[recv].transfer.label.op),
            dev: self.config.identity.dev,
            rail: self.links[conn.link].inbox_rail(),
            bytes: payload.len() as u64,
        });
        let Some(recv) = recv else { return true };
        self.arrive(recv, Path::Eager);
        self.fill(recv, payload, is_copied);
        false
    }

    /// Notes that the peer is done with an expecting buffer.
    #[inline(always)]
    fn arrive(&mut self, key: Key, path: Path) {
        let recv = &mut self.recvs[key];
        let rx = &mut self.conns[recv.transfer.conn].rx;
        recv.transfer.path = path;
        take(&mut rx.expecting, recv.transfer.msg);
        rx.exposed -= u32::from(recv.control != ControlState::Unsent);
        if let Some(landing) = recv.landing.take() {
            self.links.end_landing(landing);
        }
    }

    /// Goes on from [`Recv::copy_in`], to the end of the receive or a move into GPU memory.
    #[inline]
    fn fill(&mut self, key: Key, payload: &[u8], is_copied: bool) {
        let recv = &mut self.recvs[key];
        let Transfer {
            conn,
            lent: Lent { buffer, .. },
            ..
        } = recv.transfer;
        (recv.transfer.path, recv.size) = (Path::Eager, payload.len());
        if payload.len() > buffer.len() {
            return self.fail_oversize(conn, payload.len(), buffer.len());
        }
        self.conns[conn].rx.eager_capacity = buffer.len();
        if is_copied {
            self.finish_recv(key, Outcome::Ok);
        } else {
            self.place(key, payload);
        }
    }

    /// Takes a part of a written message, and with the last one its size.
    pub(super) fn on_landed(
        &mut self,
        Owner { conn, request }: Owner,
        part: Parts,
        size: Option<usize>,
    ) {
        let Some(own) = self.conns.get_mut(conn) else {
            return;
        };
        own.carried.add(part);
        let is_expecting =
            |it: &&mut Recv| it.transfer.is_open() && it.transfer.path == Path::Unknown;
        if let Some((recv, size)) = self.recvs.get_mut(request).filter(is_expecting).zip(size) {
            recv.size = size;
            self.arrive(request, Path::Write);
            self.finish_recv(request, Outcome::Ok);
        }
        self.settle(conn);
    }

    /// Ends an open receive buffer, and first whatever its events have begun.
    #[inline]
    pub(super) fn finish_recv(&mut self, key: Key, outcome: Outcome) {
        self.end_control_message(key, outcome);
        let Recv {
            transfer,
            size,
            landing,
            ..
        } = &mut self.recvs[key];
        if let Some(landing) = *landing {
            self.links.abandon_landing(landing);
        }
        let succeeded = outcome == Outcome::Ok;
        transfer.status = if succeeded {
            Status::Done
        } else {
            Status::Failed
        };
        self.conns[transfer.conn].unfinished -= 1;
        let ((conn, msg, op), path) = (transfer.names(), transfer.path);
        let bytes = if succeeded { *size as u64 } else { 0 };
        self.events.emit(|| RecvComplete {
            conn,
            msg,
            op,
            bytes,
            path,
            outcome,
        });
    }

    /// The connection of a group, and the status of its first buffer that is not done.
    #[inline]
    pub(super) fn group_status(&self, key: Key) -> Option<(Key, Status)> {
        let mut recv = self.recvs.get(key).filter(|recv| recv.leads)?;
        while let (Status::Done, Some(next)) = (recv.transfer.status, recv.next) {
            recv = &self.recvs[next];
        }
        Some((recv.transfer.conn, recv.transfer.status))
    }

    #[inline]
    pub(super) fn report_recv(&mut self, key: Key, out: &mut ArrayVec<Finished, MAX_GROUP>) {
        self.conns[self.recvs[key].transfer.conn].requests -= 1;
        let mut next = Some(key);
        while let Some(recv) = next.and_then(|key| self.recvs.remove(key)) {
            out.push(Finished {
                size: recv.size,
                cookie: recv.transfer.label.cookie,
            });
            self.respite.iter_mut().for_each(|it| it.begin(recv.size));
            next = recv.next;
        }
    }
}
