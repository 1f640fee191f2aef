//! Watches the ranks of a launch, to note in each one's live file when and how it ends.
//!
//! A launcher ends the other ranks a moment after the first dies, too soon for their heartbeats to
//! show the order.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use fabtrace_examine::Launch;
use fabtrace_guest::spawn;
use fabtrace_records::{files_in, watch_for_end};

use super::evidence::pid_of;

/// How often to look for new ranks.
const PERIOD: Duration = Duration::from_millis(100);
/// How long ranks that outlive the command are waited for.
const LAST_WAIT: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct Watch {
    stop: Sender<()>,
    /// Each thread holds a sender.
    threads: Receiver<()>,
}

impl Watch {
    /// A thread that cannot start, or a file that cannot be watched, is only a clue less.
    pub(super) fn start(launch: Launch) -> Self {
        let ((stop, stopped), (running, threads)) = (mpsc::channel(), mpsc::channel());
        let _ = spawn("fabtrace-watch", move || {
            let mut known = BTreeSet::new();
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                let files = BTreeSet::from_iter(files_in(&launch.run_dir).unwrap_or_default());
                for path in files.difference(&known) {
                    if let Some(pid) = pid_of(&launch, path) {
                        let (path, running) = (path.clone(), Sender::clone(&running));
                        let _ = spawn("fabtrace-rank", move || {
                            let _ = watch_for_end(&path, pid);
                            drop(running);
                        });
                    }
                }
                known = files;
            }
        });
        Self { stop, threads }
    }

    /// Waits until the ends of the ranks that have ended are noted.
    pub(super) fn finish(self) {
        drop(self.stop);
        let _ = self.threads.recv_timeout(LAST_WAIT);
    }
}
