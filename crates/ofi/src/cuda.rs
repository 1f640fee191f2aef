//! GPU memory.

use std::ffi::c_int;

/// The driver's handle for a GPU.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CuDevice(c_int);

impl From<CuDevice> for c_int {
    fn from(device: CuDevice) -> Self {
        device.0
    }
}
