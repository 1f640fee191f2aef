//! A real Prometheus that scrapes the ranks of a sandbox.

use std::fs;
use std::process::Command;

use fabtrace_testkit::run;
use serde_json::{Value, json};
use support::{Child, Sandbox, wait_for, wait_until};

use crate::story::{Story, Total};

pub(crate) struct Prometheus(Child);

impl Prometheus {
    pub(crate) fn start(sandbox: &Sandbox) -> Self {
        // It can watch only a folder that exists.
        fs::create_dir(sandbox.dir()).unwrap();
        let config = json!({"scrape_configs": [{
            "job_name": "fabtrace",
            "scrape_interval": "500ms",
            "file_sd_configs": [{"files": [sandbox.dir().join("*.target.json")]}],
        }]});
        fs::write(sandbox.path().join("prometheus.yml"), config.to_string()).unwrap();
        Self(Child::spawn(sandbox.command("prometheus").args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=series",
            "--web.listen-address=127.0.0.1:0",
        ])))
    }

    /// The counters of `ranks` ranks, from scrapes that began after this call.
    pub(crate) fn story(&self, ranks: usize) -> Story {
        wait_until("Prometheus to be ready", || {
            self.0.stderr().contains("Server is ready")
        });
        let now = self.query("vector(time())").unwrap();
        let fresh = format!("count(timestamp(up) > {now} and up == 1)");
        wait_until("a scrape of each rank", || {
            self.query(&fresh) == Some(ranks as f64)
        });
        let total = |direction: &str| {
            let sum = |series| format!(r#"sum({series}{{direction="{direction}"}})"#);
            Total {
                messages: self.query(&sum("fabtrace_messages_total")).unwrap() as u64,
                bytes: self.query(&sum("fabtrace_bytes_total")).unwrap() as u64,
            }
        };
        Story {
            sent: total("send"),
            received: total("recv"),
        }
    }

    fn query(&self, expression: &str) -> Option<f64> {
        let address = wait_for("Prometheus's port", || {
            let log = self.0.stderr();
            let (_, rest) = log.split_once(r#"msg="Listening on""#)?;
            let (_, rest) = rest.split_once("address=")?;
            Some(format!("http://{}", rest.split_whitespace().next()?))
        });
        let query = ["query", "instant", "--format=json", &address, expression];
        let printed = run(Command::new("promtool")
            .args(query)
            .env("no_proxy", "127.0.0.1"));
        let samples: Value = serde_json::from_str(&printed.stdout).unwrap();
        samples[0]["value"][1].as_str()?.parse().ok()
    }
}
