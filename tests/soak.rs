//! 64 connections that come and go, with random sizes and every sink on, for `SOAK_SECONDS`.
//!
//! Each of two ranks has two communicators, with 16 connections each way. One lasts for the whole
//! run. The other is finalized and made anew on a new thread in each epoch.

#![cfg(all(
    feature = "log",
    feature = "lttng",
    feature = "nvtx",
    feature = "perfetto",
    feature = "prometheus",
    feature = "recorder"
))]

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use fabtrace_driver::{
    Backoff, Buffer, Connection, Handle, Listener, Memory, Net, Receiver, Request, Sender, log,
};
use fabtrace_testkit::EverySink;
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use support::{Program, Rank, Usage, limit, pattern};

const SLOTS: usize = 16;
/// Messages in flight on a connection.
const WINDOW: usize = 4;
const MAX_SIZE: usize = 512 << 10;
const MAX_MESSAGES: usize = 256;
const LONGEST_EPOCH: Duration = Duration::from_secs(10);
/// An ended communicator's engine is kept for 2 s, and this leaves time for busy cores.
const LINGERING: Duration = Duration::from_secs(10);

static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
static MESSAGES: AtomicU64 = AtomicU64::new(0);
static BYTES: AtomicU64 = AtomicU64::new(0);

#[test]
fn every_byte_is_exact_and_memory_stays_flat() {
    let program = Program::new(soak);
    let sinks = EverySink::start("fabtrace:conn_close");
    let mut job = (sinks.apply(program.job(2)))
        .env("FABTRACE_FORCE_NUM_RAILS", "2")
        .env("FABTRACE_PERFETTO_MAX_SIZE", "64M")
        .env("FABTRACE_LOG_FILTER", "conn_close")
        // These fill page by page, which must be over before memory is first measured.
        .env("FABTRACE_QUEUE_SIZE", "512K")
        .start();
    let end = Instant::now() + length();
    while Instant::now() < end && (0..2).all(|rank| job.rank(rank).status().is_none()) {
        thread::sleep(Duration::from_millis(100));
    }
    for (rank, finished) in job.succeed().iter().enumerate() {
        println!("rank {rank}:\n{}", finished.stderr);
    }
}

fn length() -> Duration {
    let seconds = env::var("SOAK_SECONDS").map_or(Ok(3), |text| text.parse());
    Duration::from_secs(seconds.expect("SOAK_SECONDS is a whole number"))
}

fn soak(rank: &Rank) {
    let epochs = (length().div_duration_f64(LONGEST_EPOCH) as u32).max(4);
    let quarter = epochs as usize / 4;
    let (net, over) = (rank.net(), AtomicBool::new(false));
    EverySink::assert_on();
    let (mut lasting, mut passing, mut usage) = (pool(), pool(), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| communicate(rank, &net, 0, &mut lasting, || over.load(Relaxed)));
        let began = Instant::now();
        for epoch in 1..=epochs {
            let is_over = || began.elapsed() >= length() * epoch / epochs;
            thread::scope(|scope| {
                scope.spawn(|| communicate(rank, &rank.net(), epoch, &mut passing, is_over));
            });
            usage.push(Usage::now());
        }
        // How many engines linger now depends on how the epochs fell in time. A leak would stay.
        let (early, since) = (Usage::floor(&usage[quarter..2 * quarter]), Instant::now());
        while Usage::now().descriptors > early.descriptors && since.elapsed() < LINGERING {
            thread::sleep(Duration::from_millis(100));
        }
        usage.push(Usage::now());
        rank.barrier("measured");
        over.store(true, Relaxed);
    });

    let [connections, messages, bytes] = [&CONNECTIONS, &MESSAGES, &BYTES].map(|n| n.load(Relaxed));
    let [early, late] = [
        &usage[quarter..2 * quarter],
        &usage[usage.len() - quarter - 1..],
    ]
    .map(Usage::floor);
    eprintln!("checked {bytes} bytes in {messages} messages on {connections} connections");
    eprintln!("second quarter: {early:?}\nlast quarter:   {late:?}");
    assert!(connections >= u64::from(epochs + 1) * SLOTS as u64);
    let slack = Usage {
        threads: 1,
        descriptors: 16,
        heap_kib: 16 << 10,
        resident_kib: 16 << 10,
    };
    late.assert_flat(early, slack);
    let is_about_drops = |warning: &String| warning.contains("dropped");
    assert!(log::warnings().iter().all(is_about_drops));
}

/// A communicator's memory, resident from the start.
fn pool() -> Vec<Memory> {
    let touched = |_| {
        let mut memory = Memory::new(MAX_SIZE).unwrap();
        memory.bytes_mut().fill(1);
        memory
    };
    (0..2 * SLOTS * WINDOW).map(touched).collect()
}

/// Keeps each slot busy with one connection after another. Receivers decide when it is over.
fn communicate(
    rank: &Rank,
    net: &Net,
    id: u32,
    pool: &mut Vec<Memory>,
    is_over: impl Fn() -> bool,
) {
    let (me, peer) = (rank.index(), 1 - rank.index());
    let slot = |receiver, index| Slot {
        name: format!("{receiver}.{}.{index}", id.min(1)),
        receives: receiver == me,
        life: u64::from(id) << 32,
        salt: (2 * index + receiver) as u64,
        stage: Stage::Between,
        moved: Instant::now(),
    };
    let mut slots =
        Vec::from_iter((0..SLOTS).flat_map(|index| [slot(me, index), slot(peer, index)]));
    let mut backoff = Backoff::default();
    while !slots.is_empty() {
        backoff.idle();
        for slot in &mut slots {
            if slot.step(rank, net, pool, &is_over) {
                slot.moved = Instant::now();
                backoff.reset();
            }
            assert!(slot.moved.elapsed() < limit(), "{} is stuck", slot.name);
        }
        slots.retain(|slot| !matches!(slot.stage, Stage::Over));
    }
    // The next epoch's offers take the place of these.
    rank.barrier(&format!("epoch.{id}"));
}

/// What a receiver publishes for each life of a slot. With no handle, there are no more.
#[derive(Serialize, Deserialize)]
struct Offer {
    life: u64,
    handle: Option<Vec<u8>>,
}

struct Slot {
    name: String,
    receives: bool,
    life: u64,
    salt: u64,
    stage: Stage,
    moved: Instant,
}

enum Stage {
    Between,
    Accepting(Listener),
    Connecting(Handle),
    Flowing(Flow),
    Over,
}

impl Slot {
    /// Moves on without waiting, and says whether it could.
    fn step(
        &mut self,
        rank: &Rank,
        net: &Net,
        pool: &mut Vec<Memory>,
        is_over: impl Fn() -> bool,
    ) -> bool {
        // The key is reused, so that the board does not grow.
        let (key, life) = (&self.name, self.life);
        let seed = life << 8 | self.salt;
        let next = match &mut self.stage {
            Stage::Between if self.receives => {
                let goes_on = life as u32 == 0 || !is_over();
                let listener = goes_on.then(|| net.listen(0).unwrap());
                let handle = listener.as_ref().map(|listener| listener.handle().into());
                rank.put(key, serde_json::to_vec(&Offer { life, handle }).unwrap());
                Some(listener.map_or(Stage::Over, Stage::Accepting))
            }
            Stage::Between => (rank.peek(key))
                .map(|offer| serde_json::from_slice::<Offer>(&offer).unwrap())
                .filter(|offer| offer.life == life)
                .map(|offer| match offer.handle {
                    Some(handle) => Stage::Connecting(handle.try_into().unwrap()),
                    None => Stage::Over,
                }),
            Stage::Accepting(listener) => (listener.accept().unwrap())
                .map(|receiver| Stage::Flowing(Flow::new(End::Receiver(receiver), seed, pool))),
            Stage::Connecting(handle) => (net.connect(0, handle).unwrap())
                .map(|sender| Stage::Flowing(Flow::new(End::Sender(sender), seed, pool))),
            Stage::Flowing(flow) if flow.is_done() => Some(Stage::Between),
            Stage::Flowing(flow) => return flow.step(),
            Stage::Over => None,
        };
        let Some(next) = next else { return false };
        if let Stage::Flowing(flow) = mem::replace(&mut self.stage, next) {
            flow.close(pool);
            self.life += 1;
        }
        true
    }
}

enum End {
    Sender(Sender),
    Receiver(Receiver),
}

#[derive(Clone, Copy)]
struct Message {
    size: usize,
    seed: u64,
}

/// One end of a connection. Both ends draw the same messages from the same seed.
struct Flow {
    end: End,
    to_come: Vec<Message>,
    free: Vec<Buffer>,
    open: VecDeque<(Request, Buffer, Message)>,
}

/// A number up to `max`, whose order of magnitude is uniform.
fn spread(random: &mut Rng, max: usize) -> usize {
    let bound = max >> random.u32(..=max.ilog2());
    random.usize(..=bound)
}

impl Flow {
    fn new(end: End, seed: u64, pool: &mut Vec<Memory>) -> Self {
        let connection: &Connection = match &end {
            End::Sender(sender) => sender,
            End::Receiver(receiver) => receiver,
        };
        let register = |memory| connection.register(memory, 0..MAX_SIZE).unwrap();
        let mut random = Rng::with_seed(seed);
        let count = spread(&mut random, MAX_MESSAGES);
        let message = |_| Message {
            size: spread(&mut random, MAX_SIZE),
            seed: random.u64(..),
        };
        Self {
            to_come: (0..count).map(message).collect(),
            free: pool.drain(..WINDOW).map(register).collect(),
            open: VecDeque::new(),
            end,
        }
    }

    fn is_done(&self) -> bool {
        self.to_come.is_empty() && self.open.is_empty()
    }

    fn step(&mut self) -> bool {
        self.post() | self.complete()
    }

    fn post(&mut self) -> bool {
        let (Some(&message), Some(buffer)) = (self.to_come.last(), self.free.last_mut()) else {
            return false;
        };
        let request = match &mut self.end {
            End::Sender(sender) => {
                pattern::fill(&mut buffer.bytes_mut()[..message.size], message.seed);
                sender.isend(buffer.part(0..message.size))
            }
            End::Receiver(receiver) => receiver.irecv(&[buffer.all()]),
        };
        let Some(request) = request.unwrap() else {
            return false;
        };
        self.to_come.pop();
        self.open
            .push_back((request, self.free.pop().unwrap(), message));
        true
    }

    fn complete(&mut self) -> bool {
        let done = self
            .open
            .pop_front_if(|(request, ..)| request.test().unwrap());
        let Some((request, mut buffer, Message { size, seed })) = done else {
            return false;
        };
        assert_eq!(request.size(0), size);
        if let End::Receiver(_) = self.end {
            pattern::check(&buffer.bytes()[..size], seed);
            MESSAGES.fetch_add(1, Relaxed);
            BYTES.fetch_add(size as u64, Relaxed);
        }
        self.free.push(buffer);
        true
    }

    fn close(self, pool: &mut Vec<Memory>) {
        pool.extend(
            self.free
                .into_iter()
                .flat_map(|buffer| buffer.deregister().unwrap()),
        );
        match self.end {
            End::Sender(sender) => sender.close().unwrap(),
            End::Receiver(receiver) => {
                receiver.close().unwrap();
                CONNECTIONS.fetch_add(1, Relaxed);
            }
        }
    }
}
