//! Takes the clues of other users' ranks, for an agent.
//!
//! It only reads. It writes no file and asks for no Flight Recorder dump, since a rank's owner
//! chooses where those go.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{fs, thread};

use fabtrace_clues::Clues;

use crate::contain::Contained;
use crate::gpus::Gpus;
use crate::python::Python;
use crate::{LIMIT, STEADY, nics, seen};

/// A thread that hangs or crashes is left behind, and what it was reading is left alone for this long.
const BARRED_FOR: Duration = Duration::from_secs(3600);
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
    thread: Option<(Sender<Vec<Step>>, Contained<Clues>)>,
    /// What is left of the round, and since when the thread has been at the first of that.
    steps: VecDeque<Step>,
    since: Option<Instant>,
    barred: BTreeMap<Option<u32>, Instant>,
}

#[derive(Debug, Clone)]
enum Step {
    Process(Visit),
    Gpus(Visit),
}

impl Visitor {
    /// Whether it would begin a round.
    pub fn is_free(&self) -> bool {
        self.steps.is_empty()
    }

    /// Begins a round, which it must be free for. The driver may be what is stuck, so it comes last.
    pub fn begin(&mut self, visits: Vec<Visit>) {
        let processes = visits.iter().cloned().map(Step::Process);
        self.steps
            .extend(processes.chain(visits.iter().cloned().map(Step::Gpus)));
        self.send_steps();
    }

    /// The clues that have been taken since the last call, each with its user. It does not wait.
    pub fn take(&mut self) -> Vec<(u32, Clues)> {
        let mut taken = Vec::new();
        while let Some(clues) =
            (self.thread.as_ref()).and_then(|(_, it)| it.next_before(Instant::now()))
        {
            taken.extend(
                self.steps
                    .pop_front()
                    .map(|step| (step.visit().user, clues)),
            );
            self.since = Some(Instant::now());
        }
        if let Some(stuck) = self.steps.front()
            && self.since.is_some_and(|since| since.elapsed() > LIMIT)
        {
            let whose = stuck
                .culprit()
                .map_or("GPUs".to_owned(), |user| format!("ranks of user {user}"));
            let _ = writeln!(
                io::stderr(),
                "fabtrace: reading the {whose} hung or crashed, and rests for an hour"
            );
            self.barred.insert(stuck.culprit(), Instant::now());
            self.thread = None;
            self.send_steps();
        }
        taken
    }

    fn send_steps(&mut self) {
        self.barred.retain(|_, since| since.elapsed() < BARRED_FOR);
        self.steps
            .retain(|step| !self.barred.contains_key(&step.culprit()));
        if self.steps.is_empty() {
            return;
        }
        let (orders, _) = self.thread.get_or_insert_with(|| {
            let (orders, inbox) = mpsc::channel::<Vec<Step>>();
            let thread = Contained::start("fabtrace-visit", move |found| {
                let mut gpus = Gpus::default();
                inbox
                    .iter()
                    .flatten()
                    .for_each(|step| found(step.make(&mut gpus)));
            });
            (orders, thread)
        });
        self.since = Some(Instant::now());
        // A thread that has ended is replaced when its time is up.
        let _ = orders.send(self.steps.iter().cloned().collect());
    }
}

impl Step {
    fn visit(&self) -> &Visit {
        let (Self::Process(visit) | Self::Gpus(visit)) = self;
        visit
    }

    /// The user who is to blame if it hangs, or else the driver is.
    fn culprit(&self) -> Option<u32> {
        matches!(self, Self::Process(_)).then_some(self.visit().user)
    }

    fn make(&self, gpus: &mut Gpus) -> Clues {
        let mut clues = Clues {
            process: self.visit().process,
            ..Clues::default()
        };
        match self {
            Self::Process(visit) => as_owner_of(visit.pid, || {
                read_nics(visit, &mut clues);
                if visit.is_stalled {
                    read_stack(visit.pid, &mut clues);
                }
            }),
            Self::Gpus(visit) => {
                let read = Vec::from_iter(visit.gpus.iter().filter_map(|uuid| gpus.read(uuid)));
                clues.gpus = (!read.is_empty()).then(|| seen(read));
            }
        }
        clues
    }
}

/// A process's owner chooses the paths of its libraries, so root opens them with that owner's rights.
/// Anyone else may not change theirs, and has no more.
#[expect(unsafe_code)]
fn as_owner_of(pid: u32, read: impl FnOnce()) {
    // SAFETY: no memory is involved, and only this thread's rights to files change.
    let switch = |user, group| unsafe { (libc::setfsgid(group), libc::setfsuid(user)) };
    if let Ok(process) = fs::metadata(format!("/proc/{pid}")) {
        let (group, user) = switch(process.uid(), process.gid());
        read();
        switch(user.cast_unsigned(), group.cast_unsigned());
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
