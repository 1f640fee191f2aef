//! Shows events in Nsight Systems.
//!
//! NVTX stamps its own time, so the taps call it inline. Domains and names are made when a
//! connection opens, which leaves each of a message's events a look-up and one call.

mod connections;
mod domain;
mod label;
mod operations;
mod view;

use std::path::Path;
use std::sync::{Arc, Mutex, TryLockError, Weak};
use std::time::Instant;
use std::{env, thread};

use fabtrace_dispatch::{Context, Output, StartError, Tap};
use fabtrace_guest::lock;
use fabtrace_settings::NvtxDimension;
use fabtrace_sink::event::SpanKind;
use fabtrace_sink::{Event, Interest};

use crate::connections::Connections;
use crate::operations::Operations;
use crate::view::View;

/// Names the library through which a profiler listens.
const INJECTION: &str = "NVTX_INJECTION64_PATH";

/// Starts the sink, if a profiler is attached.
pub fn start(context: &Context) -> Result<Arc<dyn Output>, StartError> {
    let operations = Operations::new().ok_or_else(why_nobody_listens)?;
    let dimension = context.settings.nvtx_dimension;
    let parents = match dimension {
        NvtxDimension::PerComm => connections::PARENTS,
        NvtxDimension::PerDev => Interest::NONE,
    };
    Ok(Arc::new(Nvtx {
        interest: parents
            .union(connections::INTEREST)
            .union(operations::INTEREST),
        view: Arc::new(View::new(dimension)),
        operations: Arc::new(Mutex::new(Some(operations))),
        taps: Mutex::new(Some(Vec::new())),
    }))
}

fn why_nobody_listens() -> StartError {
    let library = env::var_os(INJECTION).unwrap_or_default();
    let library = Path::new(&library);
    if library.is_absolute() && !library.exists() {
        let cause = format!("{INJECTION} names {}, which is missing", library.display());
        return StartError::new(cause, "unset it, and let the profiler set it");
    }
    StartError::Unneeded("no profiler is attached".to_owned())
}

/// State that `stop` takes away from under the taps, which may outlive it.
type Stoppable<T> = Mutex<Option<T>>;

struct Nvtx {
    interest: Interest,
    view: Arc<View>,
    operations: Arc<Stoppable<Operations>>,
    taps: Stoppable<Vec<Weak<Stoppable<Connections>>>>,
}

impl Output for Nvtx {
    fn interest(&self) -> Interest {
        self.interest
    }

    fn tap(&self, _source: u32) -> Box<dyn Tap> {
        let connections = Arc::<Stoppable<_>>::default();
        if let Some(taps) = &mut *lock(&self.taps) {
            *lock(&connections) = Some(Connections::default());
            taps.retain(|tap| tap.strong_count() > 0);
            taps.push(Arc::downgrade(&connections));
        }
        Box::new(NvtxTap {
            view: Arc::clone(&self.view),
            operations: Arc::clone(&self.operations),
            connections,
        })
    }

    /// The last `finalize` flushes, and so ends the devices' domains with the devices.
    fn flush(&self, _deadline: Instant) {
        self.view.release_rails();
    }

    fn stop(&self, deadline: Instant) {
        let taps = take(&self.taps, deadline).unwrap_or_default();
        for connections in taps.iter().filter_map(Weak::upgrade) {
            take(&connections, deadline);
        }
        take(&self.operations, deadline);
        self.view.release_rails();
    }
}

/// Gives up at `deadline`, since a signal handler may exit while its own thread holds the lock.
fn take<T>(state: &Stoppable<T>, deadline: Instant) -> Option<T> {
    loop {
        match state.try_lock() {
            Ok(mut state) => return state.take(),
            Err(TryLockError::Poisoned(state)) => return state.into_inner().take(),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => thread::yield_now(),
            Err(TryLockError::WouldBlock) => return None,
        }
    }
}

struct NvtxTap {
    view: Arc<View>,
    operations: Arc<Stoppable<Operations>>,
    /// Only `stop` ever contends for this.
    connections: Arc<Stoppable<Connections>>,
}

impl NvtxTap {
    fn operations(&self, show: impl FnOnce(&mut Operations)) {
        lock(&self.operations).as_mut().map(show);
    }
}

impl Tap for NvtxTap {
    fn event(&mut self, _time_ns: u64, event: &Event) {
        match event {
            Event::OpStart(start) => self.operations(|all| all.enqueue(start)),
            Event::ProxyOpStart(start) => self.operations(|all| all.start(start)),
            Event::SpanComplete(end) if end.kind == SpanKind::ProxyOp => {
                self.operations(|all| all.end(end));
            }
            _ => {
                if let Some(connections) = &mut *lock(&self.connections) {
                    connections.show(&self.view, event);
                }
            }
        }
    }
}
