//! Tells the sinks and the log what a link does about its rails.

use std::time::Duration;

use fabtrace_dispatch::Emitter;
use fabtrace_fabric::MAX_RAILS;
use fabtrace_sink::event::{
    Outcome, RailFenced, RailLost, RailResent, RailRestored, RailReweighted,
};

use super::Links;
use super::shares::Weights;
use super::standing::Loss;
use crate::{ID_MASK, Key};

/// A share is told again when it has grown or shrunk by this factor.
const NOTABLE: f64 = 1.25;
/// A gain of this much is worth a warning.
const ALARMING_GAIN: f64 = 1.25;

/// The cause of a loss, where this end saw no operation fail or stand still.
pub(super) const UNSEEN: &str = "it failed at the peer's end, or passes no trial";

/// What the sinks were last told.
#[derive(Debug, Default)]
pub(super) struct Told {
    losses: [Option<Loss>; MAX_RAILS],
    weights: Option<Weights>,
    has_warned_of_speed: bool,
}

/// The names under which a rail's identity events are retained, apart from those of connections.
fn retained(link: Key, rail: u8) -> [u64; 2] {
    [1, 2].map(|kind| (kind << 8 | u64::from(rail)) << Key::BITS | link.bits())
}

fn differ(told: &Weights, now: &Weights) -> bool {
    let ratio = |rail: u8| told.shares[usize::from(rail)] / now.shares[usize::from(rail)];
    let is_close = |rail| (NOTABLE.recip()..NOTABLE).contains(&ratio(rail));
    told.rails != now.rails || !now.rails.iter().all(is_close)
}

impl Links {
    /// The `link` and `dev` of a link's events.
    fn event_names(&self, key: Key) -> (u64, u32) {
        let hello = &self.links[key].hello;
        (
            hello.from.wrapping_add(hello.to) & ID_MASK,
            hello.identity.dev,
        )
    }

    /// Tells what has changed. Nothing holds of a link that is lost or has no connections.
    pub(super) fn report(&mut self, key: Key, events: &mut Emitter) {
        let link = &self.links[key];
        let matters = link.is_up() && link.conns > 0;
        let weights = link.shares.proven().filter(|_| matters);
        for rail in 0..link.rail_count() {
            let link = &mut self.links[key];
            let loss = link.rail(rail).standing.loss();
            let told = &mut link.told.losses[usize::from(rail)];
            match (std::mem::replace(told, loss.filter(|_| matters)), *told) {
                (None, Some(loss)) => self.report_lost(key, rail, loss, events),
                (Some(told), None) => self.report_restored(key, rail, told, loss.is_none(), events),
                _ => {}
            }
        }
        match (self.links[key].told.weights, weights) {
            (None, None) => {}
            (Some(told), Some(now)) if !differ(&told, &now) => {}
            (told, now) => self.report_weights(key, told, now, events),
        }
    }

    fn report_lost(&self, key: Key, rail: u8, loss: Loss, events: &mut Emitter) {
        let (own, (link, dev)) = (&self.links[key], self.event_names(key));
        let (peer, rails, rails_left) = (own.identity, own.rail_count(), own.rails_in_use().len());
        let way = self.way_of(key, Some(rail));
        let way = way.map(|way| format!(", {way}")).unwrap_or_default();
        let why = own.rail(rail).cause.as_ref();
        let why = why.map_or(UNSEEN, |cause| &cause.detail);
        tracing::warn!(
            "rail {rail} to {peer} is lost{way}: {why}; {rails_left} of {rails} rails carry on"
        );
        let event = RailLost {
            link,
            dev,
            rail,
            fault: loss.fault,
            rails,
            rails_left,
            peer_process: peer.process,
            peer_pid: peer.pid,
            peer_rank: peer.rank,
            peer_dev: peer.dev,
            peer_host: peer.host,
        };
        events.retain(retained(key, rail)[0], event);
    }

    fn report_restored(&self, key: Key, rail: u8, loss: Loss, is_back: bool, events: &mut Emitter) {
        let ((link, dev), out) = (self.event_names(key), self.now.saturating_sub(loss.since));
        if is_back {
            let peer = self.links[key].identity;
            tracing::warn!("rail {rail} to {peer} is back after {out:.1?}");
        }
        events.release(retained(key, rail)[0]);
        events.emit(|| RailRestored {
            link,
            dev,
            rail,
            duration_ns: out.as_nanos() as u64,
            outcome: if is_back {
                Outcome::Ok
            } else {
                Outcome::Unfinished
            },
        });
    }

    pub(super) fn report_fenced(&self, key: Key, rail: u8, took: Duration, events: &mut Emitter) {
        let (link, dev) = self.event_names(key);
        if self.links[key].told.losses[usize::from(rail)].is_some() {
            events.emit(|| RailFenced {
                link,
                dev,
                rail,
                duration_ns: took.as_nanos() as u64,
            });
        }
    }

    pub(super) fn report_resent(&self, key: Key, rail: u8, bytes: usize, events: &mut Emitter) {
        let ((link, dev), bytes) = (self.event_names(key), bytes as u64);
        if bytes > 0 {
            events.emit(|| RailResent {
                link,
                dev,
                rail,
                bytes,
            });
        }
    }

    fn report_weights(
        &mut self,
        key: Key,
        told: Option<Weights>,
        now: Option<Weights>,
        events: &mut Emitter,
    ) {
        let ((link, dev), own) = (self.event_names(key), &mut self.links[key]);
        let (peer, rails) = (
            own.identity,
            now.or(told).map(|it| it.rails).unwrap_or_default(),
        );
        own.told.weights = now;
        let share = |rail: u8| now.map_or(0.0, |it| it.shares[usize::from(rail)]);
        for rail in rails.iter() {
            let event = RailReweighted {
                link,
                dev,
                rail,
                rails: rails.len(),
                share_permille: (1000.0 * share(rail)).round() as u32,
                gain_percent: now.map_or(100, |it| (100.0 * it.gain).round() as u32),
                peer_process: peer.process,
                peer_pid: peer.pid,
                peer_rank: peer.rank,
                peer_dev: peer.dev,
                peer_host: peer.host,
            };
            if now.is_some() {
                events.retain(retained(key, rail)[1], event);
            } else {
                events.release(retained(key, rail)[1]);
                events.emit(|| event);
            }
        }
        if now.is_some_and(|it| it.gain >= ALARMING_GAIN)
            && let Some(rail) = rails.iter().min_by(|&a, &b| share(a).total_cmp(&share(b)))
            && !std::mem::replace(&mut own.told.has_warned_of_speed, true)
        {
            let percent = 100.0 * share(rail);
            tracing::warn!("rail {rail} to {peer} is slow, and carries {percent:.0}% of the bytes");
        }
    }
}
