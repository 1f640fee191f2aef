//! The two ways to spread a connection's ranges and marks over domains.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use fabtrace_guest::lock;
use fabtrace_settings::NvtxDimension;
use fabtrace_sink::event::{ConnOpen, Direction};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::domain::{Domain, Range};
use crate::label::{Label, STYLES};

/// NCCL keeps eight steps in flight, so each of them has a row to itself.
const DOMAINS_PER_CONNECTION: usize = 8;
/// Room for 32 messages on four rails. The table grows only to a new peak beyond that.
const USUAL_RANGES: usize = 32 * (1 + 4);

/// The chosen view, and the domains that connections share in it.
pub(crate) struct View {
    dimension: NvtxDimension,
    rails: Mutex<BTreeMap<(u32, u8), Arc<Domain>>>,
}

impl View {
    pub(crate) fn new(dimension: NvtxDimension) -> Self {
        Self {
            dimension,
            rails: Mutex::default(),
        }
    }

    /// Makes or finds the domains of a new connection.
    pub(crate) fn open(&self, open: &ConnOpen) -> Option<Connection> {
        let domains = match self.dimension {
            NvtxDimension::PerComm => own_domains(open),
            NvtxDimension::PerDev => (0..open.rails).map(|r| self.rail(open.dev, r)).collect(),
        };
        Some(Connection {
            dimension: self.dimension,
            domains: domains?,
            open: FxHashMap::with_capacity_and_hasher(USUAL_RANGES, FxBuildHasher),
        })
    }

    /// Marks what a link did about a rail. That belongs to no connection, so both views show it in
    /// the rail's domain.
    pub(crate) fn mark_rail(&self, (dev, rail): (u32, u8), label: Label, payload: Option<u64>) {
        if let Some(domain) = self.rail(dev, rail) {
            domain.mark(label as usize, payload);
        }
    }

    /// Destroys the domains of the rails that no connection uses.
    pub(crate) fn release_rails(&self) {
        lock(&self.rails).retain(|_, domain| Arc::strong_count(domain) > 1);
    }

    fn rail(&self, dev: u32, rail: u8) -> Option<Arc<Domain>> {
        let mut rails = lock(&self.rails);
        if let Some(domain) = rails.get(&(dev, rail)) {
            return Some(Arc::clone(domain));
        }
        let domain = domain(&format!("fabtrace dev {dev}_{rail}"))?;
        rails.insert((dev, rail), Arc::clone(&domain));
        Some(domain)
    }
}

fn own_domains(open: &ConnOpen) -> Option<Vec<Arc<Domain>>> {
    let side = match open.direction {
        Direction::Send => "s_comm",
        Direction::Recv | Direction::Unknown => "r_comm",
    };
    let peer = match open.peer_rank {
        ..0 => format!("{}:{}", open.peer_host, open.peer_pid),
        rank => format!("rank{rank}"),
    };
    let row = |row| domain(&format!("fabtrace {side} {peer}/{}_{row}", open.conn));
    (0..DOMAINS_PER_CONNECTION).map(row).collect()
}

fn domain(name: &str) -> Option<Arc<Domain>> {
    Domain::new(name, STYLES.iter().copied())
}

/// One end of a connection. Dropping it ends its ranges and lets go of its domains.
pub(crate) struct Connection {
    dimension: NvtxDimension,
    domains: Vec<Arc<Domain>>,
    open: FxHashMap<(Label, Place), Range>,
}

/// A message's number, and the rail of one of its parts. The message as a whole has no rail.
pub(crate) type Place = (u64, Option<u8>);

impl Connection {
    pub(crate) fn start(&mut self, label: Label, place: Place, bytes: u64) {
        if let Some(domain) = self.domain(place) {
            let range = domain.range(label as usize, Some(bytes));
            self.open.insert((label, place), range);
        }
    }

    pub(crate) fn end(&mut self, label: Label, place: Place) {
        self.open.remove(&(label, place));
    }

    pub(crate) fn mark(&self, label: Label, place: Place, bytes: Option<u64>) {
        if let Some(domain) = self.domain(place) {
            domain.mark(label as usize, bytes);
        }
    }

    /// Marks a flush: once for the connection, or on each rail that it reads.
    pub(crate) fn flush(&self, number: u64, rails: u8) {
        match self.dimension {
            NvtxDimension::PerComm => self.mark(Label::Flush, (number, None), None),
            NvtxDimension::PerDev => {
                (0..rails).for_each(|rail| self.mark(Label::Flush, (number, Some(rail)), None));
            }
        }
    }

    fn domain(&self, (msg, rail): Place) -> Option<&Arc<Domain>> {
        self.domains.get(match self.dimension {
            NvtxDimension::PerComm => msg as usize % DOMAINS_PER_CONNECTION,
            NvtxDimension::PerDev => rail?.into(),
        })
    }
}
