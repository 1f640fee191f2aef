//! Cuts a message into segments, one per rail.

use std::ops::Range;

use crate::MAX_MESSAGE;
use crate::wire::Immediate;

/// LL128 needs each aligned 128 bytes to travel together.
const ALIGNMENT: usize = 128;

/// The byte ranges of a message's segments. All but the last have one length, which fits an
/// immediate. An empty message has no segments.
#[inline]
pub(super) fn segments(
    size: usize,
    rails: usize,
    min_stripe: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> {
    let count = (size / min_stripe.max(1)).clamp(1, rails);
    let stripe = fit(size.div_ceil(count));
    (0..size)
        .step_by(stripe.max(1))
        .map(move |start| start..size.min(start + stripe))
}

/// The length nearest above `len` that a segment other than the last can have.
pub(super) fn fit(len: usize) -> usize {
    Immediate::round_up(len.next_multiple_of(ALIGNMENT))
}

/// The most that one write may carry, where the fabric's limit is `max_write`.
pub(super) fn piece_size(max_write: usize) -> usize {
    max_write.min(MAX_MESSAGE) / ALIGNMENT * ALIGNMENT
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn segments_tile_the_message(
            bits in 0..=30_u32, noise: u32, rails in 1..=4_usize, min_stripe in 128..1_usize << 18,
        ) {
            let size = noise as usize % ((1 << bits) + 1);
            let all: Vec<_> = segments(size, rails, min_stripe).collect();
            prop_assert!(all.len() <= rails);
            let mut end = 0;
            for range in &all {
                prop_assert!(range.start == end && range.start % 128 == 0 && !range.is_empty());
                end = range.end;
                if end < size {
                    prop_assert!(range.len() >= min_stripe);
                    prop_assert_eq!(Immediate::round_up(range.len()), range.len());
                }
            }
            prop_assert_eq!(end, size);
        }
    }

    #[test]
    fn a_large_message_is_shared_evenly() {
        let lens: Vec<_> = segments(1 << 20, 4, 128 << 10)
            .map(|range| range.len())
            .collect();
        assert_eq!(lens, [256 << 10; 4]);
    }
}
