//! `fabtrace bench` gives every figure. How good they are is not for a test to say.

use std::process::Command;

use serde_json::Value;
use support::{Child, Sandbox, wait_for};

fn bench(sandbox: &Sandbox, options: &str) -> Command {
    let mut command = sandbox.fabtrace(&["bench", "--rounds", "1", "--time", "2ms"]);
    command.args(options.split(' '));
    command
}

/// Starts the listening side, and gives the address that it took.
fn listen(sandbox: &Sandbox, options: &str) -> (Child, String) {
    let child = Child::spawn(bench(sandbox, options).args(["--listen", "127.0.0.1:0"]));
    let address = wait_for("the address", || {
        let said = child.stderr();
        let address = said.split(' ').find(|word| word.starts_with("127.0.0.1:"));
        address.filter(|_| said.ends_with('\n')).map(str::to_owned)
    });
    (child, address)
}

#[test]
fn every_test_gives_figures_for_each_subject_that_it_suits() {
    let sandbox = Sandbox::new();
    let mut command = bench(&sandbox, "--json --sizes 8,256K --connections 6 --plugin");
    let finished = Child::run(command.arg(support::library())).success();
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    let measures = report["measures"].as_array().unwrap();
    for (name, subjects) in [
        ("latency 8B, median", 3),
        ("latency 256KiB, p99", 3),
        ("bandwidth 256KiB", 3),
        ("rate 8B", 3),
        ("6 connections, set-up", 2),
        ("6 connections, resident", 2),
        ("test call, beside 6 idle", 2),
        ("null fabric, per side, 1 at a time", 1),
        ("event, unwanted", 1),
        ("event, recorded", 1),
    ] {
        let measure = measures
            .iter()
            .find(|measure| measure["name"] == name)
            .expect(name);
        let results = measure["results"].as_array().unwrap();
        assert_eq!(results.len(), subjects, "{measure}");
        for result in results {
            assert!(result["median"].as_f64() > Some(0.0), "{measure}");
            assert_eq!(
                result["ratio"].is_null(),
                result["subject"] == "fabtrace",
                "{measure}"
            );
        }
    }
    assert!(!sandbox.dir().exists());
}

#[test]
fn a_subject_that_fails_is_named_and_the_others_are_measured() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path().join("notes.so"), "not a library").unwrap();
    let options = "--tests rate --plugin notes.so --variant FABTRACE_FORCE_NUM_RAILS=2";
    let finished = Child::run(&mut bench(&sandbox, options));
    let table = finished.stdout;
    assert_eq!(finished.status.code(), Some(1));
    assert!(
        table.contains("notes.so failed at rate 8B: cannot load"),
        "{table}"
    );
    assert_eq!(table.matches("k/s").count(), 3, "{table}");
    assert!(table.contains("force_num_rails=2"), "{table}");
}

#[test]
fn two_commands_measure_between_them_if_their_options_agree() {
    let (sandbox, options) = (Sandbox::new(), "--tests latency --sizes 8");
    let (mut listener, address) = listen(&sandbox, options);
    let table = Child::run(bench(&sandbox, options).args(["--connect", &address]))
        .success()
        .stdout;
    assert!(table.contains("latency 8B, p99"), "{table}");
    assert_eq!(listener.finish().success().stdout, "");

    let (mut listener, address) = listen(&sandbox, options);
    let connector = Child::run(bench(&sandbox, "--tests rate").args(["--connect", &address]));
    for finished in [connector, listener.finish()] {
        assert_eq!(finished.status.code(), Some(2));
        assert!(
            finished.stderr.contains("the same release and options"),
            "{}",
            finished.stderr
        );
    }
}

/// fabtrace believes no claim to immediate data from a provider that it does not know.
#[test]
fn a_provider_with_no_immediates_gets_figures_too() {
    let sandbox = Sandbox::new();
    let mut command = bench(&sandbox, "--json --tests latency,bandwidth --sizes 64K");
    command.envs([("FI_PROVIDER", "sockets"), ("FI_SOCKETS_IFACE", "lo")]);
    let finished = Child::run(command.env("NCCL_SOCKET_IFNAME", "lo")).success();
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    for measure in report["measures"].as_array().unwrap() {
        let results = measure["results"].as_array().unwrap();
        let has_figure = |result: &&Value| result["median"].as_f64() > Some(0.0);
        assert_eq!(results.iter().filter(has_figure).count(), 2, "{measure}");
    }
}
