//! One direction of a trial, through the plugin's tables.
//!
//! The sender connects, and sends a small greeting with its own handle. The receiver connects back
//! over the same link, and asks for one large message after another. It times each from its request
//! to the last byte. So no buffer on the way can make a path seem fast, busy CPUs can only make it
//! seem slow, and the best time is the truest.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{hint, thread};

use fabtrace_driver::{self as driver, Buffer, Handle, Listener, Net, Part, Receiver, Sender};

use super::{door, quote};
use crate::rounds::{Cause, Failure};

/// The greeting, which fits any MTU: a handle, and then the pattern.
const GREETING: usize = 2 * size_of::<Handle>();
/// The first large message exceeds any Ethernet frame, and the later ones grow up to the second.
const LARGE: [usize; 2] = [64 << 10, 8 << 20];
/// Timing ends after the most messages, or after the fewest once the time is up.
const MESSAGES: [usize; 2] = [3, 12];
const TIMING: Duration = Duration::from_millis(250);
/// Messages grow until they take this long, so that a wait for a CPU is a small part of one.
const LONG_ENOUGH: Duration = Duration::from_millis(50);
/// How long a wait polls without a pause, and its longest pause afterwards.
const SPIN: Duration = Duration::from_micros(300);
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Payloads repeat this. Its length is prime, so that a misplaced piece shows, and it has no zero.
static PATTERN: LazyLock<[u8; 4093]> = LazyLock::new(|| {
    std::array::from_fn(|at| (((at * at) as u32).wrapping_mul(0x9E37_79B1) >> 24).max(1) as u8)
});

/// A side that listens, and has no partner yet.
#[derive(Debug)]
pub(super) struct End {
    net: Net,
    device: c_int,
    listener: Listener,
}

impl End {
    pub(super) fn open(net: Net, device: c_int) -> driver::Result<Self> {
        Ok(Self {
            listener: net.listen(device)?,
            net,
            device,
        })
    }

    pub(super) fn handle(&self) -> Handle {
        self.listener.handle()
    }

    /// Becomes the sender. If that fails, a knock on the partner's `door` finds the cause.
    pub(super) fn dial(
        mut self,
        mut partner: Handle,
        door: Option<SocketAddr>,
        deadline: Instant,
    ) -> Result<Exchange, Failure> {
        let connected = wait(deadline, || self.net.connect(self.device, &mut partner));
        let mut sender =
            connected.map_err(|stop| stop.because(door.map_or(Cause::Unknown, door::knock)))?;

        let mut greeting = buffer(&sender, GREETING)?;
        let (handle, rest) = greeting.bytes_mut().split_at_mut(size_of::<Handle>());
        handle.copy_from_slice(&self.handle());
        fill(rest);
        let mut outbox = buffer(&sender, LARGE[1])?;
        fill(outbox.bytes_mut());

        let receiver = send(&mut sender, greeting.all(), deadline)
            .and_then(|()| wait(deadline, || self.listener.accept()))
            .map_err(|stop| stop.because(Cause::Unknown))?;
        Ok(Exchange {
            inbox: buffer(&receiver, size_of::<u64>())?,
            outbox,
            sender,
            receiver,
            deadline,
        })
    }

    /// Becomes the receiver.
    pub(super) fn answer(mut self, deadline: Instant) -> Result<Exchange, Failure> {
        let accepted = wait(deadline, || self.listener.accept());
        let mut receiver = accepted.map_err(|stop| stop.because(Cause::Unknown))?;

        let mut greeting = buffer(&receiver, GREETING)?;
        let size = receive(&mut receiver, greeting.all(), deadline);
        let size = size.map_err(|stop| stop.because(Cause::Fabric))?;
        let mut partner: Handle = match greeting.bytes().split_first_chunk() {
            Some((handle, rest)) if size == GREETING && is_filled(rest) => *handle,
            _ => return Err(corrupt()),
        };

        let connected = wait(deadline, || self.net.connect(self.device, &mut partner));
        let sender = connected.map_err(|stop| stop.because(Cause::Fabric))?;
        Ok(Exchange {
            inbox: buffer(&receiver, LARGE[1])?,
            outbox: buffer(&sender, size_of::<u64>())?,
            sender,
            receiver,
            deadline,
        })
    }
}

/// A connection each way. Requests for so many bytes go one way, and the bytes the other.
#[derive(Debug)]
pub(super) struct Exchange {
    inbox: Buffer,
    outbox: Buffer,
    sender: Sender,
    receiver: Receiver,
    deadline: Instant,
}

impl Exchange {
    /// As the sender, sends what is asked for until that is nothing.
    pub(super) fn serve(&mut self) -> Result<(), Failure> {
        let stopped = |stop: Stop| stop.because(Cause::Unknown);
        loop {
            receive(&mut self.receiver, self.inbox.all(), self.deadline).map_err(stopped)?;
            let size = self.inbox.bytes().try_into().map(u64::from_le_bytes);
            let part = match size.map(usize::try_from) {
                Ok(Ok(0)) => return Ok(()),
                Ok(Ok(size)) if size <= self.outbox.size() => self.outbox.part(0..size),
                _ => return Err(corrupt()),
            };
            send(&mut self.sender, part, self.deadline).map_err(stopped)?;
        }
    }

    /// As the receiver, gives the best speed of several checked messages, in bytes a second.
    pub(super) fn measure(&mut self) -> Result<u64, Failure> {
        let ([fewest, most], [mut size, largest]) = (MESSAGES, LARGE);
        let (began, mut best) = (Instant::now(), 0);
        for count in 1..=most {
            let cause = match count {
                1 => Cause::OnlySmall,
                _ => Cause::Stopped,
            };
            let took = self.fetch(size, cause)?;
            best = best.max((size as f64 / took.as_secs_f64()) as u64);
            // A path that is merely slow must not run into the deadline.
            let is_short_of_time = Instant::now() + TIMING + 3 * took > self.deadline;
            if is_short_of_time || (count >= fewest && began.elapsed() > TIMING) {
                break;
            }
            let growth = match took {
                _ if took < LONG_ENOUGH / 4 => 4,
                _ if took < LONG_ENOUGH => 2,
                _ => 1,
            };
            size = largest.min(size * growth);
        }
        // If this is lost, the sender only waits a little longer.
        let _ = self.request(0);
        Ok(best)
    }

    /// Gets and checks one message, and gives the time that it took. `cause` is for if it does not come.
    fn fetch(&mut self, size: usize, cause: Cause) -> Result<Duration, Failure> {
        self.inbox.bytes_mut()[..size].fill(0);
        let began = Instant::now();
        let received = (self.request(size))
            .and_then(|()| receive(&mut self.receiver, self.inbox.part(0..size), self.deadline))
            .map_err(|stop| stop.because(cause))?;
        let took = began.elapsed();
        let is_intact = received == size && is_filled(&self.inbox.bytes()[..size]);
        is_intact.then_some(took).ok_or_else(corrupt)
    }

    fn request(&mut self, size: usize) -> Result<(), Stop> {
        (self.outbox.bytes_mut()).copy_from_slice(&(size as u64).to_le_bytes());
        send(&mut self.sender, self.outbox.all(), self.deadline)
    }
}

/// A wait that ended with the plugin's error, or with none at the deadline.
struct Stop(Option<String>);

impl Stop {
    fn because(self, cause: Cause) -> Failure {
        let quote = self.0;
        Failure { cause, quote }
    }
}

fn corrupt() -> Failure {
    Stop(None).because(Cause::Corrupt)
}

fn buffer(connection: &driver::Connection, size: usize) -> Result<Buffer, Failure> {
    (connection.buffer(size)).map_err(|error| Stop(Some(quote(&error))).because(Cause::Resources))
}

fn fill(bytes: &mut [u8]) {
    for piece in bytes.chunks_mut(PATTERN.len()) {
        piece.copy_from_slice(&PATTERN[..piece.len()]);
    }
}

fn is_filled(bytes: &[u8]) -> bool {
    (bytes.chunks(PATTERN.len())).all(|piece| PATTERN.starts_with(piece))
}

fn send(sender: &mut Sender, part: Part<'_>, deadline: Instant) -> Result<(), Stop> {
    let mut request = wait(deadline, || sender.isend(part))?;
    wait(deadline, || Ok(request.test()?.then_some(())))
}

/// Gives the size of the message.
fn receive(receiver: &mut Receiver, part: Part<'_>, deadline: Instant) -> Result<usize, Stop> {
    let mut request = wait(deadline, || receiver.irecv(&[part]))?;
    wait(deadline, || Ok(request.test()?.then(|| request.size(0))))
}

/// Repeats `attempt` until it gives a value. Its naps are a small part of the time so far, and it
/// never yields as [`driver::poll`] does, which on a busy CPU gives whole time slices away.
fn wait<T>(
    deadline: Instant,
    mut attempt: impl FnMut() -> driver::Result<Option<T>>,
) -> Result<T, Stop> {
    let began = Instant::now();
    loop {
        let now = Instant::now();
        if let Some(value) = attempt().map_err(|error| Stop(Some(quote(&error))))? {
            return Ok(value);
        }
        match now - began {
            _ if now >= deadline => return Err(Stop(None)),
            waited if waited < SPIN => hint::spin_loop(),
            waited => thread::sleep(LONGEST_NAP.min(waited / 32)),
        }
    }
}
