//! Keeps the latest events and all open work in shared memory, and reads them back.
//!
//! [`start`] gives the sink, which writes a *live file* in the run folder from the threads that
//! emit events. Any process may read that file at any instant, also after its writer was killed,
//! as a [`Recording`]. A *dump* is a recording saved compactly.

mod dump;
mod file;
mod host;
mod layout;
mod live;
mod liveness;
mod recording;
mod records;
mod shared;
mod sink;
mod write;

use std::time::Duration;

use file::{Depth, MAX_FILE_BYTES};
pub use file::{LoadError, files_in};
pub use host::{Copied, Dump, snapshot, survey};
pub use recording::*;
pub use records::Records;
pub use sink::start;

/// How often a running process shows that it runs.
pub const HEARTBEAT: Duration = Duration::from_millis(100);
/// The extension of live files and dumps.
pub const EXTENSION: &str = "ftrec";
