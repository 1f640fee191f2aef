//! Handing packets and RDMA operations to the fabric, and retrying what it refuses.

use fabtrace_fabric::{Refusal, Write};
use fabtrace_sink::event::WriteSegmentStart;

use super::{Engine, OnDone, Op};
use crate::Key;
use crate::error::Cause;
use crate::link::{Draft, Job, Outgoing, Waiter, Work};
use crate::wire::{Eager, Frame, Header};

impl Engine {
    /// Notes that a link has something to post.
    #[inline]
    pub(super) fn list(&mut self, key: Key) {
        if !std::mem::replace(&mut self.links[key].listed, true) {
            self.listed.push(key);
        }
    }

    /// Queues a protocol frame for the link's next packet.
    pub(super) fn queue(&mut self, key: Key, frame: Frame, waiter: Option<Waiter>) {
        let link = &mut self.links[key];
        if link.is_up() {
            link.backlog.push_back(Outgoing { frame, waiter });
            self.list(key);
        }
    }

    /// Posts a link's frames now if it has no packet out. Otherwise they gather until the next
    /// poll: a lone message leaves at once, and a burst shares packets.
    #[inline]
    pub(super) fn post_unless_batching(&mut self, key: Key) {
        let link = &mut self.links[key];
        if link.packets_out > 0 || (link.draft.is_none() && link.backlog.is_empty()) {
            return;
        }
        // This spares the next poll a second look. A refusal lists the link again.
        if !link.has_work() && self.listed.pop_if(|listed| *listed == key).is_some() {
            link.listed = false;
        }
        self.post_packets(key);
    }

    /// Posts what each listed link has, and keeps listed those that the fabric refused.
    #[inline]
    pub(super) fn post_listed(&mut self) {
        let count = self.listed.len();
        for index in 0..count {
            let key = self.listed[index];
            if let Some(link) = self.links.get_mut(key) {
                link.listed = false;
                if link.has_work() {
                    self.post_work(key);
                }
                self.post_packets(key);
            }
        }
        if self.listed.len() == count {
            self.listed.clear();
        } else {
            self.listed.drain(..count);
        }
    }

    /// Makes sure that the link has a draft with room for an eager message of `len` bytes.
    #[inline]
    pub(super) fn make_eager_room(&mut self, key: Key, len: usize) -> bool {
        let link = &self.links[key];
        let size = link.peer.as_ref().map_or(0, |peer| peer.packet_size);
        let fits = |used: usize| used + Eager::OVERHEAD - Header::SIZE + len <= size;
        if !fits(Header::SIZE) {
            return false;
        }
        if link.draft.as_ref().is_some_and(|draft| !fits(draft.len)) {
            self.links[key].linger.give_up();
            self.post_packets(key);
        }
        let link = &mut self.links[key];
        if !link.is_up() || !link.credits.allow_eager() {
            return false;
        }
        if link.draft.is_none() {
            // Without a packet the message waits for its control message, which does no harm.
            link.draft = self.pool.draft(&mut *self.fabric).ok();
            self.list(key);
        }
        self.links[key]
            .draft
            .as_ref()
            .is_some_and(|draft| fits(draft.len))
    }

    fn post_packets(&mut self, key: Key) {
        if !self.links[key].is_up() {
            return;
        }
        match self.try_post_packets(key) {
            Ok(true) => {}
            Ok(false) => self.list(key),
            Err(cause) => self.give_up_link(key, cause),
        }
    }

    /// Returns false if something is left for the next poll. Running out of credits needs no retry:
    /// their arrival lists the link again.
    fn try_post_packets(&mut self, key: Key) -> Result<bool, Cause> {
        if !self.restock(key)? {
            return Ok(false);
        }
        if self.links[key].hellos_sent < self.links[key].lines.len() {
            self.send_hello(key);
        }
        let link = &mut self.links[key];
        if link.lingers() {
            return Ok(false);
        }
        let Some(peer) = &link.peer else {
            return Ok(true);
        };
        let (route, rail) = (peer.home, peer.home.rail);
        loop {
            let has_news = !link.backlog.is_empty() || link.credits.are_due();
            if link.draft.is_none() && !(has_news && link.credits.allow_protocol()) {
                return Ok(true);
            }
            let mut draft = match link.draft.take() {
                Some(draft) => draft,
                None => (self.pool.draft(&mut *self.fabric))
                    .map_err(|error| Cause::fabric(&error, rail))?,
            };
            while link
                .backlog
                .front()
                .is_some_and(|outgoing| draft.push(outgoing, peer.packet_size))
            {
                link.backlog.pop_front();
            }
            let Draft {
                mut packet,
                len,
                waiters,
            } = draft;
            Header::write(&mut packet, peer.link, link.credits.owed());
            let op = self.ops.insert(Op::Packet {
                link: key,
                rail,
                waiters,
            });
            let posted = self.fabric.post_send(route, packet, len, op.bits());
            self.events.advance();
            if let Err((refusal, packet)) = posted {
                if let Some(Op::Packet { waiters, .. }) = self.ops.remove(op) {
                    link.draft = Some(Draft {
                        packet,
                        len,
                        waiters,
                    });
                }
                return Cause::refusal(refusal, rail).map(|()| false);
            }
            link.credits.sent();
            link.packets_out += 1;
            link.watch.rails[usize::from(rail)].post(len, true);
        }
    }

    /// Posts a link's RDMA operations, in order on each rail, until the fabric refuses one.
    #[inline]
    pub(super) fn post_work(&mut self, key: Key) {
        for rail in 0..self.links[key].rails {
            while let Some(work) = self.links[key].work[usize::from(rail)].pop_front() {
                let conn = work.conn;
                let Err((refusal, job)) = self.post_job(key, rail, work) else {
                    continue;
                };
                self.links[key].work[usize::from(rail)].push_front(Work { conn, job });
                match Cause::refusal(refusal, rail) {
                    Ok(()) => self.list(key),
                    Err(cause) => self.on_work_failed(conn, cause),
                }
                break;
            }
        }
    }

    fn post_job(
        &mut self,
        key: Key,
        rail: u8,
        Work { conn, job }: Work,
    ) -> Result<(), (Refusal, Job)> {
        let (link, index) = (&self.links[key], usize::from(rail));
        let on_done = match job {
            Job::Write { send, notice, .. } => OnDone::Written {
                send,
                notice: notice.filter(|notice| notice.landed != 0),
            },
            Job::Place { recv, .. } => OnDone::Placed { recv },
            Job::Flush { flush, .. } => OnDone::Flushed { flush },
        };
        let op = self.ops.insert(Op::Work {
            link: key,
            rail,
            conn,
            on_done,
        });
        let loopback = || self.ports[link.port].loopback[index];
        let posted = match job {
            Job::Write {
                send,
                write,
                notice,
            } => {
                let route = link.routes[index];
                self.begin_segment(send, rail, write.source.len());
                let posted = self.fabric.post_write(route, write, op.bits());
                self.events.advance();
                if posted.is_ok() {
                    self.segment_posted(send, rail, &write);
                    if let Some(stated) = notice.filter(|notice| notice.landed == 0) {
                        self.sends[send].outstanding += 1;
                        self.queue_notice(send, stated);
                    }
                }
                posted.map_err(|refusal| {
                    (
                        refusal,
                        Job::Write {
                            send,
                            write,
                            notice,
                        },
                    )
                })
            }
            Job::Place {
                recv,
                packet,
                len,
                target,
            } => (self
                .fabric
                .post_place(loopback(), packet, 0..len, target, op.bits()))
            .map_err(|(refusal, packet)| {
                (
                    refusal,
                    Job::Place {
                        recv,
                        packet,
                        len,
                        target,
                    },
                )
            }),
            Job::Flush { flush, source } => (self.fabric.post_flush(loopback(), source, op.bits()))
                .map_err(|refusal| (refusal, Job::Flush { flush, source })),
        };
        posted.inspect_err(|_| _ = self.ops.remove(op))
    }

    /// Starts a segment's span at its first attempt, which may carry it all the way to the peer.
    fn begin_segment(&mut self, key: Key, rail: u8, len: usize) {
        let (dev, send) = (self.dev(), &mut self.sends[key]);
        if std::mem::replace(&mut send.writing[usize::from(rail)], len as u32) == 0 {
            let (conn, msg, op) = send.transfer.names();
            self.events.emit(|| WriteSegmentStart {
                conn,
                msg,
                op,
                dev,
                rail,
                bytes: len as u64,
            });
        }
    }

    fn segment_posted(&mut self, key: Key, rail: u8, write: &Write) {
        let (send, has_immediate) = (&mut self.sends[key], write.immediate.is_some());
        let conn = &mut self.conns[send.transfer.conn];
        if has_immediate {
            conn.carried += 1;
        }
        let counts = &mut self.links[conn.link].watch.rails[usize::from(rail)];
        counts.post(write.source.len(), has_immediate);
        send.unposted -= 1;
        if send.unposted == 0 {
            self.set_wait(key, None);
        }
    }
}
