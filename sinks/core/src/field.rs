//! The types that an event's fields may have, and their encoding as 64-bit words.
//!
//! Queues, recorder files and the C interface all use this one encoding: a word per number, and
//! NUL-padded little-endian words for text.

use std::fmt;

use crate::schema::{FieldType, Value};

pub(crate) trait Field: Copy {
    const TYPE: FieldType;
    const WORDS: usize = 1;

    /// Fills the first `WORDS` words.
    fn encode(&self, words: &mut [u64]);
    /// Reads up to `WORDS` words. Missing ones count as zero, so fields can be appended.
    fn decode(words: &[u64]) -> Self;
    fn value(&self) -> Value<'_>;
}

pub(crate) fn first(words: &[u64]) -> u64 {
    words.first().copied().unwrap_or(0)
}

macro_rules! numbers {
    ($($ty:ty: $class:ident),+) => {$(
        impl Field for $ty {
            const TYPE: FieldType = FieldType::$class;

            #[inline]
            fn encode(&self, words: &mut [u64]) {
                words[0] = *self as u64;
            }

            fn decode(words: &[u64]) -> Self {
                first(words) as Self
            }

            fn value(&self) -> Value<'_> {
                Value::$class((*self).into())
            }
        }
    )+};
}

numbers!(u8: Unsigned, u32: Unsigned, u64: Unsigned, i32: Signed, i64: Signed);

impl Field for bool {
    const TYPE: FieldType = FieldType::Flag;

    #[inline]
    fn encode(&self, words: &mut [u64]) {
        words[0] = u64::from(*self);
    }

    fn decode(words: &[u64]) -> Self {
        first(words) != 0
    }

    fn value(&self) -> Value<'_> {
        Value::Flag(*self)
    }
}

/// UTF-8 text held inline: fewer than `N` bytes, then NULs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    /// Copies as much of `text` as fits.
    pub fn new(text: &str) -> Self {
        Self::from_bytes(text.as_bytes())
    }

    /// Copies as much of `bytes` as fits, up to the first NUL or byte that is not UTF-8.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let fitting = bytes[..bytes.len().min(N - 1)]
            .split(|&byte| byte == 0)
            .next();
        let valid = fitting
            .and_then(|bytes| bytes.utf8_chunks().next())
            .map_or("", |c| c.valid());
        let mut text = [0; N];
        text[..valid.len()].copy_from_slice(valid.as_bytes());
        Self(text)
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        let len = self.0.iter().position(|&byte| byte == 0).unwrap_or(N);
        std::str::from_utf8(&self.0[..len]).unwrap_or_default()
    }
}

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> From<&str> for Text<N> {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl<const N: usize> fmt::Debug for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

impl<const N: usize> Field for Text<N> {
    const TYPE: FieldType = FieldType::Text(N);
    const WORDS: usize = {
        assert!(N > 0 && N.is_multiple_of(8));
        N / 8
    };

    #[inline]
    fn encode(&self, words: &mut [u64]) {
        for (word, bytes) in words.iter_mut().zip(self.0.as_chunks().0) {
            *word = u64::from_le_bytes(*bytes);
        }
    }

    fn decode(words: &[u64]) -> Self {
        let mut text = [0; N];
        for (bytes, word) in text.as_chunks_mut().0.iter_mut().zip(words) {
            *bytes = word.to_le_bytes();
        }
        Self::from_bytes(&text)
    }

    fn value(&self) -> Value<'_> {
        Value::Text(self.as_str())
    }
}
