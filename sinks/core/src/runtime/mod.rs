//! Dispatch: how an event gets from the code that emits it to the sinks that are on.
//!
//! Each part of the plugin that emits events owns an [`Emitter`]. Each sink that is on is an
//! [`Output`] attached to the [`Hub`], and gives every emitter a [`Tap`] of its own. A tap is
//! called inline and has a single writer, so it needs no lock and no thread-local state.
//! [`Background`] is the output whose taps queue records for a [`Sink`](crate::Sink).

mod background;
pub mod clock;
mod context;
mod embedded;
mod emitter;
mod exit;
pub mod fork;
mod hub;
mod output;
mod prefetch;
mod thread;
pub mod varint;

pub use background::Background;
pub use context::{Context, StartError};
pub use embedded::file_in_memory;
pub use emitter::{Emitter, Typed};
pub use exit::{begin_exit, exiting};
pub use fabtrace_settings as settings;
pub use hub::Hub;
pub use output::{Collector, Output, Tap};
pub use prefetch::{PREFETCH_WORDS, prefetch};
pub use thread::{lock, spawn};
