//! Memory that belongs to the host application.

use std::os::fd::RawFd;

/// Where a buffer lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Location {
    /// The CPU may read and write it.
    Host,
    /// GPU memory: only the fabric may touch it.
    Cuda,
}

/// What a registration lets the fabric do. Remote access is given only where it is needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// A source of writes, with no remote access.
    Source,
    /// A target of remote writes. GPU memory may also be read, which is how a flush works.
    Target,
}

/// A buffer's place in a dmabuf. The descriptor is valid only during the registration call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DmaBuf {
    /// The dmabuf.
    pub fd: RawFd,
    /// Where the buffer starts in it.
    pub offset: u64,
}

/// A range of memory that the application has lent.
///
/// This is the one place where its promise is taken on trust, which lets the transport be safe code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Buffer {
    address: usize,
    len: usize,
    location: Location,
}

impl Buffer {
    /// A buffer of no bytes.
    pub const EMPTY: Self = Self {
        address: 0,
        len: 0,
        location: Location::Host,
    };

    /// Describes `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// The range must not wrap, and must be allocated at `location` for as long as any copy of the
    /// buffer is registered, read or written. While a part is in use, nothing else may write that
    /// part, nor read it if it is being written.
    ///
    /// Every copy can read and write with no further promise, so a safe function must not hand one
    /// to its caller.
    pub unsafe fn new(start: *mut u8, len: usize, location: Location) -> Self {
        Self {
            address: start.expose_provenance(),
            len,
            location,
        }
    }

    /// Where it starts.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it lives.
    pub fn location(&self) -> Location {
        self.location
    }

    /// The `len` bytes at `address`, if they all lie within this buffer.
    #[inline]
    pub fn part(&self, address: usize, len: usize) -> Option<Self> {
        let end = address.checked_sub(self.address)?.checked_add(len)?;
        (end <= self.len).then_some(Self {
            address,
            len,
            location: self.location,
        })
    }

    /// Copies the whole buffer into `bytes`.
    ///
    /// # Panics
    ///
    /// If the sizes differ, or it has bytes that are not in host memory.
    #[inline]
    pub fn read(&self, bytes: &mut [u8]) {
        assert!(bytes.len() == self.len && (self.is_empty() || self.location == Location::Host));
        let from = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: the range is lent host memory, by the promise of `new`, and so is not `bytes`.
        unsafe { std::ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), self.len) };
    }

    /// Copies `bytes` to the start of the buffer.
    ///
    /// # Panics
    ///
    /// If there are bytes that do not fit or would go elsewhere than to host memory.
    #[inline]
    pub fn write(&self, bytes: &[u8]) {
        assert!(bytes.len() <= self.len && (bytes.is_empty() || self.location == Location::Host));
        let to = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: as in `read`.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
    }
}
