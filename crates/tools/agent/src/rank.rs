//! One rank: while its file is open, and after that.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fabtrace_clues::Clues;
use fabtrace_diagnose::{Packed, Place, Pulse};
use fabtrace_examine::Visit;
use fabtrace_records::{CLUES_EXTENSION, Depth, Liveness, LoadError, Recording, Stranger, is_held};

use crate::folder::{Folder, id_of};
use crate::process::Process;
use crate::search::Search;

/// No larger record is read, since the agent must hold all of it.
const MAX_BYTES: u64 = 64 << 20;
/// How many GPUs of one rank are read.
const MAX_GPUS: usize = 16;
const MAX_CLUES_BYTES: u64 = 1 << 20;
/// A shorter stall gets no visit. A longer one gets another each time that it has grown fourfold.
const FIRST_VISIT: f64 = 2.0;
/// For how long after a rank's end `fabtrace run` may still note how it ended.
const SETTLING: Duration = Duration::from_millis(1500);

/// A rank whose file is open.
#[derive(Debug)]
pub(crate) struct Followed {
    file: File,
    name: OsString,
    folder: Rc<Folder>,
    process: Option<Process>,
    pub(crate) user: u32,
    /// As of the last look.
    pub(crate) pulse: Pulse,
    is_stalled: bool,
    /// The UUIDs of its GPUs, once it has a communicator.
    gpus: Option<BTreeSet<String>>,
    pub(crate) clues: Clues,
    /// For how many seconds it must have stalled to be due a visit. `None` before the first.
    visit_at: Option<f64>,
    ended: Option<Instant>,
}

/// All that is kept of a rank that has ended. It needs no file.
#[derive(Debug)]
pub(crate) struct Ended {
    pulse: Pulse,
    since: Instant,
    pub(crate) summary: Packed,
    /// A dump.
    tables: Vec<u8>,
}

impl Followed {
    /// `None` if the file is whole, and only a copy of some earlier moment.
    pub(crate) fn open(
        folder: &Rc<Folder>,
        name: &OsStr,
        search: &mut Search,
    ) -> Result<Option<Self>, LoadError> {
        let file = folder.file(name)?;
        let metadata = file.metadata()?;
        let is_live = is_held(&file) == Some(true);
        let mut rank = Self {
            process: is_live
                .then(|| search.writer_of(id_of(&metadata)))
                .flatten(),
            file,
            name: name.to_owned(),
            folder: Rc::clone(folder),
            user: metadata.uid(),
            is_stalled: false,
            gpus: None,
            pulse: Pulse::default(),
            clues: Clues::default(),
            visit_at: None,
            ended: None,
        };
        rank.take(&rank.read(Depth::Tables)?)?;
        rank.clues.process = rank.pulse.process;
        Ok((is_live || rank.pulse.has_ended()).then_some(rank))
    }

    /// Reads its tables again. Returns whether it is still worth following. If not, its process may
    /// put a sound file in its place.
    pub(crate) fn refresh(&mut self) -> bool {
        let tables = self.read(Depth::Tables).ok();
        let Some(tables) = tables.filter(|it| it.process.process == self.pulse.process) else {
            return false;
        };
        // The first release does not mark a file that it gives up, as when its recorder is switched off.
        let is_given_up = tables.moment.liveness == Liveness::Dead
            && self.file.metadata().is_ok_and(|file| file.nlink() == 0)
            && self.process.as_ref().is_none_or(Process::is_running);
        !is_given_up && self.take(&tables).is_ok()
    }

    fn take(&mut self, tables: &Recording) -> Result<(), LoadError> {
        (self.pulse, self.is_stalled) = contain(|| {
            let pulse = Pulse::new(tables, self.user, self.pod());
            let is_stalled =
                pulse.still >= FIRST_VISIT && fabtrace_diagnose::stall(tables).is_some();
            Ok((pulse, is_stalled))
        })?;
        let uuids = tables
            .communicators
            .iter()
            .map(|it| it.open.gpu.to_string());
        let uuids = BTreeSet::from_iter(uuids.filter(|uuid| !uuid.is_empty())).into_iter();
        self.gpus = (!tables.communicators.is_empty()).then(|| uuids.take(MAX_GPUS).collect());
        self.ended = (self.pulse.has_ended()).then(|| self.ended.unwrap_or_else(Instant::now));
        Ok(())
    }

    fn pod(&self) -> Option<String> {
        self.process.as_ref()?.pod.clone()
    }

    fn read(&self, depth: Depth) -> Result<Recording, LoadError> {
        let stranger = Stranger {
            pid: self.process.as_ref().map(|it| it.pid),
            max_bytes: MAX_BYTES,
        };
        let read = || contain(|| Recording::load_open(&self.file, depth, stranger));
        match &self.process {
            Some(process) => process.among_its_areas(read),
            None => read(),
        }
    }

    /// Its summary as of now.
    pub(crate) fn summary(&self, node: &str) -> Option<Packed> {
        let place = Place {
            node: Some(node.to_owned()),
            pod: self.pod(),
            user: Some(self.user),
        };
        let mut clues = self.clues.clone();
        clues.merge(self.clues_beside().unwrap_or_default());
        let recording = self.read(Depth::Everything).ok()?;
        contain(|| Ok(Packed::summary(&recording, place, clues))).ok()
    }

    /// The dump of its tables as of now.
    pub(crate) fn tables(&self) -> Option<Vec<u8>> {
        self.read(Depth::Tables).ok().map(|tables| tables.to_dump())
    }

    /// Those that `fabtrace run` has taken.
    fn clues_beside(&self) -> Option<Clues> {
        let name = Path::new(&self.name).with_extension(CLUES_EXTENSION);
        let file = self.folder.file(name.as_os_str()).ok()?;
        let is_its_own = file.metadata().ok()?.uid() == self.user;
        let clues = is_its_own
            .then(|| Clues::read(file.take(MAX_CLUES_BYTES)))?
            .ok()?;
        (clues.process == self.pulse.process).then_some(clues)
    }

    /// The visit that it is due, which is then taken as made.
    pub(crate) fn due_visit(&mut self) -> Option<Visit> {
        let process = self
            .process
            .as_ref()
            .filter(|it| self.ended.is_none() && it.is_running())?;
        let visit = |is_stalled| Visit {
            process: self.pulse.process,
            pid: process.pid,
            gpus: self.gpus.clone().unwrap_or_default(),
            is_stalled,
        };
        let still = self.pulse.still;
        let (visit, next) = match self.visit_at {
            None if self.gpus.is_none() && still < FIRST_VISIT => return None,
            None => (Some(visit(false)), FIRST_VISIT),
            // A new stall has begun, if the last is no longer as old as it was.
            Some(at) if still < at / 4.0 => (None, FIRST_VISIT),
            Some(at) if still >= at && self.is_stalled => (Some(visit(true)), 4.0 * still),
            Some(at) => (None, at),
        };
        self.visit_at = Some(next);
        visit
    }

    /// Whether its file will not change again.
    pub(crate) fn has_settled(&self) -> bool {
        let is_long_dead = self.process.is_none() && self.pulse.silent >= SETTLING.as_secs_f64();
        (self.ended).is_some_and(|since| is_long_dead || since.elapsed() >= SETTLING)
    }

    pub(crate) fn end(self, node: &str) -> Option<Ended> {
        Some(Ended {
            summary: self.summary(node)?,
            tables: self.tables()?,
            since: Instant::now(),
            pulse: self.pulse,
        })
    }
}

impl Ended {
    pub(crate) fn pulse(&self) -> Pulse {
        self.pulse.after(self.since.elapsed().as_secs_f64())
    }

    /// The dump of its tables, as if it were taken now.
    pub(crate) fn tables(&self) -> Option<Vec<u8>> {
        let mut tables = Recording::from_dump(&self.tables, MAX_BYTES).ok()?;
        let taken = &mut tables.moment.taken_wall_ns;
        *taken = taken.saturating_add(self.since.elapsed().as_nanos() as u64);
        Some(tables.to_dump())
    }

    pub(crate) fn size(&self) -> usize {
        self.summary.size() + self.tables.len()
    }
}

/// A file that makes its reader panic costs only itself.
fn contain<T>(read: impl FnOnce() -> Result<T, LoadError>) -> Result<T, LoadError> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or(Err(LoadError::Damaged))
}
