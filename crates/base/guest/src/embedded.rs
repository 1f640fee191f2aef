//! Shared libraries that travel inside the plugin.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::IntoRawFd;

use rustix::fs::{MemfdFlags, memfd_create};

/// A path from which `image` can be loaded.
///
/// Its descriptor stays open for good. The loader knows the library by that number, and would
/// mistake any later one with the same number for it. Forked children keep it, as they do the
/// library.
pub fn file_in_memory(name: &str, image: &[u8]) -> io::Result<String> {
    let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
    file.write_all(image)?;
    Ok(format!("/proc/self/fd/{}", file.into_raw_fd()))
}
