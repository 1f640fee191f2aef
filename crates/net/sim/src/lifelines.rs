//! Simulated lifelines: reliable and ordered, but late and cut into pieces.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use fabtrace_fabric::{Lifelines, Line, LineEvent, Loss};

use crate::world::{HostId, State, World, passes};

#[derive(Debug)]
struct End {
    host: HostId,
    rail: u8,
    open: bool,
    inbox: VecDeque<u8>,
    /// How much has come since it was last read, other than over a rail that was cut.
    unread: usize,
    loss: Option<Loss>,
}

/// The two ends of a stream are neighbours, so a line's peer is its number with the low bit flipped.
#[derive(Debug, Default)]
pub(crate) struct Streams(Vec<End>);

impl Streams {
    fn close(&mut self, line: usize, loss: &Loss) {
        self.0[line].open = false;
        self.0[line ^ 1].loss.get_or_insert_with(|| loss.clone());
    }

    pub(crate) fn reset(&mut self, host: HostId, rail: u8) {
        for line in 0..self.0.len() {
            if (self.0[line].host, self.0[line].rail) == (host, rail) {
                for end in [line, line ^ 1] {
                    self.0[end].inbox.clear();
                    self.0[end].loss.get_or_insert(Loss::Closed);
                }
            }
        }
    }

    pub(crate) fn lose_all(&mut self, host: HostId, loss: &Loss) {
        for line in 0..self.0.len() {
            if self.0[line].host == host {
                self.close(line, loss);
            }
        }
    }
}

impl State {
    /// Whether a line runs over a rail that fails in either direction.
    fn is_cut(&self, line: usize) -> bool {
        let (own, peer) = (&self.streams.0[line], self.streams.0[line ^ 1].host);
        let works = |from, to| passes(&self.hosts, from, to, own.rail);
        self.lifelines_on_rails && !(works(own.host, peer) && works(peer, own.host))
    }
}

pub(crate) struct SimLifelines {
    pub(crate) world: World,
    pub(crate) host: HostId,
    pub(crate) rails: u8,
}

/// A host is known by its port, and a rail by its address.
fn ip_of(rail: u8) -> IpAddr {
    Ipv4Addr::new(127, 0, 0, 1 + rail).into()
}

impl Lifelines for SimLifelines {
    fn address(&self) -> SocketAddr {
        (ip_of(0), self.host.0 as u16).into()
    }

    fn spare_ips(&self) -> Vec<IpAddr> {
        let is_spare = |_: &u8| self.world.state().lifelines_on_rails;
        (1..self.rails).filter(is_spare).map(ip_of).collect()
    }

    fn dial(&mut self, peer: SocketAddr) -> io::Result<Line> {
        let state = &mut *self.world.state();
        let rail = (0..4).find(|&rail| ip_of(rail) == peer.ip()).unwrap_or(0);
        let (line, peer) = (state.streams.0.len(), HostId(peer.port().into()));
        state.streams.0.extend([self.host, peer].map(|host| End {
            host,
            rail,
            open: true,
            inbox: VecDeque::new(),
            unread: 0,
            loss: None,
        }));
        if state.hosts.get(peer.0).is_none_or(|host| host.gone) {
            state.streams.close(line ^ 1, &Loss::Closed);
        }
        Ok(Line(line as u64))
    }

    fn send(&mut self, line: Line, bytes: &[u8]) {
        let (state, line) = (&mut *self.world.state(), line.0 as usize);
        let (is_cut, ends) = (state.is_cut(line), &mut state.streams.0);
        if ends[line].open && ends[line].loss.is_none() {
            ends[line ^ 1].inbox.extend(bytes);
            ends[line ^ 1].unread += if is_cut { 0 } else { bytes.len() };
            assert!(
                ends[line ^ 1].unread < 16 << 10,
                "messages pile up at a peer that does not read"
            );
        }
    }

    fn hang_up(&mut self, line: Line) {
        self.world
            .state()
            .streams
            .close(line.0 as usize, &Loss::Closed);
    }

    fn poll(&mut self, out: &mut Vec<LineEvent>) {
        let state = &mut *self.world.state();
        for index in 0..state.streams.0.len() {
            let is_cut = state.is_cut(index);
            let (line, end) = (Line(index as u64), &mut state.streams.0[index]);
            if end.host != self.host || !end.open || state.rng.u8(..4) == 0 {
                continue;
            }
            if is_cut && !matches!(end.loss, Some(Loss::Unreachable(_))) {
                continue;
            }
            end.unread = 0;
            if !end.inbox.is_empty() {
                let len = if state.rng.bool() {
                    end.inbox.len()
                } else {
                    state.rng.usize(1..=end.inbox.len())
                };
                out.push(LineEvent::Data(line, end.inbox.drain(..len).collect()));
            }
            if let Some(loss) = end.loss.take_if(|_| end.inbox.is_empty()) {
                end.open = false;
                out.push(LineEvent::Lost(line, loss));
            }
        }
    }
}
