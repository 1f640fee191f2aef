//! Appends whole lines to the log file, and counts those that it will not take.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fabtrace_guest::fork::Private;
use fabtrace_sink::event::Dropped;
use fabtrace_sink::{Event, Interest, Record, Sink};

use crate::format::Lines;

const BATCH_BYTES: usize = 64 << 10;

pub(crate) struct LogFile {
    path: PathBuf,
    file: Private<File>,
    interest: Interest,
    lines: Lines,
    /// How many records `lines` holds.
    held: u64,
    /// How many earlier losses `lines` reports. If it is lost in turn, they are reported again.
    reported: u64,
    /// Losses that no line reports.
    unreported: u64,
    lost: Arc<AtomicU64>,
}

impl LogFile {
    pub(crate) fn open(path: PathBuf, interest: Interest, lines: Lines) -> io::Result<Self> {
        Ok(Self {
            file: Private::open(|| File::options().create(true).append(true).open(&path))?,
            path,
            interest,
            lines,
            held: 0,
            reported: 0,
            unreported: 0,
            lost: Arc::default(),
        })
    }

    /// The count of events that could not be written.
    pub(crate) fn lost(&self) -> Arc<AtomicU64> {
        Arc::clone(&self.lost)
    }

    /// Writes all of `text` or none of it, so that the file never holds half a line.
    fn append(mut file: &File, text: &[u8]) -> io::Result<()> {
        let len = file.metadata()?.len();
        file.write_all(text).inspect_err(|_| _ = file.set_len(len))
    }
}

impl Sink for LogFile {
    fn interest(&self) -> Interest {
        self.interest
    }

    fn record(&mut self, record: &Record) {
        let mut missed = std::mem::take(&mut self.unreported);
        if let Event::Dropped(dropped) = record.event {
            missed += dropped.count;
        }
        if missed > 0 {
            self.reported += missed;
            let dropped = Dropped { count: missed };
            self.lines.push(&Record::new(record.time_ns, 0, dropped));
        }
        if !matches!(record.event, Event::Dropped(_)) {
            self.held += 1;
            self.lines.push(record);
        }
        if self.lines.page().text.len() >= BATCH_BYTES {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let text = &mut self.lines.page().text;
        if text.is_empty() {
            return;
        }
        if let Err(error) = Self::append(&self.file, text) {
            self.unreported += self.held + self.reported;
            if self.lost.fetch_add(self.held, Relaxed) == 0 && self.held > 0 {
                tracing::warn!(
                    "the log sink cannot write {}: {error}; events are dropped and counted until \
                     there is room",
                    self.path.display()
                );
            }
        }
        text.clear();
        (self.held, self.reported) = (0, 0);
    }
}
