//! The sending end of written messages.
//!
//! A message is cut into *segments*, each for one rail. A segment that is more than one write can
//! carry goes in *pieces*: the last is posted once the others have landed, and speaks for them all.

use std::time::Duration;

use arrayvec::ArrayVec;
use fabtrace_dispatch::Emitter;
use fabtrace_fabric::{Buffer, MAX_RAILS, Refusal, RegionId, Remote, Write};
use fabtrace_sink::event::{Outcome, WriteSegmentComplete, WriteSegmentStart};

use super::outbox::Waiter;
use super::watch::Traffic;
use super::{Links, Names, News, Op, Owner, stripe};
use crate::Key;
use crate::error::Cause;
use crate::wire::{ControlMessage, Frame, Immediate, Notice, Parts};

/// A link that fails over writes no more at once, so that a slow rail is seen to move.
const MAX_WATCHED_PIECE: usize = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// It has no rail: none is in use, or each has another segment of its message.
    Unplaced,
    /// Its pieces are queued, and the fabric has accepted none.
    Queued,
    Posted,
    /// The fabric is done with it. It has landed, or will, unless its rail is lost.
    Sent,
    /// Its rail failed, or was left, before all its pieces were sent.
    Stranded,
}

#[derive(Debug)]
pub(super) struct Segment {
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) stage: Stage,
    pub(super) rail: u8,
    pub(super) epoch: u32,
    /// Its pieces that are queued or posted, and whether one has failed.
    pieces: u32,
    has_failed: bool,
    /// Whether its span of events is open.
    has_begun: bool,
    /// See [`Parts`].
    pub(super) parts: u8,
    /// When it was first posted, by the fabric's clock.
    pub(super) began: Duration,
    pub(super) resends: u8,
}

impl Segment {
    pub(super) fn is_open(&self) -> bool {
        self.pieces > 0
    }
}

/// One write of a segment.
#[derive(Debug, Clone, Copy)]
pub(super) struct Piece {
    write: Key,
    segment: u8,
    pub(super) rail: u8,
    start: u32,
    len: u32,
    is_last: bool,
}

/// A message on its way into the peer's buffer.
#[derive(Debug)]
pub(super) struct Outbound {
    pub(super) link: Key,
    owner: Owner,
    names: Names,
    source: Option<(Buffer, RegionId)>,
    control: ControlMessage,
    pub(super) segments: ArrayVec<Segment, MAX_RAILS>,
    has_immediates: bool,
    /// The round of the shares by which it was cut.
    pub(super) round: u32,
    /// Whether it lasts until the peer confirms it, and whether that is yet to come. Otherwise it
    /// lasts until its notices have left.
    needs_confirming: bool,
    pub(super) is_unconfirmed: bool,
    notices: u8,
    is_held_up: bool,
    is_cancelled: bool,
}

impl Outbound {
    fn is_silent(&self) -> bool {
        self.control.flags & ControlMessage::SILENT != 0
    }

    fn is_waiting(&self) -> bool {
        (self.segments.iter()).any(|it| matches!(it.stage, Stage::Unplaced | Stage::Queued))
    }

    fn immediate(&self, index: u8) -> Immediate {
        let len = self.segments[usize::from(index)].len;
        Immediate::new(self.control.landing as u16, self.segments.len() as u8, len)
    }

    fn end_span(&mut self, index: usize, dev: u32, outcome: Outcome, events: &mut Emitter) {
        let (segment, (conn, msg, op)) = (&mut self.segments[index], self.names);
        if std::mem::take(&mut segment.has_begun) {
            events.emit(|| WriteSegmentComplete {
                conn,
                msg,
                op,
                dev,
                rail: segment.rail,
                bytes: segment.len as u64,
                outcome,
            });
        }
    }
}

impl Links {
    /// Starts to write a message, which fits, where `control` says. An empty one has no `source`.
    /// It ends with [`News::Written`]. Returns its key, and whether the fabric holds it up.
    pub(crate) fn write(
        &mut self,
        key: Key,
        (owner, names): (Owner, Names),
        source: Option<(Buffer, RegionId)>,
        control: &ControlMessage,
        events: &mut Emitter,
    ) -> (Key, bool) {
        let (link, size) = (&mut self.links[key], source.map_or(0, |it| it.0.len()));
        let pending = link.watch.rails.each_ref().map(Traffic::pending);
        let cut = link.shares.cut(size, link.rails_in_use(), pending);
        let segments = cut.iter().map(|(_, range)| Segment {
            start: range.start,
            len: range.len(),
            stage: Stage::Unplaced,
            rail: 0,
            epoch: 0,
            pieces: 0,
            has_failed: false,
            has_begun: false,
            parts: 0,
            began: Duration::ZERO,
            resends: 0,
        });
        let is_silent = control.flags & ControlMessage::SILENT != 0;
        let needs_confirming = link.fails_over && size > 0;
        let write = self.writes.insert(Outbound {
            link: key,
            owner,
            names,
            source,
            control: *control,
            segments: segments.collect(),
            has_immediates: !is_silent && link.peer.as_ref().is_some_and(|peer| peer.immediate),
            round: link.shares.round(),
            needs_confirming,
            is_unconfirmed: needs_confirming,
            notices: 0,
            is_held_up: false,
            is_cancelled: false,
        });
        if needs_confirming {
            link.unconfirmed.push_back((control.landing.into(), write));
        }
        if size == 0 {
            self.write_nothing(write);
            return (write, false);
        }
        for (index, &(rail, _)) in (0..).zip(&cut) {
            rail.inspect(|&rail| self.place_segment(write, index, rail));
        }
        self.post_work(key, events);
        let outbound = self.writes.get_mut(write).filter(|it| it.is_waiting());
        (write, outbound.map(|it| it.is_held_up = true).is_some())
    }

    /// An empty message is only a notice.
    fn write_nothing(&mut self, write: Key) {
        let outbound = &mut self.writes[write];
        if outbound.is_silent() {
            return self.settle_write(write);
        }
        outbound.notices = 1;
        let (link, landing) = (outbound.link, outbound.control.landing);
        let notice = Notice {
            landing,
            segments: 1,
            rail: 0,
            epoch: 0,
            len: 0,
            landed: 1,
        };
        self.queue_for(link, Frame::Notice(notice), Some(Waiter::Write(write)));
    }

    /// Gives each unplaced segment a rail, if there is one that its message is not using.
    pub(super) fn place_segments(&mut self, write: Key) {
        for index in 0..self.writes[write].segments.len() {
            let outbound = &self.writes[write];
            if outbound.segments[index].stage != Stage::Unplaced || outbound.is_cancelled {
                continue;
            }
            let (key, link) = (outbound.link, &mut self.links[outbound.link]);
            let open = outbound.segments.iter().filter(|it| it.is_open());
            let free = open.fold(link.rails_in_use(), |free, it| free.without(it.rail));
            if let Some(rail) = link.shares.pick(free) {
                self.place_segment(write, index as u8, rail);
                self.list(key);
            }
        }
    }

    fn place_segment(&mut self, write: Key, index: u8, rail: u8) {
        let outbound = &mut self.writes[write];
        let epoch = self.links[outbound.link].rail(rail).standing.epoch();
        let segment = &mut outbound.segments[usize::from(index)];
        (segment.stage, segment.rail, segment.epoch) = (Stage::Queued, rail, epoch);
        segment.has_failed = false;
        if !self.queue_pieces(write, index, false) {
            self.queue_pieces(write, index, true);
        }
    }

    /// Queues a segment's last piece, or all the others. Returns whether there were any.
    fn queue_pieces(&mut self, write: Key, index: u8, is_last: bool) -> bool {
        let outbound = &mut self.writes[write];
        let link = &mut self.links[outbound.link];
        let size = stripe::piece_size(match link.fails_over {
            true => self.caps.max_write.min(MAX_WATCHED_PIECE),
            false => self.caps.max_write,
        });
        let segment = &mut outbound.segments[usize::from(index)];
        let (rail, end) = (segment.rail, segment.start + segment.len);
        let last = match segment.len <= size {
            true => segment.start,
            false => segment.start + (segment.len - 1) / size * size,
        };
        let (mut start, end) = if is_last {
            (last, end)
        } else {
            (segment.start, last)
        };
        while start < end {
            link.rail_mut(rail).pieces.push_back(Piece {
                write,
                segment: index,
                rail,
                start: start as u32,
                len: size.min(end - start) as u32,
                is_last,
            });
            link.watch.rails[usize::from(rail)].begin();
            (link.queued, segment.pieces) = (link.queued + 1, segment.pieces + 1);
            start += size;
        }
        let is_open = segment.is_open();
        if is_last && outbound.has_immediates && outbound.immediate(index).len.is_none() {
            self.queue_notice(write, index, false);
        }
        is_open
    }

    /// Tells the peer a segment's length, or that it has `landed`.
    fn queue_notice(&mut self, write: Key, index: u8, landed: bool) {
        let outbound = &mut self.writes[write];
        let segments = outbound.segments.len() as u8;
        let segment = &mut outbound.segments[usize::from(index)];
        let notice = Notice {
            landing: outbound.control.landing,
            segments,
            rail: segment.rail,
            epoch: segment.epoch,
            len: segment.len as u32,
            landed: landed.into(),
        };
        segment.parts = segment.parts.saturating_add(1);
        let waiter = (!outbound.needs_confirming).then_some(Waiter::Write(write));
        outbound.notices += u8::from(waiter.is_some());
        let link = outbound.link;
        self.queue_for(link, Frame::Notice(notice), waiter);
    }

    pub(super) fn on_notice_left(&mut self, write: Key) {
        if let Some(outbound) = self.writes.get_mut(write) {
            outbound.notices -= 1;
            self.settle_write(write);
        }
    }

    /// Posts a rail's pieces, or strands them if it is not in use. Returns whether none is left.
    #[inline]
    pub(super) fn post_pieces(&mut self, key: Key, rail: u8, events: &mut Emitter) -> bool {
        while let Some(&piece) = self.links[key].rail(rail).pieces.front() {
            let posted = self.post_piece(key, piece, events);
            if posted == Some(Err(Refusal::Busy)) {
                return false;
            }
            let link = &mut self.links[key];
            link.rail_mut(rail).pieces.pop_front();
            link.queued -= 1;
            match posted {
                Some(Ok(())) => {}
                Some(Err(refusal)) => {
                    self.on_piece_done(piece, Cause::refusal(refusal, rail).err(), events)
                }
                None => {
                    link.watch.rails[usize::from(rail)].end(false);
                    self.end_piece(piece, false, events);
                }
            }
        }
        true
    }

    #[inline]
    fn post_piece(
        &mut self,
        key: Key,
        piece: Piece,
        events: &mut Emitter,
    ) -> Option<Result<(), Refusal>> {
        let (link, outbound) = (&mut self.links[key], &mut self.writes[piece.write]);
        let rail = link.rail(piece.rail);
        let route = rail.route().filter(|_| rail.standing.is_in_use())?;
        let (buffer, region) = outbound.source?;
        let [address, key_on_rail] = { outbound.control.targets }[usize::from(piece.rail)];
        let source = buffer.part(buffer.address() + piece.start as usize, piece.len as usize);
        let has_immediate = piece.is_last && outbound.has_immediates;
        let write = Write {
            source: source.expect("pieces lie within their message"),
            region,
            target: Remote {
                address: address.wrapping_add(piece.start.into()),
                key: key_on_rail,
            },
            immediate: has_immediate.then(|| outbound.immediate(piece.segment).encode()),
        };
        // The span starts at the first attempt, which may carry the piece all the way to the peer.
        let segment = &mut outbound.segments[usize::from(piece.segment)];
        if !std::mem::replace(&mut segment.has_begun, true) {
            let (conn, msg, op) = outbound.names;
            events.emit(|| WriteSegmentStart {
                conn,
                msg,
                op,
                dev: self.config.identity.dev,
                rail: piece.rail,
                bytes: segment.len as u64,
            });
            if link.fails_over {
                segment.began = self.fabric.now();
            }
        }
        let op = self.ops.insert(Op::Piece(piece));
        let posted = self.fabric.post_write(route, write, op.bits());
        events.advance();
        if posted.is_err() {
            self.ops.remove(op);
            return Some(posted);
        }
        segment.stage = Stage::Posted;
        segment.parts = segment.parts.saturating_add(has_immediate.into());
        link.watch.rails[usize::from(piece.rail)].post(piece.len as usize, has_immediate);
        if outbound.is_held_up && !outbound.is_waiting() {
            outbound.is_held_up = false;
            self.news.push_back(News::Underway(outbound.owner));
        }
        Some(posted)
    }

    pub(super) fn on_piece_done(
        &mut self,
        piece: Piece,
        error: Option<Cause>,
        events: &mut Emitter,
    ) {
        let outbound = &mut self.writes[piece.write];
        let (key, is_sent) = (outbound.link, error.is_none());
        // It may land yet. Counting a part that never comes has the receiver wait for the fence.
        let segment = &mut outbound.segments[usize::from(piece.segment)];
        segment.parts = segment.parts.saturating_add((!is_sent).into());
        let traffic = &mut self.links[key].watch.rails[usize::from(piece.rail)];
        traffic.end(!is_sent);
        match error {
            Some(cause) => self.fail_rail(key, cause),
            None if piece.is_last && outbound.has_immediates => {}
            None => traffic.deliver(),
        }
        self.end_piece(piece, is_sent, events);
    }

    fn end_piece(&mut self, piece: Piece, is_sent: bool, events: &mut Emitter) {
        let (outbound, index) = (&mut self.writes[piece.write], usize::from(piece.segment));
        let segment = &mut outbound.segments[index];
        segment.pieces -= 1;
        segment.has_failed |= !is_sent || outbound.is_cancelled;
        if segment.is_open() {
            return;
        }
        let (key, has_failed) = (outbound.link, segment.has_failed);
        if !has_failed && !piece.is_last {
            self.queue_pieces(piece.write, piece.segment, true);
            return self.list(key);
        }
        let (stage, outcome) = match has_failed {
            true => (Stage::Stranded, Outcome::Failed),
            false => (Stage::Sent, Outcome::Ok),
        };
        segment.stage = stage;
        outbound.end_span(index, self.config.identity.dev, outcome, events);
        let needs_confirming = outbound.needs_confirming;
        if !(has_failed || outbound.has_immediates || outbound.is_silent()) {
            self.queue_notice(piece.write, piece.segment, true);
        }
        if needs_confirming {
            self.place_segments(piece.write);
        }
        self.settle_write(piece.write);
    }

    /// Ends a write if nothing more is to be done for it.
    pub(super) fn settle_write(&mut self, write: Key) {
        let outbound = &self.writes[write];
        let segments = || outbound.segments.iter();
        let is_delivered = match outbound.needs_confirming {
            true => !outbound.is_unconfirmed,
            false => outbound.notices == 0 && segments().all(|it| it.stage == Stage::Sent),
        };
        if (is_delivered || outbound.is_cancelled) && !segments().any(Segment::is_open) {
            let of = |rail, epoch, count| Parts { rail, epoch, count };
            let mut parts =
                ArrayVec::from_iter(segments().map(|it| of(Some(it.rail), it.epoch, it.parts)));
            if parts.is_empty() {
                parts.push(of(None, 0, (!outbound.is_silent()).into()));
            }
            let owner = outbound.owner;
            self.news.push_back(News::Written { owner, parts });
            self.writes.remove(write);
        }
    }

    /// Posts no more of a write, and ends its spans. The fabric may still have some of it.
    #[cold]
    pub(crate) fn cancel_write(&mut self, write: Key, outcome: Outcome, events: &mut Emitter) {
        let Some(outbound) = self.writes.get_mut(write) else {
            return;
        };
        outbound.is_cancelled = true;
        let link = &mut self.links[outbound.link];
        if std::mem::take(&mut outbound.is_unconfirmed) {
            link.unconfirmed.retain(|&(_, other)| other != write);
        }
        for index in 0..outbound.segments.len() {
            outbound.end_span(index, self.config.identity.dev, outcome, events);
        }
        for (rail, traffic) in link.rails.iter_mut().zip(&mut link.watch.rails) {
            rail.pieces.retain(|piece| {
                if piece.write == write {
                    outbound.segments[usize::from(piece.segment)].pieces -= 1;
                    link.queued -= 1;
                    traffic.end(false);
                }
                piece.write != write
            });
        }
        self.settle_write(write);
    }

    /// The rail of a segment that the fabric has, or is being offered.
    pub(crate) fn rail_of(&self, write: Key) -> Option<u8> {
        let segments = self.writes.get(write)?.segments.iter();
        segments.filter(|it| it.has_begun).map(|it| it.rail).min()
    }
}
