//! What a provider can do on this host: its row of quirks, narrowed by asking its NICs.

use fabtrace_fabric::{Address, Error};
use libfabric_sys as sys;

use crate::fabric::Rail;
use crate::nic::Nic;
use crate::quirks::{Medium, Ordering, Quirks};
use crate::raw::{Endpoint, Version, signals};

/// The terms on which a provider's endpoints are opened.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Profile {
    pub(crate) quirks: &'static Quirks,
    pub(crate) immediate: bool,
    /// Whether the provider leaves a write to the card, and does not make it of messages.
    pub(crate) writes_natively: bool,
    /// The completion level of a write that carries immediate data.
    pub(crate) write_completion: u64,
    /// Whether a rail's endpoints can share one address vector.
    pub(crate) shares_vectors: bool,
    /// Whether the card must try a packet until the peer has a receive, and never give it back.
    card_retries: bool,
    pub(crate) max_packet: usize,
    /// Whether each aligned 128 bytes of a write land in order, and once.
    pub(crate) ordered: bool,
    /// Whether it moves GPU memory without calling CUDA; if not, why, to follow its name.
    pub(crate) hmem: Result<(), &'static str>,
}

impl Profile {
    /// Opens an endpoint on the first of `nics` to see which options it takes. `hmem` says whether
    /// they were offered with GPU memory.
    pub(crate) fn probe(
        quirks: &'static Quirks,
        libfabric: Version,
        nics: &[Nic],
        hmem: bool,
    ) -> Result<Self, Error> {
        let mut profile = Self {
            quirks,
            immediate: quirks.has_immediates(nics.iter().map(|nic| &nic.info)),
            writes_natively: !quirks.may_emulate_writes,
            write_completion: match libfabric < quirks.awaits_handshake_from {
                // At this level every release waits for the handshake.
                true => sys::FI_DELIVERY_COMPLETE,
                false => quirks.completion(),
            },
            shares_vectors: libfabric >= quirks.shares_vectors_from,
            card_retries: libfabric < quirks.keeps_refused_from,
            max_packet: quirks.max_packet,
            ordered: false,
            hmem: Err(
                "offers no GPU memory: libfabric has no CUDA support, or the kernel has \
                       neither a peer memory module nor dmabuf",
            ),
        };
        if quirks.is_tcp() {
            return Ok(profile);
        }
        signals::preserved(|| {
            let rail = Rail::open(nics[0].info.with_traffic_class(None)?, &profile)?;
            let endpoint = rail.endpoint(&*rail.directory()?, 0, None)?;
            if quirks.may_emulate_writes {
                profile.writes_natively =
                    endpoint.option(sys::FI_OPT_EFA_EMULATED_WRITE) == Some([0]);
            }
            if hmem {
                profile.hmem = profile.forbid_cuda_calls(&endpoint);
            }
            profile.ordered = match quirks.ordering {
                Ordering::None => false,
                Ordering::Driver(name) => {
                    nics.iter().all(|nic| nic.driver().as_deref() == Some(name))
                }
                Ordering::EfaOption => endpoint.set_flag(IN_ORDER, true).is_ok(),
            };
            // Where sends have a lower limit than RMA, only the endpoint reports it.
            if let Some(most) = endpoint
                .option(sys::FI_OPT_MAX_MSG_SIZE)
                .map(usize::from_ne_bytes)
                && most < nics[0].info.max_transfer()
            {
                profile.max_packet = most;
            }
            Ok(profile)
        })
    }

    pub(crate) fn passive_target(&self) -> bool {
        self.quirks.passive_target && self.ordered
    }

    /// Whether each rail has a second endpoint, for packets. Emulated writes take turns with them.
    pub(crate) fn packets_apart(&self) -> bool {
        self.quirks.packets_apart && self.writes_natively && self.shares_vectors
    }

    /// Enables an endpoint, with all that the probe found.
    pub(crate) fn start(&self, endpoint: Endpoint) -> Result<(Endpoint, Address), Error> {
        let unlike_the_first = |what| {
            Error::new(
                "fi_setopt",
                format!("unlike the first NIC, this one {what}"),
            )
        };
        if self.quirks.medium == Medium::Rdma {
            // Shared memory would bypass the NIC's promises. Most providers have none to turn off.
            let _ = endpoint.set_flag(sys::FI_OPT_SHARED_MEMORY_PERMITTED, false);
        }
        if self.card_retries {
            // A card that refuses this knows no other way.
            let _ = endpoint.set_count(sys::FI_OPT_EFA_RNR_RETRY, RETRY_FOR_EVER);
        }
        if self.hmem.is_ok() {
            self.forbid_cuda_calls(&endpoint)
                .map_err(unlike_the_first)?;
        }
        if self.ordered && self.quirks.ordering == Ordering::EfaOption {
            let result = endpoint.set_flag(IN_ORDER, true);
            result.map_err(|_| unlike_the_first("does not order its writes"))?;
        }
        let address = endpoint.enable()?;
        Ok((endpoint, address))
    }

    /// A CUDA call made by the provider can block behind the NCCL kernel that waits for its result.
    fn forbid_cuda_calls(&self, endpoint: &Endpoint) -> Result<(), &'static str> {
        match endpoint.set_flag(sys::FI_OPT_CUDA_API_PERMITTED, false) {
            Ok(()) => Ok(()),
            // A release without the option copies nothing as long as the card does the writing.
            Err(sys::FI_ENOPROTOOPT | sys::FI_ENOSYS)
                if self.quirks.medium == Medium::Rdma && self.writes_natively =>
            {
                Ok(())
            }
            Err(_) => Err("cannot move GPU memory without CUDA calls, which can deadlock NCCL"),
        }
    }
}

/// The count of retries that means no limit.
const RETRY_FOR_EVER: usize = 7;
const IN_ORDER: std::ffi::c_int = sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES;
