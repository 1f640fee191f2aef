//! Mapped memory, seen only as atomic words.
//!
//! No file is ever mapped. Anyone who may write a file can cut it short, and the next access to the
//! lost pages would then raise SIGBUS.

use std::io;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};

use super::sysv::{Access, AreaId, Attachment};

const _: () = assert!(cfg!(target_endian = "little"), "files are little-endian");

#[derive(Debug)]
pub(crate) struct Mapping {
    start: *const AtomicU64,
    len: usize,
    owner: Owner,
}

/// What unmaps the memory when it is dropped.
#[derive(Debug)]
#[expect(dead_code, reason = "an owner is only dropped")]
enum Owner {
    Anonymous(MmapRaw),
    Area(Attachment),
}

// SAFETY: the memory belongs to no thread, and is reached only through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn anonymous(bytes: usize) -> io::Result<Self> {
        let memory = MmapRaw::from(MmapOptions::new().len(bytes).map_anon()?);
        Ok(Self {
            start: memory.as_ptr().cast(),
            len: bytes / size_of::<AtomicU64>(),
            owner: Owner::Anonymous(memory),
        })
    }

    /// With [`Access::Read`], the words must see nothing but relaxed loads.
    pub(crate) fn area(id: AreaId, access: Access) -> io::Result<Self> {
        let attachment = id.attach(access)?;
        Ok(Self {
            start: attachment.start().cast(),
            // Asked only now, when the id cannot pass to another area.
            len: id.status()?.bytes / size_of::<AtomicU64>(),
            owner: Owner::Area(attachment),
        })
    }

    /// The same without its first `words`, of which it must have as many.
    pub(crate) fn skip(self, words: usize) -> Self {
        let rest = &self.words()[words..];
        Self {
            start: rest.as_ptr(),
            len: rest.len(),
            owner: self.owner,
        }
    }

    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the words are aligned and initialised, and `owner` keeps them mapped. Any bits are
        // a valid atomic, and every process reaches them through atomics alone.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}
