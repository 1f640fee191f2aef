//! Sets of event kinds.

use crate::Kind;

/// The events that a sink wants. An event that no sink wants is never built.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Interest(u64);

impl Interest {
    /// No event.
    pub const NONE: Self = Self(0);
    /// Every event.
    pub const ALL: Self = Self(u64::MAX);

    /// Exactly these kinds.
    pub const fn of(mut kinds: &[Kind]) -> Self {
        let mut bits = 0;
        while let [kind, rest @ ..] = kinds {
            bits |= 1 << *kind as u32;
            kinds = rest;
        }
        Self(bits)
    }

    /// Whether `kind` is in the set.
    #[inline]
    pub const fn contains(self, kind: Kind) -> bool {
        self.0 & (1 << kind as u32) != 0
    }

    /// The kinds in either set.
    #[must_use]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The kinds in this set and not in `other`.
    #[must_use]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The set as a mask, with each kind's number as its bit.
    #[doc(hidden)]
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`Interest::bits`].
    #[doc(hidden)]
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

// Fails to compile once a kind's number no longer fits the mask.
const _: Interest = Interest::of(Kind::ALL);
