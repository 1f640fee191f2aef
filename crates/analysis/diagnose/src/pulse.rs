//! What the tables of one record say of its process, without a diagnosis.

use fabtrace_records::{Liveness, Recording};
use serde::{Deserialize, Serialize};

use crate::summary::Process;

/// A process that has been still for longer than is its habit.
#[derive(Debug, Clone, Copy)]
pub struct Stall {
    /// Whether it has work open. If not, it may be the one that the others wait for.
    pub is_waiting: bool,
    /// Whether that has lasted for its `FABTRACE_STALL_AFTER`.
    pub is_long: bool,
    /// How many seconds it has lasted.
    pub seconds: f64,
}

/// Whether this one process has stalled. It needs only the tables of its record.
pub fn stall(recording: &Recording) -> Option<Stall> {
    let process = Process::new(recording, 0);
    let still = process.taken - process.active;
    (still >= process.patience).then(|| Stall {
        is_waiting: process.has_open_work(),
        is_long: still >= process.stall_after,
        seconds: still,
    })
}

/// How a process is, in few enough words to ask a whole cluster every other second.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pulse {
    /// Its `process` id.
    pub process: u64,
    /// The launcher's id for its job, or empty.
    pub job_id: String,
    /// Who owns its record.
    pub user: u32,
    /// Its host's name, as it sees that.
    pub host: String,
    /// Its Kubernetes pod.
    pub pod: Option<String>,
    /// Its process id, as it sees that.
    pub pid: u32,
    /// The launcher's rank.
    pub rank: Option<i32>,
    /// Whether it runs.
    pub state: Liveness,
    /// Whether any of its connections has failed.
    pub has_failed: bool,
    /// How many seconds ago it started,
    pub age: f64,
    /// last moved data or posted anything,
    pub still: f64,
    /// and last showed a sign of life.
    pub silent: f64,
}

impl Pulse {
    /// It needs only the tables of the record.
    pub fn new(recording: &Recording, user: u32, pod: Option<String>) -> Self {
        let process = Process::new(recording, 0);
        Self {
            process: process.id,
            job_id: crate::job_id(&process.job).unwrap_or_default().to_owned(),
            user,
            host: recording.process.host.to_string(),
            pod,
            pid: recording.process.pid,
            rank: process.rank,
            state: process.liveness,
            has_failed: !process.failures.is_empty(),
            age: process.taken - process.started,
            still: process.taken - process.active,
            silent: process.taken - process.alive,
        }
    }

    /// Whether the process is gone.
    pub fn has_ended(&self) -> bool {
        matches!(self.state, Liveness::Dead | Liveness::Exited)
    }

    /// The same, after so many seconds in which the process did nothing.
    #[must_use]
    pub fn after(&self, seconds: f64) -> Self {
        Self {
            age: self.age + seconds,
            still: self.still + seconds,
            silent: self.silent + seconds,
            ..self.clone()
        }
    }
}
