//! The faults that the demo can inject.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Kind {
    /// A rank skips an all-reduce and sleeps
    Hang,
    /// A rank gets SIGKILL
    Kill,
    /// A rank gets SIGSTOP
    Stop,
    /// A rank calls an all-reduce with another size
    Mismatch,
    /// A rank is late for every iteration
    Straggler,
    /// A rail of a rank is delayed, between network namespaces
    SlowRail,
    /// A rail of a rank dies, between network namespaces, and the job goes on without it
    DeadRail,
    /// Nothing goes wrong
    None,
}

/// A fault, with all that its seed decides.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Fault {
    pub(super) kind: Kind,
    pub(super) seed: u64,
    pub(super) rank: usize,
    /// When the fault strikes; or, for one that lasts, when the job is diagnosed.
    pub(super) iteration: usize,
    /// How late the rank or rail is, or how long after that iteration begins the signal comes.
    pub(super) delay: Duration,
    pub(super) rail: usize,
    /// Whether the rail is slow both ways, or the other size is the larger.
    pub(super) variant: bool,
}

impl Fault {
    pub(super) fn new(kind: Kind, seed: u64, ranks: usize, rails: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (iteration, delay_us) = match kind {
            Kind::Hang | Kind::Kill | Kind::Stop | Kind::Mismatch => (3..9, 0..30_000),
            Kind::Straggler => (14..15, 150_000..200_000),
            Kind::SlowRail => (4..5, 25_000..40_000),
            Kind::DeadRail => (3..6, 0..1),
            Kind::None => (20..21, 0..1),
        };
        Self {
            kind,
            seed,
            rank: random.usize(..ranks),
            iteration: random.usize(iteration),
            delay: Duration::from_micros(random.u64(delay_us)),
            rail: random.usize(..rails),
            variant: random.bool(),
        }
    }

    /// Whether the job comes to a stop.
    pub(super) fn is_fatal(&self) -> bool {
        !self.is_of_rail() && !matches!(self.kind, Kind::Straggler | Kind::None)
    }

    /// Whether it lies in the network, which the demo then has to make.
    pub(super) fn is_of_rail(&self) -> bool {
        matches!(self.kind, Kind::SlowRail | Kind::DeadRail)
    }

    /// The element count that the rank uses in place of `count`.
    pub(super) fn other_count(&self, count: usize) -> usize {
        if self.variant { count * 2 } else { count / 2 }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, rail, .. } = self;
        let ms = self.delay.as_millis();
        let way = if self.variant { "to and from" } else { "from" };
        match self.kind {
            Kind::Hang => write!(f, "rank {rank} skips an all-reduce and sleeps"),
            Kind::Kill => write!(f, "rank {rank} gets SIGKILL"),
            Kind::Stop => write!(f, "rank {rank} gets SIGSTOP"),
            Kind::Mismatch => write!(f, "rank {rank} calls an all-reduce with another size"),
            Kind::Straggler => write!(f, "rank {rank} takes {ms} ms longer for each iteration"),
            Kind::SlowRail => write!(f, "rail {rail} delays packets {way} rank {rank} by {ms} ms"),
            Kind::DeadRail => write!(
                f,
                "rail {rail} begins to drop all packets {way} rank {rank}"
            ),
            Kind::None => f.write_str("nothing goes wrong"),
        }
    }
}
