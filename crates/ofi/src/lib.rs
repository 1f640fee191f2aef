//! The fabric over libfabric.

mod address;
mod cuda;
mod fabric;
mod interfaces;
mod network;
mod profile;
mod quirks;
mod raw;
mod select;
mod sockets;

use fabtrace_fabric::{Error, Network};
use fabtrace_sink::runtime::settings::Settings;

pub use crate::raw::Version;
pub use crate::select::PassedOver;

/// Loads libfabric, and chooses the provider and the devices.
pub fn discover(settings: &Settings) -> Result<Box<dyn Network>, Error> {
    let library = raw::Library::get()?;
    let mut reasons = Vec::new();
    for offer in select::offers(library, false)? {
        let is_tcp = offer.quirks.is_tcp();
        match offer.narrow(settings) {
            Ok(offer) => return Ok(Box::new(network::OfiNetwork::new(offer, settings)?)),
            Err(reason) if is_tcp => return Err(Error::new("choosing a provider", reason)),
            Err(reason) => reasons.push(reason),
        }
    }
    reasons.extend(
        select::without_offers(library, &[])?
            .into_iter()
            .map(|p| format!("{}: {}", p.provider, p.reason)),
    );
    Err(Error::new("choosing a provider", reasons.join("; ")))
}

/// The value of an environment variable, unless it is unset or blank.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    let value = value.trim_matches(|c: char| c.is_whitespace() || c == ',');
    (!value.is_empty()).then(|| value.to_owned())
}
