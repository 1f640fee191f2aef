//! A fork just as a scraper is accepted. It replaces `accept4`, so it has a program to itself.

use std::ffi::c_int;
use std::net::TcpStream;
use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, mem, thread};

use fabtrace_testkit::{context, soon};
use rustix::process::{Pid, WaitOptions, waitpid};
use support::wait_for;

static ACCEPTED: OnceLock<c_int> = OnceLock::new();

/// Accepts as the C library does, and then dawdles.
#[unsafe(no_mangle)]
unsafe extern "C" fn accept4(
    listener: c_int,
    address: *mut libc::sockaddr,
    len: *mut libc::socklen_t,
    flags: c_int,
) -> c_int {
    // SAFETY: the arguments are the caller's, for this very call.
    let socket = unsafe { libc::syscall(libc::SYS_accept4, listener, address, len, flags) } as _;
    if socket >= 0 && ACCEPTED.set(socket).is_ok() {
        thread::sleep(Duration::from_millis(200));
    }
    socket
}

#[test]
fn a_child_does_not_hold_a_scrapers_connection() {
    let dir = tempfile::tempdir().unwrap();
    let context = context(&[
        ("FABTRACE_DIR", dir.path().to_str().unwrap()),
        ("FABTRACE_PROMETHEUS_ADDR", "127.0.0.1:0"),
    ]);
    let sink = fabtrace_prometheus::start(&context).unwrap();
    let target = fs::read(dir.path().join(context.file_stem() + ".target.json")).unwrap();
    let target: serde_json::Value = serde_json::from_slice(&target).unwrap();
    let _scraper = TcpStream::connect(target[0]["targets"][0].as_str().unwrap()).unwrap();
    let &socket = wait_for("the sink to accept", || ACCEPTED.get());

    // SAFETY: the child makes only async-signal-safe calls, and `stat` is a plain C struct.
    let child = unsafe {
        match libc::fork() {
            0 => {
                let mut stat = mem::zeroed();
                libc::fstat(socket, &mut stat);
                libc::_exit((stat.st_mode & libc::S_IFMT == libc::S_IFSOCK).into())
            }
            child => Pid::from_raw(child).unwrap(),
        }
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child has the socket");
    sink.stop(soon());
}
