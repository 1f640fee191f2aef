//! Transfers that are expected to work.

use fabtrace_driver::{Part, Receiver, Request, Sender, poll};

use crate::{limit, pattern};

/// Retries `isend` until it is accepted.
#[track_caller]
pub fn isend(sender: &mut Sender, part: Part<'_>) -> Request {
    poll(limit(), "isend", || sender.isend(part)).expect("isend")
}

/// Retries `irecv` until it is accepted.
#[track_caller]
pub fn irecv(receiver: &mut Receiver, parts: &[Part<'_>]) -> Request {
    poll(limit(), "irecv", || receiver.irecv(parts)).expect("irecv")
}

/// Waits for a request, and gives it back for its sizes.
#[track_caller]
pub fn done(mut request: Request) -> Request {
    request.wait(limit()).expect("the request completes");
    request
}

/// Sends `size` bytes of the pattern of `seed`, and waits.
#[track_caller]
pub fn send_filled(sender: &mut Sender, size: usize, seed: u64) {
    let mut buffer = sender.buffer(size).expect("a send buffer");
    pattern::fill(buffer.bytes_mut(), seed);
    assert_eq!(done(isend(sender, buffer.all())).size(0), size);
}

/// Receives what [`send_filled`] sent, and checks every byte.
#[track_caller]
pub fn recv_checked(receiver: &mut Receiver, size: usize, seed: u64) {
    let mut buffer = receiver.buffer(size).expect("a receive buffer");
    assert_eq!(done(irecv(receiver, &[buffer.all()])).size(0), size);
    pattern::check(buffer.bytes(), seed);
}
