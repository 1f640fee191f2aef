//! The host's devices, chosen once, and the engines made for them.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;

use fabtrace_dispatch::{Context, Emitter};
use fabtrace_fabric::{Device, Error as FabricError, Network};
use fabtrace_guest::lock;
use fabtrace_settings::{Loaded, Settings};
use fabtrace_sink::event::Rail;
use fabtrace_transport::{Config, Engine, Identity};
use rustix::rand::{GetRandomFlags, getrandom};

use super::fusion::Listing;
use super::lifelines::TcpLifelines;
use super::{Error, descriptors};

/// A device, with the strings that NCCL keeps pointers to for as long as it likes.
#[derive(Debug, Clone)]
pub(crate) struct Described {
    pub(crate) index: usize,
    pub(crate) device: Device,
    pub(crate) name: &'static CStr,
    pub(crate) pci_path: Option<&'static CStr>,
}

struct Devices {
    context: &'static Context,
    settings: Settings,
    network: Box<dyn Network>,
    described: Vec<Described>,
    listing: Listing,
}

static DEVICES: Mutex<Option<Devices>> = Mutex::new(None);
static SUBSTITUTE: Mutex<Option<Box<dyn Network>>> = Mutex::new(None);

/// Has the first `init` take this network in place of libfabric's, for benchmarks and tests.
pub fn use_network(network: Box<dyn Network>) {
    *lock(&SUBSTITUTE) = Some(network);
}

/// Reads the transport's settings and chooses the devices, unless that has already succeeded.
pub(super) fn start(context: &'static Context) -> Result<(), Error> {
    let mut devices = lock(&DEVICES);
    if devices.is_some() {
        return Ok(());
    }
    let Loaded {
        settings, errors, ..
    } = Loaded::from_env();
    if !errors.is_empty() {
        let errors: Vec<_> = errors.iter().map(ToString::to_string).collect();
        return Err(Error::Settings(errors.join("; ").into()));
    }
    let network = lock(&SUBSTITUTE)
        .take()
        .map_or_else(|| fabtrace_ofi::discover(&settings), Ok)
        .map_err(|error| descriptors::explain(error.into(), context))?;
    super::housekeeping::run_at_exit();
    devices
        .insert(Devices {
            context,
            settings,
            listing: Listing::new(network.devices().len()),
            network,
            described: Vec::new(),
        })
        .describe_new();
    Ok(())
}

fn with<T>(body: impl FnOnce(&mut Devices) -> Result<T, Error>) -> Result<T, Error> {
    lock(&DEVICES).as_mut().map_or(Err(Error::NotStarted), body)
}

/// Makes a call that may open sockets, and names the cause if it fails for want of descriptors.
pub(super) fn opening<T>(call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    call().map_err(|error| match with(|devices| Ok(devices.context)) {
        Ok(context) => descriptors::explain(error, context),
        Err(_) => error,
    })
}

pub(crate) fn device_count() -> Result<usize, Error> {
    with(|devices| Ok(devices.listing.count()))
}

/// Stops counting the fused devices, once NCCL has finalized its last communicator.
pub(super) fn start_over() {
    if let Some(devices) = &mut *lock(&DEVICES) {
        devices.listing.start_over();
    }
}

pub(crate) fn describe(index: usize) -> Result<Described, Error> {
    with(|devices| devices.get(index).cloned())
}

/// The index of the device that has the rails of all of `parts`.
pub(crate) fn merge(parts: &[usize]) -> Result<usize, Error> {
    with(|devices| {
        parts
            .iter()
            .try_for_each(|&part| devices.get(part).map(drop))?;
        let index = devices.listing.fuse(&mut *devices.network, parts);
        devices.describe_new();
        index.map_err(Error::invalid)
    })
}

pub(super) fn open(index: usize, traffic_class: Option<u8>) -> Result<Engine, Error> {
    with(|devices| {
        let device = &devices.get(index)?.device;
        let failover = (devices.settings.failover).unwrap_or_else(|| device.has_several_nics());
        let spare_ips = if failover { &device.spare_ips[..] } else { &[] };
        let timeout = devices.settings.timeout;
        let lifelines = TcpLifelines::bind(device.lifeline_ip, spare_ips, &device.ports, timeout)?;
        let Devices {
            context,
            settings,
            network,
            ..
        } = devices;
        let mut seed = [0; 8];
        getrandom(&mut seed, GetRandomFlags::empty())
            .map_err(|error| FabricError::new("getrandom", error))?;
        let me = context.process;
        let config = Config {
            identity: Identity {
                process: me.process,
                pid: me.pid,
                rank: me.rank,
                dev: index as u32,
                host: me.host,
            },
            seed: u64::from_ne_bytes(seed),
            eager_max: settings.eager_max_size,
            min_stripe: settings.min_stripe_size,
            timeout: settings.timeout,
            failover,
            stall_after: settings.stall_after,
            cache_regions: !settings.mr_cache_disable,
            flush: !settings.gdr_flush_disable,
            first_ordinal: 0,
        };
        let fabric = network.open(index, traffic_class)?;
        Ok(Engine::new(
            config,
            fabric,
            Box::new(lifelines),
            Emitter::new(&context.hub),
        ))
    })
}

impl Devices {
    fn get(&self, index: usize) -> Result<&Described, Error> {
        let count = self.described.len();
        (self.described.get(index)).ok_or_else(|| {
            Error::invalid(format_args!(
                "there is no device {index}: there are {count}"
            ))
        })
    }

    /// Takes note of the network's new devices, and tells the log and the sinks.
    fn describe_new(&mut self) {
        let keep =
            |bytes: &[u8]| &*Box::leak(CString::new(bytes).unwrap_or_default().into_boxed_c_str());
        let devices = self.network.devices();
        let pairs = self.described.iter().zip(devices);
        let known = pairs.take_while(|(old, new)| old.device == **new).count();
        self.described.truncate(known);
        for (index, device) in devices.iter().enumerate().skip(known) {
            let Device {
                nccl_name: name,
                provider,
                rails,
                speed_mbps,
                ..
            } = device;
            tracing::info!(
                "device {index}: {name} on {provider}, {} rail(s), {speed_mbps} Mbit/s",
                rails.len()
            );
            for (rail, info) in (0..).zip(rails) {
                self.context.hub.announce(Rail {
                    dev: index as u32,
                    rail,
                    speed_mbps: info.speed_mbps,
                    name: info.name.as_str().into(),
                    provider: provider.as_str().into(),
                });
            }
            let pci_path = device
                .pci_path
                .as_ref()
                .map(|path| keep(path.as_os_str().as_bytes()));
            self.described.push(Described {
                index,
                device: device.clone(),
                name: keep(name.as_bytes()),
                pci_path,
            });
        }
    }
}
