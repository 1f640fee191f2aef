//! Loads the embedded provider library, and lttng-ust with it.

use std::error::Error;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use fabtrace_dispatch::StartError;
use fabtrace_guest::{file_in_memory, fork, lock};
use fabtrace_sink::{Event, Kind};
use libloading::os::unix::Library;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/provider.so"));

/// Called on lttng-ust's thread when a session starts or asks for this process's state again.
pub(crate) type OnDump = extern "C" fn(data: *mut c_void, session: *mut c_void);

/// A row of `fabtrace_tracepoints`.
#[repr(C)]
struct Tracepoint {
    enabled: &'static AtomicI32,
    fire: unsafe extern "C" fn(time_ns: u64, words: *const u64),
}

/// The tracepoints. Once loaded they stay, since lttng-ust cannot be unloaded.
#[derive(Clone, Copy)]
pub(crate) struct Provider(&'static [Tracepoint; Kind::ALL.len()]);

impl Provider {
    /// The provider of this process. Only the `on_dump` of the call that loads it is used.
    pub(crate) fn get(on_dump: OnDump) -> Result<Self, StartError> {
        static LOADED: Mutex<Option<Provider>> = Mutex::new(None);
        let mut loaded = lock(&LOADED);
        match *loaded {
            Some(provider) => Ok(provider),
            None => Ok(*loaded.insert(Self::load(IMAGE, on_dump)?)),
        }
    }

    /// Gives `event` to the sessions that want it.
    #[inline]
    pub(crate) fn fire(self, time_ns: u64, event: &Event) {
        let tracepoint = &self.0[event.kind() as usize];
        if tracepoint.enabled.load(Relaxed) != 0 {
            let mut words = [0; Event::MAX_WORDS];
            event.encode(&mut words);
            // SAFETY: the function was generated for this kind's encoding, in which text ends with
            // a NUL and a choice is a valid index.
            unsafe { (tracepoint.fire)(time_ns, words.as_ptr()) };
        }
    }

    fn load(image: &[u8], on_dump: OnDump) -> Result<Self, StartError> {
        if image.is_empty() {
            return Err(StartError::new(
                "fabtrace was built where the headers of lttng-ust 2.13 or later were missing",
                "install liblttng-ust-dev or lttng-ust-devel, and build it again",
            ));
        }
        let unloadable = |error: libloading::Error| {
            let why = error.source().unwrap_or(&error);
            StartError::new(
                format!("cannot load lttng-ust: {why}"),
                "install liblttng-ust1 or lttng-ust, 2.13 or later",
            )
        };
        let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: this is lttng-ust, whose constructor suits any thread.
        let _ust =
            unsafe { Library::open(Some("liblttng-ust.so.1"), flags) }.map_err(unloadable)?;
        let path = file_in_memory("fabtrace-lttng", image).map_err(|error| {
            let cause = format!("cannot hold the provider in memory: {error}");
            StartError::new(
                cause,
                "allow memfd_create, or raise the limit on open files",
            )
        })?;
        // SAFETY: this is the library that build.rs made.
        let library = unsafe { Library::open(Some(path), flags) };
        let library = library.map_err(unloadable)?;

        // SAFETY: provider.c defines it with this type.
        let start = unsafe { library.get::<extern "C" fn(OnDump)>("fabtrace_start") };
        // SAFETY: provider.c defines it with a row per kind, and the library is never unloaded.
        let tracepoints = unsafe { library.get::<&[Tracepoint; _]>("fabtrace_tracepoints") };
        // Fork handlers run in the child in this order, and `on_dump` must know that it is one.
        fork::watch();
        start.map_err(unloadable)?(on_dump);
        Ok(Self(*tracepoints.map_err(unloadable)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_without_the_headers_says_so() {
        extern "C" fn ignore(_: *mut c_void, _: *mut c_void) {}
        let error = Provider::load(&[], ignore).err().unwrap().to_string();
        assert!(error.contains("install liblttng-ust-dev"), "{error}");
    }
}
