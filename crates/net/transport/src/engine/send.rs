//! The sending end: eager messages, control messages and writes.

use fabtrace_fabric::Location;
use fabtrace_sink::event::{
    CtrlRecv, Direction, EagerSendComplete, EagerSendStart, Outcome, Path, SendComplete, SendStart,
    WaitComplete, WaitFor, WaitStart,
};

use super::{Engine, Finished, Label, Post, Request};
use crate::error::Cause;
use crate::fifo::take;
use crate::link::{Owner, Receipt};
use crate::transfer::{Send, Status, Transfer};
use crate::wire::{ControlMessage, Eager, Frame, Parts, Want};
use crate::{Error, Key, MAX_MESSAGE, MAX_SENDS};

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
            write: None,
        });
        match control {
            Some(control) => self.deliver(send, &control),
            None if self.send_eagerly(send) => {}
            None => self.await_control_message(send),
        }
        self.links.post_unless_batching(link);
        self.take_news();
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
            || !self.links.make_eager_room(link, len)
        {
            return false;
        }
        let conn = &mut self.conns[conn];
        let Some(remote) = conn.remote else {
            return false;
        };
        conn.tx.streak = conn.tx.streak.saturating_add(1);
        let hold_control = conn.tx.streak > HOLD_CONTROL_AFTER && conn.tx.waiting.is_empty();
        conn.control_holds += u64::from(hold_control);
        conn.carried.add_eager();
        let eager = Eager {
            conn: remote,
            msg,
            len: len as u32,
            hold_control: hold_control.into(),
        };
        (self.links).push_eager(link, eager, lent.buffer, Receipt::Eager { send: key });

        let (send, rail) = (&mut self.sends[key], self.links[link].home_rail());
        (send.transfer.path, send.transfer.rail) = (Path::Eager, rail);
        let ((conn, msg, op), dev) = (send.transfer.names(), self.config.identity.dev);
        self.events.emit(|| EagerSendStart {
            conn,
            msg,
            op,
            dev,
            rail,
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
            self.links.queue(link, Frame::Want(want), None);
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
            rail: self.links[conn.link].inbox_rail(),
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
        let (Transfer { conn, lent, .. }, names) = (send.transfer, send.transfer.names());
        let (owner, conn) = (Owner { conn, request: key }, &mut self.conns[conn]);
        (send.transfer.path, self.writing) = (Path::Write, true);
        conn.tx.streak = 0;
        conn.work += 1;
        let source = lent.source.map(|(_, region)| (lent.buffer, region));
        let (write, is_held_up) =
            (self.links).write(conn.link, (owner, names), source, control, &mut self.events);
        send.write = Some(write);
        if is_held_up {
            self.set_wait(key, Some(WaitFor::BackPressure));
        }
    }

    pub(super) fn on_underway(&mut self, key: Key) {
        if self.is_open_send(key) {
            self.set_wait(key, None);
        }
    }

    pub(super) fn on_written(&mut self, owner: Owner, parts: &[Parts]) {
        let conn = &mut self.conns[owner.conn];
        parts.iter().for_each(|&parts| conn.carried.add(parts));
        conn.work -= 1;
        self.on_sent(owner.request);
        self.settle(owner.conn);
    }

    /// Ends a send whose message has left, unless it has failed meanwhile.
    #[inline]
    pub(super) fn on_sent(&mut self, key: Key) {
        if self.is_open_send(key) {
            self.finish_send(key, Outcome::Ok);
        }
    }

    #[inline]
    fn is_open_send(&self, key: Key) -> bool {
        (self.sends.get(key)).is_some_and(|send| send.transfer.is_open())
    }

    /// Ends an open send, and first whatever its events have begun.
    #[inline]
    pub(super) fn finish_send(&mut self, key: Key, outcome: Outcome) {
        let succeeded = outcome == Outcome::Ok;
        if self.sends[key].wait.is_some() {
            self.set_wait(key, None);
        }
        if let Some(write) = self.sends[key].write.take().filter(|_| !succeeded) {
            self.links.cancel_write(write, outcome, &mut self.events);
        }
        let (dev, transfer) = (self.dev(), &mut self.sends[key].transfer);
        transfer.status = if succeeded {
            Status::Done
        } else {
            Status::Failed
        };
        self.conns[transfer.conn].unfinished -= 1;
        let ((conn, msg, op), path) = (transfer.names(), transfer.path);
        if path == Path::Eager {
            self.events.emit(|| EagerSendComplete {
                conn,
                msg,
                op,
                dev,
                rail: transfer.rail,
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

    fn set_wait(&mut self, key: Key, wait: Option<WaitFor>) {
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
