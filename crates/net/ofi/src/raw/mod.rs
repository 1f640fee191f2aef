//! libfabric's objects behind owning types.
//!
//! Each object keeps its parent open, so they close in the right order however they are dropped.
//! None is `Send`: a domain and all under it may move between threads only together.

mod domain;
mod endpoint;
mod events;
mod info;
mod library;
mod object;
mod queue;
pub(crate) mod signals;

pub(crate) use domain::{AddressVector, Domain, MemoryRegion, Registration};
pub(crate) use endpoint::{Endpoint, Local};
pub(crate) use events::EventQueue;
pub(crate) use info::{Hints, Info};
pub(crate) use library::Library;
pub use library::Version;
pub(crate) use queue::{CompletionQueue, Entry};
