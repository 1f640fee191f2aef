//! Hosts that exit with no goodbye.

use std::ffi::c_int;
use std::hint::black_box;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::{process, thread};

use fabtrace_driver::Net;
use fabtrace_testkit::EverySink;
use support::{Job, Program, Rank, irecv, limit, recv_checked, send_filled, wait_until};

use crate::common::*;
use crate::records::assert_sends;

const STATUS: c_int = 7;
const SENDS: u64 = 20;

/// Sends and receives on connections that are never closed.
fn work(rank: &Rank) -> Net {
    let net = rank.net();
    let (mut sender, mut receiver) = rank.ring(&net);
    for seed in 0..SENDS {
        send_filled(&mut sender, SMALL, seed);
        recv_checked(&mut receiver, SMALL, seed);
    }
    rank.barrier("worked");
    std::mem::forget((sender, receiver));
    net
}

/// Starts a thread that does nothing but call the plugin, as NCCL's proxy does.
fn spin(net: Net) -> thread::JoinHandle<()> {
    let (begun, wait) = mpsc::channel();
    let spinner = thread::spawn(move || {
        let (_sender, mut receiver) = net.pair(0, limit()).unwrap();
        let buffer = receiver.buffer(LARGE).unwrap();
        let mut request = irecv(&mut receiver, &[buffer.all()]);
        // The first calls allocate, and an exit from inside the allocator has its own test.
        for _ in 0..100 {
            request.test().unwrap();
        }
        begun.send(()).unwrap();
        while request.test().is_ok() {}
    });
    wait.recv().unwrap();
    spinner
}

fn expect_status_and_traces(job: Job) {
    let mut job = job.start();
    for rank in 0..2 {
        let finished = job.rank(rank).finish();
        assert_eq!(finished.status.code(), Some(STATUS), "{finished:?}");
    }
    assert_sends(&job, 2 * SENDS);
    assert!(job.files("json").is_empty(), "a scrape target is left");
}

#[test]
fn without_finalize() {
    let program = Program::new(|rank| {
        let _net = work(rank);
        process::exit(STATUS);
    });
    on_each_libfabric(&program, 2, expect_status_and_traces);
}

#[test]
fn while_other_threads_poll_and_connect() {
    let program = Program::new(|rank| {
        let net = work(rank);
        let connecting = net.clone();
        thread::spawn(move || while connecting.pair(0, limit()).is_ok() {});
        spin(net);
        process::exit(STATUS);
    });
    on_each_libfabric(&program, 2, expect_status_and_traces);
}

/// Has a signal handler call `exit` in the middle of whatever `thread` does.
fn exit_by_signal_on(thread: thread::JoinHandle<()>) {
    extern "C" fn exit(_: c_int) {
        // SAFETY: hosts do this, though they should not.
        unsafe { libc::exit(STATUS) }
    }
    // SAFETY: the handler has the right type, and the thread has not been joined.
    unsafe {
        libc::signal(libc::SIGTERM, (exit as *const ()).addr());
        libc::pthread_kill(thread.as_pthread_t(), libc::SIGTERM);
    }
    thread.join().unwrap();
}

#[test]
fn from_a_signal_handler_that_interrupts_a_call() {
    let program = Program::new(|rank| exit_by_signal_on(spin(work(rank))));
    on_each_libfabric(&program, 2, expect_status_and_traces);
}

#[test]
fn from_a_signal_handler_that_interrupts_the_allocator() {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    let program = Program::new(|rank| {
        let _net = work(rank);
        let allocating = thread::spawn(|| {
            loop {
                // The heap grows and shrinks each time, by system calls under the allocator's lock.
                black_box([(); 8].map(|()| Vec::<u8>::with_capacity(100_000)));
                HAS_BEGUN.store(true, Relaxed);
            }
        });
        wait_until("the thread to allocate", || HAS_BEGUN.load(Relaxed));
        exit_by_signal_on(allocating);
    });
    // The destructor of lttng-ust allocates, so no such exit ends while it is loaded.
    let sinks = EverySink::NAMES.replace("lttng,", "");
    on_each_libfabric(&program, 2, |job| {
        expect_status_and_traces(job.env("FABTRACE_SINKS", &sinks));
    });
}
