//! Finds recorder files, and keeps a summary of the best one of each process.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::UNIX_EPOCH;
use std::{fs, io, thread};

use fabtrace_clues::Clues;
use fabtrace_records::{CLUES_EXTENSION, EXTENSION, Recording};
use rustc_hash::FxHashMap;

use crate::pytorch::{Dumps, Origin};
use crate::summary::Process;
use crate::{Options, words};

/// Each reader holds one whole file at a time.
const MAX_READERS: usize = 8;
/// The latest operations of each process are kept one by one: this many of each,
const OPS_EACH: RangeInclusive<usize> = 512..=8192;
/// and where that allows, this many in all.
const OPS_IN_ALL: usize = 1 << 20;
/// How many unusable files are named.
const NAMED: usize = 5;

/// Why there is no report.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is nothing to read.
    #[error(
        "no recorder files in {places}. A job that ends cleanly leaves none; for one that hangs \
         or was killed, run `fabtrace snapshot` on each of its hosts. With --profiler-only there \
         are none until all ranks have joined a communicator"
    )]
    Empty {
        /// Where it looked.
        places: String,
    },
    /// There are files, but none gave a recording.
    #[error("no usable recorder file:\n  {}", .reasons.join("\n  "))]
    Unusable {
        /// What is wrong with them.
        reasons: Vec<String>,
    },
    /// [`Options::job`] is out of range.
    #[error("no such job: the files hold {}", words::count(*.jobs, "job"))]
    NoSuchJob {
        /// How many there are.
        jobs: usize,
    },
}

#[derive(Debug)]
pub(crate) struct Loaded {
    pub(crate) processes: Vec<Process>,
    pub(crate) dumps: Dumps,
    /// What could not be read.
    pub(crate) notes: Vec<String>,
}

#[derive(Debug, Default)]
struct Collector {
    best: FxHashMap<u64, Process>,
    clues: FxHashMap<u64, Clues>,
    unusable: Vec<String>,
}

impl Collector {
    fn reject(&mut self, path: &Path, why: impl std::fmt::Display) {
        let line = format!("{} was passed over: {why}.", path.display());
        self.unusable.push(words::printable(&line));
    }

    fn add_clues(&mut self, clues: Clues) {
        self.clues.entry(clues.process).or_default().merge(clues);
    }

    fn keep(&mut self, process: Process) {
        match self.best.entry(process.id) {
            Entry::Vacant(slot) => drop(slot.insert(process)),
            Entry::Occupied(mut slot) if process.supersedes(slot.get()) => {
                slot.insert(process);
            }
            Entry::Occupied(_) => {}
        }
    }
}

pub(crate) fn load(paths: &[PathBuf], options: &Options<'_>) -> Result<Loaded, Error> {
    let mut collector = Collector::default();
    let mut files = Vec::new();
    for path in paths {
        if path.is_file() {
            let is_dump = Dumps::default().offer(path, Origin::Named);
            files.extend((!is_dump).then(|| path.clone()));
            continue;
        }
        let ours = [EXTENSION, CLUES_EXTENSION];
        match entries(path) {
            Ok(found) => files.extend(found.filter(|it| ours.iter().any(|e| has_extension(it, e)))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => collector.reject(path, error),
        }
    }
    let Collector {
        best,
        mut clues,
        mut unusable,
    } = read_all(&files, collector, options);

    unusable.sort();
    if unusable.len() > NAMED + 1 {
        let more = unusable.split_off(NAMED).len();
        unusable.push(format!("{more} more files were passed over."));
    }
    let mut processes: Vec<Process> = best.into_values().collect();
    for process in &mut processes {
        process.clues = clues.remove(&process.id).unwrap_or_default();
    }
    processes.sort_by_key(|process| (process.rank, process.pid, process.id));
    match (processes.is_empty(), unusable.is_empty()) {
        (true, true) => {
            let places = words::list(paths.iter().map(|path| path.display().to_string()));
            Err(Error::Empty { places })
        }
        (true, false) => Err(Error::Unusable { reasons: unusable }),
        (false, _) => Ok(Loaded {
            processes,
            dumps: find_dumps(paths),
            notes: unusable,
        }),
    }
}

/// The Flight Recorder dumps among these files and in these folders.
pub(crate) fn find_dumps(paths: &[PathBuf]) -> Dumps {
    let mut dumps = Dumps::default();
    for path in paths {
        dumps.offer(path, Origin::Named);
        for entry in entries(path).into_iter().flatten() {
            dumps.offer(&entry, Origin::InFolder);
        }
    }
    dumps
}

fn entries(dir: &Path) -> io::Result<impl Iterator<Item = PathBuf> + use<>> {
    let paths = fs::read_dir(dir)?.map(|entry| Ok(entry?.path()));
    Ok(paths.collect::<io::Result<BTreeSet<_>>>()?.into_iter())
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

fn read_all(files: &[PathBuf], collector: Collector, options: &Options<'_>) -> Collector {
    let since = (options.since)
        .and_then(|since| since.duration_since(UNIX_EPOCH).ok())
        .map_or(0.0, |since| since.as_secs_f64());
    let is_clues = |path: &Path| has_extension(path, CLUES_EXTENSION);
    let records = files.iter().filter(|path| !is_clues(path)).count();
    let depth = (OPS_IN_ALL / records.max(1)).clamp(*OPS_EACH.start(), *OPS_EACH.end());
    let collector = Mutex::new(collector);
    let next = AtomicUsize::new(0);
    let read = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(path) = files.get(index) else { break };
            let collector = || collector.lock().expect("no reader panics");
            if is_clues(path) {
                match Clues::load(path) {
                    Ok(clues) => collector().add_clues(clues),
                    Err(error) => collector().reject(path, error),
                }
            } else {
                match Recording::load(path).map(|recording| Process::new(&recording, depth)) {
                    Ok(process) if process.alive < since => {}
                    Ok(process) => collector().keep(process),
                    Err(error) => collector().reject(path, error),
                }
            }
            if let Some(progress) = options.progress {
                progress(index + 1, files.len());
            }
        }
    };
    let readers = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        for _ in 1..readers.min(MAX_READERS).min(files.len()) {
            // With fewer threads the work only takes longer.
            let _ = thread::Builder::new().spawn_scoped(scope, read);
        }
        read();
    });
    collector.into_inner().expect("no reader panics")
}
