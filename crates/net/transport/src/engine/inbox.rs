//! Polling the fabric, and routing what it reports.

use std::fmt;

use fabtrace_fabric::{Completion, Error as FabricError, Packet};
use fabtrace_sink::Kind;
use fabtrace_sink::event::Direction::{self, Recv, Send};
use fabtrace_sink::event::PollGap;

use super::{Engine, Held, OnDone, Op};
use crate::Key;
use crate::conn::Stashed;
use crate::error::Cause;
use crate::link::Waiter;
use crate::wire::{Frame, Header, Immediate};

/// The shortest time between polls that counts as the caller being away.
const POLL_GAP_NS: u64 = 1_000_000;

impl Engine {
    /// Advances every connection. Returns whether anything completed.
    #[inline]
    pub fn poll(&mut self) -> bool {
        self.events.advance();
        if !self.listed.is_empty() {
            self.post_listed();
        }
        self.fabric.poll(&mut self.completions);
        self.events.advance();
        if self.completions.is_empty() {
            return false;
        }
        self.drain_completions();
        self.post_listed();
        true
    }

    /// Polls for a caller that has requests open, and notes if it has been away.
    #[inline(never)]
    pub(super) fn poll_watched(&mut self) {
        if !self.events.wants(Kind::PollGap) {
            self.polled_ns = 0;
            self.poll();
            return;
        }
        self.events.advance();
        let began_ns = self.events.now_ns();
        let duration_ns = began_ns.saturating_sub(self.polled_ns);
        if self.polled_ns != 0 && duration_ns > POLL_GAP_NS {
            let dev = self.dev();
            self.events.emit(|| PollGap { dev, duration_ns });
        }
        // A poll that moves nothing is long only if its thread is kept off the CPU, which is being
        // away too. So it needs no second look at the clock.
        let may_be_long = self.poll() || self.writing;
        self.polled_ns = if may_be_long {
            self.events.now_ns()
        } else {
            began_ns
        };
    }

    pub(super) fn drain_completions(&mut self) {
        let mut completions = std::mem::take(&mut self.completions);
        for completion in completions.drain(..) {
            match completion {
                Completion::Done {
                    token,
                    packet,
                    result,
                } => self.on_done(Key::from_bits(token), packet, result),
                Completion::Landed { rail, immediate } => {
                    self.on_landed(rail, Immediate::decode(immediate))
                }
                Completion::Stray(error) => {
                    tracing::debug!("the provider reported an error: {error}")
                }
            }
        }
        self.completions = completions;
    }

    #[inline]
    fn on_done(
        &mut self,
        op: Key,
        mut packet: Option<Packet>,
        result: Result<usize, Box<FabricError>>,
    ) {
        match self.ops.remove(op) {
            Some(Op::Recv { port, rail }) => {
                if let Some(packet) = packet.take() {
                    self.on_received(port, rail, packet, result);
                }
            }
            Some(Op::Packet {
                link,
                rail,
                waiters,
            }) => {
                self.links[link].packets_out -= 1;
                if let Err(cause) = self.note_completion(link, rail, result) {
                    // It may have carried anyone's frames and credits.
                    self.give_up_link(link, cause);
                } else {
                    for &waiter in &waiters {
                        match waiter {
                            Waiter::Eager { send } | Waiter::Notice { send } => {
                                self.advance_send(send)
                            }
                            Waiter::ControlMessage { recv } => self.on_control_message_left(recv),
                            Waiter::Answer { conn } => self.on_answer_left(conn),
                        }
                    }
                }
                self.pool.put_waiters(waiters);
            }
            Some(Op::Work {
                link,
                rail,
                conn,
                on_done,
            }) => {
                self.links[link].watch.rails[usize::from(rail)].pending -= 1;
                self.conns[conn].work -= 1;
                match (self.note_completion(link, rail, result), on_done) {
                    (Ok(()), OnDone::Written { send, notice }) => {
                        self.on_written(send, rail, notice)
                    }
                    (Ok(()), OnDone::Placed { recv }) => self.on_placed(recv),
                    (Ok(()), OnDone::Flushed { flush }) => self.on_flushed(flush),
                    (Err(cause), _) => self.on_work_failed(conn, cause),
                }
                self.settle(conn);
            }
            None => self.warn_stray(format_args!("the provider completed an operation twice")),
        }
        if let Some(packet) = packet {
            self.pool.put(packet);
        }
    }

    #[inline]
    fn note_completion(
        &mut self,
        link: Key,
        rail: u8,
        result: Result<usize, Box<FabricError>>,
    ) -> Result<(), Cause> {
        self.links[link].watch.rails[usize::from(rail)].completed += 1;
        result
            .map(drop)
            .map_err(|error| Cause::fabric(&error, rail))
    }

    #[inline]
    fn on_received(
        &mut self,
        port: Key,
        rail: u8,
        packet: Packet,
        result: Result<usize, Box<FabricError>>,
    ) {
        let header = match result {
            Ok(len) => {
                Header::parse(&packet[..len.min(packet.len())]).map(|(header, _)| (header, len))
            }
            Err(error) => return self.discard(port, rail, packet, &Cause::fabric(&error, rail)),
        };
        let (key, len) = match header {
            Ok((header, len)) => (Key::from_bits(header.link), len.min(packet.len())),
            Err(malformed) => return self.discard(port, rail, packet, &Cause::protocol(malformed)),
        };
        let Some(link) = self
            .links
            .get_mut(key)
            .filter(|link| link.port == port && link.inbox_rail == rail)
        else {
            return self.discard(
                port,
                rail,
                packet,
                &Cause::protocol("a packet names no link"),
            );
        };
        link.note_arrival(rail, self.running_time);
        if link.is_dead() {
            self.recycle(port, rail, packet);
        } else if link.peer.is_some() {
            self.read_packet(key, packet, len);
        } else {
            link.early.push((packet, len));
        }
    }

    /// Drops a receive that cannot be read. If the port has one peer, that peer has lost a packet.
    /// On a shared port, the sender's probes find that out.
    #[cold]
    fn discard(&mut self, port: Key, rail: u8, packet: Packet, cause: &Cause) {
        self.recycle(port, rail, packet);
        for key in self.links.select(|link| link.port == port && link.is_up()) {
            if self.caps.port_per_peer {
                self.give_up_link(key, cause.clone());
            } else {
                self.warn_stray(format_args!("dropped a packet: {}", cause.detail));
                self.list(key);
            }
        }
    }

    /// Takes a packet out of its port's stock. The link that is listed next posts another.
    #[inline]
    pub(super) fn recycle(&mut self, port: Key, rail: u8, packet: Packet) {
        if let Some(port) = self.ports.get_mut(port) {
            port.stock[usize::from(rail)] -= 1;
        }
        self.pool.put(packet);
    }

    pub(super) fn read_packet(&mut self, key: Key, packet: Packet, len: usize) {
        let mut held = None;
        let outcome = self.read_frames(key, &mut held, &packet[..len]);
        match held {
            None => self.release_packet(key, packet),
            Some(held) => {
                self.held[held].packet = Some(packet);
                self.unhold(held);
                self.list(key);
            }
        }
        if let Err(cause) = outcome {
            self.give_up_link(key, cause);
        }
    }

    /// Frees a received packet, so that its credit can go back.
    #[inline]
    fn release_packet(&mut self, key: Key, packet: Packet) {
        let link = &mut self.links[key];
        link.credits.release();
        let (port, rail) = (link.port, link.inbox_rail);
        self.recycle(port, rail, packet);
        self.list(key);
    }

    #[inline]
    pub(super) fn unhold(&mut self, key: Key) {
        let held = &mut self.held[key];
        held.users -= 1;
        if held.users > 0 {
            return;
        }
        if let Some(Held {
            link: link_key,
            packet: Some(packet),
            ..
        }) = self.held.remove(key)
        {
            self.release_packet(link_key, packet);
        }
    }

    /// Sets `held` if a frame is stashed. The caller then has a hold too, so that the packet stays
    /// even if a later frame empties the stash.
    fn read_frames(
        &mut self,
        link: Key,
        held: &mut Option<Key>,
        packet: &[u8],
    ) -> Result<(), Cause> {
        let (header, mut frames) = Header::parse(packet).map_err(Cause::protocol)?;
        self.links[link]
            .credits
            .received(header.credits)
            .map_err(Cause::protocol)?;
        while !frames.is_empty() {
            let (frame, payload) = Frame::parse(&mut frames).map_err(Cause::protocol)?;
            match frame {
                Frame::Open(open) => self.on_open(link, open),
                Frame::Notice(notice) => self.on_notice(link, notice)?,
                Frame::Eager(eager) => {
                    let Some(conn) = self.addressee(link, eager.conn, Some(Recv))? else {
                        continue;
                    };
                    if self.on_eager(conn, eager, payload) {
                        let held = *held.get_or_insert_with(|| {
                            self.held.insert(Held {
                                link,
                                packet: None,
                                users: 1,
                            })
                        });
                        let end = packet.len() - frames.len();
                        let stashed = Stashed {
                            held,
                            range: end - payload.len()..end,
                        };
                        self.conns[conn].rx.stash.push_back((eager.msg, stashed));
                        self.held[held].users += 1;
                    }
                    self.settle(conn);
                }
                Frame::ControlMessage(control) => {
                    let Some(conn) = self.addressee(link, control.conn, Some(Send))? else {
                        continue;
                    };
                    self.on_control_message(conn, &control)?;
                }
                Frame::Want(want) => {
                    let Some(conn) = self.addressee(link, want.conn, Some(Recv))? else {
                        continue;
                    };
                    self.on_want(conn, want);
                }
                Frame::Opened(opened) => {
                    let Some(conn) = self.addressee(link, opened.conn, Some(Send))? else {
                        continue;
                    };
                    self.on_opened(conn, opened)?;
                }
                Frame::Close(close) => {
                    let Some(conn) = self.addressee(link, close.conn, None)? else {
                        continue;
                    };
                    self.on_close(conn, close);
                }
            }
        }
        Ok(())
    }

    /// The connection that a frame names. It may be gone, since frames overtake each other.
    #[inline]
    fn addressee(
        &self,
        link: Key,
        conn: u64,
        direction: Option<Direction>,
    ) -> Result<Option<Key>, Cause> {
        let key = Key::from_bits(conn);
        match self.conns.get(key) {
            None => Ok(None),
            Some(conn) if conn.link == link && direction.is_none_or(|is| is == conn.direction) => {
                Ok(Some(key))
            }
            Some(_) => Err(Cause::protocol("a frame names the wrong connection")),
        }
    }

    /// Logs the first oddity that fails no connection. Later ones would only flood the log.
    #[cold]
    pub(super) fn warn_stray(&mut self, what: fmt::Arguments<'_>) {
        if !std::mem::replace(&mut self.warned_stray, true) {
            tracing::warn!("device {}: {what}", self.dev());
        }
    }
}
