//! Makes this process's live file, and removes it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use fabtrace_rundir::RunDir;
use fabtrace_sink::runtime::fork::Private;
use fabtrace_sink::runtime::{Context, StartError, clock};
use rustix::process::{Resource, getrlimit};

use super::leftovers;
use crate::file::unfinished_file;
use crate::layout::header;
use crate::shared::cell;
use crate::shared::mapping::Mapping;
use crate::write::Store;
use crate::{EXTENSION, liveness};

/// The file is removed when this is dropped, unless it is kept.
pub(super) struct LiveFile {
    pub(super) store: Arc<Store>,
    pub(super) dir: RunDir,
    path: PathBuf,
    /// An opening of its own: forked children inherit the mapping, and with it the one mapped.
    lock: Private<File>,
    kept: bool,
}

impl LiveFile {
    pub(super) fn create(context: &Context) -> Result<Self, StartError> {
        let dir = RunDir::create(&fabtrace_rundir::locate(&context.settings)).map_err(|error| {
            StartError::new(error, "set FABTRACE_RUN_DIR to a folder of your own")
        })?;
        leftovers::prune(&dir);
        let path = dir.entry(format!("{}.{EXTENSION}", context.file_stem()));
        let size = context.settings.recorder_size;

        let make = || {
            let file = unfinished_file(&dir.entry(""), 0o600)?;
            let lock = Private::new(File::options().write(true).open(file.path())?);
            lock.try_lock()?;
            allocate(file.as_file(), size)?;
            let mapping = Mapping::shared(file.as_file())?;
            let store = Store::new(mapping, context.process, &context.effective);
            cell::store(&store.words()[header::PLACE..], &liveness::place(&lock)?);
            store.set(header::BIRTH, liveness::own_birth());
            store.set(header::STARTED_NS, clock::now_ns());
            store.beat(clock::now_ns(), clock::wall_ns());
            // Only now can it be seen, whole and locked.
            file.persist(&path)?;
            io::Result::Ok((store, lock))
        };
        let (store, lock) = make().map_err(|error| {
            let dir = dir.path().display();
            StartError::new(
                format!("cannot make a file of {size} bytes in {dir}: {error}"),
                "make room there, or set FABTRACE_RUN_DIR or a smaller FABTRACE_RECORDER_SIZE",
            )
        })?;
        Ok(Self {
            store: Arc::new(store),
            dir,
            path,
            lock,
            kept: false,
        })
    }

    pub(super) fn keep(&mut self) {
        self.kept = true;
    }

    pub(super) fn remove(&self) {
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
