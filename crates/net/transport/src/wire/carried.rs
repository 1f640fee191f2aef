//! What a connection has carried, from which its receiver knows when nothing more can land.

use fabtrace_fabric::MAX_RAILS;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Some *parts* of a written message: immediates and notices, or writes that failed and so may yet
/// land.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Parts {
    /// The rail of their segment. An empty message has none.
    pub rail: Option<u8>,
    /// That rail's epoch.
    pub epoch: u32,
    /// How many they are.
    pub count: u8,
}

/// One end's count. Only a rail's latest epoch matters, since nothing of an earlier one can land.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Carried {
    /// Eager and empty messages, which always arrive.
    unwritten: u64,
    parts: [u64; MAX_RAILS],
    epochs: [u32; MAX_RAILS],
}

impl Carried {
    /// Counts an eager message.
    #[inline]
    pub fn add_eager(&mut self) {
        self.unwritten += 1;
    }

    /// Counts parts. With none, it notes that their epoch has begun.
    #[inline]
    pub fn add(&mut self, parts: Parts) {
        let Some(rail) = parts.rail.map(usize::from) else {
            return self.unwritten += u64::from(parts.count);
        };
        if parts.epoch > self.epochs[rail] {
            (self.epochs[rail], self.parts[rail]) = (parts.epoch, 0);
        }
        if parts.epoch == self.epochs[rail] {
            self.parts[rail] += u64::from(parts.count);
        }
    }

    /// Whether all that was `sent` is among this, or can no longer arrive.
    pub fn covers(&self, sent: &Self) -> bool {
        let of = |it: &Self, rail: usize| (it.epochs[rail], it.parts[rail]);
        let is_covered = |rail| of(sent, rail).1 == 0 || of(self, rail) >= of(sent, rail);
        self.unwritten >= sent.unwritten && (0..MAX_RAILS).all(is_covered)
    }
}
