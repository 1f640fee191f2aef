//! The fabric over real libfabric, on loopback. Each scenario has a process of its own, since
//! libfabric reads its variables once.

mod cards;
mod contract;
mod efa;
mod pair;
mod stand_in;
mod tcp;

use fabtrace_fabric::Network;
use fabtrace_settings::{Loaded, Settings};

fn settings() -> Settings {
    Loaded::from_env().settings
}

fn network() -> Box<dyn Network> {
    fabtrace_ofi::discover(&settings()).unwrap()
}

/// `scripts/test-verbs` runs this with the provider and the rails in `TEST_ENV`.
#[test]
fn whichever_provider_is_named() {
    let program = support::Program::new(|_| {
        let mut network = network();
        let named = std::env::var("FI_PROVIDER").unwrap_or_default();
        let device = &network.devices()[0];
        assert!(device.provider.starts_with(&named) || named == "tcp");
        if named == "verbs" {
            let cards = device.name.split('+').count();
            assert_eq!(cards, device.rails.len(), "each rail is a card of its own");
        }
        contract::check(&mut *network);
    });
    program.job(1).run();
}
