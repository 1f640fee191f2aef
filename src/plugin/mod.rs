//! The plugin's life in its host: start-up, devices, engines, sinks and exit.
//!
//! What lasts as long as the process (the sinks, the choice of devices, one housekeeping thread)
//! starts at the first `init`. Engines come and go with the connections that use them.

mod connections;
mod descriptors;
mod devices;
mod engines;
mod error;
mod fusion;
mod housekeeping;
mod lifecycle;
mod lifelines;
mod logger;
mod session;
mod sinks;
mod token;

pub(crate) use connections::{
    accept, close, close_listener, connect, deregister, listen, register,
};
pub use devices::use_network;
pub(crate) use devices::{Described, describe, device_count, merge};
pub(crate) use error::Error;
pub(crate) use lifecycle::{Client, client, finalize, init, init_for_ever};
pub(crate) use session::{Session, Tick};
pub(crate) use token::{Kind, Token};
