//! The narrow interface between the transport and a network.
//!
//! A [`Fabric`] moves data and reports completions; [`Lifelines`] are the kernel-held sockets that
//! introduce two processes and tell a dead one from a slow one. libfabric and the simulator both
//! implement them, so the protocol is the same on each.

mod device;
mod error;
mod fabric;
mod lifeline;
mod memory;
mod packet;
mod ports;
mod way;

pub use device::{Device, Network, RailInfo};
pub use error::{Error, Refusal};
pub use fabric::{
    Address, Caps, Completion, Fabric, FirstRail, MAX_ADDRESS, MAX_RAILS, PeerId, PortId, RegionId,
    Remote, Route, SCRATCH_SIZE, Token, Write,
};
pub use lifeline::{Lifelines, Line, LineEvent, Loss};
pub use memory::{Access, Buffer, DmaBuf, Location};
pub use packet::{Arena, Packet};
pub use ports::PortRange;
pub use way::Way;
