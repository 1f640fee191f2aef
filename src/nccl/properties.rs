//! The entry points that describe devices, in each version's layout.

use std::ffi::{CStr, c_int};

use fabtrace_transport::{MAX_CONNECTIONS, MAX_GROUP, MAX_MESSAGE};
use nccl_abi::NcclResult;
use nccl_abi::net::{PTR_CUDA, PTR_DMABUF, PTR_HOST};
use nccl_abi::properties::{
    DEVICE_HOST, DEVICE_INVALID_VERSION, ID_UNDEFINED, PropertiesV6, PropertiesV7, PropertiesV8,
    PropertiesV9, PropertiesV11, PropertiesV12, VDevice,
};

use super::guard;
use super::pointers::{Size, array, out};
use crate::plugin::{self, Described, Error};

/// One version's properties.
pub(super) trait Properties {
    fn of(described: &Described) -> Self;
}

/// Fills the fields that every version has, and then the given ones.
macro_rules! properties {
    ($($name:ident($described:ident) { $($field:ident: $value:expr),* })+) => {$(
        impl Properties for $name {
            fn of($described: &Described) -> Self {
                let Described { device, name, pci_path, .. } = $described;
                let supported = |flag, is: bool| if is { flag } else { 0 };
                Self {
                    name: name.as_ptr(),
                    pci_path: pci_path.map_or(std::ptr::null(), CStr::as_ptr),
                    guid: device.guid,
                    ptr_support: PTR_HOST | supported(PTR_CUDA, device.cuda) | supported(PTR_DMABUF, device.dmabuf),
                    speed: device.speed_mbps.try_into().unwrap_or(c_int::MAX),
                    port: device.port as c_int,
                    latency: device.latency_us as f32,
                    max_comms: MAX_CONNECTIONS as c_int,
                    max_recvs: MAX_GROUP as c_int,
                    $($field: $value,)*
                }
            }
        }
    )+};
}

properties! {
    PropertiesV6(described) {}
    PropertiesV7(described) { net_device_type: DEVICE_HOST, net_device_version: DEVICE_INVALID_VERSION }
    PropertiesV8(described) {
        reg_is_global: 0, net_device_type: DEVICE_HOST, net_device_version: DEVICE_INVALID_VERSION
    }
    PropertiesV9(described) {
        reg_is_global: 0, net_device_type: DEVICE_HOST, net_device_version: DEVICE_INVALID_VERSION,
        force_flush: 0, v_props: parts(described), max_p2p_bytes: MAX_MESSAGE, max_coll_bytes: MAX_MESSAGE
    }
    PropertiesV11(described) {
        reg_is_global: 0, net_device_type: DEVICE_HOST, net_device_version: DEVICE_INVALID_VERSION,
        force_flush: 0, v_props: parts(described), max_p2p_bytes: MAX_MESSAGE, max_coll_bytes: MAX_MESSAGE,
        max_multi_request_size: 1
    }
    PropertiesV12(described) {
        reg_is_global: 0, net_device_type: DEVICE_HOST, net_device_version: DEVICE_INVALID_VERSION,
        force_flush: 0, v_props: parts(described), max_p2p_bytes: MAX_MESSAGE, max_coll_bytes: MAX_MESSAGE,
        max_multi_request_size: 1, rail_id: ID_UNDEFINED, plane_id: ID_UNDEFINED
    }
}

/// The devices that one is made of. A device that was not merged is made of itself.
fn parts<const N: usize>(Described { index, device, .. }: &Described) -> VDevice<N> {
    let parts = if device.merged.is_empty() {
        std::slice::from_ref(index)
    } else {
        &device.merged
    };
    VDevice {
        ndevs: parts.len().min(N) as c_int,
        devs: std::array::from_fn(|at| parts.get(at).map_or(0, |&part| part as c_int)),
    }
}

pub(super) unsafe extern "C" fn devices(count: *mut c_int) -> NcclResult {
    guard(|| {
        // SAFETY: NCCL's contract.
        unsafe { out(count, "device count") }?.write(plugin::device_count()? as c_int);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn get_properties<P: Properties>(
    device: c_int,
    properties: *mut P,
) -> NcclResult {
    guard(|| {
        // SAFETY: NCCL's contract.
        let properties = unsafe { out(properties, "properties") }?;
        properties.write(P::of(&plugin::describe(device.checked("device")?)?));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn make_v_device<const N: usize>(
    device: *mut c_int,
    parts: *mut VDevice<N>,
) -> NcclResult {
    guard(|| {
        // SAFETY: NCCL's contract.
        let (device, VDevice { ndevs, devs }) =
            unsafe { (out(device, "device")?, array(parts, 1, "parts")?[0]) };
        let parts = devs
            .get(..ndevs.checked("device count")?)
            .filter(|parts| !parts.is_empty());
        let parts = parts.ok_or_else(|| {
            Error::invalid(format_args!("a device has 1 to {N} parts, not {ndevs}"))
        })?;
        let parts: Vec<_> = parts
            .iter()
            .map(|part| part.checked("device"))
            .collect::<Result<_, _>>()?;
        device.write(plugin::merge(&parts)? as c_int);
        Ok(())
    })
}
