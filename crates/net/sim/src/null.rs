//! A fabric that does as little as the protocol lets it.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::ops::Range;

use fabtrace_fabric::{
    Access, Address, Arena, Buffer, Caps, Completion, Device, DmaBuf, Error, Fabric, FirstRail,
    Network, Packet, PeerId, PortId, RailInfo, Refusal, RegionId, Remote, Route, Token, Write,
};

/// A network of one device, whose engines can talk only to themselves.
///
/// Packets are copied. Writes complete and land at once and **move no data**.
#[derive(Debug)]
pub struct Null([Device; 1]);

impl Default for Null {
    fn default() -> Self {
        Self([Device {
            name: "null".to_owned(),
            provider: "null".to_owned(),
            rails: vec![RailInfo {
                name: "null".to_owned(),
                speed_mbps: 0,
            }],
            nccl_name: "null".into(),
            pci_path: None,
            guid: 0,
            port: 0,
            speed_mbps: 0,
            latency_us: 0,
            cuda: false,
            dmabuf: false,
            merged: Vec::new(),
            lifeline_ip: Ipv4Addr::LOCALHOST.into(),
            spare_ips: Vec::new(),
            ports: Default::default(),
        }])
    }
}

impl Network for Null {
    fn devices(&self) -> &[Device] {
        &self.0
    }

    fn merge(&mut self, _: &[usize], _: usize) -> Result<(), Error> {
        Err(Error::new("makeVDevice", "there is only one device"))
    }

    fn open(&mut self, _: usize, _: Option<u8>) -> Result<Box<dyn Fabric>, Error> {
        Ok(Box::<NullFabric>::default())
    }
}

#[derive(Default)]
struct NullFabric {
    posted: VecDeque<(Token, Packet)>,
    completions: Vec<Completion>,
    regions: u32,
}

impl NullFabric {
    fn done(&mut self, token: Token, packet: Option<Packet>, len: usize) {
        self.completions.push(Completion::Done {
            token,
            packet,
            result: Ok(len),
        });
    }
}

impl Fabric for NullFabric {
    fn caps(&self) -> Caps {
        Caps {
            rails: 1,
            max_packet: 1 << 20,
            max_write: usize::MAX,
            max_posted: 4096,
            immediate: true,
            port_per_peer: false,
            passive_target: false,
            writes_outlive_sender: false,
            costly_packets: false,
            polls_copy: false,
            first_rail: FirstRail::Equal,
            renews_endpoints: false,
            renews_regions: false,
        }
    }

    fn open_port(&mut self) -> Result<PortId, Error> {
        Ok(PortId(0))
    }

    fn close_port(&mut self, _: PortId, out: &mut Vec<Completion>) {
        self.poll(out);
        out.extend(
            self.posted
                .drain(..)
                .map(|(token, packet)| Completion::Done {
                    token,
                    packet: Some(packet),
                    result: Err(Box::new(Error::new("completion", "cancelled"))),
                }),
        );
    }

    fn renew_endpoint(&mut self, _: PortId, _: u8, _: &mut Vec<Completion>) -> Result<(), Error> {
        Err(Error::new("renew_endpoint", "the null fabric cannot"))
    }

    fn scratch(&mut self, _: u8) -> Result<Remote, Error> {
        Ok(Remote::default())
    }

    fn address(&self, _: PortId, _: u8) -> Address {
        std::ptr::from_ref(self)
            .addr()
            .to_le_bytes()
            .into_iter()
            .collect()
    }

    fn add_peer(&mut self, port: PortId, rail: u8, address: &[u8]) -> Result<PeerId, Error> {
        if *self.address(port, rail) != *address {
            return Err(Error::new(
                "add_peer",
                "the null fabric needs both ends made on one thread",
            ));
        }
        Ok(PeerId(0))
    }

    fn remove_peer(&mut self, _: Route) {}

    fn packets(&mut self, count: usize, size: usize) -> Result<Vec<Packet>, Error> {
        let arena = Arena::new(count, size).map_err(|error| Error::new("packets", error))?;
        Ok(arena.into_packets(RegionId(0)))
    }

    fn register(&mut self, _: Buffer, _: Access, _: Option<DmaBuf>) -> Result<RegionId, Error> {
        self.regions += 1;
        Ok(RegionId(self.regions))
    }

    fn deregister(&mut self, _: RegionId) {}

    fn prepare_target(&mut self, _: RegionId, _: u8, _: usize) -> Remote {
        Remote::default()
    }

    fn post_recv(
        &mut self,
        _: PortId,
        _: u8,
        packet: Packet,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        self.posted.push_back((token, packet));
        Ok(())
    }

    fn post_send(
        &mut self,
        _: Route,
        packet: Packet,
        len: usize,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        let Some((receive, mut room)) = self.posted.pop_back() else {
            return Err((Refusal::Busy, packet));
        };
        room[..len].copy_from_slice(&packet[..len]);
        self.done(token, Some(packet), 0);
        self.done(receive, Some(room), len);
        Ok(())
    }

    fn post_write(&mut self, route: Route, write: Write, token: Token) -> Result<(), Refusal> {
        self.done(token, None, 0);
        self.completions
            .extend(write.immediate.map(|immediate| Completion::Landed {
                rail: route.rail,
                immediate,
            }));
        Ok(())
    }

    fn post_place(
        &mut self,
        _: Route,
        packet: Packet,
        _: Range<usize>,
        _: Remote,
        token: Token,
    ) -> Result<(), (Refusal, Packet)> {
        self.done(token, Some(packet), 0);
        Ok(())
    }

    fn post_flush(&mut self, _: Route, _: Remote, token: Token) -> Result<(), Refusal> {
        self.done(token, None, 0);
        Ok(())
    }

    fn poll(&mut self, out: &mut Vec<Completion>) {
        out.append(&mut self.completions);
    }
}
