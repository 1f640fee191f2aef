//! The fabric over real libfabric, on loopback. Each scenario has a process of its own, since
//! libfabric reads its variables once.

mod cards;
mod contract;
mod pair;
mod stand_in;
mod tcp;

use fabtrace_fabric::Network;
use fabtrace_sink::runtime::settings::{Loaded, Settings};

fn settings() -> Settings {
    Loaded::from_env().settings
}

fn network() -> Box<dyn Network> {
    fabtrace_ofi::discover(&settings()).unwrap()
}

/// `scripts/test-verbs` runs this with `TEST_PROVIDER` and `TEST_RAILS` set.
#[test]
fn whichever_provider_is_named() {
    let program = support::Program::new(|_| {
        let mut network = network();
        let named = std::env::var("FI_PROVIDER").unwrap_or_default();
        assert!(network.devices()[0].provider.starts_with(&named) || named == "tcp");
        contract::check(&mut *network);
    });
    let rails = std::env::var("TEST_RAILS").unwrap_or("4".into());
    program.job(1).env("FABTRACE_FORCE_NUM_RAILS", rails).run();
}
