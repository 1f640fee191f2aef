//! NVTX's domains and ranges as owning types.

use std::ffi::CString;
use std::sync::Arc;

use nvtx::sys::{self, ColorType, MessageType, PayloadType, ffi};

/// How a range or mark looks.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Style {
    pub(crate) name: &'static str,
    pub(crate) colour: u32,
}

/// A row of the timeline, destroyed when it is dropped.
pub(crate) struct Domain {
    handle: ffi::nvtxDomainHandle_t,
    /// The attributes of each style, with its name registered.
    styles: Vec<sys::EventAttributes>,
}

// SAFETY: the pointers are opaque handles, and NVTX may be called from any thread.
unsafe impl Send for Domain {}
// SAFETY: as for `Send`.
unsafe impl Sync for Domain {}

impl Domain {
    /// Makes a domain whose ranges and marks name their style by its place in `styles`. Gives
    /// `None` if no profiler listens.
    pub(crate) fn new(name: &str, styles: impl IntoIterator<Item = Style>) -> Option<Arc<Self>> {
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: the name is a C string, which NVTX copies.
        let handle = unsafe { ffi::nvtxDomainCreateA(name.as_ptr()) };
        if handle.is_null() {
            return None;
        }
        let register = |style: Style| {
            let name = CString::new(style.name).unwrap_or_default();
            // SAFETY: the domain was just made, and the name is a C string, which NVTX copies.
            let registered = unsafe { ffi::nvtxDomainRegisterStringA(handle, name.as_ptr()) };
            sys::EventAttributes {
                version: sys::NVTX_VERSION as u16,
                size: sys::NVTX_EVENT_ATTRIBUTES_SIZE as u16,
                category: 0,
                colorType: ColorType::NVTX_COLOR_ARGB.into(),
                color: style.colour,
                payloadType: PayloadType::NVTX_PAYLOAD_UNKNOWN.into(),
                reserved0: 0,
                payload: sys::PayloadValue { ullValue: 0 },
                messageType: MessageType::NVTX_MESSAGE_TYPE_REGISTERED.into(),
                message: sys::MessageValue { registered },
            }
        };
        let styles = styles.into_iter().map(register).collect();
        Some(Arc::new(Self { handle, styles }))
    }

    pub(crate) fn mark(&self, style: usize, bytes: Option<u64>) {
        // SAFETY: the domain is alive, and the attributes outlive the call.
        unsafe { ffi::nvtxDomainMarkEx(self.handle, &self.attributes(style, bytes)) };
    }

    pub(crate) fn range(self: &Arc<Self>, style: usize, bytes: Option<u64>) -> Range {
        // SAFETY: as in `mark`.
        let id =
            unsafe { ffi::nvtxDomainRangeStartEx(self.handle, &self.attributes(style, bytes)) };
        Range {
            domain: Arc::clone(self),
            id,
        }
    }

    fn attributes(&self, style: usize, bytes: Option<u64>) -> sys::EventAttributes {
        let mut attributes = self.styles[style];
        if let Some(bytes) = bytes {
            attributes.payloadType = PayloadType::NVTX_PAYLOAD_TYPE_UNSIGNED_INT64.into();
            attributes.payload.ullValue = bytes;
        }
        attributes
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: the domain is alive, and its ranges have ended, since each holds it.
        unsafe { ffi::nvtxDomainDestroy(self.handle) };
    }
}

/// An open range. It ends when it is dropped, so it ends on every path and before its domain.
pub(crate) struct Range {
    domain: Arc<Domain>,
    id: sys::RangeId,
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: the domain is alive, and the range was started in it.
        unsafe { ffi::nvtxDomainRangeEnd(self.domain.handle, self.id) };
    }
}
