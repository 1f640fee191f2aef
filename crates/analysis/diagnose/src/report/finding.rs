//! One thing that is wrong.

use fabtrace_clues::Frame;
use serde::Serialize;

use crate::detail::Cited;
use crate::{CallSite, words};

/// One thing that is wrong, with its evidence. Names in it are as they were recorded.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Finding {
    /// What sort of thing.
    pub kind: Kind,
    /// One sentence.
    pub summary: String,
    /// What is to blame.
    pub culprit: Culprit,
    /// Sentences about what was seen.
    pub evidence: Vec<String>,
    /// What to do next.
    pub advice: String,
    /// Where its operations were called, as far as PyTorch's Flight Recorder says.
    pub calls: Vec<CallSite>,
    #[serde(skip)]
    pub(crate) cited: Vec<Cited>,
}

/// What is to blame, as far as that is known.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Culprit {
    /// The host.
    pub host: Option<String>,
    /// The machine that the host is or runs on, as its agent calls it.
    pub node: Option<String>,
    /// The Kubernetes pod.
    pub pod: Option<String>,
    /// The process.
    pub pid: Option<u32>,
    /// The launcher's rank, or else the rank in the largest communicator.
    pub rank: Option<i32>,
    /// The rail.
    pub rail: Option<u8>,
    /// That rail's NIC or interface.
    pub nic: Option<String>,
    /// The UUID of its GPU.
    pub gpu: Option<String>,
    /// Where the user's code stands, or for a straggler where it loses its time. Innermost first.
    pub stack: Option<Vec<Frame>>,
    /// Where one path is slow and either end may be at fault, the other fields name the sending
    /// end, and this names the other.
    pub far_end: Option<FarEnd>,
    /// Where one path is stuck or lost and nothing shows at which end: its sender and its receiver.
    pub ends: Option<[FarEnd; 2]>,
}

/// An end of a path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct FarEnd {
    /// The host.
    pub host: Option<String>,
    /// The process.
    pub pid: Option<u32>,
    /// The rank.
    pub rank: Option<i32>,
}

/// The sorts of finding.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A rank ended, or its host vanished, while the others ran.
    Died,
    /// A rank stopped running without ending.
    Froze,
    /// A rank ran, but did not post what the others wait for.
    NeverPosted,
    /// A rank enqueued a collective that its GPU has not begun.
    GpuStuck,
    /// Ranks called different collectives or sizes.
    Mismatch,
    /// Ranks wait for each other in different operations.
    Deadlock,
    /// The waits lead to the one rank, or host, that is not on record.
    NoRecord,
    /// A message that both ends have posted does not arrive.
    StuckRail,
    /// An error that no other rank caused.
    Failed,
    /// A rail or a link is slower than others like it.
    SlowRail,
    /// A rank is late again and again.
    Straggler,
    /// A rank's proxy thread is often away.
    NotPolling,
    /// The job is stuck or has failed, and the record does not show why.
    CannotTell,
    /// A rail has failed, for good or again and again, and the job has routed around it.
    LostRail,
}

impl Kind {
    /// Its name in JSON and in metrics.
    pub fn name(self) -> String {
        self.label().to_lowercase().replace(' ', "_")
    }

    /// Whether it is about the job's end, as against its speed.
    pub fn stops_the_job(self) -> bool {
        !matches!(
            self,
            Self::SlowRail | Self::LostRail | Self::Straggler | Self::NotPolling
        )
    }

    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Died => "Died",
            Self::Froze => "Froze",
            Self::NeverPosted => "Never posted",
            Self::GpuStuck => "GPU stuck",
            Self::Mismatch => "Mismatch",
            Self::Deadlock => "Deadlock",
            Self::NoRecord => "No record",
            Self::StuckRail => "Stuck rail",
            Self::Failed => "Failed",
            Self::SlowRail => "Slow rail",
            Self::LostRail => "Lost rail",
            Self::Straggler => "Straggler",
            Self::NotPolling => "Not polling",
            Self::CannotTell => "Cannot tell",
        }
    }
}

impl Finding {
    pub(crate) fn new(kind: Kind, summary: impl AsRef<str>, advice: impl Into<String>) -> Self {
        Self {
            kind,
            summary: words::capital(summary.as_ref()),
            culprit: Culprit::default(),
            evidence: Vec::new(),
            advice: advice.into(),
            calls: Vec::new(),
            cited: Vec::new(),
        }
    }

    pub(crate) fn blaming(self, culprit: Culprit) -> Self {
        Self { culprit, ..self }
    }

    pub(crate) fn because(mut self, evidence: impl AsRef<str>) -> Self {
        self.evidence.push(words::capital(evidence.as_ref()));
        self
    }
}
