//! How a trial can go, and what several of one pair add up to.

use serde::{Deserialize, Serialize};

/// How often something must fail before it is believed.
pub(super) const TRIES_IF_FAILED: usize = 3;
/// Busy CPUs make a trial slow more easily than they make it fail, and a repeat costs little.
const TRIES_IF_SLOW: usize = 5;

/// Why a trial failed. Where several apply, the first says the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cause {
    /// A message arrived with the wrong content.
    Corrupt,
    /// The plugin could not listen, or could not register memory.
    Resources,
    /// There is no route to the partner.
    NoRoute,
    /// The partner should be on the same link, and nothing there answers for its address.
    NoLink,
    /// A connection to an open port was refused.
    Refused,
    /// A connection to an open port got no answer.
    Dropped,
    /// Small messages arrive, and no large one does.
    OnlySmall,
    /// Plain TCP gets through, and the plugin's traffic does not.
    Fabric,
    /// Large messages arrived, and then stopped.
    Stopped,
    /// This end only waited for the other.
    Unknown,
}

/// A failed trial.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// Why.
    pub cause: Cause,
    /// The plugin's own words, if it gave an error.
    pub quote: Option<String>,
}

impl Failure {
    /// Whichever of the two says more.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        std::cmp::min_by_key(self, other, |it| (it.cause, it.quote.is_none()))
    }
}

/// The bytes a second that each host of a pair received, or why there were none.
pub type Outcome = Result<[u64; 2], Failure>;

/// All the trials of one pair.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    /// How many there were.
    pub tries: usize,
    /// How many of them came after the sweep.
    pub retests: usize,
    /// The best of them, since noise only ever makes a trial worse. But corruption is never noise.
    pub outcome: Outcome,
}

impl Record {
    pub(super) fn after(earlier: Option<Self>, outcome: Outcome, is_retest: bool) -> Self {
        let retests = usize::from(is_retest);
        let Some(earlier) = earlier else {
            return Self {
                tries: 1,
                retests,
                outcome,
            };
        };
        let outcome = match (earlier.outcome, outcome) {
            (Ok([a, b]), Ok([c, d])) => Ok([a.max(c), b.max(d)]),
            (Err(one), Err(other)) => Err(one.or(other)),
            (Ok(speeds), Err(failure)) | (Err(failure), Ok(speeds)) => match failure.cause {
                Cause::Corrupt => Err(failure),
                _ => Ok(speeds),
            },
        };
        Self {
            tries: earlier.tries + 1,
            retests: earlier.retests + retests,
            outcome,
        }
    }

    /// The speed of its slower direction, unless it failed.
    pub fn speed(&self) -> Option<u64> {
        self.outcome.as_ref().ok().map(|&[a, b]| a.min(b))
    }

    /// How many trials it takes to believe that it is as bad as it seems.
    pub(super) fn tries_needed(&self) -> usize {
        match &self.outcome {
            Ok(_) => TRIES_IF_SLOW,
            Err(failure) if failure.cause == Cause::Corrupt => 1,
            Err(_) => TRIES_IF_FAILED,
        }
    }
}
