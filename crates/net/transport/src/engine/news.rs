//! Polling the link layer, and routing its news.

use fabtrace_fabric::Packet;
use fabtrace_sink::Kind;
use fabtrace_sink::event::Direction::{self, Recv, Send};
use fabtrace_sink::event::PollGap;

use super::{Engine, Held};
use crate::Key;
use crate::conn::Stashed;
use crate::error::Cause;
use crate::link::{News, Receipt};
use crate::wire::{Frame, Header};

/// The shortest time between polls that counts as the caller being away.
const POLL_GAP_NS: u64 = 1_000_000;

impl Engine {
    /// Advances every connection. Returns whether anything completed.
    #[inline]
    pub fn poll(&mut self) -> bool {
        self.events.advance();
        let has_completed = self.links.poll(&mut self.events);
        if has_completed || self.links.has_news() {
            self.carry_on();
        }
        has_completed
    }

    pub(super) fn poll_lines(&mut self) {
        self.links.poll_lines(&mut self.events);
        self.take_news();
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

    /// Takes the news, and posts what follows from it.
    pub(super) fn carry_on(&mut self) {
        self.take_news();
        self.links.post_listed(&mut self.events);
        self.take_news();
    }

    /// Only the engine's public methods call this, as their last step or before they look at what
    /// they have done. So no piece of news is handled in the middle of another.
    #[inline]
    pub(super) fn take_news(&mut self) {
        while let Some(news) = self.links.next_news() {
            self.on_news(news);
        }
    }

    fn on_news(&mut self, news: News) {
        match news {
            News::Packet { link, packet, len } => self.read_packet(link, packet, len),
            News::Left(Receipt::Eager { send }) => self.on_sent(send),
            News::Left(Receipt::ControlMessage { recv }) => self.on_control_message_left(recv),
            News::Left(Receipt::Answer { conn }) => self.on_answer_left(conn),
            News::Underway(owner) => self.on_underway(owner.request),
            News::Written { owner, parts } => self.on_written(owner, &parts),
            News::Landed { owner, part, size } => self.on_landed(owner, part, size),
            News::Fenced { link, rail, next } => self.on_fenced(link, rail, next),
            News::Placed(owner, result) => self.on_errand_done(owner, result, Self::on_placed),
            News::Flushed(owner, result) => self.on_errand_done(owner, result, Self::on_flushed),
            News::Died(link) => self.on_link_died(link),
            News::TurnedAway(error) => self.fail_accepts(&error),
        }
    }

    #[inline]
    fn read_packet(&mut self, key: Key, packet: Packet, len: usize) {
        let mut held = None;
        let outcome = self.read_frames(key, &mut held, &packet[..len]);
        match held {
            None => self.links.release(key, packet),
            Some(held) => {
                self.held[held].packet = Some(packet);
                self.unhold(held);
            }
        }
        if let Err(cause) = outcome {
            self.links.give_up_link(key, cause);
        }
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
            self.links.release(link_key, packet);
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
        let mut frames = &packet[Header::SIZE..];
        while !frames.is_empty() {
            let (frame, payload) = Frame::parse(&mut frames).map_err(Cause::protocol)?;
            match frame {
                Frame::Open(open) => self.on_open(link, open),
                Frame::Notice(notice) => self.links.on_notice(link, notice, &mut self.events)?,
                Frame::Received(received) => self.links.on_confirmed(link, received),
                Frame::Resend(resend) => self.links.on_resend(link, resend, &mut self.events)?,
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
}
