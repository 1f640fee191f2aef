//! The sending end: eager messages, control messages and striped writes.

use fabtrace_fabric::{Location, MAX_RAILS, Remote, Write};
use fabtrace_sink::event::{
    CtrlRecv, Direction, EagerSendComplete, EagerSendStart, Outcome, Path, SendComplete, SendStart,
    WaitComplete, WaitFor, WaitStart, WriteSegmentComplete,
};

use super::{Engine, Finished, Label, Post, Request};
use crate::conn::take;
use crate::error::Cause;
use crate::link::{Job, Waiter};
use crate::transfer::{Send, Status, Transfer};
use crate::wire::{ControlMessage, Eager, Frame, Immediate, Notice, Want};
use crate::{Error, Key, MAX_MESSAGE, MAX_SENDS, stripe};

/// After this many eager messages in a row, the receiver is asked to hold its control messages
/// back. Being wrong costs a round trip, and being right saves a packet per message.
const HOLD_CONTROL_AFTER: u32 = 16;
/// Silent receives end before their sends, so their control messages may exceed the open buffers.
const MAX_CONTROL_MESSAGES: usize = 2 * MAX_SENDS;

impl Engine {
    /// Starts a send, or returns `None` if the connection has too many open. `label` is called with
    /// the connection's id and the message's number once it is accepted.
    pub fn send(
        &mut self,
        key: Key,
        post: &Post,
        label: impl FnOnce(u64, u64) -> Label,
    ) -> Result<Option<Request>, Error> {
        let conn = self.own_conn(key, Direction::Send)?;
        if post.len > MAX_MESSAGE {
            return Err(Error::invalid(format_args!(
                "a send of {} bytes exceeds the limit of 1 GiB",
                post.len
            )));
        }
        let (lent, link) = (self.lend(key, post)?, conn.link);
        if conn.is_ending() || self.links[link].is_dead() {
            self.fail_unservable(key);
            self.conns[key].check()?;
        }
        let conn = &mut self.conns[key];
        if conn.requests as usize >= MAX_SENDS {
            self.poll_watched();
            return Ok(None);
        }
        let msg = conn.names.next(post.tag)?;
        conn.requests += 1;
        conn.unfinished += 1;
        let (conn_id, label) = (conn.id, label(conn.id, msg));
        let control = take(&mut conn.tx.control_messages, msg);

        self.events.advance();
        self.events.emit(|| SendStart {
            conn: conn_id,
            msg,
            op: label.op,
            bytes: post.len as u64,
        });
        let transfer = Transfer::new(key, conn_id, msg, label, lent, self.now);
        let send = self.sends.insert(Send {
            transfer,
            wait: None,
            outstanding: 0,
            unposted: 0,
            writing: [0; _],
        });
        match control {
            Some(control) => self.deliver(send, &control),
            None if self.send_eagerly(send) => {}
            None => self.await_control_message(send),
        }
        self.post_unless_batching(link);
        Ok(Some(Request::Send(send)))
    }

    /// Copies a message into its link's next packet, if its size, memory and the credits allow.
    #[inline(always)]
    fn send_eagerly(&mut self, key: Key) -> bool {
        let Transfer {
            conn, msg, lent, ..
        } = self.sends[key].transfer;
        let (link, len) = (self.conns[conn].link, lent.buffer.len());
        if self.eager_max.is_none_or(|max| len > max)
            || lent.buffer.location() != Location::Host
            || !self.make_eager_room(link, len)
        {
            return false;
        }
        let (conn, link) = (&mut self.conns[conn], &mut self.links[link]);
        let (Some(draft), Some(remote)) = (&mut link.draft, conn.remote) else {
            return false;
        };
        conn.tx.streak = conn.tx.streak.saturating_add(1);
        let hold_control = conn.tx.streak > HOLD_CONTROL_AFTER && conn.tx.waiting.is_empty();
        conn.control_holds += u64::from(hold_control);
        conn.carried += 1;
        let frame = Frame::Eager(Eager {
            conn: remote,
            msg,
            len: len as u32,
            hold_control: hold_control.into(),
        });
        draft.push_eager(&frame, lent.buffer, Waiter::Eager { send: key });
        if link.host_watches && draft.waiters.len() == 1 {
            link.linger.begin(len);
        }

        let send = &mut self.sends[key];
        (send.transfer.path, send.outstanding) = (Path::Eager, 1);
        let ((conn, msg, op), dev) = (send.transfer.names(), self.config.identity.dev);
        self.events.emit(|| EagerSendStart {
            conn,
            msg,
            op,
            dev,
            rail: link.home_rail(),
            bytes: len as u64,
        });
        true
    }

    fn await_control_message(&mut self, key: Key) {
        self.set_wait(key, Some(WaitFor::Control));
        let transfer = &self.sends[key].transfer;
        let conn = &mut self.conns[transfer.conn];
        conn.tx.waiting.push_back((transfer.msg, key));
        conn.tx.streak = 0;
        // No message has `hold_control` while one waits, so this one request is enough.
        if let (true, Some(remote)) = (conn.holds_control_messages(), conn.remote) {
            conn.overruled = conn.control_holds;
            let (link, want) = (
                conn.link,
                Want {
                    conn: remote,
                    control_holds: conn.control_holds,
                },
            );
            self.queue(link, Frame::Want(want), None);
        }
    }

    pub(super) fn on_control_message(
        &mut self,
        key: Key,
        control: &ControlMessage,
    ) -> Result<(), Cause> {
        let (conn, msg) = (&mut self.conns[key], control.msg);
        if conn.is_ending() {
            return Ok(());
        }
        let waiting = take(&mut conn.tx.waiting, msg);
        self.events.emit(|| CtrlRecv {
            conn: conn.id,
            msg,
            op: waiting.map_or(0, |send| self.sends[send].transfer.label.op),
            dev: self.config.identity.dev,
            rail: self.links[conn.link].inbox_rail,
            bytes: control.capacity.into(),
        });
        match waiting {
            Some(send) => {
                self.set_wait(send, None);
                self.deliver(send, control);
            }
            // The message crossed this control message, eagerly.
            None if conn.names.is_used(msg) => {}
            None if conn.tx.control_messages.len() < MAX_CONTROL_MESSAGES => {
                conn.tx.control_messages.push_back((msg, *control))
            }
            None => {
                return Err(Cause::protocol(
                    "it sent more control messages than it may have buffers",
                ));
            }
        }
        Ok(())
    }

    /// Sends a message whose buffer is known.
    fn deliver(&mut self, key: Key, control: &ControlMessage) {
        let Transfer { conn, lent, .. } = self.sends[key].transfer;
        let (size, capacity) = (lent.buffer.len(), control.capacity as usize);
        if size > capacity {
            return self.fail_oversize(conn, size, capacity);
        }
        let may_copy = control.flags & ControlMessage::SILENT == 0
            && (control.flags & ControlMessage::GPU == 0 || size == 0);
        if !(may_copy && self.send_eagerly(key)) {
            self.write(key, control);
        }
    }

    fn write(&mut self, key: Key, control: &ControlMessage) {
        let send = &mut self.sends[key];
        let Transfer {
            conn: conn_key,
            lent,
            ..
        } = send.transfer;
        let conn = &mut self.conns[conn_key];
        let (link_key, link) = (conn.link, &mut self.links[conn.link]);
        let (landing, silent) = (control.landing, control.flags & ControlMessage::SILENT != 0);
        send.transfer.path = Path::Write;
        self.writing = true;
        conn.tx.streak = 0;

        let Some((_, region)) = lent.source else {
            if silent {
                return self.finish_send(key, Outcome::Ok);
            }
            send.outstanding = 1;
            let rail = link.home_rail();
            return self.queue_notice(
                key,
                Notice {
                    landing,
                    segments: 1,
                    rail,
                    len: 0,
                    landed: 1,
                },
            );
        };
        let has_immediate = !silent && link.peer.as_ref().is_some_and(|peer| peer.immediate);
        let ranges = stripe::segments(lent.buffer.len(), link.rails.into(), self.config.min_stripe);
        let (segments, targets) = (ranges.len() as u8, control.targets);
        (send.outstanding, send.unposted) = (segments, segments);
        // With fewer rails the first is too large a share of them, and a network that limits each
        // flow needs them all for the largest messages.
        let spare_first = self.caps.spare_first_rail
            && usize::from(link.rails) == MAX_RAILS
            && segments < link.rails;
        for range in ranges {
            let rail = link.take_rail(spare_first);
            let [address, key_on_rail] = targets[usize::from(rail)];
            let source = lent
                .buffer
                .part(lent.buffer.address() + range.start, range.len());
            let immediate = Immediate::new(landing, segments, range.len());
            let write = Write {
                source: source.expect("segments lie within their message"),
                region,
                target: Remote {
                    address: address.wrapping_add(range.start as u64),
                    key: key_on_rail,
                },
                immediate: has_immediate.then(|| immediate.encode()),
            };
            let needs_notice = !silent && (!has_immediate || immediate.len.is_none());
            let notice = Notice {
                landing,
                segments,
                rail,
                len: range.len() as u32,
                landed: (!has_immediate).into(),
            };
            link.push_work(
                rail,
                conn_key,
                Job::Write {
                    send: key,
                    write,
                    notice: needs_notice.then_some(notice),
                },
            );
            conn.work += 1;
        }
        self.post_work(link_key);
        let send = &self.sends[key];
        if send.unposted > 0 && send.transfer.is_open() {
            self.set_wait(key, Some(WaitFor::BackPressure));
        }
    }

    /// Queues a notice, which the caller has counted as outstanding.
    pub(super) fn queue_notice(&mut self, send: Key, notice: Notice) {
        let conn = &mut self.conns[self.sends[send].transfer.conn];
        conn.carried += 1;
        let link = conn.link;
        self.queue(link, Frame::Notice(notice), Some(Waiter::Notice { send }));
    }

    /// Takes the completion of a segment. `notice` is what the receiver must be told now.
    pub(super) fn on_written(&mut self, key: Key, rail: u8, notice: Option<Notice>) {
        if self.open_send(key).is_none() {
            return;
        }
        self.end_segment(key, rail, Outcome::Ok);
        match notice {
            Some(notice) => self.queue_notice(key, notice),
            None => self.advance_send(key),
        }
    }

    fn end_segment(&mut self, key: Key, rail: u8, outcome: Outcome) {
        let (dev, send) = (self.dev(), &mut self.sends[key]);
        let bytes = u64::from(std::mem::take(&mut send.writing[usize::from(rail)]));
        if bytes > 0 {
            let (conn, msg, op) = send.transfer.names();
            self.events.emit(|| WriteSegmentComplete {
                conn,
                msg,
                op,
                dev,
                rail,
                bytes,
                outcome,
            });
        }
    }

    #[inline]
    fn open_send(&mut self, key: Key) -> Option<&mut Send> {
        self.sends
            .get_mut(key)
            .filter(|send| send.transfer.is_open())
    }

    /// Counts one segment or frame of a send as complete.
    #[inline]
    pub(super) fn advance_send(&mut self, key: Key) {
        let Some(send) = self.open_send(key) else {
            return;
        };
        send.outstanding -= 1;
        if send.outstanding == 0 {
            self.finish_send(key, Outcome::Ok);
        }
    }

    /// Ends an open send, and first whatever its events have begun.
    #[inline]
    pub(super) fn finish_send(&mut self, key: Key, outcome: Outcome) {
        let succeeded = outcome == Outcome::Ok;
        if !succeeded {
            self.set_wait(key, None);
            (0..self.caps.rails).for_each(|rail| self.end_segment(key, rail, outcome));
        }
        let (dev, transfer) = (self.dev(), &mut self.sends[key].transfer);
        transfer.status = if succeeded {
            Status::Done
        } else {
            Status::Failed
        };
        let owner = &mut self.conns[transfer.conn];
        owner.unfinished -= 1;
        let ((conn, msg, op), path) = (transfer.names(), transfer.path);
        if path == Path::Eager {
            let rail = || self.links[owner.link].home_rail();
            self.events.emit(|| EagerSendComplete {
                conn,
                msg,
                op,
                dev,
                rail: rail(),
                outcome,
            });
        }
        let bytes = if succeeded {
            transfer.lent.buffer.len() as u64
        } else {
            0
        };
        self.events.emit(|| SendComplete {
            conn,
            msg,
            op,
            bytes,
            path,
            outcome,
        });
    }

    pub(super) fn set_wait(&mut self, key: Key, wait: Option<WaitFor>) {
        let send = &mut self.sends[key];
        let (conn, msg, op) = send.transfer.names();
        if let Some(reason) = std::mem::replace(&mut send.wait, wait) {
            self.events.emit(|| WaitComplete {
                conn,
                msg,
                op,
                reason,
            });
        }
        if let Some(reason) = wait {
            self.events.emit(|| WaitStart {
                conn,
                msg,
                op,
                reason,
            });
        }
    }

    #[inline]
    pub(super) fn report_send(&mut self, key: Key) -> Finished {
        let Transfer {
            conn, lent, label, ..
        } = self.sends[key].transfer;
        self.sends.remove(key);
        self.conns[conn].requests -= 1;
        Finished {
            size: lent.buffer.len(),
            cookie: label.cookie,
        }
    }
}
