//! Faults of the network between two hosts.

use std::thread;
use std::time::Duration;

use fabtrace_driver::{log, poll};
use support::{Hosts, Job, Program, Rank, Running, limit};

use crate::common::*;

const TIMEOUT: Duration = Duration::from_secs(2);

/// Starts a job on new hosts, and cuts `rails` once data flows.
fn start_and_cut(job: Job, rails: &[usize]) -> Option<(Running, Hosts)> {
    let hosts = Hosts::new(2, 2)?;
    let mut job = hosts.place(job).start();
    job.get("flowing");
    hosts.cut(rails);
    job.put("cut", now());
    Some((job, hosts))
}

fn expect_failure(program: &Program, rails: &[usize]) {
    on_each_libfabric(program, 2, |job| fail(job, rails));
}

fn fail(job: Job, rails: &[usize]) {
    let job = job.env("FABTRACE_TIMEOUT", format!("{TIMEOUT:?}"));
    if let Some((mut job, _hosts)) = start_and_cut(job, rails) {
        job.succeed();
    }
}

/// Streams from rank 0 to rank 1 until both fail, or only waits with `sends` off.
fn fail_with(rank: &Rank, sends: bool, cause: &str) {
    let net = rank.net();
    if rank.index() == 0 {
        let mut sender = rank.connect(&net, "stream");
        let goes_on = |number| {
            if number == 3 {
                rank.put("flowing", []);
            }
            (sends || number < 3) && pause()
        };
        let sent = send_while(&mut sender, LARGE, goes_on);
        if !sends {
            return drop(rank.get("failed"));
        }
        assert_remote(sent);
    } else {
        assert_remote(receive_all(&mut rank.accept(&net, "stream"), LARGE));
    }
    let took = since(&rank.get("cut"));
    assert!(took < TIMEOUT * 3 / 2 + promptly(), "it took {took:?}");
    let peer = format!("rank {}, host ", 1 - rank.index());
    assert_eq!(
        warnings_with(&[&peer, cause]).len(),
        1,
        "{:#?}",
        log::warnings()
    );
    rank.put("failed", []);
}

#[test]
fn a_vanished_host_fails_both_ends_of_a_stream() {
    let program = Program::new(|rank| fail_with(rank, true, "host does not answer"));
    expect_failure(&program, &[0, 1]);
}

#[test]
fn a_vanished_host_fails_a_receive_that_only_waits() {
    let program = Program::new(|rank| fail_with(rank, false, "host does not answer"));
    expect_failure(&program, &[0, 1]);
}

#[test]
fn a_vanished_host_fails_a_pending_connect() {
    let program = Program::new(|rank| {
        let net = rank.net();
        if rank.index() == 1 {
            let listener = net.listen(0).unwrap();
            rank.put("flowing", listener.handle());
            return drop(rank.get("failed"));
        }
        let (mut handle, cut) = (rank.handle("flowing"), rank.get("cut"));
        assert_remote(poll(limit(), "connect", || net.connect(0, &mut handle)));
        assert!(since(&cut) < TIMEOUT + promptly());
        assert_eq!(
            warnings_with(&["rank 1, host ", "does not answer"]).len(),
            1
        );
        rank.put("failed", []);
    });
    expect_failure(&program, &[0, 1]);
}

#[test]
fn without_failover_a_dead_rail_is_named_at_both_ends() {
    let program = Program::new(|rank| fail_with(rank, true, "failed on rail 1"));
    on_each_libfabric(&program, 2, |job| {
        fail(job.env("FABTRACE_FAILOVER", "off"), &[1])
    });
}

#[test]
fn two_seconds_of_lost_packets_lose_no_data() {
    let program = Program::new(|rank| {
        let net = rank.net();
        thread::scope(|scope| {
            for size in [SMALL, LARGE] {
                let (net, name) = (&net, size.to_string());
                scope.spawn(move || {
                    if rank.index() == 1 {
                        let received = receive_all(&mut rank.accept(net, &name), size).unwrap();
                        return assert_eq!(
                            rank.get(&format!("sent.{size}")),
                            received.to_le_bytes()
                        );
                    }
                    let mut sender = rank.connect(net, &name);
                    let goes_on = |number: u64| {
                        if number == 3 && size == LARGE {
                            rank.put("flowing", []);
                        }
                        rank.put(&format!("sent.{size}"), number.to_le_bytes());
                        rank.peek("mended").is_none() && pause()
                    };
                    send_while(&mut sender, size, goes_on).unwrap();
                    send_end(&mut sender);
                });
            }
        });
        assert_eq!(warnings_with(&["failed on rail"]), [""; 0]);
    });
    on_each_libfabric(&program, 2, |job| {
        if let Some((mut job, hosts)) = start_and_cut(job, &[0, 1]) {
            thread::sleep(Duration::from_secs(2));
            hosts.mend();
            job.put("mended", []);
            job.succeed();
        }
    });
}
