//! One source's way into the recorder.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use fabtrace_dispatch::Tap;
use fabtrace_records::Writer;
use fabtrace_sink::Event;
use fabtrace_sink::event::WaitFor;

/// Counts the connects and accepts that have stalled and not succeeded since. They are no requests,
/// so the file's tables do not show whether they last.
#[derive(Debug, Clone, Default)]
pub(super) struct StalledSetUps(Arc<AtomicUsize>);

impl StalledSetUps {
    pub(super) fn any(&self) -> bool {
        self.0.load(Acquire) > 0
    }
}

pub(super) struct RecorderTap {
    writer: Writer,
    set_ups: StalledSetUps,
    /// The `conn` and `msg` of this source's share. A recorder that was started late may see the
    /// ends of others.
    own_set_ups: Vec<(u64, u64)>,
}

impl RecorderTap {
    pub(super) fn new(writer: Writer, set_ups: StalledSetUps) -> Self {
        Self {
            writer,
            set_ups,
            own_set_ups: Vec::new(),
        }
    }

    #[cold]
    fn begin_stall(&mut self, name: (u64, u64)) {
        self.own_set_ups.push(name);
        self.set_ups.0.fetch_add(1, Release);
    }

    #[cold]
    fn end_stall(&mut self, name: (u64, u64)) {
        if let Some(at) = self.own_set_ups.iter().position(|&own| own == name) {
            self.own_set_ups.swap_remove(at);
            self.set_ups.0.fetch_sub(1, Release);
        }
    }
}

impl Tap for RecorderTap {
    fn event(&mut self, time_ns: u64, event: &Event) {
        // A stall is counted before the copier can learn of it, and its end once it is recorded.
        match event {
            Event::Stall(e) if e.reason == WaitFor::Connect => {
                self.begin_stall((e.conn, e.msg));
                self.writer.event(time_ns, event);
            }
            Event::WaitComplete(e) if e.reason == WaitFor::Connect => {
                self.writer.event(time_ns, event);
                self.end_stall((e.conn, e.msg));
            }
            _ => self.writer.event(time_ns, event),
        }
    }
}
