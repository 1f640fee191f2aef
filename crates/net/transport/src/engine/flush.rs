//! GPU memory at the receiving end, which only the NIC may touch.

use fabtrace_fabric::Location;
use fabtrace_sink::event::{Direction, FlushComplete, FlushStart, Outcome};

use super::{Engine, Post, Request};
use crate::error::Cause;
use crate::link::Owner;
use crate::transfer::{Flush, Lent, Status, Transfer};
use crate::{Error, Key};

impl Engine {
    /// Makes received data visible to the GPU, by a read on each rail. Returns `None` if no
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
        let rails = match self.links.count_flushes(link_key) {
            Ok(0) => return Ok(None),
            Ok(rails) => rails,
            Err(cause) => {
                self.fail(key, &cause);
                return self.conns[key].check().map(|()| None);
            }
        };

        let (dev, conn) = (self.dev(), &mut self.conns[key]);
        let number = conn.rx.flushes;
        conn.work += u32::from(rails);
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
        let request = self.flushes.insert(flush);
        let owner = Owner { conn: key, request };
        self.links.flush(link_key, owner, region, buffer.address());
        self.take_news();
        Ok(Some(Request::Flush(request)))
    }

    /// Takes the end of a move or of a flush read, and calls `advance` with its request if it went
    /// well. It needs no peer, so the loss of its link would never end that request.
    pub(super) fn on_errand_done(
        &mut self,
        Owner { conn, request }: Owner,
        result: Result<(), Box<Cause>>,
        advance: fn(&mut Self, Key),
    ) {
        self.conns[conn].work -= 1;
        match result {
            Ok(()) => advance(self, request),
            Err(cause) => self.fail(conn, &cause),
        }
        self.settle(conn);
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
        let (link, target) = (self.conns[conn].link, (region, lent.buffer.address()));
        match (self.links).place(link, Owner { conn, request: key }, target, payload) {
            Ok(()) => self.conns[conn].work += 1,
            Err(cause) => self.fail(conn, &cause),
        }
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
}
