//! The latest events of many sources, in one ring of chunks.
//!
//! A source appends to a chunk that it holds, and claims the next in the circle when that is full.
//! Busy sources thus share the ring by their rates, while an idle one keeps its last events.

use fabtrace_guest::{PREFETCH_WORDS, prefetch};

use super::atomic::AtomicU64;
use super::atomic::Ordering::{Relaxed, Release};
use super::cell::{self, Cell, Found};
use super::table::{Region, Table};

// The words of a chunk's body.
const SOURCE: usize = 0;
const TICKET: usize = 1;
const LAST_NS: usize = 2;
const USED: usize = 3;
pub(crate) const CHUNK_STATE: usize = 4;

/// Cells are whole cache lines, so that no two writers share one.
pub(crate) const LINE_WORDS: usize = 8;

/// The ring as its writers share it.
#[derive(Clone, Copy)]
pub(crate) struct Ring<'a> {
    pub(crate) words: &'a [AtomicU64],
    pub(crate) table: &'a Table,
    /// The word that holds the time of the latest event that was overwritten.
    pub(crate) overwritten: usize,
}

/// One source's place in the ring.
#[derive(Debug, Default)]
pub(crate) struct Pen {
    source: u32,
    current: Option<usize>,
    /// Held too while there is room, so that a source that goes idle in a new chunk has a past.
    previous: Option<usize>,
    used: usize,
    room: usize,
    last_ns: u64,
}

impl Pen {
    pub(crate) fn new(source: u32) -> Self {
        Self {
            source,
            ..Self::default()
        }
    }

    /// Appends a record, unless other sources hold every chunk.
    #[inline(always)]
    pub(crate) fn append(&mut self, ring: Ring<'_>, time_ns: u64, record: &[u64]) -> bool {
        if record.len() > self.room {
            self.turn(ring);
        }
        let Some(offset) = self.current else {
            return false;
        };
        let body = Cell::at(ring.words, offset).body();
        let room = &body[CHUNK_STATE + self.used..];
        cell::store(room, record);
        for line in 0..record.len().div_ceil(LINE_WORDS) {
            room.get(PREFETCH_WORDS + line * LINE_WORDS).map(prefetch);
        }
        self.used += record.len();
        self.room -= record.len();
        self.last_ns = self.last_ns.max(time_ns);
        body[USED].store(self.used as u64, Release);
        true
    }

    /// Lets the source's chunks be overwritten in their turn.
    pub(crate) fn lift(&mut self, ring: Ring<'_>) {
        self.leave(ring, false);
    }

    fn leave(&mut self, ring: Ring<'_>, keep: bool) {
        if let Some(offset) = self.previous.take() {
            ring.table.release(offset);
        }
        if let Some(offset) = self.current.take() {
            Cell::at(ring.words, offset).set(LAST_NS, self.last_ns);
            if keep {
                self.previous = Some(offset);
            } else {
                ring.table.release(offset);
            }
        }
        (self.used, self.room) = (0, 0);
    }

    #[cold]
    fn turn(&mut self, ring: Ring<'_>) {
        self.leave(ring, ring.table.is_roomy());
        let Some(claim) = ring.table.claim(ring.words) else {
            return;
        };
        let chunk = Cell::at(ring.words, claim.offset);
        // First, so that a reader who misses the old events also learns that they are gone.
        ring.words[ring.overwritten].fetch_max(chunk.body()[LAST_NS].load(Relaxed), Relaxed);
        chunk.write(&[self.source.into(), claim.ticket, 0, 0], &[]);
        self.current = Some(claim.offset);
        self.room = ring.table.region().cell_words - 1 - CHUNK_STATE;
    }
}

/// Whole records of one source, in order.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub(crate) source: u32,
    pub(crate) records: Vec<u64>,
    ticket: u64,
}

/// Copies the chunks, oldest first. Each source's records that are later than the `overwritten`
/// word, as read after this call, follow one another with none left out.
pub(crate) fn read(words: &[AtomicU64], region: Region) -> Vec<Chunk> {
    let tickets = cell::acquire(&words[region.tickets]);
    let copy = |body: &[AtomicU64]| {
        let used = cell::acquire(&body[USED]) as usize;
        let records = &body[CHUNK_STATE..region.cell_words - 1];
        Chunk {
            source: body[SOURCE].load(Relaxed) as u32,
            records: cell::load(&records[..used.min(records.len())]),
            ticket: body[TICKET].load(Relaxed),
        }
    };
    let mut chunks = Vec::new();
    for offset in region.used(tickets) {
        // A chunk begun during the read could follow records that came too late to be copied.
        if let Found::Full(chunk) = Cell::at(words, offset).read(copy)
            && chunk.ticket < tickets
        {
            chunks.push(chunk);
        }
    }
    chunks.sort_unstable_by_key(|chunk| chunk.ticket);
    chunks
}
