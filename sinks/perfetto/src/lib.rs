//! Writes events as a Perfetto trace: to a file per process, to the host's `traced`, or to both.

#![forbid(unsafe_code)]

mod file;
mod system;
mod trace;

use std::sync::Arc;

use fabtrace_dispatch::{Background, Context, Output, StartError};
use fabtrace_settings::PerfettoBackend;
use fabtrace_sink::{Record, Sink};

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
    Ok(Arc::new(queues.also_counting(unwritten)))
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
