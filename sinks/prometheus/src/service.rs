//! The sink's thread: it answers scrapes and keeps the textfile fresh.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use fabtrace_dispatch::{Context, StartError};
use fabtrace_sink::event::Process;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::counts::{Registry, Shard};
use crate::file::Published;
use crate::http::Listener;
use crate::label::Labels;
use crate::page::Page;
use crate::table::Metric;

const UPKEEP_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Service {
    page: Page,
    /// The thread's own counts.
    shard: Arc<Shard>,
    /// The port, and the file that tells Prometheus of it.
    endpoint: Option<(Published, Listener)>,
    textfile: Option<Published>,
    identity: Labels,
    warned_of_scraper: bool,
    warned_of_textfile: bool,
}

impl Service {
    /// Opens the outputs that the settings ask for.
    pub(crate) fn open(context: &Context, registry: &Arc<Registry>) -> Result<Self, StartError> {
        let settings = &context.settings;
        if settings.prometheus_addr.is_none() && settings.prometheus_textfile_dir.is_none() {
            return Err(StartError::new(
                "FABTRACE_PROMETHEUS_ADDR and FABTRACE_PROMETHEUS_TEXTFILE_DIR are both off",
                "set one of them",
            ));
        }
        let mut service = Self {
            page: Page::new(registry, &context.hub),
            shard: registry.new_shard(),
            endpoint: None,
            textfile: None,
            identity: identity(&context.process),
            warned_of_scraper: false,
            warned_of_textfile: false,
        };
        if let Some(first) = settings.prometheus_addr {
            let process = format!("{:016x}", context.process.process);
            let listener = Listener::bind(first, process.clone())?;
            let target = service.target(&context.process, &listener, process);
            let (dir, setting) = match &settings.prometheus_target_dir {
                Some(dir) => (dir, "PROMETHEUS_TARGET_DIR"),
                None => (&settings.dir, "DIR"),
            };
            let file = publish(context, dir, ".target.json", &target, setting)?;
            tracing::info!("serving metrics on http://{}/metrics", listener.address());
            service.endpoint = Some((file, listener));
        }
        if let Some(dir) = &settings.prometheus_textfile_dir {
            let page = service.page.render(&service.identity);
            let file = publish(context, dir, ".prom", &page, "PROMETHEUS_TEXTFILE_DIR")?;
            service.textfile = Some(file);
        }
        Ok(service)
    }

    /// Runs until `stop` is readable, then closes the port and removes the files.
    pub(crate) fn run(mut self, stop: &OwnedFd) {
        let mut due = Instant::now() + UPKEEP_EVERY;
        while !self.wait(stop, due) {
            self.serve();
            if Instant::now() >= due {
                self.page.upkeep();
                self.write_textfile();
                due = Instant::now() + UPKEEP_EVERY;
            }
        }
    }

    /// The entry for Prometheus's file-based discovery.
    fn target(&self, who: &Process, listener: &Listener, process: String) -> String {
        let address = match listener.address() {
            any if any.ip().is_unspecified() => format!("{}:{}", who.host, any.port()),
            address => address.to_string(),
        };
        let labels: serde_json::Value = (self.identity.iter().cloned())
            .chain([("__param_process", process)])
            .collect();
        format!(
            "{:#}\n",
            serde_json::json!([{ "targets": [address], "labels": labels }])
        )
    }

    /// Sleeps until there is work. Returns whether to stop.
    fn wait(&self, stop: &OwnedFd, due: Instant) -> bool {
        let mut fds = vec![PollFd::new(stop, PollFlags::IN)];
        fds.extend((self.endpoint.iter()).flat_map(|(_, listener)| listener.interests()));
        let left = due.saturating_duration_since(Instant::now());
        if poll(&mut fds, Timespec::try_from(left).ok().as_ref()).is_err() {
            // Whatever the cause, it must not make this thread spin.
            std::thread::sleep(Duration::from_millis(10));
        }
        !fds[0].revents().is_empty()
    }

    fn serve(&mut self) {
        let Some((_, listener)) = &mut self.endpoint else {
            return;
        };
        let given_up = listener.serve(|| self.page.render(&Labels::new()));
        self.shard.add(Metric::DroppedScrapes, [], given_up);
        if given_up > 0 && !std::mem::replace(&mut self.warned_of_scraper, true) {
            tracing::warn!(
                "a scraper of {} does not finish its scrapes, so they are dropped and counted; \
                 traffic runs on",
                listener.address()
            );
        }
    }

    fn write_textfile(&mut self) {
        if let Some(file) = &mut self.textfile
            && let Err(error) = file.write(&self.page.render(&self.identity))
            && !std::mem::replace(&mut self.warned_of_textfile, true)
        {
            tracing::warn!(
                "cannot write {}: {error}; its metrics are stale until that is mended",
                file.path().display()
            );
        }
    }
}

/// The labels that tell this process from the others.
fn identity(process: &Process) -> Labels {
    let rank = (process.rank >= 0).then(|| process.rank.to_string());
    let mut labels = vec![
        ("host", process.host.to_string()),
        ("job_id", process.job.to_string()),
        ("pid", process.pid.to_string()),
        ("rank", rank.unwrap_or_default()),
    ];
    labels.retain(|(_, value)| !value.is_empty());
    labels
}

/// Writes this process's file in `dir`, which the setting `FABTRACE_{setting}` chose.
fn publish(
    context: &Context,
    dir: &Path,
    suffix: &str,
    contents: &str,
    setting: &str,
) -> Result<Published, StartError> {
    let mut file = Published::new(dir, &context.file_stem(), suffix);
    let written: io::Result<()> = fs::create_dir_all(dir).and_then(|()| file.write(contents));
    written.map(|()| file).map_err(|error| {
        StartError::new(
            format!("cannot write in {}: {error}", dir.display()),
            format!("set FABTRACE_{setting} to a folder that you can write"),
        )
    })
}
