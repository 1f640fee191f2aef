//! Who and what a process is made of, and hence what its rows are called.

use std::collections::BTreeMap;

use fabtrace_sink::event::{Direction, Process};
use fabtrace_sink::{Event, Kind, Record};
use rustc_hash::FxHashMap;

use super::MAX_OPEN;

/// Whether an event only says what something is, not what happened. Its time may be long past.
pub fn is_identity(event: &Event) -> bool {
    matches!(
        event,
        Event::Process(_) | Event::Rail(_) | Event::ConnOpen(_) | Event::CommOpen(_)
    )
}

/// What a process is called in a timeline. Viewers add its pid.
pub fn process_name(process: &Process) -> String {
    match process.rank {
        0.. => format!("rank {} on {}", process.rank, process.host),
        _ => process.host.to_string(),
    }
}

/// The identity records that still hold.
#[derive(Debug, Default)]
pub(super) struct Identity {
    process: Option<Record>,
    rails: BTreeMap<(u32, u8), Record>,
    comms: BTreeMap<(u64, i32), Record>,
    conns: FxHashMap<(u64, Direction), Record>,
    /// The rails that are lost or reweighted, by link.
    detours: BTreeMap<(Kind, u64, u8), Record>,
}

impl Identity {
    pub(super) fn note(&mut self, record: &Record) {
        // Only lost closes let these fill, and then only names are lost.
        if self.rails.len() + self.comms.len() + self.conns.len() + self.detours.len() >= MAX_OPEN {
            *self = Self {
                process: self.process,
                ..Self::default()
            };
        }
        match record.event {
            Event::Process(_) => self.process.replace(*record),
            Event::Rail(rail) => self.rails.insert((rail.dev, rail.rail), *record),
            Event::CommOpen(open) => self.comms.insert((open.comm, open.rank), *record),
            Event::CommClose(close) => self.comms.remove(&(close.comm, close.rank)),
            Event::ConnOpen(open) => self.conns.insert((open.conn, open.direction), *record),
            Event::ConnClose(close) => self.conns.remove(&(close.conn, close.direction)),
            Event::RailLost(e) => (self.detours).insert((Kind::RailLost, e.link, e.rail), *record),
            Event::RailRestored(e) => self.detours.remove(&(Kind::RailLost, e.link, e.rail)),
            Event::RailReweighted(e) => match (Kind::RailReweighted, e.link, e.rail) {
                key if e.share_permille == 0 => self.detours.remove(&key),
                key => self.detours.insert(key, *record),
            },
            _ => None,
        };
    }

    pub(super) fn records(&self) -> impl Iterator<Item = &Record> {
        let process = self.process.iter();
        process
            .chain(self.rails.values())
            .chain(self.comms.values())
            .chain(self.conns.values())
            .chain(self.detours.values())
    }

    /// The `process` id at the other end of a connection; 0 if it is not known.
    pub(super) fn peer(&self, conn: u64, direction: Direction) -> u64 {
        match self
            .conns
            .get(&(conn, direction))
            .map(|record| &record.event)
        {
            Some(Event::ConnOpen(open)) => open.peer_process,
            _ => 0,
        }
    }

    pub(super) fn peer_name(&self, peer: u64) -> String {
        let name = self.conns.values().find_map(|record| match record.event {
            Event::ConnOpen(open) if open.peer_process == peer => Some(match open.peer_rank {
                0.. => format!("rank {}", open.peer_rank),
                _ => format!("{} {}", open.peer_host, open.peer_pid),
            }),
            _ => None,
        });
        name.unwrap_or_else(|| "an unknown peer".to_owned())
    }

    pub(super) fn rail_name(&self, dev: u32, rail: u8) -> String {
        match self.rails.get(&(dev, rail)).map(|record| &record.event) {
            Some(Event::Rail(known)) => format!("rail {dev}.{rail} ({})", known.name),
            _ => format!("rail {dev}.{rail}"),
        }
    }

    pub(super) fn comm_name(&self, comm: u64, rank: i32) -> String {
        match self.comms.get(&(comm, rank)).map(|record| &record.event) {
            Some(Event::CommOpen(open)) if !open.name.as_str().is_empty() => open.name.to_string(),
            _ => format!("{comm:016x}"),
        }
    }
}
