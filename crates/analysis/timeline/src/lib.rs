//! Lays records out as a timeline, and writes and reads Perfetto traces.
//!
//! A [`Timeline`] turns one process's records into tracks and slices on a [`Canvas`]. [`Encoder`]
//! is the canvas that makes Perfetto's packets, for the live sink, `traced` and `fabtrace export`
//! alike. Slices are only a view, so a live trace also holds the records themselves, in a
//! [`Batch`] that Perfetto passes over and [`Reader`] gives back.

#![forbid(unsafe_code)]

mod batch;
mod canvas;
mod encoder;
mod layout;
mod proto;
mod reader;

pub use batch::Batch;
pub use canvas::{Arg, Canvas, Mark, Shape, Track, TrackKind, is_id};
pub use encoder::{Destination, Encoder};
pub use layout::{Finding, Options, Tally, Timeline, is_identity, process_name};
pub use reader::{ReadError, Reader, read};
