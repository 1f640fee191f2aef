//! Runs a [`Sink`] on its own thread, behind bounded queues.
//!
//! Each sink has its own thread and queues, so one that is stuck costs the others nothing.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use fabtrace_guest::{PREFETCH_WORDS, prefetch, spawn};
use fabtrace_sink::event::Dropped;
use fabtrace_sink::{Event, Interest, Kind, Record, Sink};
use rtrb::{Consumer, Producer, RingBuffer};

use crate::{Output, Tap, clock};

/// A queued record is its kind, its time, and then the event's words.
const HEADER_WORDS: usize = 2;
const RECORD_WORDS: usize = HEADER_WORDS + Event::MAX_WORDS;
/// How long the thread sleeps when the queues are empty. Producers never wake it: that would cost
/// them a system call.
const NAP: Duration = Duration::from_millis(5);
const FLUSH_EVERY: Duration = Duration::from_millis(200);

enum Command {
    Listen(Queue),
    Flush(mpsc::Sender<()>),
    Stop(mpsc::Sender<()>),
}

struct Queue {
    source: u32,
    words: Consumer<u64>,
}

/// The [`Output`] that feeds a [`Sink`].
#[derive(Debug)]
pub struct Background {
    name: Arc<str>,
    interest: Interest,
    queue_words: usize,
    commands: mpsc::Sender<Command>,
    dropped: Arc<AtomicU64>,
    lost: Arc<AtomicU64>,
}

impl Background {
    /// Starts the sink's thread. Each source gets a queue of `queue_size` bytes.
    pub fn start(name: &str, queue_size: usize, sink: impl Sink) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let this = Self {
            name: name.into(),
            interest: sink.interest(),
            queue_words: (queue_size / size_of::<u64>()).max(RECORD_WORDS),
            commands,
            dropped: Arc::default(),
            lost: Arc::default(),
        };
        let worker = Worker {
            sink: Box::new(sink),
            interest: this.interest,
            queues: Vec::new(),
            dropped: Arc::clone(&this.dropped),
            reported: 0,
        };
        let name = Arc::clone(&this.name);
        spawn("fabtrace-sink", move || {
            if catch_unwind(AssertUnwindSafe(|| worker.run(&inbox))).is_err() {
                tracing::warn!("the {name} sink panicked and is off; traffic runs on");
            }
        })?;
        Ok(this)
    }

    /// Adds to [`Output::dropped`] the events that the sink took and then lost, as to a full disk.
    /// Reporting them in its own output is up to the sink.
    #[must_use]
    pub fn also_counting(self, lost: Arc<AtomicU64>) -> Self {
        Self { lost, ..self }
    }

    fn ask(&self, command: fn(mpsc::Sender<()>) -> Command, deadline: Instant) {
        let (done, wait) = mpsc::channel();
        if self.commands.send(command(done)).is_ok() {
            // A stuck sink is left behind.
            let _ = wait.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

impl Output for Background {
    fn interest(&self) -> Interest {
        self.interest
    }

    fn tap(&self, source: u32) -> Box<dyn Tap> {
        let (producer, words) = RingBuffer::new(self.queue_words);
        // If the thread is gone, the queue fills and its events are counted as dropped.
        let _ = self.commands.send(Command::Listen(Queue { source, words }));
        Box::new(QueueTap {
            name: Arc::clone(&self.name),
            words: producer,
            scratch: [0; RECORD_WORDS],
            dropped: Arc::clone(&self.dropped),
        })
    }

    fn flush(&self, deadline: Instant) {
        self.ask(Command::Flush, deadline);
    }

    fn stop(&self, deadline: Instant) {
        self.ask(Command::Stop, deadline);
    }

    fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed) + self.lost.load(Relaxed)
    }
}

struct QueueTap {
    name: Arc<str>,
    words: Producer<u64>,
    scratch: [u64; RECORD_WORDS],
    dropped: Arc<AtomicU64>,
}

impl Tap for QueueTap {
    fn event(&mut self, time_ns: u64, event: &Event) {
        if let Ok(mut room) = self.words.write_chunk_uninit(PREFETCH_WORDS) {
            let (before_wrap, after_wrap) = room.as_mut_slices();
            after_wrap.last().or(before_wrap.last()).map(prefetch);
        }
        let (header, fields) = self.scratch.split_at_mut(HEADER_WORDS);
        header.copy_from_slice(&[event.kind() as u64, time_ns]);
        let len = HEADER_WORDS + event.encode(fields);
        if self.words.push_entire_slice(&self.scratch[..len]).is_err()
            && self.dropped.fetch_add(1, Relaxed) == 0
            // A sink that has ended is not slow, and has had its warning if it panicked.
            && !self.words.is_abandoned()
        {
            tracing::warn!(
                "the {} sink cannot keep up, so events are dropped and counted; \
                 a larger FABTRACE_QUEUE_SIZE rides out bursts",
                self.name
            );
        }
    }
}

struct Worker {
    sink: Box<dyn Sink>,
    interest: Interest,
    queues: Vec<Queue>,
    dropped: Arc<AtomicU64>,
    reported: u64,
}

impl Worker {
    fn run(mut self, inbox: &mpsc::Receiver<Command>) {
        let mut flushed = Instant::now();
        let stopper = loop {
            let nap = if self.drain() { Duration::ZERO } else { NAP };
            match inbox.recv_timeout(nap) {
                Ok(Command::Listen(queue)) => self.queues.push(queue),
                Ok(Command::Flush(_done)) => self.flush(),
                Ok(Command::Stop(done)) => break Some(done),
                Err(mpsc::RecvTimeoutError::Disconnected) => break None,
                Err(mpsc::RecvTimeoutError::Timeout) => {}
            }
            if flushed.elapsed() >= FLUSH_EVERY {
                self.flush();
                flushed = Instant::now();
            }
        };
        self.flush();
        // Whoever waits is released by the drop of its sender, so the sink must go first.
        drop(self);
        drop(stopper);
    }

    fn flush(&mut self) {
        self.drain();
        self.sink.flush();
    }

    /// Delivers what is queued now. Returns whether any queue was filling up.
    fn drain(&mut self) -> bool {
        let mut busy = false;
        self.queues.retain_mut(|queue| {
            // Read before the length, so that an abandoned queue is known to be complete.
            let abandoned = queue.words.is_abandoned();
            let queued = queue.words.slots();
            busy |= queued > queue.words.buffer().capacity() / 8;
            queue.deliver(queued, &mut *self.sink);
            !abandoned
        });
        let dropped = self.dropped.load(Relaxed);
        if dropped != self.reported && self.interest.contains(Kind::Dropped) {
            let event = Dropped {
                count: dropped - self.reported,
            }
            .into();
            self.sink.record(&Record {
                time_ns: clock::now_ns(),
                source: 0,
                event,
            });
            self.reported = dropped;
        }
        busy
    }
}

impl Queue {
    fn deliver(&mut self, mut queued: usize, sink: &mut dyn Sink) {
        let mut scratch = [0; RECORD_WORDS];
        while queued > 0 {
            let kind = self
                .words
                .peek()
                .ok()
                .and_then(|&number| Kind::from_number(number));
            let kind = kind.expect("a queued record starts with its kind");
            let words = &mut scratch[..HEADER_WORDS + kind.words()];
            self.words
                .pop_entire_slice(words)
                .expect("records are queued whole");
            queued -= words.len();
            let event = Event::decode(kind, &words[HEADER_WORDS..]);
            sink.record(&Record {
                time_ns: words[1],
                source: self.source,
                event,
            });
        }
    }
}
