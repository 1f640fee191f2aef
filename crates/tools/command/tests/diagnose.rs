//! `fabtrace diagnose` on the records of real processes, and its page in a real browser.

#![cfg(feature = "recorder")]

use std::fs;

use fabtrace_records::Recording;
use serde_json::{Value, json};
use support::{Child, Finished, Sandbox};

const HOSTILE: &str = "<img src=x onerror=alert(1)>\"'&\u{1b}[2J</td><script>";
/// The same, as it should read.
const INERT: &str = "<img src=x onerror=alert(1)>\"'&\\u{1b}[2J</td><script>";

/// Loads the report in a frame, and writes down what the browser made of it.
const INSPECTOR: &str = r#"<!doctype html>
<iframe src="report.html" width="1100" height="900"></iframe><pre></pre>
<script>
onload = () => {
  const frame = frames[0], page = frame.document;
  const all = selector => [...page.querySelectorAll(selector)];
  const width = element => element.getBoundingClientRect().width;
  const colour = element => frame.getComputedStyle(element).backgroundColor;
  document.querySelector('pre').textContent = JSON.stringify({
    headline: page.querySelector('h1').textContent,
    active: all('script, img, link, iframe, [src], [href], [onerror]').length,
    fetched: frame.performance.getEntriesByType('resource').length,
    cells: all('#waits td.used').length,
    shaded: new Set(all('#waits td:not(.corner)').map(colour)).size > 1,
    blamed: all('#time .blamed').map(name => name.textContent),
    bars: all('#time .bar').map(bar =>
      Math.round(100 * [...bar.children].reduce((sum, part) => sum + width(part), 0) / width(bar))),
    hosts: [...new Set(all('#rails td:nth-child(2)').map(cell => cell.textContent))],
    rails: all('#rails tr').length - 1,
    overflows: page.documentElement.scrollWidth > frame.innerWidth,
  }).replace(/[<>&]/g, c => `\\u00${c.charCodeAt(0).toString(16)}`);
};
</script>"#;

fn diagnose(sandbox: &Sandbox, arguments: &[&str]) -> Finished {
    Child::run(sandbox.fabtrace(&["diagnose"]).args(arguments))
}

/// Leaves the records of a job that hung, and returns what was injected.
fn hang(sandbox: &Sandbox) -> Value {
    let demo = Child::run(&mut sandbox.fabtrace(&["demo", "--fault", "hang", "--json"])).success();
    serde_json::from_str::<Value>(&demo.stdout).unwrap()["injected"].take()
}

#[test]
fn the_status_is_the_verdict() {
    let sandbox = Sandbox::new();
    for (arguments, complaint) in [
        (&[][..], "no recorder files in"),
        (&["typo"], "cannot read typo"),
    ] {
        let unusable = diagnose(&sandbox, arguments);
        assert_eq!(unusable.status.code(), Some(2));
        assert!(unusable.stderr.contains(complaint), "{}", unusable.stderr);
    }

    let truth = hang(&sandbox);
    let found = diagnose(&sandbox, &["--json"]);
    assert_eq!(found.status.code(), Some(1));
    let first = &serde_json::from_str::<Value>(&found.stdout).unwrap()["findings"][0];
    let host = rustix::system::uname()
        .nodename()
        .to_str()
        .unwrap()
        .to_owned();
    let culprit = json!({"host": host, "pid": truth["pid"], "rank": truth["rank"], "rail": null, "nic": null, "node": null, "pod": null, "far_end": null, "ends": null, "gpu": null, "stack": null});
    assert_eq!(
        (&first["kind"], &first["culprit"]),
        (&json!("never_posted"), &culprit)
    );
    assert!(first["summary"].is_string() && first["evidence"][0].is_string());

    // A later job, still running, is found in the live folder.
    let mut held = sandbox.fabtrace(&["demo", "--sizes", "64K", "--iterations", "3", "--hold"]);
    let held = Child::spawn(&mut held);
    support::wait_until("the demo to finish its work", || {
        held.stderr().contains("stay alive")
    });
    let healthy = diagnose(&sandbox, &[]).success().stdout;
    assert!(
        healthy.starts_with("Healthy") && healthy.contains("--job 2"),
        "{healthy}"
    );
    assert_eq!(diagnose(&sandbox, &["--job", "2"]).status.code(), Some(1));
}

#[test]
fn hostile_names_stay_text_in_the_terminal_the_json_and_the_browser() {
    let sandbox = Sandbox::new();
    let rank = hang(&sandbox)["rank"].take();
    for path in sandbox.files("ftrec") {
        let mut recording = Recording::load(&path).unwrap();
        (recording.process.host, recording.process.job) = (HOSTILE.into(), HOSTILE.into());
        let mut second = recording.communicators[0];
        second.open.comm ^= 1;
        recording.communicators[0].open.name = HOSTILE.into();
        recording.communicators.push(second);
        recording.save(&path).unwrap();
    }
    let text = diagnose(&sandbox, &["--html", "report.html"]).stdout;
    assert!(
        text.contains("\\u{1b}[2J") && !text.contains('\u{1b}'),
        "{text}"
    );
    let json: Value = serde_json::from_str(&diagnose(&sandbox, &["--json"]).stdout).unwrap();
    assert_eq!(json["findings"][0]["culprit"]["host"], HOSTILE);

    let Some(mut seen) = inspect_page(&sandbox) else {
        return;
    };
    let headline = seen["headline"].take();
    assert_eq!(
        headline.as_str().unwrap().matches(INERT).count(),
        2,
        "{headline}"
    );
    let expected = json!({
        "headline": null, "active": 0, "fetched": 0, "cells": 8, "shaded": true,
        "blamed": [format!("rank {rank}")], "bars": [100, 100, 100, 100],
        "hosts": [INERT], "rails": 8, "overflows": false,
    });
    assert_eq!(seen, expected);
}

fn inspect_page(sandbox: &Sandbox) -> Option<Value> {
    let inspector = sandbox.path().join("inspector.html");
    fs::write(&inspector, INSPECTOR).unwrap();
    let mut chromium = sandbox.command(support::program("chromium")?);
    chromium
        .args([
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--disable-background-networking",
        ])
        .args([
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ])
        .args([
            "--user-data-dir=profile",
            "--allow-file-access-from-files",
            "--dump-dom",
        ])
        .args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        )
        .arg(&inspector);
    let dom = Child::run(&mut chromium).success().stdout;
    let noted = dom
        .split_once("<pre>")
        .and_then(|(_, rest)| rest.split_once("</pre>"));
    let noted = noted.expect("the inspector loads").0;
    Some(serde_json::from_str(noted).expect("the inspector ran"))
}
