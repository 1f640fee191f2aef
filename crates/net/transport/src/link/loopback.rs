//! *Errands*: RDMA operations from a port to itself, on GPU memory that only the NIC may touch.

use fabtrace_fabric::{Error as FabricError, Packet, Refusal, RegionId, Route};

use super::ports::{Condition, Port};
use super::shares::RailSet;
use super::{Links, News, Op, Owner};
use crate::Key;
use crate::error::Cause;

/// How often a move into GPU memory is begun again, before that is an error.
const MAX_RETRIES: u8 = 128;

/// A move of `len` bytes from a packet to `address`; or with no `len`, a flush by reading there.
#[derive(Debug, Clone, Copy)]
pub(super) struct Errand {
    owner: Owner,
    region: RegionId,
    address: usize,
    len: Option<usize>,
    retries: u8,
}

/// An errand, with its packet if it moves one.
type Laden = (Errand, Option<Packet>);

fn closed() -> FabricError {
    FabricError::new("loopback", "the endpoint is closed")
}

impl Links {
    /// The rails whose NICs may have written something that needs a flush. One that was lost has
    /// written nothing since its endpoint was closed.
    fn errand_rails(&self, key: Key) -> Result<RailSet, Cause> {
        let link = &self.links[key];
        if let Some(cause) = link
            .cause()
            .filter(|it| link.is_dead() && it.blames_rails())
        {
            return Err(cause.clone());
        }
        let port = (self.ports.get(link.port)).ok_or_else(|| Cause::fabric(&closed(), 0))?;
        let rails = link.rails.iter().zip(&port.endpoints);
        Ok(RailSet::of(rails.map(|(rail, endpoint)| {
            !rail.standing.is_fenced_off() && !endpoint.is_vacant()
        })))
    }

    /// On how many rails [`Links::flush`] would read now.
    pub(crate) fn count_flushes(&self, key: Key) -> Result<u8, Cause> {
        self.errand_rails(key).map(RailSet::len)
    }

    /// Reads the byte at `address` on those rails. Each read ends with [`News::Flushed`].
    pub(crate) fn flush(&mut self, key: Key, owner: Owner, region: RegionId, address: usize) {
        let errand = Errand {
            owner,
            region,
            address,
            len: None,
            retries: 0,
        };
        for rail in self.errand_rails(key).unwrap_or_default().iter() {
            self.start_errand(key, rail, (errand, None));
        }
    }

    /// Starts to move `payload`, which is not empty, to `address`. It ends with [`News::Placed`].
    pub(crate) fn place(
        &mut self,
        key: Key,
        owner: Owner,
        (region, address): (RegionId, usize),
        payload: &[u8],
    ) -> Result<(), Cause> {
        let rail = self.rail_to_place(key, self.links[key].inbox_rail)?;
        // A copy, so that the received packet and its credit can go back at once.
        let mut packet = self.pool.take(&mut *self.fabric).map_err(Cause::memory)?;
        packet[..payload.len()].copy_from_slice(payload);
        let errand = Errand {
            owner,
            region,
            address,
            len: Some(payload.len()),
            retries: 0,
        };
        self.start_errand(key, rail, (errand, Some(packet)));
        Ok(())
    }

    /// The first rail from `first` on that can take an errand, or else that one, to wait on.
    fn rail_to_place(&self, key: Key, first: u8) -> Result<u8, Cause> {
        let rail = self.errand_rails(key)?.first_from(first);
        Ok(rail.unwrap_or(first % self.links[key].rail_count()))
    }

    fn start_errand(&mut self, key: Key, rail: u8, laden: Laden) {
        self.queue_errand(key, rail, laden);
        if !self.post_errands(key, rail) {
            self.list(key);
        }
    }

    fn queue_errand(&mut self, key: Key, rail: u8, laden: Laden) {
        let link = &mut self.links[key];
        link.rail_mut(rail).errands.push_back(laden);
        link.watch.rails[usize::from(rail)].begin_errand();
        link.queued += 1;
    }

    /// Posts a rail's errands, unless they wait for a new endpoint. Returns false if the fabric
    /// had no room.
    #[inline]
    pub(super) fn post_errands(&mut self, key: Key, rail: u8) -> bool {
        while !self.links[key].rail(rail).errands.is_empty()
            && (self.endpoint(key, rail)).is_none_or(|it| it.condition == Condition::Open)
            && let Some((errand, packet)) = self.links[key].rail_mut(rail).errands.pop_front()
        {
            let posted = self.post_errand(key, rail, (errand, packet));
            let link = &mut self.links[key];
            if let Err((Refusal::Busy, packet)) = posted {
                link.rail_mut(rail).errands.push_front((errand, packet));
                return false;
            }
            link.queued -= 1;
            if let Err((refusal, packet)) = posted {
                let cause = Cause::refusal(refusal, rail).err();
                self.end_errand(key, rail, (errand, packet), cause);
            }
        }
        true
    }

    fn post_errand(
        &mut self,
        link: Key,
        rail: u8,
        (errand, packet): Laden,
    ) -> Result<(), (Refusal, Option<Packet>)> {
        let route = match self.loopback(link, rail) {
            Ok(route) => route,
            Err(error) => return Err((error.into(), packet)),
        };
        let remote = (self.fabric).prepare_target(errand.region, rail, errand.address);
        let op = self.ops.insert(Op::Errand { link, rail, errand });
        let posted = match packet.zip(errand.len) {
            Some((packet, len)) => {
                (self
                    .fabric
                    .post_place(route, packet, 0..len, remote, op.bits()))
                .map_err(|(refusal, packet)| (refusal, Some(packet)))
            }
            None => (self.fabric.post_flush(route, remote, op.bits())).map_err(|it| (it, None)),
        };
        posted.inspect_err(|_| _ = self.ops.remove(op))
    }

    /// The route from a link's endpoint to itself.
    fn loopback(&mut self, key: Key, rail: u8) -> Result<Route, FabricError> {
        let Port { id, endpoints } = self
            .ports
            .get_mut(self.links[key].port)
            .ok_or_else(closed)?;
        let (port, known) = (*id, &mut endpoints[usize::from(rail)].loopback);
        if let Some(route) = *known {
            return Ok(route);
        }
        let address = self.fabric.address(port, rail);
        let peer = self.fabric.add_peer(port, rail, &address)?;
        Ok(*known.insert(Route { port, rail, peer }))
    }

    /// Takes the outcome of an errand that is neither queued nor posted any more.
    pub(super) fn end_errand(&mut self, key: Key, rail: u8, laden: Laden, error: Option<Cause>) {
        let (link, now) = (&mut self.links[key], self.now);
        link.watch.rails[usize::from(rail)].end_errand();
        let Some(cause) = error else {
            return self.report_errand(laden, Ok(()));
        };
        let link = &self.links[key];
        let (can_wait, death) = (
            link.fails_over,
            link.cause().filter(|_| link.is_dead()).cloned(),
        );
        self.fail_rail(key, cause.clone());
        match self.endpoint(key, rail).filter(|_| can_wait) {
            Some(endpoint) => {
                if !endpoint.is_vacant() {
                    endpoint.condition = Condition::Broken;
                    endpoint.ask_for_renewal(now);
                }
                self.queue_errand(key, rail, laden);
            }
            None => self.report_errand(laden, Err(death.unwrap_or(cause).into())),
        }
    }

    /// Deals with the errands of a rail whose endpoint was closed. Closing waits for the NIC, and
    /// so stands for a flush. A move begins again.
    pub(super) fn interrupt_errands(&mut self, key: Key, rail: u8) {
        for (mut errand, packet) in std::mem::take(&mut self.links[key].rail_mut(rail).errands) {
            let link = &mut self.links[key];
            link.watch.rails[usize::from(rail)].end_errand();
            link.queued -= 1;
            errand.retries += 1;
            let next = match errand.retries {
                MAX_RETRIES => Err(self.last_cause(key)),
                _ => self.rail_to_place(key, rail + 1),
            };
            match next {
                _ if errand.len.is_none() => self.report_errand((errand, packet), Ok(())),
                Ok(rail) => self.start_errand(key, rail, (errand, packet)),
                Err(cause) => self.report_errand((errand, packet), Err(cause.into())),
            }
        }
    }

    fn report_errand(&mut self, (errand, packet): Laden, result: Result<(), Box<Cause>>) {
        packet.into_iter().for_each(|packet| self.pool.put(packet));
        self.news.push_back(match errand.len {
            Some(_) => News::Placed(errand.owner, result),
            None => News::Flushed(errand.owner, result),
        });
    }

    /// Drops a connection's errands that are not posted, and returns how many they were.
    pub(crate) fn cancel_errands(&mut self, key: Key, conn: Key) -> u32 {
        let (link, mut cancelled) = (&mut self.links[key], 0);
        for (rail, traffic) in link.rails.iter_mut().zip(&mut link.watch.rails) {
            for (errand, packet) in std::mem::take(&mut rail.errands) {
                if errand.owner.conn != conn {
                    rail.errands.push_back((errand, packet));
                    continue;
                }
                packet.into_iter().for_each(|packet| self.pool.put(packet));
                traffic.end_errand();
                cancelled += 1;
            }
        }
        link.queued -= cancelled;
        cancelled
    }
}
