//! A table of any version, and its entries sorted by signature.

use std::ffi::{CStr, c_int};

use nccl_abi::net::*;

use crate::{Error, Result};

/// A copy of a plugin's table.
#[derive(Debug, Clone, Copy)]
pub enum Table {
    /// `ncclNetPlugin_v6`.
    V6(NetV6),
    /// `ncclNetPlugin_v7`.
    V7(NetV7),
    /// `ncclNetPlugin_v8`.
    V8(NetV8),
    /// `ncclNetPlugin_v9`.
    V9(NetV9),
    /// `ncclNetPlugin_v10`.
    V10(NetV10),
    /// `ncclNetPlugin_v11`.
    V11(NetV11),
    /// `ncclNetPlugin_v12`.
    V12(NetV12),
}

/// Evaluates `$body` with `$t` bound to the table, whichever its version.
macro_rules! any_version {
    ($table:expr, $t:ident => $body:expr) => {
        match $table {
            Table::V6($t) => $body,
            Table::V7($t) => $body,
            Table::V8($t) => $body,
            Table::V9($t) => $body,
            Table::V10($t) => $body,
            Table::V11($t) => $body,
            Table::V12($t) => $body,
        }
    };
}

impl Table {
    /// Its ABI version.
    pub fn version(&self) -> u32 {
        match self {
            Self::V6(_) => 6,
            Self::V7(_) => 7,
            Self::V8(_) => 8,
            Self::V9(_) => 9,
            Self::V10(_) => 10,
            Self::V11(_) => 11,
            Self::V12(_) => 12,
        }
    }
}

/// An entry that exists in an older and a newer form.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Versioned<Old, New> {
    Old(Old),
    New(New),
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Init {
    V6(InitV6),
    V10(InitV10),
    V11(InitV11, Close),
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Connect {
    V6(ConnectV6),
    V7(ConnectV7),
    V10(ConnectV10),
    V11(ConnectV11),
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Transfer {
    V6(IsendV6<c_int>, IrecvV6<c_int>),
    V9(IsendV6<usize>, IrecvV6<usize>),
    V10(IsendV10, IrecvV10),
}

/// The entries that every plugin must have.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Entries {
    pub(crate) init: Init,
    pub(crate) devices: Devices,
    pub(crate) listen: Versioned<ListenV6, ListenV11>,
    pub(crate) connect: Connect,
    pub(crate) accept: Versioned<AcceptV6, AcceptV7>,
    pub(crate) reg_mr: Versioned<RegMr<c_int>, RegMr<usize>>,
    pub(crate) reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub(crate) dereg_mr: DeregMr,
    pub(crate) transfer: Transfer,
    pub(crate) iflush: Iflush,
    pub(crate) test: Test,
    pub(crate) close_send: Close,
    pub(crate) close_recv: Close,
    pub(crate) close_listen: Close,
}

impl Entries {
    pub(crate) fn of(table: &Table) -> Result<Self> {
        use Versioned::{New, Old};
        macro_rules! need {
            ($t:ident $(.$field:ident)+) => {
                $t$(.$field)+.ok_or(Error::NoEntry(stringify!($($field).+)))?
            };
        }
        macro_rules! entries {
            ($t:ident, $init:expr, $listen:path, $connect:path, $accept:path, $reg:path, $transfer:path) => {
                Self {
                    init: $init,
                    devices: need!($t.devices),
                    listen: $listen(need!($t.listen)),
                    connect: $connect(need!($t.connect)),
                    accept: $accept(need!($t.accept)),
                    reg_mr: $reg(need!($t.reg_mr)),
                    reg_mr_dma_buf: $t.reg_mr_dma_buf,
                    dereg_mr: need!($t.dereg_mr),
                    transfer: $transfer(need!($t.isend), need!($t.irecv)),
                    iflush: need!($t.iflush),
                    test: need!($t.test),
                    close_send: need!($t.close_send),
                    close_recv: need!($t.close_recv),
                    close_listen: need!($t.close_listen),
                }
            };
        }
        macro_rules! since_v11 {
            ($t:ident) => {{
                let init = Init::V11(need!($t.init), need!($t.tail.finalize));
                entries!($t, init, New, Connect::V11, New, New, Transfer::V10)
            }};
        }
        #[rustfmt::skip]
        let entries = match table {
            Table::V6(t) => entries!(t, Init::V6(need!(t.init)), Old, Connect::V6, Old, Old, Transfer::V6),
            Table::V7(t) => entries!(t, Init::V6(need!(t.init)), Old, Connect::V7, New, Old, Transfer::V6),
            Table::V8(t) => entries!(t, Init::V6(need!(t.init)), Old, Connect::V7, New, New, Transfer::V6),
            Table::V9(t) => entries!(t, Init::V6(need!(t.init)), Old, Connect::V7, New, New, Transfer::V9),
            Table::V10(t) => entries!(t, Init::V10(need!(t.init)), Old, Connect::V10, New, New, Transfer::V10),
            Table::V11(t) => since_v11!(t),
            Table::V12(t) => since_v11!(t),
        };
        Ok(entries)
    }
}

/// The table's name.
///
/// # Safety
/// The table's plugin is loaded.
pub(crate) unsafe fn name(table: &Table) -> Option<String> {
    // SAFETY: the name is a constant of the plugin.
    unsafe { text(any_version!(table, t => t.name)) }
}

/// # Safety
/// `pointer` is null or points to a terminated string.
pub(crate) unsafe fn text(pointer: *const std::ffi::c_char) -> Option<String> {
    if pointer.is_null() {
        return None;
    }
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(pointer) };
    Some(text.to_string_lossy().into_owned())
}
