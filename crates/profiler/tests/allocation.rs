//! NCCL's threads do not allocate for an operation.

mod ring;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use fabtrace_sink::Interest;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: by the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, place: *mut u8, layout: Layout) {
        // SAFETY: by the caller's contract.
        unsafe { System.dealloc(place, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn operations_allocate_nothing() {
    for wanted in [ring::DEFAULT, Interest::ALL] {
        let mut ring = ring::Ring::new(wanted);
        let before = ALLOCATIONS.get();
        (0..1000).for_each(|_| ring.all_reduce());
        assert!(before > 0 && ring.calls > 30_000);
        assert_eq!(ALLOCATIONS.get(), before);
    }
}
