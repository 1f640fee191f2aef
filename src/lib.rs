//! A NCCL network plugin over libfabric, built to be observed.
//!
//! The interface of this library is its C tables. They are also linked into the `fabtrace`
//! command, which is the only reason that they are visible to Rust.

mod nccl;
mod plugin;

#[doc(hidden)]
pub use nccl::profiler::*;
#[doc(hidden)]
pub use nccl::tables::*;
#[doc(hidden)]
pub use plugin::use_network;
