//! Memory that is registered on every rail.

use std::ffi::c_void;
use std::ptr;

use arrayvec::ArrayVec;
use fabtrace_fabric::{Access, Buffer, DmaBuf, Error, Location, MAX_RAILS, RegionId, Remote};
use libfabric_sys as sys;
use slab::Slab;

use super::Rail;
use super::keys::Keys;
use super::port::{Port, RailEndpoint, Traffic};
use crate::gpu::cuda::{CuDevice, Export};
use crate::raw::{Info, MemoryRegion, Registration};

/// The access that the plugin's own buffers need. None of it is remote.
pub(super) const PACKET_ACCESS: u64 = sys::FI_SEND | sys::FI_RECV | sys::FI_WRITE | sys::FI_READ;

/// The least access that serves an application's buffer.
pub(super) fn access_flags(access: Access, location: Location) -> u64 {
    // On a card that cannot write, efa has the target read the data instead. Up to libfabric 2.1
    // only `FI_RECV` lets the card store it.
    const TARGET: u64 = sys::FI_REMOTE_WRITE | sys::FI_RECV;
    match (access, location) {
        (Access::Source, _) => sys::FI_WRITE,
        (Access::Target, Location::Host) => TARGET,
        (Access::Target, Location::Cuda) => TARGET | sys::FI_REMOTE_READ,
    }
}

#[derive(Debug)]
struct Region {
    buffer: Buffer,
    /// Empty if the provider needs no registration for this use.
    rails: ArrayVec<OnRail, MAX_RAILS>,
    /// The caller closes its dmabuf, so one that will be registered again is kept open here.
    _export: Option<Export>,
}

#[derive(Debug)]
struct OnRail {
    /// With the key that peers are given.
    what: Registration,
    /// None while the rail lacks the endpoint that it must be bound to.
    registered: Option<MemoryRegion>,
}

/// A fabric's registrations, under its provider's `FI_MR_*` modes.
#[derive(Debug)]
pub(super) struct Regions {
    open: Slab<Region>,
    /// None if the provider picks them.
    keys: Option<Keys>,
    needs_local: bool,
    virtual_addresses: bool,
    endpoint_bound: bool,
}

impl Regions {
    pub(super) fn new(info: &Info) -> Self {
        Self {
            open: Slab::new(),
            keys: (!info.needs(sys::FI_MR_PROV_KEY)).then(|| Keys::new(info.key_size())),
            needs_local: info.needs(sys::FI_MR_LOCAL),
            virtual_addresses: info.needs(sys::FI_MR_VIRT_ADDR),
            endpoint_bound: info.needs(sys::FI_MR_ENDPOINT),
        }
    }

    /// Whether the provider can use host memory only if it is registered.
    #[inline]
    pub(super) fn needs_descriptors(&self) -> bool {
        self.needs_local || self.endpoint_bound
    }

    /// Whether a renewed endpoint gets the registrations of the one before it.
    pub(super) fn are_made_again(&self) -> bool {
        self.endpoint_bound && self.keys.is_some()
    }

    /// Registers `buffer`. `port` is the fabric's only one, if registrations are bound to it.
    pub(super) fn register(
        &mut self,
        rails: &[Rail],
        port: Option<&Port>,
        buffer: Buffer,
        access: u64,
        gpu: Option<(CuDevice, Option<DmaBuf>)>,
    ) -> Result<RegionId, Error> {
        let refuse = |why| Error::new("fi_mr_regattr", why);
        let dmabuf = gpu.and_then(|(_, dmabuf)| dmabuf);
        let export = dmabuf.filter(|_| self.are_made_again()).map(Export::keep);
        let export = export.transpose()?;
        let kept = export.as_ref().map(Export::dmabuf);
        let mut region = Region {
            buffer,
            rails: ArrayVec::new(),
            _export: export,
        };
        let port = match port {
            None if self.endpoint_bound => return Err(refuse("the endpoint is closed")),
            port => port.filter(|_| self.endpoint_bound),
        };
        // Host memory that no peer names needs registering only where the provider says so.
        let wanted = self.needs_descriptors() || gpu.is_some();
        if wanted || access & sys::FI_REMOTE_WRITE != 0 {
            for (index, rail) in rails.iter().enumerate() {
                let key = self.keys.as_mut().map_or(Some(0), Keys::next);
                let mut what = Registration {
                    buffer,
                    access,
                    key: key.ok_or_else(|| refuse("every key has been used"))?,
                    gpu: gpu.map(|(device, _)| device),
                    dmabuf,
                };
                let own = port.map(|port| port[index].as_ref());
                let registered = match own {
                    Some(None) => None,
                    _ => Some(register(rail, what, own.flatten())?),
                };
                what.dmabuf = kept;
                what.key = registered.as_ref().map_or(what.key, MemoryRegion::key);
                region.rails.push(OnRail { what, registered });
            }
        }
        Ok(RegionId(self.open.insert(region) as u32))
    }

    pub(super) fn deregister(&mut self, region: RegionId) {
        self.open.try_remove(region.0 as usize);
    }

    /// Ends the registrations that would keep a rail's endpoint from closing.
    pub(super) fn unbind(&mut self, rail: u8) {
        self.bound(rail).for_each(|own| own.registered = None);
    }

    /// Makes them again for the rail's new endpoint, under the same keys.
    pub(super) fn rebind(
        &mut self,
        index: u8,
        rail: &Rail,
        to: &RailEndpoint,
    ) -> Result<(), Error> {
        self.bound(index).try_for_each(|own| {
            own.registered = Some(register(rail, own.what, Some(to))?);
            Ok(())
        })
    }

    fn bound(&mut self, rail: u8) -> impl Iterator<Item = &mut OnRail> {
        let regions = self.endpoint_bound.then(|| self.open.iter_mut());
        let regions = regions.into_iter().flatten();
        regions.filter_map(move |(_, region)| region.rails.get_mut(usize::from(rail)))
    }

    /// The descriptor with which a rail may use `range`, if the region covers it.
    #[inline]
    pub(super) fn descriptor(
        &self,
        region: RegionId,
        rail: u8,
        range: &libc::iovec,
    ) -> Option<*mut c_void> {
        let region = self.open.get(region.0 as usize)?;
        region.buffer.part(range.iov_base.addr(), range.iov_len)?;
        let own = region.rails.get(usize::from(rail));
        let registered = own.and_then(|own| own.registered.as_ref());
        Some(registered.map_or(ptr::null_mut(), MemoryRegion::descriptor))
    }

    #[inline]
    pub(super) fn remote(&self, region: RegionId, rail: u8, address: usize) -> Option<Remote> {
        let region = self.open.get(region.0 as usize)?;
        let origin = if self.virtual_addresses {
            0
        } else {
            region.buffer.address()
        };
        Some(Remote {
            address: address.checked_sub(origin)? as u64,
            key: region.rails.get(usize::from(rail))?.what.key,
        })
    }
}

fn register(
    rail: &Rail,
    what: Registration,
    bound_to: Option<&RailEndpoint>,
) -> Result<MemoryRegion, Error> {
    let endpoint = bound_to.map(|own| own.endpoint(Traffic::Rma));
    MemoryRegion::register(&rail.domain, what, endpoint)
}
