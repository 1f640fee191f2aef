//! What the net half and the profiler half share: logging, settings and sinks.

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use fabtrace_control::Server;
use fabtrace_dispatch::Context;
use fabtrace_guest::{fork, lock};
use fabtrace_settings::Loaded;
use nccl_abi::Logger;

use super::sinks::Sinks;
use super::{housekeeping, logger};

/// How long the last session waits for the sinks to catch up.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

/// Work for the housekeeping thread.
pub(crate) trait Tick: Send + Sync {
    /// Called every few tens of milliseconds.
    fn tick(&self);

    /// Called once when the process exits, before the sinks stop.
    fn exit(&self) {}
}

struct Shared {
    sinks: Arc<Sinks>,
    control: Option<Server>,
}

static SHARED: OnceLock<Shared> = OnceLock::new();
static SESSIONS: Mutex<usize> = Mutex::new(0);
static TICKS: Mutex<Vec<Weak<dyn Tick>>> = Mutex::new(Vec::new());

/// One use of the plugin by NCCL, from an `init` to its `finalize`.
#[derive(Debug)]
pub(crate) struct Session(&'static Context);

impl Session {
    /// The first session of the process starts the sinks. That needs no libfabric, and cannot fail.
    pub(crate) fn open(logger: Option<Logger>) -> Self {
        let mut sessions = lock(&SESSIONS);
        *sessions += 1;
        logger::forward_to(logger);
        drop(sessions);
        Self(SHARED.get_or_init(start).sinks.context())
    }

    pub(crate) fn context(&self) -> &'static Context {
        self.0
    }

    /// Has `tick` called for as long as it lives.
    pub(crate) fn on_tick(tick: Weak<dyn Tick>) {
        lock(&TICKS).push(tick);
    }
}

impl Clone for Session {
    fn clone(&self) -> Self {
        Self::open(None)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut sessions = lock(&SESSIONS);
        *sessions -= 1;
        if *sessions == 0 {
            self.0.hub.flush(Instant::now() + FLUSH_LIMIT);
            // NCCL may be unloaded from here on.
            logger::forget();
        }
    }
}

fn start() -> Shared {
    fork::watch();
    let loaded = Loaded::from_env();
    for warning in &loaded.warnings {
        tracing::warn!("{warning}");
    }
    let context: &Context = Box::leak(Box::new(Context::new(&loaded)));
    let sinks = Arc::new(Sinks::start(context));
    let control = Server::start(context, sinks.clone())
        .inspect_err(|error| tracing::warn!("`fabtrace ctl` will not reach this process: {error}"));
    housekeeping::start();
    housekeeping::run_at_exit();
    Shared {
        sinks,
        control: control.ok(),
    }
}

fn ticks() -> Vec<Arc<dyn Tick>> {
    let mut ticks = lock(&TICKS);
    ticks.retain(|tick| tick.strong_count() > 0);
    ticks.iter().filter_map(Weak::upgrade).collect()
}

pub(super) fn tick() {
    if !fabtrace_guest::exiting() {
        ticks().iter().for_each(|tick| tick.tick());
    }
}

/// Ends every record, so that it is whole even though NCCL was never finalized.
pub(super) fn exit() {
    ticks().iter().for_each(|tick| tick.exit());
    if let Some(Shared { sinks, control }) = SHARED.get() {
        control.iter().for_each(Server::stop);
        sinks.stop_all();
    }
}
