//! Finds the run folders, and the process that writes each live file.
//!
//! A rank holds a lock on its live file, and the kernel lists all locks with their holders. That leads
//! to every rank that we may see, whatever its user, its container or its `FABTRACE_RUN_DIR`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::folder::{FileId, Folder};
use crate::process::{self, Process};

/// Where run folders are by default, and what their names begin with.
const DEFAULT_FOLDERS: (&str, &str) = ("/dev/shm", "fabtrace-");
const MAX_FOLDERS: usize = 1024;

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
    /// By the holder and the kernel's name for the file. Most are nothing of ours.
    locks: BTreeMap<(u32, String), Vec<Lead>>,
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

    /// The folders that may hold records now.
    pub(crate) fn folders(&mut self) -> BTreeMap<FileId, Rc<Folder>> {
        let named = match &self.scope {
            Scope::Folder(path) => Vec::from_iter(Folder::open(path, Path::new("")).map(Rc::new)),
            Scope::Host => {
                self.read_locks();
                default_folders().map(Rc::new).collect()
            }
        };
        let led_to = self
            .locks
            .values()
            .flatten()
            .map(|it| Rc::clone(&it.folder));
        let all = led_to
            .filter(|_| matches!(self.scope, Scope::Host))
            .chain(named);
        all.take(MAX_FOLDERS).map(|it| (it.id, it)).collect()
    }

    /// The process that holds the lock on this live file.
    pub(crate) fn writer_of(&mut self, file: FileId) -> Option<Process> {
        let find = |search: &Self| {
            let mut locks = search.locks.iter();
            let ((pid, _), _) = locks.find(|(_, leads)| leads.iter().any(|it| it.file == file))?;
            Process::open(*pid)
        };
        find(self).or_else(|| {
            self.read_locks();
            find(self)
        })
    }

    fn read_locks(&mut self) {
        let table = fs::read_to_string("/proc/locks").unwrap_or_default();
        let mut known = std::mem::take(&mut self.locks);
        for lock in table.lines().filter_map(exclusive_lock) {
            if let Some(leads) = known.remove(&lock).or_else(|| leads(lock.0, &lock.1)) {
                self.locks.insert(lock, leads);
            }
        }
    }
}

/// The holder and the file of a line such as `1: FLOCK ADVISORY WRITE 4711 00:1a:52 0 EOF`.
fn exclusive_lock(line: &str) -> Option<(u32, String)> {
    match Vec::from_iter(line.split_ascii_whitespace())[..] {
        [_, "FLOCK", _, "WRITE", pid, file, ..] => Some((pid.parse().ok()?, file.to_owned())),
        _ => None,
    }
}

/// `None` if it is too early to say: a live file is locked a moment before it gets its name.
fn leads(pid: u32, locked: &str) -> Option<Vec<Lead>> {
    let inode: u64 = locked.rsplit(':').next()?.parse().ok()?;
    let root = process::folder_of(pid).join("root");
    let mut leads = Vec::new();
    for (file, path) in process::open_records(pid).filter(|&((_, it), _)| it == inode) {
        if path.extension()? != fabtrace_records::EXTENSION {
            return None;
        }
        let folder = path.parent().and_then(|it| Folder::open(&root, it).ok());
        leads.extend(folder.map(Rc::new).map(|folder| Lead { file, folder }));
    }
    Some(leads)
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
