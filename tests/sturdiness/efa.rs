//! Deaths, lost rails and memory on libfabric's real efa provider, over cards in software.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use soft_efa::{Cut, Model, TIMEOUT};
use support::{Efa, Libfabric, Program, Usage, done, irecv, isend, limit};

use crate::common::{LARGE, promptly};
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
