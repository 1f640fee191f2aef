//! What a receiver says of written messages on a link that fails over: that one is whole, or that
//! it has nothing from a rail that was left.

use std::time::Duration;

use fabtrace_dispatch::Emitter;
use fabtrace_sink::event::Fault;

use super::Links;
use super::writes::Stage;
use crate::Key;
use crate::error::Cause;
use crate::fifo::{place, take};
use crate::wire::{Received, Resend};

/// A segment that is lost this often is lost for a cause that trials do not meet, such as its size.
const MAX_RESENDS: u8 = 16;

/// Counts the confirmations that have not left, of this tick and the one before. An older one
/// waits for a peer or a rail, and polling would not help it.
#[derive(Debug, Default)]
pub(super) struct Confirming {
    tick: u32,
    counts: [u32; 2],
}

impl Confirming {
    /// Counts one, and returns the tick with which to remove it.
    pub(super) fn add(&mut self) -> u32 {
        self.counts[0] += 1;
        self.tick
    }

    pub(super) fn remove(&mut self, tick: u32) {
        if let Some(count) = self.counts.get_mut(self.tick.wrapping_sub(tick) as usize) {
            *count -= 1;
        }
    }

    pub(super) fn tick(&mut self) {
        (self.tick, self.counts) = (self.tick.wrapping_add(1), [0, self.counts[0]]);
    }
}

impl Links {
    /// Whether a sender would have to wait for the next tick, if polling stopped now.
    #[inline]
    pub(crate) fn is_confirming(&self) -> bool {
        self.confirming.counts != [0; 2]
    }

    pub(crate) fn on_confirmed(&mut self, key: Key, received: Received) {
        let link = &mut self.links[key];
        // It is gone if it was cancelled.
        let Some(write) = take(&mut link.unconfirmed, received.landing.into()) else {
            return;
        };
        let (outbound, leads, now) = (&mut self.writes[write], received.lead_ns, self.fabric.now());
        outbound.is_unconfirmed = false;
        for segment in &outbound.segments {
            link.watch.rails[usize::from(segment.rail)].hear();
        }
        if outbound.segments.iter().all(|it| it.resends == 0) {
            let segments = outbound.segments.iter().map(|it| {
                let lead = Duration::from_nanos(leads[usize::from(it.rail)].into());
                (it.rail, it.len, it.began..now.saturating_sub(lead))
            });
            link.shares.measure(outbound.round, segments);
        }
        self.settle_write(write);
    }

    #[cold]
    pub(crate) fn on_resend(
        &mut self,
        key: Key,
        resend: Resend,
        events: &mut Emitter,
    ) -> Result<(), Cause> {
        let (unconfirmed, rail) = (&self.links[key].unconfirmed, resend.rail);
        let Some(write) = place(unconfirmed, resend.landing.into()).map(|at| unconfirmed[at].1)
        else {
            return Ok(());
        };
        for index in 0..self.writes[write].segments.len() {
            let segment = &mut self.writes[write].segments[index];
            if segment.stage == Stage::Unplaced
                || (segment.rail, segment.epoch) != (rail, resend.epoch)
            {
                continue;
            }
            if segment.is_open() {
                return Err(Cause::protocol("it asks again for what is under way"));
            }
            if segment.resends == MAX_RESENDS {
                let detail = format!(
                    "a write of {} bytes was lost {MAX_RESENDS} times, on rails that pass smaller \
                     ones; check the MTU of each hop",
                    segment.len
                );
                let seen = self.links[key].rail(rail).cause.clone();
                let seen = seen.filter(|cause| cause.fault == Fault::Fabric);
                return Err(seen.unwrap_or(Cause::new(Fault::RailDead, detail).on_rail(rail)));
            }
            (segment.stage, segment.parts) = (Stage::Unplaced, 0);
            segment.resends += 1;
            let bytes = segment.len;
            self.report_resent(key, rail, bytes, events);
        }
        self.place_segments(write);
        Ok(())
    }
}
