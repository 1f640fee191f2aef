//! The C interface of a sink library, as `include/fabtrace_sink.h` declares it, and the glue that
//! puts a Rust [`Sink`] behind it.

use std::error::Error;
use std::ffi::{CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use crate::{Event, Interest, Kind, Record, Sink};

/// Exports a [`Sink`] from a `cdylib`, whose path can then be put in `FABTRACE_SINKS`.
///
/// The expression makes the sink, each time it is switched on. It may use `?`: the error is then
/// shown in a warning, and the job runs on without the sink.
///
/// ```
/// use std::fs::File;
/// use std::io::Write;
///
/// use fabtrace_sink::{Record, Sink};
///
/// struct Dump(File);
///
/// impl Sink for Dump {
///     fn record(&mut self, record: &Record) {
///         let _ = writeln!(self.0, "{record:?}");
///     }
/// }
///
/// fabtrace_sink::export_sink!(Dump(File::create(format!("{}.txt", std::process::id()))?));
/// ```
#[macro_export]
macro_rules! export_sink {
    ($sink:expr $(,)?) => {
        const _: () = {
            unsafe extern "C" fn fabtrace_open(
                state: &mut *mut ::std::ffi::c_void,
            ) -> $crate::abi::Failure {
                $crate::abi::open(state, || ::std::result::Result::Ok($sink))
            }

            #[unsafe(export_name = "fabtrace_sink")]
            static TABLE: $crate::abi::Table = $crate::abi::Table::new(fabtrace_open);
        };
    };
}

/// The version of the interface. New events and fields do not change it.
pub const VERSION: u32 = 1;

/// The room for an event's fields. It is part of the interface, and has space to grow into.
pub const FIELD_WORDS: usize = 64;

const _: () = assert!(Event::MAX_WORDS <= FIELD_WORDS);

/// Null, or a C string that says why a call failed.
pub type Failure = *const c_char;

/// The function that makes a sink's state.
pub type Open = unsafe extern "C" fn(state: &mut *mut c_void) -> Failure;

/// `struct fabtrace_record`.
#[derive(Debug)]
#[repr(C)]
pub struct RawRecord {
    time_ns: u64,
    source: u32,
    kind: u32,
    /// Zero beyond the event's fields, where a sink built for a later release looks for more.
    words: [u64; FIELD_WORDS],
}

impl RawRecord {
    /// The C form of `record`.
    #[cfg(feature = "exhaustive")]
    pub fn new(record: &Record) -> Self {
        let mut words = [0; FIELD_WORDS];
        record.event.encode(&mut words);
        Self {
            time_ns: record.time_ns,
            source: record.source,
            kind: record.event.kind() as u32,
            words,
        }
    }
}

/// `struct fabtrace_sink`. The header gives the contract of each function.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Table {
    /// It comes first in every version.
    pub version: u32,
    /// Makes the state that the others are given.
    pub open: Option<Open>,
    /// Whether to deliver this kind.
    pub wants: Option<unsafe extern "C" fn(state: *mut c_void, kind: u32) -> bool>,
    /// Takes one record.
    pub record: Option<unsafe extern "C" fn(state: *mut c_void, record: &RawRecord) -> Failure>,
    /// Makes what was recorded visible.
    pub flush: Option<unsafe extern "C" fn(state: *mut c_void) -> Failure>,
    /// Frees the state.
    pub close: Option<unsafe extern "C" fn(state: *mut c_void)>,
}

impl Table {
    /// The table of a Rust sink. Its `open` must leave the state to [`open`].
    pub const fn new(open: Open) -> Self {
        Self {
            version: VERSION,
            open: Some(open),
            wants: Some(wants),
            record: Some(record),
            flush: Some(flush),
            close: Some(close),
        }
    }
}

struct State {
    interest: Interest,
    sink: Box<dyn Sink>,
}

/// Makes a Rust sink and stores it in `state`.
pub fn open<S: Sink>(state: &mut *mut c_void, make: fn() -> Result<S, Box<dyn Error>>) -> Failure {
    guard(|| {
        let sink = Box::new(make()?);
        let interest = sink.interest();
        *state = Box::into_raw(Box::new(State { interest, sink })).cast();
        Ok(())
    })
}

unsafe extern "C" fn wants(state: *mut c_void, kind: u32) -> bool {
    // SAFETY: `open` made the state, and calls on one state never overlap.
    let state = unsafe { &*state.cast::<State>() };
    Kind::from_number(kind.into()).is_some_and(|kind| state.interest.contains(kind))
}

unsafe extern "C" fn record(state: *mut c_void, raw: &RawRecord) -> Failure {
    // SAFETY: as in `wants`.
    let state = unsafe { &mut *state.cast::<State>() };
    guard(|| {
        if let Some(kind) = Kind::from_number(raw.kind.into()) {
            let event = Event::decode(kind, &raw.words);
            state
                .sink
                .record(&Record::new(raw.time_ns, raw.source, event));
        }
        Ok(())
    })
}

unsafe extern "C" fn flush(state: *mut c_void) -> Failure {
    // SAFETY: as in `wants`.
    let state = unsafe { &mut *state.cast::<State>() };
    guard(|| {
        state.sink.flush();
        Ok(())
    })
}

unsafe extern "C" fn close(state: *mut c_void) {
    // SAFETY: `open` made the state, and this is the last call on it.
    let state = unsafe { Box::from_raw(state.cast::<State>()) };
    let _ = catch_unwind(AssertUnwindSafe(|| drop(state)));
}

/// Turns an error or a panic into a failure. Its text is leaked, which happens once: a failure
/// ends the sink.
fn guard(body: impl FnOnce() -> Result<(), Box<dyn Error>>) -> Failure {
    let spelled = || body().map_err(|error| error.to_string());
    let why = match catch_unwind(AssertUnwindSafe(spelled)) {
        Ok(Ok(())) => return ptr::null(),
        Ok(Err(why)) => why,
        Err(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            match formatted.or(panic.downcast_ref::<&str>().copied()) {
                Some(message) => format!("it panicked: {message}"),
                None => "it panicked".to_owned(),
            }
        }
    };
    CString::new(why.replace('\0', " "))
        .unwrap_or_default()
        .into_raw()
}
