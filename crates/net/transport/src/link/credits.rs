//! Flow control for the packets of one link.
//!
//! A credit is a receive that the peer has posted for us. An eager message that arrives before its
//! receive keeps its packet, and so its credit, for as long as it takes. Eager messages therefore
//! leave a reserve alone, and the last credit only goes to a packet that returns some. Protocol
//! frames, which are all the others, always get through, and with them every message.

/// The fewest credits with which those rules leave one for eager messages.
pub(super) const MIN_WINDOW: u16 = 4;
pub(super) const MAX_WINDOW: u16 = 64;

/// How many credits are worth a packet of their own. With fewer than two, such packets would
/// answer each other for ever.
fn batch(window: u16) -> u16 {
    (window / 4).max(2)
}

#[derive(Debug)]
pub(super) struct Credits {
    /// The peer's receives for us: all of them, and those that we may use now.
    their_window: u16,
    available: u16,
    /// Our receives for the peer: all of them, those it has used, and those that are free again.
    window: u16,
    used: u16,
    owed: u16,
}

impl Credits {
    pub(super) fn new(window: u16) -> Self {
        Self {
            their_window: 0,
            available: 0,
            window,
            used: 0,
            owed: 0,
        }
    }

    pub(super) fn window(&self) -> u16 {
        self.window
    }

    /// Takes the window of the peer's hello.
    pub(super) fn open(&mut self, their_window: u16) {
        (self.their_window, self.available) = (their_window, their_window);
    }

    pub(super) fn allow_eager(&self) -> bool {
        self.available > batch(self.their_window) + 1
    }

    pub(super) fn allow_protocol(&self) -> bool {
        self.available > 1 || (self.available == 1 && self.owed > 0)
    }

    pub(super) fn owed(&self) -> u16 {
        self.owed
    }

    /// How many received packets have not been released.
    pub(super) fn held(&self) -> u16 {
        self.used - self.owed
    }

    pub(super) fn are_due(&self) -> bool {
        self.owed >= batch(self.window)
    }

    /// Accounts for a posted packet that returned all that was owed.
    pub(super) fn sent(&mut self) {
        self.available -= 1;
        self.used -= std::mem::take(&mut self.owed);
    }

    /// Accounts for a packet that arrived, unless the peer had no right to send it.
    pub(super) fn received(&mut self, returned: u16) -> Result<(), &'static str> {
        if self.used == self.window {
            return Err("it sent a packet without a credit");
        }
        if returned > self.their_window - self.available {
            return Err("it returned credits that it was never given");
        }
        self.used += 1;
        self.available += returned;
        Ok(())
    }

    /// Accounts for a received packet that is no longer needed.
    pub(super) fn release(&mut self) {
        self.owed += 1;
    }
}
