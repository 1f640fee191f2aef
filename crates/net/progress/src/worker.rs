//! The thread that drives a rail, and how the caller shares the rail with it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fabtrace_fabric::{Completion, Error, Fabric, Refusal};

use crate::rail::{Order, Queues, Rail};

/// How long a thread spins with nothing beginning or ending, before it parks.
const SPIN_FOR: Duration = Duration::from_millis(1);
/// A thread's panic becomes the caller's, which costs the engine and fails its requests.
const PANICKED: &str = "a progress thread panicked";

/// The flags are hints and order no data: the lock and the queues do that.
#[repr(align(128))]
struct Shared {
    rail: Mutex<Rail>,
    /// The thread has driven the rail since the caller last looked, and will again.
    driven: AtomicBool,
    /// The caller waits for the lock, which a spinning thread would otherwise always win.
    wanted: AtomicBool,
    dismissed: AtomicBool,
}

impl Shared {
    fn work(&self) {
        loop {
            self.driven.store(false, Relaxed);
            // A wake that came while it spun ends this at once, and so buys one more spell.
            thread::park();
            let mut active = Instant::now();
            loop {
                match self.turn() {
                    Some(true) => active = Instant::now(),
                    Some(false) if active.elapsed() >= SPIN_FOR => break,
                    Some(false) => thread::yield_now(),
                    None => return,
                }
            }
        }
    }

    /// Whether anything began or ended; or nothing, if the thread is to end.
    fn turn(&self) -> Option<bool> {
        if self.wanted.load(Relaxed) {
            return Some(false);
        }
        let mut rail = self.rail.lock().ok()?;
        // Checked under the lock: once an exiting caller has held it, no turn is left to come.
        if self.dismissed.load(Relaxed) || fabtrace_guest::exiting() {
            return None;
        }
        let moved = rail.turn();
        self.driven.store(true, Relaxed);
        Some(moved)
    }
}

/// The caller's side of a rail that has a thread. Dropping it joins the thread.
pub(crate) struct Worker {
    shared: Arc<Shared>,
    queues: Queues,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub(crate) fn start(fabric: Box<dyn Fabric>, index: u8) -> Result<Self, Error> {
        let (rail, queues) = Rail::new(fabric, index);
        let shared = Arc::new(Shared {
            rail: Mutex::new(rail),
            driven: AtomicBool::new(false),
            wanted: AtomicBool::new(false),
            dismissed: AtomicBool::new(false),
        });
        let theirs = Arc::clone(&shared);
        let thread = fabtrace_guest::spawn(&format!("fabtrace-rail{index}"), move || theirs.work())
            .map_err(|error| Error::new("starting a progress thread", error))?;
        Ok(Self {
            shared,
            queues,
            thread: Some(thread),
        })
    }

    /// Has the thread spin for a while. This is a system call only if it is parked.
    #[inline]
    pub(crate) fn wake(&self) {
        if let Some(thread) = &self.thread {
            thread.thread().unpark();
        }
    }

    /// Takes the rail, after at most one more turn of the thread.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Rail> {
        self.shared.wanted.store(true, Relaxed);
        let rail = self.shared.rail.lock();
        self.shared.wanted.store(false, Relaxed);
        rail.expect(PANICKED)
    }

    #[inline]
    pub(crate) fn post(&mut self, order: Order) -> Result<(), Refusal> {
        let pushed = self.queues.orders.push(order);
        self.wake();
        pushed.map_err(|_| Refusal::Busy)
    }

    /// Appends the completions that are in the queue.
    #[inline]
    pub(crate) fn collect(&mut self, out: &mut Vec<Completion>) {
        let queue = &mut self.queues.completions;
        if !queue.is_empty() {
            out.extend(queue.read_chunk(queue.slots()).into_iter().flatten());
        }
    }

    /// Takes a turn if the thread has had none since the last call, be it parked or kept off the
    /// CPU, and wakes it if there proves to be work.
    pub(crate) fn stand_in(&self) {
        if self.shared.driven.swap(false, Relaxed) {
            return;
        }
        let moved = match self.shared.rail.try_lock() {
            Ok(mut rail) => rail.turn(),
            Err(TryLockError::WouldBlock) => false,
            Err(TryLockError::Poisoned(_)) => panic!("{PANICKED}"),
        };
        if moved {
            self.wake();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.dismissed.store(true, Relaxed);
        self.wake();
        // The panic hook has reported any panic, and nobody is left to be failed by it.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
