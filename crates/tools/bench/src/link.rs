//! The line between the two sides of a run, which take each step together.
//!
//! It carries addresses and counts, never what to run: each side has that from its own command line.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for the handles of the most connections.
const LONGEST_LINE: u64 = 64 << 20;
/// How long the other host may take to start listening.
const DIAL_LIMIT: Duration = Duration::from_secs(30);

pub(crate) struct Link {
    input: BufReader<Box<dyn Read + Send>>,
    output: Box<dyn Write + Send>,
    /// The leading side speaks first, and keeps the time.
    pub(crate) leads: bool,
}

impl Link {
    /// Both ends in this process, the leading one first.
    pub(crate) fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = UnixStream::pair()?;
        Ok((
            Self::new(one.try_clone()?, one, true),
            Self::new(other.try_clone()?, other, false),
        ))
    }

    pub(crate) fn listen(address: &str) -> Result<Self> {
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        writeln!(
            io::stderr(),
            "Waiting on {} for the other host.",
            listener.local_addr()?
        )?;
        Self::over(listener.accept()?.0, false)
    }

    pub(crate) fn connect(address: &str) -> Result<Self> {
        let began = Instant::now();
        let is_early = |error: &io::Error| {
            error.kind() == io::ErrorKind::ConnectionRefused && began.elapsed() < DIAL_LIMIT
        };
        loop {
            match TcpStream::connect(address) {
                Err(error) if is_early(&error) => thread::sleep(Duration::from_millis(100)),
                stream => {
                    return Self::over(
                        stream.with_context(|| format!("cannot reach {address}"))?,
                        true,
                    );
                }
            }
        }
    }

    /// Gives the other side a value, and takes its own.
    pub(crate) fn swap<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        // In turns, since two large writes at once would fill both buffers.
        if self.leads {
            self.send(ours)?;
            self.receive()
        } else {
            let theirs = self.receive()?;
            self.send(ours)?;
            Ok(theirs)
        }
    }

    fn over(stream: TcpStream, leads: bool) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self::new(stream.try_clone()?, stream, leads))
    }

    fn new<S: Read + Write + Send + 'static>(input: S, output: S, leads: bool) -> Self {
        Self {
            input: BufReader::new(Box::new(input)),
            output: Box::new(output),
            leads,
        }
    }

    fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        // Without its cause, which the command would take for its own output being closed.
        self.output
            .write_all(line.as_bytes())
            .ok()
            .context("the other side has gone")
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        let read = (&mut self.input)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line);
        ensure!(matches!(read, Ok(1..)), "the other side has gone");
        serde_json::from_slice(&line)
            .context("the other side is not this release of `fabtrace bench`")
    }
}
