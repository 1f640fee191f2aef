//! Registration keys, for providers that leave the choice to us.

use std::hash::{BuildHasher, RandomState};

use libfabric_sys as sys;

/// Gives each key once, in an order that cannot be told from earlier keys, so that a late or
/// wrong write never finds a newer registration. It is a counter through a keyed Feistel network.
#[derive(Debug)]
pub(super) struct Keys {
    secret: RandomState,
    half_bits: u32,
    issued: u128,
}

impl Keys {
    /// Keys that fit in `bytes`.
    pub(super) fn new(bytes: usize) -> Self {
        Self {
            secret: RandomState::new(),
            half_bits: 4 * bytes.clamp(1, 8) as u32,
            issued: 0,
        }
    }

    fn permute(&self, count: u64) -> u64 {
        let mask = (1 << self.half_bits) - 1;
        let (left, right) = (0..4u8)
            .fold((count >> self.half_bits, count & mask), |(l, r), round| {
                (r, l ^ (self.secret.hash_one((round, r)) & mask))
            });
        left << self.half_bits | right
    }
}

impl Iterator for Keys {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        while self.issued >> (2 * self.half_bits) == 0 {
            let key = self.permute(self.issued as u64);
            self.issued += 1;
            if key != sys::FI_KEY_NOTAVAIL {
                return Some(key);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_that_fits_is_given_once() {
        let mut keys: Vec<_> = Keys::new(2).collect();
        keys.sort_unstable();
        assert!(keys.into_iter().eq(0..1 << 16));
    }

    #[test]
    fn keys_are_not_neighbours() {
        let keys: Vec<_> = Keys::new(8).take(100).collect();
        assert!(keys.windows(2).all(|pair| pair[0].abs_diff(pair[1]) > 1000));
    }
}
