//! Forwards `tracing` to NCCL's logger, so that `NCCL_DEBUG` and `NCCL_DEBUG_FILE` apply.

use std::ffi::{CString, c_int};
use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::sync::{Mutex, Once, PoisonError, RwLock};
use std::time::{Duration, Instant};

use nccl_abi::{LogLevel, Logger, subsystem};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// For how long after an error the application may still be about to ask NCCL for it.
const ERROR_IS_NEWS_FOR: Duration = Duration::from_secs(10);

static LOGGER: RwLock<Option<Logger>> = RwLock::new(None);
static LAST_ERROR: Mutex<Option<(Instant, String)>> = Mutex::new(None);

/// Sends later lines to `logger`, if NCCL gave one.
pub(super) fn forward_to(logger: Option<Logger>) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let subscriber = tracing_subscriber::registry()
            .with(LevelFilter::DEBUG)
            .with(ToNccl);
        // The library has its own copy of `tracing`. Only a program that links it in can have set
        // a subscriber, which then gets the lines.
        let _ = tracing::subscriber::set_global_default(subscriber);
    });
    if logger.is_some() {
        *LOGGER.write().unwrap_or_else(PoisonError::into_inner) = logger;
    }
}

/// Stops calling NCCL's logger. Warnings go to standard error until there is one again.
pub(super) fn forget() {
    *LOGGER.write().unwrap_or_else(PoisonError::into_inner) = None;
}

/// `ncclGetLastError` gives the last warning, whatever it was about, and PyTorch shows that as the
/// cause. So a warning that follows an error repeats it.
fn keep_error_last(level: Level, line: &mut String) {
    // A forked child may find it locked for good.
    let Ok(mut last) = LAST_ERROR.try_lock() else {
        return;
    };
    match (level, &*last) {
        (Level::ERROR, _) => *last = Some((Instant::now(), line.clone())),
        (Level::WARN, Some((at, error))) if at.elapsed() < ERROR_IS_NEWS_FOR => {
            let _ = write!(line, " (after this error:{error})");
        }
        _ => {}
    }
}

struct ToNccl;

impl<S: Subscriber> Layer<S> for ToNccl {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let metadata = event.metadata();
        keep_error_last(*metadata.level(), &mut line);
        line.insert_str(0, "NET/fabtrace:");
        let (level, subsystems) = match *metadata.level() {
            Level::ERROR | Level::WARN => (LogLevel::WARN, subsystem::ALL),
            Level::INFO => (LogLevel::INFO, subsystem::INIT | subsystem::NET),
            _ => (LogLevel::TRACE, subsystem::NET),
        };
        // Held during the call, so that `forget` returns only once no call is under way.
        let logger = LOGGER.read().unwrap_or_else(PoisonError::into_inner);
        let Some(logger) = *logger else {
            if level == LogLevel::WARN {
                let _ = writeln!(io::stderr(), "{line}");
            }
            return;
        };
        let text = |text: &str| CString::new(text.replace('\0', "\\0")).unwrap_or_default();
        let (file, line) = (text(metadata.file().unwrap_or_default()), text(&line));
        let number = metadata.line().unwrap_or(0) as c_int;
        // SAFETY: NCCL's logger stays valid until its last `finalize`. The format takes one string.
        unsafe {
            logger(
                level,
                subsystems,
                file.as_ptr(),
                number,
                c"%s".as_ptr(),
                line.as_ptr(),
            )
        };
    }
}
