//! The endpoints of one port.

use std::rc::Rc;

use arrayvec::ArrayVec;
use fabtrace_fabric::{Address, Error, MAX_RAILS, PeerId, PortRange, Way};
use slab::Slab;

use super::Rail;
use crate::address;
use crate::profile::Profile;
use crate::raw::Endpoint;
use crate::sockets::{Claim, Side};

/// A port's endpoints, by rail. A rail has none if it could not be renewed.
pub(super) type Port = ArrayVec<Option<RailEndpoint>, MAX_RAILS>;

/// One port on one rail: an endpoint, and the peers that were added to it.
#[derive(Debug)]
pub(super) struct RailEndpoint {
    pub(super) endpoint: Rc<Endpoint>,
    pub(super) address: Address,
    /// On tcp, the sockets that the endpoint listens and accepts on.
    pub(super) sockets: Option<Claim>,
    peers: Slab<Peer>,
}

#[derive(Debug)]
struct Peer {
    handle: u64,
    address: Address,
    _sockets: Option<Claim>,
}

impl RailEndpoint {
    pub(super) fn open(rail: &Rail, profile: &Profile, ports: &PortRange) -> Result<Self, Error> {
        let (endpoint, address) = ports.listen(|port| profile.start(rail, port))?;
        let socket = address::socket(&address).filter(|_| profile.quirks.is_tcp());
        Ok(Self {
            endpoint: Rc::new(endpoint),
            address,
            sockets: socket.map(|socket| Claim::new(Side::Local, socket)),
            peers: Slab::new(),
        })
    }

    pub(super) fn add_peer(&mut self, rail: &mut Rail, address: &[u8]) -> Result<PeerId, Error> {
        let is_socket = rail.domain.info.has_socket_addresses();
        let address = address::checked(address, &self.address, is_socket)?;
        let socket = address::socket(&address).filter(|_| self.sockets.is_some());
        let peer = Peer {
            handle: rail.learn(&address)?,
            address,
            _sockets: socket.map(|socket| Claim::new(Side::Remote, socket)),
        };
        Ok(PeerId(self.peers.insert(peer) as u64))
    }

    pub(super) fn remove_peer(&mut self, rail: &mut Rail, peer: PeerId) {
        if let Some(peer) = self.peers.try_remove(peer.0 as usize) {
            rail.forget(peer.address);
        }
    }

    /// The peer's handle in the rail's address vector.
    #[inline]
    pub(super) fn handle(&self, peer: PeerId) -> Option<u64> {
        self.peers.get(peer.0 as usize).map(|peer| peer.handle)
    }

    pub(super) fn way(&self, rail: &Rail, peer: PeerId) -> Option<Way> {
        Some(Way {
            interface: rail.domain.info.domain(),
            from: rail.domain.info.ip()?,
            to: address::socket(&self.peers.get(peer.0 as usize)?.address)?,
        })
    }

    /// Closes the endpoint, which no registration may be bound to, and forgets its peers.
    pub(super) fn close(self, rail: &mut Rail) {
        drop(self.endpoint);
        for (_, peer) in self.peers {
            rail.forget(peer.address);
        }
    }
}
