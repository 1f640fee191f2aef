//! Turns events into Prometheus metrics.
//!
//! Each source counts its own events inline (`tap`), into cells that no other source writes
//! (`counts`), so the counts are exact whatever other sinks drop. One thread (`service`) sums them
//! when it is scraped, and has `metrics-exporter-prometheus` render them (`exposition`). `table` declares
//! the metrics.

#![forbid(unsafe_code)]

mod collective;
mod counts;
mod detours;
mod exposition;
mod file;
mod http;
mod label;
mod open;
mod page;
#[cfg(test)]
mod reference;
mod service;
mod table;
mod tap;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use fabtrace_dispatch::{Context, Output, StartError, Tap};
use fabtrace_guest::fork::Private;
use fabtrace_guest::{lock, spawn};
use fabtrace_sink::Interest;
use rustix::event::{EventfdFlags, eventfd};

use counts::Registry;
use service::Service;

/// Starts the sink.
pub fn start(context: &Context) -> Result<Arc<dyn Output>, StartError> {
    let registry = Arc::default();
    let service = Service::open(context, &registry)?;
    let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
    let stop = Private::open(|| eventfd(0, flags)).map_err(|error| {
        let cause = format!("cannot make an eventfd: {error}");
        StartError::new(cause, "raise the limit on open files")
    })?;
    let stop = Arc::new(stop);
    let (running, ended) = mpsc::channel();
    let signal = Arc::clone(&stop);
    spawn("fabtrace-prom", move || {
        service.run(&signal);
        drop(running);
    })
    .map_err(StartError::no_thread)?;
    Ok(Arc::new(Prometheus {
        registry,
        stop,
        ended: Mutex::new(ended),
    }))
}

struct Prometheus {
    registry: Arc<Registry>,
    /// A write to it ends the thread.
    stop: Arc<Private<OwnedFd>>,
    /// Disconnects when the thread has cleaned up.
    ended: Mutex<mpsc::Receiver<()>>,
}

impl Prometheus {
    fn ask_to_stop(&self) {
        // It fails only in a forked child, which has no thread to stop.
        let _ = rustix::io::write(&**self.stop, &1u64.to_ne_bytes());
    }
}

impl Output for Prometheus {
    fn interest(&self) -> Interest {
        tap::INTEREST
    }

    fn tap(&self, _source: u32) -> Box<dyn Tap> {
        Box::new(tap::Counter::new(&self.registry))
    }

    fn stop(&self, deadline: Instant) {
        self.ask_to_stop();
        // A thread that is stuck on a file system is left behind.
        let _ = lock(&self.ended).recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        self.ask_to_stop();
    }
}
