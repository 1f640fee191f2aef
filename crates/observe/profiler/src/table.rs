//! What is open, by serial number, in bounded memory.

use crate::id::MAX_SERIAL;

const FIRST_SLOTS: usize = 256;

/// Gives each entry a rising serial number, whose low bits are its slot. Numbers whose slot is
/// taken are skipped, so an entry may live for any time, and a stale number finds nothing.
///
/// At most half the slots are in use. They double until `limit` entries fit, and nothing else
/// allocates.
#[derive(Debug)]
pub(crate) struct Table<T> {
    slots: Vec<Option<(u32, T)>>,
    len: usize,
    limit: usize,
    latest: u32,
}

impl<T> Table<T> {
    /// A table whose numbers follow `latest`.
    pub(crate) fn new(limit: usize, latest: u32) -> Self {
        Self {
            slots: empty(FIRST_SLOTS),
            len: 0,
            limit,
            latest,
        }
    }

    pub(crate) fn latest(&self) -> u32 {
        self.latest
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// If the table is full, removes an old entry: one that is not `precious`, if there is one.
    pub(crate) fn make_room(&mut self, precious: impl Fn(&T) -> bool) -> Option<(u32, T)> {
        /// Bounds the time that one call takes.
        const CANDIDATES: usize = 1024;

        if self.len < self.limit {
            return None;
        }
        // In a full table, the entries of one lap lie in the half that is behind the latest.
        let from = self.index(self.latest + 1) + self.slots.len() / 2;
        let old = || self.entries_from(from).take(CANDIDATES);
        let (serial, _) = old()
            .find(|(_, value)| !precious(value))
            .or_else(|| old().last())?;
        self.remove(serial).map(|value| (serial, value))
    }

    /// Adds an entry, after [`Table::make_room`]. Its number is never 0.
    pub(crate) fn insert(&mut self, value: T) -> u32 {
        if self.len * 2 >= self.slots.len() {
            self.grow();
        }
        loop {
            self.latest = self.latest % MAX_SERIAL + 1;
            let index = self.index(self.latest);
            if self.slots[index].is_none() {
                self.slots[index] = Some((self.latest, value));
                self.len += 1;
                return self.latest;
            }
        }
    }

    pub(crate) fn get_mut(&mut self, serial: u32) -> Option<&mut T> {
        let index = self.index(serial);
        let (found, value) = self.slots[index].as_mut()?;
        (*found == serial).then_some(value)
    }

    pub(crate) fn remove(&mut self, serial: u32) -> Option<T> {
        let index = self.index(serial);
        let (_, value) = self.slots[index].take_if(|(found, _)| *found == serial)?;
        self.len -= 1;
        Some(value)
    }

    /// The entries, oldest first unless they have outlived a lap of the slots.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (u32, &T)> {
        self.entries_from(self.index(self.latest + 1))
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().flatten().map(|(_, value)| value)
    }

    fn entries_from(&self, index: usize) -> impl Iterator<Item = (u32, &T)> {
        let (newer, older) = self.slots.split_at(index % self.slots.len());
        let entries = older.iter().chain(newer).flatten();
        entries.map(|(serial, value)| (*serial, value))
    }

    fn index(&self, serial: u32) -> usize {
        serial as usize & (self.slots.len() - 1)
    }

    #[cold]
    fn grow(&mut self) {
        let larger = empty(self.slots.len() * 2);
        let smaller = std::mem::replace(&mut self.slots, larger);
        for (serial, value) in smaller.into_iter().flatten() {
            let index = self.index(serial);
            self.slots[index] = Some((serial, value));
        }
    }
}

fn empty<T>(slots: usize) -> Vec<Option<T>> {
    std::iter::repeat_with(|| None).take(slots).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_outlives_laps_and_the_wrap_of_its_numbers() {
        let mut table = Table::new(1024, MAX_SERIAL - 1000);
        let old = table.insert("old");
        for _ in 0..5000 {
            let serial = table.insert("new");
            assert!((1..=MAX_SERIAL).contains(&serial));
            assert_eq!(table.remove(serial), Some("new"));
            assert_eq!(table.remove(serial), None);
        }
        assert_eq!(table.get_mut(old), Some(&mut "old"));
        assert_eq!(table.get_mut(old - FIRST_SLOTS as u32), None);
        assert_eq!(table.slots.len(), FIRST_SLOTS);
    }

    #[test]
    fn a_full_table_gives_up_old_entries_but_not_precious_ones() {
        const LIMIT: usize = 512;
        let mut table = Table::new(LIMIT, 0);
        let precious = table.insert(0);
        for value in 1..10_000 {
            if let Some((_, evicted)) = table.make_room(|&value| value == 0) {
                assert!(evicted > 0 && value - evicted >= LIMIT / 2);
            }
            table.insert(value);
        }
        assert_eq!((table.len, table.slots.len()), (LIMIT, 2 * LIMIT));
        assert_eq!(table.get_mut(precious), Some(&mut 0));
        assert!(table.make_room(|_| true).is_some());
    }
}
