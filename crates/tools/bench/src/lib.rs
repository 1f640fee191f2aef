//! Times NCCL net plugins, raw libfabric and sinks, interleaved in one run.
//!
//! A [`Plan`] names subjects and tests. Each round runs every test on every subject, and each such
//! trial has fresh worker processes, so that no subject's threads or memory disturb another's.
//! Machines drift, so the [`Report`] compares subjects only within a round.

mod connections;
mod events;
mod link;
mod pipe;
mod plan;
mod raw;
mod report;
mod schedule;
mod traffic;
mod worker;

pub use crate::plan::{Plan, Subject, Test, Transport};
pub use crate::report::Report;
pub use crate::schedule::{Place, run};
pub use crate::worker::{BuiltIn, work};
