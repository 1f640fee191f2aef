//! A training job that does as its test says, on the demo's ring.

#![expect(dead_code, reason = "only the ring is used of the demo's files")]

#[path = "../../src/demo/fault.rs"]
mod fault;
#[path = "../../src/demo/messages.rs"]
mod messages;
#[path = "../../src/demo/ring.rs"]
mod ring;

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fabtrace_driver::profiler::{Communicator, Profiler};
use rustix::process::{Signal, getpid, kill_process};
use support::{Job, Program, Rank, Running, limit};

use self::fault::{Fault, Kind};
use self::messages::{Length, Plan};
use self::ring::Ring;

const STEP: Duration = Duration::from_millis(150);
const COUNT: usize = 64 << 10;
pub(crate) const CHECKPOINT: Duration = Duration::from_secs(3);

pub(crate) fn program() -> Program {
    Program::new(train)
}

/// A job with this id.
pub(crate) fn job(program: &Program, id: &str, ranks: usize) -> Job {
    (program.job(ranks).argument(fastrand::u64(1..)))
        .env("FABTRACE_JOB_ID", id)
        .env("FABTRACE_SINKS", "recorder")
        .env("FABTRACE_TIMEOUT", "20s")
        .env("FABTRACE_KERNEL_EVENTS", "off")
}

/// Has a rank `hang`, `die`, `dawdle`, `checkpoint`, `leave` or `work` from its next step on.
pub(crate) fn order(job: &Running, rank: usize, what: &str) {
    fs::write(job.path().join(format!("order.{rank}")), what).unwrap();
}

/// Waits until the job has taken some steps.
pub(crate) fn warm_up(job: &mut Running) {
    job.get("warm");
}

fn train(rank: &Rank) {
    let (comm, ranks) = (rank.argument(), rank.count());
    let plugin = rank.plugin();
    let net = plugin.init(comm).unwrap();
    let communicator = Communicator {
        id: comm,
        name: c"world",
        ranks: ranks as i32,
        rank: rank.index() as i32,
    };
    let profiler = Profiler::beside(&plugin, communicator).unwrap();
    let plan = Plan {
        comm,
        ranks,
        rails: 1,
        counts: vec![COUNT],
        length: Length::Time(limit()),
        pause: STEP,
        // With one, the ring sleeps while it waits.
        fault: Some(Fault::new(Kind::None, 0, ranks, 1)),
    };
    let mut ring = Ring::new(rank.index(), &plan, rank.ring(&net), profiler).unwrap();
    let orders = env::current_dir()
        .unwrap()
        .join(format!("order.{}", rank.index()));
    let order = || fs::read_to_string(&orders).unwrap_or_default();
    let (mut data, end) = (vec![0; COUNT], Instant::now() + 5 * limit());
    for step in (0..).take_while(|_| Instant::now() < end) {
        thread::sleep(STEP);
        while order() == "hang" && Instant::now() < end {
            thread::sleep(STEP);
        }
        match order().as_str() {
            "die" => kill_process(getpid(), Signal::KILL).unwrap(),
            "dawdle" => thread::sleep(STEP),
            "checkpoint" if step % 40 == 0 => thread::sleep(CHECKPOINT),
            _ => {}
        }
        data.fill(u32::from(order() == "leave"));
        if ring.all_reduce(&mut data).is_err() {
            std::process::exit(1);
        }
        match data[0] {
            0 if step == 5 && rank.index() == 0 => rank.put("warm", []),
            0 => {}
            _ => break,
        }
    }
    rank.barrier("done");
    ring.close().unwrap();
    net.finalize().unwrap();
}
