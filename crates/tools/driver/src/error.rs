//! What can go wrong.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use nccl_abi::NcclResult;

use crate::log;

/// The result of driving a plugin.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a plugin could not be driven.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The library did not load.
    #[error("cannot load {}", path.display())]
    Load {
        /// The library.
        path: PathBuf,
        /// What the loader said.
        source: libloading::Error,
    },
    /// The library lacks the table.
    #[error("{} does not export {symbol}", path.display())]
    NoTable {
        /// The library.
        path: PathBuf,
        /// What was looked for.
        symbol: String,
    },
    /// The table's entry is null, or its version has none.
    #[error("the plugin has no {0}")]
    NoEntry(&'static str),
    /// A call returned an error.
    #[error("{call} returned {code}{}", warning.as_ref().map(|text| format!(": {text}")).unwrap_or_default())]
    Call {
        /// The entry, as NCCL's header spells it.
        call: &'static str,
        /// What it returned.
        code: NcclResult,
        /// The last warning in the log, which is what NCCL shows beside an error.
        warning: Option<String>,
    },
    /// A size does not fit the `int` of an old ABI version.
    #[error("{0} bytes are too many for this ABI version")]
    TooLarge(usize),
    /// A buffer could not be allocated.
    #[error("cannot allocate {0} bytes")]
    Allocate(usize, #[source] io::Error),
    /// Something did not happen in time.
    #[error("waited {after:?} for {what}")]
    TimedOut {
        /// What was awaited.
        what: &'static str,
        /// For how long.
        after: Duration,
    },
    /// Something did not happen, however often the plugin was called.
    #[error("called the plugin in vain for {0}")]
    Stuck(&'static str),
}

impl Error {
    /// The plugin's result code, if this is a call that failed.
    pub fn code(&self) -> Option<NcclResult> {
        match self {
            Self::Call { code, .. } => Some(*code),
            _ => None,
        }
    }
}

#[inline]
pub(crate) fn check(call: &'static str, code: NcclResult) -> Result<()> {
    if code == NcclResult::SUCCESS {
        Ok(())
    } else {
        Err(failed(call, code))
    }
}

#[cold]
fn failed(call: &'static str, code: NcclResult) -> Error {
    let warning = log::warnings().pop();
    Error::Call {
        call,
        code,
        warning,
    }
}

#[inline]
pub(crate) fn narrow(size: usize) -> Result<i32> {
    size.try_into().map_err(|_| Error::TooLarge(size))
}
