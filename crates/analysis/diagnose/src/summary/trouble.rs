//! A process's errors, and the connections that it cannot set up.

use fabtrace_records::Recording;
use fabtrace_sink::Event;
use fabtrace_sink::Text;
use fabtrace_sink::event::{ConnOpen, Direction, Fault, WaitFor};
use serde::{Deserialize, Serialize};

use super::{Clock, seconds, stored};
use crate::Seconds;

/// The process at the other end of a connection.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub(crate) id: u64,
    pub(crate) pid: u32,
    pub(crate) rank: i32,
    #[serde(with = "stored::text")]
    pub(crate) host: Text<72>,
}

/// Reads the fields that several events have, unless they name nobody.
macro_rules! peer {
    ($event:expr) => {
        ($event.peer_process != 0).then_some(Peer {
            id: $event.peer_process,
            pid: $event.peer_pid,
            rank: $event.peer_rank,
            host: $event.peer_host,
        })
    };
}
pub(super) use peer;

impl Peer {
    pub(crate) fn of(open: &ConnOpen) -> Self {
        Self {
            id: open.peer_process,
            pid: open.peer_pid,
            rank: open.peer_rank,
            host: open.peer_host,
        }
    }
}

/// The failure of one end of a connection.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) time: Seconds,
    #[serde(with = "stored::choice")]
    pub(crate) fault: Fault,
    pub(crate) conn: u64,
    pub(crate) peer: Option<Peer>,
    pub(crate) dev: u32,
    pub(crate) rail: u8,
    pub(crate) message: String,
}

/// A `connect` or `accept` that has stalled, and has not succeeded since.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SetUp {
    pub(crate) dials: bool,
    pub(crate) since: Seconds,
    /// A listener does not know who will dial it.
    pub(crate) peer: Option<Peer>,
}

/// The table of errors has the details of the first few, and the connections have the rest.
pub(super) fn failures(recording: &Recording, clock: Clock) -> Vec<Failure> {
    let peer = |conn| {
        let known = recording.connections.iter().find(|c| c.open.conn == conn);
        known.map(|connection| Peer::of(&connection.open))
    };
    let told = recording.errors.iter().map(|error| Failure {
        time: clock.at(error.time_ns),
        fault: error.event.fault,
        conn: error.event.conn,
        peer: peer(error.event.conn).or(peer!(error.event)),
        dev: error.event.dev,
        rail: error.event.rail,
        message: error.event.message.to_string(),
    });
    // A connection's state has no checksum, so it is believed only as far as the count agrees.
    let more = recording
        .moment
        .errors
        .saturating_sub(recording.errors.len() as u64);
    let untold = (recording.connections.iter())
        .filter(|c| recording.errors.iter().all(|e| e.event.conn != c.open.conn))
        .filter_map(|connection| {
            let failed = connection.failed?;
            Some(Failure {
                time: clock.at(failed.time_ns),
                fault: failed.event,
                conn: connection.open.conn,
                peer: Some(Peer::of(&connection.open)),
                dev: connection.open.dev,
                rail: 0,
                message: failed.event.to_string(),
            })
        });
    let mut failures: Vec<Failure> = told.chain(untold.take(more as usize)).collect();
    failures.sort_by(|a, b| a.time.total_cmp(&b.time));
    failures
}

/// Follows the set-ups that stall through the ring.
#[derive(Debug, Default)]
pub(super) struct SetUps(Vec<((u64, u64), SetUp)>);

impl SetUps {
    pub(super) fn record(&mut self, time: Seconds, event: &Event) {
        match event {
            Event::Stall(e) if e.reason == WaitFor::Connect => {
                let set_up = SetUp {
                    dials: e.direction == Direction::Send,
                    since: time - seconds(e.age_ns),
                    peer: peer!(e),
                };
                self.0.push(((e.conn, e.msg), set_up));
            }
            Event::WaitComplete(e) if e.reason == WaitFor::Connect => {
                self.0.retain(|&(key, _)| key != (e.conn, e.msg));
            }
            _ => {}
        }
    }

    pub(super) fn finish(self) -> Vec<SetUp> {
        self.0.into_iter().map(|(_, set_up)| set_up).collect()
    }
}
