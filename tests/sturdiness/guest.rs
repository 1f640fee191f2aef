//! What the plugin leaves behind in its host.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::{env, fs, ptr};

use fabtrace_driver::{Net, Plugin, log};
use fabtrace_testkit::EverySink;
use support::{Program, Rank, Usage, done, irecv, pattern, recv_checked, send_filled};

use crate::common::*;
use crate::records::assert_sends;

/// One eager and one written message each way, on new connections.
fn exchange(rank: &Rank, net: &Net, round: u64) {
    const WRITTEN: usize = 64 << 10;
    let (mut sender, mut receiver) = rank.ring_named(net, &round.to_string());
    send_filled(&mut sender, SMALL, round);
    recv_checked(&mut receiver, SMALL, round);
    let mut buffer = receiver.buffer(WRITTEN).unwrap();
    let request = irecv(&mut receiver, &[buffer.all()]);
    send_filled(&mut sender, WRITTEN, round);
    done(request);
    pattern::check(buffer.bytes(), round);
}

#[test]
fn loading_it_200_times_leaves_the_process_flat_and_keeps_the_traces() {
    const ROUNDS: u64 = 200;
    let program = Program::new(|rank| {
        let usage = Vec::from_iter((0..ROUNDS).map(|round| {
            let net = rank.net();
            exchange(rank, &net, round);
            net.finalize().unwrap();
            Usage::now()
        }));
        let search_path = std::env::var_os("LD_LIBRARY_PATH").map(std::path::PathBuf::from);
        let on_libfabric_2 = search_path.is_some_and(|path| path.ends_with("libfabric2/lib"));
        let slack = Usage {
            threads: 0,
            descriptors: 0,
            // Perfetto keeps rows up to its bound. libfabric 1.17 also leaks 1 to 3 KiB a round,
            // by how often the two ranks connect at once, so a leak of ours shows best on 2.
            heap_kib: if on_libfabric_2 { 512 } else { 1024 },
            // The allocator may or may not have given an ended engine's pages back.
            resident_kib: 48 << 10,
        };
        let [early, late] = [&usage[20..40], &usage[180..]].map(Usage::floor);
        eprintln!("{early:?} and then {late:?}");
        EverySink::assert_on();
        assert_eq!(log::warnings(), [""; 0]);
        late.assert_flat(early, slack);
    });
    on_each_libfabric(&program, 2, |job| assert_sends(&job.run(), 4 * ROUNDS));
}

/// NCCL 2.28 and 2.29 forget the plugin's name when they close it, and then ask for the default.
#[test]
fn a_nccl_that_has_forgotten_its_name_finds_it_again() {
    const DEFAULT: &str = "libnccl-net.so";
    let program = Program::new(|rank| {
        let is_ours = || Plugin::open(DEFAULT).is_ok_and(|plugin| plugin.name() == "fabtrace");
        let plugin = rank.plugin();
        assert!(
            !is_ours(),
            "it answers to the name before it is the transport"
        );
        exchange(rank, &plugin.init(1).unwrap(), 0);
        drop(plugin);
        for round in 1..3 {
            assert!(is_ours());
            exchange(
                rank,
                &Plugin::open(DEFAULT).unwrap().init(1).unwrap(),
                round,
            );
        }
    });
    program.job(2).version(0, 11).version(1, 11).run();
}

/// Each signal's handler, flags and place in this thread's mask.
fn signals() -> Vec<(c_int, usize, c_int, c_int)> {
    let describe = |signal| {
        let (mut action, mut mask) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: the calls only fill the two values, for which all zeros are valid too.
        let (action, blocked): (libc::sigaction, _) = unsafe {
            libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), mask.as_mut_ptr());
            (
                action.assume_init(),
                libc::sigismember(mask.as_ptr(), signal),
            )
        };
        // The C library adds a flag of its own whenever a disposition is put back.
        let flags = action.sa_flags & (libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK);
        (signal, action.sa_sigaction, flags, blocked)
    };
    (1..=libc::SIGRTMAX()).map(describe).collect()
}

/// The names of the threads that a signal to the process may land on.
fn threads_that_take(signal: c_int) -> Vec<String> {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
    let takes = |status: String| {
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let blocked = u64::from_str_radix(field("SigBlk:\t")?, 16).unwrap();
        field("Name:\t")
            .filter(|_| blocked >> (signal - 1) & 1 == 0)
            .map(str::to_owned)
    };
    statuses.filter_map(takes).collect()
}

#[test]
fn signals_the_environment_and_stdout_stay_as_they_were() {
    extern "C" fn ignore(_: c_int) {}
    let program = Program::new(|rank| {
        // SAFETY: the handler does nothing.
        unsafe {
            libc::signal(libc::SIGINT, (ignore as *const ()).addr());
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        }
        let state = || {
            let variables = Vec::from_iter(env::vars_os());
            (signals(), variables, env::current_dir().unwrap())
        };
        let before = state();
        let net = rank.net();
        let (mut sender, _receiver) = rank.ring(&net);
        exchange(rank, &net, 0);
        assert_eq!(state(), before);
        let takers = threads_that_take(libc::SIGTERM);
        assert_eq!(
            takers.len(),
            2,
            "not just the harness and the test: {takers:?}"
        );
        rank.put(&format!("checked.{}", rank.index()), []);
        // Writing to a dead peer must raise no SIGPIPE.
        if rank.index() == 1 {
            rank.get("the end, which never comes");
        }
        rank.get("killed");
        assert_remote(send_while(&mut sender, SMALL, |_| true));
        drop((sender, _receiver, net));
        assert_eq!(state(), before);
    });
    on_each_libfabric(&program, 2, |job| {
        let mut job = job.start();
        job.get("checked.0");
        job.get("checked.1");
        kill(&mut job, 1);
        assert_eq!(survives(&mut job).stdout, "\nrunning 1 test\n");
    });
}
