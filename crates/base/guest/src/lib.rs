//! What a library needs to live in someone else's process: threads that take no signals,
//! descriptors that forks do not inherit, and word of the exit.

mod embedded;
mod exit;
pub mod fork;
mod prefetch;
mod thread;

pub use embedded::file_in_memory;
pub use exit::{begin_exit, exiting};
pub use prefetch::{PREFETCH_WORDS, prefetch};
pub use thread::{lock, spawn};
