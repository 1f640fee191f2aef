//! What to measure.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use fabtrace_settings::parse::spell_size;
use serde::{Deserialize, Serialize};

/// A whole run.
#[derive(Debug, Clone)]
pub struct Plan {
    /// What is compared. Their names differ.
    pub subjects: Vec<Subject>,
    /// The index of the subject that the others are divided by.
    pub baseline: usize,
    /// What is measured.
    pub tests: Vec<Test>,
    /// How often each subject takes each test.
    pub rounds: usize,
    /// How long each measurement lasts, after its warm-up.
    pub time: Duration,
    /// The CPUs for the measuring threads of this host's one or two workers; empty for any.
    pub cpus: Vec<usize>,
}

/// One of the things compared.
#[derive(Debug, Clone)]
pub struct Subject {
    /// Its name in the report.
    pub name: String,
    /// What moves its data.
    pub transport: Transport,
    /// Variables for its workers.
    pub variables: Vec<(String, String)>,
}

/// What moves the data.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// The plugin that is linked into this program.
    BuiltIn,
    /// Any net plugin.
    Library(PathBuf),
    /// One rail of the provider that fabtrace would choose, with no protocol.
    Libfabric,
}

/// One kind of trial.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Test {
    /// Half the round trip of messages of this size.
    Latency(usize),
    /// Bytes per second one way, with 8 messages of this size open.
    Bandwidth(usize),
    /// Messages per second one way, with 32 of this size open.
    Rate(usize),
    /// The time and memory that this many connections take.
    Connections(usize),
    /// The cost of `test` beside one connection, and beside this many idle ones.
    Idle(usize),
    /// The plugin's own time per message, over a fabric that does nothing.
    Overhead,
    /// The cost of one event.
    Events,
}

impl Test {
    pub(crate) fn needs_peer(self) -> bool {
        !matches!(self, Self::Overhead | Self::Events)
    }

    pub(crate) fn suits(self, subject: &Subject) -> bool {
        match self {
            Self::Latency(_) | Self::Bandwidth(_) | Self::Rate(_) => true,
            Self::Connections(_) | Self::Idle(_) => subject.transport != Transport::Libfabric,
            Self::Overhead => subject.transport == Transport::BuiltIn,
            Self::Events => subject.transport == Transport::BuiltIn && subject.variables.is_empty(),
        }
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spell = |&size: &usize| match spell_size(size) {
            digits if digits.ends_with('B') => digits,
            digits => digits + "B",
        };
        match self {
            Self::Latency(size) => write!(f, "latency {}", spell(size)),
            Self::Bandwidth(size) => write!(f, "bandwidth {}", spell(size)),
            Self::Rate(size) => write!(f, "rate {}", spell(size)),
            Self::Connections(count) => write!(f, "{count} connections"),
            Self::Idle(_) => f.write_str("test call"),
            Self::Overhead => f.write_str("null fabric"),
            Self::Events => f.write_str("event"),
        }
    }
}

/// One number from one trial.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Figure {
    /// What tells it from the test's other figures; empty if there are none.
    pub(crate) detail: String,
    pub(crate) value: f64,
    pub(crate) unit: String,
}

impl Figure {
    pub(crate) fn new(detail: impl Into<String>, value: f64, unit: &str) -> Self {
        Self {
            detail: detail.into(),
            value,
            unit: unit.into(),
        }
    }
}
