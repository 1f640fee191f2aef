//! Alone in its process, whose heap it measures.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use common::{Ring, export};
use fabtrace_export::{Format, Selection};

struct Measured {
    held: AtomicUsize,
    peak: AtomicUsize,
}

#[global_allocator]
static HEAP: Measured = Measured {
    held: AtomicUsize::new(0),
    peak: AtomicUsize::new(0),
};

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Measured {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let held = self.held.fetch_add(layout.size(), Relaxed) + layout.size();
        self.peak.fetch_max(held, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.held.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn memory_does_not_grow_with_the_length_of_a_trace() {
    // The short one just fills each buffer.
    let [short, long] = [6_000, 18_000].map(|rounds| {
        let dir = tempfile::tempdir().unwrap();
        let ahead = |rank, seconds| rank as f64 * (50e6 + 100e3 * seconds);
        let ring = Ring {
            ranks: 2,
            rounds,
            eager: false,
            ahead,
        };
        let peak_of = |work: &dyn Fn()| {
            HEAP.peak.store(0, Relaxed);
            work();
            HEAP.peak.load(Relaxed)
        };
        let tracing = peak_of(&|| ring.run(dir.path()));
        let surveying = peak_of(&|| {
            drop(fabtrace_export::Job::survey(&[dir.path().into()], &mut |_| {}).unwrap())
        });
        let exporting = peak_of(&|| {
            let summary = export(
                dir.path(),
                &Selection::default(),
                Format::Perfetto,
                &mut io::sink(),
            );
            assert_eq!(
                (summary.processes[1].sends, summary.early_receives),
                (rounds, 0)
            );
        });
        [tracing, surveying, exporting]
    });
    // Keeping one byte of each message would take more than this.
    assert!(
        short
            .iter()
            .zip(long)
            .all(|(short, long)| long < short + 20_000),
        "from {short:?} to {long:?}"
    );
}
