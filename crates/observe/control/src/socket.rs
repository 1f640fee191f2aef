//! The sockets in the run folder, named `PID.RANK.ID.JOB.sock`.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use fabtrace_guest::fork::Private;
use fabtrace_rundir::RunDir;
use fabtrace_sink::event::Process;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const EXTENSION: &str = "sock";

/// A process that has a socket. Its name says enough to choose it while it is stopped.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    /// The rank that the launcher gave it.
    pub rank: Option<u32>,
    /// Its process id.
    pub pid: u32,
    job: Option<String>,
    pub(crate) path: PathBuf,
}

impl Target {
    /// Whether its job has this id.
    pub fn is_of_job(&self, id: &str) -> bool {
        self.job == Some(job_mark(id))
    }
}

/// A job's id may not fit in the name of a socket, so this is its FNV-1a hash.
fn job_mark(id: &str) -> String {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", id.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

pub(crate) fn targets(dir: &RunDir) -> io::Result<Vec<Target>> {
    let parse = |path: PathBuf| {
        let mut parts = path.file_name()?.to_str()?.split('.');
        let (pid, rank) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok());
        let job = parts.nth(1).map(str::to_owned);
        Some(Target {
            rank,
            pid,
            job,
            path,
        })
    };
    let mut targets = Vec::from_iter(dir.files(EXTENSION)?.into_iter().filter_map(parse));
    targets.sort();
    Ok(targets)
}

/// Listens, and returns the socket's path.
pub(crate) fn listen(dir: &RunDir, who: &Process) -> io::Result<(Private<UnixListener>, PathBuf)> {
    bind(dir, who).map_err(|error| {
        let message = format!("cannot make a socket in {}: {error}", dir.path().display());
        io::Error::new(error.kind(), message)
    })
}

fn bind(dir: &RunDir, who: &Process) -> io::Result<(Private<UnixListener>, PathBuf)> {
    let job = job_mark(who.job.as_str());
    let stem = format!("{}.{}.{:08x}.{job}", who.pid, who.rank, who.process as u32);
    let [unready, path] = ["part", EXTENSION].map(|end| dir.entry(format!("{stem}.{end}")));
    // Until it listens it refuses connections, and would be taken for a leftover.
    let listener = Private::open(|| UnixListener::bind(&unready))?;
    (listener.set_nonblocking(true))
        .and_then(|()| fs::set_permissions(&unready, Permissions::from_mode(0o600)))
        .and_then(|()| fs::rename(&unready, &path))
        .inspect_err(|_| _ = fs::remove_file(&unready))?;
    Ok((listener, path))
}

/// Connects without waiting, as the queue of a stopped process may be full. Returns `None` if the
/// process has ended, and removes its socket.
pub(crate) fn connect(path: &Path) -> io::Result<Option<Private<UnixStream>>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    let stream = Private::open(|| socket().map(UnixStream::from))?;
    match net::connect(&*stream, &SocketAddrUnix::new(path)?) {
        Err(rustix::io::Errno::CONNREFUSED | rustix::io::Errno::NOENT) => {
            // Someone else may be removing it too.
            let _ = fs::remove_file(path);
            return Ok(None);
        }
        connected => connected?,
    }
    stream.set_nonblocking(false)?;
    Ok(Some(stream))
}

/// Removes the sockets of processes that have ended.
pub(crate) fn prune(dir: &RunDir) {
    for target in targets(dir).unwrap_or_default() {
        let _ = connect(&target.path);
    }
}
