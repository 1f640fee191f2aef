//! A map from ends of connections that remembers its last answer.

use fabtrace_sink::event::Direction;
use rustc_hash::FxHashMap;

/// Both ends of a connection may be in one source.
pub(super) type End = (u64, Direction);

/// Adjacent events are mostly about one connection, so most look-ups need no hashing.
#[derive(Debug)]
pub(super) struct Ends<T> {
    entries: Vec<(End, T)>,
    places: FxHashMap<End, usize>,
    last: usize,
}

impl<T> Ends<T> {
    pub(super) fn new() -> Self {
        Self {
            entries: Vec::new(),
            places: FxHashMap::default(),
            last: 0,
        }
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, end: End) -> Option<&mut T> {
        if self.entries.get(self.last)?.0 != end {
            self.last = *self.places.get(&end)?;
        }
        Some(&mut self.entries.get_mut(self.last)?.1)
    }

    pub(super) fn insert_if_new(&mut self, end: End, new: impl FnOnce() -> T) {
        self.places.entry(end).or_insert_with(|| {
            self.entries.push((end, new()));
            self.entries.len() - 1
        });
    }

    pub(super) fn remove(&mut self, end: End) -> Option<T> {
        let place = self.places.remove(&end)?;
        let (_, removed) = self.entries.swap_remove(place);
        if let Some(&(moved, _)) = self.entries.get(place) {
            self.places.insert(moved, place);
        }
        self.last = 0;
        Some(removed)
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = T> {
        self.places.clear();
        self.last = 0;
        self.entries.drain(..).map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut ends, mut plain) = (Ends::new(), FxHashMap::default());
        for value in 0..5000 {
            let end = (rng.u64(..4), Direction::ALL[rng.usize(1..3)]);
            match rng.u8(..3) {
                0 => {
                    ends.insert_if_new(end, || value);
                    plain.entry(end).or_insert(value);
                }
                1 => assert_eq!(ends.remove(end), plain.remove(&end)),
                _ => assert_eq!(ends.get_mut(end), plain.get_mut(&end)),
            }
        }
    }
}
