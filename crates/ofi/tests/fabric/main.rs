//! The fabric over real libfabric, on loopback.

mod contract;
mod pair;

use std::path::Path;
use std::process::Command;

use fabtrace_fabric::Network;
use fabtrace_sink::runtime::settings::Loaded;

/// Runs the calling test again in a process of its own, where `body` gets the network.
fn isolated(vars: &[(&str, &str)], body: impl FnOnce(&mut dyn Network)) {
    if std::env::var_os("ISOLATED").is_some() {
        return body(&mut *fabtrace_ofi::discover(&Loaded::from_env().settings).unwrap());
    }
    let status = Command::new(std::env::current_exe().unwrap())
        .args([
            "--exact",
            "--nocapture",
            std::thread::current().name().unwrap(),
        ])
        .envs([("ISOLATED", "1"), ("FI_TCP_IFACE", "lo")])
        .envs(vars.iter().copied())
        .status();
    assert!(status.unwrap().success());
}

#[test]
fn native() {
    isolated(
        &[("FI_PROVIDER", "tcp"), ("FABTRACE_FORCE_NUM_RAILS", "2")],
        |network| {
            assert_eq!(network.devices()[0].provider, "net");
            contract::check(network);
        },
    );
}

#[test]
fn rxm() {
    isolated(&[("FI_PROVIDER", "tcp;ofi_rxm")], contract::check);
}

#[test]
fn second_series() {
    let lib = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools/libfabric2/lib");
    isolated(&[("LD_LIBRARY_PATH", lib.to_str().unwrap())], |network| {
        assert_eq!(network.devices()[0].provider, "tcp");
        contract::check(network);
    });
}
