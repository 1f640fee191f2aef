//! Reports requests through NCCL's profiler callback, and learns their operation in return.

use std::ptr;

use fabtrace_profiler::join::{PLUGIN_ID, Request};
use fabtrace_transport::Label;
use nccl_abi::net::Opaque;
use nccl_abi::{NetEvent, ProfilerCallback};

use crate::plugin::Client;

/// The callback to report a step through, if it can be.
///
/// # Safety
///
/// As for [`start`].
#[inline]
unsafe fn callback_for(client: &Client, step: Opaque) -> Option<ProfilerCallback> {
    // NCCL follows `step` unchecked, and its bootstrap passes null.
    let callback = client.profiler.filter(|_| !step.is_null())?;
    // NCCL 2.27 also follows a pointer in the step, which it sets only along with the profiler's
    // handle in the first word. That word is never null in 2.26, the other release with this table.
    // SAFETY: the step is a struct of NCCL's that begins with a pointer.
    let is_blank = client.needs_started_steps && unsafe { step.cast::<Opaque>().read() }.is_null();
    (!is_blank).then_some(callback)
}

/// Starts a request's profiler event. The label's cookie is its handle, or 0.
///
/// # Safety
///
/// `step` is null, or the `pHandle` of the current call from the NCCL that is `client`.
#[inline]
pub(super) unsafe fn start(client: &Client, step: Opaque, mut request: Request) -> Label {
    let mut event = ptr::null_mut();
    // SAFETY: the caller's promise.
    if let Some(callback) = unsafe { callback_for(client, step) } {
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
