//! Message numbers, which both ends of a connection work out alone.
//!
//! NCCL matches first in, first out, and a tag selects a buffer within the oldest grouped receive
//! that still has one. That pairs the n-th send of a tag with the n-th buffer of that tag. So a
//! message is named by its tag and ordinal, and matching is equality, in any order of arrival.

use rustc_hash::FxHashMap;

use crate::Error;

const ORDINAL_BITS: u32 = 40;
const ORDINAL_MASK: u64 = (1 << ORDINAL_BITS) - 1;

/// A message's number on its connection: the low 24 bits of its tag, then its ordinal.
pub(crate) type Msg = u64;

#[derive(Debug)]
struct TagCounter {
    tag: i32,
    next: u64,
}

/// Counts the messages of each tag at one end of a connection.
#[derive(Debug)]
pub(crate) struct Names {
    /// Most connections have one tag, which then needs no hashing.
    usual: Option<(u32, TagCounter)>,
    others: FxHashMap<u32, TagCounter>,
    first: u64,
}

impl Names {
    pub(crate) fn new(first_ordinal: u64) -> Self {
        Self {
            usual: None,
            others: FxHashMap::default(),
            first: first_ordinal,
        }
    }

    /// Makes sure that `tag` can be told from the connection's others.
    #[inline]
    pub(crate) fn admit(&mut self, tag: i32) -> Result<(), Error> {
        self.counter(tag).map(drop)
    }

    /// The number of the next message with this tag.
    #[inline]
    pub(crate) fn next(&mut self, tag: i32) -> Result<Msg, Error> {
        let counter = self.counter(tag)?;
        let ordinal = counter.next & ORDINAL_MASK;
        counter.next += 1;
        Ok((tag as u64) << ORDINAL_BITS | ordinal)
    }

    /// Whether [`Names::next`] has given this number.
    pub(crate) fn is_used(&self, msg: Msg) -> bool {
        let low_bits = (msg >> ORDINAL_BITS) as u32;
        let counter = match &self.usual {
            Some((usual, counter)) if *usual == low_bits => Some(counter),
            _ => self.others.get(&low_bits),
        };
        counter.is_some_and(|counter| {
            let behind = counter.next.wrapping_sub(msg) & ORDINAL_MASK;
            (1..ORDINAL_MASK / 2).contains(&behind)
        })
    }

    #[inline]
    fn counter(&mut self, tag: i32) -> Result<&mut TagCounter, Error> {
        let low_bits = ((tag as u64) << ORDINAL_BITS >> ORDINAL_BITS) as u32;
        let next = self.first;
        let counter = match self
            .usual
            .get_or_insert((low_bits, TagCounter { tag, next }))
        {
            (usual, counter) if *usual == low_bits => counter,
            _ => other_counter(&mut self.others, low_bits, TagCounter { tag, next }),
        };
        if counter.tag != tag {
            return Err(too_alike(counter.tag, tag));
        }
        Ok(counter)
    }
}

#[inline(never)]
fn other_counter(
    counters: &mut FxHashMap<u32, TagCounter>,
    low_bits: u32,
    new: TagCounter,
) -> &mut TagCounter {
    counters.entry(low_bits).or_insert(new)
}

#[cold]
fn too_alike(known: i32, new: i32) -> Error {
    Error::invalid(format_args!(
        "tags {known} and {new} on one connection do not differ in their low 24 bits"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_count_per_tag_and_survive_the_wrap() {
        let mut names = Names::new(ORDINAL_MASK);
        assert_eq!(names.next(3), Ok(3 << 40 | ORDINAL_MASK));
        assert!(!names.is_used(3 << 40));
        assert_eq!(names.next(3), Ok(3 << 40));
        assert_eq!(names.next(-1), Ok(u64::MAX));
        assert!(names.is_used(3 << 40 | ORDINAL_MASK) && names.is_used(3 << 40));
        assert!(!names.is_used(3 << 40 | 1) && !names.is_used(4 << 40));
    }

    #[test]
    fn tags_that_would_share_numbers_are_refused() {
        let mut names = Names::new(0);
        assert_eq!(names.admit(5), Ok(()));
        assert!(
            names
                .admit(5 + (1 << 24))
                .unwrap_err()
                .to_string()
                .contains("low 24 bits")
        );
    }
}
