//! Follows NCCL's operations from enqueue to their last byte.
//!
//! [`decode`] turns what NCCL passes into a [`Start`] or a [`State`], and is the only module that
//! follows a pointer. [`Profiler`] gives each to its communicator's tracker, which works out when
//! an operation has ended and emits the events. [`join`] is the contract with the transport.

mod broadcasts;
mod caller;
pub mod decode;
mod gpu_clock;
mod id;
pub mod join;
mod mask;
mod operation;
mod operations;
mod profiler;
mod release;
mod report;
mod skew;
mod span;
mod steps;
mod table;
mod tracker;

pub use profiler::Profiler;
pub use release::Release;
pub use report::{Communicator, Start, State};
