//! Keeps each packet until the peer has it, so that it can go again on another rail.

use std::collections::VecDeque;

use fabtrace_fabric::Packet;

use crate::wire::Seen;

/// How far the newest packet may be ahead of the oldest that is not confirmed.
const SPAN: usize = u128::BITS as usize;

#[derive(Debug)]
struct Kept {
    /// `None` while the fabric has it.
    packet: Option<Packet>,
    len: usize,
    is_due: bool,
}

#[derive(Debug)]
pub(super) struct Ledger {
    /// The number of the first of `kept`.
    oldest: u32,
    kept: VecDeque<Kept>,
    due: usize,
    seen: Seen,
}

impl Ledger {
    /// Both ends number their packets from `first`.
    pub(super) fn new(first: u32) -> Self {
        Self {
            oldest: first,
            kept: VecDeque::new(),
            due: 0,
            seen: Seen {
                awaited: first,
                later: 0,
            },
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    #[inline]
    pub(super) fn has_due(&self) -> bool {
        self.due > 0
    }

    /// The number of the next packet, unless too many are unconfirmed.
    #[inline]
    pub(super) fn next_number(&self) -> Option<u32> {
        (self.kept.len() < SPAN).then(|| self.oldest.wrapping_add(self.kept.len() as u32))
    }

    /// Accounts for a new packet that the fabric has accepted.
    #[inline]
    pub(super) fn sent(&mut self, len: usize) {
        self.kept.push_back(Kept {
            packet: None,
            len,
            is_due: false,
        });
    }

    /// Takes a packet that the fabric is done with, and returns it if it is no longer needed.
    #[inline]
    pub(super) fn keep(&mut self, number: u32, packet: Packet) -> Option<Packet> {
        match self.kept.get_mut(number.wrapping_sub(self.oldest) as usize) {
            Some(kept) => kept.packet.replace(packet),
            None => Some(packet),
        }
    }

    /// Frees the packets before `awaited`, and returns whether that is news.
    #[inline]
    pub(super) fn confirm(&mut self, awaited: u32, mut free: impl FnMut(Packet)) -> bool {
        let count = awaited.wrapping_sub(self.oldest) as usize;
        if !(1..=self.kept.len()).contains(&count) {
            return false;
        }
        for kept in self.kept.drain(..count) {
            self.due -= usize::from(kept.is_due);
            kept.packet.into_iter().for_each(&mut free);
        }
        self.oldest = awaited;
        true
    }

    pub(super) fn clear(&mut self, free: impl FnMut(Packet)) {
        self.confirm(self.oldest.wrapping_add(self.kept.len() as u32), free);
    }

    /// Makes due each packet that the peer has not `seen`, once no more can arrive. Returns their
    /// size.
    pub(super) fn rewind(&mut self, seen: Seen) -> usize {
        for (index, kept) in (0..).zip(&mut self.kept) {
            let ahead = self.oldest.wrapping_add(index).wrapping_sub(seen.awaited);
            kept.is_due = seen.later.checked_shr(ahead).is_some_and(|it| it & 1 == 0);
        }
        let due = self.kept.iter().filter(|kept| kept.is_due);
        self.due = due.clone().count();
        due.map(|kept| kept.len).sum()
    }

    /// Offers `post` the first packet that is due, with its number and length. It gives the packet
    /// back with any error. Returns whether there was one.
    pub(super) fn resend<E>(
        &mut self,
        post: impl FnOnce(u32, Packet, usize) -> Result<(), (E, Packet)>,
    ) -> Result<bool, E> {
        let mut due = (0..).zip(&mut self.kept).filter(|(_, kept)| kept.is_due);
        let Some((index, packet, kept)) =
            due.find_map(|(index, kept)| Some((index, kept.packet.take()?, kept)))
        else {
            return Ok(false);
        };
        if let Err((error, packet)) = post(self.oldest.wrapping_add(index), packet, kept.len) {
            kept.packet = Some(packet);
            return Err(error);
        }
        kept.is_due = false;
        self.due -= 1;
        Ok(true)
    }

    #[inline]
    pub(super) fn seen(&self) -> Seen {
        self.seen
    }

    /// Notes a packet of the peer's, and returns whether it is the first with that number.
    #[inline]
    pub(super) fn receive(&mut self, number: u32) -> Result<bool, &'static str> {
        let Seen { awaited, later } = self.seen;
        let ahead = number.wrapping_sub(awaited);
        let Some(bit) = 1_u128.checked_shl(ahead) else {
            let is_old = ahead.cast_signed() < 0;
            return is_old.then_some(false).ok_or("a packet is too far ahead");
        };
        let whole = (later | bit).trailing_ones();
        self.seen = Seen {
            awaited: awaited.wrapping_add(whole),
            later: (later | bit).unbounded_shr(whole),
        };
        Ok(later & bit == 0)
    }
}

#[cfg(test)]
mod tests {
    use fabtrace_fabric::{Arena, RegionId};

    use super::*;

    #[test]
    fn each_packet_arrives_once_through_losses_and_across_the_wrap() {
        const COUNT: u32 = 2000;
        for seed in 0..50 {
            let (mut rng, first) = (fastrand::Rng::with_seed(seed), u32::MAX - 500);
            let (mut sender, mut receiver) = (Ledger::new(first), Ledger::new(first));
            let mut pool = Arena::new(SPAN, 8).unwrap().into_packets(RegionId(0));
            let (mut wire, mut arrived, mut sent) = (Vec::new(), Vec::new(), 0);
            while sent < COUNT || !sender.is_empty() {
                let mut posted = None;
                match rng.u8(..100) {
                    0 => {
                        wire.clear();
                        sender.rewind(receiver.seen());
                    }
                    1..5 => _ = sender.confirm(receiver.seen().awaited, |it| pool.push(it)),
                    5..40 if !wire.is_empty() => {
                        let number = wire.swap_remove(rng.usize(..wire.len()));
                        assert_eq!(receiver.receive(number), Ok(true));
                        assert_eq!(receiver.receive(number), Ok(false));
                        arrived.push(number.wrapping_sub(first));
                    }
                    _ if sender.has_due() => {
                        let _ = sender.resend(|number, packet, _| match rng.bool() {
                            true => Err(((), packet)),
                            false => {
                                posted = Some((number, packet));
                                Ok(())
                            }
                        });
                    }
                    _ => {
                        if let Some(number) = sender.next_number().filter(|_| sent < COUNT) {
                            sender.sent(8);
                            (posted, sent) = (Some((number, pool.pop().unwrap())), sent + 1);
                        }
                    }
                }
                if let Some((number, packet)) = posted {
                    wire.push(number);
                    pool.extend(sender.keep(number, packet));
                }
            }
            arrived.sort_unstable();
            assert!(arrived.into_iter().eq(0..COUNT) && pool.len() == SPAN);
        }
    }
}
