//! Asks the CPU for a cache line before it is written.

/// How many words ahead of its writer a ring is asked for.
///
/// Rings are larger than a core's cache, and the unlock after an event waits for its stores.
pub const PREFETCH_WORDS: usize = 32;

/// Only a hint: it changes nothing that a program can see.
#[inline(always)]
pub fn prefetch<T>(place: &T) {
    let address = std::ptr::from_ref(place);
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_ET0, _mm_prefetch};
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { _mm_prefetch::<_MM_HINT_ET0>(address.cast()) }
        }
        _ => _ = address,
    }
}
