//! The little of protobuf's wire format that traces need.
//!
//! The SDK's own message writer allocates for each nested message, and an event has several.

use fabtrace_records::varint;

const VARINT: u32 = 0;
const FIXED64: u32 = 1;
const DELIMITED: u32 = 2;

/// `Trace.packet`, the one field of a trace.
pub(crate) const PACKET: u32 = 1;

/// Appends protobuf fields.
pub(crate) trait Put {
    fn varint(&mut self, value: u64);
    fn number(&mut self, field: u32, value: u64);
    fn fixed(&mut self, field: u32, value: u64);
    fn bytes(&mut self, field: u32, value: &[u8]);
    fn message(&mut self, field: u32, body: impl FnOnce(&mut Self));
}

impl Put for Vec<u8> {
    #[inline]
    fn varint(&mut self, value: u64) {
        varint::put(self, value);
    }

    #[inline]
    fn number(&mut self, field: u32, value: u64) {
        self.varint((field << 3 | VARINT).into());
        self.varint(value);
    }

    #[inline]
    fn fixed(&mut self, field: u32, value: u64) {
        self.varint((field << 3 | FIXED64).into());
        self.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    fn bytes(&mut self, field: u32, value: &[u8]) {
        self.varint(delimited(field));
        self.varint(value.len() as u64);
        self.extend_from_slice(value);
    }

    #[inline]
    fn message(&mut self, field: u32, body: impl FnOnce(&mut Self)) {
        self.varint(delimited(field));
        self.push(0);
        let start = self.len();
        body(self);
        let len = self.len() - start;
        if len < 0x80 {
            self[start - 1] = len as u8;
        } else {
            // The length needs more than the byte that was kept for it.
            self[start - 1] = len as u8 | 0x80;
            self.varint(len as u64 >> 7);
            let extra = self.len() - start - len;
            self[start..].rotate_right(extra);
        }
    }
}

/// The tag of a string or nested message.
pub(crate) const fn delimited(field: u32) -> u64 {
    (field << 3 | DELIMITED) as u64
}

/// Takes a length, and that many bytes, off the front of `bytes`.
pub(crate) fn take_bytes<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = usize::try_from(varint::take(bytes)?).ok()?;
    bytes.split_off(..len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nested_message_of_any_length_reads_back() {
        for len in [0, 1, 127, 128, 129, 16_383, 16_384, 70_000] {
            let body: Vec<u8> = (0..len).map(|at| at as u8).collect();
            let mut out = vec![7];
            out.message(300, |out| out.extend_from_slice(&body));
            let mut rest = &out[1..];
            assert_eq!(varint::take(&mut rest), Some(delimited(300)));
            assert_eq!(take_bytes(&mut rest), Some(&body[..]));
            assert!(rest.is_empty());
        }
    }
}
