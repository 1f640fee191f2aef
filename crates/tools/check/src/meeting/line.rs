//! Lines of JSON over a socket, bounded in size and in time.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};

use super::left_until;

/// Several times the longest message of a host with 64 NICs.
const MAX_MESSAGE: usize = 256 << 10;
const READ_SIZE: usize = 8 << 10;
/// Each side has one message under way at most, so a write or an announced read hardly ever waits.
const BLOCK_LIMIT: Duration = Duration::from_secs(1);

/// One end of a connection between the leader and a member.
#[derive(Debug)]
pub(crate) struct Line {
    socket: Socket,
    unread: Vec<u8>,
}

impl Line {
    /// Both ends, for the leader's own host.
    pub(crate) fn pair() -> io::Result<(Self, Self)> {
        let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        Ok((Self::new(near)?, Self::new(far)?))
    }

    pub(super) fn over_tcp(socket: Socket) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        Self::new(socket)
    }

    fn new(socket: Socket) -> io::Result<Self> {
        socket.set_read_timeout(Some(BLOCK_LIMIT))?;
        socket.set_write_timeout(Some(BLOCK_LIMIT))?;
        let unread = Vec::new();
        Ok(Self { socket, unread })
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.socket.write_all(&line)
    }

    /// Waits for the next message.
    pub(crate) fn receive<T: DeserializeOwned>(&mut self, deadline: Instant) -> io::Result<T> {
        loop {
            if let Some(message) = self.take()? {
                return Ok(message);
            }
            if Instant::now() >= deadline {
                return Err(io::Error::new(ErrorKind::TimedOut, "it did not answer"));
            }
            if readable([self.as_fd()], deadline)? == [true] {
                self.fill()?;
            }
        }
    }

    /// Reads from a socket that is [`readable`], and gives a message if that completes one.
    pub(super) fn advance<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.fill()?;
        self.take()
    }

    fn fill(&mut self) -> io::Result<()> {
        let mut bytes = [0; READ_SIZE];
        match self.socket.read(&mut bytes) {
            Ok(0) => {
                let why = "it closed the connection";
                return Err(io::Error::new(ErrorKind::UnexpectedEof, why));
            }
            Ok(count) => self.unread.extend(&bytes[..count]),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let nonsense = || io::Error::new(ErrorKind::InvalidData, "it does not speak as expected");
        match self.unread.iter().position(|&byte| byte == b'\n') {
            Some(end) => {
                let line = Vec::from_iter(self.unread.drain(..=end));
                (serde_json::from_slice(&line).map(Some)).map_err(|_| nonsense())
            }
            None if self.unread.len() > MAX_MESSAGE => Err(nonsense()),
            None => Ok(None),
        }
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Waits until a socket has input or has ended, or for the deadline, and says which have.
pub(super) fn readable<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    deadline: Instant,
) -> io::Result<Vec<bool>> {
    let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
    let mut watched = Vec::from_iter(sockets.into_iter().map(watch));
    let limit = Timespec::try_from(left_until(deadline)).map_err(io::Error::other)?;
    match poll(&mut watched, Some(&limit)) {
        Ok(_) | Err(Errno::INTR) => Ok(watched.iter().map(|it| !it.revents().is_empty()).collect()),
        Err(error) => Err(error.into()),
    }
}
