//! A live trace: the slices that Perfetto shows, and the records that they were drawn from.

use fabtrace_sink::Record;
use fabtrace_sink::event::Process;
use fabtrace_timeline::{Batch, Destination, Encoder, Options, Timeline};

/// Packets are handed on in pieces of about this many bytes.
pub(crate) const CHUNK: usize = 64 << 10;

#[derive(Debug)]
pub(crate) struct Trace {
    process: u64,
    pub(crate) timeline: Timeline<Encoder>,
    pub(crate) batch: Batch,
}

impl Trace {
    pub(crate) fn new(process: Process, destination: Destination, first_track: u64) -> Self {
        let encoder = Encoder::live(destination, process.process);
        let options = Options {
            first_track,
            ..Options::default()
        };
        Self {
            process: process.process,
            timeline: Timeline::new(encoder, process, options),
            batch: Batch::default(),
        }
    }

    pub(crate) fn record(&mut self, record: &Record) {
        self.timeline.record(record);
        self.batch.push(record);
    }

    /// How many bytes wait to be handed on.
    pub(crate) fn pending(&mut self) -> usize {
        self.timeline.canvas().bytes().len() + self.batch.size()
    }

    /// Hands what waits to `take`, as whole packets.
    pub(crate) fn drain<T>(&mut self, take: impl FnOnce(&Encoder) -> T) -> T {
        let encoder = self.timeline.canvas();
        encoder.records(self.process, &mut self.batch);
        let result = take(encoder);
        encoder.clear();
        result
    }
}
