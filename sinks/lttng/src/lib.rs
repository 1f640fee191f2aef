//! Offers events as LTTng tracepoints, under the provider `fabtrace`.
//!
//! LTTng stamps its own time, so the taps call it inline. Sessions come and go unannounced, so the
//! sink wants every event, and one that no session wants costs a load more.

mod identity;
mod provider;

use std::ffi::c_void;
use std::sync::{Arc, Mutex, Weak};

use fabtrace_dispatch::{Context, Output, StartError, Tap};
use fabtrace_guest::{fork, lock};
use fabtrace_sink::{Event, Interest};

use crate::identity::{Change, Identity};
use crate::provider::Provider;

/// The sink that is on, for lttng-ust's thread to find.
static RUNNING: Mutex<Option<(Provider, Weak<Mutex<Identity>>)>> = Mutex::new(None);

/// Starts the sink. It needs no session daemon: one that starts later finds the process.
pub fn start(_context: &Context) -> Result<Arc<dyn Output>, StartError> {
    let sink = Lttng {
        provider: Provider::get(dump_identity)?,
        identity: Arc::default(),
    };
    *lock(&RUNNING) = Some((sink.provider, Arc::downgrade(&sink.identity)));
    Ok(Arc::new(sink))
}

/// Tells a session that starts mid-job who the connections belong to.
extern "C" fn dump_identity(_data: *mut c_void, _session: *mut c_void) {
    // A child registers with the daemon too, but its parent's identity is not its own.
    if fork::in_child() {
        return;
    }
    if let Some((provider, identity)) = &*lock(&RUNNING)
        && let Some(identity) = identity.upgrade()
    {
        for (time_ns, event) in lock(&identity).events() {
            provider.fire(*time_ns, event);
        }
    }
}

#[derive(Clone)]
struct Lttng {
    provider: Provider,
    identity: Arc<Mutex<Identity>>,
}

impl Output for Lttng {
    fn interest(&self) -> Interest {
        Interest::ALL
    }

    fn tap(&self, _source: u32) -> Box<dyn Tap> {
        Box::new(self.clone())
    }
}

impl Tap for Lttng {
    fn event(&mut self, time_ns: u64, event: &Event) {
        if let Some(change) = Change::of(event) {
            lock(&self.identity).apply(change, time_ns, event);
        }
        self.provider.fire(time_ns, event);
    }
}
