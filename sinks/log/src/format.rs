//! Spells records as lines, with a `tracing` subscriber of the sink's own.
//!
//! The global subscriber forwards to NCCL's logger, and must not see events.

use std::fmt;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, UNIX_EPOCH};

use fabtrace_sink::Record;
use fabtrace_sink::runtime::lock;
use fabtrace_sink::runtime::settings::LogFormat;
use tracing::Dispatch;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::fmt::time::FormatTime;
use tracing_subscriber::prelude::*;

use crate::callsite;

/// Lines that have been spelled and not yet written.
pub(crate) struct Lines {
    dispatch: Dispatch,
    time: RecordTime,
    text: Arc<Text>,
}

impl Lines {
    pub(crate) fn new(format: LogFormat) -> Self {
        let (time, text) = (RecordTime::default(), Arc::<Text>::default());
        let layer = tracing_subscriber::fmt::layer()
            .with_ansi(false)
            .with_timer(time.clone())
            .with_writer(Arc::clone(&text));
        let layer = match format {
            // The default would leave a field called `message` unnamed, with its line breaks.
            LogFormat::Text => {
                let pair = debug_fn(|line, name, value| write!(line, "{name}={value:?}"));
                layer.fmt_fields(pair.delimited(" ")).boxed()
            }
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
        };
        // Every dispatcher is asked about every call site in the process. This one declines them
        // all, so that it switches on no log statement; records are handed to it unasked.
        let subscriber = tracing_subscriber::registry()
            .with(layer)
            .with(LevelFilter::OFF);
        Self {
            dispatch: Dispatch::new(subscriber),
            time,
            text,
        }
    }

    /// Appends the line for `record`.
    pub(crate) fn push(&self, record: &Record) {
        self.time.0.store(record.time_ns, Relaxed);
        callsite::dispatch(&self.dispatch, record);
    }

    pub(crate) fn text(&self) -> MutexGuard<'_, Vec<u8>> {
        lock(&self.text.0)
    }
}

#[derive(Default)]
struct Text(Mutex<Vec<u8>>);

impl Write for &Text {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(&self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Stamps a line with when its event happened, not when it was spelled.
#[derive(Clone, Default)]
struct RecordTime(Arc<AtomicU64>);

impl FormatTime for RecordTime {
    fn format_time(&self, line: &mut Writer<'_>) -> fmt::Result {
        let time = UNIX_EPOCH + Duration::from_nanos(self.0.load(Relaxed));
        write!(line, "{}", humantime::format_rfc3339_nanos(time))
    }
}
