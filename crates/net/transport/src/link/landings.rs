//! The receiving end of written messages: buffers that the peer may write, and what they have.

use std::time::Duration;

use fabtrace_dispatch::Emitter;
use fabtrace_fabric::{Buffer, MAX_RAILS, RegionId};
use fabtrace_sink::event::RecvSegmentComplete;

use super::outbox::Waiter;
use super::{Links, Names, News, Owner};
use crate::error::Cause;
use crate::wire::{Frame, Immediate, Notice, Parts, Received, Resend};
use crate::{Key, MAX_MESSAGE};

/// An immediate or a notice. A segment's length may travel apart from it, and come before or after.
#[derive(Debug, Clone, Copy)]
enum Part {
    Whole { len: u32 },
    Landed,
    Stated { len: u32 },
}

/// What one rail has brought.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    bytes: u32,
    segments: u8,
    /// When its last segment landed, by the fabric's clock.
    landed: Duration,
}

#[derive(Debug)]
pub(super) struct Landing {
    link: Key,
    owner: Owner,
    names: Names,
    capacity: usize,
    tallies: [Tally; MAX_RAILS],
    /// A part that awaits its other half, and its rail.
    half: Option<(u8, Part)>,
    /// Whether its receive has failed, so that its parts are only counted.
    is_abandoned: bool,
}

impl Landing {
    fn size(&self) -> usize {
        self.tallies.iter().map(|it| it.bytes as usize).sum()
    }

    /// Takes a part, and returns the length of its segment if that is now known to have landed.
    fn join(&mut self, rail: u8, part: Part) -> Result<Option<u32>, Cause> {
        if let Part::Whole { len } = part {
            return Ok(Some(len));
        }
        match (self.half.take(), part) {
            (None, _) => {
                self.half = Some((rail, part));
                Ok(None)
            }
            (Some((own, Part::Landed)), Part::Stated { len })
            | (Some((own, Part::Stated { len })), Part::Landed)
                if own == rail =>
            {
                Ok(Some(len))
            }
            _ => Err(Cause::protocol(
                "two segments of a message state their lengths apart",
            )),
        }
    }

    /// Counts a segment, and returns whether it is the last of `segments`.
    fn add(&mut self, rail: u8, len: u32, segments: u8) -> Result<bool, Cause> {
        let count = 1 + self.tallies.iter().map(|it| it.segments).sum::<u8>();
        if !(count..=MAX_RAILS as u8).contains(&segments) {
            return Err(Cause::protocol("a segment's count is out of range"));
        }
        if self.size() + len as usize > self.capacity {
            return Err(Cause::protocol(
                "its segments add up to more than their buffer",
            ));
        }
        let tally = &mut self.tallies[usize::from(rail)];
        (tally.bytes, tally.segments) = (tally.bytes + len, tally.segments + 1);
        Ok(count == segments)
    }
}

impl Links {
    /// Whether a buffer may be written with no word of it to this end. An eager message needs this
    /// side to poll, and a failover needs it to say what it has.
    #[inline]
    pub(crate) fn can_land_silently(&self, key: Key) -> bool {
        let link = &self.links[key];
        self.caps.passive_target
            && !link.fails_over
            && link.peer.as_ref().is_some_and(|peer| !peer.eager)
    }

    /// How the peer names the byte at `address` on each rail.
    pub(crate) fn targets(
        &mut self,
        key: Key,
        region: RegionId,
        address: usize,
    ) -> [[u64; 2]; MAX_RAILS] {
        let mut targets = [[0; 2]; _];
        for (rail, target) in (0..self.links[key].rail_count()).zip(&mut targets) {
            let remote = self.fabric.prepare_target(region, rail, address);
            *target = [remote.address, remote.key];
        }
        targets
    }

    /// Expects a write into `buffer`, and returns the landing for its control message. At most
    /// 65,536 may be open. It ends with its last [`News::Landed`], or with [`Links::end_landing`].
    pub(crate) fn open_landing(
        &mut self,
        link: Key,
        (owner, names): (Owner, Names),
        buffer: Buffer,
    ) -> Key {
        self.landings.insert(Landing {
            link,
            owner,
            names,
            capacity: buffer.len().min(MAX_MESSAGE),
            tallies: Default::default(),
            half: None,
            is_abandoned: false,
        })
    }

    /// Ends a landing that no write can name any more.
    #[inline]
    pub(crate) fn end_landing(&mut self, landing: Key) {
        self.landings.remove(landing);
    }

    /// Gives up a landing's message. Its name stays taken, since writes may be on their way.
    pub(crate) fn abandon_landing(&mut self, landing: Key) {
        if let Some(landing) = self.landings.get_mut(landing) {
            landing.is_abandoned = true;
        }
    }

    /// Whether some of a landing's message has come.
    pub(crate) fn has_begun(&self, landing: Key) -> bool {
        let landing = self.landings.get(landing);
        landing.is_some_and(|it| it.size() > 0 || it.half.is_some())
    }

    pub(super) fn on_landed(&mut self, rail: u8, immediate: Immediate, events: &mut Emitter) {
        let Some(landing) = self.landings.key_at(immediate.landing.into()) else {
            return self.warn_stray(format_args!("a write on rail {rail} names no open receive"));
        };
        let link = self.landings[landing].link;
        self.links[link].note_arrival(rail, self.running_time);
        let part = (immediate.len).map_or(Part::Landed, |len| Part::Whole { len });
        if let Err(cause) = self.land(landing, rail, immediate.segments, part, events) {
            self.give_up_link(link, cause);
        }
    }

    pub(crate) fn on_notice(
        &mut self,
        key: Key,
        notice: Notice,
        events: &mut Emitter,
    ) -> Result<(), Cause> {
        let Notice { rail, len, .. } = notice;
        let own = self.links[key].rails.get(usize::from(rail));
        // Its segment was forgotten with that epoch, and is sent again.
        if len > 0 && own.is_some_and(|own| own.standing.epoch() != notice.epoch) {
            return Ok(());
        }
        let landing = self.landings.key_at((notice.landing as u16).into());
        let landing =
            landing.filter(|&it| it.short() == notice.landing && self.landings[it].link == key);
        let landing = landing.ok_or_else(|| Cause::protocol("a notice names no open receive"))?;
        let part = match notice.landed {
            0 => Part::Stated { len },
            _ => Part::Whole { len },
        };
        self.land(landing, rail, notice.segments, part, events)
    }

    fn land(
        &mut self,
        key: Key,
        rail: u8,
        segments: u8,
        part: Part,
        events: &mut Emitter,
    ) -> Result<(), Cause> {
        let landing = &mut self.landings[key];
        let (link, owner) = (&self.links[landing.link], landing.owner);
        if rail >= link.rail_count() {
            return Err(Cause::protocol("a segment's rail is out of range"));
        }
        let len = match landing.is_abandoned {
            true => None,
            false => landing.join(rail, part)?,
        };
        let is_whole = len.map_or(Ok(false), |len| landing.add(rail, len, segments))?;
        let size = is_whole.then(|| landing.size());
        let is_empty = matches!(part, Part::Whole { len: 0 } | Part::Stated { len: 0 });
        let now = (link.fails_over && !is_empty).then(|| self.fabric.now());
        // A stated length comes by the packets' rail, whose queue says nothing of this one.
        if let (Some(now), Part::Whole { .. } | Part::Landed) = (now, part) {
            landing.tallies[usize::from(rail)].landed = now;
        }
        let part = Parts {
            rail: (!is_empty).then_some(rail),
            epoch: link.rail(rail).standing.epoch(),
            count: 1,
        };
        self.news.push_back(News::Landed { owner, part, size });
        if let Some(len @ 1..) = len {
            let (conn, msg, op) = landing.names;
            events.emit(|| RecvSegmentComplete {
                conn,
                msg,
                op,
                dev: self.config.identity.dev,
                rail,
                bytes: len.into(),
            });
            if let Some(now) = now.filter(|_| is_whole) {
                self.confirm(key, now);
            }
        }
        if is_whole {
            self.end_landing(key);
        }
        Ok(())
    }

    /// Tells the sender that a message is whole.
    fn confirm(&mut self, key: Key, now: Duration) {
        let Landing { link, tallies, .. } = self.landings[key];
        let lead = |tally: Tally| now.saturating_sub(tally.landed);
        let received = Received {
            landing: key.short(),
            lead_ns: tallies.map(|tally| lead(tally).as_nanos().try_into().unwrap_or(u32::MAX)),
        };
        let tick = self.confirming.add();
        let waiter = Waiter::Confirmation { tick };
        self.queue_for(link, Frame::Received(received), Some(waiter));
    }

    /// Forgets what a rail brought to each open buffer in an epoch that is over, and asks for it
    /// again. A write that failed may have landed in any part.
    pub(super) fn forget_rail(&mut self, link: Key, rail: u8, epoch: u32) {
        let next = epoch.wrapping_add(1);
        self.news.push_back(News::Fenced { link, rail, next });
        let is_open = |it: &Landing| it.link == link && !it.is_abandoned && it.capacity > 0;
        for key in self.landings.select(is_open) {
            let landing = &mut self.landings[key];
            landing.tallies[usize::from(rail)] = Tally::default();
            landing.half.take_if(|(own, _)| *own == rail);
            let resend = Resend {
                landing: key.short(),
                rail,
                epoch,
            };
            self.queue(link, Frame::Resend(resend), None);
        }
    }
}
