//! Threads whose crash or hang costs only their own work.
//!
//! They read memory that changes under them, and call the GPU's driver when it is at its worst. If
//! `fabtrace run` died of that, the job would die with it. A process of their own would not do, since
//! many kernels let only a rank's ancestors read its memory.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{panic, ptr};

use libc::c_int;

const FAULTS: [c_int; 5] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGABRT,
];
/// How soon one who waits for a thread sees that it has crashed.
const NOTICE: Duration = Duration::from_millis(50);

thread_local! {
    /// Where a contained thread says that it has crashed. The thread holds the flag while it runs.
    static CRASHED: Cell<*const AtomicBool> = const { Cell::new(ptr::null()) };
}

/// A thread that gives results of type `T` as it goes.
#[derive(Debug)]
pub struct Contained<T> {
    results: Receiver<T>,
    crashed: Arc<AtomicBool>,
}

impl<T: Send + 'static> Contained<T> {
    /// Runs `body`, with a function that takes its results. If no thread can start, there are none.
    pub fn start(name: &str, body: impl FnOnce(&dyn Fn(T)) + Send + 'static) -> Self {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(install);
        let (sender, results) = mpsc::channel();
        let crashed = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&crashed);
        let _ = fabtrace_guest::spawn(name, move || {
            CRASHED.set(Arc::as_ptr(&flag));
            let run = || body(&|result| drop(sender.send(result)));
            let _ = panic::catch_unwind(panic::AssertUnwindSafe(run));
            CRASHED.set(ptr::null());
        });
        Self { results, crashed }
    }

    /// The next result, unless the thread ends or crashes first, or `deadline` passes.
    pub fn next_before(&self, deadline: Instant) -> Option<T> {
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            match self.results.recv_timeout(left.min(NOTICE)) {
                Err(RecvTimeoutError::Timeout) if left > NOTICE && !self.crashed.load(Relaxed) => {}
                result => return result.ok(),
            }
        }
    }

    /// Whether the thread has returned, panicked or crashed, or never began.
    pub fn has_ended(&self) -> bool {
        self.crashed.load(Relaxed) || Arc::strong_count(&self.crashed) == 1
    }

    /// The last result that the thread gives within `limit`.
    pub(crate) fn last_within(&self, limit: Duration) -> Option<T> {
        let deadline = Instant::now() + limit;
        std::iter::from_fn(|| self.next_before(deadline)).last()
    }
}

#[expect(unsafe_code)]
fn install() {
    // A panic there is a stack that could not be read, and no news for the job's log.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if CRASHED.get().is_null() {
            report(panic);
        }
    }));
    for fault in FAULTS {
        // SAFETY: zeroes are a valid action with an empty mask, and the handler is signal-safe.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_fault as *const () as usize;
            action.sa_flags = libc::SA_ONSTACK;
            libc::sigaction(fault, &action, ptr::null_mut());
        }
    }
}

/// Puts a contained thread to sleep for good. Any other thread ends the process, as is usual.
#[expect(unsafe_code)]
extern "C" fn on_fault(fault: c_int) {
    // SAFETY: the pointer is null, or this thread holds the flag. All three calls are signal-safe.
    unsafe {
        let Some(crashed) = CRASHED.get().as_ref() else {
            libc::signal(fault, libc::SIG_DFL);
            libc::raise(fault);
            return;
        };
        crashed.store(true, Relaxed);
        loop {
            libc::pause();
        }
    }
}
