//! A fabric whose rails move data on threads of their own.
//!
//! Over sockets the CPU copies every byte, so one thread bounds a device's bandwidth. [`Threaded`]
//! joins fabrics of one rail each. The first stays on the caller's thread and carries the packets
//! while it works, so small messages cross no thread. Each of the others is a `rail` that takes its
//! writes from a queue, and has a `worker` to drive it while data flows.
//!
//! The threads only add speed: the caller's `poll` drives any rail whose thread does not.

#![forbid(unsafe_code)]

mod rail;
mod threaded;
mod worker;

pub use threaded::Threaded;
