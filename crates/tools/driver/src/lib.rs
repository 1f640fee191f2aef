//! Drives any NCCL net plugin through its C tables, as NCCL does, with no GPU.
//!
//! A [`Plugin`] is one version of a table, from a library or linked in. Its `init` gives a [`Net`],
//! which makes [`Sender`]s and [`Receiver`]s. They register [`Buffer`]s and start [`Request`]s.
//! Dropping any of them closes it, in NCCL's order.
//!
//! Memory that a request may touch cannot be borrowed or freed. The plugin itself is trusted, as
//! NCCL trusts it. As under NCCL, one thread at a time moves data on a connection.
//!
//! ```no_run
//! use std::time::Duration;
//! use fabtrace_driver::{Plugin, poll};
//!
//! # fn main() -> fabtrace_driver::Result<()> {
//! let limit = Duration::from_secs(10);
//! let net = Plugin::open("libnccl-net-fabtrace.so")?.init(1)?;
//! let (mut sender, mut receiver) = net.pair(0, limit)?;
//! let (mut from, mut into) = (sender.buffer(5)?, receiver.buffer(64)?);
//! from.bytes_mut().copy_from_slice(b"hello");
//!
//! let mut recv = poll(limit, "irecv", || receiver.irecv(&[into.all()]))?;
//! let mut send = poll(limit, "isend", || sender.isend(from.all()))?;
//! send.wait(limit)?;
//! recv.wait(limit)?;
//! assert_eq!(&into.bytes()[..recv.size(0)], b"hello");
//! # Ok(())
//! # }
//! ```

mod buffer;
mod connection;
mod error;
pub mod log;
mod net;
mod plugin;
pub mod profiler;
mod properties;
mod relay;
mod request;
mod table;
mod wait;
pub mod workers;

pub use nccl_abi::NcclResult;

pub use crate::buffer::{Buffer, Memory, Part};
pub use crate::connection::{Connection, Receiver, Sender};
pub use crate::error::{Error, Result};
pub use crate::net::{Config, Handle, Listener, Net};
pub use crate::plugin::{Plugin, VERSIONS};
pub use crate::properties::Properties;
pub use crate::relay::relay;
pub use crate::request::{MAX_GROUP, Request};
pub use crate::table::Table;
pub use crate::wait::{Backoff, poll};
