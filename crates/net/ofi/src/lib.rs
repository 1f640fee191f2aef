//! The fabric over libfabric.
//!
//! [`discover`] loads the library, picks a provider (`select`, `quirks`, `profile`), decides about
//! GPU memory (`gpu`) and describes the devices (`network`). Opening one gives the data path
//! (`fabric`), which reaches libfabric only through the owning types of `raw`.

mod address;
mod ec2;
mod environment;
mod fabric;
mod filter;
mod gpu;
mod ip;
mod network;
mod nic;
mod profile;
mod quirks;
mod raw;
mod select;
mod sockets;
mod survey;
mod threads;

use std::ffi::OsString;

use fabtrace_fabric::{Error, Network};
use fabtrace_settings::{Settings, parse};

pub use crate::gpu::cuda;
pub use crate::ip::way_to;
use crate::network::OfiNetwork;
use crate::raw::Library;
pub use crate::raw::Version;
pub use crate::select::PassedOver;
pub use crate::survey::{Placed, Survey};

/// Loads libfabric, and chooses the provider and the devices. It logs what it chose, and warns of
/// any variable of [`required_env`] whose lack does harm.
pub fn discover(settings: &Settings) -> Result<Box<dyn Network>, Error> {
    let mut passed_over = Vec::new();
    let choice = select::choose(Library::get()?, settings, &mut passed_over)?;
    for PassedOver { provider, reason } in passed_over {
        tracing::debug!("passed over {provider}: {reason}");
    }
    let network = OfiNetwork::new(choice, settings)?;
    let (choice, gpu) = (&network.choice, &network.gpu);
    tracing::info!(
        "libfabric {}, provider {}; GPU memory {gpu}; progress threads {}",
        choice.libfabric,
        choice.provider,
        choice.threads
    );
    for warning in network.warnings() {
        tracing::warn!("{warning}");
    }
    Ok(Box::new(network))
}

/// The variables that a job on this host needs and this process does not have. The topology file,
/// if one is needed, is written to [`Settings::dir`].
pub fn required_env(settings: &Settings) -> Result<Vec<(&'static str, OsString)>, Error> {
    let choice = select::choose(Library::get()?, settings, &mut Vec::new())?;
    environment::needs(&choice)
        .into_iter()
        .map(|need| need.supply(&settings.dir))
        .collect()
}

/// Fails if this host has no NICs that the transport could use.
pub fn has_nics(settings: &Settings) -> Result<(), Error> {
    select::choose(Library::get()?, settings, &mut Vec::new()).map(drop)
}

/// The value of an environment variable, unless it is unset or blank.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    let value = parse::tidy(&value);
    (!value.is_empty()).then(|| value.to_owned())
}
