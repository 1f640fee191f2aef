//! Listening, connecting and accepting.

use std::collections::VecDeque;

use fabtrace_fabric::Error as FabricError;
use fabtrace_sink::event::{ConnOpen, Direction, Fault};

use super::{Engine, SetUp};
use crate::conn::Conn;
use crate::error::Cause;
use crate::link::Receipt;
use crate::wire::{Frame, Handle, Open, Opened};
use crate::{Error, ID_MASK, Key, MAX_CONNECTIONS};

#[derive(Debug, Default)]
pub(super) struct Listener {
    /// Connections that have not been accepted yet.
    pub(super) arrived: VecDeque<Key>,
    /// From an `accept` that gives nothing until one that gives a connection.
    pub(super) accepting: Option<SetUp>,
    /// Why this process has had to turn a peer away.
    pub(super) failure: Option<FabricError>,
}

impl Engine {
    /// Starts to listen. Any number of peers may connect with the handle.
    pub fn listen(&mut self) -> Result<(Key, Handle), Error> {
        if self.listeners.len() >= MAX_CONNECTIONS {
            return Err(Error::invalid(format_args!(
                "there are {MAX_CONNECTIONS} listeners already"
            )));
        }
        let key = self.listeners.insert(Listener::default());
        Ok((key, self.links.handle(key.bits())))
    }

    /// Stops listening, and closes the connections that were not accepted.
    pub fn close_listener(&mut self, listener: Key) -> Result<(), Error> {
        let Listener { arrived, .. } = self
            .listeners
            .remove(listener)
            .ok_or_else(|| Error::stale("listener"))?;
        arrived.into_iter().try_for_each(|conn| self.close(conn))
    }

    /// The receiving end of a connection, if a peer has made one.
    pub fn accept(&mut self, listener: Key) -> Result<Option<Key>, Error> {
        let found = self
            .listeners
            .get(listener)
            .ok_or_else(|| Error::stale("listener"))?;
        if found.arrived.is_empty() {
            self.links.check_in_service("accept")?;
            found.failure.clone().map_or(Ok(()), Err)?;
        }
        if !found
            .arrived
            .front()
            .is_some_and(|&key| self.is_acceptable(key))
        {
            self.poll_lines();
            self.poll();
        }
        let ready = self.listeners[listener]
            .arrived
            .front()
            .is_some_and(|&key| self.is_acceptable(key));
        let Listener {
            arrived, accepting, ..
        } = &mut self.listeners[listener];
        let accepted = arrived.pop_front_if(|_| ready);
        if accepted.is_none() {
            accepting.get_or_insert(SetUp::Since(self.now));
        } else if let Some(set_up) = accepting.take() {
            self.report_success(set_up);
        }
        Ok(accepted)
    }

    /// The caller may go quiet once it has a connection, so the answer to the peer must have left.
    fn is_acceptable(&self, key: Key) -> bool {
        let conn = &self.conns[key];
        conn.rx.answered || !self.links[conn.link].is_up()
    }

    pub(super) fn on_answer_left(&mut self, key: Key) {
        if let Some(conn) = self.conns.get_mut(key) {
            conn.rx.answered = true;
        }
    }

    /// The sending end of a connection, once the listener has answered. Call it again with the
    /// same handle until then.
    pub fn connect(&mut self, handle: &Handle) -> Result<Option<Key>, Error> {
        let name = (handle.engine, handle.listener);
        let key = match self.dialling.get(&name) {
            Some(&(key, _)) => key,
            None => self.dial(handle)?,
        };
        self.poll_lines();
        self.poll();
        let conn = &self.conns[key];
        if conn.remote.is_none() && conn.failure.is_none() {
            return Ok(None);
        }
        let dialled = self.dialling.remove(&name);
        if let Err(error) = conn.check() {
            return self.close(key).and(Err(error));
        }
        if let Some((_, set_up)) = dialled {
            self.report_success(set_up);
        }
        Ok(Some(key))
    }

    /// Whether a connect with this handle is pending here.
    pub fn is_dialling(&self, handle: &Handle) -> bool {
        self.dialling
            .contains_key(&(handle.engine, handle.listener))
    }

    fn dial(&mut self, handle: &Handle) -> Result<Key, Error> {
        if self.conns.len() >= MAX_CONNECTIONS {
            return Err(Error::invalid(format_args!(
                "there are {MAX_CONNECTIONS} connections already"
            )));
        }
        let link = self.links.link_to(handle)?;
        self.next_id = self.next_id.wrapping_add(1);
        let id = self.next_id & ID_MASK;
        let key = self.new_conn(id, Direction::Send, link);
        self.dialling.insert(
            (handle.engine, handle.listener),
            (key, SetUp::Since(self.now)),
        );
        self.links.queue(
            link,
            Frame::Open(Open {
                listener: handle.listener,
                id,
                sender: key.bits(),
            }),
            None,
        );
        Ok(key)
    }

    fn new_conn(&mut self, id: u64, direction: Direction, link: Key) -> Key {
        self.links.attach(link);
        self.conns
            .insert(Conn::new(id, direction, link, self.config.first_ordinal))
    }

    pub(super) fn on_open(&mut self, link: Key, open: Open) {
        let listener = Key::from_bits(open.listener);
        let mut answer = Opened {
            conn: open.sender,
            receiver: 0,
            accepted: 0,
        };
        let mut receipt = None;
        if self.listeners.get(listener).is_some() && self.conns.len() < MAX_CONNECTIONS {
            let key = self.new_conn(open.id, Direction::Recv, link);
            self.listeners[listener].arrived.push_back(key);
            self.establish(key, open.sender);
            (answer.receiver, answer.accepted) = (key.bits(), 1);
            receipt = Some(Receipt::Answer { conn: key });
        }
        self.links.queue(link, Frame::Opened(answer), receipt);
    }

    pub(super) fn on_opened(&mut self, key: Key, opened: Opened) -> Result<(), Cause> {
        if self.conns[key].remote.is_some() {
            return Err(Cause::protocol("it answered one connection twice"));
        }
        if opened.accepted == 0 {
            let detail =
                "the handle is stale: its listener is closed, or takes no more connections";
            self.fail(key, &Cause::new(Fault::PeerClosed, detail));
        } else {
            self.establish(key, opened.receiver);
            self.settle(key);
        }
        Ok(())
    }

    fn establish(&mut self, key: Key, remote: u64) {
        let conn = &mut self.conns[key];
        conn.remote = Some(remote);
        let link = &self.links[conn.link];
        let event = ConnOpen {
            conn: conn.id,
            direction: conn.direction,
            dev: self.config.identity.dev,
            rails: link.rail_count(),
            peer_process: link.identity().process,
            peer_pid: link.identity().pid,
            peer_rank: link.identity().rank,
            peer_dev: link.identity().dev,
            peer_host: link.identity().host,
        };
        self.events.retain(key.bits(), event);
    }
}
