//! Forks at the worst moments.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use fabtrace_guest::fork::Private;
use fabtrace_guest::lock;
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Pid, WaitOptions, waitpid};

/// Long enough for a fork that does not wait to be over.
const DAWDLE: Duration = Duration::from_millis(100);
/// The most that one change may delay forks.
const PATIENCE: Duration = Duration::from_secs(1);

/// Forks and descriptor numbers belong to the whole process, so the tests take turns.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    lock(&TURN)
}

fn pipe() -> io::Result<PipeReader> {
    io::pipe().map(|(reader, _)| reader)
}

/// Forks, and says whether the child has a pipe under this number.
fn child_has_pipe(fd: RawFd) -> bool {
    // SAFETY: the child makes only async-signal-safe calls, and `stat` is a plain C struct.
    let child = unsafe {
        match libc::fork() {
            0 => {
                let mut stat = std::mem::zeroed();
                libc::fstat(fd, &mut stat);
                libc::_exit((stat.st_mode & libc::S_IFMT == libc::S_IFIFO).into())
            }
            child => Pid::from_raw(child).unwrap(),
        }
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    status.exit_status().unwrap() == 1
}

#[test]
fn a_fork_during_the_opening_does_not_get_the_descriptor() {
    let _turn = turn();
    let (opened, number) = mpsc::channel();
    let opener = thread::spawn(move || {
        Private::open(|| {
            pipe().inspect(|pipe| {
                opened.send(pipe.as_raw_fd()).unwrap();
                thread::sleep(DAWDLE);
            })
        })
    });
    assert!(!child_has_pipe(number.recv().unwrap()));
    opener.join().unwrap().unwrap();
}

#[test]
fn a_fork_during_the_closing_does_not_get_the_descriptor() {
    struct SlowToClose(PipeReader, Sender<RawFd>);
    impl AsFd for SlowToClose {
        fn as_fd(&self) -> BorrowedFd<'_> {
            self.0.as_fd()
        }
    }
    impl Drop for SlowToClose {
        fn drop(&mut self) {
            self.1.send(self.0.as_raw_fd()).unwrap();
            thread::sleep(DAWDLE);
        }
    }

    let _turn = turn();
    let (closing, number) = mpsc::channel();
    let private = Private::open(|| pipe().map(|pipe| SlowToClose(pipe, closing))).unwrap();
    let closer = thread::spawn(|| drop(private));
    assert!(!child_has_pipe(number.recv().unwrap()));
    closer.join().unwrap();
}

#[test]
fn a_number_that_the_host_reuses_is_left_alone() {
    let _turn = turn();
    // Far above the numbers that the test harness may take meanwhile.
    let high_pipe = || fcntl_dupfd_cloexec(pipe().unwrap(), 500);
    let number = Private::open(high_pipe).unwrap().as_raw_fd();
    let hosts = high_pipe().unwrap();
    assert_eq!(hosts.as_raw_fd(), number);
    assert!(child_has_pipe(number));
}

#[test]
fn a_stuck_opening_holds_up_no_other_and_forks_only_once() {
    let _turn = turn();
    let ((began, has_begun), (release, released)) = (mpsc::channel(), mpsc::channel());
    let stuck = thread::spawn(move || {
        Private::open(|| {
            began.send(()).unwrap();
            released.recv().unwrap();
            pipe()
        })
    });
    has_begun.recv().unwrap();
    let start = Instant::now();
    let others = [(); 10].map(|()| Private::open(pipe).unwrap());
    assert!(others.iter().all(|it| !child_has_pipe(it.as_raw_fd())));
    assert!(start.elapsed() < 5 * PATIENCE);
    release.send(()).unwrap();
    stuck.join().unwrap().unwrap();
}
