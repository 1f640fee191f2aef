//! LEB128 numbers, as dumps and traces hold them: seven bits a byte, lowest first.

/// Appends a number.
#[inline]
pub fn put(bytes: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

/// Reads a number from a source of bytes, unless it is cut or too long.
#[inline]
pub fn read(mut next: impl FnMut() -> Option<u8>) -> Option<u64> {
    let (mut value, mut shift) = (0, 0);
    while shift < u64::BITS {
        let byte = next()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
        shift += 7;
    }
    None
}

/// Takes a number off the front of `bytes`.
#[inline]
pub fn take(bytes: &mut &[u8]) -> Option<u64> {
    read(|| bytes.split_off_first().copied())
}

/// Writes the step from `last` to `value`, short in either direction, and moves `last` there.
#[inline]
pub fn put_step(bytes: &mut Vec<u8>, last: &mut u64, value: u64) {
    let step = value.wrapping_sub(*last) as i64;
    put(bytes, (step << 1 ^ step >> 63) as u64);
    *last = value;
}

/// Moves `last` by what [`put_step`] wrote.
#[inline]
pub fn take_step(bytes: &mut &[u8], last: &mut u64) -> Option<()> {
    let zigzag = take(bytes)?;
    *last = last.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg());
    Some(())
}
