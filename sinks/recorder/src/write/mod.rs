//! The inline half of the sink: turns events into stores to the live file.

mod ends;
mod operations;
mod store;
mod tap;
mod traffic;

pub(crate) use store::Store;
pub(crate) use tap::RecorderTap;
