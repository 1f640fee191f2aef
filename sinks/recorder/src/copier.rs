//! Copies the live file to `FABTRACE_DIR` when there is trouble, and settles it at the end.

use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use fabtrace_dispatch::{Context, clock};
use fabtrace_records::{Depth, EXTENSION, LiveFile, Liveness, Reason, Recording, leftovers};

use crate::cores::CoreWaits;
use crate::tap::StalledSetUps;

/// The pause after a copy doubles from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(30));
/// How often to look for the end of a pause or a stall.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// How often to ask how long the threads have waited for a core.
const CORES_EVERY: Duration = Duration::from_millis(900);

/// Each holds a sender whose drop tells that the command is done.
pub(super) enum Command {
    Flush(Sender<()>),
    Stop(Sender<()>),
}

pub(super) struct Copier {
    file: Arc<LiveFile>,
    stem: String,
    dir: PathBuf,
    /// How many errors and stalls the copies so far cover.
    errors: u64,
    stalls: u64,
    /// Whether the latest copy shows a stall that may yet end well.
    stalled: bool,
    set_ups: StalledSetUps,
    /// The reasons for which a copy was logged.
    logged: Vec<Reason>,
    warned: bool,
    pause: Duration,
    paused_until: Instant,
}

impl Copier {
    pub(super) fn new(context: &Context, file: Arc<LiveFile>, set_ups: StalledSetUps) -> Self {
        let dir = &context.settings.dir;
        Self {
            file,
            stem: context.file_stem(),
            // The host may change its directory later.
            dir: path::absolute(dir).unwrap_or_else(|_| dir.clone()),
            errors: 0,
            stalls: 0,
            stalled: false,
            set_ups,
            logged: Vec::new(),
            warned: false,
            pause: PAUSES.0,
            paused_until: Instant::now(),
        }
    }

    pub(super) fn run(mut self, inbox: &Receiver<Command>) {
        let (mut cores, mut cores_due) = (CoreWaits::default(), Instant::now());
        loop {
            if Instant::now() >= cores_due {
                self.file.store().wait_for_core(cores.longest_since_ns());
                cores_due = Instant::now() + CORES_EVERY;
            }
            match inbox.try_recv() {
                Ok(Command::Flush(_done)) => {
                    self.file.renew();
                    self.copy_if_due(true);
                }
                Ok(Command::Stop(_done)) => return self.finish(),
                Err(TryRecvError::Disconnected) => return self.finish(),
                Err(TryRecvError::Empty) => {
                    self.copy_if_due(false);
                    thread::park_timeout(LOOK_AGAIN);
                }
            }
        }
    }

    fn copy_if_due(&mut self, now: bool) {
        let errors = self.file.store().errors();
        let stalls = self.file.store().stalls();
        // The process may have moments to live after its first error.
        let first_error = errors > 0 && self.errors == 0;
        if !now && !first_error && Instant::now() < self.paused_until {
            return;
        }
        let reason = if errors > self.errors {
            Reason::Error
        } else if stalls > self.stalls {
            Reason::Stall
        } else if self.stalled && self.has_recovered() {
            // Or else the folder would go on saying that the job hangs.
            Reason::Recovered
        } else {
            return;
        };
        (self.errors, self.stalls, self.stalled) = (errors, stalls, reason == Reason::Stall);
        self.copy(reason);
        self.paused_until = Instant::now() + self.pause;
        self.pause = PAUSES.1.min(self.pause * 2);
    }

    fn has_recovered(&self) -> bool {
        !self.set_ups.any()
            && self
                .read(Reason::Recovered, Depth::Tables)
                .is_ok_and(|now| !now.has_failed() && !now.requests.iter().any(|open| open.stalled))
    }

    /// The run folder comes first, as `FABTRACE_DIR` may be slow.
    fn finish(mut self) {
        // If the folder has gone for good, there is nothing to settle in it.
        let _ = self.file.restore();
        let run_dir = self.file.run_dir();
        let last = self.read(Reason::Exit, Depth::Tables).ok();
        let Some(last) = last.filter(|last| last.moment.liveness == Liveness::Exited) else {
            self.file.remove();
            leftovers::sweep_notes(&run_dir);
            return self.copy_if_due(true);
        };
        if last.is_troubled() {
            self.file.keep();
        } else {
            // A note that cannot be written is only a clue less.
            let _ = last.save(&run_dir.entry(self.name(Reason::Exit)));
            // An agent that has the file open must not take this exit for a kill.
            self.file.renew();
            self.file.remove();
            leftovers::sweep_notes(&run_dir);
        }
        if last.is_troubled() || last.moment.stalls > 0 || last.has_detours() {
            self.copy(Reason::Exit);
        }
    }

    fn read(&self, reason: Reason, depth: Depth) -> io::Result<Recording> {
        self.file.store().beat(clock::now_ns(), clock::wall_ns());
        let mut recording = self.file.store().read(depth).map_err(io::Error::other)?;
        recording.moment.reason = reason;
        if recording.moment.liveness != Liveness::Exited {
            recording.moment.liveness = Liveness::Running;
        }
        Ok(recording)
    }

    /// A copy replaces the last one with its reason, so a process never has more than a few.
    fn name(&self, reason: Reason) -> String {
        format!("{}-{reason}.{EXTENSION}", self.stem)
    }

    fn copy(&mut self, reason: Reason) {
        let path = self.dir.join(self.name(reason));
        match self.save(reason, &path) {
            Ok(()) if self.logged.contains(&reason) => {}
            Ok(()) => {
                self.logged.push(reason);
                let (path, dir) = (path.display(), self.dir.display());
                tracing::warn!("recorder copied to {path}; `fabtrace diagnose {dir}` reads it");
            }
            Err(_) if self.warned => {}
            Err(error) => {
                self.warned = true;
                tracing::warn!(
                    "cannot copy the recorder to {}: {error}; set FABTRACE_DIR to a folder with \
                     room, or run `fabtrace snapshot DIR` on this host",
                    path.display()
                );
            }
        }
    }

    fn save(&self, reason: Reason, path: &Path) -> io::Result<()> {
        let recording = self.read(reason, Depth::Everything)?;
        fs::create_dir_all(&self.dir)?;
        recording.save(path)
    }
}
