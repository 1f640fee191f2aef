//! Dispatch: how an event gets from the code that emits it to the sinks that are on.
//!
//! Each part of the plugin that emits events owns an [`Emitter`]. Each sink that is on is an
//! [`Output`] attached to the [`Hub`], and gives every emitter a [`Tap`] of its own. A tap is
//! called inline and has a single writer, so it needs no lock and no thread-local state.
//! [`Background`] is the output whose taps queue records for a [`Sink`](fabtrace_sink::Sink).

mod background;
pub mod clock;
mod context;
mod emitter;
mod hub;
mod output;

pub use background::Background;
pub use context::{Context, StartError, job_id};
pub use emitter::Emitter;
pub use hub::Hub;
pub use output::{Collector, Output, Tap};
