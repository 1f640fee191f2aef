//! Feeds the host's `traced`, as the data source `fabtrace`.
//!
//! Sessions come and go while the sink is on. Each is first given the tracks and identity records
//! that it missed, and with none running the sink only keeps track of identity.

use std::path::Path;
use std::sync::{LazyLock, Mutex};
use std::{env, mem};

use fabtrace_dispatch::clock;
use fabtrace_guest::lock;
use fabtrace_sink::event::Process;
use fabtrace_sink::{Record, Sink};
use fabtrace_timeline::Destination;
use perfetto_sdk::data_source::{
    Clear, DataSource, DataSourceArgsBuilder, DataSourceBufferExhaustedPolicy, StopGuard,
};
use perfetto_sdk::producer::{Backends, Producer, ProducerInitArgsBuilder};
use rustix::time::{ClockId, clock_gettime};

use crate::trace::{CHUNK, Trace};

const SOCKET_VARIABLE: &str = "PERFETTO_PRODUCER_SOCK_NAME";
const DEFAULT_SOCKETS: [&str; 2] = [
    "/run/perfetto/traced-producer.sock",
    "/tmp/perfetto-producer",
];
const SHARED_MEMORY_KIB: u32 = 8 << 10;

/// How much of the trace a session can make sense of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Session {
    /// It has been given nothing.
    #[default]
    New,
    /// Its ring buffer may lose what it was given so far.
    Forgetting,
    Current,
}

impl Clear for Session {
    fn clear(&mut self) {
        *self = Self::Forgetting.min(*self);
    }
}

/// While a sink is on: the sessions that wait for its last packets before they stop.
static STOPPING: Mutex<Option<Vec<StopGuard>>> = Mutex::new(None);

/// The SDK cannot be shut down, so this outlives each sink. The SDK's thread takes its signal mask
/// from the first user, which must be a sink's thread. It opens its socket out of our sight, so
/// forked children inherit that one.
static SOURCE: LazyLock<DataSource<'static, Session>> = LazyLock::new(|| {
    let producer = ProducerInitArgsBuilder::new()
        .backends(Backends::SYSTEM)
        .shmem_size_hint_kb(SHARED_MEMORY_KIB);
    Producer::init(producer.build());
    let args = DataSourceArgsBuilder::new()
        // Only the sink's thread stalls, and then its queues count what they drop.
        .buffer_exhausted_policy(DataSourceBufferExhaustedPolicy::StallAndDrop)
        .handles_incremental_state_clear(true)
        .will_notify_on_stop(true)
        .on_stop(|_, args| {
            if let Some(stopping) = &mut *lock(&STOPPING) {
                stopping.push(args.postpone());
            }
        });
    let mut source = DataSource::new_with_incremental_state_type();
    if let Err(error) = source.register("fabtrace", args.build()) {
        tracing::warn!("the perfetto sink cannot feed traced: {error}");
    }
    source
});

#[derive(Debug)]
pub(crate) struct SystemSink {
    trace: Trace,
    /// Whether a session was running at the latest look.
    running: bool,
}

impl SystemSink {
    pub(crate) fn new(process: Process) -> Self {
        if env::var_os(SOCKET_VARIABLE).is_none()
            && !DEFAULT_SOCKETS.iter().any(|path| Path::new(path).exists())
        {
            tracing::warn!(
                "no traced is running, so the perfetto sink has nothing to feed yet; \
                 start one, or set {SOCKET_VARIABLE} to its socket"
            );
        }
        lock(&STOPPING).get_or_insert_default();
        let (time_ns, boot) = (clock::now_ns(), clock_gettime(ClockId::Boottime));
        let boot_ns = boot.tv_sec as u64 * 1_000_000_000 + boot.tv_nsec as u64;
        // One session may see many processes, and many starts of this sink.
        let first_track = (process.process ^ time_ns) >> 2;
        let trace = Trace::new(
            process,
            Destination::Service { time_ns, boot_ns },
            first_track,
        );
        Self {
            trace,
            running: false,
        }
    }

    /// Sends what is pending, and then introduces the process to the sessions that need it.
    fn send(&mut self) {
        let mut neediest = Session::Current;
        self.running = false;
        SOURCE.trace(|context| {
            context.with_incremental_state(|_, session| neediest = neediest.min(*session));
            self.running = true;
        });
        if neediest == Session::New {
            // It must not get the ends of slices whose starts it missed.
            self.trace.timeline.close_open(clock::now_ns());
        }
        self.deliver(false);
        if neediest != Session::Current {
            let Trace {
                timeline, batch, ..
            } = &mut self.trace;
            timeline.canvas().restart();
            timeline.describe();
            timeline.identity().for_each(|record| batch.push(record));
            self.deliver(true);
        }
    }

    fn deliver(&mut self, introduction: bool) {
        self.trace.drain(|encoder| {
            SOURCE.trace(|context| {
                context.with_incremental_state(|context, session| {
                    if introduction {
                        *session = Session::Current;
                    }
                    if *session != Session::New {
                        for bytes in encoder.packets() {
                            context.add_packet(|packet| packet.msg.append_bytes(bytes));
                        }
                    }
                });
            });
        });
    }

    /// Sends what is pending, and has `traced` take it.
    fn commit(&mut self) {
        self.send();
        SOURCE.trace(|context| context.flush(|| {}));
    }
}

impl Sink for SystemSink {
    fn record(&mut self, record: &Record) {
        if self.running != SOURCE.is_enabled() || self.trace.pending() >= CHUNK {
            self.send();
        }
        if self.running {
            self.trace.record(record);
        } else {
            self.trace.timeline.skip(record);
        }
    }

    fn flush(&mut self) {
        let stopping = lock(&STOPPING).as_mut().map(mem::take).unwrap_or_default();
        if !stopping.is_empty() {
            self.trace.timeline.close_open(clock::now_ns());
        }
        self.trace.timeline.show_overdue(clock::now_ns());
        self.commit();
        drop(stopping);
    }
}

impl Drop for SystemSink {
    fn drop(&mut self) {
        let stopping = lock(&STOPPING).take();
        if !std::thread::panicking() {
            self.trace.timeline.close_open(clock::now_ns());
            self.commit();
        }
        drop(stopping);
    }
}
