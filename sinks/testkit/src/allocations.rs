//! Counts allocations, for the sinks that run on traffic threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static MADE: Cell<u64> = const { Cell::new(0) };
}

/// An allocator for a test's `#[global_allocator]`.
#[derive(Debug)]
pub struct Counting;

impl Counting {
    /// How often `body` allocates on this thread.
    pub fn during(&self, body: impl FnOnce()) -> u64 {
        let before = MADE.get();
        body();
        MADE.get() - before
    }
}

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        MADE.set(MADE.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}
