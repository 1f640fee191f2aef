//! Jobs that have every built-in sink on.

use std::path::{Path, PathBuf};

use support::{Job, Sandbox};

use crate::c_library;
use crate::lttng::Daemon;

/// The readers without which some sinks would rest: a LTTng session and a NVTX profiler.
#[derive(Debug)]
pub struct EverySink {
    lttng: Daemon,
    nvtx: PathBuf,
    _folder: Sandbox,
}

impl EverySink {
    /// The value of `FABTRACE_SINKS`.
    pub const NAMES: &str = "recorder,nvtx,lttng,perfetto,prometheus,log";

    /// Starts the readers. LTTng records the events that `pattern` matches.
    pub fn start(pattern: &str) -> Self {
        let (lttng, folder) = (Daemon::start(), Sandbox::new());
        lttng.record("every", &[pattern]);
        let nvtx = folder.path().join("libidle.so");
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/nvtx_idle.c");
        c_library(&source, &nvtx, &[]);
        Self {
            lttng,
            nvtx,
            _folder: folder,
        }
    }

    /// Switches the sinks on for every rank.
    pub fn apply(&self, job: Job) -> Job {
        (self.lttng.variables().into_iter())
            .fold(job, |job, (name, value)| job.env(name, value))
            .env("NVTX_INJECTION64_PATH", &self.nvtx)
            .env("FABTRACE_SINKS", Self::NAMES)
            .env("FABTRACE_LOG_FORMAT", "json")
            .env("FABTRACE_PROMETHEUS_ADDR", "127.0.0.1:0")
    }

    /// In a rank, asserts that its plugin has said that each sink is on.
    #[track_caller]
    pub fn assert_on() {
        let lines = fabtrace_driver::log::lines();
        for name in Self::NAMES.split(',') {
            let said = format!("the {name} sink is on");
            let is_on = lines.iter().any(|line| line.text.contains(&said));
            assert!(is_on, "{name} is off: {lines:#?}");
        }
    }
}
