//! `fabtrace info`, as people and scripts use it.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use support::{Child, Sandbox};

fn report(command: &mut Command, status: i32) -> Value {
    let finished = Child::run(command);
    assert_eq!(finished.status.code(), Some(status), "{finished:?}");
    serde_json::from_str(&finished.stdout).unwrap()
}

fn find<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = list
        .as_array()
        .unwrap()
        .iter()
        .find(|item| item[key] == value);
    found.unwrap_or_else(|| panic!("no {value} in {list}"))
}

#[test]
fn it_shows_devices_settings_and_the_other_providers() {
    let sandbox = Sandbox::new();
    let info = |arguments| {
        let mut command = sandbox.fabtrace(arguments);
        command.envs([("OFI_NCCL_FORCE_NUM_RAILS", "2"), ("FABTRACE_SINK", "log")]);
        command
    };
    let report = report(&mut info(&["info", "--json"]), 0);
    assert_eq!(report["devices"].as_array().unwrap().len(), 1);
    assert_eq!(report["devices"][0]["rails"][1]["name"], "lo");
    assert_eq!(report["devices"][0]["lifeline_ip"], "127.0.0.1");
    // Loopback reports no speed.
    assert_eq!(report["devices"][0]["speed_mbps"], 25_000);
    assert_eq!(
        *find(&report["settings"], "name", "FABTRACE_FORCE_NUM_RAILS"),
        json!({"name": "FABTRACE_FORCE_NUM_RAILS", "value": "2", "set_by": "OFI_NCCL_FORCE_NUM_RAILS"})
    );
    let rxm = find(&report["passed_over"], "provider", "tcp;ofi_rxm");
    assert!(rxm["reason"].as_str().unwrap().contains("rxm adds latency"));

    let text = Child::run(&mut info(&["info"])).success().stdout;
    for part in [
        "└─ rail 1  lo",
        "staged through host memory",
        "Symmetric memory does not span hosts",
        "did you mean FABTRACE_SINKS",
    ] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
    assert!(!sandbox.dir().exists());
}

#[test]
fn it_says_why_the_plugin_would_not_start() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path().join("libfabric.so.1"), "").unwrap();
    for (name, value, cause) in [
        (
            "LD_LIBRARY_PATH",
            sandbox.path().to_str().unwrap(),
            "install libfabric",
        ),
        ("FI_PROVIDER", "shm", "FI_PROVIDER=shm"),
        ("FI_TCP_IFACE", "nosuch0", "\"nosuch0\", which is not up"),
        (
            "FABTRACE_FORCE_NUM_RAILS",
            "5",
            "FABTRACE_FORCE_NUM_RAILS=\"5\"",
        ),
    ] {
        let mut command = sandbox.fabtrace(&["info", "--json"]);
        let report = report(command.env_remove("FI_NET_IFACE").env(name, value), 1);
        assert!(
            report["errors"][0].as_str().unwrap().contains(cause),
            "{report}"
        );
        find(&report["settings"], "name", "FABTRACE_SINKS");
    }
}

#[test]
fn a_closed_pipe_leaves_the_status_alone() {
    let sandbox = Sandbox::new();
    for (rails, status) in [("1", 0), ("5", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = sandbox.fabtrace(&["info"]);
        command
            .env("FABTRACE_FORCE_NUM_RAILS", rails)
            .stdout(writer);
        assert_eq!(command.status().unwrap().code(), Some(status));
    }
}

#[test]
fn a_shell_reads_back_the_variables_exactly() {
    let sandbox = Sandbox::new();
    let awkward = "/no such/it's $HOME";
    let mut command = sandbox.fabtrace(&["info", "--env", "--json"]);
    let wanted = report(command.env("LD_LIBRARY_PATH", awkward), 0);
    assert_eq!(wanted["NCCL_NET"], "fabtrace");
    assert!(
        wanted["LD_LIBRARY_PATH"]
            .as_str()
            .unwrap()
            .ends_with(awkward)
    );

    let mut shell = sandbox.command("sh");
    shell
        .args(["-c", r#"eval "$("$0" info --env)" && env"#])
        .arg(support::command());
    let got = Child::run(shell.env("LD_LIBRARY_PATH", awkward))
        .success()
        .stdout;
    for (name, value) in wanted.as_object().unwrap() {
        let line = format!("{name}={}", value.as_str().unwrap());
        assert!(got.lines().any(|got| got == line), "no {line} in {got}");
    }
}
