//! The thread that follows the ranks of one launch.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use fabtrace_clues::Clues;
use fabtrace_records::{CLUES_EXTENSION, Recording};

use crate::contain::Contained;
use crate::flight;
use crate::watch::Watch;

/// The setting that marks the ranks of a launch. Earlier jobs, and others that run now, may use the
/// same folders.
const RUN_ID: &str = "FABTRACE_RUN_ID";
/// How often the ranks' tables are read.
const PERIOD: Duration = Duration::from_millis(400);

/// Tells the files of one launch from those of others.
#[derive(Debug, Clone)]
pub struct Launch {
    pub(crate) run_id: String,
    /// Where their live files are.
    pub run_dir: PathBuf,
    /// Where their dumps go.
    pub dir: PathBuf,
    pub(crate) dump_prefix: String,
    /// Whether that folder was there before the launch.
    had_dir: bool,
}

impl Launch {
    /// One that is about to start. `job` is the launcher's id, or empty.
    pub fn new(run_dir: PathBuf, dir: PathBuf, job: &str) -> Self {
        let run_id = format!("{:016x}", fastrand::u64(..));
        Self {
            dump_prefix: flight::prefix(&dir, job, &run_id),
            run_id,
            had_dir: dir.exists(),
            run_dir,
            dir,
        }
    }

    /// Gets ready for its ranks, and returns what they must be given.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let mut variables = flight::variables(self);
        // The folder is absolute, in case the ranks move.
        variables.extend([
            (RUN_ID, (&self.run_id).into()),
            ("FABTRACE_DIR", (&self.dir).into()),
        ]);
        variables
    }

    /// The clues that were saved with this recorder file, and the Flight Recorder dump that they name.
    pub fn files_beside(record: &Path) -> Vec<PathBuf> {
        let path = record.with_extension(CLUES_EXTENSION);
        let Ok(clues) = Clues::load(&path) else {
            return Vec::new();
        };
        let dump = clues.flight_dump.filter(|dump| dump.exists());
        [path].into_iter().chain(dump).collect()
    }

    /// Removes the folder that was made for it, if that has stayed empty.
    pub fn tidy(&self) {
        if !self.had_dir {
            let _ = fs::remove_dir(&self.dir);
        }
    }

    /// Whether this is the record of one of its ranks.
    pub fn owns(&self, recording: &Recording) -> bool {
        recording.setting(RUN_ID) == Some(&self.run_id)
    }
}

/// A thread that follows a launch.
#[derive(Debug)]
pub struct Lookout {
    orders: Sender<Order>,
    /// It says when it has looked.
    thread: Contained<()>,
}

#[derive(Debug)]
enum Order {
    LookNow,
    End { has_failed: bool },
}

impl Lookout {
    /// Starts to follow `launch`.
    pub fn start(launch: Launch) -> Self {
        let (orders, inbox) = mpsc::channel();
        let thread = Contained::start("fabtrace-lookout", move |done| {
            let mut watch = Watch::new(launch);
            loop {
                match inbox.recv_timeout(PERIOD) {
                    Err(RecvTimeoutError::Timeout) => watch.look(),
                    Ok(Order::LookNow) => watch.look_now(|| done(())),
                    Ok(Order::End { has_failed }) => return watch.end(has_failed),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        });
        Self { orders, thread }
    }

    /// Takes the ranks' stacks before a signal ends them, unless that takes longer than `limit`.
    pub fn look_now(&self, limit: Duration) {
        self.thread.last_within(Duration::ZERO);
        if self.orders.send(Order::LookNow).is_ok() {
            self.thread.next_before(Instant::now() + limit);
        }
    }

    /// Saves the clues of a job that has failed, or removes those of one that has not. Waits for no
    /// longer than `limit`.
    pub fn end(self, has_failed: bool, limit: Duration) {
        if self.orders.send(Order::End { has_failed }).is_ok() {
            self.thread.last_within(limit);
        }
    }
}
