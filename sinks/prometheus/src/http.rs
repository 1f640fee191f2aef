//! Just enough HTTP to be scraped, without ever waiting for a scraper.
//!
//! The exporter's own listener needs an async runtime, and cannot keep its sockets from forked
//! children.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use fabtrace_dispatch::StartError;
use fabtrace_guest::fork::Private;
use httparse::{Request, Status};
use rustix::event::{PollFd, PollFlags};

/// How many ports are tried.
const PORTS: u16 = 256;
const MAX_CLIENTS: usize = 16;
const MAX_REQUEST: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// As long as Prometheus itself waits by default.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Listener {
    socket: Private<TcpListener>,
    address: SocketAddr,
    /// The `process` parameter that a request may carry.
    process: String,
    /// Oldest first.
    clients: VecDeque<Client>,
    /// Whether `accept` failed, as it does while the process has no descriptor to spare.
    resting: bool,
}

impl Listener {
    /// Listens on the first free port from `first` up.
    pub(crate) fn bind(first: SocketAddr, process: String) -> Result<Self, StartError> {
        let last = first.port().saturating_add(PORTS - 1);
        let taken = |error: &io::Error| error.kind() == ErrorKind::AddrInUse;
        let bind = |port| Private::open(|| TcpListener::bind((first.ip(), port)));
        let mut tries = (first.port()..=last).map(bind);
        let bound = tries.find(|tried| !tried.as_ref().is_err_and(taken));
        let none_free = || io::Error::other(format!("no port up to {last} is free"));
        let listen = |socket: Private<TcpListener>| {
            socket.set_nonblocking(true)?;
            Ok(Self {
                address: socket.local_addr()?,
                socket,
                process,
                clients: VecDeque::new(),
                resting: false,
            })
        };
        let bound = bound.unwrap_or_else(|| Err(none_free()));
        bound.and_then(listen).map_err(|error| {
            StartError::new(
                format!("cannot listen on {first}: {error}"),
                "set FABTRACE_PROMETHEUS_ADDR to another address or port",
            )
        })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// What to wait for before the next [`Listener::serve`].
    pub(crate) fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listener = (!self.resting).then(|| PollFd::new(&*self.socket, PollFlags::IN));
        let clients = self.clients.iter().map(|client| {
            let flags = match client.stage {
                Stage::Asking(_) | Stage::Answered => PollFlags::IN,
                Stage::Answering { .. } => PollFlags::OUT,
            };
            PollFd::new(&*client.socket, flags)
        });
        clients.chain(listener)
    }

    /// Does what can be done without blocking. Returns how many scrapers were given up.
    pub(crate) fn serve(&mut self, mut page: impl FnMut() -> String) -> u64 {
        match Client::accept(&self.socket) {
            Ok(client) => {
                self.resting = false;
                self.clients.push_back(client);
            }
            Err(error) => self.resting = error.kind() != ErrorKind::WouldBlock,
        }
        let mut respond = |request: &Request| response(request, &self.process, &mut page);
        self.clients.retain_mut(|client| {
            (client.advance(&mut respond)).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        });

        let late = |client: &&Client| client.since.elapsed() > PATIENCE;
        let excess = self.clients.len().saturating_sub(MAX_CLIENTS);
        let given_up = excess.max(self.clients.iter().take_while(late).count());
        self.clients.drain(..given_up);
        given_up as u64
    }
}

#[derive(Debug)]
enum Stage {
    Asking(Vec<u8>),
    Answering {
        response: Vec<u8>,
        sent: usize,
    },
    /// The kernel has the whole response. The scraper's close shows that it was read.
    Answered,
}

#[derive(Debug)]
struct Client {
    socket: Private<TcpStream>,
    since: Instant,
    stage: Stage,
}

impl Client {
    fn accept(listener: &TcpListener) -> io::Result<Self> {
        let socket = Private::open(|| listener.accept().map(|(socket, _)| socket))?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            since: Instant::now(),
            stage: Stage::Asking(Vec::new()),
        })
    }

    /// Goes on until the exchange is over, or fails with `WouldBlock`.
    fn advance(&mut self, mut respond: impl FnMut(&Request) -> Vec<u8>) -> io::Result<()> {
        let mut chunk = [0; 2048];
        loop {
            match &mut self.stage {
                Stage::Asking(received) => {
                    let read = self.socket.read(&mut chunk)?;
                    received.extend_from_slice(&chunk[..read]);
                    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
                    let mut request = Request::new(&mut headers);
                    match request.parse(received) {
                        Ok(Status::Complete(_)) => {
                            let response = respond(&request);
                            self.stage = Stage::Answering { response, sent: 0 };
                        }
                        Ok(Status::Partial) if read > 0 && received.len() <= MAX_REQUEST => {}
                        Ok(Status::Partial) | Err(_) => return Ok(()),
                    }
                }
                Stage::Answering { response, sent } => {
                    *sent += self.socket.write(&response[*sent..])?;
                    if *sent == response.len() {
                        self.socket.shutdown(Shutdown::Write)?;
                        self.stage = Stage::Answered;
                    }
                }
                Stage::Answered => return self.socket.read(&mut chunk).map(drop),
            }
        }
    }
}

fn response(request: &Request, process: &str, page: impl FnOnce() -> String) -> Vec<u8> {
    let (method, target) = (request.method.unwrap_or(""), request.path.unwrap_or(""));
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let wanted = query.split('&').find_map(|it| it.strip_prefix("process="));

    let (status, body) = if !matches!(method, "GET" | "HEAD") {
        ("501 Not Implemented", "Only GET is served.\n".into())
    } else if !matches!(path, "/" | "/metrics") {
        ("404 Not Found", "The metrics are at /metrics.\n".into())
    } else if wanted.is_some_and(|wanted| wanted != process) {
        // A killed rank leaves its target behind. Our counts must not appear under its labels.
        ("410 Gone", "Another process has this port now.\n".into())
    } else {
        ("200 OK", page())
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    (head + if method == "HEAD" { "" } else { &body }).into_bytes()
}
