//! Every setting of fabtrace, declared once.
//!
//! The table in `table.rs` gives the [`Settings`] struct, the rows that `fabtrace info` prints and
//! the reference page. Values are read as people type them: see [`parse`].

#![forbid(unsafe_code)]

mod load;
pub mod parse;
mod table;

pub use load::{Effective, Invalid, Loaded, Origin, did_you_mean};
pub use table::{
    DECLARATIONS, Declaration, LogFormat, NvtxDimension, PerfettoBackend, Scope, Settings,
};
