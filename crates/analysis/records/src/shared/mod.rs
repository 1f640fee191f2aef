//! How one process writes words that another reads, with no lock between them.
//!
//! The writer never waits for a reader and may be killed between any two stores. The three
//! protocol modules take their atomics from here, so that `tests/model.rs` can give them loom's.

pub(crate) mod cell;
pub(crate) mod mapping;
pub(crate) mod ring;
pub(crate) mod sysv;
pub(crate) mod table;

use std::sync::atomic;
