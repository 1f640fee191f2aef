//! The registration cache.
//!
//! A region takes new holders only while some registration holds the whole of it, and is not kept
//! after its last. Memory that no registration holds may be unmapped, and other pages mapped in its
//! place.

use std::collections::BTreeMap;

use fabtrace_fabric::{Access, Buffer, Caps, DmaBuf, Error, Fabric, RegionId};

/// How many regions that start at or below a buffer are tried. A miss only costs a registration.
const CANDIDATES: usize = 16;

/// A hold on a region.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Hold {
    start: usize,
    pub(crate) region: RegionId,
    is_whole: bool,
}

#[derive(Debug)]
struct Region {
    buffer: Buffer,
    access: Access,
    /// All its holds, and those that cover the whole of it.
    holds: u32,
    whole_holds: u32,
}

#[derive(Debug)]
pub(crate) struct Regions {
    share: bool,
    /// Whether a region may serve a part of itself, which can outlive the rest.
    share_parts: bool,
    /// By start address, then by id.
    regions: BTreeMap<(usize, u32), Region>,
}

impl Regions {
    pub(crate) fn new(share: bool, caps: Caps) -> Self {
        Self {
            share,
            share_parts: !caps.renews_regions,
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
                    && region.whole_holds > 0
                    && (self.share_parts || region.buffer == buffer)
                    && region.buffer.part(buffer.address(), buffer.len()) == Some(buffer)
            });
        if let Some((&(start, id), region)) = found {
            let hold = Hold {
                start,
                region: RegionId(id),
                is_whole: region.buffer == buffer,
            };
            region.holds += 1;
            region.whole_holds += u32::from(hold.is_whole);
            return Ok((hold, true));
        }
        let hold = Hold {
            start: buffer.address(),
            region: fabric.register(buffer, access, dmabuf)?,
            is_whole: true,
        };
        let region = Region {
            buffer,
            access,
            holds: 1,
            whole_holds: 1,
        };
        self.regions.insert((hold.start, hold.region.0), region);
        Ok((hold, false))
    }

    pub(crate) fn release(&mut self, fabric: &mut dyn Fabric, hold: Hold) {
        let key = (hold.start, hold.region.0);
        let region = self.regions.get_mut(&key).expect("a hold keeps its region");
        region.holds -= 1;
        region.whole_holds -= u32::from(hold.is_whole);
        if region.holds == 0 {
            self.regions.remove(&key);
            fabric.deregister(hold.region);
        }
    }
}
