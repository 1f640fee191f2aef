//! This process's socket in the run folder, which is put back if it is removed.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::{fs, io};

use fabtrace_guest::fork::Private;
use fabtrace_rundir::RunDir;
use fabtrace_sink::event::Process;

use crate::socket;

/// The socket's name, which is removed when this is dropped.
#[derive(Debug)]
pub(crate) struct Door {
    dir: RunDir,
    /// It leads through `dir`.
    path: PathBuf,
    who: Process,
    has_warned: bool,
}

impl Door {
    pub(crate) fn open(dir: RunDir, who: Process) -> io::Result<(Self, Private<UnixListener>)> {
        let (listener, path) = socket::listen(&dir, &who)?;
        let door = Self {
            dir,
            path,
            who,
            has_warned: false,
        };
        Ok((door, listener))
    }

    /// Listens anew if the socket or its folder has gone.
    pub(crate) fn restore(&mut self) -> Option<Private<UnixListener>> {
        if self.dir.is_in_place() && self.path.exists() {
            return None;
        }
        self.reopen().inspect_err(|error| self.warn(error)).ok()
    }

    fn reopen(&mut self) -> io::Result<Private<UnixListener>> {
        let dir = self.dir.reopen()?;
        // It is still there if its folder was moved.
        self.remove();
        let (listener, path) = socket::listen(&dir, &self.who)?;
        (self.dir, self.path) = (dir, path);
        Ok(listener)
    }

    fn warn(&mut self, error: &io::Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "the control socket is gone, and until it is back `fabtrace ctl` will not reach \
                 this process: {error}"
            );
        }
    }

    fn remove(&self) {
        // A socket that stays is pruned later.
        let _ = fs::remove_file(&self.path);
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.remove();
    }
}
