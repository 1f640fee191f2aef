//! The thread that follows the ranks of one launch.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use fabtrace_records::Recording;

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
    /// Whether that folder was there before the launch.
    had_dir: bool,
}

impl Launch {
    /// One that is about to start.
    pub fn new(run_dir: PathBuf, dir: PathBuf) -> Self {
        Self {
            run_id: format!("{:016x}", fastrand::u64(..)),
            had_dir: dir.exists(),
            run_dir,
            dir,
        }
    }

    /// Gets ready for its ranks, and returns what they must be given. `job` is the launcher's id.
    pub fn variables(&self, job: &str) -> Vec<(&'static str, OsString)> {
        let mut variables = flight::variables(self, job);
        // The folder is absolute, in case the ranks move.
        variables.extend([
            (RUN_ID, (&self.run_id).into()),
            ("FABTRACE_DIR", (&self.dir).into()),
        ]);
        variables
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
