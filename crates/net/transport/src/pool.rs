//! Spare packets.

use fabtrace_fabric::{Error, Fabric, Packet};

use crate::MAX_RECVS;
use crate::link::{Draft, Waiter};
use crate::wire::Header;

/// How many packets are registered at a time.
const CHUNK: usize = 64;

/// Grows to the most packets ever in use at once, which credits and request limits bound.
#[derive(Debug)]
pub(crate) struct Pool {
    size: usize,
    packets: Vec<Packet>,
    waiters: Vec<Vec<Waiter>>,
}

impl Pool {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            size,
            packets: Vec::new(),
            waiters: Vec::new(),
        }
    }

    pub(crate) fn packet_size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(crate) fn take(&mut self, fabric: &mut dyn Fabric) -> Result<Packet, Error> {
        if self.packets.is_empty() {
            self.packets.extend(fabric.packets(CHUNK, self.size)?);
        }
        self.packets
            .pop()
            .ok_or_else(|| Error::new("packets", "the fabric gave none"))
    }

    #[inline]
    pub(crate) fn put(&mut self, packet: Packet) {
        self.packets.push(packet);
    }

    /// An outgoing packet with room kept for its header.
    #[inline]
    pub(crate) fn draft(&mut self, fabric: &mut dyn Fabric) -> Result<Draft, Error> {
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
    pub(crate) fn put_waiters(&mut self, mut waiters: Vec<Waiter>) {
        waiters.clear();
        self.waiters.push(waiters);
    }
}
