//! The formats of the recorder's files, with their writer and their reader.
//!
//! A process writes its record from the threads that emit its events, through a [`Writer`] for each
//! source, into an *area* of shared memory. Its *live file* names the area and holds a copy.
//! Any process may read that file at any instant, also after its writer was killed, as a
//! [`Recording`]. A *dump* is a recording saved compactly.

mod area;
mod beat;
mod detour;
mod digest;
mod dump;
mod ending;
mod file;
mod host;
mod layout;
pub mod leftovers;
mod live;
mod liveness;
mod pace;
mod recording;
mod records;
mod room;
mod shared;
mod source;
pub mod varint;
mod write;

use std::time::Duration;

pub use detour::{Outage, Weighting};
pub use digest::Digest;
pub use ending::{Ending, is_written_by, watch_for_end};
use file::MAX_FILE_BYTES;
pub use file::{Depth, LoadError, Stranger, files_in};
pub use host::{Copied, Dump, snapshot, survey};
pub use liveness::is_held;
pub use pace::{Pace, Pacer, REST_CLASSES, SEEN_CLASS};
pub use recording::*;
pub use records::Records;
pub use write::{LiveFile, Remains, Store, Writer};

/// How often a running process shows that it runs.
pub const HEARTBEAT: Duration = Duration::from_millis(100);
/// How old the copy in a live file may be.
pub const COPY_LAG: Duration = Duration::from_secs(1);
/// Under some protocols NCCL lets a receive end as soon as this, before its data has come.
pub const AT_ONCE: Duration = Duration::from_micros(50);
/// The extension of live files and dumps.
pub const EXTENSION: &str = "ftrec";
/// The extension of the files that hold what was seen of a process from outside.
pub const CLUES_EXTENSION: &str = "ftclue";
