//! The start of a job: peers that are late, stopped or killed while connections are being made.

use std::thread;
use std::time::{Duration, Instant};

use fabtrace_driver::poll;
use fabtrace_records::Reason;
use fabtrace_sink::event::{Direction, Fault, WaitFor};
use rustix::process::{getpid, kill_process};
use support::{Program, Signal, limit, wait_for};

use crate::common::*;
use crate::records::copy_of;

#[test]
fn a_stopped_peer_stalls_connect_and_accept_until_it_goes_on() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let listener = net.listen(0).unwrap();
        rank.put(&format!("handle.{}", rank.index()), listener.handle());
        rank.get("stopped");
        let peer = rank.handle(&format!("handle.{}", 1 - rank.index()));
        let _ends = net.connect_and_accept(0, peer, listener, limit()).unwrap();
        if rank.index() == 0 {
            for line in [
                "stall: a connect to rank 1, host ",
                "stall: an accept on device 0",
            ] {
                assert_eq!(warnings_with(&[line]).len(), 1, "{line}");
            }
        }
        rank.get("checked");
    });
    on_each_libfabric(&program, 2, |job| {
        let mut job = job.env("FABTRACE_STALL_AFTER", "300ms").start();
        job.get("handle.1");
        job.rank(1).signal(Signal::STOP);
        job.put("stopped", []);
        let mut stalls = wait_for("both stalls on record", || {
            Some(copy_of(&job, 0, Reason::Stall)?.stalls).filter(|stalls| stalls.len() == 2)
        });
        stalls.sort_by_key(|stall| stall.event.direction == Direction::Recv);
        let [connect, accept] = [stalls[0].event, stalls[1].event];
        assert_eq!([connect.reason, accept.reason], [WaitFor::Connect; 2]);
        assert_eq!(
            (connect.peer_rank, connect.peer_pid),
            (1, job.rank(1).pid())
        );
        assert_eq!(
            (accept.conn, accept.peer_process, accept.peer_rank),
            (0, 0, -1)
        );

        // The recorder looks for the end of a stall twice a second.
        thread::sleep(Duration::from_millis(1500));
        assert_eq!(copy_of(&job, 0, Reason::Recovered), None);
        job.rank(1).signal(Signal::CONT);
        let recovered = wait_for("the recovery", || copy_of(&job, 0, Reason::Recovered));
        let mut opens = recovered.connections.iter().map(|end| end.open);
        assert!(opens.any(|e| (e.conn, e.peer_process) == (connect.conn, connect.peer_process)));
        job.put("checked", []);
        job.succeed();
    });
}

#[test]
fn a_peer_that_dies_at_any_point_of_a_connect_is_named_as_dead() {
    /// How long each of the other ranks goes on accepting once it is dialled.
    const LIVES_US: [u64; 6] = [0, 300, 1_000, 3_000, 10_000, 30_000];
    let program = Program::new(|rank| {
        let net = rank.net();
        if let Some(victim) = rank.index().checked_sub(1) {
            let mut listener = net.listen(0).unwrap();
            rank.put(&format!("handle.{victim}"), listener.handle());
            rank.get(&format!("dialled.{victim}"));
            let (began, mut accepted) = (Instant::now(), None);
            while began.elapsed() < Duration::from_micros(LIVES_US[victim]) {
                accepted = accepted.or_else(|| listener.accept().unwrap());
            }
            return kill_process(getpid(), Signal::KILL).unwrap();
        }
        for victim in 0..LIVES_US.len() {
            let mut handle = rank.handle(&format!("handle.{victim}"));
            let first = net.connect(0, &mut handle).unwrap();
            rank.put(&format!("dialled.{victim}"), []);
            let connected = match first {
                Some(sender) => Ok(sender),
                None => poll(limit(), "connect", || net.connect(0, &mut handle)),
            };
            assert_remote(
                connected.and_then(|mut sender| send_while(&mut sender, LARGE, |_| true)),
            );
        }
    });
    on_each_libfabric(&program, 1 + LIVES_US.len(), |job| {
        let mut job = job.start();
        survives(&mut job);
        let errors = copy_of(&job, 0, Reason::Exit).unwrap().errors;
        assert_eq!(errors.len(), LIVES_US.len());
        for (rank, error) in (1..).zip(errors.iter().map(|error| error.event)) {
            assert_eq!(
                (error.fault, error.peer_rank, error.peer_pid),
                (Fault::PeerDied, rank as i32, job.rank(rank).pid()),
                "{error:?}"
            );
            assert!(error.peer_process != 0 && !error.peer_host.as_str().is_empty());
        }
    });
}
