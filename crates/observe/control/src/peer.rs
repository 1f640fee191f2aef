//! Who is at the other end of a socket.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

/// Its user. A peer outside our pid namespace has the pid 0, which rustix's own call cannot give.
#[expect(unsafe_code)]
pub(crate) fn user(stream: &UnixStream) -> io::Result<u32> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: u32::MAX,
        gid: u32::MAX,
    };
    let (into, mut size) = (
        (&raw mut peer).cast(),
        size_of::<libc::ucred>() as libc::socklen_t,
    );
    // SAFETY: the kernel writes at most `size` bytes, and any bytes are valid there.
    match unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            into,
            &mut size,
        )
    } {
        0 => Ok(peer.uid),
        _ => Err(io::Error::last_os_error()),
    }
}
