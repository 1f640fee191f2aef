//! Lets a sink that is being stopped tell the end of the process from being switched off.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

static EXITING: AtomicBool = AtomicBool::new(false);

/// Notes that the process has called `exit`.
pub fn begin_exit() {
    EXITING.store(true, SeqCst);
}

/// Whether the process has called `exit`.
pub fn exiting() -> bool {
    EXITING.load(SeqCst)
}
