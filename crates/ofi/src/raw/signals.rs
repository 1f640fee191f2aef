//! Keeps the host's signal handlers.
//!
//! Libraries that libfabric pulls in take over SIGSEGV, SIGINT and others as they load, and some
//! providers do the same when they start.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

/// Runs `work`, and puts back each disposition that changed meanwhile.
pub(crate) fn preserved<T>(work: impl FnOnce() -> T) -> T {
    let before: Vec<_> = (1..=libc::SIGRTMAX())
        .filter_map(|signal| Some((signal, disposition(signal)?)))
        .collect();
    let result = work();
    for (signal, old) in before {
        let key = |action: libc::sigaction| (action.sa_sigaction, action.sa_flags);
        if disposition(signal).map(key) != Some(key(old)) {
            // SAFETY: `old` is what the kernel reported for this signal.
            unsafe { libc::sigaction(signal, &old, ptr::null_mut()) };
        }
    }
    result
}

fn disposition(signal: c_int) -> Option<libc::sigaction> {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: the call only fills `action`, for which all zeros are valid too.
    unsafe {
        (libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) == 0)
            .then(|| action.assume_init())
    }
}
