//! Runs a [`Sink`] on its own thread, behind bounded queues.
//!
//! Each sink has its own thread and queues, so one that is stuck costs the others nothing.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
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
/// A sink whose thread has said nothing this long after a queue first overflowed is stuck.
const STUCK_AFTER_NS: u64 = 2_000_000_000;

enum Command {
    Listen(Queue),
    Flush(mpsc::Sender<()>),
    Stop(mpsc::Sender<()>),
}

struct Queue {
    source: u32,
    words: Consumer<u64>,
}

/// The events that found a sink's queues full, and the one warning that they get.
///
/// A full queue looks the same whether its sink is slow or in the middle of a panic. So the sink's
/// own thread says which, and others speak only when it has been silent for too long.
#[derive(Debug)]
struct Drops {
    sink: Box<str>,
    count: AtomicU64,
    explained: AtomicBool,
}

impl Drops {
    fn warn_once(&self) {
        let is_due = self.count.load(Relaxed) > 0 && !self.explained.load(Relaxed);
        if is_due && !self.explained.swap(true, Relaxed) {
            tracing::warn!(
                "the {} sink cannot keep up, so events are dropped and counted; \
                 a larger FABTRACE_QUEUE_SIZE rides out bursts",
                self.sink
            );
        }
    }
}

/// The [`Output`] that feeds a [`Sink`].
#[derive(Debug)]
pub struct Background {
    interest: Interest,
    queue_words: usize,
    commands: mpsc::Sender<Command>,
    drops: Arc<Drops>,
    lost: Arc<AtomicU64>,
}

impl Background {
    /// Starts the sink's thread. Each source gets a queue of `queue_size` bytes.
    pub fn start(name: &str, queue_size: usize, sink: impl Sink) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let this = Self {
            interest: sink.interest(),
            queue_words: (queue_size / size_of::<u64>()).max(RECORD_WORDS),
            commands,
            drops: Arc::new(Drops {
                sink: name.into(),
                count: AtomicU64::new(0),
                explained: AtomicBool::new(false),
            }),
            lost: Arc::default(),
        };
        let worker = Worker {
            sink: Box::new(sink),
            interest: this.interest,
            queues: Vec::new(),
            drops: Arc::clone(&this.drops),
            reported: 0,
        };
        spawn("fabtrace-sink", move || worker.live(&inbox))?;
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
        let limit = deadline.saturating_duration_since(Instant::now());
        if self.commands.send(command(done)).is_ok()
            && wait.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout)
        {
            // A stuck sink is left behind.
            self.drops.warn_once();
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
            words: producer,
            scratch: [0; RECORD_WORDS],
            drops: Arc::clone(&self.drops),
            first_drop_ns: None,
        })
    }

    fn flush(&self, deadline: Instant) {
        self.ask(Command::Flush, deadline);
    }

    fn stop(&self, deadline: Instant) {
        self.ask(Command::Stop, deadline);
    }

    fn dropped(&self) -> u64 {
        self.drops.count.load(Relaxed) + self.lost.load(Relaxed)
    }
}

struct QueueTap {
    words: Producer<u64>,
    scratch: [u64; RECORD_WORDS],
    drops: Arc<Drops>,
    first_drop_ns: Option<u64>,
}

impl QueueTap {
    #[cold]
    fn count_drop(&mut self, time_ns: u64) {
        self.drops.count.fetch_add(1, Relaxed);
        if time_ns.saturating_sub(*self.first_drop_ns.get_or_insert(time_ns)) >= STUCK_AFTER_NS {
            self.drops.warn_once();
        }
    }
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
        if self.words.push_entire_slice(&self.scratch[..len]).is_err() {
            self.count_drop(time_ns);
        }
    }
}

struct Worker {
    sink: Box<dyn Sink>,
    interest: Interest,
    queues: Vec<Queue>,
    drops: Arc<Drops>,
    reported: u64,
}

impl Worker {
    /// Serves the sink until it is stopped or panics, and then ends it.
    fn live(mut self, inbox: &mpsc::Receiver<Command>) {
        // Whoever waits is released by the drop of its sender, so that goes last.
        let mut waiter = None;
        let served = catch_unwind(AssertUnwindSafe(|| self.serve(inbox, &mut waiter)));
        let drops = Arc::clone(&self.drops);
        // A sink that has ended is not slow, though its queues will overflow.
        drops.explained.store(true, Relaxed);
        let sink = &drops.sink;
        if served.is_err() {
            tracing::warn!("the {sink} sink panicked and is off; traffic runs on");
        }
        // Not while unwinding, when a second panic would abort the host.
        let ended = catch_unwind(AssertUnwindSafe(|| drop(self)));
        if served.is_ok() && ended.is_err() {
            tracing::warn!("the {sink} sink panicked as it ended; traffic runs on");
        }
    }

    fn serve(&mut self, inbox: &mpsc::Receiver<Command>, waiter: &mut Option<mpsc::Sender<()>>) {
        let mut flushed = Instant::now();
        loop {
            let nap = if self.drain() { Duration::ZERO } else { NAP };
            match inbox.recv_timeout(nap) {
                Ok(Command::Listen(queue)) => self.queues.push(queue),
                Ok(Command::Flush(done)) => {
                    *waiter = Some(done);
                    self.flush();
                    *waiter = None;
                }
                Ok(Command::Stop(done)) => {
                    *waiter = Some(done);
                    return self.flush();
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => return self.flush(),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
            }
            if flushed.elapsed() >= FLUSH_EVERY {
                self.flush();
                flushed = Instant::now();
            }
        }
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
        // The sink has come through a full queue, so no panic explains its drops.
        if busy {
            self.drops.warn_once();
        }
        let dropped = self.drops.count.load(Relaxed);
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
