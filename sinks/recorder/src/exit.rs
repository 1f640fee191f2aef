//! Tells the end of the process from the sink being switched off.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

static EXITING: AtomicBool = AtomicBool::new(false);

/// Says that the process is exiting. Call it before work is wound up and sinks are stopped, so
/// that the file keeps what was open.
pub fn begin_exit() {
    EXITING.store(true, SeqCst);
}

pub(crate) fn has_begun() -> bool {
    EXITING.load(SeqCst)
}
