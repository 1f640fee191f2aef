//! Switches sinks in a running process.
//!
//! Each process runs a [`Server`] on a Unix socket in the run folder. `fabtrace ctl` finds them
//! with [`Host`], and sends each one request.

#![deny(unsafe_code)]

mod client;
mod door;
mod message;
mod peer;
mod server;
mod socket;
mod switches;

pub use client::{Answer, Host};
pub use message::{Reply, SinkState, Switch};
pub use server::Server;
pub use socket::Target;

/// Whatever can start and stop sinks.
pub trait Switchboard: Send + Sync {
    /// Switches a sink on or off, or says why not. It is no error if it already is.
    fn switch(&self, sink: &str, on: bool) -> Result<(), String>;
}
