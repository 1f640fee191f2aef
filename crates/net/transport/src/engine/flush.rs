//! GPU memory at the receiving end, which only the NIC may touch.
//!
//! Both jobs here are RDMA operations from a port to itself.

use fabtrace_fabric::{Error as FabricError, Location, Route};
use fabtrace_sink::event::{Direction, FlushComplete, FlushStart, Outcome};

use super::{Engine, Post, Request};
use crate::error::Cause;
use crate::link::{Health, Job};
use crate::transfer::{Flush, Lent, Status, Transfer};
use crate::{Error, Key};

impl Engine {
    /// Makes received data visible to the GPU, by a read on every rail. Returns `None` if no
    /// buffer needs that. It is never refused: back-pressure only delays it.
    pub fn flush(&mut self, key: Key, posts: &[Post]) -> Result<Option<Request>, Error> {
        let conn = self.own_conn(key, Direction::Recv)?;
        conn.check()?;
        let link_key = conn.link;
        let mut last = None;
        for post in posts {
            let Lent { buffer, source } = self.lend(key, post)?;
            last = source
                .filter(|_| buffer.location() == Location::Cuda)
                .map(|source| (buffer, source))
                .or(last);
        }
        let Some((buffer, (registration, region))) = last.filter(|_| self.config.flush) else {
            return Ok(None);
        };
        if let Err(cause) = self.open_loopback(link_key) {
            self.fail(key, &cause);
            return self.conns[key].check().map(|()| None);
        }

        let (dev, conn, link) = (self.dev(), &mut self.conns[key], &mut self.links[link_key]);
        let (number, rails) = (conn.rx.flushes, link.rails);
        conn.rx.flushes += 1;
        conn.unfinished += 1;
        self.events.advance();
        self.events.emit(|| FlushStart {
            conn: conn.id,
            flush: number,
            dev,
            rails,
        });
        let flush = Flush {
            conn: key,
            registration,
            number,
            outstanding: rails,
            status: Status::Open,
        };
        let flush = self.flushes.insert(flush);
        for rail in 0..rails {
            let source = self.fabric.prepare_target(region, rail, buffer.address());
            link.push_work(rail, key, Job::Flush { flush, source });
            conn.work += 1;
        }
        self.post_work(link_key);
        Ok(Some(Request::Flush(flush)))
    }

    pub(super) fn on_flushed(&mut self, key: Key) {
        let Some(flush) = self
            .flushes
            .get_mut(key)
            .filter(|flush| flush.status == Status::Open)
        else {
            return;
        };
        flush.outstanding -= 1;
        if flush.outstanding == 0 {
            self.finish_flush(key, Outcome::Ok);
        }
    }

    pub(super) fn finish_flush(&mut self, key: Key, outcome: Outcome) {
        let flush = &mut self.flushes[key];
        flush.status = if outcome == Outcome::Ok {
            Status::Done
        } else {
            Status::Failed
        };
        let conn = &mut self.conns[flush.conn];
        conn.unfinished -= 1;
        self.events.emit(|| FlushComplete {
            conn: conn.id,
            flush: flush.number,
            outcome,
        });
    }

    /// Starts to move an eager message, which fits and is not empty, into its GPU buffer.
    pub(super) fn place(&mut self, key: Key, payload: &[u8]) {
        let Transfer { conn, lent, .. } = self.recvs[key].transfer;
        let (_, region) = lent
            .source
            .expect("a buffer that is not empty is registered");
        let link = self.conns[conn].link;
        let rail = self.links[link].inbox_rail;
        let packet = (self.open_loopback(link)).and_then(|()| {
            self.pool
                .take(&mut *self.fabric)
                .map_err(|error| Cause::fabric(&error, rail))
        });
        let mut packet = match packet {
            Ok(packet) => packet,
            Err(cause) => return self.fail(conn, &cause),
        };
        // A copy, so that the received packet and its credit can go back at once.
        packet[..payload.len()].copy_from_slice(payload);
        let target = self
            .fabric
            .prepare_target(region, rail, lent.buffer.address());
        self.links[link].push_work(
            rail,
            conn,
            Job::Place {
                recv: key,
                packet,
                len: payload.len(),
                target,
            },
        );
        self.conns[conn].work += 1;
        self.post_work(link);
    }

    pub(super) fn on_placed(&mut self, key: Key) {
        if self
            .recvs
            .get(key)
            .is_some_and(|recv| recv.transfer.is_open())
        {
            self.finish_recv(key, Outcome::Ok);
        }
    }

    /// Makes sure that a link's port has a route to itself on every rail.
    fn open_loopback(&mut self, link: Key) -> Result<(), Cause> {
        if let Health::Dead { cause } = &self.links[link].health
            && cause.blames_rails()
        {
            return Err(cause.clone());
        }
        let Some(port) = self.ports.get_mut(self.links[link].port) else {
            return Err(Cause::fabric(
                &FabricError::new("loopback", "the endpoint is closed"),
                0,
            ));
        };
        for rail in port.loopback.len() as u8..self.caps.rails {
            let address = self.fabric.address(port.id, rail);
            let peer = self
                .fabric
                .add_peer(port.id, rail, &address)
                .map_err(|error| Cause::fabric(&error, rail))?;
            port.loopback.push(Route {
                port: port.id,
                rail,
                peer,
            });
        }
        Ok(())
    }
}
