//! Deaths, lost rails and memory on libfabric's real efa provider, over cards in software.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use soft_efa::{Cut, Model, TIMEOUT};
use support::{
    Efa, Job, Libfabric, Program, Signal, Usage, done, irecv, isend, limit, pattern, recv_checked,
    send_filled,
};

use crate::common::{HUGE, LARGE, assert_remote, promptly, survives};
use crate::failover::{await_both, publish_longest_round};

const MODELS: [Model; 3] = [Efa::P5, Efa::P5_SOLICITED, Efa::P4D];

/// Those tests take each libfabric in turn.
#[test]
fn a_killed_peer_is_an_error_on_every_card() {
    for model in MODELS {
        if let Some(efa) = Efa::start(model, Libfabric::System) {
            efa.rerun(&["killed::"], &[]);
        }
    }
}

/// The sender's packets then fail while others of the same write wait to be sent again.
#[test]
fn an_endpoint_that_closes_while_it_is_out_of_receives_is_only_an_error() {
    let program = Program::new(|rank| {
        let net = rank.net();
        if rank.index() == 1 {
            let mut receiver = rank.accept(&net, "stream");
            let buffers = [(); 8].map(|()| receiver.buffer(HUGE).unwrap());
            let _open = (buffers.each_ref()).map(|it| irecv(&mut receiver, &[it.all()]));
            // Only housekeeping takes what arrives.
            return drop(rank.get("the end, which never comes"));
        }
        let mut sender = rank.connect(&net, "stream");
        let buffer = sender.buffer(HUGE).unwrap();
        let open = [(); 8].map(|()| isend(&mut sender, buffer.all()));
        assert_remote(open.into_iter().try_for_each(|mut it| it.wait(limit())));
        drop(buffer);
        sender.close().unwrap();
    });
    for libfabric in [Libfabric::System, Libfabric::Second] {
        for nth in [24, 40, 56] {
            if let Some(efa) = Efa::start(Efa::P4D, libfabric) {
                efa.close_at_missing_receive(nth);
                // Otherwise the receiver would read the bytes, and need few receives.
                let job = efa.place(program.job(2)).env("FI_EFA_USE_DEVICE_RDMA", "0");
                survives(&mut job.start());
            }
        }
    }
}

/// The pauses are printed and not bounded, because the cards' own speed and timeout set them.
#[test]
fn a_job_outlives_the_loss_of_each_card_and_takes_it_back() {
    let program = Program::new(publish_longest_round);
    let second = MODELS.map(|model| (model, Libfabric::Second));
    let system = [Efa::P5, Efa::P4D].map(|model| (model, Libfabric::System));
    for cases in [&second[..], &system] {
        thread::scope(|scope| {
            for &(model, libfabric) in cases {
                let named = thread::Builder::new().name(format!("{model:?} under {libfabric:?}"));
                let (program, efa) = (&program, move || Efa::start(model, libfabric));
                (named.spawn_scoped(scope, move || efa().map(|it| survive(program, &it)))).unwrap();
            }
        });
    }
}

fn survive(program: &Program, efa: &Efa) {
    let job = efa.place(program.job(2));
    let mut job = job.env("FABTRACE_FORCE_NUM_RAILS", "2").start();
    job.get("flowing");
    let (pid, mut counts) = (job.rank(1).pid(), [0; 2]);
    // The first outage lasts until the cards have given up on a trial too.
    let outages = [
        (Cut::BothWays, 0, TIMEOUT * 3 / 2),
        (Cut::Inbound, 1, Duration::ZERO),
        (Cut::Inbound, 0, Duration::ZERO),
    ];
    for (cut, rail, outage) in outages {
        counts[rail] += 1;
        efa.cut(pid, rail, cut);
        await_both(&mut job, "lost", rail, counts[rail]);
        thread::sleep(outage);
        // What the cards still hold of the lost rail's work now lands late.
        efa.mend(pid, rail);
        let mended = Instant::now();
        await_both(&mut job, "back", rail, counts[rail]);
        assert!(mended.elapsed() < 5 * promptly(), "{cut:?} on rail {rail}");
    }
    job.put("enough", []);
    let longest = String::from_utf8(job.get("0.longest")).unwrap();
    println!("{longest} at most: {}", thread::current().name().unwrap());
    job.succeed();
}

/// Each communicator has a thread, and so endpoints, of its own. The queues have their real depths.
///
/// libfabric 1.17 misses this bound whatever it is asked for, as `docs/reference/efa.md` explains.
#[test]
fn eight_communicators_on_four_rails_take_under_512_mib() {
    let program = Program::new(|rank| {
        let (plugin, all_open) = (rank.plugin(), Barrier::new(9));
        thread::scope(|scope| {
            for id in 0..8 {
                let (plugin, all_open) = (&plugin, &all_open);
                scope.spawn(move || {
                    let net = plugin.init(id).unwrap();
                    let (mut sender, mut receiver) = net.pair(0, limit()).unwrap();
                    let (from, into) = (sender.buffer(LARGE), receiver.buffer(LARGE));
                    let (from, into) = (from.unwrap(), into.unwrap());
                    let receive = irecv(&mut receiver, &[into.all()]);
                    drop([isend(&mut sender, from.all()), receive].map(done));
                    (0..2).for_each(|_| _ = all_open.wait());
                });
            }
            all_open.wait();
            rank.put("mib", (Usage::now().resident_kib >> 10).to_string());
            all_open.wait();
        });
    });
    let solicited = Model {
        unsolicited: false,
        ..Model::P5
    };
    for model in [Model::P5, solicited, Model::P4D] {
        let Some(efa) = Efa::start(Model { cards: 4, ..model }, Libfabric::Second) else {
            return;
        };
        let job = efa.place(program.job(1));
        let mib = job.env("FABTRACE_FORCE_NUM_RAILS", "4").run().get("mib");
        let mib: usize = String::from_utf8(mib).unwrap().parse().unwrap();
        println!("{mib} MiB: {model:?}");
        assert!(mib < 512);
    }
}

/// Where the sender copies, a stopped peer's packets take all the buffers that links share.
#[test]
fn a_stopped_peer_fails_no_link_to_another() {
    const SIZE: usize = 4 << 20;
    let program = Program::new(|rank| {
        let (net, names) = (rank.net(), ["a", "b", "c", "d"]);
        let turns = || (0..32).map(|turn| turn % names.len());
        if rank.index() == 0 {
            let mut hogs = names.map(|name| rank.connect(&net, name));
            let mut other = rank.connect(&net, "other");
            let mut back = rank.accept(&net, "back");
            send_filled(&mut other, LARGE, 0);
            let mut buffer = back.buffer(LARGE).unwrap();
            let from_other = irecv(&mut back, &[buffer.all()]);
            let buffers = hogs.each_mut().map(|it| it.buffer(SIZE).unwrap());
            let mut open =
                Vec::from_iter(turns().map(|at| isend(&mut hogs[at], buffers[at].all())));
            done(open.remove(0));
            rank.put("under way", []);
            rank.get("stopped");
            send_filled(&mut other, LARGE, 1);
            done(from_other);
            pattern::check(buffer.bytes(), 2);
            open.into_iter().for_each(|it| _ = done(it));
        } else if rank.index() == 1 {
            let mut hogs = names.map(|name| rank.accept(&net, name));
            let buffers = Vec::from_iter(turns().map(|at| hogs[at].buffer(SIZE).unwrap()));
            let posts = turns().zip(&buffers);
            let open = Vec::from_iter(posts.map(|(at, it)| irecv(&mut hogs[at], &[it.all()])));
            open.into_iter().for_each(|it| _ = done(it));
        } else {
            let mut other = rank.accept(&net, "other");
            let mut back = rank.connect(&net, "back");
            recv_checked(&mut other, LARGE, 0);
            rank.get("stopped");
            thread::scope(|scope| {
                scope.spawn(|| recv_checked(&mut other, LARGE, 1));
                // An emulated write needs packets from its target, whose queue is full by then.
                thread::sleep(Duration::from_millis(rank.argument()));
                send_filled(&mut back, LARGE, 2);
            });
        }
    });
    let play = |job: Job, pause| {
        let mut job = job.env("FI_EFA_USE_DEVICE_RDMA", "0").start();
        job.get("under way");
        job.rank(1).signal(Signal::STOP);
        job.put("stopped", []);
        thread::sleep(Duration::from_secs(pause));
        job.rank(1).signal(Signal::CONT);
        job.succeed();
    };
    for libfabric in [Libfabric::System, Libfabric::Second] {
        let Some(efa) = Efa::start(Model::P4D, libfabric) else {
            return;
        };
        let job = || efa.place(program.job(3));
        play(job().env("FABTRACE_TIMEOUT", "3s").argument(1000), 8);
        // The others leave a rail within a second, and the stopped peer's link would die with it.
        let mixed = job().env("FABTRACE_FORCE_NUM_RAILS", "2").argument(0);
        play(mixed.rank_env(1, "FABTRACE_FAILOVER", "off"), 3);
    }
}
