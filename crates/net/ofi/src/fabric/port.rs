//! The endpoints of one port.

use std::rc::Rc;

use arrayvec::ArrayVec;
use fabtrace_fabric::{Address, Error, MAX_RAILS, PeerId, PortRange, Way};
use libfabric_sys as sys;
use slab::Slab;

use super::directory::Listed;
use super::{Directory, Rail};
use crate::address;
use crate::profile::Profile;
use crate::raw::Endpoint;
use crate::sockets::{Claim, Side};

/// A port's endpoints, by rail. A rail has none if it could not be renewed.
pub(super) type Port = ArrayVec<Option<RailEndpoint>, MAX_RAILS>;

/// What a transfer is. The two kinds may leave by different endpoints of the provider's.
#[derive(Debug, Clone, Copy)]
pub(super) enum Traffic {
    Rma,
    Packets,
}

/// One port on one rail: an endpoint, and the peers that were added to it.
///
/// Dropping it closes the endpoint, unless a registration is bound to it, and then forgets the peers.
#[derive(Debug)]
pub(super) struct RailEndpoint {
    /// By [`Traffic`]. They are the same unless packets go apart.
    endpoints: [Rc<Endpoint>; 2],
    /// If packets go apart, the addresses of both, one after the other.
    pub(super) address: Address,
    /// On tcp, the sockets that the endpoint listens and accepts on.
    pub(super) sockets: Option<Claim>,
    peers: Slab<Peer>,
    directory: Rc<Directory>,
}

#[derive(Debug)]
struct Peer {
    /// By [`Traffic`].
    ends: [Listed; 2],
    _sockets: Option<Claim>,
}

impl RailEndpoint {
    pub(super) fn open(rail: &Rail, profile: &Profile, ports: &PortRange) -> Result<Self, Error> {
        let directory = rail.directory()?;
        let start = |port, class| profile.start(rail.endpoint(&directory, port, class)?);
        let (endpoint, mut address) = ports.listen(|port| start(port, None))?;
        let socket = address::socket(&address).filter(|_| profile.quirks.is_tcp());
        let rma = Rc::new(endpoint);
        let mut packets = Rc::clone(&rma);
        if profile.packets_apart() {
            let (endpoint, second) = start(0, Some(sys::FI_TC_LOW_LATENCY))?;
            (address.try_extend_from_slice(&second))
                .map_err(|_| Error::new("fi_getname", "the address is too long"))?;
            packets = Rc::new(endpoint);
        }
        Ok(Self {
            endpoints: [rma, packets],
            address,
            sockets: socket.map(|socket| Claim::new(Side::Local, socket)),
            peers: Slab::new(),
            directory,
        })
    }

    #[inline]
    pub(super) fn endpoint(&self, traffic: Traffic) -> &Rc<Endpoint> {
        &self.endpoints[traffic as usize]
    }

    pub(super) fn add_peer(&mut self, rail: &Rail, address: &[u8]) -> Result<PeerId, Error> {
        let is_socket = rail.domain.info.has_socket_addresses();
        let address = address::checked(address, &self.address, is_socket)?;
        let socket = address::socket(&address).filter(|_| self.sockets.is_some());
        let [rma, packets] = match &self.endpoints {
            [rma, packets] if Rc::ptr_eq(rma, packets) => [address.clone(), address],
            _ => <[_; 2]>::from(address.split_at(address.len() / 2))
                .map(|half| half.iter().copied().collect()),
        };
        let peer = Peer {
            ends: [self.directory.list(rma)?, self.directory.list(packets)?],
            _sockets: socket.map(|socket| Claim::new(Side::Remote, socket)),
        };
        Ok(PeerId(self.peers.insert(peer) as u64))
    }

    pub(super) fn remove_peer(&mut self, peer: PeerId) {
        self.peers.try_remove(peer.0 as usize);
    }

    /// The peer's handle in the address vector.
    #[inline]
    pub(super) fn handle(&self, peer: PeerId, traffic: Traffic) -> Option<u64> {
        Some(self.peers.get(peer.0 as usize)?.ends[traffic as usize].handle)
    }

    pub(super) fn way(&self, rail: &Rail, peer: PeerId) -> Option<Way> {
        Some(Way {
            interface: rail.domain.info.domain(),
            from: rail.domain.info.ip()?,
            to: address::socket(&self.peers.get(peer.0 as usize)?.ends[0].address)?,
        })
    }
}
