//! `FABTRACE_PROGRESS_THREADS`, through the library's C tables on real sockets.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, process, thread};

use fabtrace_driver::{Error, Receiver, Sender, poll};
use serde_json::Value;
use support::{
    Job, Program, Rank, Signal, irecv, isend, limit, recv_checked, send_filled, wait_until,
};

const MIB: usize = 1 << 20;
const SIZES: [usize; 7] = [0, 8, 20_000, 128 << 10, MIB, MIB + 1, 9 * MIB - 1];

fn threaded(program: &Program, ranks: usize) -> Job {
    program.job(ranks).env("FABTRACE_PROGRESS_THREADS", "on")
}

/// The folders in /proc of this process's progress threads.
fn threads() -> Vec<PathBuf> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let is_ours = |task: &PathBuf| {
        fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with("fabtrace-rail"))
    };
    tasks.map(|task| task.path()).filter(is_ours).collect()
}

/// Their states and how often each has left the CPU, which stand still only while they sleep.
fn activity() -> Vec<String> {
    let read = |task: PathBuf| fs::read_to_string(task.join("status")).unwrap();
    let all: String = threads().into_iter().map(read).collect();
    let tells = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
    all.lines().filter(tells).map(str::to_owned).collect()
}

/// Passes each size around a ring of two, on every rail in turn.
fn exchange(index: usize, sender: &mut Sender, receiver: &mut Receiver) {
    for (size, seed) in SIZES.into_iter().flat_map(|size| [size; 4]).zip(0..) {
        if index == 0 {
            send_filled(sender, size, seed);
        }
        recv_checked(receiver, size, seed);
        if index == 1 {
            send_filled(sender, size, seed);
        }
    }
}

#[test]
fn each_later_rail_of_native_tcp_has_a_thread_until_finalize() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let (mut sender, mut receiver) = rank.ring(&net);
        exchange(rank.index(), &mut sender, &mut receiver);
        let expected = rank.argument::<usize>() * usize::from(rank.index() == 0);
        wait_until("the threads are there", || threads().len() == expected);
        sender.close().unwrap();
        receiver.close().unwrap();
        net.finalize().unwrap();
        wait_until("the threads have ended", || threads().is_empty());
    });
    // The peer has four rails and no threads: the two ends need not agree.
    let job = |threads: usize| {
        (program.job(2).argument(threads))
            .rank_env(0, "FABTRACE_PROGRESS_THREADS", "on")
            .rank_env(1, "FABTRACE_PROGRESS_THREADS", "off")
            .rank_env(1, "FABTRACE_FORCE_NUM_RAILS", "4")
    };
    job(3).run();
    job(1).env("FABTRACE_FORCE_NUM_RAILS", "2").run();
    job(0).env("FABTRACE_FORCE_NUM_RAILS", "1").run();
    let mut layered = job(0).env("FI_PROVIDER", "tcp;ofi_rxm").run();
    let log = layered.rank(0).stderr();
    let said = log.matches("FABTRACE_PROGRESS_THREADS is ignored");
    assert_eq!(said.count(), 1, "{log}");
}

#[test]
fn the_threads_of_an_idle_job_sleep_even_with_a_receive_open() {
    let program = Program::new(|rank| {
        let (mut sender, mut receiver) = rank.ring(&rank.net());
        exchange(rank.index(), &mut sender, &mut receiver);
        let room = receiver.buffer(MIB).unwrap();
        let mut request = irecv(&mut receiver, &[room.all()]);
        assert_eq!(threads().len(), 3);
        wait_until("the threads sleep on while the caller polls", || {
            let before = activity();
            for _ in 0..100 {
                assert!(!request.test().unwrap());
                thread::sleep(Duration::from_millis(2));
            }
            activity() == before && !before.concat().contains("running")
        });
        rank.barrier("idle");
        send_filled(&mut sender, 8, 0);
        request.wait(limit()).unwrap();
        rank.barrier("done");
    });
    threaded(&program, 2).run();
}

/// Trades large messages until that fails. `in_flight` is called once, in the thick of it.
fn stream(rank: &Rank, in_flight: impl Fn()) -> Error {
    let (mut sender, mut receiver) = rank.ring(&rank.net());
    let from = sender.buffer(8 * MIB).unwrap();
    let into = receiver.buffer(8 * MIB).unwrap();
    let mut round = |number| {
        let mut receive = poll(limit(), "irecv", || receiver.irecv(&[into.all()]))?;
        let mut send = poll(limit(), "isend", || sender.isend(from.all()))?;
        if number == 3 {
            send.test()?;
            in_flight();
        }
        send.wait(limit())?;
        receive.wait(limit())
    };
    (0..).find_map(|number| round(number).err()).unwrap()
}

#[test]
fn a_peer_that_is_killed_or_exits_in_flight_fails_the_survivor() {
    let program = Program::new(|rank| {
        let error = stream(rank, || match (rank.index(), rank.argument()) {
            (1, true) => process::exit(0),
            (1, false) => rank.put("streaming", []),
            _ => {}
        });
        assert_eq!(rank.index(), 0, "{error}");
        assert!(matches!(error, Error::Call { .. }), "{error}");
    });
    let job = |exits: bool| (threaded(&program, 2).argument(exits)).env("MALLOC_PERTURB_", "165");
    job(true).run();
    let mut running = job(false).start();
    running.get("streaming");
    running.rank(1).signal(Signal::KILL);
    running.rank(0).finish().success();
}

#[test]
fn nothing_is_written_after_a_close_in_flight() {
    let program = Program::new(|rank| {
        let (mut sender, mut receiver) = rank.ring(&rank.net());
        exchange(rank.index(), &mut sender, &mut receiver);
        if rank.index() == 0 {
            let mut from = sender.buffer(64 * MIB).unwrap();
            from.bytes_mut().fill(1);
            let mut send = isend(&mut sender, from.all());
            rank.barrier("posted");
            // It may or may not get through before the close, but it ends.
            let ended = send.wait(limit());
            assert!(
                matches!(ended, Ok(()) | Err(Error::Call { .. })),
                "{ended:?}"
            );
            rank.barrier("ended");
            return;
        }
        let into = receiver.buffer(64 * MIB).unwrap();
        let mut receive = irecv(&mut receiver, &[into.all()]);
        rank.barrier("posted");
        receive.test().unwrap();
        drop(receive);
        let mut memory = into.deregister().unwrap().unwrap();
        receiver.close().unwrap();
        memory.bytes_mut().fill(2);
        rank.barrier("ended");
        assert!(*memory.bytes_mut() == *vec![2; 64 * MIB]);
    });
    threaded(&program, 2).run();
}

/// The first rail's segment is copied within the call, so the threads must have theirs by then.
#[test]
fn the_threads_get_their_segments_before_the_caller_copies_its_own() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let (mut sender, mut receiver) = rank.ring(&net);
        exchange(rank.index(), &mut sender, &mut receiver);
    });
    let job = (threaded(&program, 2).env("FABTRACE_SINKS", "log"))
        .env("FABTRACE_LOG_FORMAT", "json")
        .env("FABTRACE_LOG_FILTER", "write_segment_start")
        .run();
    let log = fs::read_to_string(&job.files("jsonl")[0]).unwrap();
    let parse = |line| serde_json::from_str::<Value>(line).unwrap();
    let field = |it: &Value, name: &str| it[name].as_u64().unwrap();
    let all = Vec::from_iter(log.lines().map(parse));
    let messages = all.chunk_by(|a, b| a["msg"] == b["msg"]);
    let is_mib = |it: &&[Value]| it.iter().map(|it| field(it, "bytes")).sum::<u64>() == MIB as u64;
    let segments = messages.filter(is_mib).flatten();
    let segments = Vec::from_iter(segments.map(|it| (field(it, "rail"), field(it, "bytes"))));
    // On loopback the first rail has half a share.
    let each = [(3, 299_520), (2, 299_520), (1, 299_520), (0, 150_016)];
    assert_eq!(segments, each.repeat(4));
}
