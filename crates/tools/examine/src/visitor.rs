//! Takes the clues of other users' ranks, for an agent.
//!
//! It only reads. It writes no file and asks for no Flight Recorder dump, since a rank's owner
//! chooses where those go.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Instant;

use fabtrace_clues::Clues;

use crate::contain::Contained;
use crate::gpus::Gpus;
use crate::python::Python;
use crate::{LIMIT, STEADY, nics, seen};

/// A thread that hangs or crashes is left behind. After this many, no more clues are taken.
const MAX_THREADS: usize = 16;
const SYSFS_MAGIC: u64 = 0x6265_6572;

/// One look at one rank.
#[derive(Debug, Clone)]
pub struct Visit {
    /// The `process` id of its record.
    pub process: u64,
    /// Whose record that is.
    pub user: u32,
    /// Its id in our pid namespace.
    pub pid: u32,
    /// The UUIDs of its GPUs.
    pub gpus: BTreeSet<String>,
    /// Whether it has stalled. If not, this is the reading that later ones are compared with.
    pub is_stalled: bool,
}

/// A thread that makes one round of visits at a time.
#[derive(Debug, Default)]
pub struct Visitor {
    thread: Option<(Sender<Vec<Visit>>, Contained<Found>)>,
    threads: usize,
    busy_since: Option<Instant>,
}

#[derive(Debug)]
enum Found {
    Clues(u32, Box<Clues>),
    Done,
}

impl Visitor {
    /// Whether it would begin a round.
    pub fn is_free(&self) -> bool {
        self.busy_since.is_none() && (self.thread.is_some() || self.threads < MAX_THREADS)
    }

    /// Begins a round, which it must be free for.
    pub fn begin(&mut self, visits: Vec<Visit>) {
        if visits.is_empty() {
            return;
        }
        let (orders, _) = self.thread.get_or_insert_with(|| {
            self.threads += 1;
            let (orders, inbox) = mpsc::channel::<Vec<Visit>>();
            let thread = Contained::start("fabtrace-visit", move |found| {
                let mut gpus = Gpus::default();
                for visits in inbox {
                    make_round(&visits, &mut gpus, |visit, it| {
                        found(Found::Clues(visit.user, Box::new(it)))
                    });
                    found(Found::Done);
                }
            });
            (orders, thread)
        });
        self.busy_since = Some(Instant::now());
        // A thread that has ended is replaced when its time is up.
        let _ = orders.send(visits);
    }

    /// The clues that have been taken since the last call, each with its user. It does not wait.
    pub fn take(&mut self) -> Vec<(u32, Clues)> {
        let mut taken = Vec::new();
        while let Some(found) =
            (self.thread.as_ref()).and_then(|(_, it)| it.next_before(Instant::now()))
        {
            match found {
                Found::Clues(user, clues) => {
                    taken.push((user, *clues));
                    self.busy_since = Some(Instant::now());
                }
                Found::Done => self.busy_since = None,
            }
        }
        if self.busy_since.is_some_and(|since| since.elapsed() > LIMIT) {
            (self.thread, self.busy_since) = (None, None);
        }
        taken
    }
}

/// The driver may be what is stuck, so it comes last.
fn make_round(visits: &[Visit], gpus: &mut Gpus, found: impl Fn(&Visit, Clues)) {
    let of = |visit: &Visit| Clues {
        process: visit.process,
        ..Clues::default()
    };
    for visit in visits {
        let mut clues = of(visit);
        read_nics(visit, &mut clues);
        if visit.is_stalled {
            read_stack(visit.pid, &mut clues);
        }
        found(visit, clues);
    }
    for visit in visits {
        let read = Vec::from_iter(visit.gpus.iter().filter_map(|uuid| gpus.read(uuid)));
        let gpus = (!read.is_empty()).then(|| seen(read));
        found(visit, Clues { gpus, ..of(visit) });
    }
}

/// One interpreter is open at a time, because each holds its program's symbols.
fn read_stack(pid: u32, clues: &mut Clues) {
    let mut python = match Python::of(pid) {
        Ok(python) => python,
        Err(unread) => return clues.unread = Some(unread),
    };
    let mut read = || {
        let mut stack = python.read()?.stack;
        python.follow_loader(&mut stack);
        Some(stack)
    };
    let first = read();
    thread::sleep(STEADY);
    let second = read();
    clues.is_steady = first.is_some() && first == second;
    clues.stack = second.or(first).map(seen);
}

fn read_nics(visit: &Visit, clues: &mut Clues) {
    // In a container, anything may have that name.
    let sys = PathBuf::from(format!("/proc/{}/root/sys", visit.pid));
    if rustix::fs::statfs(&sys).is_ok_and(|it| it.f_type as u64 == SYSFS_MAGIC) {
        let mut nics = nics::read(&sys);
        for nic in nics.iter_mut().filter(|_| !visit.is_stalled) {
            nic.at_start = Some(Box::new(nic.clone()));
        }
        clues.nics = (!nics.is_empty()).then(|| seen(nics));
    }
}
