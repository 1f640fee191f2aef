//! What the command and its ranks tell each other, as lines of JSON on the ranks' pipes.
//!
//! A rank reads its [`Assignment`], gives [`News::Listening`], reads the next rank's handle, works,
//! gives [`News::Finished`], and exits when its input closes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fault::Fault;

/// What all ranks do.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Plan {
    /// The communicator's id.
    pub(super) comm: u64,
    pub(super) ranks: usize,
    pub(super) rails: usize,
    /// The element count of each all-reduce of an iteration.
    pub(super) counts: Vec<usize>,
    pub(super) length: Length,
    /// The sleep before each iteration.
    pub(super) pause: Duration,
    pub(super) fault: Option<Fault>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum Length {
    Iterations(usize),
    Time(Duration),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Assignment {
    pub(super) rank: usize,
    pub(super) plan: Plan,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum News {
    Listening {
        handle: Vec<u8>,
    },
    /// The rank with the fault has come to [`Fault::iteration`].
    Cue,
    Finished(Report),
}

/// What one rank did.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) iterations: usize,
    pub(super) totals: Totals,
    /// The time spent in the all-reduces of each of [`Plan::counts`].
    pub(super) times: Vec<Duration>,
}

/// What one rank has taken part in and sent.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    pub(super) collectives: u64,
    pub(super) messages: u64,
    pub(super) bytes: u64,
}
