//! What was seen of a rank from outside, and the file that holds it.
//!
//! A rank's recorder knows what it asked of NCCL. Its *clues* say where its Python code was, and how
//! its GPU, its NICs and its host were.

#![forbid(unsafe_code)]

mod file;
mod hardware;
mod stack;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use file::LoadError;
pub use hardware::{Gpu, Nic};
pub use stack::{Frame, Sample, Stack, Unread};

/// The clues of one process.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Clues {
    /// The `process` id of its record.
    pub process: u64,
    /// Where it was when it was last seen to stand still.
    pub stack: Option<Seen<Stack>>,
    /// Whether the reading before that one, a moment earlier, gave the same stack.
    pub is_steady: bool,
    /// Where it spent a few seconds in which it worked.
    pub samples: Option<Seen<Vec<Sample>>>,
    /// Why its stack could not be read.
    pub unread: Option<Unread>,
    /// Where PyTorch's Flight Recorder writes its dump.
    pub flight_dump: Option<PathBuf>,
    /// Whether the out-of-memory killer struck on its host as it ended.
    pub out_of_memory: bool,
    /// The GPUs of its communicators.
    pub gpus: Option<Seen<Vec<Gpu>>>,
    /// The NICs of its host.
    pub nics: Option<Seen<Vec<Nic>>>,
}

/// Something as it was at one time.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen<T> {
    /// When, in nanoseconds since 1970 by the wall clock of its host.
    pub wall_ns: u64,
    /// What was seen.
    pub value: T,
}

impl Clues {
    /// Adds other clues of the same process. Of two sights of one thing, the later stays.
    pub fn merge(&mut self, other: Self) {
        let taken = |clues: &Self| clues.stack.as_ref().map(|stack| stack.wall_ns);
        if taken(&other) > taken(self) {
            (self.stack, self.is_steady) = (other.stack, other.is_steady);
        }
        merge(&mut self.samples, other.samples, |_, _| ());
        merge(&mut self.gpus, other.gpus, |later, earlier| {
            for gpu in later {
                gpu.recall(earlier);
            }
        });
        merge(&mut self.nics, other.nics, |later, earlier| {
            for nic in later {
                nic.recall(earlier);
            }
        });
        self.unread = self.unread.or(other.unread);
        self.flight_dump = self.flight_dump.take().or(other.flight_dump);
        self.out_of_memory |= other.out_of_memory;
    }
}

/// `recall` may take into the later sight what only the earlier one knows.
fn merge<T>(ours: &mut Option<Seen<T>>, theirs: Option<Seen<T>>, recall: impl Fn(&mut T, &T)) {
    let mut both = [ours.take(), theirs];
    both.sort_by_key(|seen| seen.as_ref().map(|seen| seen.wall_ns));
    let [earlier, later] = both;
    *ours = later;
    if let (Some(later), Some(earlier)) = (ours, earlier) {
        recall(&mut later.value, &earlier.value);
    }
}
