//! A real Prometheus, set up by `dashboards/prometheus.yml`, scrapes a demo and answers every query
//! of the dashboards and the rules.

#![cfg(all(feature = "prometheus", feature = "recorder"))]

use std::fs;
use std::process::Command;
use std::time::Instant;

use serde_json::Value;
use support::{Child, Sandbox, limit, program, repository, wait_for};

/// What Grafana puts in place of each variable, when all jobs and hosts are chosen.
const VARIABLES: [(&str, &str); 4] = [
    ("$job_id", ".*"),
    ("$host", ".*"),
    ("$__rate_interval", "1m"),
    ("$__range", "30m"),
];

fn read(name: &str) -> String {
    fs::read_to_string(repository().join("dashboards").join(name)).unwrap()
}

fn panel_queries(name: &str) -> Vec<String> {
    let text = (VARIABLES.iter()).fold(read(name), |text, (from, to)| text.replace(from, to));
    let dashboard: Value = serde_json::from_str(&text).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let query = |target: &Value| target["expr"].as_str().unwrap().to_owned();
    targets.map(query).collect()
}

/// The numbers that a query gives now.
fn ask(url: &str, query: &str) -> Vec<f64> {
    let mut promtool = Command::new("promtool");
    promtool.args(["query", "-o", "json", "instant", url, query]);
    let samples: Value = serde_json::from_str(&Child::run(&mut promtool).success().stdout).unwrap();
    let number = |sample: &Value| sample["value"][1].as_str().unwrap().parse().unwrap();
    samples.as_array().unwrap().iter().map(number).collect()
}

#[test]
fn every_panel_and_recording_rule_has_data() {
    let Some(prometheus) = program("prometheus") else {
        return;
    };
    let sandbox = Sandbox::new();
    let dashboards = sandbox.path().join("dashboards");
    fs::create_dir(&dashboards).unwrap();
    // Only the pace differs from the shipped file.
    let config = read("prometheus.yml").replace("scrape_interval: 5s", "scrape_interval: 1s");
    let config = config.replace("evaluation_interval: 15s", "evaluation_interval: 1s");
    fs::write(dashboards.join("rules.yml"), read("rules.yml")).unwrap();

    let _demo = Child::spawn(
        (sandbox.fabtrace(&["demo", "--ranks", "2", "--sizes", "1K,1M"]))
            .args(["--duration", "300s", "--pause", "100ms"])
            .env_remove("FABTRACE_DIR")
            .env("FABTRACE_SINKS", "prometheus")
            .env("FABTRACE_PROMETHEUS_ADDR", "127.0.0.1:0"),
    );
    // The record of a job that has just lost a rank gives the watch a finding.
    let other = Sandbox::new();
    Child::run(&mut other.fabtrace(&["demo", "--fault=kill"])).success();
    let agent = Child::spawn(
        other
            .fabtrace(&["agent", "--listen=127.0.0.1:0"])
            .env("FABTRACE_RUN_DIR", other.dir()),
    );
    let agents = wait_for("the agent", || {
        Some(
            agent
                .stderr()
                .strip_suffix('\n')?
                .rsplit(' ')
                .next()?
                .to_owned(),
        )
    });
    let watch = Child::spawn(&mut sandbox.fabtrace(&[
        "watch",
        "--agents",
        &agents,
        "--listen=127.0.0.1:0",
        "--grace=1s",
    ]));
    let started: Value = wait_for("the watch", || {
        serde_json::from_str(watch.stdout().lines().next()?).ok()
    });
    let config = config.replace("127.0.0.1:9471", started["address"].as_str().unwrap());
    fs::write(dashboards.join("prometheus.yml"), config).unwrap();

    let server = Child::spawn(sandbox.command(prometheus).args([
        "--config.file=dashboards/prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]));
    let url = wait_for("Prometheus to start", || {
        let log = Some(server.stderr()).filter(|log| log.contains("Server is ready"))?;
        let line = log.lines().find(|line| line.contains("Listening on"))?;
        let address = line.split_once("address=")?.1.split(' ').next()?;
        Some(format!("http://{address}"))
    });

    let rules = read("rules.yml");
    let recorded = (rules.lines()).filter_map(|line| line.trim().strip_prefix("- record: "));
    let mut queries = vec![r#"count(up{host!="", pid!="", rank=~"0|1"} == 1) == 2"#.to_owned()];
    queries.extend(
        ["overview.json", "rails.json"]
            .into_iter()
            .flat_map(panel_queries),
    );
    queries.extend(recorded.map(str::to_owned));
    assert!(queries.len() > 30);

    let deadline = Instant::now() + limit();
    for query in queries {
        while !ask(&url, &query).into_iter().any(f64::is_finite) {
            assert!(Instant::now() < deadline, "no data for {query}");
            std::thread::sleep(std::time::Duration::from_millis(500));
        }
    }
}
