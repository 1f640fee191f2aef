//! This process's record: the memory that its threads write, and the file that leads readers to it.

use std::io;
use std::sync::{Arc, Mutex};

use fabtrace_guest::lock;
use fabtrace_rundir::RunDir;
use fabtrace_sink::event::Process;
use rustix::process::{Resource, getrlimit};

use super::Store;
use super::placed::Placed;
use crate::area::Area;
use crate::shared::mapping::Mapping;
use crate::{Depth, EXTENSION};

/// This process's live file. It is removed when this is dropped, unless it is kept.
///
/// Writers touch only its [`Store`], so nothing that happens to the file can harm them.
#[derive(Debug)]
pub struct LiveFile {
    store: Arc<Store>,
    /// Where the store is, unless this host gives no areas.
    area: Option<Area>,
    name: String,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    placed: Placed,
    /// Whether it was kept or removed, and is no longer looked after.
    is_settled: bool,
}

/// What would be left of a record if its process were killed now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Remains {
    /// Whether its area would, which has everything up to the last event.
    pub area: bool,
    /// How much the file itself holds, as of its last renewal.
    pub copy: Option<Depth>,
}

impl LiveFile {
    /// Makes a record of `size` bytes, whose first heartbeat is at these times of the event clock
    /// and the wall clock.
    pub fn create(
        dir: &RunDir,
        stem: &str,
        size: usize,
        process: Process,
        settings: &[(&str, &str)],
        (now_ns, wall_ns): (u64, u64),
    ) -> io::Result<Self> {
        // Writing past this limit would raise SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current
            && limit < size as u64
        {
            return Err(io::Error::other(format!("ulimit -f allows {limit} bytes")));
        }
        let (dir, name) = (dir.reopen()?, format!("{stem}.{EXTENSION}"));
        let (area, memory) = match Area::create(process.process, size, &dir.path().join(&name)) {
            Ok((area, memory)) => (Some(area), memory),
            Err(_) => (None, Mapping::anonymous(size)?),
        };
        let store = Store::new(memory, process, settings);
        store.set_started(now_ns);
        store.beat(now_ns, wall_ns);
        let placed = Placed::create(dir, &name, &store, area)
            .inspect_err(|_| area.into_iter().for_each(Area::remove))?;
        Ok(Self {
            store: Arc::new(store),
            area,
            name,
            state: Mutex::new(State {
                placed,
                is_settled: false,
            }),
        })
    }

    /// Its memory.
    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    /// The folder that it was last put in.
    pub fn run_dir(&self) -> Arc<RunDir> {
        Arc::clone(lock(&self.state).placed.dir())
    }

    /// What a kill would leave, unless the file was kept or removed already.
    pub fn remains(&self) -> Option<Remains> {
        let state = lock(&self.state);
        (!state.is_settled).then(|| Remains {
            area: self.area.is_some_and(Area::lasts),
            copy: state.placed.depth(),
        })
    }

    /// Brings the copy in the file up to date.
    pub fn renew(&self) {
        let mut state = lock(&self.state);
        if !state.is_settled {
            state.placed.renew(&self.store);
        }
    }

    /// Makes the file and its folder anew if they were removed or cut. Returns whether it did.
    pub fn restore(&self) -> io::Result<bool> {
        let State { placed, is_settled } = &mut *lock(&self.state);
        if *is_settled || placed.is_intact(&self.store) || placed.is_superseded() {
            return Ok(false);
        }
        let anew = Placed::create(placed.dir().reopen()?, &self.name, &self.store, self.area)?;
        // If its folder was moved, it would lie there unlocked, as that of a dead process.
        std::mem::replace(placed, anew).remove();
        Ok(true)
    }

    /// Has it outlast this value.
    pub fn keep(&self) {
        self.settle(|placed| {
            placed.renew(&self.store);
            placed.depth() != Some(Depth::Everything)
        });
    }

    /// Removes it now. Its memory stays usable.
    pub fn remove(&self) {
        self.settle(|placed| {
            placed.remove();
            false
        });
    }

    /// Does the `last` thing to the file, which says whether the area is still needed.
    fn settle(&self, last: impl FnOnce(&mut Placed) -> bool) {
        let State { placed, is_settled } = &mut *lock(&self.state);
        if !std::mem::replace(is_settled, true)
            && !last(placed)
            && let Some(area) = self.area
        {
            area.remove();
        }
    }
}

impl Drop for LiveFile {
    fn drop(&mut self) {
        self.remove();
    }
}
