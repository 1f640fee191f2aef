//! The wire protocol, with no I/O of its own.
//!
//! An [`Engine`] runs the protocol for one device, over a [`Fabric`](fabtrace_fabric::Fabric) and
//! [`Lifelines`](fabtrace_fabric::Lifelines) that it is given. It has two layers. `link` keeps
//! one *link* to each peer engine, and gets frames and writes across on whichever rails work.
//! `engine` matches the messages of NCCL's *connections* on top of that.
//! `docs/reference/protocol.md` describes the protocol, and `docs/reference/architecture.md`
//! follows a message through this crate.

#![forbid(unsafe_code)]

mod config;
mod conn;
mod engine;
mod error;
mod fifo;
mod link;
mod names;
mod regions;
mod slab;
mod transfer;
pub mod wire;

use config::ID_MASK;
pub use config::{Config, Identity, MAX_CONNECTIONS, MAX_GROUP, MAX_MESSAGE, MAX_RECVS, MAX_SENDS};
pub use engine::{Engine, Finished, Label, Post, Request};
pub use error::{Error, Failure};
pub use slab::Key;
