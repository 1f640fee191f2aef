//! The plain TCP connections over which the leader and the members talk.
//!
//! They owe nothing to the plugin, so a host whose plugin or fabric is broken can still say so.

mod line;
mod roll;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use socket2::{Domain, Socket, Type};

pub(crate) use self::line::Line;
pub(crate) use self::roll::{Attendance, Roll};
use crate::Meeting;

/// Every path takes segments of this size, so a host whose MTU is wrong can still report.
const SEGMENT_SIZE: u32 = 536;
const DIAL_LIMIT: Duration = Duration::from_secs(2);
const REDIAL_AFTER: Duration = Duration::from_millis(200);

/// Listens on the meeting place's address if this host has it, and otherwise on all. A name may mean
/// another address to the others than it does here, and an address may be translated on its way.
fn listen(meeting: &Meeting) -> anyhow::Result<Socket> {
    let own = match &*meeting.host {
        "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
        host => host.parse::<IpAddr>().ok(),
    };
    let any = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let mut attempts = (own.into_iter().chain(any)).map(|ip| bind((ip, meeting.port).into()));
    (attempts.find(|attempt| !attempt.as_ref().is_err_and(is_foreign)))
        .unwrap_or_else(|| Err(ErrorKind::AddrNotAvailable.into()))
        .with_context(|| {
            format!("rank 0 cannot listen on {meeting} (--meet chooses another place)")
        })
}

/// Connects to the meeting place, as soon as it is there.
pub(crate) fn dial(meeting: &Meeting, deadline: Instant) -> io::Result<Line> {
    loop {
        let attempt = resolve(meeting, deadline).and_then(|all| dial_any(&all, deadline));
        match attempt {
            Err(_) if Instant::now() + REDIAL_AFTER + DIAL_LIMIT / 2 < deadline => {
                thread::sleep(REDIAL_AFTER);
            }
            last => return last,
        }
    }
}

fn dial_any(addresses: &[SocketAddr], deadline: Instant) -> io::Result<Line> {
    let mut error = ErrorKind::AddrNotAvailable.into();
    for &address in addresses.iter().take_while(|_| Instant::now() < deadline) {
        let dialled = socket(address).and_then(|socket| {
            socket.connect_timeout(&address.into(), left_until(deadline).min(DIAL_LIMIT))?;
            // While nothing listens on a local port, a socket can draw it and reach itself.
            if socket.local_addr()? == socket.peer_addr()? {
                return Err(ErrorKind::ConnectionRefused.into());
            }
            Line::over_tcp(socket)
        });
        match dialled {
            Ok(line) => return Ok(line),
            Err(latest) => error = latest,
        }
    }
    Err(error)
}

/// The resolver has no time limit of its own that would do, so it gets a thread.
fn resolve(meeting: &Meeting, deadline: Instant) -> io::Result<Vec<SocketAddr>> {
    let (answer, answered) = mpsc::channel();
    let name = (meeting.host.clone(), meeting.port);
    thread::Builder::new().spawn(move || answer.send(name.to_socket_addrs()))?;
    let late = |_| io::Error::new(ErrorKind::TimedOut, "the name was not resolved in time");
    let mut addresses = Vec::from_iter(
        answered
            .recv_timeout(left_until(deadline))
            .map_err(late)??,
    );
    addresses.sort_unstable();
    addresses.dedup();
    Ok(addresses)
}

fn bind(address: SocketAddr) -> io::Result<Socket> {
    let socket = socket(address)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

fn socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_tcp_mss(SEGMENT_SIZE)?;
    Ok(socket)
}

/// Whether the address, or its whole family, is not this host's.
fn is_foreign(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(
        Errno::from_io_error(error),
        Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT)
    )
}

fn left_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}
