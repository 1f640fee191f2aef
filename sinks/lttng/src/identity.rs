//! Keeps the identity events that still hold, for sessions that start later.

use std::collections::BTreeMap;

use fabtrace_sink::{Event, Kind};

/// The kind that states an identity, and what tells it from others of that kind.
type Key = (Kind, u64, u64);

#[derive(Default)]
pub(crate) struct Identity(BTreeMap<Key, (u64, Event)>);

pub(crate) enum Change {
    Holds(Key),
    Ends(Key),
}

impl Change {
    /// What `event` does to the process's identity, if anything.
    #[inline]
    pub(crate) fn of(event: &Event) -> Option<Self> {
        Some(match event {
            Event::Process(_) => Self::Holds((Kind::Process, 0, 0)),
            Event::Rail(e) => Self::Holds((Kind::Rail, e.dev.into(), e.rail.into())),
            Event::ConnOpen(e) => Self::Holds((Kind::ConnOpen, e.conn, e.direction as u64)),
            Event::ConnClose(e) => Self::Ends((Kind::ConnOpen, e.conn, e.direction as u64)),
            Event::CommOpen(e) => Self::Holds((Kind::CommOpen, e.comm, e.rank as u64)),
            Event::CommClose(e) => Self::Ends((Kind::CommOpen, e.comm, e.rank as u64)),
            Event::RailLost(e) => Self::Holds((Kind::RailLost, e.link, e.rail.into())),
            Event::RailRestored(e) => Self::Ends((Kind::RailLost, e.link, e.rail.into())),
            Event::RailReweighted(e) => match (Kind::RailReweighted, e.link, e.rail.into()) {
                key if e.share_permille == 0 => Self::Ends(key),
                key => Self::Holds(key),
            },
            _ => return None,
        })
    }
}

impl Identity {
    pub(crate) fn apply(&mut self, change: Change, time_ns: u64, event: &Event) {
        match change {
            Change::Holds(key) => self.0.insert(key, (time_ns, *event)),
            Change::Ends(key) => self.0.remove(&key),
        };
    }

    /// Each event that holds, with its time: the process first, then its rails.
    pub(crate) fn events(&self) -> impl Iterator<Item = &(u64, Event)> {
        self.0.values()
    }
}
