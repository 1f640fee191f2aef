//! Passes messages between two ends on one thread, with as little of the host's own time as can be.

use std::ptr::null_mut;

use arrayvec::ArrayVec;
use nccl_abi::net::Opaque;

use crate::error::check;
use crate::{Buffer, Connection, Error, MAX_GROUP, Receiver, Result, Sender};

/// The most messages that are open at once.
const MAX_WINDOW: usize = 8;
/// How often a call is repeated before the plugin counts as stuck.
const MAX_TRIES: usize = 1 << 20;

/// Sends all of `from` to `into`, `window` times at once, and does that `rounds` times. Unlike
/// [`Request`](crate::Request)s, which count references to their buffers, this borrows them.
///
/// # Panics
/// If `window` is more than 8, or a buffer is registered with another connection.
pub fn relay(
    (sender, from): (&mut Sender, &mut Buffer),
    (receiver, into): (&mut Receiver, &mut Buffer),
    window: usize,
    rounds: usize,
) -> Result<()> {
    assert!(window <= MAX_WINDOW, "the window is too wide");
    let (source, target) = (from.all(), [into.all()]);
    // This would otherwise panic with sends open.
    receiver.handle_of(&target[0]);
    let passed = (0..rounds).try_for_each(|_| {
        let mut open = ArrayVec::<Opaque, { 2 * MAX_WINDOW }>::new();
        for _ in 0..window {
            // SAFETY: the buffer stays borrowed until the request is done, or else is kept below.
            open.push(accepted(|| unsafe { sender.isend_raw(source) })?);
        }
        for _ in 0..window {
            // SAFETY: as above.
            open.push(accepted(|| unsafe {
                receiver.irecv_raw(&target, null_mut())
            })?);
        }
        let (sends, receives) = open.split_at(window);
        // SAFETY: each request is open on that connection, and is not used again.
        unsafe {
            sends.iter().try_for_each(|&send| finish(sender, send))?;
            receives.iter().try_for_each(|&recv| finish(receiver, recv))
        }
    });
    passed.inspect_err(|_| [from, into].iter().for_each(|buffer| buffer.0.abandon()))
}

#[inline]
fn accepted(mut post: impl FnMut() -> Result<Opaque>) -> Result<Opaque> {
    for _ in 0..MAX_TRIES {
        let request = post()?;
        if !request.is_null() {
            return Ok(request);
        }
    }
    Err(Error::Stuck("a post to be accepted"))
}

/// # Safety
/// `request` is an open one of this connection's plugin.
#[inline]
unsafe fn finish(connection: &Connection, request: Opaque) -> Result<()> {
    let (mut done, mut sizes) = (0, [0; MAX_GROUP]);
    for _ in 0..MAX_TRIES {
        // SAFETY: the caller's promise, and `sizes` has room for any group.
        check("test", unsafe {
            (connection.entries().test)(request, &mut done, sizes.as_mut_ptr())
        })?;
        if done != 0 {
            return Ok(());
        }
    }
    Err(Error::Stuck("a request to complete"))
}
