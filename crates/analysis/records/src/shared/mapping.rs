//! Mapped memory, seen only as atomic words.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};

const _: () = assert!(cfg!(target_endian = "little"), "files are little-endian");

#[derive(Debug)]
pub(crate) struct Mapping(MmapRaw);

impl Mapping {
    /// Maps a file whose blocks are all allocated, and takes its page faults now.
    pub(crate) fn shared(file: &File) -> io::Result<Self> {
        MmapOptions::new().populate().map_raw(file).map(Self)
    }

    /// Maps a file that must then see nothing but relaxed loads.
    pub(crate) fn read_only(file: &File) -> io::Result<Self> {
        MmapOptions::new().map_raw_read_only(file).map(Self)
    }

    pub(crate) fn anonymous(bytes: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(bytes).map_anon()?.into()))
    }

    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        let len = self.0.len() / size_of::<AtomicU64>();
        // SAFETY: a mapping is page-aligned, initialised, and lives as long as `self`. Any bits are
        // a valid atomic, and every process reaches them through atomics alone.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), len) }
    }
}
