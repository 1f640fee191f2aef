//! Reports requests through NCCL's profiler callback, and learns their operation in return.

use std::ptr;

use fabtrace_profiler::join::{PLUGIN_ID, Request};
use fabtrace_transport::Label;
use nccl_abi::net::Opaque;
use nccl_abi::{NetEvent, ProfilerCallback};

/// Starts a request's profiler event. The label's cookie is its handle, or 0.
///
/// # Safety
///
/// `step` is null, or the `pHandle` of the current call from the NCCL that gave `callback`.
#[inline]
pub(super) unsafe fn start(
    callback: Option<ProfilerCallback>,
    step: Opaque,
    mut request: Request,
) -> Label {
    let mut event = ptr::null_mut();
    // NCCL follows `step` unchecked, and its bootstrap passes null.
    if let Some(callback) = callback.filter(|_| !step.is_null()) {
        // SAFETY: the caller's promise, and both other pointers outlive the call.
        unsafe {
            callback(
                &raw mut event,
                NetEvent::START,
                step,
                PLUGIN_ID,
                (&raw mut request).cast(),
            )
        };
    }
    Label {
        op: request.op,
        cookie: event.expose_provenance() as u64,
    }
}

/// Stops the event that [`start`] began, if it began one.
///
/// # Safety
///
/// `cookie` came from [`start`] with this callback, and has not been stopped.
#[inline]
pub(super) unsafe fn stop(callback: Option<ProfilerCallback>, cookie: u64) {
    if let Some(callback) = callback.filter(|_| cookie != 0) {
        let mut event = ptr::with_exposed_provenance_mut(cookie as usize);
        // SAFETY: the caller's promise. A stop reads nothing but the event.
        unsafe {
            callback(
                &raw mut event,
                NetEvent::STOP,
                ptr::null_mut(),
                PLUGIN_ID,
                ptr::null_mut(),
            )
        };
    }
}
