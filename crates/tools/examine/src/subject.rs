//! One rank under examination.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use fabtrace_clues::{Clues, Nic, Sample, Unread};
use fabtrace_diagnose::Stall;
use fabtrace_records::{CLUES_EXTENSION, EXTENSION, Liveness, Recording};
use fabtrace_rundir::RunDir;

use crate::flight::{Asked, Listener};
use crate::gpus::Gpus;
use crate::python::{Python, Reading};
use crate::{Examined, nics, seen};

#[derive(Debug)]
pub(crate) struct Subject {
    /// Its live file, or the note of its exit.
    pub(crate) path: PathBuf,
    /// The tables of that file, when they were last read.
    pub(crate) recording: Recording,
    pub(crate) clues: Clues,
    python: Option<Python>,
    /// Whether a thread held the interpreter's lock when its stack was last taken.
    is_locked: bool,
    /// Whether it could not be asked for the last dump that was wanted.
    pub(crate) owes_dump: bool,
    /// Whether its file was gone when it was last looked for.
    is_missing: bool,
}

impl Subject {
    /// With the clues that lie beside the file.
    pub(crate) fn new(path: &Path) -> Option<Self> {
        let recording = Recording::load_tables(path).ok()?;
        let process = recording.process.process;
        let earlier = Clues::load(&clues_beside(path));
        let earlier = earlier.ok().filter(|clues| clues.process == process);
        Some(Self {
            path: path.to_owned(),
            recording,
            clues: Clues {
                process,
                ..earlier.unwrap_or_default()
            },
            python: None,
            is_locked: false,
            owes_dump: false,
            is_missing: false,
        })
    }

    pub(crate) fn all_in(run_dir: &Path) -> Vec<Self> {
        let files = RunDir::open(run_dir).and_then(|dir| dir.files(EXTENSION));
        (files.iter().flatten())
            .filter_map(|file| Self::new(&run_dir.join(file.file_name()?)))
            .collect()
    }

    /// A file that has gone was that of a process that exited, unless it comes back.
    pub(crate) fn refresh(&mut self) {
        match Recording::load_tables(&self.path) {
            Ok(recording) => (self.recording, self.is_missing) = (recording, false),
            Err(_) if !self.path.exists() => {
                (self.recording.moment.liveness, self.is_missing) = (Liveness::Exited, true);
            }
            Err(_) => {}
        }
    }

    /// Whether it may yet change. A process puts its file back if that is removed.
    pub(crate) fn may_change(&self) -> bool {
        self.is_alive() || self.is_missing
    }

    pub(crate) fn is_alive(&self) -> bool {
        let liveness = self.recording.moment.liveness;
        matches!(liveness, Liveness::Running | Liveness::Stopped)
    }

    pub(crate) fn stall(&self) -> Option<Stall> {
        self.is_alive()
            .then(|| fabtrace_diagnose::stall(&self.recording))?
    }

    pub(crate) fn has_python(&self) -> bool {
        self.python.is_some()
    }

    pub(crate) fn examined(&self) -> Examined {
        Examined {
            stem: stem(&self.path),
            mode: self.recording.mode(),
            clues: self.clues.clone(),
        }
    }

    /// Its pid, if that means the same process here, and the process still lives.
    fn pid(&self) -> Option<u32> {
        let pid = self.recording.process.pid;
        (self.is_alive() && fabtrace_records::is_written_by(&self.path, pid)).then_some(pid)
    }

    /// Finds its interpreter, which takes far longer than a reading does.
    fn prepare(&mut self) {
        if self.python.is_none() && self.is_alive() {
            let found = self.pid().ok_or(Unread::OtherNamespace);
            let found = found.and_then(Python::of);
            // One that ended just now has failed for no reason worth telling.
            self.refresh();
            self.clues.unread = found.as_ref().err().copied().filter(|_| self.is_alive());
            self.python = found.ok();
        }
    }

    pub(crate) fn take_stack(&mut self) {
        self.prepare();
        if self.pid().is_some()
            && let Some(python) = &mut self.python
            && let Some(Reading {
                mut stack,
                is_locked,
            }) = python.read()
        {
            python.follow_loader(&mut stack);
            self.clues.is_steady =
                (self.clues.stack.as_ref()).is_some_and(|last| last.value == stack);
            (self.clues.stack, self.is_locked) = (Some(seen(stack)), is_locked);
        }
    }

    pub(crate) fn sample(&mut self) {
        let Some(Reading { stack, .. }) = self.python.as_mut().and_then(Python::read) else {
            return;
        };
        let mut samples = self.clues.samples.take().unwrap_or_default().value;
        match samples.iter_mut().find(|sample| sample.stack == stack) {
            Some(sample) => sample.count += 1,
            None => samples.push(Sample { count: 1, stack }),
        }
        self.clues.samples = Some(seen(samples));
    }

    /// A dump needs the interpreter's lock, and older releases of PyTorch would wait for that on the
    /// thread that ends a job whose watchdog hangs. So a rank that holds it is not asked.
    pub(crate) fn ask_for_flight_dump(&mut self) -> Option<Asked> {
        let can_answer = !self.is_locked && self.recording.moment.liveness == Liveness::Running;
        self.owes_dump = !can_answer;
        can_answer.then(|| self.find_flight_recorder()?.ask())?
    }

    pub(crate) fn find_flight_recorder(&mut self) -> Option<Listener> {
        let listener = Listener::of(self.pid()?, self.recording.mode())?;
        self.clues.flight_dump = listener.dump.to_str().map(PathBuf::from);
        Some(listener)
    }

    /// Writes its clues beside its live file, where they outlast us and the rank.
    pub(crate) fn keep(&self) {
        let _ = self.clues.save(&clues_beside(&self.path), 0o600);
    }

    pub(crate) fn discard(&self) {
        let _ = fs::remove_file(clues_beside(&self.path));
    }

    /// Reads them as the rank sees them, since it may have a network namespace of its own.
    pub(crate) fn read_nics(&mut self) {
        self.add_nics(|_| None);
    }

    /// The same, as the state from which later readings have changed.
    pub(crate) fn read_nics_at_start(&mut self) {
        self.add_nics(|nic| Some(Box::new(nic.clone())));
    }

    fn add_nics(&mut self, at_start: fn(&Nic) -> Option<Box<Nic>>) {
        let Some(pid) = self.pid() else { return };
        let mut nics = nics::read(Path::new(&format!("/proc/{pid}/root/sys")));
        nics.iter_mut().for_each(|nic| nic.at_start = at_start(nic));
        self.clues.merge(Clues {
            nics: (!nics.is_empty()).then(|| seen(nics)),
            ..Clues::default()
        });
    }

    /// The UUIDs of its GPUs.
    pub(crate) fn gpus(&self) -> BTreeSet<String> {
        let uuids = self.recording.communicators.iter().map(|c| c.open.gpu);
        let uuids = uuids.map(|uuid| uuid.to_string());
        uuids.filter(|uuid| !uuid.is_empty()).collect()
    }

    pub(crate) fn read_gpus(&mut self, gpus: &mut Gpus) {
        let found = Vec::from_iter(self.gpus().iter().filter_map(|uuid| gpus.read(uuid)));
        self.clues.merge(Clues {
            gpus: (!found.is_empty()).then(|| seen(found)),
            ..Clues::default()
        });
    }
}

/// What the names of all files of the process begin with.
fn stem(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    stem.trim_end_matches("-exit").to_owned()
}

fn clues_beside(path: &Path) -> PathBuf {
    path.with_file_name(format!("{}.{CLUES_EXTENSION}", stem(path)))
}
