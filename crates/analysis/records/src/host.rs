//! All the recorders of one host, read from outside.

use std::path::{Path, PathBuf};
use std::{fs, io};

use fabtrace_rundir::RunDir;
use fabtrace_sink::event::Process;

use crate::{EXTENSION, Gap, LoadError, Moment, Recording};

/// What became of one file of the run folder.
#[derive(Debug)]
pub struct Copied {
    /// The file.
    pub from: PathBuf,
    /// Its dump, or why there is none.
    pub dump: Result<Dump, LoadError>,
}

/// A dump that [`snapshot`] wrote.
#[derive(Debug)]
pub struct Dump {
    /// Where it is.
    pub path: PathBuf,
    /// Whose it is.
    pub process: Process,
    /// How the process was.
    pub moment: Moment,
    /// How many requests it had open.
    pub requests: usize,
    /// How many operations it had open.
    pub operations: usize,
    /// What the dump lacks.
    pub gaps: Vec<Gap>,
}

/// Dumps every file of the run folder into `out_dir`, which is made if there are any.
pub fn snapshot(run_dir: &Path, out_dir: &Path) -> io::Result<Vec<Copied>> {
    let mut copies = Vec::new();
    for_each_file(run_dir, Recording::load, |from, loaded| {
        let dump = match loaded {
            Ok(recording) => Ok(save(recording, &from, out_dir)?),
            Err(error) => Err(error),
        };
        copies.push(Copied { from, dump });
        Ok(())
    })?;
    Ok(copies)
}

/// The tables of every readable file of the run folder.
pub fn survey(run_dir: &Path) -> io::Result<Vec<Recording>> {
    let mut recordings = Vec::new();
    for_each_file(run_dir, Recording::load_tables, |_, loaded| {
        recordings.extend(loaded);
        Ok(())
    })?;
    Ok(recordings)
}

/// A folder that is missing holds nothing, and a file that has just gone is passed over.
fn for_each_file(
    run_dir: &Path,
    load: fn(&Path) -> Result<Recording, LoadError>,
    mut visit: impl FnMut(PathBuf, Result<Recording, LoadError>) -> io::Result<()>,
) -> io::Result<()> {
    let dir = match RunDir::open(run_dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        dir => dir?,
    };
    for entry in dir.files(EXTENSION)? {
        match load(&entry) {
            Err(LoadError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {}
            loaded => visit(run_dir.join(entry.file_name().unwrap_or_default()), loaded)?,
        }
    }
    Ok(())
}

fn save(recording: Recording, from: &Path, out_dir: &Path) -> io::Result<Dump> {
    let stem = from.file_stem().unwrap_or_default().to_string_lossy();
    // A snapshot of a snapshot keeps its name, should the two folders be one.
    let stem = stem.trim_end_matches("-snapshot");
    let path = out_dir.join(format!("{stem}-snapshot.{EXTENSION}"));
    let saved = fs::create_dir_all(out_dir).and_then(|()| recording.save(&path));
    saved.map_err(|error| {
        let message = format!("cannot write {}: {error}", path.display());
        io::Error::new(error.kind(), message)
    })?;
    Ok(Dump {
        path,
        process: recording.process,
        moment: recording.moment,
        requests: recording.requests.len(),
        operations: recording.operations.len(),
        gaps: recording.gaps,
    })
}
