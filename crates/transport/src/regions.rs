//! The registration cache.
//!
//! A region is shared only while some registration holds it. Nothing is kept after the last one
//! ends, because the application may then unmap the memory and map other pages in its place.

use std::collections::BTreeMap;

use fabtrace_fabric::{Access, Buffer, DmaBuf, Error, Fabric, RegionId};

/// How many regions that start at or below a buffer are tried. A miss only costs a registration.
const CANDIDATES: usize = 16;

/// A hold on a region.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Hold {
    start: usize,
    pub(crate) region: RegionId,
}

#[derive(Debug)]
struct Region {
    buffer: Buffer,
    access: Access,
    holds: u32,
}

#[derive(Debug)]
pub(crate) struct Regions {
    share: bool,
    /// By start address, then by id.
    regions: BTreeMap<(usize, u32), Region>,
}

impl Regions {
    pub(crate) fn new(share: bool) -> Self {
        Self {
            share,
            regions: BTreeMap::new(),
        }
    }

    /// Finds or makes a region for `buffer`, and says whether it was found.
    pub(crate) fn acquire(
        &mut self,
        fabric: &mut dyn Fabric,
        buffer: Buffer,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<(Hold, bool), Error> {
        let below = self
            .regions
            .range_mut(..=(buffer.address(), u32::MAX))
            .rev();
        let found = below
            .take(if self.share { CANDIDATES } else { 0 })
            .find(|(_, region)| {
                region.access == access
                    && region.buffer.part(buffer.address(), buffer.len()) == Some(buffer)
            });
        if let Some((&(start, id), region)) = found {
            region.holds += 1;
            return Ok((
                Hold {
                    start,
                    region: RegionId(id),
                },
                true,
            ));
        }
        let (start, region) = (buffer.address(), fabric.register(buffer, access, dmabuf)?);
        self.regions.insert(
            (start, region.0),
            Region {
                buffer,
                access,
                holds: 1,
            },
        );
        Ok((Hold { start, region }, false))
    }

    pub(crate) fn release(&mut self, fabric: &mut dyn Fabric, hold: Hold) {
        let key = (hold.start, hold.region.0);
        let region = self.regions.get_mut(&key).expect("a hold keeps its region");
        region.holds -= 1;
        if region.holds == 0 {
            self.regions.remove(&key);
            fabric.deregister(hold.region);
        }
    }
}
