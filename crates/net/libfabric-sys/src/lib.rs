//! The part of libfabric's C interface that fabtrace uses.
//!
//! Nothing is linked and no header is read at build time, so one binary runs with libfabric 1.17,
//! with 2.x and with none. A test compiles every offset, size and constant here against the
//! installed headers.
//!
//! Most `fi_*` calls are inline jumps through the tables in [`ops`]. A struct that only libfabric
//! allocates is declared up to the last field in use.

#![expect(non_camel_case_types, missing_docs, reason = "libfabric's own names")]

/// Declares C structs, and lists their fields for the test against the headers.
macro_rules! structs {
    ($($name:ident { $($field:ident: $ty:ty,)+ })+) => {
        $(
            #[repr(C)]
            #[derive(Debug, Clone, Copy)]
            pub struct $name { $(pub $field: $ty,)+ }
        )+

        #[cfg(test)]
        pub(crate) const FIELDS: &[crate::headers::Field] = &[$($(crate::headers::Field {
            of: stringify!($name),
            name: stringify!($field),
            offset: std::mem::offset_of!($name, $field),
            size: size_of::<$ty>(),
        },)+)+];
    };
}

mod consts;
#[cfg(test)]
mod headers;
pub mod ops;
mod types;

use std::ffi::{CStr, c_char, c_int, c_void};

pub use consts::*;
pub use types::*;

/// The library's file name, in 1.x and 2.x alike.
pub const SONAME: &CStr = c"libfabric.so.1";

/// The symbol version whose `fi_info` is laid out as it is here.
pub const INFO_ABI: &CStr = c"FABRIC_1.3";

pub type fi_version = unsafe extern "C" fn() -> u32;
pub type fi_strerror = unsafe extern "C" fn(c_int) -> *const c_char;
pub type fi_dupinfo = unsafe extern "C" fn(*const fi_info) -> *mut fi_info;
pub type fi_freeinfo = unsafe extern "C" fn(*mut fi_info);
pub type fi_fabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;
pub type fi_getinfo = unsafe extern "C" fn(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    info: *mut *mut fi_info,
) -> c_int;
