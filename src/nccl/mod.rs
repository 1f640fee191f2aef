//! The edge to NCCL: C tables, raw pointers in, result codes out, and no logic.
//!
//! # Safety
//!
//! Every `unsafe extern "C"` function here has one contract, NCCL's: each pointer is null or valid
//! for what `ncclNet_t` says it holds. Null pointers, counts and handles are checked.

mod alias;
mod data;
mod gpu;
mod join;
mod pointers;
pub(crate) mod profiler;
mod properties;
mod release;
mod setup;
pub(crate) mod tables;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fabtrace_guest::fork;
use fabtrace_sink::event::Fault;
use nccl_abi::NcclResult;

use crate::plugin::Error;

/// Runs the body of an entry point. No panic gets past it, and each error is logged once.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<(), Error>) -> NcclResult {
    if fork::in_child() {
        // Any lock may be held by a thread that the fork left behind, the logger's too.
        return NcclResult::INVALID_USAGE;
    }
    let outcome = catch_unwind(AssertUnwindSafe(|| match body() {
        Ok(()) => NcclResult::SUCCESS,
        Err(error) => report(&error),
    }));
    // The panic's own message has gone to standard error.
    outcome.unwrap_or(NcclResult::INTERNAL_ERROR)
}

#[cold]
fn report(error: &Error) -> NcclResult {
    use fabtrace_transport::Error::{Failed, Invalid, System};

    let result = match error {
        Error::Transport(Failed(failure)) => {
            return match failure.fault {
                Fault::Oversize => NcclResult::INVALID_USAGE,
                Fault::Exhausted => NcclResult::SYSTEM_ERROR,
                _ => NcclResult::REMOTE_ERROR,
            };
        }
        Error::Exiting => return NcclResult::SYSTEM_ERROR,
        Error::Transport(Invalid(_)) | Error::Handle(_) | Error::Settings(_) => {
            NcclResult::INVALID_ARGUMENT
        }
        Error::Transport(System(_)) => NcclResult::SYSTEM_ERROR,
        Error::NotStarted => NcclResult::INVALID_USAGE,
        Error::Panicked => NcclResult::INTERNAL_ERROR,
    };
    tracing::error!("{error}");
    result
}
