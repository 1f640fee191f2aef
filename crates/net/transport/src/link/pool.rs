//! Spare packets.

use fabtrace_fabric::{Error, Fabric, Packet};

use super::outbox::{Draft, Waiter};
use crate::MAX_RECVS;
use crate::wire::Header;

/// How many packets are registered at a time.
const CHUNK: usize = 64;

/// Grows to the most packets ever in use at once, which credits and request limits bound.
#[derive(Debug)]
pub(super) struct Pool {
    size: usize,
    packets: Vec<Packet>,
    waiters: Vec<Vec<Waiter>>,
}

impl Pool {
    pub(super) fn new(size: usize) -> Self {
        Self {
            size,
            packets: Vec::new(),
            waiters: Vec::new(),
        }
    }

    pub(super) fn packet_size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(super) fn take(&mut self, fabric: &mut dyn Fabric) -> Result<Packet, Error> {
        if self.packets.is_empty() {
            self.packets.extend(fabric.packets(CHUNK, self.size)?);
        }
        self.packets
            .pop()
            .ok_or_else(|| Error::new("packets", "the fabric gave none"))
    }

    #[inline]
    pub(super) fn put(&mut self, packet: Packet) {
        self.packets.push(packet);
    }

    /// An outgoing packet with room kept for its header.
    #[inline]
    pub(super) fn draft(&mut self, fabric: &mut dyn Fabric) -> Result<Draft, Error> {
        let (packet, waiters) = (
            self.take(fabric)?,
            self.waiters
                .pop()
                .unwrap_or_else(|| Vec::with_capacity(MAX_RECVS)),
        );
        Ok(Draft {
            packet,
            len: Header::SIZE,
            waiters,
        })
    }

    /// Keeps a list's allocation for the next draft.
    #[inline]
    pub(super) fn put_waiters(&mut self, mut waiters: Vec<Waiter>) {
        waiters.clear();
        self.waiters.push(waiters);
    }
}
