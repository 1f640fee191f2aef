//! What plugins have written to NCCL's logger in this process.
//!
//! The latest lines are kept. As under NCCL, `NCCL_DEBUG=WARN`, `INFO` or `TRACE` also prints them,
//! though here to stderr.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CStr, c_char};
use std::io::{self, Write};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use nccl_abi::{LogLevel, Logger};

const KEPT_LINES: usize = 1024;

static LINES: Mutex<VecDeque<Line>> = Mutex::new(VecDeque::new());

thread_local! {
    static LAST_WARNING: RefCell<Option<String>> = const { RefCell::new(None) };
}

static PRINTED_UP_TO: LazyLock<Option<LogLevel>> =
    LazyLock::new(
        || match std::env::var("NCCL_DEBUG").ok()?.to_uppercase().as_str() {
            "WARN" => Some(LogLevel::WARN),
            "INFO" => Some(LogLevel::INFO),
            "TRACE" => Some(LogLevel::TRACE),
            _ => None,
        },
    );

/// One call of the logger.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Line {
    /// How much it matters.
    pub level: LogLevel,
    /// The formatted message.
    pub text: String,
}

/// The latest lines, oldest first.
pub fn lines() -> Vec<Line> {
    kept().iter().cloned().collect()
}

/// The warnings among [`lines`].
pub fn warnings() -> Vec<String> {
    let lines = kept();
    let warnings = lines.iter().filter(|line| line.level == LogLevel::WARN);
    warnings.map(|line| line.text.clone()).collect()
}

/// The last warning that was logged on this thread. Where several threads fail at once, it is the
/// one that belongs to this thread's error.
pub fn last_warning_of_this_thread() -> Option<String> {
    LAST_WARNING.with_borrow(Clone::clone)
}

/// Forgets all of [`lines`].
pub fn clear() {
    kept().clear();
}

/// The logger to give to a plugin's `init`.
pub fn logger() -> Logger {
    unsafe extern "C" {
        safe fn fabtrace_driver_logger(to: unsafe extern "C" fn(LogLevel, *const c_char))
        -> Logger;
    }
    fabtrace_driver_logger(keep)
}

fn kept() -> MutexGuard<'static, VecDeque<Line>> {
    LINES.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn keep(level: LogLevel, text: *const c_char) {
    // SAFETY: log.c passes its terminated buffer.
    let text = unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned();
    if PRINTED_UP_TO.is_some_and(|limit| level.0 <= limit.0) {
        let label = if level == LogLevel::WARN {
            "WARN"
        } else {
            "INFO"
        };
        let line = format!("[{}] NCCL {label} {text}\n", std::process::id());
        let _ = io::stderr().write_all(line.as_bytes());
    }
    if level == LogLevel::WARN {
        // A plugin may log while its thread is ending.
        let _ = LAST_WARNING.try_with(|last| last.replace(Some(text.clone())));
    }
    let mut lines = kept();
    if lines.len() == KEPT_LINES {
        lines.pop_front();
    }
    lines.push_back(Line { level, text });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_as_printf_does() {
        let (file, format) = (c"plugin.c".as_ptr(), c"%s of %d".as_ptr());
        // SAFETY: the arguments match the format.
        unsafe { logger()(LogLevel::WARN, 0, file, 1, format, c"100%s".as_ptr(), 7) };
        assert!(warnings().contains(&"100%s of 7".to_owned()));
    }
}
