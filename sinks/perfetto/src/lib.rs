//! Writes events as a Perfetto trace: to a file per process, to the host's `traced`, or to both.

mod file;
mod system;
mod trace;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use fabtrace_sink::runtime::settings::PerfettoBackend;
use fabtrace_sink::runtime::{Background, Context, Output, StartError, Tap};
use fabtrace_sink::{Interest, Record, Sink};

pub use file::FileSink;
use system::SystemSink;

/// Starts the sink. Each start writes a new file.
pub fn start(context: &Context) -> Result<Arc<dyn Output>, StartError> {
    let backend = context.settings.perfetto_backend;
    let file = (backend != PerfettoBackend::System)
        .then(|| FileSink::create(context))
        .transpose()?;
    let system = (backend != PerfettoBackend::File).then(|| SystemSink::new(context.process));
    let unwritten = file.as_ref().map(FileSink::unwritten).unwrap_or_default();
    let queues = Background::start(
        "perfetto",
        context.settings.queue_size,
        Backends { file, system },
    )
    .map_err(StartError::no_thread)?;
    Ok(Arc::new(Perfetto { queues, unwritten }))
}

struct Backends {
    file: Option<FileSink>,
    system: Option<SystemSink>,
}

impl Sink for Backends {
    fn record(&mut self, record: &Record) {
        self.file.iter_mut().for_each(|file| file.record(record));
        self.system
            .iter_mut()
            .for_each(|system| system.record(record));
    }

    fn flush(&mut self) {
        self.file.iter_mut().for_each(Sink::flush);
        self.system.iter_mut().for_each(Sink::flush);
    }
}

/// Counts what the file had no room for along with what the queues had none for.
struct Perfetto {
    queues: Background,
    unwritten: Arc<AtomicU64>,
}

impl Output for Perfetto {
    fn interest(&self) -> Interest {
        self.queues.interest()
    }

    fn tap(&self, source: u32) -> Box<dyn Tap> {
        self.queues.tap(source)
    }

    fn flush(&self, deadline: Instant) {
        self.queues.flush(deadline);
    }

    fn stop(&self, deadline: Instant) {
        self.queues.stop(deadline);
    }

    fn dropped(&self) -> u64 {
        self.queues.dropped() + self.unwritten.load(Relaxed)
    }
}
