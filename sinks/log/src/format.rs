//! Spells records as lines, with a `tracing` subscriber of the sink's own.
//!
//! The global subscriber forwards to NCCL's logger, and must not see events.

use std::fmt;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, UNIX_EPOCH};

use fabtrace_guest::lock;
use fabtrace_settings::LogFormat;
use fabtrace_sink::Record;
use tracing::{Dispatch, Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

use crate::callsite;
use crate::text::{self, Stamp};

/// Lines that have been spelled and not yet written.
pub(crate) struct Lines {
    dispatch: Dispatch,
    time: RecordTime,
    page: Arc<SharedPage>,
}

#[derive(Default)]
pub(crate) struct Page {
    pub(crate) text: Vec<u8>,
    stamp: Stamp,
}

impl Lines {
    pub(crate) fn new(format: LogFormat) -> Self {
        let (time, page) = (RecordTime::default(), Arc::<SharedPage>::default());
        let layer = match format {
            LogFormat::Text => TextLayer(time.clone(), Arc::clone(&page)).boxed(),
            LogFormat::Json => tracing_subscriber::fmt::layer()
                .with_timer(time.clone())
                .with_writer(Arc::clone(&page))
                .json()
                .flatten_event(true)
                .boxed(),
        };
        // Every dispatcher is asked about every call site in the process. This one declines them
        // all, so that it switches on no log statement; records are handed to it unasked.
        let subscriber = tracing_subscriber::registry()
            .with(layer)
            .with(LevelFilter::OFF);
        Self {
            dispatch: Dispatch::new(subscriber),
            time,
            page,
        }
    }

    /// Appends the line for `record`.
    pub(crate) fn push(&self, record: &Record) {
        self.time.0.store(record.time_ns, Relaxed);
        callsite::dispatch(&self.dispatch, record);
    }

    pub(crate) fn page(&self) -> MutexGuard<'_, Page> {
        lock(&self.page.0)
    }
}

#[derive(Default)]
struct SharedPage(Mutex<Page>);

impl Write for &SharedPage {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(&self.0).text.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct TextLayer(RecordTime, Arc<SharedPage>);

impl<S: Subscriber> Layer<S> for TextLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let Self(time, page) = self;
        let Page { text, stamp } = &mut *lock(&page.0);
        text::write(text, stamp, time.0.load(Relaxed), event);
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
