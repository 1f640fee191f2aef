//! A peer that is killed.

use std::sync::Barrier;
use std::{process, thread};

use fabtrace_driver::{Net, log, poll};
use support::{Program, Rank, Signal, isend, limit, recv_checked, send_filled, wait_until};

use crate::common::*;

/// What the survivor has under way.
#[derive(Debug, Clone, Copy)]
enum Case {
    Sending(usize),
    Receiving(usize),
    OnlyASendPosted,
    OnlyAReceivePosted(usize),
    /// It first sends or receives after the death.
    IdleSender,
    IdleReceiver,
    Connecting,
}

const CASES: [Case; 10] = [
    Case::Sending(SMALL),
    Case::Sending(LARGE),
    Case::Receiving(SMALL),
    Case::Receiving(LARGE),
    Case::OnlyASendPosted,
    Case::OnlyAReceivePosted(SMALL),
    Case::OnlyAReceivePosted(LARGE),
    Case::IdleSender,
    Case::IdleReceiver,
    Case::Connecting,
];

#[test]
fn the_survivor_soon_gets_an_error_that_names_its_peer() {
    let program = Program::new(|rank| {
        let (net, ready) = (rank.net(), Barrier::new(CASES.len() + 1));
        rank.put(&format!("pid.{}", rank.index()), process::id().to_string());
        // A thread has its own engine, so no case learns of the death through another.
        thread::scope(|scope| {
            let play = [survive, die][rank.index()];
            for case in CASES {
                let (net, ready) = (&net, &ready);
                scope.spawn(move || play(rank, net, case, ready));
            }
            ready.wait();
            rank.barrier("ready");
            rank.put("started", []);
        });
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let pid = String::from_utf8(rank.get("pid.1")).unwrap();
        let peer = format!("host {host}, pid {pid}, device 0 failed on rail 0");
        let named = warnings_with(&[&peer, "the peer's process has ended"]);
        assert_eq!(named.len(), CASES.len(), "{:#?}", log::warnings());

        // NCCL shows the last warning as the cause of the error.
        wait_until("the recorder's warning", || {
            !warnings_with(&["recorder copied"]).is_empty()
        });
        let last = log::warnings().pop().unwrap();
        assert!(last.contains("the peer's process has ended"), "{last}");
    });
    for stopped_first in [false, true] {
        on_each_libfabric(&program, 2, |job| {
            let mut job = job.start();
            job.get("started");
            // Only a peer that is stopped leaves a connect pending, and its sockets unread.
            if stopped_first {
                job.rank(1).signal(Signal::STOP);
                job.put("dial", []);
                job.get("dialled");
            }
            kill(&mut job, 1);
            job.put("dial", []);
            survives(&mut job);
        });
    }
}

fn survive(rank: &Rank, net: &Net, case: Case, ready: &Barrier) {
    let name = format!("{case:?}");
    let after_death = || drop(rank.get("killed"));
    let assert_prompt = || {
        let took = since(&rank.get("killed"));
        assert!(took < promptly(), "{case:?} took {took:?}");
    };
    match case {
        Case::Sending(_) | Case::OnlyASendPosted | Case::IdleSender => {
            let mut sender = rank.connect(net, &name);
            ready.wait();
            let size = match case {
                Case::Sending(size) => size,
                Case::OnlyASendPosted => LARGE,
                _ => (after_death(), SMALL).1,
            };
            assert_remote(send_while(&mut sender, size, |_| pause()));
            assert_prompt();
            let buffer = sender.buffer(SMALL).unwrap();
            assert_remote(sender.isend(buffer.all()));
            drop(buffer);
            sender.close().unwrap();
        }
        Case::Receiving(_) | Case::OnlyAReceivePosted(_) | Case::IdleReceiver => {
            let mut receiver = rank.accept(net, &name);
            ready.wait();
            let size = match case {
                Case::Receiving(size) | Case::OnlyAReceivePosted(size) => size,
                _ => (after_death(), SMALL).1,
            };
            assert_remote(receive_all(&mut receiver, size));
            assert_prompt();
            let buffer = receiver.buffer(SMALL).unwrap();
            assert_remote(receiver.irecv(&[buffer.all()]));
            drop(buffer);
            receiver.close().unwrap();
        }
        Case::Connecting => {
            let mut handle = rank.handle(&name);
            ready.wait();
            rank.get("dial");
            assert_remote(poll(limit(), "connect", || {
                let sender = net.connect(0, &mut handle)?;
                rank.put("dialled", []);
                Ok(sender)
            }));
            assert_prompt();
        }
    }
}

fn die(rank: &Rank, net: &Net, case: Case, ready: &Barrier) {
    let name = format!("{case:?}");
    let idle = || (ready.wait(), rank.get("the end, which never comes"));
    match case {
        Case::Sending(size) => {
            let mut receiver = rank.accept(net, &name);
            ready.wait();
            receive_all(&mut receiver, size).unwrap();
        }
        Case::Receiving(size) => {
            let mut sender = rank.connect(net, &name);
            ready.wait();
            send_while(&mut sender, size, |_| pause()).unwrap();
        }
        Case::OnlyASendPosted | Case::IdleSender => drop((rank.accept(net, &name), idle())),
        Case::OnlyAReceivePosted(_) | Case::IdleReceiver => {
            drop((rank.connect(net, &name), idle()));
        }
        Case::Connecting => {
            let listener = net.listen(0).unwrap();
            rank.put(&name, listener.handle());
            idle();
        }
    }
}

#[test]
fn connections_to_other_peers_go_on() {
    let program = Program::new(|rank| {
        let net = rank.net();
        if rank.index() > 0 {
            let mut receiver = rank.accept(&net, &rank.index().to_string());
            if rank.index() == 1 {
                rank.get("the end, which never comes");
            }
            assert!(receive_all(&mut receiver, LARGE).unwrap() > 0);
            return send_filled(&mut rank.connect(&net, "later"), LARGE, 5);
        }
        let [mut doomed, mut sibling] = ["1", "2"].map(|name| rank.connect(&net, name));
        let buffer = doomed.buffer(LARGE).unwrap();
        let mut request = isend(&mut doomed, buffer.all());
        rank.put("started", []);
        let mut rounds_after = 0;
        let goes_on = |_| {
            let tested = request.test();
            if tested.is_err() || rounds_after > 0 {
                assert_remote(tested);
                rounds_after += 1;
            }
            rounds_after < 10 && pause()
        };
        send_while(&mut sibling, LARGE, goes_on).unwrap();
        drop((request, buffer, doomed));
        send_end(&mut sibling);
        recv_checked(&mut rank.accept(&net, "later"), LARGE, 5);
    });
    on_each_libfabric(&program, 3, |job| {
        let mut job = job.start();
        job.get("started");
        kill(&mut job, 1);
        survives(&mut job);
        job.rank(2).finish().success();
    });
}
