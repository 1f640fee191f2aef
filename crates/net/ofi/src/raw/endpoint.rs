//! An endpoint and its transfers.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::rc::Rc;

use fabtrace_fabric::{Address, Error, MAX_ADDRESS, Refusal, Remote};
use libfabric_sys as sys;

use super::object::Object;
use super::{AddressVector, CompletionQueue, Domain, EventQueue, Info};

/// This process's side of a transfer.
///
/// Whoever posts it promises that the range, its registration and the context stay valid, and are
/// left to the provider, until the completion is read or the endpoint is closed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Local {
    pub(crate) range: libc::iovec,
    /// Null where the provider needs no registration.
    pub(crate) descriptor: *mut c_void,
    pub(crate) context: *mut sys::fi_context2,
}

/// A reliable, connectionless endpoint.
#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(super) object: Object<sys::fid_ep>,
    _queue: Rc<CompletionQueue>,
    _events: Option<Rc<EventQueue>>,
    _peers: Rc<AddressVector>,
    _domain: Rc<Domain>,
}

impl Endpoint {
    /// Opens an endpoint that takes options but no transfers until [`Self::enable`]. `info` is the
    /// domain's own, or a copy of it.
    pub(crate) fn open(
        domain: &Rc<Domain>,
        info: &Info,
        queue: &Rc<CompletionQueue>,
        events: Option<&Rc<EventQueue>>,
        peers: &Rc<AddressVector>,
    ) -> Result<Self, Error> {
        // SAFETY: the entry is like the one that opened the domain, and the provider copies it. The
        // endpoint keeps the domain, and all that it is bound to.
        let object = unsafe {
            let object = domain.child("fi_endpoint", |ops| ops.endpoint, info.as_raw())?;
            object.bind("fi_ep_bind", &queue.object, sys::FI_SEND | sys::FI_RECV)?;
            object.bind("fi_ep_bind", &peers.object, 0)?;
            if let Some(events) = events {
                object.bind("fi_ep_bind", &events.object, 0)?;
            }
            object
        };
        Ok(Self {
            object,
            _queue: Rc::clone(queue),
            _events: events.cloned(),
            _peers: Rc::clone(peers),
            _domain: Rc::clone(domain),
        })
    }

    /// Sets an option of type `bool`, or gives the positive error code.
    pub(crate) fn set_flag(&self, option: c_int, value: bool) -> Result<(), c_int> {
        self.set(option, value)
    }

    /// The same for an option of type `size_t`.
    pub(crate) fn set_count(&self, option: c_int, value: usize) -> Result<(), c_int> {
        self.set(option, value)
    }

    fn set<T>(&self, option: c_int, value: T) -> Result<(), c_int> {
        let (raw, fid) = (self.object.as_raw(), self.object.fid());
        let (value, len) = (ptr::from_ref(&value).cast(), size_of::<T>());
        // SAFETY: the endpoint is open, and the length is the value's.
        match unsafe { ((*(*raw).ops).setopt)(fid, sys::FI_OPT_ENDPOINT, option, value, len) } {
            0 => Ok(()),
            code => Err(-code),
        }
    }

    /// The value of an option of `N` bytes, if the provider has it.
    pub(crate) fn option<const N: usize>(&self, option: c_int) -> Option<[u8; N]> {
        #[repr(align(8))]
        struct Aligned<T>(T);
        let (raw, fid) = (self.object.as_raw(), self.object.fid());
        let (mut value, mut len) = (Aligned([0; N]), N);
        let room = value.0.as_mut_ptr().cast();
        // SAFETY: the endpoint is open, and the length is the value's.
        let code =
            unsafe { ((*(*raw).ops).getopt)(fid, sys::FI_OPT_ENDPOINT, option, room, &mut len) };
        (code == 0).then_some(value.0)
    }

    /// Starts the endpoint, and gives its address.
    pub(crate) fn enable(&self) -> Result<Address, Error> {
        self.object.enable("fi_enable")?;
        let (raw, fid) = (self.object.as_raw(), self.object.fid());
        let (mut name, mut len) = ([0; MAX_ADDRESS], MAX_ADDRESS);
        // SAFETY: the endpoint is open, and the length is the buffer's.
        let code = unsafe { ((*(*raw).cm).getname)(fid, name.as_mut_ptr().cast(), &mut len) };
        self.object.library.check("fi_getname", code)?;
        Ok(name.into_iter().take(len).collect())
    }

    /// # Safety
    ///
    /// See [`Local`].
    #[inline]
    pub(crate) unsafe fn recv(&self, mut local: Local) -> Result<(), Refusal> {
        let (raw, message) = (self.object.as_raw(), local.message(sys::FI_ADDR_UNSPEC));
        // SAFETY: by the caller's promise.
        let code = unsafe { ((*(*raw).msg).recvmsg)(raw, &message, sys::FI_COMPLETION) };
        self.posted("fi_recvmsg", code)
    }

    /// # Safety
    ///
    /// See [`Local`]. `peer` must be in the endpoint's address vector.
    #[inline]
    pub(crate) unsafe fn send(
        &self,
        mut local: Local,
        peer: u64,
        flags: u64,
    ) -> Result<(), Refusal> {
        let (raw, message) = (self.object.as_raw(), local.message(peer));
        // SAFETY: by the caller's promise.
        let code = unsafe { ((*(*raw).msg).sendmsg)(raw, &message, sys::FI_COMPLETION | flags) };
        self.posted("fi_sendmsg", code)
    }

    /// # Safety
    ///
    /// As for [`Self::send`].
    #[inline]
    pub(crate) unsafe fn write(
        &self,
        mut local: Local,
        peer: u64,
        target: Remote,
        data: u32,
        flags: u64,
    ) -> Result<(), Refusal> {
        let (raw, target) = (self.object.as_raw(), local.facing(target));
        let message = local.rma(peer, &target, data);
        // SAFETY: by the caller's promise.
        let code = unsafe { ((*(*raw).rma).writemsg)(raw, &message, sys::FI_COMPLETION | flags) };
        self.posted("fi_writemsg", code)
    }

    /// # Safety
    ///
    /// As for [`Self::send`].
    #[inline]
    pub(crate) unsafe fn read(
        &self,
        mut local: Local,
        peer: u64,
        source: Remote,
    ) -> Result<(), Refusal> {
        let (raw, source) = (self.object.as_raw(), local.facing(source));
        let message = local.rma(peer, &source, 0);
        // SAFETY: by the caller's promise.
        let code = unsafe { ((*(*raw).rma).readmsg)(raw, &message, sys::FI_COMPLETION) };
        self.posted("fi_readmsg", code)
    }

    #[inline]
    fn posted(&self, call: &'static str, code: isize) -> Result<(), Refusal> {
        match -code as c_int {
            0 => Ok(()),
            sys::FI_EAGAIN => Err(Refusal::Busy),
            code => Err(self.object.library.error(call, code).into()),
        }
    }
}

impl Local {
    fn message(&mut self, peer: u64) -> sys::fi_msg {
        sys::fi_msg {
            msg_iov: &self.range,
            desc: &mut self.descriptor,
            iov_count: 1,
            addr: peer,
            context: self.context.cast(),
            data: 0,
        }
    }

    /// The remote range of the same length.
    fn facing(&self, remote: Remote) -> sys::fi_rma_iov {
        sys::fi_rma_iov {
            addr: remote.address,
            len: self.range.iov_len,
            key: remote.key,
        }
    }

    fn rma(&mut self, peer: u64, remote: &sys::fi_rma_iov, data: u32) -> sys::fi_msg_rma {
        sys::fi_msg_rma {
            msg_iov: &self.range,
            desc: &mut self.descriptor,
            iov_count: 1,
            addr: peer,
            rma_iov: remote,
            rma_iov_count: 1,
            context: self.context.cast(),
            data: data.into(),
        }
    }
}
