//! Keeps the host's signal handlers.
//!
//! Libraries that libfabric pulls in take over SIGSEGV, SIGINT and others as they load, and some
//! providers do the same when they start.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use super::library::text;

/// The shared objects that were loaded on libfabric's behalf.
static LOADED_FOR_LIBFABRIC: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Runs `work`, and puts back each disposition that libfabric or its libraries took meanwhile. One
/// that a thread of the host changed stays as it is.
pub(crate) fn preserved<T>(work: impl FnOnce() -> T) -> T {
    let before: Vec<_> = (1..=libc::SIGRTMAX())
        .filter_map(|signal| Some((signal, disposition(signal)?)))
        .collect();
    let loaded = loaded_objects();
    let result = work();

    let mut theirs = LOADED_FOR_LIBFABRIC
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    theirs.extend(&loaded_objects() - &loaded);
    let is_theirs = |object: String| theirs.contains(&object) || object.contains("libfabric");
    for (signal, old) in before {
        let changed = disposition(signal).filter(|new| new.sa_sigaction != old.sa_sigaction);
        if changed
            .and_then(|new| object_at(new.sa_sigaction))
            .is_some_and(is_theirs)
        {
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

/// The path of the shared object that holds `address`.
fn object_at(address: usize) -> Option<String> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: any address may be asked about, and success fills `info`, with a C string.
    unsafe {
        let found = libc::dladdr(ptr::without_provenance(address), info.as_mut_ptr()) != 0;
        found.then(|| text(info.assume_init().dli_fname))
    }
}

fn loaded_objects() -> BTreeSet<String> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: `paths` is the set below, and the loader's name is a C string.
        unsafe { (*paths.cast::<BTreeSet<String>>()).insert(text((*info).dlpi_name)) };
        0
    }
    let mut paths = BTreeSet::new();
    // SAFETY: the callback gets the type that it expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handler_that_the_host_installs_meanwhile_stays() {
        extern "C" fn handler(_: c_int) {}
        let handler = (handler as *const ()).addr();
        // SAFETY: the handler does nothing.
        preserved(|| unsafe { libc::signal(libc::SIGUSR2, handler) });
        assert_eq!(disposition(libc::SIGUSR2).unwrap().sa_sigaction, handler);
    }
}
