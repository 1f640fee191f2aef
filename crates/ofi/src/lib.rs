//! The fabric over libfabric.

use fabtrace_fabric::{Error, Network};
use fabtrace_sink::runtime::settings::Settings;

/// Loads libfabric, and chooses the provider and the devices.
pub fn discover(_settings: &Settings) -> Result<Box<dyn Network>, Error> {
    Err(Error::new(
        "discover",
        "this build has no libfabric support",
    ))
}
