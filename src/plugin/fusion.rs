//! Which devices NCCL is told of, as it fuses them.

use fabtrace_fabric::{Error, Network};

/// The devices that NCCL counts are the physical ones, and then those that it has asked for.
#[derive(Debug)]
pub(super) struct Listing {
    physical: usize,
    listed: usize,
    /// The devices that NCCL has asked to have alone, and that nothing has hidden yet.
    alone: Vec<usize>,
}

impl Listing {
    pub(super) fn new(physical: usize) -> Self {
        Self {
            physical,
            listed: physical,
            alone: Vec::new(),
        }
    }

    pub(super) fn count(&self) -> usize {
        self.listed
    }

    /// After its last communicator, NCCL takes all that is listed for physical, and fuses anew. The
    /// fused devices stay usable until others replace them, for a NCCL that has not started over.
    pub(super) fn start_over(&mut self) {
        *self = Self::new(self.physical);
    }

    /// The index of the device that has the rails of all of `parts`.
    ///
    /// NCCL 2.24 to 2.26 also ask for each device that they leave alone, and drop every physical
    /// device once any other is listed. So from then on, those need new indices too.
    pub(super) fn fuse(
        &mut self,
        network: &mut dyn Network,
        parts: &[usize],
    ) -> Result<usize, Error> {
        if let &[only] = parts
            && only < self.physical
            && self.listed == self.physical
        {
            self.alone.push(only);
            return Ok(only);
        }
        let index = self.list(network, parts)?;
        for only in std::mem::take(&mut self.alone) {
            self.list(network, &[only])?;
        }
        Ok(index)
    }

    fn list(&mut self, network: &mut dyn Network, parts: &[usize]) -> Result<usize, Error> {
        let mut within_reach = network.devices().iter().take(self.listed + 1);
        let index = match within_reach.position(|known| known.merged == parts) {
            Some(known) => known,
            None => network.merge(parts, self.listed).map(|()| self.listed)?,
        };
        self.listed = self.listed.max(index + 1);
        Ok(index)
    }
}
