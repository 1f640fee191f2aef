//! Lets a small message wait for another to share its packet.
//!
//! A small all-reduce has more steps than data, so NCCL sends empty messages between the full ones.
//! Over sockets each costs a packet, and often an acknowledgement just when the peer has data to
//! send. Nothing says whether another message will follow, so the link keeps a budget, and waits
//! for as long as that pays.

/// How many polls a message waits. Nobody needs an empty one soon, so it can wait for a round trip.
/// A full one waits only for what the GPU has already made.
const EMPTY_POLLS: u8 = 64;
const FULL_POLLS: u8 = 8;

/// What a wait in vain costs, what a shared packet earns, and what a message earns by not waiting.
/// So a link waits in vain at most once for 8 packets that it saves, or for 512 that it does not.
const MISS_COST: u16 = 512;
const HIT_REWARD: u16 = 64;
const SKIP_REWARD: u16 = 1;
const MAX_BUDGET: u16 = 4 * MISS_COST;

#[derive(Debug)]
pub(super) struct Linger {
    is_allowed: bool,
    /// For full messages, and for empty ones.
    budget: [u16; 2],
    is_empty: bool,
    polls_left: u8,
}

impl Linger {
    pub(super) fn new() -> Self {
        Self {
            is_allowed: false,
            budget: [MAX_BUDGET; 2],
            is_empty: false,
            polls_left: 0,
        }
    }

    #[inline]
    pub(super) fn allow(&mut self, is_allowed: bool) {
        self.is_allowed = is_allowed;
    }

    /// Takes note that a message of `len` bytes has begun a packet.
    #[inline]
    pub(super) fn begin(&mut self, len: usize) {
        if !self.is_allowed {
            return;
        }
        self.is_empty = len == 0;
        let budget = &mut self.budget[usize::from(self.is_empty)];
        if *budget < MISS_COST {
            *budget += SKIP_REWARD;
        } else {
            self.polls_left = if self.is_empty {
                EMPTY_POLLS
            } else {
                FULL_POLLS
            };
        }
    }

    /// Counts one chance to post the packet, and says whether to pass it up.
    #[inline]
    pub(super) fn holds(&mut self, is_alone: impl FnOnce() -> bool) -> bool {
        if self.polls_left == 0 {
            return false;
        }
        match (is_alone(), self.polls_left) {
            (true, 1) => self.give_up(),
            (true, _) => self.polls_left -= 1,
            (false, _) => self.end_wait(|budget| MAX_BUDGET.min(budget + HIT_REWARD)),
        }
        self.polls_left > 0
    }

    /// Ends a wait, if there is one, as one in vain.
    pub(super) fn give_up(&mut self) {
        self.end_wait(|budget| budget.saturating_sub(MISS_COST));
    }

    fn end_wait(&mut self, outcome: impl FnOnce(u16) -> u16) {
        if std::mem::take(&mut self.polls_left) > 0 {
            let budget = &mut self.budget[usize::from(self.is_empty)];
            *budget = outcome(*budget);
        }
    }
}
