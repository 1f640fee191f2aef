//! Lifelines as non-blocking TCP sockets, which the kernel keeps alive and times out.

use std::collections::HashMap;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use fabtrace_fabric::{Error, Lifelines, Line, LineEvent, Loss, PortRange, Way};
use fabtrace_guest::fork::Private;
use rustix::event::{Timespec, epoll};
use socket2::{Domain, Socket, TcpKeepalive, Type};

const LISTENER: Line = Line(0);
/// How many sockets, and how many bytes of each, one poll takes. It keeps a poll short.
const BATCH: usize = 256;
const READ_SIZE: usize = 2048;
/// More unsent bytes than the protocol ever has: the peer is asking without listening.
const MAX_UNSENT: usize = 16 << 10;

#[derive(Debug)]
struct Stream {
    socket: Private<Socket>,
    unsent: Vec<u8>,
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Closing does not tell the peer while a new child still has a copy.
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

#[derive(Debug)]
pub(super) struct TcpLifelines {
    epoll: Private<OwnedFd>,
    /// With their addresses, the usual one first.
    listeners: Vec<(Private<Socket>, SocketAddr)>,
    stack: u16,
    timeout: Duration,
    streams: HashMap<Line, Stream>,
    last_line: u64,
    /// Losses that were found outside a poll.
    lost: Vec<LineEvent>,
    accept_failed: bool,
}

impl TcpLifelines {
    /// Listens on a free one of `ports` at `ip`, and at each of `spare_ips` that can be had. A
    /// stream is lost after `timeout` without an acknowledgement.
    pub(super) fn bind(
        ip: IpAddr,
        spare_ips: &[IpAddr],
        ports: &PortRange,
        timeout: Duration,
    ) -> Result<Self, Error> {
        ports.listen(|port| {
            // A port that the kernel chose for one address may be taken at another.
            let bind = || Self::bind_to(SocketAddr::new(ip, port), spare_ips, timeout);
            let mut attempts = std::iter::repeat_with(bind).take(if port == 0 { 32 } else { 0 });
            let ended = attempts.find(|attempt| !attempt.as_ref().is_err_and(is_taken));
            ended.unwrap_or_else(bind).map_err(|error| Error {
                detail: format!("cannot listen on {ip}: {error}"),
                ..Error::of_system("listen", &error)
            })
        })
    }

    fn bind_to(asked: SocketAddr, spare_ips: &[IpAddr], timeout: Duration) -> io::Result<Self> {
        let epoll = Private::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let listen = |address: SocketAddr| -> io::Result<_> {
            let listener = new_socket(address)?;
            // Otherwise the streams of a job that has just ended would hold a narrow range for a
            // minute.
            listener.set_reuse_address(asked.port() != 0)?;
            listener.bind(&address.into())?;
            listener.listen(i32::MAX)?;
            let data = epoll::EventData::new_u64(LISTENER.0);
            epoll::add(&*epoll, &*listener, data, epoll::EventFlags::IN)?;
            let bound = listener.local_addr()?.as_socket();
            Ok((listener, bound.ok_or(ErrorKind::AddrNotAvailable)?))
        };
        let mut listeners = vec![listen(asked)?];
        for &ip in spare_ips {
            match listen(SocketAddr::new(ip, listeners[0].1.port())) {
                Ok(listener) => listeners.push(listener),
                Err(error) if is_taken(&error) => return Err(error),
                Err(error) => tracing::warn!("lifelines will not use {ip}: {error}"),
            }
        }
        Ok(Self {
            epoll,
            listeners,
            stack: stack(),
            timeout,
            streams: HashMap::new(),
            last_line: 0,
            lost: Vec::new(),
            accept_failed: false,
        })
    }

    fn add(&mut self, socket: Private<Socket>) -> io::Result<Line> {
        let idle = (self.timeout / 8).clamp(Duration::from_secs(1), Duration::from_secs(15));
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(idle))?;
        socket.set_tcp_user_timeout(Some(
            self.timeout.min(Duration::from_millis(i32::MAX as u64)),
        ))?;
        socket.set_tcp_nodelay(true)?;
        self.last_line += 1;
        let line = Line(self.last_line);
        epoll::add(
            &*self.epoll,
            &*socket,
            epoll::EventData::new_u64(line.0),
            epoll::EventFlags::IN,
        )?;
        self.streams.insert(
            line,
            Stream {
                socket,
                unsent: Vec::new(),
            },
        );
        Ok(line)
    }

    fn accept(&mut self, index: usize) {
        for _ in 0..BATCH {
            let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
            let (ref listener, address) = self.listeners[index];
            let accepted = Private::open(|| Ok(listener.accept4(flags)?.0));
            match accepted.and_then(|socket| self.add(socket)) {
                Ok(_) => self.accept_failed = false,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    if !std::mem::replace(&mut self.accept_failed, true) {
                        tracing::warn!("cannot accept a peer on {address} for now: {error}");
                    }
                    return;
                }
            }
        }
    }

    /// Sends what is queued, and watches for room if some is left.
    fn write(&mut self, line: Line) -> io::Result<()> {
        let Some(Stream { socket, unsent }) = self.streams.get_mut(&line) else {
            return Ok(());
        };
        match socket.send_with_flags(unsent, libc::MSG_NOSIGNAL) {
            Ok(sent) => drop(unsent.drain(..sent)),
            Err(error) if is_transient(&error) && unsent.len() <= MAX_UNSENT => {}
            Err(error) => return Err(error),
        }
        let room = if unsent.is_empty() {
            epoll::EventFlags::empty()
        } else {
            epoll::EventFlags::OUT
        };
        Ok(epoll::modify(
            &*self.epoll,
            &**socket,
            epoll::EventData::new_u64(line.0),
            epoll::EventFlags::IN | room,
        )?)
    }

    fn read(&mut self, line: Line, out: &mut Vec<LineEvent>) -> io::Result<()> {
        let Some(stream) = self.streams.get_mut(&line) else {
            return Ok(());
        };
        let mut bytes = [0; READ_SIZE];
        match stream.socket.read(&mut bytes) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(len) => out.push(LineEvent::Data(line, bytes[..len].to_vec())),
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Ends a stream, after any last words that the peer got out.
    fn lose(&mut self, line: Line, loss: Loss) {
        let mut lost = std::mem::take(&mut self.lost);
        let _ = self.read(line, &mut lost);
        self.hang_up(line);
        lost.push(LineEvent::Lost(line, loss));
        self.lost = lost;
    }
}

fn loss(error: &io::Error) -> Loss {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            Loss::Closed
        }
        ErrorKind::ConnectionRefused => Loss::Refused,
        _ => Loss::Unreachable(error.kind().to_string()),
    }
}

/// What it means that a dial from `ours` failed before anything was sent.
fn loss_at_once(error: &io::Error, ours: SocketAddr, peer: SocketAddr) -> Loss {
    let why = match error.kind() {
        ErrorKind::ConnectionRefused => return Loss::Refused,
        _ if ours.is_ipv6() != peer.is_ipv6() => {
            "the two use different IP versions; set NCCL_SOCKET_FAMILY alike on all hosts"
        }
        ErrorKind::PermissionDenied => "this host forbids the dial; check its firewall and routes",
        ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable => {
            "this host has no route there; check its routes, and NCCL_SOCKET_IFNAME on both hosts"
        }
        _ => return Loss::Barred(format!("this host cannot dial: {error}")),
    };
    Loss::Barred(why.to_owned())
}

/// Tells this thread's network namespace from others, on this host and elsewhere.
fn stack() -> u16 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
    let namespace = fs::read_link("/proc/thread-self/ns/net").ok();
    BuildHasherDefault::<DefaultHasher>::new().hash_one((boot, namespace)) as u16
}

fn new_socket(address: SocketAddr) -> io::Result<Private<Socket>> {
    Private::open(|| {
        Socket::new(
            Domain::for_address(address),
            Type::STREAM.nonblocking(),
            None,
        )
    })
}

fn is_taken(error: &io::Error) -> bool {
    error.kind() == ErrorKind::AddrInUse
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl Lifelines for TcpLifelines {
    fn address(&self) -> SocketAddr {
        self.listeners[0].1
    }

    fn spare_ips(&self) -> Vec<IpAddr> {
        let spares = self.listeners[1..].iter();
        spares.map(|(_, address)| address.ip()).collect()
    }

    fn dial(&mut self, peer: SocketAddr) -> io::Result<Line> {
        let socket = new_socket(peer)?;
        let started = socket.connect(&peer.into());
        let line = self.add(socket)?;
        if let Err(error) = started
            && error.raw_os_error() != Some(libc::EINPROGRESS)
        {
            self.lose(line, loss_at_once(&error, self.address(), peer));
        }
        Ok(line)
    }

    fn send(&mut self, line: Line, bytes: &[u8]) {
        if let Some(stream) = self.streams.get_mut(&line) {
            stream.unsent.extend_from_slice(bytes);
        }
        if let Err(error) = self.write(line) {
            self.lose(line, loss(&error));
        }
    }

    fn hang_up(&mut self, line: Line) {
        if let Some(stream) = self.streams.remove(&line) {
            // Closing is not enough while a child that is about to `exec` has a copy.
            let _ = epoll::delete(&*self.epoll, &*stream.socket);
        }
        self.lost
            .retain(|(LineEvent::Data(lost, _) | LineEvent::Lost(lost, _))| *lost != line);
    }

    fn poll(&mut self, out: &mut Vec<LineEvent>) {
        let mut ready = [MaybeUninit::uninit(); BATCH];
        let ready = epoll::wait(&*self.epoll, &mut ready, Some(&Timespec::default()));
        for &mut epoll::Event { flags, data } in ready.map_or(&mut [][..], |(ready, _)| ready) {
            let line = Line(data.u64());
            if line == LISTENER {
                (0..self.listeners.len()).for_each(|index| self.accept(index));
                continue;
            }
            let has_room = flags.contains(epoll::EventFlags::OUT);
            if let Err(error) = self
                .read(line, out)
                .and_then(|()| if has_room { self.write(line) } else { Ok(()) })
            {
                self.lose(line, loss(&error));
            }
        }
        out.append(&mut self.lost);
    }

    fn stack(&self) -> u16 {
        self.stack
    }

    fn way(&self, peer: SocketAddr) -> Option<Way> {
        Some(fabtrace_ofi::way_to(peer, self.address().ip()))
    }

    fn shortage(&self, wanted: u64) -> Option<String> {
        super::descriptors::shortage(wanted)
    }
}
