//! Reports requests, connects and accepts that have waited for too long. A stall fails nothing.

use std::time::Duration;

use fabtrace_sink::event::{Direction, Stall, WaitComplete, WaitFor};
use rustc_hash::FxHashMap;

use super::Engine;
use crate::Key;
use crate::transfer::Transfer;

const SEARCH_EVERY: Duration = Duration::from_millis(100);

/// A connect or an accept that has no connection yet.
#[derive(Debug, Clone, Copy)]
pub(super) enum SetUp {
    Since(Duration),
    /// Its stall was reported with these fields.
    Stalled {
        conn: u64,
        msg: u64,
    },
}

impl SetUp {
    /// Its age in nanoseconds, the first time that it is found to have reached `limit`.
    fn stall(&mut self, now: Duration, limit: Duration, (conn, msg): (u64, u64)) -> Option<u64> {
        let Self::Since(since) = *self else {
            return None;
        };
        let age = now.checked_sub(since).filter(|&age| age >= limit)?;
        *self = Self::Stalled { conn, msg };
        Some(age.as_nanos() as u64)
    }
}

#[derive(Clone, Copy)]
struct Stalled {
    transfer: Transfer,
    reason: WaitFor,
    rail: Option<u8>,
}

impl Engine {
    pub(super) fn search_for_stalls(&mut self) {
        if self.now < self.searched + SEARCH_EVERY {
            return;
        }
        self.searched = self.now;
        self.report_stalled_connects();
        self.report_stalled_accepts();
        self.report_stalled_requests();
    }

    fn report_stalled_requests(&mut self) {
        let sends = self.sends.iter().map(|(_, send)| Stalled {
            transfer: send.transfer,
            reason: send.wait.unwrap_or(WaitFor::Wire),
            rail: send.write.and_then(|write| self.links.rail_of(write)),
        });
        let recvs = self.recvs.iter().map(|(_, recv)| {
            let has_begun =
                recv.size > 0 || recv.landing.is_some_and(|it| self.links.has_begun(it));
            let reason = if has_begun {
                WaitFor::Wire
            } else {
                WaitFor::Data
            };
            Stalled {
                transfer: recv.transfer,
                reason,
                rail: None,
            }
        });
        let mut oldest = FxHashMap::<Key, Stalled>::default();
        for stalled in sends.chain(recvs) {
            let Transfer {
                conn, born, msg, ..
            } = stalled.transfer;
            if stalled.transfer.is_open() && self.now >= born + self.config.stall_after {
                let known = oldest.entry(conn).or_insert(stalled);
                if (born, msg) < (known.transfer.born, known.transfer.msg) {
                    *known = stalled;
                }
            }
        }
        let known = std::mem::replace(&mut self.stalled, oldest.keys().copied().collect());
        let mut new: Vec<_> = oldest
            .into_values()
            .filter(|new| !known.contains(&new.transfer.conn))
            .collect();
        new.sort_by_key(|stalled| (stalled.transfer.born, stalled.transfer.conn));
        for (index, stalled) in new.iter().enumerate() {
            let stall = self.stalled_request(stalled);
            self.report_stall(stall, Some(stalled.transfer.conn), index == 0);
        }
    }

    fn stalled_request(&self, stalled: &Stalled) -> Stall {
        let (_, msg, op) = stalled.transfer.names();
        let of_conn = self.stall_of(stalled.transfer.conn);
        Stall {
            msg,
            op,
            rail: stalled.rail.unwrap_or(of_conn.rail),
            reason: stalled.reason,
            age_ns: (self.now - stalled.transfer.born).as_nanos() as u64,
            ..of_conn
        }
    }

    fn report_stalled_connects(&mut self) {
        let (now, limit) = (self.now, self.config.stall_after);
        let mut new = Vec::new();
        for (key, set_up) in self.dialling.values_mut() {
            let conn = &self.conns[*key];
            if conn.remote.is_none() && conn.failure.is_none() {
                new.extend(
                    set_up
                        .stall(now, limit, (conn.id, 0))
                        .map(|age| (*key, age)),
                );
            }
        }
        for (index, (key, age_ns)) in new.into_iter().enumerate() {
            let stall = Stall {
                reason: WaitFor::Connect,
                age_ns,
                ..self.stall_of(key)
            };
            self.report_stall(stall, Some(key), index == 0);
        }
    }

    fn report_stalled_accepts(&mut self) {
        let (now, limit) = (self.now, self.config.stall_after);
        let mut log = true;
        for key in self
            .listeners
            .select(|listener| listener.accepting.is_some())
        {
            // A peer is known once it has asked for a connection, though our answer has not left.
            let conn = self.listeners[key].arrived.front().copied();
            let unknown = Stall {
                direction: Direction::Recv,
                dev: self.dev(),
                peer_rank: -1,
                ..Stall::default()
            };
            let of_conn = conn.map_or(unknown, |conn| self.stall_of(conn));
            let (msg, accepting) = (key.bits(), self.listeners[key].accepting.as_mut());
            if let Some(age_ns) = accepting.and_then(|a| a.stall(now, limit, (of_conn.conn, msg))) {
                let stall = Stall {
                    msg,
                    reason: WaitFor::Connect,
                    age_ns,
                    ..of_conn
                };
                self.report_stall(stall, conn, std::mem::take(&mut log));
            }
        }
    }

    /// Ends the stall, if there was one, of a connect or accept that has its connection.
    pub(super) fn report_success(&mut self, set_up: SetUp) {
        if let SetUp::Stalled { conn, msg } = set_up {
            self.events.advance();
            self.events.emit(|| WaitComplete {
                conn,
                msg,
                op: 0,
                reason: WaitFor::Connect,
            });
        }
    }

    /// What every stall of a connection says.
    fn stall_of(&self, key: Key) -> Stall {
        let conn = &self.conns[key];
        let link = &self.links[conn.link];
        Stall {
            conn: conn.id,
            direction: conn.direction,
            dev: self.dev(),
            rail: link.home_rail(),
            peer_process: link.identity().process,
            peer_pid: link.identity().pid,
            peer_rank: link.identity().rank,
            peer_host: link.identity().host,
            ..Stall::default()
        }
    }

    /// Emits a stall. A stuck peer stalls many connections at once, so one line stands for them.
    fn report_stall(&mut self, stall: Stall, conn: Option<Key>, log: bool) {
        self.events.emit(|| stall);
        if !log {
            return;
        }
        let (dev, rail, age) = (stall.dev, stall.rail, Duration::from_nanos(stall.age_ns));
        let Some(conn) = conn else {
            tracing::warn!(
                "stall: an accept on device {dev} has waited {age:.1?} for a peer to connect"
            );
            return;
        };
        let link = self.conns[conn].link;
        let (peer, way) = (
            self.links[link].identity(),
            self.links.way_of(link, Some(rail)),
        );
        let way = way.filter(|_| stall.reason == WaitFor::Connect);
        let way = way.map(|way| format!(", {way}")).unwrap_or_default();
        let what = match (stall.reason, stall.direction) {
            (WaitFor::Connect, Direction::Send) => "a connect to",
            (WaitFor::Connect, _) => "an accept from",
            (_, Direction::Send) => "a send to",
            (_, _) => "a receive from",
        };
        let awaited = match stall.reason {
            WaitFor::Connect => "the peer to answer",
            WaitFor::Control => "the peer to post its receive",
            WaitFor::Data => "the peer to send",
            WaitFor::BackPressure => "room in the fabric's queue",
            WaitFor::Wire | WaitFor::Unknown => "the fabric to deliver it",
        };
        tracing::warn!(
            "stall: {what} {peer} on rail {rail} has waited {age:.1?} for {awaited}{way}"
        );
    }
}
