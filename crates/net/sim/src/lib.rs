//! In-memory fabrics for tests and benchmarks.
//!
//! A [`World`] is a seeded network that is as awkward as the [`Fabric`](fabtrace_fabric::Fabric)
//! contract allows, and panics at whatever the provider of its [`Profile`] would reject. [`Null`]
//! is the opposite: it costs next to nothing, so that the plugin's own time can be measured.

mod fabric;
mod flight;
mod lifelines;
mod memory;
mod null;
mod profile;
mod world;

pub use memory::Memory;
pub use null::Null;
pub use profile::Profile;
pub use world::{Cut, HostId, World};
