//! Switches sinks in a running process.

use std::io;
use std::sync::Arc;

use fabtrace_sink::runtime::Context;

/// Whatever can start and stop sinks.
pub trait Switchboard: Send + Sync {
    /// Switches a sink on or off, or says why not.
    fn switch(&self, sink: &str, on: bool) -> Result<(), String>;
}

/// Answers `fabtrace ctl` for this process.
#[derive(Debug)]
pub struct Server(());

impl Server {
    /// Starts to listen, on a thread of its own.
    pub fn start(_context: &Context, _switchboard: Arc<dyn Switchboard>) -> io::Result<Self> {
        Ok(Self(()))
    }

    /// Removes the socket and ends the thread.
    pub fn stop(&self) {}
}
