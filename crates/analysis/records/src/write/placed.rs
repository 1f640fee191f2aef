//! One file in the run folder, which names an area and holds as much of a copy as it has room for.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use fabtrace_guest::fork::Private;
use fabtrace_rundir::RunDir;
use rustix::fs::{FallocateFlags, fallocate};

use super::Store;
use super::mirror::{Mirror, room_for_tables, write_words};
use crate::area::Area;
use crate::file::{self, unfinished_file};
use crate::layout::{self, LIVE_MAGIC, TableId, VERSION, header};
use crate::{Depth, liveness, room};

#[derive(Debug)]
pub(super) struct Placed {
    dir: Arc<RunDir>,
    /// It leads through `dir`.
    path: PathBuf,
    /// Locked for as long as it is open.
    file: Private<File>,
    /// How much of the record it holds.
    depth: Option<Depth>,
    allowance: u64,
    mirror: Mirror,
}

impl Placed {
    /// Makes the file, in place of any of that name.
    pub(super) fn create(
        dir: RunDir,
        name: &str,
        store: &Store,
        area: Option<Area>,
    ) -> io::Result<Self> {
        let unfinished = unfinished_file(&dir.entry(""), 0o600)?.into_temp_path();
        let file = Private::open(|| File::options().read(true).write(true).open(&unfinished))?;
        file.try_lock()?;

        let mut start = [0; header::RENEWALS];
        start[..2].copy_from_slice(&[u64::from_le_bytes(LIVE_MAGIC), VERSION]);
        start[header::PLACE..header::BIRTH].copy_from_slice(&liveness::place(&file)?);
        start[header::BIRTH] = liveness::own_birth();
        start[header::AREA..].copy_from_slice(&area.map_or([0; 2], Area::pack));
        // These words are never written again, so their loss shows that the file was cut.
        write_words(&file, 0, &start)?;

        let (allowance, size) = (room::allowance(&dir.entry("")), size(store));
        let is_roomy = size <= allowance;
        if is_roomy {
            // Now, so that the next rank sees what is left. If this fails, the writes will tell.
            let _ = fallocate(&*file, FallocateFlags::empty(), 0, size);
        }
        file.set_len(size)?;
        let mut placed = Self {
            path: dir.entry(name),
            dir: Arc::new(dir),
            file,
            depth: Some(if is_roomy {
                Depth::Everything
            } else {
                Depth::Tables
            }),
            allowance,
            mirror: Mirror::default(),
        };
        placed.renew(store);
        if placed.depth.is_none() && area.is_none() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        // Only now can it be seen, whole and locked.
        unfinished.persist(&placed.path)?;
        Ok(placed)
    }

    pub(super) fn dir(&self) -> &Arc<RunDir> {
        &self.dir
    }

    pub(super) fn depth(&self) -> Option<Depth> {
        self.depth
    }

    /// Brings the copy up to date, and makes do with less of one if there is no room.
    pub(super) fn renew(&mut self, store: &Store) {
        while let Some(depth) = self.depth {
            if self.has_room(store, depth) && self.mirror.renew(store, &self.file, depth).is_ok() {
                return;
            }
            let (lesser, kept) = match depth {
                Depth::Everything => (Some(Depth::Tables), ring_offset(store)),
                // A copy that falls behind would show a frozen process, so none is better.
                Depth::Tables => (None, header::RENEWALS),
            };
            (self.depth, self.mirror) = (lesser, Mirror::default());
            // If this fails too, the file is found to be cut, and is made anew.
            let _ = (self.file.set_len(layout::bytes(kept) as u64))
                .and_then(|()| self.file.set_len(size(store)));
        }
    }

    fn has_room(&self, store: &Store, depth: Depth) -> bool {
        let fits =
            |file: fs::Metadata| room_for_tables(store, file.blksize().max(1)) <= self.allowance;
        depth == Depth::Everything || self.file.metadata().is_ok_and(fits)
    }

    /// Whether readers find it where it was put, and uncut.
    pub(super) fn is_intact(&self, store: &Store) -> bool {
        let mut magic = [0; _];
        self.dir.is_in_place()
            && self.has_its_name()
            && (self.file.metadata()).is_ok_and(|file| file.len() == size(store))
            && self.file.read_exact_at(&mut magic, 0).is_ok()
            && magic == LIVE_MAGIC
    }

    /// Whether the sink was switched on again meanwhile, so that the name belongs to a new file.
    pub(super) fn is_superseded(&self) -> bool {
        let is_held = |file: File| liveness::is_held(&file) == Some(true);
        !self.has_its_name() && file::open(&self.path).is_ok_and(is_held)
    }

    pub(super) fn remove(&self) {
        // Whoever has it open must not take the end of our lock for our death.
        let _ = write_words(&self.file, header::BIRTH, &[layout::LET_GO]);
        if self.has_its_name() {
            // A file that stays is pruned later.
            let _ = fs::remove_file(&self.path);
        }
    }

    fn has_its_name(&self) -> bool {
        fabtrace_rundir::is_named(&self.file, &self.path)
    }
}

fn size(store: &Store) -> u64 {
    size_of_val(store.words()) as u64
}

fn ring_offset(store: &Store) -> usize {
    store.table(TableId::Ring).region().offset
}
