//! A live file as all its writers share it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread::Thread;

use fabtrace_guest::lock;
use fabtrace_sink::event::{Direction, Process};

use crate::beat::{self, Beat};
use crate::layout::{self, LIVE_MAGIC, SETTINGS_WORDS, TableId, VERSION, header, row, total};
use crate::shared::cell::{self, Cell};
use crate::shared::mapping::Mapping;
use crate::shared::ring::Ring;
use crate::shared::table::Table;
use crate::{Depth, LoadError, Pacer, Recording, live};

/// Which total a connection adds to: that of its device and direction.
pub(super) type TotalKey = (u32, Direction);

/// The memory of a live file, as all its writers share it.
#[derive(Debug)]
pub struct Store {
    mapping: Mapping,
    tables: [Table; TableId::ALL.len()],
    /// Totals whose source has gone. The next one adds to them, so they stay exact and few.
    idle_totals: Mutex<Vec<(TotalKey, usize)>>,
    /// Operations of all sources overlap in time, so they share this. It is held for nanoseconds.
    pacer: Mutex<Pacer>,
    /// The latest. Whoever holds it may write the table of beats.
    beat: Mutex<Beat>,
    /// The thread to wake at a stall or an error.
    watcher: OnceLock<Thread>,
}

impl Store {
    /// Lays the tables out in zeroed memory.
    pub(crate) fn new(mapping: Mapping, process: Process, settings: &[(&str, &str)]) -> Self {
        let words = mapping.words();
        let regions = layout::plan(words.len());
        cell::store(words, &[u64::from_le_bytes(LIVE_MAGIC), VERSION]);
        for (id, region) in TableId::ALL.into_iter().zip(regions) {
            let shape = [
                region.offset,
                region.cells,
                region.cell_words,
                id.state_words(VERSION),
            ];
            let shape = shape.map(|word| word as u64);
            cell::store(&words[id.row() + row::OFFSET..], &shape);
            words[id.row() + row::CHECKSUM].store(layout::checksum(&shape), Relaxed);
        }
        let store = Self {
            mapping,
            tables: regions.map(Table::new),
            idle_totals: Mutex::default(),
            pacer: Mutex::default(),
            beat: Mutex::default(),
            watcher: OnceLock::new(),
        };
        let mut buffer = [0; _];
        let process = layout::encode(&mut buffer, 0, &process.into());
        store.insert(TableId::Process, &[], process);
        store.insert(TableId::Settings, &settings_words(settings), &[]);
        (0..beat::CELLS).for_each(|_| _ = store.reserve(TableId::Beats));
        store
    }

    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        self.mapping.words()
    }

    fn get(&self, word: usize) -> u64 {
        cell::acquire(&self.words()[word])
    }

    /// Adds one to a word that any thread may change.
    pub(super) fn count(&self, word: usize) {
        self.words()[word].fetch_add(1, Release);
    }

    /// Counts a stall or an error, and has the file copied.
    pub(super) fn raise(&self, word: usize) {
        self.count(word);
        if let Some(watcher) = self.watcher.get() {
            watcher.unpark();
        }
    }

    /// Has `thread` woken at each stall or error. Only the first call counts.
    pub fn wake_on_trouble(&self, thread: Thread) {
        self.watcher.get_or_init(|| thread);
    }

    /// How many errors there have been.
    pub fn errors(&self) -> u64 {
        self.get(header::ERRORS)
    }

    /// How many stalls there have been.
    pub fn stalls(&self) -> u64 {
        self.get(header::STALLS)
    }

    /// How many events found no room.
    pub fn dropped(&self) -> u64 {
        self.get(TableId::Ring.row() + row::MISSED)
    }

    /// Notes that the process has called `exit`.
    pub fn mark_exited(&self) {
        let mut beat = lock(&self.beat);
        beat.exited = 1;
        let (time_ns, wall_ns) = (beat.time_ns, beat.wall_ns);
        self.publish(&mut beat, time_ns, wall_ns);
    }

    /// Notes that a thread of the process has waited this long for a core.
    pub fn wait_for_core(&self, wait_ns: u64) {
        self.pacer().wait_for_core(wait_ns);
    }

    pub(crate) fn set_started(&self, started_ns: u64) {
        lock(&self.beat).started_ns = started_ns;
    }

    pub(super) fn last_beat_ns(&self) -> u64 {
        lock(&self.beat).time_ns
    }

    pub(super) fn pacer(&self) -> MutexGuard<'_, Pacer> {
        lock(&self.pacer)
    }

    /// What the file holds now, dated at the last heartbeat.
    pub fn read(&self, depth: Depth) -> Result<Recording, LoadError> {
        live::read(self.words(), depth)
    }

    /// Shows that the process ran at this time, by the event clock and by the wall clock.
    pub fn beat(&self, time_ns: u64, wall_ns: u64) {
        self.publish(&mut lock(&self.beat), time_ns, wall_ns);
    }

    fn publish(&self, beat: &mut Beat, time_ns: u64, wall_ns: u64) {
        let before_wall_ns = std::mem::replace(&mut beat.wall_ns, wall_ns);
        (beat.number, beat.time_ns) = (beat.number + 1, time_ns);
        beat.pace = self.pacer().pace();
        let region = self.table(TableId::Beats).region();
        for index in beat.cells(before_wall_ns) {
            let cell = self.cell(region.offset + index * region.cell_words);
            cell.write(&beat.pack(), &[]);
        }
    }

    #[inline(always)]
    pub(super) fn cell(&self, offset: usize) -> Cell<'_> {
        Cell::at(self.words(), offset)
    }

    #[inline]
    pub(super) fn table(&self, id: TableId) -> &Table {
        &self.tables[id as usize]
    }

    #[inline]
    pub(super) fn ring(&self) -> Ring<'_> {
        Ring {
            words: self.words(),
            table: self.table(TableId::Ring),
            overwritten: header::OVERWRITTEN_NS,
        }
    }

    pub(super) fn claim(&self, id: TableId) -> Option<usize> {
        Some(self.table(id).claim(self.words())?.offset)
    }

    /// Claims a cell for later. It is marked as empty, since a cell of zeros is a sign of damage.
    pub(super) fn reserve(&self, id: TableId) -> Option<usize> {
        self.claim(id).inspect(|&offset| self.cell(offset).clear())
    }

    /// Writes a new entry and returns its cell, or counts it as missed.
    pub(super) fn insert(&self, id: TableId, state: &[u64], record: &[u64]) -> Option<usize> {
        self.fill(id, self.claim(id), state, record)
    }

    #[inline(always)]
    fn fill(&self, id: TableId, at: Option<usize>, state: &[u64], record: &[u64]) -> Option<usize> {
        match at {
            Some(offset) => self.cell(offset).write(state, record),
            None => self.miss(id),
        }
        at
    }

    /// Gives an entry up. It stays readable until its room is needed.
    pub(super) fn retire(&self, id: TableId, offset: Option<usize>) {
        if let Some(offset) = offset {
            self.table(id).release(offset);
        }
    }

    #[cold]
    pub(super) fn miss(&self, id: TableId) {
        self.count(id.row() + row::MISSED);
    }

    pub(super) fn take_total(&self, key: TotalKey) -> Option<usize> {
        let mut idle = lock(&self.idle_totals);
        if let Some(at) = idle.iter().position(|&(idle_key, _)| idle_key == key) {
            return Some(idle.swap_remove(at).1);
        }
        let mut state = [0; total::WORDS];
        (state[total::DEV], state[total::DIRECTION]) = (key.0.into(), key.1 as u64);
        self.insert(TableId::Totals, &state, &[])
    }

    pub(super) fn return_total(&self, key: TotalKey, offset: usize) {
        lock(&self.idle_totals).push((key, offset));
    }
}

/// As many settings as fit.
fn settings_words(settings: &[(&str, &str)]) -> Vec<u64> {
    let room = SETTINGS_WORDS * size_of::<u64>();
    let mut text = Vec::with_capacity(room);
    for (name, value) in settings {
        let entry = format!("{name}={value}\0");
        if text.len() + entry.len() <= room {
            text.extend(entry.bytes());
        }
    }
    text.resize(room, 0);
    layout::words(&text).collect()
}

/// One source's cells for open work. It reuses them, so that steady traffic claims nothing and
/// stays in the cache.
#[derive(Debug)]
pub(super) struct Spares {
    id: TableId,
    offsets: Vec<usize>,
}

impl Spares {
    /// A source keeps at most this part of a table after a burst.
    const SHARE: usize = 64;

    pub(super) fn new(store: &Store, id: TableId) -> Self {
        let most = store.table(id).region().cells / Self::SHARE;
        Self {
            id,
            offsets: Vec::with_capacity(most),
        }
    }

    /// When the table is full the oldest work stays in it, since that is what a hang is about.
    #[inline(always)]
    pub(super) fn open(&mut self, store: &Store, state: &[u64], record: &[u64]) -> Option<usize> {
        let offset = self.offsets.pop().or_else(|| store.claim(self.id));
        store.fill(self.id, offset, state, record)
    }

    /// Takes what [`Spares::open`] returned. Work that has ended is no longer missed.
    #[inline(always)]
    pub(super) fn close(&mut self, store: &Store, offset: Option<usize>) {
        let Some(offset) = offset else {
            store.words()[self.id.row() + row::MISSED].fetch_sub(1, Relaxed);
            return;
        };
        store.cell(offset).clear();
        if self.offsets.len() < self.offsets.capacity() {
            self.offsets.push(offset);
        } else {
            store.table(self.id).release(offset);
        }
    }

    pub(super) fn release(&mut self, store: &Store) {
        for offset in self.offsets.drain(..) {
            store.table(self.id).release(offset);
        }
    }
}
