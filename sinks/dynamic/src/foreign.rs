//! A library's table of functions, as a [`Sink`].

use std::ffi::{CStr, c_void};
use std::ptr;

use fabtrace_dispatch::StartError;
use fabtrace_sink::abi::{Failure, Open, RawRecord, Table};
use fabtrace_sink::{Interest, Kind, Record, Sink};

pub(crate) struct Foreign {
    name: String,
    table: Table,
    /// What `open` gave, until it is closed.
    state: Option<*mut c_void>,
    interest: Interest,
}

// SAFETY: the interface promises a library only that its calls do not overlap.
unsafe impl Send for Foreign {}

impl Foreign {
    pub(crate) fn open(name: String, table: Table) -> Result<Self, StartError> {
        let mut state = ptr::null_mut();
        // SAFETY: the call is as the header describes it.
        let open = |open: Open| unsafe { text(open(&mut state)) };
        if let Some(why) = table.open.and_then(open) {
            let cause = format!("{name} did not open: {why}");
            let remedy = "mend that, or take it out of FABTRACE_SINKS";
            return Err(StartError::new(cause, remedy));
        }
        // SAFETY: `open` succeeded and gave this state.
        let wants = |&kind: &Kind| table.wants.is_none_or(|f| unsafe { f(state, kind as u32) });
        let kinds = Vec::from_iter(Kind::ALL.iter().copied().filter(wants));
        Ok(Self {
            name,
            table,
            state: Some(state),
            interest: Interest::of(&kinds),
        })
    }

    fn check(&mut self, failure: Option<String>) {
        if let Some(why) = failure {
            tracing::warn!("the {} sink is off, and traffic runs on: {why}", self.name);
            self.close();
        }
    }

    fn close(&mut self) {
        if let (Some(close), Some(state)) = (self.table.close, self.state.take()) {
            // SAFETY: the state was open, and is not used again.
            unsafe { close(state) };
        }
    }
}

impl Sink for Foreign {
    fn interest(&self) -> Interest {
        self.interest
    }

    fn record(&mut self, record: &Record) {
        if let (Some(take), Some(state)) = (self.table.record, self.state) {
            // SAFETY: the state is open, and `&mut self` keeps calls from overlapping.
            self.check(unsafe { text(take(state, &RawRecord::new(record))) });
        }
    }

    fn flush(&mut self) {
        if let (Some(flush), Some(state)) = (self.table.flush, self.state) {
            // SAFETY: as in `record`.
            self.check(unsafe { text(flush(state)) });
        }
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        self.close();
    }
}

/// # Safety
///
/// `failure` is null or a C string.
unsafe fn text(failure: Failure) -> Option<String> {
    // SAFETY: the caller's promise.
    let text = (!failure.is_null()).then(|| unsafe { CStr::from_ptr(failure) })?;
    Some(text.to_string_lossy().into_owned())
}
