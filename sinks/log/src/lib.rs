//! Writes events as text or JSON lines, to a file per process in `FABTRACE_DIR`.

#![forbid(unsafe_code)]

mod callsite;
mod file;
mod filter;
mod format;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use fabtrace_sink::Interest;
use fabtrace_sink::runtime::settings::LogFormat;
use fabtrace_sink::runtime::{Background, Context, Output, StartError, Tap};

use crate::file::LogFile;
use crate::format::Lines;

/// Starts the sink. If it ran before in this process, it appends to the same file.
pub fn start(context: &Context) -> Result<Arc<dyn Output>, StartError> {
    let settings = &context.settings;
    let interest = filter::interest(&settings.log_filter)?;
    let extension = match settings.log_format {
        LogFormat::Text => "log",
        LogFormat::Json => "jsonl",
    };
    let name = format!("{}.{extension}", context.file_stem());
    let path = context.make_dir()?.join(name);
    let lines = Lines::new(settings.log_format);
    let file = LogFile::open(path.clone(), interest, lines).map_err(|error| {
        let cause = format!("cannot write {}: {error}", path.display());
        StartError::new(cause, "set FABTRACE_DIR to a folder that you can write")
    })?;
    let lost = file.lost();
    let queue =
        Background::start("log", settings.queue_size, file).map_err(StartError::no_thread)?;
    tracing::info!("the log sink writes to {}", path.display());
    Ok(Arc::new(Log { queue, lost }))
}

/// Adds the events that the disk refused to those that the queue dropped.
struct Log {
    queue: Background,
    lost: Arc<AtomicU64>,
}

impl Output for Log {
    fn interest(&self) -> Interest {
        self.queue.interest()
    }

    fn tap(&self, source: u32) -> Box<dyn Tap> {
        self.queue.tap(source)
    }

    fn flush(&self, deadline: Instant) {
        self.queue.flush(deadline);
    }

    fn stop(&self, deadline: Instant) {
        self.queue.stop(deadline);
    }

    fn dropped(&self) -> u64 {
        self.queue.dropped() + self.lost.load(Relaxed)
    }
}
