//! Choosing sinks by name, at start-up and for `fabtrace ctl`.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fabtrace_control::Switchboard;
use fabtrace_dispatch::{Context, Output, StartError};
use fabtrace_guest::lock;
use fabtrace_settings::did_you_mean;

/// How long a sink gets to write out what it has.
const STOP_LIMIT: Duration = Duration::from_secs(3);

type Start = fn(&Context) -> Result<Arc<dyn Output>, StartError>;

/// Pairs each name with its sink, where the Cargo feature of that name is on.
macro_rules! built_in {
    ($($name:literal => $start:path,)+) => {
        &[$(($name, {
            #[cfg(feature = $name)]
            let start: Option<Start> = Some($start);
            #[cfg(not(feature = $name))]
            let start: Option<Start> = None;
            start
        })),+]
    };
}

const BUILT_IN: &[(&str, Option<Start>)] = built_in! {
    "recorder" => fabtrace_recorder::start,
    "nvtx" => fabtrace_nvtx::start,
    "lttng" => fabtrace_lttng::start,
    "perfetto" => fabtrace_perfetto::start,
    "prometheus" => fabtrace_prometheus::start,
    "log" => fabtrace_log::start,
};

#[derive(Debug)]
pub(super) struct Sinks {
    context: &'static Context,
    /// Held while a sink is being switched.
    switching: Mutex<()>,
}

impl Sinks {
    /// Starts the sinks that the settings name. Each that cannot start costs one warning.
    pub(super) fn start(context: &'static Context) -> Self {
        let this = Self {
            context,
            switching: Mutex::new(()),
        };
        let is_default = context.settings.sinks == fabtrace_settings::Settings::default().sinks;
        let mut names: Vec<_> = context
            .settings
            .sinks
            .iter()
            .map(|name| canonical(name))
            .collect();
        names.retain(|name| name != "none" && name != "off");
        for (index, name) in names.iter().enumerate() {
            let is_left_out = is_default && matches!(find(name), Some(None));
            if is_left_out || names[..index].contains(name) {
                continue;
            }
            match this.switch_on(name) {
                Ok(()) => tracing::info!("the {name} sink is on"),
                Err(error @ StartError::Unneeded(_)) => {
                    tracing::info!("the {name} sink is off: {error}")
                }
                Err(error) => tracing::warn!("the {name} sink is off: {error}"),
            }
        }
        this
    }

    pub(super) fn context(&self) -> &'static Context {
        self.context
    }

    /// Stops the sinks side by side, so that a stuck one takes no time from the others.
    pub(super) fn stop_all(&self) {
        let _switching = lock(&self.switching);
        std::thread::scope(|scope| {
            for (name, _) in self.context.hub.sinks() {
                let stop = move || self.switch_off(&name);
                if std::thread::Builder::new()
                    .spawn_scoped(scope, stop.clone())
                    .is_err()
                {
                    stop();
                }
            }
        });
    }

    fn switch_on(&self, name: &str) -> Result<(), StartError> {
        let output = match find(name) {
            Some(Some(start)) => start(self.context)?,
            Some(None) => {
                return Err(StartError::new(
                    "it is not in this build",
                    format!("build with the {name} feature"),
                ));
            }
            None if is_path(name) => fabtrace_dynamic::start(self.context, Path::new(name))?,
            None => return Err(unknown(name)),
        };
        self.context.hub.attach(name, output);
        Ok(())
    }

    fn switch_off(&self, name: &str) {
        let deadline = Instant::now() + STOP_LIMIT;
        let Some(dropped) = self.context.hub.detach(name, deadline) else {
            return;
        };
        // A sink that has dropped events has had its warning, and its output is known to have gaps.
        if dropped > 0 {
            tracing::info!("the {name} sink dropped {dropped} events");
        } else if Instant::now() >= deadline {
            tracing::warn!(
                "the {name} sink did not finish within {STOP_LIMIT:?} and was left behind, so its \
                 last records may be missing"
            );
        }
    }
}

impl Switchboard for Sinks {
    fn switch(&self, sink: &str, on: bool) -> Result<(), String> {
        let (_switching, name) = (lock(&self.switching), canonical(sink));
        let is_on = self
            .context
            .hub
            .sinks()
            .iter()
            .any(|(attached, _)| *attached == name);
        match (is_on, on) {
            _ if fabtrace_guest::exiting() => return Err("the process is exiting".to_owned()),
            (false, true) => {
                self.switch_on(&name).map_err(|error| error.to_string())?;
                super::housekeeping::run_at_exit();
            }
            (true, false) => self.switch_off(&name),
            (false, false) if find(&name).is_none() && !is_path(&name) => {
                return Err(unknown(&name).to_string());
            }
            _ => {}
        }
        Ok(())
    }
}

fn is_path(name: &str) -> bool {
    name.contains('/') || name.contains(".so")
}

fn canonical(name: &str) -> String {
    if is_path(name) {
        name.to_owned()
    } else {
        name.to_ascii_lowercase()
    }
}

/// A built-in sink, which is `Some(None)` if this build leaves it out.
fn find(name: &str) -> Option<Option<Start>> {
    BUILT_IN
        .iter()
        .find(|&&(known, _)| known == name)
        .map(|&(_, start)| start)
}

fn unknown(name: &str) -> StartError {
    let names: Vec<_> = BUILT_IN.iter().map(|&(name, _)| name).collect();
    let remedy = match did_you_mean(name, names.iter().copied()) {
        Some(near) => format!("did you mean {near}?"),
        None => format!(
            "choose from {}, or give the path of a sink library",
            names.join(", ")
        ),
    };
    StartError::new("there is no such sink", remedy)
}
