//! Checks the protocol between writers and readers under loom's interleavings and reorderings.
//!
//! A reader may run at any point of a writer, so this also covers a writer killed at any point.

#[expect(dead_code, reason = "not all of it takes part in the protocol")]
#[path = "../src/shared/cell.rs"]
mod cell;
#[path = "../src/shared/ring.rs"]
mod ring;
#[path = "../src/shared/table.rs"]
mod table;

use std::sync::Arc;

use loom::sync::atomic::{self, AtomicU64, Ordering::Relaxed};
use loom::thread;

use crate::cell::{Cell, Found};
use crate::ring::{CHUNK_STATE, Pen, Ring};
use crate::table::{Region, Table};

const TICKETS: usize = 0;
const OVERWRITTEN: usize = 1;

struct File {
    words: Vec<AtomicU64>,
    table: Table,
}

impl File {
    fn new(cells: usize, cell_words: usize) -> Arc<Self> {
        let region = Region {
            tickets: TICKETS,
            offset: 2,
            cells,
            cell_words,
        };
        let words = (0..region.offset + cells * cell_words).map(|_| AtomicU64::new(0));
        Arc::new(Self {
            words: words.collect(),
            table: Table::new(region),
        })
    }

    fn cell(&self) -> Cell<'_> {
        Cell::at(&self.words, self.table.region().offset)
    }

    fn ring(&self) -> Ring<'_> {
        Ring {
            words: &self.words,
            table: &self.table,
            overwritten: OVERWRITTEN,
        }
    }

    fn spawn(self: &Arc<Self>, body: impl FnOnce(&Self) + 'static) -> thread::JoinHandle<()> {
        let file = Arc::clone(self);
        thread::spawn(move || body(&file))
    }
}

fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(body);
}

#[test]
fn a_cell_is_read_whole_or_not_at_all() {
    model(3, || {
        let file = File::new(1, 3);
        file.cell().write(&[1], &[10]);
        let reader = file.spawn(|file| {
            if let Found::Full(body) = file.cell().read(cell::load) {
                assert!(body == [1, 10] || body == [2, 20], "{body:?}");
            }
        });
        file.cell().clear();
        file.cell().write(&[2], &[20]);
        reader.join().unwrap();
        assert_eq!(file.cell().read(cell::load), Found::Full(vec![2, 20]));
    });
}

#[test]
fn a_cell_has_one_writer_at_a_time_and_each_sees_the_last() {
    fn count(file: &File) -> u64 {
        let Some(claim) = file.table.claim(&file.words) else {
            return 0;
        };
        Cell::at(&file.words, claim.offset).add(0, 1);
        file.table.release(claim.offset);
        1
    }
    for cells in [1, 2] {
        model(2, move || {
            let file = File::new(cells, 2);
            let shared = Arc::clone(&file);
            let other = thread::spawn(move || count(&shared));
            let claims = count(&file) + count(&file) + other.join().unwrap();
            let used = file.table.region().used(file.words[TICKETS].load(Relaxed));
            let counts = used.map(|offset| file.words[offset + 1].load(Relaxed));
            assert_eq!(counts.sum::<u64>(), claims);
            assert!(cells == 1 || claims == 3, "a free cell was refused");
        });
    }
}

/// Each record is its own time. The fifth overwrites the first two.
#[test]
fn the_ring_has_no_hole_after_what_it_admits_is_overwritten() {
    model(2, || {
        let file = File::new(2, 1 + CHUNK_STATE + 2);
        let mut pen = Pen::new(7);
        assert!(pen.append(file.ring(), 1, &[1]));
        let reader = file.spawn(|file| {
            let chunks = ring::read(&file.words, file.table.region());
            let overwritten = cell::acquire(&file.words[OVERWRITTEN]);
            assert!(chunks.iter().all(|chunk| chunk.source == 7));
            let seen = Vec::from_iter(chunks.into_iter().flat_map(|chunk| chunk.records));
            assert!(
                seen.is_sorted_by(|a, b| a < b) && !seen.contains(&0),
                "{seen:?}"
            );
            let later = Vec::from_iter(seen.into_iter().filter(|&time| time > overwritten));
            let unbroken = (overwritten + 1..).take(later.len());
            assert_eq!(later, Vec::from_iter(unbroken));
        });
        for time in 2..=5 {
            assert!(pen.append(file.ring(), time, &[time]));
        }
        pen.lift(file.ring());
        reader.join().unwrap();
    });
}
