//! Finds recorder files, and keeps a summary of the best one of each process.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::UNIX_EPOCH;
use std::{fs, io, thread};

use fabtrace_clues::Clues;
use fabtrace_records::{CLUES_EXTENSION, EXTENSION, Recording};
use rustc_hash::FxHashMap;

use crate::pytorch::{Dumps, Origin};
use crate::summary::{self, Process};
use crate::{Collection, Options, SUMMARIES_EXTENSION, words};

/// Each reader holds one whole file at a time.
const MAX_READERS: usize = 8;
/// How many levels of subfolders are searched.
const MAX_DEPTH: usize = 3;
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
    /// No job has [`Options::job_id`].
    #[error("no job has the id '{wanted}'; {}", known_ids(.known))]
    NoSuchId {
        /// The id.
        wanted: String,
        /// Those that there are.
        known: BTreeSet<String>,
    },
    /// [`Options::job`] is out of range.
    #[error("no such job: the files hold {}", words::count(*.jobs, "job"))]
    NoSuchJob {
        /// How many there are.
        jobs: usize,
    },
}

fn known_ids(ids: &BTreeSet<String>) -> String {
    match words::printable(&words::list(ids.iter().cloned())) {
        list if list.is_empty() => "none has an id, which FABTRACE_JOB_ID can give".to_owned(),
        list => format!("on record: {list}"),
    }
}

#[derive(Debug, Default)]
pub(crate) struct Loaded {
    pub(crate) found: Collection,
    pub(crate) dumps: Dumps,
    /// What could not be read.
    pub(crate) notes: Vec<String>,
}

#[derive(Debug, Default)]
struct Collector {
    found: Collection,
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
        let ours = [EXTENSION, CLUES_EXTENSION, SUMMARIES_EXTENSION];
        match entries(path, depth(options)) {
            Ok(found) => files.extend(
                found
                    .into_iter()
                    .filter(|it| ours.iter().any(|e| has_extension(it, e))),
            ),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => collector.reject(path, error),
        }
    }
    let Collector {
        mut found,
        mut clues,
        mut unusable,
    } = read_all(&files, collector, options);

    unusable.sort();
    if unusable.len() > NAMED + 1 {
        let more = unusable.split_off(NAMED).len();
        unusable.push(format!("{more} more files were passed over."));
    }
    for process in found.processes.values_mut() {
        process
            .clues
            .merge(clues.remove(&process.id).unwrap_or_default());
        process.clues.process = process.id;
    }
    match (found.is_empty(), unusable.is_empty()) {
        (true, true) => {
            let places = words::list(paths.iter().map(|path| path.display().to_string()));
            Err(Error::Empty { places })
        }
        (true, false) => Err(Error::Unusable { reasons: unusable }),
        (false, _) => Ok(Loaded {
            found,
            dumps: find_dumps(paths, options),
            notes: unusable,
        }),
    }
}

/// The Flight Recorder dumps among these files and in these folders.
pub(crate) fn find_dumps(paths: &[PathBuf], options: &Options<'_>) -> Dumps {
    let mut dumps = Dumps::default();
    for path in paths {
        dumps.offer(path, Origin::Named);
        for entry in entries(path, depth(options)).into_iter().flatten() {
            dumps.offer(&entry, Origin::InFolder);
        }
    }
    dumps
}

fn depth(options: &Options<'_>) -> usize {
    if options.is_flat { 0 } else { MAX_DEPTH }
}

/// What is in a folder, and down to `depth` in its subfolders. Links to folders are not followed, and
/// a subfolder that cannot be read is another user's.
fn entries(dir: &Path, depth: usize) -> io::Result<BTreeSet<PathBuf>> {
    let mut paths = BTreeSet::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        match entry.file_type().is_ok_and(|it| it.is_dir()) && depth > 0 {
            true => paths.extend(entries(&entry.path(), depth - 1).unwrap_or_default()),
            false => _ = paths.insert(entry.path()),
        }
    }
    Ok(paths)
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
    let depth = summary::depth(records);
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
            } else if has_extension(path, SUMMARIES_EXTENSION) {
                match Collection::load(path) {
                    Ok(more) => collector().found.extend(more),
                    Err(error) => collector().reject(path, error),
                }
            } else {
                match Recording::load(path).map(|recording| Process::new(&recording, depth)) {
                    Ok(process) if process.alive < since => {}
                    Ok(process) => collector().found.keep(process),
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
