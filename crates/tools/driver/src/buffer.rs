//! Memory, its registrations, and the parts of them that are sent and received.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{Ordering::Acquire, fence};

use memmap2::{MmapMut, MmapRaw};
use nccl_abi::net::Opaque;

use crate::error::check;
use crate::profiler::{self, Step};
use crate::{Connection, Error, Result};

/// Zeroed, page-aligned host memory. Clones share it, so that it can be registered more than once.
#[derive(Debug, Clone)]
pub struct Memory {
    map: Arc<MmapRaw>,
    size: usize,
}

impl Memory {
    /// Allocates `size` bytes.
    pub fn new(size: usize) -> Result<Self> {
        let map = MmapMut::map_anon(size.max(1)).map_err(|error| Error::Allocate(size, error))?;
        Ok(Self {
            map: Arc::new(map.into()),
            size,
        })
    }

    /// Its bytes.
    ///
    /// # Panics
    /// If a clone, a registration or a connection closed with requests open still shares it.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_unique(), "the memory is shared");
        // SAFETY: the mapping holds `size` bytes, and nothing else can reach them.
        unsafe { slice::from_raw_parts_mut(self.map.as_mut_ptr(), self.size) }
    }

    pub(crate) fn address_of(&self, range: &Range<usize>) -> *mut c_void {
        assert!(
            range.start <= range.end && range.end <= self.size,
            "{range:?} is out of bounds"
        );
        self.map.as_mut_ptr().wrapping_add(range.start).cast()
    }

    fn is_unique(&self) -> bool {
        let is_unique = Arc::strong_count(&self.map) == 1;
        // The count is a relaxed load, and what another thread did through its clone must be over.
        fence(Acquire);
        is_unique
    }
}

/// A registration, shared by its buffer and the requests that use it.
#[derive(Debug)]
pub(crate) struct Region {
    pub(crate) handle: Option<Opaque>,
    pub(crate) data: *mut c_void,
    pub(crate) size: usize,
    pub(crate) connection: Connection,
    /// `None` for memory that the caller keeps alive.
    pub(crate) memory: Option<Memory>,
}

// SAFETY: NCCL registers on one thread and transfers on another.
unsafe impl Send for Region {}
// SAFETY: a shared region is only read.
unsafe impl Sync for Region {}

impl Region {
    /// Keeps the memory until the connection is closed, since a request on it was given up.
    pub(crate) fn abandon(&self) {
        if let Some(memory) = &self.memory {
            self.connection.keep(memory.clone());
        }
    }

    fn deregister(&mut self) -> Result<()> {
        let (comm, dereg_mr) = (self.connection.as_raw(), self.connection.entries().dereg_mr);
        let Some(handle) = self.handle.take() else {
            return Ok(());
        };
        // SAFETY: the connection is open, and this is the handle's last use.
        check("deregMr", unsafe { dereg_mr(comm, handle) })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.deregister();
    }
}

/// Memory that is registered with a connection.
#[derive(Debug)]
pub struct Buffer(pub(crate) Arc<Region>);

impl Buffer {
    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The plugin's handle for the registration.
    #[inline]
    pub fn as_raw(&self) -> Opaque {
        self.0.handle.unwrap_or_default()
    }

    /// Its bytes.
    ///
    /// # Panics
    /// If a request is open on it, or its memory is shared or foreign.
    pub fn bytes(&mut self) -> &[u8] {
        self.bytes_mut()
    }

    /// Its bytes, to change.
    ///
    /// # Panics
    /// As [`bytes`](Self::bytes).
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let region = Arc::get_mut(&mut self.0).expect("no request is open on the buffer");
        let ours = region.memory.as_ref().is_some_and(Memory::is_unique);
        assert!(ours, "the buffer's memory is shared or foreign");
        // SAFETY: the region lies in its memory, which nothing else can reach.
        unsafe { slice::from_raw_parts_mut(region.data.cast(), region.size) }
    }

    /// All of it, to send or receive with tag 0.
    #[inline]
    pub fn all(&self) -> Part<'_> {
        self.part(0..self.0.size)
    }

    /// Some of it, to send or receive with tag 0.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    pub fn part(&self, range: Range<usize>) -> Part<'_> {
        assert!(
            range.start <= range.end && range.end <= self.0.size,
            "{range:?} is out of bounds"
        );
        Part {
            buffer: self,
            data: self.0.data.wrapping_byte_add(range.start),
            size: range.len(),
            tag: 0,
            step: profiler::NO_STEP,
        }
    }

    /// Deregisters now, reports the result that dropping would ignore, and gives back the memory
    /// unless it is foreign.
    ///
    /// # Panics
    /// If a request on it is neither done nor dropped.
    pub fn deregister(self) -> Result<Option<Memory>> {
        let mut region = Arc::into_inner(self.0).expect("no request is open on the buffer");
        region.deregister()?;
        Ok(region.memory.take())
    }
}

/// The bytes of one message, or the room for them.
#[derive(Debug, Clone, Copy)]
pub struct Part<'a> {
    pub(crate) buffer: &'a Buffer,
    pub(crate) data: *mut c_void,
    pub(crate) size: usize,
    pub(crate) tag: c_int,
    pub(crate) step: Opaque,
}

impl<'a> Part<'a> {
    /// Sets the tag that matches a send to a buffer of a grouped receive.
    #[inline]
    #[must_use]
    pub fn tag(self, tag: c_int) -> Self {
        Self { tag, ..self }
    }

    /// Names the proxy step that the plugin reports this transfer under.
    #[must_use]
    pub fn step(self, step: &'a Step) -> Self {
        Self {
            step: step.as_raw(),
            ..self
        }
    }
}
