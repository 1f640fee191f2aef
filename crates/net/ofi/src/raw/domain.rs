//! A domain, its address vector and its registrations.

use std::ffi::{c_int, c_void};
use std::rc::Rc;
use std::{mem, ptr};

use fabtrace_fabric::{Address, Buffer, DmaBuf, Error, MAX_ADDRESS};
use libfabric_sys as sys;

use super::object::Object;
use super::{Endpoint, Info};
use crate::gpu::cuda::CuDevice;

/// One NIC, opened for one caller at a time.
#[derive(Debug)]
pub(crate) struct Domain {
    pub(super) object: Object<sys::fid_domain>,
    pub(super) fabric: Object<sys::fid_fabric>,
    pub(crate) info: Info,
}

impl Domain {
    pub(crate) fn open(info: Info) -> Result<Rc<Self>, Error> {
        let library = info.library();
        // SAFETY: the attributes are from `fi_getinfo`, and the fields' order closes the fabric last.
        let (object, fabric) = unsafe {
            let fabric = Object::open(library, "fi_fabric", |out| {
                (library.fabric)(info.get().fabric_attr, out, ptr::null_mut())
            })?;
            let raw = fabric.as_raw();
            let domain = Object::open(library, "fi_domain", |out| {
                ((*(*raw).ops).domain)(raw, info.as_raw(), out, ptr::null_mut())
            })?;
            (domain, fabric)
        };
        Ok(Rc::new(Self {
            object,
            fabric,
            info,
        }))
    }

    /// Opens an object in this domain, through the table entry that `entry` picks.
    ///
    /// # Safety
    ///
    /// `attr` must be valid for that entry, and the object must be dropped before the domain.
    pub(super) unsafe fn child<A, T>(
        &self,
        call: &'static str,
        entry: fn(&sys::ops::fi_ops_domain) -> sys::ops::Open<sys::fid_domain, A, T>,
        attr: *mut A,
    ) -> Result<Object<T>, Error> {
        let raw = self.object.as_raw();
        // SAFETY: the domain is open; the rest is the caller's promise.
        unsafe {
            Object::open(self.object.library, call, |out| {
                entry(&*(*raw).ops)(raw, attr, out, ptr::null_mut())
            })
        }
    }
}

/// The remote endpoints that a domain's endpoints can name.
#[derive(Debug)]
pub(crate) struct AddressVector {
    pub(super) object: Object<sys::fid_av>,
    _domain: Rc<Domain>,
}

impl AddressVector {
    pub(crate) fn open(domain: &Rc<Domain>) -> Result<Rc<Self>, Error> {
        // SAFETY: zeros ask for the provider's defaults, and the vector keeps its domain.
        let object = unsafe { domain.child("fi_av_open", |ops| ops.av_open, &mut mem::zeroed())? };
        Ok(Rc::new(Self {
            object,
            _domain: Rc::clone(domain),
        }))
    }

    pub(crate) fn insert(&self, address: &Address) -> Result<u64, Error> {
        /// The provider takes no length and reads a struct or a C string, so zeros follow.
        #[repr(align(8))]
        struct Padded([u8; 2 * MAX_ADDRESS]);
        let mut padded = Padded([0; _]);
        padded.0[..address.len()].copy_from_slice(address);
        let (raw, bytes) = (self.object.as_raw(), padded.0.as_ptr().cast());
        let mut handle = sys::FI_ADDR_NOTAVAIL;
        // SAFETY: the vector is open, and `padded` is as large as any address.
        let count =
            unsafe { ((*(*raw).ops).insert)(raw, bytes, 1, &mut handle, 0, ptr::null_mut()) };
        self.object.library.check("fi_av_insert", count)?;
        if count != 1 || handle == sys::FI_ADDR_NOTAVAIL {
            return Err(Error::new(
                "fi_av_insert",
                "the provider refused the address",
            ));
        }
        Ok(handle)
    }

    /// # Safety
    ///
    /// `handle` must be from [`Self::insert`], and is not to be used again.
    pub(crate) unsafe fn remove(&self, mut handle: u64) -> Result<(), Error> {
        let raw = self.object.as_raw();
        // SAFETY: the vector is open; the rest is the caller's promise.
        let code = unsafe { ((*(*raw).ops).remove)(raw, &mut handle, 1, 0) };
        self.object.library.check("fi_av_remove", code)
    }
}

/// What to register.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Registration {
    pub(crate) buffer: Buffer,
    /// `FI_SEND`, `FI_REMOTE_WRITE` and so on.
    pub(crate) access: u64,
    /// Ignored by a provider that picks its own.
    pub(crate) key: u64,
    /// The GPU that holds the buffer, if one does.
    pub(crate) gpu: Option<CuDevice>,
    pub(crate) dmabuf: Option<DmaBuf>,
}

/// Memory that one domain may use.
#[derive(Debug)]
pub(crate) struct MemoryRegion {
    object: Object<sys::fid_mr>,
    /// A provider refuses to close an endpoint before the regions bound to it.
    _endpoint: Option<Rc<Endpoint>>,
    _domain: Rc<Domain>,
}

impl MemoryRegion {
    /// Registers memory, and binds it to `endpoint` as `FI_MR_ENDPOINT` requires.
    pub(crate) fn register(
        domain: &Rc<Domain>,
        what: Registration,
        endpoint: Option<&Rc<Endpoint>>,
    ) -> Result<Self, Error> {
        let start = ptr::with_exposed_provenance_mut::<c_void>(what.buffer.address());
        let len = what.buffer.len();
        let range = libc::iovec {
            iov_base: start,
            iov_len: len,
        };
        let dmabuf = what.dmabuf.map(|DmaBuf { fd, offset }| sys::fi_mr_dmabuf {
            fd,
            offset,
            len,
            base_addr: start.wrapping_byte_sub(offset as usize),
        });
        let (mr_iov, flags) = match &dmabuf {
            Some(dmabuf) => (ptr::from_ref(dmabuf).cast(), sys::FI_MR_DMABUF),
            None => (ptr::from_ref(&range), 0),
        };
        let attr = sys::fi_mr_attr {
            mr_iov,
            iov_count: 1,
            access: what.access,
            requested_key: what.key,
            iface: what.gpu.map_or(sys::FI_HMEM_SYSTEM, |_| sys::FI_HMEM_CUDA),
            device: sys::fi_mr_device {
                cuda: what.gpu.map_or(0, c_int::from),
                rest: 0,
            },
            // SAFETY: every field is a number or a pointer.
            ..unsafe { mem::zeroed() }
        };
        let (raw, fid) = (domain.object.as_raw(), domain.object.fid());
        // SAFETY: a `Buffer` stays allocated while it is registered, and the region keeps its domain.
        let object = unsafe {
            Object::open(domain.object.library, "fi_mr_regattr", |out| {
                ((*(*raw).mr).regattr)(fid, &attr, flags, out)
            })?
        };
        if let Some(endpoint) = endpoint {
            // SAFETY: the region keeps the endpoint open.
            unsafe { object.bind("fi_mr_bind", &endpoint.object, 0)? };
            object.enable("fi_mr_enable")?;
        }
        Ok(Self {
            object,
            _endpoint: endpoint.cloned(),
            _domain: Rc::clone(domain),
        })
    }

    #[inline]
    pub(crate) fn descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        unsafe { (*self.object.as_raw()).mem_desc }
    }

    #[inline]
    pub(crate) fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.object.as_raw()).key }
    }
}
