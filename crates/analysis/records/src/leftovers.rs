//! Keeps what ended processes leave in the run folder and in shared memory within bounds.
//!
//! Any number of processes may do this at once, and a failure here harms nothing.

use std::cmp::Reverse;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use fabtrace_rundir::RunDir;

use crate::area::{Area, Home};
use crate::file::{self, UNFINISHED};
use crate::{CLUES_EXTENSION, Depth, EXTENSION, Liveness, Recording, live, liveness};

const MAX_FILES: usize = 32;
const MAX_BYTES: u64 = 1 << 30;
/// Of the room that the job has not taken. NCCL needs shared memory too.
const MAX_SHARE_OF_ROOM: u64 = 8;
/// How long an area stays if its run folder may be in another mount namespace.
const UNSEEN_FOR: Duration = Duration::from_secs(24 * 3600);
/// No file takes this long to make.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// Removes the oldest files of ended processes, until the rest are within the bounds, and the clues
/// and areas that have no file left.
pub fn prune(dir: &RunDir) {
    let paths = dir.files(EXTENSION).unwrap_or_default().into_iter();
    let mut files = Vec::from_iter(paths.filter_map(|path| Some((of_ended_process(&path)?, path))));
    files.sort_by_key(|(metadata, _)| Reverse((metadata.mtime(), metadata.mtime_nsec())));
    let taken = |file: &fs::Metadata| file.blocks().saturating_mul(512);
    let room = (files.iter().map(|(file, _)| taken(file)))
        .fold(fabtrace_rundir::room(&dir.entry("")), u64::saturating_add);
    let budget = MAX_BYTES.min(room / MAX_SHARE_OF_ROOM);
    let mut bytes = 0_u64;
    for (newer, (metadata, path)) in files.iter().enumerate() {
        bytes = bytes.saturating_add(taken(metadata));
        if newer >= MAX_FILES || bytes > budget {
            let _ = fs::remove_file(path);
        }
    }
    for clues in dir.files(CLUES_EXTENSION).unwrap_or_default() {
        let stem = clues.with_extension("").display().to_string();
        let has = |ending| Path::new(&format!("{stem}{ending}.{EXTENSION}")).exists();
        if !has("") && !has("-exit") {
            let _ = fs::remove_file(clues);
        }
    }
    for path in dir.files(UNFINISHED).unwrap_or_default() {
        let modified = fs::metadata(&path).and_then(|file| file.modified());
        let age = modified.ok().and_then(|at| at.elapsed().ok());
        // A look at the lock holds it for a moment, in which a new file's maker could not take it.
        if age.is_some_and(|age| age > ABANDONED_AFTER) && of_ended_process(&path).is_some() {
            let _ = fs::remove_file(path);
        }
    }
    prune_areas();
}

/// Removes the areas of ended processes whose files have gone, from whichever run folder, and
/// then the oldest of the others until they are within the bound.
fn prune_areas() {
    let mut kept = Vec::new();
    for (area, home, memory) in Area::abandoned() {
        let tables = live::read(memory.words(), Depth::Tables);
        let ended_ns = tables.map_or(0, |tables| tables.moment.heartbeat_wall_ns);
        let age = Duration::from_nanos(file::wall_ns().saturating_sub(ended_ns));
        match has_file(&home).unwrap_or(age < UNSEEN_FOR) {
            true => kept.push((ended_ns, area, memory)),
            false => area.remove(),
        }
    }
    kept.sort_by_key(|&(ended_ns, ..)| Reverse(ended_ns));
    let mut bytes = 0;
    for (_, area, memory) in kept {
        bytes += size_of_val(memory.words()) as u64;
        if bytes > MAX_BYTES {
            area.remove();
        }
    }
}

/// Whether an area's file exists, if its file system can be seen from here.
fn has_file(home: &Home) -> Option<bool> {
    let found = |path| Some((path, fs::metadata(path).ok()?));
    let (nearest, metadata) = home.path.ancestors().find_map(found)?;
    (metadata.dev() == home.device).then_some(nearest == home.path)
}

fn of_ended_process(path: &Path) -> Option<fs::Metadata> {
    let file = file::open(path).ok()?;
    (liveness::is_held(&file) == Some(false)).then(|| file.metadata().ok())?
}

/// Removes the notes of clean exits that no other file here needs.
///
/// A rank that exits early holds its peers up as surely as one that dies, so its note stays while
/// a rank that it worked with runs, or has ended badly. The last clean exit of a job removes all.
pub fn sweep_notes(dir: &RunDir) {
    let paths = dir.files(EXTENSION).unwrap_or_default().into_iter();
    let (notes, others): (Vec<_>, Vec<_>) = paths
        .filter_map(|path| Some((Recording::load_tables(&path).ok()?, path)))
        .partition(|(file, _)| file.moment.liveness == Liveness::Exited && !file.is_troubled());
    for (note, path) in notes {
        // A rank that is exiting right now still looks after its live file.
        let is_held = || file::open(&path).is_ok_and(|it| liveness::is_held(&it) == Some(true));
        if !others.iter().any(|(other, _)| worked_with(&note, other)) && !is_held() {
            let _ = fs::remove_file(path);
        }
    }
}

fn worked_with(one: &Recording, other: &Recording) -> bool {
    let is_peer = |conn: &crate::Connection| conn.open.peer_process == other.process.process;
    let is_shared = |comm: &crate::Communicator| {
        let mut theirs = other.communicators.iter();
        theirs.any(|theirs| theirs.open.comm == comm.open.comm)
    };
    one.connections.iter().any(is_peer) || one.communicators.iter().any(is_shared)
}
