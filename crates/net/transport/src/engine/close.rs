//! How connections end: by failure, by their owner or by the peer.
//!
//! Each end sends one `Close` once it will post nothing more. A sender's counts all that it sent,
//! so the receiver knows when the last write has landed, though nothing arrives in order.

use std::sync::Arc;

use fabtrace_sink::event::{self, ConnClose, Direction, Fault, Outcome};

use super::Engine;
use crate::conn::Conn;
use crate::error::Cause;
use crate::transfer::{ControlState, Recv, Status, Transfer};
use crate::wire::{Close, Frame, Parts};
use crate::{Error, Failure, Key};

impl Engine {
    /// Prepares to take back one registration's memory, or with `None` all of a connection's. If
    /// an unfinished request uses it, the connection fails.
    ///
    /// Returns whether the fabric may still touch the memory, until [`Engine::is_quiet`].
    pub fn withdraw(&mut self, key: Key, registration: Option<Key>) -> Result<bool, Error> {
        let busy = self.any_conn(key)?.unfinished > 0;
        if let Some(registration) = registration {
            self.registration(key, registration)?;
        }
        if busy && registration.is_none_or(|registration| self.is_in_use(registration)) {
            self.events.advance();
            self.fail(
                key,
                &Cause::new(Fault::Aborted, "it was given up with requests in flight"),
            );
            self.carry_on();
        }
        Ok(self.conns[key].failure.is_some() && !self.is_quiet(key))
    }

    /// Whether neither this fabric nor the peer's can touch a connection's memory any more.
    pub fn is_quiet(&self, key: Key) -> bool {
        self.conns.get(key).is_none_or(|conn| {
            conn.work == 0
                && (conn.rx.exposed == 0
                    || conn.is_drained()
                    || self.links[conn.link].peer_cannot_write())
        })
    }

    /// Closes a connection, and ends its requests and registrations.
    pub fn close(&mut self, key: Key) -> Result<(), Error> {
        if self.withdraw(key, None)? {
            self.force_close_port(key);
        }
        if self.conns[key].registrations > 0 {
            for registration in self
                .registrations
                .select(|registration| registration.conn == key)
            {
                self.release_registration(registration);
            }
        }
        self.empty_stash(key);
        let conn = &mut self.conns[key];
        conn.closed = true;
        if conn.remote.is_some() {
            let outcome = conn
                .failure
                .as_ref()
                .map_or(Outcome::Ok, |failure| outcome(failure.fault));
            self.events.advance();
            self.events.emit(|| ConnClose {
                conn: conn.id,
                direction: conn.direction,
                outcome,
            });
            self.events.release(key.bits());
        }
        self.settle(key);
        self.carry_on();
        Ok(())
    }

    /// Closes every listener and connection, and gives up each pending connect.
    pub fn close_all(&mut self) {
        self.listeners.remove_where(|_| true);
        self.dialling.clear();
        for key in self.conns.select(|conn| !conn.closed) {
            // It fails only for a connection that is closed already.
            let _ = self.close(key);
        }
    }

    pub(super) fn on_close(&mut self, key: Key, close: Close) {
        let conn = &mut self.conns[key];
        conn.peer_close = Some(close);
        let stranded = match conn.direction {
            _ if close.failed != 0 => conn.needs_peer(),
            Direction::Send => !conn.tx.waiting.is_empty(),
            _ => false,
        };
        if stranded {
            self.fail_unservable(key);
        }
        self.settle(key);
    }

    /// Moves a connection that is ending towards its removal.
    #[inline]
    pub(super) fn settle(&mut self, key: Key) {
        if self.conns.get(key).is_some_and(|conn| conn.is_ending()) {
            self.settle_ending(key);
        }
    }

    #[cold]
    fn settle_ending(&mut self, key: Key) {
        if self.conns[key].is_drained() {
            self.fail_if_starved(key);
        }
        let Some(conn) = self.conns.get_mut(key) else {
            return;
        };
        let has_stopped = match conn.direction {
            Direction::Send => conn.work == 0,
            _ => conn.closed || conn.failure.is_some() || conn.is_drained(),
        };
        let link = conn.link;
        if let (true, false, Some(remote)) = (has_stopped, conn.close_sent, conn.remote) {
            conn.close_sent = true;
            let (failed, (size, capacity)) = (conn.failure.is_some().into(), conn.oversize);
            let close = Close {
                conn: remote,
                sent: conn.carried,
                failed,
                size,
                capacity,
            };
            self.links.queue(link, Frame::Close(close), None);
        }

        let conn = &self.conns[key];
        let agreed = conn.remote.is_none() || (conn.close_sent && conn.is_drained());
        if conn.closed && conn.work == 0 && (agreed || self.links[link].is_dead()) {
            // Failed receives keep their landings until now, when no write can name them.
            if conn.requests > 0 {
                self.sends.remove_where(|send| send.transfer.conn == key);
                for recv in self.recvs.select(|recv| recv.transfer.conn == key) {
                    if let Some(landing) = self.recvs.remove(recv).and_then(|it| it.landing) {
                        self.links.end_landing(landing);
                    }
                }
                self.polled_ns = 0;
            }
            self.flushes.remove_where(|flush| flush.conn == key);
            self.conns.remove(key);
            self.links.detach(link, &mut self.events);
        }
    }

    /// Notes that nothing more can land from a rail's epochs before `next`.
    #[cold]
    pub(super) fn on_fenced(&mut self, link: Key, rail: u8, next: u32) {
        let receives = |conn: &Conn| conn.link == link && conn.direction == Direction::Recv;
        for key in self.conns.select(receives) {
            self.conns[key].carried.add(Parts {
                rail: Some(rail),
                epoch: next,
                count: 0,
            });
            self.settle(key);
        }
    }

    /// Fails those of a dead link's connections that still needed it.
    #[cold]
    pub(super) fn on_link_died(&mut self, link: Key) {
        let blames_rails = self.links[link].cause().is_some_and(Cause::blames_rails);
        for key in self.conns.select(|conn| conn.link == link) {
            let conn = &self.conns[key];
            if conn.needs_peer() || (blames_rails && conn.unfinished > 0) {
                self.fail_unservable(key);
            }
            self.settle(key);
        }
    }

    /// Stops all access to a connection's memory now, at the cost of every link on its port.
    #[cold]
    pub(super) fn force_close_port(&mut self, conn: Key) {
        self.links.abort(self.conns[conn].link, &mut self.events);
        self.take_news();
    }

    /// Fails a connection whose peer will send no more, if it has a buffer that is still empty.
    pub(super) fn fail_if_starved(&mut self, key: Key) {
        // The peer may have filled a silent buffer before its control message is known to be out.
        let is_empty = |recv: &Recv| !recv.silent || recv.control == ControlState::Unsent;
        let mut expecting = self.conns[key].rx.expecting.iter();
        if expecting.any(|&(_, recv)| is_empty(&self.recvs[recv])) {
            self.fail_unservable(key);
        }
    }

    /// Fails a connection because it has work for a peer that is gone. A peer that leaves when
    /// there is none has simply finished.
    #[cold]
    pub(super) fn fail_unservable(&mut self, key: Key) {
        let conn = &self.conns[key];
        let cause = match (conn.peer_close, self.links[conn.link].cause()) {
            (Some(close), _) if close.size != 0 => {
                Cause::oversize(close.size as usize, close.capacity as usize)
            }
            (Some(close), _) if close.failed != 0 => Cause::new(
                Fault::PeerClosed,
                "the peer's end failed, or was given up with requests in flight",
            ),
            (Some(_), _) if conn.is_drained() => {
                Cause::new(Fault::PeerClosed, "the peer has closed its end")
            }
            (_, Some(cause)) => cause.clone(),
            (_, None) => return,
        };
        self.fail(key, &cause);
    }

    #[cold]
    pub(super) fn fail_oversize(&mut self, key: Key, size: usize, capacity: usize) {
        self.conns[key].oversize = (size as u32, capacity as u32);
        self.fail(key, &Cause::oversize(size, capacity));
    }

    /// Fails a connection for good, and ends its open requests.
    #[cold]
    pub(super) fn fail(&mut self, key: Key, cause: &Cause) {
        let conn = &self.conns[key];
        if conn.failure.is_some() || conn.closed {
            return;
        }
        let ends = self.links.way_of(conn.link, cause.rail);
        let ends = ends.map(|way| format!(", {way}")).unwrap_or_default();
        let (dev, link_key, link) = (self.dev(), conn.link, &self.links[conn.link]);
        let (conn, peer) = (&mut self.conns[key], link.identity());
        let (fault, direction) = (cause.own_fault(), conn.direction);
        let rail = cause.rail.unwrap_or(link.home_rail());
        let way = if direction == Direction::Send {
            "to"
        } else {
            "from"
        };
        let message = format!(
            "the connection {way} {peer} failed on rail {rail}{ends}: {}",
            cause.detail
        );
        // An abort is the caller's own doing, and a dead peer takes many connections with it.
        if fault == Fault::Aborted || self.links.is_old_news(link_key) {
            tracing::info!("{message}");
        } else {
            tracing::error!("{message}");
        }
        let text = || message.as_str().into();
        self.events.emit(|| event::Error {
            conn: conn.id,
            direction,
            dev,
            rail,
            fault,
            message: text(),
            peer_process: peer.process,
            peer_pid: peer.pid,
            peer_rank: peer.rank,
            peer_host: peer.host,
        });
        conn.failure = Some(Arc::new(Failure { fault, message }));

        conn.tx = Default::default();
        conn.rx.expecting.clear();
        conn.work -= self.links.cancel_errands(link_key, key);
        if conn.unfinished > 0 {
            self.end_requests(key, outcome(fault));
        }
        self.empty_stash(key);
        self.settle(key);
    }

    fn end_requests(&mut self, key: Key, outcome: Outcome) {
        let is_open = |transfer: &Transfer| transfer.conn == key && transfer.is_open();
        for send in self.sends.select(|send| is_open(&send.transfer)) {
            self.finish_send(send, outcome);
        }
        for recv in self.recvs.select(|recv| is_open(&recv.transfer)) {
            self.finish_recv(recv, outcome);
        }
        for flush in self
            .flushes
            .select(|flush| flush.conn == key && flush.status == Status::Open)
        {
            self.finish_flush(flush, outcome);
        }
    }

    fn empty_stash(&mut self, key: Key) {
        for (_, stashed) in std::mem::take(&mut self.conns[key].rx.stash) {
            self.unhold(stashed.held);
        }
    }
}

fn outcome(fault: Fault) -> Outcome {
    if fault == Fault::Aborted {
        Outcome::Aborted
    } else {
        Outcome::Failed
    }
}
