//! Turns events into stores to the live file, on the threads that emit them.

mod ends;
mod live_file;
mod operations;
mod store;
mod traffic;
mod writer;

pub use live_file::LiveFile;
pub use store::Store;
pub use writer::Writer;
