//! Reading and writing lifelines, and dialling them again.

use std::net::SocketAddr;

use fabtrace_dispatch::Emitter;
use fabtrace_fabric::{Line, LineEvent, Loss};
use fabtrace_words::printable;

use super::Links;
use super::lines::Chore;
use crate::Key;
use crate::error::Cause;
use crate::wire::LineMessage;

#[derive(Debug, Default)]
pub(super) struct LineState {
    /// `None` until a peer that dialled us has said who it is.
    link: Option<Key>,
    /// The start of a message.
    partial: Vec<u8>,
}

impl Links {
    pub(super) fn attach_line(&mut self, key: Key, line: Line, door: Option<usize>) {
        self.lines.entry(line).or_default().link = Some(key);
        self.links[key].lines.add(line, door);
        self.list(key);
    }

    /// Dials an address that the link can do without for now.
    pub(super) fn dial_door(&mut self, key: Key, door: usize, address: SocketAddr) {
        match self.lifelines.dial(address) {
            Ok(line) => self.attach_line(key, line, Some(door)),
            Err(error) => tracing::debug!("cannot dial {address} for now: {error}"),
        }
    }

    /// Replaces the lifelines of a link that is up, where they have ended or fallen behind.
    pub(super) fn mend_lines(&mut self, key: Key) {
        let (link, now) = (&mut self.links[key], self.running_time);
        if let Some(cause) = link.lines.overdue(now) {
            return self.lose_link(key, cause);
        }
        if !link.fails_over || link.peer.is_none() {
            return;
        }
        while let Some(chore) = self.links[key].lines.chore(now) {
            match chore {
                Chore::HangUp(line) => _ = self.hang_up(line),
                Chore::Dial(door, address) => self.dial_door(key, door, address),
            }
        }
    }

    /// Sends a message on each of a link's lifelines that has had our hello.
    pub(super) fn tell(&mut self, key: Key, message: &LineMessage) {
        let bytes = message.encode();
        for line in self.links[key].lines.greeted() {
            self.lifelines.send(line, &bytes);
        }
    }

    pub(crate) fn poll_lines(&mut self, events: &mut Emitter) {
        let (mut happened, mut ended) = (Vec::new(), Vec::new());
        self.lifelines.poll(&mut happened);
        for event in happened {
            match event {
                LineEvent::Data(line, _) if ended.contains(&line) => {}
                LineEvent::Data(line, bytes) => {
                    let state = self.lines.entry(line).or_default();
                    state.partial.extend_from_slice(&bytes);
                    if let Err(cause) = self.read_line(line, events) {
                        self.reject_line(line, cause);
                    }
                    ended.extend((!self.lines.contains_key(&line)).then_some(line));
                }
                LineEvent::Lost(line, loss) => {
                    if let Some(key) = self.hang_up(line) {
                        let is_final = !matches!(loss, Loss::Unreachable(_) | Loss::Barred(_));
                        self.lose_line(key, line, (self.cause_of_loss(key, loss), is_final));
                    }
                }
            }
        }
    }

    fn read_line(&mut self, line: Line, events: &mut Emitter) -> Result<(), Cause> {
        while let Some(LineState { link, partial }) = self.lines.get_mut(&line) {
            let Some((message, len)) = LineMessage::parse(partial).map_err(Cause::protocol)? else {
                break;
            };
            partial.drain(..len);
            let link = link.map(|key| (key, self.links[key].lines.is_answered(line)));
            match (message, link) {
                (LineMessage::Hello(hello), _) => {
                    self.on_hello(line, link.map(|(key, _)| key), &hello)?;
                }
                (LineMessage::Status(status), Some((key, true))) => {
                    let lines = &mut self.links[key].lines;
                    if lines.on_status(line, status.serial, self.running_time) {
                        self.on_status(key, &status, events)?;
                    }
                }
                (
                    LineMessage::Fault {
                        fault,
                        rail,
                        detail,
                    },
                    Some((key, is_answered)),
                ) => {
                    let cause = Cause {
                        fault,
                        rail,
                        detail: format!("the peer reports: {}", printable(detail.as_str())),
                        reported: true,
                    };
                    if is_answered {
                        self.lose_link(key, cause);
                    } else {
                        // It may come from a stranger that has one of the peer's addresses.
                        self.hang_up(line);
                        self.lose_line(key, line, (cause, true));
                    }
                }
                _ => return Err(Cause::protocol("it did not begin with a hello")),
            }
        }
        Ok(())
    }

    fn reject_line(&mut self, line: Line, cause: Cause) {
        let link = self.lines.get(&line).and_then(|state| state.link);
        if let Some(key) = link.filter(|&key| self.links[key].lines.is_answered(line)) {
            return self.give_up_link(key, cause);
        }
        self.lifelines.send(line, &cause.message().encode());
        match self.hang_up(line) {
            Some(key) => self.lose_line(key, line, (cause, true)),
            None => self.warn_stray(format_args!("turned a connection away: {}", cause.detail)),
        }
    }

    fn lose_line(&mut self, key: Key, line: Line, end: (Cause, bool)) {
        if let Some(cause) = self.links[key].lines.lose(line, end, self.running_time) {
            self.lose_link(key, cause);
        }
    }

    /// Forgets a lifeline, and returns its link.
    pub(super) fn hang_up(&mut self, line: Line) -> Option<Key> {
        self.lifelines.hang_up(line);
        self.lines.remove(&line)?.link
    }
}
