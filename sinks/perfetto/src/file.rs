//! The trace file of one process.
//!
//! It grows by whole packets, so it can be read at any moment. Once it can grow no more it ends in
//! a trailer that counts what is missing, and only that is rewritten.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fabtrace_dispatch::{Context, StartError, clock};
use fabtrace_guest::fork::Private;
use fabtrace_sink::event::{Dropped, Process};
use fabtrace_sink::{Event, Record, Sink};
use fabtrace_timeline::Destination;

use crate::trace::{CHUNK, Trace};

/// Kept free under the size cap, for the trailer.
const TRAILER_ROOM: u64 = 1024;

/// Records that the file does not hold.
#[derive(Debug, Clone, Copy, Default)]
struct Backlog {
    /// Those that the sink was given.
    given: u64,
    /// Those that it was told it had missed.
    missed: u64,
}

/// The sink that writes a trace file.
#[derive(Debug)]
pub struct FileSink {
    path: PathBuf,
    file: Private<File>,
    process: Process,
    trace: Trace,
    max_size: u64,
    chunk: usize,
    /// Where the last whole packet ends, not counting a trailer.
    size: u64,
    backlog: Backlog,
    /// All that the sink was told it had missed.
    missed: u64,
    /// The time of the latest record that was drawn.
    latest_ns: u64,
    /// Whether the file has stopped growing.
    full: bool,
    unwritten: Arc<AtomicU64>,
}

impl FileSink {
    /// Makes a file in `FABTRACE_DIR`, never replacing one.
    pub fn create(context: &Context) -> Result<Self, StartError> {
        let (dir, stem) = (context.make_dir()?, context.file_stem());
        let mut path = dir.join(format!("{stem}.pftrace"));
        let mut attempt = 1;
        loop {
            match Private::open(|| File::create_new(&path)) {
                Ok(file) => {
                    let max_size = context.settings.perfetto_max_size as u64;
                    return Ok(Self::new(path, file, context.process, max_size));
                }
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
                Err(error) => {
                    let cause = format!("cannot make {}: {error}", path.display());
                    return Err(StartError::new(
                        cause,
                        "set FABTRACE_DIR to a folder that you can write",
                    ));
                }
            }
            path = dir.join(format!("{stem}-{attempt}.pftrace"));
        }
    }

    fn new(path: PathBuf, file: Private<File>, process: Process, max_size: u64) -> Self {
        Self {
            path,
            file,
            process,
            trace: new_trace(process),
            max_size,
            chunk: CHUNK.min(max_size as usize / 16),
            size: 0,
            backlog: Backlog::default(),
            missed: 0,
            latest_ns: 0,
            full: false,
            unwritten: Arc::default(),
        }
    }

    /// How many records the file had no room for, as of the latest flush.
    pub(crate) fn unwritten(&self) -> Arc<AtomicU64> {
        Arc::clone(&self.unwritten)
    }

    /// Appends what is pending, or stops the file for good.
    fn append(&mut self) {
        let written = self.trace.drain(|packets| {
            let end = self.size + packets.bytes().len() as u64;
            if end + TRAILER_ROOM > self.max_size {
                return Err(format!(
                    "has reached FABTRACE_PERFETTO_MAX_SIZE ({} bytes)",
                    self.max_size
                ));
            }
            let written = self.file.write_all_at(packets.bytes(), self.size);
            written
                .map(|()| end)
                .map_err(|error| format!("cannot be written: {error}"))
        });
        match written {
            Ok(end) => (self.size, self.backlog) = (end, Backlog::default()),
            Err(cause) => {
                self.full = true;
                tracing::warn!(
                    "the Perfetto trace {} {cause}; later events are dropped and counted, and traffic runs on",
                    self.path.display()
                );
            }
        }
    }

    /// Brings the count at the end of a full file up to date.
    fn write_trailer(&mut self) {
        let Backlog { given, missed } = self.backlog;
        self.unwritten.store(given, Relaxed);
        let dropped = |count| Record {
            time_ns: self.latest_ns,
            source: 0,
            event: Dropped { count }.into(),
        };
        // A trace of its own, since the names that it needs may have been in the packets lost.
        let mut trailer = new_trace(self.process);
        trailer.timeline.record(&dropped(self.missed + given));
        trailer.batch.push(&dropped(missed + given));
        let end = trailer.drain(|packets| {
            let written = self.file.write_all_at(packets.bytes(), self.size);
            written.map_or(self.size, |()| self.size + packets.bytes().len() as u64)
        });
        // This removes a packet written in part. If even it fails, readers see a file cut short.
        let _ = self.file.set_len(end);
    }
}

fn new_trace(process: Process) -> Trace {
    let first_track = u64::from(process.process as u16) << 32 | 1;
    Trace::new(
        process,
        Destination::File {
            sequence: process.process as u32 >> 18,
        },
        first_track,
    )
}

impl Sink for FileSink {
    fn record(&mut self, record: &Record) {
        if let Event::Dropped(Dropped { count }) = record.event {
            self.backlog.missed += count;
            self.missed += count;
        } else {
            self.backlog.given += 1;
        }
        if !self.full {
            self.latest_ns = self.latest_ns.max(record.time_ns);
            self.trace.record(record);
            if self.trace.pending() >= self.chunk {
                self.append();
            }
        }
    }

    fn flush(&mut self) {
        if !self.full {
            self.trace.timeline.show_overdue(clock::now_ns());
            self.append();
        }
        if self.full && self.backlog.given != self.unwritten.load(Relaxed) {
            self.write_trailer();
        }
    }
}

impl Drop for FileSink {
    fn drop(&mut self) {
        if !self.full && !std::thread::panicking() {
            self.trace.timeline.close_open(clock::now_ns());
            self.append();
        }
        if self.full {
            self.write_trailer();
        }
        let dropped = self.missed + self.unwritten.load(Relaxed);
        tracing::info!(
            "wrote the Perfetto trace {}; {dropped} events were dropped",
            self.path.display()
        );
    }
}

#[cfg(test)]
mod tests {
    use fabtrace_sink::event::SendStart;

    use super::*;

    #[test]
    fn a_full_disk_costs_counted_drops() {
        let disk = Private::open(|| File::options().write(true).open("/dev/full")).unwrap();
        let mut sink = FileSink::new("/dev/full".into(), disk, Process::default(), 1 << 30);
        for msg in 0..5000 {
            let event = SendStart {
                msg,
                ..SendStart::default()
            }
            .into();
            sink.record(&Record {
                time_ns: msg,
                source: 1,
                event,
            });
        }
        sink.flush();
        assert_eq!(sink.unwritten().load(Relaxed), 5000);
        assert_eq!(sink.trace.pending(), 0);
    }
}
