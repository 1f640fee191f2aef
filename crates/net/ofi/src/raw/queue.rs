//! A completion queue.

use std::ffi::{c_char, c_int};
use std::mem::{self, MaybeUninit};
use std::rc::Rc;

use fabtrace_fabric::Error;
use libfabric_sys as sys;

use super::Domain;
use super::library::text;
use super::object::Object;

/// How many completions one read takes.
const BATCH: usize = 32;

/// What a queue reports.
#[derive(Debug)]
pub(crate) enum Entry<'a> {
    Success(&'a sys::fi_cq_data_entry),
    /// The address of the failed operation's context, or 0 if there is none.
    Failure(usize, Box<Error>),
}

/// Where a domain's endpoints report sends and receives alike. Reading it is what drives them.
#[derive(Debug)]
pub(crate) struct CompletionQueue {
    pub(super) object: Object<sys::fid_cq>,
    _domain: Rc<Domain>,
}

impl CompletionQueue {
    /// Opens a queue of `size` entries; 0 leaves the size to the provider. It has no wait object,
    /// which would cost a system call per completion and make tcp start a thread.
    pub(crate) fn open(domain: &Rc<Domain>, size: usize) -> Result<Rc<Self>, Error> {
        // SAFETY: zeros are the defaults, and the queue keeps its domain.
        let object = unsafe {
            let mut attr = sys::fi_cq_attr {
                size,
                format: sys::FI_CQ_FORMAT_DATA,
                ..mem::zeroed()
            };
            domain.child("fi_cq_open", |ops| ops.cq_open, &mut attr)?
        };
        Ok(Rc::new(Self {
            object,
            _domain: Rc::clone(domain),
        }))
    }

    /// Makes progress and hands one batch to `each`. Returns whether more may be waiting.
    #[inline]
    pub(crate) fn read(&self, mut each: impl FnMut(Entry<'_>)) -> bool {
        let mut batch = MaybeUninit::<[sys::fi_cq_data_entry; BATCH]>::uninit();
        let raw = self.object.as_raw();
        // SAFETY: the queue is open, and `batch` has room for that many entries of its format.
        let code = unsafe { ((*(*raw).ops).read)(raw, batch.as_mut_ptr().cast(), BATCH) };
        let Ok(count) = usize::try_from(code) else {
            return match -code as c_int {
                sys::FI_EAGAIN => false,
                sys::FI_EAVAIL => self.read_errors(&mut each),
                code => {
                    each(Entry::Failure(
                        0,
                        self.object.library.error("fi_cq_read", code).into(),
                    ));
                    false
                }
            };
        };
        // SAFETY: the provider filled that many.
        let entries = unsafe { std::slice::from_raw_parts(batch.as_ptr().cast(), count) };
        entries.iter().map(Entry::Success).for_each(each);
        count > 0
    }

    #[cold]
    fn read_errors(&self, each: &mut dyn FnMut(Entry<'_>)) -> bool {
        let failures = std::iter::from_fn(|| self.read_error()).take(BATCH);
        failures.map(each).count() > 0
    }

    fn read_error(&self) -> Option<Entry<'static>> {
        let raw = self.object.as_raw();
        // SAFETY: every field is a number or a pointer. `err_data_size` is an input, and must be 0.
        let mut entry: sys::fi_cq_err_entry = unsafe { mem::zeroed() };
        // SAFETY: the queue is open.
        if unsafe { ((*(*raw).ops).readerr)(raw, &mut entry, 0) } <= 0 {
            return None;
        }
        let call = match entry.flags {
            flags if flags & sys::FI_REMOTE_WRITE != 0 => "a peer's write",
            flags if flags & sys::FI_RECV != 0 => "fi_recvmsg",
            flags if flags & sys::FI_SEND != 0 => "fi_sendmsg",
            flags if flags & sys::FI_WRITE != 0 => "fi_writemsg",
            flags if flags & sys::FI_READ != 0 => "fi_readmsg",
            _ => "fi_cq_readerr",
        };
        let mut error = self.object.library.error(call, entry.err);
        if entry.prov_errno != 0 {
            let mut room = [0 as c_char; 256];
            let (buffer, len) = (room.as_mut_ptr(), room.len() - 1);
            // SAFETY: `err_data` lasts until the next read, and the result is null or a C string.
            let more = unsafe {
                text(((*(*raw).ops).strerror)(
                    raw,
                    entry.prov_errno,
                    entry.err_data,
                    buffer,
                    len,
                ))
            };
            if !more.is_empty() && more != error.detail {
                error.detail = format!("{} (provider: {more})", error.detail);
            }
        }
        Some(Entry::Failure(entry.op_context.addr(), error.into()))
    }
}
