//! Finds the run folders, and the process that writes each live file.
//!
//! A rank holds a lock on its live file, and the kernel lists all locks with their holders. That leads
//! to every rank that we may see, whatever its user, its container or its `FABTRACE_RUN_DIR`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use fabtrace_records::EXTENSION;

use crate::folder::{FileId, Folder};
use crate::process::{self, Process};

/// Where run folders are by default, and what their names begin with.
const DEFAULT_FOLDERS: (&str, &str) = ("/dev/shm", "fabtrace-");
/// How many folders of one user are searched, and how many live files one process may have.
const MAX_FOLDERS: usize = 256;
const MAX_RECORDS: usize = 4;

/// Which ranks an agent serves.
#[derive(Debug, Clone)]
pub enum Scope {
    /// All that it may see.
    Host,
    /// Those of one run folder.
    Folder(PathBuf),
}

#[derive(Debug)]
pub(crate) struct Search {
    scope: Scope,
    /// By holder and inode. Most are nothing of ours.
    locks: BTreeMap<(u32, u64), Option<Lead>>,
}

/// A live file that a process has open.
#[derive(Debug)]
struct Lead {
    file: FileId,
    folder: Rc<Folder>,
}

impl Search {
    pub(crate) fn new(scope: Scope) -> Self {
        let locks = BTreeMap::new();
        Self { scope, locks }
    }

    /// The folders that may hold records now, by owner and id.
    pub(crate) fn folders(&mut self) -> BTreeMap<(u32, FileId), Rc<Folder>> {
        let (mut folders, mut counts) = (BTreeMap::new(), BTreeMap::<u32, usize>::new());
        let mut add = |folder: Rc<Folder>| {
            let count = counts.entry(folder.owner).or_default();
            if *count < MAX_FOLDERS {
                *count += usize::from(folders.insert((folder.owner, folder.id), folder).is_none());
            }
        };
        match &self.scope {
            Scope::Folder(path) => Folder::open(path, Path::new(""))
                .into_iter()
                .map(Rc::new)
                .for_each(add),
            Scope::Host => {
                self.read_locks();
                self.leads()
                    .for_each(|(_, lead)| add(Rc::clone(&lead.folder)));
                default_folders().map(Rc::new).for_each(add);
            }
        }
        folders
    }

    /// The process that holds the lock on this live file.
    pub(crate) fn writer_of(&mut self, file: FileId) -> Option<Process> {
        let find = |search: &Self| Process::open(search.leads().find(|(_, it)| it.file == file)?.0);
        find(self).or_else(|| {
            self.read_locks();
            find(self)
        })
    }

    fn leads(&self) -> impl Iterator<Item = (u32, &Lead)> {
        (self.locks.iter()).filter_map(|(&(pid, _), lead)| Some((pid, lead.as_ref()?)))
    }

    fn read_locks(&mut self) {
        let table = fs::read_to_string("/proc/locks").unwrap_or_default();
        let locks = BTreeSet::from_iter(table.lines().filter_map(exclusive_lock));
        self.locks.retain(|lock, _| locks.contains(lock));
        let new = Vec::from_iter(locks.into_iter().filter(|it| !self.locks.contains_key(it)));
        for locks in new.chunk_by(|a, b| a.0 == b.0) {
            let pid = locks[0].0;
            let root = process::folder_of(pid).join("root");
            let open = Vec::from_iter(process::open_records(pid).take(MAX_RECORDS));
            for &lock in locks {
                let lead = match open.iter().find(|&&((_, inode), _)| inode == lock.1) {
                    // A live file is locked a moment before it gets its name.
                    Some((_, path)) if path.extension() != Some(EXTENSION.as_ref()) => continue,
                    found => found.and_then(|(file, path)| {
                        let folder = Rc::new(Folder::open(&root, path.parent()?).ok()?);
                        Some(Lead {
                            file: *file,
                            folder,
                        })
                    }),
                };
                self.locks.insert(lock, lead);
            }
        }
    }
}

/// The holder and the inode in a line such as `1: FLOCK ADVISORY WRITE 4711 00:1a:52 0 EOF`.
fn exclusive_lock(line: &str) -> Option<(u32, u64)> {
    match Vec::from_iter(line.split_ascii_whitespace())[..] {
        [_, "FLOCK", _, "WRITE", pid, file, ..] => {
            Some((pid.parse().ok()?, file.rsplit(':').next()?.parse().ok()?))
        }
        _ => None,
    }
}

/// These hold the records of ranks that ended before the agent started.
fn default_folders() -> impl Iterator<Item = Folder> {
    let (parent, prefix) = DEFAULT_FOLDERS;
    let names = fs::read_dir(parent)
        .into_iter()
        .flatten()
        .flatten()
        .map(|it| it.file_name());
    names
        .filter(move |name| name.to_string_lossy().starts_with(prefix))
        .filter_map(move |name| Folder::open(Path::new(parent), Path::new(&name)).ok())
}
