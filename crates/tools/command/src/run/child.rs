//! Runs a command so that whoever started us can treat us as that command.

use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{io, ptr};

use libc::{SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, set_parent_process_death_signal,
    setrlimit, waitid,
};

/// The signals that ask a job to end.
const ENDING: [c_int; 5] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, libc::SIGABRT];
/// The others that schedulers and people send, for example to ask for a checkpoint.
const OTHERS: [c_int; 6] = [
    SIGALRM,
    SIGCONT,
    SIGUSR1,
    SIGUSR2,
    libc::SIGURG,
    libc::SIGXCPU,
];

/// Why [`Child::wait`] returned.
#[derive(Debug)]
pub(super) enum Waited {
    /// It is not reaped yet, so that its status can still be read from `/proc`.
    Ended { is_success: bool },
    /// The signal is the caller's to pass on.
    AskedToEnd(libc::siginfo_t),
}

/// A running command.
#[derive(Debug)]
pub(super) struct Child {
    process: std::process::Child,
    awaited: libc::sigset_t,
}

impl Child {
    /// Starts `command`. From now on our signals are held for [`Child::wait`], so this process
    /// must have no other thread.
    pub(super) fn spawn(command: &mut Command) -> io::Result<Self> {
        let awaited = set_of(ENDING.into_iter().chain(OTHERS).chain([SIGCHLD]));
        let inherited = mask(libc::SIG_BLOCK, &awaited);
        // Were it ignored, the kernel would discard the child's status.
        restore_default(SIGCHLD);
        let prepare = move || {
            mask(libc::SIG_SETMASK, &inherited);
            // SIGKILL cannot be caught, so the kernel passes it on.
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: `prepare` makes two system calls and allocates nothing.
        let process = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok(Self { process, awaited })
    }

    /// Passes signals on, until the command has ended or a signal asks it to.
    pub(super) fn wait(&mut self) -> io::Result<Waited> {
        loop {
            self.reap_orphans();
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            if let Some(status) = waitid(WaitId::Pid(Pid::from_child(&self.process)), peek)? {
                return Ok(Waited::Ended {
                    is_success: status.exit_status() == Some(0),
                });
            }
            match next_signal(&self.awaited) {
                Some(info) if ENDING.contains(&info.si_signo) => {
                    return Ok(Waited::AskedToEnd(info));
                }
                Some(info) if info.si_signo != SIGCHLD => self.pass_on(&info),
                _ => {}
            }
        }
    }

    /// The first process of a container inherits every orphan in it.
    fn reap_orphans(&self) {
        let is_orphan = |pid: &Pid| *pid != Pid::from_child(&self.process);
        while let Some(orphan) = next_ended().filter(is_orphan) {
            let _ = waitid(WaitId::Pid(orphan), WaitIdOptions::EXITED);
        }
    }

    /// Waits that long, unless a signal asks for our end.
    pub(super) fn is_asked_to_end_within(&self, time: Duration) -> bool {
        let time = libc::timespec {
            tv_sec: time.as_secs().cast_signed(),
            tv_nsec: time.subsec_nanos().into(),
        };
        // SAFETY: the set and the time are initialised, and no details are asked for.
        unsafe { libc::sigtimedwait(&set_of(ENDING), ptr::null_mut(), &time) > 0 }
    }

    pub(super) fn reap(mut self) -> io::Result<ExitStatus> {
        self.process.wait()
    }

    pub(super) fn pass_on(&self, info: &libc::siginfo_t) {
        // A terminal signals its whole foreground group. A second Ctrl-C would cut the job's own
        // clean-up short.
        let typed = info.si_code == libc::SI_KERNEL && matches!(info.si_signo, SIGINT | SIGQUIT);
        if !typed {
            // SAFETY: no memory is involved. The child is not reaped, so the id is still its.
            unsafe { libc::kill(self.process.id().cast_signed(), info.si_signo) };
        }
    }
}

/// Ends this process as the command ended: with its exit code, or by its signal.
pub(super) fn exit_like(status: ExitStatus) -> ! {
    let Some(signal) = status.signal() else {
        exit(status.code().unwrap_or(1));
    };
    // Our core file could replace the job's.
    let none = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    let _ = setrlimit(Resource::Core, none);
    restore_default(signal);
    mask(libc::SIG_UNBLOCK, &set_of([signal]));
    // SAFETY: no memory is involved.
    unsafe { libc::raise(signal) };
    // The first process of a container survives that, and says it as a shell would.
    exit(128 + signal)
}

/// Runs no exit handler, since a thread that crashed in a library may hold a lock that one needs.
fn exit(code: c_int) -> ! {
    // SAFETY: no memory is involved, and we have no buffered output.
    unsafe { libc::_exit(code) }
}

/// A child that has ended, which is left unreaped.
fn next_ended() -> Option<Pid> {
    let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
    let peek = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: zeros are a valid value, and stay as the pid unless `waitid` finds a child.
    Pid::from_raw(unsafe {
        libc::waitid(libc::P_ALL, 0, info.as_mut_ptr(), peek);
        info.assume_init().si_pid()
    })
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: `sigemptyset` initialises the set before anything reads it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

/// Changes the signal mask, and returns what it was.
fn mask(how: c_int, set: &libc::sigset_t) -> libc::sigset_t {
    let mut before = set_of([]);
    // SAFETY: both point to initialised sets.
    unsafe { libc::pthread_sigmask(how, set, &mut before) };
    before
}

fn restore_default(signal: c_int) {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Waits for one of `set`. Being stopped and continued gives `None`.
fn next_signal(set: &libc::sigset_t) -> Option<libc::siginfo_t> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `sigwaitinfo` fills `info` when it succeeds.
    unsafe { (libc::sigwaitinfo(set, info.as_mut_ptr()) > 0).then(|| info.assume_init()) }
}
