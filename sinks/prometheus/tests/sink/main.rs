//! The sink, driven with events and read as Prometheus reads it.

mod counting;
mod dashboards;
mod serving;

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use fabtrace_dispatch::{Context, Emitter};
use fabtrace_sink::Typed;
use fabtrace_testkit::soon;
use tempfile::TempDir;

/// A process with the sink on.
struct Rank {
    context: Context,
    emitter: Emitter,
    _dir: TempDir,
}

fn context(dir: &Path, settings: &[(&str, &str)]) -> Context {
    let defaults = [
        ("FABTRACE_DIR", dir.to_str().unwrap()),
        ("FABTRACE_PROMETHEUS_ADDR", "127.0.0.1:0"),
    ];
    fabtrace_testkit::context(&[&defaults, settings].concat())
}

impl Rank {
    fn start(settings: &[(&str, &str)]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let context = context(dir.path(), settings);
        let sink = fabtrace_prometheus::start(&context).unwrap();
        context.hub.attach("prometheus", sink);
        Self {
            emitter: Emitter::new(&context.hub),
            context,
            _dir: dir,
        }
    }

    fn stop(&self) {
        (self.context.hub).detach("prometheus", soon());
    }

    fn emit(&mut self, at_us: u64, event: impl Typed) {
        self.emitter.set_time(at_us * 1000);
        self.emitter.emit(|| event);
    }

    fn target_path(&self) -> PathBuf {
        let name = format!("{}.target.json", self.context.file_stem());
        self.context.settings.dir.join(name)
    }

    fn target(&self) -> serde_json::Value {
        let text = fs::read_to_string(self.target_path()).unwrap();
        serde_json::from_str::<serde_json::Value>(&text).unwrap()[0].take()
    }

    fn address(&self) -> String {
        self.target()["targets"][0].as_str().unwrap().to_owned()
    }

    fn send(&self, request: &[u8]) -> TcpStream {
        let mut socket = TcpStream::connect(self.address()).unwrap();
        socket.set_read_timeout(Some(support::limit())).unwrap();
        socket.write_all(request).unwrap();
        socket
    }

    fn ask(&self, line: &str) -> String {
        let mut response = String::new();
        let mut socket = self.send(format!("{line} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes());
        socket.read_to_string(&mut response).unwrap();
        response
    }

    fn page(&self) -> String {
        let response = self.ask("GET /metrics");
        response.split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    fn scrape(&self) -> BTreeMap<String, f64> {
        let page = self.page();
        let lines = page.lines().filter(|line| !line.starts_with('#'));
        let parse = |line: &str| {
            let (series, value) = line.rsplit_once(' ').unwrap();
            let short = series.replace("fabtrace_", "").replace('"', "");
            (short, value.parse().unwrap())
        };
        lines.map(parse).collect()
    }

    #[track_caller]
    fn expect(&self, expected: &[(&str, f64)]) {
        let found = self.scrape();
        for (series, value) in expected {
            assert_eq!(found.get(*series), Some(value), "{series}");
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.stop();
    }
}

#[track_caller]
fn succeeds(command: &mut Command, input: &str) {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = (piped.stderr(Stdio::piped()).spawn()).expect("`make test` installs the tools");
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(input.as_bytes()).unwrap();
    drop(stdin);
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {said}");
}

#[track_caller]
fn promtool_accepts(page: &str) {
    succeeds(Command::new("promtool").args(["check", "metrics"]), page);
}
