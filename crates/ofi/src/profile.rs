//! What the chosen provider can do on this host.

use fabtrace_fabric::{Address, Buffer, DmaBuf, Error};
use libfabric_sys as sys;

use crate::cuda::CuDevice;
use crate::fabric::Rail;
use crate::quirks::{Ordering, Quirks};
use crate::raw::{Endpoint, Info};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Gpu;

impl Gpu {
    pub(crate) fn locate(
        &self,
        _: Buffer,
        _: Option<DmaBuf>,
    ) -> Result<(CuDevice, Option<DmaBuf>), Error> {
        Err(Error::new(
            "fi_mr_regattr",
            "this device takes no GPU memory",
        ))
    }
}

/// A provider's row, narrowed by what its NICs report.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Profile {
    pub(crate) quirks: &'static Quirks,
    pub(crate) immediate: bool,
    pub(crate) max_packet: usize,
    pub(crate) passive_target: bool,
    pub(crate) gpu: Gpu,
}

impl Profile {
    pub(crate) fn new(quirks: &'static Quirks, info: &Info) -> Self {
        Self {
            quirks,
            immediate: quirks.immediate && info.has_immediate(),
            max_packet: quirks.max_packet,
            passive_target: quirks.passive_target,
            gpu: Gpu,
        }
    }

    /// Opens and enables an endpoint.
    pub(crate) fn start(&self, rail: &Rail) -> Result<(Endpoint, Address), Error> {
        let endpoint = rail.endpoint()?;
        if self.quirks.ordering == Ordering::EfaOption {
            let _ = endpoint.set_flag(sys::FI_OPT_SHARED_MEMORY_PERMITTED, false);
        }
        if let Some(most) = endpoint.option(sys::FI_OPT_MAX_MSG_SIZE) {
            tracing::debug!("messages of up to {} bytes", usize::from_ne_bytes(most));
        }
        let address = endpoint.enable()?;
        Ok((endpoint, address))
    }
}
