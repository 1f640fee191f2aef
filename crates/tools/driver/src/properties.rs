//! A device's properties, whatever the ABI version.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use nccl_abi::net::GetProperties;
use nccl_abi::properties::VDevice;

use crate::error::check;
use crate::table::text;
use crate::{Error, Result, Table};

/// What `getProperties` said. A field that the ABI version lacks is `None`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Properties {
    /// The device's name.
    pub name: String,
    /// Its sysfs path.
    pub pci_path: Option<String>,
    /// The id of its card.
    pub guid: u64,
    /// A mask of `PTR_HOST`, `PTR_CUDA` and `PTR_DMABUF`.
    pub ptr_support: c_int,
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
    /// The kind of offload to the GPU, from v7.
    pub net_device_type: Option<c_int>,
    /// Whether registrations outlive their connection, from v8.
    pub reg_is_global: Option<c_int>,
    /// Whether receives must always be flushed, from v9.
    pub force_flush: Option<c_int>,
    /// The devices that it is made of, from v9.
    pub parts: Option<Vec<c_int>>,
    /// The largest point-to-point transfer, from v9.
    pub max_p2p_bytes: Option<usize>,
    /// The largest collective transfer, from v9.
    pub max_coll_bytes: Option<usize>,
    /// Most requests in a multi-request, from v11.
    pub max_multi_request_size: Option<c_int>,
    /// Its rail of the cluster, from v12.
    pub rail_id: Option<i16>,
    /// Its plane of the cluster, from v12.
    pub plane_id: Option<i16>,
}

impl Properties {
    /// Asks an initialised plugin.
    pub(crate) fn query(table: &Table, device: c_int) -> Result<Self> {
        macro_rules! convert {
            ($t:ident $(, $field:ident)* $(; $parts:ident)?) => {{
                let raw = fill($t.get_properties, device)?;
                let shared = Self {
                    // SAFETY: the plugin gives null or a string that it keeps.
                    name: unsafe { text(raw.name) }.unwrap_or_default(),
                    // SAFETY: as above.
                    pci_path: unsafe { text(raw.pci_path) },
                    guid: raw.guid,
                    ptr_support: raw.ptr_support,
                    speed: raw.speed,
                    port: raw.port,
                    latency: raw.latency,
                    max_comms: raw.max_comms,
                    max_recvs: raw.max_recvs,
                    ..Self::default()
                };
                Self {
                    $($field: Some(raw.$field),)*
                    $($parts: Some(parts(&raw.v_props)),)?
                    ..shared
                }
            }};
        }
        macro_rules! since_v9 {
            ($t:ident $(, $field:ident)*) => {
                convert!(
                    $t, net_device_type, reg_is_global, force_flush, max_p2p_bytes, max_coll_bytes
                    $(, $field)*; parts
                )
            };
        }
        Ok(match table {
            Table::V6(t) => convert!(t),
            Table::V7(t) => convert!(t, net_device_type),
            Table::V8(t) => convert!(t, net_device_type, reg_is_global),
            Table::V9(t) => since_v9!(t),
            Table::V10(t) => since_v9!(t),
            Table::V11(t) => since_v9!(t, max_multi_request_size),
            Table::V12(t) => since_v9!(t, max_multi_request_size, rail_id, plane_id),
        })
    }
}

/// `P` is one of the ABI's property structs.
fn fill<P>(entry: Option<GetProperties<P>>, device: c_int) -> Result<P> {
    let entry = entry.ok_or(Error::NoEntry("getProperties"))?;
    let mut raw = MaybeUninit::<P>::zeroed();
    // SAFETY: `raw` is the struct of the entry's version.
    check("getProperties", unsafe { entry(device, raw.as_mut_ptr()) })?;
    // SAFETY: it holds only numbers and pointers, for which zero is a value.
    Ok(unsafe { raw.assume_init() })
}

fn parts<const N: usize>(device: &VDevice<N>) -> Vec<c_int> {
    let count = usize::try_from(device.ndevs).unwrap_or(0);
    device.devs.iter().copied().take(count).collect()
}
