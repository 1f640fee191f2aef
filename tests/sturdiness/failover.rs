//! Rails that fail, return and slow down under a job between two hosts.

use std::thread;
use std::time::{Duration, Instant};

use fabtrace_driver::poll;
use rustix::process::{getpid, kill_process};
use support::{Hosts, Job, Program, Rank, Running, Signal, irecv, limit, pattern, send_filled};

use crate::common::*;

const SIZES: [usize; 5] = [LARGE, SMALL, 300_001, SMALL, 9 << 20];

#[derive(Debug, Clone, Copy)]
enum Fault {
    Down,
    Silent,
    SilentInbound,
    Reset,
}

impl Fault {
    /// Breaks a rail of the second host, and returns the script that mends it.
    fn strike(self, hosts: &Hosts, rail: usize) -> String {
        let rule = |hook: &str, rule: &str| {
            let chain = format!("chain {hook} {{ type filter hook {hook} priority 0; {rule}; }}");
            hosts.run_on(1, &format!("nft 'table inet fault {{ {chain}; }}'"));
        };
        let (inbound, outbound) = (format!("iifname net{rail}"), format!("oifname net{rail}"));
        match self {
            Self::Down => {
                hosts.run_on(1, &format!("ip link set net{rail} down"));
                return format!("ip link set net{rail} up");
            }
            Self::Silent => {
                rule("input", &format!("{inbound} drop"));
                rule("output", &format!("{outbound} drop"));
            }
            Self::SilentInbound => rule("input", &format!("{inbound} drop")),
            Self::Reset => rule("input", &format!("{inbound} reject with tcp reset")),
        }
        "nft delete table inet fault".to_owned()
    }
}

fn exchange(rank: &Rank) {
    let longest = longest_round(rank);
    assert!(longest < promptly(), "a round took {longest:?}");
}

/// Exchanges messages with no bound on a round, and publishes the longest as `INDEX.longest`.
pub(crate) fn publish_longest_round(rank: &Rank) {
    let longest = format!("{:.1?}", longest_round(rank));
    rank.put(&format!("{}.longest", rank.index()), longest);
}

/// Both ranks send and check messages until the test says `enough`. Each publishes what it has
/// logged of each rail.
fn longest_round(rank: &Rank) -> Duration {
    let net = rank.net();
    let (mut sender, mut receiver) = rank.ring(&net);
    let room = SIZES.into_iter().max().unwrap();
    let (mut source, mut target) = (sender.buffer(room).unwrap(), receiver.buffer(room).unwrap());
    let mut longest = Duration::ZERO;
    for (number, size) in (0..).zip(SIZES.into_iter().cycle()) {
        // The first rank ends the job with an empty message.
        let is_last = rank.index() == 0 && rank.peek("enough").is_some();
        let size = if is_last { 0 } else { size };
        pattern::fill(&mut source.bytes_mut()[..size], number);
        let began = Instant::now();
        let mut send = poll(limit(), "isend", || sender.isend(source.part(0..size))).unwrap();
        let mut recv = irecv(&mut receiver, &[target.all()]);
        recv.wait(limit()).unwrap();
        let received = recv.size(0);
        send.wait(limit()).unwrap();
        longest = longest.max(began.elapsed());
        drop((send, recv));
        pattern::check(&target.bytes()[..received], number);
        for (rail, what) in (0..4).flat_map(|rail| ["lost", "back"].map(|what| (rail, what))) {
            let count = warnings_with(&[&format!("rail {rail} to "), &format!(" is {what}")]).len();
            for count in 1..=count {
                rank.put(&format!("{}.{what}.{rail}.{count}", rank.index()), []);
            }
        }
        if number == 5 {
            rank.put("flowing", []);
        }
        if is_last || received == 0 {
            break;
        }
        pause();
    }
    rank.barrier("exchanged");
    assert_eq!(warnings_with(&["failed on rail"]), [""; 0]);
    longest
}

/// Waits until both ranks have logged `what` of a rail `count` times.
pub(crate) fn await_both(job: &mut Running, what: &str, rail: usize, count: usize) {
    (0..2).for_each(|rank| _ = job.get(&format!("{rank}.{what}.{rail}.{count}")));
}

fn survive(job: Job, faults: &[(Fault, usize)]) {
    let Some(hosts) = Hosts::new(2, 2) else {
        return;
    };
    let (mut job, mut counts) = (hosts.place(job).start(), [0; 2]);
    job.get("flowing");
    for &(fault, rail) in faults {
        counts[rail] += 1;
        let mend = fault.strike(&hosts, rail);
        await_both(&mut job, "lost", rail, counts[rail]);
        hosts.run_on(1, &mend);
        let mended = Instant::now();
        await_both(&mut job, "back", rail, counts[rail]);
        assert!(
            mended.elapsed() < 5 * promptly(),
            "{fault:?} on rail {rail}"
        );
    }
    job.put("enough", []);
    job.succeed();
}

#[test]
fn a_job_outlives_each_fault_of_each_rail_and_takes_the_rail_back() {
    use Fault::*;
    let faults = [Down, Silent, SilentInbound, Reset];
    let faults = Vec::from_iter(faults.into_iter().flat_map(|it| [(it, 0), (it, 1)]));
    on_each_libfabric(&Program::new(exchange), 2, |job| survive(job, &faults));
}

#[test]
fn so_it_does_with_progress_threads() {
    on_each_libfabric(&Program::new(exchange), 2, |job| {
        let job = job.env("FABTRACE_PROGRESS_THREADS", "on");
        survive(job, &[(Fault::Silent, 0), (Fault::Down, 1)]);
    });
}

#[test]
fn a_job_starts_without_its_first_rail_and_ends_on_its_last() {
    on_each_libfabric(&Program::new(exchange), 2, |job| {
        let Some(hosts) = Hosts::new(2, 3) else {
            return;
        };
        hosts.cut(&[0]);
        let mut job = hosts.place(job).start();
        job.get("flowing");
        Fault::Down.strike(&hosts, 1);
        (0..2).for_each(|rail| await_both(&mut job, "lost", rail, 1));
        job.put("enough", []);
        job.succeed();
    });
}

/// When a second rail fails.
#[derive(Debug, Clone, Copy)]
enum Moment {
    /// Halfway through the time that it takes to notice the first.
    Unnoticed,
    /// When rank 1 has just logged the first as lost. It stops itself there, because a cut takes
    /// longer than the rest of a failover.
    Logged,
}

fn exchange_through_two_losses(rank: &Rank) {
    if rank.index() == 1 && rank.argument() {
        thread::spawn(|| {
            while warnings_with(&[" is lost"]).is_empty() {
                thread::sleep(Duration::from_micros(100));
            }
            kill_process(getpid(), Signal::STOP).unwrap();
        });
    }
    let longest = longest_round(rank);
    assert!(longest < 2 * promptly(), "a round took {longest:?}");
    assert_eq!(warnings_with(&[" is lost"]).len(), 2);
}

/// Packets start on rail 0, and move to rail 1 when they lose it.
#[test]
fn a_job_outlives_a_second_loss_in_the_middle_of_a_failover() {
    let program = Program::new(exchange_through_two_losses);
    for (first, second, moment) in [
        (0, 1, Moment::Unnoticed),
        (0, 1, Moment::Logged),
        (2, 0, Moment::Logged),
    ] {
        on_each_libfabric(&program, 2, |job| lose_two(job, [first, second], moment));
    }
}

fn lose_two(job: Job, rails: [usize; 2], moment: Moment) {
    let Some(hosts) = Hosts::new(2, 3) else {
        return;
    };
    let stops = matches!(moment, Moment::Logged);
    let mut job = hosts.place(job).argument(stops).start();
    job.get("flowing");
    Fault::Silent.strike(&hosts, rails[0]);
    match moment {
        Moment::Unnoticed => thread::sleep(Duration::from_millis(300)),
        Moment::Logged => job.rank(1).await_stop(),
    }
    Fault::Silent.strike(&hosts, rails[1]);
    job.rank(1).signal(Signal::CONT);
    for rail in rails {
        await_both(&mut job, "lost", rail, 1);
    }
    job.put("enough", []);
    for rank in 0..2 {
        let ended = job.rank(rank).finish().success();
        assert!(!ended.stderr.contains("may be lost"), "{ended:?}");
    }
}

/// Rank 0 sends a last message into an outage, and exits with no goodbye.
fn send_last_words(rank: &Rank) {
    let net = rank.net();
    if rank.index() == 0 {
        let mut sender = rank.connect(&net, "last");
        send_filled(&mut sender, SMALL, 0);
        rank.get("cut");
        send_filled(&mut sender, SMALL, 1);
        rank.put("sent", []);
        std::process::exit(0);
    }
    let mut receiver = rank.accept(&net, "last");
    support::recv_checked(&mut receiver, SMALL, 0);
    rank.put("flowing", []);
    if rank.argument() {
        support::recv_checked(&mut receiver, SMALL, 1);
    } else {
        rank.get("exited");
    }
}

#[test]
fn an_exit_waits_out_a_short_outage_and_warns_of_a_long_one() {
    let program = Program::new(send_last_words);
    on_each_libfabric(&program, 2, |job| part(job, true));
    part(program.job(2), false);
}

fn part(job: Job, is_short: bool) {
    let Some(hosts) = Hosts::new(2, 1) else {
        return;
    };
    let mut job = hosts.place(job).argument(is_short).start();
    job.get("flowing");
    hosts.cut(&[0]);
    job.put("cut", []);
    job.get("sent");
    if is_short {
        thread::sleep(Duration::from_secs(2));
        hosts.mend();
    }
    let sender = survives(&mut job);
    let has_warned = sender.stderr.contains("may be lost");
    assert_eq!(has_warned, !is_short, "{sender:?}");
    job.put("exited", []);
    job.rank(1).finish().success();
}

#[test]
fn a_slow_rail_is_named_and_given_less() {
    let program = Program::new(|rank| {
        let net = rank.net();
        if rank.index() == 1 {
            return assert!(receive_all(&mut rank.accept(&net, "stream"), LARGE).unwrap() > 0);
        }
        let (mut sender, began) = (rank.connect(&net, "stream"), Instant::now());
        let is_unnoticed = |_| {
            assert!(began.elapsed() < limit());
            warnings_with(&["rail 1 to ", " is slow"]).is_empty()
        };
        send_while(&mut sender, LARGE, is_unnoticed).unwrap();
        send_end(&mut sender);
        assert_eq!(warnings_with(&["rail 0 to "]), [""; 0]);
    });
    on_each_libfabric(&program, 2, |job| {
        if let Some(hosts) = Hosts::new(2, 2) {
            hosts.shape(0, 1, 50);
            hosts.place(job).run();
        }
    });
}
