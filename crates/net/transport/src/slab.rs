//! Storage addressed by checked integers.
//!
//! Keys go to C and over the wire, so a lookup must survive any value. The `slotmap` crate would
//! do, but its keys need 64 bits and its generations cannot be seeded.

use std::ops::{Index, IndexMut};

const FIELD_BITS: u32 = 24;
const FIELD_MASK: u32 = (1 << FIELD_BITS) - 1;

/// The name of something in an engine. It stops working when that thing ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u64);

impl Key {
    /// How many low bits of [`Key::bits`] are used.
    pub const BITS: u32 = 2 * FIELD_BITS;

    /// The key as an integer.
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// Any integer as a key, which names nothing unless [`Key::bits`] gave it.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub(crate) const fn index(self) -> usize {
        (self.0 as u32 & FIELD_MASK) as usize
    }

    /// Its low 16 bits of index, under as many of generation.
    pub(crate) const fn short(self) -> u32 {
        ((self.0 >> FIELD_BITS) as u32) << u16::BITS | self.0 as u16 as u32
    }

    const fn new(index: usize, generation: u32) -> Self {
        Self(((generation & FIELD_MASK) as u64) << FIELD_BITS | index as u64)
    }

    const fn successor(self) -> Self {
        Self::new(self.index(), (self.0 >> FIELD_BITS) as u32 + 1)
    }
}

#[derive(Debug)]
struct Entry<T> {
    /// The key of the value, or of the next one.
    key: Key,
    value: Option<T>,
}

#[derive(Debug)]
pub(crate) struct Slab<T> {
    entries: Vec<Entry<T>>,
    free: Vec<u32>,
    first_generation: u32,
}

impl<T> Slab<T> {
    /// With a random seed, the keys of other slabs are unlikely to name anything here.
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            entries: Vec::new(),
            free: Vec::new(),
            first_generation: seed as u32,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// One more than the highest index.
    pub(crate) fn end(&self) -> usize {
        self.entries.len()
    }

    /// Indices stay below the most values that were ever held at once.
    #[inline(always)]
    pub(crate) fn insert(&mut self, value: T) -> Key {
        let index = self
            .free
            .pop()
            .map_or_else(|| self.grow(), |index| index as usize);
        let entry = &mut self.entries[index];
        entry.value = Some(value);
        entry.key
    }

    #[cold]
    fn grow(&mut self) -> usize {
        let index = self.entries.len();
        assert!(
            index <= FIELD_MASK as usize,
            "the engine's limits keep every slab smaller"
        );
        self.entries.push(Entry {
            key: Key::new(index, self.first_generation),
            value: None,
        });
        self.free.reserve(self.entries.len());
        index
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, key: Key) -> Option<T> {
        let entry = self
            .entries
            .get_mut(key.index())
            .filter(|entry| entry.key == key)?;
        let value = entry.value.take()?;
        entry.key = key.successor();
        self.free.push(key.index() as u32);
        Some(value)
    }

    #[inline(always)]
    pub(crate) fn get(&self, key: Key) -> Option<&T> {
        self.entries
            .get(key.index())
            .filter(|entry| entry.key == key)?
            .value
            .as_ref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        self.entries
            .get_mut(key.index())
            .filter(|entry| entry.key == key)?
            .value
            .as_mut()
    }

    /// The key of the value at `index`, if there is one.
    pub(crate) fn key_at(&self, index: usize) -> Option<Key> {
        self.entries
            .get(index)
            .filter(|entry| entry.value.is_some())
            .map(|entry| entry.key)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.entries
            .iter()
            .filter_map(|entry| Some((entry.key, entry.value.as_ref()?)))
    }

    /// The keys of the values that pass `test`, detached so that the slab can be changed.
    pub(crate) fn select(&self, test: impl Fn(&T) -> bool) -> Vec<Key> {
        self.iter()
            .filter(|(_, value)| test(value))
            .map(|(key, _)| key)
            .collect()
    }

    pub(crate) fn remove_where(&mut self, test: impl Fn(&T) -> bool) {
        for key in self.select(test) {
            self.remove(key);
        }
    }
}

/// Only for keys that the engine itself keeps alive; any other goes through `get`.
impl<T> Index<Key> for Slab<T> {
    type Output = T;

    #[inline(always)]
    #[track_caller]
    fn index(&self, key: Key) -> &T {
        self.get(key).expect("the key is live")
    }
}

impl<T> IndexMut<Key> for Slab<T> {
    #[inline(always)]
    #[track_caller]
    fn index_mut(&mut self, key: Key) -> &mut T {
        self.get_mut(key).expect("the key is live")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_dies_with_its_value_even_as_the_generation_wraps() {
        let mut slab = Slab::new(u64::from(FIELD_MASK) - 1);
        let mut dead = Vec::new();
        for round in 0..4 {
            let key = slab.insert(round);
            assert!(key.bits() < 1 << Key::BITS);
            assert!(dead.iter().all(|&old| slab.get(old).is_none()));
            assert_eq!(slab.remove(key), Some(round));
            assert_eq!(slab.remove(key), None);
            dead.push(key);
        }
        assert_eq!(slab.get(Key::from_bits(u64::MAX)), None);
    }
}
