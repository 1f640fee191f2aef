//! Serves the findings to Prometheus.

use std::io;
use std::sync::{Arc, Mutex};

use fabtrace_guest::{lock, spawn};
use fabtrace_http::{Reply, Server, StatusCode};
use metrics::{describe_gauge, gauge, with_local_recorder};
use metrics_exporter_prometheus::PrometheusBuilder;

use super::case::Alert;

/// The page that is served.
#[derive(Debug)]
pub(super) struct Metrics(Arc<Mutex<String>>);

impl Metrics {
    pub(super) fn serve(server: Server) -> io::Result<Self> {
        let page = Arc::new(Mutex::new(String::new()));
        let shared = Arc::clone(&page);
        let reply = move |path: &str| match path {
            "/metrics" => Reply::page(
                "text/plain; version=0.0.4; charset=utf-8",
                lock(&shared).clone().into(),
            ),
            _ => Reply::refusal(StatusCode::NOT_FOUND, "the metrics are at /metrics"),
        };
        spawn("fabtrace-serve", || {
            server.run(move |request| std::future::ready(reply(request.path())))
        })?;
        Ok(Self(page))
    }

    /// Each page has a recorder of its own, so a finding that has cleared has no series.
    pub(super) fn show<'a>(
        &self,
        alerts: impl Iterator<Item = &'a Alert>,
        agents: [(&'static str, usize); 4],
        jobs: usize,
    ) {
        let recorder = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&recorder, || {
            describe_gauge!("fabtrace_finding", "1 while a finding stands.");
            for alert in alerts {
                // The exporter takes a backslash for the start of an escape that was already made.
                let labels = alert
                    .labels()
                    .map(|(name, it)| (name, it.replace('\\', r"\\")));
                gauge!("fabtrace_finding", &labels).set(1.0);
            }
            describe_gauge!("fabtrace_watch_agents", "Agents, by whether they answer.");
            for (state, count) in agents {
                gauge!("fabtrace_watch_agents", "state" => state).set(count as f64);
            }
            describe_gauge!(
                "fabtrace_watch_timestamp_seconds",
                "When this was last worked out."
            );
            gauge!("fabtrace_watch_timestamp_seconds").set(crate::now());
            describe_gauge!(
                "fabtrace_watch_jobs",
                "Jobs that run, by their users and ids."
            );
            gauge!("fabtrace_watch_jobs").set(jobs as f64);
        });
        *lock(&self.0) = recorder.handle().render();
    }
}
