//! Sizes, orders and paths of messages on one connection.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{fs, thread};

use fabtrace_driver::{Backoff, Config, MAX_GROUP, Request, poll};
use nccl_abi::net::MAX_REQUESTS;
use support::{Program, Rank, done, irecv, isend, limit, pattern};

use crate::events::{logged, logging, number};
use crate::script::{
    KIB, MIB, Script, Slot, eager_max, finish_receive, finish_send, max_size, min_stripe, post,
};

/// 0, and both sides of each power of two up to 2 MiB and of each threshold.
fn thresholds() -> Script {
    let stripes = (1..=5).map(|count| count * min_stripe());
    let edges = (0..=21)
        .map(|bits| 1 << bits)
        .chain(stripes)
        .chain([eager_max()]);
    Script::sizes(edges.flat_map(|edge| [edge - 1, edge, edge + 1]))
}

fn play_both(rank: &Rank) {
    let net = rank.net();
    thresholds().play(rank, &net, "thresholds");
    Script::mixed(1, 40).play(rank, &net, "mixed");
    net.finalize().unwrap();
}

/// Keeps calling `test` for a while, long enough for anything in flight to arrive.
fn linger(request: &mut Request) {
    let (began, mut backoff) = (Instant::now(), Backoff::default());
    while began.elapsed() < Duration::from_millis(20) && !request.test().unwrap() {
        backoff.idle();
    }
}

#[test]
fn one_to_four_rails_carry_every_size() {
    let program = Program::new(play_both);
    for rails in 1..=4 {
        let job = program
            .job(2)
            .env("FABTRACE_FORCE_NUM_RAILS", rails.to_string());
        let job = logging(job, "recv_segment_complete").run();
        let segments = logged(&job, "recv_segment_complete");
        let used: BTreeSet<_> = segments.iter().map(|event| number(event, "rail")).collect();
        assert_eq!(used, (0..rails).collect());
    }
}

#[test]
fn the_smallest_stripes_tile_a_message() {
    let program = Program::new(|rank| {
        Script::sizes((0..1100).step_by(7)).play(rank, &rank.net(), "small");
    });
    let job = (program.job(2).env("FABTRACE_FORCE_NUM_RAILS", "4"))
        .env("FABTRACE_MIN_STRIPE_SIZE", "128")
        .env("FABTRACE_EAGER_MAX_SIZE", "off");
    let job = logging(job, "write_segment_start").run();
    let segments = logged(&job, "write_segment_start");
    let messages = segments.chunk_by(|one, other| one["msg"] == other["msg"]);
    assert_eq!(messages.clone().map(<[_]>::len).max(), Some(4));
    for message in messages {
        let ragged = message
            .iter()
            .filter(|event| !number(event, "bytes").is_multiple_of(128));
        assert!(ragged.count() <= 1, "{message:?}");
    }
}

#[test]
fn eager_may_be_off_zero_default_or_largest() {
    let program = Program::new(|rank| {
        // A message is written instead if credits are short, as they often are on a card with short
        // queues. A link's first message has them all, unless control messages have used some.
        let net = rank.net();
        let message = Script::sizes([rank.argument()]).groups[0][0];
        if rank.index() == 0 {
            let mut sender = rank.connect(&net, "first");
            let mut slot = Slot::new(&sender, message);
            let request = isend(&mut sender, slot.filled());
            rank.put("sent", []);
            finish_send(request, slot);
        } else {
            let mut receiver = rank.accept(&net, "first");
            rank.get("sent");
            finish_receive(post(&mut receiver, &[message]));
        }
        net.finalize().unwrap();
        play_both(rank);
    });
    for (setting, least, most) in [
        ("off", None, None),
        ("0", Some(0), Some(0)),
        ("", Some(eager_max()), Some(eager_max())),
        // A packet of efa-direct holds little more than the default.
        ("64K", Some(eager_max() + 1), Some(64 * KIB)),
    ] {
        let job = program.job(2).env("FABTRACE_EAGER_MAX_SIZE", setting);
        let job = logging(job.argument(least.unwrap_or(0)), "eager_recv").run();
        let eager = logged(&job, "eager_recv");
        let largest = eager.iter().map(|event| number(event, "bytes")).max();
        assert!((least..=most).contains(&largest), "{setting}: {largest:?}");
    }
}

#[test]
fn the_two_ends_may_have_different_thresholds() {
    let program = Program::new(play_both);
    for odd_one in 0..2 {
        (program.job(2).env("FABTRACE_FORCE_NUM_RAILS", "2"))
            .rank_env(odd_one, "FABTRACE_EAGER_MAX_SIZE", "off")
            .rank_env(odd_one, "FABTRACE_MIN_STRIPE_SIZE", "1K")
            .run();
    }
}

#[test]
fn libfabric_1_and_2_carry_every_size() {
    let program = Program::new(|rank| {
        play_both(rank);
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let loaded = maps
            .split_whitespace()
            .find(|word| word.contains("/libfabric.so"));
        rank.put("libfabric", loaded.expect("libfabric is mapped"));
    });
    let Some(newer) = support::libfabric2() else {
        return;
    };
    for rails in ["1", "3"] {
        let job = || program.job(2).env("FABTRACE_FORCE_NUM_RAILS", rails);
        let [system, second] = [job(), job().env("LD_LIBRARY_PATH", &newer)]
            .map(|job| String::from_utf8(job.run().get("libfabric")).unwrap());
        assert!(
            second.starts_with(newer.canonicalize().unwrap().to_str().unwrap()),
            "{second}"
        );
        assert_ne!(system, second);
    }
}

#[test]
fn messages_reach_a_gibibyte() {
    let program = Program::new(|rank| {
        let script = Script::sizes([max_size(), 16 * MIB + 1, 64 * MIB - 1]);
        Script {
            window: 1,
            ..script
        }
        .play(rank, &rank.net(), "large");
    });
    program.job(2).env("FABTRACE_FORCE_NUM_RAILS", "3").run();
}

#[test]
fn either_side_may_come_first() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let (mut sender, mut receiver) = rank.ring(&net);
        let leads = rank.index() == rank.argument::<usize>();
        let sizes = [
            0,
            1,
            eager_max(),
            eager_max() + 1,
            8,
            4 * min_stripe(),
            0,
            100,
        ];
        for message in Script::sizes(sizes).messages() {
            let turn = format!("posted.{}", message.seed);
            if !leads {
                rank.get(&turn);
            }
            let give_way = |request: &mut Request| {
                if leads {
                    linger(request);
                    rank.put(&turn, []);
                }
            };
            if rank.index() == 0 {
                let mut slot = Slot::new(&sender, message);
                let mut request = isend(&mut sender, slot.filled());
                give_way(&mut request);
                finish_send(request, slot);
            } else {
                let (mut request, slots) = post(&mut receiver, &[message]);
                give_way(&mut request);
                finish_receive((request, slots));
            }
        }
    });
    for eager in ["", "off"] {
        for first in 0..2 {
            program
                .job(2)
                .argument(first)
                .env("FABTRACE_EAGER_MAX_SIZE", eager)
                .run();
        }
    }
}

#[test]
fn eager_mixes_with_grouped_receives_and_shuffled_tags() {
    let program = Program::new(|rank| {
        let net = rank.net();
        for (seed, window) in (2..).zip([1, 2, 8, MAX_REQUESTS]) {
            Script {
                window,
                ..Script::mixed(seed, 64)
            }
            .play(rank, &net, &format!("window.{window}"));
        }
    });
    let job = logging(
        program.job(2).env("FABTRACE_FORCE_NUM_RAILS", "2"),
        "recv_complete",
    )
    .run();
    let received = logged(&job, "recv_complete");
    let paths: BTreeSet<_> = received
        .iter()
        .filter_map(|event| event["path"].as_str())
        .collect();
    assert!(paths.contains("eager") && paths.len() > 1, "{paths:?}");
}

#[test]
fn a_connection_holds_32_receives_and_256_sends() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let (mut sender, mut receiver) = rank.ring(&net);
        for (round, size) in [eager_max() + 1, 100, 0].into_iter().enumerate() {
            let script =
                Script::grouped(round as u64, MAX_REQUESTS, MAX_GROUP..=MAX_GROUP, |_| size);
            // The side that leads has all its requests open before the other posts any.
            let turn = format!("full.{round}");
            if rank.index() != rank.argument::<usize>() {
                rank.get(&turn);
            }
            if rank.index() == 0 {
                let send = |message| {
                    let mut slot = Slot::new(&sender, message);
                    (isend(&mut sender, slot.filled()), slot)
                };
                let open: Vec<_> = script.messages().map(send).collect();
                assert_eq!(open.len(), 256);
                rank.put(&turn, []);
                open.into_iter()
                    .rev()
                    .for_each(|(request, slot)| finish_send(request, slot));
            } else {
                let open: Vec<_> = script
                    .groups
                    .iter()
                    .map(|group| post(&mut receiver, group))
                    .collect();
                rank.put(&turn, []);
                open.into_iter().rev().for_each(finish_receive);
            }
        }
    });
    for first in 0..2 {
        program.job(2).argument(first).run();
    }
}

#[test]
fn a_slow_receiver_holds_the_sender_back() {
    const MESSAGES: usize = 3000;
    let program = Program::new(|rank| {
        let net = rank.net();
        let (mut sender, mut receiver) = rank.ring(&net);
        let flood = Script::sizes([eager_max(); MESSAGES]);
        if rank.index() == 0 {
            flood.send(&mut sender);
            rank.put("sent", []);
        } else {
            let (first, rest) = flood.groups.split_at(50);
            let slowly = Script {
                groups: first.into(),
                window: 1,
                dawdle: Duration::from_millis(5),
            };
            slowly.receive(&mut receiver);
            assert_eq!(rank.peek("sent"), None, "the whole flood was buffered");
            Script {
                groups: rest.into(),
                ..flood
            }
            .receive(&mut receiver);
        }
        let dawdle = Duration::from_millis(3);
        Script {
            dawdle,
            ..Script::mixed(7, 40)
        }
        .play(rank, &net, "mixed");
    });
    program.job(2).run();
}

#[test]
fn a_sender_may_stop_after_its_last_completion() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let (mut sender, mut receiver) = rank.ring(&net);
        let script = Script::sizes([rank.argument(); 5]);
        if rank.index() == 0 {
            script.send(&mut sender);
            // A stopped process has no helper thread that could finish the work either.
            rank.put("sent", []);
            rustix::process::kill_process(rustix::process::getpid(), support::Signal::STOP)
                .unwrap();
        } else {
            thread::sleep(Duration::from_millis(20));
            script.receive(&mut receiver);
            rank.put("received", []);
        }
    });
    for size in [0, 8, eager_max() + 1, 4 * MIB] {
        let mut job = program
            .job(2)
            .argument(size)
            .env("FABTRACE_FORCE_NUM_RAILS", "2")
            .start();
        job.get("sent");
        job.get("received");
        // Its exit would wait for the sender to confirm its goodbye.
        job.rank(0).signal(support::Signal::KILL);
        job.rank(1).finish().success();
    }
}

#[test]
fn both_directions_run_at_once_around_a_ring() {
    let program = Program::new(|rank| {
        let (mut sender, mut receiver) = rank.ring(&rank.net());
        let previous = (rank.index() + rank.count() - 1) % rank.count();
        let [outgoing, incoming] =
            [rank.index(), previous].map(|from| Script::mixed(from as u64, 30));
        thread::scope(|scope| {
            scope.spawn(|| outgoing.send(&mut sender));
            incoming.receive(&mut receiver);
        });
    });
    program.job(3).env("FABTRACE_FORCE_NUM_RAILS", "2").run();
}

#[test]
fn an_optional_completion_and_a_flush_lose_nothing() {
    let program = Program::new(|rank| {
        let (mut sender, mut receiver) = rank.ring(&rank.net());
        // Each optional receive is followed by a plain one, and all are checked at the very end.
        let script = Script::sizes(
            [0, 8, eager_max() + 1, 4 * min_stripe()]
                .map(|size| [size; 2])
                .concat(),
        );
        if rank.index() == 0 {
            script.send(&mut sender);
            return rank.barrier("sent");
        }
        let mut slots: Vec<_> = script
            .messages()
            .map(|message| Slot::new(&receiver, message))
            .collect();
        for [optional, plain] in slots.as_chunks().0 {
            // SAFETY: the slot is only read once the sender is done.
            let post = || unsafe { receiver.irecv_optional(optional.room()) };
            done(poll(limit(), "irecv", post).unwrap());
            done(irecv(&mut receiver, &[plain.room()]));
            receiver.iflush(&[plain.room()]).unwrap().map(done);
        }
        rank.barrier("sent");
        slots
            .iter_mut()
            .for_each(|slot| slot.check(slot.message.size));
    });
    program.job(2).env("FABTRACE_FORCE_NUM_RAILS", "2").run();
}

#[test]
fn bootstrap_passes_null_for_steps_and_sizes() {
    let program = Program::new(|rank| {
        let net = rank
            .plugin()
            .init_with(Config {
                bootstrap: true,
                ..Config::default()
            })
            .unwrap();
        let (mut sender, mut receiver) = rank.ring(&net);
        for size in [64, eager_max() + 1] {
            let (mut from, mut into) =
                (sender.buffer(size).unwrap(), receiver.buffer(size).unwrap());
            pattern::fill(from.bytes_mut(), rank.index() as u64);
            let requests = [
                irecv(&mut receiver, &[into.all()]),
                isend(&mut sender, from.all()),
            ];
            drop(requests.map(done));
            pattern::check(into.bytes(), 1 - rank.index() as u64);
        }
    });
    program.job(2).run();
}
