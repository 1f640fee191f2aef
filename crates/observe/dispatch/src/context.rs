//! What a sink is given when it starts, and how it declines.

use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fmt, io};

use fabtrace_settings::{Effective, Loaded, Settings};
use fabtrace_sink::Text;
use fabtrace_sink::event::Process;

use crate::{Hub, clock};

/// Variables that hold the global rank under torchrun, Open MPI, MPICH and Slurm.
const RANK_VARIABLES: &[&str] = &[
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "SLURM_PROCID",
];
/// The same launchers' counts of ranks.
const SIZE_VARIABLES: &[&str] = &[
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
];
const JOB_VARIABLES: &[&str] = &[
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "TORCHELASTIC_RUN_ID",
];

/// The id of the job that this process is part of: the user's, or else the launcher's, or else empty.
pub fn job_id(settings: &Settings) -> String {
    let mut ids = JOB_VARIABLES.iter().filter_map(|name| env::var(name).ok());
    (settings.job_id.clone().or_else(|| ids.next())).unwrap_or_default()
}

/// The process as its sinks see it.
#[derive(Debug, Clone)]
pub struct Context {
    /// The settings in force.
    pub settings: Settings,
    /// The same as text.
    pub effective: Vec<Effective>,
    /// Who this process is.
    pub process: Process,
    /// Where sinks are attached.
    pub hub: Arc<Hub>,
}

impl Context {
    /// Describes this process, and announces it on a new hub.
    pub fn new(loaded: &Loaded) -> Self {
        let first = |names: &[&str]| names.iter().find_map(|name| env::var(name).ok());
        let pid = std::process::id();
        let process = Process {
            // The generator's seed can repeat across processes; with the pid and time it cannot.
            process: fastrand::u64(..) ^ clock::wall_ns() ^ (u64::from(pid) << 40),
            pid,
            rank: first(RANK_VARIABLES)
                .and_then(|rank| rank.trim().parse().ok())
                .unwrap_or(-1),
            host: Text::from_bytes(rustix::system::uname().nodename().to_bytes()),
            job: job_id(&loaded.settings).as_str().into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ranks: first(SIZE_VARIABLES)
                .and_then(|ranks| ranks.trim().parse().ok())
                .unwrap_or(0),
        };
        let hub = Hub::new();
        hub.announce(process);
        Self {
            settings: loaded.settings.clone(),
            effective: loaded.effective.clone(),
            process,
            hub,
        }
    }

    /// `HOST-PID-ID`: the start of the name of each file that this process writes. No other
    /// process has it, even in a folder that many jobs share.
    pub fn file_stem(&self) -> String {
        let Process {
            host, pid, process, ..
        } = self.process;
        let plain = |c: char| {
            if c.is_ascii_alphanumeric() || c == '-' {
                c
            } else {
                '_'
            }
        };
        let host: String = host.as_str().chars().map(plain).collect();
        format!("{host}-{pid}-{:08x}", process as u32)
    }

    /// Makes `FABTRACE_DIR` if it is missing, and returns it.
    pub fn make_dir(&self) -> Result<PathBuf, StartError> {
        let dir = &self.settings.dir;
        std::fs::create_dir_all(dir).map_err(|error| {
            let cause = format!("cannot make {}: {error}", dir.display());
            StartError::new(cause, "set FABTRACE_DIR to a folder that you can write")
        })?;
        Ok(dir.clone())
    }
}

/// Why a sink is not on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StartError {
    /// Nothing would read it, as with NVTX and no profiler. This deserves no warning.
    Unneeded(String),
    /// It cannot work here.
    Failed {
        /// What is wrong.
        cause: String,
        /// What the user can do about it.
        remedy: String,
    },
}

impl StartError {
    /// A failure with its cause and remedy.
    pub fn new(cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self::Failed {
            cause: cause.to_string(),
            remedy: remedy.to_string(),
        }
    }

    /// The failure to start a sink's thread.
    pub fn no_thread(error: io::Error) -> Self {
        Self::new(
            format!("cannot start a thread: {error}"),
            "raise the limit on processes",
        )
    }
}

impl fmt::Display for StartError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unneeded(why) => f.write_str(why),
            Self::Failed { cause, remedy } => write!(f, "{cause}; {remedy}"),
        }
    }
}

impl std::error::Error for StartError {}
