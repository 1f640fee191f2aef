//! Everything that crosses between processes, and its parsers.
//!
//! Parsing checks form only. Whether a number is in range is checked where it is used.

mod carried;
mod frame;
mod handle;
mod immediate;
mod line;
mod status;

pub use carried::{Carried, Parts};
pub use frame::{
    Close, ControlMessage, Eager, Frame, Header, Notice, Open, Opened, Received, Resend, Want,
};
pub use handle::{HANDLE_SIZE, Handle};
pub use immediate::Immediate;
pub use line::{Hello, LineMessage};
pub use status::{Inbox, Phase, RailStatus, Seen, Status};

/// The version of every format in this module. Peers must have the same.
pub const VERSION: u16 = 5;

const MAGIC: [u8; 4] = *b"FTrc";

#[cfg(not(target_endian = "little"))]
compile_error!("the wire formats are little-endian");

/// Bytes that are not what they should be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// They were not written by fabtrace.
    #[error("it does not come from fabtrace; every rank must use the same network plugin")]
    Foreign,
    /// They were written by a release with another protocol.
    #[error(
        "it has wire version {0} and this library has version {VERSION}; \
         every rank must use the same release of fabtrace"
    )]
    Version(u16),
    /// They were changed or cut on the way.
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
}

fn check_version(version: u16) -> Result<(), Malformed> {
    if version == VERSION {
        Ok(())
    } else {
        Err(Malformed::Version(version))
    }
}

fn check_preamble(magic: [u8; 4], version: u16) -> Result<(), Malformed> {
    if magic == MAGIC {
        check_version(version)
    } else {
        Err(Malformed::Foreign)
    }
}

/// Text as a fixed, NUL-padded field.
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}
