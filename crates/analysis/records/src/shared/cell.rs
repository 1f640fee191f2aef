//! A run of words with one writer, guarded by a sequence lock.

use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicU64, fence};

/// The low bits of a cell's version are its state. The rest count its changes.
const STATE: u64 = 3;
const EMPTY: u64 = 0;
const WRITING: u64 = 1;
const FULL: u64 = 2;

/// The versions that the copy of a cell is given. Neither is that of a cell that was never written.
pub(crate) const FILLED: u64 = (STATE + 1) | FULL;
pub(crate) const EMPTIED: u64 = (STATE + 1) | EMPTY;

/// What a reader found in a cell.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Found<T> {
    Empty,
    Full(T),
    /// The writer was replacing it, or died doing so.
    Torn,
}

/// A version word, and the body that follows it.
#[derive(Clone, Copy)]
pub(crate) struct Cell<'a> {
    version: &'a AtomicU64,
    body: &'a [AtomicU64],
}

impl<'a> Cell<'a> {
    #[inline(always)]
    pub(crate) fn at(words: &'a [AtomicU64], offset: usize) -> Self {
        let (version, body) = words[offset..]
            .split_first()
            .expect("a cell is in its file");
        Self { version, body }
    }

    /// The cell with only the first `words` of its body, so that one check covers them all.
    #[inline]
    pub(crate) fn first(self, words: usize) -> Self {
        Self {
            body: &self.body[..words],
            ..self
        }
    }

    /// Replaces the body with `state` and then `record`. A reader sees all of them or none.
    #[inline(always)]
    pub(crate) fn write(self, state: &[u64], record: &[u64]) {
        let next = self.next_version();
        self.version.store(next | WRITING, Release);
        fence(Release);
        store(self.body, state);
        store(&self.body[state.len()..], record);
        self.version.store(next | FULL, Release);
    }

    #[inline]
    pub(crate) fn clear(self) {
        self.version.store(self.next_version() | EMPTY, Release);
    }

    /// Changes one word of a full cell in place. It must make sense without its neighbours.
    #[inline]
    pub(crate) fn set(self, at: usize, value: u64) {
        self.body[at].store(value, Relaxed);
    }

    /// As [`set`](Self::set), for a word that says that later words have been set.
    #[inline]
    pub(crate) fn publish(self, at: usize, value: u64) {
        self.body[at].store(value, Release);
    }

    /// Adds to one word. With a single writer that needs no locked instruction.
    #[inline]
    pub(crate) fn add(self, at: usize, amount: u64) {
        self.set(at, self.body[at].load(Relaxed).wrapping_add(amount));
    }

    #[inline]
    pub(crate) fn body(self) -> &'a [AtomicU64] {
        self.body
    }

    /// Whether it was never written, not even to empty it.
    pub(crate) fn is_blank(self) -> bool {
        acquire(self.version) == 0
    }

    /// Keeps what `copy` takes from the body, if the cell was not replaced meanwhile.
    pub(crate) fn read<T>(self, copy: impl FnOnce(&[AtomicU64]) -> T) -> Found<T> {
        let before = acquire(self.version);
        match before & STATE {
            EMPTY => Found::Empty,
            FULL => {
                let copied = copy(self.body);
                fence(Acquire);
                if acquire(self.version) == before {
                    Found::Full(copied)
                } else {
                    Found::Torn
                }
            }
            _ => Found::Torn,
        }
    }

    #[inline]
    fn next_version(self) -> u64 {
        (self.version.load(Relaxed) | STATE).wrapping_add(1)
    }
}

#[inline(always)]
pub(crate) fn store(to: &[AtomicU64], words: &[u64]) {
    for (to, &word) in to[..words.len()].iter().zip(words) {
        to.store(word, Relaxed);
    }
}

/// In order, so that a word from [`Cell::publish`] vouches for those after it.
pub(crate) fn load(words: &[AtomicU64]) -> Vec<u64> {
    words.iter().map(acquire).collect()
}

/// An acquiring load in the one form that Rust allows on read-only memory.
pub(crate) fn acquire(word: &AtomicU64) -> u64 {
    let value = word.load(Relaxed);
    fence(Acquire);
    value
}
