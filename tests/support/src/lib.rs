//! What the tests share. Everything here panics on failure, saying why.
//!
//! A test that spans processes first declares what its ranks do. The ranks are copies of the test
//! binary, which run that same test up to that statement, do the work and exit.
//!
//! ```no_run
//! use support::{Program, recv_checked, send_filled};
//!
//! let program = Program::new(|rank| {
//!     let (mut next, mut previous) = rank.ring(&rank.net());
//!     match rank.index() {
//!         0 => send_filled(&mut next, 4096, 7),
//!         _ => recv_checked(&mut previous, 4096, 7),
//!     }
//!     rank.barrier("done");
//! });
//! program.job(2).env("FABTRACE_FORCE_NUM_RAILS", "2").run();
//! ```
//!
//! | Variable | Use |
//! |---|---|
//! | `TEST_LIBRARY`, `TEST_COMMAND` | another build of the library or the command |
//! | `TEST_ENV` | `NAME=VALUE` words for every child, such as `FI_PROVIDER=verbs` |
//! | `TEST_WRAPPER` | a command that every rank runs under, such as `valgrind --error-exitcode=9` |
//! | `TEST_SLOWDOWN` | multiplies every deadline, for emulators and valgrind |

mod board;
mod child;
mod efa;
mod gpu;
mod hosts;
mod job;
mod paths;
pub mod pattern;
mod rank;
mod reference;
mod sandbox;
mod transfer;
mod usage;
mod wait;

pub use crate::board::Board;
pub use crate::child::{Child, Finished, Signal};
pub use crate::efa::{Efa, Libfabric};
pub use crate::gpu::run_on_gpu;
pub use crate::hosts::Hosts;
pub use crate::job::{Job, Program, Running};
pub use crate::paths::{command, libfabric2, library, program, python, repository, skip, tool};
pub use crate::rank::Rank;
pub use crate::reference::assert_current;
pub use crate::sandbox::Sandbox;
pub use crate::transfer::{done, irecv, isend, recv_checked, send_filled};
pub use crate::usage::Usage;
pub use crate::wait::{limit, wait_for, wait_until};
