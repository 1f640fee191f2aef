//! Simulated lifelines: reliable and ordered, but late and cut into pieces.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use fabtrace_fabric::{Lifelines, Line, LineEvent, Loss};

use crate::world::{HostId, World};

#[derive(Debug)]
struct End {
    host: HostId,
    open: bool,
    inbox: VecDeque<u8>,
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

    pub(crate) fn lose_all(&mut self, host: HostId, loss: &Loss) {
        for line in 0..self.0.len() {
            if self.0[line].host == host {
                self.close(line, loss);
            }
        }
    }
}

pub(crate) struct SimLifelines {
    pub(crate) world: World,
    pub(crate) host: HostId,
}

impl Lifelines for SimLifelines {
    fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.host.0 as u16).into()
    }

    fn dial(&mut self, peer: SocketAddr) -> io::Result<Line> {
        let state = &mut *self.world.state();
        let (line, peer) = (state.streams.0.len(), HostId(peer.port().into()));
        state.streams.0.extend([self.host, peer].map(|host| End {
            host,
            open: true,
            inbox: VecDeque::new(),
            loss: None,
        }));
        if state.hosts.get(peer.0).is_none_or(|host| host.gone) {
            state.streams.close(line ^ 1, &Loss::Closed);
        }
        Ok(Line(line as u64))
    }

    fn send(&mut self, line: Line, bytes: &[u8]) {
        let (ends, line) = (&mut self.world.state().streams.0, line.0 as usize);
        if ends[line].open {
            ends[line ^ 1].inbox.extend(bytes);
            assert!(
                ends[line ^ 1].inbox.len() < 2048,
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
        for (line, end) in (0..).map(Line).zip(&mut state.streams.0) {
            if end.host != self.host || !end.open || state.rng.u8(..4) == 0 {
                continue;
            }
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
