//! The sockets that the tcp provider opens for our endpoints.
//!
//! The provider does not tell its descriptors, so they are found by their addresses. That lets
//! them be taken from forked children, which would otherwise hold our ports.

use std::cell::Cell;
use std::ffi::c_int;
use std::fs::{self, File};
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::address;

/// Which end of a socket has the claimed address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    /// Ours: an endpoint's listener and the connections that it accepted.
    Local,
    /// The other: the connections made to a peer's endpoint.
    Remote,
}

type Claims = Vec<(Side, SocketAddr)>;

static CLAIMS: Mutex<Claims> = Mutex::new(Vec::new());

thread_local! {
    /// The lock, which the forking thread holds so that the child gets the list whole.
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Claims>>>> = const { Cell::new(None) };
}

/// Marks the TCP sockets with one address as the provider's, until it is dropped.
#[derive(Debug)]
pub(crate) struct Claim(Side, SocketAddr);

impl Claim {
    pub(crate) fn new(side: Side, address: SocketAddr) -> Self {
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the library is never unloaded. The child's handler takes no lock but the
            // allocator's, which the C library resets first.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        claims().push((side, address));
        Self(side, address)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claims = claims();
        if let Some(index) = claims.iter().position(|&claim| claim == (self.0, self.1)) {
            claims.swap_remove(index);
        }
    }
}

/// Shuts down the sockets of endpoints that are about to close. Data already sent is delivered.
pub(crate) fn hang_up<'a>(claims: impl Iterator<Item = &'a Claim>) {
    let claims: Claims = claims.map(|claim| (claim.0, claim.1)).collect();
    for socket in find(&claims) {
        // SAFETY: the socket belongs to an endpoint that the caller holds, so it stays open.
        unsafe { libc::shutdown(socket, libc::SHUT_RDWR) };
    }
}

fn claims() -> MutexGuard<'static, Claims> {
    CLAIMS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(claims())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut claims) = FORKING.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    let sockets = find(&std::mem::take(&mut *claims));
    if let Ok(null) = File::open("/dev/null") {
        for socket in sockets {
            // SAFETY: the provider never runs in the child. Replacing the descriptor, rather than
            // closing it, keeps its number from being reused.
            unsafe { libc::dup3(null.as_raw_fd(), socket, libc::O_CLOEXEC) };
        }
    }
}

/// This process's descriptors that match any of `claims`.
fn find(claims: &[(Side, SocketAddr)]) -> Vec<RawFd> {
    if claims.is_empty() {
        return Vec::new();
    }
    let entries = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let claimed = |fd, side| name(fd, side).is_some_and(|name| claims.contains(&(side, name)));
    descriptors
        .filter(|&fd| (claimed(fd, Side::Local) || claimed(fd, Side::Remote)) && is_stream(fd))
        .collect()
}

fn name(fd: RawFd, side: Side) -> Option<SocketAddr> {
    let call = match side {
        Side::Local => libc::getsockname,
        Side::Remote => libc::getpeername,
    };
    let mut bytes = [0u8; size_of::<libc::sockaddr_in6>()];
    let mut len = bytes.len() as libc::socklen_t;
    // SAFETY: the length is the buffer's, and asking about any descriptor is harmless.
    let code = unsafe { call(fd, bytes.as_mut_ptr().cast(), &mut len) };
    address::socket(&bytes).filter(|_| code == 0)
}

fn is_stream(fd: RawFd) -> bool {
    let (mut kind, mut len) = (0 as c_int, size_of::<c_int>() as libc::socklen_t);
    // SAFETY: as in `name`.
    unsafe {
        libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_TYPE,
            (&raw mut kind).cast(),
            &mut len,
        )
    };
    kind == libc::SOCK_STREAM
}
