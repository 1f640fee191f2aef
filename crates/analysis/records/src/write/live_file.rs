//! Makes this process's live file, and removes it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use fabtrace_guest::fork::Private;
use fabtrace_rundir::RunDir;
use fabtrace_sink::event::Process;
use rustix::process::{Resource, getrlimit};

use super::Store;
use crate::file::unfinished_file;
use crate::layout::header;
use crate::shared::cell;
use crate::shared::mapping::Mapping;
use crate::{EXTENSION, liveness};

/// This process's live file. It is removed when this is dropped, unless it is kept.
#[derive(Debug)]
pub struct LiveFile {
    store: Arc<Store>,
    path: PathBuf,
    /// An opening of its own: forked children inherit the mapping, and with it the one mapped.
    lock: Private<File>,
    kept: bool,
}

impl LiveFile {
    /// Makes a file of `size` bytes, whose first heartbeat is at these times of the event clock and
    /// the wall clock.
    pub fn create(
        dir: &RunDir,
        stem: &str,
        size: usize,
        process: Process,
        settings: &[(&str, &str)],
        (now_ns, wall_ns): (u64, u64),
    ) -> io::Result<Self> {
        let file = unfinished_file(&dir.entry(""), 0o600)?;
        let lock = Private::open(|| File::options().write(true).open(file.path()))?;
        lock.try_lock()?;
        allocate(file.as_file(), size)?;
        let store = Store::new(Mapping::shared(file.as_file())?, process, settings);
        cell::store(&store.words()[header::PLACE..], &liveness::place(&lock)?);
        store.set(header::BIRTH, liveness::own_birth());
        store.set_started(now_ns);
        store.beat(now_ns, wall_ns);
        // Only now can it be seen, whole and locked.
        let path = dir.entry(format!("{stem}.{EXTENSION}"));
        file.persist(&path)?;
        Ok(Self {
            store: Arc::new(store),
            path,
            lock,
            kept: false,
        })
    }

    /// Its memory.
    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    /// Has it outlast this value.
    pub fn keep(&mut self) {
        self.kept = true;
    }

    /// Removes it now. Its memory stays usable.
    pub fn remove(&self) {
        // If the sink was switched on again meanwhile, the name belongs to a new file.
        let inode = |metadata: io::Result<fs::Metadata>| metadata.map(|found| found.ino()).ok();
        if inode(fs::metadata(&self.path)) == inode(self.lock.metadata()) {
            // A file that stays is pruned later.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Drop for LiveFile {
    fn drop(&mut self) {
        if !self.kept {
            self.remove();
        }
    }
}

/// Writes every block, so that a lack of room is an error now and not a SIGBUS later.
fn allocate(mut file: &File, size: usize) -> io::Result<()> {
    // Writing past this limit would raise SIGXFSZ.
    if let Some(limit) = getrlimit(Resource::Fsize).current
        && limit < size as u64
    {
        return Err(io::Error::other(format!("ulimit -f allows {limit} bytes")));
    }
    let zeros = vec![0; 64 << 10];
    for start in (0..size).step_by(zeros.len()) {
        file.write_all(&zeros[..zeros.len().min(size - start)])?;
    }
    Ok(())
}
