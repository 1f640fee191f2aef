//! Copies a record from memory into its live file, while its writers go on.
//!
//! The copy is for readers that cannot reach the area. It has the same layout, and only cells
//! that were ever used are written, so the rest of the file need take no room.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;

use super::Store;
use crate::Depth;
use crate::layout::{self, TableId, header};
use crate::shared::cell::{self, Cell, Found};
use crate::shared::ring::CHUNK_STATE;

/// As a reader takes them: work before its owner, and the heartbeats last.
const ORDER: [TableId; TableId::ALL.len()] = [
    TableId::Process,
    TableId::Settings,
    TableId::Rails,
    TableId::Errors,
    TableId::Stalls,
    TableId::Detours,
    TableId::Requests,
    TableId::Operations,
    TableId::Latest,
    TableId::Connections,
    TableId::Communicators,
    TableId::Totals,
    TableId::Ring,
    TableId::Beats,
];
/// A cell that is being written this many times in a row is left for the next copy.
const ATTEMPTS: usize = 16;
/// Adjacent cells are written together, up to about this many bytes.
const RUN_BYTES: usize = 64 << 10;

/// What one file has been given so far.
#[derive(Debug, Default)]
pub(super) struct Mirror {
    renewals: u64,
    /// The state of each chunk of the ring when it was last copied.
    chunks: Vec<[u64; CHUNK_STATE]>,
}

impl Mirror {
    /// Brings the file up to date.
    pub(super) fn renew(&mut self, store: &Store, file: &File, depth: Depth) -> io::Result<()> {
        self.count_renewal(file)?;
        let mut tickets = Vec::new();
        for id in ORDER {
            let word = store.table(id).region().tickets;
            let claimed = match (id, depth) {
                (TableId::Ring, Depth::Tables) => 0,
                _ => cell::acquire(&store.words()[word]),
            };
            self.copy_table(store, file, id, claimed)?;
            tickets.push((word, claimed));
        }
        // After the ring, so that it covers the events that were overwritten meanwhile.
        let mut header = cell::load(&store.words()[..header::WORDS]);
        for (word, claimed) in tickets {
            header[word] = claimed;
        }
        if depth == Depth::Tables {
            header[header::OVERWRITTEN_NS] = store.last_beat_ns();
        }
        write_words(file, header::ERRORS, &header[header::ERRORS..])?;
        self.count_renewal(file)
    }

    fn count_renewal(&mut self, file: &File) -> io::Result<()> {
        self.renewals += 1;
        write_words(file, header::RENEWALS, &[self.renewals])
    }

    fn copy_table(
        &mut self,
        store: &Store,
        file: &File,
        id: TableId,
        tickets: u64,
    ) -> io::Result<()> {
        let region = store.table(id).region();
        let mut run = Run::new(file);
        for (index, offset) in region.used(tickets).enumerate() {
            let cell = store.cell(offset).first(region.cell_words - 1);
            if id != TableId::Ring || self.has_changed(index, cell) {
                run.add(offset, &copy_cell(cell))?;
            }
        }
        run.write()
    }

    /// Whether a chunk has changed since this was last asked. Chunks are first asked about in order.
    fn has_changed(&mut self, index: usize, chunk: Cell<'_>) -> bool {
        let state = std::array::from_fn(|at| cell::acquire(&chunk.body()[at]));
        match self.chunks.get_mut(index) {
            Some(before) => std::mem::replace(before, state) != state,
            None => {
                self.chunks.push(state);
                true
            }
        }
    }
}

/// The room that a copy of the tables alone takes now, in a file system with blocks of this size.
pub(super) fn room_for_tables(store: &Store, block: u64) -> u64 {
    let mut blocks = BTreeSet::from([0]);
    for id in ORDER.into_iter().filter(|&id| id != TableId::Ring) {
        let region = store.table(id).region();
        let tickets = cell::acquire(&store.words()[region.tickets]);
        if let Some(last) = region.used(tickets).last() {
            let [start, end] = [region.offset, last + region.cell_words].map(layout::bytes);
            blocks.extend(start as u64 / block..(end as u64).div_ceil(block));
        }
    }
    blocks.len() as u64 * block
}

/// A cell's version and body, as they were at one moment.
fn copy_cell(cell: Cell<'_>) -> Vec<u64> {
    // A chunk's state, which is loaded first, says how many of its records are whole.
    let copy = |body: &[AtomicU64]| [vec![cell::FILLED], cell::load(body)].concat();
    let mut attempts = (0..ATTEMPTS).map(|_| cell.read(copy));
    match attempts.find(|found| *found != Found::Torn) {
        Some(Found::Full(words)) => words,
        _ => [vec![cell::EMPTIED], vec![0; cell.body().len()]].concat(),
    }
}

/// Adjacent words that wait to be written.
struct Run<'a> {
    file: &'a File,
    offset: usize,
    words: Vec<u64>,
}

impl<'a> Run<'a> {
    fn new(file: &'a File) -> Self {
        Self {
            file,
            offset: 0,
            words: Vec::new(),
        }
    }

    fn add(&mut self, offset: usize, words: &[u64]) -> io::Result<()> {
        let len = self.words.len();
        if offset != self.offset + len || layout::bytes(len) >= RUN_BYTES {
            self.write()?;
            self.offset = offset;
        }
        self.words.extend(words);
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        write_words(self.file, self.offset, &self.words)?;
        self.words.clear();
        Ok(())
    }
}

pub(super) fn write_words(file: &File, offset: usize, words: &[u64]) -> io::Result<()> {
    let bytes = Vec::from_iter(words.iter().map(|word| word.to_le_bytes()));
    file.write_all_at(bytes.as_flattened(), layout::bytes(offset) as u64)
}
