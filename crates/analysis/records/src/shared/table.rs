//! An array of cells that threads claim, so that each cell has one writer at a time.

use super::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use super::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// Where a table lies among the words of a file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Region {
    /// The word that holds one more than the highest ticket so far.
    pub(crate) tickets: usize,
    pub(crate) offset: usize,
    pub(crate) cells: usize,
    pub(crate) cell_words: usize,
}

impl Region {
    /// The offsets of the cells that the first `tickets` claims can have used.
    pub(crate) fn used(self, tickets: u64) -> impl Iterator<Item = usize> {
        let used = tickets.min(self.cells as u64) as usize;
        (0..used).map(move |index| self.offset + index * self.cell_words)
    }
}

/// The right to write one cell.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) offset: usize,
    /// Greater than that of every earlier claim.
    pub(crate) ticket: u64,
}

/// Hands cells out in a circle, passing over those that are held. A released cell therefore keeps
/// its contents until the circle comes round to it.
#[derive(Debug)]
pub(crate) struct Table {
    region: Region,
    held: Box<[AtomicBool]>,
    free: AtomicUsize,
    next_ticket: AtomicU64,
}

impl Table {
    pub(crate) fn new(region: Region) -> Self {
        Self {
            region,
            held: (0..region.cells).map(|_| AtomicBool::new(false)).collect(),
            free: AtomicUsize::new(region.cells),
            next_ticket: AtomicU64::new(0),
        }
    }

    pub(crate) fn region(&self) -> Region {
        self.region
    }

    /// Whether more than half of the cells are free.
    pub(crate) fn is_roomy(&self) -> bool {
        self.free.load(Relaxed) > self.region.cells / 2
    }

    /// Claims a cell, unless all are held. It never waits for another thread.
    pub(crate) fn claim(&self, words: &[AtomicU64]) -> Option<Claim> {
        let reserve = |free: usize| free.checked_sub(1);
        self.free.fetch_update(Acquire, Relaxed, reserve).ok()?;
        // A cell is free for each reservation, so this ends.
        loop {
            let ticket = self.next_ticket.fetch_add(1, AcqRel);
            let index = (ticket % self.region.cells as u64) as usize;
            if !self.held[index].swap(true, Acquire) {
                words[self.region.tickets].fetch_max(ticket + 1, Release);
                let offset = self.region.offset + index * self.region.cell_words;
                return Some(Claim { offset, ticket });
            }
        }
    }

    pub(crate) fn release(&self, offset: usize) {
        let index = (offset - self.region.offset) / self.region.cell_words;
        self.held[index].swap(false, Release);
        self.free.fetch_add(1, Release);
    }
}
