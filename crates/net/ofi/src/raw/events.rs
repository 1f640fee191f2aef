//! An event queue, for errors that belong to no operation. Without one, efa aborts the process.

use std::mem;
use std::rc::Rc;

use fabtrace_fabric::Error;
use libfabric_sys as sys;

use super::Domain;
use super::object::Object;

/// Where a domain's endpoints report them. It grows until it is read.
#[derive(Debug)]
pub(crate) struct EventQueue {
    pub(super) object: Object<sys::fid_eq>,
    _domain: Rc<Domain>,
}

impl EventQueue {
    pub(crate) fn open(domain: &Rc<Domain>) -> Result<Rc<Self>, Error> {
        let (library, fabric) = (domain.fabric.library, domain.fabric.as_raw());
        // SAFETY: zeros are the defaults, and the queue keeps the domain, which keeps the fabric.
        let object = unsafe {
            Object::open(library, "fi_eq_open", |out| {
                ((*(*fabric).ops).eq_open)(fabric, &mut mem::zeroed(), out, std::ptr::null_mut())
            })?
        };
        Ok(Rc::new(Self {
            object,
            _domain: Rc::clone(domain),
        }))
    }

    /// Takes the oldest error. An endpoint that is never connected reports nothing else here.
    pub(crate) fn read_error(&self) -> Option<Error> {
        let raw = self.object.as_raw();
        // SAFETY: every field is a number or a pointer. `err_data_size` is an input, and must be 0.
        let mut entry: sys::fi_eq_err_entry = unsafe { mem::zeroed() };
        // SAFETY: the queue is open.
        let size = unsafe { ((*(*raw).ops).readerr)(raw, &mut entry, 0) };
        (size > 0).then(|| self.object.library.error("fi_eq_readerr", entry.err))
    }
}
