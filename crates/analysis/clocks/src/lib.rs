//! Puts the processes of a job on one clock.
//!
//! Two things are sure: nothing arrives before it leaves, and a collective does not end on one rank
//! before it has begun on another. A clock is corrected only where it contradicts them, and a few
//! wrong time stamps are no contradiction.
//!
//! [`Evidence`] finds each clock's offset in one pass, which is enough to tell what happened first.
//! [`fit`] starts from those offsets, and goes on until no message at all arrives early: it allows
//! for drift, and bounds the error that is left.
//!
//! Processes are numbered from 0, and times are in nanoseconds.
//!
//! ```
//! use fabtrace_clocks::Evidence;
//!
//! let mut evidence = Evidence::new(3);
//! for (from, to, seems_ns) in [(0, 1, 10.0), (1, 0, 10.0), (1, 2, 510.0), (2, 1, -490.0)] {
//!     evidence.message(from, to, seems_ns);
//! }
//! assert_eq!(evidence.offsets_ns(), [0.0, 0.0, 500.0]);
//! ```

#![forbid(unsafe_code)]

mod clock;
mod evidence;
mod fit;
mod hull;
mod limits;
mod transits;
mod tree;

pub use clock::{Alignment, Clock};
pub use evidence::{Evidence, Participant};
pub use fit::{Fit, Flight, Flights, fit};
