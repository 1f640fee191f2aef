//! `ncclNetProperties_v6_t` to `ncclNetProperties_v12_t`.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;

/// `NCCL_NET_DEVICE_HOST`: the CPU drives the network, with no offload to the GPU.
pub const DEVICE_HOST: c_int = 0;
/// `NCCL_NET_DEVICE_INVALID_VERSION`: the offload version that goes with [`DEVICE_HOST`].
pub const DEVICE_INVALID_VERSION: c_int = 0;
/// `NCCL_NET_ID_UNDEF`: no rail or plane id.
pub const ID_UNDEFINED: i16 = -1;

/// `ncclNetVDeviceProps`: the devices that one virtual device is made of. `N` is 4 up to v11,
/// and 8 from v12.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct VDevice<const N: usize> {
    /// How many entries of `devs` count.
    pub ndevs: c_int,
    /// Device indices.
    pub devs: [c_int; N],
}

/// Declares each version's struct: the fields that all share, around its own.
macro_rules! properties {
    ($(
        $(#[$doc:meta])+
        $name:ident { $($early:ident),* } { $($late:ident: $late_ty:ty),* }
    )+) => {$(
        $(#[$doc])+
        #[repr(C)]
        #[derive(Debug, Clone, Copy)]
        pub struct $name {
            /// The device's name, unique in the process. NCCL keeps the pointer.
            pub name: *const c_char,
            /// Its resolved sysfs path, or null. NCCL keeps the pointer.
            pub pci_path: *const c_char,
            /// Devices with equal `guid` and `port` share their bandwidth.
            pub guid: u64,
            /// A mask of `PTR_HOST`, `PTR_CUDA` and `PTR_DMABUF`.
            pub ptr_support: c_int,
            $(#[doc = describe!($early)] pub $early: c_int,)*
            /// Mbit/s.
            pub speed: c_int,
            /// The port on the card.
            pub port: c_int,
            /// Microseconds.
            pub latency: f32,
            /// Most connections.
            pub max_comms: c_int,
            /// Most buffers in one grouped receive.
            pub max_recvs: c_int,
            $(#[doc = describe!($late)] pub $late: $late_ty,)*
        }
    )+};
}

#[rustfmt::skip]
macro_rules! describe {
    (reg_is_global) => { "Whether a registration outlives its connection." };
    (force_flush) => { "Whether NCCL must flush receives even where it would not." };
    (net_device_type) => { "The kind of offload to the GPU." };
    (net_device_version) => { "The version of that offload." };
    (v_props) => { "The devices that this one is made of." };
    (max_p2p_bytes) => { "Largest point-to-point transfer, 1 byte to 1 TiB." };
    (max_coll_bytes) => { "Largest collective transfer, 1 byte to 1 TiB." };
    (max_multi_request_size) => { "Most requests in one multi-request." };
    (rail_id) => { "The rail of the cluster that the device is on." };
    (plane_id) => { "The plane of the cluster that the device is on." };
}

properties! {
    /// A device's properties in v6.
    PropertiesV6 {} {}
    /// A device's properties in v7.
    PropertiesV7 {} { net_device_type: c_int, net_device_version: c_int }
    /// A device's properties in v8.
    PropertiesV8 { reg_is_global } { net_device_type: c_int, net_device_version: c_int }
    /// A device's properties in v9 and v10.
    PropertiesV9 { reg_is_global, force_flush } {
        net_device_type: c_int, net_device_version: c_int, v_props: VDevice<4>,
        max_p2p_bytes: usize, max_coll_bytes: usize
    }
    /// A device's properties in v11.
    PropertiesV11 { reg_is_global, force_flush } {
        net_device_type: c_int, net_device_version: c_int, v_props: VDevice<4>,
        max_p2p_bytes: usize, max_coll_bytes: usize, max_multi_request_size: c_int
    }
    /// A device's properties in v12.
    PropertiesV12 { reg_is_global, force_flush } {
        net_device_type: c_int, net_device_version: c_int, v_props: VDevice<8>,
        max_p2p_bytes: usize, max_coll_bytes: usize, max_multi_request_size: c_int,
        rail_id: i16, plane_id: i16
    }
}

const _: () = {
    assert!(size_of::<PropertiesV6>() == 48);
    assert!(offset_of!(PropertiesV6, speed) == 28);
    assert!(size_of::<PropertiesV7>() == 56);
    assert!(offset_of!(PropertiesV7, net_device_type) == 48);
    assert!(size_of::<PropertiesV8>() == 64);
    assert!(offset_of!(PropertiesV8, speed) == 32);
    assert!(size_of::<PropertiesV9>() == 104);
    assert!(offset_of!(PropertiesV9, speed) == 36);
    assert!(offset_of!(PropertiesV9, v_props) == 64);
    assert!(offset_of!(PropertiesV9, max_p2p_bytes) == 88);
    assert!(size_of::<PropertiesV11>() == 112);
    assert!(offset_of!(PropertiesV11, max_multi_request_size) == 104);
    assert!(size_of::<PropertiesV12>() == 128);
    assert!(offset_of!(PropertiesV12, max_p2p_bytes) == 104);
    assert!(offset_of!(PropertiesV12, plane_id) == 126);
};
