//! The two ends of a connection: registering memory and starting requests.

use std::ffi::{c_int, c_void};
use std::ops::{Deref, Range};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, null_mut};
use std::sync::{Arc, Mutex, PoisonError};

use arrayvec::ArrayVec;
use nccl_abi::net::{OPTIONAL_RECV_COMPLETION, Opaque, PTR_HOST};

use crate::buffer::Region;
use crate::error::{check, narrow};
use crate::net::Object;
use crate::table::{Entries, Transfer, Versioned};
use crate::{Buffer, Error, MAX_GROUP, Memory, Net, Part, Request, Result};

/// Either end of a connection. A clone can register memory while another thread moves data.
#[derive(Debug, Clone)]
pub struct Connection(Arc<Open>);

// Fields drop in order: close, then free what the plugin may have been using, then finalize.
#[derive(Debug)]
struct Open {
    object: Object,
    abandoned: Mutex<Vec<Memory>>,
    entries: Entries,
    bootstrap: bool,
    _net: Net,
}

impl Connection {
    fn new(net: &Net, object: Object) -> Self {
        Self(Arc::new(Open {
            object,
            abandoned: Mutex::default(),
            entries: *net.entries(),
            bootstrap: net.config().bootstrap,
            _net: net.clone(),
        }))
    }

    /// The plugin's handle for the connection.
    #[inline]
    pub fn as_raw(&self) -> Opaque {
        self.0.object.raw
    }

    /// Allocates and registers `size` zeroed bytes.
    pub fn buffer(&self, size: usize) -> Result<Buffer> {
        self.register(Memory::new(size)?, 0..size)
    }

    /// Registers a range of `memory`.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub fn register(&self, memory: Memory, range: Range<usize>) -> Result<Buffer> {
        let data = memory.address_of(&range);
        // SAFETY: the buffer keeps the memory alive.
        let handle = unsafe { self.reg_mr(data, range.len(), PTR_HOST) }?;
        Ok(self.wrap(handle, data, range.len(), Some(memory)))
    }

    /// Registers memory of any `kind` by its address or, given a descriptor and an offset in it,
    /// as a dmabuf.
    ///
    /// # Safety
    /// The memory is of that kind, outlives the connection, and is not borrowed during requests.
    pub unsafe fn register_foreign(
        &self,
        data: *mut c_void,
        size: usize,
        kind: c_int,
        dmabuf: Option<(BorrowedFd<'_>, u64)>,
    ) -> Result<Buffer> {
        let mut handle = null_mut();
        if let Some((fd, offset)) = dmabuf {
            let entry = (self.entries().reg_mr_dma_buf).ok_or(Error::NoEntry("regMrDmaBuf"))?;
            let (comm, fd) = (self.as_raw(), fd.as_raw_fd());
            // SAFETY: the caller's promise.
            check("regMrDmaBuf", unsafe {
                entry(comm, data, size, kind, offset, fd, &mut handle)
            })?;
        } else {
            // SAFETY: the caller's promise.
            handle = unsafe { self.reg_mr(data, size, kind) }?;
        }
        Ok(self.wrap(handle, data, size, None))
    }

    unsafe fn reg_mr(&self, data: *mut c_void, size: usize, kind: c_int) -> Result<Opaque> {
        let (comm, mut handle) = (self.as_raw(), null_mut());
        // SAFETY: the connection is open, and the caller vouches for the memory.
        check("regMr", unsafe {
            match self.entries().reg_mr {
                Versioned::Old(reg_mr) => reg_mr(comm, data, narrow(size)?, kind, &mut handle),
                Versioned::New(reg_mr) => reg_mr(comm, data, size, kind, &mut handle),
            }
        })?;
        Ok(handle)
    }

    fn wrap(
        &self,
        handle: Opaque,
        data: *mut c_void,
        size: usize,
        memory: Option<Memory>,
    ) -> Buffer {
        let (handle, connection) = (Some(handle), self.clone());
        Buffer(Arc::new(Region {
            handle,
            data,
            size,
            connection,
            memory,
        }))
    }

    fn close(self) -> Result<()> {
        let mut open =
            Arc::into_inner(self.0).expect("buffers are dropped before their connection");
        open.object.close()
    }

    #[inline]
    pub(crate) fn handle_of(&self, part: &Part<'_>) -> Opaque {
        let ours = Arc::ptr_eq(&part.buffer.0.connection.0, &self.0);
        assert!(ours, "the buffer is registered with another connection");
        part.buffer.as_raw()
    }

    /// Keeps memory until the connection is closed.
    pub(crate) fn keep(&self, memory: Memory) {
        (self
            .0
            .abandoned
            .lock()
            .unwrap_or_else(PoisonError::into_inner))
        .push(memory);
    }

    #[inline]
    pub(crate) fn entries(&self) -> &Entries {
        &self.0.entries
    }

    #[inline]
    pub(crate) fn is_bootstrap(&self) -> bool {
        self.0.bootstrap
    }
}

macro_rules! end {
    ($(#[$doc:meta])+ $name:ident, $call:literal, $close:ident) => {
        $(#[$doc])+
        #[derive(Debug)]
        pub struct $name(Connection);

        impl $name {
            pub(crate) fn new(net: &Net, raw: Opaque) -> Self {
                Self(Connection::new(net, Object::new(raw, $call, net.entries().$close)))
            }

            /// Closes now, and reports the result that dropping would ignore.
            ///
            /// # Panics
            /// If one of its buffers or open requests is still alive.
            pub fn close(self) -> Result<()> {
                self.0.close()
            }
        }

        impl Deref for $name {
            type Target = Connection;

            fn deref(&self) -> &Connection {
                &self.0
            }
        }
    };
}

end! {
    /// The end that connected, and sends. It is closed after its buffers.
    Sender, "closeSend", close_send
}
end! {
    /// The end that accepted, and receives. It is closed after its buffers.
    Receiver, "closeRecv", close_recv
}

impl Sender {
    /// Calls `isend` once. `None` means "call again".
    #[inline]
    pub fn isend(&mut self, part: Part<'_>) -> Result<Option<Request>> {
        // SAFETY: the request keeps the part alive.
        Ok(Request::new(unsafe { self.isend_raw(part) }?, &[part]))
    }

    /// # Safety
    /// The part stays alive and unchanged until the request is done.
    #[inline]
    pub(crate) unsafe fn isend_raw(&mut self, part: Part<'_>) -> Result<Opaque> {
        let Part {
            data, size, tag, ..
        } = part;
        let (comm, region, mut raw) = (self.as_raw(), self.handle_of(&part), null_mut());
        let step = if self.is_bootstrap() {
            null_mut()
        } else {
            part.step
        };
        // SAFETY: the part is registered with this connection, and the caller keeps it alive.
        check("isend", unsafe {
            match self.entries().transfer {
                Transfer::V6(isend, _) => isend(comm, data, narrow(size)?, tag, region, &mut raw),
                Transfer::V9(isend, _) => isend(comm, data, size, tag, region, &mut raw),
                Transfer::V10(isend, _) => isend(comm, data, size, tag, region, step, &mut raw),
            }
        })?;
        Ok(raw)
    }
}

impl Receiver {
    /// Calls `irecv` once, for a group of 1 to [`MAX_GROUP`] buffers. `None` means "call again".
    #[inline]
    pub fn irecv(&mut self, parts: &[Part<'_>]) -> Result<Option<Request>> {
        self.post(parts, null_mut())
    }

    /// Calls `irecv` once as the LL protocols do, which lets the plugin skip the completion.
    ///
    /// # Safety
    /// The request may be done before the data is there. The caller neither borrows nor frees the
    /// buffer until it knows by other means that the data has landed.
    pub unsafe fn irecv_optional(&mut self, part: Part<'_>) -> Result<Option<Request>> {
        self.post(
            &[part],
            ptr::without_provenance_mut(OPTIONAL_RECV_COMPLETION),
        )
    }

    /// Calls `iflush` for the received parts. `None` means "already flushed".
    pub fn iflush(&mut self, parts: &[Part<'_>]) -> Result<Option<Request>> {
        let (mut group, mut raw) = (Group::of(self, parts), null_mut());
        let mut sizes = group.narrow_sizes()?;
        let (data, regions) = (group.data.as_mut_ptr(), group.regions.as_mut_ptr());
        // SAFETY: the arrays hold `count` parts, which the request keeps alive.
        check("iflush", unsafe {
            (self.entries().iflush)(
                self.as_raw(),
                group.count,
                data,
                sizes.as_mut_ptr(),
                regions,
                &mut raw,
            )
        })?;
        Ok(Request::new(raw, parts))
    }

    #[inline]
    fn post(&mut self, parts: &[Part<'_>], raw: Opaque) -> Result<Option<Request>> {
        // SAFETY: the request keeps the parts alive.
        Ok(Request::new(unsafe { self.irecv_raw(parts, raw) }?, parts))
    }

    /// # Safety
    /// The parts stay alive and unborrowed until the request is done.
    #[inline]
    pub(crate) unsafe fn irecv_raw(
        &mut self,
        parts: &[Part<'_>],
        mut raw: Opaque,
    ) -> Result<Opaque> {
        let mut group = Group::of(self, parts);
        let (comm, count) = (self.as_raw(), group.count);
        let mut narrow_sizes = match self.entries().transfer {
            Transfer::V6(..) => group.narrow_sizes()?,
            _ => ArrayVec::new(),
        };
        let (data, sizes) = (group.data.as_mut_ptr(), group.sizes.as_mut_ptr());
        let (tags, regions) = (group.tags.as_mut_ptr(), group.regions.as_mut_ptr());
        let steps = if self.is_bootstrap() {
            null_mut()
        } else {
            group.steps.as_mut_ptr()
        };
        // SAFETY: the arrays hold `count` parts, which the caller keeps alive.
        check("irecv", unsafe {
            match self.entries().transfer {
                Transfer::V6(_, irecv) => irecv(
                    comm,
                    count,
                    data,
                    narrow_sizes.as_mut_ptr(),
                    tags,
                    regions,
                    &mut raw,
                ),
                Transfer::V9(_, irecv) => irecv(comm, count, data, sizes, tags, regions, &mut raw),
                Transfer::V10(_, irecv) => {
                    irecv(comm, count, data, sizes, tags, regions, steps, &mut raw)
                }
            }
        })?;
        Ok(raw)
    }
}

/// The parallel arrays that `irecv` and `iflush` take.
#[derive(Default)]
struct Group {
    count: c_int,
    data: ArrayVec<*mut c_void, MAX_GROUP>,
    sizes: ArrayVec<usize, MAX_GROUP>,
    tags: ArrayVec<c_int, MAX_GROUP>,
    regions: ArrayVec<Opaque, MAX_GROUP>,
    steps: ArrayVec<Opaque, MAX_GROUP>,
}

impl Group {
    #[inline]
    fn of(connection: &Connection, parts: &[Part<'_>]) -> Self {
        assert!(
            (1..=MAX_GROUP).contains(&parts.len()),
            "a group has 1 to {MAX_GROUP} buffers"
        );
        let mut group = Self::default();
        for part in parts {
            group.count += 1;
            group.data.push(part.data);
            group.sizes.push(part.size);
            group.tags.push(part.tag);
            group.regions.push(connection.handle_of(part));
            group.steps.push(part.step);
        }
        group
    }

    fn narrow_sizes(&self) -> Result<ArrayVec<c_int, MAX_GROUP>> {
        self.sizes.iter().copied().map(narrow).collect()
    }
}
