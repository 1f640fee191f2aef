//! Making connections, and having many at once.

use std::thread;

use fabtrace_driver::poll;
use support::{Program, limit, recv_checked, send_filled};

use crate::script::{KIB, Script, Slot, finish_receive, finish_send, post};

#[test]
fn connect_and_accept_never_block() {
    let program = Program::new(|rank| {
        let net = rank.net();
        if rank.index() == 0 {
            let mut handle = rank.handle("handle");
            rank.get("stopped");
            for _ in 0..100 {
                assert!(net.connect(0, &mut handle).unwrap().is_none());
            }
            rank.put("tried", []);
            let mut sender = poll(limit(), "connect", || net.connect(0, &mut handle)).unwrap();
            send_filled(&mut sender, 64 * KIB, 1);
        } else {
            let mut listener = net.listen(0).unwrap();
            for _ in 0..100 {
                assert!(listener.accept().unwrap().is_none());
            }
            rank.put("handle", listener.handle());
            let mut receiver = poll(limit(), "accept", || listener.accept()).unwrap();
            listener.close().unwrap();
            recv_checked(&mut receiver, 64 * KIB, 1);
        }
    });
    let mut job = program.job(2).start();
    job.get("handle");
    job.rank(1).signal(support::Signal::STOP);
    job.put("stopped", []);
    job.get("tried");
    job.rank(1).signal(support::Signal::CONT);
    job.succeed();
}

#[test]
fn both_ends_may_share_a_thread() {
    let program = Program::new(|rank| {
        let (mut sender, mut receiver) = rank.net().pair(0, limit()).unwrap();
        for group in Script::mixed(0, 30).groups {
            let send = |&message| {
                let mut slot = Slot::new(&sender, message);
                (support::isend(&mut sender, slot.filled()), slot)
            };
            let sends: Vec<_> = group.iter().map(send).collect();
            finish_receive(post(&mut receiver, &group));
            sends
                .into_iter()
                .for_each(|(request, slot)| finish_send(request, slot));
        }
    });
    program.job(1).env("FABTRACE_FORCE_NUM_RAILS", "2").run();
}

#[test]
fn interleaved_connections_reach_their_own_listeners() {
    const EACH_WAY: usize = 40;
    let program = Program::new(|rank| {
        let net = rank.net();
        let key = |of: usize, index| format!("handle.{of}.{index}");
        let mut listeners: Vec<_> = (0..EACH_WAY).map(|_| net.listen(0).unwrap()).collect();
        for (index, listener) in listeners.iter().enumerate() {
            rank.put(&key(rank.index(), index), listener.handle());
        }
        let mut handles: Vec<_> = (0..EACH_WAY)
            .map(|index| rank.handle(&key(1 - rank.index(), index)))
            .collect();

        let mut ends: Vec<_> = (0..EACH_WAY).map(|_| (None, None)).collect();
        let try_each = || {
            for (index, (sender, receiver)) in ends.iter_mut().enumerate().rev() {
                if sender.is_none() {
                    *sender = net.connect(0, &mut handles[index])?;
                }
                if receiver.is_none() {
                    *receiver = listeners[index].accept()?;
                }
            }
            Ok(ends
                .iter()
                .all(|ends| matches!(ends, (Some(_), Some(_))))
                .then_some(()))
        };
        poll(limit(), "all connections", try_each).unwrap();
        drop(listeners);

        for (seed, (sender, receiver)) in (0..).zip(ends) {
            let (mut sender, mut receiver) = sender.zip(receiver).unwrap();
            for turn in 0..2 {
                match turn == rank.index() {
                    true => send_filled(&mut sender, 20 * KIB, seed),
                    false => recv_checked(&mut receiver, 20 * KIB, seed),
                }
            }
        }
    });
    program.job(2).run();
}

/// As under NCCL, each communicator connects on one thread and moves data on another, and the first
/// goes on registering memory meanwhile.
#[test]
fn communicators_run_on_their_own_threads() {
    let program = Program::new(|rank| {
        let plugin = rank.plugin();
        let communicator = |id: u64| {
            let (net, name) = (plugin.init(id).unwrap(), format!("comm.{id}"));
            let script = Script::mixed(id, 30);
            let (connection, traffic): (_, Box<dyn FnOnce() + Send>) =
                if id as usize % 2 == rank.index() {
                    let mut sender = rank.connect(&net, &name);
                    (
                        (*sender).clone(),
                        Box::new(move || script.send(&mut sender)),
                    )
                } else {
                    let mut receiver = rank.accept(&net, &name);
                    (
                        (*receiver).clone(),
                        Box::new(move || script.receive(&mut receiver)),
                    )
                };
            thread::scope(|scope| {
                let progress = scope.spawn(traffic);
                support::wait_until("the traffic", || {
                    connection.buffer(4 * KIB).unwrap().deregister().unwrap();
                    progress.is_finished()
                });
            });
            drop(connection);
            net.finalize().unwrap();
        };
        thread::scope(|scope| {
            for id in 0..4 {
                scope.spawn(move || communicator(id));
            }
        });
    });
    for version in [10, 12] {
        program.job(2).version(0, version).version(1, version).run();
    }
}

#[test]
fn a_communicator_outlives_the_others_and_init_works_after_finalize() {
    let program = Program::new(|rank| {
        let plugin = rank.plugin();
        for round in 0..3 {
            let (first, second) = (plugin.init(1).unwrap(), plugin.init(2).unwrap());
            let script = Script::mixed(round, 4);
            script.play(rank, &first, &format!("first.{round}"));
            first.finalize().unwrap();
            script.play(rank, &second, &format!("second.{round}"));
            second.finalize().unwrap();
        }
    });
    program.job(2).run();
}
