//! Statuses, and what follows from them: leaving a rail, trying it, and taking it up again.

use std::time::Duration;

use fabtrace_dispatch::Emitter;
use fabtrace_fabric::{Refusal, Remote, SCRATCH_SIZE};
use fabtrace_sink::event::Fault;

use super::report::UNSEEN;
use super::standing::{Facts, Step};
use super::state::{InboxState, Link, Rail};
use super::watch::{Pace, Silence, max_watched};
use super::{Links, Op};
use crate::Key;
use crate::error::Cause;
use crate::wire::{Inbox, LineMessage, Status};

/// How long a rail may deliver nothing to a running peer before the link leaves it.
const PATIENCE: Duration = Duration::from_millis(600);
/// The same before its first delivery, on an endpoint of the link's own and on a shared one. All
/// the ranks of a job connect at once, and renewing a shared endpoint would set them all back.
const FIRST_PATIENCE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// A shared endpoint is renewed once trials have neither landed nor failed in this many epochs.
const MAX_SILENT_EPOCHS: u32 = 2;
/// How long the first rail must have worked again before packets go back to it.
const RETURN_AFTER: Duration = Duration::from_secs(10);

impl Link {
    /// Whether packets have no way in one direction or the other.
    fn is_cut_off(&self) -> bool {
        self.home_route().is_none() || self.inbox != InboxState::Open
    }

    /// `can_crowd` says whether it may share a queue with links that fail over.
    fn pace(&self, can_crowd: bool) -> Pace {
        let is_unsettled = |rail: &Rail| rail.standing.is_leaving() || rail.standing.is_missed();
        let is_changing = self.rails.iter().any(is_unsettled);
        let is_parting = self.conns == 0 && !self.ledger.is_empty();
        match self.fails_over {
            // They must learn that this peer has stopped before they lose patience with a rail.
            false if can_crowd => Pace::Brisk,
            false => Pace::Slow,
            true if is_changing || is_parting || self.is_cut_off() => Pace::Urgent,
            true => Pace::Brisk,
        }
    }
}

impl Links {
    /// Whether this end is able and willing, on a link with so many rails.
    pub(super) fn can_fail_over(&self, rails: u8) -> bool {
        self.config.failover && self.caps.renews_endpoints && rails > 1
    }

    /// Takes the failure of an operation. If the cause has a rail and the link fails over, only
    /// that rail is left.
    #[cold]
    pub(super) fn fail_rail(&mut self, key: Key, cause: Cause) {
        let link = &self.links[key];
        let rail = cause.rail.filter(|&rail| rail < link.rail_count());
        match rail.filter(|_| link.fails_over && link.peer.is_some()) {
            // Either end may have closed its endpoint by now, which fails what it had.
            Some(rail) if !link.rail(rail).standing.is_in_use() => {}
            Some(rail) => self.leave_failed(key, rail, cause),
            None => self.give_up_link(key, cause),
        }
    }

    fn leave_failed(&mut self, key: Key, rail: u8, cause: Cause) {
        let link = &mut self.links[key];
        link.has_changed |= (link.rail_mut(rail).standing).leave(Some(cause.fault), self.now);
        link.rail_mut(rail).cause = Some(cause);
        self.list(key);
    }

    /// Why the rail that was lost last was lost.
    pub(super) fn last_cause(&self, key: Key) -> Cause {
        let rails = (0..).zip(&self.links[key].rails);
        let losses = rails.filter_map(|(index, rail)| Some((index, rail, rail.standing.loss()?)));
        match losses.max_by_key(|(_, _, loss)| loss.since) {
            Some((index, rail, loss)) => rail
                .cause
                .clone()
                .unwrap_or_else(|| Cause::new(loss.fault, UNSEEN).on_rail(index)),
            None => Cause::new(Fault::RailDead, "no rail could be taken up again"),
        }
    }

    /// Does what time calls for, on a link that is up and has its peer's hello.
    pub(super) fn check_rails(&mut self, key: Key, events: &mut Emitter) {
        self.tend(key, events);
        let can_crowd = !self.caps.port_per_peer && self.can_fail_over(self.caps.rails);
        let link = &mut self.links[key];
        let unsent = link.home_route().filter(|_| link.has_unsent_packets());
        for (rail, traffic) in (0..).zip(&mut link.watch.rails) {
            traffic.set_unsent(unsent.is_some_and(|route| route.rail == rail));
        }
        let pace = link.pace(can_crowd);
        link.has_changed |= link.watch.probe(pace, self.now, self.config.timeout);
        link.shares.review(link.rails_in_use(), self.now);
        self.send_status(key);
    }

    /// Whether another link hogs the queue that this one shares.
    fn is_crowded_out(&self, key: Key) -> bool {
        self.hogs.iter().any(|&hog| hog != key)
    }

    fn send_status(&mut self, key: Key) {
        let is_crowded_out = self.is_crowded_out(key);
        let link = &mut self.links[key];
        if !std::mem::take(&mut link.has_changed) {
            return;
        }
        let ((probes, answered), rail) = (link.watch.counts(), link.inbox_rail);
        let epoch = link.rail(rail).standing.epoch();
        let mut status = Box::new(Status {
            serial: link.lines.next_serial(),
            probes,
            answered,
            is_crowded_out,
            inbox: (link.inbox == InboxState::Open).then_some(Inbox { rail, epoch }),
            seen: link.ledger.seen(),
            rails: Default::default(),
        });
        for (index, rail) in link.rails.iter().enumerate() {
            status.rails[index] = rail.standing.status(link.watch.rails[index].arrived());
        }
        self.tell(key, &LineMessage::Status(status));
    }

    pub(super) fn on_status(
        &mut self,
        key: Key,
        status: &Status,
        events: &mut Emitter,
    ) -> Result<(), Cause> {
        let link = &mut self.links[key];
        link.has_changed |= link.watch.on_probes(status.probes);
        if link.is_up() {
            events.advance();
            self.take_status(key, status, events)?;
        }
        self.send_status(key);
        Ok(())
    }

    fn take_status(
        &mut self,
        key: Key,
        status: &Status,
        events: &mut Emitter,
    ) -> Result<(), Cause> {
        let is_crowded_out = status.is_crowded_out || self.is_crowded_out(key);
        let link = &mut self.links[key];
        for (index, (rail, theirs)) in link.rails.iter_mut().zip(&status.rails).enumerate() {
            rail.standing.hear(theirs).map_err(Cause::protocol)?;
            if theirs.epoch == rail.standing.epoch() {
                link.watch.rails[index].confirm(theirs.arrived);
            }
        }
        let most = match is_crowded_out {
            true => Duration::ZERO,
            false => max_watched(link.fails_over, self.config.timeout),
        };
        if let Some(watched) = link.watch.on_answer(status.answered, self.now, most) {
            self.judge(key, watched);
        }
        if !(self.links[key].fails_over && self.links[key].is_up()) {
            return Ok(());
        }
        self.tend(key, events);
        let link = &mut self.links[key];
        (link.ledger).confirm(status.seen.awaited, |packet| self.pool.put(packet));
        if let Some(inbox) = status.inbox.filter(|&inbox| inbox != link.home) {
            if inbox.rail >= link.rail_count() {
                return Err(Cause::protocol("its inbox is on no rail"));
            }
            let left = std::mem::replace(&mut link.home, inbox).rail;
            let bytes = link.ledger.rewind(status.seen);
            self.report_resent(key, left, bytes, events);
        }
        self.list(key);
        Ok(())
    }

    /// Gives up what has stood still for too long, the peer having answered a probe.
    fn judge(&mut self, key: Key, watched: Duration) {
        for rail in 0..self.links[key].rail_count() {
            self.links[key]
                .rail_mut(rail)
                .standing
                .watch(watched, self.now);
            let link = &self.links[key];
            let is_in_use = link.rail(rail).standing.is_in_use();
            let stuck_for = link.watch.rails[usize::from(rail)].stuck_for(is_in_use);
            let Some(patience) = (!stuck_for.is_zero())
                .then(|| self.patience(key, rail))
                .filter(|&patience| stuck_for >= patience)
            else {
                continue;
            };
            let cause = self.cause_of_silence(key, rail, patience);
            match link.fails_over {
                true => self.leave_failed(key, rail, cause),
                false => return self.give_up_link(key, cause),
            }
        }
        let (link, timeout) = (&mut self.links[key], self.config.timeout);
        let is_cut_off = link.fails_over && link.is_cut_off();
        if link.watch.count_outage(is_cut_off, watched) >= timeout {
            let mut cause = self.last_cause(key);
            cause.detail = format!("no rail has been left for {timeout:?}: {}", cause.detail);
            self.give_up_link(key, cause);
        }
    }

    fn patience(&self, key: Key, rail: u8) -> Duration {
        let (link, is_shared) = (&self.links[key], !self.caps.port_per_peer);
        // A renewal would end each link of the endpoint that does not fail over.
        let would_end = |it: &Link| !it.fails_over && it.is_up() && rail < it.rail_count();
        let traffic = &link.watch.rails[usize::from(rail)];
        let patience = match traffic.silence() {
            _ if !link.fails_over => Duration::MAX,
            _ if is_shared && self.links.iter().any(|(_, it)| would_end(it)) => Duration::MAX,
            Silence::FromTheStart => FIRST_PATIENCE[usize::from(is_shared)],
            Silence::AtFirstLarge | Silence::Later => PATIENCE,
        };
        // Leaving the last rail gains nothing if it is only slow, so that gets ever longer.
        let factor = match link.rails_in_use().without(rail).len() {
            0 => 4 << link.rail(rail).standing.failures().min(8),
            _ => 1,
        };
        patience.saturating_mul(factor).min(self.config.timeout)
    }

    /// Takes every step that a link's rails are ready for.
    fn tend(&mut self, key: Key, events: &mut Emitter) {
        if !self.links[key].fails_over {
            return;
        }
        // The first rail of a port of the link's own is where packets cross no thread.
        let (link, now) = (&mut self.links[key], self.now);
        let is_back = link.rail(0).standing.in_use_for(now) >= Some(RETURN_AFTER);
        if self.caps.port_per_peer && link.inbox_rail != 0 && is_back {
            link.has_changed |= link.rail_mut(link.inbox_rail).standing.leave(None, now);
        }
        for rail in 0..self.links[key].rail_count() {
            while let Some(step) = self.next_step(key, rail, events) {
                self.links[key].has_changed |= step != Step::Try;
                self.take_step(key, rail, step, events);
                self.report(key, events);
            }
        }
        if self.links[key].inbox == InboxState::Homeless {
            self.move_inbox(key);
        }
        if self.links[key].inbox == InboxState::Stocking {
            match self.restock(key) {
                Ok(false) => {}
                Ok(true) => {
                    let link = &mut self.links[key];
                    (link.inbox, link.has_changed) = (InboxState::Open, true);
                }
                Err(cause) => self.fail_rail(key, cause),
            }
        }
    }

    fn next_step(&mut self, key: Key, rail: u8, events: &mut Emitter) -> Option<Step> {
        if self.links[key].rail(rail).standing.is_leaving() {
            self.post_pieces(key, rail, events);
        }
        let facts = Facts {
            is_ready: self.endpoint(key, rail)?.is_ready(),
            is_drained: self.links[key].watch.rails[usize::from(rail)].is_drained(),
            needs_renewal: self.caps.port_per_peer
                || self.links[key].rail(rail).silent_epochs >= MAX_SILENT_EPOCHS,
        };
        self.links[key]
            .rail_mut(rail)
            .standing
            .step(facts, self.now)
    }

    fn take_step(&mut self, key: Key, rail: u8, step: Step, events: &mut Emitter) {
        let (link, now) = (&mut self.links[key], self.now);
        match step {
            Step::Tell => {}
            Step::Renew => self.ports[link.port].endpoints[usize::from(rail)].ask_for_renewal(now),
            Step::End { epoch, fence } => {
                link.watch.rails[usize::from(rail)].begin_epoch();
                link.rail_mut(rail).silent_epochs += 1;
                if link.inbox_rail == rail {
                    link.inbox = InboxState::Homeless;
                }
                self.forget_rail(key, rail, epoch);
                fence.inspect(|&took| self.report_fenced(key, rail, took, events));
            }
            Step::Offer => {
                let address = self.address(self.links[key].port, rail);
                self.links[key].rail_mut(rail).standing.offer(address);
            }
            Step::Meet => {
                let address = link.rail(rail).standing.their_address().clone();
                if let Err(cause) = self.meet(key, rail, &address) {
                    let fault = Fault::Fabric;
                    self.leave_failed(key, rail, Cause { fault, ..cause });
                }
            }
            Step::Try => {
                if let Err(refusal) = self.write_trial(key, rail) {
                    tracing::trace!("rail {rail} takes no trial: {refusal:?}");
                    let standing = &mut self.links[key].rail_mut(rail).standing;
                    let has_landed = (refusal != Refusal::Busy).then_some(false);
                    standing.on_trial(standing.epoch(), has_landed, now);
                }
            }
            Step::Use => {
                link.rail_mut(rail).cause = None;
                link.lines.hurry();
                for write in self.writes.select(|write| write.link == key) {
                    self.place_segments(write);
                }
                self.list(key);
            }
        }
    }

    /// Writes a whole packet to the peer's scratch memory, which completes only by landing.
    fn write_trial(&mut self, key: Key, rail: u8) -> Result<(), Refusal> {
        let link = &mut self.links[key];
        // Trials to a dead NIC must not fill a queue that other links share.
        let route = link
            .rail(rail)
            .route()
            .filter(|_| !link.rail(rail).has_trial);
        let (Some(peer), Some(route)) = (&link.peer, route) else {
            return Err(Refusal::Busy);
        };
        let (len, [address, key_on_rail]) = (
            peer.packet_size.min(SCRATCH_SIZE),
            peer.scratch[usize::from(rail)],
        );
        let target = Remote {
            address,
            key: key_on_rail,
        };
        let mut packet = self.pool.take(&mut *self.fabric)?;
        // It may hold what was meant for another peer.
        packet[..len].fill(0);
        let op = self.ops.insert(Op::Trial {
            link: key,
            rail,
            epoch: link.rail(rail).standing.epoch(),
        });
        let posted = (self.fabric).post_place(route, packet, 0..len, target, op.bits());
        link.rail_mut(rail).has_trial = posted.is_ok();
        posted.map_err(|(refusal, packet)| {
            self.ops.remove(op);
            self.pool.put(packet);
            refusal
        })
    }

    pub(super) fn on_trial_done(&mut self, key: Key, rail: u8, epoch: u32, has_landed: bool) {
        let Some(link) = self.links.get_mut(key) else {
            return;
        };
        let own = link.rail_mut(rail);
        (own.has_trial, own.silent_epochs) = (false, 0);
        own.standing.on_trial(epoch, Some(has_landed), self.now);
        if has_landed {
            link.watch.rails[usize::from(rail)].deliver();
            link.has_changed = true;
        }
    }
}
