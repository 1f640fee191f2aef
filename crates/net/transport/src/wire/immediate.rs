//! The 32 bits that travel with a write.

const MANTISSA_BITS: u32 = 11;
/// Each step of the exponent multiplies the length by 8.
const SHIFT_STEP: u32 = 3;

/// What a segment tells its receiver: 16 bits of landing, 2 of segment count and 14 of length.
///
/// Not every provider reports a write's length, so it is carried here, as a small floating-point
/// number. The few lengths that are not exact in that form follow in a [`Notice`](super::Notice).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Immediate {
    /// The receive buffer, as its control message named it.
    pub landing: u16,
    /// How many segments the message has, 1 to 4.
    pub segments: u8,
    /// This segment's length, unless it is stated separately.
    pub len: Option<u32>,
}

impl Immediate {
    /// The immediate of a segment of `len` bytes, which is not 0.
    pub fn new(landing: u16, segments: u8, len: usize) -> Self {
        Self {
            landing,
            segments,
            len: (Self::round_up(len) == len).then_some(len as u32),
        }
    }

    /// The least length from `len` up that an immediate can carry.
    pub fn round_up(len: usize) -> usize {
        len.next_multiple_of(1 << (exponent(len) * SHIFT_STEP))
    }

    /// The form that is sent.
    pub fn encode(self) -> u32 {
        let len = self.len.map_or(0, |len| {
            let exponent = exponent(len as usize);
            exponent << MANTISSA_BITS | len >> (exponent * SHIFT_STEP)
        });
        u32::from(self.landing) << 16 | u32::from(self.segments - 1) << 14 | len
    }

    /// The inverse of [`Immediate::encode`]. Every value means something.
    pub fn decode(bits: u32) -> Self {
        let (exponent, mantissa) = (bits >> MANTISSA_BITS & 7, bits & ((1 << MANTISSA_BITS) - 1));
        Self {
            landing: (bits >> 16) as u16,
            segments: (bits >> 14 & 3) as u8 + 1,
            len: (mantissa != 0).then(|| mantissa << (exponent * SHIFT_STEP)),
        }
    }
}

fn exponent(len: usize) -> u32 {
    (usize::BITS - len.leading_zeros())
        .saturating_sub(MANTISSA_BITS)
        .div_ceil(SHIFT_STEP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_is_carried_exactly_or_not_at_all() {
        let around =
            |bit: u32| -> [usize; 4] { [(1 << bit) - 1, 1 << bit, (1 << bit) + 1, 3 << (bit - 1)] };
        for len in (1..5000).chain((12..30).flat_map(around)).chain([1 << 30]) {
            for len in [len, Immediate::round_up(len)] {
                let sent = Immediate::new(0xfffe, 4, len);
                assert_eq!(Immediate::decode(sent.encode()), sent);
                assert_eq!(sent.len.is_some(), Immediate::round_up(len) == len);
            }
        }
        assert_eq!(Immediate::new(0, 1, 1 << 30).len, Some(1 << 30));
        assert_eq!(Immediate::new(0, 1, 65537).len, None);
    }
}
