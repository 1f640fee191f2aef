//! Takes the clues of other users' ranks, for an agent.
//!
//! It only reads. It writes no file and asks for no Flight Recorder dump, since a rank's owner
//! chooses where those go.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{fs, thread};

use fabtrace_clues::{Clues, Unread};
use serde::{Deserialize, Serialize};

use crate::gpus::Gpus;
use crate::python::Python;
use crate::{STEADY, nics, seen};

const SYSFS_MAGIC: u64 = 0x6265_6572;

/// One look at one rank.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Visit {
    /// The `process` id of its record.
    pub process: u64,
    /// Its id in our pid namespace.
    pub pid: u32,
    /// The UUIDs of its GPUs.
    pub gpus: BTreeSet<String>,
    /// Whether it has stalled. If not, this is the reading that later ones are compared with.
    pub is_stalled: bool,
}

/// Makes the visits, and hands on what each finds. The driver may be what is stuck, so it comes last.
///
/// It changes the groups of the calling process, which should do nothing else.
pub fn visit(visits: &[Visit], mut found: impl FnMut(Clues)) {
    let of = |visit: &Visit| Clues {
        process: visit.process,
        ..Clues::default()
    };
    for visit in visits {
        let mut clues = of(visit);
        match take_rights_of(visit.pid) {
            Some(true) => {
                read_nics(visit, &mut clues);
                if visit.is_stalled {
                    read_stack(visit.pid, &mut clues);
                }
            }
            Some(false) => clues.unread = Some(Unread::Forbidden),
            None => {}
        }
        take_own_rights();
        found(clues);
    }
    let mut driver = Gpus::default();
    for visit in visits.iter().filter(|it| it.is_stalled) {
        let read = Vec::from_iter(visit.gpus.iter().filter_map(|uuid| driver.read(uuid)));
        let gpus = (!read.is_empty()).then(|| seen(read));
        found(Clues { gpus, ..of(visit) });
    }
}

/// A process's owner chooses the paths of its libraries, so root opens them with that owner's rights.
/// Returns whether it has them.
#[expect(unsafe_code)]
fn take_rights_of(pid: u32) -> Option<bool> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let numbers = |name: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace()
            .map(|it| it.parse().ok())
            .collect::<Option<Vec<u32>>>()
    };
    let (user, group, groups) = (
        *numbers("Uid:")?.last()?,
        *numbers("Gid:")?.last()?,
        numbers("Groups:")?,
    );
    // SAFETY: the pointer is to that many groups. `setfsuid` returns the id from before the call.
    unsafe {
        libc::setgroups(groups.len(), groups.as_ptr());
        libc::setfsgid(group);
        libc::setfsuid(user);
        Some(libc::setfsuid(user).cast_unsigned() == user)
    }
}

#[expect(unsafe_code)]
fn take_own_rights() {
    // SAFETY: no memory is involved.
    unsafe {
        libc::setfsuid(libc::geteuid());
        libc::setfsgid(libc::getegid());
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
