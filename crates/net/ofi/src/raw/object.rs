//! What all of libfabric's objects have in common.

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use fabtrace_fabric::Error;
use fabtrace_guest::fork;
use libfabric_sys as sys;

use super::Library;

/// An open object, closed on drop. `T` is a `fid_*` struct, which starts with a `fid`.
#[derive(Debug)]
pub(super) struct Object<T> {
    pub(super) library: &'static Library,
    raw: NonNull<T>,
}

impl<T> Object<T> {
    /// Takes what `open` stores through its argument.
    ///
    /// # Safety
    ///
    /// If `open` succeeds it must have stored a new object, which is dropped before its parent.
    pub(super) unsafe fn open(
        library: &'static Library,
        call: &'static str,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self, Error> {
        let mut raw = ptr::null_mut();
        library.check(call, open(&mut raw))?;
        let raw = NonNull::new(raw).ok_or_else(|| Error::new(call, "no object was returned"))?;
        Ok(Self { library, raw })
    }

    #[inline]
    pub(super) fn as_raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    pub(super) fn fid(&self) -> *mut sys::fid {
        self.as_raw().cast()
    }

    /// Binds `other` to this object.
    ///
    /// # Safety
    ///
    /// The two must be closed in the order that the provider requires of this binding.
    pub(super) unsafe fn bind<U>(
        &self,
        call: &'static str,
        other: &Object<U>,
        flags: u64,
    ) -> Result<(), Error> {
        // SAFETY: both objects are open.
        let code = unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) };
        self.library.check(call, code)
    }

    pub(super) fn enable(&self, call: &'static str) -> Result<(), Error> {
        let fid = self.fid();
        // SAFETY: the object is open, and the command takes no argument.
        let code = unsafe { ((*(*fid).ops).control)(fid, sys::FI_ENABLE, ptr::null_mut()) };
        self.library.check(call, code)
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // A forked child shares the kernel's side of the object with its parent.
        if fork::in_child() {
            return;
        }
        // SAFETY: the object is open, and is not used again.
        let code = unsafe { ((*(*self.fid()).ops).close)(self.fid()) };
        if let Err(error) = self.library.check("fi_close", code) {
            tracing::warn!("{error} ({})", std::any::type_name::<T>());
        }
    }
}
