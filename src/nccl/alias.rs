//! Lets NCCL 2.28 and 2.29 find the plugin a second time.
//!
//! After its last communicator NCCL closes the plugin, and those releases forget its name too. For
//! the next communicator they open `libnccl-net.so`, and would fail or take another transport. The
//! loader looks among the loaded libraries first, so a tiny one of that name holds our tables.
//!
//! The name is not simply this library's own, because as a mere profiler it must not answer to it.

use std::error::Error;
use std::ffi::c_void;
use std::sync::Once;

use fabtrace_guest::file_in_memory;
use libloading::os::unix::Library;

use super::profiler::{ncclProfiler_v5, ncclProfiler_v6};
use super::tables::ncclNetPlugin_v11;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/alias.so"));

/// The type of each symbol in alias.c.
type Room = [*mut c_void; 32];

/// Loads the alias for the rest of the process's life, unless that was tried before.
pub(super) fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        if let Err(error) = load() {
            tracing::warn!(
                "this NCCL may not find the plugin again after its last communicator: {error}; \
                 set NCCL_NET_PLUGIN_REF_COUNT=1"
            );
        }
    });
}

fn load() -> Result<(), Box<dyn Error>> {
    let path = file_in_memory("fabtrace-alias", IMAGE)?;
    let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: this is the library that build.rs made, which has no code.
    let alias = unsafe { Library::open(Some(path), flags) }?;
    fill(&alias, "ncclNetPlugin_v11", ncclNetPlugin_v11)?;
    fill(&alias, "ncclProfiler_v5", ncclProfiler_v5)?;
    fill(&alias, "ncclProfiler_v6", ncclProfiler_v6)
}

fn fill<T>(alias: &Library, symbol: &str, table: T) -> Result<(), Box<dyn Error>> {
    const { assert!(size_of::<T>() <= size_of::<Room>() && align_of::<T>() <= align_of::<Room>()) };
    // SAFETY: the symbol is a `Room`, which NCCL does not look for while it has the plugin open.
    unsafe { alias.get::<*mut T>(symbol)?.write(table) };
    Ok(())
}
