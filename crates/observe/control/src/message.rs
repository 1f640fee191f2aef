//! A connection carries one request and one reply, each a line of JSON.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Changes when a request would be misread. New fields do not change it.
pub(crate) const VERSION: u32 = 1;
const MAX_BYTES: usize = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) version: u32,
    pub(crate) switch: Option<Switch>,
}

/// An order to switch sinks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Switch {
    /// Their names, or the absolute paths of their libraries.
    pub sinks: Vec<String>,
    /// Whether they go on or off.
    pub on: bool,
    /// After this long the process puts them back as they were.
    pub lasting: Option<Duration>,
}

/// A process's sinks, after any switch.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reply {
    /// The id of its job.
    pub job_id: Option<String>,
    /// Those that are on, or off for a time.
    pub sinks: Vec<SinkState>,
    /// Why any were not switched.
    pub errors: Vec<String>,
}

/// One sink of one process.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SinkState {
    /// Its name.
    pub name: String,
    /// Whether it is on.
    pub on: bool,
    /// How many events it has missed.
    pub dropped: u64,
    /// How long until it is switched back.
    pub seconds_left: Option<f64>,
}

pub(crate) fn send(mut stream: &UnixStream, value: &impl Serialize, by: Instant) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    stream.set_write_timeout(Some(time_until(by)?))?;
    stream.write_all(&line).map_err(as_timeout)
}

/// Gives up at `by` however slowly the bytes come.
pub(crate) fn receive<T: DeserializeOwned>(mut stream: &UnixStream, by: Instant) -> io::Result<T> {
    let (mut line, mut buffer) = (Vec::new(), [0; 4096]);
    while !line.ends_with(b"\n") {
        if line.len() > MAX_BYTES {
            return Err(io::Error::other("the message is too long"));
        }
        stream.set_read_timeout(Some(time_until(by)?))?;
        match stream.read(&mut buffer) {
            Ok(0) => return Err(io::Error::other("the other end hung up")),
            Ok(len) => line.extend(&buffer[..len]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(as_timeout(error)),
        }
    }
    Ok(serde_json::from_slice(&line)?)
}

fn time_until(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    (Some(left).filter(|left| !left.is_zero())).ok_or_else(|| io::ErrorKind::TimedOut.into())
}

pub(crate) fn as_timeout(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
        _ => error,
    }
}
