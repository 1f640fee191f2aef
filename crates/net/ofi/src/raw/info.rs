//! What providers offer: `fi_getinfo` and its results.

use std::ffi::{CString, c_int};
use std::net::{IpAddr, SocketAddr};
use std::ptr::{self, NonNull};

use fabtrace_fabric::Error;
use libfabric_sys as sys;

use super::library::text;
use super::{Library, signals};
use crate::address;

/// What varies between the queries for an endpoint that the protocol can use.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Hints {
    /// Require GPU memory.
    pub(crate) hmem: bool,
    /// Accept that immediate data consumes a posted receive.
    pub(crate) rx_cq_data: bool,
    /// Insist on choosing the keys of registrations.
    pub(crate) own_keys: bool,
    /// Include providers that `FI_PROVIDER` hides. The flag for this is internal to libfabric, so
    /// it is only for releases whose source has been read.
    pub(crate) hidden: bool,
}

/// One `fi_info`: a provider's offer of one NIC.
#[derive(Debug)]
pub(crate) struct Info {
    library: &'static Library,
    raw: NonNull<sys::fi_info>,
}

// SAFETY: it is plain heap data with one owner.
unsafe impl Send for Info {}

impl Library {
    /// Every reliable endpoint with messages and RMA whose modes fabtrace can honour.
    pub(crate) fn offers(&'static self, hints: Hints) -> Result<Vec<Info>, Error> {
        const GETINFO_HIDDEN: u64 = 1 << 60;
        let wanted = Info::copy_of(self, None)?;
        // SAFETY: `wanted` is new and ours, and `fi_dupinfo` allocated each of its attributes.
        let (info, endpoint, domain) = unsafe {
            let info = &mut *wanted.as_raw();
            let (endpoint, domain) = (&mut *info.ep_attr, &mut *info.domain_attr);
            (info, endpoint, domain)
        };
        // `FI_REMOTE_COMM` is left out because it drops native tcp's loopback entry.
        info.caps = sys::FI_MSG | sys::FI_RMA | if hints.hmem { sys::FI_HMEM } else { 0 };
        info.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
        if hints.rx_cq_data {
            info.mode |= sys::FI_RX_CQ_DATA;
        }
        endpoint.r#type = sys::FI_EP_RDM;
        domain.threading = sys::FI_THREAD_DOMAIN;
        domain.mr_mode = sys::FI_MR_LOCAL
            | sys::FI_MR_VIRT_ADDR
            | sys::FI_MR_ALLOCATED
            | sys::FI_MR_ENDPOINT
            | sys::FI_MR_HMEM
            | if hints.own_keys {
                0
            } else {
                sys::FI_MR_PROV_KEY
            };
        self.query(if hints.hidden { GETINFO_HIDDEN } else { 0 }, Some(&wanted))
    }

    /// The names of the providers built in or found, whether or not they have a device.
    pub(crate) fn providers(&'static self) -> Result<Vec<String>, Error> {
        let infos = self.query(sys::FI_PROV_ATTR_ONLY, None)?;
        Ok(infos.iter().map(Info::provider).collect())
    }

    /// The names of the providers that have any endpoint at all on this host.
    pub(crate) fn providers_with_devices(&'static self) -> Result<Vec<String>, Error> {
        Ok(self.query(0, None)?.iter().map(Info::provider).collect())
    }

    fn query(&'static self, flags: u64, hints: Option<&Info>) -> Result<Vec<Info>, Error> {
        let hints = hints.map_or(ptr::null_mut(), Info::as_raw);
        let mut next = ptr::null_mut();
        // SAFETY: `hints` is null or a whole `fi_info`; node and service may be null.
        let code = signals::preserved(|| unsafe {
            (self.getinfo)(
                self.api(),
                ptr::null(),
                ptr::null(),
                flags,
                hints,
                &mut next,
            )
        });
        if code == -sys::FI_ENODATA {
            return Ok(Vec::new());
        }
        self.check("fi_getinfo", code)?;
        let mut infos = Vec::new();
        while let Some(raw) = NonNull::new(next) {
            // SAFETY: the list is ours, and each entry is its own allocation once unlinked.
            next = unsafe { ptr::replace(&raw mut (*raw.as_ptr()).next, ptr::null_mut()) };
            infos.push(Info { library: self, raw });
        }
        Ok(infos)
    }
}

/// Gives each attribute struct a reader.
macro_rules! attributes {
    ($($method:ident: $field:ident -> $ty:ty;)+) => {$(
        fn $method(&self) -> &$ty {
            // SAFETY: every entry owns its attributes. Those of `FI_PROV_ATTR_ONLY` are zeroed.
            unsafe { &*self.get().$field }
        }
    )+};
}

impl Info {
    /// A copy of `original`, or else an empty entry.
    fn copy_of(library: &'static Library, original: Option<&Self>) -> Result<Self, Error> {
        let original = original.map_or(ptr::null_mut(), Self::as_raw);
        // SAFETY: the entry is null or live.
        let raw = NonNull::new(unsafe { (library.dupinfo)(original) });
        let raw = raw.ok_or_else(|| library.error("fi_dupinfo", libc::ENOMEM))?;
        Ok(Self { library, raw })
    }

    /// A copy, whose transmissions are in `class` if one is given.
    pub(crate) fn with_traffic_class(&self, class: Option<u32>) -> Result<Self, Error> {
        let copy = Self::copy_of(self.library, Some(self))?;
        if let Some(class) = class {
            // SAFETY: the copy is ours alone.
            unsafe { (*copy.get().tx_attr).tclass = class };
        }
        Ok(copy)
    }

    /// Has its endpoints' queues hold at most `depth` entries each.
    pub(crate) fn limit_depth(&mut self, depth: usize) {
        // SAFETY: the entry owns its attributes, and is borrowed for this alone.
        let (sends, receives) = unsafe { (&mut *self.get().tx_attr, &mut *self.get().rx_attr) };
        (sends.size, receives.size) = (sends.size.min(depth), receives.size.min(depth));
    }

    /// A copy of a tcp entry, whose endpoints listen at `address` on the interface of this name.
    pub(crate) fn on_interface(&self, name: &str, address: SocketAddr) -> Result<Self, Error> {
        let copy = Self::copy_of(self.library, Some(self))?;
        let name = CString::new(name).map_err(|error| Error::new("fi_dupinfo", error))?;
        let format = match address {
            SocketAddr::V4(_) => sys::FI_SOCKADDR_IN,
            SocketAddr::V6(_) => sys::FI_SOCKADDR_IN6,
        };
        let address = socket2::SockAddr::from(address);
        let len = address.len() as usize;
        let no_memory = || self.library.error("fi_dupinfo", libc::ENOMEM);
        // SAFETY: the copy is ours alone, and `fi_freeinfo` gives both fields to `free`.
        unsafe {
            let info = &mut *copy.as_raw();
            let name = libc::strdup(name.as_ptr());
            libc::free(ptr::replace(&raw mut (*info.domain_attr).name, name).cast());
            let room = NonNull::new(libc::realloc(info.src_addr, len)).ok_or_else(no_memory)?;
            info.src_addr = room.as_ptr();
            info.src_addr.copy_from(address.as_ptr().cast(), len);
            (info.src_addrlen, info.addr_format) = (len, format);
        }
        Ok(copy)
    }

    pub(super) fn library(&self) -> &'static Library {
        self.library
    }

    pub(super) fn as_raw(&self) -> *mut sys::fi_info {
        self.raw.as_ptr()
    }

    pub(super) fn get(&self) -> &sys::fi_info {
        // SAFETY: the entry lives until `self` drops.
        unsafe { self.raw.as_ref() }
    }

    attributes! {
        rx_attr: rx_attr -> sys::fi_rx_attr;
        ep_attr: ep_attr -> sys::fi_ep_attr;
        domain_attr: domain_attr -> sys::fi_domain_attr;
        fabric_attr: fabric_attr -> sys::fi_fabric_attr;
    }

    /// The provider with its layers, such as `verbs;ofi_rxm`. efa's direct fabric differs from its
    /// other one in every way that matters here, so it counts as the provider `efa-direct`.
    pub(crate) fn provider(&self) -> String {
        let attr = self.fabric_attr();
        // SAFETY: both are null or C strings that the entry owns.
        let (provider, fabric) = unsafe { (text(attr.prov_name), text(attr.name)) };
        if fabric == "efa-direct" {
            fabric
        } else {
            provider
        }
    }

    /// The NIC or interface.
    pub(crate) fn domain(&self) -> String {
        // SAFETY: null or a C string that the entry owns.
        unsafe { text(self.domain_attr().name) }
    }

    /// Whether the provider requires one of the `FI_MR_*` modes in `modes`.
    pub(crate) fn needs(&self, modes: c_int) -> bool {
        self.domain_attr().mr_mode & modes != 0
    }

    /// Whether a peer's key can stay good when an endpoint is replaced.
    pub(crate) fn keys_outlive_endpoints(&self) -> bool {
        !(self.needs(sys::FI_MR_ENDPOINT) && self.needs(sys::FI_MR_PROV_KEY))
    }

    pub(crate) fn key_size(&self) -> usize {
        self.domain_attr().mr_key_size
    }

    /// Whether it claims 32 bits of immediate data that consume no posted receive.
    pub(crate) fn has_immediate(&self) -> bool {
        let mode = self.get().mode | self.rx_attr().mode;
        self.domain_attr().cq_data_size >= 4 && mode & sys::FI_RX_CQ_DATA == 0
    }

    pub(crate) fn max_transfer(&self) -> usize {
        self.ep_attr().max_msg_size
    }

    pub(crate) fn max_posted(&self) -> usize {
        self.rx_attr().size
    }

    /// Whether its addresses are socket addresses of some family.
    pub(crate) fn has_socket_addresses(&self) -> bool {
        (sys::FI_SOCKADDR..=sys::FI_SOCKADDR_IB).contains(&self.get().addr_format)
    }

    /// The local IP address that endpoints bind to, if they do.
    pub(crate) fn ip(&self) -> Option<IpAddr> {
        let info = self.get();
        if info.src_addr.is_null() || !self.has_socket_addresses() {
            return None;
        }
        // SAFETY: the entry owns that many bytes there.
        let bytes = unsafe { std::slice::from_raw_parts(info.src_addr.cast(), info.src_addrlen) };
        address::socket(bytes).map(|socket| socket.ip())
    }

    fn link(&self) -> Option<&sys::fi_link_attr> {
        // SAFETY: each pointer is null or owned by the entry.
        unsafe { self.get().nic.as_ref()?.link_attr.as_ref() }
    }

    /// The link's speed, if the provider knows it.
    pub(crate) fn speed_mbps(&self) -> Option<u32> {
        let speed = u32::try_from(self.link()?.speed / 1_000_000).ok()?;
        (speed > 0).then_some(speed)
    }

    pub(crate) fn is_down(&self) -> bool {
        self.link()
            .is_some_and(|link| link.state == sys::FI_LINK_DOWN)
    }

    /// The NIC's PCI address as sysfs spells it, if the provider knows it.
    pub(crate) fn bus_id(&self) -> Option<String> {
        // SAFETY: each pointer is null or owned by the entry.
        let bus = unsafe { self.get().nic.as_ref()?.bus_attr.as_ref()? };
        let sys::fi_pci_attr {
            domain_id,
            bus_id,
            device_id,
            function_id,
        } = bus.attr;
        (bus.bus_type == sys::FI_BUS_PCI)
            .then(|| format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"))
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the entry is ours, and is linked to no other.
        unsafe { (self.library.freeinfo)(self.as_raw()) };
    }
}
