//! Turns events into stores to memory, on the threads that emit them, and keeps the live file.

mod detours;
mod ends;
mod live_file;
mod mirror;
mod operations;
mod placed;
mod store;
mod traffic;
mod writer;

pub use live_file::{LiveFile, Remains};
pub use store::Store;
pub use writer::Writer;
