//! The C layouts of NCCL's plugin interfaces: types and constants, with no behaviour.
//!
//! A type's suffix is the first ABI version that has it; later versions share it until they change
//! it. Sizes and offsets are asserted at compile time, for 64-bit Linux.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::fmt;

pub mod net;
pub mod profiler;
pub mod properties;

/// `ncclResult_t`. Not an enum, since the other side of the interface may return any value.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NcclResult(pub c_int);

impl NcclResult {
    /// The call worked.
    pub const SUCCESS: Self = Self(0);
    /// A CUDA call failed.
    pub const UNHANDLED_CUDA_ERROR: Self = Self(1);
    /// The operating system or a library failed.
    pub const SYSTEM_ERROR: Self = Self(2);
    /// A bug in NCCL or the plugin.
    pub const INTERNAL_ERROR: Self = Self(3);
    /// An argument has a wrong value.
    pub const INVALID_ARGUMENT: Self = Self(4);
    /// The calls or the configuration do not fit together.
    pub const INVALID_USAGE: Self = Self(5);
    /// The peer or the network failed.
    pub const REMOTE_ERROR: Self = Self(6);
}

impl fmt::Display for NcclResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::SUCCESS => "ncclSuccess",
            Self::UNHANDLED_CUDA_ERROR => "ncclUnhandledCudaError",
            Self::SYSTEM_ERROR => "ncclSystemError",
            Self::INTERNAL_ERROR => "ncclInternalError",
            Self::INVALID_ARGUMENT => "ncclInvalidArgument",
            Self::INVALID_USAGE => "ncclInvalidUsage",
            Self::REMOTE_ERROR => "ncclRemoteError",
            Self(code) => return write!(f, "NCCL result {code}"),
        })
    }
}

/// `ncclDebugLogLevel`.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogLevel(pub c_int);

impl LogLevel {
    /// Shown from `NCCL_DEBUG=WARN`, whatever the subsystem.
    pub const WARN: Self = Self(2);
    /// Shown from `NCCL_DEBUG=INFO`, for the chosen subsystems.
    pub const INFO: Self = Self(3);
    /// Shown at `NCCL_DEBUG=TRACE`, for the chosen subsystems.
    pub const TRACE: Self = Self(5);
}

/// The logger's subsystem flags, which `NCCL_DEBUG_SUBSYS` selects.
pub mod subsystem {
    use std::ffi::c_ulong;

    /// Start-up, shown by default.
    pub const INIT: c_ulong = 0x1;
    /// The network.
    pub const NET: c_ulong = 0x10;
    /// Every subsystem.
    pub const ALL: c_ulong = !0;
}

/// `ncclDebugLogger_t`. It formats as `printf` does, so text goes through `"%s"`.
pub type Logger = unsafe extern "C" fn(
    level: LogLevel,
    subsystems: c_ulong,
    file: *const c_char,
    line: c_int,
    format: *const c_char,
    ...
);

/// What a [`ProfilerCallback`] is asked to do with an event.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NetEvent(pub c_int);

impl NetEvent {
    /// Start one under `step`. NCCL leaves `*event` unwritten when it declines.
    pub const START: Self = Self(0);
    /// Stop it.
    pub const STOP: Self = Self(1);
    /// Record a state of it.
    pub const UPDATE: Self = Self(2);
    /// Record a state of it, then stop it.
    pub const UPDATE_AND_STOP: Self = Self(3);
}

/// `ncclProfilerCallback_t`: how a net plugin reports to the profiler. `step` is the `pHandle`
/// given to `isend` or `irecv`.
pub type ProfilerCallback = unsafe extern "C" fn(
    event: *mut *mut c_void,
    action: NetEvent,
    step: *mut c_void,
    plugin_id: i64,
    data: *mut c_void,
) -> NcclResult;
