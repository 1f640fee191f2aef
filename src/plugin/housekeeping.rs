//! The thread that keeps time, and what happens at exit.

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use fabtrace_guest::{fork, lock};
use rustix::thread::{Pid, gettid};

use super::{engines, session};

const PERIOD: Duration = Duration::from_millis(25);
/// The most that fabtrace delays an exit.
const EXIT_LIMIT: Duration = Duration::from_secs(12);

static EXITING_THREAD: OnceLock<Pid> = OnceLock::new();
/// The thread that winds the plugin down, once it has been started.
static WINDER: OnceLock<Thread> = OnceLock::new();
static IS_WOUND_DOWN: AtomicBool = AtomicBool::new(false);

/// Starts the thread, which lasts as long as the process. Call it once.
pub(super) fn start() {
    let started = fabtrace_guest::spawn("fabtrace-tick", || {
        while !fabtrace_guest::exiting() {
            thread::sleep(PERIOD);
            // A panic costs the engine that it came from, which the next round drops.
            let _ = catch_unwind(engines::tick_all);
            let _ = catch_unwind(session::tick);
        }
    });
    if let Err(error) = started {
        tracing::warn!(
            "cannot start a thread, so dead peers and stalls will go unnoticed: {error}"
        );
    }
}

/// Has the plugin wind down when the process exits. Handlers run newest first, so each library
/// that must outlast the plugin is followed by a call of this.
pub(super) fn run_at_exit() {
    start_winder();
    // SAFETY: the handler does not unwind, and the library is never unloaded.
    unsafe { libc::atexit(at_exit) };
}

pub(super) fn is_exiting_thread() -> bool {
    EXITING_THREAD.get() == Some(&gettid())
}

/// Starts the thread, unless an earlier call has.
fn start_winder() {
    static STARTING: Mutex<()> = Mutex::new(());
    let _alone = lock(&STARTING);
    if WINDER.get().is_some() {
        return;
    }
    let started = fabtrace_guest::spawn("fabtrace-exit", || {
        while !fabtrace_guest::exiting() {
            thread::park();
        }
        let _ = catch_unwind(engines::exit);
        let _ = catch_unwind(session::exit);
        IS_WOUND_DOWN.store(true, SeqCst);
    });
    match started {
        Ok(winder) => _ = WINDER.set(winder.thread().clone()),
        Err(error) => tracing::warn!(
            "cannot start a thread, so an exit may cut traces short, or crash if traffic is still \
             flowing: {error}"
        ),
    }
}

/// `exit` may have been called from a signal handler, on a thread that holds one of our locks or
/// the allocator's. So this neither locks nor allocates: it wakes a thread that is already there,
/// and waits for only so long.
extern "C" fn at_exit() {
    if fork::in_child() || EXITING_THREAD.set(gettid()).is_err() {
        return;
    }
    fabtrace_guest::begin_exit();
    if let Some(winder) = WINDER.get() {
        winder.unpark();
        engines::retry_for(EXIT_LIMIT, || IS_WOUND_DOWN.load(SeqCst));
    }
}
